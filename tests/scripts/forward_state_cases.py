"""Loops whose forward or evaluation mutates the model, for `test_forward_state.py`."""

import os
import time
from pathlib import Path

import torch
from common import BATCH_SIZES, dataset, model, optimizer, run_case
from quorums import wait_for_replicas
from reference import ReferenceJob, collect_state

from everstep.trainer import Job


def perturb_weights(first_step=None):
    """From `first_step` on, each micro-batch changes the weights and restores them."""
    for step in Job(model, optimizer, dataset, **BATCH_SIZES).steps(total=8):
        for batch in step.batches():
            original = model.weight.detach().clone()
            if first_step is not None and step.number >= first_step:
                with torch.no_grad():
                    model.weight += 100
                    time.sleep(0.05)  # so that other threads read the weights meanwhile
                    model.weight.copy_(original)
            step.backward(model(batch).square().mean())
        optimizer.step()


def count_in_last_lane():
    model.count = 0
    job = Job(model, optimizer, lambda step, index, _: (step, index), **BATCH_SIZES)
    for step in job.steps(total=5):
        for step_number, index in step.batches():
            if step_number >= 3 and index >= 4:
                model.count += 1
            step.backward(model(dataset).square().mean())
        optimizer.step()
        step.record("count", model.count)


def train_schedule_free():
    """Without a launcher, this trains with plain PyTorch."""
    from schedulefree import AdamWScheduleFree  # an optional dependency

    def evaluate():
        optimizer.eval()
        loss = model(dataset).square().mean().item()
        optimizer.train()
        return loss

    optimizer = AdamWScheduleFree(model.parameters(), lr=0.1)
    optimizer.train()
    is_launched = "EVERSTEP_RUN_DIR" in os.environ
    job = (Job if is_launched else ReferenceJob)(model, optimizer, dataset, **BATCH_SIZES)
    for step in job.steps(total=9):
        for batch in step.batches():
            step.backward(model(batch).square().mean())
        optimizer.step()
        step.record("held_out_loss", job.once(evaluate))
        if is_launched and step.number == 3:
            wait_for_replicas(job, 2)
    if job.is_leader:
        output_path = Path(os.environ.get("EVERSTEP_RUN_DIR", "."), "final.pt")
        torch.save(collect_state(model, [optimizer]), output_path)


run_case(globals())
