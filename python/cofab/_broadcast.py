"""A tree from one member of a mesh to all: its header, everyone's consent, and then its parts."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from . import _native
from ._buffers import Data
from ._errors import Error, error
from ._memory import Region, all_local, register_all
from ._operations import perform
from ._tree import MAX_HEADER_SIZE, Flattened, Tree, parse
from ._tree_parts import WHOLE, Assembly, bytes_of_parts

_LONGEST_REASON = 600  # In characters, of which JSON may make 12 bytes each.


class _Consent:
    """A member that cannot go on must not leave the others waiting, so it tells them why."""

    def __init__(self, mesh: _native.Mesh) -> None:
        self._mesh = mesh
        self._failure: Exception | None = None
        self.is_under_way = True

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
        words = await perform(self._mesh.all_gather(own))
        self.is_under_way = False  # If it fails now, it does so on every member.
        if failure:
            raise failure
        sizes = [_check(rank, word, root) for rank, word in enumerate(words)]
        self.is_under_way = True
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
    if isinstance(tree, Region) or (
        isinstance(tree, list | tuple) and tree and all(isinstance(each, Region) for each in tree)
    ):
        await perform(mesh.broadcast(root, all_local([tree] if isinstance(tree, Region) else tree, "each region")))
        return tree

    consent = _Consent(mesh)
    try:
        return await _move_tree(mesh, consent, runtime, tree, root, device, max_bytes)
    except BaseException:
        if consent.is_under_way:  # The others would wait for this member's next step.
            with suppress(Error):
                mesh.leave_sequence().start()
        raise


async def _move_tree(
    mesh: _native.Mesh, consent: _Consent, runtime: _native.Handle, tree: Tree, root: int, device: Any, max_bytes: int
) -> Tree:
    is_root = mesh.rank == root
    with ExitStack() as held:

        def hold(memories: list[Data]) -> list[_native.Region]:
            return [held.enter_context(each) for each in register_all(runtime, memories, "local", briefly=True)]

        header = bytearray()
        if is_root:
            with consent.preparing():
                flat = Flattened(tree, WHOLE)
                header += flat.header
        header_size = await consent.exchange(root, len(header))
        header = header if is_root else bytearray(header_size)
        await perform(mesh.broadcast(root, hold([header])))

        with consent.preparing():
            if is_root:
                regions = hold(list(bytes_of_parts(flat.arrays, flat.layouts, WHOLE)))
            else:
                outline = parse(memoryview(header))
                outline.part_limit = WHOLE
                assembly = Assembly(outline, tree, device, max_bytes)
                rooms = [(part, assembly.room_for(part)) for part in assembly.parts()]
                regions = hold([room for _, room in rooms])
        await consent.exchange(root, 0)
        await perform(mesh.broadcast(root, regions))
        consent.is_under_way = False
    if is_root:
        return tree
    for part, room in rooms:
        assembly.store(part, room)
    return assembly.finish()
