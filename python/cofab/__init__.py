"""asyncio on cofab: messages, remote memory and RPC over RDMA, TCP and shared memory.

Start with `Runtime`. `cofab.sync` has the same classes for programs without an event loop. Only cofab makes a Call,
Listener, Reader, Region or Session: their constructors are not API.
"""

from . import _native
from ._client import Caller, Channel, Client, Loan, Reader
from ._errors import (
    AccessDenied,
    Closed,
    Error,
    Failure,
    HandlerError,
    InvalidArgument,
    OutOfRange,
    PeerClosed,
    PeerLost,
    Refused,
    TimedOut,
)
from ._memory import Region, RemoteRegion
from ._mesh import Mesh, MeshEvent
from ._offload import offload
from ._pool import Pool
from ._runtime import Runtime
from ._server import Call, Server
from ._session import Listener, Session

__version__: str = _native.version

__all__ = [
    "AccessDenied",
    "Call",
    "Caller",
    "Channel",
    "Client",
    "Closed",
    "Error",
    "Failure",
    "HandlerError",
    "InvalidArgument",
    "Listener",
    "Loan",
    "Mesh",
    "MeshEvent",
    "OutOfRange",
    "PeerClosed",
    "PeerLost",
    "Pool",
    "Reader",
    "Refused",
    "Region",
    "RemoteRegion",
    "Runtime",
    "Server",
    "Session",
    "TimedOut",
    "offload",
]

# Tracebacks and pickles then give the public names.
for _name in __all__:
    globals()[_name].__module__ = __name__
