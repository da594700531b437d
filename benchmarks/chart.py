"""Draws results as SVG, on logarithmic axes."""

import math
from collections.abc import Sequence
from html import escape

Curve = dict[int, float]
Panels = dict[str, dict[str, Curve]]

PANEL_WIDTH, PANEL_HEIGHT = 280, 280
LEFT, TOP, GAP, BOTTOM = 76, 64, 28, 48
STYLES = ('stroke="#0b62c4"', 'stroke="#d9730d" stroke-dasharray="5 3"')


def size_label(size: int) -> str:
    for unit, factor in (("MiB", 1 << 20), ("KiB", 1 << 10)):
        if size % factor == 0:
            return f"{size // factor} {unit}"
    return f"{size:,} B"


def decade_label(power: int) -> str:
    group = min(max(power // 3, 0), 3)
    return f"{10.0 ** (power - 3 * group):g} {('B', 'kB', 'MB', 'GB')[group]}/s"


def text(x: float, y: float, words: str, anchor: str = "middle", weight: str = "normal") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" font-weight="{weight}">{escape(words)}</text>'


def line(points: Sequence[tuple[float, float]], style: str, width: float = 1) -> str:
    path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    return f'<polyline points="{path}" fill="none" stroke-width="{width}" {style}/>'


def draw_panel(left: int, title: str, curves: dict[str, Curve], decades: range, marks: Sequence[int]) -> list[str]:
    largest = max(size for curve in curves.values() for size in curve)
    right, bottom = left + PANEL_WIDTH, TOP + PANEL_HEIGHT

    def x_of(size: int) -> float:
        return left + PANEL_WIDTH * math.log(size) / math.log(largest)

    def y_of(value: float) -> float:
        return bottom - PANEL_HEIGHT * (math.log10(value) - decades[0]) / (len(decades) - 1)

    parts = [text((left + right) / 2, TOP - 10, title, weight="bold")]
    for power in decades:
        y = y_of(10.0**power)
        parts.append(line([(left, y), (right, y)], 'stroke="#e2e2e2"'))
        if left == LEFT:
            parts.append(text(left - 8, y + 4, decade_label(power), "end"))
    for size in (1 << shift for shift in range(0, largest.bit_length(), 6)):
        parts.append(line([(x_of(size), bottom), (x_of(size), bottom + 5)], 'stroke="#777"'))
        parts.append(text(x_of(size), bottom + 19, size_label(size)))
    parts += [line([(x_of(size), TOP), (x_of(size), bottom)], 'stroke="#999" stroke-dasharray="1 3"') for size in marks]
    for curve, style in zip(curves.values(), STYLES, strict=True):
        parts.append(line([(x_of(size), y_of(value)) for size, value in sorted(curve.items())], style, 2))
    return parts


def picture(title: str, width: int, height: int, parts: list[str]) -> str:
    opening = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        'font-family="sans-serif" font-size="12" fill="#222">',
        f"<title>{escape(title)}</title>",
        f'<rect width="{width}" height="{height}" fill="white"/>',
    ]
    return "\n".join([*opening, *parts, "</svg>", ""])


def draw(panels: Panels, marks: Sequence[int]) -> str:
    """Bandwidth against size, with a panel for each test. `marks` are sizes to draw a dotted line at."""
    values = [value for curves in panels.values() for curve in curves.values() for value in curve.values()]
    decades = range(math.floor(math.log10(min(values))), math.floor(math.log10(max(values))) + 2)
    width, height = LEFT + len(panels) * (PANEL_WIDTH + GAP), TOP + PANEL_HEIGHT + BOTTOM
    parts = [text((LEFT + width) / 2, height - 8, f"Size; dotted lines at {', '.join(map(size_label, marks))}")]
    for index, (name, style) in enumerate(zip(next(iter(panels.values())), STYLES, strict=True)):
        x = LEFT + 100 * index
        parts += [line([(x, 20), (x + 28, 20)], style, 2), text(x + 34, 24, name, "start")]
    for index, (title, curves) in enumerate(panels.items()):
        parts += draw_panel(LEFT + index * (PANEL_WIDTH + GAP), title, curves, decades, marks)
    return picture("Bandwidth against size", width, height, parts)


def draw_bars(title: str, ratios: dict[str, float]) -> str:
    """A bar for each ratio, which goes right from 1 or left."""
    labels, one, decade, top, step = 300, 460, 130, 48, 24
    height = top + step * len(ratios)
    parts = [text(one, 20, title, weight="bold"), line([(one, top - 16), (one, height - 8)], 'stroke="#777"')]
    for index, (label, ratio) in enumerate(ratios.items()):
        y, end, ahead = top + step * index, one + decade * math.log10(ratio), ratio >= 1
        parts += [
            text(labels, y + 4, label, "end"),
            line([(one, y), (end, y)], STYLES[0] if ahead else STYLES[1].split()[0], 14),
            text(end + (6 if ahead else -6), y + 4, f"{ratio:.2g}", "start" if ahead else "end"),
        ]
    return picture(title, one + 2 * decade + 40, height, parts)
