import asyncio
import gc
import pickle
import re
import weakref
from typing import Any

import numpy as np
import pytest
from support import EMULATED, MIB, Pair, can_resize, pattern, started, until

import cofab


class Tensor:
    """Has DLPack, and no buffer."""

    def __init__(self, array: np.ndarray, device: int = 1) -> None:
        self.array, self.device = array, device

    def __dlpack__(self, **options: Any) -> object:
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.device, 0


@pytest.mark.rdma
async def test_writes_and_reads_reach_arrays(rt: cofab.Runtime, far: cofab.Runtime, pair: Pair) -> None:
    there, back = np.zeros(MIB, np.uint8), np.zeros(MIB, np.uint8)
    exposed = far.register(there, access="remote_read_write")
    await pair[1].send(bytes(exposed.remote()))
    remote = cofab.RemoteRegion(await pair[0].receive())
    assert remote == pickle.loads(pickle.dumps(remote)) == exposed.remote()

    await pair[0].write(rt.register(pattern(MIB))[:-4096], remote[4096:])
    assert not there[:4096].any() and np.array_equal(there[4096:], pattern(MIB)[:-4096])
    await pair[0].read(remote, rt.register(back))
    assert np.array_equal(back, there)
    assert (pair[0].stats()["bytes_written"], pair[0].stats()["bytes_read"]) == (MIB - 4096, MIB)
    assert all(rail["state"] in ("idle", "connecting", "open") for rail in pair[0].rails())


@pytest.mark.rdma
async def test_batches_scatter_and_gather(rt: cofab.Runtime, far: cofab.Runtime, pair: Pair) -> None:
    pages = pattern(256 * 4096).reshape(256, 4096)
    there, back = np.zeros_like(pages), np.zeros_like(pages)
    exposed = far.register(there, access="remote_read_write")
    order = np.random.default_rng(1).permutation(256)
    await pair[0].write_batch(rt.register(pages), np.arange(256) * 4096, exposed.remote(), order * 4096, np.int64(4096))
    assert np.array_equal(there[order], pages)

    narrow = (order * 4096).astype(np.int32)[::2]
    await pair[0].read_batch(exposed.remote(), narrow, rt.register(back), range(0, MIB, 8192), np.arange(1, 129))
    for index in range(128):
        assert np.array_equal(back[2 * index, : index + 1], pages[2 * index, : index + 1])
        assert not back[2 * index, index + 1 :].any()


@pytest.mark.rdma
@pytest.mark.parametrize("lane", [0, 1])
async def test_a_message_follows_the_writes_started_before_it(
    rt: cofab.Runtime, far: cofab.Runtime, pair: Pair, lane: int
) -> None:
    a, b = (end.lane(lane) for end in pair)
    there = np.zeros(8 * MIB, np.uint8)
    source, exposed = rt.register(np.ones_like(there)), far.register(there, access="remote_write")

    async def has_landed() -> bool:
        await b.receive()
        return bool(there[::-4096].all())

    for write in (a.write(source, exposed.remote()), a.write_batch(source, [0], exposed.remote(), [0], len(source))):
        there[:] = 0
        assert (await asyncio.gather(write, a.send(b"done"), has_landed()))[2]


async def test_a_bad_batch_writes_nothing(rt: cofab.Runtime, far: cofab.Runtime, pair: Pair) -> None:
    source, exposed = rt.register(pattern(8192)), far.allocate(8192, access="remote_write")
    for here, there, size, kind, cause in [
        ([0, 4096], [0], 4096, ValueError, "2 local offsets and 1 remote"),
        ([0, 4096], [0, 4096], [1, 2, 3], ValueError, "3 sizes"),
        ([0, 4097], [0, 4096], 4096, IndexError, "4097"),
        ([0, 4096], np.array([0, -1]), 4096, IndexError, "8192"),
        ([0, -1], [0, 4096], 4096, IndexError, "source_offsets"),
        (np.zeros(2), [0, 4096], 4096, TypeError, "source_offsets must be integers"),
        (np.zeros((2, 1), int), [0, 4096], 4096, ValueError, "one dimension"),
    ]:
        with pytest.raises(kind, match=cause):
            await pair[0].write_batch(source, here, exposed.remote(), there, size)
    assert not any(bytes(exposed))


