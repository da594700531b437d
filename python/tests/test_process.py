"""Living in a Python process: the GIL, threads, signals, forks and exit."""

import ast
import asyncio
import gc
import graphlib
import os
import re
import signal
import subprocess
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import pytest
from support import (
    ANY_PORT,
    MIB,
    MakeRuntime,
    Pair,
    connect,
    line_from,
    native_threads,
    process,
    python_command,
    run_python,
    until,
)

import cofab

# Leaves an operation of each kind pending, in `tasks`.
BUSY = """
        async def get_busy():
            global rt, a, b, region, tasks, listener, server, message
            rt = cofab.Runtime()
            listener = rt.listen(ANY_PORT)
            a, b = await rt.connect(listener.address), await listener.accept()
            message = (await asyncio.gather(a.send(bytes(1 << 20)), b.receive()))[1]
            region = rt.register(bytearray(1 << 20), access="remote_read_write")
            server, served, began = cofab.Server(rt), rt.listen(ANY_PORT), asyncio.Event()
            async def handler(call, argument):
                began.set()
                while True:
                    await call.write(region[:4096], 0, 4096)
            server.add("spin", handler)
            server.serve(served)
            calling = cofab.Channel(rt, served.address).call("spin", lend=region)
            work = [a.receive(), listener.accept(), a.lane(1).send(bytes(1 << 20)), calling]
            tasks = [asyncio.ensure_future(each) for each in work]
            await began.wait()
"""


@pytest.mark.once
async def test_an_interpreter_that_holds_the_gil_stays_alive_and_serves_reads(make_runtime: MakeRuntime) -> None:
    owner = """
        import ctypes
        async def main():
            rt = cofab.Runtime(peer_timeout=1)
            listener = rt.listen(ANY_PORT)
            print(listener.address, flush=True)
            peer, region = await listener.accept(), rt.register(b"x" * (1 << 20), access="remote_read")
            await peer.send(bytes(region.remote()))
            ctypes.PyDLL(None).read(0, ctypes.create_string_buffer(1), 1)  # Keeps the GIL.
            await peer.send(b"back")
            await peer.close()
        asyncio.run(main())
    """
    rt = make_runtime(peer_timeout=1)
    async with process(*python_command(owner), stdin=subprocess.PIPE) as child:
        peer = await rt.connect(await line_from(child))
        remote = cofab.RemoteRegion(await peer.receive())
        answer = asyncio.create_task(peer.receive())
        assert not (await asyncio.wait([answer], timeout=2.5))[0]
        target = rt.allocate(MIB)
        await peer.read(remote, target)
        assert bytes(target) == b"x" * MIB
        child.stdin.close()
        assert await answer == b"back"


async def test_waiting_is_free(pair: Pair) -> None:
    receiving = asyncio.create_task(pair[0].receive())
    await asyncio.sleep(0)
    before = time.process_time()
    await asyncio.sleep(0.5)
    assert time.process_time() - before < 0.025
    receiving.cancel()


def test_a_native_thread_takes_no_signals_and_ends_with_its_last_object() -> None:
    before = set(native_threads())
    listener = cofab.Runtime().listen(ANY_PORT)
    (thread,) = set(native_threads()) - before
    blocked = int(re.search(r"SigBlk:\s*(\w+)", (thread / "status").read_text())[1], 16)
    assert all(blocked >> (number - 1) & 1 for number in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD))
    del listener
    asyncio.run(until(lambda: not thread.exists()))


@pytest.mark.once
def test_importing_and_opening_change_no_handler_or_variable() -> None:
    script = """if True:
        import ctypes, signal
        libc = ctypes.CDLL(None)
        def state():
            actions = [ctypes.create_string_buffer(256) for _ in range(64)]
            for number, action in enumerate(actions):
                libc.sigaction(number, None, action)
            variables = ctypes.POINTER(ctypes.c_char_p).in_dll(libc, "environ")
            count = next(index for index in range(10**6) if not variables[index])
            return [action.raw[:8] for action in actions], signal.pthread_sigmask(0, []), variables[:count]
        before = state()
        import cofab
        assert state() == before
        assert "libfabric" not in open("/proc/self/maps").read()
        cofab.Runtime()
        assert state() == before
    """
    subprocess.run([python_command("")[0], "-c", script], check=True, timeout=50)


