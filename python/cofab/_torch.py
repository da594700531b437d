"""Keeps PyTorch from moving a storage that cofab holds.

`share_memory_`, and pickling for another process, copy a storage to shared memory and free the original, whoever has a
view of it. PyTorch has no way to forbid that, so its two methods that do it are wrapped, for held storages only.
"""

import functools
import itertools
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from . import _native

_held: dict[int, int] = {}  # The address of the storage, for each hold.
_holds = itertools.count()


def hold(tensor: Any, holder: object, torch: Any) -> None:
    """Keeps the tensor's storage where it is while `holder` lives."""
    if tensor.numel():
        _guard(torch.UntypedStorage)
        number = next(_holds)
        _held[number] = tensor.data_ptr() - tensor.storage_offset() * tensor.element_size()
        weakref.finalize(holder, _held.pop, number).atexit = False


def hold_on_gpu(tensor: Any, holder: object, torch: Any) -> None:
    """As `hold`. There it is resizing that frees a storage, and no NumPy array can be made to forbid that."""
    _guard_resizing(torch.UntypedStorage, torch.Tensor)
    hold(tensor, holder, torch)


def hold_under(view: memoryview, torch: Any) -> memoryview:
    """A view of the same memory. If that came from `Tensor.numpy`, it holds the tensor's storage."""
    source: Any = view.obj
    while isinstance(source, memoryview) or hasattr(source, "__array_interface__"):
        source = source.obj if isinstance(source, memoryview) else getattr(source, "base", None)
    if not isinstance(source, torch.Tensor):
        return view
    own = _native.own_view(view)  # The array may outlive the view.
    hold(source, own.obj, torch)
    return own


@functools.cache
def _guard(storage_type: type) -> None:
    for name, by_descriptor in (("_share_fd_cpu_", True), ("_share_filename_cpu_", False)):
        setattr(storage_type, name, _guarded(getattr(storage_type, name), by_descriptor))


@functools.cache
def _guard_resizing(storage_type: Any, tensor_type: Any) -> None:
    resize_storage, resize_tensor = storage_type.resize_, tensor_type.resize_

    def refuse_if_held(storage: Any) -> None:
        if storage.data_ptr() in list(_held.values()):
            raise RuntimeError("resizing this tensor could free memory that cofab has registered: release its region")

    @functools.wraps(resize_storage)
    def resize_storage_unless_held(storage: Any, size: int) -> Any:
        refuse_if_held(storage)
        return resize_storage(storage, size)

    @functools.wraps(resize_tensor)
    def resize_tensor_unless_held(tensor: Any, *shape: Any, **options: Any) -> Any:
        with suppress(NotImplementedError):  # It is sparse, or otherwise has no storage.
            if type(tensor) in (tensor_type, sys.modules["torch"].nn.Parameter):
                refuse_if_held(tensor.untyped_storage())
        return resize_tensor(tensor, *shape, **options)

    storage_type.resize_, tensor_type.resize_ = resize_storage_unless_held, resize_tensor_unless_held


def _guarded(share: Callable[..., Any], by_descriptor: bool) -> Callable[..., Any]:
    @functools.wraps(share)
    def share_unless_held(storage: Any, *arguments: Any, **options: Any) -> Any:
        if storage.data_ptr() in list(_held.values()) and not _is_shared(storage, by_descriptor):
            raise RuntimeError(
                "moving this tensor to shared memory would free memory that cofab has registered or is sending: "
                "call share_memory_() before registering it, or share a clone"
            )
        return share(storage, *arguments, **options)

    return share_unless_held


def _is_shared(storage: Any, by_descriptor: bool) -> bool:
    """Whether it is already shared in that way, and so would not move."""
    try:
        storage._get_shared_fd()
    except RuntimeError:
        return not by_descriptor and bool(storage.is_shared())
    return by_descriptor
