"""A `Job` with a tiny model, which runs in the test process."""

import torch
from torch import nn

from everstep.trainer import Job

DATA = torch.arange(10.0).view(10, 1)


def make_job(model=None, optimizer=None, dataset=DATA, **options):
    """Return a model, an optimizer and a `Job` for them. `options` are passed to `Job`."""
    model = model or nn.Linear(1, 1)
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.01)
    options = {"global_batch_size": 4, "micro_batch_size": 2} | options
    return model, optimizer, Job(model, optimizer, dataset, **options)
