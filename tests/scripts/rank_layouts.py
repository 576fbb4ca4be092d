"""Trains models whose ranks differ. Its arguments are a layout and the total of steps.

Under `everstep run` the loop is a Job's. Under torchrun alone it is plain PyTorch with the same wrapper.
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from quorums import wait_for_replicas
from reference import collect_state
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from everstep.trainer import Job

MICRO_BATCH_COUNT, MICRO_BATCH_SIZE, WIDTH = 4, 2, 4
SAMPLES = torch.randn(80, 2, WIDTH, generator=torch.Generator().manual_seed(1))  # each has two positions


class Model(nn.Module):
    def __init__(self, rank, has_experts):
        super().__init__()
        torch.manual_seed(0)
        self.trunk, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.register_buffer("position", torch.full((WIDTH,), 0.5 + rank))
        self.register_buffer("load", torch.zeros(WIDTH))
        torch.manual_seed(1 + rank)
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2 * has_experts))
        self.rank = rank

    def forward(self, x):
        x = self.trunk(x + self.position)
        self.load += (x > 0).flatten(0, -2).sum(0)
        for expert in self.experts[: 1 + self.rank]:  # rank 0 never uses its second one
            x = x + expert(x).tanh()
        return self.head(x).square().mean()


def main(layout, total):
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    model = wrapped = Model(rank, has_experts="experts" in layout)
    is_context_parallel = "context" in layout
    data_mesh = (
        init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "cp"))["dp"] if is_context_parallel else None
    )
    if "ddp" in layout:
        ignored = [name for name, _ in model.named_parameters() if name.startswith("experts")]
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(
            model, [*ignored, "position", "load"]
        )
        wrapped = DistributedDataParallel(model)
    else:
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)), ignored_params=set(model.experts.parameters()))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3, foreach=False)
    data_rank, data_rank_count = (0, 1) if is_context_parallel else (rank, 2)
    global_batch_size = MICRO_BATCH_COUNT * MICRO_BATCH_SIZE * data_rank_count

    def compute_loss(batch):
        return wrapped(batch[:, rank] if is_context_parallel else batch)

    if "EVERSTEP_RUN_DIR" in os.environ:
        sizes = {"global_batch_size": global_batch_size, "micro_batch_size": MICRO_BATCH_SIZE}
        job = Job(wrapped, optimizer, SAMPLES, **sizes, shuffle=False, data_mesh=data_mesh)
        for step in job.steps(total=total):
            for batch in step.batches():
                step.backward(compute_loss(batch))
            optimizer.step()
            if step.number == 3:
                wait_for_replicas(job, 2)
    else:
        indices = torch.arange(total * global_batch_size) % len(SAMPLES)
        for step_indices in indices.view(total, MICRO_BATCH_COUNT, data_rank_count, MICRO_BATCH_SIZE):
            optimizer.zero_grad()
            for batch_indices in step_indices[:, data_rank]:
                (compute_loss(SAMPLES[batch_indices]) / MICRO_BATCH_COUNT).backward()
            optimizer.step()
    state = collect_state(model, [optimizer])
    output = Path(os.environ.get("EVERSTEP_RUN_DIR", "."), f"rank-{rank}.pt")
    torch.save(state, temporary := output.with_suffix(f".{os.getpid()}"))
    temporary.replace(output)  # each replica writes the same
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
