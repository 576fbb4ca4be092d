"""Scripts that observe or delay the connections between replicas, for `test_groups.py`."""

import json
import time
from pathlib import Path
from unittest import mock

import psutil
import torch
from common import BATCH_SIZES, dataset, get_member, model, optimizer, run_case, train_step
from quorums import wait_for_replicas
from reference import ReferenceJob, collect_state
from torch import nn

from everstep.recovery.replica.transports import GlooTransport
from everstep.recovery.worker_context import get_worker_context
from everstep.trainer import Job

LAST_STEP = 8


def wait_for_file(name):
    while not Path(name).exists():
        time.sleep(0.01)


def record_connections(replica_count=1, is_reference=False):
    """Train a model with buffers, and write this process's TCP connections after each step."""
    torch.default_generator.manual_seed(0)
    network = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
    sgd = torch.optim.SGD(network.parameters(), lr=0.1)
    job = (ReferenceJob if is_reference else Job)(
        network, sgd, dataset, global_batch_size=288, micro_batch_size=4
    )
    for step in job.steps(total=LAST_STEP):
        for batch in step.batches():
            step.backward(network(batch).square().mean())
        sgd.step()
        if step.number == 2:
            step.record("once", job.once(lambda: 1.0))
        if replica_count > 1 and step.number > 1:
            connections = [
                (connection.laddr.port, connection.raddr.port)
                for connection in psutil.Process().net_connections("tcp")
                if connection.status == psutil.CONN_ESTABLISHED
            ]
            Path(f"connections-{step.number}-{get_member(job).replica}").write_text(json.dumps(connections))
            if step.number == 4:
                wait_for_replicas(job, replica_count)
    if job.is_leader:
        torch.save(
            collect_state(network, [sgd]), "reference.pt" if is_reference else f"final-{replica_count}.pt"
        )


def delay_connections(should_delay, marker_name):
    """Make each group for which `should_delay()` is true connect only once `marker_name` exists."""
    connect = GlooTransport.connect

    def connect_after_marker(transport, connection):
        if should_delay():
            Path("delayed").touch()
            wait_for_file(marker_name)
        connect(transport, connection)

    mock.patch.object(GlooTransport, "connect", connect_after_marker).start()


def repair_after_reassigned_work():
    """After step 1, a group connects only once a survivor has computed a micro-batch of the lost lane."""
    delay_connections(lambda: get_worker_context().activity.step > 1, "reassigned")
    job = Job(model, optimizer, dataset, **BATCH_SIZES)
    for step in job.steps(total=LAST_STEP):
        for count, batch in enumerate(step.batches(), 1):
            step.backward(model(batch).square().mean())
            if count == 3:
                Path("reassigned").touch()
        optimizer.step()


def connect_joiner_late():
    """A restarted replica begins to connect in step 3, and continues only when the others are in step 6."""
    delay_connections(lambda: get_worker_context().assignment.is_rejoining, "step-6")
    job = Job(model, optimizer, dataset, **BATCH_SIZES)
    for step in job.steps(total=LAST_STEP):
        train_step(step)
        while step.number == 3 and len(job._client.quorum.members) < 3:
            time.sleep(0.01)
        if step.number == 6:
            Path("step-6").touch()
            wait_for_replicas(job, 3)


run_case(globals())
