"""Waits for native operations.

Each operation of the package is one coroutine, which awaits only `finish`, `perform` and a `Turn`. An event loop can
run it, and so can `block`.
"""

from __future__ import annotations

import asyncio
import itertools
import logging
import os
import threading
import time
import types
import weakref
from collections.abc import Awaitable, Callable, Generator
from contextlib import AbstractContextManager, nullcontext, suppress
from contextvars import Context, ContextVar, copy_context
from errno import ETIMEDOUT
from functools import partial
from operator import methodcaller
from typing import Any, NamedTuple, TypeVar

from . import _native
from ._arguments import seconds_of
from ._errors import Closed, Error, error

T = TypeVar("T")

logger = logging.getLogger("cofab")
_LOG_LEVELS = (logging.DEBUG, logging.INFO, logging.WARNING)
_tokens = itertools.count()
_forks = 0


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
        self.next_poll: asyncio.Handle | None = None
        self._context = Context()  # A poll must not keep the variables of the task that asked for it.
        loop.add_reader(self.native.fileno(), self._on_ring)
        loop.add_reader(_native.returned_fd(), _native.take_returned)
        reader = partial(forward_log)
        loop.add_reader(_native.log_fd(), reader)
        self.until_closed = weakref.ref(reader)  # A loop that closes drops its readers, and tells nobody else.

    def poll_soon(self) -> None:
        """Polling is one callback among the loop's others, so they all have their turns meanwhile."""
        self.next_poll = self.loop.call_soon(self._poll, context=self._context)

    def _poll(self) -> None:
        self.next_poll = None
        self._deliver(self.native.poll)

    def _on_ring(self) -> None:
        if stale := self.next_poll:  # Ctrl-C may have kept it from running.
            self.next_poll = None
            stale.cancel()
        self._deliver(self.native.take)

    def _deliver(self, take: Callable[[], list[int]]) -> None:
        if self.inherited:
            return
        try:
            for token in take():
                waiter = self.waiters.pop(token, None)
                if waiter is not None:
                    waiter.resume()
        except BaseException:
            self.loop.call_soon(self._deliver, self._ended)  # Ctrl-C or SystemExit has cut the batch short.
            raise
        if not self.next_poll and self.native.should_poll():
            self.poll_soon()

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
            if mailbox.native.start(self.operation, token) and not mailbox.next_poll:
                mailbox.poll_soon()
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
            del wake  # A cancellation's traceback keeps this frame, and would make a cycle with its task.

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


def _after_fork() -> None:
    global _forks
    _forks += 1
    for mailbox in list(_mailboxes.values()):
        mailbox.disown()
    _mailboxes.clear()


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


class _Thread(threading.local):
    turns: list[threading.RLock] | None = None
    """Those of the blocking call whose coroutine is running; None at any other time."""


_thread = _Thread()
_try_acquire, _release = methodcaller("acquire", False), methodcaller("release")


@types.coroutine
def _blocked_on(awaited: Any) -> Generator[Any, None, None]:
    try:
        yield awaited
    except BaseException:
        awaited.stop()  # An interrupt may have come before its wait did.
        raise


@types.coroutine
def postpone_timeout(seconds: float) -> Generator[float, None, None]:
    """Gives a blocking call at least that much longer. A task's timeout is not ours to move."""
    if _thread.turns is not None:
        yield seconds


def timed_out(name: str, timeout: float | None) -> Error:
    return error("timed_out", f"{name} did not end within {timeout} s", ETIMEDOUT)


