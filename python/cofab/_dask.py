"""The cofab:// backend of Dask's `distributed`, which finds it through an entry point.

Each side's first message is the address by which it knows the other. A Dask message is then a head, with the sizes of
its frames and the small frames themselves, and one message for each large buffer. Those land in memory of their own,
and reach Dask uncopied. An empty head ends the connection.
"""

from __future__ import annotations

import asyncio
import inspect
import logging
import os
import socket
import struct
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

import dask.config
from dask.utils import parse_bytes, parse_timedelta
from distributed.comm import core
from distributed.comm.addressing import parse_host_port, unparse_host_port
from distributed.comm.core import Comm, CommClosedError, Connector, FatalCommClosedError
from distributed.comm.tcp import TCPBackend
from distributed.comm.utils import ensure_concrete_host, from_frames, to_frames
from distributed.utils import ensure_memoryview

from ._errors import AccessDenied, Error, InvalidArgument, error
from ._runtime import Runtime
from ._session import Listener, Session

logger = logging.getLogger("cofab.dask")

PREFIX = "cofab://"
_SMALLEST_APART = 64 * 1024
_LONGEST_ADDRESS = 300
_NO_LIMIT = 1 << 40
# Where a frame is: in the head, at the start of the next message, or behind the frame before it in that message.
_IN_HEAD, _STARTS_MESSAGE, _CONTINUES = range(3)


class _Process:
    """The one runtime of this process, which all its event loops share."""

    lock = threading.Lock()
    runtime: Runtime | None = None

    @classmethod
    def get_runtime(cls) -> Runtime:
        with cls.lock:
            if cls.runtime is None:
                # Dask bounds its own memory and connection attempts, and TCP has no limit on a message.
                wanted: dict[str, Any] = {
                    "peer_timeout": parse_timedelta(dask.config.get("distributed.comm.timeouts.tcp")),
                    "connect_timeout": 3600,
                    "max_message_size": _NO_LIMIT,
                    "max_received_bytes": _NO_LIMIT,
                }
                unset = {name: value for name, value in wanted.items() if not os.environ.get(f"COFAB_{name.upper()}")}
                cls.runtime = Runtime(**unset)
            return cls.runtime

    @classmethod
    def forget(cls) -> None:
        cls.lock, cls.runtime = threading.Lock(), None


os.register_at_fork(after_in_child=_Process.forget)


def _pack(frames: list[Any]) -> list[list[Any]]:
    """The parts of each message. Shards of one buffer share a message, so that Dask can join them without a copy."""
    views = [ensure_memoryview(frame) for frame in frames]
    places: list[int] = []
    head: list[Any] = []
    apart: list[list[Any]] = []
    for index, view in enumerate(views):
        if places and places[-1] != _IN_HEAD and view.obj is views[index - 1].obj:
            places.append(_CONTINUES)
            apart[-1].append(view)
        elif len(view) >= _SMALLEST_APART:
            places.append(_STARTS_MESSAGE)
            apart.append([view])
        else:
            places.append(_IN_HEAD)
            head.append(view)
    count = len(views)
    table = struct.pack(f"<Q{count}Q{count}B", count, *map(len, views), *places)
    return [[b"".join([table, *head])], *apart]


async def _read_frames(session: Session) -> list[memoryview]:
    head = await session.receive()
    if not head:
        raise error("eof", "the peer closed it")
    (count,) = struct.unpack_from("<Q", head)
    table = struct.unpack_from(f"<{count}Q{count}B", head, 8)
    head = head[8 + 9 * count :]
    body = head[:0]
    frames = []
    for size, place in zip(table[:count], table[count:], strict=True):
        if place == _STARTS_MESSAGE:
            body = await session.receive()
        if place == _IN_HEAD:
            frame, head = head[:size], head[size:]
        else:
            frame, body = body[:size], body[size:]
        if len(frame) != size:
            raise struct.error("a frame is shorter than its head says")
        frames.append(frame)
    return frames


class CofabComm(Comm):
    """A Dask connection over a session. As on TCP, a write only queues its message."""

    def __init__(self, session: Session, peer_address: str, deserialize: bool = True) -> None:
        super().__init__(deserialize=deserialize)
        self._session: Session | None = session
        self._peer_addr = peer_address
        self._local_addr = _address_towards(session.peer_address)
        self._greeted = False
        self._provider = session.provider
        self._shard_size = parse_bytes(dask.config.get("distributed.comm.shard"))
        session._native.queue([peer_address.encode()])

    @property
    def local_address(self) -> str:
        return self._local_addr

    @property
    def peer_address(self) -> str:
        return self._peer_addr

    @property
    def extra_info(self) -> dict[str, str]:
        return {"provider": self._provider}

    async def read(self, deserializers: Any = None) -> Any:
        session = self._session
        if session is None:
            raise CommClosedError(f"in {self}: it is closed")
        try:
            if not self._greeted:
                self._local_addr, self._greeted = _address_in(await session.receive()), True
            frames = await _read_frames(session)
        except (Error, struct.error) as failure:
            self.abort()
            raise CommClosedError(f"in {self}: {failure}") from failure
        except BaseException:
            self.abort()  # A message may be half read.
            raise
        if self._session is None:  # Closing may have taken some of the frames.
            raise CommClosedError(f"in {self}: it is closed")
        try:
            return await from_frames(
                frames, deserialize=self.deserialize, deserializers=deserializers, allow_offload=self.allow_offload
            )
        except EOFError:
            self.abort()
            raise CommClosedError("aborted stream on truncated data") from None

    async def write(self, msg: Any, serializers: Any = None, on_error: str = "message") -> int:
        self._require_open()
        frames = await to_frames(
            msg,
            allow_offload=self.allow_offload,
            serializers=serializers,
            on_error=on_error,
            context={"sender": self.local_info, "recipient": self.remote_info, **self.handshake_options},
            frame_split_size=self._shard_size,
        )
        session = self._require_open()
        messages = _pack(frames)
        try:
            for parts in messages:
                session._native.queue(parts)
        except BaseException:
            self.abort()  # A message may be half written.
            raise
        return sum(len(part) for parts in messages for part in parts)

    def _require_open(self) -> Session:
        if self._session is None or not self._session.is_open:
            raise CommClosedError(f"in {self}: it is closed")
        return self._session

    def close(self) -> asyncio.Future[None]:
        """Like TCP's, it starts without being awaited."""
        session, self._session = self._session, None
        return _in_background(_flush_and_close(session))

    def abort(self) -> None:
        session, self._session = self._session, None
        if session is None:
            return
        # A close that is cancelled at once has `cancel_grace` to deliver what TCP would have left with the kernel.
        with suppress(Error):
            closing = session._native.close()
            closing.start()
            closing.cancel()

    def closed(self) -> bool:
        return self._session is None or not self._session.is_open


