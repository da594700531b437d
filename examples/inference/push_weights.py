#!/usr/bin/env python3
"""A trainer pushes its weights to workers after each step. One worker is killed, and catches up on its return.

`member` is all that a program needs. The rest starts the processes, and kills one.
"""

import argparse
import multiprocessing
import zlib
from collections.abc import Iterator
from multiprocessing.connection import Connection

import torch

from cofab import sync

STEPS = 6


def member(mesh: sync.Mesh, device: str) -> Iterator[tuple[int, torch.nn.Module]]:
    """Member 0 trains. Every member yields each version that it gets."""
    model = torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.ReLU(), torch.nn.Linear(512, 1)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    state = {"version": 0, "weights": model.state_dict()}
    while state["version"] != STEPS:
        if mesh.rank == 0:
            optimizer.zero_grad()
            model(torch.randn(8, 512, device=device)).square().mean().backward()
            optimizer.step()
            state["version"] += 1
        while True:
            try:
                mesh.wait_ready(timeout=120)
                mesh.broadcast(state, root=0, timeout=120)
                break
            except sync.PeerLost as loss:  # The weights may be half written, so they are not used until the next try.
                print(f"member {mesh.rank} tries again: {loss}", flush=True)
        yield state["version"], model


def run_member(rank: int, address: str, device: str, launcher: Connection) -> None:
    with sync.Runtime() as rt:
        listener = rt.listen(address)
        launcher.send(listener.address)
        with sync.Mesh(rt, rank, launcher.recv(), listener=listener) as mesh:
            for version, model in member(mesh, device):
                weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach().cpu()
                launcher.send((version, zlib.crc32(weights.numpy())))
                if rank == 0:
                    launcher.recv()  # The launcher says when the next step may begin.
            mesh.barrier(timeout=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu", help="cpu or cuda (default: cpu)")
    parser.add_argument("--workers", type=int, default=2, choices=range(1, 17), metavar="N", help="default: 2")
    given = parser.parse_args()
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo"])  # An optimizer imports it, which takes seconds.
    processes, pipes = {}, {}

    def start(rank: int, address: str) -> str:
        pipes[rank], theirs = context.Pipe()
        processes[rank] = context.Process(target=run_member, args=(rank, address, given.device, theirs), daemon=True)
        processes[rank].start()
        theirs.close()
        return str(pipes[rank].recv())

    addresses = [start(rank, "127.0.0.1:0") for rank in range(given.workers + 1)]
    for pipe in pipes.values():
        pipe.send(addresses)
    for step in range(1, STEPS + 1):
        reports = {pipe.recv() for pipe in pipes.values()}
        if len(reports) != 1:
            raise RuntimeError(f"after step {step} the members have different versions or weights: {reports}")
        if step == STEPS // 2:
            processes[1].kill()
            processes[1].join()
        pipes[0].send("go on")
        if step == STEPS // 2:
            start(1, addresses[1])
            pipes[1].send(addresses)
    for process in processes.values():
        process.join()
    print(f"{given.workers} workers had the trainer's weights after each of {STEPS} steps, and one was restarted")


if __name__ == "__main__":
    main()
