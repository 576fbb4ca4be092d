"""Saves on two ranks, with a programming error in the write of rank 1. Each rank records its error."""

from pathlib import Path
from unittest import mock

import torch.distributed as dist
from torch import nn

from everstep.checkpoint import Checkpointer, writer

dist.init_process_group("gloo")
rank = dist.get_rank()
model = nn.Linear(4, 4)
nn.init.constant_(model.weight, rank)  # so that each rank writes a file
if rank == 1:
    mock.patch.object(writer, "_encode_chunks", side_effect=TypeError("injected")).start()
try:
    with Checkpointer("checkpoints", model, timeout_s=60) as checkpointer:
        checkpointer.save(1)
except Exception as error:
    Path(f"error-{rank}").write_text(repr(error))
dist.destroy_process_group()
