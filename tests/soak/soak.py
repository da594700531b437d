#!/usr/bin/env python3
"""Runs three replicas of page_store under many checking clients, and kills, freezes, restarts and rolls them."""

import argparse
import contextlib
import itertools
import json
import os
import random
import secrets
import select
import signal
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

MIB = 1 << 20
PEER_TIMEOUT = 4
LONGEST_WAIT = 45  # For a line or for an exit. A client's longest deadline is 30 s.
ALWAYS_ALLOWED = {"calls answered", "pages verified", "pages missing", "short deadline passed"}
# A call that may not be repeated fails if its server is lost under it, and only these lose one.
LOSING_PHASES = {"kill", "long freeze"}


class SoakError(Exception):
    """The soak cannot go on."""


class Program:
    """A child process, whose output is read without blocking."""

    def __init__(self, name: str, command: list[object], environment: dict[str, str]) -> None:
        self.name = name
        self.process = subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, env=environment)
        assert self.process.stdout
        self.output = self.process.stdout
        self.unread = b""
        self.heard = time.monotonic()
        self.ended = False

    def lines(self) -> list[str]:
        while not self.ended and select.select([self.output], [], [], 0)[0]:
            more = os.read(self.output.fileno(), 1 << 16)
            self.unread, self.heard, self.ended = self.unread + more, time.monotonic(), not more
        *whole, self.unread = self.unread.split(b"\n")
        return [line.decode() for line in whole]

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()
        self.output.close()

    def footprint(self) -> tuple[float, float]:
        """Resident MiB, and descriptors."""
        folder = Path(f"/proc/{self.process.pid}")
        pages = int((folder / "statm").read_text().split()[1])
        return pages * os.sysconf("SC_PAGESIZE") / MIB, len(os.listdir(folder / "fd"))


