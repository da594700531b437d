"""cofab.sync: the blocking face, its timeouts and interrupts, jobs, and servers of plain functions."""

import asyncio
import inspect
import itertools
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import numpy as np
import pytest
from support import ANY_PORT, EMULATED, MIB, can_resize, native_sleeps, pattern, python_command, run_python

import cofab
from cofab import sync


@pytest.fixture
def make_runtime():
    patience = {"connect_timeout": 60, "peer_timeout": 60} if EMULATED else {}
    with ExitStack() as held:
        yield lambda **options: held.enter_context(sync.Runtime(**patience | options))


@pytest.fixture
def pair(rt, far):
    listener = far.listen(ANY_PORT)
    return rt.connect(listener.address, timeout=50), listener.accept(timeout=50)


@pytest.fixture
def threads():
    with ThreadPoolExecutor(8) as pool:
        yield pool


@contextmanager
def frozen_owner(rt, size):
    """A session to a stopped process, memory of that process which holds ones, and a function that thaws it."""
    owner = """
        from cofab import sync
        rt = sync.Runtime()
        listener, ones = rt.listen(ANY_PORT), bytearray(b"\\1" * int(sys.argv[1]))
        region = rt.register(ones, access="remote_read_write")
        print(listener.address, bytes(region.remote()).hex(), flush=True)
        peer = listener.accept()
        for message in peer:
            peer.send(message)
    """
    with subprocess.Popen(python_command(owner, str(size)), stdout=subprocess.PIPE, text=True) as child:
        try:
            address, descriptor = child.stdout.readline().split()
            peer, remote = rt.connect(address), sync.RemoteRegion(bytes.fromhex(descriptor))
            peer.read(remote, rt.allocate(size))
            child.send_signal(signal.SIGSTOP)
            os.waitpid(child.pid, os.WUNTRACED)
            yield peer, remote, lambda: child.send_signal(signal.SIGCONT)
        finally:
            child.kill()


def assert_nothing_lands(peer, remote, thaw, array, rt):
    array[:] = 7
    thaw()
    peer.read(remote, rt.allocate(len(remote)))
    peer.send(b"there?")
    assert peer.receive() == b"there?"
    assert (array == 7).all()


@pytest.mark.once
def test_the_faces_have_the_same_members_and_every_wait_takes_a_timeout():
    for name in set(cofab.__all__) - {"offload"}:
        theirs, ours = getattr(cofab, name), getattr(sync, name)
        for member, value in inspect.getmembers(theirs):
            if member.startswith("_"):
                continue
            twin = getattr(ours, member)
            assert not inspect.iscoroutinefunction(twin), f"{name}.{member}"
            if inspect.iscoroutinefunction(value):
                expected = {*inspect.signature(value).parameters, "timeout"}
                assert set(inspect.signature(twin).parameters) == expected, f"{name}.{member}"


@pytest.mark.rdma
def test_messages_and_remote_memory(rt, far, pair, threads):
    near, there = pair
    near.send(b"hello")
    assert there.receive(timeout=50) == b"hello"
    sending = threads.submit(near.send, pattern(3 * MIB))
    landed = np.zeros(3 * MIB, np.uint8)
    assert there.receive_into(landed) == 3 * MIB and np.array_equal(landed, pattern(3 * MIB))
    sending.result()
    with far.register(landed, access="remote_read_write") as exposed:
        remote, part = exposed.remote(), exposed[:8]
        near.write(rt.register(np.zeros(8, np.uint8)), remote)
        assert (near.fetch_add(remote, 5), near.compare_swap(remote, 5, 9), landed[0]) == (0, 5, 9)
    with pytest.raises(sync.AccessDenied):
        near.read(remote, rt.allocate(8))
    assert len(part) == 8  # A slice has not kept it exposed.
    with near:
        near.send_gather([b"a", b"b"])
        near.send(b"c")
    assert [bytes(message) for message in there] == [b"ab", b"c"]
    with pytest.raises(sync.PeerClosed):
        there.receive(timeout=0)


