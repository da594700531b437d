"""Finds the memory of a CUDA tensor or array, and the streams that the caller is using."""

import math
import sys
from contextlib import suppress
from typing import Any

from . import _native, _torch
from ._buffers import not_contiguous, require_plain_tensor
from ._errors import error

# DLPack's kDLCUDA and kDLCUDAManaged.
_CUDA_DEVICES = (2, 13)
_DEFAULT_STREAM = 0


def is_on_gpu(data: Any) -> bool:
    torch = sys.modules.get("torch")
    if torch and isinstance(data, torch.Tensor):
        return bool(data.is_cuda)
    if hasattr(data, "__dlpack_device__"):
        return data.__dlpack_device__()[0] in _CUDA_DEVICES
    return hasattr(data, "__cuda_array_interface__")


def device_view(data: Any, *, to_register: bool) -> tuple[memoryview, list[int]]:
    """A view that keeps the memory, and that nothing may read; and the streams on which its producer may be at work."""
    torch = sys.modules.get("torch")
    if torch and isinstance(data, torch.Tensor):
        # PyTorch's DLPack refuses gradients, and a tensor that is not on the current device.
        require_plain_tensor(data, torch, to_register)
        kept = data.detach()
        view = _native.view_at(data.data_ptr(), data.numel() * data.element_size(), kept, False)
        if to_register:
            _torch.hold_on_gpu(kept, view.obj, torch)
        return view, []
    interface: dict[str, Any] = {}
    with suppress(AttributeError, RuntimeError, TypeError):  # JAX has none for bfloat16.
        interface = data.__cuda_array_interface__
    readonly = interface["data"][1] if interface else type(data).__module__.startswith("jax")
    if not hasattr(data, "__dlpack__"):
        return _view_by_interface(data, interface, to_register), [interface.get("stream") or _DEFAULT_STREAM]
    # Given no stream, the producer has the default one wait for its work.
    exported = _native.view_of_tensor(data)
    if exported is None:
        raise not_contiguous(data, to_register, "a contiguous copy", None)
    return exported.toreadonly() if readonly else exported, [_DEFAULT_STREAM]


def _view_by_interface(data: object, interface: dict[str, Any], to_register: bool) -> memoryview:
    if interface.get("mask") is not None:
        raise error("invalid_argument", f"this {type(data).__name__} has a mask, which its bytes would lose")
    shape, item = interface["shape"], int(interface["typestr"][2:].partition("[")[0])
    for axis, stride in enumerate(interface.get("strides") or ()):
        if shape[axis] > 1 and stride != item * math.prod(shape[axis + 1 :]) and 0 not in shape:
            raise not_contiguous(data, to_register, "a contiguous copy", None)
    address, readonly = interface["data"]
    return _native.view_at(address, math.prod(shape) * item, data, readonly)


def current_streams(gpu: int) -> list[int]:
    """Those of the libraries in use, which keep one for each thread. Asking starts none that has not started."""
    streams = set()
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        streams.add(torch.cuda.current_stream(gpu).cuda_stream)
    if cupy := sys.modules.get("cupy"):
        streams.add(cupy.cuda.get_current_stream(gpu).ptr)
    return list(streams or {_DEFAULT_STREAM})
