#!/usr/bin/env python3
"""Runs `cofab doctor` and `cofab check` as a user would. Usage: doctor.py PATH_OF_COFAB [unittest's arguments].

It takes its provider and address from COFAB_PROVIDER and COFAB_TEST_HOST, so it also runs under tools/guest/run.
"""

import contextlib
import ctypes
import errno
import json
import os
import pty
import resource
import select
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import unittest
import unittest.mock
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

TOOL = os.path.abspath(sys.argv.pop(1))
HOST = os.environ.get("COFAB_TEST_HOST", "127.0.0.1")
ON_VERBS = os.environ.get("COFAB_PROVIDER") == "verbs"
IN_GUEST = "COFAB_TEST_EMULATED" in os.environ
DEVICES = sorted(path.name for path in Path("/sys/class/infiniband").glob("*"))
TIME_LIMIT = 240 if IN_GUEST else 60
MIB = 1 << 20
IO_URING_SETUP = 425
LIBC = ctypes.CDLL(None, use_errno=True)

Preparation = Callable[[], None]
Tamper = Callable[[bool, bytes], bytes]  # Takes whether the bytes are going to the server.


def run(
    *arguments: str, prepare: Preparation | None = None, command: str = "doctor", **variables: str
) -> "subprocess.CompletedProcess[str]":
    """`prepare` runs in the child, which may then be a user who cannot reach the build directory."""
    with tempfile.TemporaryDirectory() as home:
        os.chmod(home, 0o755)
        tool = shutil.copy(TOOL, home) if prepare else TOOL
        return subprocess.run(
            [tool, command, *arguments],
            env=os.environ | variables,
            preexec_fn=prepare,
            capture_output=True,
            text=True,
            timeout=TIME_LIMIT,
            check=False,
        )


def faulty(fault: str) -> dict[str, Any]:
    """The variables that break the tcp provider in that way."""
    wrapper = Path(TOOL).parents[1] / "tests/libfaulty_fabric.so"
    return {
        "LD_PRELOAD": str(wrapper),
        "COFAB_TEST_FAULT": fault,
        "ASAN_OPTIONS": "verify_asan_link_order=0:detect_leaks=0",
    }


def unprivileged(memlock: int) -> Preparation:
    # A user of our own, since rings count against the limit together with those of the user's other processes.
    user = 50_000 + os.getpid() % 10_000

    def prepare() -> None:
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (memlock, memlock))
        if os.geteuid() == 0:
            os.setgroups([])
            os.setgid(user)
            os.setuid(user)

    return prepare


