"""One small language model, trained in each of the ways that users train theirs. Its argument is JSON."""

import json
import os
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from quorums import wait_for_replicas
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from everstep.trainer import Job, bind_device

STEPS, GLOBAL_BATCH, VOCABULARY, WIDTH, EXPERTS = 11, 24, 32, 16, 5
TOKENS = torch.randint(VOCABULARY, (100, 8), generator=torch.Generator().manual_seed(1))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 32), nn.Linear(32, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Experts(nn.Module):
    """The first three share the tokens. The fourth gets only a rare pair of them, and the last none."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS)
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(EXPERTS))

    def forward(self, x, tokens):
        gates, output = self.router(x).softmax(-1), x.clone()
        chosen = torch.where((tokens == 0) & (tokens.roll(1, 1) < 4), 3, tokens % 3)
        for index, expert in enumerate(self.experts):
            if (mask := chosen == index).any():
                output[mask] += gates[mask][:, [index]] * expert(x[mask])
        return output


class Model(nn.Module):
    def __init__(self, kinds, device="cpu"):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.register_buffer("positions", torch.randn(TOKENS.shape[1], WIDTH))
        self.register_buffer("seen", torch.zeros(()))
        self.blocks = nn.Sequential(Block(), Block())
        self.mixture = Experts() if "experts" in kinds else None
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.to(device)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        self.seen += 1
        x = self.blocks((embedded := self.embedding(tokens)) + self.positions.to(embedded.dtype))
        return self.head(self.mixture(x, tokens) if self.mixture else x) / 4


def compute_loss_and_weight(model, tokens):
    """Return the mean loss of the odd target tokens, and their count."""
    targets = tokens.roll(-1, 1).flatten()
    losses = nn.functional.cross_entropy(model(tokens).flatten(0, 1).float(), targets, reduction="none")
    counted = targets % 2
    return (losses * counted).sum() / counted.sum().clamp(min=1), counted.sum()


def make_optimizers(model, kinds):
    if "optimizers" not in kinds:
        return [torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4, fused="fused" in kinds or None)]
    matrices = [parameter for parameter in model.parameters() if parameter.dim() == 2]
    rest = [parameter for parameter in model.parameters() if parameter.dim() != 2]
    return [torch.optim.Adafactor(matrices, lr=0.01), torch.optim.SGD(rest, lr=0.1, momentum=0.9)]


def make_average(model):
    return AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.8))


def wrap_model(model, kinds, device):
    """Return the module to call and to pass to `Job`, and the data mesh."""
    ranks, mesh = int(os.environ["WORLD_SIZE"]), None
    if ranks > 1:
        dist.init_process_group(dist.get_default_backend_for_device(device))
    if "tensor" in kinds:
        full_mesh = init_device_mesh(device.type, (ranks // 2, 2), mesh_dim_names=("dp", "tp"))
        mesh, plan = full_mesh["dp"], {"up": ColwiseParallel(), "down": RowwiseParallel()}
        parallelize_module(model.blocks[0], full_mesh["tp"], plan)
        # The norm's gradient is then a partial sum on each rank.
        model.blocks[1].norm.register_forward_pre_hook(
            lambda _, x: DTensor.from_local(x[0], full_mesh["tp"], [Replicate()]).redistribute(
                placements=[Shard(1)]
            )
        )
        plan |= {"norm": SequenceParallel(), "up": ColwiseParallel(input_layouts=Shard(1))}
        parallelize_module(model.blocks[1], full_mesh["tp"], plan)
    for index, block in enumerate(model.blocks):
        if "checkpointing" in kinds:
            model.blocks[index] = checkpoint_wrapper(block)
    if "fsdp" in kinds:
        policy = MixedPrecisionPolicy(*([torch.bfloat16, torch.float32] if "mixed" in kinds else []))
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh or init_device_mesh(device.type, (ranks,)), mp_policy=policy)
        if "experts" in kinds:
            model.set_reduce_scatter_unused_params(True)
    if "ddp" in kinds:
        options = {"find_unused_parameters": "experts" in kinds, "static_graph": "static" in kinds}
        model = DistributedDataParallel(model, **options)
    return torch.compile(model) if "compile" in kinds else model, mesh


def gather_to_cpu(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().cpu()


def get_micro_batch_size(kinds, ranks):
    """Only a lane of three or more shows the order of its sum. The other kinds have two, which is quicker."""
    return 2 if "checkpointing" in kinds else 4 if ranks == 1 else 3


def main(kinds, min_replicas_after=None, total=STEPS):
    """After each step in `min_replicas_after`, the run waits until that many replicas are up."""
    # Small buckets are reduced while the backward is still running.
    mock.patch("everstep.recovery.replica.gradients.BUCKET_BYTES", 2048).start()
    device = bind_device()
    if "fake gpu" in kinds:
        from fake_gpu import DEVICE as device
    inner = Model(kinds, device)
    average = make_average(inner) if "ema" in kinds else None
    model, mesh = wrap_model(inner, kinds, device)
    optimizers = make_optimizers(model, kinds)
    micro_batch = get_micro_batch_size(kinds, int(os.environ["WORLD_SIZE"]))
    sizes = {"global_batch_size": GLOBAL_BATCH, "micro_batch_size": micro_batch}
    state = {"average": average} if average else {}
    job = Job(
        inner if "static" in kinds else model,
        optimizers,
        TOKENS,
        **sizes,
        shuffle=False,
        state=state,
        data_mesh=mesh,
    )
    for step in job.steps(total=total):
        for tokens in step.batches():
            with torch.autocast(device.type, torch.bfloat16) if "autocast" in kinds else nullcontext():
                loss, weight = compute_loss_and_weight(model, tokens.to(device))
            step.backward(loss, weight)
        gradients = [
            gather_to_cpu(parameter.grad) for parameter in model.parameters() if parameter.grad is not None
        ]
        step.record("norm", nn.utils.get_total_norm(gradients))
        for optimizer in optimizers:
            optimizer.step()
        if average:
            average.update_parameters(inner)
        wait_for_replicas(job, (min_replicas_after or {}).get(str(step.number), 0))

    run_dir = Path(os.environ["EVERSTEP_RUN_DIR"])
    final = {name: gather_to_cpu(value) for name, value in inner.state_dict().items()}
    final |= (
        {f"average.{name}": gather_to_cpu(value) for name, value in average.named_parameters()}
        if average
        else {}
    )
    from reference import collect_state

    final |= collect_state(inner, optimizers)
    if job.is_leader:
        torch.save(final, run_dir / "final.pt")
        (run_dir / "device").write_text(device.type)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
