"""Turns runs into Markdown tables, which also read well on a terminal."""

from dataclasses import dataclass
from math import comb, inf
from statistics import median

from chart import Curve, size_label
from contenders import Contender, Figures
from rows import Row

# For each contender, each run's figures at each size.
Runs = dict[Contender, list[list[Figures]]]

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


def has_p99(side: list[Figures]) -> bool:
    return bool(side) and all(figures.get("p99_us") for figures in side)


@dataclass(frozen=True)
class Outcome:
    """A row's figures at one size, a set for each run."""

    row: Row
    ours: list[Figures]
    theirs: list[Figures]

    @classmethod
    def at_each_size(cls, row: Row, runs: Runs) -> list["Outcome"]:
        def figures(contender: Contender | None, index: int) -> list[Figures]:
            return [results[index] for results in runs[contender][: row.most_runs]] if contender else []

        sizes = range(len(runs[row.ours][0]))
        return [cls(row, figures(row.ours, index), figures(row.theirs, index)) for index in sizes]

    @classmethod
    def of(cls, row: Row, runs: Runs) -> "Outcome":
        outcomes = cls.at_each_size(row, runs)
        if not row.from_size:
            return outcomes[0]
        return min((outcome for outcome in outcomes if outcome.size() >= row.from_size), key=cls.speed)

    def size(self) -> int:
        return int(self.ours[0]["size"])

    def typical(self, side: list[Figures]) -> float:
        return median(float(figures[self.row.figure]) for figures in side)

    def judged(self) -> list[float]:
        """Each ratio is of two runs close in time, so a slow spell of the machine cancels out."""
        ours, theirs = ([figures[self.row.figure] for figures in side] for side in (self.ours, self.theirs))
        if not theirs:
            return ours
        return [own / other if other else inf for own, other in zip(ours, theirs, strict=True)]

    def stated(self, side: list[Figures]) -> str:
        """The p99 stands beside a typical time, and beside a rate if both sides time their operations."""
        figure, shown = self.row.figure, quantity(self.row.figure, self.typical(side))
        compared = figure == "per_second" and has_p99(self.ours) and has_p99(self.theirs)
        if not has_p99(side) or not (compared or figure in {"median_us", "mean_us"}):
            return shown
        return f"{shown} (p99 {quantity('p99_us', median(figures['p99_us'] for figures in side))})"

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
            f"{row.work}, at the worst size: {size_label(self.size())}" if row.from_size else row.work,
            self.stated(self.ours),
            f"{row.against}: {self.stated(self.theirs)}" if self.theirs else "",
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


def curves(sweep: list[Outcome]) -> dict[str, Curve]:
    return {
        "cofab": {outcome.size(): outcome.typical(outcome.ours) for outcome in sweep},
        sweep[0].row.against: {outcome.size(): outcome.typical(outcome.theirs) for outcome in sweep},
    }


def sweep_table(sweeps: dict[str, list[Outcome]]) -> str:
    def cell(outcome: Outcome) -> str:
        return f"{number(outcome.typical(outcome.ours) / 1e6)} ({number(outcome.speed())})"

    heading = ["Size", *(f"{title}, MB/s (ratio)" for title in sweeps)]
    lines = zip(*sweeps.values(), strict=True)
    return markdown(heading, [[size_label(line[0].size()), *map(cell, line)] for line in lines])
