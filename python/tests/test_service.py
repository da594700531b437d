"""Replicas, deploys and blocking work."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack

import pytest
from support import ANY_PORT, cancel_repeatedly, started

import cofab

ASYNCIO_ONLY = True


async def replica(held, runtime, name, address=ANY_PORT, **how):
    async def who(call, argument):
        return name

    server, listener = await held.enter_async_context(cofab.Server(runtime)), runtime.listen(address, **how)
    server.add("who", who)
    server.serve(listener)
    return server, listener.address


async def test_a_key_stays_with_its_server_as_servers_come_and_go(rt, far):
    keys = [f"user {number}" for number in range(200)]
    async with AsyncExitStack() as held:
        addresses = [(await replica(held, far, bytes([number])))[1] for number in range(4)]
        channel = await held.enter_async_context(cofab.Channel(rt, addresses[:3], lookup_interval=1))

        async def homes(keys):
            return [(await channel.call("who", key=key))[0] for key in keys]

        before = await homes(keys)
        assert set(before) == {0, 1, 2} and await homes(map(str.encode, keys)) == before
        channel.set_addresses(addresses)
        moved = [new for old, new in zip(before, await homes(keys), strict=True) if new != old]
        assert set(moved) == {3} and len(moved) < 100
        with pytest.raises(cofab.InvalidArgument):
            channel.set_addresses(["no port"])
        channel.set_addresses(addresses[1])
        assert set(await homes(keys)) == {1}


async def test_a_new_server_takes_over_a_port_and_no_call_fails(make_runtime):
    async with AsyncExitStack() as held:
        old, address = await replica(held, make_runtime(), b"old", reuse_port=True)
        channel = await held.enter_async_context(cofab.Channel(make_runtime(), address))
        assert await channel.call("who") == b"old"
        with pytest.raises(cofab.Failure) as refusal:
            make_runtime().listen(address)
        assert refusal.value.code == "address_in_use"
        await replica(held, make_runtime(), b"new", address, reuse_port=True)
        draining = await started(old.drain())
        while await channel.call("who", timeout=30) != b"new":
            pass
        await draining


async def test_a_stream_ends_cleanly_when_its_server_drains(rt, far):
    async def watch(call, argument):
        yield b"%d" % call.draining()
        await call.wait_draining()
        yield b"%d" % call.draining()

    async with AsyncExitStack() as held:
        server, address = await replica(held, far, b"")
        server.add("watch", watch)
        items = (await held.enter_async_context(cofab.Channel(rt, address))).stream("watch")
        assert await anext(items) == b"0"
        await server.drain()
        assert [item async for item in items] == [b"1"]


async def test_a_handler_may_drain_its_server(rt, far):
    async with AsyncExitStack() as held:
        server, address = await replica(held, far, b"")
        server.add("stop", lambda call, argument: server.drain())
        channel = await held.enter_async_context(cofab.Channel(rt, address, max_wait=0.1))
        assert await channel.call("stop", timeout=30) == b""
        with pytest.raises(cofab.Refused):
            await channel.call("who")


async def test_offloaded_work_is_withdrawn_from_the_queue_or_else_waited_for():
    began, may_end, ran = threading.Event(), threading.Event(), []

    def hold():
        began.set()
        may_end.wait()
        ran.append("held")

    with ThreadPoolExecutor(1) as one:
        running = await started(cofab.offload(hold, executor=one))
        await cofab.offload(began.wait)
        await cancel_repeatedly(await started(cofab.offload(ran.append, "queued", executor=one)))
        for _ in range(3):
            running.cancel()
            await asyncio.sleep(0)
        assert not running.done()
        may_end.set()
        await asyncio.wait([running])
        assert running.cancelled() and await cofab.offload(len, ran, executor=one) == 1
    with pytest.raises(KeyError):
        await cofab.offload({}.pop, 0)
