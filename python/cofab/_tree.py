"""The shape of a tree of tensors, and the header that carries it.

The header is the line `cofab tree 1`, and then the JSON of `[limit, arrays, node]`. `limit` bounds a part. Each of
`arrays` is `[library, dtype, item size, shape, whether it is on a GPU]`. A node is a null, boolean, number or string,
or one of these:

    ["array", index]
    ["list", node...], ["tuple", node...], ["dict", [key, node]...]
    ["bytes", base64], ["scalar", dtype, base64], ["complex", real, imaginary]
"""

from __future__ import annotations

import base64
import json
import sys
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

from . import _arrays
from ._arrays import Array, Layout
from ._errors import Error, error

Tree: TypeAlias = Any
Path: TypeAlias = tuple[object, ...]

MAX_BYTES = 16 << 30
MAX_HEADER_SIZE = 16 << 20
_MAGIC = b"cofab tree 1\n"
_MAX_DEPTH = 64
_MAX_DIMENSIONS = 64
_SMALLEST_PART_LIMIT = 256
_PLAIN = (type(None), bool, int, float, str)


def name_of(path: Path) -> str:
    return "tree" + "".join(f"[{key!r:.200}]" for key in path)


@contextmanager
def about(path: Path) -> Iterator[None]:
    """Puts the key in front of a ValueError's text."""
    try:
        yield
    except ValueError as failure:
        raise error("invalid_argument", f"{name_of(path)} {failure}") from None


def _is_key(value: object) -> bool:
    # A peer could make larger numbers, or tuples, collide by the million.
    return type(value) in (str, bool, type(None)) or (type(value) is int and -(2**63) <= value < 2**64)


@dataclass(frozen=True)
class Slot:
    """Stands for an array in a skeleton. Tied arrays have the same index."""

    index: int


@dataclass
class Outline:
    """A tree without its arrays' values."""

    skeleton: Tree
    layouts: list[Layout]
    part_limit: int


class Flattened:
    """A tree's header, and its distinct arrays."""

    def __init__(self, tree: Tree, part_limit: int) -> None:
        self.arrays: list[Array] = []
        self.layouts: list[Layout] = []
        self._known: dict[object, int] = {}
        node = self._node(tree, ())
        self.header = _MAGIC + json.dumps([part_limit, self.layouts, node], separators=(",", ":")).encode()
        if len(self.header) > MAX_HEADER_SIZE:
            cause = f"this tree's keys and plain values take {len(self.header)} bytes, and may take {MAX_HEADER_SIZE}"
            raise error("message_too_large", f"{cause}: put the large ones in arrays")

    def _node(self, value: Any, path: Path) -> object:
        if len(path) > _MAX_DEPTH:
            raise error("invalid_argument", f"{name_of(path[:4])} is over {_MAX_DEPTH} levels deep, or holds itself")
        if type(value) in _PLAIN:
            return value
        if _arrays.is_array(value):
            return ["array", self._index_of(value, path)]
        if isinstance(value, Mapping):
            for key in value:
                if not _is_key(key):
                    raise TypeError(f"{name_of(path)} has the key {key!r}: use strings or integers of 64 bits")
            return ["dict", *([key, self._node(each, (*path, key))] for key, each in value.items())]
        if isinstance(value, list | tuple):
            kind = "list" if isinstance(value, list) else "tuple"
            return [kind, *(self._node(each, (*path, number)) for number, each in enumerate(value))]
        if type(value) is bytes:
            return ["bytes", base64.b64encode(value).decode()]
        if type(value) is complex:
            return ["complex", value.real, value.imag]
        if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.generic):
            with about(path):
                whole = numpy.asarray(value)
                return ["scalar", _arrays.name_of_dtype(whole.dtype), base64.b64encode(whole.tobytes()).decode()]
        kinds = "arrays, tensors, dicts, lists, tuples, numbers, strings, bytes and None"
        raise TypeError(f"{name_of(path)} is {_kind_of(value)}, and nothing is pickled: a tree holds {kinds}")

    def _index_of(self, array: Array, path: Path) -> int:
        with about(path):
            layout = _arrays.layout_of(array)
        index = self._known.setdefault(_arrays.identity_of(array) if layout.size else object(), len(self.arrays))
        if index == len(self.arrays):
            self.arrays.append(array)
            self.layouts.append(layout)
        return index


def parse(header: memoryview) -> Outline:
    """Checks all of a peer's header."""
    if header[: len(_MAGIC)] != _MAGIC:
        raise error("invalid_encoding", "the next message is not from send_tensors: take it with `receive`")
    try:
        if len(header) > MAX_HEADER_SIZE:
            raise ValueError(f"it has {len(header)} bytes, and may have {MAX_HEADER_SIZE}")
        match json.loads(bytes(header[len(_MAGIC) :])):
            case [int(part_limit), list(described), node]:
                if part_limit < _SMALLEST_PART_LIMIT:
                    raise ValueError(f"its parts would have under {_SMALLEST_PART_LIMIT} bytes")
                layouts, used = list(map(_layout, described)), set[int]()
                skeleton = _skeleton(node, 0, used)
                if used != set(range(len(layouts))):
                    raise ValueError("its tree and its list of arrays differ")
                return Outline(skeleton, layouts, part_limit)
        raise ValueError("it is not a limit, a list of arrays and a tree")
    except (ValueError, RecursionError, ImportError, SystemError) as failure:
        raise error("invalid_encoding", f"the header of the peer's tree is not valid: {failure!s:.200}") from None


