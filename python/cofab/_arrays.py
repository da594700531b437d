"""What moving a tree needs of NumPy and PyTorch. Neither is imported until a tree has one of its arrays."""

from __future__ import annotations

import importlib
import math
import re
import sys
from contextlib import nullcontext
from typing import Any, NamedTuple, TypeAlias

Array: TypeAlias = Any

_NUMPY_DTYPE = re.compile(
    r"(bool|u?int|b?float|complex)[a-z0-9_]{0,20}|[<>|][biufcmMSU][0-9]{1,9}(\[[0-9a-zA-Z]{1,12}\])?"
)
_HUGE_PAGES_FROM = 4 << 20
_ALIGNMENT = 64


class Layout(NamedTuple):
    library: str
    dtype: str
    item_size: int
    shape: tuple[int, ...]
    on_gpu: bool

    @property
    def size(self) -> int:
        return self.item_size * math.prod(self.shape)

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def _is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and isinstance(value, torch.Tensor))


def is_array(value: object) -> bool:
    numpy = sys.modules.get("numpy")
    return _is_torch(value) or bool(numpy and isinstance(value, numpy.ndarray))


def name_of_dtype(dtype: Any) -> str:
    """NumPy's and PyTorch's names agree where both have the type. Raises ValueError if its bytes are not its values."""
    is_extension = dtype.kind in "Vf" and dtype.type.__module__ == "ml_dtypes"
    name: str = dtype.name if is_extension or (dtype.isnative and dtype.kind in "biufc") else dtype.str
    if not _NUMPY_DTYPE.fullmatch(name):
        raise ValueError(f"has the dtype {dtype}, which holds objects or fields: send arrays of plain values")
    return name


def numpy_dtype(name: str) -> Any:
    """For a name from a peer. Raises ValueError."""
    numpy = importlib.import_module("numpy")
    if _NUMPY_DTYPE.fullmatch(name):
        try:
            return numpy.dtype(name)
        except TypeError:
            pass
    raise ValueError(f"has the dtype {name!r}, which NumPy lacks here: for bfloat16 and float8, import ml_dtypes")


def layout_of(array: Array) -> Layout:
    """Raises ValueError, with the rest of a sentence about the array, if its memory does not hold its values."""
    if not _is_torch(array):
        if hasattr(array, "mask"):
            raise ValueError("is a masked array: send its data and its mask")
        return Layout("numpy", name_of_dtype(array.dtype), array.itemsize, array.shape, False)
    torch = sys.modules["torch"]
    if array.layout != torch.strided or array.is_quantized or array.is_nested:
        raise ValueError("is a sparse, quantized or nested tensor: send its dense parts")
    if type(array).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise ValueError(f"is a {type(array).__name__}, which has no memory of its own: send the tensors that it holds")
    if array.device.type not in ("cpu", "cuda"):
        raise ValueError(f"is on the device {array.device}, and only the CPU and CUDA are supported")
    return Layout(
        "torch", str(array.dtype).removeprefix("torch."), array.element_size(), (*array.shape,), array.is_cuda
    )


def identity_of(array: Array) -> object:
    """Equal for arrays that are the same view of the same memory."""
    if _is_torch(array):
        place = array.data_ptr(), array.device, array.stride(), array.is_conj(), array.is_neg()
    else:
        place = array.__array_interface__["data"][0], None, array.strides, False, False
    return place, array.dtype, (*array.shape,)


def require_writable(array: Array) -> None:
    strides = array.stride() if _is_torch(array) else array.strides
    if (
        any(step == 0 and length > 1 for step, length in zip(strides, array.shape, strict=True))
        and 0 not in array.shape
    ):
        raise ValueError("is expanded, so its elements share memory")
    if not _is_torch(array) and not array.flags.writeable:
        raise ValueError("is read-only")


def is_dense(array: Array) -> bool:
    """Whether its memory holds its values in their order."""
    if _is_torch(array):
        return bool(array.is_contiguous()) and not array.is_conj() and not array.is_neg()
    return bool(array.flags.c_contiguous)


