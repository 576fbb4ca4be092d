"""The training that every system does, and the log by which it is timed."""

import fcntl
import os
import resource
import signal
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

REPLICAS = 3
MICRO_BATCHES_PER_REPLICA = 2
MICRO_BATCH_SIZE = 4
DEVICE_TIME_S = 0.05  # slept in each forward, so that replicas don't compete for cores all the time
MAX_STEP_COUNT = 1_000_000
HANG_SIGNAL = signal.SIGUSR2  # its next forward never ends


@dataclass(frozen=True)
class Workload:
    width: int
    layers: int
    sample_step_count: int  # how many steps make one sample of the step time
    peer_timeout_s: float  # tuned torchft's group and join timeout
    peer_heartbeat_timeout_ms: int = 300
    device_time_s: float = DEVICE_TIME_S
    micro_batches: int = MICRO_BATCHES_PER_REPLICA  # of each replica
    rows: int = MICRO_BATCH_SIZE
    replicas: int = REPLICAS
    ranks: int = 1  # with more, each replica is sharded by FSDP2
    on_gpu: bool = False

    @property
    def processes(self) -> int:
        return self.replicas * self.ranks


WORKLOADS = {
    "small": Workload(width=512, layers=4, sample_step_count=80, peer_timeout_s=1),  # 1.05M parameters
    "large": Workload(width=2048, layers=9, sample_step_count=10, peer_timeout_s=5),  # 37.8M
    "small-16": Workload(width=512, layers=4, sample_step_count=20, peer_timeout_s=2, replicas=16),
    # The same model as "large", but the cores are idle for half of a step, as with a GPU.
    "large-idle": Workload(width=2048, layers=9, sample_step_count=6, peer_timeout_s=5, device_time_s=0.5),
}
SIZES = {
    "1M": WORKLOADS["small"],
    "40M": WORKLOADS["large"],
    "120M": Workload(width=3072, layers=13, sample_step_count=4, peer_timeout_s=15),
}
_LIGHT = replace(WORKLOADS["small"], width=64, layers=5, micro_batches=1)
SHAPES = {
    "1,000 tensors": replace(_LIGHT, replicas=2, width=16, layers=500),
    "10,000 tensors": replace(_LIGHT, replicas=2, width=16, layers=5000),
    "a step of 5 ms": replace(_LIGHT, replicas=2, device_time_s=0.004),
}
REPLICA_COUNTS = (2, 4, 8, 16, 32)
WORKLOADS |= {f"{count} replicas": replace(_LIGHT, replicas=count) for count in REPLICA_COUNTS}
WORKLOADS |= SHAPES | {
    "1 replica": replace(_LIGHT, replicas=1),
    "16 idle replicas": replace(_LIGHT, replicas=16, device_time_s=0.5),
    "no work": replace(_LIGHT, replicas=1, layers=1, device_time_s=0),
}


def get_variant_name(size: str, micro_batches: int, ranks: int, *, on_gpu: bool = False) -> str:
    return f"{size}-{micro_batches}-{ranks}{'-gpu' * on_gpu}"


for size, micro_batches, ranks in product(SIZES, (1, 8), (1, 2)):
    base = replace(
        SIZES[size], micro_batches=micro_batches, ranks=ranks, replicas=2 if ranks > 1 else REPLICAS
    )
    WORKLOADS[get_variant_name(size, micro_batches, ranks)] = base
    WORKLOADS[get_variant_name(size, micro_batches, ranks, on_gpu=True)] = replace(
        base, device_time_s=0, rows=4096, on_gpu=True
    )


def share_gpus() -> None:
    """As everstep does for itself: NCCL takes two ranks on one GPU only if their hosts differ."""
    if 0 < torch.cuda.device_count() < int(os.environ["WORLD_SIZE"]):
        os.environ["NCCL_HOSTID"] = os.environ["RANK"]


class Training:
    """One process's model, data and log. The command line gives the workload's name and a directory."""

    def __init__(self, mesh_shape: tuple[int, ...] = ()) -> None:
        self.workload, self.directory = WORKLOADS[sys.argv[1]], Path(sys.argv[2])
        while (self.directory / "delay-start").exists():
            time.sleep(0.05)
        self._hangs = False
        signal.signal(HANG_SIGNAL, lambda *_: setattr(self, "_hangs", True))
        self.device = torch.device("cpu")
        if self.workload.on_gpu:
            self.device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
            torch.cuda.set_device(self.device)
        self._bytes_before = psutil.Process().memory_info().rss
        torch.manual_seed(0)
        width = self.workload.width
        layers = (nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(self.workload.layers))
        self.model = nn.Sequential(*layers).to(self.device)
        if mesh_shape:
            dist.init_process_group(dist.get_default_backend_for_device(self.device))
            names = ("replicate", "shard")[-len(mesh_shape) :]
            mesh = init_device_mesh(self.device.type, mesh_shape, mesh_dim_names=names)
            for module in (*self.model, self.model):
                fully_shard(module, mesh=mesh)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4)
        self._log = (self.directory / "commits.log").open("ab", buffering=0)

    def batch(self, step: int, index: int, data_rank: int = 0) -> torch.Tensor:
        generator = torch.Generator(self.device).manual_seed((step * 1000 + index) * 10 + data_rank)
        return torch.randn(self.workload.rows, self.workload.width, generator=generator, device=self.device)

    def loss(self, model: nn.Module, batch: torch.Tensor) -> torch.Tensor:
        time.sleep(MAX_STEP_COUNT if self._hangs else self.workload.device_time_s)
        return nn.functional.mse_loss(model(batch), batch)

    def log_commit(self, step: int, micro_batches: int, working: bool) -> None:
        """Call once the step is applied. `micro_batches` is how many all replicas trained on."""
        if self.workload.on_gpu:
            torch.cuda.current_stream().synchronize()
            peak = torch.cuda.max_memory_allocated()
        else:
            peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - self._bytes_before
        fields = (time.monotonic(), os.getpid(), step, micro_batches, int(working), peak)
        self._log.write(f"{' '.join(map(str, fields))}\n".encode())
        with suppress(FileNotFoundError), (self.directory / f"gate-{step}").open() as gate:
            fcntl.flock(gate, fcntl.LOCK_SH)  # held while the other system is timed
