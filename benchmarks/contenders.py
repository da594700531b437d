"""The programs that are measured, and how to get figures out of each."""

import csv
import json
import os
import socket
import subprocess
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

Figures = dict[str, Any]

LOOPBACK = "127.0.0.1"
TOOLS = Path(__file__).resolve().parent.parent / "tools"


class BenchError(Exception):
    """A measurement could not be made."""


@dataclass
class Bench:
    """What every run has in common."""

    build: Path
    duration: float
    cores: list[int] = field(default_factory=list)
    ucx_rates: dict["Ucx", float] = field(default_factory=dict)


def default_environment() -> dict[str, str]:
    """This process's environment, less whatever would tune one contender."""
    return {name: value for name, value in os.environ.items() if not name.startswith(("COFAB_", "FI_", "UCX_"))}


def output_of(command: list[str], environment: dict[str, str], limit: float) -> str:
    try:
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=limit, check=False)
    except subprocess.TimeoutExpired as error:
        raise BenchError(f"{' '.join(command)} did not end within {limit:.0f} s") from error
    if done.returncode != 0:
        raise BenchError(f"{' '.join(command)} ended with status {done.returncode}:\n{done.stderr or done.stdout}")
    return done.stdout


def with_mean(figures: Figures) -> Figures:
    """With one operation at a time, its mean time is the inverse of the rate."""
    return figures | {"mean_us": 1e6 / figures["per_second"]} if "per_second" in figures else figures


@dataclass(frozen=True)
class Program:
    """One of ours. It starts and pins its own server, and prints {"results": [...]}, one object a size."""

    path: str
    arguments: str
    duration_scale: float = 1
    link_rates: tuple[str, ...] = ()
    variables: tuple[str, ...] = ()
    cpu_percent: int | None = None
    switched_hosts: int = 0

    def report(self, bench: Bench) -> Figures:
        duration = bench.duration * self.duration_scale
        command = [str(bench.build / self.path), *self.arguments.split(), "--duration", f"{duration:g}"]
        if self.switched_hosts:
            command = [str(TOOLS / "switched-hosts"), str(self.switched_hosts), *self.link_rates, "--", *command]
        elif self.link_rates:
            command = [str(TOOLS / "two-hosts"), *self.link_rates, "--", *command]
        if self.variables:
            command = ["env", *self.variables, *command]
        if self.cpu_percent:
            command = [str(TOOLS / "cpu-quota"), str(self.cpu_percent), *command]
        rounds = self.arguments.count(",") + 1
        report: Figures = json.loads(output_of(command, default_environment(), 120 + 3 * duration * rounds))
        return report

    def run(self, bench: Bench) -> list[Figures]:
        return [with_mean(figures) for figures in self.report(bench)["results"]]


