"""Registered memory, and its name for peers."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, Self

from . import _native
from ._arguments import Access, expect, rights, unsigned
from ._buffers import Data, view_of
from ._errors import Closed, Error, error
from ._gpu import current_streams, device_view, is_on_gpu
from ._operations import finish, perform, perform_now, watch_running_loop


def _bounds(part: slice, size: int) -> tuple[int, int]:
    """The offset and length of a slice. One that does not fit is refused, where a list would cut it short."""
    if not isinstance(part, slice):
        raise TypeError(f"a region takes a slice of bytes, and got {type(part).__name__}: index a memoryview of it")
    start, stop, step = part.indices(size)
    if step != 1:
        raise error("invalid_argument", "a slice of a region cannot have a step")
    if stop < start or any(bound is not None and not -size <= bound <= size for bound in (part.start, part.stop)):
        raise error("out_of_range", f"[{part.start}:{part.stop}] does not fit a region of {size} bytes")
    return start, stop - start


class RemoteRegion:
    """Names memory of another runtime, from `Region.remote`. It can be sliced and pickled.

    To send one, send `bytes(remote)`. The peer makes `RemoteRegion(message)` from that, and C++ uses `decode`. Any
    admitted peer that holds it reaches the whole registration, however it was sliced.
    """

    def __init__(self, encoded: Data) -> None:
        self._native = _native.decode_remote(view_of(encoded))

    @classmethod
    def _of(cls, native: _native.RemoteRegion) -> RemoteRegion:
        made = cls.__new__(cls)
        made._native = native
        return made

    def __len__(self) -> int:
        return self._native.size()

    def __getitem__(self, part: slice) -> RemoteRegion:
        return self._of(self._native.slice(*_bounds(part, len(self))))

    def __bytes__(self) -> bytes:
        return self._native.encode()

    def __reduce__(self) -> tuple[Callable[[bytes], RemoteRegion], tuple[bytes]]:
        return RemoteRegion, (bytes(self),)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RemoteRegion) and bytes(self) == bytes(other)

    def __hash__(self) -> int:
        return hash(bytes(self))

    def __repr__(self) -> str:
        return f"<cofab.RemoteRegion of {len(self)} bytes>"


class Region(_native.Region):
    """Memory that the fabric can use, from `Runtime.register`, `Runtime.allocate` or a `Pool`.

    It is a buffer of bytes, so `memoryview` and `numpy.frombuffer` see it without a copy. `region[a:b]` is a region
    too, and counts in bytes. When the last region, slice and view are gone, no peer reaches the memory any more. `with`
    calls `release` at its end. `async with` awaits `revoke` before that, which ends access through slices too, and
    spares the peers' other transfers a reconnection. A slice takes only `with`.

    A region on a GPU is no buffer. It has `__cuda_array_interface__`, which `torch.as_tensor` and `cupy.asarray` take.
    Each operation on it first waits for the current stream of PyTorch or CuPy, or else for the default stream.
    """

    __slots__ = ("_is_block", "_is_slice", "_runtime", "_streams")

    def __init__(
        self,
        native: _native.Region,
        runtime: _native.Handle,
        *,
        is_block: bool = False,
        is_slice: bool = False,
        streams: tuple[object, ...] = (),
    ) -> None:
        self._is_block = is_block
        super().__init__(native)
        self._streams = streams  # Kept, so that they are not destroyed.
        self._is_slice = is_slice
        self._runtime = runtime

    def __len__(self) -> int:
        return self._size()

    def __getitem__(self, part: slice) -> Self:
        return self._part(self._slice(*_bounds(part, self._size())), self._streams)

    def _part(self, native: _native.Region, streams: tuple[object, ...]) -> Self:
        return type(self)(native, self._runtime, is_slice=True, streams=streams)

    @property
    def gpu(self) -> int | None:
        """The number of the GPU whose memory this is; None for the host's."""
        return self._gpu()

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self._gpu() is None:
            raise AttributeError("this region is in host memory")
        return {"shape": (len(self),), "typestr": "|u1", "data": self._address(), "version": 3}

    def after(self, stream: Any) -> Self:
        """The same GPU memory, on which each operation also waits for this stream: PyTorch's, CuPy's or a handle."""
        handle = unsigned(getattr(stream, "cuda_stream", getattr(stream, "ptr", stream)), "a stream's handle")
        return self._part(self._after(handle), (*self._streams, stream))

    async def ready(self) -> None:
        """Waits as an operation on this region would. Peers do not wait for your streams, so use this before you tell
        one that the memory is ready.
        """
        await perform(_native.wait_ready(self._runtime, local(self, "region")))

    def remote(self) -> RemoteRegion:
        """The name by which peers reach this memory. A region with access "local" has none."""
        return RemoteRegion._of(self._remote())

    async def revoke(self) -> None:
        """Ends all remote access, in flight or later. The region stays usable locally. A slice cannot be revoked.

        Even if this is cancelled, it has taken effect by the time it raises.
        """
        try:
            await perform(_native.revoke(self._runtime, self))
        except Closed:
            await finish(_native.close_runtime(self._runtime))  # A closing runtime ends all access as it stops.

    def release(self) -> None:
        """Lets go of this reference now, as deleting it would. Slices and memoryviews keep their own.

        `torch.frombuffer` keeps no view of what it is given, so give it `memoryview(region)`.
        """
        if self._is_block:  # On a GPU it goes back only after the work that the current stream holds now.
            with suppress(Error):  # It has been released already, or its GPU takes no more work.
                if (gpu := self._gpu()) is not None:
                    self._return_after(current_streams(gpu))
        self._release()

    def __del__(self) -> None:
        if getattr(self, "_is_block", False) and not sys.is_finalizing():
            self.release()

    def __enter__(self) -> Region:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    async def __aenter__(self) -> Region:
        if self._is_slice:
            raise error("invalid_argument", "a slice cannot be revoked: use `with`, not `async with`")
        return self

    async def __aexit__(self, *exception: object) -> None:
        try:
            await self.revoke()
        finally:
            self.release()

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a Region cannot be pickled: pickle its remote()")

    def __repr__(self) -> str:
        try:
            return f"<cofab.Region of {len(self)} bytes{'' if self.gpu is None else f' on GPU {self.gpu}'}>"
        except (ValueError, OSError):
            return "<cofab.Region, released>"


