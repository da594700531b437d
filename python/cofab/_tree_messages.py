"""A tree as messages: its header, and then one for each part. An empty message in a part's place ends it early.

A signal's handler may raise between any two calls here. So how far a tree has come is read from the native operations
and from the lane's count, and is never inferred from which line was reached.
"""

from __future__ import annotations

from contextlib import suppress
from itertools import islice
from typing import Any

from . import _arrays, _native
from ._errors import Error, PeerClosed, error
from ._lane import Lane
from ._operations import postpone_timeout
from ._tree import Flattened, Outline, Tree, parse
from ._tree_parts import Assembly, Pack, Stretch, bytes_of_parts, parts_of

# A message may wait whole in the session's memory, and is copied if its receive is cancelled too late.
_LARGEST_PART = 32 << 20

# A timeout would leave tensors half filled, so it waits for as long as parts come at most this far apart.
_PATIENCE = 1.0


async def send_tree(lane: Lane, tree: Tree) -> None:
    limit = min(_LARGEST_PART, lane.native.message_limit)
    flat = Flattened(tree, limit)
    count = 1 + sum(1 for _ in parts_of(flat.layouts, limit))
    sends: list[_native.Operation[None]] = []
    lane.trees_leaving += 1
    try:
        async with lane.sending.lock():
            try:
                await lane.send(flat.header, sends)
                for part in bytes_of_parts(flat.arrays, flat.layouts, limit):
                    await lane.send(part, sends)
            except BaseException:
                with suppress(Error):  # This is a forked child.
                    for each in sends:
                        each.stop()
                    if 0 < sum(each.succeeded() for each in sends) < count:
                        lane.native.queue_small(lane.number, b"")
                raise
    finally:
        lane.trees_leaving -= 1


class _Arrival:
    """A tree whose header has been taken. It is its lane's until all its parts have been."""

    def __init__(self, lane: Lane, outline: Outline) -> None:
        self.outline = outline
        self.assembly: Assembly | None = None  # Without one, parts are dropped.
        self.stored = 0
        self._before_parts = lane.given + 1

    def parts_taken(self, lane: Lane) -> int:
        """It is -1 until the header has been."""
        return lane.given - self._before_parts

    async def take_the_rest(self, lane: Lane) -> None:
        assembly = self.assembly
        fills_in_place = assembly is not None and assembly.into is not None
        for part in islice(parts_of(self.outline.layouts, self.outline.part_limit), self.parts_taken(lane), None):
            if fills_in_place and self.stored:
                await postpone_timeout(_PATIENCE)
            try:
                size, filled = await self._take(lane, part)
            except PeerClosed:
                size = 0
            if size != part.size:
                lane.unfinished_tree = None
                if size:
                    raise error("invalid_encoding", f"a part of the peer's tree has {size} bytes, and not {part.size}")
                if assembly:
                    partly = ", so `into` may be partly filled" if fills_in_place else ""
                    raise error("outcome_unknown", f"the peer gave up in the middle of a tree{partly}")
                return
            if assembly:
                assembly.store(part, filled)
                self.stored += 1

    async def _take(self, lane: Lane, part: Pack | Stretch) -> tuple[int, Any]:
        if self.assembly and isinstance(part, Stretch):
            try:
                return await lane.receive_into(self.assembly.room_for(part)), None
            except Error as failure:
                if failure.code != "message_too_large":
                    raise
        message = await lane.peek()
        lane.drop_first()
        return len(message), _arrays.over(message)


async def _arrival_on(lane: Lane) -> _Arrival:
    arrival: _Arrival | None = lane.unfinished_tree
    if arrival is None:
        before = lane.given
        try:
            header = await lane.peek()
        finally:
            if (
                lane.given != before
            ):  # The header was lost on its way to `ready`, and its parts would pass for messages.
                lane.native.abort().start()
        arrival = lane.unfinished_tree = _Arrival(lane, parse(header))
    if arrival.parts_taken(lane) < 0:
        lane.drop_first()
    return arrival


async def receive_tree(lane: Lane, into: Tree, device: Any, max_bytes: int, *, is_wanted: bool = True) -> Tree:
    lane.trees_arriving += 1
    try:
        async with lane.receiving.lock():
            arrival = await _arrival_on(lane)
            taken = arrival.parts_taken(lane)
            if not is_wanted or taken != arrival.stored:
                arrival.assembly = None
            elif taken and arrival.assembly and into is not None:
                raise error("invalid_argument", "a tree has partly arrived in new tensors: receive it without `into`")
            try:
                if is_wanted and not taken:
                    arrival.assembly = Assembly(arrival.outline, into, device, max_bytes)
                assembly = arrival.assembly
                await arrival.take_the_rest(lane)
            finally:
                if into is not None:  # The program may reuse its tensors now, so what they hold cannot be relied on.
                    arrival.assembly = None
            lane.unfinished_tree = None
    finally:
        lane.trees_arriving -= 1
    if is_wanted and not assembly:
        cause = "a tree was lost, as its receive was interrupted when part of it had landed"
        raise error("outcome_unknown", f"{cause}: wait with wait_readable, and allow time for a whole tree")
    return assembly.finish() if assembly else None
