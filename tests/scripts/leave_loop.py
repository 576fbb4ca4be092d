"""Leaves the loop over `job.steps()` in step 2, in the way that its argument names."""

import pdb
import sys
from pathlib import Path

import torch

from everstep.trainer import Job

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
job = Job(model, optimizer, torch.ones(12, 4), global_batch_size=4, micro_batch_size=2)
held_steps = job.steps(total=3) if sys.argv[1] == "break" else None
for step in held_steps or job.steps(total=3):
    for batch in step.batches():
        step.backward(model(batch).square().mean())
    optimizer.step()
    if step.number == 2 and sys.argv[1] == "break":
        break
    if step.number == 2 and sys.argv[1] == "breakpoint":
        breakpoint()
    if step.number == 2 and sys.argv[1] == "set_trace":
        pdb.set_trace()
Path("after").touch()
