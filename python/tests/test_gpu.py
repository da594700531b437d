"""GPU memory, through the interfaces that arrays offer. test_gpu_libraries.py has the libraries themselves."""

import asyncio
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from cuda_arrays import Array, DLPackArray, address_of, fill, long_kernel, make_stream, values_of
from support import ANY_PORT, MIB, ROOT, cancel_repeatedly, pattern, started, until

import cofab

ASYNCIO_ONLY = True


def zeros(size, kind=Array):
    return kind(np.zeros(size, np.uint8))


@pytest.fixture
def stream(monkeypatch):
    """The current stream of a library that says it is CuPy."""
    made = make_stream()
    cuda = SimpleNamespace(get_current_stream=lambda _: SimpleNamespace(ptr=made))
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=cuda))
    return made


async def settle(pair):
    for source, target in (pair, pair[::-1]) * 3:
        await source.lane(1).send(b"")
        await target.lane(1).receive()


@pytest.mark.parametrize("kind", [Array, DLPackArray])
@pytest.mark.parametrize("size", [1, 100_000, 5 * MIB + 1])
async def test_arrays_are_sent_received_and_registered(rt, far, pair, kind, size):
    source, target = kind(pattern(size)), zeros(size, kind)
    assert (await asyncio.gather(pair[0].send(source), pair[1].receive_into(target)))[1] == size
    assert np.array_equal(values_of(target), pattern(size))
    theirs, ours = far.allocate_on(0, size, access="remote_write"), rt.register(source)
    assert (ours.gpu, address_of(ours), rt.allocate(1).gpu) == (0, address_of(source), None)
    await pair[0].write(ours, theirs.remote())
    assert np.array_equal(values_of(theirs), pattern(size))
    assert pair[0].stats()["gpu_bytes_staged"] == 2 * size


async def test_operations_wait_for_what_the_current_stream_held_when_they_began(rt, far, pair, stream):
    array, theirs = zeros(MIB), far.allocate(MIB, access="remote_write")
    ours = rt.register(array)
    with long_kernel(stream) as first:
        fill(array, 7, stream)
        waiting = [await started(next) for next in (pair[0].write(ours, theirs.remote()), pair[0].lane(3).send(array))]
        waiting.append(await started(ours.ready()))
        with long_kernel(stream):
            await settle(pair)
            assert not any(task.done() for task in waiting)
            first.set()
            assert bytes(await pair[1].lane(3).receive()) == b"\7" * MIB
            await asyncio.gather(*waiting)
    assert bytes(theirs) == b"\7" * MIB


async def test_a_stream_may_be_named_by_the_array_or_by_after(rt, pair):
    named = make_stream()
    array = Array(np.zeros(100, np.uint8), stream=named)
    for value, source in enumerate(
        (array, rt.register(array), rt.allocate_on(0, 100).after(SimpleNamespace(ptr=named))), 1
    ):
        with long_kernel(named):
            fill(source, value, named)
            sending = await started(pair[0].send(source))
            await settle(pair)
        await sending
        assert bytes(await pair[1].receive()) == bytes([value]) * 100


def test_registering_waits_for_the_current_stream(rt, stream):
    array = zeros(100)
    with long_kernel(stream) as finished:
        fill(array, 7, stream)
        threading.Timer(0.05, finished.set).start()
        assert set(values_of(rt.register(array, access="remote_read"))) == {7}


async def test_a_call_lends_an_array_or_its_pages_once_the_stream_has_passed(rt, far, stream):
    scratch = far.allocate_on(0, 4096)

    async def swap(call, _):
        await call.read(scratch)
        seen = values_of(scratch)[:1].tobytes()
        fill(scratch, 9, stream)
        await call.write(scratch)
        return seen

    server, listener = cofab.Server(far), far.listen(ANY_PORT)
    server.add("swap", swap)
    server.serve(listener)
    client, array = cofab.Client(await rt.connect(listener.address)), zeros(4096)
    pages = cofab.Loan.pages(rt.register(array, access="remote_read_write"), [0], 4096)
    for value, lent in enumerate((array, pages), 1):
        with long_kernel(stream):
            fill(array, value, stream)
            calling = await started(client.call("swap", lend=lent))
            with pytest.raises(cofab.Error, match="no such method"):
                await client.call("other")
            assert not calling.done()
        assert bytes(await calling) == bytes([value])
        assert set(values_of(array)) == {9}


