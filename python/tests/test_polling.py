"""An event loop runs a runtime's loop itself while answers come quickly. Nothing else may suffer for that."""

import asyncio
import resource
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from statistics import median

import pytest
from support import (
    ANY_PORT,
    MIB,
    MakeRuntime,
    Pair,
    cancel_repeatedly,
    connect,
    native_cpu_seconds,
    native_sleeps,
    pattern,
    run_python,
    started,
)

import cofab


@pytest.fixture
def ends(rt: cofab.Runtime) -> Pair:
    """Both ends are in one runtime, so a poll never depends on another thread's getting a CPU."""
    return asyncio.run(connect(rt, rt.listen(ANY_PORT)))


def sleeps_of_this_thread() -> int:
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw


async def exchange(ends: Pair, count: int = 1) -> None:
    for _ in range(count):
        await ends[0].send(b"ping")
        assert await ends[1].receive() == b"ping"


async def until_polling(ends: Pair, patience: float = 0.5) -> bool:
    """Exchanges messages until a run of them has crossed no thread. On a slow or busy machine, none may."""
    limit = time.monotonic() + patience
    while time.monotonic() < limit:
        before = sleeps_of_this_thread() + native_sleeps()
        await exchange(ends, 20)
        if sleeps_of_this_thread() + native_sleeps() - before < 10:
            return True
    return False


async def test_quick_answers_cross_no_thread(ends: Pair) -> None:
    times = [time.perf_counter()]
    for _ in range(500):
        await exchange(ends)
        times.append(time.perf_counter())
    if median(after - before for before, after in pairwise(times)) > 150e-6:
        pytest.skip("no answer is quick in this build, or on this machine")
    assert await until_polling(ends, patience=30)


async def test_a_spin_of_0_leaves_the_work_to_the_native_thread(make_runtime: MakeRuntime) -> None:
    rt = make_runtime(spin=0)
    ends = await connect(rt, rt.listen(ANY_PORT))
    native, own = native_cpu_seconds(), time.thread_time()
    await exchange(ends, 2000)
    assert native_cpu_seconds() - native > (time.thread_time() - own) / 5


async def test_other_tasks_timers_and_sockets_have_their_turns(ends: Pair) -> None:
    loop, served = asyncio.get_running_loop(), set()
    ours, theirs = socket.socketpair()
    with ours, theirs:
        await until_polling(ends)
        loop.add_reader(ours, served.add, "socket")
        theirs.send(b"x")
        loop.call_later(0, served.add, "timer")
        loop.call_soon(served.add, "callback")
        await exchange(ends, 3)
        loop.remove_reader(ours)
    assert served == {"socket", "timer", "callback"}


async def test_a_wait_that_gets_no_answer_goes_to_sleep_and_still_gets_it(ends: Pair) -> None:
    await until_polling(ends)
    receiving = await started(ends[1].receive())
    used, sleeps = time.process_time(), native_sleeps()
    await asyncio.sleep(0.3)
    assert time.process_time() - used < 0.025 and native_sleeps() - sleeps < 100
    await ends[0].send(b"late")
    assert await receiving == b"late"


async def test_peers_are_served_while_an_event_loop_that_polled_is_blocked(
    rt: cofab.Runtime, far: cofab.Runtime, ends: Pair
) -> None:
    reader, _served = await connect(far, rt.listen(ANY_PORT))
    exposed, into = rt.register(pattern(MIB), access="remote_read"), far.allocate(MIB)
    await until_polling(ends)
    with ThreadPoolExecutor() as other:
        other.submit(asyncio.run, asyncio.wait_for(reader.read(exposed.remote(), into), 30)).result()
    assert bytes(into) == bytes(exposed)


async def test_what_was_left_for_a_poll_is_done_while_the_event_loop_is_blocked(rt: cofab.Runtime, ends: Pair) -> None:
    target = bytearray(8)
    source, exposed = rt.register(b"12345678"), rt.register(target, access="remote_write")
    remote = exposed.remote()

    async def block_until_written() -> None:
        limit = time.monotonic() + 30
        while target != b"12345678":
            assert time.monotonic() < limit
            time.sleep(0.001)

    for _ in range(4):
        target[:] = bytes(8)
        await until_polling(ends)
        await asyncio.gather(ends[0].write(source, remote), block_until_written())


@pytest.mark.once
@pytest.mark.parametrize("way", ["write", "message"])
async def test_large_copies_stay_on_the_native_thread(rt: cofab.Runtime, ends: Pair, way: str) -> None:
    source, target = rt.register(pattern(32 * MIB)), rt.allocate(32 * MIB, access="remote_write")
    native, own, kept = 0.0, 0.0, []
    for _ in range(4):
        await until_polling(ends)
        native, own = native - native_cpu_seconds(), own - time.thread_time()
        if way == "write":
            await ends[0].write(source, target.remote())
        else:
            kept.append(await asyncio.gather(ends[0].send(source), ends[1].receive()))  # Freeing takes time too.
        native, own = native + native_cpu_seconds(), own + time.thread_time()
    assert own < native / 2


async def test_a_receive_that_is_cancelled_while_it_is_polled_for_loses_nothing(ends: Pair) -> None:
    for passes in range(4):
        await until_polling(ends)
        receiving = await started(ends[1].receive())
        for _ in range(passes):
            await asyncio.sleep(0)
        await ends[0].send(b"kept")
        await cancel_repeatedly(receiving)
        assert await ends[1].receive() == b"kept"


def test_event_loops_that_poll_one_runtime_each_get_their_own(rt: cofab.Runtime) -> None:
    together = threading.Barrier(3, timeout=30)

    async def talk(name: int) -> list[bytes]:
        a, b = await connect(rt, rt.listen(ANY_PORT))
        together.wait()
        got = []
        for number in range(1000):
            await a.send(b"%d %d" % (name, number))
            got.append(bytes(await b.receive()))
        return got

    with ThreadPoolExecutor(3) as threads:
        for name, got in enumerate(threads.map(lambda name: asyncio.run(talk(name)), range(3))):
            assert got == [b"%d %d" % (name, number) for number in range(1000)]


@pytest.mark.once
@pytest.mark.parametrize("ending", ["pass", "os.waitpid(os.fork() or sys.exit(), 0)"], ids=["exit", "fork"])
def test_a_program_may_end_or_fork_while_a_daemon_thread_polls(ending: str) -> None:
    script = f"""
        import threading, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        async def talk():
            rt = cofab.Runtime()
            listener = rt.listen(ANY_PORT)
            a, b = await rt.connect(listener.address), await listener.accept()
            word = rt.allocate(8, access="remote_read_write")
            while True:
                for _ in range(300):
                    await a.fetch_add(word.remote(), 1)
                going.set()
        going = threading.Event()
        threading.Thread(target=lambda: asyncio.run(talk()), daemon=True).start()
        going.wait()
        {ending}
        going.clear()
        going.wait()
        print("over")
    """
    assert run_python(script) == "over\n"
