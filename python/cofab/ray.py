"""cofab as a tensor transport of Ray. Call `register` before `@ray.method(tensor_transport="cofab")` is evaluated.

The actor that made an object exposes its tensors, and each receiver reads them. So a receiver can give up alone, and a
dead actor fails only the transfers that it was part of.
"""

from __future__ import annotations

import functools
import inspect
import os
import secrets
import threading
from collections import defaultdict
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.experimental import (
    CommunicatorMetadata,
    TensorTransportManager,
    TensorTransportMetadata,
    internal_kv,
    register_tensor_transport,
)

from . import _native, sync
from ._arrays import bytes_of
from ._errors import Error, error
from ._memory import register_all
from ._operations import logger
from ._tree import Flattened, parse
from ._tree_parts import WHOLE, Assembly, parts_of

__all__ = ["register"]


@functools.cache
def register() -> None:
    """Makes the transport known to Ray, in this process and in the actors that it creates."""
    later_ray = {}
    if "data_type" in inspect.signature(register_tensor_transport).parameters:
        import torch

        later_ray["data_type"] = torch.Tensor
    with suppress(ValueError):  # In an actor, Ray has registered it already.
        register_tensor_transport("COFAB", ["cpu", "cuda"], Transport, **later_ray)


class _DeviceType(str):
    """Later versions of Ray compare a string, where earlier ones ask a `torch.device` for its type."""

    @property
    def type(self) -> str:
        return str(self)


@dataclass
class _Exposed(TensorTransportMetadata):
    header: bytes = b""
    parts: list[sync.RemoteRegion] = field(default_factory=list)
    addresses: tuple[str, ...] = ()


@dataclass
class _Transfer(CommunicatorMetadata):
    name: str = field(default_factory=secrets.token_hex)


def _secret_of_cluster() -> str | None:
    """The first process to ask makes it, in Ray's own store. One that the user has set goes first."""
    if "COFAB_SECRET" in os.environ or "COFAB_SECRET_FILE" in os.environ:
        return None
    internal_kv._internal_kv_put("secret", secrets.token_hex(), overwrite=False, namespace="cofab")
    return str(internal_kv._internal_kv_get("secret", namespace="cofab").decode())


class _Endpoint:
    """This process's runtime in one cluster, and its sessions."""

    def __init__(self) -> None:
        self.runtime = sync.Runtime(secret=_secret_of_cluster())
        self._server = sync.Server(self.runtime)  # It has no handlers, and only keeps the readers' sessions.
        self._lock = threading.Lock()
        self._sessions: dict[tuple[str, ...], sync.Session] = {}
        self._addresses: tuple[str, ...] = ()

    def addresses(self) -> tuple[str, ...]:
        """An RDMA NIC's comes first, since the one that Ray uses is often on another network."""
        with self._lock:
            if not self._addresses:
                host = ray.util.get_node_ip_address()
                of_ray = f"[{host}]:0" if ":" in host else f"{host}:0"
                listeners: list[sync.Listener] = []
                for address in _native.rdma_addresses():
                    if not listeners and address != of_ray:
                        with suppress(Error):  # The options may rule that NIC out.
                            listeners.append(self.runtime.listen(address))
                listeners.append(self.runtime.listen(of_ray))
                for listener in listeners:
                    self._server.serve(listener)
                self._addresses = tuple(listener.address for listener in listeners)
            return self._addresses

    def session_to(self, addresses: tuple[str, ...]) -> sync.Session:
        with self._lock:
            self._sessions = {key: each for key, each in self._sessions.items() if each.is_open}
            if known := self._sessions.get(addresses):
                return known
        made = self._connect(*addresses)
        with self._lock:
            return self._sessions.setdefault(addresses, made)

    def _connect(self, address: str, *others: str) -> sync.Session:
        try:
            return self.runtime.connect(address)
        except Error as failure:
            if not others:
                cause = f"the actor that holds these tensors, at {address}, has died or cannot be reached: {failure}"
                raise error(failure.code, cause, failure.errno) from None
            logger.warning("trying %s without RDMA, as its RDMA address failed: %s", others[0], failure)
        return self._connect(*others)


