"""Loads a plug-in that makes a runtime, and fails if a signal handler or a variable has changed."""

import ctypes
import signal
import subprocess
import sys

LIBC = ctypes.CDLL(None)


def handler_of(number: int) -> bytes:
    action = ctypes.create_string_buffer(256)
    LIBC.sigaction(number, None, action)
    return action.raw[: ctypes.sizeof(ctypes.c_void_p)]


def state() -> tuple[list[bytes], bytes]:
    return [handler_of(number) for number in range(1, signal.SIGSYS + 1)], subprocess.check_output("env")


signal.signal(signal.SIGTERM, lambda _number, _frame: None)
before = state()
ctypes.CDLL(sys.argv[1]).give_up_a_connect(ctypes.CFUNCTYPE(None)(lambda: None))
sys.exit(0 if state() == before else "a signal handler or a variable has changed")
