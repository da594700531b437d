"""The serving side of RPC."""

from __future__ import annotations

import asyncio
import inspect
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import aclosing, contextmanager, suppress
from functools import cached_property, partial
from typing import Any, Generic, SupportsIndex, TypeAlias, TypeVar

from . import _native
from ._arguments import Integers, expect, sizes_of, unsigned, unsigned_array
from ._buffers import Data, view_of
from ._errors import Closed, Error, HandlerError, error
from ._memory import Region, local
from ._operations import close_now, logger, perform, perform_now, when_loop_closes
from ._runtime import Runtime
from ._session import Listener, Session

H = TypeVar("H")


class Call:
    """A handler's view of its call, and its only way to the memory that the caller lent.

    `metadata` is what the caller gave, `pieces` is how many pieces it lent, and `peer_address` is its "host:port".
    """

    def __init__(
        self,
        handle: _native.CallHandle,
        metadata: dict[str, str],
        deadline: float | None,
        pieces: int,
        peer_address: str,
    ) -> None:
        self._handle = handle
        self._deadline = deadline
        self._item_refusal: str | None = None
        self.metadata = metadata
        self.pieces = pieces
        self.peer_address = peer_address

    def time_left(self) -> float | None:
        """Seconds until the caller's `timeout`, when the handler is cancelled; None if it gave none."""
        return None if self._deadline is None else max(self._deadline - time.monotonic(), 0)

    def draining(self) -> bool:
        """Whether the server is draining or has closed. A handler that could go on for long should then return."""
        try:
            return perform_now(_native.draining(self._handle))
        except Closed:
            return True

    async def wait_draining(self) -> None:
        """Waits until that is so, for a handler that has nothing else to wake it."""
        with suppress(Closed):
            await perform(_native.wait_draining(self._handle))

    @cached_property
    def piece_sizes(self) -> tuple[int, ...]:
        """The size of each lent piece."""
        return tuple(perform_now(_native.piece_sizes(self._handle)))

    async def send(self, item: Data) -> None:
        """Sends an item to a caller that used `stream`, and waits if that is slow to read. Yielding does the same.

        The caller gets it after the writes that have completed.
        """
        try:
            await perform(_native.yield_item(self._handle, view_of(item)))
        except Error as failure:
            if failure.code == "message_too_large":
                self._item_refusal = str(failure)
            raise

    async def write(self, source: Region, piece: int = 0, offset: int = 0) -> None:
        """Writes all of `source` at `offset` in a lent piece."""
        await self._move(True, local(source, "source"), [0], [piece], len(source), offset)

    async def read(self, target: Region, *, piece: int = 0, offset: int = 0) -> None:
        """Fills all of `target` from `offset` in a lent piece."""
        await self._move(False, local(target, "target"), [0], [piece], len(target), offset)

    async def write_batch(
        self, source: Region, offsets: Integers, pieces: Integers, size: SupportsIndex | Integers
    ) -> None:
        """Writes `size` bytes from each byte offset in `source` to the start of its piece, in no particular order."""
        await self._move(True, local(source, "source"), offsets, pieces, size, 0)

    async def read_batch(
        self, target: Region, offsets: Integers, pieces: Integers, size: SupportsIndex | Integers
    ) -> None:
        """Reads `size` bytes from the start of each piece to its byte offset in `target`, in no particular order."""
        await self._move(False, local(target, "target"), offsets, pieces, size, 0)

    async def _move(
        self,
        writes: bool,
        here: _native.Region,
        offsets: Integers,
        pieces: Integers,
        size: SupportsIndex | Integers,
        at: int,
    ) -> None:
        places = unsigned_array(offsets, "offsets"), unsigned_array(pieces, "pieces")
        await perform(_native.move_lent(self._handle, writes, here, *places, sizes_of(size), unsigned(at, "offset")))


Handler: TypeAlias = Callable[[Call, memoryview], Awaitable[Data] | AsyncIterator[Data]]


async def _run(handler: Handler, call: Call, argument: memoryview) -> Data:
    started = handler(call, argument)
    if inspect.isasyncgen(started):
        async with aclosing(started):
            async for item in started:
                await call.send(item)
        return None
    if not inspect.isawaitable(started):
        raise TypeError("a handler must be an async function or an async generator")
    return await started


async def _answer(method: str, handler: Handler, call: Call, argument: memoryview) -> None:
    with answering(method, call) as answer:
        answer(await _run(handler, call, argument))


@contextmanager
def answering(method: str, call: Call) -> Iterator[Callable[[Data], None]]:
    """Gives the function that takes a handler's result, and tells the caller of any exception."""
    try:
        yield lambda result: _native.answer(call._handle, b"" if result is None else view_of(result))
    except HandlerError as failure:
        _native.refuse(call._handle, failure.text.encode(errors="replace"), failure.number)
    except Exception as failure:
        if isinstance(failure, Error) and str(failure) == call._item_refusal:
            _native.refuse_as_too_large(call._handle, str(failure))
            return
        if not isinstance(failure, Closed):  # Which is how a transfer ends when the caller has given up.
            logger.exception("the handler of %r failed", method)
        errno, text = getattr(failure, "errno", None), f"{type(failure).__name__}: {failure}"
        fits = isinstance(errno, int) and 0 < errno < 2**31
        _native.fail(call._handle, text.encode(errors="replace"), errno if errno and fits else 0)


def _close_quietly(server: _native.Handle) -> None:
    with suppress(Error):  # Its runtime is closed, or is the parent process's.
        _native.close_server(server).start()


