"""A runtime's native thread sends the heartbeats, so nothing that is slow or large may hold it up."""

import asyncio
import mmap
import os
import resource
import signal
import socket
import time
from collections.abc import AsyncIterator

import pytest
from support import (
    HOST,
    MIB,
    Pair,
    cancel_repeatedly,
    expected_provider,
    line_from,
    native_cpu_seconds,
    process,
    python_command,
    run_python,
    started,
)

import cofab


def test_abort_needs_no_file_descriptor() -> None:
    script = """
        import resource
        async def main():
            async with cofab.Runtime() as rt:
                listener = rt.listen(ANY_PORT)
                a, b = await rt.connect(listener.address), await listener.accept()
                limits = resource.getrlimit(resource.RLIMIT_NOFILE)
                resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
                try:
                    a.abort()
                    await b.receive()
                except cofab.PeerLost:
                    print("aborted")
                resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        asyncio.run(main())
    """
    assert run_python(script) == "aborted\n"


@pytest.mark.once
async def test_sessions_live_while_a_launcher_is_awaited_and_ctrl_c_ends_that(rt: cofab.Runtime) -> None:
    rank = """
        signal.signal(signal.SIGINT, signal.default_int_handler)
        rt = cofab.Runtime()
        listener, region = rt.listen(ANY_PORT), rt.register(b"still here", access="remote_read")
        print(listener.address, bytes(region.remote()).hex(), flush=True)
        try:
            cofab.Mesh.from_launcher(rt, sys.argv[1])
        except KeyboardInterrupt:
            print("interrupted")
    """
    launcher, of_rank = socket.socketpair()
    launcher.settimeout(30)
    job = {"PMI_FD": str(of_rank.fileno()), "PMI_RANK": "0", "PMI_SIZE": "2", "MPI_LOCALNRANKS": "2"}
    with launcher, of_rank:
        async with process(*python_command(rank, HOST), env=os.environ | job, pass_fds=[of_rank.fileno()]) as child:
            address, descriptor = (await line_from(child)).split()
            assert b"cmd=init" in await asyncio.to_thread(launcher.recv, 100)  # And it is never answered.
            peer, into = await rt.connect(address), rt.allocate(10)
            await peer.read(cofab.RemoteRegion(bytes.fromhex(descriptor)), into)
            assert bytes(into) == b"still here"
            peer.abort()
            child.send_signal(signal.SIGINT)
            assert await line_from(child) == "interrupted"
            assert await asyncio.to_thread(child.wait) == 0


@pytest.mark.rdma
@pytest.mark.skipif(expected_provider() != "verbs", reason="only a NIC pins the memory, which is what takes long")
def test_much_memory_is_registered_on_another_thread(rt: cofab.Runtime) -> None:
    memory = mmap.mmap(-1, 128 * MIB, mmap.MAP_PRIVATE)
    native, whole = native_cpu_seconds(), time.process_time()
    with rt.register(memory, access="remote_write"):
        assert native_cpu_seconds() - native < (time.process_time() - whole) / 4


@pytest.mark.once
async def test_a_large_argument_is_copied_by_the_callers_thread(pair: Pair) -> None:
    argument = mmap.mmap(-1, 256 * MIB, mmap.MAP_PRIVATE)
    async with cofab.Client(pair[0]) as client:
        native, own = native_cpu_seconds(), time.thread_time()
        call = await started(client.call("unserved", argument))
        client.stats()  # The native thread has started the call by the time it answers this.
        assert native_cpu_seconds() - native < (time.thread_time() - own) / 4
        await cancel_repeatedly(call)


@pytest.mark.once
async def test_what_is_too_large_is_refused_unread_with_its_one_limit(far: cofab.Runtime, pair: Pair) -> None:
    huge = mmap.mmap(-1, 1024 * MIB + 1, mmap.MAP_PRIVATE)

    async def returns(call: cofab.Call, argument: memoryview) -> mmap.mmap:
        return huge

    async def yields(call: cofab.Call, argument: memoryview) -> AsyncIterator[mmap.mmap]:
        yield huge

    async with cofab.Server(far, max_memory=MIB) as server, cofab.Client(pair[0]) as client:
        server.add("returns", returns)
        server.add("yields", yields)
        server.serve(pair[1])
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        for refused, words in (
            (lambda: client.call("returns", huge), "the argument has 1073741825 bytes.*max_message_size is 1073741824"),
            (lambda: client.call("returns"), "the result has 1073741825 bytes.*max_memory is 1048576"),
            (lambda: anext(client.stream("yields")), "the item has 1073741825 bytes.*max_memory is 1048576"),
        ):
            with pytest.raises(cofab.InvalidArgument, match=words) as caught:
                await refused()
            assert caught.value.code == "message_too_large"
        # Even in huge pages, one copy takes 512 faults to read and as many to write.
        assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults < 1000
