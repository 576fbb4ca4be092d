"""Selects the targets of `everstep chaos` requests, and records the faults that have fired."""

import math
import random
from typing import get_args

from msgspec import UNSET, Struct, field, structs

from everstep.goodput import event_types
from everstep.recovery import store_keys
from everstep.recovery.assignment import HostKind, Member, ServiceKind
from everstep.recovery.controller.actions import Action, KillProcess, LogEvent, Reply, SetKey
from everstep.recovery.controller.membership import Membership
from everstep.recovery.controller.replicas import ReplicaRecord
from everstep.recovery.errors import InputError
from everstep.recovery.protocol import Chaos, FaultRequest, Injected

_STATE_PRESERVING_KINDS = ("slow", "kill_agent", *get_args(ServiceKind))


class ChaosScheduler(Struct):
    writer_pid: int | None = None
    _claims: dict[str, bytes] = field(default_factory=dict)  # of the scripted faults that fired, by id
    # By replica: the member that a requested fault will eject, and the time at which that fault expires.
    _pending_targets: dict[int, tuple[Member, float]] = field(default_factory=dict)

    def get_initial_store_actions(self) -> list[Action]:
        return [SetKey(store_keys.get_fired_key(fault_id), claim) for fault_id, claim in self._claims.items()]

    def on_request(self, request_id: str, request: Chaos, membership: Membership, now: float) -> list[Action]:
        """Inject the requested fault, or raise `InputError` to reject it."""
        fault = request.fault
        rank_count = membership.config.rank_count
        if not 0 <= fault.rank < rank_count:
            raise InputError(f"there is no rank {fault.rank}: a replica has {rank_count}")
        if fault.replica is not None:
            record = membership.replicas.require_replica(fault.replica)
            if request.host is not None and request.host not in record.hosts:
                raise InputError(f"replica {fault.replica} is not on {request.host}")
        if fault.kind in get_args(ServiceKind):
            return self._inject_service_fault(request_id, request, membership)
        if fault.kind in get_args(HostKind):
            return self._inject_host_fault(request_id, request, membership, now)
        return self._inject_replica_fault(request_id, request, membership, now)

    def on_injected(self, report: Injected, membership: Membership) -> list[Action]:
        """Log a fault that fired, and execute it if its target is a service or a host."""
        if report.id in self._claims:
            return []
        fault = report.fault
        member = report.member
        replicas = membership.replicas
        host = replicas.get_rank_host(replicas[member.replica], fault.rank) if member else report.host
        event = event_types.Injected(
            replica=member.replica if member else UNSET,
            incarnation=member.incarnation if member else UNSET,
            step=report.step or membership.step + 1,  # an agent does not know the step
            host=host,
            id=report.id,
            fault=fault.kind,
            rank=fault.rank,
            phase=fault.phase,
        )
        actions: list[Action] = [LogEvent(event)]
        if fault.kind in ("corrupt", "nan") and member and (record := replicas.get_running(member)):
            record.has_injected_corruption = True
        if report.claim:
            self._claims[report.id] = report.claim
        if fault.kind == "kill_controller":
            # Only the next controller echoes the claim, so the rank waits in its phase until the restart.
            return [*actions, KillProcess(None)]
        if fault.kind == "kill_writer" and self.writer_pid:
            actions.append(KillProcess(self.writer_pid))
        if fault.kind in get_args(HostKind):
            membership.hosts.request_fault(str(host), FaultRequest(0, report.id, fault))
        if report.claim:
            actions.append(SetKey(store_keys.get_fired_key(report.id), report.claim))
        return actions

    def _inject_service_fault(self, request_id: str, request: Chaos, membership: Membership) -> list[Action]:
        fault = request.fault
        if fault.kind == "kill_writer" and self.writer_pid is None:
            raise InputError("this job has no checkpoint writer")
        reply = Reply(request_id, None, (f"the {fault.kind.removeprefix('kill_')}",), (request_id,))
        return [reply, *self.on_injected(Injected(request_id, fault, membership.step + 1), membership)]

    def _inject_host_fault(
        self, request_id: str, request: Chaos, membership: Membership, now: float
    ) -> list[Action]:
        fault = request.fault
        fault_ids = {host: f"{request_id}/{host}" for host in _choose_hosts(request, membership)}
        hosts = fault_ids.keys()
        if fault.kind == "gpu_failure" and not all(membership.hosts.by_name[host].health for host in hosts):
            raise InputError("that host has no health monitor: it needs NVML, or a platform with racks")
        targets = [record for record in membership.replicas if not hosts.isdisjoint(record.hosts)]
        self._reserve_targets(targets, request, membership, now)
        descriptions = tuple(f"host {host}" for host in hosts)
        actions: list[Action] = [Reply(request_id, None, descriptions, tuple(fault_ids.values()))]
        for host, fault_id in fault_ids.items():
            actions += self.on_injected(Injected(fault_id, fault, membership.step + 1, host=host), membership)
        return actions

    def _inject_replica_fault(
        self, request_id: str, request: Chaos, membership: Membership, now: float
    ) -> list[Action]:
        targets = self._choose_replicas(request, membership, now)
        self._reserve_targets(targets, request, membership, now)
        fault_ids = tuple(f"{request_id}/{record.member.replica}" for record in targets)
        for record, fault_id in zip(targets, fault_ids, strict=True):
            fault = structs.replace(request.fault, replica=record.member.replica)
            host = membership.replicas.get_rank_host(record, fault.rank)
            membership.hosts.request_fault(
                host, FaultRequest(0, fault_id, fault, record.member, request.all_ranks)
            )
        descriptions = tuple(f"replica {record.member.replica}" for record in targets)
        return [Reply(request_id, None, descriptions, fault_ids)]

    def _get_untargeted_replicas(self, membership: Membership, now: float) -> list[ReplicaRecord]:
        """Return the replicas that hold the state and that no earlier fault is about to eject."""
        pending = [member for member, expires_at in self._pending_targets.values() if now < expires_at]
        return [record for record in membership.replicas if record.has_state and record.member not in pending]

    def _choose_replicas(self, request: Chaos, membership: Membership, now: float) -> list[ReplicaRecord]:
        fault = request.fault
        if fault.kind == "corrupt" and not (
            membership.quorum.are_audits_enabled and membership.config.are_audits_enabled
        ):
            raise InputError("audits are off, so nothing would catch a corrupt gradient")
        if fault.replica is not None:
            return [_require_running_replica(membership, fault.replica)]
        if request.host:
            hosts = {membership.hosts.require_host(request.host)}
        else:
            hosts = membership.hosts.get_agent_hosts()
        running = [
            record
            for record in membership.replicas
            if record.is_running and not hosts.isdisjoint(record.hosts)
        ]
        if not running:
            raise InputError("no replica is running" + (f" on {request.host}" if request.host else ""))
        if request.all_targets:
            return running
        preferred = [record for record in self._get_untargeted_replicas(membership, now) if record in running]
        return [random.Random(request.seed).choice(preferred or running)]

    def _reserve_targets(
        self, targets: list[ReplicaRecord], request: Chaos, membership: Membership, now: float
    ) -> None:
        """Record `targets` as pending. Without `force`, reject a fault that would lose the state."""
        if request.fault.kind in _STATE_PRESERVING_KINDS:
            return
        has_survivor = any(record not in targets for record in self._get_untargeted_replicas(membership, now))
        if not has_survivor and not request.force and any(record.has_state for record in targets):
            pending = [
                record.member.replica
                for record in membership.replicas
                if record.has_state and record not in targets
            ]
            raise InputError(
                "that would leave no replica with the current state, and the job would have to restore a "
                "snapshot. "
                + (f"Earlier faults have yet to take effect on the replicas {pending}. " if pending else "")
                + "To do it all the same, add --force."
            )
        expires_at = now + request.fault.seconds + 1 if request.fault.kind == "outage" else math.inf
        for record in targets:
            if record.is_running:
                self._pending_targets[record.member.replica] = (record.member, expires_at)


def _require_running_replica(membership: Membership, replica: int) -> ReplicaRecord:
    record = membership.replicas.require_replica(replica)
    if not record.is_running:
        raise InputError(f"replica {replica} is not running")
    if record.is_external:
        raise InputError(f"replica {replica} was started with torchrun, so it has no agent to inject a fault")
    return record


def _choose_hosts(request: Chaos, membership: Membership) -> list[str]:
    hosts = membership.hosts
    if request.host:
        return [hosts.require_host(request.host)]
    if request.fault.replica is not None:
        record = _require_running_replica(membership, request.fault.replica)
        return [membership.replicas.get_rank_host(record, request.fault.rank)]
    live_hosts = sorted(name for name in hosts.get_agent_hosts() if not hosts.by_name[name].is_lost)
    if not live_hosts:
        raise InputError("no host is up")
    return live_hosts if request.all_targets else [random.Random(request.seed).choice(live_hosts)]