def test_a_timeout_loses_no_message_and_no_client(rt, far, pair, threads):
    with pytest.raises(TimeoutError, match=r"receive did not end within 0\.01 s") as caught:
        pair[1].receive(timeout=0.01)
    assert caught.value.code == "timed_out"
    sending = threads.submit(lambda: [pair[0].send(b"%d" % number) for number in range(3000)])
    got = []
    while len(got) < 3000:
        try:
            got.append(int(pair[1].receive(timeout=len(got) % 3 * 1e-5)))
        except TimeoutError:
            continue
    assert got == list(range(3000)) and sending.result()
    listener = far.listen(ANY_PORT)
    with pytest.raises(TimeoutError):
        listener.accept(timeout=0)
    client = rt.connect(listener.address)
    client.send(b"kept")
    assert next(listener).receive() == b"kept"
    for bad, kind in (("1", TypeError), (float("nan"), ValueError)):
        with pytest.raises(kind, match="timeout must be a number"):
            client.receive(timeout=bad)


def test_threads_share_a_session(pair, threads):
    def take():
        return [int(message) for message in pair[1]]

    takers = [threads.submit(take) for _ in range(3)]
    list(threads.map(lambda first: [pair[0].send(b"%d" % n) for n in range(first, 12_000, 4)], range(4)))
    pair[0].close()
    assert sorted(number for taker in takers for number in taker.result()) == list(range(12_000))


def test_a_wait_for_another_threads_turn_times_out_and_closing_ends_that_threads(pair, threads):
    waiting = threads.submit(pair[1].receive)
    while not pair[1]._of._lane.is_asking:
        time.sleep(0.001)
    with pytest.raises(TimeoutError):
        pair[1].receive(timeout=0.01)
    pair[1].abort()
    assert isinstance(waiting.exception(), sync.Closed)


def test_a_thread_that_has_run_the_loop_may_end_or_be_busy(rt, far, pair):
    exposed = far.register(pattern(MIB), access="remote_read")

    def use_the_far_loop():
        for _ in range(50):
            far.stats()

    for _ in range(5):
        thread = threading.Thread(target=use_the_far_loop)
        thread.start()
        thread.join()
        into = rt.allocate(MIB)
        pair[0].read(exposed.remote(), into, timeout=30)
        assert bytes(into) == bytes(exposed)


@pytest.mark.once
def test_an_idle_runtime_sleeps_after_blocking_calls(pair):
    for _ in range(100):
        pair[0].send(b"")
        pair[1].receive()
    before = native_sleeps()
    with pytest.raises(TimeoutError):
        pair[1].receive(timeout=0.3)
    assert native_sleeps() - before < 100


def test_it_works_inside_a_coroutine_and_does_not_mix_with_asyncio(rt, pair):
    async def main():
        pair[0].send(b"x")
        assert pair[1].receive() == b"x"
        async with cofab.Runtime() as other:
            with pytest.raises(TypeError, match="do not mix"):
                sync.Pool(other, 8, 1)
            with pytest.raises(TypeError, match="do not mix"):
                cofab.Pool(rt, 8, 1)

    asyncio.run(main())


@pytest.mark.parametrize("way", ["read", "wait", "cancel", "with"])
def test_nothing_lands_after_a_timeout_or_a_cancellation(make_runtime, way):
    rt, array = make_runtime(cancel_grace=0.05), np.zeros(8 * MIB, np.uint8)
    with frozen_owner(rt, 8 * MIB) as (peer, remote, thaw):
        target = rt.register(array)
        if way == "read":
            with pytest.raises(TimeoutError):
                peer.read(remote, target, timeout=0.02)
        else:
            job = peer.start_read(remote, target)
            assert not job.done() and not job.done(within=0.01)
            if way == "cancel":
                job.cancel()
            else:
                with pytest.raises(TimeoutError if way == "wait" else KeyError), job if way == "with" else ExitStack():
                    job.wait(timeout=0.02) if way == "wait" else {}[0]
            with pytest.raises(sync.Closed, match="was cancelled"):
                job.done()
        assert_nothing_lands(peer, remote, thaw, array, rt)


