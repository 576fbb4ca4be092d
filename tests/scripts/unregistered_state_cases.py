"""Loops whose state or kernels can differ between replicas, for `test_unregistered_state.py`."""

import copy
import os
import random

import numpy as np
import torch
from common import BATCH_SIZES, dataset, model, optimizer, run_case, train_step
from quorums import wait_for_replicas
from torch import nn

from everstep.trainer import Job


def exceed_recompile_limit():
    torch._dynamo.config.recompile_limit = 2
    dynamic = torch.compile(lambda values: values + 1, backend="eager", dynamic=True)
    default = torch.compile(lambda values: values + 2, backend="eager")
    for step in Job(model, optimizer, dataset, **BATCH_SIZES).steps(total=8):
        train_step(step)
        (dynamic if step.number <= 4 else default)(torch.ones(step.number + 1))


def change_last_sample_by_pid():
    dataset[59, 0] = os.getpid()
    for step in Job(model, optimizer, dataset, shuffle=False, **BATCH_SIZES).steps(total=3):
        train_step(step)


def create_state():
    return {
        "ema": copy.deepcopy(model),
        "values": {"count": 0},
        "torch": torch.Generator().manual_seed(1),
        "numpy": np.random.default_rng(2),
        "legacy": np.random.RandomState(3),
        "python": random.Random(4),
    }


def finish_step(state):
    """Advance every object in `state`, and make the weights depend on the counter and the generators."""
    state["values"]["count"] += 1
    noise = torch.rand((), generator=state["torch"]).item() + state["numpy"].random()
    noise += state["legacy"].normal() + state["python"].gauss()
    model.bias.data += noise / 10 / state["values"]["count"]
    for target, source in zip(state["ema"].parameters(), model.parameters(), strict=True):
        target.data.lerp_(source.data, 0.1)


def train_with_registered_state(total):
    state = create_state()
    job = Job(model, optimizer, dataset, shuffle=False, **BATCH_SIZES, state=state)
    for step in job.steps(total=total):
        train_step(step)
        finish_step(state)
        if step.number == 3:
            wait_for_replicas(job, 2)
    if job.is_leader:
        torch.save([model.state_dict(), state["ema"].state_dict()], "weights.pt")


def train_plain_pytorch(total):
    state = create_state()
    for index in range(total):
        optimizer.zero_grad()
        model(dataset.view(5, 12, 4)[index % 5]).square().mean().backward()
        optimizer.step()
        finish_step(state)
    torch.save([model.state_dict(), state["ema"].state_dict()], "expected.pt")


def change_weights_before_later_batches():
    model.padding = nn.Parameter(torch.ones(2_000_000))
    job = Job(model, optimizer, dataset, **BATCH_SIZES)
    for step in job.steps(total=10):
        if step.number > 1:
            model.padding.data.add_(1)
        train_step(step)
        if step.number in (3, 7):
            wait_for_replicas(job, 2)
    assert model.padding.unique().tolist() == [10]


run_case(globals())
