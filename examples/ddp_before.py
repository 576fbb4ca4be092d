"""A regression, trained with DistributedDataParallel."""

import argparse
from itertools import count, islice

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--in-order", action="store_true", help="don't shuffle")
parser.add_argument("--save", default="weights.pt")
options = parser.parse_args()

dist.init_process_group()
device = torch.device("cuda", dist.get_node_local_rank()) if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
points = torch.randn(4800, 8)
dataset = TensorDataset(points, points.sin().sum(dim=1, keepdim=True))
model = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 1)).to(device)
wrapped = DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.steps)

sampler = DistributedSampler(dataset, shuffle=not options.in_order)
loader = DataLoader(dataset, batch_size=96 // dist.get_world_size(), sampler=sampler)


def endless_batches():
    for epoch in count():
        sampler.set_epoch(epoch)
        yield from loader


for number, (inputs, targets) in enumerate(islice(endless_batches(), options.steps), 1):
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(wrapped(inputs.to(device)), targets.to(device))
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    scheduler.step()
    if dist.get_rank() == 0 and number % 100 == 0:
        print(f"step {number}: loss {loss.item():.3f}")

if dist.get_rank() == 0:
    torch.save(model.state_dict(), options.save)
dist.barrier()
dist.destroy_process_group()
