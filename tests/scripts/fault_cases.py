"""Training loops that hang, stall, crash or compute wrong gradients, for `test_faults.py`."""

import ctypes
import os
import time
from pathlib import Path

import torch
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

from everstep.recovery.worker_context import get_worker_context
from everstep.trainer import Job


def run_loop(total=8, before_backward=None, after_update=None):
    """Train, and call `before_backward(job, step, batch)` and `after_update(job, step)` if they are given."""
    job = Job(model, optimizer, dataset, **BATCH_SIZES)
    for step in job.steps(total=total):
        for batch in step.batches():
            loss = model(batch).square().mean()
            if before_backward:
                before_backward(job, step, batch)
            step.backward(loss)
        optimizer.step()
        if after_update:
            after_update(job, step)


def hang_in_loader_worker():
    def make_batch(step, index, data_rank):
        if (step, index) == (6, 1) and is_first_call("hung"):
            time.sleep(600)
        return dataset[step + index :][:2]

    for step in Job(model, optimizer, make_batch, num_workers=1, **BATCH_SIZES).steps(total=8):
        train_step(step)


def hang_after_loop():
    def upload():
        time.sleep(600)

    run_loop(total=1)
    upload()


def hang_holding_gil():
    def hang(job, step):
        member = get_member(job)
        if (member.replica, member.incarnation, step.number) == (1, 0, 4):
            ctypes.PyDLL(None).sleep(600)

    run_loop(after_update=hang)


def compute_and_evaluate_slowly():
    def compute(job, step, batch):
        if step.number == 7 and is_first_call("computed"):
            deadline = time.time() + 3
            while time.time() < deadline:
                pass

    def evaluate(job, step):
        job.once(lambda: time.sleep(3 if step.number == 2 else 0))
        if job.is_leader and step.number == 4:
            time.sleep(3)

    run_loop(before_backward=compute, after_update=evaluate)


def stall_on_one_micro_batch():
    def stall(job, step, batch):
        if step.number == 4 and torch.equal(batch, job._micro_batches[4, 0]):
            time.sleep(3)

    run_loop(before_backward=stall)


def stall_once_per_replica():
    def stall(job, step, batch):
        if step.number == 4 and is_first_call(f"stalled-{get_member(job).replica}"):
            time.sleep(2)

    run_loop(before_backward=stall)


def stall_after_rejoin():
    def stall(job, step, batch):
        if get_member(job).incarnation > 0 and step.number > 1 and is_first_call("stalled"):
            time.sleep(2)

    def wait_for_rejoin(job, step):
        if step.number == 4:
            wait_for_replicas(job, 2)

    run_loop(before_backward=stall, after_update=wait_for_rejoin)


def die_in_long_evaluation():
    def evaluate(step):
        if step.number == 3 and is_first_call("died"):
            time.sleep(3)
            kill_self()

    run_loop(after_update=lambda job, step: job.once(lambda: evaluate(step)))


def evaluate_until_released():
    def evaluate():
        with Path("evaluations").open("a") as log:
            log.write("x")
        while not Path("release").exists():
            time.sleep(0.02)
        return os.getpid()

    def record_result(job, step):
        if step.number == 2:
            Path(f"result-{job.once(evaluate)}").touch()

    run_loop(total=3, after_update=record_result)


def add_gradient_noise():
    def set_gradient(job, step, batch):
        model.bias.grad = torch.full((1,), time.time_ns() % 10**6 / 1e9)

    run_loop(before_backward=set_gradient)


def train_on_non_finite_sample(value):
    dataset[41] = float(value)
    for step in Job(model, optimizer, dataset, shuffle=False, **BATCH_SIZES).steps(total=5):
        train_step(step)
        assert model.weight.isfinite().all()


def crash_repeatedly():
    """While the file `broken` exists, replica 1 dies in step 4 and after every restart."""

    def crash(job, step, batch):
        member = get_member(job)
        if member.replica == 1 and Path("broken").exists() and (member.incarnation > 0 or step.number == 4):
            kill_self()

    run_loop(before_backward=crash)


def load_state_forever():
    class SlowState:
        def state_dict(self):
            return {}

        def load_state_dict(self, _):
            while get_member(job).incarnation == 1:
                time.sleep(0.05)
                get_worker_context().status.record_progress()  # as each chunk of a transfer would

    job = Job(model, optimizer, dataset, state={"slow": SlowState()}, **BATCH_SIZES)
    for step in job.steps(total=9):
        train_step(step)
        if step.number in (3, 7):
            wait_for_replicas(job, 2)


run_case(globals())
