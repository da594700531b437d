"""Sessions, and the listeners that accept them."""

from __future__ import annotations

import asyncio
import operator
import threading
from collections.abc import Iterable, Sequence
from contextlib import nullcontext, suppress
from typing import Any, SupportsIndex, TypeAlias

from . import _native
from ._arguments import Integers, rows_of, sizes_of, unsigned, unsigned_array
from ._buffers import Data, view_of
from ._errors import Closed, Error, PeerClosed, error
from ._feed import Feed
from ._lane import Lane
from ._memory import Region, RemoteRegion, all_local, local, remote_of
from ._operations import close_now, perform, perform_now
from ._tree import MAX_BYTES, Tree
from ._tree_messages import receive_tree, send_tree

_LANES = 4

Regions: TypeAlias = Region | list[Region] | tuple[Region, ...]
RemoteRegions: TypeAlias = RemoteRegion | list[RemoteRegion] | tuple[RemoteRegion, ...]
Rows: TypeAlias = Integers | Sequence[Integers]
Sizes: TypeAlias = SupportsIndex | Rows


def _taken_by_a_tree() -> Error:
    return error(
        "lane_in_use", "receive_tensors is waiting on this lane, or has left a tree there: receive or discard that"
    )


class Session:
    """A connection to one peer, from `Runtime.connect` or `Listener.accept`.

    Messages arrive whole, once and in order. `async for` gives them until the peer closes. `async with` closes the
    session at its end, or aborts it if an exception ends the block. A session that is dropped closes by itself.
    """

    def __init__(self, native: _native.Session, lanes: dict[int, Lane] | None = None, number: int = 0) -> None:
        self._native = native
        self._lanes = {} if lanes is None else lanes
        if number not in self._lanes:
            self._lanes[number] = Lane(native, number)
        self._lane = self._lanes[number]

    @property
    def _mutex(self) -> threading.RLock:
        return self._lanes[0].mutex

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
        if not lane.try_queue(data):
            async with lane.sending.lock() if lane.trees_leaving else nullcontext():
                await lane.send(data)

    async def send_gather(self, parts: Iterable[Data]) -> None:
        """Sends several buffers of host memory as one message; otherwise as `send`."""
        lane = self._lane
        sending = self._native.send(lane.number, [view_of(part) for part in parts])
        async with lane.sending.lock() if lane.trees_leaving else nullcontext():
            await lane.finish_send(sending)

    async def send_tensors(self, tree: Tree) -> None:
        """Sends a NumPy array or a PyTorch tensor, or dicts, lists and tuples of those and of plain values.

        Plain values are None, booleans, numbers, strings and bytes. The tensors are read in place until this returns.
        If it is cancelled, the peer gets the whole tree, nothing, or an error with the code "outcome_unknown".

        Keys are strings or integers. Keys and plain values may take 16 MiB together, and nest 64 deep. Tensors under
        256 KiB share a transfer, and strided ones are copied on the way. Tied tensors travel once, and arrive tied.
        """
        await send_tree(self._lane, tree)

    async def receive_tensors(self, *, into: Tree = None, device: Any = None, max_bytes: int = MAX_BYTES) -> Tree:
        """The next tree that the peer gave to `send_tensors`. Tensors that were tied there are tied here.

        `into` is a tree with the same keys, dtypes and shapes, which is filled in place. Otherwise up to `max_bytes`
        are allocated, PyTorch's tensors on `device`: by default the CPU, or the current GPU for those that left a GPU.
        A tree that is refused stays queued, with nothing written, and the error names the key.

        Cancelling loses nothing, unless part of `into` has been filled. The next call then drops the rest of that tree,
        and raises. So a blocking call's timeout is put off while parts land within a second of each other. With
        asyncio, put a short timeout around `wait_readable` instead.

        If tensors share memory only in `into`, and the sender's values for them differ, this raises after writing.
        """
        return await receive_tree(self._lane, into, device, max_bytes)

    async def discard_tensors(self) -> None:
        """Drops the next tree, such as one that `receive_tensors` refused."""
        await receive_tree(self._lane, None, None, 0, is_wanted=False)

    async def wait_readable(self) -> None:
        """Waits until a message or a tree has begun to arrive, and takes nothing."""
        lane = self._lane
        if not lane.ready and not lane.unfinished_tree:
            lane.acknowledge()
            await perform(self._native.wait_readable(lane.number))

    async def receive(self) -> memoryview:
        """The next message, as a writable view that owns its bytes. Cancelling loses no message.

        Raises PeerClosed once the peer has closed and all that it sent has been received.
        """
        lane = self._lane
        if lane.trees_arriving or lane.unfinished_tree:
            raise _taken_by_a_tree()
        if len(lane.ready) > 1:
            return lane.ready.popleft()
        message = await lane.peek()
        lane.drop_first()
        return message

    async def receive_into(self, region: Region | Data) -> int:
        """Receives the next message into the start of a region, array or tensor, and returns its size.

        Cancelling loses no message. One that does not fit stays queued, and raises InvalidArgument with the code
        "message_too_large".
        """
        if self._lane.trees_arriving or self._lane.unfinished_tree:
            raise _taken_by_a_tree()
        return await self._lane.receive_into(region)

    async def write(self, source: Region, target: RemoteRegion) -> None:
        """Writes all of `source` to the start of `target`. When this returns, the bytes have landed.

        A write that is cancelled or fails may be partly applied. `source` is free again once this has ended.
        """
        await perform(self._write(source, target))

    def _write(self, source: Region, target: RemoteRegion) -> _native.Operation[None]:
        return self._native.write(self._lane.number, local(source, "source"), remote_of(target, "target"))

    async def read(self, source: RemoteRegion, target: Region) -> None:
        """Fills all of `target` from the start of `source`. Nothing lands in `target` after this has ended."""
        await perform(self._read(source, target))

    def _read(self, source: RemoteRegion, target: Region) -> _native.Operation[None]:
        return self._native.read(self._lane.number, remote_of(source, "source"), local(target, "target"))

    async def write_batch(
        self, source: Regions, source_offsets: Rows, target: RemoteRegions, target_offsets: Rows, size: Sizes
    ) -> None:
        """Writes `size` bytes from each source offset to its target offset, in no particular order.

        Offsets count bytes, and are quickest as NumPy arrays of 64-bit integers. `size` is one number, or one for each
        entry. All entries are checked before any is written.

        `source` and `target` may be lists of equal length, such as a region for each layer. The offsets and sizes then
        hold for every pair, unless they have a row for each.
        """
        await perform(self._batch(True, source, source_offsets, target, target_offsets, size))

    async def read_batch(
        self, source: RemoteRegions, source_offsets: Rows, target: Regions, target_offsets: Rows, size: Sizes
    ) -> None:
        """Reads `size` bytes from each source offset to its target offset; otherwise as `write_batch`."""
        await perform(self._batch(False, target, target_offsets, source, source_offsets, size))

    def _batch(
        self, writes: bool, here: Regions, offsets: Rows, there: RemoteRegions, far_offsets: Rows, size: Sizes
    ) -> _native.Operation[None]:
        near, far = ("source", "target") if writes else ("target", "source")
        regions = all_local(here if isinstance(here, list | tuple) else [here], near)
        remotes = [remote_of(each, far) for each in (there if isinstance(there, list | tuple) else [there])]
        if len(regions) != len(remotes):
            raise error("invalid_argument", f"a batch has {len(regions)} local regions and {len(remotes)} remote ones")
        count = len(regions) if isinstance(here, list | tuple) else None
        pairs = zip(
            regions,
            rows_of(offsets, count, f"{near}_offsets", unsigned_array),
            remotes,
            rows_of(far_offsets, count, f"{far}_offsets", unsigned_array),
            rows_of(size, count, "size", sizes_of),
            strict=True,
        )
        return self._native.move_batch(self._lane.number, writes, list(pairs))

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
            await self._finish_trees()
            await perform(self._native.close())
        finally:
            self._forget_messages()

    async def _finish_trees(self) -> None:
        try:
            for lane in list(self._lanes.values()):
                if lane.trees_leaving:
                    async with lane.sending.lock():
                        pass
        except asyncio.CancelledError:
            self.abort()
            raise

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
