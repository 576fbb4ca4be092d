"""Scales the loss by a result of `job.once`. In step 3 it first waits while the file `hold` exists."""

import time
from pathlib import Path

import torch

from everstep.trainer import Job

torch.default_generator.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
job = Job(model, optimizer, torch.randn(60, 4), global_batch_size=12, micro_batch_size=2)
for step in job.steps(total=6):
    while step.number == 3 and Path("pause").exists():
        Path(f"holding.{job._client.member.replica}").touch()
        time.sleep(0.02)
    try:
        scale = job.once(lambda: 1 / step.number)  # noqa: B023
    except Exception:  # an invalid value must not arrive here
        scale = 1.0
    for batch in step.batches():
        step.backward(scale * model(batch).square().mean())
    optimizer.step()
