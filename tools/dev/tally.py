"""Adds up test results, kept one JSON object a line as in Meson's testlog.json."""

import argparse
import json
import re
import sys
from dataclasses import dataclass
from pathlib import Path

SUMMARY = re.compile(r"^(\d+) passed, (\d+) failed, (\d+) skipped$", re.MULTILINE)
SKIP = re.compile(r"^SKIP .*$", re.MULTILINE)
# What doctest, pytest, the compilers and the sanitizers say of a failure, and what `report` itself says.
CAUSE = re.compile(r"^(?:TEST CASE:|  values:|  logged:|FAILED |SUMMARY: |.*(?:ERROR|error): ).*$", re.MULTILINE)
MOST_CAUSES = 20


@dataclass
class Count:
    passed: int = 0
    failed: int = 0
    skipped: int = 0


def count(result: str, output: str) -> Count:
    """A program counts as its own summary line says, or else as one test. A bad ending is always a failure."""
    ended_well = result in ("OK", "EXPECTEDFAIL", "SKIP")
    if summaries := SUMMARY.findall(output):
        passed, failed, skipped = map(int, summaries[-1])
        return Count(passed, failed if ended_well else max(failed, 1), skipped)
    if result == "SKIP":
        return Count(skipped=1)
    return Count(passed=1) if ended_well else Count(failed=1)


def record(log: Path, name: str, status: int) -> None:
    output = sys.stdin.buffer.read().decode(errors="replace")
    with log.open("a") as file:
        print(json.dumps({"name": name, "result": "FAIL" if status else "OK", "stdout": output}), file=file)


def report(log: Path, *, brief: bool) -> bool:
    total = Count()
    for line in log.read_text().splitlines():
        test = json.loads(line)
        output = test.get("stdout", "") + "\n" + test.get("stderr", "")
        counted = count(test["result"], output)
        total.passed += counted.passed
        total.failed += counted.failed
        total.skipped += counted.skipped
        if not brief:
            for skip in dict.fromkeys(SKIP.findall(output)):
                print(skip)
        if counted.failed:
            print(f"FAILED {test['name']}")
            # The failure itself may be thousands of lines back, where a log has been cut.
            for cause in list(dict.fromkeys(CAUSE.findall(output)))[:MOST_CAUSES]:
                print(cause)
    print(f"{total.passed} passed, {total.failed} failed" + ("" if brief else f", {total.skipped} skipped"))
    return total.failed == 0 and total != Count()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    recording = commands.add_parser("record", help="add a program's result, with its output on standard input")
    recording.add_argument("log", type=Path)
    recording.add_argument("name")
    recording.add_argument("status", type=int)
    summing = commands.add_parser("sum", help="print the total; fail if a test failed or there was none")
    summing.add_argument("--brief", action="store_true", help="leave out what was skipped")
    summing.add_argument("log", type=Path)

    arguments = parser.parse_args()
    if arguments.command == "record":
        record(arguments.log, arguments.name, arguments.status)
        return 0
    return 0 if report(arguments.log, brief=arguments.brief) else 1


if __name__ == "__main__":
    sys.exit(main())
