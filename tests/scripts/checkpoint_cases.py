"""Training scripts for the tests of stopping, resuming and restoring a run."""

import atexit
import multiprocessing
import time
from pathlib import Path

import torch
from common import (
    BATCH_SIZES,
    dataset,
    is_first_call,
    kill_self,
    model,
    optimizer,
    run_case,
    train_step,
)
from quorums import wait_for_replicas
from torch import nn

from everstep.trainer import Job


def exit_at_start():
    raise SystemExit("the script must not start")


def train_with_exit_handler():
    atexit.register(Path("cleaned up").touch)
    for step in Job(model, optimizer, dataset, **BATCH_SIZES).steps(total=10**9):
        train_step(step)


def train_with_changes(
    total=4, first_sample_index=0, sample_offset=0, has_extra_parameter=False, lr=0.1, **job_options
):
    """With the defaults, this is the original run. Each argument changes one thing that a resume compares."""
    if has_extra_parameter:
        model.extra = nn.Parameter(torch.ones(1))
    optimizer.param_groups[0]["lr"] = lr
    samples = dataset[first_sample_index:] + sample_offset
    for step in Job(model, optimizer, samples, **BATCH_SIZES | job_options).steps(total=total):
        train_step(step)


def stop_at_step_4():
    job = Job(model, optimizer, dataset, **BATCH_SIZES)
    job.once(lambda: model(dataset).mean().item())
    for step in job.steps(total=9):
        train_step(step)
        if step.number == 4:
            job.stop()
    if job.is_leader:
        with Path("after").open("a") as file:
            print(step.loss, file=file)


def wait_for_checkpoint(_):
    Path("evaluating").touch()
    while not list(Path("run/checkpoints").glob("*/manifest.json")):
        time.sleep(0.05)


def evaluate_in_pool_until_saved():
    def evaluate():
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.map(wait_for_checkpoint, [0])

    job = Job(model, optimizer, dataset, **BATCH_SIZES)
    for step in job.steps(total=9):
        train_step(step)
        if step.number == 4:
            job.once(evaluate)


def modify_weights_before_loop(total):
    job = Job(model, optimizer, dataset, **BATCH_SIZES)
    initial_mean = job.once(lambda: model(dataset).mean().item())
    nn.init.ones_(model.weight)
    for step in job.steps(total=total):
        for batch in step.batches():
            step.backward((model(batch) - initial_mean).square().mean())
        optimizer.step()


def add_parameter_group(total):
    optimizer.param_groups[0]["params"] = [model.weight]
    job = Job(model, optimizer, dataset, **BATCH_SIZES)
    for step in job.steps(total=total):
        if step.number == 4:
            optimizer.add_param_group({"params": [model.bias]})
        train_step(step)
        if step.number == 1:
            assert job.once(lambda: "evaluated") == "evaluated" and step.loss > 0
        if step.number == 7:
            wait_for_replicas(job, 2)


def die_in_step_19():
    for step in Job(model, optimizer, dataset, **BATCH_SIZES).steps(total=50):
        if step.number == 19:
            kill_self()
        train_step(step)


def die_after_loop():
    for step in Job(model, optimizer, dataset, **BATCH_SIZES).steps(total=3):
        train_step(step)
    if is_first_call("killed"):
        kill_self()
    torch.save(model.state_dict(), "weights.pt")


def scale_loss_by_unregistered_counter():
    steps = Job(model, optimizer, dataset, **BATCH_SIZES).steps(total=9)
    # everstep rejects a counter from `enumerate` before training. One from `zip` shows only after a restore.
    for iteration_count, step in zip(range(1, 99), steps, strict=False):
        for batch in step.batches():
            step.backward(model(batch).square().mean() / iteration_count)
        optimizer.step()


def modify_weights_before_batches():
    model.padding = nn.Parameter(torch.ones(8_000_000))  # The snapshot of step 3 then overlaps with step 4.
    for step in Job(model, optimizer, dataset, **BATCH_SIZES).steps(total=6):
        if step.number == 4:
            model.bias.data.add_(1)
            model.padding.data[-1] += 1
            model.weight.data.mul_(2)
        train_step(step)


if __name__ == "__main__":
    run_case(globals())
