"""Finds the memory of a buffer, an array or a tensor, and keeps it in place."""

import re
import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

from . import _native, _torch
from ._errors import Error, error

# Anything with the buffer protocol or DLPack, for which Python 3.11 has no type.
Data: TypeAlias = object

# DLPack's kDLCPU, and the page-locked host memory of CUDA and of ROCm.
_HOST_DEVICES = (1, 3, 11)


def view_of(data: Any, *, to_register: bool = False) -> memoryview:
    """Memory that holds the values of `data` in their order. While the view lives, that is neither freed nor moved."""
    torch = sys.modules.get("torch")
    if torch and isinstance(data, torch.Tensor):
        return _view_of_torch(data, torch, to_register)
    try:
        view = memoryview(data)
    except (TypeError, BufferError):
        return _view_of_dlpack(data, to_register)
    except Error:
        raise
    except ValueError as failure:
        raise error("invalid_argument", f"this {type(data).__name__} has no usable buffer: {failure}") from None
    if not view.c_contiguous:
        reordered = _reordered("array.transpose", view.shape or (), view.strides or (), view.itemsize)
        raise not_contiguous(data, to_register, "numpy.ascontiguousarray(array)", reordered)
    if "O" in view.format and "O" in re.sub(":[^:]*:", "", view.format):
        raise error("invalid_argument", "this array holds Python objects, whose addresses mean nothing to a peer")
    return _torch.hold_under(view, torch) if torch else view


def _view_of_dlpack(data: Any, to_register: bool) -> memoryview:
    if not hasattr(data, "__dlpack_device__") and not hasattr(data, "__cuda_array_interface__"):
        remedy = ": encode it first" if isinstance(data, str) else ": pass bytes() of it" * hasattr(data, "__bytes__")
        raise TypeError(f"expected bytes, an array or a tensor, and got {type(data).__name__}{remedy}")
    if not hasattr(data, "__dlpack_device__") or data.__dlpack_device__()[0] not in _HOST_DEVICES:
        raise _on_a_device(data)
    view = _native.view_of_tensor(data)
    if view is None:
        remedy = "register the contiguous array that it is a view of" if to_register else "pass a contiguous copy"
        cause = f"this {type(data).__name__} is not contiguous in row-major order, or refuses DLPack's export"
        raise error("invalid_argument", f"{cause}: {remedy}")
    return view


def require_plain_tensor(tensor: Any, torch: Any, to_register: bool) -> None:
    """Raises unless the tensor's memory holds its values in their order."""
    if tensor.layout != torch.strided:
        raise error("invalid_argument", "this tensor is not contiguous, as it is sparse: use its dense parts")
    if not tensor.is_contiguous():
        reordered = _reordered("tensor.permute", tensor.shape, tensor.stride(), 1)
        raise not_contiguous(tensor, to_register, "tensor.contiguous()", reordered)
    if tensor.is_conj() or tensor.is_neg():
        remedy = "resolve_conj" if tensor.is_conj() else "resolve_neg"
        raise error("invalid_argument", f"this tensor's memory holds its values with other signs: use {remedy}()")


def _view_of_torch(tensor: Any, torch: Any, to_register: bool) -> memoryview:
    if tensor.device.type != "cpu":
        raise _on_a_device(tensor)
    require_plain_tensor(tensor, torch, to_register)
    try:
        # A dimension of one element may have any stride, which `view` and `reshape` would keep.
        flat = tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    except RuntimeError as failure:
        raise error("invalid_argument", f"this tensor has no memory that holds all its values: {failure}") from None
    # Sharing a storage with NumPy is the one way to forbid `resize_`, and is for good.
    view = memoryview(flat.numpy()) if to_register else _view_of_dlpack(flat, to_register)
    _torch.hold(flat, view.obj, torch)
    return view


def _reordered(method: str, shape: Sequence[int], strides: Sequence[int], item: int) -> str | None:
    """The call that puts the dimensions in the order of their memory, if the array fills that without gaps."""
    order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    for axis in reversed(order):
        if shape[axis] != 1 and strides[axis] != item:
            return None
        item *= shape[axis]
    return f"{method}({', '.join(map(str, order))})"


def not_contiguous(data: object, to_register: bool, copy: str, reordered: str | None) -> Exception:
    if not to_register:
        remedy = f"pass `{copy}`"
    elif reordered:  # A copy is no remedy here: peers would reach that, and the original would never change.
        remedy = f"register `{reordered}`, which is the same memory, and count offsets in that order"
    else:
        remedy = "register the contiguous array that it is a view of, and slice the region"
    cause = "is not contiguous in row-major order, so its bytes are not its values in turn"
    return error("invalid_argument", f"this {type(data).__name__} {cause}: {remedy}")


def _on_a_device(data: object) -> Exception:
    where = f"this {type(data).__name__} is on a GPU or another device"
    remedy = (
        "copy it to the CPU; only `register`, `send`, `receive_into` and `lend` take device memory, and only CUDA's"
    )
    return error("invalid_argument", f"{where}: {remedy}")
