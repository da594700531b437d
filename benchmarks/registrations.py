"""What is counted and not timed: registrations in the Soft-RoCE guest."""

import re
from pathlib import Path

from contenders import TOOLS, BenchError, default_environment, output_of

MOST_REGISTRATIONS = 19


def registrations_line(build: Path) -> str:
    guest = TOOLS / "guest" / "run"
    text = output_of([str(guest), "rxe", str(build / "benchmarks" / "registrations")], default_environment(), 900)
    count = re.search(r"^(\d+) registrations", text, re.MULTILINE)
    if not count:
        raise BenchError(f"the guest gave no count of registrations:\n{text}")
    verdict = "met" if int(count[1]) <= MOST_REGISTRATIONS else "**missed**"
    target = f"at most {MOST_REGISTRATIONS}: {verdict}"
    return f"Registrations at both ends for 1,000 messages of 1 MiB, on Soft-RoCE: {count[1]} ({target})."
