"""Where a result must win its race with a cancellation, the event loop is kept from running until it has."""

import asyncio
import random
import signal
import time
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import pytest
from support import (
    ANY_PORT,
    MIB,
    MakeRuntime,
    Pair,
    can_resize,
    cancel_repeatedly,
    line_from,
    pattern,
    process,
    python_command,
    started,
)

import cofab


def block_until(holds: Callable[[], object]) -> None:
    while not holds():
        time.sleep(0.001)


@pytest.mark.parametrize("into", [False, True])
async def test_a_receive_that_wins_the_race_puts_its_message_back(far: cofab.Runtime, pair: Pair, into: bool) -> None:
    a, b = pair
    region = far.allocate(64)
    receiving = await started(b.receive_into(region) if into else b.receive())
    for message in (b"first", b"second"):
        await a.send(message)
    block_until(lambda: b.stats()["messages_received"])
    await cancel_repeatedly(receiving)
    memoryview(region)[:] = bytes(64)
    assert [await b.receive(), await b.receive()] == [b"first", b"second"]


async def test_receives_under_random_timeouts_lose_nothing(far: cofab.Runtime, pair: Pair) -> None:
    chance = random.Random(1)
    sent = [pattern(chance.choice([1, 100, 20_000, 300_000]) + number).tobytes() for number in range(200)]
    region, got, timeouts = far.allocate(MIB), [], 0

    async def send() -> None:
        for message in sent:
            await pair[0].send(message)
            await asyncio.sleep(chance.choice([0, 0.001]))

    sending = asyncio.create_task(send())
    while len(got) < len(sent):
        try:
            async with asyncio.timeout(chance.choice([0, 0.0001, 0.001])):
                if chance.random() < 0.5:
                    got.append(bytes(await pair[1].receive()))
                else:
                    got.append(bytes(region[: await pair[1].receive_into(region)]))
        except TimeoutError:
            timeouts += 1
    await sending
    assert got == sent and timeouts


async def test_an_accept_that_wins_the_race_puts_its_client_back(rt: cofab.Runtime, far: cofab.Runtime) -> None:
    listener = far.listen(ANY_PORT)
    accepting = await started(listener.accept())
    connecting = await started(rt.connect(listener.address))
    block_until(lambda: far.stats()["sessions_opened"])
    await cancel_repeatedly(accepting)
    await (await connecting).send(b"not lost")
    assert await (await listener.accept()).receive() == b"not lost"


async def test_an_acquire_that_wins_the_race_gives_its_block_back(rt: cofab.Runtime) -> None:
    pool = cofab.Pool(rt, 64, 1)
    acquiring = await started(pool.acquire())
    block_until(lambda: pool.available() == 0)
    await cancel_repeatedly(acquiring)
    assert pool.available() == 1


async def test_a_cancelled_send_lets_go_of_its_buffer_and_is_withdrawn(pair: Pair) -> None:
    data = bytearray(8 * MIB)
    sending = await started(pair[0].send(data))
    assert not can_resize(data)
    await cancel_repeatedly(sending)
    await pair[0].send(b"next")
    assert await pair[1].receive() == b"next"
    assert can_resize(data)


async def test_nothing_lands_after_a_read_from_a_frozen_peer_is_cancelled(make_runtime: MakeRuntime) -> None:
    owner = """
        async def main():
            rt = cofab.Runtime()
            listener = rt.listen(ANY_PORT)
            print(listener.address, flush=True)
            peer, region = await listener.accept(), rt.register(b"x" * (128 << 20), access="remote_read")
            await peer.send(bytes(region.remote()))
            async for message in peer:
                await peer.send(message)
        asyncio.run(main())
    """
    rt = make_runtime(cancel_grace=0.2)
    array = np.zeros(128 * MIB, np.uint8)
    async with process(*python_command(owner)) as child:
        peer = await rt.connect(await line_from(child))
        remote, target = cofab.RemoteRegion(await peer.receive()), rt.register(array)
        while True:
            reading = await started(peer.read(remote, target))
            while not array[0]:
                pass
            child.send_signal(signal.SIGSTOP)
            if not (await asyncio.wait([reading], timeout=0.05))[0]:
                break
            child.send_signal(signal.SIGCONT)  # It finished first.
            array[:] = 0
        await cancel_repeatedly(reading)
        array[:] = 0
        child.send_signal(signal.SIGCONT)
        await peer.send(b"awake")
        assert await peer.receive() == b"awake"
        await peer.read(remote[:MIB], rt.allocate(MIB))
        assert not array.any()


@pytest.mark.parametrize("how", ["wait", "wait_for"])
async def test_receives_that_race_a_tick_lose_nothing(pair: Pair, how: str) -> None:
    async def send() -> None:
        for number in range(2000):
            await pair[0].send(number.to_bytes(2, "little"))
            await asyncio.sleep(0.001 if number % 20 == 0 else 0)
        await pair[0].close()

    async def next_or_tick() -> memoryview | None:
        if how == "wait_for":
            with suppress(TimeoutError):
                return await asyncio.wait_for(pair[1].receive(), 0.0002)
            return None
        receiving = asyncio.create_task(pair[1].receive())
        await asyncio.wait([receiving, asyncio.create_task(asyncio.sleep(0))], return_when=asyncio.FIRST_COMPLETED)
        return None if receiving.cancel() else receiving.result()

    sending, got = asyncio.create_task(send()), []
    with suppress(cofab.PeerClosed):
        while True:
            got.append(await next_or_tick())
    await sending
    assert [int.from_bytes(message, "little") for message in got if message] == list(range(2000)) and None in got


async def test_a_call_that_a_cancelled_receive_took_is_not_dropped_by_serving(far: cofab.Runtime, pair: Pair) -> None:
    receiving = await started(pair[1].receive())
    await pair[0].send(b"taken")
    block_until(lambda: pair[1].stats()["messages_received"])
    await cancel_repeatedly(receiving)
    async with cofab.Server(far) as server:
        with pytest.raises(cofab.InvalidArgument, match="cancelled receive"):
            server.serve(pair[1])
    assert await pair[1].receive() == b"taken"
