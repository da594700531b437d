"""Cuts a tree's arrays into the parts that travel, and puts them together again. Both ends work out the same parts."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from . import _arrays, _tree
from ._arguments import unsigned
from ._arrays import Array, Layout
from ._errors import error
from ._tree import Outline, Path, Tree

WHOLE = 2**63
"""As a limit on parts, it leaves each large array in one."""

# Below this, copying an array costs less than a transfer of its own.
_SMALLEST_ALONE = 256 << 10
_LARGEST_PACK = 4 << 20


class Pack(NamedTuple):
    """Small arrays, one after another."""

    indices: list[int]
    size: int
    on_gpu: bool


class Stretch(NamedTuple):
    """Bytes of one large array, which move in place."""

    array: int
    start: int
    size: int


def parts_of(layouts: list[Layout], limit: int) -> Iterator[Pack | Stretch]:
    """None is empty, or larger than `limit`."""
    packs = [Pack([], 0, False), Pack([], 0, True)]
    for index, layout in enumerate(layouts):
        size, place = layout.size, layout.on_gpu
        if size >= min(_SMALLEST_ALONE, limit):
            for start in range(0, size, limit):
                yield Stretch(index, start, min(limit, size - start))
        elif size:
            if packs[place].size + size > min(_LARGEST_PACK, limit):
                yield packs[place]
                packs[place] = Pack([], 0, place)
            packs[place].indices.append(index)
            packs[place] = packs[place]._replace(size=packs[place].size + size)
    yield from (pack for pack in packs if pack.size)


def bytes_of_parts(arrays: list[Array], layouts: list[Layout], limit: int) -> Iterator[Array]:
    """An array that is not dense is copied only when its turn comes."""
    for part in parts_of(layouts, limit):
        if isinstance(part, Pack):
            yield _arrays.joined([_arrays.bytes_of(arrays[index]) for index in part.indices], part.on_gpu)
        else:
            if part.start == 0:
                whole = _arrays.bytes_of(arrays[part.array])
            yield whole[part.start : part.start + part.size]


class Assembly:
    """Where a tree's parts land. Making one checks everything, and writes nothing."""

    def __init__(self, outline: Outline, into: Tree, device: Any, max_bytes: int) -> None:
        self.outline = outline
        self.into = into
        self._targets: list[list[Array]] = [[] for _ in outline.layouts]
        self._dense: dict[int, Array] = {}
        self._tied_only_here: dict[int, tuple[Path, Path, Array]] = {}
        if into is None:
            self._allocate(device, unsigned(max_bytes, "max_bytes"))
        elif device is not None:
            raise error("invalid_argument", "`device` is for new tensors, and those that are filled in place have one")
        else:
            self._match()

    def _allocate(self, device: Any, max_bytes: int) -> None:
        layouts = self.outline.layouts
        if (total := sum(layout.size for layout in layouts)) > max_bytes:
            cause = (
                f"the peer's tree has {total if total < WHOLE else 'over 2**63'} bytes, and max_bytes is {max_bytes}"
            )
            raise error("message_too_large", f"{cause}: raise that, or give it tensors to fill")
        for index, path in _tree.slots(self.outline.skeleton):
            if not self._targets[index]:
                with _tree.about(path):
                    self._targets[index].append(_arrays.allocate(layouts[index], device))

    def _match(self) -> None:
        first_uses: dict[object, tuple[int, Path]] = {}
        for index, path, array in _tree.targets(self.outline, self.outline.skeleton, self.into):
            if not self.outline.layouts[index].size:
                continue
            first_index, first_path = first_uses.setdefault(_arrays.identity_of(array), (index, path))
            if first_path is path:
                self._targets[index].append(array)
            elif first_index != index:
                # As after a state_dict was cloned or converted. Its values land aside, and must prove the same.
                self._tied_only_here[index] = first_path, path, array
        for index, (_, _, array) in self._tied_only_here.items():
            if not self._targets[index]:
                self._targets[index].append(_arrays.dense_like(array))

    def parts(self) -> Iterator[Pack | Stretch]:
        return parts_of(self.outline.layouts, self.outline.part_limit)

    def room_for(self, part: Pack | Stretch) -> Array:
        """Bytes to fill, and then to give to `store`."""
        if isinstance(part, Pack):
            return _arrays.host_bytes(part.size)
        return self._bytes(part.array)[part.start : part.start + part.size]

    def store(self, part: Pack | Stretch, filled: Array) -> None:
        if isinstance(part, Stretch):
            if part.start + part.size == self.outline.layouts[part.array].size:
                self._spread(part.array)
            return
        start, copies = 0, {}
        for index in part.indices:
            target = self._bytes(index)
            place = type(target), getattr(target, "device", None)
            if place not in copies:  # A GPU gets the whole pack in one copy.
                copies[place] = _arrays.beside(filled, target)
            _arrays.assign(target, copies[place][start : start + len(target)])
            start += len(target)
            self._spread(index)

    def _bytes(self, index: int) -> Array:
        if index not in self._dense:
            first = self._targets[index][0]
            self._dense[index] = first if _arrays.is_dense(first) else _arrays.dense_like(first)
            _arrays.note_change(first)
        return _arrays.bytes_of(self._dense[index])

    def _spread(self, index: int) -> None:
        """Gives an array's values to the targets in which they have not landed."""
        landed = self._dense.pop(index)
        first, *others = self._targets[index]
        if first is not landed:
            _arrays.assign(first, landed)
        for target in others:
            dense = _arrays.dense_like(target)
            _arrays.assign(_arrays.bytes_of(dense), _arrays.beside(_arrays.bytes_of(landed), target))
            _arrays.assign(target, dense)

    def finish(self) -> Tree:
        if self.into is None:
            return _tree.built(self.outline.skeleton, [targets[0] for targets in self._targets])
        for index, (first_path, path, array) in self._tied_only_here.items():
            if not (_arrays.bytes_of(array) == _arrays.beside(_arrays.bytes_of(self._targets[index][0]), array)).all():
                names = f"{_tree.name_of(first_path)} and {_tree.name_of(path)}"
                raise error(
                    "invalid_argument", f"{names} are one tensor here, and the sender's differ: it has the first"
                )
        return _tree.updated(self.into, self.outline.skeleton)
