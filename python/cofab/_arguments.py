"""Checks and conversions of what users pass."""

import array
import operator
import re
import sys
from collections.abc import Iterable
from datetime import timedelta
from typing import Any, Literal, SupportsIndex, TypeAlias, TypeVar, get_args

from . import _native
from ._errors import error

T = TypeVar("T")

# Anything with the buffer protocol or DLPack, for which Python 3.11 has no type.
Data: TypeAlias = object
Integers: TypeAlias = Iterable[SupportsIndex]
Access: TypeAlias = Literal["local", "remote_read", "remote_write", "remote_read_write"]

# DLPack's kDLCPU, and the page-locked host memory of CUDA and of ROCm.
_HOST_DEVICES = (1, 3, 11)
_LONGEST_TIME = 365 * 24 * 3600


def view_of(data: Any) -> memoryview:
    """The memory of a buffer or a tensor. While the view lives, that can be neither freed nor resized."""
    torch = sys.modules.get("torch")
    if torch and isinstance(data, torch.Tensor):
        return _view_of_torch(data, torch)
    try:
        view = memoryview(data)
    except (TypeError, BufferError):
        return _view_of_tensor(data)
    except ValueError as failure:
        raise error("invalid_argument", f"this {type(data).__name__} has no usable buffer: {failure}") from None
    if not view.contiguous:
        raise _not_contiguous(data)
    if "O" in view.format and "O" in re.sub(":[^:]*:", "", view.format):
        raise error("invalid_argument", "this array holds Python objects, whose addresses mean nothing to a peer")
    return view


def _not_contiguous(data: object) -> Exception:
    return error("invalid_argument", f"this {type(data).__name__} is not contiguous in memory: use a contiguous copy")


def _require_host_memory(data: Any) -> None:
    if hasattr(data, "__dlpack_device__"):
        if data.__dlpack_device__()[0] in _HOST_DEVICES:
            return
    elif not hasattr(data, "__cuda_array_interface__"):
        remedy = ": encode it first" if isinstance(data, str) else ""
        raise TypeError(f"expected bytes, an array or a tensor, and got {type(data).__name__}{remedy}")
    raise _on_a_device(data)


def _on_a_device(data: object) -> Exception:
    where = f"this {type(data).__name__} is on a GPU or another device"
    return error("invalid_argument", f"{where}, and cofab reaches only host memory: copy it to the CPU")


def _view_of_tensor(data: object) -> memoryview:
    _require_host_memory(data)
    view = _native.view_of_tensor(data)
    if view is None:
        raise error("invalid_argument", f"this {type(data).__name__} is not contiguous, or refuses DLPack's export")
    return view


def _view_of_torch(tensor: Any, torch: Any) -> memoryview:
    if tensor.device.type != "cpu":
        raise _on_a_device(tensor)
    if tensor.layout != torch.strided or not tensor.is_contiguous():
        raise _not_contiguous(tensor)
    # Through DLPack, `resize_` could still move the storage. Sharing it with NumPy forbids that.
    return memoryview(tensor.detach().reshape(-1).view(torch.uint8).numpy())


def unsigned(value: SupportsIndex, name: str, bits: int = 64) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, and got {type(value).__name__}") from None
    if not 0 <= number < 1 << bits:
        raise error("out_of_range", f"{name} must be from 0 to 2**{bits} - 1, and is {number}")
    return number


def unsigned_array(values: Any, name: str) -> object:
    """A buffer of 64-bit integers. A negative one that is not caught here is later found to be out of range."""
    try:
        view = memoryview(values)
    except TypeError:
        pass
    else:
        if view.ndim != 1:
            raise error("invalid_argument", f"{name} must have one dimension, and has {view.ndim}")
        if view.format in ("l", "L", "q", "Q") and view.itemsize == 8 and view.contiguous:
            return view
    try:
        return array.array("Q", values.tolist() if hasattr(values, "tolist") else list(values))
    except TypeError as failure:
        raise TypeError(f"{name} must be integers: {failure}") from None
    except OverflowError:
        raise error("out_of_range", f"{name} must each be from 0 to 2**64 - 1") from None


def sizes_of(size: Any) -> object:
    # An array of no dimensions has `__iter__` too.
    several = isinstance(size, Iterable) and getattr(size, "ndim", 1) != 0
    return unsigned_array(size if several else (size,), "size")


def duration(seconds: float, name: str) -> timedelta:
    if not isinstance(seconds, int | float):
        raise TypeError(f"{name} must be a number of seconds, and got {type(seconds).__name__}")
    if not 0 <= seconds <= _LONGEST_TIME:
        raise error("invalid_argument", f"{name} must be from 0 to {_LONGEST_TIME} seconds, and is {seconds}")
    return timedelta(seconds=seconds)


def choice(value: str, name: str, choices: tuple[str, ...]) -> int:
    if value not in choices:
        raise error("invalid_argument", f"{name} must be one of {', '.join(choices)}, and is {value!r}")
    return choices.index(value)


def rights(access: Access) -> int:
    return choice(access, "access", get_args(Access))


def expect(value: object, kind: type[T], name: str) -> T:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be a {kind.__name__}, and got {type(value).__name__}")
    return value


def names(values: str | Iterable[str], name: str) -> list[str]:
    return [values] if isinstance(values, str) else [expect(value, str, f"each of {name}") for value in values]
