#!/usr/bin/env python3
"""Measures moving PyTorch's tensors between processes on this host, with cofab or with Gloo."""

import argparse
import json
import logging
import os
import tempfile
import time
from collections.abc import Callable
from multiprocessing import Pipe, Process
from multiprocessing.connection import Connection
from statistics import median
from typing import Any

import torch

from cofab import sync

MEMBERS, ROUNDS = 4, 3
GIB = 1 << 30


def state_dict() -> dict[str, Any]:
    """1 GiB in 300 tensors. As in a model, a third are small, and the others come in two sizes."""
    small, unit = 4096, (GIB // 2 - 100 * 4096) // 400
    sizes = [small, unit, 3 * unit] * 100
    return {f"layers.{number}": torch.zeros(size, dtype=torch.bfloat16) for number, size in enumerate(sizes)}


def by_cofab(
    rank: int, launcher: Connection, state: dict[str, Any]
) -> tuple[Callable[[], object], Callable[[], object]]:
    runtime = sync.Runtime()
    listener = runtime.listen("127.0.0.1:0")
    launcher.send(listener.address)
    mesh = sync.Mesh(runtime, rank, launcher.recv(), listener=listener)
    return lambda: mesh.broadcast(state), mesh.barrier


def by_gloo(
    rank: int, launcher: Connection, state: dict[str, Any]
) -> tuple[Callable[[], object], Callable[[], object]]:
    def broadcast() -> None:
        for work in [torch.distributed.broadcast(tensor, 0, async_op=True) for tensor in state.values()]:
            work.wait()

    with tempfile.TemporaryDirectory() as folder:
        launcher.send(folder)
        torch.distributed.init_process_group(
            "gloo", f"file://{launcher.recv()[0]}/store", rank=rank, world_size=MEMBERS
        )
        torch.distributed.barrier()
    return broadcast, torch.distributed.barrier


def member(way: str, rank: int, launcher: Connection) -> None:
    torch.set_num_threads(1)
    state, times = state_dict(), []
    broadcast, barrier = (by_cofab if way == "cofab" else by_gloo)(rank, launcher, state)
    for version in range(1, ROUNDS + 2):  # The first is a warm-up.
        if rank == 0:
            for tensor in state.values():
                tensor.fill_(version)
        barrier()
        began = time.perf_counter()
        broadcast()
        barrier()
        times.append(time.perf_counter() - began)
        assert all(tensor[0] == tensor[-1] == version for tensor in state.values())
    launcher.send(median(times[1:]))
    launcher.recv()


def weights(way: str) -> float:
    pipes = [Pipe() for _ in range(MEMBERS)]
    for rank, (_, theirs) in enumerate(pipes):
        Process(target=member, args=(way, rank, theirs), daemon=True).start()
    places = [ours.recv() for ours, _ in pipes]
    for ours, _ in pipes:
        ours.send(places)
    return GIB / float(max(ours.recv() for ours, _ in pipes))


def between_actors(way: str) -> float:
    import ray
    from ray.experimental.collective import create_collective_group

    import cofab.ray

    size = 256 << 20
    cofab.ray.register()

    class Actor:
        def __init__(self) -> None:
            self.tensor = torch.ones(size, dtype=torch.uint8)

        def give(self) -> Any:
            return self.tensor

        def take(self, tensor: Any) -> None:
            assert tensor[0] == tensor[-1] == 1

    ray.method(tensor_transport=way)(Actor.give)
    ray.init(num_cpus=2, include_dashboard=False, logging_level=logging.ERROR)
    source, target = actors = [ray.remote(Actor).remote() for _ in range(2)]
    if way == "gloo":
        create_collective_group(actors, backend="torch_gloo")
    times = [time.perf_counter()]
    for _ in range(3 * ROUNDS + 1):
        ray.get(target.take.remote(source.give.remote()))
        times.append(time.perf_counter())
    return size / median(after - before for before, after in zip(times[1:], times[2:], strict=False))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("test", choices=["weights", "ray"])
    parser.add_argument("way", choices=["cofab", "gloo"])
    parser.add_argument("--duration", type=float, help="not used: the number of rounds is fixed")
    parser.add_argument("--provider", help="cofab's; by default it moves to shared memory")
    given = parser.parse_args()
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "RAY_USAGE_STATS_ENABLED": "0"}
    if given.provider:
        os.environ["COFAB_PROVIDER"] = given.provider
    results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Gloo and Ray print there.
    rate = (weights if given.test == "weights" else between_actors)(given.way)
    print(json.dumps({"results": [{"bytes_per_second": rate}]}), file=results, flush=True)


if __name__ == "__main__":
    main()
