"""The runtime, and its options."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Iterable
from contextlib import suppress
from typing import Literal, NoReturn, TypeAlias, get_args

from . import _native
from ._arguments import Access, choice, duration, expect, gpu_number, names, rights, unsigned
from ._buffers import Data, view_of
from ._errors import Error
from ._exit import deliver_when_a_child_ends
from ._memory import Region, register
from ._operations import finish, forward_log, perform, perform_now, watch_running_loop
from ._session import Listener, Session

Endpoints: TypeAlias = Literal["connected", "connectionless", "scalable", "scalable_shared_receive"]
EventLoop: TypeAlias = Literal["io_uring", "epoll"]


class Runtime:
    """Opens the NICs, and runs their sessions on a native thread that never takes the GIL.

    The options are those of C++'s `cofab::options`, with times in seconds. One that is not given is read from `COFAB_`
    and its name in capitals. `event_loop` defaults to epoll. Unless `spin` is given, the native thread never spins:
    only an event loop does, for a moment, while one of its tasks waits for an answer.

    Use it in `async with`, or await `close`. It belongs to no one event loop.
    """

    _for_blocking_calls = False

    def __init__(
        self,
        *,
        provider: str | None = None,
        nics: Iterable[str] | None = None,
        endpoints: Endpoints | None = None,
        spin: float | None = None,
        connect_timeout: float | None = None,
        peer_timeout: float | None = None,
        cancel_grace: float | None = None,
        max_message_size: int | None = None,
        max_sessions: int | None = None,
        max_handshakes: int | None = None,
        max_pinned_bytes: int | None = None,
        max_received_bytes: int | None = None,
        secret: str | bytes | None = None,
        trust_network: bool | None = None,
        native_atomics: bool | None = None,
        same_host: bool | None = None,
        max_rails: int | None = None,
        traffic_class: int | None = None,
        auth_key: bytes | None = None,
        event_loop: EventLoop | None = None,
        max_staging_bytes: int | None = None,
        gpu_direct: bool | None = None,
    ) -> None:
        if event_loop is None and not os.environ.get("COFAB_EVENT_LOOP"):
            event_loop = "epoll"  # Only there can a waiting thread run the loop itself.
        only_waiters_spin = not self._for_blocking_calls and spin is None and not os.environ.get("COFAB_SPIN")
        options = _native.Options()
        times = {
            "spin": spin,
            "connect_timeout": connect_timeout,
            "peer_timeout": peer_timeout,
            "cancel_grace": cancel_grace,
        }
        counts = {
            "max_message_size": max_message_size,
            "max_sessions": max_sessions,
            "max_handshakes": max_handshakes,
            "max_pinned_bytes": max_pinned_bytes,
            "max_received_bytes": max_received_bytes,
            "max_rails": max_rails,
            "traffic_class": traffic_class,
            "max_staging_bytes": max_staging_bytes,
        }
        switches = {
            "trust_network": trust_network,
            "native_atomics": native_atomics,
            "same_host": same_host,
            "gpu_direct": gpu_direct,
        }
        for name, seconds in times.items():
            if seconds is not None:
                setattr(options, name, duration(seconds, name))
        for name, count in counts.items():
            if count is not None:
                setattr(options, name, unsigned(count, name))
        for name, switch in switches.items():
            if switch is not None:
                setattr(options, name, expect(switch, bool, name))
        if provider is not None:
            options.provider = expect(provider, str, "provider")
        if nics is not None:
            options.nics = names(nics, "nics")
        if endpoints is not None:
            options.set_endpoints(choice(endpoints, "endpoints", get_args(Endpoints)))
        if event_loop is not None:
            options.set_event_loop(choice(event_loop, "event_loop", get_args(EventLoop)))
        if secret is not None:
            options.set_secret(secret.encode() if isinstance(secret, str) else bytes(view_of(secret)))
        if auth_key is not None:
            options.set_auth_key(bytes(view_of(auth_key)))

        # `logging` does the filtering, unless COFAB_LOG has done it first.
        _native.capture_log(not os.environ.get("COFAB_LOG"))
        watch_running_loop()
        deliver_when_a_child_ends()
        launched = _native.launch(self._for_blocking_calls)
        try:
            perform_now(_native.open_runtime(launched, options, only_waiters_spin))
            self._handle = launched
        finally:
            del launched  # A traceback must not keep the thread.

    def listen(self, address: str, *, reuse_port: bool = False) -> Listener:
        """Listens on "host:port" or "[v6]:port". Port 0 picks one; "0.0.0.0" and "[::]" are the wildcards.

        With `reuse_port`, processes of this user that all ask for it share the port, and the kernel spreads clients
        over them. That raises on an RDMA device, which cannot do it.
        """
        listening = _native.listen(
            self._handle, expect(address, str, "address"), expect(reuse_port, bool, "reuse_port")
        )
        return Listener(perform_now(listening))

    async def connect(self, address: str) -> Session:
        """Resolves "host:port", connects and shakes hands, all within `connect_timeout`."""
        return Session(await perform(_native.connect(self._handle, expect(address, str, "address"))))

    def allocate(self, size: int, *, access: Access = "local") -> Region:
        """`size` bytes of zeroed, page-aligned memory, registered with every NIC. `access` is what peers may do."""
        made = perform_now(_native.allocate(self._handle, unsigned(size, "size"), rights(access)))
        return Region(made, self._handle)

    def allocate_on(self, gpu: int, size: int, *, access: Access = "local") -> Region:
        """`size` bytes of zeroed memory on that GPU, as CUDA numbers them."""
        made = _native.allocate_on(self._handle, gpu_number(gpu), unsigned(size, "size"), rights(access))
        return Region(perform_now(made), self._handle)

    def register(self, memory: Data, *, access: Access = "local") -> Region:
        """Registers a contiguous buffer, array or tensor in place. `access` is what peers may do.

        The object stays alive, and refuses to be resized or moved, for as long as the fabric can reach it. Registering
        is slow, so register a few large arrays and slice the regions. With memory on a GPU, it also waits for the
        current stream.

        To refuse a tensor's `share_memory_`, cofab wraps the two methods of `torch.UntypedStorage` that move a storage.
        A tensor that has been registered stays unresizable, as after `Tensor.numpy`. On a GPU cofab wraps `resize_`
        instead, which does not stop an `out=` argument from growing it.
        """
        rights(access)  # Which refuses None too.
        return register(self._handle, memory, access)

    def stats(self) -> dict[str, int]:
        """The counters of C++'s `runtime_stats`, by name."""
        return perform_now(_native.runtime_stats(self._handle))

    async def close(self) -> None:
        """Ends pending operations with Closed, delivers what was sent, and stops the thread.

        It waits while the peers make progress, or until it is cancelled. If messages are lost whose sender has not been
        told, it raises the cause with their count. Either way, afterwards no peer reaches any memory.
        """
        try:
            await finish(_native.close_runtime(self._handle))
        except asyncio.CancelledError:
            with suppress(Error):  # It has been logged.
                _native.raise_loss(self._handle)
            raise
        else:
            _native.raise_loss(self._handle)
        finally:
            _native.take_returned()
            forward_log()

    def __enter__(self) -> NoReturn:
        raise TypeError("a cofab.Runtime takes `async with`: for blocking calls, use cofab.sync.Runtime")

    def __exit__(self, *exception: object) -> None: ...

    async def __aenter__(self) -> Runtime:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *details: object) -> None:
        try:
            await self.close()
        except Error:
            if kind is None:  # Otherwise the log has the loss, and the block's own exception goes on.
                raise
