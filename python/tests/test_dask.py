import asyncio
import gc
import importlib.util
import json
import os
import signal
import sys
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import dask
import dask.array as da
import distributed
import numpy as np
import pytest
from distributed.comm import Comm, CommClosedError, connect, get_local_address_for, listen, resolve_address
from distributed.comm.core import FatalCommClosedError
from distributed.protocol import to_serialize
from support import MIB, MakeRuntime, expected_provider, pattern, process, started, until

import cofab
from cofab._dask import _Process

ASYNCIO_ONLY = True
LOCAL = "cofab://127.0.0.1"
# conda-forge's Dask comes without its tests, so Debian's copy serves both.
DASKS_TESTS = Path("/usr/lib/python3/dist-packages/distributed/comm/tests/test_comms.py")

pytestmark = pytest.mark.skipif("COFAB_TEST_OWN_NETWORK" not in os.environ, reason="Dask needs a network of its own")


@pytest.fixture(scope="module")
def theirs() -> ModuleType:
    if not DASKS_TESTS.exists():
        pytest.skip("Debian's python3-distributed is not installed")
    import distributed.compatibility
    import distributed.utils_test

    spec = importlib.util.spec_from_file_location("dask_comm_tests", DASKS_TESTS)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    with pytest.MonkeyPatch.context() as patch:
        # What it imports for the other schemes, and newer releases lack.
        patch.setattr(distributed.comm, "asyncio_tcp", None, raising=False)
        patch.setattr(distributed.compatibility, "to_thread", asyncio.to_thread, raising=False)
        for name in ("get_cert", "get_client_ssl_context", "get_server_ssl_context"):
            patch.setattr(distributed.utils_test, name, lambda *_: None)
        spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize(
    ("address", "bound", "contact"),
    [
        ("127.0.0.1", "127.0.0.1", None),
        ("0.0.0.0", "0.0.0.0", "192.0.2.1"),
        ("", "0.0.0.0", "192.0.2.1"),
        (":0", "0.0.0.0", "192.0.2.1"),
        ("[::1]", "::1", None),
        ("[::]", "::", "2001:db8::1"),
    ],
)
async def test_dasks_client_server_check(theirs: ModuleType, address: str, bound: str, contact: str | None) -> None:
    if "[" in address and not theirs.has_ipv6():
        pytest.skip("this machine has no IPv6")
    await theirs.check_client_server(f"cofab://{address}", theirs.tcp_eq(bound), contact and theirs.tcp_eq(contact))


@pytest.mark.parametrize(
    "check",
    [
        "comm_closed_implicit",
        "comm_closed_explicit",
        "many_listeners",
        "deserialize",
        "deserialize_roundtrip",
        "deserialize_eoferror",
    ],
)
async def test_dasks_checks_of_an_address(theirs: ModuleType, check: str) -> None:
    await getattr(theirs, f"check_{check}")("cofab://")


@pytest.mark.parametrize("check", ["repr", "addresses"])
async def test_dasks_checks_of_a_pair(theirs: ModuleType, check: str) -> None:
    await getattr(theirs, f"check_{check}")(*await theirs.get_comm_pair("cofab://"))


async def test_dasks_connect_timeout_check(theirs: ModuleType) -> None:
    async with listen(LOCAL, None) as gone:
        pass
    await theirs.check_connect_timeout(gone.contact_address)


async def comm_pair(address: str) -> tuple[Comm, Comm]:
    accepted: asyncio.Queue[Comm] = asyncio.Queue()
    async with listen(address, accepted.put) as listener:
        return await connect(listener.contact_address), await accepted.get()


async def writes_do_not_wait_and_a_close_delivers_them(a: Comm, b: Comm) -> None:
    for number in range(20):
        assert await a.write({"number": number, "data": to_serialize(pattern(MIB))}) > MIB
    closing = await started(a.close())
    assert a.closed()
    for number in range(20):
        message = await b.read()
        assert message["number"] == number and np.array_equal(message["data"], pattern(MIB))
        assert message["data"].flags.writeable
    await closing
    with pytest.raises(CommClosedError):
        await b.read()


async def a_write_survives_an_abort(a: Comm, b: Comm) -> None:
    for number in range(50):
        await a.write(number)
    a.abort()
    assert [await b.read() for _ in range(50)] == list(range(50))


async def both_ends_close_with_messages_unread(a: Comm, b: Comm) -> None:
    for comm in (a, b, a, b):
        await comm.write({"data": to_serialize(pattern(200_000))})
    await asyncio.gather(a.close(), b.close())


async def a_close_is_seen_without_reading(a: Comm, b: Comm) -> None:
    await a.close()
    await until(b.closed)


async def a_cancelled_read_closes(a: Comm, b: Comm) -> None:
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(a.read(), 0.01)
    assert a.closed()
    with pytest.raises(CommClosedError):
        await b.read()


async def closing_ends_a_pending_read(a: Comm, b: Comm) -> None:
    reading = await started(a.read())
    await a.close()
    with pytest.raises(CommClosedError):
        await reading


@pytest.mark.parametrize("scheme", ["tcp", "cofab"])
@pytest.mark.parametrize(
    "behaviour",
    [
        writes_do_not_wait_and_a_close_delivers_them,
        a_write_survives_an_abort,
        both_ends_close_with_messages_unread,
        a_close_is_seen_without_reading,
        a_cancelled_read_closes,
        closing_ends_a_pending_read,
    ],
)
async def test_it_behaves_as_tcp_does(scheme: str, behaviour: Callable[[Comm, Comm], Awaitable[None]]) -> None:
    comms = await comm_pair(f"{scheme}://127.0.0.1")
    await behaviour(*comms)
    for comm in comms:
        comm.abort()


