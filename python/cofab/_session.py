"""Sessions, and the listeners that accept them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, SupportsIndex

from . import _native
from ._arguments import Integers, sizes_of, unsigned, unsigned_array
from ._buffers import Data, view_of
from ._errors import Closed, Error, PeerClosed, error
from ._gpu import is_on_gpu
from ._memory import Region, RemoteRegion, local, register, remote_of
from ._operations import Feed, close_now, perform, perform_now

_LANES = 4
# Small messages of this many bytes may be queued before a send waits. Each counts for its overhead too.
_SEND_WINDOW = 256 * 1024
_MESSAGE_OVERHEAD = 64


class _Lane(Feed[memoryview]):
    """One lane's messages. All that is ready, but for one that was put back, is a preview of what the session holds."""

    def __init__(self, native: _native.Session, number: int) -> None:
        super().__init__()
        self.native = native
        self.number = number
        self.previewed = 0
        self.queued = 0
        self.may_queue_until = _SEND_WINDOW

    def start_receive(self) -> _native.Operation[list[memoryview]]:
        return self.native.receive(self.number)

    def add(self, messages: list[memoryview]) -> None:
        self.ready.extend(messages)
        self.previewed = len(messages) - 1

    def acknowledge(self) -> None:
        """Has the session drop the messages whose previews have been read."""
        read = self.previewed - len(self.ready)
        if read > 0:
            self.previewed -= read
            self.native.skip(self.number, read)

    def forget_previews(self) -> None:
        self.acknowledge()
        for _ in range(self.previewed):
            self.ready.pop()
        self.previewed = 0

    def forget(self) -> None:
        self.acknowledge()
        self.ready.clear()
        self.previewed = 0


