"""What is counted and not timed: instructions with callgrind, and registrations in the Soft-RoCE guest."""

import re
import tempfile
from pathlib import Path

from contenders import TOOLS, BenchError, default_environment, output_of
from tables import markdown

# For each mode: the work, and the most that it may take with use_awaitable and with use_awaiter.
OPERATIONS = {
    "asio": ("A bare Asio await (`asio::post`)", None, None),
    "await": ("A 64 B message, both ends, one `co_await` each", 1400, 600),
    "try": ("A 64 B message, both ends, `try_send` and `try_receive`", None, None),
    "round-trip": ("A 64 B round trip, both ends", 3500, 1500),
    "write": ("A 64 B write, both ends, one at a time", None, None),
    "read": ("A 64 B read, both ends, one at a time", None, None),
    "calls": ("A 64 B call, both ends, 64 in flight", None, None),
}
REPEATS = 20_000


def instructions_in(program: Path, mode: str, count: int, flags: list[str]) -> int:
    with tempfile.TemporaryDirectory() as scratch:
        counts = Path(scratch) / "counts"
        command = ["valgrind", "--tool=callgrind", f"--callgrind-out-file={counts}", str(program), mode, str(count)]
        output_of([*command, *flags], default_environment(), 300)
        total = re.search(r"^summary: (\d+)", counts.read_text(encoding="utf-8"), re.MULTILINE)
    if not total:
        raise BenchError(f"callgrind gave no total for {mode}")
    return int(total[1])


def instructions_table(build: Path) -> str:
    """The difference between two runs leaves out start-up and warming."""
    program = build / "benchmarks" / "overhead"

    def cell(mode: str, flags: list[str], most: int | None) -> str:
        longer, shorter = (instructions_in(program, mode, count, flags) for count in (2 * REPEATS, REPEATS))
        return judged((longer - shorter) / REPEATS, most)

    body = [
        [work, cell(mode, [], awaitable), cell(mode, ["--awaiter"], awaiter)]
        for mode, (work, awaitable, awaiter) in OPERATIONS.items()
    ]
    return markdown(["Instructions, over an in-memory link", "`use_awaitable`", "`use_awaiter`"], body)


def registrations_line(build: Path) -> str:
    guest = TOOLS / "guest" / "run"
    text = output_of([str(guest), "rxe", str(build / "benchmarks" / "registrations")], default_environment(), 900)
    count = re.search(r"^(\d+) registrations", text, re.MULTILINE)
    if not count:
        raise BenchError(f"the guest gave no count of registrations:\n{text}")
    return f"Registrations at both ends for 1,000 messages of 1 MiB, on Soft-RoCE: {judged(int(count[1]), 19)}."


def judged(count: float, most: int | None) -> str:
    if most is None:
        return f"{count:,.0f}"
    return f"{count:,.0f} (at most {most:,}: {'met' if count <= most else '**missed**'})"
