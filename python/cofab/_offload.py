"""Blocking work, from a coroutine."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import suppress
from contextvars import copy_context
from typing import Any, TypeVar, cast

T = TypeVar("T")


async def offload(function: Callable[..., T], *arguments: Any, executor: Executor | None = None) -> T:
    """Calls a function on a thread of `executor`, by default the event loop's own, and gives its result.

    If this is cancelled in the queue, as when its call's timeout passes, the function never starts. Once it has, it is
    waited for, which `asyncio.to_thread` does not do. So what it uses is not reused under it, and its handler keeps its
    place among `max_handlers`.
    """
    first_claim = threading.Lock()

    def run_unless_withdrawn() -> T | None:
        return function(*arguments) if first_claim.acquire(blocking=False) else None

    context = copy_context()
    work = asyncio.get_running_loop().run_in_executor(executor, lambda: context.run(run_unless_withdrawn))
    try:
        await asyncio.wait([work])
    except asyncio.CancelledError:
        if first_claim.acquire(blocking=False):
            work.cancel()
        while not work.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([work])
        raise
    return cast(T, work.result())
