"""Turns runs into Markdown tables, which also read well on a terminal."""

from dataclasses import dataclass
from math import comb, inf
from statistics import median

from chart import Panels, size_label
from contenders import Contender, Figures
from rows import Row

# By the end of a figure's name: what to divide it by, and the unit that gives.
UNITS = {
    "bytes_per_second": (1e9, " GB/s"),
    "per_second": (1e6, " M/s"),
    "_us": (1, " us"),
    "_bytes": (1024, " KiB"),
    "_percent": (1, "%"),
    "_growth": (1, ""),
}


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def quantity(figure: str, *values: float) -> str:
    divisor, unit = next(found for ending, found in UNITS.items() if figure.endswith(ending))
    if unit == " M/s" and max(values) < 100_000:
        divisor, unit = 1000, " k/s"
    return "-".join(number(value / divisor) for value in values) + unit


def median_interval(values: list[float]) -> tuple[float, float]:
    """Holds the true median with 95% confidence, whatever the distribution. Fewer than six values bound nothing."""
    ordered, count = sorted(values), len(values)
    interval, outside = (-inf, inf), 0
    for rank in range(count // 2):
        outside += 2 * comb(count, rank)
        if outside > 0.05 * 2**count:
            break
        interval = ordered[rank], ordered[-1 - rank]
    return interval


@dataclass(frozen=True)
class Outcome:
    """A row's figures, one a run."""

    row: Row
    ours: list[float]
    theirs: list[float]

    @classmethod
    def of(cls, row: Row, runs: dict[Contender, list[list[Figures]]]) -> "Outcome":
        def figures(contender: Contender | None) -> list[float]:
            return [results[0][row.figure] for results in runs[contender]] if contender else []

        return cls(row, figures(row.ours), figures(row.theirs))

    def judged(self) -> list[float]:
        """Each ratio is of two runs close in time, so a slow spell of the machine cancels out."""
        if not self.theirs:
            return self.ours
        return [ours / theirs if theirs else float("inf") for ours, theirs in zip(self.ours, self.theirs, strict=True)]

    def speed(self) -> float:
        """How many times faster ours is."""
        ratio = median(self.judged())
        return 1 / ratio if self.row.figure.endswith("_us") else ratio

    def verdict(self) -> str:
        low, high = median_interval(self.judged())
        least = -inf if self.row.at_least is None else self.row.at_least
        most = inf if self.row.at_most is None else self.row.at_most
        if least <= low and high <= most:
            return "met"
        return "**missed**" if high < least or low > most else "unclear"

    def cells(self) -> list[str]:
        row, judged = self.row, self.judged()

        def show(*values: float) -> str:
            return "-".join(map(number, values)) if self.theirs else quantity(row.figure, *values)

        interval = median_interval(judged)
        bounds = {"at least": row.at_least, "at most": row.at_most}
        target = ", ".join(f"{words} {show(bound)}" for words, bound in bounds.items() if bound is not None)
        return [
            row.work,
            quantity(row.figure, median(self.ours)),
            f"{row.against}: {quantity(row.figure, median(self.theirs))}" if self.theirs else "",
            show(median(judged)) if self.theirs else "",
            "too few runs" if interval[0] == -inf else show(*interval),
            f"{target}: {self.verdict()}" if target else "",
        ]


def markdown(heading: list[str], body: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(heading, *body, strict=True)]
    lines = [heading, ["-" * width for width in widths], *body]
    return "\n".join(f"| {' | '.join(map(str.ljust, cells, widths))} |" for cells in lines)


def targets_table(outcomes: list[Outcome]) -> str:
    heading = ["Work", "cofab", "Against", "Ratio", "Interval", "Target"]
    return markdown(heading, [outcome.cells() for outcome in outcomes])


def sweep_table(panels: Panels, sizes: list[int]) -> str:
    def cell(title: str, size: int) -> str:
        ours, theirs = (curve[size] for curve in panels[title].values())
        return f"{number(ours / 1e6)} ({number(ours / theirs)})"

    heading = ["Size", *(f"{title}, MB/s (ratio)" for title in panels)]
    return markdown(heading, [[size_label(size), *(cell(title, size) for title in panels)] for size in sizes])
