"""Under torchrun, with no Job: state that differs by rank, and factored state under FSDP2."""

import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor

from everstep.checkpoint import Checkpointer, CheckpointError

KINDS = ("equal", "buffer", "optimizer", "parameter", "factored")


class RowwiseRMSprop(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            squares = parameter.grad.square().mean(1, keepdim=True)
            variance = self.state[parameter].setdefault("variance", squares).lerp_(squares, 0.1)
            parameter -= 0.01 * parameter.grad / (variance.sqrt() + 1e-8)


def build_training(kind):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 66, bias=False), nn.Linear(66, 6, bias=False))
    model.register_buffer("count", torch.zeros(()))
    if kind == "factored":
        fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
    return model, RowwiseRMSprop(model.parameters())


def train_step(kind, model, optimizer, step):
    """The ranks are equal after step 1, and differ in `kind` from step 2 on."""
    optimizer.zero_grad()
    model(torch.linspace(0, step, 64)).sin().sum().backward()
    optimizer.step()
    weight = model[1].weight
    targets = {"buffer": model.count, "optimizer": optimizer.state[weight]["variance"], "parameter": weight}
    if step > 1 and kind in targets:
        targets[kind].detach().add_(dist.get_rank())


def collect_tensors(model, optimizer):
    values = [*model.state_dict().values(), *(entry["variance"] for entry in optimizer.state.values())]
    return [value.full_tensor() if isinstance(value, DTensor) else value for value in values]


def save_and_resume(kind):
    model, optimizer = build_training(kind)
    with Checkpointer(kind, model, optimizer, deltas=0 if kind == "buffer" else 7) as checkpointer:
        for step in (1, 2):
            train_step(kind, model, optimizer, step)
            checkpointer.save(step)
    saved = collect_tensors(model, optimizer)
    if dist.get_rank() == 0:
        torch.save(saved, f"{kind}.pt")
    resumed = build_training(kind)
    assert Checkpointer(kind, *resumed).restore() == 2
    for training in ((model, optimizer), resumed):
        train_step(kind, *training, 3)
    torch.testing.assert_close(collect_tensors(*resumed), collect_tensors(model, optimizer), rtol=0, atol=0)


def restore_with_other_rank_count(kind):
    model, optimizer = build_training(kind)
    checkpointer = Checkpointer(kind, model, optimizer)
    name = {"optimizer": r"state\['1.weight'\]\['variance'\]", "parameter": "the parameter 1.weight"}.get(
        kind
    )
    if name:
        with pytest.raises(CheckpointError, match=f"{name} differs between ranks 0 and 1"):
            checkpointer.restore()
        return
    assert checkpointer.restore() == 2
    torch.testing.assert_close(collect_tensors(model, optimizer), torch.load(f"{kind}.pt"), rtol=0, atol=0)
    train_step(kind, model, optimizer, 3)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for kind in KINDS:
        (save_and_resume if sys.argv[1] == "save" else restore_with_other_rank_count)(kind)
    model = nn.Linear(2, 2)
    with pytest.raises(TypeError, match="ZeroRedundancyOptimizer is not supported"):
        Checkpointer("zero", model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam))
    Path(f"{sys.argv[1]}-{dist.get_rank()}.done").touch()
    dist.barrier()
    dist.destroy_process_group()
