"""Under torchrun, with no Job: `save` in three ways, or `restore` each and compare."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from everstep.checkpoint import Checkpointer, CheckpointReader, CheckpointWriter

dist.init_process_group("gloo")
is_saving = sys.argv[1] == "save"
for kind in ("fsdp", "ddp", "dcp"):
    torch.manual_seed(is_saving)
    model = nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 1))  # some ranks get empty shards
    if kind == "ddp":
        model = DistributedDataParallel(model)
    else:
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters())
    cursor = {"sample": 10 * dist.get_rank()} if is_saving else {}
    with Checkpointer(kind, model, optimizer, state={"cursor": cursor}) as checkpointer:
        if is_saving and kind == "dcp":
            dcp.save({"model": model.state_dict()}, storage_writer=CheckpointWriter(kind, 1))
        elif is_saving:
            model(torch.randn(3, 5)).sum().backward()
            optimizer.step()
            checkpointer.save(1)
        elif kind == "dcp":
            dcp.load({"model": model.state_dict()}, storage_reader=CheckpointReader(kind))
        else:
            assert checkpointer.restore() == 1
            assert kind == "fsdp" or cursor["sample"] == [0, 10, 0][dist.get_rank()]
    tensors = [
        tensor
        for parameter in model.parameters()
        for tensor in (parameter, *optimizer.state[parameter].values())
    ]
    full_tensors = [tensor.full_tensor() if isinstance(tensor, DTensor) else tensor for tensor in tensors]
    if not is_saving:
        torch.testing.assert_close(full_tensors, torch.load(f"{kind}.pt"), rtol=0, atol=0)
        Path(f"restored-{kind}-{dist.get_rank()}").touch()
    elif dist.get_rank() == 0:
        torch.save(full_tensors, f"{kind}.pt")
dist.barrier()
dist.destroy_process_group()