async def test_atomics(far: cofab.Runtime, pair: Pair) -> None:
    words = np.zeros(2, np.uint64)
    exposed = far.register(words, access="remote_read_write")
    word = exposed.remote()[8:]
    assert sorted(await asyncio.gather(*(pair[0].fetch_add(word, 2) for _ in range(50)))) == list(range(0, 100, 2))
    assert await pair[0].fetch_add(word, np.int64(-1)) == 100
    assert await pair[0].compare_swap(word, 5, 6) == await pair[0].compare_swap(word, 99, 2**64 - 1) == 99
    assert words.tolist() == [0, 2**64 - 1]
    with pytest.raises(ValueError, match="align"):
        await pair[0].fetch_add(exposed.remote()[1:], 1)


@pytest.mark.rdma
async def test_revoking_ends_access_and_not_the_session(rt: cofab.Runtime, far: cofab.Runtime, pair: Pair) -> None:
    source, data = rt.register(pattern(MIB)), bytearray(MIB)
    async with far.register(data, access="remote_write") as exposed:
        remote = exposed.remote()
        await pair[0].write(source[:1], remote)
        with pytest.raises(PermissionError):
            await pair[0].read(remote, source)
    assert can_resize(data)
    with pytest.raises(PermissionError):
        await pair[0].write(source, remote)
    assert not any(data[1:])
    await pair[0].send(b"still open")
    assert await pair[1].receive() == b"still open"
    with pytest.raises(ValueError, match="released"):
        exposed.remote()


async def test_registered_memory_lives_and_stays_put_until_it_is_out_of_reach(far: cofab.Runtime, pair: Pair) -> None:
    array, data = np.zeros(MIB), bytearray(4096)
    alive = weakref.ref(array)
    regions = [far.register(array, access="remote_write")[:8], far.register(data, access="remote_write")]
    with pytest.raises(ValueError, match="resize"):
        array.resize(1)
    del array
    gc.collect()
    assert alive() is not None and not can_resize(data)
    regions.clear()
    await until(lambda: alive() is None and can_resize(data))


@pytest.mark.rdma
async def test_nothing_lands_in_an_array_once_its_region_is_released(
    rt: cofab.Runtime, far: cofab.Runtime, pair: Pair
) -> None:
    array, source = np.zeros(16 * MIB, np.uint8), rt.register(np.ones(16 * MIB, np.uint8))

    async def keep_writing(target: cofab.RemoteRegion) -> None:
        with pytest.raises(cofab.AccessDenied):
            while True:
                await pair[0].write(source, target)

    for _ in range(1 if EMULATED else 10):
        with far.register(array, access="remote_write") as region:
            writing = asyncio.gather(*(keep_writing(region.remote()) for _ in range(4)))
            await until(lambda: array[0])
        array[::4096] = 0
        await writing
        assert not array[::4096].any()


async def test_a_transfer_keeps_a_region_that_was_released(rt: cofab.Runtime, pair: Pair) -> None:
    data = bytearray(pattern(MIB))
    with rt.register(data) as region:
        sending = await started(pair[0].send(region))
    assert not can_resize(data)
    assert await pair[1].receive() == data
    await sending
    assert can_resize(data)


async def test_a_view_keeps_its_region(rt: cofab.Runtime) -> None:
    with rt.allocate(MIB) as region:
        array = np.frombuffer(region, np.uint32)
    await rt.close()
    array[:] = 7
    assert array.sum() == 7 * MIB // 4


async def test_revoking_after_the_runtime_has_closed_succeeds(rt: cofab.Runtime) -> None:
    data = bytearray(64)
    async with rt.register(data, access="remote_write"):
        await rt.close()
    assert can_resize(data)


async def test_read_only_memory_is_only_read(rt: cofab.Runtime, far: cofab.Runtime, pair: Pair) -> None:
    frozen = pattern(4096)
    frozen.flags.writeable = False
    other = far.allocate(4096, access="remote_read_write")
    for data in (frozen, frozen.tobytes()):
        with pytest.raises(PermissionError, match="read-only"):
            rt.register(data, access="remote_write")
        region = rt.register(data, access="remote_read")[:100]
        assert memoryview(region).readonly
        for attempt in (
            pair[0].read(other.remote(), region),
            pair[0].read_batch(other.remote(), [0], region, [0], 1),
            pair[0].receive_into(region),
        ):
            with pytest.raises(PermissionError, match="read-only"):
                await attempt
        await pair[1].read(region.remote(), other[:100])
        assert bytes(other[:100]) == frozen[:100].tobytes()


