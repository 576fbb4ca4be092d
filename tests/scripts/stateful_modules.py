"""Trains a stack of modules whose forwards change buffers and attributes.

Its arguments are JSON, and the number of replicas to wait for after step 3.
"""

import json
import os
import sys
from functools import partial
from pathlib import Path

import torch
from quorums import wait_for_replicas
from torch import nn
from torch.ao import quantization
from torch.optim import lr_scheduler

from everstep.trainer import Job, bind_device

WIDTH = 6
_POINTS = torch.randn(96, WIDTH, generator=torch.Generator().manual_seed(1))
DATASET = torch.utils.data.TensorDataset(_POINTS, _POINTS.sin().sum(dim=1, keepdim=True), torch.arange(96))
REDUCTIONS = {"*.amax": "max", "*.smallest": "min"}


class Balancer(nn.Module):
    """Counts the tokens of each expert. The loop moves a routing bias by the counts."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, WIDTH)
        self.register_buffer("bias", torch.zeros(WIDTH))
        self.register_buffer("load", torch.zeros(WIDTH), persistent=False)
        self.register_buffer("total_load", torch.zeros(WIDTH, dtype=torch.int64))

    def forward(self, x):
        scores = self.router(x).sigmoid()
        chosen = nn.functional.one_hot((scores + self.bias).argmax(1), WIDTH)
        self.load += chosen.sum(0)
        self.total_load = self.total_load + chosen.sum(0)
        self.auxiliary_loss = scores.mean()  # written before it is read, so it is not state
        return x + scores * chosen

    def end_step(self):
        assert self.auxiliary_loss.requires_grad
        self.bias += 0.02 * (self.load.mean() - self.load).sign()
        self.load.zero_()


class Extremes(nn.Module):
    """Tracks the range of its input during a step, and scales by that of earlier steps."""

    def __init__(self):
        super().__init__()
        self.register_buffer("amax", torch.zeros(()))
        self.register_buffer("history", torch.ones(3))
        self.smallest = 1e9

    def forward(self, x):
        self.amax.copy_(torch.maximum(self.amax, x.detach().abs().max()))
        self.smallest = min(self.smallest, float(x.detach().min()))
        return x / self.history.max()

    def end_step(self):
        self.history.copy_(torch.cat([self.history[1:], (self.amax - self.smallest / 10).view(1)]))
        self.amax.zero_()


class Counters(nn.Module):
    """Accumulates in plain attributes: a number, a number that it creates, and a tensor."""

    def __init__(self):
        super().__init__()
        self.sample_count, self.sums = 0, torch.zeros(WIDTH)
        self.register_buffer("shift", torch.zeros(WIDTH))

    def forward(self, x):
        self.sample_count += len(x)
        self.call_count = getattr(self, "call_count", 0) + 1
        self.sums += x.detach().sum(0).cpu()
        return x - self.shift

    def end_step(self):
        self.shift.copy_(self.sums / self.sample_count + 1 / self.call_count)


class PositionCache(nn.Module):
    """Rebuilds a table when an input is longer than all before it."""

    def __init__(self):
        super().__init__()
        self.cached_length = 0
        self.register_buffer("table", None, persistent=False)

    def forward(self, x, length):
        if length > self.cached_length:
            self.cached_length, self.table = length, torch.arange(length).sin().to(x.device)
        return x + self.table[:length].mean()


class Twice(nn.Sequential):
    def forward(self, x):
        return super().forward(x) + super().forward(x.tanh())


class Unsqueezed(nn.Sequential):
    def forward(self, x):
        return super().forward(x.T[None])[0].T


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


def create_observer(observer, **options):
    """It only observes, because a quantizing forward would read the previous micro-batch's range."""
    module = quantization.FakeQuantize(observer, **options)
    module.disable_fake_quant()
    return module


