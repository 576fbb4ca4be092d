"""The host agent: it runs the replicas that the controller places on a host, and reports on them."""

import math
import multiprocessing
import os
import select
import signal
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec
from msgspec import msgpack, structs

from everstep.launch.agent.gpus import HostGpus
from everstep.launch.agent.replica_process import ReplicaProcess
from everstep.launch.agent.shared_state import HostSharedState, ReplicaSharedState
from everstep.launch.agent.torchrun import Program, start_replica
from everstep.launch.inventory import Location
from everstep.launch.system.probes import ConnectivityProber
from everstep.launch.system.processes import send_signal
from everstep.recovery import store_keys
from everstep.recovery.assignment import Assignment
from everstep.recovery.controller.config import ControllerConfig
from everstep.recovery.protocol import FaultRequest, Health, Heartbeat, Injected, Placement, StartRequest
from everstep.recovery.store_address import Address, StoreAddress
from everstep.recovery.store_client import Reporter

_MIN_POLL_INTERVAL_S = 0.02
_POLL_INTERVAL_PER_RANK_S = 0.0005
_FULL_CHECK_INTERVAL_S = 0.1  # for the slower checks: torchrun and the GPUs
_STORE_TIMEOUT_S = 3.0  # a new connection then succeeds sooner than a TCP retransmission would
_FAULT_SIGNALS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP, "kill_torchrun": signal.SIGKILL}


@dataclass(frozen=True)
class HostContext:
    """What a host's agent and monitor inherit from the node supervisor, each time they start."""

    name: str
    shared_state: HostSharedState
    program: Program
    assignment_template: Assignment
    probe_address: Address | None  # None if there are no other hosts
    gpus: HostGpus
    location: Location
    config: ControllerConfig
    store_address: StoreAddress


