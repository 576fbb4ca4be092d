"""Three processes restore at once: from everstep's memory tier, and by `dcp.load` from the page cache."""

import sys
import time

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from saving_workload import TIMED_SAVES, Training
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from everstep.checkpoint.collectives import ObjectCollectives
from everstep.checkpoint.format import CheckpointRef
from everstep.checkpoint.restore import restore_newest
from everstep.checkpoint.state import TrainingState

training, slot = Training(), CheckpointRef(sys.argv[3], in_memory=True)
model, optimizer, path = training.model, training.optimizer, training.directory / "dcp"
state, alone = (
    TrainingState(model, [optimizer], {}),
    ObjectCollectives(60),
)  # each process is a replica of one rank
dist.init_process_group("gloo")


def get_dcp_state() -> dict:
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def restore() -> None:
    assert restore_newest(lambda: [slot], state, alone)


def load_without_optimizer_state() -> None:
    loaded = get_dcp_state()
    dcp.load(loaded, checkpoint_id=path)
    set_state_dict(model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])


def measure(attempt: int, kind: str, action) -> None:
    dist.barrier()
    started = time.perf_counter()
    action()
    training.log(kind, attempt, seconds=time.perf_counter() - started)


restore()
dcp.save(get_dcp_state(), checkpoint_id=path)
for attempt in range(TIMED_SAVES):
    measure(attempt, "restore", restore)
    targets = get_dcp_state()
    measure(attempt, "dcp.load", lambda: dcp.load(targets, checkpoint_id=path))  # noqa: B023
    targets = None
    for kind, action in (("cold restore", restore), ("cold dcp.load", load_without_optimizer_state)):
        optimizer.state.clear()
        measure(attempt, kind, action)
dist.destroy_process_group()