def deny_io_uring() -> None:
    """As Docker's default seccomp profile does."""
    load_number, jump_if_equal, give, allow, fail = 0x20, 0x15, 0x06, 0x7FFF0000, 0x50000
    steps = [
        (load_number, 0, 0, 0),
        (jump_if_equal, 0, 1, IO_URING_SETUP),
        (give, 0, 0, fail | errno.EPERM),
        (give, 0, 0, allow),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    no_new_privileges, set_seccomp, filter_mode = 38, 22, 2
    assert LIBC.prctl(no_new_privileges, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
    assert LIBC.prctl(set_seccomp, ctypes.c_ulong(filter_mode), struct.pack("HP", 4, ctypes.addressof(code))) == 0


class Server:
    def __init__(self, process: "subprocess.Popen[str]") -> None:
        self.process = process
        self.address: str = self.next_line()["listening"]

    def next_line(self) -> Any:
        assert self.process.stdout
        return json.loads(self.process.stdout.readline())


@contextlib.contextmanager
def server(command: str = "doctor", host: str = HOST, cwd: str | None = None, **variables: str) -> Iterator[Server]:
    environment = {name: value for name, value in os.environ.items() if name != "IPATH_NO_BACKTRACE"} | variables
    with subprocess.Popen(
        [TOOL, *command.split(), "--json", "--listen", f"{host}:0"],
        stdout=subprocess.PIPE,
        text=True,
        cwd=cwd,
        env=environment,
    ) as process:
        watchdog = threading.Timer(3 * TIME_LIMIT, process.kill)
        watchdog.start()
        try:
            yield Server(process)
        finally:
            watchdog.cancel()
            process.kill()


@contextlib.contextmanager
def relay(address: str, tamper: Tamper) -> Iterator[str]:
    """Stands between one client and the server at `address`."""

    def forward() -> None:
        host, port = address.split(":")
        with contextlib.suppress(OSError), door.accept()[0] as near, socket.create_connection((host, int(port))) as far:
            for end in near, far:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while ready := select.select([near, far], [], [], TIME_LIMIT)[0]:
                for source in ready:
                    if not (data := source.recv(1 << 16)):
                        return
                    (far if source is near else near).sendall(tamper(source is near, data))

    with socket.create_server(("127.0.0.1", 0)) as door:
        door.settimeout(TIME_LIMIT)
        thread = threading.Thread(target=forward)
        thread.start()
        yield f"127.0.0.1:{door.getsockname()[1]}"
        thread.join()


def flip_a_bit(after: bytes, going_to_server: bool) -> Tamper:
    """Damages the 4,000th byte that goes one way after the client has sent `after`."""
    streams = {True: b"", False: b""}
    target: int | None = None

    def tamper(to_server: bool, data: bytes) -> bytes:
        nonlocal target
        start = len(streams[to_server])
        streams[to_server] += data
        if target is None and after in streams[True]:
            target = 4000 + (streams[True].index(after) if going_to_server else len(streams[False]))
        changed = bytearray(data)
        if target is not None and to_server == going_to_server and 0 <= target - start < len(data):
            changed[target - start] ^= 1
        return bytes(changed)

    return tamper


def replace(old: bytes, new: bytes) -> Tamper:
    return lambda _, data: data.replace(old, new)


class Case(unittest.TestCase):
    def examine(self, *arguments: str, prepare: Preparation | None = None, **variables: str) -> Any:
        done = run("--json", *arguments, prepare=prepare, **variables)
        self.assertIn(done.returncode, (0, 1), done.stderr)
        report = json.loads(done.stdout)
        self.assertEqual((report["ok"], done.returncode), (False, 1) if report["problems"] else (True, 0))
        return report

    def assert_finding(self, findings: Any, cause: str, remedy: str) -> None:
        self.assertTrue(any(cause in each["cause"] and remedy in each["remedy"] for each in findings), findings)

    def assert_healthy(self, report: Any) -> None:
        self.assertEqual(report["problems"], [])
        self.assertTrue(report["self_tests"])
        page = resource.getpagesize()
        for result in report["self_tests"]:
            self.assertTrue(result["passed"])
            self.assertLessEqual({0, 1023, 1024, 1025, page - 1, page, page + 1, MIB + 1}, set(result["sizes"]))


class Anywhere(Case):
    def test_a_sound_host_passes_and_every_provider_is_accounted_for(self) -> None:
        report = self.examine(COFAB_PROVIDER="")
        self.assert_healthy(report)
        providers = report["providers"]
        self.assertEqual(providers["tcp"]["verdict"], "chosen")
        self.assertEqual(providers["verbs"]["verdict"], "chosen" if DEVICES else "ruled out")
        self.assertEqual(providers["shm"]["verdict"], "chosen")
        self.assertEqual(providers["sockets"]["verdict"], "not chosen")
        for name, provider in providers.items():
            self.assertEqual(provider["reason"] is None, provider["verdict"] == "chosen", name)
        self.assertEqual(providers["sockets"]["scalable_contexts"], {"transmit": 16, "receive": 16})
        self.assertIsNone(providers["tcp"]["scalable_contexts"])
        self.assertIsNone(providers["verbs"]["scalable_contexts"])

        own = {"127.0.0.1"}.union(*(nic["addresses"] for nic in report["nics"]))
        self.assertEqual(len(report["self_tests"]), len(report["nics"]))
        self.assertLessEqual({result["address"].rpartition(":")[0] for result in report["self_tests"]}, own)
        for result in report["self_tests"]:
            self.assertEqual([(rail["state"], rail["bytes"] > 0) for rail in result["rails"]], [("open", True)])
        self.assertEqual(report["files"]["limit"], resource.getrlimit(resource.RLIMIT_NOFILE)[0])
        if not DEVICES:
            self.assert_finding(report["notes"], "no RDMA device", "rdma link add")

    def test_the_usual_memlock_limit_is_enough(self) -> None:
        if 0 <= resource.getrlimit(resource.RLIMIT_MEMLOCK)[1] < 8 * MIB:
            self.skipTest("the hard memlock limit is below 8 MiB")
        report = self.examine(prepare=unprivileged(8 * MIB))
        self.assert_healthy(report)
        self.assertEqual((report["memory"]["memlock_limit"], report["memory"]["memlock_exempt"]), (8 * MIB, False))
        if ON_VERBS:
            self.assert_finding(report["warnings"], "failed with -12", "ulimit -l")
            self.assertGreaterEqual(report["memory"]["trial"]["pinned"], report["memory"]["trial"]["registered"])

    def test_a_low_memlock_limit_is_a_problem_where_it_stops_cofab(self) -> None:
        prepare = unprivileged(64 << 10)
        report = self.examine(prepare=prepare)
        if ON_VERBS:
            self.assert_finding(report["problems"], "memlock", "ulimit -l")
        else:
            self.assert_healthy(report)

    def test_too_few_descriptors(self) -> None:
        if os.environ.get("COFAB_TEST_SANITIZERS", "none") != "none":
            self.skipTest("a sanitizer opens a pipe to check a pointer, and reports a fault if it cannot")
        for limit in (24,) if IN_GUEST else (5, 8, 24):
            with self.subTest(limit):

                def prepare(files: int = limit) -> None:
                    resource.setrlimit(resource.RLIMIT_NOFILE, (files, files))

                self.assert_finding(self.examine(prepare=prepare)["problems"], f"only {limit} files", "ulimit -n")

    def test_io_uring_denied(self) -> None:
        report = self.examine(prepare=deny_io_uring, COFAB_EVENT_LOOP="")
        self.assertEqual(report["event_loop"], {"in_use": "epoll", "io_uring_allowed": False})
        self.assert_healthy(report)
        report = self.examine(prepare=deny_io_uring, COFAB_EVENT_LOOP="io_uring")
        self.assert_finding(report["problems"], "seccomp", "unset COFAB_EVENT_LOOP")
        self.assertEqual(len(report["problems"]), 1)
        self.assertTrue(report["memory"]["trial"]["registered"])

    def test_against_a_server(self) -> None:
        with server() as peer:
            report = self.examine(peer.address)
            self.assert_healthy(report)
            self.assertEqual([result["address"] for result in report["self_tests"]], [peer.address])
            self.assertEqual(report["self_tests"][0]["provider"], os.environ.get("COFAB_PROVIDER", "tcp"))
            self.assertIsNone(peer.next_line()["failure"])
            peer.process.terminate()
            self.assertEqual(peer.process.wait(TIME_LIMIT), 128 + signal.SIGTERM)
        self.assert_finding(self.examine(peer.address)["problems"], "connection refused", "--listen")

    def test_a_crash_is_a_crash_and_leaves_no_file(self) -> None:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        sanitizers = os.environ.get("ASAN_OPTIONS", "") + ":handle_segv=0"
        with tempfile.TemporaryDirectory() as directory, server(cwd=directory, ASAN_OPTIONS=sanitizers) as peer:
            peer.process.send_signal(signal.SIGSEGV)
            self.assertEqual(peer.process.wait(TIME_LIMIT), -signal.SIGSEGV)
            self.assertEqual(os.listdir(directory), [])


@unittest.skipIf(IN_GUEST or ON_VERBS, "it is about tcp, and runs outside the guest")
class OnTcp(Case):
    def test_every_bad_variable_is_named_and_the_rest_is_still_checked(self) -> None:
        report = self.examine(COFAB_SPIN="\udcff\033[2J", COFAB_LOG="loud", COFAB_SECRET_FILE="/nonexistent")
        for name in "COFAB_SPIN", "COFAB_LOG", "COFAB_SECRET_FILE":
            self.assert_finding(report["problems"], name, f"unset {name}")
        self.assertFalse(any("\033" in problem["cause"] for problem in report["problems"]))
        self.assertEqual(report["providers"]["tcp"]["verdict"], "chosen")
        self.assertEqual(report["self_tests"], [])

    def test_a_misspelt_variable_is_named(self) -> None:
        problems = self.examine(COFAB_PEER_TIMEOUTS="1s", COFAB_PEER_TIMEOUT="20s")["problems"]
        self.assert_finding(problems, '"COFAB_PEER_TIMEOUTS"', "unset COFAB_PEER_TIMEOUTS")
        self.assertEqual(len(problems), 1)

    def test_connectionless_providers_pass(self) -> None:
        self.assert_healthy(self.examine(COFAB_PROVIDER="shm"))
        self.assert_healthy(self.examine(COFAB_PROVIDER="tcp", COFAB_ENDPOINTS="connectionless"))

    def test_a_choice_that_cannot_be_met(self) -> None:
        self.assert_finding(self.examine("--provider", "nonesuch")["problems"], "nonesuch", "--provider")
        self.assert_finding(self.examine(COFAB_NICS="nonesuch")["problems"], "nonesuch", "COFAB_NICS")
        self.assert_finding(self.examine(COFAB_PROVIDER="udp")["problems"], "lost datagrams", "unset COFAB_PROVIDER")
        self.assert_finding(self.examine(COFAB_ENDPOINTS="scalable")["problems"], "no scalable", "COFAB_ENDPOINTS")
        self.assert_finding(
            self.examine(COFAB_MAX_RECEIVED_BYTES="1MiB")["problems"], "is 1048576", "COFAB_MAX_RECEIVED"
        )
        report = self.examine(FI_PROVIDER="shm")
        self.assert_finding(report["problems"], "tcp", "unset FI_PROVIDER")
        self.assertIn("FI_PROVIDER", report["providers"]["tcp"]["reason"])
        if not DEVICES:
            self.assert_finding(self.examine(COFAB_PROVIDER="verbs")["problems"], "no RDMA device", "rdma link add")

    def test_a_refusal_has_its_reason_though_nothing_is_logged(self) -> None:
        report = self.examine(COFAB_LOG="off", COFAB_MAX_PINNED_BYTES="48KiB")
        self.assert_finding(
            report["problems"], "refused it: 32768 more bytes cannot be pinned", "COFAB_MAX_PINNED_BYTES"
        )

    def test_colour_only_on_a_terminal(self) -> None:
        piped = run("--provider", "nonesuch", TERM="xterm", NO_COLOR="")
        self.assertEqual(piped.returncode, 1)
        self.assertRegex(piped.stdout, r"\nproblem: .*nonesuch.*\n  remedy: ")
        self.assertNotIn("\033", piped.stdout + piped.stderr)

        screen, terminal = pty.openpty()
        shown = b""
        with subprocess.Popen([TOOL, "doctor"], stdout=terminal, env=os.environ | {"TERM": "xterm", "NO_COLOR": ""}):
            os.close(terminal)
            with open(screen, "rb", buffering=0) as output, contextlib.suppress(OSError):
                while select.select([output], [], [], TIME_LIMIT)[0]:
                    shown += output.read(4096)
        self.assertIn(b"\033[32mNo problems found.", shown)

    def test_the_wrong_peer(self) -> None:
        self.assert_finding(self.examine("127.0.0.1")["problems"], "has no port", "HOST:PORT")
        with server("perf latency") as peer:
            self.assert_finding(self.examine(peer.address, COFAB_PEER_TIMEOUT="1s")["problems"], "greeting", "--listen")
        with tempfile.NamedTemporaryFile("w") as secret:
            print("a secret of the server's", file=secret, flush=True)
            with server(COFAB_SECRET_FILE=secret.name) as peer:
                self.assert_finding(self.examine(peer.address)["problems"], "secret", "COFAB_SECRET_FILE")
                self.assert_healthy(self.examine(peer.address, COFAB_SECRET_FILE=secret.name))

    def test_a_server_does_not_start_without_its_secret(self) -> None:
        done = run("--listen", "127.0.0.1:0", COFAB_SECRET_FILE="/nonexistent")
        self.assertEqual((done.returncode, done.stdout), (1, ""))
        self.assertIn("COFAB_SECRET_FILE", done.stderr)

    def test_one_wrong_bit_is_caught_in_every_kind_of_transfer(self) -> None:
        with server() as peer:
            for doing, step, to_server in (
                ("sending a message of", 1, True),
                ("receiving a message of", 1, False),
                ("reading", 2, False),
                ("writing", 2, True),
            ):
                tamper = flip_a_bit(b'"size":9000,"step":%d' % step, to_server)
                with self.subTest(doing), relay(peer.address, tamper) as address:
                    self.assert_finding(self.examine(address)["problems"], f"{doing} 9000 bytes", "trust no data")
                    self.assertEqual(peer.next_line()["failure"] is not None, to_server)

    def test_a_path_that_drops_large_packets(self) -> None:
        stuck = False

        def tamper(_: bool, data: bytes) -> bytes:
            nonlocal stuck
            stuck = stuck or len(data) > 1400
            return b"" if stuck else data

        with server() as peer, relay(peer.address, tamper) as address:
            self.assert_finding(self.examine(address, COFAB_PEER_TIMEOUT="2s")["problems"], "1499 bytes", "same MTU")

    def test_the_server_refuses_bad_requests_and_goes_on(self) -> None:
        with server() as peer:
            for old, new, complaint in (
                (b"cofab doctor 1", b"cofab doctor 9", "not this version"),
                (b'"size":262145,"step":2', b'"size":262146,"step":2', "size must be"),
                (b'"offset":4093', b'"offset":4097', "offset must be"),
                (b'"offset":4093', b'"offset":-409', "offset must be"),
                (b'"step":3', b'"step":4', "step must be"),
                (b'{"offset"', b'\xff"offset"', "step must be"),
            ):
                with self.subTest(new), relay(peer.address, replace(old, new)) as address:
                    self.assert_finding(self.examine(address)["problems"], complaint, "")
                    self.assertIn(complaint, peer.next_line()["failure"])
            self.assert_healthy(self.examine(peer.address))


class Check(unittest.TestCase):
    def results(self, *arguments: str, **variables: Any) -> dict[str, str]:
        ran = run("--json", *arguments, command="check", **variables)
        self.assertIn(ran.returncode, (0, 1), ran.stderr)
        report = json.loads(ran.stdout)
        results = {row["name"]: row["result"] for row in report["check"]["promises"]}
        self.assertEqual(ran.returncode, int("failed" in results.values()), report["problems"])
        self.assertEqual(report["check"]["peer_host"]["libfabric"], report["host"]["libfabric"])
        self.assertEqual([device["name"] for device in report["host"]["devices"]], DEVICES)
        return results

    def test_a_sound_fabric_passes(self) -> None:
        with server("check") as peer:
            results = self.results(peer.address)
        self.assertEqual(list(results.values()), 8 * ["passed"], results)

    @unittest.skipIf(IN_GUEST, "the faults are put into tcp")
    def test_each_broken_fabric_fails_its_promise(self) -> None:
        broken = {"writes_fall_short": "RMA", "keys_stay_valid": "recycled keys", "never_sleeps": "idle CPU"}
        with ThreadPoolExecutor() as pool:
            runs = {promise: pool.submit(self.results, "--local", **faulty(fault)) for fault, promise in broken.items()}
        for promise, results in runs.items():
            self.assertEqual(results.result()[promise], "failed", results.result())


@unittest.skipUnless(IN_GUEST, "it needs the guest's RDMA devices")
class OnDevices(Case):
    def change(self, command: str, undo: str | None = None) -> None:
        subprocess.run(command.split(), check=True, timeout=TIME_LIMIT)
        if undo:
            self.addCleanup(self.change, undo)

    def test_each_device_is_described_and_the_cache_is_caught(self) -> None:
        self.assertEqual(self.examine(FI_MR_CACHE_MAX_COUNT="64")["memory"]["mr_cache"], "off")
        report = self.examine(**faulty("none"))  # A wrapper keeps cofab on the process's own libfabric.
        self.assertEqual(report["memory"]["mr_cache"], "on")
        self.assert_finding(report["problems"], "registration cache is on", "FI_MR_CACHE_MAX_COUNT")
        self.assertEqual([each for each in report["warnings"] if "counted errors" not in each["cause"]], [])
        self.assertEqual([device["name"] for device in report["devices"]], DEVICES)
        for index, device in enumerate(report["devices"]):
            (port,) = device["ports"]
            on_roce = device["name"].startswith("rxe")
            self.assertTrue(device["in_use"])
            self.assertEqual(
                (port["transport"], port["state"], port["mtu"], port["interface"]),
                ("RoCE" if on_roce else "iWARP", "active", 1024, f"rdma{index}"),
            )
            self.assertTrue(port["gids"])
            self.assertEqual("retry_exceeded_err" in port["error_counters"], on_roce)
        if DEVICES[0].startswith("rxe"):
            self.assertIn(f"::ffff:{HOST}", [gid["gid"] for gid in report["devices"][0]["ports"][0]["gids"]])

    def test_a_port_that_is_down_and_then_has_no_address(self) -> None:
        self.change("ip link add spare0 type dummy", undo="ip link delete spare0")
        self.change(f"rdma link add spare type {DEVICES[0][:3]} netdev spare0", undo="rdma link delete spare")
        report = self.examine()
        self.assert_healthy(report)
        self.assert_finding(report["warnings"], "spare port 1 is down", "ip link set")
        self.change("ip link set spare0 addrgenmode none")
        self.change("ip link set spare0 up")
        self.assert_finding(self.examine(COFAB_NICS="spare")["problems"], "no IP address on spare0", "ip address add")

    def test_a_variable_that_hides_devices_is_named(self) -> None:
        for provider in "verbs", "":
            report = self.examine(FI_VERBS_IFACE="lo", COFAB_PROVIDER=provider)
            self.assert_finding(report["problems"], 'FI_VERBS_IFACE="lo"', "unset FI_VERBS_IFACE")
            self.assertNotIn("FI_EP_RDM", report["providers"]["verbs"]["reason"])
        report = self.examine(FI_VERBS_IFACE="rdma0")
        self.assert_finding(report["warnings"], f"{DEVICES[1]} is not in use", "unset FI_VERBS_IFACE")

    def test_a_device_without_rails_is_given_its_reason(self) -> None:
        if not DEVICES[0].startswith("rxe"):
            self.skipTest("verbs;ofi_rxm has rails only over RoCE")
        report = self.examine(COFAB_PROVIDER="verbs;ofi_rxm", COFAB_SECRET="a secret", FI_UNIVERSE_SIZE="16")
        self.assert_finding(report["notes"], "would ignore a secret", "sessions work without them")

    def test_two_nics_on_one_subnet(self) -> None:
        neighbour = f"{HOST}0/24 dev rdma1"
        self.change(f"ip address add {neighbour}", undo=f"ip address delete {neighbour}")
        self.assert_finding(self.examine()["warnings"], "rdma1 is on one subnet with rdma0", "arp_ignore=1")
        setting = Path("/proc/sys/net/ipv4/conf/all/arp_ignore")
        setting.write_text("1")
        self.addCleanup(setting.write_text, "0")
        self.assertFalse(any("ARP" in each["cause"] for each in self.examine()["warnings"]))

    def test_without_a_secret_the_tools_run_and_the_doctor_says_that_programs_need_one(self) -> None:
        with unittest.mock.patch.dict(os.environ):
            del os.environ["COFAB_SECRET"]
            report = self.examine()
            self.assert_healthy(report)
            self.assert_finding(report["warnings"], "no secret", "COFAB_SECRET_FILE")
            with server() as peer:
                self.assert_healthy(self.examine(peer.address))
            done = run("latency", "--local", "--duration=0.1", f"{HOST}:0", command="perf")
            self.assertEqual(done.returncode, 0, done.stderr)

    def test_devices_that_the_user_may_not_open(self) -> None:
        nodes = " ".join(map(str, Path("/dev/infiniband").glob("*")))
        self.change(f"chmod o-rw {nodes}", undo=f"chmod o+rw {nodes}")
        report = self.examine(prepare=unprivileged(8 * MIB), COFAB_PROVIDER="")
        self.assert_finding(report["problems"], f"{DEVICES[0]} cannot be opened", "chmod")
        self.assert_finding(report["problems"], "rdma_cm", "chmod")

    def test_a_container_that_was_not_given_the_devices(self) -> None:
        self.change("mount -t tmpfs none /dev/infiniband", undo="umount /dev/infiniband")
        report = self.examine(COFAB_PROVIDER="")
        self.assert_finding(report["problems"], DEVICES[0], "--device /dev/infiniband")
        self.assert_finding(report["problems"], "rdma_cm", "modprobe rdma_ucm")
        self.assertEqual([(each["provider"], each["passed"]) for each in report["self_tests"]], [("tcp", True)])


if __name__ == "__main__":
    with contextlib.redirect_stderr(sys.stdout):  # A guest's two streams would interleave within the summary's line.
        result = unittest.main(exit=False).result
    for test, reason in result.skipped:
        print(f"SKIP {test.id().removeprefix('__main__.')}: {reason}")
    failed = len({getattr(test, "test_case", test) for test, _ in result.failures + result.errors})
    print(f"{result.testsRun - failed - len(result.skipped)} passed, {failed} failed, {len(result.skipped)} skipped")
    sys.exit(not result.wasSuccessful())