async def test_no_message_is_lost_or_reordered_on_its_way_into_gpu_memory(pair):
    target = zeros(4)
    for number in range(200):
        await pair[0].send(number.to_bytes(4, "little"))
    await settle(pair)
    for number in range(200):
        if number % 7 == 0:
            assert int.from_bytes(await pair[1].receive(), "little") == number
            continue
        attempt = await started(pair[1].receive_into(target))
        if number % 2:
            threading.Event().wait(0.002)  # The native thread may finish it, unseen by this loop.
        if attempt.cancel():
            await cancel_repeatedly(attempt)
            await pair[1].receive_into(target)
        assert int.from_bytes(values_of(target).tobytes(), "little") == number


@pytest.mark.parametrize("access", ["local", "remote_read"])
async def test_a_block_goes_back_only_after_the_kernels_that_were_queued_on_it(rt, pair, stream, access):
    pool = cofab.Pool(rt, 1000, 1, access=access, gpu=0)
    with long_kernel(stream):
        block = await pool.acquire()
        fill(block, 77, stream)
        del block
        again = await started(pool.acquire())
        await settle(pair)
        assert not again.done()
    assert set(values_of(await again)) == {77 if access == "local" else 0}


async def test_what_cannot_work_is_refused_with_the_cause(rt, far, pair):
    region, frozen = far.allocate_on(0, 8, access="remote_read_write"), zeros(8)
    frozen.__cuda_array_interface__["data"] = address_of(frozen), True
    with pytest.raises(ValueError, match=r"torch\.as_tensor"):
        memoryview(region)
    with pytest.raises(ValueError, match="GPU"):
        await pair[0].send_gather([zeros(8)])
    with pytest.raises(ValueError, match="not contiguous"):
        rt.register(Array(np.zeros(8, np.uint8), shape=(4,), strides=(2,)))
    with pytest.raises(PermissionError, match="read-only"):
        await pair[0].receive_into(frozen)
    with pytest.raises(OSError, match="atomics do not work on GPU memory"):
        await pair[0].fetch_add(region.remote(), 1)
    with pytest.raises(ValueError, match="there is no GPU 99"):
        rt.allocate_on(99, 1)
    host = np.zeros(8, np.uint8)
    with pytest.raises(OSError, match="does not know"):
        rt.register(Array(host, data=(host.ctypes.data, False)))


@pytest.mark.skipif(not (ROOT / "docs").is_dir(), reason="the manual is not here")
async def test_the_manuals_relay(pair):
    class Doubling(Array):
        def __imul__(self, factor):
            fill(self, int(values_of(self)[0]) * factor, 0)
            return self

    names = {}
    exec((ROOT / "docs/gpu.md").read_text().split("```python\n")[1].split("```")[0], names)
    await pair[0].send(b"\3")
    await names["relay"](pair[1], pair[1], zeros(1, Doubling))
    assert bytes(await pair[0].receive()) == b"\6"


@pytest.mark.parametrize("kind", ["region", "array", "host array"])
async def test_a_receive_whose_task_is_destroyed_loses_nothing_and_the_next_does_not_block(far, pair, stream, kind):
    target = {"region": far.allocate_on(0, 8), "array": zeros(8), "host array": np.zeros(8, np.uint8)}[kind]
    abandoned = pair[1].receive_into(target)
    abandoned.send(None)
    await pair[0].send(b"first")
    await until(lambda: pair[1].stats()["messages_received"])
    abandoned.close()
    await pair[0].send(b"second")
    next_target = zeros(5)
    with long_kernel(stream):
        receiving = await started(pair[1].receive_into(next_target))
        await settle(pair)
        assert not receiving.done()
    assert (await receiving, values_of(next_target).tobytes()) == (5, b"first")
    assert bytes(await pair[1].receive()) == b"second"
