"""cofab for programs without an event loop: the same classes, blocking, from any thread.

Every wait takes `timeout`, in seconds, releases the GIL and ends on Ctrl-C. A timeout raises `TimedOut`. It cancels the
operation as `asyncio.timeout` would, so by the time it or KeyboardInterrupt is raised, the memory is released.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, Self

from . import _client, _memory, _mesh, _pool, _runtime, _session
from ._arguments import seconds_of
from ._buffers import Data
from ._client import Loan
from ._errors import (
    AccessDenied,
    Closed,
    Error,
    Failure,
    HandlerError,
    InvalidArgument,
    OutOfRange,
    PeerClosed,
    PeerLost,
    Refused,
    TimedOut,
)
from ._faces import Closing, Face, Iterating, Stepping, attribute, behind, blocking, same
from ._job import Job
from ._memory import RemoteRegion
from ._mesh import MeshEvent
from ._operations import block
from ._session import Regions, RemoteRegions, Rows, Sizes
from ._threaded_server import Call, Server

__all__ = [
    "AccessDenied",
    "Call",
    "Caller",
    "Channel",
    "Client",
    "Closed",
    "Error",
    "Failure",
    "HandlerError",
    "InvalidArgument",
    "Job",
    "Listener",
    "Loan",
    "Mesh",
    "MeshEvent",
    "MeshEvents",
    "OutOfRange",
    "PeerClosed",
    "PeerLost",
    "Pool",
    "Reader",
    "Refused",
    "Region",
    "RemoteRegion",
    "Runtime",
    "Server",
    "Session",
    "TimedOut",
]


class Region(_memory.Region):
    """Memory that the fabric can use, as `cofab.Region`. `with` revokes it, unless it is a slice or a pool's block, and
    then releases it.
    """

    __slots__ = ()

    def ready(self, *, timeout: float | None = None) -> None:  # type: ignore[override]
        block(super().ready(), timeout)

    def revoke(self, *, timeout: float | None = None) -> None:  # type: ignore[override]
        block(super().revoke(), timeout)

    ready.__doc__, revoke.__doc__ = _memory.Region.ready.__doc__, _memory.Region.revoke.__doc__

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            if not self._is_slice and not self._is_block:
                self.revoke()
        finally:
            self.release()


def _region(made: _memory.Region) -> Region:
    made.__class__ = Region
    return made  # type: ignore[return-value]


class Session(Closing[_session.Session], Iterating[_session.Session, memoryview], of=_session.Session):
    """A connection to one peer, from `Runtime.connect` or `Listener.accept`. Threads may share it.

    Messages arrive whole, once and in order. `for` gives them until the peer closes. `with` closes the session at its
    end, or aborts it if an exception ends the block. A session that is dropped closes by itself.
    """

    is_open = attribute("is_open", _session.Session)
    peer_address = attribute("peer_address", _session.Session)
    provider = attribute("provider", _session.Session)

    abort = same(_session.Session.abort)
    lane = same(_session.Session.lane, lambda made: Session._around(made))
    rails = same(_session.Session.rails)
    stats = same(_session.Session.stats)

    close = blocking(_session.Session.close)
    compare_swap = blocking(_session.Session.compare_swap)
    discard_tensors = blocking(_session.Session.discard_tensors)
    fetch_add = blocking(_session.Session.fetch_add)
    read = blocking(_session.Session.read)
    read_batch = blocking(_session.Session.read_batch)
    _receive = blocking(_session.Session.receive)
    receive_into = blocking(_session.Session.receive_into)
    receive_tensors = blocking(_session.Session.receive_tensors)
    _send = blocking(_session.Session.send)
    send_gather = blocking(_session.Session.send_gather)
    send_tensors = blocking(_session.Session.send_tensors)
    wait_closed = blocking(_session.Session.wait_closed)
    wait_readable = blocking(_session.Session.wait_readable)
    write = blocking(_session.Session.write)
    write_batch = blocking(_session.Session.write_batch)

    def send(self, data: Data, *, timeout: float | None = None) -> None:
        if timeout is not None:
            seconds_of(timeout)
        if not self._of._lane.try_queue(data):
            self._send(data, timeout=timeout)

    send.__doc__ = _session.Session.send.__doc__

    def receive(self, *, timeout: float | None = None) -> memoryview:
        lane = self._of._lane
        message = None if lane.ready else lane.receive_directly(timeout, self._of._mutex)
        return self._receive(timeout=timeout) if message is None else message

    receive.__doc__ = _session.Session.receive.__doc__

    def __next__(self) -> memoryview:
        try:
            return self.receive()
        except PeerClosed:
            raise StopIteration from None

    def start_write(self, source: _memory.Region, target: RemoteRegion) -> Job:
        """Starts a `write`, and returns at once. A message that is sent later on this lane arrives after it."""
        return Job(self._of._write(source, target))

    def start_read(self, source: RemoteRegion, target: _memory.Region) -> Job:
        """Starts a `read`, and returns at once."""
        return Job(self._of._read(source, target))

    def start_write_batch(
        self, source: Regions, source_offsets: Rows, target: RemoteRegions, target_offsets: Rows, size: Sizes
    ) -> Job:
        """Starts a `write_batch`, and returns at once."""
        return Job(self._of._batch(True, source, source_offsets, target, target_offsets, size))

    def start_read_batch(
        self, source: RemoteRegions, source_offsets: Rows, target: Regions, target_offsets: Rows, size: Sizes
    ) -> Job:
        """Starts a `read_batch`, and returns at once."""
        return Job(self._of._batch(False, target, target_offsets, source, source_offsets, size))

    def _mutex(self) -> AbstractContextManager[object]:
        return self._of._mutex


class Listener(Closing[_session.Listener], Iterating[_session.Listener, Session], of=_session.Listener):
    """A listening address, from `Runtime.listen`. `for` gives its sessions until it is closed."""

    address = attribute("address", _session.Listener)
    accept = blocking(_session.Listener.accept, Session._around)
    close = same(_session.Listener.close)

    def __next__(self) -> Session:
        return Session._around(self._next(self._of, None))

    def _mutex(self) -> AbstractContextManager[object]:
        return self._of._accepted.mutex


class _Runtime(_runtime.Runtime):
    _for_blocking_calls = True


class Runtime(Closing[_runtime.Runtime], of=_Runtime):
    """Opens the NICs, with the options of `cofab.Runtime`. Use it in `with`, or call `close`.

    A thread that waits for a quick operation runs the loop itself. So by default `event_loop` is "epoll", which allows
    that, and `spin` is as in C++.
    """

    allocate = same(_runtime.Runtime.allocate, _region)
    allocate_on = same(_runtime.Runtime.allocate_on, _region)
    listen = same(_runtime.Runtime.listen, Listener._around)
    register = same(_runtime.Runtime.register, _region)
    stats = same(_runtime.Runtime.stats)

    close = blocking(_runtime.Runtime.close)
    connect = blocking(_runtime.Runtime.connect, Session._around)


class Pool(Face[_pool.Pool], of=_pool.Pool):
    __doc__ = _pool.Pool.__doc__

    acquire = blocking(_pool.Pool.acquire, _region)
    available = same(_pool.Pool.available)
    memory = same(_pool.Pool.memory, _region)


class Reader(Closing[_client.Reader], Stepping[_client.Reader, memoryview], of=_client.Reader):
    """The items of a call, from `Client.stream`, for `for`. A failure is raised after the items before it.

    A stream that lends memory stops, and the loan is back, as soon as a wait times out, a `for` is left in any way, or
    the reader is dropped. Any other loses no item to a timeout. `with` closes the stream at its end.
    """

    result = attribute("result", _client.Reader)
    close = blocking(_client.Reader.close)

    def __iter__(self) -> Iterator[memoryview]:
        items = aiter(self._of)  # Which takes a loan back when it is dropped.
        while True:
            try:
                yield self._next(items, None)
            except StopIteration:
                return

    def _mutex(self) -> AbstractContextManager[object]:
        return self._of._items.mutex


class Caller(Closing[Any]):
    __doc__ = _client.Caller.__doc__

    call = blocking(_client.Caller.call)
    stats = same(_client.Caller.stats)
    stream = same(_client.Caller.stream, Reader._around)


class Client(Caller, of=_client.Client):
    __doc__ = _client.Client.__doc__

    close = blocking(_client.Client.close)

    @property
    def session(self) -> Session:
        """The session, for its state, its statistics and its free lane."""
        return Session._around(self._of.session)


class Channel(Caller, of=_client.Channel):
    __doc__ = _client.Channel.__doc__

    close = blocking(_client.Channel.close)
    set_addresses = same(_client.Channel.set_addresses)


class MeshEvents(Stepping[Any, MeshEvent]):
    """Members' comings and goings, oldest first, for `for`, until the mesh closes. A timeout loses none."""

    def _mutex(self) -> AbstractContextManager[object]:
        return self._of._mesh._events.mutex  # type: ignore[no-any-return]


