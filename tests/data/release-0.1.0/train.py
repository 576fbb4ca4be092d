"""The script of the stored run. It appends the sample indices of each micro-batch to `samples.jsonl`."""

import argparse
import json
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

from everstep.trainer import Job

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, required=True)
parser.add_argument("--seed", type=int, default=7)
parser.add_argument("--dataset-size", type=int, default=22)
parser.add_argument("--first-index", type=int, default=0)
options = parser.parse_args()


def make_values(*shape):
    """Multiples of 1/8, which have the same bits on every CPU."""
    return (torch.arange(torch.Size(shape).numel()) * 5 % 13 - 6).view(shape) / 8


model = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 1))
model.load_state_dict({name: make_values(*value.shape) for name, value in model.state_dict().items()})
model.register_buffer("scale", torch.tensor(0.5))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=3, gamma=0.5)
dataset = TensorDataset(
    torch.arange(options.dataset_size) + options.first_index, make_values(options.dataset_size, 4)
)

job = Job(
    model,
    optimizer,
    dataset,
    global_batch_size=6,
    micro_batch_size=3,
    seed=options.seed,
    state={"scheduler": scheduler},
)
for step in job.steps(total=options.steps):
    for indices, inputs in step.batches():
        with Path("samples.jsonl").open("a") as log:
            log.write(json.dumps([step.number, indices.tolist()]) + "\n")
        noise = torch.randint(8, inputs.shape) / 8
        step.backward((model.scale * model(inputs + noise) - 1).square().mean())
    optimizer.step()
    scheduler.step()
    step.record("lr", scheduler.get_last_lr()[0])
