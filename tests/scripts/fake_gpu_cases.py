"""Scripts whose model is on the device of `fake_gpu.py`, for `test_fake_gpu.py`."""

import copy
import json
from pathlib import Path
from unittest import mock

import fake_gpu
import torch
from common import BATCH_SIZES, dataset, run_case
from fake_gpu import DEVICE
from quorums import wait_for_replicas
from torch import nn

from everstep.checkpoint import Checkpointer, round_trip, state_loading
from everstep.checkpoint.state import TrainingState
from everstep.checkpoint.tensor_utils import digest_tensors, view_bytes
from everstep.trainer import Job


def create_model_and_optimizer(device):
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1)).to(device)
    return model, torch.optim.AdamW(model.parameters())


def count_synchronizations(use_device):
    device = DEVICE if use_device else "cpu"
    model, optimizer = create_model_and_optimizer(device)
    job = Job(model, optimizer, dataset, global_batch_size=24, micro_batch_size=2)
    for step in job.steps(total=4):
        observed_counts = set()
        for batch in step.batches():
            observed_counts.add(fake_gpu.synchronization_counts["MainThread"])
            batch = batch.to(device)
            weight = (batch[:, 0] > 0).sum()  # often 0, and the loss is then NaN
            step.backward(model(batch).square().sum() * weight / weight, weight)
            step.record("mean", batch.mean())
            observed_counts.add(fake_gpu.synchronization_counts["MainThread"])
        optimizer.step()
        if use_device:
            assert fake_gpu.synchronization_counts["MainThread"] > max(observed_counts)
        step.record("synchronizations", len(observed_counts) - 1)
        step.record("nccl_calls", fake_gpu.ProcessGroupNCCL2.total_call_count)


def record_allocations():
    """Append `[method name, is rejoining, bytes allocated]` to `allocated` for calls of `TrainingState`."""

    def patch_method(owner, attribute, name):
        method = getattr(owner, attribute)

        def call_and_record(*arguments, **options):
            initial_bytes = fake_gpu.allocated_bytes["MainThread"]
            result = method(*arguments, **options)
            byte_count = fake_gpu.allocated_bytes["MainThread"] - initial_bytes
            with Path("allocated").open("a") as log:
                log.write(json.dumps([name, job._client.assignment.is_rejoining, byte_count]) + "\n")
            return result

        mock.patch.object(owner, attribute, call_and_record).start()

    mock.patch("everstep.recovery.replica.state_transfer.CHUNK_BYTES", 8192).start()
    patch_method(TrainingState, "restore", "restore")
    patch_method(TrainingState, "capture", "capture")
    patch_method(state_loading, "load_tree", "load")
    patch_method(round_trip, "load_tree", "load")
    model = nn.Sequential(nn.Linear(4, 500), nn.Linear(500, 500), nn.Linear(500, 1)).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters())
    job = Job(model, optimizer, dataset, state={"ema": copy.deepcopy(model)}, **BATCH_SIZES)
    for step in job.steps(total=9):
        for batch in step.batches():
            step.backward(model(batch.to(DEVICE)).square().mean())
        optimizer.step()
        if step.number == 3:
            wait_for_replicas(job, 2)


def check_checkpointer():
    def update_weights():
        optimizer.zero_grad()
        model(dataset.to(DEVICE)).square().mean().backward()
        optimizer.step()
        return torch.cat([parameter.detach().cpu().flatten() for parameter in model.parameters()])

    model, optimizer = create_model_and_optimizer(DEVICE)
    best = {"weight": torch.ones(3).to(DEVICE)}
    with Checkpointer("saved", model, optimizer, state={"best": best}) as checkpointer:
        update_weights()
        checkpointer.save(1)
        model[0].bias.data.add_(1)  # while the copy may still be in progress
        expected = update_weights()
        optimizer.state.clear()
        assert checkpointer.restore() == 1 and best["weight"].device == DEVICE
        model[0].bias.data.add_(1)
        assert torch.equal(update_weights(), expected)


def check_digests():
    for dtype in (torch.bool, torch.bfloat16, torch.float32, torch.float64):
        for size in (0, 1, 256, 1000):
            tensor = torch.randn(size + 1).to(dtype)[1:]
            assert digest_tensors([tensor.to(DEVICE)], exact=True) == digest_tensors([tensor])
            digests = {digest_tensors([tensor.to(DEVICE)])}
            offsets = range(0, tensor.nbytes, 37)
            for offset in offsets:
                view_bytes(tensor)[offset] ^= 1 << offset % 8
                digests.add(digest_tensors([fake_gpu.OnDevice(tensor)]))
            assert len(digests) == 1 + len(offsets)

    weights = torch.randn(3072, 1024)  # more than one block
    variants = [weights, -weights, 2 * weights, weights.roll(1, 0), weights.roll(2048, 0)]
    variants += [weights * 0, weights**0]
    assert len({digest_tensors([variant.to(DEVICE)]) for variant in variants}) == len(variants)


run_case(globals())