def block(work: Any, timeout: float | None, mutex: AbstractContextManager[object] = nullcontext()) -> Any:  # noqa: B008
    """Runs an operation's coroutine on this thread. A timeout or an interrupt cancels it, as it would a task.

    Its code runs under `mutex`, and its waits do not. So among threads it is as atomic as it would be among tasks.
    """
    outer = _thread.turns
    turns: list[threading.RLock] = []
    releases = map(_release, turns)
    cause: BaseException | None = None
    cancels = False
    try:
        deadline = None if timeout is None else time.monotonic() + seconds_of(timeout)
        while True:
            try:
                with mutex:
                    try:
                        _thread.turns = turns
                        awaited = work.throw(asyncio.CancelledError()) if cancels else work.send(None)
                    finally:
                        _thread.turns, cancels = outer, False
                if type(awaited) is float:
                    deadline = deadline and max(deadline, time.monotonic() + awaited)
                elif not awaited.wait_or_stop(None if deadline is None else max(deadline - time.monotonic(), 0.0)):
                    raise timed_out(work.__name__.strip("_"), timeout)
            except BaseException as failure:
                if work.cr_suspended:
                    cause, cancels, deadline = failure, True, None
                elif cause:
                    raise cause from None
                elif isinstance(failure, StopIteration):
                    return failure.value
                else:
                    raise
    finally:
        cause = None  # Its traceback has this frame.
        try:
            work.close()
        finally:
            (*releases,)  # noqa: B018  # In one step of the interpreter, which no signal's handler can split.
        if _native.has_log():
            forward_log()


class _LockWait(NamedTuple):
    lock: threading.RLock
    turns: list[threading.RLock]

    def wait_or_stop(self, seconds: float | None) -> bool:
        # Taking it and noting that are one step of the interpreter.
        self.turns.extend(filter(methodcaller("acquire", True, -1 if seconds is None else seconds), (self.lock,)))
        return self.lock in self.turns

    def stop(self) -> None: ...


class _ThreadsLock:
    """A blocking call keeps it to its end, where `block` releases it however the call was interrupted."""

    def __init__(self) -> None:
        self.lock = threading.RLock()

    async def acquire(self) -> None:
        turns = _thread.turns
        assert turns is not None
        if self.lock in turns:
            return
        if self.lock._is_owned():  # type: ignore[attr-defined]
            raise error("lane_in_use", "a signal's handler has interrupted this thread's own wait on that object")
        turns += filter(_try_acquire, (self.lock,))  # As in `_LockWait`.
        if self.lock not in turns:
            await _blocked_on(_LockWait(self.lock, turns))

    def release(self) -> None: ...

    async def __aenter__(self) -> None:
        await self.acquire()

    async def __aexit__(self, *exception: object) -> None: ...


class Turn:
    """Lets one task, or one blocking call, at a time wait on an object."""

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._of_tasks = asyncio.Lock()
        self._of_threads, self._forks = _ThreadsLock(), _forks

    def if_free(self, call: Callable[..., T], *arguments: object) -> T | None:
        """Makes a blocking call in this turn, or gives None if that would mean waiting for it."""
        lock = self._of_threads.lock
        if lock._is_owned():  # type: ignore[attr-defined]
            return None
        turns: list[threading.RLock] = []
        releases = map(_release, turns)
        try:
            turns += filter(_try_acquire, (lock,))  # As in `block`.
            return call(*arguments) if turns else None
        finally:
            (*releases,)  # noqa: B018

    def lock(self) -> asyncio.Lock | _ThreadsLock:
        if _thread.turns is not None:
            if self._forks != _forks:  # The thread that may hold it is the parent's.
                self._of_threads, self._forks = _ThreadsLock(), _forks
            return self._of_threads
        loop = asyncio.get_running_loop()
        if loop is not self._loop:
            if self._of_tasks.locked() and self._loop and not self._loop.is_closed():
                raise RuntimeError("a task of another event loop is waiting on this object")
            self._loop, self._of_tasks = loop, asyncio.Lock()
        return self._of_tasks


def finish(operation: _native.Operation[Any]) -> Awaitable[None]:
    """Starts an operation and waits until it has ended. Cancellation is passed on, and raised only after that."""
    if _thread.turns is not None:
        return _blocked_on(operation)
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
    operation.wait(None)
    forward_log()
    return operation.result()


def close_now(operation: _native.Operation[None]) -> None:
    """As `perform_now`, for closing what a closed runtime has closed already."""
    with suppress(Closed):
        perform_now(operation)
