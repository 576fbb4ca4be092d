"""The workload under DistributedDataParallel. A third argument saves with DCP every that many steps."""

import contextlib
import os
import sys

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel
from workload import MAX_STEP_COUNT, Training, share_gpus

share_gpus()
training = Training()
micro_batches, replicas = training.workload.micro_batches, training.workload.replicas
save_every = int(sys.argv[3]) if len(sys.argv) > 3 else 0
rank = int(os.environ["RANK"])
# torchrun's store keeps the last attempt's keys, so each attempt has a file of its own.
rendezvous = training.directory / f"rendezvous-{os.environ['TORCHELASTIC_RESTART_COUNT']}"
backend = dist.get_default_backend_for_device(training.device)
dist.init_process_group(backend, init_method=rendezvous.as_uri(), rank=rank, world_size=replicas)
model = DistributedDataParallel(training.model, gradient_as_bucket_view=True)
latest = training.directory / "latest"


def state() -> dict[str, dict]:
    return dict(zip(("model", "optimizer"), get_state_dict(model, training.optimizer), strict=True))


def checkpoint(step: int) -> str:
    return str(training.directory / f"checkpoint-{step // save_every % 2}")


saved = int(latest.read_text()) if latest.exists() else 0
if saved:
    loaded = state()
    dcp.load(loaded, checkpoint_id=checkpoint(saved))
    set_state_dict(
        model, training.optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
    )

for step in range(saved + 1, MAX_STEP_COUNT):
    training.optimizer.zero_grad()
    for part in range(micro_batches):
        with model.no_sync() if part < micro_batches - 1 else contextlib.nullcontext():
            batch = training.batch(step, rank * micro_batches + part)
            (training.loss(model, batch) / micro_batches).backward()
    training.optimizer.step()
    training.log_commit(step, replicas * micro_batches, working=True)
    if save_every and step % save_every == 0:
        dcp.save(state(), checkpoint_id=checkpoint(step))
        if rank == 0:
            latest.with_suffix(".new").write_text(str(step))
            latest.with_suffix(".new").replace(latest)