@pytest.mark.parametrize("way", ["read", "wait", "done"])
def test_nothing_lands_after_ctrl_c(make_runtime, way):
    rt, array = make_runtime(cancel_grace=0.05), np.zeros(8 * MIB, np.uint8)
    waits = {
        "read": lambda: peer.read(remote, target),
        "wait": lambda: peer.start_read(remote, target).wait(),
        "done": lambda: peer.start_read(remote, target).done(within=50),
    }
    main = threading.current_thread()

    def interrupt():
        while not peer.stats()["operations_in_flight"]:
            time.sleep(0.001)
        signal.pthread_kill(main.ident, signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with frozen_owner(rt, 8 * MIB) as (peer, remote, thaw):
        target = rt.register(array)
        with pytest.raises(KeyboardInterrupt):
            threading.Thread(target=interrupt).start()
            waits[way]()
        signal.signal(signal.SIGINT, before)
        assert_nothing_lands(peer, remote, thaw, array, rt)


def test_a_timeout_gives_a_buffer_back(pair):
    data = bytearray(8 * MIB)
    with pytest.raises(TimeoutError):
        pair[0].send(data, timeout=0.01)
    assert can_resize(data)
    pair[0].send(b"next")
    assert pair[1].receive() == b"next"


@pytest.mark.rdma
def test_a_job_spans_a_region_for_each_layer_and_a_message_follows_it(rt, far, pair):
    ours, theirs = pattern(4 * 8 * 4096).reshape(4, 8, 4096), np.zeros((4, 8, 4096), np.uint8)
    layers = [rt.register(layer) for layer in ours]
    exposed = [far.register(layer, access="remote_read_write") for layer in theirs]
    remotes = [layer.remote() for layer in exposed]
    job = pair[0].start_write_batch(layers, np.array([1, 5]) * 4096, remotes, [0, 3 * 4096], 4096)
    pair[0].send(b"landed")
    pair[1].receive()
    assert np.array_equal(theirs[:, [0, 3]], ours[:, [1, 5]]) and not theirs[:, [1, 2, 4]].any()
    while not job.done():
        pass
    ours[:] = 0
    rows = np.arange(4)[:, np.newaxis]
    pair[0].start_read_batch(remotes, [0], layers, rows * 4096, [[1], [2], [3], [4]]).wait()
    assert all(np.array_equal(ours[n, n, : n + 1], theirs[n, 0, : n + 1]) for n in range(4))
    assert np.count_nonzero(ours) <= 10
    with pytest.raises(ValueError, match="4 local regions and 3 remote"):
        pair[0].write_batch(layers, [0], remotes[:3], [0], 1)
    with pytest.raises(ValueError, match="4 regions, and source_offsets has 2 rows"):
        pair[0].write_batch(layers, [[0], [0]], remotes, [0], 1)


def test_a_failed_job_raises_when_polled_or_else_is_logged(rt, far, pair, caplog):
    source, exposed = rt.allocate(8), far.allocate(8, access="remote_read")
    job = pair[0].start_write(source, exposed.remote())
    for _ in range(2):
        with pytest.raises(sync.AccessDenied):
            job.done(within=50)
    del job
    pair[0].stats()
    assert not caplog.text
    pair[0].start_write(source, exposed.remote())
    while "nobody waited for has failed" not in caplog.text:
        pair[0].stats()


def test_a_pools_block_comes_back(rt):
    pool = sync.Pool(rt, 64, 1)
    with pool.acquire() as block:
        assert isinstance(block[:8], sync.Region)
        with pytest.raises(TimeoutError):
            pool.acquire(timeout=0.01)
    assert len(pool.acquire(timeout=50)) == 64


@pytest.fixture
def served(rt, far):
    listener = far.listen(ANY_PORT)
    with sync.Server(far) as server, sync.Channel(rt, listener.address) as channel:
        server.serve(listener)
        yield server, channel


@pytest.mark.rdma
def test_plain_functions_answer_stream_fill_loans_and_fail(far, served, caplog):
    server, channel = served
    source = far.register(pattern(MIB))

    def refuse(call, argument):
        raise sync.HandlerError("no", 7)

    server.add("echo", lambda call, argument: bytes(argument) + call.metadata["who"].encode())
    server.add("count", lambda call, argument: (b"%d" % number for number in range(3)))
    server.add("fill", lambda call, argument: call.write(source, timeout=50))
    server.add("refuse", refuse)
    server.add("crash", lambda call, argument: {}["secret"])
    server.add("exit", lambda call, argument: exit())
    server.add("interrupt", lambda call, argument: signal.default_int_handler(2, None))
    assert channel.call("echo", b"a", metadata={"who": "b"}, timeout=50) == b"ab"
    assert [bytes(item) for item in channel.stream("count")] == [b"0", b"1", b"2"]
    reader = channel.stream("count")
    assert [reader.next(timeout=50) for _ in range(4)] == [b"0", b"1", b"2", None]
    lent = np.zeros(MIB, np.uint8)
    channel.call("fill", lend=lent)
    assert np.array_equal(lent, pattern(MIB))
    for method, number in (("refuse", 7), ("crash", None), ("exit", None), ("interrupt", None)):
        with pytest.raises(sync.HandlerError) as caught:
            channel.call(method)
        assert caught.value.number == number and "secret" not in str(caught.value)
    assert "secret" in caplog.text
    with pytest.raises(TypeError, match="plain function"):
        server.add("async", asyncio.sleep)


def test_handlers_run_together_hear_of_cancellation_and_hold_up_a_drain(served, threads):
    server, channel = served
    together, heard, may_end = threading.Barrier(4), queue.SimpleQueue(), threading.Event()

    def slow(call, argument):
        heard.put("began")
        may_end.wait()
        return b"late"

    server.add("meet", lambda call, argument: b"%d" % together.wait(50))
    server.add("endless", lambda call, argument: heard.put(call.cancelled(within=50)))
    server.add("slow", slow)
    assert sorted(threads.map(lambda _: int(channel.call("meet")), range(4))) == [0, 1, 2, 3]
    with pytest.raises(TimeoutError):
        channel.call("endless", timeout=0.5)
    assert heard.get(timeout=50) is True
    calling = threads.submit(channel.call, "slow")
    assert heard.get(timeout=50) == "began"
    with pytest.raises(TimeoutError):
        server.drain(timeout=0.01)
    may_end.set()
    server.drain()
    assert calling.result() == b"late"
    server.wait_closed(timeout=0)


def test_leaving_a_for_takes_a_loan_back(far, served):
    server, channel = served
    source, lent, ended = far.register(np.ones(MIB, np.uint8)), np.zeros(MIB, np.uint8), threading.Event()

    def fill(call, argument):
        try:
            while True:
                call.write(source)
                yield b""
        finally:
            ended.set()

    server.add("fill", fill)
    reader = channel.stream("fill", lend=lent)
    for _ in reader:
        break
    lent[:] = 0
    assert ended.wait(50) and not lent.any()


def test_a_mesh_of_threads(make_runtime, threads):
    runtimes = [make_runtime() for _ in range(3)]
    listeners = [runtime.listen(ANY_PORT) for runtime in runtimes]

    def member(rank):
        with sync.Mesh(runtimes[rank], rank, [each.address for each in listeners], listener=listeners[rank]) as mesh:
            assert mesh.events().next(timeout=50).up
            mesh.peer((rank + 1) % 3).send(bytes([rank]))
            state = mesh.broadcast({"w": np.full(5, rank)}, root=1, timeout=50)
            got = mesh.all_gather(mesh.peer((rank - 1) % 3).receive())
            mesh.barrier()
            return got, state["w"].tolist()

    assert list(threads.map(member, range(3))) == [([b"\2", b"\0", b"\1"], [1] * 5)] * 3


def test_exit_delivers_and_a_forked_child_is_refused():
    script = """
        import threading
        from cofab import sync
        rt = sync.Runtime()
        listener = rt.listen(ANY_PORT)
        a, b = rt.connect(listener.address), listener.accept()
        threading.Thread(target=a.receive, daemon=True).start()
        server = sync.Server(rt)
        server.serve(rt.listen(ANY_PORT))
        for _ in range(20):
            a.send(b"x"), b.receive()
        if os.fork() == 0:
            try:
                a.receive()
            except sync.Failure as failure:
                print(failure.code, flush=True)
            os._exit(0)
        os.wait()
        a.send(b"still")
        print(bytes(b.receive()).decode())
    """
    assert run_python("import warnings; warnings.simplefilter('ignore')\n" + inspect.cleandoc(script)).split() == [
        "process_changed",
        "still",
    ]


def test_polling_for_a_tree_never_leaves_it_half_filled(pair, threads):
    tree, into = ([np.full(MIB, value, np.uint8) for _ in range(40)] for value in (1, 0))
    sending = threads.submit(pair[0].send_tensors, tree)
    while True:
        try:
            pair[1].receive_tensors(into=into, timeout=0)
            break
        except TimeoutError:
            assert not into[1].any()
    assert all(array.all() for array in into) and sending.result() is None


def test_a_handler_may_drain_its_server(served):
    server, channel = served
    server.add("stop", lambda call, argument: server.drain() or b"stopping")
    assert channel.call("stop") == b"stopping"
    server.wait_closed()


class Interrupt(Exception):
    pass


def interrupted_at(step, call):
    """Raises at that point of the package's code where a signal's handler could, and says whether there was one."""
    seen = 0

    def count(frame, event, _):
        nonlocal seen
        is_resuming = event == "call" and frame.f_lineno > frame.f_code.co_firstlineno
        if event in ("call", "c_return") and not is_resuming and frame.f_globals["__name__"].startswith("cofab."):
            seen += 1
            if seen == step and frame.f_code.co_name != "__del__":
                raise Interrupt

    sys.setprofile(count)
    try:
        return False, call()
    except Interrupt:
        return True, None
    finally:
        sys.setprofile(None)


@pytest.mark.once
@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_an_interrupt_anywhere_in_a_receive_repeats_nothing_and_keeps_no_lock(pair, threads):
    for step in range(1, 60):
        for number in range(3):
            pair[0].send(bytes([number]))
        pair[0].lane(1).send(b"")
        pair[1].lane(1).receive()
        got = [interrupted_at(step, pair[1].receive)[1] for _ in range(3)]
        pair[0].send(b"\3")
        while got[-1] != b"\3":
            got.append(threads.submit(pair[1].receive, timeout=30).result())
        numbers = [message[0] for message in got if message]
        assert numbers == sorted(set(numbers)), step


@pytest.mark.once
def test_a_signals_handler_cannot_take_the_turn_of_the_receive_that_it_interrupted(pair):
    refusals, handling = [], threading.Lock()

    def receive_too(*_):
        if refusals or not handling.acquire(blocking=False):
            return
        try:
            pair[1].receive(timeout=0)
        except sync.Error as failure:
            if failure.code == "lane_in_use":
                refusals.append(failure)
                pair[0].send(b"for the first")
        handling.release()

    def signal_until_refused():
        while not refusals:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
            time.sleep(0.01)

    before, sender = signal.signal(signal.SIGUSR1, receive_too), threading.Thread(target=signal_until_refused)
    sender.start()
    try:
        assert pair[1].receive(timeout=30) == b"for the first"
    finally:
        refusals.append(None)
        sender.join()
        signal.signal(signal.SIGUSR1, before)


@pytest.mark.once
@pytest.mark.parametrize("end", ["sender", "receiver"])
@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_an_interrupt_anywhere_in_a_tree_gives_no_wrong_value(rt, far, threads, end):
    listener, tree = (
        far.listen(ANY_PORT),
        [np.full(256 << 10, 1, np.uint8), np.full(256 << 10, 2, np.uint8), np.ones(1)],
    )
    near, there = rt.connect(listener.address), listener.accept()
    aborts = 0

    def send(step):
        return interrupted_at(step if end == "sender" else 0, lambda: near.send_tensors(tree))[0], near.send_tensors(
            "end"
        )

    for step in itertools.count(1):
        sending = threads.submit(send, step)
        hit, got = False, None
        try:
            if end == "receiver":
                hit, got = interrupted_at(step, there.receive_tensors)
            while got != "end":
                assert got is None or all(map(np.array_equal, got, tree)), step
                with suppress(sync.Failure):
                    got = there.receive_tensors(timeout=30)
        except sync.Closed:
            sending.exception()
            near, there, aborts = rt.connect(listener.address), listener.accept(), aborts + 1
            continue
        if not sending.result()[0] and not hit and step > 50:
            break
    assert step > 51 and aborts < 10
