"""The torchft provider of process groups. No other module imports torchft."""

from datetime import timedelta
from typing import Any

import torch
from torchft.process_group import ProcessGroupGloo, ProcessGroupNCCL

from everstep.recovery.replica.process_groups import (
    GlooStore,
    Group,
    GroupConnectionInfo,
    create_nccl_backend,
)


class _SignedProcessGroupGloo(ProcessGroupGloo):  # type: ignore[misc,unused-ignore]
    """torchft creates the store client itself. This subclass wraps it in a `GlooStore`."""

    rendezvous: GroupConnectionInfo
    gloo_store: GlooStore | None = None

    def _create_pg(self, store: Any, rank: int, world_size: int) -> Any:
        self.gloo_store = GlooStore(store, self.rendezvous)
        group = super()._create_pg(self.gloo_store, rank, world_size)
        self.gloo_store.close()
        return group


class _BoundProcessGroupNCCL(ProcessGroupNCCL):  # type: ignore[misc,unused-ignore]
    """torchft 0.2 passes neither a device nor a timeout to the NCCL backend. This subclass passes both."""

    def __init__(self, device: torch.device, timeout: timedelta) -> None:
        super().__init__(timeout)
        self._device = device

    def _create_pg(self, store: Any, rank: int, world_size: int) -> Any:
        return create_nccl_backend(store, rank, world_size, self._device, self._timeout)


class TorchftGroup(Group):
    """Uses torchft's reconfigurable process groups."""

    def __init__(self, device: torch.device, timeout: timedelta) -> None:
        super().__init__(device, timeout)
        self._group: Any = (
            _SignedProcessGroupGloo(timeout)
            if device.type == "cpu"
            else _BoundProcessGroupNCCL(device, timeout)
        )

    def connect(self, rendezvous: GroupConnectionInfo) -> None:
        host, port, prefix, rank, size, _ = rendezvous
        if self._device.type == "cpu":
            self._group.rendezvous = rendezvous
        self._group.configure(f"{host}:{port}/{prefix}", str(rank), rank, size)

    @property
    def backend(self) -> Any:
        # torchft's wrapper has no all-to-all of lists, and its timed wait synchronizes the whole device.
        return self._group._pg

    def abort(self) -> None:
        if self._device.type == "cpu":
            self._group.shutdown()
            self._group.gloo_store = None
        else:
            self._group.abort(errored=False)
