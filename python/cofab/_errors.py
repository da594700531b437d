"""cofab's exceptions. Each is also the built-in one that a socket would raise."""

from typing import Any


class Error(Exception):
    """The base of cofab's exceptions.

    `code` is the name of a C++ `cofab::errc`, such as "peer_lost", or else "eof" or "operation_aborted". Where there is
    a matching one, `errno` is set.
    """

    code: str
    errno: Any  # An int or None; OSError is declared in both ways.

    def __init__(self, message: str, code: str = "", errno: int | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.errno = errno

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (*self.args, self.code, self.errno), self.__dict__


class TimedOut(Error, TimeoutError):
    """One of cofab's own limits ran out, such as `connect_timeout` or a call's `timeout`."""


class PeerClosed(Error, EOFError, BrokenPipeError):
    """The peer closed in good order, and all that it sent has been read."""


class PeerLost(Error, ConnectionResetError):
    """The peer, or a member of the mesh, died, aborted, fell silent or broke the protocol."""


class Closed(Error, ConnectionAbortedError):
    """The object, or its runtime, was closed on this side."""


class Refused(Error, ConnectionRefusedError):
    """Nothing listens there, or what does is busy, draining or not compatible."""


class AccessDenied(Error, PermissionError):
    """The region does not allow that, or has been revoked; or the two ends' secrets differ."""


class InvalidArgument(Error, ValueError):
    """An argument or an option cannot be used."""


class OutOfRange(InvalidArgument, IndexError):
    """A slice or a transfer does not fit its region, or there is no such lane, rank or piece."""


class Failure(Error, OSError):
    """Any other failure, such as a port that is taken or a limit that is reached."""


class HandlerError(Error, RuntimeError):
    """What a caller gets when a handler raised. A handler raises it to give its caller a `number`.

    `text` is that of the handler's HandlerError, or for any other exception a reference to the server's log. It comes
    from the peer, so `str()` quotes it. If the handler raised an OSError, `errno` is that one's.
    """

    def __init__(self, text: str, number: int | None = None) -> None:
        if number is not None and not -(2**31) <= number < 2**31:
            raise InvalidArgument(f"a handler's number must fit 32 bits, and {number} does not", "invalid_argument")
        super().__init__(f"the handler failed: {text!r}", "call_failed")
        self.text = text
        self.number = number

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.text, self.number), self.__dict__


# In the order of cofab::errc, which starts at 1. The last two are -2 and -1.
CODES: dict[str, type[Error]] = {
    "": Failure,
    "timed_out": TimedOut,
    "peer_lost": PeerLost,
    "closed": Closed,
    "connection_refused": Refused,
    "unreachable": Failure,
    "host_not_found": Failure,
    "invalid_address": InvalidArgument,
    "address_in_use": Failure,
    "address_not_available": Failure,
    "invalid_option": InvalidArgument,
    "invalid_argument": InvalidArgument,
    "provider_unavailable": Failure,
    "io_uring_unavailable": Failure,
    "null_handle": InvalidArgument,
    "message_too_large": InvalidArgument,
    "out_of_range": OutOfRange,
    "misaligned": InvalidArgument,
    "access_denied": AccessDenied,
    "foreign_region": InvalidArgument,
    "invalid_descriptor": InvalidArgument,
    "registration_failed": Failure,
    "limit_reached": Failure,
    "out_of_resources": Failure,
    "peer_busy": Refused,
    "not_admitted": AccessDenied,
    "incompatible_peer": Refused,
    "protocol_violation": PeerLost,
    "not_supported": Failure,
    "fabric_failure": Failure,
    "unknown_method": Failure,
    "call_failed": Failure,
    "invalid_encoding": InvalidArgument,
    "server_draining": Refused,
    "member_lost": PeerLost,
    "invalid_host_file": InvalidArgument,
    "outcome_unknown": Failure,
    "process_changed": Failure,
    "deadlock": Failure,
    "lane_in_use": InvalidArgument,
    "gpu_failure": Failure,
    "stream_capturing": Failure,
    "bytes_on_gpu": InvalidArgument,
    "wrong_thread": Failure,
    "operation_aborted": Closed,
    "eof": PeerClosed,
}
_NAMES = tuple(CODES)


def error(code: str, message: str, errno: int | None = None) -> Error:
    return CODES[code](message, code, errno)


def native_error(number: int, errno: int, message: str) -> Error:
    return error(_NAMES[number] if number < len(_NAMES) - 2 else "", message, errno or None)


def handler_error(text: str, number: int | None, errno: int) -> Error:
    made = HandlerError(text, number)
    made.errno = errno or None
    return made
