#!/usr/bin/env python3
"""Runs `cofab perf` as a user would. Usage: perf.py PATH_OF_COFAB [unittest's arguments]."""

import contextlib
import json
import os
import pty
import select
import signal
import socket
import subprocess
import sys
import threading
import unittest
import unittest.mock
from collections.abc import Iterator
from pathlib import Path
from typing import Any

TOOL = sys.argv.pop(1)
TIME_LIMIT = 60
BRIEFLY = "--duration 0.03"


def run(arguments: str) -> "subprocess.CompletedProcess[str]":
    return subprocess.run([TOOL, *arguments.split()], capture_output=True, text=True, timeout=TIME_LIMIT, check=False)


@contextlib.contextmanager
def started(arguments: str, stderr: int = subprocess.PIPE) -> Iterator["subprocess.Popen[str]"]:
    """In a process group of its own, as under a shell."""
    command = [TOOL, *arguments.split()]
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=stderr, text=True, env=environment, start_new_session=True
    ) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def server(arguments: str = "") -> Iterator[tuple["subprocess.Popen[str]", str]]:
    with started(f"perf latency --listen 127.0.0.1:0 --json {arguments}") as process:
        assert process.stdout
        yield process, json.loads(process.stdout.readline())["listening"]


@contextlib.contextmanager
def measuring(arguments: str) -> Iterator[tuple["subprocess.Popen[str]", int]]:
    """A client that has shown its progress on a terminal, and that terminal."""
    screen, terminal = pty.openpty()
    try:
        with started(f"{arguments} --duration 600 --warm-up 0", terminal) as process:
            os.close(terminal)
            shown = b""
            while b"measuring" not in shown:
                shown += os.read(screen, 4096)
            yield process, screen
    finally:
        os.close(screen)


def relay_with_one_fault(door: socket.socket, address: str) -> None:
    """Flips one bit in each direction, half way through the first transfer of 1 MiB."""
    host, port = address.split(":")
    with contextlib.suppress(OSError), door.accept()[0] as near, socket.create_connection((host, int(port))) as far:
        until_fault = {near: 1 << 19, far: 1 << 19}
        while ready := select.select([near, far], [], [], TIME_LIMIT)[0]:
            for source in ready:
                data = bytearray(source.recv(1 << 16))
                if not data:
                    return
                if 0 <= until_fault[source] < len(data):
                    data[until_fault[source]] ^= 1 if source is near else 2
                until_fault[source] -= len(data)
                (far if source is near else near).sendall(data)


