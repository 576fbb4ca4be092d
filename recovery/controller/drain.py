"""Decides when a replica or a host may be drained: on request, for its health, or before preemption."""

from collections.abc import Iterator

from everstep.recovery.controller.membership import Membership
from everstep.recovery.controller.replicas import ReplicaRecord
from everstep.recovery.errors import InputError
from everstep.recovery.protocol import CordonHost, Drain, Requested


def check_drain(request: Drain, membership: Membership) -> None:
    """Raise `InputError` if the target is unknown, or if fewer than `min_replicas` would keep the state."""
    if request.host is not None:
        membership.hosts.require_host(request.host)
    if request.replica is not None:
        membership.replicas.require_replica(request.replica)
    targets, remaining_count = _find_drain_targets(membership, request)
    if targets and not request.undo and remaining_count < membership.config.min_replicas:
        raise InputError(
            f"that would leave {remaining_count} with the current state, and the job needs "
            f"min_replicas={membership.config.min_replicas}. To end the job and save, use `everstep stop`."
        )


def drain_unhealthy_hosts(membership: Membership) -> Iterator[CordonHost | Requested]:
    """Yield a cordon for each unhealthy host that the run can spare, or a stop if preemption requires one.

    The caller must apply each decision before it takes the next. A host with a suspect GPU stays in use
    if there is no replacement for it.
    """
    config = membership.config
    hosts = membership.hosts
    if not hosts.unhealthy or membership.is_stop_requested:
        return
    live_hosts = [host for host in hosts.by_name.values() if not (host.is_lost or host.is_external)]
    if 2 * sum(host.has_preemption_notice for host in live_hosts) > len(live_hosts):
        yield Requested("stop", by_signal=True)
    # While a replica is leaving or recovering, a drain must leave every lane with a replica.
    is_stable = not membership.quorum.draining and all(
        record.has_state for record in membership.replicas if record.is_running
    )
    for name in sorted(hosts.unhealthy):
        if membership.is_stop_requested or membership.is_ending:
            return
        is_preempted = hosts.by_name[name].has_preemption_notice
        if not is_preempted and hosts.racks.get_capacity(without=name) < config.working_count:
            continue
        targets, remaining_count = _find_drain_targets(membership, Drain(host=name))
        required_count = config.min_replicas
        if not (is_preempted or is_stable):
            required_count = max(config.working_count, config.min_replicas)
        removes_state = any(
            record.has_state and record.member not in membership.quorum.draining for record in targets
        )
        if remaining_count >= required_count or not removes_state:
            if targets:
                is_stable = False
            yield CordonHost(name)
        elif is_preempted:
            yield Requested("stop", by_signal=True)


def _find_drain_targets(membership: Membership, request: Drain) -> tuple[list[ReplicaRecord], int]:
    """Return the running replicas that `request` removes, and how many with the state would remain."""
    host_members = set(membership.hosts.by_name[request.host].members) if request.host else set()
    leaving = set(membership.quorum.draining)
    targets = []
    remaining_count = 0
    for record in membership.replicas:
        if record.is_running and (record.member in host_members or record.member.replica == request.replica):
            targets.append(record)
        elif record.has_state and record.member not in leaving:
            remaining_count += 1
    return targets, remaining_count
