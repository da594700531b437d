import asyncio
import errno
import logging
import pickle
import re
import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import numpy as np
import pytest
from support import (
    ANY_PORT,
    MIB,
    MakeRuntime,
    Pair,
    built,
    cancel_repeatedly,
    line_from,
    pattern,
    process,
    python_command,
    started,
    until,
)

import cofab


@asynccontextmanager
async def serving(pair: Pair, far: cofab.Runtime, **handlers: Any) -> AsyncIterator[cofab.Client]:
    async with cofab.Server(far) as server, cofab.Client(pair[0]) as client:
        for name, handler in handlers.items():
            server.add(name, handler)
        server.serve(pair[1])
        yield client


async def echo(call: cofab.Call, argument: memoryview) -> memoryview:
    return argument


class Waiter:
    """A handler that waits until it is let go, and says how far it has come."""

    def __init__(self) -> None:
        self.began, self.go, self.cancelled = asyncio.Event(), asyncio.Event(), asyncio.Event()

    async def __call__(self, call: cofab.Call, argument: memoryview) -> bytes:
        self.call = call
        self.began.set()
        try:
            await self.go.wait()
        except asyncio.CancelledError:
            self.cancelled.set()
            raise
        return b"done"


async def test_many_calls_share_a_session(far: cofab.Runtime, pair: Pair) -> None:
    arguments = [pattern(size).tobytes() for size in [*range(500), 200_000, 2 * MIB]]
    async with serving(pair, far, echo=echo) as client:
        assert await asyncio.gather(*(client.call("echo", argument) for argument in arguments)) == arguments
        assert client.stats()["echo"]["calls"] == sum(client.stats()["echo"]["latency"]) == len(arguments)


@pytest.mark.parametrize("size", [8192, 256 * 1024])
async def test_a_buffer_travels_as_it_was_when_it_was_given(far: cofab.Runtime, pair: Pair, size: int) -> None:
    scratch = np.zeros(size, np.uint8)

    def filled(number: int) -> np.ndarray:
        scratch[:] = number
        return scratch

    async def reply(call: cofab.Call, argument: memoryview) -> np.ndarray:
        return filled(argument[0])

    async def item(call: cofab.Call, argument: memoryview) -> AsyncIterator[np.ndarray]:
        yield filled(argument[0])

    async with serving(pair, far, reply=reply, item=item, echo=echo) as client:

        async def argument(number: int) -> memoryview:
            return await client.call("echo", filled(number))

        for ask in (
            lambda n: client.call("reply", bytes([n])),
            lambda n: anext(client.stream("item", bytes([n]))),
            argument,
        ):
            got = await asyncio.gather(*map(ask, range(100)))
            assert [number for number in range(100) if got[number] != bytes([number]) * size] == []


async def test_calls_that_arrived_behind_a_message_reach_the_server(far: cofab.Runtime, pair: Pair) -> None:
    a, b = pair
    for message in (b"hello", b"again"):
        await a.send(message)
    calling = await started(cofab.Client(a).call("echo", b"early"))
    await a.lane(1).send(b"all three have arrived")
    await b.lane(1).receive()
    assert [await b.receive(), await b.receive()] == [b"hello", b"again"]
    async with cofab.Server(far) as server:
        server.add("echo", echo)
        server.serve(b)
        assert await calling == b"early"


async def test_failures_reach_the_caller(far: cofab.Runtime, pair: Pair, caplog: pytest.LogCaptureFixture) -> None:
    failures = [cofab.HandlerError("no\npage", 404), FileNotFoundError(errno.ENOENT, "gone"), KeyError("key")]

    async def fail(call: cofab.Call, argument: memoryview) -> str:
        if argument[0] < len(failures):
            raise failures[argument[0]]
        if argument[0] == 3:
            raise asyncio.CancelledError
        if argument[0] == 5:
            raise cofab.HandlerError("no number")
        return "text"

    async with serving(pair, far, fail=fail) as client:
        for index, (text, number, code) in enumerate(
            [
                ("no\npage", 404, None),
                ("No such file", None, errno.ENOENT),
                ("server's log", None, None),
                ("cancelled", None, None),
                ("server's log", None, None),
                ("no number", None, None),
            ]
        ):
            with pytest.raises(cofab.HandlerError) as caught:
                await client.call("fail", bytes([index]))
            for failure in (caught.value, pickle.loads(pickle.dumps(caught.value))):
                assert text in failure.text and "\n" not in str(failure)
                assert (failure.number, failure.errno) == (number, code)
        with pytest.raises(cofab.Error, match="nothing") as unknown:
            await client.call("nothing")
        assert unknown.value.code == "unknown_method"
        with pytest.raises(ValueError, match="255"):
            await client.call("")
    assert len([line for line in caplog.records if line.levelno == logging.ERROR]) == 3


