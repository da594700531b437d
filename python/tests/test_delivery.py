"""What a send has accepted arrives when its runtime or its process ends, or the sender hears of the loss."""

import asyncio
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import ANY_PORT, MakeRuntime, Pair, connect, line_from, process, python_command, started, until

import cofab

ASYNCIO_ONLY = True
# More than lane 1 holds unread, and less than a send queues without waiting.
COUNT = 200

CHILD = """
import asyncio, multiprocessing, sys, threading, cofab
method, address, place = sys.argv[1:]
runtime = cofab.Runtime() if place == "import" and __name__ != "__main__" else None

async def send():
    global peer
    peer = await (runtime or cofab.Runtime()).connect(address)
    for number in range({count}):
        await peer.lane(1).send(bytes([number]) * 1000)
    print("sent", flush=True)

def work():
    if place == "thread":
        threading.Thread(target=lambda: (threading.main_thread().join(), asyncio.run(send()))).start()
        globals()["runtime"] = cofab.Runtime()
    else:
        asyncio.run(send())

if __name__ == "__main__":
    child = multiprocessing.get_context(method).Process(target=work)
    child.start()
    child.join()
    sys.exit(child.exitcode)
"""


def child_command(directory: Path, *arguments: str) -> list[str]:
    (directory / "child.py").write_text(CHILD.format(count=COUNT))
    return [sys.executable, str(directory / "child.py"), *arguments]


async def send_more_than_the_peer_holds(peer: cofab.Session) -> None:
    for number in range(COUNT):
        await peer.lane(1).send(bytes([number]) * 1000)
    await until(lambda: peer.stats()["credit_stalls"])


async def numbers_from(peer: cofab.Session, pause: float = 0) -> list[int]:
    return [await asyncio.sleep(pause, message[0]) async for message in peer.lane(1)]


@pytest.mark.parametrize(
    ("method", "place"),
    [("fork", "target"), ("spawn", "target"), ("forkserver", "target"), ("forkserver", "import"), ("fork", "thread")],
)
async def test_a_multiprocessing_child_delivers_before_it_ends(
    rt: cofab.Runtime, tmp_path: Path, method: str, place: str
) -> None:
    listener = rt.listen(ANY_PORT)
    async with process(*child_command(tmp_path, method, listener.address, place)) as parent:
        assert await line_from(parent) == "sent"
        assert await numbers_from(await listener.accept()) == list(range(COUNT))
        assert await asyncio.to_thread(parent.wait) == 0


@pytest.mark.parametrize("method", ["fork", "spawn"])
async def test_a_process_that_cannot_deliver_says_so(
    rt: cofab.Runtime, tmp_path: Path, monkeypatch: pytest.MonkeyPatch, method: str
) -> None:
    listener = rt.listen(ANY_PORT)
    monkeypatch.setenv("COFAB_PEER_TIMEOUT", "1s")
    async with process(*child_command(tmp_path, method, listener.address, "target"), stderr=subprocess.PIPE) as parent:
        _, errors = await asyncio.to_thread(parent.communicate)
        assert parent.returncode == 1
        assert re.search(r"\d+ messages .* not delivered", errors)


async def test_exit_waits_for_as_long_as_the_peer_reads(rt: cofab.Runtime) -> None:
    script = f"""
        async def main():
            peer = await cofab.Runtime(peer_timeout=1.5).connect(sys.argv[1])
            for number in range({COUNT}):
                await peer.lane(1).send(bytes([number]) * 1000)
        asyncio.run(main())
    """
    listener = rt.listen(ANY_PORT)
    async with process(*python_command(script, listener.address)) as child:
        assert await numbers_from(await listener.accept(), pause=0.015) == list(range(COUNT))
        assert await asyncio.to_thread(child.wait) == 0


async def test_closing_a_runtime_raises_if_the_peer_does_not_read(make_runtime: MakeRuntime) -> None:
    rt = make_runtime(peer_timeout=1)
    a, b = await connect(rt, make_runtime().listen(ANY_PORT))
    with pytest.raises(cofab.TimedOut, match=rf"\d+ messages for {re.escape(a.peer_address)}") as caught:
        async with rt:
            await send_more_than_the_peer_holds(a)
    arrived = 0
    with pytest.raises(cofab.PeerLost):
        async for _ in b.lane(1):
            arrived += 1
    assert arrived + int(str(caught.value).split()[0]) == COUNT


@pytest.mark.parametrize("cancels", [False, True])
async def test_closing_a_runtime_does_not_pass_over_a_frozen_peer(
    make_runtime: MakeRuntime, caplog: pytest.LogCaptureFixture, cancels: bool
) -> None:
    script = """
        listener = cofab.Runtime().listen(ANY_PORT)
        print(listener.address, flush=True)
        signal.pause()
    """
    rt = make_runtime(peer_timeout=300 if cancels else 2, same_host=False)
    async with process(*python_command(script)) as child:
        peer = await rt.connect(await line_from(child))
        child.send_signal(signal.SIGSTOP)
        os.waitpid(child.pid, os.WUNTRACED)
        await peer.send(b"within the window")
        with pytest.raises(TimeoutError if cancels else (cofab.PeerLost, cofab.TimedOut)):
            await asyncio.wait_for(rt.close(), 0.1 if cancels else None)
        assert "up to 1 messages" in caplog.text


async def test_closing_a_runtime_raises_for_a_loss_that_nobody_has_heard_of(rt: cofab.Runtime, pair: Pair) -> None:
    await send_more_than_the_peer_holds(pair[0])
    await pair[1].close()
    with pytest.raises(cofab.PeerClosed, match="not delivered"):
        await rt.close()


async def test_a_loss_does_not_hide_the_exception_that_ends_the_block(
    rt: cofab.Runtime, pair: Pair, caplog: pytest.LogCaptureFixture
) -> None:
    await send_more_than_the_peer_holds(pair[0])
    await pair[1].close()
    with pytest.raises(KeyError):
        async with rt:
            raise KeyError
    assert "not delivered" in caplog.text


async def test_a_dropped_session_logs_what_it_loses(
    rt: cofab.Runtime, far: cofab.Runtime, caplog: pytest.LogCaptureFixture
) -> None:
    a, b = await connect(rt, far.listen(ANY_PORT))
    await send_more_than_the_peer_holds(a)
    del a
    await b.close()
    await asyncio.wait_for(until(lambda: "not delivered" in caplog.text), 20)


async def test_cancelling_a_runtimes_close_gives_up_on_delivery(
    make_runtime: MakeRuntime, caplog: pytest.LogCaptureFixture
) -> None:
    rt = make_runtime(peer_timeout=300)
    a, _ = await connect(rt, make_runtime(peer_timeout=300).listen(ANY_PORT))
    await send_more_than_the_peer_holds(a)
    closing = await started(rt.close())
    assert not (await asyncio.wait([closing], timeout=0.05))[0]
    closing.cancel()
    with pytest.raises(asyncio.CancelledError):
        await closing
    assert "not delivered" in caplog.text
