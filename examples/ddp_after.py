"""A regression, trained with everstep."""

import argparse

import torch
from torch import nn
from torch.utils.data import TensorDataset

from everstep.trainer import Job, bind_device

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--in-order", action="store_true", help="don't shuffle")
parser.add_argument("--save", default="weights.pt")
options = parser.parse_args()

device = bind_device()
torch.manual_seed(0)
points = torch.randn(4800, 8)
dataset = TensorDataset(points, points.sin().sum(dim=1, keepdim=True))
model = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 1)).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.steps)

batching = {"global_batch_size": 96, "micro_batch_size": 16, "shuffle": not options.in_order}
job = Job(model, optimizer, dataset, **batching, state={"scheduler": scheduler})
for step in job.steps(total=options.steps):
    for inputs, targets in step.batches():
        step.backward(nn.functional.mse_loss(model(inputs.to(device)), targets.to(device)))
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    scheduler.step()
    if job.is_leader and step.number % 100 == 0:
        print(f"step {step.number}: loss {step.loss:.3f}")

if job.is_leader:
    torch.save(model.state_dict(), options.save)
