"""The messages of one lane of a session."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from . import _native
from ._buffers import Data, view_of
from ._errors import error
from ._feed import Feed
from ._gpu import is_on_gpu
from ._memory import Region, local, register
from ._operations import Turn, finish, perform

# Small messages of this many bytes may be queued before a send waits. Each counts for its overhead too.
_SEND_WINDOW = 256 * 1024
_MESSAGE_OVERHEAD = 64


class Lane(Feed[memoryview]):
    """One lane's messages. All that is ready and was not put back is a preview of what the session holds."""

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

    def leave_to_parent(self) -> None:
        super().leave_to_parent()
        self.sending, self.receiving = Turn(), Turn()

    def briefly(self, memory: Data) -> Region:
        return register(self.native.handle, memory, "local", briefly=True)

    def try_queue(self, data: Data) -> bool:
        """Copies and queues a small message, if there is room for it."""
        if self.queued < self.may_queue_until and (size := self.native.queue_small(self.number, data)) >= 0:
            self.queued += size + _MESSAGE_OVERHEAD
            return True
        return False

    async def send(self, data: Data, on_success: Callable[[], object] | None = None) -> None:
        if isinstance(data, Region):
            await self.finish_send(self.native.send_region(self.number, local(data, "data")), on_success)
        elif is_on_gpu(data):
            with self.briefly(data) as source:
                await self.finish_send(self.native.send_region(self.number, source), on_success)
        else:
            await self.finish_send(self.native.send(self.number, [view_of(data)]), on_success)

    async def finish_send(
        self, sending: _native.Operation[None], on_success: Callable[[], object] | None = None
    ) -> None:
        """`on_success` is called even if a cancellation came too late to stop the message."""
        ahead = self.queued
        try:
            await finish(sending)
        finally:
            if on_success and sending.succeeded():
                on_success()
        sending.result()
        self.may_queue_until = ahead + _SEND_WINDOW  # Sends succeed in order.

    async def receive(self) -> memoryview:
        ready = self.ready
        if not ready and (messages := await self.ask(self.start_receive, self.add)):
            self.add(messages)
        message = ready.popleft()
        if self.previewed:
            self.acknowledge()
        return message

    def put_back(self, message: memoryview) -> None:
        """Undoes `receive`."""
        self.ready.appendleft(message)

    async def receive_into(self, region: Region | Data) -> int:
        # A handle of its own, which a receive whose task was destroyed still needs.
        target = local(region, "region")._slice(0, len(region)) if isinstance(region, Region) else self.briefly(region)
        room = target._size()

        def put_back(size: int) -> None:
            if size <= room:
                self.ready.append(target._copy_out(size))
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
        while (size := await self.ask(partial(self.native.receive_into, self.number, target), put_back)) is None:
            if may_be_busy:
                await perform(_native.wait_ready(self.native.handle, target))
                may_be_busy = False
                continue
            if (size := len(self.ready[0])) <= target._size():
                target._copy_in(self.ready[0])
                self.ready.popleft()
                self.acknowledge()
            break
        return size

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
        self.unfinished_tree = None
