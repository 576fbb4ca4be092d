"""A minimal job. The arguments are the total of steps and, optionally, the step that calls `job.stop()`."""

import sys

import torch
from torch import nn

from everstep.trainer import Job

total, *stop_steps = map(int, sys.argv[1:])
torch.default_generator.manual_seed(0)
model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
job = Job(model, optimizer, torch.randn(60, 4), global_batch_size=4, micro_batch_size=2)
for step in job.steps(total=total):
    for batch in step.batches():
        step.backward(model(batch).square().mean())
    optimizer.step()
    if step.number in stop_steps:
        job.stop()
