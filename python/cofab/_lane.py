"""The messages of one lane of a session."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from . import _native
from ._arguments import seconds_of
from ._buffers import Data, view_of
from ._errors import error
from ._feed import Feed
from ._gpu import is_on_gpu
from ._memory import Region, local, register
from ._operations import Turn, forward_log, perform, timed_out

# Small messages of this many bytes may be queued before a send waits. Each counts for its overhead too.
_SEND_WINDOW = 256 * 1024
_MESSAGE_OVERHEAD = 64


class Lane(Feed[memoryview]):
    """One lane's messages. All that is ready and was not put back is a preview of what the session holds.

    A signal's handler can raise after any call, so none comes between two steps that must go together. `given` counts
    the messages that have gone for good, while a tree is being received.
    """

    def __init__(self, native: _native.Session, number: int) -> None:
        super().__init__()
        self.native = native
        self.number = number
        self.previewed = 0
        self.queued = 0
        self.may_queue_until = _SEND_WINDOW

        # A tree is several messages, between which no other may come or be taken.
        self.sending, self.receiving = Turn(), Turn()
        self.trees_leaving = 0
        self.trees_arriving = 0
        self.unfinished_tree: Any = None

    def briefly(self, memory: Data) -> Region:
        return register(self.native.handle, memory, "local", briefly=True)

    def try_queue(self, data: Data) -> bool:
        """Copies and queues a small message, if there is room for it."""
        if self.trees_leaving or self.queued >= self.may_queue_until:
            return False
        size = self.native.queue_small(self.number, data)
        if size >= 0:
            self.queued += size + _MESSAGE_OVERHEAD
        return size >= 0

    async def send(self, data: Data, record: list[_native.Operation[None]] | None = None) -> None:
        """`record` gets the operation, which tells whether a cancellation came too late to stop the message."""
        if isinstance(data, Region):
            sending = self.native.send_region(self.number, local(data, "data"))
        elif is_on_gpu(data):
            with self.briefly(data) as source:
                sending = self.native.send_region(self.number, source)
        else:
            sending = self.native.send(self.number, [view_of(data)])
        if record is not None:
            record.append(sending)
        await self.finish_send(sending)

    async def finish_send(self, sending: _native.Operation[None]) -> None:
        ahead = self.queued
        await perform(sending)
        self.may_queue_until = ahead + _SEND_WINDOW  # Sends succeed in order.

    async def peek(self) -> memoryview:
        if not self.ready and (messages := await self.ask(self.start_receive, self.add)):
            self.add(messages)
        return self.ready[0]

    def receive_directly(self, timeout: float | None, mutex: threading.RLock) -> memoryview | None:
        """The usual case of a blocking receive, whose coroutines would take as long as the message does.

        It gives None, having done nothing, if another thread is waiting or the lane has anything left over.
        """
        return self._turn.if_free(self._receive_directly, timeout, mutex)

    def _receive_directly(self, timeout: float | None, mutex: threading.RLock) -> memoryview | None:
        operation = None
        try:
            with mutex:
                if self.ready or self._open or self.trees_arriving or self.unfinished_tree:
                    return None
                operation = self.start_receive()
                self._open = operation, self.add
            if not operation.wait_or_stop(None if timeout is None else seconds_of(timeout)):
                raise timed_out("receive", timeout)
            with mutex:
                self.given, self._open = self.given + operation.succeeded(), None
                first, *previews = operation.result()
                self.previewed = len(previews)
                self.ready += previews
            return first
        except BaseException:
            if operation and self._open:
                operation.stop()
                with mutex:
                    self._put_back()
            raise
        finally:
            if _native.has_log():
                forward_log()

    def drop_first(self) -> None:
        self.given += 1
        del self.ready[0]
        if self.previewed:
            self.acknowledge()

    async def receive_into(self, region: Region | Data) -> int:
        # A handle of its own, which a receive whose task was destroyed still needs.
        target = local(region, "region")._slice(0, len(region)) if isinstance(region, Region) else self.briefly(region)
        room = target._size()

        def put_back(size: int) -> None:
            if size <= room:
                message = target._copy_out(size)
                self.given -= 1
                self.ready.append(message)
            target._release()

        try:
            size = await self._fill(target, put_back)
        finally:
            if not self.will_call(put_back):
                target._release()  # A failure's traceback would keep it.
        if size > room:
            raise error("message_too_large", f"a message of {size} bytes does not fit a region of {room}")
        return size

    async def _fill(self, target: _native.Region, put_back: Callable[[int], None]) -> int:
        target._require_writable()
        may_be_busy = target._gpu() is not None
        if may_be_busy:
            self.forget_previews()  # The session can store them without blocking this thread.
        while (size := await self.ask(partial(self._start_filling, target), put_back)) is None:
            if may_be_busy:
                await perform(_native.wait_ready(self.native.handle, target))
                may_be_busy = False
                continue
            if (size := len(self.ready[0])) <= target._size():
                target._copy_in(self.ready[0])
                self.drop_first()
            break
        return size

    def start_receive(self) -> _native.Operation[list[memoryview]]:
        if self.previewed:
            self.acknowledge()
        return self.native.receive(self.number)

    def _start_filling(self, target: _native.Region) -> _native.Operation[int]:
        self.acknowledge()
        return self.native.receive_into(self.number, target)

    def add(self, messages: list[memoryview]) -> None:
        self.previewed, self.given = len(messages) - 1, self.given - 1
        self.ready.extend(messages)

    def acknowledge(self) -> None:
        """Has the session drop the messages whose previews have been read."""
        read = self.previewed - len(self.ready)
        if read > 0:
            self.previewed -= read
            self.native.skip(self.number, read)

    def forget_previews(self) -> None:
        self.acknowledge()
        while self.previewed:
            self.previewed -= 1
            self.ready.pop()

    def forget(self) -> None:
        self.acknowledge()
        self.previewed, self.unfinished_tree = 0, None
        self.ready.clear()