_PER_CHANNEL = {"qscheme": torch.per_channel_affine, "ch_axis": 1}
MODULES = {
    "batch norm": lambda: nn.BatchNorm1d(WIDTH),
    "cumulative batch norm": lambda: nn.BatchNorm1d(WIDTH, momentum=None),
    "shared batch norm": lambda: Twice(nn.BatchNorm1d(WIDTH, momentum=0.3)),
    "instance norm": lambda: Unsqueezed(nn.InstanceNorm1d(WIDTH, track_running_stats=True)),
    "observer": lambda: create_observer(quantization.MinMaxObserver),
    "moving observer": lambda: create_observer(quantization.MovingAverageMinMaxObserver),
    "channel observer": lambda: create_observer(quantization.PerChannelMinMaxObserver, **_PER_CHANNEL),
    "moving channel observer": lambda: create_observer(
        quantization.MovingAveragePerChannelMinMaxObserver, **_PER_CHANNEL
    ),
    "balancer": Balancer,
    "extremes": Extremes,
    "counters": Counters,
    "cache": PositionCache,
    "dropout": lambda: nn.Dropout(0.2),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH)),
    "lstm": lambda: Recurrent(WIDTH, WIDTH),
}
OPTIMIZERS = {
    "sgd": partial(torch.optim.SGD, lr=0.02, momentum=0.9),
    "adamw": partial(torch.optim.AdamW, lr=0.01, eps=1e-3),
    "nadam": partial(torch.optim.NAdam, lr=0.01, eps=1e-3),
    "rmsprop": partial(torch.optim.RMSprop, lr=0.002, eps=1e-3, momentum=0.5),
    "adagrad": partial(torch.optim.Adagrad, lr=0.02, eps=1e-3),
}
SCHEDULERS = {
    "cosine": partial(lr_scheduler.CosineAnnealingLR, T_max=20),
    "steps": partial(lr_scheduler.MultiStepLR, milestones=[2, 7]),
    "lambda": partial(lr_scheduler.LambdaLR, lr_lambda=lambda done: 1 / (1 + done)),
    "sequence": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer), lr_scheduler.ExponentialLR(optimizer, 0.9)], [3]
    ),
}


class Stack(nn.Module):
    def __init__(self, names):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 1)
        self.branches = nn.ModuleList(MODULES[name]() for name in names)

    def forward(self, x, length):
        x = self.first(x)
        outputs = (
            branch(x, length) if isinstance(branch, PositionCache) else branch(x) for branch in self.branches
        )
        return self.last((x + sum(outputs)).tanh())


def train(job_type, modules, optimizer="sgd", scheduler="cosine", total=4, perturbation=None, on_step=None):
    """Return the job, the model and its optimizer. A `perturbation` moves the weights in each micro-batch."""
    device = bind_device()
    model = Stack(modules).to(device)
    optimizer = OPTIMIZERS[optimizer](model.parameters())
    scheduler = SCHEDULERS[scheduler](optimizer)
    options = {"state": {"scheduler": scheduler}, "buffer_reductions": REDUCTIONS}
    job = job_type(model, optimizer, DATASET, global_batch_size=24, micro_batch_size=4, **options)
    for step in job.steps(total=total):
        for inputs, targets, indices in step.batches():
            weights = [
                parameter.data if perturbation == "data" else parameter for parameter in model.parameters()
            ]
            noise = [0.01 * torch.randn_like(weight) for weight in weights] if perturbation else []
            with torch.no_grad():
                for weight, offset in zip(weights, noise, strict=False):
                    weight.add_(offset)
            length = step.number * 3 + int(indices[0]) % 7
            step.backward(nn.functional.mse_loss(model(inputs.to(device), length), targets.to(device)))
            with torch.no_grad():
                for weight, offset in zip(weights, noise, strict=False):
                    weight.sub_(offset)
        optimizer.step()
        scheduler.step()
        for module in model.branches:
            getattr(module, "end_step", lambda: None)()
        if on_step:
            on_step(job, step)
    return job, model, optimizer


def wait_for_rejoin(job, step):
    if step.number == 3:
        wait_for_replicas(job, int(sys.argv[2]))


if __name__ == "__main__":
    from reference import collect_state

    job, model, optimizer = train(Job, **json.loads(sys.argv[1]), on_step=wait_for_rejoin)
    if job.is_leader:
        torch.save(collect_state(model, [optimizer]), Path(os.environ["EVERSTEP_RUN_DIR"]) / "final.pt")
