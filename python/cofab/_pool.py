"""Blocks of registered memory, handed out one at a time."""

import sys
from contextlib import suppress

from . import _native
from ._arguments import Access, expect, gpu_number, rights, unsigned
from ._errors import Error
from ._gpu import current_streams
from ._memory import Region
from ._operations import perform, perform_now
from ._runtime import Runtime


class GpuBlock(Region):
    """Goes back only after the work that the current stream holds when it is released."""

    __slots__ = ()

    def release(self) -> None:
        if not self._is_slice:
            with suppress(Error):  # It has been released already, or its GPU takes no more work.
                self._return_after(current_streams(self._gpu() or 0))
        super().release()

    def __del__(self) -> None:
        if not sys.is_finalizing():
            self.release()


class Pool:
    """`count` blocks of `block_size` bytes under one registration, in the host's memory or that of `gpu`.

    A block is a `Region`. It goes back when it and its slices and views are gone, or released. What its `remote` named
    is then out of reach, and a pool that peers may read clears it.
    """

    def __init__(
        self, runtime: Runtime, block_size: int, count: int, *, access: Access = "local", gpu: int | None = None
    ) -> None:
        owner = expect(runtime, Runtime, "runtime")._handle
        self._block_type = Region if gpu is None else GpuBlock
        sizes = unsigned(block_size, "block_size"), unsigned(count, "count")
        self._handle = perform_now(
            _native.make_pool(owner, *sizes, rights(access), -1 if gpu is None else gpu_number(gpu))
        )

    async def acquire(self) -> Region:
        """Takes a block, and waits in turn if all are out. Cancelling loses no block."""
        return self._block_type(await perform(_native.acquire(self._handle)), self._handle)

    def available(self) -> int:
        """How many blocks are free."""
        return perform_now(_native.available(self._handle))

    def memory(self) -> Region:
        """The region that the blocks are slices of. Revoking it revokes them all."""
        return Region(perform_now(_native.pool_memory(self._handle)), self._handle)