def checked(region: Region, name: str) -> Region:
    if not isinstance(region, Region):
        remedy = "the source comes first" if isinstance(region, RemoteRegion) else "use Runtime.register"
        raise TypeError(f"{name} must be a Region, and got {type(region).__name__}: {remedy}")
    return region


def local(region: Region, name: str) -> _native.Region:
    """The region, for an operation that starts now."""
    gpu = checked(region, name)._gpu()
    return region if gpu is None else region._after_queued(current_streams(gpu))


def all_local(regions: Iterable[Region], name: str) -> list[_native.Region]:
    return [local(each, name) for each in regions]


def register(on: _native.Handle, memory: Data, access: Access | None, *, briefly: bool = False) -> Region:
    """With no `access`, peers may do what the memory allows. `briefly` is for one operation, which nothing outlasts."""
    return register_all(on, [memory], access, briefly=briefly)[0]


def register_all(on: _native.Handle, memories: list[Data], access: Access | None, *, briefly: bool) -> list[Region]:
    """As `register`, in one trip to the native thread."""
    found = [
        device_view(each, to_register=not briefly) if is_on_gpu(each) else (view_of(each, to_register=True), [])
        for each in memories
    ]
    views = [view for view, _ in found]
    readonly = [type(each).__name__ for each, view in zip(memories, views, strict=True) if view.readonly]
    if readonly and access in ("remote_write", "remote_read_write"):
        raise error("access_denied", f'this {readonly[0]} is read-only, so peers cannot write it: use "remote_read"')
    allowed = rights(access or ("remote_read" if readonly else "remote_read_write"))
    watch_running_loop()
    natives = perform_now(_native.register(on, views, allowed, briefly))
    return [
        _after_its_streams(Region(native, on), memory, streams, briefly)
        for native, memory, (_, streams) in zip(natives, memories, found, strict=True)
    ]


def _after_its_streams(made: Region, memory: Data, streams: list[int], briefly: bool) -> Region:
    on = made._runtime
    gpu = made._gpu()
    if gpu is None:
        if is_on_gpu(memory) and len(made):
            raise error("not_supported", f"CUDA's driver does not know this {type(memory).__name__}'s memory")
        return made
    ordered = made._after_queued(streams + current_streams(gpu))
    if briefly:
        return Region(ordered, on)
    perform_now(_native.wait_ready(on, ordered))
    return Region(made._after(streams[0]), on) if any(streams) else made


def remote_of(region: RemoteRegion, name: str) -> _native.RemoteRegion:
    return expect(region, RemoteRegion, name)._native
