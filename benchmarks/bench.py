#!/usr/bin/env python3
"""Runs cofab beside its peers on loopback, and reports each median ratio against its target."""

import argparse
import json
import os
import platform
import re
import shutil
import sys
import time
from dataclasses import replace
from pathlib import Path

import chart
from contenders import Bench, BenchError, Best, Figures, InOtherBuild, Ucx, cofab, default_environment, output_of
from registrations import registrations_line
from rows import BESIDE_UCX, BOUNDARIES, IN_MANUAL, ROWS, STREAMS, Row
from tables import Outcome, Runs, curves, sweep_table, targets_table

PAGE = Path(__file__).resolve().parent.parent / "docs" / "performance.md"
CHART = PAGE.with_suffix(".svg")
RESULTS = re.compile(r"(?<=<!-- results -->\n).*(?=<!-- end of results -->)", re.DOTALL)
MOST_DISTURBANCE = 0.05


def selects(choice: str, name: str) -> bool:
    return name == choice or (choice.endswith("-") and name.startswith(choice))


def parse_arguments() -> argparse.Namespace:
    names = [*(row.name for row in ROWS), "registrations"]
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"Rows: {', '.join(names)}.")
    parser.add_argument("--build", type=Path, required=True, help="a Meson build directory, already built")
    parser.add_argument("--only", action="append", metavar="ROW", help="a row, or a prefix such as bulk-; repeatable")
    parser.add_argument("--runs", type=int, default=7, help="runs of each contender (default: 7)")
    parser.add_argument("--duration", type=float, default=0.4, help="seconds that a run measures for (default: 0.4)")
    parser.add_argument("--write", action="store_true", help="measure what docs/performance.md shows, and put it there")
    parser.add_argument("--against", type=Path, metavar="BUILD", help="compare each row with itself in another build")
    given = parser.parse_args()
    if given.runs < 1 or not 0 < given.duration <= 3600:
        parser.error("--runs must be at least 1, and --duration above 0 and at most 3600")
    if given.write and (given.only or given.against):
        parser.error("--write replaces every result, so it cannot go with --only or --against")
    for choice in given.only or []:
        if not any(selects(choice, name) for name in names):
            parser.error(f"there is no row called {choice!r}; the rows are {', '.join(names)}")
    given.names = {name for name in names if any(selects(choice, name) for choice in given.only or [name])}
    if given.write:
        given.names = set(IN_MANUAL)
    return given


def meson_info(build: Path, topic: str) -> Figures:
    path = build / "meson-info" / f"intro-{topic}.json"
    if not path.is_file():
        raise BenchError(f"{build} is not a Meson build directory")
    return {entry["name"]: entry for entry in json.loads(path.read_text(encoding="utf-8"))}


def prepare(bench: Bench, rows: list[Row], *, write: bool) -> str:
    """Checks what can be checked early. Returns the event loop's name."""
    options = meson_info(bench.build, "buildoptions")
    if options["optimization"]["value"] not in {"2", "3"} or options["b_sanitize"]["value"] not in ("none", []):
        if write:
            raise BenchError("--write needs a release build without sanitizers")
        print("warning: this is not a release build, so the figures say little", file=sys.stderr)
    if write and not RESULTS.search(PAGE.read_text(encoding="utf-8")):
        raise BenchError(f"{PAGE} has lost the comments that mark its results")
    if any(isinstance(row.theirs, Ucx | Best) for row in rows) and not shutil.which("ucx_perftest"):
        raise BenchError("ucx_perftest is missing: install ucx-utils, or choose other rows with --only")

    # The tool chooses the two cores, and UCX is given the same.
    trial = cofab("latency", duration_scale=0.01).report(bench)
    bench.cores = trial["cores"]
    if not bench.cores:
        raise BenchError("the contenders spin, so they need two cores, and only one is allowed")
    return str(trial["event_loop"])


def alternate(bench: Bench, rows: list[Row], runs: int) -> Runs:
    """Runs each contender in turn, and backwards every other time, so that none always goes first."""
    results: Runs = {}
    for run in range(runs):
        due = (row for row in rows if run < (row.most_runs or runs))
        order = list(dict.fromkeys(side for row in due for side in (row.ours, row.theirs) if side))
        if run % 2:
            order.reverse()
        for done, contender in enumerate(order):
            if sys.stderr.isatty():
                print(f"\r\033[Krun {run + 1} of {runs}: {done + 1} of {len(order)}", end="", file=sys.stderr)
            results.setdefault(contender, []).append(contender.run(bench))
    if sys.stderr.isatty():
        print("\r\033[K", end="", file=sys.stderr)
    return results