async def test_an_exceptions_text_stays_in_the_servers_log(
    far: cofab.Runtime, pair: Pair, caplog: pytest.LogCaptureFixture
) -> None:
    async def fail(call: cofab.Call, argument: memoryview) -> None:
        raise (OSError(errno.EIO, "app:hunter2@db") if argument else RuntimeError("app:hunter2@db"))

    async with serving(pair, far, fail=fail) as client:
        for argument in (b"", b"with an errno"):
            caplog.clear()
            with pytest.raises(cofab.HandlerError) as caught:
                await client.call("fail", argument)
            assert "hunter2" not in caught.value.text
            (reference,) = re.findall("[0-9a-f]{8,}", caught.value.text)
            await until(lambda reference=reference: re.search(f"{reference}.*hunter2", caplog.text))


async def test_a_pickle_from_a_peer_stays_bytes(far: cofab.Runtime, pair: Pair) -> None:
    bomb = b"cbuiltins\nexit\n(tR."
    async with serving(pair, far, echo=echo) as client:
        assert await client.call("echo", bomb) == bomb


async def test_giving_up_cancels_the_handler(far: cofab.Runtime, pair: Pair) -> None:
    waiter = Waiter()
    async with serving(pair, far, wait=waiter, echo=echo) as client:
        calling = await started(client.call("wait", metadata={"trace": "é"}, timeout=50))
        await waiter.began.wait()
        assert waiter.call.metadata == {"trace": "é"} and 0 < waiter.call.time_left() <= 50
        await cancel_repeatedly(calling)
        await waiter.cancelled.wait()
        with pytest.raises(cofab.TimedOut):
            await client.call("wait", timeout=0.01)
        assert await client.call("echo", b"alive") == b"alive"


@pytest.mark.rdma
async def test_a_handler_fills_and_reads_lent_pages(rt: cofab.Runtime, far: cofab.Runtime, pair: Pair) -> None:
    stored, seen = pattern(64 * 4096).reshape(64, 4096), np.zeros((8, 4096), np.uint8)
    store, scratch = far.register(stored), far.register(seen)

    async def get(call: cofab.Call, argument: memoryview) -> None:
        assert call.piece_sizes == (4096,) * 8
        await call.write_batch(store, np.frombuffer(argument, np.int64) * 4096, range(call.pieces), 4096)
        await call.read_batch(scratch, np.arange(8) * 4096, np.arange(8)[::-1], 4096)

    async def copy(call: cofab.Call, argument: memoryview) -> None:
        await call.read(scratch[:10], offset=5)
        await call.write(scratch[:10], 1, 100)

    pages = np.zeros((16, 4096), np.uint8)
    region = rt.register(pages, access="remote_read_write")
    keys, slots = np.arange(8) * 7, np.arange(8)[::-1] * 2
    async with serving(pair, far, get=get, copy=copy) as client:
        await client.call("get", keys, lend=cofab.Loan.pages(region, slots * 4096, 4096))
        assert np.array_equal(pages[slots], stored[keys]) and not pages[1::2].any()
        assert np.array_equal(seen, stored[keys][::-1])
        await client.call("copy", lend=cofab.Loan(region[:4096], region[4096:8192]))
        assert np.array_equal(pages[1, 100:110], pages[0, 5:15])


@pytest.mark.parametrize("how", ["call", "stream", "gather"])
async def test_a_loan_is_back_when_a_frozen_server_is_given_up_on(make_runtime: MakeRuntime, how: str) -> None:
    server = """
        async def main():
            rt = cofab.Runtime()
            server, listener, source = cofab.Server(rt), rt.listen(ANY_PORT), rt.register(b"x" * (16 << 20))
            async def fill(call, argument):
                while call.pieces:
                    await call.write(source)
            server.add("fill", fill)
            server.serve(listener)
            print(listener.address, flush=True)
            await asyncio.Future()
        asyncio.run(main())
    """
    rt = make_runtime(cancel_grace=0.2)
    array = np.zeros(16 * MIB, np.uint8)
    region = rt.register(array, access="remote_write")
    async with process(*python_command(server)) as child:
        client = cofab.Client(await rt.connect(await line_from(child)))
        stream = client.stream("fill", lend=region) if how == "stream" else None
        calling = await started(anext(stream) if stream else client.call("fill", lend=region))
        await until(lambda: array[0])
        child.send_signal(signal.SIGSTOP)
        if how == "gather":  # It ends with the first of its tasks.
            both = asyncio.gather(await started(client.session.lane(1).receive()), calling)
            both.cancel()
            with pytest.raises(asyncio.CancelledError):
                await both
        else:
            await cancel_repeatedly(calling)
        assert calling.cancelled()
        array[:] = 0
        child.send_signal(signal.SIGCONT)
        await client.call("fill")
        assert not array.any()