class Transport(TensorTransportManager):
    """Ray makes one in each process, and calls it from several threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._endpoints: dict[str, _Endpoint] = {}
        self._exposed: defaultdict[str, ExitStack] = defaultdict(ExitStack)
        self._reads: dict[str, sync.Job | None] = {}  # None is a transfer that was aborted before it began.

    def _endpoint(self) -> _Endpoint:
        """A driver may go on to another cluster, which has another secret."""
        node = ray.get_runtime_context().get_node_id()
        with self._lock:
            if node not in self._endpoints:
                self._endpoints[node] = _Endpoint()
            return self._endpoints[node]

    def tensor_transport_backend(self) -> str:
        return "COFAB"

    @staticmethod
    def is_one_sided() -> bool:
        return True

    @staticmethod
    def can_abort_transport() -> bool:
        return True

    def actor_has_tensor_transport(self, actor: object) -> bool:
        return True

    def get_communicator_metadata(self, src_actor: object, dst_actor: object, backend: object = None) -> _Transfer:
        return _Transfer()

    def extract_tensor_transport_metadata(self, obj_id: str, tensors: list[Any]) -> _Exposed:
        flat, endpoint = Flattened(list(tensors), WHOLE), self._endpoint()
        addresses = endpoint.addresses()
        with ExitStack() as held:
            # Small ones are not packed, or they alone would keep their values when the actor changes the object.
            parts = [
                held.enter_context(endpoint.runtime.register(part, access="remote_read")).remote()
                for part in (bytes_of(array) for array in flat.arrays if array.numel())
            ]
            with self._lock:
                self._exposed[obj_id].push(held.pop_all())
        device = _DeviceType("cuda" if any(layout.on_gpu for layout in flat.layouts) else "cpu") if tensors else None
        return _Exposed([(tensor.shape, tensor.dtype) for tensor in tensors], device, flat.header, parts, addresses)

    def garbage_collect(self, obj_id: str, tensor_transport_meta: object, tensors: object = None) -> None:
        with self._lock:
            held = self._exposed.pop(obj_id, ExitStack())
        held.close()

    def recv_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: _Exposed,
        communicator_metadata: _Transfer,
        target_buffers: list[Any] | None = None,
    ) -> list[Any]:
        exposed, name = tensor_transport_metadata, communicator_metadata.name
        assembly = Assembly(parse(memoryview(exposed.header)), target_buffers or None, None, WHOLE)
        rooms = [(part, assembly.room_for(part)) for part in parts_of(assembly.outline.layouts, WHOLE, packed=False)]
        try:
            if rooms:
                self._read(name, exposed, [room for _, room in rooms])
        finally:
            with self._lock:
                self._reads.pop(name, None)
        for part, room in rooms:
            assembly.store(part, room)
        return list(assembly.finish())

    def _read(self, name: str, exposed: _Exposed, rooms: list[Any]) -> None:
        endpoint = self._endpoint()
        peer = endpoint.session_to(exposed.addresses)
        regions = register_all(endpoint.runtime._of._handle, rooms, "local", briefly=True)
        with self._lock:
            if name in self._reads:
                raise error("operation_aborted", "Ray aborted this transfer before it began")
            sizes = [[len(region)] for region in regions]
            job = self._reads[name] = peer.start_read_batch(exposed.parts, [0], regions, [0], sizes)
        job.wait()

    def abort_transport(self, obj_id: str, communicator_metadata: _Transfer) -> None:
        with self._lock:
            job = self._reads.setdefault(communicator_metadata.name, None)
        if job:
            job.cancel()

    def send_multiple_tensors(self, *_: object) -> None:
        raise error("not_supported", "cofab's transport is one-sided, so Ray has nothing to send")
