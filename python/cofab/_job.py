"""A transfer that goes on in the background."""

from __future__ import annotations

from typing import Self

from . import _native
from ._arguments import seconds_of
from ._errors import error
from ._operations import block, finish


class Job:
    """A transfer under way, from `start_write`, `start_read` or their batches. Any thread may poll or cancel it.

    Whenever one of its methods raises, the transfer has ended and its memory is released. One that is dropped goes on.
    `with` waits for it at its end, or cancels it if an exception ends the block.
    """

    __slots__ = ("_has_ended", "_is_cancelled", "_is_told", "_operation")

    def __init__(self, operation: _native.Operation[None]) -> None:
        self._operation = operation
        self._has_ended = operation.done
        self._is_cancelled = self._is_told = False
        operation.start()

    def done(self, within: float = 0) -> bool:
        """Whether it has succeeded, now or `within` that many seconds. If it has failed, this raises the cause."""
        if within:
            try:
                self._operation.wait(seconds_of(within))
            except BaseException:
                self.cancel()
                raise
        if not self._has_ended():
            return False
        if self._operation.succeeded():
            return True
        self._is_told = True
        if self._is_cancelled:
            raise error("operation_aborted", "this transfer was cancelled, by `cancel`, a timeout or an interrupt")
        self._operation.result()
        raise AssertionError("an operation that did not succeed has a failure")

    def wait(self, timeout: float | None = None) -> None:
        """Waits until it has succeeded. As with every wait, a timeout or Ctrl-C cancels it; `done(within)` does not."""
        if not self._has_ended():
            try:
                block(self._wait(), timeout)
            except BaseException:
                self._is_cancelled = True
                self._operation.stop()
                raise
        self.done()

    async def _wait(self) -> None:
        await finish(self._operation)

    def cancel(self) -> None:
        """Stops it, perhaps partly applied, and returns once its memory is released. That can take `cancel_grace`."""
        if not self._has_ended():
            self._is_cancelled = True
            self._operation.stop()
        self._is_told = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind:
            self.cancel()
        elif not self._is_cancelled:
            self.wait()

    def __del__(self) -> None:
        if not (self._is_told or self._is_cancelled):
            self._operation.log_failure()