@pytest.mark.rdma
@pytest.mark.parametrize("how", ["timeout", "break", "drop"])
async def test_a_loan_is_back_when_its_stream_is_left(
    rt: cofab.Runtime, far: cofab.Runtime, pair: Pair, how: str
) -> None:
    array, stopped = np.zeros(4 * MIB, np.uint8), asyncio.Event()
    source, region = far.register(np.ones_like(array)), rt.register(array, access="remote_write")

    async def fill(call: cofab.Call, argument: memoryview) -> AsyncIterator[bytes]:
        async def keep_writing() -> None:
            while True:
                await call.write(source)

        try:
            await asyncio.gather(call.send(b""), *(keep_writing() for _ in range(8)))
            yield b""
        finally:
            stopped.set()

    async with serving(pair, far, fill=fill) as client:
        reader = client.stream("fill", lend=region)
        await until(lambda: array[0])
        if how == "drop":
            del reader
        else:
            with suppress(TimeoutError):
                async with asyncio.timeout(None) as limit:
                    async for _ in reader:
                        if how == "break":
                            break
                        limit.reschedule(0)
                        await asyncio.Future()
        array[::4096] = 0
        await asyncio.wait_for(stopped.wait(), 5)
        assert not array[::4096].any()
        if how != "drop":
            with pytest.raises(cofab.Closed, match="async for"):
                await anext(reader)


async def test_a_stream_gives_items_and_then_its_result_or_failure(far: cofab.Runtime, pair: Pair) -> None:
    async def count(call: cofab.Call, argument: memoryview) -> bytes:
        for number in range(100):
            await call.send(bytes([number]) * 30_000)
        return b"result"

    async def fail(call: cofab.Call, argument: memoryview) -> AsyncIterator[bytes]:
        yield b""
        raise cofab.HandlerError("late", 1)

    async with serving(pair, far, count=count, fail=fail) as client:
        stream = client.stream("count")
        with pytest.raises(ValueError, match="no result"):
            _ = stream.result
        assert [item[-1] async for item in stream] == list(range(100))
        assert stream.result == b"result"
        stream = client.stream("fail")
        assert await anext(stream) == b""
        with pytest.raises(cofab.HandlerError, match="late"):
            await anext(stream)


async def test_a_stream_loses_nothing_to_timeouts_and_stops_on_closing(far: cofab.Runtime, pair: Pair) -> None:
    stopped = asyncio.Event()

    async def count(call: cofab.Call, argument: memoryview) -> AsyncIterator[bytes]:
        try:
            for number in range(2**60):
                yield bytes([number % 256]) * 10_000
        finally:
            stopped.set()

    async with serving(pair, far, count=count) as client:
        async with client.stream("count") as stream:
            for number in range(200):
                await cancel_repeatedly(await started(anext(stream)))
                assert (await anext(stream))[0] == number
        await stopped.wait()


async def test_max_handlers_counts_a_cancelled_handler_until_it_ends(far: cofab.Runtime, pair: Pair) -> None:
    first, second = Waiter(), Waiter()

    async def stubborn(call: cofab.Call, argument: memoryview) -> None:
        try:
            await first(call, argument)
        finally:
            await second(call, argument)

    async with cofab.Server(far, max_handlers=1) as server, cofab.Client(pair[0]) as client:
        server.add("stubborn", stubborn)
        server.add("echo", echo)
        server.serve(pair[1])
        calling = await started(client.call("stubborn"))
        await first.began.wait()
        await cancel_repeatedly(calling)
        await second.began.wait()
        calling = await started(client.call("echo", b"next"))
        await until(lambda: server.stats()["waiting"])
        second.go.set()
        assert await calling == b"next"


async def test_a_channel_moves_on_from_a_server_that_drains(rt: cofab.Runtime, far: cofab.Runtime) -> None:
    waiter, old, new = Waiter(), cofab.Server(far), cofab.Server(far)
    listener = far.listen(ANY_PORT)
    old.add("wait", waiter)
    old.serve(listener)
    async with cofab.Channel(rt, listener.address) as channel, new:
        calling = await started(channel.call("wait"))
        await waiter.began.wait()
        draining = await started(old.drain())
        waiter.go.set()
        assert await calling == b"done"
        await draining
        new.add("echo", echo)
        new.serve(far.listen(listener.address))
        assert await channel.call("echo", b"new") == b"new"
        assert new.stats()["methods"]["echo"]["calls"] == 1
    with pytest.raises(cofab.Closed):
        await channel.call("echo")


