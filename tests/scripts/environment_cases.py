"""Scripts that depend on the device, the process groups or the environment that a rank is given."""

import json
import os
import resource
import time
from pathlib import Path

import torch
import torch.distributed as dist
from common import BATCH_SIZES, dataset, model, optimizer, run_case, train_step
from quorums import wait_for_replicas
from torch import nn

from everstep.trainer import Job


def train_one_step():
    job = Job(model, optimizer, dataset, **BATCH_SIZES)
    for step in job.steps(total=1):
        train_step(step)
    return job


def record_environment():
    Path("environment").write_text(json.dumps(dict(os.environ)))
    train_one_step()


def record_open_file_limit():
    Path("limit").write_text(str(resource.getrlimit(resource.RLIMIT_NOFILE)[0]))
    train_one_step()


def record_provider():
    job = train_one_step()
    Path("provider").write_text(type(job._manager.communicator.row.host._transport._group).__name__)


def use_nondeterministic_kernel():
    job = Job(model, optimizer, dataset, **BATCH_SIZES)
    for step in job.steps(total=9):
        for batch in step.batches():
            noise = torch.zeros(1).put_(torch.tensor([0]), torch.tensor([time.time() % 1e-3]))
            step.backward(model(batch + noise).square().mean())
        optimizer.step()
        if step.number == 3:
            wait_for_replicas(job, 3)


def create_pipeline_stage(widths):
    from torch.distributed.pipelining import PipelineStage  # a slow import, which no other case needs

    dist.init_process_group("gloo")
    model = nn.Linear(4, widths[dist.get_rank()])
    _stage = PipelineStage(model, dist.get_rank(), 2, torch.device("cpu"))
    for _ in Job(model, torch.optim.SGD(model.parameters()), dataset, **BATCH_SIZES).steps(total=1):
        pass


def abort_in_native_code():
    def crash():
        os.write(2, b"collectives do not match\n")
        os.abort()

    for step in Job(model, optimizer, dataset, **BATCH_SIZES).steps(total=3):
        train_step(step)
        crash()


run_case(globals())
