"""Hooks move gradients out of `.grad` during the backward, which must not change a result silently."""

import pytest
import torch
from small_job import DATA, make_job
from torch import nn
from torch.utils.checkpoint import checkpoint

from everstep.trainer import LoopError


def compute_gradient(depths, **options):
    """Run one micro-batch per depth, which is the index of times that it passes through the layer."""
    torch.manual_seed(0)
    sizes = {"global_batch_size": len(depths), "micro_batch_size": 1}
    model, _, job = make_job(dataset=lambda step, index, rank: depths[index], **sizes)
    for step in job.steps(total=1):
        for depth in step.batches():
            x = model(DATA).detach().requires_grad_()
            for _ in range(depth):
                x = checkpoint(model, x, **options)
            step.backward((x if depth else model(x)).mean())
    return model.weight.grad


def test_a_gradient_that_is_accumulated_in_parts_is_summed_completely():
    depths = [1, 1, 3, 2]
    expected = compute_gradient(depths, use_reentrant=False)
    torch.testing.assert_close(compute_gradient(depths, use_reentrant=True), expected)


def test_a_gradient_part_that_arrives_after_collection_is_an_error():
    model, _, job = make_job()
    with pytest.raises(LoopError, match=r"several parts.*use_reentrant=False"):
        for step in job.steps(total=1):
            for index, batch in enumerate(step.batches()):
                x = checkpoint(model, batch.requires_grad_(), use_reentrant=True) if index else batch
                step.backward(model(x).mean())


@pytest.mark.parametrize("micro_batch", [0, 1])
def test_a_second_backward_is_an_error(micro_batch):
    model, _, job = make_job()
    with pytest.raises(LoopError, match=r"\.grad was used after step.backward"):
        for step in job.steps(total=1):
            for index, batch in enumerate(step.batches()):
                step.backward(model(batch).mean())
                if index == micro_batch:
                    model(batch).mean().backward()


def test_clipping_inside_the_loop_over_batches_is_an_error():
    model, _, job = make_job()
    with pytest.raises(LoopError, match="Clip or read gradients after"):
        for step in job.steps(total=1):
            for batch in step.batches():
                step.backward(model(batch).mean())
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