@dataclass
class Trend:
    """One figure of one process. The first quarter of the samples is left for warming up."""

    slack: float
    minutes: list[float] = field(default_factory=list)
    values: list[float] = field(default_factory=list)

    def ends(self) -> tuple[float, float]:
        quarter = max(len(self.values) // 4, 1)
        return statistics.median(self.values[quarter : 2 * quarter]), statistics.median(self.values[-quarter:])

    def is_flat(self) -> bool:
        early, late = self.ends()
        return late <= 1.1 * early + self.slack

    def __str__(self) -> str:
        warm = len(self.values) // 4
        slope = statistics.linear_regression(self.minutes[warm:], self.values[warm:]).slope
        return "{:.1f} in the second quarter, {:.1f} in the last; {:+.2f} a minute".format(*self.ends(), slope)


class Soak:
    def __init__(self, build: Path, *, light: bool, cleanup: contextlib.ExitStack) -> None:
        self.store = build / "examples/services/page_store"
        self.has_metrics = b"--metrics" in subprocess.check_output([self.store, "serve", "--help"])
        self.environment = {name: value for name, value in os.environ.items() if name != "COFAB_SECRET_FILE"}
        self.environment |= {"COFAB_SECRET": secrets.token_hex(), "COFAB_PEER_TIMEOUT": f"{PEER_TIMEOUT}s"}
        if light:
            self.environment["COFAB_SPIN"] = "0"
        self.cleanup = cleanup
        self.began = time.monotonic()
        self.phase = "calm"
        self.phases: Counter[str] = Counter()
        self.events: Counter[tuple[str, str]] = Counter()
        self.trends: dict[tuple[str, str], Trend] = {}
        self.clients: list[Program] = []
        # Clients dial from 127.0.0.1, so none of their sockets can take a port that a replica has left for a moment.
        self.addresses = [f"127.0.0.{2 + index}:0" for index in range(3)]
        self.replicas = [self.start_replica(index) for index in range(3)]
        self.idle_descriptors = [self.replicas[0].footprint()[1]]
        command = [build / "tests/soak/soak_clients", *self.addresses, "--clients", 12]
        for name, same_host in ("clients on tcp", "0"), ("clients in shared memory", "1"):
            pause = ["--pause-us", 20_000 if light else 2_000]
            self.clients.append(self.start(name, [*command, *pause], COFAB_SAME_HOST=same_host))

    def start(self, name: str, command: list[object], **variables: str) -> Program:
        made = Program(name, command, self.environment | variables)
        self.cleanup.callback(made.kill)
        return made

    def start_replica(self, index: int) -> Program:
        settings = ["--listen", self.addresses[index], "--reuse-port", "--capacity", 4096, "--calls", 16]
        metrics = ["--metrics", "127.0.0.1:0"] if self.has_metrics else []
        made = self.start(f"replica {index}", [self.store, "serve", *settings, "--threads", 2, *metrics])
        self.addresses[index] = self.await_line(made, "listening").split()[-1]
        return made

    def attend(self, seconds: float) -> None:
        """Takes the clients' reports for that long."""
        until = time.monotonic() + seconds
        while (left := until - time.monotonic()) > 0:
            select.select([client.output for client in self.clients if not client.ended], [], [], left)
            for client in self.clients:
                for line in client.lines():
                    self.events.update({(self.phase, event): count for event, count in json.loads(line).items()})
                if time.monotonic() - client.heard > LONGEST_WAIT:
                    raise SoakError(f"the {client.name} have hung")

    def await_line(self, program: Program, start: str) -> str:
        limit = time.monotonic() + LONGEST_WAIT
        while not program.ended and time.monotonic() < limit:
            for line in program.lines():
                if line.startswith(start):
                    return line
            self.attend(0.02)
        raise SoakError(f"{program.name} did not say {start!r}")

    def await_end(self, program: Program) -> None:
        limit = time.monotonic() + LONGEST_WAIT
        while program.process.poll() is None and time.monotonic() < limit:
            self.attend(0.02)
        if program.process.poll() != 0:
            raise SoakError(f"{program.name} did not end cleanly: its status is {program.process.poll()}")

    def drain(self, replica: Program) -> None:
        replica.process.terminate()
        self.await_line(replica, "drained")
        self.await_end(replica)
        replica.output.close()

    def kill(self, index: int) -> None:
        self.replicas[index].kill()
        self.attend(random.uniform(0, 1))
        self.replicas[index] = self.start_replica(index)

    def freeze(self, index: int, seconds: float) -> None:
        self.replicas[index].process.send_signal(signal.SIGSTOP)
        self.attend(seconds)
        self.replicas[index].process.send_signal(signal.SIGCONT)

    def restart(self, index: int) -> None:
        self.drain(self.replicas[index])
        self.replicas[index] = self.start_replica(index)

    def roll(self, *indices: int) -> None:
        for index in indices:
            older, self.replicas[index] = self.replicas[index], self.start_replica(index)
            self.attend(random.uniform(0, 0.5))
            self.drain(older)

    def troubles(self) -> Iterator[tuple[str, Callable[[], None]]]:
        """After the first roll replica 0 is only frozen, so that a leak in it has the whole run to show."""
        kinds: list[tuple[str, Callable[[], None]]] = [
            ("kill", lambda: self.kill(random.choice([1, 2]))),
            ("restart", lambda: self.restart(random.choice([1, 2]))),
            ("roll", lambda: self.roll(1, 2)),
            ("short freeze", lambda: self.freeze(random.randrange(3), random.uniform(0.1, 1))),
            ("long freeze", lambda: self.freeze(random.randrange(3), 1.5 * PEER_TIMEOUT)),
        ]
        return itertools.chain.from_iterable(random.sample(kinds, len(kinds)) for _ in itertools.count())

    def go_through(self, phase: str, trouble: Callable[[], None]) -> None:
        self.phase = phase
        self.phases[phase] += 1
        trouble()
        self.attend(1.5)  # For its errors to be reported, and for the channels to come back.
        self.phase = "calm"
        for program in *self.replicas, *self.clients:
            if program.process.poll() is not None:
                raise SoakError(f"{program.name} ended by itself, with status {program.process.returncode}")

    def sample(self) -> None:
        for program in self.replicas[0], *self.clients:
            for figure, slack, value in zip(("MiB", "descriptors"), (8, 16), program.footprint(), strict=True):
                trend = self.trends.setdefault((program.name, figure), Trend(slack))
                trend.minutes.append((time.monotonic() - self.began) / 60)
                trend.values.append(value)

    def run(self, minutes: float) -> None:
        self.attend(1)
        self.go_through("roll", lambda: self.roll(0, 1, 2))
        for count, (phase, trouble) in enumerate(self.troubles()):
            if count >= 5 and time.monotonic() - self.began > 60 * minutes - 4:
                break
            self.go_through(phase, trouble)
            for _ in range(3):
                self.attend(0.25)
                self.sample()
        for client in self.clients:
            client.process.terminate()
            self.await_end(client)
        self.attend(0.5)
        self.idle_descriptors.append(self.replicas[0].footprint()[1])
        for replica in self.replicas:
            self.drain(replica)

    def report(self) -> list[str]:
        """Prints what happened, and returns what should not have."""
        faults = []
        print(f"{(time.monotonic() - self.began) / 60:.1f} minutes: {dict(self.phases)}")
        for event in sorted({event for _, event in self.events} | {"wrong bytes", "late write", "hang"}):
            by_phase = {phase: count for (phase, kind), count in sorted(self.events.items()) if kind == event}
            print(f"{event}: {sum(by_phase.values())} {by_phase or ''}")
            if event not in ALWAYS_ALLOWED:
                excused = LOSING_PHASES if event == "lost with its server" else set()
                faults += [f"{event}, in the phase {phase}" for phase in by_phase.keys() - excused]
        faults += [
            f"no page came in the phase {name}" for name in self.phases if not self.events[name, "pages verified"]
        ]
        for (name, figure), trend in self.trends.items():
            if len(trend.values) >= 4:
                print(f"{name}, {figure}: {trend}")
                faults += [] if trend.is_flat() else [f"the {figure} of {name} grew"]
        print("replica 0, descriptors without clients:", " and then ".join(map(str, self.idle_descriptors)))
        if self.idle_descriptors[-1] > self.idle_descriptors[0] + 4:  # A few are opened at their first use.
            faults.append("replica 0 kept descriptors of clients that had gone")
        return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, required=True, help="a Meson build directory, already built")
    parser.add_argument("minutes", type=float)
    parser.add_argument("--light", action="store_true", help="pause between calls and never spin, to spare the CPU")
    given = parser.parse_args()
    if not given.minutes > 0:
        parser.error("give more than 0 minutes")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    faults = []
    with contextlib.ExitStack() as cleanup:
        soak = Soak(given.build.resolve(), light=given.light, cleanup=cleanup)
        try:
            soak.run(given.minutes)
        except (SoakError, KeyboardInterrupt) as failure:
            faults.append(str(failure) or "it was interrupted")
        faults += soak.report()
    print(f"CPU: {sum(os.times()[:4]) / (time.monotonic() - soak.began):.2f} of a core")
    if faults:
        sys.exit("\n".join(f"soak: error: {fault}" for fault in faults))


if __name__ == "__main__":
    try:
        main()
    except SoakError as failure:
        sys.exit(f"soak: error: {failure}")
