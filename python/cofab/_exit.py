"""Delivers what was sent when a `multiprocessing` child ends. A forked one leaves by `os._exit`, which runs no hook."""

import functools
import os
import sys
import threading
from collections.abc import Callable

from . import _native
from ._operations import forward_log


def deliver_when_a_child_ends() -> None:
    if "multiprocessing.util" in sys.modules:
        _watch_process(os.getpid())


@functools.cache
def _watch_process(process: int) -> None:
    import multiprocessing.util

    def watch(_: Callable[[], None] | None = None) -> None:
        spawned = multiprocessing.get_start_method(allow_none=True) == "spawn"
        if os.getpid() == process and multiprocessing.parent_process() and not spawned:
            multiprocessing.util.Finalize(None, _start_closer, exitpriority=0)

    watch()
    # A fork server's child imports the main module before it knows that it is a child.
    multiprocessing.util.register_after_fork(_start_closer, watch)


def _start_closer() -> None:
    """A child runs its finalizers first, and then waits for its threads, which may still send."""
    threading.Thread(target=_close_when_alone, name="cofab exit", daemon=False).start()


def _close_when_alone() -> None:
    while others := [each for each in threading.enumerate() if _holds_up_exit(each)]:
        others[0].join()
    lost = _native.close_all()
    forward_log()
    if lost:
        try:
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            os._exit(1)


def _holds_up_exit(thread: threading.Thread) -> bool:
    return not thread.daemon and thread is not threading.current_thread() and thread.is_alive()
