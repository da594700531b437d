"""Counts cofab's own instructions with callgrind, over a link that costs next to nothing."""

import re
import tempfile
from pathlib import Path

from contenders import BenchError, default_environment, output_of

OPERATIONS = {
    "asio": "A bare Asio await (`asio::post`)",
    "await": "A 64 B message, both ends, one `co_await` each",
    "try": "A 64 B message, both ends, `try_send` and `try_receive`",
    "round-trip": "A 64 B round trip, both ends",
    "write": "A 64 B write, one at a time",
    "read": "A 64 B read, one at a time",
}
REPEATS = 20_000


def instructions_in(program: Path, mode: str, count: int) -> int:
    with tempfile.TemporaryDirectory() as scratch:
        counts = Path(scratch) / "counts"
        command = ["valgrind", "--tool=callgrind", f"--callgrind-out-file={counts}", str(program), mode, str(count)]
        output_of(command, default_environment(), 300)
        total = re.search(r"^summary: (\d+)", counts.read_text(encoding="utf-8"), re.MULTILINE)
    if not total:
        raise BenchError(f"callgrind gave no total for {mode}")
    return int(total[1])


def instructions_table(build: Path) -> str:
    """The difference between two runs leaves out start-up and warming."""
    program = build / "benchmarks" / "overhead"
    lines = ["| Over an in-memory link | Instructions |", "|---|---|"]
    for mode, work in OPERATIONS.items():
        more = instructions_in(program, mode, 2 * REPEATS) - instructions_in(program, mode, REPEATS)
        lines.append(f"| {work} | {more / REPEATS:,.0f} |")
    return "\n".join(lines)
