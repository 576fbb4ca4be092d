"""A training script whose dataset, logging call and communicator fail on request. Its argument is JSON."""

import json
import os
import random
import sys
import time
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch import nn

from everstep.recovery.replica.channel import Channel
from everstep.recovery.worker_context import get_worker_context
from everstep.trainer import Job

GLOBAL_BATCH, MICRO_BATCH = 12, 2


def create_marker(name):
    """Return True in the one call, among all processes, that creates the file `name`."""
    with suppress(FileExistsError):
        Path(name).touch(exist_ok=False)
        return True
    return False


def get_marker_age_s(name):
    create_marker(name)
    return time.time() - Path(name).stat().st_mtime


class Samples:
    """Unshuffled, so that the index of a sample gives its step."""

    def __init__(self, step_count, outage_steps=(), outage_s=2.0, stall_steps=(), stall_s=0.0):
        self.inputs = torch.randn(GLOBAL_BATCH * step_count, 4, generator=torch.Generator().manual_seed(1))
        self.outage_steps, self.outage_s = outage_steps, outage_s
        self.stall_steps, self.stall_s = stall_steps, stall_s

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        step, offset = index // GLOBAL_BATCH + 1, index % GLOBAL_BATCH
        noise = torch.rand(()) + np.random.rand() + random.random()  # before the error, which a retry undoes
        if step in self.outage_steps and get_marker_age_s(f"outage-{step}") < self.outage_s:
            raise ConnectionError("the data server is unavailable")
        if step in self.stall_steps and offset < GLOBAL_BATCH * 2 // 3:  # two lanes of three
            time.sleep(max(0.0, self.stall_s - get_marker_age_s(f"stall-{step}")))
        return self.inputs[index] + 0.1 * noise

    def load_batch(self, step, index, data_rank):
        start = (step - 1) * GLOBAL_BATCH + index * MICRO_BATCH
        return torch.stack([self[start + offset] for offset in range(MICRO_BATCH)])


def fail_transfers_from_step(first_step):
    """Make each transfer of this process raise from `first_step` on."""
    all_to_all = Channel.all_to_all

    def transfer_or_raise(*arguments, **keywords):
        if get_worker_context().activity.step >= first_step:
            raise MemoryError("no memory for the transfer")
        all_to_all(*arguments, **keywords)

    mock.patch.object(Channel, "all_to_all", transfer_or_raise).start()


def main(step_count=14, workers=0, is_function=False, log_error_steps=(), broken_links=(), **dataset_options):
    """`broken_links` lists the (replica, incarnation) pairs whose transfers raise from step 4 on."""
    torch.default_generator.manual_seed(0)
    model, samples = nn.Linear(4, 1), Samples(step_count, **dataset_options)
    job = Job(
        model,
        optimizer := torch.optim.SGD(model.parameters(), lr=0.01),
        samples.load_batch if is_function else samples,
        global_batch_size=GLOBAL_BATCH,
        micro_batch_size=MICRO_BATCH,
        shuffle=False,
        num_workers=workers,
    )
    member = job._client.member
    if [member.replica, member.incarnation] in broken_links:
        fail_transfers_from_step(4)
    for step in job.steps(total=step_count):
        for batch in step.batches():
            step.backward(model(batch).square().mean())
        optimizer.step()
        if job.is_leader and step.number in log_error_steps and create_marker(f"log-error-{step.number}"):
            raise ConnectionError("the metrics server is unavailable")
    if job.is_leader:
        torch.save(model.state_dict(), Path(os.environ["EVERSTEP_RUN_DIR"]) / "final.pt")


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
