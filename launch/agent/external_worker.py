"""One rank of an external replica, which the user starts with torchrun and which therefore has no agent."""

import json
import os
import secrets
import socket
import threading
import time
from contextlib import suppress
from datetime import timedelta
from typing import NoReturn

import torch.distributed as dist
from msgspec import msgpack, structs

from everstep.configs.derived import get_controller_config
from everstep.launch.agent import shared_state, worker
from everstep.launch.agent.replica_process import ReplicaProcess
from everstep.launch.controller.failover import ControllerLease, read_controller_lease
from everstep.launch.inventory import get_location, read_inventory
from everstep.launch.node.services import create_assignment_template
from everstep.launch.run_state.job_spec import JobSpec, read_run_result
from everstep.launch.run_state.run_dir import RunDir
from everstep.launch.system.network import get_source_address
from everstep.recovery import protocol, store_keys
from everstep.recovery.errors import EXIT_FAILED, EXIT_FINISHED, EXIT_STOPPED
from everstep.recovery.protocol import Heartbeat, Placement, StartRequest
from everstep.recovery.signed_store import SignedStore, Signer
from everstep.recovery.store_address import StoreAddress
from everstep.recovery.store_client import Reporter

# In torchrun's store, rank 0 publishes what it reads from the controller's store under these keys.
_START_KEY = "start"
_EXIT_KEY = "exit"


