"""The iterator that `job.steps()` returns."""

from itertools import islice

import torch

from everstep.trainer import Job


def test_a_held_iterator_can_be_consumed_in_parts():
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    job = Job(model, optimizer, torch.ones(12, 4), global_batch_size=4, micro_batch_size=2)
    steps, step_numbers = job.steps(total=6), []

    def train_step(step):
        for batch in step.batches():
            step.backward(model(batch).square().mean())
        optimizer.step()
        step_numbers.append(step.number)

    train_step(next(steps))
    for step in islice(steps, 2):
        train_step(step)
    for _, step in zip(range(2), steps, strict=False):
        train_step(step)
    for step in steps:
        train_step(step)
    assert step_numbers == [1, 2, 3, 4, 5, 6]
