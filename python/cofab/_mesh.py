"""A session to every other member of a fixed group."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from . import _native
from ._arguments import expect, names, unsigned
from ._broadcast import broadcast
from ._buffers import Data, view_of
from ._errors import Closed
from ._feed import Feed
from ._operations import Turn, close_now, perform, perform_now
from ._runtime import Runtime
from ._session import Listener, Session
from ._tree import MAX_BYTES, Tree


@dataclass(frozen=True)
class MeshEvent:
    """A member came up or went down. Each member's events alternate, starting with up.

    `rank` is the member's, and `up` says which happened. With `restarted`, it is not the process that last had this
    rank, so that one's remote regions are gone. `incarnation` is random, and the same for the whole life of the
    member's mesh. `reason` says why it went down.
    """

    rank: int
    up: bool
    restarted: bool
    incarnation: int
    reason: str


def _holds_own_messages(session: Session) -> bool:
    """Tells the native session what has been read. Returns whether messages are ready that it no longer has."""
    with session._mutex:
        for lane in session._lanes.values():
            lane.acknowledge()
        return any(len(lane.ready) > lane.previewed for lane in session._lanes.values())


class Mesh:
    """One session to every other member of a list, made in whatever order they start, and made again when lost.

    It listens at `addresses[rank]`, or takes over `listener`. Every member must be given the same list. `async with`
    closes it at its end, or aborts it if an exception ends the block.
    """

    def __init__(
        self, runtime: Runtime, rank: int, addresses: Iterable[str], *, listener: Listener | None = None
    ) -> None:
        own = None if listener is None else expect(listener, Listener, "listener")._native
        handle = expect(runtime, Runtime, "runtime")._handle
        self._join(handle, _native.make_mesh(handle, unsigned(rank, "rank", 32), names(addresses, "addresses"), own))

    @classmethod
    def from_launcher(cls, runtime: Runtime, host: str = "") -> Mesh:
        """Takes its rank and the addresses from mpirun, mpiexec, srun or torchrun.

        It blocks until every rank has made this call, and listens on `host`, or else on an address that it picks. If
        the runtime has no secret, the ranks share a new one, for the mesh's sessions.
        """
        made = cls.__new__(cls)
        on = expect(runtime, Runtime, "runtime")._handle
        listening = perform_now(_native.listen_for_job(on, expect(host, str, "host")))
        made._join(on, _native.join_job(listening))
        return made

    @staticmethod
    def launched() -> bool:
        """Whether a launcher that `from_launcher` can use started this process."""
        return _native.launched()

    def _join(self, runtime: _native.Handle, making: _native.Operation[_native.Mesh]) -> None:
        self._native = perform_now(making)
        self._runtime = runtime
        self._collectives = Turn()  # A broadcast is several of the library's.
        self._peers: dict[int, Session] = {}
        self._events: Feed[tuple[int, bool, bool, int, str]] = Feed()

    @property
    def rank(self) -> int:
        """This member's place in `addresses`."""
        return self._native.rank

    @property
    def size(self) -> int:
        """How many members there are."""
        return len(self._native.addresses)

    @property
    def addresses(self) -> list[str]:
        """Each member's "host:port", by rank."""
        return self._native.addresses

    def missing(self) -> str:
        """Which members are down and why, in words; empty when all are up."""
        return perform_now(self._native.missing())

    async def wait_ready(self) -> None:
        """Waits, for as long as it takes, until every other member is up."""
        await perform(self._native.wait_ready())

    async def peer(self, rank: int) -> Session:
        """The session to another member, once that is up, or its last one while messages remain to be read there.

        The mesh uses its lane 3.
        """
        known = self._peers.get(rank)
        if known is None or not (known.is_open or _holds_own_messages(known)):
            native = await perform(self._native.wait_peer(unsigned(rank, "rank", 32)))
            # A session has one Python object, which holds the messages that are ready.
            known = self._peers.get(rank)
            if known is None or not perform_now(_native.same_session(known._native, native)):
                known = self._peers[rank] = Session(native)
        return known

    def events(self) -> AsyncIterator[MeshEvent]:
        """Members' comings and goings, oldest first, until the mesh closes. Cancelling a wait loses none."""
        return _Events(self)

    async def barrier(self) -> None:
        """Waits until every member has called it. Members must make their collective calls in the same order.

        Raises PeerLost if a member is lost. Cancelling counts as a loss for the others.
        """
        async with self._collectives.lock():
            await perform(self._native.barrier())

    async def all_gather(self, value: Data) -> list[bytes]:
        """Every member's value, of up to 8 KiB, by rank. It fails as `barrier` does."""
        gathering = self._native.all_gather(view_of(value))
        async with self._collectives.lock():
            return await perform(gathering)

    async def broadcast(
        self, tree: Tree = None, *, root: int = 0, device: Any = None, max_bytes: int = MAX_BYTES
    ) -> Tree:
        """Gives every member the tree of `root`, as `Session.send_tensors` takes one, or its Region or list of them.

        The other members' trees are filled in place, as by `receive_tensors(into=tree)`, and one that gives None gets a
        new tree. Each returns its own. If any does not match, all raise with its rank and the key, and nothing is
        written. It fails as `barrier` does, and nothing lands once it has ended.
        """
        async with self._collectives.lock():
            return await broadcast(self._native, self._runtime, tree, unsigned(root, "root", 32), device, max_bytes)

    async def close(self) -> None:
        """Tells the others that this member has left, and closes every session."""
        await perform(self._native.close())

    def abort(self) -> None:
        """Closes now, so that the others see this member as lost."""
        close_now(self._native.abort())

    async def __aenter__(self) -> Mesh:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is None:
            with suppress(Closed):
                await self.close()
        else:
            self.abort()


class _Events:
    """Not a generator, which a cancelled wait would end."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh

    def __aiter__(self) -> _Events:
        return self

    async def __anext__(self) -> MeshEvent:
        try:
            return MeshEvent(*await self._mesh._events.next(self._mesh._native.next_event))
        except Closed:
            raise StopAsyncIteration from None
