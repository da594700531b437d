"""Waits for native operations, from a coroutine or from plain code."""

from __future__ import annotations

import asyncio
import itertools
import logging
import os
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Generator
from contextlib import suppress
from contextvars import Context, ContextVar, copy_context
from functools import partial
from typing import Any, Generic, TypeVar

from . import _native
from ._errors import Closed

T = TypeVar("T")
R = TypeVar("R")

logger = logging.getLogger("cofab")
_LOG_LEVELS = (logging.DEBUG, logging.INFO, logging.WARNING)
_tokens = itertools.count()


def forward_log() -> None:
    for level, line in _native.take_log():
        logger.log(_LOG_LEVELS[level], "%s", line)


class _Mailbox:
    """Wakes one event loop's tasks when their operations end. Only that loop keeps it alive."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.native = _native.Mailbox()
        self.waiters: dict[int, _Waiter] = {}
        self.inherited = False
        loop.add_reader(self.native.fileno(), self._deliver)
        loop.add_reader(_native.returned_fd(), _native.take_returned)
        reader = partial(forward_log)
        loop.add_reader(_native.log_fd(), reader)
        self.until_closed = weakref.ref(reader)  # A loop that closes drops its readers, and tells nobody else.

    def _deliver(self, take: Callable[[], list[int]] | None = None) -> None:
        if self.inherited:
            return
        try:
            for token in (take or self.native.take)():
                waiter = self.waiters.pop(token, None)
                if waiter is not None:
                    waiter.resume()
        except BaseException:
            self.loop.call_soon(self._deliver, self._ended)  # Ctrl-C or SystemExit has cut the batch short.
            raise

    def disown(self) -> None:
        """In a forked child nothing will end, so tasks wake now and find that out. The readers stay the parent's."""
        self.inherited = True
        while self.waiters:
            with suppress(RuntimeError):  # The loop is closed, or is another thread's.
                self.loop.call_soon(self.waiters.popitem()[1].resume)

    def _ended(self) -> list[int]:
        return [token for token, waiter in self.waiters.items() if waiter.operation.done()]


class _Batch:
    """The operations that one callback cancelled. Their tasks go on together, once the last has ended.

    A cancelled `asyncio.gather` ends with its first task, when the fabric must have let go of the others' memory too.
    """

    _current: ContextVar[_Batch] = ContextVar("cofab's cancellations")

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._open_on: asyncio.AbstractEventLoop | None = loop
        self._pending = 0
        self._ended: list[_Waiter] = []
        loop.call_soon(setattr, self, "_open_on", None)

    @classmethod
    def join(cls, loop: asyncio.AbstractEventLoop) -> _Batch:
        batch = cls._current.get(None)
        if batch is None or batch._open_on is not loop:
            cls._current.set(batch := cls(loop))
        batch._pending += 1
        return batch

    def leave(self, waiter: _Waiter) -> None:
        self._pending -= 1
        self._ended.append(waiter)
        while self._ended and not self._pending:
            ended = self._ended.pop(0)
            with suppress(RuntimeError):  # The loop is closed.
                ended.get_loop().call_soon(ended.resume)


class _Waiter:
    """Starts an operation, and is what its task waits on, in place of a Future.

    A Future ends as soon as it is cancelled. This passes the cancellation on, and raises it only once the operation has
    ended. It also resumes its task without another pass of the event loop.
    """

    __slots__ = ("_asyncio_future_blocking", "_batch", "_cancellation", "_loop", "_wake", "operation")

    def __init__(self, operation: _native.Operation[Any], loop: asyncio.AbstractEventLoop) -> None:
        self.operation = operation
        self._loop = loop
        self._batch: _Batch | None = None
        self._cancellation: tuple[object, ...] | None = None
        self._wake: tuple[Context, Callable[[_Waiter], object]] | None = None

    def __await__(self) -> Generator[_Waiter, None, None]:
        mailbox, token = _mailbox_of(self._loop), next(_tokens)
        try:
            mailbox.waiters[token] = self
            self.operation.start(mailbox.native, token)
            self._asyncio_future_blocking = True
            yield self
        except BaseException:
            # If the coroutine is being destroyed, the operation holds its memory until it has ended.
            mailbox.waiters.pop(token, None)
            self.operation.cancel()
            self._wake = None
            self.resume()
            raise

    def resume(self) -> None:
        if self._batch:
            batch, self._batch = self._batch, None
            batch.leave(self)
            return
        wake, self._wake = self._wake, None
        if wake:
            wake[0].run(wake[1], self)

    # What a Task asks of a Future.

    def get_loop(self) -> asyncio.AbstractEventLoop:
        return self._loop

    def add_done_callback(self, callback: Callable[[_Waiter], object], *, context: Context | None = None) -> None:
        self._wake = (copy_context() if context is None else context), callback

    def cancel(self, msg: object = None) -> bool:
        if self._cancellation is None and self._loop.is_running():
            self._batch = _Batch.join(self._loop)
        self._cancellation = () if msg is None else (msg,)
        self.operation.cancel()
        return True

    def cancelled(self) -> bool:
        return self._cancellation is not None

    def done(self) -> bool:
        return self._wake is None

    def result(self) -> None:
        if self._cancellation is not None:
            raise asyncio.CancelledError(*self._cancellation)


