"""How a `Job` accumulates gradients and buffers over the micro-batches of a step."""

import torch

from everstep.trainer import Job


def test_bf16_gradients_are_summed_in_fp32():
    model = torch.nn.Linear(1, 1, bias=False, dtype=torch.bfloat16)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    job = Job(model, optimizer, torch.ones(1024, 1).bfloat16(), global_batch_size=1024, micro_batch_size=1)
    for step in job.steps(total=1):
        for batch in step.batches():
            step.backward(model(batch).sum())
    assert model.weight.grad.item() == 1  # a bf16 sum of ones stops at 256


def test_every_micro_batch_reads_the_steps_initial_buffers():
    model = torch.nn.Linear(1, 1)
    model.register_buffer("in_place", torch.zeros(1))
    model.register_buffer("replaced", torch.zeros(0), persistent=False)
    data = torch.arange(1.0, 7.0).view(6, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    options = {"shuffle": False, "buffer_reductions": {"in_place": "sum", "replaced": "first"}}
    job = Job(model, optimizer, data, global_batch_size=3, micro_batch_size=1, **options)
    seen = []
    for step in job.steps(total=2):
        for batch in step.batches():
            seen.append((model.in_place.item(), model.replaced.tolist()))
            model.in_place += batch[0]
            model.replaced = torch.cat([model.replaced, batch[0]])
            step.backward(model(batch).sum())
    assert seen == 3 * [(0, [])] + 3 * [(6, [1])]
    assert (model.in_place.item(), model.replaced.tolist()) == (21, [1, 4])
