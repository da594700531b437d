#!/usr/bin/env python3
"""The cofab tool with GPU memory, on whichever libcuda.so.1 the linker finds."""

import json
import subprocess
import sys
import unittest
from typing import Any

TOOL = sys.argv.pop(1)


def run(*arguments: str) -> Any:
    return json.loads(
        subprocess.run([TOOL, *arguments, "--json"], stdout=subprocess.PIPE, timeout=100, check=True).stdout
    )


class WithGpu(unittest.TestCase):
    def test_perf_checks_every_byte_and_says_which_way_it_went(self) -> None:
        for test, more in (("write", ["--size", "3M"]), ("read", ["--size", "4K", "--batch", "50"])):
            report = run("perf", test, "--local", "--gpu", "--verify", "--duration", "0.1", "--provider", "tcp", *more)
            [result] = report["results"]
            self.assertGreaterEqual(result["gpu"]["staged_bytes"], result["operations"] * result["size"])
            self.assertEqual(result["gpu"]["direct_bytes"], 0)

    def test_perf_names_a_gpu_that_does_not_exist(self) -> None:
        command = [TOOL, "perf", "write", "--local", "--gpu=99"]
        ended = subprocess.run(command, capture_output=True, text=True, timeout=100, check=False)
        self.assertNotEqual(ended.returncode, 0)
        self.assertIn("there is no GPU 99", ended.stderr)

    def test_check_tries_the_promises(self) -> None:
        rows = {row["name"]: row for row in run("check", "--local", "--gpu", "--provider", "tcp")["check"]["promises"]}
        self.assertEqual({row["result"] for row in rows.values()}, {"passed"})
        self.assertIn("staged", rows["RMA"]["detail"])

    def test_doctor_says_why_memory_is_staged(self) -> None:
        [path] = run("doctor", "--provider", "tcp")["gpus"][0]["paths"]
        self.assertFalse(path["direct"])
        self.assertIn("this is tcp", path["reason"])


if __name__ == "__main__":
    outcome = unittest.main(exit=False).result
    failed = len(outcome.failures) + len(outcome.errors)
    print(f"{outcome.testsRun - failed} passed, {failed} failed")
    sys.exit(1 if failed else 0)