def _address_towards(peer: str) -> str:
    """Stands in for the local address until the peer has named it. Dask's handshake needs only the host."""
    host, port = parse_host_port(peer)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((host, port))  # Looks up the route, and sends nothing.
        host = probe.getsockname()[0]
    return PREFIX + str(unparse_host_port(host, "0"))


def _address_in(greeting: memoryview) -> str:
    address = str(greeting[:_LONGEST_ADDRESS], "utf-8", "replace")
    if not address.startswith(PREFIX) or not address.isprintable():
        raise struct.error("the peer speaks cofab, and is not Dask")
    return address


async def _flush_and_close(session: Session | None) -> None:
    if session is None:
        return
    # Two ends that close together would otherwise wait for each other to read.
    discarding = _in_background(_discard_messages(session))
    try:
        with suppress(Error):
            # Closing alone would give up on a peer that is alive but too busy to read.
            await session.send_gather([])
            await session.close()
    except asyncio.CancelledError:
        session.abort()
        raise
    discarding.cancel()
    await asyncio.wait([discarding])


async def _discard_messages(session: Session) -> None:
    with suppress(Error):
        while True:
            await session.receive()


_tasks: set[asyncio.Task[None]] = set()


def _in_background(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    task = asyncio.ensure_future(work)
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)
    return task


def _refuse_encryption(address: str, connection_args: dict[str, Any]) -> None:
    if connection_args.get("require_encryption"):
        raise RuntimeError(
            f"encryption required by Dask configuration, refusing communication from/to {PREFIX + address!r}"
        )


class CofabConnector(Connector):
    async def connect(self, address: str, deserialize: bool = True, **connection_args: Any) -> CofabComm:
        _refuse_encryption(address, connection_args)
        target = unparse_host_port(*parse_host_port(address))
        runtime = _Process.get_runtime()
        try:
            session = await runtime.connect(target)
        except AccessDenied as failure:
            raise FatalCommClosedError(str(failure)) from failure
        except InvalidArgument:
            raise
        except Error as failure:
            raise CommClosedError(str(failure)) from failure
        return CofabComm(session, PREFIX + address, deserialize)


# Newer releases keep track of the handshakes in a base class.
_ListenerBase: Any = getattr(core, "BaseListener", core.Listener)


class CofabListener(_ListenerBase):
    prefix = PREFIX

    def __init__(
        self,
        address: str,
        comm_handler: Callable[[CofabComm], Any],
        deserialize: bool = True,
        allow_offload: bool = True,
        default_host: str | None = None,
        default_port: int = 0,
        **connection_args: Any,
    ) -> None:
        super().__init__()
        _refuse_encryption(address, connection_args)
        self.ip, self.port = parse_host_port(address, default_port)
        self.comm_handler = comm_handler
        self.deserialize = deserialize
        self.allow_offload = allow_offload
        self.default_host = default_host
        self._listener: Listener | None = None
        self._bound: tuple[str, int] | None = None

    async def start(self) -> None:
        self._listener = _Process.get_runtime().listen(unparse_host_port(self.ip or "0.0.0.0", str(self.port)))
        self._bound = parse_host_port(self._listener.address)
        _in_background(self._accept(self._listener))

    def stop(self) -> None:
        listener, self._listener = self._listener, None
        if listener is not None:
            listener.close()

    async def _accept(self, listener: Listener) -> None:
        async for session in listener:
            comm = CofabComm(session, PREFIX + session.peer_address, self.deserialize)
            comm.allow_offload = self.allow_offload
            _in_background(self._serve(comm))
            del session, comm  # Or the last one would never close by being dropped.

    async def _serve(self, comm: CofabComm) -> None:
        try:
            await self.on_connection(comm)
        except CommClosedError:
            logger.info("Connection from %s closed before handshake completed", comm.peer_address)
            return
        handling = self.comm_handler(comm)
        if inspect.isawaitable(handling):
            await handling

    def get_host_port(self) -> tuple[str, int]:
        if self._bound is None:
            raise ValueError("invalid operation on non-started CofabListener")
        return self._bound

    @property
    def listen_address(self) -> str:
        return PREFIX + str(unparse_host_port(*self.get_host_port()))

    @property
    def contact_address(self) -> str:
        host, port = self.get_host_port()
        return PREFIX + str(unparse_host_port(ensure_concrete_host(host, default_host=self.default_host), port))


class CofabBackend(TCPBackend):
    """Its addresses are TCP's."""

    _connector_class = CofabConnector
    _listener_class = CofabListener
