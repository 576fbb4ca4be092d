"""Starts one replica on this host, as a torchrun job."""

import json
import math
import os
import shlex
import socket
import sys
from dataclasses import dataclass
from pathlib import Path

from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.errors import record
from torch.distributed.launcher.api import elastic_launch

from everstep.launch.agent import shared_state, worker
from everstep.launch.run_state.run_dir import RunDir
from everstep.launch.system.processes import LOG_START_MARKER, ChildProcess, exit_on_parent_death
from everstep.recovery.assignment import Assignment
from everstep.recovery.store_address import StoreAddress
from everstep.recovery.store_server import create_listener, serve_store


@dataclass(frozen=True)
class Program:
    """What a replica runs. It comes from the run's owner, never from the controller."""

    script: Path
    arguments: list[str]
    ranks_per_host: int  # on one host
    host_count: int
    address: str  # where its ranks find each other
    run_dir: RunDir


def start_replica(
    program: Program,
    assignment: Assignment,
    replica_state: shared_state.ReplicaSharedState,
    store_address: StoreAddress,
    parent_death_socket: socket.socket,
    environment: dict[str, str],
) -> None:
    """Fork a torchrun process, which forks the ranks, and record it in `replica_state`."""
    member = assignment.member
    listener = create_listener(
        program.address
    )  # for the replica's own store, which only its first host serves
    store_host, store_port = assignment.store_address or listener.getsockname()
    arguments = [
        f"--nnodes={program.host_count}",
        f"--node-rank={assignment.node_index}",
        f"--nproc-per-node={program.ranks_per_host}",
        f"--master-addr={store_host}",
        f"--master-port={store_port}",
        f"--local-addr={program.address}",
        f"--rdzv-conf=timeout={math.ceil(assignment.timeout_s)}",
        f"--rdzv-id=replica-{member.replica}.{member.incarnation}",
        f"--log-dir={os.devnull}",
        "--max-restarts=0",
        # The agent must see an exit first. If torchrun killed the other ranks, the cause would be unclear.
        f"--monitor-interval={assignment.once_timeout_s}",
        "--signals-to-handle=SIGQUIT",  # the launcher handles the signals that stop a job
        "--start-method=fork",
        "--run-path",
        worker.__file__,  # required by the parser; the ranks run `run_rank` below instead
    ]
    title = shlex.join(["torchrun", *arguments])
    replica_info = replica_state.info

    def run_rank() -> None:
        worker.run_rank(assignment, replica_state, store_address)

    @record
    def launch_ranks() -> None:
        # This is `torchrun.main`, but with a closure as the entry point, which passes the shared memory.
        config, _, _ = torchrun.config_from_args(torchrun.parse_args(arguments))
        elastic_launch(config, run_rank)()

    def run_torchrun() -> None:
        if not replica_info.is_present or replica_info.member != member:
            return  # the agent terminated this replica before it started
        replica_info.torchrun.record_process()
        exit_on_parent_death(parent_death_socket)
        os.environ.update(environment)
        # These are not torchrun arguments, because torchrun would expand `$` and parse its own options.
        os.environ[worker.ARGV_VARIABLE] = json.dumps([str(program.script), *program.arguments])
        os.environ[worker.RUN_DIR_VARIABLE] = str(program.run_dir.root)
        # torchrun adopts this store. Each start has a new one, so it can't read stale keys.
        _store = None if assignment.node_index else serve_store(listener, assignment.timeout_s)
        print(f"{LOG_START_MARKER} {member.incarnation}: {title}", file=sys.stderr)
        launch_ranks()

    for rank_state in replica_state.ranks:
        rank_state.clear()
    replica_info.replica = member.replica
    replica_info.incarnation = member.incarnation
    replica_info.node = assignment.node_index
    replica_info.port = store_port if program.host_count > 1 and not assignment.node_index else 0
    replica_info.torchrun.pid = 0
    replica_info.is_present = True
    with listener:
        child = ChildProcess(title, program.run_dir.get_replica_log(member.replica, None), run_torchrun)
    replica_info.torchrun.record_process(child.pid)
