"""Training scripts that compare their restored state with that of a plain PyTorch loop."""

import torch
from common import BATCH_SIZES, dataset, run_case
from quorums import wait_for_replicas
from torch import nn
from torch.distributed import init_device_mesh, init_process_group
from torch.distributed.fsdp import fully_shard

from everstep.trainer import Job


def get_global_batch(step_index):
    return dataset.roll(-12 * step_index, 0)[:12]


def build_training(is_changed):
    """`is_changed` freezes a layer, adds a buffer, and changes the learning rate and the schedule."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 1))
    model[0].requires_grad_(not is_changed)
    model[1].requires_grad_(False)  # until step 3
    model.register_buffer("offset", torch.ones(()) if is_changed else None)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02 if is_changed else 0.01)
    total = 12 if is_changed else 4
    return model, optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, total)


def compute_loss(model, batch):
    return (model(batch) - (model.offset or 0)).square().mean()


def train_reference():
    """Train 4 steps with the original settings and 8 with the changed ones, without everstep."""
    model, optimizer, scheduler = build_training(is_changed=False)
    for step_number in range(1, 13):
        if step_number == 5:
            old_model, old_optimizer = model, optimizer
            model, optimizer, scheduler = build_training(is_changed=True)
            model.load_state_dict(old_model.state_dict(), strict=False)
            for old, new in zip(old_model.parameters(), model.parameters(), strict=True):
                optimizer.state[new] = old_optimizer.state[old]
            for _ in range(4):
                scheduler.step()
        model[1].requires_grad_(step_number >= 3)
        optimizer.zero_grad()
        compute_loss(model, get_global_batch(step_number - 1)).backward()
        optimizer.step()
        scheduler.step()
    return model.state_dict(), optimizer.state_dict()["state"]


def train_with_settings(is_changed):
    model, optimizer, scheduler = build_training(is_changed)
    job = Job(model, optimizer, dataset, shuffle=False, state={"scheduler": scheduler}, **BATCH_SIZES)
    for step in job.steps(total=12 if is_changed else 4):
        if step.number == 3:
            model[1].requires_grad_(True)
        for batch in step.batches():
            step.backward(compute_loss(model, batch))
        optimizer.step()
        scheduler.step()
        if step.number == 8:
            wait_for_replicas(job, 2)
    if is_changed:
        torch.testing.assert_close((model.state_dict(), optimizer.state_dict()["state"]), train_reference())


class FactoredRMSprop(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            squares = parameter.grad.square().mean(1, keepdim=True)
            variance = self.state[parameter].setdefault("variance", squares).lerp_(squares, 0.1)
            columns = parameter.grad.square().sum(0, keepdim=True)  # a partial sum on each rank
            columns = self.state[parameter].setdefault("columns", columns).add_(columns)
            parameter -= 0.01 * parameter.grad / ((variance + columns).sqrt() + 1e-8)


def train_with_factored_state(total):
    init_process_group("gloo")
    reference = nn.Linear(4, 6, bias=False)
    model = nn.Linear(4, 6, bias=False)
    model.load_state_dict(reference.state_dict())
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    optimizer = FactoredRMSprop(model.parameters(), {})
    reference_optimizer = FactoredRMSprop(reference.parameters(), {})
    job = Job(model, optimizer, dataset, shuffle=False, global_batch_size=12, micro_batch_size=3)
    for step in job.steps(total=total):
        for batch in step.batches():
            step.backward(model(batch).square().mean())
        optimizer.step()
        if step.number == 3:
            wait_for_replicas(job, 2)
    for step_index in range(step.number):
        reference.zero_grad()
        reference(get_global_batch(step_index)).square().mean().backward()
        reference_optimizer.step()
    torch.testing.assert_close(model.weight.full_tensor(), reference.weight)
    variance = optimizer.state[model.weight]["variance"].full_tensor()
    torch.testing.assert_close(variance, reference_optimizer.state[reference.weight]["variance"])


if __name__ == "__main__":
    run_case(globals())