def test_memory_that_cannot_work_is_refused(rt: cofab.Runtime) -> None:
    strided = np.zeros((8, 8))[:, :4]
    for memory, kind, cause in [
        (strided, ValueError, "not contiguous.*slice the region"),
        (Tensor(np.zeros((2, 3)).T), ValueError, "not contiguous"),
        (Tensor(strided), ValueError, "not contiguous"),
        (Tensor(np.zeros(8), device=10), ValueError, "only CUDA's"),
        (np.empty(8, object), ValueError, "Python objects"),
        ([1, 2], TypeError, "list"),
    ]:
        with pytest.raises(kind, match=cause):
            rt.register(memory)
    with pytest.raises(ValueError, match="remote_read_write"):
        rt.allocate(8, access="write")
    with pytest.raises(ValueError, match="remote_region"):
        cofab.RemoteRegion(pickle.dumps("anything"))


async def test_a_transposed_array_is_registered_by_following_the_refusal(
    rt: cofab.Runtime, far: cofab.Runtime, pair: Pair
) -> None:
    for cache in (np.zeros((2, 3)).T, np.zeros((2, 3, 4)).transpose(1, 2, 0)):
        with pytest.raises(cofab.InvalidArgument, match=r"register `array\.transpose") as refusal:
            far.register(cache, access="remote_write")
        remedy = eval(re.findall("`(.*?)`", str(refusal.value))[0], {"array": cache})
        with far.register(remedy, access="remote_write") as region:
            await pair[0].write(rt.register(np.ones(cache.size)), region.remote())
        assert cache.all()


def test_a_slice_must_fit(rt: cofab.Runtime) -> None:
    region = rt.allocate(100, access="remote_read")
    for whole in (region, region.remote()):
        assert [len(whole[part]) for part in (slice(None), slice(-10, None), slice(100, 100))] == [100, 10, 0]
        for part in (slice(0, 101), slice(-101, None), slice(5, 4)):
            with pytest.raises(IndexError, match="100 bytes"):
                whole[part]
        with pytest.raises(ValueError, match="step"):
            whole[::2]


async def test_dlpack_is_registered_where_it_lies(rt: cofab.Runtime, far: cofab.Runtime, pair: Pair) -> None:
    array = np.zeros(1024, np.float32)
    alive = weakref.ref(array)
    region = far.register(Tensor(array), access="remote_write")
    del array
    await pair[0].write(rt.register(np.ones(1024, np.float32)), region.remote())
    assert alive().sum() == 1024
    del region
    await until(lambda: alive() is None)


async def test_what_cannot_be_revoked_is_refused_before_an_async_with_begins(rt: cofab.Runtime) -> None:
    with pytest.raises(cofab.InvalidArgument, match="use `with`"):
        async with rt.allocate(4096)[:8]:
            pytest.fail("the block began")
    with pytest.raises(TypeError, match="runtime"):
        cofab.Pool(None, 4096, 1)


async def test_a_pool_hands_out_blocks_in_turn(rt: cofab.Runtime) -> None:
    pool = cofab.Pool(rt, 4096, 2)
    assert len(pool.memory()) == 8192
    first, second = await pool.acquire(), await pool.acquire()
    waiting = await started(pool.acquire())
    memoryview(first)[0] = 42
    assert pool.available() == 0 and not waiting.done()
    first.release()
    assert memoryview(await waiting)[0] == 42
    del second, waiting
    await until(lambda: pool.available() == 2)


@pytest.mark.rdma
async def test_a_block_that_went_back_is_out_of_reach_and_shows_nothing_of_its_last_user(
    rt: cofab.Runtime, far: cofab.Runtime, pair: Pair
) -> None:
    pool, here = cofab.Pool(far, 4096, 1, access="remote_read_write"), rt.register(bytearray(b"x" * 4096))
    with await pool.acquire() as block:
        stale = block.remote()
        await pair[0].write(here, stale)
    with await pool.acquire() as block:
        with pytest.raises(cofab.AccessDenied):
            await pair[0].write(here, stale)
        await pair[0].read(block.remote(), here)
    assert not any(bytes(here))


async def test_revoking_a_slice_says_what_to_revoke_instead(rt: cofab.Runtime) -> None:
    with pytest.raises(cofab.InvalidArgument, match="revoke the whole region"):
        await rt.allocate(64, access="remote_read")[:8].revoke()