class Mesh(Closing[_mesh.Mesh], of=_mesh.Mesh):
    """One session to every other member of a list, made in whatever order they start, and made again when lost.

    It listens at `addresses[rank]`, or takes over `listener`. Every member must be given the same list. `with` closes
    it at its end, or aborts it if an exception ends the block.
    """

    addresses = attribute("addresses", _mesh.Mesh)
    rank = attribute("rank", _mesh.Mesh)
    size = attribute("size", _mesh.Mesh)

    abort = same(_mesh.Mesh.abort)
    events = same(_mesh.Mesh.events, MeshEvents._around)
    missing = same(_mesh.Mesh.missing)

    all_gather = blocking(_mesh.Mesh.all_gather)
    barrier = blocking(_mesh.Mesh.barrier)
    broadcast = blocking(_mesh.Mesh.broadcast)
    close = blocking(_mesh.Mesh.close)
    peer = blocking(_mesh.Mesh.peer, Session._around)
    wait_ready = blocking(_mesh.Mesh.wait_ready)

    launched = staticmethod(_mesh.Mesh.launched)

    @classmethod
    def from_launcher(cls, runtime: Runtime, host: str = "") -> Self:
        """As `cofab.Mesh.from_launcher`."""
        return cls._around(_mesh.Mesh.from_launcher(behind(runtime), host))

    def _mutex(self) -> AbstractContextManager[object]:
        return self._of._events.mutex


# Tracebacks then give the public names.
for _each in (Call, Job, Server):
    _each.__module__ = __name__