class Session:
    """A connection to one peer, from `Runtime.connect` or `Listener.accept`.

    Messages arrive whole, once and in order. `async for` gives them until the peer closes. `async with` closes the
    session at its end, or aborts it if an exception ends the block. A session that is dropped closes by itself.
    """

    def __init__(self, native: _native.Session, lanes: dict[int, _Lane] | None = None, number: int = 0) -> None:
        self._native = native
        self._lanes = {} if lanes is None else lanes
        if number not in self._lanes:
            self._lanes[number] = _Lane(native, number)
        self._lane = self._lanes[number]

    @property
    def peer_address(self) -> str:
        """The other end, as a numeric "host:port"."""
        return self._native.peer_address

    @property
    def provider(self) -> str:
        """libfabric's provider, or "shm" for shared memory."""
        return self._native.provider

    @property
    def is_open(self) -> bool:
        """False once the session is known to be closing or lost. Messages that had arrived can still be received."""
        return self._native.is_open()

    def lane(self, number: int) -> Session:
        """The same session, with its messages on another lane, which has its own order and back-pressure.

        Lane 0 is the default and lane 1 is free. RPC uses 0 and 2, and the mesh 3.
        """
        if unsigned(number, "a lane") >= _LANES:
            raise error("out_of_range", f"there is no lane {number}: a session has 0 to {_LANES - 1}")
        return Session(self._native, self._lanes, number)

    async def send(self, data: Data) -> None:
        """Sends a contiguous buffer or tensor as one message. One over 8 KiB is read in place until this returns.

        As with a socket, returning does not prove that a message arrived; closing the session or the runtime does. It
        follows the writes started before it on its lane. A send that is cancelled arrives whole or not at all.
        """
        lane = self._lane
        if lane.queued < lane.may_queue_until:
            size = self._native.queue_small(lane.number, data)
            if size >= 0:
                lane.queued += size + _MESSAGE_OVERHEAD
                return
        if isinstance(data, Region):
            await self._send(self._native.send_region(lane.number, local(data, "data")))
        elif is_on_gpu(data):
            with self._briefly(data) as source:
                await self._send(self._native.send_region(lane.number, source))
        else:
            await self._send(self._native.send(lane.number, [view_of(data)]))

    def _briefly(self, memory: Data) -> Region:
        return register(self._native.handle, memory, "local", briefly=True)

    async def send_gather(self, parts: Iterable[Data]) -> None:
        """Sends several buffers of host memory as one message; otherwise as `send`."""
        await self._send(self._native.send(self._lane.number, [view_of(part) for part in parts]))

    async def _send(self, operation: _native.Operation[None]) -> None:
        lane = self._lane
        ahead = lane.queued
        await perform(operation)
        lane.may_queue_until = ahead + _SEND_WINDOW  # Sends succeed in order.

    async def receive(self) -> memoryview:
        """The next message, as a writable view that owns its bytes. Cancelling loses no message.

        Raises PeerClosed once the peer has closed and all that it sent has been received.
        """
        lane = self._lane
        ready = lane.ready
        if len(ready) > 1:
            return ready.popleft()
        if not ready and (messages := await lane.ask(lane.start_receive, lane.add)):
            lane.add(messages)
        message = ready.popleft()
        if lane.previewed:
            lane.acknowledge()
        return message

    async def receive_into(self, region: Region | Data) -> int:
        """Receives the next message into the start of a region, array or tensor, and returns its size.

        Cancelling loses no message. One that does not fit stays queued, and raises InvalidArgument with the code
        "message_too_large".
        """
        # A handle of its own, which a receive whose task was destroyed still needs.
        target = local(region, "region")._slice(0, len(region)) if isinstance(region, Region) else self._briefly(region)
        lane, room = self._lane, target._size()

        def put_back(size: int) -> None:
            if size <= room:
                lane.ready.append(target._copy_out(size))
            target._release()

        try:
            size = await self._fill(target, put_back)
        finally:
            if not lane.will_call(put_back):
                target._release()  # A failure's traceback would keep it.
        if size > room:
            raise error("message_too_large", f"a message of {size} bytes does not fit a region of {room}")
        return size

    async def _fill(self, target: _native.Region, put_back: Callable[[int], None]) -> int:
        lane = self._lane
        target._require_writable()
        may_be_busy = target._gpu() is not None
        if may_be_busy:
            lane.forget_previews()  # The session can store them without blocking this thread.
        while (size := await lane.ask(partial(self._native.receive_into, lane.number, target), put_back)) is None:
            if may_be_busy:
                await perform(_native.wait_ready(self._native.handle, target))
                may_be_busy = False
                continue
            if (size := len(lane.ready[0])) <= target._size():
                target._copy_in(lane.ready[0])
                lane.ready.popleft()
                lane.acknowledge()
            break
        return size

    async def write(self, source: Region, target: RemoteRegion) -> None:
        """Writes all of `source` to the start of `target`. When this returns, the bytes have landed.

        A write that is cancelled or fails may be partly applied. `source` is free again once the await has ended.
        """
        await perform(self._native.write(self._lane.number, local(source, "source"), remote_of(target, "target")))

    async def read(self, source: RemoteRegion, target: Region) -> None:
        """Fills all of `target` from the start of `source`. Nothing lands in `target` after the await has ended."""
        await perform(self._native.read(self._lane.number, remote_of(source, "source"), local(target, "target")))

    async def write_batch(
        self,
        source: Region,
        source_offsets: Integers,
        target: RemoteRegion,
        target_offsets: Integers,
        size: SupportsIndex | Integers,
    ) -> None:
        """Writes `size` bytes from each source offset to its target offset, in no particular order.

        Offsets count bytes, and are quickest as NumPy arrays of 64-bit integers. `size` is one number, or one for each
        entry. All entries are checked before any is written.
        """
        here = local(source, "source"), unsigned_array(source_offsets, "source_offsets")
        there = remote_of(target, "target"), unsigned_array(target_offsets, "target_offsets")
        await perform(self._native.move_batch(self._lane.number, True, *here, *there, sizes_of(size)))

    async def read_batch(
        self,
        source: RemoteRegion,
        source_offsets: Integers,
        target: Region,
        target_offsets: Integers,
        size: SupportsIndex | Integers,
    ) -> None:
        """Reads `size` bytes from each source offset to its target offset; otherwise as `write_batch`."""
        there = remote_of(source, "source"), unsigned_array(source_offsets, "source_offsets")
        here = local(target, "target"), unsigned_array(target_offsets, "target_offsets")
        await perform(self._native.move_batch(self._lane.number, False, *here, *there, sizes_of(size)))

    async def fetch_add(self, word: RemoteRegion, amount: SupportsIndex) -> int:
        """Atomically adds to the unsigned 64-bit word at the start of `word`, and returns what it held.

        The word must be 8-byte aligned and have access "remote_read_write". A negative amount subtracts.
        """
        added = operator.index(amount)
        wrapped = added + 2**64 if -(2**63) <= added < 0 else added
        return await perform(self._native.fetch_add(remote_of(word, "word"), unsigned(wrapped, "amount")))

    async def compare_swap(self, word: RemoteRegion, expected: int, desired: int) -> int:
        """Atomically stores `desired` if the word holds `expected`; otherwise as `fetch_add`."""
        values = unsigned(expected, "expected"), unsigned(desired, "desired")
        return await perform(self._native.compare_swap(remote_of(word, "word"), *values))

    async def close(self) -> None:
        """Finishes what was started, drops what was not received, and closes.

        Returning proves that every message sent reached the peer's runtime. Cancelling aborts the session.
        """
        self._forget_messages()
        try:
            await perform(self._native.close())
        finally:
            self._forget_messages()

    def abort(self) -> None:
        """Closes now, delivering nothing more. Pending operations raise Closed."""
        close_now(self._native.abort())
        self._forget_messages()

    async def wait_closed(self) -> None:
        """Waits until the session has ended, whoever ends it. Raises the cause unless the close was orderly."""
        await perform(self._native.wait_closed())

    def stats(self) -> dict[str, int]:
        """The counters of C++'s `session_stats`, by name."""
        for lane in self._lanes.values():
            lane.acknowledge()
        return perform_now(self._native.stats())

    def rails(self) -> list[dict[str, Any]]:
        """The pairs of addresses that carry, or could carry, large transfers. See C++'s `rail_status`."""
        return perform_now(self._native.rails())

    def _forget_messages(self) -> None:
        for lane in self._lanes.values():
            lane.forget()

    def _for_rpc(self) -> _native.Session:
        """Leaves what has not been received on lane 0 to a client or a server."""
        lane = self._lanes[0]
        if len(lane.ready) > lane.previewed:
            raise error(
                "invalid_argument", "a cancelled receive left a message on lane 0: receive it before RPC begins"
            )
        lane.forget()
        return self._native

    def __aiter__(self) -> Session:
        return self

    async def __anext__(self) -> memoryview:
        try:
            return await self.receive()
        except PeerClosed:
            raise StopAsyncIteration from None

    async def __aenter__(self) -> Session:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is None:
            with suppress(Closed):
                await self.close()
        else:
            with suppress(Error):
                self.abort()

    def __repr__(self) -> str:
        return f"<cofab.Session with {self.peer_address} on {self.provider}{'' if self.is_open else ', closed'}>"


class Listener:
    """A listening address, from `Runtime.listen`. `async for` gives its sessions until it is closed."""

    def __init__(self, native: _native.Listener) -> None:
        self._native = native
        self._accepted: Feed[_native.Session] = Feed()

    @property
    def address(self) -> str:
        """The numeric "host:port", with the port that was really bound."""
        return self._native.address

    async def accept(self) -> Session:
        """The next client that finished its handshake. Cancelling loses no client."""
        return Session(await self._accepted.next(self._native.accept))

    def close(self) -> None:
        """Stops listening, and drops the clients that were not accepted. Accepted sessions go on."""
        close_now(self._native.close())
        self._accepted.ready.clear()

    def __aiter__(self) -> Listener:
        return self

    async def __anext__(self) -> Session:
        try:
            return await self.accept()
        except Closed:
            raise StopAsyncIteration from None

    def __enter__(self) -> Listener:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Listener:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<cofab.Listener on {self.address}>"
