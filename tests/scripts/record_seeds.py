"""Records the random numbers that a loop draws after each reseed, in `draws-RANK.json`."""

import json
import os
import random
from pathlib import Path

import numpy as np
import torch
from torch import nn

from everstep.trainer import Job

draws = {}


def record_draws(label):
    """Draws integers, which do not depend on the CPU's kernels."""
    draws[label] = [torch.randint(1 << 16, ()).item(), np.random.randint(1 << 16), random.getrandbits(16)]


def load_batch(step, index, data_rank):
    if step == 3:
        record_draws(f"load {index}")
    return index


torch.manual_seed(0)
model = nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
job = Job(model, optimizer, load_batch, global_batch_size=4, micro_batch_size=1, seed=7)
record_draws("start")
job.once(lambda: record_draws("once before the loop"))
record_draws("after once before the loop")
for step in job.steps(total=3):  # the last step's draws replace those of earlier steps
    record_draws("step")
    for index in step.batches():
        record_draws(f"compute {index}")
        step.backward(model(torch.ones(1)).sum())
    record_draws("update")
    optimizer.step()
    for number in (1, 2):
        job.once(lambda number=number: record_draws(f"once {number}"))
        record_draws(f"after once {number}")
record_draws("end")
job.once(lambda: record_draws("once after the loop"))
record_draws("after once after the loop")
Path(f"draws-{os.environ['RANK']}.json").write_text(json.dumps(draws))