class Perf(unittest.TestCase):
    def measure(self, arguments: str, sizes: list[int]) -> Any:
        done = run(f"perf {arguments} {BRIEFLY} --verify --json")
        self.assertEqual(done.returncode, 0, done.stderr)
        report = json.loads(done.stdout)
        self.assertEqual([result["size"] for result in report["results"]], sizes)
        for result in report["results"]:
            self.assertTrue(result["verified"])
            self.assertGreater(result["operations"], 0)
            self.assertGreaterEqual(result["seconds"], 0.03)
            self.assertAlmostEqual(result["per_second"] * result["seconds"] / result["operations"], 1)
            self.assertAlmostEqual(result["bytes_per_second"], result["per_second"] * result["size"], delta=1)
            self.assertGreater(min(result["client_cpu_percent"], result["server_cpu_percent"]), 0)
            if result["test"] != "rate":
                self.assertTrue(0 < result["median_us"] <= result["p99_us"] <= result["p999_us"], result)
                self.assertLess(result["p999_us"], result["seconds"] * 1.01e6)
        return report

    def test_latency(self) -> None:
        report = self.measure("latency --local --size 0,64,200K --idle-sessions 3", [0, 64, 200 << 10])
        self.assertEqual(report["idle_sessions"], 3)
        self.assertEqual(len(set(report["cores"])), 2 if len(os.sched_getaffinity(0)) > 1 else 0)

    def test_rate(self) -> None:
        self.measure("rate --local --size 0:3,20000,1M", [0, 1, 2, 3, 20000, 1 << 20])
        self.measure("rate --local --try --depth 3 --size 64,20000,200k", [64, 20000, 200 << 10])

    def test_transfers(self) -> None:
        for test in ("write", "read"):
            with self.subTest(test):
                self.measure(f"{test} --local --depth 3 --size 1,4097,1025K", [1, 4097, 1025 << 10])
                report = self.measure(f"{test} --local --depth 2 --batch 100 --size 4K", [4096])
                self.assertEqual(report["results"][0]["operations"] % 100, 0)

    def test_atomic(self) -> None:
        self.measure("atomic --local --depth 4", [8])

    def test_rpc(self) -> None:
        self.measure("rpc --local --size 0,64,200K", [0, 64, 200 << 10])
        self.measure("rpc --local --depth 64", [64])

    def test_a_leading_zero_is_not_octal(self) -> None:
        self.assertEqual(self.measure("rpc --local --depth 010 --size 010", [10])["results"][0]["depth"], 10)

    def test_a_failure_keeps_the_sizes_that_were_finished(self) -> None:
        with unittest.mock.patch.dict(os.environ, COFAB_MAX_MESSAGE_SIZE="1MiB"):
            done = run(f"perf rate --local --size 512K,2M --json {BRIEFLY}")
        self.assertEqual(done.returncode, 1)
        self.assertIn("max_message_size", done.stderr)
        self.assertEqual([result["size"] for result in json.loads(done.stdout)["results"]], [512 * 1024])

    def test_shared_memory(self) -> None:
        for test in ("latency", "rate", "write", "read"):
            with self.subTest(test):
                report = self.measure(f"{test} --local --provider shm --size 64,1M", [64, 1 << 20])
                self.assertEqual(report["provider"], "shm")

    def test_threads(self) -> None:
        self.assertEqual(self.measure("write --local --threads 3 --size 64,200K", [64, 200 << 10])["threads"], 3)
        with server("--threads 2") as (_, address):
            self.measure(f"rpc {address} --threads 3", [64])
        for kind in ("--scalable", "--scalable=shared"):
            with self.subTest(kind):
                report = self.measure(f"atomic --local --threads 2 --provider sockets {kind}", [8])
                self.assertEqual(report["endpoints"], "scalable_shared_receive" if "=" in kind else "scalable")

    def test_verify_finds_a_flipped_bit(self) -> None:
        with server("--provider tcp") as (_, address):
            for test in ("latency", "rate", "write", "read"):
                with self.subTest(test), socket.create_server(("127.0.0.1", 0)) as door:
                    threading.Thread(target=relay_with_one_fault, args=(door, address), daemon=True).start()
                    relay = f"127.0.0.1:{door.getsockname()[1]}"
                    done = run(f"perf {test} {relay} --provider tcp --size 1M --depth 1 --verify {BRIEFLY}")
                    self.assertEqual(done.returncode, 1)
                    self.assertRegex(done.stderr, "failed verification: .*, 1 corrupt")

    def test_server_takes_any_test_and_ends_cleanly(self) -> None:
        with server() as (process, address):
            self.measure(f"atomic {address}", [8])
            table = run(f"perf rate {address} --size 4K {BRIEFLY}").stdout
            self.assertRegex(table, r"median us +p99 us +p99.9 us.*\n +4K ")
            self.assertNotIn("\033", table)
            self.assertEqual(run(f"perf rate --listen {address}").returncode, 1)
            process.send_signal(signal.SIGINT)
            self.assertEqual(process.communicate(timeout=TIME_LIMIT), ("", ""))
            self.assertEqual(process.returncode, 0)

    def test_ctrl_c_ends_both_processes(self) -> None:
        with measuring("perf rate --local --try --json") as (process, _):
            child = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text(encoding="ascii").strip()
            os.killpg(process.pid, signal.SIGINT)
            self.assertEqual(json.loads(process.communicate(timeout=TIME_LIMIT)[0])["results"], [])
            self.assertEqual(process.returncode, 130)
            self.assertFalse(Path(f"/proc/{int(child)}").exists())

    def test_lost_server_fails_the_client(self) -> None:
        with server() as (process, address), measuring(f"perf write {address}") as (client, screen):
            process.kill()
            shown = b""
            while b"the test failed" not in shown:
                shown += os.read(screen, 4096)
            self.assertEqual(client.wait(TIME_LIMIT), 1)

    def test_bad_input_is_named(self) -> None:
        with socket.socket() as deaf:
            deaf.bind(("127.0.0.1", 0))
            for arguments, complaint in {
                "perf": "latency rate write read atomic rpc",
                "perf sped": "sped",
                "perf rate": "--listen",
                "perf rate --local --listen 127.0.0.1:0": "excludes",
                "perf rate --local --size 4X": '"4X" is not a size',
                "perf rate --local --size 99999999999999999999": "over the limit of 1G",
                "perf rate --local --size 1M:1K": "small to large",
                "perf rate --local --size 1G --depth 5": "the limit is 4G",
                "perf rate --local --depth 0": "--depth",
                "perf rate --local --duration nan": "--duration",
                "perf atomic --local --size 16": "not 16",
                "perf rate --local --provider nonesuch": "nonesuch",
                "perf rate --local --threads 0": "--threads",
                "perf rate --local --threads 1024 --pin": "2048 cores",
                "perf rate --local --scalable": "no scalable endpoints",
                "perf rate --local --scalable=some": "shared",
                "perf rate --local --scalable --provider sockets --threads 17": "17 transmit contexts",
                f"perf rate 127.0.0.1:{deaf.getsockname()[1]}": "cannot connect",
            }.items():
                with self.subTest(arguments):
                    done = run(arguments)
                    self.assertGreater(done.returncode, 0)
                    self.assertIn(complaint, done.stderr)
                    self.assertEqual(done.stdout, "")


if __name__ == "__main__":
    unittest.main()
