#!/usr/bin/env python3
"""Measures transfers between two processes that share a GPU, beside host memory, Gloo and UCX. It needs PyTorch."""

import argparse
import json
import multiprocessing
import os
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable
from multiprocessing.queues import SimpleQueue
from statistics import median
from typing import Any

import torch
import torch.distributed
from contenders import free_port, wait_until_listening

MIB = 1 << 20
PAGES, PAGE = 4096, 32 << 10
SCATTERED = ("--size", str(PAGE), "--batch", str(PAGES))


def rate_of(size: int, seconds: float, step: Callable[[], object]) -> float:
    """Bytes a second, after one step of warming up."""
    step()
    count, began = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - began) < seconds:
        step()
        count += 1
    return count * size / elapsed


def pinned_copy(seconds: float) -> float:
    device = torch.zeros(256 * MIB, dtype=torch.uint8, device="cuda")
    host = torch.zeros(256 * MIB, dtype=torch.uint8).pin_memory()
    return rate_of(256 * MIB, seconds, lambda: host.copy_(device))


def gloo_rank(rank: int, store: str, seconds: float, results: "SimpleQueue[float]") -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    cache = torch.zeros(2 * PAGES, PAGE, dtype=torch.uint8, device="cuda")
    chosen = torch.randperm(PAGES, device="cuda") * 2
    arrived, more = torch.empty(PAGES, PAGE, dtype=torch.uint8), torch.ones(1)

    def send() -> None:
        torch.distributed.send(more, 1)
        torch.distributed.send(cache[chosen].cpu(), 1)
        torch.distributed.recv(more, 1)

    if rank == 0:
        results.put(rate_of(PAGES * PAGE, seconds, send))
        torch.distributed.send(torch.zeros(1), 1)
    while rank == 1 and (torch.distributed.recv(more, 0), more.item())[1]:
        torch.distributed.recv(arrived, 0)
        cache[chosen] = arrived.cuda()
        torch.cuda.synchronize()
        torch.distributed.send(more, 0)
    torch.distributed.destroy_process_group()


def gloo(seconds: float) -> float:
    context = multiprocessing.get_context("spawn")
    results: SimpleQueue[float] = context.SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(gloo_rank, (f"{folder}/store", seconds, results), nprocs=2)
    return results.get()


def ucx() -> float:
    """A put for each page, which is how UCX moves a scattered batch."""
    port = free_port()
    command = ["ucx_perftest", "-p", str(port)]
    test = ["127.0.0.1", "-t", "ucp_put_bw", "-m", "cuda", "-s", str(PAGE), "-n", str(4 * PAGES), "-w", "256", "-f"]
    environment = os.environ | {"UCX_TLS": "tcp,cuda_copy", "UCX_NET_DEVICES": "lo"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as server:
        try:
            wait_until_listening(server, port)
            output = subprocess.check_output([*command, *test], env=environment, text=True, timeout=120)
        finally:
            server.kill()
    # The last figure of the last line is messages a second, over the whole run.
    return float(re.findall(r"[\d.]+", output.strip().splitlines()[-1])[-1]) * PAGE


def measure_once(tool: str, seconds: float) -> dict[str, float]:
    of_gpu: list[dict[str, Any]] = []

    def perf(test: str, provider: str, *arguments: str) -> float:
        command = [tool, "perf", test, "--local", "--json", "--provider", provider, "--duration", str(seconds)]
        [result] = json.loads(subprocess.check_output([*command, *arguments], timeout=120))["results"]
        of_gpu.extend([result["gpu"]] if "gpu" in result else [])
        return float(result["bytes_per_second"])

    figures = {
        "host": perf("write", "tcp", "--size", "256M"),
        "gpu": perf("write", "tcp", "--size", "256M", "--gpu"),
        "gpu read": perf("read", "tcp", "--size", "256M", "--gpu"),
        "contiguous": perf("write", "tcp", "--size", str(PAGES * PAGE), "--depth", "1", "--gpu"),
        "pages": perf("write", "tcp", *SCATTERED, "--gpu"),
        "one host": perf("write", "shm", "--size", "256M", "--gpu"),
        "pinned copy": pinned_copy(seconds),
        "gloo": gloo(seconds),
        "lateness": max(run["timer_lateness_p99_us"] for run in of_gpu),
        "staging": max(run["staging_bytes"] for run in of_gpu),
    }
    if shutil.which("ucx_perftest"):
        try:
            figures["ucx"] = ucx()
        except Exception as failure:  # noqa: BLE001  # The other rows stand without it.
            print(f"UCX was not measured: {failure}")
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tool", help="the cofab program")
    parser.add_argument("--runs", type=int, default=3, help="runs of each contender (default: 3)")
    parser.add_argument("--duration", type=float, default=1, help="seconds that a run measures for (default: 1)")
    given = parser.parse_args()
    print(f"Measured on {torch.cuda.get_device_name(0)}. Medians of {given.runs} runs of {given.duration:g} s.\n")
    runs = [measure_once(given.tool, given.duration) for _ in range(given.runs)]
    print("| Work | cofab | Against | Ratio | Target |\n|---|---|---|---|---|")
    for work, ours, against, theirs, target in (
        ("256 MiB over tcp", "gpu", "host memory", "host", 0.9),
        ("4,096 scattered pages of 32 KiB over tcp", "pages", "one transfer", "contiguous", 0.8),
        ("Those pages", "pages", "Gloo", "gloo", 2),
        ("Those pages", "pages", "UCX", "ucx", 3),
        ("256 MiB on one host", "one host", "a pinned copy", "pinned copy", 0.7),
    ):
        if not all(theirs in run for run in runs):
            print(f"| {work} | | {against}: not measured | | at least {target} |")
            continue
        speed, other = (median(run[name] for run in runs) / 1e9 for name in (ours, theirs))
        ratio = median(run[ours] / run[theirs] for run in runs)
        print(f"| {work} | {speed:.3g} GB/s | {against}: {other:.3g} GB/s | {ratio:.2f} | at least {target} |")
    print(f"| A 1 ms timer's lateness, p99 | {median(run['lateness'] for run in runs):.0f} us | | | at most 500 us |")
    print(f"| Pinned memory | {max(run['staging'] for run in runs) / MIB:.0f} MiB | | | at most 256 MiB |")


if __name__ == "__main__":
    main()
