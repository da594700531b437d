"""Values that an object gives in order."""

from __future__ import annotations

import asyncio
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from . import _native
from ._operations import Turn, finish

T = TypeVar("T")
R = TypeVar("R")


class Feed(Generic[T]):
    """Values that come in order, of which a cancelled wait must lose none. One task at a time asks for more."""

    def __init__(self) -> None:
        self.ready: deque[T] = deque()
        _feeds.add(self)
        self.mutex = threading.RLock()  # For blocking calls.
        self._turn = Turn()
        self._open: tuple[_native.Operation[Any], Callable[[Any], None]] | None = None

    def leave_to_parent(self) -> None:
        """In a forked child, which has neither the values nor the threads that held its locks."""
        self.ready.clear()
        self.mutex, self._turn = threading.RLock(), Turn()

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
        turn = self._turn.lock()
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
                await finish(operation)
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


_feeds: weakref.WeakSet[Feed[Any]] = weakref.WeakSet()


def _after_fork() -> None:
    for feed in _feeds:
        feed.leave_to_parent()


os.register_at_fork(after_in_child=_after_fork)
