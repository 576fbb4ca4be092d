"""The model, data and helpers that the small training scripts share.

Such a script defines one function for each case, and ends with `run_case(globals())`.
"""

import json
import os
import signal
import sys
from pathlib import Path

import torch
from torch import nn

torch.default_generator.manual_seed(0)
model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
dataset = torch.randn(60, 4)
BATCH_SIZES = {"global_batch_size": 12, "micro_batch_size": 2}


def run_case(cases):
    """Call the function that the first command-line argument names, with the second as its JSON arguments."""
    name, arguments = sys.argv[1:3]
    cases[name](**json.loads(arguments))


def train_step(step):
    for batch in step.batches():
        step.backward(model(batch).square().mean())
    optimizer.step()


def is_first_call(marker_name):
    """Return True in exactly one process of a test, by creating the file `marker_name`."""
    try:
        Path(marker_name).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def kill_self():
    os.kill(os.getpid(), signal.SIGKILL)


def get_member(job):
    """Return this process's `replica` and `incarnation`."""
    return job._client.member