_mailboxes: weakref.WeakValueDictionary[int, _Mailbox] = weakref.WeakValueDictionary()
_feeds: weakref.WeakSet[Feed[Any]] = weakref.WeakSet()


def _after_fork() -> None:
    for mailbox in list(_mailboxes.values()):
        mailbox.disown()
    _mailboxes.clear()
    for feed in _feeds:
        feed.ready.clear()


os.register_at_fork(after_in_child=_after_fork)


def _mailbox_of(loop: asyncio.AbstractEventLoop) -> _Mailbox:
    try:
        return _mailboxes[id(loop)]
    except KeyError:
        made = _mailboxes[id(loop)] = _Mailbox(loop)
        return made


def watch_running_loop() -> None:
    """Has the running loop, if there is one, forward log lines and let go of revoked memory from now on."""
    with suppress(RuntimeError):
        _mailbox_of(asyncio.get_running_loop())


def when_loop_closes(act: Callable[[], object]) -> Callable[[], object]:
    """Calls `act` once: when the running loop is closed, or when the result is called."""
    watch = weakref.finalize(_mailbox_of(asyncio.get_running_loop()).until_closed(), act)
    watch.atexit = False
    return watch


def finish(operation: _native.Operation[Any]) -> Awaitable[None]:
    """Starts an operation and waits until it has ended. Cancellation is passed on, and raised only after that."""
    return _Waiter(operation, asyncio.get_running_loop())


async def perform(operation: _native.Operation[T]) -> T:
    try:
        await finish(operation)
    except asyncio.CancelledError:
        operation.discard()
        raise
    return operation.result()


def perform_now(operation: _native.Operation[T]) -> T:
    """Blocks until an operation has ended. Other threads run meanwhile, and Ctrl-C ends the wait."""
    operation.wait()
    forward_log()
    return operation.result()


def close_now(operation: _native.Operation[None]) -> None:
    """As `perform_now`, for closing what a closed runtime has closed already."""
    with suppress(Closed):
        perform_now(operation)


class Feed(Generic[T]):
    """Values that come in order, of which a cancelled wait must lose none. One task at a time asks for more."""

    def __init__(self) -> None:
        self.ready: deque[T] = deque()
        _feeds.add(self)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._turn = asyncio.Lock()
        self._open: tuple[_native.Operation[Any], Callable[[Any], None]] | None = None

    @property
    def is_asking(self) -> bool:
        return self._open is not None

    def will_call(self, put_back: object) -> bool:
        return self._open is not None and self._open[1] is put_back

    async def next(self, start: Callable[[], _native.Operation[T]]) -> T:
        if not self.ready:
            result = await self.ask(start, self.ready.append)
            if result is not None:
                return result
        return self.ready.popleft()

    async def ask(self, start: Callable[[], _native.Operation[R]], put_back: Callable[[R], None]) -> R | None:
        """The result of `start()`, or None if a value became ready first. `put_back` gets a result that came late."""
        loop = asyncio.get_running_loop()
        if loop is not self._loop:
            if self._turn.locked() and self._loop and not self._loop.is_closed():
                raise RuntimeError("a task of another event loop is waiting on this object")
            self._loop, self._turn = loop, asyncio.Lock()
        turn = self._turn
        await turn.acquire()
        try:
            if self._open:  # Its task was destroyed, or its loop closed.
                self._open[0].cancel()
                await finish(self._open[0])
                self._put_back()
            if self.ready:
                return None
            operation = start()
            self._open = operation, put_back
            try:
                await _Waiter(operation, loop)
            except asyncio.CancelledError:
                self._put_back()
                raise
            self._open = None
            return operation.result()
        finally:
            turn.release()

    def _put_back(self) -> None:
        assert self._open
        (operation, put_back), self._open = self._open, None
        if operation.succeeded():
            put_back(operation.result())
