"""Loops that observe when gradients are reduced and how much memory they take, for `test_overlap.py`."""

import gc
import time
from unittest import mock

import torch
from common import BATCH_SIZES, dataset, run_case
from torch import nn

from everstep.trainer import Job

BUCKET_BYTES_TARGET = "everstep.recovery.replica.gradients.BUCKET_BYTES"
MESSAGE_BYTES_TARGET = "everstep.recovery.replica.routes.MIN_MESSAGE_BYTES"


@mock.patch(MESSAGE_BYTES_TARGET, 32)
@mock.patch(BUCKET_BYTES_TARGET, 64)
def wait_for_mean_during_backward():
    first, last = nn.Linear(4, 32), nn.Linear(32, 16)
    model = nn.Sequential(first, last)
    job = Job(model, torch.optim.SGD(model.parameters(), lr=0), dataset, **BATCH_SIZES)

    def wait_for_mean(_):
        assert last.weight.grad is None
        deadline = time.monotonic() + 30
        while not (job._gradients.mean.values[-8:] == 2 * step.number).all():
            assert time.monotonic() < deadline
            time.sleep(0.001)
        step.record("overlapped", 1)

    for step in job.steps(total=3):
        for index, batch in enumerate(step.batches()):
            hidden = first(batch)
            if step.number > 1 and index == 2:
                hidden.register_hook(wait_for_mean)
            step.backward(last(hidden).sum() * step.number)


@mock.patch(MESSAGE_BYTES_TARGET, 1 << 9)
@mock.patch(BUCKET_BYTES_TARGET, 1 << 14)
def record_peak_memory(micro_batch_count):
    """Record the peak size of all tensors other than the weights, as a multiple of the model's size."""
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(64)))
    model_bytes = sum(parameter.nbytes for parameter in model.parameters())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    job = Job(model, optimizer, torch.ones(8, 64), global_batch_size=micro_batch_count, micro_batch_size=1)
    measurements = []

    def measure_memory(_):
        tensors = [value for value in gc.get_objects() if type(value) in (torch.Tensor, nn.Parameter)]
        tensors += [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
        storages = [tensor.untyped_storage() for tensor in tensors]
        bytes_by_address = {storage.data_ptr(): storage.nbytes() for storage in storages}
        measurements.append(sum(bytes_by_address.values()) / model_bytes - 1)

    for step in job.steps(total=4):
        for batch in step.batches():
            if step.number > 2:
                batch.requires_grad_().register_hook(measure_memory)
            step.backward(model(batch).sum())
        step.record("peak", max(measurements, default=0))


run_case(globals())
