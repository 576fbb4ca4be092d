"""Edits its own file and the package `library` in step 1. Its test runs a copy, next to `common.py`."""

import sys
from pathlib import Path

import torch
from common import BATCH_SIZES, dataset, is_first_call, model, optimizer, train_step
from library import constants
from quorums import wait_for_replicas

from everstep.trainer import Job


def make_batch(step, index, data_rank):
    batch = dataset[step + index : step + index + 2]
    if step > 2:
        from library import loaded_late

        batch = batch * loaded_late.SCALE
    return batch


job = Job(model, optimizer, make_batch, num_workers=1, **BATCH_SIZES)
for step in job.steps(total=int(sys.argv[1])):
    optimizer.param_groups[0]["lr"] = constants.RATE
    if step.number > 2:
        from library import imported_late

        optimizer.param_groups[0]["lr"] *= imported_late.FACTOR
    train_step(step)
    if step.number == 1 and job.is_leader and is_first_call("edited"):
        Path(__file__).write_text("# a comment\n" + Path(__file__).read_text())
        for path in Path(constants.__file__).parent.glob("*.py"):
            path.write_text(path.read_text().replace("0.5", "0.125"))
    if step.number == 3:
        wait_for_replicas(job, 2)
if job.is_leader:
    torch.save(model.state_dict(), "weights.pt")
