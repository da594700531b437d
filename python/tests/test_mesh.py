import asyncio
import os
import shutil
import subprocess

import pytest
from support import HOST, MakeRuntime, cancel_repeatedly, make_meshes, python_command, started

import cofab


async def test_members_gather_and_message_each_other(make_runtime: MakeRuntime) -> None:
    async def member(mesh: cofab.Mesh) -> None:
        async with mesh:
            await mesh.wait_ready()
            assert (mesh.size, mesh.missing()) == (3, "")
            assert await mesh.all_gather(bytes([mesh.rank])) == [b"\0", b"\1", b"\2"]
            for number in range(5):
                await (await mesh.peer((mesh.rank + 1) % 3)).send(bytes([mesh.rank, number]))
            await mesh.barrier()
            before = (mesh.rank - 1) % 3
            for number in range(5):
                assert await (await mesh.peer(before)).receive() == bytes([before, number])
            with pytest.raises(IndexError):
                await mesh.peer(mesh.rank)
            await mesh.barrier()

    await asyncio.gather(*map(member, make_meshes(make_runtime, 3)))


async def test_results_outlast_the_member_that_sent_them(make_runtime: MakeRuntime) -> None:
    collector, worker = make_meshes(make_runtime, 2)
    async with worker:
        for number in range(20):
            await (await worker.peer(0)).send(bytes([number]))
    async for event in collector.events():
        if not event.up:
            break
    for number in range(20):
        assert await (await collector.peer(1)).receive() == bytes([number])
    await collector.close()


async def test_a_lost_member_is_an_event_and_fails_a_barrier(make_runtime: MakeRuntime) -> None:
    first, second = make_meshes(make_runtime, 2)
    await asyncio.gather(first.wait_ready(), second.wait_ready())
    events = first.events()
    await cancel_repeatedly(await started(anext(events)))
    up = await anext(events)
    waiting = await started(first.barrier())
    second.abort()
    with pytest.raises(cofab.PeerLost):
        await waiting
    down = await anext(events)
    assert (up.rank, up.up, down.up, down.incarnation) == (1, True, False, up.incarnation)
    assert down.reason and first.addresses[1] in first.missing()
    await first.close()
    assert [event async for event in events] == []


@pytest.mark.skipif(not shutil.which("mpirun"), reason="mpirun is not installed")
@pytest.mark.skipif("COFAB_TEST_OWN_NETWORK" not in os.environ, reason="mpirun needs a network of its own")
@pytest.mark.once
def test_mpirun_gives_ranks_and_addresses() -> None:
    member = """
        async def main():
            assert cofab.Mesh.launched()
            async with cofab.Runtime() as rt, cofab.Mesh.from_launcher(rt, sys.argv[1]) as mesh:
                print(b"".join(await mesh.all_gather(b"%d" % mesh.rank)).decode() + "\\n", end="")
        asyncio.run(main())
    """
    assert not cofab.Mesh.launched()
    command = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "3", *python_command(member, HOST)]
    assert subprocess.run(command, stdout=subprocess.PIPE, timeout=50, check=True).stdout.split() == [b"012"] * 3
