"""A training script with a switch for each thing that can break bit equality. Its argument is JSON."""

import json
import os
import random
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from quorums import wait_for_replicas
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

from everstep.trainer import Job

GLOBAL_BATCH, MICRO_BATCH, SAMPLES, WIDTH = 24, 2, 100, 16
EVERYTHING = ["random", "shared", "bf16", "unused", "batchnorm", "weights", "eval", "ema", "thaw"]


class Net(nn.Module):
    def __init__(self, features, padding_size=0):
        super().__init__()
        self.features = features
        self.first = nn.Linear(5, WIDTH)
        self.norm = nn.BatchNorm1d(WIDTH) if "batchnorm" in features else nn.Identity()
        self.block = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))
        self.dropout = nn.Dropout(0.3 if "random" in features else 0.0)
        self.last = nn.Linear(WIDTH, 1)
        if "bf16" in features:
            self.low = nn.Linear(WIDTH, WIDTH, dtype=torch.bfloat16)
        if "unused" in features:
            self.rare, self.never = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        if padding_size:
            self.padding = nn.Parameter(torch.randn(padding_size))

    def forward(self, x, indices):
        x = self.dropout(self.norm(self.first(x)))
        for _ in range(2):
            shared = "shared" in self.features and self.training
            x = checkpoint(self.block, x, use_reentrant=True) if shared else self.block(x)
        if "bf16" in self.features:
            x = x + self.low(x.bfloat16()).float()
        if "unused" in self.features and (indices == 7).any():
            x = x + self.rare(x)
        if hasattr(self, "padding"):
            x = x + self.padding.square().mean() * x.mean()
        return self.last(x).squeeze(-1)


def get_data_fault_remaining_s(kind):
    """`transient_faults.inject_data_fault` sets the marker's modification time to the end of the fault."""
    try:
        return max(0.0, Path(f"data-fault-{kind}").stat().st_mtime - time.time())
    except FileNotFoundError:
        return 0.0


class Samples(torch.utils.data.Dataset):
    def __init__(self, features):
        self.noisy = "random" in features
        self.inputs = torch.randn(SAMPLES, 5, generator=torch.Generator().manual_seed(1))

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        if stall_s := get_data_fault_remaining_s("stall"):
            time.sleep(stall_s)
        if get_data_fault_remaining_s("error"):
            raise ConnectionError("the data server is unavailable")
        x = self.inputs[index]
        noise = torch.rand(()) + np.random.rand() + random.random() if self.noisy else 0.0
        return x + 0.1 * noise, x.sum().sin(), index


class Average:
    """A moving average of one weight, and a counter that each step's loss depends on."""

    def __init__(self):
        self.value, self.updates = None, 0

    def update(self, weight):
        weight = weight.detach()
        self.value = weight.clone() if self.value is None else 0.9 * self.value + 0.1 * weight
        self.updates += 1

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def make_optimizer(model):
    # Every new process propagates the sharding of each operator once. A fused AdamW has only one operator.
    fused = isinstance(model, FSDPModule) or None
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.1, fused=fused)
    return optimizer, torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.1, total_iters=50)


def get_weight(indices):
    return 1 + int(indices.sum()) % 5


def get_full_tensor(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def parallelize(model, kind):
    """Shard `model` as `kind` says, and return the data mesh."""
    if kind == "fsdp":
        mesh = init_device_mesh("cpu", (int(os.environ["WORLD_SIZE"]),))
        for module in (model.block, *([model.low] if hasattr(model, "low") else []), model):
            fully_shard(module, mesh=mesh)
    if kind == "tensor":
        mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))
        parallelize_module(model.block, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        return mesh["dp"]
    return None


def main(
    features=EVERYTHING,
    steps=14,
    global_batch=GLOBAL_BATCH,
    parallel=None,
    workers=0,
    shuffle=True,
    padding_size=0,
    delay_s=0,
    min_replicas_after=None,
    saved=(),
    pause_after=None,
    stop_after=None,
    faulty_from=None,
):
    """After each step in `min_replicas_after`, the run waits until that many replicas are up.

    One step after each in `saved`, it waits until that one is durable. After `pause_after` it waits
    while the file `pause` exists, and after `stop_after` until a stop is requested.

    `padding_size` is the element count of an extra parameter, and `delay_s` a delay in each micro-batch.

    `faulty_from` maps a replica to the step from which all of its gradients are slightly wrong. A file
    `faulty-N` has that effect on replica N for as long as it exists.
    """
    run_dir = Path(os.environ["EVERSTEP_RUN_DIR"])
    torch.default_generator.manual_seed(0)
    model, samples, average = Net(features, padding_size), Samples(features), Average()
    data_mesh = parallelize(model, parallel)
    optimizer, scheduler = make_optimizer(model)
    job = Job(
        model,
        optimizer,
        samples,
        global_batch_size=global_batch,
        micro_batch_size=MICRO_BATCH,
        shuffle=shuffle,
        num_workers=workers,
        data_mesh=data_mesh,
        state={"scheduler": scheduler, "average": average},
    )

    def evaluate():
        model.eval()  # the script never calls `model.train()`
        with torch.no_grad():
            return (model(samples.inputs, torch.zeros(1)).mean() + torch.rand(())).item()

    replica = job._client.member.replica
    first_faulty_step = (faulty_from or {}).get(str(replica), steps + 1)
    faulty_marker = Path(f"faulty-{replica}")
    model.last.bias.requires_grad_("thaw" not in features or parallel is not None)
    for step in job.steps(total=steps):
        if "thaw" in features and step.number == 3:
            model.last.bias.requires_grad_(True)
        for x, y, indices in step.batches():
            time.sleep(delay_s)
            loss = (model(x, indices) - y).square().mean() * (1 + average.updates / 10)
            if step.number >= first_faulty_step or faulty_marker.exists():
                loss.register_hook(lambda gradient: gradient * 1.01)
            step.backward(loss, weight=get_weight(indices) if "weights" in features else 1)
            step.record("index", indices.float().mean())
        if "random" in features:
            optimizer.param_groups[0]["weight_decay"] = (
                torch.rand(()).item() + np.random.rand() + random.random()
            ) / 10
        if parallel != "tensor":
            step.record("norm", nn.utils.clip_grad_norm_(model.parameters(), 1.0))
        optimizer.step()
        scheduler.step()
        step.record("lr", scheduler.get_last_lr()[0])
        if "ema" in features:
            average.update(model.first.weight)
        if "eval" in features and step.number % 3 == 1:
            step.record("evaluation", job.once(evaluate))
        wait_for_replicas(job, (min_replicas_after or {}).get(str(step.number), 0))
        if step.number - 1 in saved:
            while f'"saved","step":{step.number - 1},' not in (run_dir / "events.jsonl").read_text():
                time.sleep(0.03)
        while step.number == pause_after and Path("pause").exists():
            Path("paused").touch()
            time.sleep(0.03)
        while step.number == stop_after and not job._client.read_snapshot_request().stop:
            time.sleep(0.03)

    final = {name: get_full_tensor(value) for name, value in model.state_dict().items()}
    for name, parameter in model.named_parameters():
        final |= {
            f"{name}/{key}": get_full_tensor(value)
            for key, value in optimizer.state.get(parameter, {}).items()
        }
    if job.is_leader:
        torch.save(final, run_dir / "final.pt")
    (run_dir / f"finished.{os.getpid()}").touch()
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
