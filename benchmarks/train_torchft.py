"""The workload under torchft's Manager. Further arguments: the replica, and `readme`, `tuned` or `spare`."""

import os
import sys
from datetime import timedelta

import torch
import torchft.manager
from torchft import Manager, ProcessGroupGloo
from torchft.checkpointing.pg_transport import PGTransport
from torchft.manager import WorldSizeMode
from workload import MICRO_BATCHES_PER_REPLICA, Training

training = Training()
replica, mode, address = int(sys.argv[3]), sys.argv[4], os.environ["MASTER_ADDR"]
model, optimizer = training.model, training.optimizer

# The Manager has no setting for the interface that its server listens on.
serve = torchft.manager.ManagerServer
torchft.manager.ManagerServer = lambda **options: serve(**options | {"bind": f"{address}:0"})


def load_state(state: dict) -> None:
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])


tuned = mode != "readme"
group = ProcessGroupGloo(timedelta(seconds=training.workload.peer_timeout_s if tuned else 5))
manager = Manager(
    pg=group,
    load_state_dict=load_state,
    state_dict=lambda: {"model": model.state_dict(), "optimizer": optimizer.state_dict()},
    min_replica_size=training.workload.replicas if mode == "spare" else 1,
    world_size_mode=WorldSizeMode.FIXED_WITH_SPARES if mode == "spare" else WorldSizeMode.DYNAMIC,
    replica_id=f"replica_{replica}",
    hostname=address,
    checkpoint_transport=PGTransport(group, timedelta(seconds=30), torch.device("cpu")),
    init_sync=not tuned,
    heartbeat_interval=timedelta(milliseconds=50 if tuned else 100),
)

# One flat all-reduce: torchft's own DistributedDataParallel crashes the survivors of a kill.
parameters = list(model.parameters())
flat = torch.zeros(sum(parameter.numel() for parameter in parameters))
for parameter, part in zip(parameters, flat.split([p.numel() for p in parameters]), strict=True):
    parameter.grad = part.view_as(parameter)

working = False
while True:
    manager.start_quorum()
    flat.zero_()
    if not working:  # a spare learns its role first, so as not to compute what would be thrown away
        manager.wait_quorum()
    if working or manager.is_participating():
        for part in range(MICRO_BATCHES_PER_REPLICA):
            batch = training.batch(manager.current_step() + 1, replica * MICRO_BATCHES_PER_REPLICA + part)
            (training.loss(model, batch) / MICRO_BATCHES_PER_REPLICA).backward()
    manager.allreduce(flat).wait()
    working = manager.is_participating()
    if manager.should_commit():
        optimizer.step()
        training.log_commit(
            manager.current_step(), manager.num_participants() * MICRO_BATCHES_PER_REPLICA, working
        )