def _layout(described: object) -> Layout:
    match described:
        case ["numpy" | "torch" as library, str(dtype), int(item_size), list(shape), bool(on_gpu)]:
            counts = [item_size, *shape]
            fits = len(shape) <= _MAX_DIMENSIONS and all(type(each) is int and 0 <= each < 2**63 for each in counts)
            if fits and item_size and len(dtype) <= 32 and dtype.isascii() and dtype.isprintable():
                return Layout(library, dtype, item_size, (*shape,), on_gpu)
    raise ValueError("an array has no valid dtype and shape")


def _skeleton(node: Any, depth: int, used: set[int]) -> Tree:
    if depth > _MAX_DEPTH:
        raise ValueError(f"it is over {_MAX_DEPTH} levels deep")
    if type(node) in _PLAIN:
        return node
    match node:
        case ["array", int(index)]:
            used.add(index)
            return Slot(index)
        case ["dict", *entries]:
            if all(type(each) is list and len(each) == 2 and _is_key(each[0]) for each in entries):
                return {key: _skeleton(each, depth + 1, used) for key, each in entries}
        case ["list" | "tuple" as kind, *members]:
            return (list if kind == "list" else tuple)(_skeleton(each, depth + 1, used) for each in members)
        case ["bytes", str(text)]:
            return base64.b64decode(text, validate=True)
        case ["complex", float(real), float(imaginary)]:
            return complex(real, imaginary)
        case ["scalar", str(name), str(text)]:
            dtype = _arrays.numpy_dtype(name)
            (value,) = sys.modules["numpy"].frombuffer(base64.b64decode(text, validate=True), dtype)
            return value
    raise ValueError("it holds a value of no known kind")


def slots(skeleton: Tree, path: Path = ()) -> Iterator[tuple[int, Path]]:
    if isinstance(skeleton, Slot):
        yield skeleton.index, path
    elif isinstance(skeleton, dict | list | tuple):
        for key, each in skeleton.items() if isinstance(skeleton, dict) else enumerate(skeleton):
            yield from slots(each, (*path, key))


def targets(outline: Outline, skeleton: Tree, into: Tree, path: Path = ()) -> Iterator[tuple[int, Path, Array]]:
    """The array of `into` for each slot. Raises at the first key where the trees differ."""
    if _is_plain(skeleton) and _is_plain(into):
        return
    if _kind_of(skeleton) != _kind_of(into):
        raise _mismatch(path, _kind_of(skeleton), _kind_of(into))
    if isinstance(skeleton, Slot):
        with about(path):
            ours, theirs = _arrays.layout_of(into), outline.layouts[skeleton.index]
            _arrays.require_writable(into)
        if (ours.dtype, ours.item_size, ours.shape) != (theirs.dtype, theirs.item_size, theirs.shape):
            raise _mismatch(path, str(theirs), str(ours))
        yield skeleton.index, path, into
    elif isinstance(skeleton, dict):
        for key in into:
            if key not in skeleton:
                raise _mismatch((*path, key), "missing", _kind_of(into[key]))
        for key, each in skeleton.items():
            if key not in into:
                raise _mismatch((*path, key), _kind_of(each), "missing")
            yield from targets(outline, each, into[key], (*path, key))
    elif isinstance(skeleton, list | tuple):
        if len(skeleton) != len(into):
            raise _mismatch(path, f"{len(skeleton)} long", f"{len(into)} long")
        for number, each in enumerate(skeleton):
            yield from targets(outline, each, into[number], (*path, number))


def _kind_of(value: object) -> str:
    if isinstance(value, Slot) or _arrays.is_array(value):
        return "an array"
    if isinstance(value, Mapping):
        return "a dict"
    if isinstance(value, list | tuple):
        return "a list or tuple"
    remedy = " (pass its state_dict())" if hasattr(value, "state_dict") else ""
    return "a plain value" if _is_plain(value) else f"a {type(value).__name__}{remedy}"


def _is_plain(value: object) -> bool:
    """A list of plain values counts as one, so its length may change."""
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    numpy = sys.modules.get("numpy")
    return isinstance(value, (*_PLAIN, bytes, complex)) or bool(numpy and isinstance(value, numpy.generic))


def _mismatch(path: Path, theirs: str, ours: str) -> Error:
    return error("invalid_argument", f"{name_of(path)} is {theirs} at the sender, and {ours} here")


def built(skeleton: Tree, arrays: list[Array]) -> Tree:
    if isinstance(skeleton, Slot):
        return arrays[skeleton.index]
    if isinstance(skeleton, dict):
        return {key: built(each, arrays) for key, each in skeleton.items()}
    if isinstance(skeleton, list | tuple):
        return type(skeleton)(built(each, arrays) for each in skeleton)
    return skeleton


def updated(into: Tree, skeleton: Tree) -> Tree:
    """`into` with the sender's plain values. Its dicts and lists change in place."""
    if isinstance(skeleton, Slot):
        return into
    if isinstance(skeleton, dict):
        entries = {key: updated(into[key], each) for key, each in skeleton.items()}
        if not isinstance(into, MutableMapping):
            return entries
        for key, each in entries.items():
            if into[key] is not each:
                into[key] = each
        return into
    if isinstance(skeleton, list | tuple) and (isinstance(into, list) or not _is_plain(skeleton)):
        members = skeleton if _is_plain(skeleton) else list(map(updated, into, skeleton))
        if isinstance(into, tuple):
            return getattr(into, "_make", tuple)(members)
        into[:] = members
        return into
    return skeleton
