#!/usr/bin/env python3
"""Counts the instructions of each operation with callgrind, and fails if one is 5% from what the manual says."""

import argparse
import re
import sys
import tempfile
from collections import Counter
from functools import cache
from pathlib import Path

from contenders import BenchError, default_environment, output_of
from tables import markdown

PAGE = Path(__file__).resolve().parent.parent / "docs" / "performance.md"
BLOCK = re.compile(r"(?<=<!-- counts -->\n).*(?=<!-- end of counts -->)", re.DOTALL)
TOLERANCE = 0.05
REPEATS = 6400

# By the mode of benchmarks/overhead: the work, and its target with use_awaiter.
OPERATIONS = {
    "await": ("A message, in a stream of them", 600),
    "round-trip": ("A round trip", 1200),
    "writes": ("A write, 64 in flight", None),
    "read": ("A read, one at a time", None),
    "calls": ("A call to a function, 64 in flight", 2400),
    "call": ("A call to a function, one at a time", None),
    "coroutine-calls": ("A call to a coroutine, 64 in flight", None),
}
# A function belongs to the first stage that matches its name, with all that was inlined into it.
STAGES = {
    "Copying the bytes": r"memcpy|memmove",
    "The ring": r"bench::memory_|bare_rings",
    "Serving: limits and statistics": r"connection::|server_core|quota::|typed_procedure|parse_call|begin_reply",
    "The coroutines and their awaiters": r"anonymous namespace\)::(repeat|receive|call)|awaiter|asio::|executor_of",
    "Matching replies to calls": r"rpc::",
    "Sending: windows, order and packing": r"send_now|try_send|frame_writer|outbox",
    "Checking a frame, and queueing its messages": r"on_frame",
    "Receives that can be cancelled": r"receive_|message|inbox|wait_readable|operator new",
    "The loop: timers, budgets and the memory gate": r"loop::|clock_gettime|session_core::pump",
    "Other": r"",
}
TOKENS: list[list[str]] = [[], ["--awaiter"]]
STAGED = {"floor": "Bare rings", "round-trip": "Round trip", "call": "Call", "calls": "Call, 64 in flight"}


def by_function(command: list[str]) -> Counter[str]:
    with tempfile.TemporaryDirectory() as scratch:
        profile = Path(scratch) / "profile"
        callgrind = ["valgrind", "--tool=callgrind", "--compress-strings=no", f"--callgrind-out-file={profile}"]
        output_of([*callgrind, *command], default_environment(), 600)
        text = profile.read_text(encoding="utf-8")
    own = re.sub(r"^calls=.*\n.*\n", "", text, flags=re.MULTILINE)  # The line after a call has the callee's cost.
    counts: Counter[str] = Counter()
    for section in own.split("\nfn=")[1:]:
        name, _, lines = section.partition("\n")
        counts[name] += sum(map(int, re.findall(r"^[-+*\d]+ (\d+)$", lines, re.MULTILINE)))
    return counts


@cache
def by_stage(program: Path, mode: str, *flags: str) -> dict[str, float]:
    """The difference between two runs leaves out start-up and warming."""
    counts, shorter = (by_function([str(program), mode, str(count), *flags]) for count in (2 * REPEATS, REPEATS))
    counts.subtract(shorter)
    stages = dict.fromkeys(STAGES, 0.0)
    for name, count in counts.items():
        stages[next(stage for stage, pattern in STAGES.items() if re.search(pattern, name))] += count / REPEATS
    return stages


def totals(program: Path, mode: str) -> list[float]:
    return [sum(by_stage(program, mode, *flags).values()) for flags in TOKENS]


def tables(program: Path) -> str:
    def row(mode: str, work: str, most: int | None) -> list[str]:
        counts = totals(program, mode)
        target = f"at most {most:,}: {'met' if counts[1] <= most else '**missed**'}" if most else ""
        return [work, *(f"{count:,.0f}" for count in counts), target]

    heading = ["Instructions at both ends, for 64 B", "`use_awaitable`", "`use_awaiter`", "Target for `use_awaiter`"]
    whole = markdown(heading, [row(mode, *terms) for mode, terms in OPERATIONS.items()])
    columns = [by_stage(program, mode, "--awaiter") for mode in STAGED]
    body = [[stage, *(f"{column[stage]:,.0f}" if column[stage] >= 1 else "" for column in columns)] for stage in STAGES]
    return f"{whole}\n\n{markdown(['Instructions by stage, with `use_awaiter`', *STAGED.values()], body)}"


def departures(program: Path, manual: str) -> list[str]:
    found = []
    for mode, (work, _) in OPERATIONS.items():
        row = re.search(rf"^\| {re.escape(work)} +\| ([\d,]+) +\| ([\d,]+) ", manual, re.MULTILINE)
        if not row:
            raise BenchError(f"{PAGE} has no counts for {work!r}: run this with --write")
        for token, text, count in zip(
            ("use_awaitable", "use_awaiter"), row.groups(), totals(program, mode), strict=True
        ):
            if abs(count / int(text.replace(",", "")) - 1) > TOLERANCE:
                found.append(
                    f"error: {work}, with {token}, takes {count:,.0f} instructions, and the manual says {text}"
                )
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, required=True, help="benchmarks/overhead, from a release build")
    parser.add_argument("--write", action="store_true", help="put the counts in docs/performance.md")
    given = parser.parse_args()
    counted = tables(given.program)
    print(counted)
    page = PAGE.read_text(encoding="utf-8")
    if given.write:
        page = BLOCK.sub(lambda _: f"\n{counted}\n\n", page)
        PAGE.write_text(page, encoding="utf-8")
    if found := departures(given.program, page):
        sys.exit("\n".join([*found, "If that is intended, run this with --write."]))


if __name__ == "__main__":
    try:
        main()
    except (BenchError, OSError) as failure:
        sys.exit(f"instructions: error: {failure}")
