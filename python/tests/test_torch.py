"""PyTorch's tensors, whose storage can move. ./dev python runs this with an interpreter that has PyTorch."""

import asyncio
import re
from multiprocessing.reduction import ForkingPickler
from types import SimpleNamespace

import cuda_arrays
import numpy as np
import pytest
import torch
import torch.multiprocessing
from support import MIB, Pair, blocks_of, started

import cofab

ASYNCIO_ONLY = True


async def delivered(pair: Pair, tensor: object) -> bytes:
    return bytes((await asyncio.gather(pair[0].send(tensor), pair[1].receive()))[1])


async def test_a_tensor_is_registered_where_it_lies(rt: cofab.Runtime, far: cofab.Runtime, pair: Pair) -> None:
    tensor = torch.zeros(32, 32, dtype=torch.bfloat16)
    region = far.register(tensor, access="remote_write")
    await pair[0].write(rt.register(torch.ones(1024, dtype=torch.bfloat16, requires_grad=True)), region.remote())
    assert tensor.float().sum() == 1024
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.resize_(MIB)


@pytest.mark.parametrize("strategy", ["file_descriptor", "file_system"])
@pytest.mark.parametrize("through_numpy", [False, True])
async def test_a_registered_tensor_does_not_move_to_shared_memory(
    rt: cofab.Runtime,
    far: cofab.Runtime,
    pair: Pair,
    monkeypatch: pytest.MonkeyPatch,
    strategy: str,
    through_numpy: bool,
) -> None:
    monkeypatch.setattr(torch.multiprocessing, "_sharing_strategy", strategy)
    tensor = torch.zeros(4096)
    part = tensor[1024:]
    memory = part.numpy()[:2048] if through_numpy else part[:2048]
    region = far.register(memory, access="remote_write")
    for move in (tensor.share_memory_, tensor.untyped_storage().share_memory_, lambda: ForkingPickler.dumps(part)):
        with pytest.raises(RuntimeError, match="before registering"):
            move()
    await pair[0].write(rt.register(torch.ones(2048)), region.remote())
    assert tensor.sum() == 2048


async def test_only_storage_that_cofab_holds_is_kept_from_moving(rt: cofab.Runtime) -> None:
    tensor, shared = torch.zeros(1024), torch.zeros(1024).share_memory_()
    with rt.register(tensor), rt.register(shared) as region:
        assert torch.zeros(1024).share_memory_().is_shared()
        shared.share_memory_().fill_(1)
        assert bytes(region) == torch.ones(1024).numpy().tobytes()
    assert tensor.share_memory_().is_shared()


async def test_a_tensor_does_not_move_while_it_is_being_sent(pair: Pair) -> None:
    tensor = torch.ones(64 * MIB, dtype=torch.uint8)
    sending = await started(pair[0].send(tensor))
    with pytest.raises(RuntimeError, match="cofab"):
        tensor.share_memory_()
    assert await pair[1].receive() == b"\1" * (64 * MIB)
    await sending
    assert tensor.share_memory_().is_shared()


async def test_a_permuted_tensor_is_registered_by_following_the_refusal(
    rt: cofab.Runtime, far: cofab.Runtime, pair: Pair
) -> None:
    cache = torch.zeros(2, 8, 1, 4, 16).permute(1, 3, 2, 0, 4)
    with pytest.raises(cofab.InvalidArgument, match=r"register `tensor\.permute") as refusal:
        far.register(cache, access="remote_write")
    region = far.register(eval(re.findall("`(.*?)`", str(refusal.value))[0], {"tensor": cache}), access="remote_write")
    await pair[0].write(rt.register(torch.ones(cache.numel())), region.remote())
    assert cache.all()


async def test_a_tensor_arrives_as_its_values_whatever_its_unused_strides(rt: cofab.Runtime, pair: Pair) -> None:
    row = torch.arange(8).reshape(1, 8)
    for tensor in (row[:, -1], row.T, row[0, 3], row[:, 2:5], row[:0], row[:, :1].expand(1, 1), row > 3):
        assert await delivered(pair, tensor) == tensor.numpy().tobytes()
    assert bytes(rt.register(row[:, -1])) == (7).to_bytes(8, "little")


@pytest.mark.parametrize("size", [8, MIB])
async def test_a_tensor_that_was_only_sent_can_be_resized(far: cofab.Runtime, pair: Pair, size: int) -> None:
    tensor = torch.ones(size, dtype=torch.uint8)

    async def reply(call: cofab.Call, argument: memoryview) -> object:
        return tensor

    assert await delivered(pair, tensor) == b"\1" * size
    async with cofab.Server(far) as server, cofab.Client(pair[0]) as client:
        server.add("reply", reply)
        server.serve(pair[1])
        assert await client.call("reply", tensor) == b"\1" * size
    assert tensor.resize_(4 * size).numel() == 4 * size


