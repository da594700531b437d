#!/usr/bin/env python3
"""Measures cofab's Python package, or what it is compared with, between two processes on loopback.

Each process, with its native threads, stays on one core, as those of `cofab perf --local` do.
"""

import argparse
import asyncio
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

import cofab

HOST = "127.0.0.1"
PAGES = 10_000
# As in `cofab perf rate`.
LARGE_MESSAGES_IN_FLIGHT = 4

# Does some operations, and says how many.
Round = Callable[[], Awaitable[int]]


@dataclass
class Link:
    send: Callable[[Any], Awaitable[Any]]
    receive: Callable[[], Awaitable[Any]]
    owner: Any = None


def announce(address: str) -> None:
    print(address, flush=True)


async def cofab_link(address: str | None, size: int) -> Link:
    runtime = cofab.Runtime()
    if address:
        peer = await runtime.connect(address)
    else:
        listener = runtime.listen(f"{HOST}:0")
        announce(listener.address)
        peer = await listener.accept()
    return Link(peer.send, peer.receive, (runtime, peer))


async def zmq_link(address: str | None, size: int) -> Link:
    import zmq
    import zmq.asyncio

    end = zmq.asyncio.Context().socket(zmq.PAIR)
    if address:
        end.connect(address)
    else:
        announce(f"tcp://{HOST}:{end.bind_to_random_port(f'tcp://{HOST}')}")
    return Link(end.send, end.recv)


async def streams_link(address: str | None, size: int) -> Link:
    if address:
        reader, writer = await asyncio.open_connection(HOST, int(address))
    else:
        with socket.create_server((HOST, 0)) as listener:
            announce(str(listener.getsockname()[1]))
            accepted = listener.accept()[0]
        accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        reader, writer = await asyncio.open_connection(sock=accepted)

    def send(data: bytes) -> Awaitable[None]:
        writer.write(data)
        return writer.drain()

    return Link(send, lambda: reader.readexactly(size))


async def dask_link(scheme: str, address: str | None) -> Link:
    from distributed.comm import connect, listen
    from distributed.protocol import to_serialize

    if address:
        comm = await connect(address)
    else:
        accepted: asyncio.Queue[Any] = asyncio.Queue()
        listener = await listen(f"{scheme}://{HOST}", accepted.put)
        announce(listener.contact_address)
        comm = await accepted.get()

    async def send(data: Any) -> None:
        await comm.write({"data": to_serialize(data)})

    return Link(send, comm.read)


LINKS: dict[str, Callable[[str | None, int], Awaitable[Link]]] = {
    "cofab": cofab_link,
    "zmq": zmq_link,
    "streams": streams_link,
    "dask-cofab": lambda address, _: dask_link("cofab", address),
    "dask-tcp": lambda address, _: dask_link("tcp", address),
}


def burst_of(test: str, size: int) -> int:
    """How many messages are sent for each answer."""
    return 1 if test == "latency" else 20_000 if size < 4096 else max((256 << 20) // size, 1)


async def serve(link: Link, test: str, size: int) -> None:
    if test == "batch":
        region = link.owner[0].allocate(2 * PAGES * size, access="remote_write")
        await link.send(bytes(region.remote()))
    receive, answer, burst = link.receive, bytes(min(size, 64)), range(burst_of(test, size))
    while True:
        for _ in burst:
            await receive()
        await link.send(answer)


async def batch_round(link: Link, size: int) -> Round:
    runtime, peer = link.owner
    remote, source = cofab.RemoteRegion(await link.receive()), runtime.register(np.ones(2 * PAGES * size, np.uint8))
    # The places of tools/measure/scatter.hpp.
    here, there = (np.arange(PAGES) * prime % PAGES * 2 * size for prime in (2_654_435_761, 2_246_822_519))

    async def write() -> int:
        await peer.write_batch(source, here, remote, there, size)
        return PAGES

    return write


def message_round(link: Link, test: str, size: int) -> Round:
    data = bytes(size) if size < 4096 else np.frombuffer(np.random.default_rng(1).bytes(size), np.uint8).copy()
    count, send = burst_of(test, size), link.send

    async def send_some(share: int) -> None:
        for _ in range(share):
            await send(data)

    async def exchange() -> int:
        if size < 4096 or count % LARGE_MESSAGES_IN_FLIGHT:
            for _ in range(count):
                await send(data)
        else:
            share = count // LARGE_MESSAGES_IN_FLIGHT
            await asyncio.gather(*(send_some(share) for _ in range(LARGE_MESSAGES_IN_FLIGHT)))
        await link.receive()
        return count

    return exchange


async def measure(link: Link, test: str, size: int, duration: float) -> dict[str, float]:
    one_round = await batch_round(link, size) if test == "batch" else message_round(link, test, size)
    for length in (duration / 4, duration):  # The first is a warm-up.
        count, times = 0, [time.perf_counter()]
        while times[-1] - times[0] < length:
            count += await one_round()
            times.append(time.perf_counter())
    rate = count / (times[-1] - times[0])
    figures = {"per_second": rate, "bytes_per_second": rate * size}
    if test == "latency":
        figures["median_us"], figures["p99_us"] = np.percentile(np.diff(times), [50, 99]) * 1e6
    return figures


async def run_side(given: argparse.Namespace, address: str | None) -> None:
    link = await LINKS[given.link](address, given.size)
    if address:
        print(json.dumps({"results": [await measure(link, given.test, given.size, given.duration)]}), flush=True)
    else:
        with suppress(EOFError, OSError):
            await serve(link, given.test, given.size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("test", choices=["rate", "latency", "batch"])
    parser.add_argument("link", choices=LINKS)
    parser.add_argument("--size", type=int, default=64)
    parser.add_argument("--duration", type=float, default=1)
    parser.add_argument("--provider", help="cofab's; by default it moves to shared memory")
    parser.add_argument("--serve-on", type=int, metavar="CORE", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.size < 1 or not given.duration > 0 or (given.test == "batch" and given.link != "cofab"):
        parser.error("--size and --duration must be above 0, and only cofab has batches")
    if given.provider:
        os.environ["COFAB_PROVIDER"] = given.provider
    if given.serve_on is not None:
        os.sched_setaffinity(0, {given.serve_on})
        return asyncio.run(run_side(given, None))

    cores = sorted(os.sched_getaffinity(0))
    command = [sys.executable, *sys.argv, "--serve-on", str(cores[-1])]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            address = server.stdout.readline().strip() or sys.exit("python_peer: its server did not start")
            os.sched_setaffinity(0, {cores[0]})
            asyncio.run(run_side(given, address))
        finally:
            server.kill()


if __name__ == "__main__":
    main()
