#!/usr/bin/env python3
"""Measures cofab.sync, or what it is compared with. Each process of a round trip stays on one core."""

import argparse
import json
import os
import signal
import socket
import time
import timeit
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from multiprocessing import Pipe, Process
from multiprocessing.connection import Connection
from statistics import quantiles
from typing import Any

from cofab import sync

HOST = "127.0.0.1"
SIZE = 64

Link = tuple[Callable[[Any], Any], Callable[[], Any]]


def cofab_link(serves: bool, other: Connection, held: ExitStack) -> Link:
    runtime = held.enter_context(sync.Runtime())
    if serves:
        listener = runtime.listen(f"{HOST}:0")
        other.send(listener.address)
    peer = listener.accept() if serves else runtime.connect(other.recv())
    return peer.send, peer.receive


def socket_link(serves: bool, other: Connection, held: ExitStack) -> Link:
    if serves:
        listener = held.enter_context(socket.create_server((HOST, 0)))
        other.send(listener.getsockname())
    peer = held.enter_context(listener.accept()[0] if serves else socket.create_connection(other.recv()))
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return peer.sendall, partial(peer.recv, SIZE, socket.MSG_WAITALL)


LINKS = {"cofab": cofab_link, "socket": socket_link}


def echo(link: str, core: int, client: Connection) -> None:
    os.sched_setaffinity(0, {core})
    with suppress(EOFError), ExitStack() as held:
        send, receive = LINKS[link](True, client, held)
        while message := receive():
            send(message)


def latency(link: str, duration: float) -> dict[str, float]:
    cores, (ours, theirs) = sorted(os.sched_getaffinity(0)), Pipe()
    Process(target=echo, args=(link, cores[-1], theirs), daemon=True).start()
    os.sched_setaffinity(0, {cores[0]})
    with ExitStack() as held:
        (send, receive), message = LINKS[link](False, ours, held), bytes(SIZE)
        for length in (duration / 4, duration):  # The first is a warm-up.
            times = [time.perf_counter()]
            while times[-1] - times[0] < length:
                send(message)
                receive()
                times.append(time.perf_counter())
    cuts = quantiles((after - before for before, after in zip(times, times[1:], strict=False)), n=100)
    return {"median_us": cuts[49] * 1e6, "p99_us": cuts[98] * 1e6}


def time_of(call: Callable[[], object]) -> dict[str, float]:
    return {"median_us": sorted(timeit.repeat(call, number=100_000, repeat=9))[4] * 10}


def expose(client: Connection) -> None:
    with sync.Runtime() as runtime:
        listener, region = runtime.listen(f"{HOST}:0"), runtime.allocate(SIZE, access="remote_write")
        client.send((listener.address, region.remote()))
        listener.accept().wait_closed()


def poll() -> dict[str, float]:
    """The target is frozen, so the job is pending throughout."""
    ours, theirs = Pipe()
    target = Process(target=expose, args=(theirs,))
    target.start()
    address, remote = ours.recv()
    with sync.Runtime(peer_timeout=60) as runtime:
        try:
            peer = runtime.connect(address)
            assert target.pid
            os.kill(target.pid, signal.SIGSTOP)
            os.waitpid(target.pid, os.WUNTRACED)
            job = peer.start_write(runtime.allocate(SIZE), remote)
            figures = time_of(job.done)
            assert not job.done()
            job.cancel()
        finally:
            target.kill()
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("test", choices=[*LINKS, "poll", "empty-call"], help="a round trip on a link, or one call")
    parser.add_argument("--duration", type=float, default=1)
    parser.add_argument("--provider", help="cofab's; by default it moves to shared memory")
    given = parser.parse_args()
    if given.provider:
        os.environ["COFAB_PROVIDER"] = given.provider
    if given.test in LINKS:
        figures = latency(given.test, given.duration)
    else:
        figures = poll() if given.test == "poll" else time_of(lambda: None)
    print(json.dumps({"results": [figures]}))


if __name__ == "__main__":
    main()