async def test_a_tensor_whose_memory_is_not_its_values_is_refused(rt: cofab.Runtime, pair: Pair) -> None:
    numbers = torch.ones(1, dtype=torch.complex64)
    emptied = torch.ones(8)
    emptied.untyped_storage().resize_(0)
    for tensor, cause in [
        (torch.zeros(4, 4)[:, :2], "not contiguous"),
        (torch.zeros(2, 3).T, "not contiguous"),
        (torch.zeros(4).to_sparse(), "not contiguous"),
        (torch.zeros(4, device="meta"), "GPU"),
        (numbers.conj(), "resolve_conj"),
        (numbers.conj().imag, "resolve_neg"),
        (emptied, "no memory"),
    ]:
        with pytest.raises(cofab.InvalidArgument, match=cause):
            rt.register(tensor)
        with pytest.raises(cofab.InvalidArgument, match=cause):
            await pair[0].send(tensor)


async def test_a_cuda_tensor_is_taken_by_its_address_and_waits_for_pytorchs_stream(
    rt: cofab.Runtime, pair: Pair, monkeypatch: pytest.MonkeyPatch
) -> None:
    """This PyTorch has no CUDA, so a tensor of the host's is made to claim memory of the stand-in's."""
    memory, stream = cuda_arrays.Array(np.zeros(64, np.uint8)), cuda_arrays.make_stream()
    tensor = torch.zeros(32, dtype=torch.bfloat16, requires_grad=True)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(torch.Tensor, "data_ptr", lambda _: cuda_arrays.address_of(memory), raising=False)
    monkeypatch.setattr(torch.UntypedStorage, "data_ptr", lambda _: cuda_arrays.address_of(memory), raising=False)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=stream))
    with cuda_arrays.long_kernel(stream):
        cuda_arrays.fill(memory, 7, stream)
        sending = await started(delivered(pair, tensor))
        await asyncio.gather(pair[0].lane(1).send(b""), pair[1].lane(1).receive())
    assert await sending == b"\7" * 64
    with pytest.raises(ValueError, match=r"tensor\.contiguous"):
        await pair[0].send(tensor[::2])
    with rt.register(tensor) as region:
        assert region.gpu == 0
        for resize in (tensor.untyped_storage().resize_, tensor.detach().resize_):
            with pytest.raises(RuntimeError, match="registered"):
                resize(1000)
    tensor.untyped_storage().resize_(1000)


def bits_of(tensor):
    return tensor.detach().resolve_conj().contiguous().reshape(-1).view(torch.uint8)


@pytest.mark.parametrize("rows", [3, 1100])
async def test_a_tree_of_tensors_keeps_every_dtype_and_stride(pair, rows):
    values = torch.randn(rows, 1024)
    kinds = (torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2, torch.bool, torch.int64, torch.float32)
    sent = [values.to(kind) for kind in kinds]
    sent += [each.T for each in sent] + [torch.complex(values, values).conj(), torch.nn.Parameter(values[0])]
    sent += [torch.tensor(2.5), torch.empty(0, 2), values[0].expand(2, -1)]
    _, got = await asyncio.gather(pair[0].send_tensors(sent), pair[1].receive_tensors())
    with torch.inference_mode():
        into = [torch.zeros((*each.shape, 2), dtype=each.dtype)[..., 0] for each in sent]
    await asyncio.gather(pair[0].send_tensors(sent), pair[1].receive_tensors(into=into))
    for expected, *others in zip(sent, got, into, strict=True):
        for tensor in others:
            assert (tensor.dtype, tensor.shape) == (expected.dtype, expected.shape)
            assert not tensor.numel() or torch.equal(bits_of(tensor.clone()), bits_of(expected))


async def test_a_state_dict_fills_a_model_with_tied_weights(pair):
    def model():
        made = torch.nn.Sequential(torch.nn.Embedding(500, 256), torch.nn.BatchNorm1d(256), torch.nn.Linear(256, 500))
        made[2].weight = made[0].weight
        return made

    source, tokens = model(), torch.arange(8)
    source(tokens)
    for state in (source.state_dict(), {key: each.numpy().copy() for key, each in source.state_dict().items()}):
        target = model()
        stale = target(tokens).sum()
        await asyncio.gather(pair[0].send_tensors(state), pair[1].receive_tensors(into=target.state_dict()))
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            stale.backward()
        assert torch.equal(target.eval()(tokens), source.eval()(tokens))


async def test_tensors_without_plain_memory_are_named(pair):
    for tensor in (torch.eye(2).to_sparse(), torch.empty(2, device="meta")):
        with pytest.raises(ValueError, match=r"tree\['w'\] is "):
            await pair[0].send_tensors({"w": tensor})
    await pair[0].send(b'cofab tree 1\n[4096,[["torch","uint8",1,[1],true]],["array",0]]')
    await pair[0].send(b"\7")
    if not torch.cuda.is_available():
        with pytest.raises(ValueError, match='pass device="cpu"'):
            await pair[1].receive_tensors()
    assert (await pair[1].receive_tensors(device="cpu")).item() == 7


def test_the_pages_code_runs():
    exec(blocks_of("docs/tensors.md")[0], {})
