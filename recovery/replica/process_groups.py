"""Creation and abort of the cross-replica process groups. The `process_group` setting selects a provider."""

from abc import ABC, abstractmethod
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from everstep.checkpoint.torch_internals import set_backend_timeout
from everstep.recovery.assignment import ProviderName, resolve_provider
from everstep.recovery.signed_store import SignedStore, Signer


class GroupConnectionInfo(NamedTuple):
    """The store through which the members of one group find each other, and this process's rank."""

    host: str
    port: int
    prefix: str
    rank: int
    size: int
    secret: bytes


class GlooStore(dist.Store):
    """Signs the addresses that gloo exchanges. The caller must keep it alive: C++ holds no reference.

    NCCL gets no such wrapper, because its monitor thread polls the store and would then depend on the GIL.
    """

    def __init__(self, store: Any, rendezvous: GroupConnectionInfo) -> None:
        super().__init__()
        self._store = SignedStore(store, Signer(rendezvous.secret, rendezvous.prefix))

    def set(self, key: str, value: Any) -> None:
        self._store.set(key, value)

    def get(self, key: str) -> bytes:
        return self._store.get(key)

    def multi_get(self, keys: list[str]) -> list[bytes]:
        return self._store.multi_get(keys)

    def wait(self, *arguments: Any) -> None:  # type: ignore[override,unused-ignore]
        self._store.wait(*arguments)

    def close(self) -> None:
        """Close the connection to the store, which gloo does not use once it has connected."""
        del self._store

    def has_extended_api(self) -> bool:
        return True  # with GLOO_ENABLE_STORE_V2_API, gloo then reads the addresses in batches


class Group(ABC):
    """A gloo group if `device` is the CPU, and otherwise a non-blocking NCCL group on `device`."""

    def __init__(self, device: torch.device, timeout: timedelta) -> None:
        self._device = device
        self._timeout = timeout

    @abstractmethod
    def connect(self, rendezvous: GroupConnectionInfo) -> None:
        """Block until all members have connected, or raise after `timeout`."""

    @property
    @abstractmethod
    def backend(self) -> Any:
        """The object with `send`, `recv` and `alltoall`, or `None` unless the group is connected."""

    @abstractmethod
    def abort(self) -> None:
        """End pending NCCL kernels and release the group, which closes its connections."""


class C10dGroup(Group):
    """Uses the backends of torch.distributed directly."""

    _backend: Any = None
    _gloo_store: GlooStore | None = None

    def connect(self, rendezvous: GroupConnectionInfo) -> None:
        host, port, prefix, rank, size, _ = rendezvous
        client = dist.TCPStore(host, port, is_master=False, wait_for_workers=False, timeout=self._timeout)
        store = dist.PrefixStore(prefix, client)
        if self._device.type == "cpu":
            self._gloo_store = GlooStore(store, rendezvous)
            self._backend = dist.ProcessGroupGloo(self._gloo_store, rank, size, self._timeout)
            self._gloo_store.close()
        else:
            self._backend = create_nccl_backend(store, rank, size, self._device, self._timeout)

    @property
    def backend(self) -> Any:
        return self._backend

    def abort(self) -> None:
        backend, self._backend, self._gloo_store = self._backend, None, None
        if backend is not None and self._device.type != "cpu":
            backend.abort()


def load_provider(name: ProviderName | None) -> type[Group]:
    """Return the provider's group class. `None` selects the default of this environment."""
    if resolve_provider(name) == "c10d":
        return C10dGroup
    from everstep.recovery.replica.torchft_group import TorchftGroup  # torchft is not installed everywhere

    return TorchftGroup


def create_nccl_backend(store: Any, rank: int, size: int, device: torch.device, timeout: timedelta) -> Any:
    """Return a connected NCCL backend on `device` that can be aborted."""
    backend_type: Any = dist.ProcessGroupNCCL
    options = backend_type.Options()
    options.config.blocking = False
    set_backend_timeout(options, timeout)
    if backend_type.__name__ == "ProcessGroupNCCL2":
        # The rewritten backend connects in its constructor, by default on GPU `rank % device_count`.
        return backend_type(store, rank, size, options, device_id=device)
    backend = backend_type(store, rank, size, options)
    backend.eager_connect_single_device(device)
    return backend
