"""A small classifier, trained through faults.

python examples/classifier.py
everstep run script=examples/classifier.py replicas=3 spare_replicas=1 -- --steps 2000
"""

import argparse

import torch
from torch import nn
from torch.utils.data import TensorDataset

from everstep.trainer import Job

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--save", help="where to write the final weights")
options = parser.parse_args()

torch.manual_seed(0)
points = torch.randn(5000, 2)
rings = points.norm(dim=1).long().clamp(max=2)  # the class is the ring that a point lies in
model = nn.Sequential(nn.Linear(2, 64), nn.GELU(), nn.Dropout(0.05), nn.Linear(64, 3))
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-2)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.steps)


@torch.no_grad()
def held_out_accuracy() -> float:
    model.eval()  # job.once restores the training mode
    return (model(points[4000:]).argmax(dim=1) == rings[4000:]).float().mean().item()


job = Job(
    model,
    optimizer,
    TensorDataset(points[:4000], rings[:4000]),
    global_batch_size=96,
    micro_batch_size=16,
    state={"scheduler": scheduler},
)
for step in job.steps(total=options.steps):
    for inputs, labels in step.batches():
        step.backward(nn.functional.cross_entropy(model(inputs), labels))
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    scheduler.step()
    if step.number % 100 == 0:
        accuracy = job.once(held_out_accuracy)
        if job.is_leader:
            print(f"step {step.number}: loss {step.loss:.3f}, held-out accuracy {accuracy:.1%}")

if job.is_leader and options.save:
    torch.save(model.state_dict(), options.save)
