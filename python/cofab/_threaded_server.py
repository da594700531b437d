"""The serving side of RPC, for handlers that block."""

from __future__ import annotations

import inspect
import queue
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from errno import ETIMEDOUT
from typing import Any, Self, TypeAlias

from . import _native, _server
from ._arguments import seconds_of
from ._buffers import Data
from ._errors import Closed, error
from ._faces import Face, attribute, behind, blocking, same
from ._operations import block, close_now, perform, perform_now


class Call(Face[_server.Call], of=_server.Call):
    """A handler's view of its call, and its only way to the memory that the caller lent.

    `metadata` is what the caller gave, `pieces` is how many pieces it lent, and `peer_address` is its "host:port".
    """

    _cancelled: threading.Event

    metadata = attribute("metadata", _server.Call)
    peer_address = attribute("peer_address", _server.Call)
    piece_sizes = attribute("piece_sizes", _server.Call)
    pieces = attribute("pieces", _server.Call)
    draining = same(_server.Call.draining)
    read = blocking(_server.Call.read)
    read_batch = blocking(_server.Call.read_batch)
    send = blocking(_server.Call.send)
    time_left = same(_server.Call.time_left)
    wait_draining = blocking(_server.Call.wait_draining)
    write = blocking(_server.Call.write)
    write_batch = blocking(_server.Call.write_batch)

    def cancelled(self, within: float | None = 0) -> bool:
        """Whether the caller has given up or the server has closed, now or `within` that many seconds.

        Nothing interrupts a handler, so one that takes long should ask. Its transfers and items raise Closed by then.
        """
        return self._cancelled.wait(None if within is None else seconds_of(within))


Handler: TypeAlias = Callable[[Call, memoryview], Data]


def _run(handler: Handler, call: Call, argument: memoryview) -> Data:
    result = handler(call, argument)
    if not inspect.isgenerator(result):
        return result
    with closing(result):
        for item in result:
            call.send(item)
    return None


class Server(_server.Methods[Handler]):
    """Runs handlers for the calls of any number of sessions, on up to `max_handlers` threads of its own.

    The options are those of C++'s `server_options`. It serves until `drain` or `close`, and does not keep the program
    from ending: `wait_closed` does. `with` closes it.
    """

    def __init__(
        self,
        runtime: Any,
        *,
        max_handlers: int = 64,
        max_handlers_per_session: int | None = None,
        max_memory: int | None = None,
    ) -> None:
        super().__init__(behind(runtime), max_handlers, max_handlers_per_session, max_memory)
        self._state = threading.Condition()  # For the next four.
        self._running: dict[int, Call] = {}
        self._workers: list[threading.Thread] = []
        self._dispatcher: threading.Thread | None = None
        self._dispatching = False
        self._work: queue.SimpleQueue[tuple[int, str, Call, memoryview] | None] = queue.SimpleQueue()

    def add(self, method: str, handler: Handler) -> None:
        """Registers `def handler(call, argument)`, which returns a buffer or None, or yields buffers.

        Calls run at the same time, each on a thread. Results and exceptions are as for `cofab.Server.add`.
        """
        if not callable(handler) or inspect.iscoroutinefunction(handler) or inspect.isasyncgenfunction(handler):
            raise TypeError(f"a handler of cofab.sync must be a plain function or generator, and got {handler!r}")
        self._add(method, handler)

    def serve(self, source: Any) -> None:
        """Serves every client of a listener, or takes over lanes 0 and 2 of one session. It returns at once."""
        self._serve(behind(source))
        with self._state:
            if self._dispatcher is None:
                self._dispatcher = threading.Thread(target=self._dispatch, name="cofab server", daemon=True)
                self._dispatcher.start()
                self._dispatching = True

    def drain(self, *, timeout: float | None = None) -> None:
        """Takes no more calls, waits for the handlers, delivers their replies, and closes. A timeout ends the wait.

        In a handler it begins that, and returns.
        """
        if threading.current_thread() in self._workers:
            _native.drain(self._handle).start()
            threading.Thread(target=self._drain_quietly, name="cofab drain", daemon=True).start()
            return

        async def drain() -> None:
            await perform(_native.drain(self._handle))

        block(drain(), timeout)
        self.close(timeout=timeout)

    def _drain_quietly(self) -> None:
        with suppress(Closed):
            self.drain()

    def close(self, *, timeout: float | None = None) -> None:
        """Closes the listeners and the sessions, cancels the calls, and waits until their handlers have returned."""
        close_now(_native.close_server(self._handle))
        with self._state:
            self._closed = True
            self._state.notify_all()
        if threading.current_thread() not in self._workers:
            self.wait_closed(timeout=timeout)

    def wait_closed(self, *, timeout: float | None = None) -> None:
        """Waits until the server or its runtime has been closed, as by another thread, and no handler runs."""
        limit = None if timeout is None else seconds_of(timeout)
        _native.drain(self._handle)  # It is never started, and raises in a forked child.
        with self._state:
            if not self._state.wait_for(lambda: self._closed and not self._dispatching and not self._running, limit):
                state = f"{len(self._running)} handlers were still running" if self._closed else "the server was open"
                raise error("timed_out", f"{state} after {timeout} s", ETIMEDOUT)

    def _dispatch(self) -> None:
        try:
            with suppress(Closed):
                while True:
                    self._act_on(*perform_now(_native.server_news(self._handle)))
        finally:
            close_now(_native.close_server(self._handle))
            with self._state:
                self._closed, self._dispatching = True, False
                for call in self._running.values():
                    call._cancelled.set()
                for _ in self._workers:
                    self._work.put(None)
                self._state.notify_all()

    def _act_on(self, arrivals: list[_native.Arrival], cancelled: list[int]) -> None:
        with self._state:
            for number, handle, method, argument, *details in arrivals:
                call = self._running[number] = Call(handle, *details)
                call._cancelled = threading.Event()
                self._work.put((number, method, call, argument))
            for number in cancelled:
                if number in self._running:
                    self._running[number]._cancelled.set()
            while len(self._workers) < len(self._running):
                self._workers.append(threading.Thread(target=self._work_on, name="cofab handler", daemon=True))
                self._workers[-1].start()

    def _work_on(self) -> None:
        while self._answer(self._work.get()):
            pass

    def _answer(self, work: tuple[int, str, Call, memoryview] | None) -> bool:
        if work is None:
            return False
        number, method, call, argument = work
        try:
            with _server.answering(method, call._of) as answer:
                if call._cancelled.is_set():
                    raise error("closed", "the call was cancelled before its handler began")
                try:
                    answer(_run(self._handlers[method], call, argument))
                except Exception:
                    raise
                except BaseException as leaving:  # Such as SystemExit, which would end only this thread.
                    raise RuntimeError(f"the handler raised {type(leaving).__name__}") from leaving
        finally:
            with self._state:
                del self._running[number]
                if self._closed:
                    self._state.notify_all()
        return True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
