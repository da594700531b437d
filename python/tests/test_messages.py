import array
import asyncio
import errno
import pickle
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import ANY_PORT, MIB, ROOT, MakeRuntime, Pair, connect, expected_provider, pattern, started, until

import cofab
from cofab._errors import CODES


@pytest.mark.rdma
async def test_messages_of_every_size_arrive_whole_and_in_order(pair: Pair) -> None:
    a, b = pair
    assert a.provider == b.provider == expected_provider()
    sent = [pattern(size) for size in (0, 1, 64, 8192, 8193, 3, 20_000, 131_073, 5, 3 * MIB, 7)]

    async def send() -> None:
        async with a:
            for message in sent:
                await a.send(message)

    sending = asyncio.create_task(send())
    assert [bytes(message) async for message in b] == [message.tobytes() for message in sent]
    await sending


@pytest.mark.parametrize("size", [8, MIB])
async def test_any_contiguous_buffer_is_a_message(rt: cofab.Runtime, pair: Pair, size: int) -> None:
    raw = pattern(size * 8).tobytes()
    rows = np.frombuffer(raw, np.float32).reshape(2, -1)
    for data in (raw, bytearray(raw), memoryview(raw), array.array("Q", raw), rows, rt.register(raw)):
        _, message = await asyncio.gather(pair[0].send(data), pair[1].receive())
        assert message == raw
        assert not message.readonly


@pytest.mark.parametrize("size", [4, MIB])
async def test_what_cannot_be_sent_is_refused_with_its_cause(pair: Pair, size: int) -> None:
    for data, kind, cause in [
        ("text", TypeError, "encode it"),
        (None, TypeError, "NoneType"),
        (np.zeros(2 * size)[::2], ValueError, "not contiguous"),
        (np.zeros((2, size), np.uint8).T, ValueError, "ascontiguousarray"),
        (np.empty(size, object), ValueError, "Python objects"),
    ]:
        with pytest.raises(kind, match=cause):
            await pair[0].send(data)
    await pair[0].send(np.zeros(1, [("Owner", "u1")]))
    assert await pair[1].receive() == b"\0"


@pytest.mark.rdma
async def test_both_ends_can_send_a_large_message_before_they_receive(pair: Pair) -> None:
    async def exchange(peer: cofab.Session) -> bytes:
        await peer.send(pattern(131_073))
        return bytes(await peer.receive())

    assert await asyncio.wait_for(asyncio.gather(*map(exchange, pair)), 30) == [pattern(131_073).tobytes()] * 2


async def test_a_small_message_is_copied_before_send_returns(pair: Pair) -> None:
    data = bytearray(1)
    for number in range(200):
        data[0] = number
        await pair[0].send(data)
    assert [(await pair[1].receive())[0] for _ in range(200)] == list(range(200))


async def test_a_burst_is_delivered_while_its_event_loop_is_blocked(pair: Pair) -> None:
    for _ in range(1000):
        await pair[0].send(b"x")

    async def receive_all() -> None:
        for _ in range(1000):
            await pair[1].receive()

    with ThreadPoolExecutor() as other:
        other.submit(asyncio.run, asyncio.wait_for(receive_all(), 30)).result()


async def test_gathered_parts_are_one_message(pair: Pair) -> None:
    large = pattern(MIB)
    parts = [b"head", large[:300_000], large[300_000:], b"", b"tail"]
    _, message = await asyncio.gather(pair[0].send_gather(parts), pair[1].receive())
    assert message == b"head" + large.tobytes() + b"tail"


async def test_a_message_outlives_its_runtime(far: cofab.Runtime, pair: Pair) -> None:
    _, message = await asyncio.gather(pair[0].send(pattern(MIB)), pair[1].receive())
    await far.close()
    assert np.array_equal(np.frombuffer(message, np.uint8), pattern(MIB))