class Agent:
    """Reconciles a host's replicas with its placement. It works on a single thread, because it forks."""

    def __init__(self, host: HostContext, parent_death_socket: socket.socket) -> None:
        self._host = host
        self._shared_state = host.shared_state
        self._parent_death_socket = parent_death_socket
        name = f"agent {host.name} {host.shared_state.boot}"
        self._reporter = Reporter(
            host.assignment_template, name, time.monotonic_ns(), _STORE_TIMEOUT_S, host.store_address
        )
        self._prober = ConnectivityProber(host.config.probe_timeout_s)
        self._placement: Placement | None = None
        self._terminations: dict[int, Iterator[None]] = {}
        self._replicas = {
            replica_state.info.replica: ReplicaProcess(replica_state, host.program.run_dir)
            for replica_state in host.shared_state.running_replicas
        }
        self._host_status = host.shared_state.host_status

    def run(self) -> None:
        """Run until the launcher exits, and then kill all replicas."""
        self._host.store_address.start_closing_stale_connections()
        heartbeat_sent_at = fully_checked_at = -math.inf
        health = None
        while self._sleep_while_parent_lives(self._get_poll_interval_s()):
            now = time.monotonic()
            # The health is read before the replicas are polled, so that failure reports precede it.
            previous_health = health
            health = self._host_status.get_health(now)
            have_silent_peers_changed = self._prober.poll(now)
            is_heartbeat_due = (
                health != previous_health  # or a replica would be restarted on the GPU that has just failed
                or have_silent_peers_changed
                or now - heartbeat_sent_at >= self._host.config.heartbeat_s
            )
            is_full_check = is_heartbeat_due or now - fully_checked_at >= _FULL_CHECK_INTERVAL_S
            if is_full_check:
                fully_checked_at = now
            for replica_id, replica in self._replicas.items():
                if replica_id not in self._terminations:
                    for report in replica.poll_events(is_full_check=is_full_check):
                        self._reporter.send(report)
            if is_heartbeat_due:
                heartbeat_sent_at = now
                multiprocessing.active_children()  # reaps the torchruns that have ended
                self._send_heartbeat(health)
            if self._placement:
                self._reconcile_placement(self._placement)
        self._shared_state.kill_all()

    def _get_poll_interval_s(self) -> float:
        rank_count = len(self._replicas) * self._host.program.ranks_per_host
        return max(_MIN_POLL_INTERVAL_S, _POLL_INTERVAL_PER_RANK_S * rank_count)

    def _sleep_while_parent_lives(self, seconds: float) -> bool:
        """Sleep for `seconds`. Returns False, early, if the launcher has exited."""
        poll = select.poll()
        poll.register(self._parent_death_socket, select.POLLIN)
        return not poll.poll(1000 * seconds)

    def _send_heartbeat(self, health: Health | None) -> None:
        """Send a heartbeat and read the placement. Kill the replicas after `timeout_s` with no controller."""
        host = self._host
        prober = self._prober
        reporter = self._reporter
        heartbeat = Heartbeat(
            host.name,
            os.getpid(),
            self._shared_state.boot,
            host.probe_address,
            tuple(replica.get_progress() for replica in self._replicas.values()),
            self._host_status.last_fault_number,
            prober.select_unreachable(self._placement.probe_targets if self._placement else ()),
            *host.location,
            health,
            bool(self._host_status.preemption_noticed_at),
            silent_peers=prober.get_silence_durations(time.monotonic()),
        )
        reporter.send(heartbeat, wait=False, can_resend=False)
        if (published := reporter.peek(store_keys.get_placement_key(host.name))) is not None:
            self._host_status.controller_reached_at = time.monotonic()
            if (
                published
                and (placement := msgpack.decode(published, type=Placement)).boot_count
                == heartbeat.boot_count
            ):
                self._placement = placement
                prober.set_targets(placement.monitored_peers | placement.probe_targets)
            if host.config.power_budget_w and (watts := reporter.peek(store_keys.POWER_KEY)):
                self._host_status.ceiling_w = float(watts)
        if time.monotonic() - self._host_status.controller_reached_at > host.assignment_template.timeout_s:
            self._shared_state.kill_all()

    def _reconcile_placement(self, placement: Placement) -> None:
        """Terminate the replicas that `placement` lacks, start a missing one, and inject its faults."""
        expected_members = {start.member for start in placement.starts}
        for replica_id, replica in self._replicas.items():
            if replica.member not in expected_members and replica_id not in self._terminations:
                self._terminations[replica_id] = replica.terminate(
                    should_dump_stacks=replica.member in placement.stack_dumps
                )
        for replica_id, termination in list(self._terminations.items()):
            if next(termination, "done") == "done":
                del self._terminations[replica_id], self._replicas[replica_id]
        # A terminating replica still holds its GPUs, and so does a health check.
        for start in placement.starts:
            lacks_store_address = start.node_index > 0 and not start.store_address
            if start.member.replica in self._replicas or lacks_store_address:
                continue
            replica_state = self._find_free_replica_state(placement)
            if replica_state and not self._is_health_check_running():
                self._start_replica(start, replica_state)
                return  # one at a time, so that heartbeats continue
        for request in placement.fault_requests:
            if request.number > self._host_status.last_fault_number and not self._inject_fault(request):
                break

    def _is_health_check_running(self) -> bool:
        health = self._host_status.health
        return health is not None and health.state == "checking"

    def _find_free_replica_state(self, placement: Placement) -> ReplicaSharedState | None:
        for replica_state in self._shared_state.replicas:
            was_faulty = (
                replica_state.info.torchrun.pid and replica_state.info.member in placement.faulty_members
            )
            if not (replica_state.info.is_present or was_faulty):
                return replica_state
        return None

    def _start_replica(self, start: StartRequest, replica_state: ReplicaSharedState) -> None:
        host = self._host
        assignment = structs.replace(host.assignment_template, **structs.asdict(start))
        start_replica(
            host.program,
            assignment,
            replica_state,
            host.store_address,
            self._parent_death_socket,
            host.gpus.get_environment(replica_state.gpu_group),
        )
        self._replicas[start.member.replica] = ReplicaProcess(replica_state, host.program.run_dir)

    def _inject_fault(self, request: FaultRequest) -> bool:
        """Inject the requested fault. Returns False if its target is not ready, so that it is retried."""
        fault = request.fault
        replica = self._replicas.get(request.member.replica) if request.member else None
        if replica and replica.member == request.member and not self._inject_replica_fault(request, replica):
            return False
        self._host_status.last_fault_number = request.number
        if fault.kind == "kill_agent":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault.kind == "gpu_failure":
            self._host_status.injected_failure_s = fault.seconds
        if fault.kind == "outage":
            for process in self._replicas.values():
                process.replica_state.send_signal(signal.SIGSTOP)
            self._sleep_while_parent_lives(fault.seconds)
            for process in self._replicas.values():
                process.replica_state.send_signal(signal.SIGCONT)
        return True

    def _inject_replica_fault(self, request: FaultRequest, replica: ReplicaProcess) -> bool:
        """Signal the replica's processes, or pass the request to the rank that must inject it itself."""
        fault = request.fault
        local_rank = fault.rank % len(replica.replica_state.ranks)
        status = replica.replica_state.ranks[local_rank].status
        if fault.phase != "any" or fault.kind not in _FAULT_SIGNALS:
            if status.has_fault_request:
                return False
            status.fault_request = msgspec.json.encode(request)
            status.has_fault_request = True
            return True
        targets = replica.get_rank_processes()
        if not request.all_ranks:
            targets = [targets[local_rank]]
        if fault.kind == "kill_torchrun":
            targets = [replica.find_process(replica.replica_state.info.torchrun)]
        if not all(targets):
            return False
        self._reporter.send(Injected(request.id, fault, 0, replica.member))
        send_signal(filter(None, targets), _FAULT_SIGNALS[fault.kind])
        return True
