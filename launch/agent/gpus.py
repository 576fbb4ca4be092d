"""Assigns a host's GPUs to its replicas, and configures each rank to use them."""

import os
from dataclasses import dataclass

import torch

_SHARED_VARIABLE = "EVERSTEP_SHARED_GPUS"


@dataclass(frozen=True)
class HostGpus:
    names: tuple[str, ...]  # as CUDA_VISIBLE_DEVICES takes them
    rank_count: int  # of one replica, on one host
    requested_count: int  # by all ranks on this machine

    @classmethod
    def discover(cls, rank_count: int, requested_count: int) -> "HostGpus":
        """List the visible GPUs. PyTorch counts them with NVML: initializing CUDA would break every fork."""
        device_count = torch.cuda.device_count()
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        names = visible.split(",") if visible else map(str, range(device_count))
        return cls(tuple(names)[:device_count], rank_count, requested_count)

    @property
    def are_shared(self) -> bool:
        return 0 < len(self.names) < self.requested_count

    def get_environment(self, gpu_group: int) -> dict[str, str]:
        """Return a replica's environment. Its GPUs come first, so that `cuda:LOCAL_RANK` is correct."""
        if not self.names:
            return {}
        first_index = gpu_group * self.rank_count % len(self.names)
        environment = {"CUDA_VISIBLE_DEVICES": ",".join(self.names[first_index:] + self.names[:first_index])}
        if self.are_shared:
            environment[_SHARED_VARIABLE] = str(gpu_group)
        return environment


def prepare_rank(rank: int, *, deterministic: bool) -> None:
    """Configure a rank before its script runs, without initializing CUDA."""
    if _SHARED_VARIABLE in os.environ:
        # NCCL rejects two ranks on one GPU of one host. With distinct host ids, they use sockets.
        os.environ["NCCL_HOSTID"] = f"{os.uname().nodename}-{os.environ[_SHARED_VARIABLE]}-{rank}"
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