def bytes_of(array: Array) -> Array:
    """Its values as one dimension of bytes, on its device. That is a copy unless it is dense."""
    if _is_torch(array):
        dense = array.detach().resolve_conj().resolve_neg().contiguous()
        return dense.as_strided((dense.numel(),), (1,)).view(sys.modules["torch"].uint8)
    numpy = sys.modules["numpy"]
    return numpy.ascontiguousarray(array).reshape(-1).view(numpy.uint8)


def host_bytes(size: int) -> Array:
    return importlib.import_module("numpy").empty(size, "u1")


def over(message: memoryview) -> Array:
    return importlib.import_module("numpy").frombuffer(message, "u1")


def joined(pieces: list[Array], on_gpu: bool) -> Array:
    if on_gpu:
        return sys.modules["torch"].cat([piece.to(pieces[0].device) for piece in pieces])
    numpy = importlib.import_module("numpy")
    # Unlike `Tensor.numpy`, this leaves a tensor resizable.
    return numpy.concatenate([numpy.from_dlpack(piece) if _is_torch(piece) else piece for piece in pieces])


def beside(source: Array, target: Array) -> Array:
    """The bytes of `source`, in the library and on the device of `target`."""
    if _is_torch(target):
        return sys.modules["torch"].as_tensor(source, device=target.device)
    return sys.modules["numpy"].from_dlpack(source.cpu()) if _is_torch(source) else source


def _writing(target: Array) -> Any:
    return sys.modules["torch"].inference_mode() if _is_torch(target) else nullcontext()


def assign(target: Array, values: Array) -> None:
    with _writing(target):
        target[...] = values


def note_change(array: Array) -> None:
    """Has autograd refuse a gradient that would need the old values."""
    if _is_torch(array) and not array.is_inference():
        sys.modules["torch"].autograd.graph.increment_version(array)


def dense_like(array: Array) -> Array:
    if _is_torch(array):
        return sys.modules["torch"].empty(array.shape, dtype=array.dtype, device=array.device)
    return sys.modules["numpy"].empty(array.shape, array.dtype)


def allocate(layout: Layout, device: Any) -> Array:
    """For a layout from a peer. Raises ValueError."""
    try:
        library = importlib.import_module(layout.library)
    except ImportError as failure:
        raise ValueError(f"needs {layout.library}, which is not installed here") from failure
    dtype = numpy_dtype(layout.dtype) if layout.library == "numpy" else vars(library).get(layout.dtype)
    if layout.library == "torch" and (not isinstance(dtype, library.dtype) or layout.dtype.startswith("q")):
        raise ValueError(f"has the dtype {layout.dtype!r}, which PyTorch lacks here")
    if dtype.itemsize != layout.item_size:
        raise ValueError(f"has items of {layout.item_size} bytes, which {layout.dtype} has not here")
    try:
        return (
            library.empty(layout.shape, dtype) if layout.library == "numpy" else _tensor(library, layout, dtype, device)
        )
    except (RuntimeError, MemoryError) as failure:
        raise ValueError(f"could not be allocated: {failure}") from failure


def _tensor(torch: Any, layout: Layout, dtype: Any, device: Any) -> Array:
    if device is None and layout.on_gpu and not torch.cuda.is_available():
        raise ValueError('comes from a GPU, and there is none here: pass device="cpu"')
    where = torch.device(("cuda" if layout.on_gpu else "cpu") if device is None else device)
    if where.type not in ("cpu", "cuda"):
        raise ValueError(f"cannot land on the device {where}, as only the CPU and CUDA are supported")
    if where.type != "cpu" or layout.size < _HUGE_PAGES_FROM:
        return torch.empty(layout.shape, dtype=dtype, device=where)
    # NumPy asks for huge pages. Faulting small ones in would take longer than the transfer.
    room = host_bytes(layout.size + _ALIGNMENT)
    start = -room.ctypes.data % _ALIGNMENT
    return torch.from_numpy(room[start : start + layout.size]).view(dtype).view(layout.shape)