class ExternalRank:
    """Runs the user's script, with two threads that perform the agent's duties."""

    def __init__(self, job_spec: JobSpec, run_dir: RunDir, lease: ControllerLease) -> None:
        self._job_spec = job_spec
        self._run_dir = run_dir
        self._config = get_controller_config(job_spec.settings)
        self._rank = int(os.environ["RANK"])
        local_rank = int(os.environ["LOCAL_RANK"])
        self._terminal = os.fdopen(os.dup(2), "w")  # the script's output goes to the run directory
        store = next(dist.rendezvous("env://", timeout=timedelta(seconds=self._config.timeout_s)))[0]
        self._replica_store = dist.PrefixStore(f"external/{os.environ['TORCHELASTIC_RESTART_COUNT']}", store)
        self._name = self._replica_store.compare_set("name", "", f"guest-{secrets.token_hex(3)}").decode()
        self._building = get_location(
            read_inventory(job_spec.settings.inventory), socket.gethostname()
        ).building
        # Only this process uses the memory, and its entry is the last one.
        self._replica_state = shared_state.HostSharedState(range(1), local_rank + 1, 0).replicas[0]
        self._template = create_assignment_template(job_spec, run_dir)
        self._store_address = StoreAddress(can_fail_over=True)
        self._store_address.set(lease.address)
        self._reporter = Reporter(
            self._template,
            f"{self._name} {self._rank}",
            0,
            self._config.hang_timeout_s,
            self._store_address,
            keeps_connection=self._rank == 0,
        )
        self._signed_store = SignedStore(self._replica_store, Signer(self._reporter.secret, self._name))
        self._start_request: StartRequest | None = None
        self._has_start = threading.Event()

    def run(self) -> None:
        self._store_address.start_closing_stale_connections()
        for task in (self._monitor_job, self._run_heartbeat_loop if self._rank == 0 else self._follow_rank0):
            threading.Thread(target=task, name="everstep-external", daemon=True).start()
        if not self._has_start.wait(self._config.timeout_s) or not self._start_request:
            self._exit(
                EXIT_FAILED,
                f"the job has not started this replica within timeout_s={self._config.timeout_s:g}",
            )
        member = self._start_request.member
        job_spec = self._job_spec
        self._print_line(f"This is replica {member.replica}. Its output is in {self._run_dir.logs}.")
        assignment = structs.replace(
            self._template,
            host_address=get_source_address(self._store_address.get()),
            **structs.asdict(self._start_request),
        )
        os.environ[worker.ARGV_VARIABLE] = json.dumps([job_spec.script, *job_spec.arguments])
        os.environ[worker.RUN_DIR_VARIABLE] = str(self._run_dir.root)
        self._reporter.send(protocol.Spawned(member, self._rank, os.getpid(), os.getppid()))
        worker.run_rank(assignment, self._replica_state, self._store_address)
        if self._replica_store.add("done", 1) == self._config.rank_count:
            self._reporter.send(protocol.Exited(member, None))
        threading.Event().wait(self._config.once_timeout_s)  # another thread exits when the job ends

    def _monitor_job(self) -> None:
        """Follow controller failovers, and exit when the script fails or the job ends."""
        rank_state = self._replica_state.ranks[-1]
        while self._run_dir.is_in_use():
            if lease := read_controller_lease(self._run_dir):
                self._store_address.set(lease.address)
            if failure := rank_state.failure:
                self._exit(EXIT_FAILED, failure.details or failure.summary)
            time.sleep(self._config.heartbeat_s)
        run_result = read_run_result(self._run_dir)
        if run_result and run_result.exit_code in (EXIT_FINISHED, EXIT_STOPPED):
            self._exit(EXIT_FINISHED, "The job has ended.")
        self._exit(
            EXIT_FAILED, f"The job has failed: {run_result.message}" if run_result else "The job was killed."
        )

    def _run_heartbeat_loop(self) -> None:
        """Send heartbeats from rank 0, as a host of its own, and follow that host's placement."""
        replica = None
        while True:
            progress_reports = (replica.get_progress(),) if replica else ()
            heartbeat = Heartbeat(
                self._name,
                os.getpid(),
                progress_reports=progress_reports,
                building=self._building,
                is_external=True,
            )
            self._reporter.send(heartbeat, can_resend=False)
            if published := self._reporter.peek(store_keys.get_placement_key(self._name)):
                starts = msgpack.decode(published, type=Placement).starts
                if self._start_request and self._start_request not in starts:
                    self._exit_after_removal()
                if starts and not self._start_request:
                    self._signed_store.set(_START_KEY, msgpack.encode(starts[0]))
                    self._accept_start(starts[0])
                    replica = ReplicaProcess(self._replica_state, self._run_dir)
            time.sleep(self._config.heartbeat_s)

    def _follow_rank0(self) -> None:
        """Start and exit when rank 0 does."""
        with suppress(dist.DistError):  # torchrun's store ends with its first node
            while not (published := self._signed_store.get_or_empty(_EXIT_KEY)):
                if not self._start_request and (published := self._signed_store.get_or_empty(_START_KEY)):
                    self._accept_start(msgpack.decode(published, type=StartRequest))
                time.sleep(self._config.heartbeat_s)
            self._exit(*msgpack.decode(published, type=tuple[int, str]))

    def _accept_start(self, start_request: StartRequest) -> None:
        self._start_request = start_request
        self._replica_state.info.replica = start_request.member.replica
        self._replica_state.info.incarnation = start_request.member.incarnation
        self._has_start.set()

    def _exit_after_removal(self) -> None:
        """Exit, because the placement no longer has this replica. Returns if the quorum is unreadable."""
        if published := self._reporter.peek(store_keys.QUORUM_KEY):
            outcome = (EXIT_FAILED, f"The job has removed this replica. See {self._run_dir.events} for why.")
            if msgpack.decode(published, type=protocol.Quorum).is_finished:
                outcome = (EXIT_FINISHED, "The job has ended.")
            with suppress(dist.DistError):
                self._signed_store.compare_set(_EXIT_KEY, b"", msgpack.encode(outcome))
            self._exit(*outcome)

    def _print_line(self, text: str) -> None:
        print(f"everstep, rank {self._rank}: {text}", file=self._terminal, flush=True)

    def _exit(self, exit_code: int, text: str) -> NoReturn:
        self._print_line(text)
        os._exit(exit_code)