async def test_a_receiver_that_does_not_read_stops_its_sender(pair: Pair) -> None:
    a, b = pair
    total, sent = 8000, 0

    async def send() -> None:
        nonlocal sent
        for sent in range(total):
            await a.send(sent.to_bytes(1000, "little"))

    sending = asyncio.create_task(send())
    await b.receive()
    await until(lambda: a.stats()["credit_stalls"] and b.stats()["messages_received"])
    done, _ = await asyncio.wait([sending], timeout=0.1)
    assert not done and sent * 1000 < MIB
    for number in range(1, total):
        assert int.from_bytes(await b.receive(), "little") == number
    await sending
    assert b.stats()["messages_received"] == total


async def test_a_sender_that_never_waits_lets_other_tasks_run(pair: Pair) -> None:
    async def one_step() -> None:
        pass

    other = asyncio.create_task(one_step())
    for _ in range(10_000):
        await pair[0].send(b"")
    assert other.done()


async def test_a_large_message_is_not_fetched_until_it_is_asked_for(far: cofab.Runtime, pair: Pair) -> None:
    a, b = pair
    await a.send(b"small")
    sending = await started(a.send(pattern(8 * MIB)))
    await a.lane(1).send(b"both have arrived")
    await b.lane(1).receive()
    assert await b.receive() == b"small"
    assert far.stats()["receive_memory"] < 8 * MIB
    assert not sending.done()
    assert len(await b.receive()) == 8 * MIB
    await sending


async def test_several_receivers_get_each_message_once(pair: Pair) -> None:
    got: list[int] = []

    async def receive() -> None:
        async for message in pair[1]:
            got.append(int.from_bytes(message, "little"))

    receivers = asyncio.gather(*(receive() for _ in range(5)))
    for number in range(5000):
        await pair[0].send(number.to_bytes(4, "little"))
    await pair[0].close()
    await receivers
    assert got == list(range(5000))


@pytest.mark.rdma
async def test_receive_into_keeps_the_order_and_what_does_not_fit(far: cofab.Runtime, pair: Pair) -> None:
    a, b = pair
    region = far.allocate(MIB)
    for message in (b"first", b"second"):
        await a.send(message)
    sending = await started(a.send(pattern(MIB)))
    assert await b.receive() == b"first"
    for expected in (b"second", pattern(MIB).tobytes()):
        with pytest.raises(ValueError, match=f"{len(expected)} bytes does not fit") as caught:
            await b.receive_into(region[:3])
        assert caught.value.code == "message_too_large"
        assert bytes(region[: await b.receive_into(region)]) == expected
    await sending


async def test_lanes_are_independent(pair: Pair) -> None:
    a, b = pair
    await a.send(b"zero")
    for message in (b"one", b"two"):
        await a.lane(1).send(message)
    assert [await b.lane(1).receive(), await b.lane(1).receive(), await b.receive()] == [b"one", b"two", b"zero"]
    with pytest.raises(IndexError, match="no lane 4"):
        a.lane(4)


async def test_a_message_over_the_limit_is_refused_however_small(rt: cofab.Runtime, make_runtime: MakeRuntime) -> None:
    a, b = await connect(rt, make_runtime(max_message_size=1000).listen(ANY_PORT))
    with pytest.raises(cofab.InvalidArgument, match="max_message_size"):
        await a.send(bytes(1001))
    await a.send(bytes(1000))
    assert len(await b.receive()) == 1000


async def test_each_way_of_ending_has_its_exception(rt: cofab.Runtime, far: cofab.Runtime) -> None:
    listener = far.listen(ANY_PORT)
    a, b = await connect(rt, listener)
    await a.close()
    await b.wait_closed()
    assert not a.is_open and not b.is_open
    for attempt, kind in [
        (b.receive(), EOFError),
        (b.send(b"late"), BrokenPipeError),
        (a.receive(), ConnectionAbortedError),
        (a.send(b"late"), ConnectionAbortedError),
    ]:
        with pytest.raises(kind):
            await attempt

    a, b = await connect(rt, listener)
    a.abort()
    with pytest.raises(ConnectionResetError, match=re.escape(b.peer_address)) as caught:
        await b.receive()
    assert (caught.value.code, caught.value.errno) == ("peer_lost", errno.ECONNRESET)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy), copy.code) == (cofab.PeerLost, str(caught.value), "peer_lost")


