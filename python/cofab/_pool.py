"""Blocks of registered memory, handed out one at a time."""

from . import _native
from ._arguments import Access, expect, gpu_number, rights, unsigned
from ._memory import Region
from ._operations import perform, perform_now
from ._runtime import Runtime


class Pool:
    """`count` blocks of `block_size` bytes under one registration, in the host's memory or that of `gpu`.

    A block is a `Region`. It goes back when it and its slices and views are gone, or released. What its `remote` named
    is then out of reach, and a pool that peers may read clears it.
    """

    def __init__(
        self, runtime: Runtime, block_size: int, count: int, *, access: Access = "local", gpu: int | None = None
    ) -> None:
        owner = expect(runtime, Runtime, "runtime")._handle
        sizes = unsigned(block_size, "block_size"), unsigned(count, "count")
        self._handle = perform_now(
            _native.make_pool(owner, *sizes, rights(access), -1 if gpu is None else gpu_number(gpu))
        )

    async def acquire(self) -> Region:
        """Takes a block, and waits in turn if all are out. Cancelling loses no block.

        Hold the block in `with`, since an exception's traceback can otherwise keep it from the pool for long.
        """
        return Region(await perform(_native.acquire(self._handle)), self._handle, is_block=True)

    def available(self) -> int:
        """How many blocks are free."""
        return perform_now(_native.available(self._handle))

    def memory(self) -> Region:
        """The region that the blocks are slices of. Revoking it revokes them all."""
        return Region(perform_now(_native.pool_memory(self._handle)), self._handle)
