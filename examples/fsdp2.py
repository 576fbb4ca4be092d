"""A regression whose replicas are sharded by FSDP2.

everstep run script=examples/fsdp2.py replicas=2 ranks_per_replica=2
"""

import argparse

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import TensorDataset

from everstep.trainer import Job, bind_device

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--save", default="weights.pt")
options = parser.parse_args()

device = bind_device()
dist.init_process_group(dist.get_default_backend_for_device(device))  # of this replica's ranks
mesh = init_device_mesh(device.type, (dist.get_world_size(),))

torch.manual_seed(0)
points = torch.randn(4800, 8)
dataset = TensorDataset(points, points.sin().sum(dim=1, keepdim=True))
model = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 1))
for module in (model[0], model):
    fully_shard(module, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

job = Job(model, optimizer, dataset, global_batch_size=96, micro_batch_size=12)
for step in job.steps(total=options.steps):
    for inputs, targets in step.batches():
        step.backward(nn.functional.mse_loss(model(inputs.to(device)), targets.to(device)))
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    if job.is_leader and step.number % 10 == 0:
        print(f"step {step.number}: loss {step.loss:.3f}")

weights = {name: shards.full_tensor() for name, shards in model.state_dict().items()}  # on every rank
if job.is_leader:
    torch.save(weights, options.save)
dist.destroy_process_group()
