"""The calling side of RPC."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from . import _native
from ._arguments import Integers, duration, expect, names, unsigned, unsigned_array
from ._buffers import Data, view_of
from ._errors import Closed, Error, error
from ._feed import Feed
from ._memory import Region, checked, register
from ._operations import close_now, perform, perform_now
from ._runtime import Runtime
from ._session import Session


class Loan:
    """The memory that a call lends to its handler: pieces of regions, numbered from 0 in the order they were added.

    The handler may do to each what its region's access allows. A loan can serve many calls.
    """

    def __init__(self, *pieces: Region) -> None:
        self._native = _native.Loan()
        self._streams: list[object] = []
        for piece in pieces:
            self.add(piece)

    @classmethod
    def pages(cls, region: Region, offsets: Integers, page_size: int) -> Loan:
        """A loan of `page_size` bytes at each byte offset in `region`."""
        made = cls()
        made.add_pages(region, offsets, page_size)
        return made

    def add(self, piece: Region) -> None:
        """Adds one piece."""
        self._native.add(checked(piece, "a piece"))
        self._streams += piece._streams

    def add_pages(self, region: Region, offsets: Integers, page_size: int) -> None:
        """Adds a piece of `page_size` bytes at each byte offset in `region`, for far less than `add` costs."""
        starts = unsigned_array(offsets, "offsets")
        self._native.add_pages(checked(region, "region"), starts, unsigned(page_size, "page_size"))
        self._streams += region._streams

    def __len__(self) -> int:
        return self._native.size()


class Reader:
    """The items of a call, from `Client.stream`, for `async for`. A failure is raised after the items before it.

    Cancelling a wait loses no item. A stream that lends memory is different: it stops, and the loan is back, as soon as
    a wait is cancelled, an `async for` is left in any way, or the reader is dropped. `async with` closes the stream at
    its end.
    """

    def __init__(self, handle: _native.Handle, lends: bool) -> None:
        self._handle = handle
        self._lending = lends
        self._abandoned = False
        self._items: Feed[tuple[memoryview, bool]] = Feed()
        self._result: memoryview | None = None

    @property
    def result(self) -> memoryview:
        """What the handler returned, once the iteration has ended."""
        if self._result is None:
            raise error("invalid_argument", "this stream has no result until its iteration has ended")
        return self._result

    async def close(self) -> None:
        """Cancels the handler if it has not returned, drops the unread items, and takes the loan back."""
        self._items.ready.clear()
        with suppress(Closed):
            await perform(_native.close_stream(self._handle))
        self._lending = False

    def _take_loan_back(self) -> None:
        """For where nothing can be awaited. Dropping the native reader needs no answer from the server."""
        if not self._lending or sys.is_finalizing():
            return
        self._lending, self._abandoned = False, True
        self._items.ready.clear()
        with suppress(Error):  # The runtime is closed, or is the parent process's.
            # A pending wait would keep the native reader.
            perform_now((_native.close_stream if self._items.is_asking else _native.drop)(self._handle))

    def __del__(self) -> None:
        self._take_loan_back()

    def __aiter__(self) -> AsyncIterator[memoryview]:
        if self._lending:
            return _LendingIteration(self)
        return self

    async def __anext__(self) -> memoryview:
        if self._abandoned:
            raise error("closed", "leaving an `async for` stopped this stream, as it lends memory: use anext to pause")
        try:
            data, is_item = await self._items.next(partial(_native.next_item, self._handle))
        except Error:
            self._lending = False
            raise
        except asyncio.CancelledError:
            if self._lending:
                await self.close()
            raise
        if is_item:
            return data
        self._lending, self._result = False, data
        raise StopAsyncIteration

    async def __aenter__(self) -> Reader:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


class _LendingIteration:
    """Only its `async for` refers to it, so it ends with that loop, even if the loop's body raises or is cancelled."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader

    def __del__(self) -> None:
        self._reader._take_loan_back()

    def __aiter__(self) -> _LendingIteration:
        return self

    async def __anext__(self) -> memoryview:
        return await anext(self._reader)