async def test_a_dropped_comm_closes() -> None:
    a, b = await comm_pair(LOCAL)
    del b
    gc.collect()
    with pytest.raises(CommClosedError):
        await a.read()


async def test_a_sharded_array_arrives_uncopied() -> None:
    with dask.config.set({"distributed.comm.shard": "1MiB"}):
        a, b = await comm_pair(LOCAL)
    sent = [pattern(5 * MIB + 3), pattern(2 * MIB)]
    await a.write({"arrays": [to_serialize(array) for array in sent]})
    for array, expected in zip((await b.read())["arrays"], sent, strict=True):
        assert np.array_equal(array, expected)
        owner: Any = array
        while isinstance(owner, np.ndarray | memoryview):
            owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
        assert type(owner).__module__ == "cofab._native" and len(memoryview(owner)) == len(expected)


async def test_a_peer_that_is_not_dask_is_dropped(rt: cofab.Runtime) -> None:
    served: list[Comm] = []
    async with listen(LOCAL, served.append) as listener:
        for messages in ([b"hello"], [b"cofab://a:1", b"\xff" * 8]):
            peer = await rt.connect(listener.contact_address.removeprefix("cofab://"))
            for message in messages:
                await peer.send(message)
            await peer.wait_closed()
    assert not served


async def test_security_is_not_silently_dropped(make_runtime: MakeRuntime) -> None:
    with pytest.raises(RuntimeError, match="encryption required"):
        listen(LOCAL, None, require_encryption=True)
    with pytest.raises(RuntimeError, match="encryption required"):
        await connect(f"{LOCAL}:1", require_encryption=True)
    guarded = make_runtime(secret="sesame").listen("127.0.0.1:0")
    with pytest.raises(FatalCommClosedError, match="secret"):
        await connect(f"cofab://{guarded.address}")


def test_addresses_resolve_as_tcps_do() -> None:
    assert resolve_address("cofab://localhost:1") == f"{LOCAL}:1"
    assert get_local_address_for(f"{LOCAL}:1") == LOCAL


@pytest.mark.timeout(150)
def test_a_shuffle_survives_a_killed_worker_and_cofab_carries_it(tmp_path: Path) -> None:
    gate = tmp_path / "open"

    def hold_back(block: np.ndarray, block_id: tuple[int, int] | None = None) -> np.ndarray:
        while block_id and block_id[0] >= 6 and not gate.exists():
            time.sleep(0.01)
        return block

    def received() -> int:
        return _Process.get_runtime().stats()["bytes_received"]

    def ends(dask_worker: distributed.Worker) -> set[tuple[str, str]]:
        return {(type(comm).__name__, comm.extra_info.get("provider")) for comm in dask_worker._comms}

    side = 2048
    rows = da.arange(side * side, chunks=side * side // 8, dtype=np.int64).reshape(side, side)
    # Every block of the sum needs a piece of every block of rows.
    total = rows + rows.T.rechunk(rows.chunks)
    total = total.map_blocks(hold_back, dtype=np.int64, meta=np.empty((0, 0), np.int64))
    options = {"n_workers": 3, "threads_per_worker": 2, "dashboard_address": None, "local_directory": str(tmp_path)}
    with (
        # Dask keeps dialling the dead worker for this long.
        dask.config.set({"distributed.comm.timeouts.connect": "10s"}),
        distributed.LocalCluster(protocol="cofab", **options) as cluster,
        distributed.Client(cluster) as client,
    ):
        assert all(address.startswith(LOCAL) for address in [cluster.scheduler_address, *client.nthreads()])
        pids = client.run(os.getpid)
        result = client.compute(total)
        while max((before := client.run(received)).values()) < MIB:
            time.sleep(0.01)
        victim = max(before, key=before.get)
        assert not result.done()
        os.kill(pids[victim], signal.SIGKILL)
        while victim in client.nthreads():
            time.sleep(0.01)
        gate.touch()

        expected = np.arange(side * side).reshape(side, side)
        assert np.array_equal(result.result(), expected + expected.T)
        survivors = [address for address in pids if address != victim]
        assert sum(client.run(received, workers=survivors).values()) > expected.nbytes / 8
        assert received() > expected.nbytes
        assert set().union(*client.run(ends, workers=survivors).values()) == {("CofabComm", expected_provider())}


@pytest.mark.timeout(150)
@pytest.mark.once
async def test_the_command_line(tmp_path: Path) -> None:
    described = tmp_path / "scheduler.json"
    common = ["--scheduler-file", str(described), "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    program = [sys.executable, "-m", "dask"]
    async with (
        process(*program, "scheduler", "--protocol", "cofab", "--port", "0", *common) as scheduler,
        process(*program, "worker", "--no-nanny", "--local-directory", tmp_path, *common) as worker,
        distributed.Client(scheduler_file=str(described), asynchronous=True) as client,
    ):
        assert json.loads(described.read_text())["address"].startswith("cofab://")
        assert await client.submit(sum, [1, 2]) == 3
        assert [address[:8] for address in await client.nthreads()] == ["cofab://"]
        await client.close()
        for child in (worker, scheduler):
            child.send_signal(signal.SIGINT)
            assert await asyncio.to_thread(child.wait, 60) == 0
