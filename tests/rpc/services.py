#!/usr/bin/env python3
"""Runs one of the example services as a user would. Usage: services.py PROGRAM TEST_CLASS."""

import contextlib
import http.client
import os
import random
import re
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import unittest
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from unittest import mock

PROGRAM = sys.argv.pop(1)
TIME_LIMIT = 120
MIB = 1 << 20
# What the tests of admission run under: this machine's provider, and on an RDMA device its address.
PROVIDER = {name: os.environ[name] for name in ["COFAB_PROVIDER"] if name in os.environ}
HOST = os.environ.get("COFAB_TEST_HOST", "127.0.0.1")
# The relay carries one TCP connection, and proving a secret takes two.
os.environ["COFAB_PROVIDER"] = "tcp"
for variable in ("COFAB_SECRET", "COFAB_SECRET_FILE"):
    os.environ.pop(variable, None)


def run(*arguments: object) -> "subprocess.CompletedProcess[str]":
    command = [PROGRAM, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=TIME_LIMIT, check=False)


@contextlib.contextmanager
def started(*arguments: object, under: Sequence[str] = ()) -> Iterator["subprocess.Popen[str]"]:
    command = [*under, PROGRAM, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def last_word(process: "subprocess.Popen[str]") -> str:
    assert process.stdout
    return "".join(process.stdout.readline().split()[-1:])


@contextlib.contextmanager
def relay(address: str, part_way: Callable[[bytearray], object]) -> Iterator[str]:
    """Passes one connection on, and shows `part_way` what follows the server's first MiB, until it returns None."""

    def carry(door: socket.socket) -> None:
        host, port = address.split(":")
        with contextlib.suppress(OSError), door.accept()[0] as near, socket.create_connection((host, int(port))) as far:
            left, watching = MIB, True
            while ready := select.select([near, far], [], [], TIME_LIMIT)[0]:
                for source in ready:
                    data = bytearray(source.recv(1 << 16))
                    if not data:
                        return
                    if source is far:
                        if watching and left <= 0:
                            watching = part_way(data) is not None
                        left -= len(data)
                    (far if source is near else near).sendall(data)

    with socket.create_server(("127.0.0.1", 0)) as door:
        threading.Thread(target=carry, args=(door,), daemon=True).start()
        yield f"127.0.0.1:{door.getsockname()[1]}"


def flip(data: bytearray) -> str | None:
    """Damages a run of one repeated word, which is a payload and never a header."""
    found = re.search(rb"(?s)(?!\0{8})(.{8})\1{31}", data)
    if not found:
        return "not yet"
    data[found.start() + 128] ^= 1
    return None


class Service(unittest.TestCase):
    server: "subprocess.Popen[str]"

    def start(self, *arguments: object) -> None:
        stack = contextlib.ExitStack()
        self.addCleanup(stack.close)
        self.server = stack.enter_context(started("serve", "--public", "--listen", "127.0.0.1:0", *arguments))

    def check_admission(self, serving: Sequence[object], use: Callable[[str], Sequence[object]]) -> None:
        command = ["serve", "--listen", f"{HOST}:0", *serving]
        with mock.patch.dict(os.environ):
            del os.environ["COFAB_PROVIDER"]
            os.environ.update(PROVIDER)
            with started(*command) as unguarded:
                self.assertEqual(last_word(unguarded), "", "it listens without a secret")
                self.assertIn("or pass --public", unguarded.communicate(timeout=TIME_LIMIT)[1])
                self.assertEqual(unguarded.returncode, 1)
            os.environ["COFAB_SECRET"] = "sesame"
            with started(*command) as server:
                address = next(word for word in iter(lambda: last_word(server), "") if ":" in word)
                done = run(*use(address))
                self.assertEqual(done.returncode, 0, done.stderr)
                del os.environ["COFAB_SECRET"]
                self.assert_fails(run(*use(address)), "secret")

    def assert_ends_cleanly(self) -> None:
        self.assertEqual(self.server.communicate(timeout=TIME_LIMIT), ("drained\n", ""))
        self.assertEqual(self.server.returncode, 0)

    def assert_fails(self, done: "subprocess.CompletedProcess[str]", cause: str) -> None:
        self.assertEqual(done.returncode, 1, done.stderr)
        self.assertIn(cause, done.stderr)


class Echo(unittest.TestCase):
    def test_echoes_in_thirty_lines(self) -> None:
        done = run()
        self.assertEqual((done.returncode, done.stdout), (0, "hello\n"))
        source = Path(__file__).parents[2] / "examples/services/rpc_echo.cpp"
        self.assertLessEqual(len(source.read_text().splitlines()), 30)


class FileServer(Service):
    def setUp(self) -> None:
        directory = tempfile.TemporaryDirectory()
        self.addCleanup(directory.cleanup)
        self.base = Path(directory.name)
        self.root, self.out = self.base / "root", self.base / "out"
        (self.root / "deep").mkdir(parents=True)
        self.out.mkdir()
        self.large = random.Random(1).randbytes(9 * MIB + 7)
        (self.root / "large").write_bytes(self.large)
        self.copy = self.out / "copy"
        self.copy.write_bytes(b"before")
        self.start(self.root)
        self.address = last_word(self.server)

    def assert_nothing_changed(self) -> None:
        self.assertEqual(list(self.out.iterdir()), [self.copy])
        self.assertEqual(self.copy.read_bytes(), b"before")

    def test_files_are_only_for_those_with_the_secret(self) -> None:
        (self.root / "private").write_bytes(self.large[:MIB])
        (self.root / "private").chmod(0o600)
        self.check_admission([self.root], lambda address: ["get", address, "private", self.copy])
        self.assertTrue(self.copy.read_bytes() == self.large[:MIB])

    def test_files_arrive_whole_with_progress(self) -> None:
        (self.root / "link").symlink_to("deep/a file")
        for size in (0, 1, 256 << 10, len(self.large)):
            (self.root / "deep/a file").write_bytes(self.large[:size])
            done = run("get", self.address, "deep/../link", self.copy)
            self.assertEqual(done.returncode, 0, done.stderr)
            self.assertTrue(self.copy.read_bytes() == self.large[:size])
        self.assertRegex(done.stderr, r"(?s) 5\d% of .*100% of")
        self.server.terminate()
        self.assert_ends_cleanly()

    def test_an_open_that_a_rename_disturbed_is_tried_again(self) -> None:
        every_other = ["strace", "-D", "-o", os.devnull, "-e", "inject=openat2:error=EAGAIN:when=1+2"]
        with started("serve", "--public", self.root, "--listen", "127.0.0.1:0", under=every_other) as server:
            done = run("get", last_word(server), "deep/../large", self.copy)
        self.assertEqual(done.returncode, 0, done.stderr)

    def test_more_clients_than_buffers(self) -> None:
        with contextlib.ExitStack() as stack:
            copies = [self.out / str(number) for number in range(4)]
            clients = [stack.enter_context(started("get", self.address, "large", copy)) for copy in copies]
            for client, copy in zip(clients, copies, strict=True):
                self.assertEqual(client.wait(TIME_LIMIT), 0)
                self.assertTrue(copy.read_bytes() == self.large)

    def test_serves_only_regular_files_under_its_root(self) -> None:
        secret = self.base / "secret"
        secret.write_text("secret")
        (self.root / "absolute").symlink_to(secret)
        (self.root / "up").symlink_to("..")
        os.mkfifo(self.root / "fifo")
        causes = {
            "outside the served directory": ["../secret", "deep/../../secret", str(secret), "absolute", "up/secret"],
            "not a regular file": ["fifo", "deep"],
            "No such file": ["missing"],
        }
        for cause, paths in causes.items():
            for path in paths:
                with self.subTest(path):
                    self.assert_fails(run("get", self.address, path, self.copy), cause)
        self.assert_nothing_changed()

    def test_a_flipped_bit_fails_the_checksum(self) -> None:
        (self.root / "large").write_bytes(b"repeated" * MIB)
        with relay(self.address, flip) as address:
            self.assert_fails(run("get", address, "large", self.copy), "checksum is wrong")
        self.assert_nothing_changed()

    def test_a_file_that_changes_is_not_delivered(self) -> None:
        with relay(self.address, lambda _: os.truncate(self.root / "large", 10 * MIB)) as address:
            self.assert_fails(run("get", address, "large", self.copy), "changed during the download")
        self.assert_nothing_changed()

    def test_sigterm_in_the_middle_of_a_download(self) -> None:
        os.truncate(self.root / "large", 1 << 36)
        with relay(self.address, lambda _: self.server.terminate()) as address:
            done = run("get", address, "large", self.copy)
        self.assertEqual(done.returncode, 1)
        self.assertRegex(done.stderr, "no server was ready")
        self.assert_ends_cleanly()
        self.assert_nothing_changed()

    def test_a_download_outlives_a_restart_of_its_server(self) -> None:
        os.truncate(self.root / "large", 200 * MIB)
        with started("get", self.address, "large", self.copy) as client:
            assert client.stderr
            self.assertIn("% of", client.stderr.readline())
            self.server.kill()
            self.server.wait()
            with started("serve", "--public", "--listen", self.address, self.root):
                self.assertEqual(client.wait(TIME_LIMIT), 0, client.stderr.read())
        self.assertTrue(self.copy.read_bytes() == (self.root / "large").read_bytes())

    def test_an_interrupted_client_leaves_nothing(self) -> None:
        os.truncate(self.root / "large", 1 << 36)
        under_way = threading.Event()
        with (
            relay(self.address, lambda _: under_way.set()) as address,
            started("get", address, "large", self.copy) as client,
        ):
            self.assertTrue(under_way.wait(TIME_LIMIT))
            client.send_signal(signal.SIGINT)
            self.assertEqual(client.wait(TIME_LIMIT), 1)
        self.assert_nothing_changed()


class PageStore(Service):
    def setUp(self) -> None:
        has_metrics = "--metrics" in run("serve", "--help").stdout
        self.settings = ["--capacity", 8192, "--threads", 3, *(["--metrics", "127.0.0.1:0"] if has_metrics else [])]
        self.start(*self.settings)
        self.metrics_port = int(last_word(self.server)) if has_metrics else None
        self.address = last_word(self.server)

    def exercise(self, deadline_ms: float, rounds: int) -> list[int]:
        """Calls, timeouts, pages verified and pages missing."""
        done = run("exercise", self.address, "--pages", 2048, "--rounds", rounds, "--deadline-ms", deadline_ms)
        self.assertEqual(done.returncode, 0, done.stderr)
        return [int(number) for number in re.findall(r"\d+", done.stdout)]

    def test_pages_are_only_for_those_with_the_secret(self) -> None:
        self.check_admission(self.settings, lambda address: ["exercise", address, "--pages", 256, "--rounds", 2])

    def test_pages_come_back_while_old_ones_are_evicted(self) -> None:
        self.assertEqual(self.exercise(20_000, rounds=6), [24, 0, 12 * 2048, 0])
        self.server.terminate()
        self.assert_ends_cleanly()

    def test_replicas_share_the_pages_and_find_them_again(self) -> None:
        with started("serve", "--public", "--listen", "127.0.0.1:0", *self.settings) as second:
            other = next(word for word in iter(lambda: last_word(second), "") if ":" in word)
            done = run("exercise", self.address, other, "--pages", 16, "--rounds", 40, "--deadline-ms", 20_000)
        self.assertEqual(done.stdout, "160 calls, 0 timed out; 1280 pages verified, 0 missing\n", done.stderr)

    def test_the_health_check_tells_a_frozen_server(self) -> None:
        self.assertEqual(run("check", self.address).returncode, 0)
        self.server.send_signal(signal.SIGSTOP)
        self.assert_fails(run("check", self.address), "no server was ready")

    def test_pages_are_reused_straight_after_timeouts(self) -> None:
        timeouts = [self.exercise(deadline, rounds=4)[1] for deadline in (0, 0.5, 2, 5)]
        self.assertGreater(sum(timeouts), 0)
        self.assertEqual(self.exercise(20_000, rounds=1), [4, 0, 2 * 2048, 0])

    def test_pages_check_out_when_a_link_is_cut(self) -> None:
        if subprocess.run(["unshare", "--net", "--map-root-user", "true"], check=False).returncode != 0:
            self.skipTest("needs the right to make a network namespace")
        script = Path(__file__).parents[2] / "examples/services/cut_a_link"
        done = subprocess.run([script, PROGRAM], capture_output=True, text=True, timeout=TIME_LIMIT, check=False)
        self.assertEqual(done.returncode, 0, done.stderr)
        self.assertRegex(done.stdout, r"[1-9]\d* timed out; [1-9]\d* pages verified")
        self.assertRegex(done.stdout, r"the session moved [1-9]")

    def test_too_many_pages_are_refused(self) -> None:
        done = run("exercise", self.address, "--pages", 2049, "--deadline-ms", 20_000)
        self.assert_fails(done, "2049 pages in one call, and this store takes 2048")

    def test_a_flipped_bit_is_noticed(self) -> None:
        with relay(self.address, flip) as address:
            done = run("exercise", address, "--pages", 2048, "--deadline-ms", 20_000)
        self.assert_fails(done, "wrong contents")

    def test_sigterm_under_load(self) -> None:
        with relay(self.address, lambda _: self.server.terminate()) as address:
            done = run("exercise", address, "--pages", 2048, "--rounds", 1_000_000, "--deadline-ms", 20_000)
        self.assertEqual(done.returncode, 1)
        self.assert_ends_cleanly()

    def test_metrics(self) -> None:
        if self.metrics_port is None:
            self.skipTest("built without prometheus-cpp")
        for _ in range(2):  # Each on another thread.
            self.exercise(20_000, rounds=1)
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.metrics_port, TIME_LIMIT)) as scraper:
            scraper.request("GET", "/metrics")
            text = scraper.getresponse().read().decode()
        values = {name: float(value) for name, value in re.findall(r"(?m)^cofab_(\w+) (\S+)$", text)}
        self.assertEqual(values["read_bytes_total"], 4 * 2048 * 4096)
        self.assertEqual(values["written_bytes_total"], 4 * 2048 * 4096)
        self.assertEqual(values["sessions_opened_total"], 2)
        labels = '{service="pages",method="put"'
        self.assertIn(f"cofab_rpc_server_calls_total{labels}}} 4\n", text)
        self.assertIn(f"cofab_rpc_server_errors_total{labels}}} 0\n", text)
        self.assertIn(f'cofab_rpc_server_latency_seconds_bucket{labels},le="+Inf"}} 4\n', text)
        self.assertEqual(values["pinned_bytes"] // (8192 * 4096), 1, "what the threads share counts once")
        began = time.monotonic()
        self.server.terminate()
        self.assert_ends_cleanly()
        self.assertLess(time.monotonic() - began, 1.5, "the exporter slept out its 2 s")


if __name__ == "__main__":
    unittest.main()