@dataclass(frozen=True)
class Ucx:
    """A test of ucx_perftest: over TCP on loopback, or over shared memory with "sm" or one form of it, "posix"."""

    test: str
    size: int
    transports: str = "tcp"

    def run(self, bench: Bench) -> list[Figures]:
        # It counts iterations, not seconds, so each run's rate sets the length of the next.
        if self not in bench.ucx_rates:
            bench.ucx_rates[self] = self.iterate(bench, min(200, max((1 << 30) // self.size, 10)))["per_second"]
        figures = self.iterate(bench, max(round(bench.ucx_rates[self] * bench.duration), 10))
        bench.ucx_rates[self] = figures["per_second"]
        return [figures]

    def iterate(self, bench: Bench, iterations: int) -> Figures:
        settings = {"UCX_TLS": self.transports, "UCX_NET_DEVICES": "lo", "UCX_LOG_LEVEL": "error"}
        environment = default_environment() | settings
        port = free_port()
        client_core, server_core = bench.cores
        common = ["ucx_perftest", "-p", str(port), "-c"]
        client = [*common, str(client_core), LOOPBACK, "-t", self.test, "-s", str(self.size)]
        client += ["-n", str(iterations), "-w", str(iterations // 5), "-f", "-v", "-R", "99"]
        with subprocess.Popen([*common, str(server_core)], env=environment, stdout=subprocess.DEVNULL) as server:
            try:
                wait_until_listening(server, port)
                text = output_of(client, environment, 120 + 10 * bench.duration)
            finally:
                server.kill()
        final = list(csv.DictReader(text.splitlines()))[-1]
        # Its latency tests report half a round trip, and count each direction as a message.
        ways = 2 if self.test.endswith("_lat") else 1
        per_second = float(final["overall_mr"]) / ways
        figures = with_mean({"per_second": per_second, "bytes_per_second": per_second * self.size})
        # It gives one percentile, of only its last 2,048 rounds. In a stream that is the time between two posts.
        return figures | {"p99_us": ways * float(final["99.0_percentile_lat"])} if ways == 2 else figures


@dataclass(frozen=True)
class PythonPeer:
    """A script of this folder, with the package that `./dev bench` built, which also says where PyTorch is."""

    arguments: str
    script: str = "python_peer.py"

    def run(self, bench: Bench) -> list[Figures]:
        interpreter = ["/usr/bin/python3"]
        if self.script == "tensor_peer.py":
            if "TORCH_PYTHON" not in os.environ:
                raise BenchError("set TORCH_PYTHON to an interpreter with PyTorch and Ray, or install micromamba")
            interpreter = [str(TOOLS.parent / "python/tests/own-network"), os.environ["TORCH_PYTHON"]]
        script = Path(__file__).with_name(self.script)
        command = [*interpreter, str(script), *self.arguments.split(), "--duration", f"{bench.duration:g}"]
        environment = default_environment() | {"PYTHONPATH": str(bench.build / "python" / "site")}
        results: list[Figures] = json.loads(output_of(command, environment, 120 + 3 * bench.duration))["results"]
        return results


def free_port() -> int:
    """ucx_perftest cannot say which port it got, so it is given one."""
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return int(probe.getsockname()[1])


def wait_until_listening(server: "subprocess.Popen[bytes]", port: int) -> None:
    """Looks in /proc, because the server would take a trial connection for its client."""
    deadline = time.monotonic() + 30
    while server.poll() is None and time.monotonic() < deadline:
        sockets = (line.split() for line in Path("/proc/net/tcp").read_text(encoding="ascii").splitlines())
        if any(row[1].endswith(f":{port:04X}") and row[3] == "0A" for row in sockets):
            return
        time.sleep(0.01)
    raise BenchError(f"ucx_perftest did not listen on port {port}")


@dataclass(frozen=True)
class InOtherBuild:
    """One of ours as another build has it, such as the last release's."""

    same: "Contender"
    build: Path

    def run(self, bench: Bench) -> list[Figures]:
        return self.same.run(replace(bench, build=self.build))


@dataclass(frozen=True)
class Best:
    """Whichever of several had the highest bandwidth in this turn."""

    rivals: tuple["Contender", ...]

    def run(self, bench: Bench) -> list[Figures]:
        return max((rival.run(bench) for rival in self.rivals), key=lambda run: float(run[0]["bytes_per_second"]))


@dataclass(frozen=True)
class Sum:
    """The bandwidths of several, each measured alone."""

    parts: tuple["Contender", ...]

    def run(self, bench: Bench) -> list[Figures]:
        alone = {part: part.run(bench)[0]["bytes_per_second"] for part in dict.fromkeys(self.parts)}
        return [{"bytes_per_second": sum(alone[part] for part in self.parts)}]


Contender = Program | Ucx | PythonPeer | InOtherBuild | Best | Sum


def cofab(arguments: str, duration_scale: float = 1, provider: str = "tcp") -> Program:
    return Program("tools/cofab", f"perf {arguments} --local --provider {provider} --json", duration_scale)


def libfabric(arguments: str, duration_scale: float = 1, provider: str = "tcp") -> Program:
    return Program("benchmarks/libfabric_peer", f"{arguments} --provider {provider}", duration_scale)


def asio(arguments: str) -> Program:
    return Program("benchmarks/asio_peer", arguments)


def bare_ring(arguments: str) -> Program:
    return Program("benchmarks/ring_peer", arguments)


def footprint(arguments: str, duration_scale: float = 1) -> Program:
    return Program("benchmarks/footprint", arguments, duration_scale)


def service(arguments: str, duration_scale: float = 1) -> Program:
    return Program("benchmarks/calls", arguments, duration_scale)


def grpc(arguments: str) -> Program:
    return Program("benchmarks/grpc_peer", arguments)


def capnp(arguments: str) -> Program:
    return Program("benchmarks/capnp_peer", arguments)


def switched_broadcast(receivers: int, size: int, rate: str) -> Program:
    arguments = f"switched --sessions {receivers} --size {size}"
    return Program("benchmarks/broadcast", arguments, link_rates=(rate,), switched_hosts=receivers + 1)


def over_links(arguments: str, *rates: str) -> Program:
    return Program("benchmarks/paths", arguments, link_rates=rates)
