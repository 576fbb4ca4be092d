"""Training scripts for a replica of two ranks whose weights, buffers or gradient reductions differ."""

import os

import torch
import torch.distributed as dist
from common import BATCH_SIZES, dataset, model, run_case
from torch import nn
from torch.distributed.fsdp import fully_shard

from everstep.trainer import Job

RANK = int(os.environ["RANK"])


def train_and_save(module):
    optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
    for step in Job(module, optimizer, dataset, **BATCH_SIZES).steps(total=2):
        for batch in step.batches():
            step.backward(module(batch).square().mean())
        optimizer.step()
    torch.save(module.state_dict(), f"rank-{RANK}.pt")


def seed_all_layers_by_rank():
    torch.manual_seed(RANK)
    train_and_save(nn.Sequential(nn.Linear(4, 3), nn.LayerNorm(3)))


def seed_one_layer_by_rank():
    torch.manual_seed(RANK)
    train_and_save(nn.Sequential(model, nn.Linear(1, 3)))


def seed_buffer_by_rank():
    torch.manual_seed(RANK)
    module = nn.Linear(4, 2)
    module.register_buffer("mask", torch.rand(2))
    train_and_save(module)


def use_one_ddp_group_per_rank():
    dist.init_process_group("gloo")
    groups = [dist.new_group([rank]) for rank in range(2)]
    train_and_save(nn.parallel.DistributedDataParallel(model, process_group=groups[RANK]))


def set_divide_factor(factor):
    dist.init_process_group("gloo")
    fully_shard(model)
    model.set_force_sum_reduction_for_comms(True)
    model.set_gradient_divide_factor(factor)
    train_and_save(model)


if __name__ == "__main__":
    run_case(globals())