async def test_close_fails_if_a_queued_message_was_never_delivered(pair: Pair) -> None:
    a, b = pair
    for _ in range(100):  # More than lane 1 holds, and less than may be queued.
        await a.lane(1).send(bytes(1000))
    await until(lambda: a.stats()["credit_stalls"])
    await b.close()
    with pytest.raises(BrokenPipeError):
        await a.close()


async def test_a_dropped_session_delivers_and_closes(rt: cofab.Runtime, far: cofab.Runtime) -> None:
    a, b = await connect(rt, far.listen(ANY_PORT))
    await a.send(b"last words")
    del a
    assert [bytes(message) async for message in b] == [b"last words"]


async def test_closing_a_runtime_delivers_what_was_sent_and_ends_the_rest(rt: cofab.Runtime, pair: Pair) -> None:
    a, b = pair
    waiting = await started(a.receive())
    for _ in range(1000):
        await a.send(b"x")
    await rt.close()
    assert len([message async for message in b]) == 1000
    for attempt in (waiting, a.send(b"x"), rt.connect(ANY_PORT)):
        with pytest.raises(cofab.Closed, match="the runtime is closed"):
            await attempt


async def test_a_listener_is_iterated_until_it_closes(rt: cofab.Runtime) -> None:
    with rt.listen(ANY_PORT) as listener:
        clients = [await rt.connect(listener.address) for _ in range(3)]
        accepted = []
        async for session in listener:
            accepted.append(session)
            if len(accepted) == len(clients):
                asyncio.get_running_loop().call_soon(listener.close)
    with pytest.raises(ConnectionRefusedError, match=re.escape(listener.address)):
        await rt.connect(listener.address)


async def test_a_refused_client_is_told_counted_and_logged(
    make_runtime: MakeRuntime, caplog: pytest.LogCaptureFixture
) -> None:
    server = make_runtime(secret="sesame")
    listener = server.listen(ANY_PORT)
    with pytest.raises(PermissionError, match="secret"):
        await make_runtime().connect(listener.address)
    await until(lambda: any(line.levelname == "WARNING" and "secret" in line.message for line in caplog.records))
    assert server.stats()["clients_refused"] == 1
    await connect(make_runtime(secret=b"sesame"), listener)


def test_bad_set_up_names_its_cause(rt: cofab.Runtime) -> None:
    for options, kind, cause in [
        ({"provider": "pigeon"}, OSError, "pigeon"),
        ({"peer_timeout": float("nan")}, ValueError, "peer_timeout"),
        ({"peer_timeout": "1s"}, TypeError, "peer_timeout"),
        ({"max_sessions": -1}, ValueError, "max_sessions"),
        ({"max_rails": 33}, ValueError, "max_rails"),
        ({"endpoints": "many"}, ValueError, "connectionless"),
    ]:
        with pytest.raises(kind, match=cause):
            cofab.Runtime(**options)
    with pytest.raises(ValueError, match="no port"):
        rt.listen("no port")
    taken = rt.listen(ANY_PORT)
    with pytest.raises(OSError) as caught:
        rt.listen(taken.address)
    assert caught.value.errno == errno.EADDRINUSE


def test_python_knows_every_code_option_and_counter_of_cpp(rt: cofab.Runtime) -> None:
    def found(expression: str, header: str) -> list[str]:
        return re.findall(expression, (ROOT / "include/cofab" / header).read_text(), re.MULTILINE)

    assert found(r"^  (\w+)(?: = 1)?,$", "error.hpp") == list(CODES)[1:-2]
    assert set(found(r"^  std::optional<.*> (\w+)\{\};", "options.hpp")) == set(cofab.Runtime.__init__.__kwdefaults__)
    assert found(r"^  X\((\w+),", "stats.hpp") == list(rt.stats())