@pytest.mark.parametrize("what", ["server", "runtime"])
async def test_closing_cancels_the_handlers(far: cofab.Runtime, pair: Pair, what: str) -> None:
    waiter, server = Waiter(), cofab.Server(far)
    server.add("wait", waiter)
    server.serve(pair[1])
    calling = await started(cofab.Client(pair[0]).call("wait"))
    await waiter.began.wait()
    await (server if what == "server" else far).close()
    await waiter.cancelled.wait()
    with pytest.raises(ConnectionError):
        await calling


@pytest.mark.parametrize("ending", ["run", "close"])
def test_a_server_closes_with_its_event_loop(rt: cofab.Runtime, far: cofab.Runtime, pair: Pair, ending: str) -> None:
    server = cofab.Server(far)
    server.add("echo", echo)

    async def first() -> None:
        server.serve(pair[1])

    async def second() -> None:
        with pytest.raises(cofab.Closed, match="event loop"):
            server.serve(far.listen(ANY_PORT))
        with pytest.raises((ConnectionError, EOFError)):
            await cofab.Client(pair[0]).call("echo", timeout=5)
        await server.close()

    if ending == "run":
        asyncio.run(first())
    else:
        loop = asyncio.new_event_loop()
        loop.set_exception_handler(lambda *_: None)
        loop.run_until_complete(first())
        loop.close()
    asyncio.run(second())


def test_serving_is_refused_while_the_handlers_loop_is_stopped(far: cofab.Runtime) -> None:
    server = cofab.Server(far)

    async def serve() -> None:
        server.serve(far.listen(ANY_PORT))

    with asyncio.Runner() as stopped:
        stopped.run(serve())
        with pytest.raises(cofab.InvalidArgument, match="not running"):
            asyncio.run(serve())
        stopped.run(serve())


async def test_a_closed_server_refuses_to_serve(far: cofab.Runtime) -> None:
    server = cofab.Server(far)
    await server.close()
    with pytest.raises(cofab.Closed):
        server.serve(far.listen(ANY_PORT))


async def test_a_session_of_another_runtime_is_refused(rt: cofab.Runtime, pair: Pair) -> None:
    with pytest.raises(ValueError, match="another runtime"):
        cofab.Server(rt).serve(pair[1])


@pytest.mark.rdma
async def test_python_and_cpp_use_each_others_memory_and_methods(rt: cofab.Runtime) -> None:
    async def refuse(call: cofab.Call, argument: memoryview) -> None:
        raise cofab.HandlerError("no such page", 404)

    async def missing(call: cofab.Call, argument: memoryview) -> None:
        raise FileNotFoundError(errno.ENOENT, "gone")

    async def fill(call: cofab.Call, argument: memoryview) -> AsyncIterator[bytes]:
        await call.write(rt.register(b"\x09" * 4096))
        yield b"filled"

    listener, region = rt.listen(ANY_PORT), rt.allocate(8192, access="remote_write")
    async with process(built("python/cpp_peer"), listener.address) as child, cofab.Server(rt) as server:
        peer = await listener.accept()
        await peer.send(bytes(region.remote()))
        await peer.read(cofab.RemoteRegion(await peer.receive()), region[4096:])
        assert bytes(region) == b"\x07" * 8192
        await peer.send(b"")

        for name, handler in {"echo": echo, "refuse": refuse, "open": missing, "fill": fill}.items():
            server.add(name, handler)
        server.serve(peer)
        async with cofab.Client(peer) as client:
            stream = client.stream("count", np.uint32(3), metadata={"trace": "abc"})
            assert [item.cast("I")[0] async for item in stream] == [1, 2, 3]
            assert stream.result == b"abc"
            with pytest.raises(cofab.HandlerError) as caught:
                await client.call("refuse")
            assert (caught.value.number, caught.value.text) == (17, "bad \ufffd\n text")
            assert await peer.lane(1).receive() == b"all is well"
        assert await asyncio.to_thread(child.wait) == 0


async def test_the_error_of_a_call_keeps_no_block_from_its_pool(
    rt: cofab.Runtime, far: cofab.Runtime, pair: Pair
) -> None:
    pool = cofab.Pool(rt, 4096, 1, access="remote_write")
    async with serving(pair, far) as client:

        async def fail() -> None:
            async with await pool.acquire() as block:
                await client.call("unknown", lend=cofab.Loan(block[:100]))

        errors = await asyncio.wait_for(asyncio.gather(fail(), fail(), return_exceptions=True), 30)
        assert [getattr(error, "code", None) for error in errors] == ["unknown_method"] * 2
