"""Training loops whose result could differ between replicas or after a fault, for `test_determinism.py`."""

import os
import random
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from common import (
    BATCH_SIZES,
    dataset,
    get_member,
    is_first_call,
    kill_self,
    model,
    optimizer,
    run_case,
    train_step,
)
from quorums import wait_for_replicas
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

from everstep.trainer import Job


def shard_model():
    """Apply FSDP2 to `model`, and return an optimizer of its sharded parameters."""
    dist.init_process_group("gloo")
    return torch.optim.SGD(fully_shard(model).parameters(), lr=0.1)


def train_step_with(step, model, optimizer):
    for batch in step.batches():
        step.backward(model(batch).square().mean())
    optimizer.step()


def train(total=3, dataset=dataset, **options):
    for step in Job(model, optimizer, dataset, **BATCH_SIZES, **options).steps(total=total):
        train_step(step)


def record_random_numbers():
    def draw_numbers(*_):
        return torch.rand(()).item(), np.random.rand(), random.random()

    job = Job(model, optimizer, draw_numbers, **BATCH_SIZES)
    with Path(f"draws{os.getpid()}").open("w") as file:
        for step in job.steps(total=2):
            for loaded in step.batches():
                print(*loaded, *draw_numbers(), file=file)
                step.backward(model(dataset).mean())


def defer_gradient_sync():
    optimizer = shard_model()
    model.set_requires_gradient_sync(False)
    for step in Job(model, optimizer, dataset, **BATCH_SIZES).steps(total=3):
        train_step_with(step, model, optimizer)


def evaluate_on_sharded_spare(use_once):
    @torch.no_grad()
    def evaluate():
        return model(dataset).mean().item()

    optimizer = shard_model()
    job = Job(model, optimizer, dataset, **BATCH_SIZES)
    for step in job.steps(total=8):
        if step.number == 3:
            if get_member(job).replica != 1:
                time.sleep(0.3)  # so that the spare claims the call
            if use_once:
                job.once(evaluate)
            else:
                evaluate()
        train_step_with(step, model, optimizer)


def restart_with_other_environment(difference):
    if Path("killed").exists():
        if difference == "threads":
            torch.set_num_threads(3)
        else:
            torch.__version__ = "9.9"
    job = Job(model, optimizer, dataset, **BATCH_SIZES)
    for step in job.steps(total=6):
        train_step(step)
        if step.number == 2 and job.is_leader and is_first_call("killed"):
            kill_self()
        while step.number == 4 and "gave_up" not in Path("run0/events.jsonl").read_text():
            time.sleep(0.05)


def diverge_on_replica_0(step_number=None, target=None):
    job = Job(model, optimizer, dataset, **BATCH_SIZES)
    for step in job.steps(total=8):
        train_step(step)
        if step.number == step_number and get_member(job).replica == 0:
            match target:
                case "weight":
                    model.weight.data[0, 2] += 1e-6
                case "bias":
                    model.bias.data += 1
                case "lr":
                    optimizer.param_groups[0]["lr"] /= 2
                case "requires_grad":
                    model.bias.requires_grad_(False)


def use_unregistered_schedule():
    job = Job(model, optimizer, dataset, **BATCH_SIZES)
    rates = (0.1 * 0.9**count for count in range(30))
    for step in job.steps(total=30):
        train_step(step)
        optimizer.param_groups[0]["lr"] = next(rates)
        if step.number % 5 == 0:
            wait_for_replicas(job, 3)


def load_bad_sample():
    class Samples(list):
        def __getitem__(self, index):
            if index == 31:
                raise KeyError("the label is missing")
            return dataset[index]

    train(total=5, dataset=Samples(dataset), shuffle=False)


def kill_rank_1_in_one_micro_batch():
    optimizer = shard_model()
    for step in Job(model, optimizer, lambda *key: key, **BATCH_SIZES).steps(total=5):
        for key in step.batches():
            if key == (3, 1, 1) and any(is_first_call(f"kill{index}") for index in range(3)):
                kill_self()
            step.backward(model(dataset).square().mean())
        optimizer.step()


def scale_loss_by_counter():
    job = Job(model, optimizer, dataset, **BATCH_SIZES)
    for count, step in zip(range(99), job.steps(total=30), strict=False):
        for batch in step.batches():
            step.backward(model(batch).square().mean() * min(1, count / 100))
        optimizer.step()
        if step.number % 5 == 0:
            wait_for_replicas(job, 2)


def shuffle_dataset_by_pid():
    train(dataset=dataset[torch.randperm(60, generator=torch.Generator().manual_seed(os.getpid()))])


def slice_dataset_by_rank():
    train(total=2, dataset=dataset[int(os.environ["RANK"]) :: 2])


def mutate_before_batches(target):
    counters = {"step_count": 0}
    optimizer = torch.optim.AdamW([model.weight], lr=0.1)
    options = {"dict": {"state": {"counters": counters}}, "dataset": {"num_workers": 1}}.get(target, {})
    job = Job(model, optimizer, dataset, **BATCH_SIZES, **options)
    for step in job.steps(total=12):
        match target:
            case "weights":
                model.weight.data.mul_(0.9)
            case "groups" if step.number == 3:
                optimizer.add_param_group({"params": [model.bias], "lr": 0.3})
            case "dict":
                counters["step_count"] += 1
                optimizer.param_groups[0]["lr"] = 1 / (9 + counters["step_count"])
            case "dataset":
                dataset.fill_(step.number)  # like `set_epoch`, this does not reach the workers
        train_step_with(step, model, optimizer)
        if step.number == 5:
            wait_for_replicas(job, 2)


def divide_by_zero_weight():
    optimizer = shard_model()
    weight = int(os.environ["RANK"])
    for step in Job(model, optimizer, dataset, **BATCH_SIZES).steps(total=3):
        for batch in step.batches():
            step.backward((model(batch) * weight).sum() / weight, weight=weight)


class Blocks(nn.Sequential):
    def __init__(self, routing):
        super().__init__(*(nn.Linear(4, 4) for _ in range(3)))
        self.routing = routing

    def forward(self, x):
        x = self[0](x)
        if self.routing == "by rank":
            return self[1 + dist.get_rank()](x)
        if self.routing == "reentrant twice":
            return checkpoint(self[1], checkpoint(self[1], x, use_reentrant=True), use_reentrant=True)
        return self[2](self[1](x))


def train_sharded_blocks(routing="sequential", cache_enabled=False):
    dist.init_process_group("gloo")
    model = Blocks(routing)
    if routing != "by rank":
        fully_shard(model[1])
    optimizer = torch.optim.SGD(fully_shard(model).parameters(), lr=0.1)
    job = Job(model, optimizer, dataset, **BATCH_SIZES)
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=cache_enabled):
        for step in job.steps(total=4):
            train_step_with(step, model, optimizer)


def zero_gradients(step_number):
    for step in Job(model, optimizer, dataset, **BATCH_SIZES).steps(total=3):
        for batch in step.batches():
            step.backward(model(batch).mean())
        if step.number == step_number:
            optimizer.zero_grad()
        optimizer.step()


run_case(globals())