def test_the_packages_modules_import_each_other_in_no_cycle() -> None:
    """Imports in functions and under TYPE_CHECKING count too."""
    sources = {path.stem: path for path in Path(cofab.__file__).parent.glob("*.py*")}

    def imported_by(source: Path) -> Iterator[str]:
        for node in ast.walk(ast.parse(source.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                base = [] if isinstance(node, ast.Import) else ["cofab" if node.level else None, node.module]
                for alias in node.names:
                    package, *inside = ".".join(filter(None, [*base, alias.name])).split(".")
                    if package == "cofab":
                        yield inside[0] if inside and inside[0] in sources else "__init__"

    graph = {name: set(imported_by(source)) for name, source in sources.items()}
    assert "_session" in graph["_runtime"]
    graphlib.TopologicalSorter(graph).prepare()


async def test_objects_may_be_collected_on_any_thread(rt: cofab.Runtime, far: cofab.Runtime) -> None:
    listener, peers = far.listen(ANY_PORT), []
    for _ in range(20):
        a, b = await connect(rt, listener)
        pool = cofab.Pool(rt, 64, 2, access="remote_write")
        _, message = await asyncio.gather(b.send(bytes(MIB)), a.receive())
        cycle = [cofab.Client(a), cofab.Server(rt), rt.listen(ANY_PORT), await pool.acquire(), pool, message]
        cycle += [rt.register(bytearray(64), access="remote_read"), cycle]
        peers.append(b)
        del a, pool, message, cycle, _
        if len(peers) % 5 == 0:
            await asyncio.to_thread(gc.collect)
    await asyncio.gather(*(peer.wait_closed() for peer in peers))
    await until(lambda: rt.stats()["sessions"] == 0)


def test_event_loops_of_several_threads_share_a_runtime(rt: cofab.Runtime) -> None:
    async def talk() -> None:
        a, b = await connect(rt, rt.listen(ANY_PORT))
        for number in range(200):
            await a.send(bytes([number]))
            assert await b.receive() == bytes([number])
        finished.append(threading.get_ident())

    finished: list[int] = []
    threads = [threading.Thread(target=lambda: asyncio.run(talk())) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(finished) == 4


def test_a_task_that_exits_the_loop_strands_no_other_of_its_batch(pair: Pair) -> None:
    async def receive(lane: int) -> None:
        await pair[1].lane(lane).receive()
        raise KeyboardInterrupt

    loop = asyncio.new_event_loop()
    tasks = [loop.create_task(receive(lane)) for lane in (0, 1)]
    loop.run_until_complete(asyncio.sleep(0))
    for lane in (0, 1):
        asyncio.run(pair[0].lane(lane).send(b""))
    asyncio.run(until(lambda: pair[1].stats()["messages_received"] == 2))
    for _ in tasks:
        with pytest.raises(KeyboardInterrupt):
            loop.run_forever()
    assert all(task.exception() for task in tasks)
    loop.close()


def test_a_receive_left_on_a_closed_loop_loses_no_message(pair: Pair) -> None:
    a, b = pair
    loop = asyncio.new_event_loop()
    loop.set_exception_handler(lambda *_: None)
    left = loop.create_task(b.receive())
    loop.run_until_complete(asyncio.sleep(0))
    loop.close()
    asyncio.run(a.send(b"kept"))
    asyncio.run(until(lambda: b.stats()["messages_received"]))
    assert asyncio.run(b.receive()) == b"kept"
    del left
    gc.collect()


@pytest.mark.parametrize(
    "ending",
    [
        "asyncio.run(get_busy())",
        "loop.run_until_complete(get_busy())",
        "loop.run_until_complete(get_busy()); loop.close()",
        "loop.run_until_complete(get_busy()); loop.close(); del rt, a, b, region, tasks, server; gc.collect()",
        "threading.Thread(target=loop.run_forever, daemon=True).start();"
        "asyncio.run_coroutine_threadsafe(get_busy(), loop).result()",
    ],
    ids=["run", "stopped", "closed", "collected", "daemon"],
)
def test_exit_with_operations_pending(ending: str) -> None:
    script = f"""{BUSY}
        import gc, threading
        loop = asyncio.new_event_loop()
        loop.set_exception_handler(lambda *_: None)
        {ending}
        print("over")
    """
    assert run_python(script) == "over\n"


async def test_exit_delivers_what_was_sent_even_from_atexit(rt: cofab.Runtime) -> None:
    script = """
        import atexit
        atexit.register(lambda: asyncio.run(peer.send(b"last")))
        peer = asyncio.run(cofab.Runtime().connect(sys.argv[1]))
    """
    listener = rt.listen(ANY_PORT)
    await asyncio.to_thread(run_python, script, listener.address)
    assert [bytes(message) async for message in await listener.accept()] == [b"last"]


@pytest.mark.parametrize("runner", ["asyncio.run", "asyncio.new_event_loop().run_until_complete"])
@pytest.mark.once
async def test_ctrl_c_ends_a_program_that_is_busy(runner: str) -> None:
    script = f"""{BUSY}
        async def main():
            await get_busy()
            async with rt:
                print("busy", flush=True)
                await asyncio.gather(*tasks)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        {runner}(main())
    """
    async with process(*python_command(script), stderr=subprocess.PIPE) as child:
        assert await line_from(child) == "busy"
        child.send_signal(signal.SIGINT)
        _, errors = await asyncio.to_thread(child.communicate, timeout=30)
        assert child.returncode == -signal.SIGINT and "KeyboardInterrupt" in errors


def test_a_child_forked_in_a_coroutine_gets_no_message_and_can_exit() -> None:
    script = """
        import asyncio, os, signal, sys, warnings, cofab
        warnings.simplefilter("ignore", DeprecationWarning)
        async def main():
            rt = cofab.Runtime()
            listener = rt.listen("127.0.0.1:0")
            a, b = await rt.connect(listener.address), await listener.accept()
            waiting = asyncio.create_task(a.receive())
            for _ in range(5):
                await a.send(b"early")
            await a.lane(1).send(b"all are there")
            await b.lane(1).receive()
            await b.receive()
            if (child := os.fork()) == 0:
                signal.alarm(30)
                try:
                    b.receive().send(None)
                except (cofab.Error, RuntimeError):
                    sys.exit(0)
                os._exit(3)
            assert os.waitpid(child, 0)[1] == 0
            assert bytes(await b.receive()) == b"early"
            waiting.cancel()
        asyncio.run(main())
    """
    subprocess.run(python_command(script), check=True, timeout=50)


def test_a_forked_child_is_refused_what_it_inherited_and_leaves_the_parent_alone() -> None:
    script = f"""{BUSY}
        import gc, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        async def in_child():
            for use in (lambda: a.send(b"x"), b.receive, rt.stats, region.remote, lambda: rt.connect(ANY_PORT)):
                try:
                    await use()
                except cofab.Error as failure:
                    assert failure.code == "process_changed" and "forked" in str(failure)
                else:
                    raise AssertionError(use)
            async with cofab.Runtime() as own:
                await (await own.connect(listener.address)).send(b"from the child")

        loop = asyncio.new_event_loop()
        loop.set_exception_handler(lambda *_: None)
        loop.run_until_complete(get_busy())
        child = os.fork()
        if child == 0:
            asyncio.run(in_child())
            del rt, a, b, region, tasks, listener, server, message, loop
            gc.collect()
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0

        async def in_parent():
            await b.send(b"the parent goes on")
            print(str(await tasks[0], "ascii"), str(await (await tasks[1]).receive(), "ascii"), sep=", ")
        loop.run_until_complete(in_parent())
    """
    assert run_python(script) == "the parent goes on, from the child\n"


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
@pytest.mark.once
def test_multiprocessing_children_write_through_a_pickled_remote(method: str, tmp_path: Path) -> None:
    script = tmp_path / "script.py"
    script.write_text(f"""
import asyncio, multiprocessing, cofab

async def write(address, remote, value):
    async with cofab.Runtime() as rt, await rt.connect(address) as peer:
        await peer.write(rt.register(bytes([value])), remote)

def work(*arguments):
    asyncio.run(write(*arguments))

async def main():
    async with cofab.Runtime() as rt:
        listener, region = rt.listen({ANY_PORT!r}), rt.allocate(4, access="remote_write")
        with multiprocessing.get_context({method!r}).Pool(2) as pool:
            pool.starmap(work, [(listener.address, region.remote()[index:], index + 1) for index in range(4)])
        assert bytes(region) == bytes([1, 2, 3, 4])

if __name__ == "__main__":
    asyncio.run(main())
""")
    subprocess.run([python_command("")[0], script], check=True, timeout=50)


def test_runtimes_and_loops_leave_no_descriptor_behind() -> None:
    async def use() -> None:
        async with cofab.Runtime() as rt:
            a, b = await connect(rt, rt.listen(ANY_PORT))
            await asyncio.gather(a.send(bytes(MIB)), b.receive())

    def descriptors() -> int:
        asyncio.run(use())
        gc.collect()
        return len(os.listdir("/proc/self/fd"))

    first = descriptors()
    assert min(descriptors() for _ in range(3)) <= first