def _request(
    through: _native.CallerHandle,
    method: str,
    argument: Data,
    lend: Loan | Region | Data | None,
    metadata: Mapping[str, str] | None,
    timeout: float | None,
    key: str | bytes | None,
) -> _native.Request:
    if lend is None or isinstance(lend, Loan):
        loan = lend
    else:
        loan = Loan(lend if isinstance(lend, Region) else register(through, lend, None, briefly=True))
    return _native.Request(
        through,
        expect(method, str, "method"),
        view_of(argument),
        None if loan is None else loan._native,
        {expect(k, str, "a metadata key"): expect(v, str, "a metadata value") for k, v in (metadata or {}).items()},
        # What is left of a deadline that has passed is negative.
        None if timeout is None else duration(max(timeout, 0), "timeout"),
        None if key is None else key.encode() if isinstance(key, str) else bytes(view_of(key)),
    )


class Caller:
    """What a `Client` and a `Channel` have in common."""

    _handle: _native.CallerHandle

    async def call(
        self,
        method: str,
        argument: Data = b"",
        *,
        lend: Loan | Region | Data | None = None,
        metadata: Mapping[str, str] | None = None,
        timeout: float | None = None,
        key: str | bytes | None = None,
    ) -> memoryview:
        """Calls a handler with the bytes of `argument`, and returns the bytes of its result.

        An array or tensor that is lent is registered for this call, and the handler may read and write it.

        Once the call has ended, for any reason, the server no longer touches what was lent. Cancelling cancels the
        handler. `timeout` is in seconds and travels with the call, so the server can skip work that would be late.
        Raises HandlerError if the handler raised.

        A channel sends the calls that have one `key` to one server while that is up, the same one as in C++.
        """
        through = self._handle
        try:
            return await perform(
                _native.call(through, _request(through, method, argument, lend, metadata, timeout, key))
            )
        finally:
            del lend  # A failure's traceback keeps this frame, and would keep a block from its pool.

    def stream(
        self,
        method: str,
        argument: Data = b"",
        *,
        lend: Loan | Region | Data | None = None,
        metadata: Mapping[str, str] | None = None,
        timeout: float | None = None,
        key: str | bytes | None = None,
    ) -> Reader:
        """Starts a call whose handler yields items; otherwise as `call`. `timeout` is for the whole stream."""
        opening = _native.open_stream(
            self._handle, _request(self._handle, method, argument, lend, metadata, timeout, key)
        )
        return Reader(perform_now(opening), lend is not None)

    def stats(self) -> dict[str, dict[str, Any]]:
        """Each method's calls, errors and latencies, as in C++'s `method_stats`, with `total_latency` in seconds."""
        return perform_now(_native.caller_stats(self._handle))


class Client(Caller):
    """Makes calls over one session, and takes over its lanes 0 and 2. Dropping it closes the session."""

    def __init__(self, session: Session) -> None:
        self._session = expect(session, Session, "session")
        self._handle = perform_now(_native.make_client(session._for_rpc()))

    @property
    def session(self) -> Session:
        """The session, for its state, its statistics and its free lane."""
        return self._session

    async def close(self) -> None:
        """Ends pending calls with Closed, and closes the session."""
        await self._session.close()

    async def __aenter__(self) -> Client:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *details: object) -> None:
        await self._session.__aexit__(kind, *details)


class Channel(Caller):
    """Makes calls to whichever of its servers is up and least busy. It connects when needed, and after a failure.

    Every address of a name is a server, and a name is looked up again after `lookup_interval` seconds or a failure. A
    server that stops answering calls is left out, and probed later.

    A call waits `max_wait` seconds for a server; by default until its timeout, or for `peer_timeout`. One whose session
    is lost is sent again only if its method is in `safe_to_repeat`, and `max_attempts` times in all.
    """

    def __init__(
        self,
        runtime: Runtime,
        addresses: str | Iterable[str],
        *,
        max_wait: float | None = None,
        safe_to_repeat: Iterable[str] = (),
        max_attempts: int = 3,
        lookup_interval: float = 10,
    ) -> None:
        making = _native.make_channel(
            expect(runtime, Runtime, "runtime")._handle,
            names(addresses, "addresses"),
            None if max_wait is None else duration(max_wait, "max_wait"),
            names(safe_to_repeat, "safe_to_repeat"),
            unsigned(max_attempts, "max_attempts", 32),
            duration(lookup_interval, "lookup_interval"),
        )
        self._handle = perform_now(making)

    def set_addresses(self, addresses: str | Iterable[str]) -> None:
        """Replaces the servers. Those that stay keep their sessions, and those that go finish their calls first."""
        perform_now(_native.set_addresses(self._handle, names(addresses, "addresses")))

    async def close(self) -> None:
        """Ends pending and later calls with Closed, and closes the sessions."""
        close_now(_native.close_channel(self._handle))

    async def __aenter__(self) -> Channel:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
