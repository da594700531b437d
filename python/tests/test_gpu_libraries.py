"""PyTorch, CuPy and JAX on a real GPU, where the bundle runs this."""

import asyncio
import os

import numpy as np
import pytest
from cuda_arrays import ON_STAND_IN
from support import MIB, pattern

ASYNCIO_ONLY = True
pytestmark = pytest.mark.skipif(ON_STAND_IN, reason="these libraries need a real GPU")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


async def passed(pair, source, target):
    return (await asyncio.gather(pair[0].send(source), pair[1].receive_into(target)))[1]


async def test_pytorch_on_a_side_stream_of_every_gpu(pair):
    torch = pytest.importorskip("torch")
    for gpu in range(torch.cuda.device_count()):
        with torch.cuda.stream(torch.cuda.Stream(gpu)):
            source = torch.zeros(8 * MIB, dtype=torch.bfloat16, device=gpu, requires_grad=True)
            target = torch.empty_like(source)
            torch.cuda._sleep(100_000_000)
            await passed(pair, source + 3, target)
            assert bool((target == 3).all())


async def test_pytorch_shares_a_region_and_keeps_what_is_registered(rt, far, pair):
    torch = pytest.importorskip("torch")
    ours = torch.from_numpy(pattern(MIB)).cuda()
    region, theirs = rt.register(ours), far.allocate_on(0, MIB, access="remote_write")
    await pair[0].write(region, theirs.remote())
    assert torch.equal(torch.as_tensor(theirs, device="cuda"), ours)
    with pytest.raises(RuntimeError, match="registered"):
        ours.untyped_storage().resize_(0)


async def test_a_transfer_during_pytorchs_graph_capture(rt, far, pair):
    torch = pytest.importorskip("torch")
    ours, counter, graph = torch.ones(MIB, device="cuda"), torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    region = rt.register(ours, access="remote_read")
    with torch.cuda.graph(graph):
        counter += 1
        await pair[1].read(region.remote(), arrived := far.allocate(len(region)))
    graph.replay()
    assert counter.item() == 1
    assert set(np.frombuffer(arrived, np.float32)) == {1}


async def test_cupy_and_jax(pair):
    cupy, jax = pytest.importorskip("cupy"), pytest.importorskip("jax")
    with cupy.cuda.Stream(non_blocking=True):
        target = cupy.zeros(MIB, cupy.float32)
        await passed(pair, cupy.full(MIB, 2, cupy.float32), target)
        assert bool((target == 2).all())
        immutable = jax.numpy.ones(MIB, "float32") * 3
        await passed(pair, immutable, target)
        assert bool((target == 3).all())
    with pytest.raises(PermissionError, match="read-only"):
        await pair[1].receive_into(immutable)