class Methods(Generic[H]):
    """What a server is, apart from how it runs its handlers."""

    def __init__(self, runtime: Runtime, max_handlers: int, share: int | None, max_memory: int | None) -> None:
        making = _native.make_server(
            expect(runtime, Runtime, "runtime")._handle,
            unsigned(max_handlers, "max_handlers"),
            None if share is None else unsigned(share, "max_handlers_per_session"),
            None if max_memory is None else unsigned(max_memory, "max_memory"),
        )
        self._handle = perform_now(making)
        self._handlers: dict[str, H] = {}
        self._closed = False

    def _add(self, method: str, handler: H) -> None:
        adding = _native.add_method(self._handle, expect(method, str, "method"))
        self._handlers.setdefault(method, handler)
        perform_now(adding)

    def _serve(self, source: Listener | Session) -> None:
        if self._closed:
            raise error("closed", "this server has been closed: make a new Server")
        if isinstance(source, Session):
            perform_now(_native.serve(self._handle, source._for_rpc()))
        else:
            perform_now(_native.serve(self._handle, expect(source, Listener, "source")._native))
            while source._accepted.ready:
                perform_now(_native.serve(self._handle, source._accepted.ready.popleft()))

    def stats(self) -> dict[str, Any]:
        """The figures of C++'s `server_stats`, with `methods` as in `Client.stats`."""
        return perform_now(_native.server_stats(self._handle))


class Server(Methods[Handler]):
    """Runs handlers for the calls of any number of sessions, each call as a task of the loop that first calls `serve`.

    The options are those of C++'s `server_options`. It serves until `drain` or `close`, or until that loop ends.
    `async with` closes it.
    """

    def __init__(
        self,
        runtime: Runtime,
        *,
        max_handlers: int = 1024,
        max_handlers_per_session: int | None = None,
        max_memory: int | None = None,
    ) -> None:
        super().__init__(runtime, max_handlers, max_handlers_per_session, max_memory)
        self._running: dict[int, asyncio.Task[None]] = {}
        self._dispatcher: asyncio.Task[None] | None = None

    def add(self, method: str, handler: Handler) -> None:
        """Registers `async def handler(call, argument)`, which returns a buffer or None, or yields buffers.

        A buffer is copied as it is returned or yielded. The handler is cancelled when its caller gives up. A
        HandlerError reaches the caller with its text and number. Any other exception is logged, and the caller gets a
        HandlerError with only its errno and a reference to that log line.
        """
        if not callable(handler):
            raise TypeError(f"a handler must be an async function, and got {type(handler).__name__}")
        self._add(method, handler)

    def serve(self, source: Listener | Session) -> None:
        """Serves every client of a listener, or takes over lanes 0 and 2 of one session. It returns at once."""
        loop = asyncio.get_running_loop()
        self._require_able_to_answer()
        self._serve(source)
        if self._dispatcher is None:
            self._dispatcher = loop.create_task(self._dispatch(), name="cofab server")
            # Clients are told, where they would otherwise wait for handlers that no longer run.
            watch = when_loop_closes(partial(_close_quietly, self._handle))
            self._dispatcher.add_done_callback(lambda _: watch())

    def _require_able_to_answer(self) -> None:
        if self._closed or self._dispatcher is None:
            return
        home = self._dispatcher.get_loop()
        if self._dispatcher.done() or home.is_closed():
            raise error("closed", "this server closed with its runtime or its event loop: make a new Server")
        if not home.is_running():
            cause = "this server's handlers run on the event loop that first called `serve`, which is not running"
            raise error("invalid_argument", f"{cause}: make a Server for each loop")

    async def drain(self) -> None:
        """Takes no more calls, waits for the handlers, delivers their replies, and closes. Cancelling ends the wait.

        In a handler it begins that, and returns.
        """
        if asyncio.current_task() in list(self._running.values()):
            _native.drain(self._handle).start()
            self._drainer = asyncio.create_task(self.drain(), name="cofab drain")
            return
        await perform(_native.drain(self._handle))
        await self.close()

    async def close(self) -> None:
        """Closes the listeners and the sessions, cancels the handlers, and waits until they have ended."""
        self._closed = True
        close_now(_native.close_server(self._handle))
        dispatcher = self._dispatcher
        if dispatcher is None or dispatcher.done() or asyncio.current_task() in list(self._running.values()):
            return
        home = dispatcher.get_loop()
        if home is asyncio.get_running_loop():
            await asyncio.wait([dispatcher])
        elif home.is_running():
            await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(asyncio.wait([dispatcher]), home))

    async def _dispatch(self) -> None:
        try:
            with suppress(Closed):
                while True:
                    self._act_on(*await perform(_native.server_news(self._handle)))
        except asyncio.CancelledError:
            _close_quietly(self._handle)
            await self._stop_handlers()
            raise
        await self._stop_handlers()

    def _act_on(self, arrivals: list[_native.Arrival], cancelled: list[int]) -> None:
        for number, handle, method, argument, *details in arrivals:
            self._start(number, method, Call(handle, *details), argument)  # type: ignore[arg-type]
        for number in cancelled:
            if number in self._running:
                self._running[number].cancel()

    def _start(self, number: int, method: str, call: Call, argument: memoryview) -> None:
        def on_end(task: asyncio.Task[None]) -> None:
            del self._running[number]
            if task.cancelled():
                _native.refuse(call._handle, b"the handler was cancelled", None)

        task = self._running[number] = asyncio.create_task(_answer(method, self._handlers[method], call, argument))
        task.add_done_callback(on_end)

    async def _stop_handlers(self) -> None:
        for task in self._running.values():
            task.cancel()
        if self._running:
            await asyncio.wait(self._running.values())

    async def __aenter__(self) -> Server:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
