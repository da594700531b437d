"""A tree as messages: its header, and then one for each part. An empty message in a part's place ends it early."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from typing import Any

from . import _arrays
from ._errors import Error, PeerClosed, error
from ._lane import Lane
from ._tree import Flattened, Tree, parse
from ._tree_parts import Assembly, Pack, Stretch, bytes_of_parts, parts_of

# A message may wait whole in the session's memory, and is copied if its receive is cancelled too late.
_LARGEST_PART = 32 << 20

# These come from a wait that has ended. After any other exception, it is unknown whether its message has moved.
_ORDERLY = (Exception, asyncio.CancelledError)


def _abort(lane: Lane) -> None:
    with suppress(Error):
        lane.native.abort().start()
    lane.forget()


async def send_tree(lane: Lane, tree: Tree) -> None:
    limit = min(_LARGEST_PART, lane.native.message_limit)
    flat = Flattened(tree, limit)
    count, sent = 1 + sum(1 for _ in parts_of(flat.layouts, limit)), 0

    def on_success() -> None:
        nonlocal sent
        sent += 1

    lane.trees_leaving += 1
    try:
        async with lane.sending.lock():
            try:
                await lane.send(flat.header, on_success)
                for part in bytes_of_parts(flat.arrays, flat.layouts, limit):
                    await lane.send(part, on_success)
            except _ORDERLY:
                if 0 < sent < count:
                    lane.native.queue_small(lane.number, b"")
                raise
            except BaseException:
                _abort(lane)
                raise
    finally:
        lane.trees_leaving -= 1


class _Arrival:
    """A tree whose header has been taken."""

    def __init__(self, assembly: Assembly) -> None:
        self.assembly: Assembly | None = assembly  # None once its parts are only to be dropped.
        self.fills_in_place = assembly.into is not None
        self.has_begun = False
        self._parts = assembly.parts()
        self.next_part = next(self._parts, None)

    async def take_the_rest(self, lane: Lane) -> None:
        while part := self.next_part:
            try:
                size, filled = await self._take(lane, part)
            except PeerClosed:
                size = 0
            self.has_begun, self.next_part = True, next(self._parts, None) if size == part.size else None
            if size == 0 and self.assembly:
                partly = ", so `into` may be partly filled" if self.fills_in_place else ""
                raise error("outcome_unknown", f"the peer gave up in the middle of a tree{partly}")
            if size not in (0, part.size):
                raise error("invalid_encoding", f"a part of the peer's tree has {size} bytes, and not {part.size}")
            if assembly := self.assembly:
                self.assembly = None  # In case this fails.
                assembly.store(part, filled)
                self.assembly = assembly

    async def _take(self, lane: Lane, part: Pack | Stretch) -> tuple[int, Any]:
        if self.assembly and isinstance(part, Stretch):
            room = self.assembly.room_for(part)
            try:
                return await lane.receive_into(room), room
            except Error as failure:
                if failure.code != "message_too_large":
                    raise
        message = await lane.receive()
        return len(message), _arrays.over(message)


async def receive_tree(lane: Lane, into: Tree, device: Any, max_bytes: int) -> Tree:
    lane.trees_arriving += 1
    try:
        async with lane.receiving.lock():
            if lane.unfinished_tree:
                return await _resume(lane, into)
            header = await lane.receive()
            try:
                arrival = _Arrival(Assembly(parse(header), into, device, max_bytes))
            except BaseException:
                lane.put_back(header)
                raise
            try:
                return await _finish(lane, arrival)
            except _ORDERLY:
                if not arrival.has_begun and lane.unfinished_tree:
                    lane.unfinished_tree = None
                    lane.put_back(header)
                raise
    finally:
        lane.trees_arriving -= 1


async def _resume(lane: Lane, into: Tree) -> Tree:
    arrival: _Arrival = lane.unfinished_tree
    if arrival.assembly and into is not None:
        raise error("invalid_argument", "a tree has partly arrived in new tensors: finish receiving it without `into`")
    return await _finish(lane, arrival)


async def _finish(lane: Lane, arrival: _Arrival) -> Tree:
    lane.unfinished_tree = arrival
    try:
        await arrival.take_the_rest(lane)
    except _ORDERLY:
        # The program may reuse its tensors as soon as this has ended, so what they hold cannot be relied on later.
        if arrival.fills_in_place:
            arrival.assembly = None
        if arrival.next_part is None:
            lane.unfinished_tree = None
        raise
    except BaseException:
        _abort(lane)
        raise
    lane.unfinished_tree = None
    if not arrival.assembly:
        cause = "a tree was lost, as its receive was interrupted when part of it had landed"
        raise error("outcome_unknown", f"{cause}: allow time for a whole tree, and poll with wait_readable")
    return arrival.assembly.finish()
