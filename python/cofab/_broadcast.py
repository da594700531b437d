"""A tree from one member of a mesh to all: its header, everyone's consent, and then its parts."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

from . import _native
from ._buffers import Data
from ._errors import error
from ._memory import Region, all_local, register
from ._operations import finish, perform
from ._tree import MAX_HEADER_SIZE, Flattened, Tree, parse
from ._tree_parts import WHOLE, Assembly, bytes_of_parts

T = TypeVar("T")

_LONGEST_REASON = 600  # In characters, of which JSON may make 12 bytes each.


async def _step(mesh: _native.Mesh, operation: _native.Operation[T]) -> T:
    """Any but the last. A cancellation that came too late to fail this one must still fail the others' next."""
    try:
        await finish(operation)
    except asyncio.CancelledError:
        if operation.succeeded():
            mesh.leave_sequence().start()
        raise
    return operation.result()


class _Consent:
    """A member that cannot go on must not leave the others waiting, so it tells them why."""

    def __init__(self, mesh: _native.Mesh) -> None:
        self._mesh = mesh
        self._failure: Exception | None = None

    @contextmanager
    def preparing(self) -> Iterator[None]:
        try:
            yield
        except Exception as failure:
            self._failure = failure

    async def exchange(self, root: int, header_size: int) -> int:
        """Returns the size of the root's header. Raises on every member if one has failed."""
        failure, self._failure = self._failure, None
        reason = None if failure is None else str(failure)[:_LONGEST_REASON]
        own = json.dumps(["broadcast", root, header_size, reason]).encode()
        words = await _step(self._mesh, self._mesh.all_gather(own))
        if failure:
            raise failure
        sizes = [_check(rank, word, root) for rank, word in enumerate(words)]
        return sizes[root]


def _check(rank: int, word: bytes, root: int) -> int:
    try:
        said = json.loads(word)
    except (ValueError, RecursionError):
        said = None
    match said:
        case ["broadcast", _, _, str(reason)]:
            raise error("invalid_argument", f"member {rank} refused the broadcast: {reason!r}")
        case ["broadcast", int(theirs), int(size), None]:
            if theirs != root:
                raise error(
                    "invalid_argument", f"member {rank} broadcasts from root {theirs}, and this one from {root}"
                )
            if 0 <= size <= MAX_HEADER_SIZE:
                return size
    raise error("invalid_argument", f"member {rank} is in another collective than this broadcast of a tree")


async def broadcast(
    mesh: _native.Mesh, runtime: _native.Handle, tree: Tree, root: int, device: Any, max_bytes: int
) -> Tree:
    if root >= len(mesh.addresses):
        raise error("out_of_range", f"root is {root}, and the mesh has {len(mesh.addresses)} members")
    if isinstance(tree, Region) or (isinstance(tree, list | tuple) and tree and isinstance(tree[0], Region)):
        await perform(mesh.broadcast(root, all_local([tree] if isinstance(tree, Region) else tree, "each region")))
        return tree

    consent, is_root = _Consent(mesh), mesh.rank == root
    with ExitStack() as held:

        def hold(memory: Data) -> Region:
            return held.enter_context(register(runtime, memory, "local", briefly=True))

        header = bytearray()
        if is_root:
            with consent.preparing():
                flat = Flattened(tree, WHOLE)
                header += flat.header
        header_size = await consent.exchange(root, len(header))
        header = header if is_root else bytearray(header_size)
        await _step(mesh, mesh.broadcast(root, [hold(header)]))

        with consent.preparing():
            if is_root:
                regions = list(map(hold, bytes_of_parts(flat.arrays, flat.layouts, WHOLE)))
            else:
                outline = parse(memoryview(header))
                outline.part_limit = WHOLE
                assembly = Assembly(outline, tree, device, max_bytes)
                rooms = [(part, assembly.room_for(part)) for part in assembly.parts()]
                regions = [hold(room) for _, room in rooms]
        await consent.exchange(root, 0)
        await perform(mesh.broadcast(root, [*regions]))
    if is_root:
        return tree
    for part, room in rooms:
        assembly.store(part, room)
    return assembly.finish()