def beside_itself(row: Row, build: Path) -> Row:
    """The same figure from another build, of which it may lose 5%."""
    least, most = (0.95, None) if row.figure.endswith("per_second") else (None, 1.05)
    other = InOtherBuild(row.ours, build.resolve())
    return replace(row, against="the other build", theirs=other, at_least=least, at_most=most)


def describe_machine(bench: Bench, event_loop: str) -> str:
    model = re.search(r"^model name\s*: (.*)$", Path("/proc/cpuinfo").read_text(encoding="utf-8"), re.MULTILINE)
    kernel = ".".join(platform.release().split(".")[:2])
    compiler = meson_info(bench.build, "targets")["footprint"]["target_sources"][0]["compiler"]
    libraries = meson_info(bench.build, "dependencies")
    parts = [
        f"{model[1] if model else platform.machine()} with {os.cpu_count()} CPUs",
        f"Linux {kernel}",
        output_of([*compiler, "--version"], default_environment(), 30).splitlines()[0],
        *(f"{name} {libraries[name]['version']}" for name in ("libfabric", "asio") if name in libraries),
        event_loop,
    ]
    if shutil.which("ucx_info"):
        version = re.search(r"\d+\.\d+\.\d+", output_of(["ucx_info", "-v"], default_environment(), 30))
        parts += [f"UCX {version[0]}"] if version else []
    return ", ".join(parts)


def seconds_taken_by_others(cores: list[int]) -> float:
    """User time and stolen time on `cores` since boot, less our own. Kernel time is too loosely attributed to count."""
    lines = (line.split() for line in Path("/proc/stat").read_text(encoding="ascii").splitlines())
    names = {f"cpu{core}" for core in cores}
    ticks = sum(int(row[1]) + int(row[2]) + int(row[8]) for row in lines if row[0] in names)
    return ticks / os.sysconf("SC_CLK_TCK") - os.times().children_user


def main() -> None:
    given = parse_arguments()
    bench = Bench(given.build.resolve(), given.duration)
    rows = [row for row in ROWS if row.name in given.names]
    if given.against:
        rows = [beside_itself(row, given.against) for row in {(row.ours, row.figure): row for row in rows}.values()]
    event_loop = prepare(bench, rows, write=given.write)
    began, taken_before = time.monotonic(), seconds_taken_by_others(bench.cores)
    sections: list[str] = []

    def add(section: str) -> None:
        print(section, end="\n\n", flush=True)
        sections.append(section)

    add(f"Measured on {describe_machine(bench, event_loop)}.\nMedians of {given.runs} runs of {given.duration:g} s.")
    results = alternate(bench, rows, given.runs)
    outcomes = [Outcome.of(row, results) for row in rows]
    if outcomes:
        add(targets_table(outcomes))
    titles = {f"sweep-{test}": what.capitalize() for test, what in STREAMS.items()}
    sweeps = {titles[row.name]: Outcome.at_each_size(row, results) for row in rows if row.name in titles}
    if given.write:
        sections.append(f"![Bandwidth against size, for cofab and hand-written libfabric]({CHART.name})")
    elif sweeps:
        add(sweep_table(sweeps))
    if "registrations" in given.names:
        add(registrations_line(bench.build))
    # Contenders that spin lose more to a busy machine than cofab does, so a target could seem met when it is not.
    disturbance = (seconds_taken_by_others(bench.cores) - taken_before) / (2 * (time.monotonic() - began))
    if disturbance > MOST_DISTURBANCE:
        add(f"**Other programs took {disturbance:.0%} of the two cores, so these results cannot be trusted.**")
    if given.write:
        panels = {title: curves(sweep) for title, sweep in sweeps.items()}
        CHART.write_text(chart.draw(panels, BOUNDARIES), encoding="utf-8")
        speeds = {outcome.row.name: outcome.speed() for outcome in outcomes}
        bars = {label: speeds[name] for name, label in BESIDE_UCX.items()}
        CHART.with_stem("ucx").write_text(chart.draw_bars("cofab's speed, where UCX's is 1", bars), encoding="utf-8")
        page = RESULTS.sub(lambda _: "\n" + "\n\n".join(sections) + "\n\n", PAGE.read_text(encoding="utf-8"))
        PAGE.write_text(page, encoding="utf-8")


if __name__ == "__main__":
    try:
        main()
    except (BenchError, OSError) as failure:
        sys.exit(f"bench: error: {failure}")
    except KeyboardInterrupt:
        sys.exit(130)
