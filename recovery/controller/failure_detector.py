"""Detects failures that no process reports: hangs, unresponsive hosts, partitions and slow recoveries.

Timeouts adapt to the workload. Each is a multiple of the longest measured time without progress, and at
least `hang_timeout_s`.
"""

import math
from collections.abc import Iterator

from msgspec import Struct, field, structs

from everstep.goodput import event_types
from everstep.recovery.assignment import Member
from everstep.recovery.controller.actions import LogEvent
from everstep.recovery.controller.config import (
    EXTENDED_TIMEOUT_FACTOR,
    FAILOVER_TIMEOUT_FACTOR,
    HEARTBEAT_TIMEOUT_FACTOR,
    ControllerConfig,
)
from everstep.recovery.controller.membership import Membership, RunPhase
from everstep.recovery.controller.replicas import ReplicaRecord
from everstep.recovery.failure_messages import describe_skip_option
from everstep.recovery.protocol import ActivityPhase, Exited, Failure, ReplicaProgress, Stuck

TIMEOUT_MARGIN = 3  # a timeout is this multiple of the longest measured duration of comparable work
RECOVERY_TIMEOUT_FACTOR = 4  # multiplies `hang_timeout_s` for a recovering replica, whose caches are cold
STALL_HALF_LIFE_S = 600.0  # of the effect of a slow micro-batch on the timeout
MAX_DEADLOCK_RETRIES = 2  # new quorums, before a replica is ejected without evidence against it
MAX_HANGS = 5  # in one step, before the hang is attributed to the data
SLOW_LOADER_EXPIRY_S = 86400.0  # for which one long wait for a batch extends the timeout of all loads
_MAX_GAP_HEARTBEATS = 5  # a longer gap is capped, so that a suspended host does not appear to hang

# The phases in which a replica can hang, with their descriptions for the ejection summary.
_HANG_LOCATIONS = {
    ActivityPhase.WAITING_FOR_RANKS: "with its ranks waiting for each other",
    ActivityPhase.COMPUTING: "inside step.batches()",
    ActivityPhase.LOADING: "while loading a batch",
    ActivityPhase.USER_CODE: "in the script's own code",
    ActivityPhase.LEADER_CODE: "in the script's own code, as the leader",
}
_MICRO_BATCH_PHASES = (ActivityPhase.COMPUTING, ActivityPhase.LOADING)
_COLLECTIVE_HINT = " (a forward, full_tensor() or dcp.save needs all ranks: use job.once, not job.is_leader)"

Detection = Exited | Stuck | LogEvent


class ProgressRecord(Struct):
    """The latest progress report of a replica, and how long its progress count has been unchanged."""

    progress: ReplicaProgress
    reported_at: float
    progressed_at: float
    stalled_s: float = 0.0
    idle_s: float = 0.0  # the latest part of `stalled_s` in which it used no CPU or disk
    stalled_before_commit_s: float = 0.0  # not counted, because the commit may be newer than this report

    @property
    def stalled_since_commit_s(self) -> float:
        return self.stalled_s - self.stalled_before_commit_s

    @property
    def is_waiting(self) -> bool:
        return self.progress.phase == ActivityPhase.WAITING_FOR_REPLICAS


_MemberProgress = list[tuple[ReplicaRecord, ProgressRecord]]  # in the order of the quorum's members


class FailureDetector(Struct):
    lacks_host_majority: bool = False  # the controller's own host may be the partitioned one
    progress_records: dict[int, ProgressRecord] = field(default_factory=dict)  # by replica
    # By replica and node, for every node but the first.
    _node_progress: dict[int, dict[int, ReplicaProgress]] = field(default_factory=dict)
    _committed_at: float = 0.0

    # The longest times without progress, on any replica, that did end in progress.
    _step_stall_s: float = 0.0
    _previous_step_stall_s: float = 0.0
    _decayed_stall_s: float = 0.0  # of a micro-batch; decays with STALL_HALF_LIFE_S
    _leader_stall_s: float = 0.0
    _slow_loader_until: float = 0.0

    # The longest wait that timed out in the current step. The next attempt at that work gets more time.
    _timed_out_s: float = 0.0
    _timed_out_at: float = 0.0
    _timed_out_step: int = 0  # the timeout stays extended until this step commits, even across a restore
    _hang_times: set[float] = field(default_factory=set)  # in that step

    # How long the members have waited for a recovering replica.
    _recovery_started_at: float | None = None
    _recovery_s: float = 0.0
    _previous_recovery_s: float = 0.0  # of the last recovery that succeeded

    # The search for the cause of a deadlock.
    _all_waiting: tuple[int, float] | None = None  # the quorum id, and since when
    _deadlock_retry_count: int = 0
    _retry_quorum_id: int = 0
    _has_ejected_latest_joined: bool = False  # without evidence, since the last commit

    def record_progress(
        self, progress: ReplicaProgress, record: ReplicaRecord, config: ControllerConfig, now: float
    ) -> None:
        member = progress.member
        if progress.node_index:
            self._node_progress.setdefault(member.replica, {})[progress.node_index] = progress
            return
        if other_nodes := self._node_progress.get(member.replica):
            progress = _merge_progress(
                [progress, *(node for node in other_nodes.values() if node.member == member)]
            )
        previous = self.progress_records.get(member.replica)
        if previous is None or previous.progress.member != member:
            self.progress_records[member.replica] = ProgressRecord(progress, now, now)
        elif previous.progress.progress_count == progress.progress_count:
            elapsed_s = min(now - previous.reported_at, _MAX_GAP_HEARTBEATS * config.heartbeat_s)
            previous.progress = progress
            previous.reported_at = now
            previous.stalled_s += elapsed_s
            previous.idle_s = 0.0 if progress.is_busy else previous.idle_s + elapsed_s
        else:
            self.progress_records[member.replica] = ProgressRecord(progress, now, now)
            if record.has_state:
                self._record_completed_stall(previous, record, config, now)

    def _record_completed_stall(
        self, stall: ProgressRecord, record: ReplicaRecord, config: ControllerConfig, now: float
    ) -> None:
        phase = stall.progress.phase
        if phase in _HANG_LOCATIONS:
            self._step_stall_s = max(self._step_stall_s, stall.stalled_s)
        if not record.step_count:  # a first step includes warm-up, so it has no lasting effect on timeouts
            return
        if phase == ActivityPhase.LEADER_CODE:
            self._leader_stall_s = max(self._leader_stall_s, stall.stalled_s)
        if phase in _MICRO_BATCH_PHASES:
            self._decayed_stall_s = max(self._decayed_stall_s, stall.stalled_s)
        if phase == ActivityPhase.LOADING and stall.stalled_s > config.hang_timeout_s:
            self._slow_loader_until = now + SLOW_LOADER_EXPIRY_S

    def on_commit(self, membership: Membership, now: float) -> None:
        self._decayed_stall_s *= 0.5 ** ((now - self._committed_at) / STALL_HALF_LIFE_S)
        if self._deadlock_retry_count:  # a retry succeeded without an ejection, so the network may be slow
            self._decayed_stall_s = max(self._decayed_stall_s, self._timed_out_s)
            self._end_deadlock_search(membership)
        self._previous_recovery_s = self._recovery_s or self._previous_recovery_s
        self._recovery_s = 0.0
        self._recovery_started_at = None
        for progress_record in self.progress_records.values():
            progress_record.stalled_before_commit_s = progress_record.stalled_s
        self._previous_step_stall_s = self._step_stall_s
        self._step_stall_s = 0.0
        self._committed_at = now
        self._has_ejected_latest_joined = False
        participants = membership.last_commit.members if membership.last_commit else ()
        membership.failure_policy.communicator_errors.record_commit(participants)
        if membership.step >= self._timed_out_step:
            self._timed_out_s = 0.0
            self._hang_times = set()

    def detect_failures(self, membership: Membership, now: float) -> list[Detection]:
        """Run the checks in order, and return the detections of the first that has any."""
        self.lacks_host_majority = membership.config.can_fail_over and _lacks_host_majority(membership, now)
        if membership.has_ended or self.lacks_host_majority:
            return []
        if detections := list(self._detect_unresponsive_hosts(membership, now)):
            return detections
        quorum = membership.quorum
        if quorum.term != membership.term:  # members are still reconnecting
            self._recovery_started_at = None
            return []
        members = [
            (membership.replicas[member.replica], latest)
            for member in quorum.members
            if (latest := self.progress_records.get(member.replica)) and latest.progress.member == member
        ]
        if quorum.is_finished or not members or len(members) < len(quorum.members):
            return []
        communicator_errors = membership.failure_policy.communicator_errors
        communicator_errors.discard_explained(quorum.members)
        # A waiting replica asks for a new quorum after each failure, so `_detect_deadlock` would see no wait.
        if communicator_errors.is_over_budget:
            member, summary = communicator_errors.find_origin() or communicator_errors.get_latest_joined()
            return [self._eject_unreachable(membership, member, summary)]
        return (
            list(self._detect_hangs(membership, members, now))
            or list(self._detect_slow_recoveries(membership, members, now))
            or list(self._detect_deadlock(membership, members, now))
        )

    def _get_base_timeout_s(self, config: ControllerConfig, started_at: float) -> float:
        """Return the timeout of work that began at `started_at`."""
        timed_out_s = self._timed_out_s if started_at >= self._timed_out_at else 0.0
        measured_s = max(self._step_stall_s, self._previous_step_stall_s, self._decayed_stall_s, timed_out_s)
        return max(config.hang_timeout_s, TIMEOUT_MARGIN * measured_s)

    def _get_min_timeout_s(self, phase: ActivityPhase, config: ControllerConfig, now: float) -> float:
        """A loader that has stalled once is likely to stall again, on any replica and in any step."""
        is_extended = phase == ActivityPhase.LOADING and now < self._slow_loader_until
        return EXTENDED_TIMEOUT_FACTOR * config.hang_timeout_s if is_extended else 0.0

    def _detect_unresponsive_hosts(self, membership: Membership, now: float) -> Iterator[Detection]:
        hosts = membership.hosts.by_name
        timeout_s = HEARTBEAT_TIMEOUT_FACTOR * membership.config.hang_timeout_s
        overdue = {name for name, host in hosts.items() if now - host.last_heartbeat_at > timeout_s}
        silent_since = membership.hosts.find_silent_hosts(membership.config.probe_timeout_s)
        suspects = overdue | silent_since.keys()
        if not suspects or len(suspects) == len(hosts):
            return
        # If no other host has the state, a longer wait is cheaper than a restore.
        has_other_state = any(
            record.has_state and suspects.isdisjoint(record.hosts) for record in membership.replicas
        )
        is_training_stalled = now - self._committed_at > timeout_s
        for name in sorted(name for name in suspects if not hosts[name].is_unresponsive):
            silent_s = now - hosts[name].last_heartbeat_at
            records = [membership.replicas[member.replica] for member in hosts[name].members]
            # While steps commit, missing heartbeats mean only that the agent is down. Probes need no agent.
            is_urgent = has_other_state and (is_training_stalled or name in silent_since)
            # A host without the state gets less time, so that no replica waits long to start on a dead one.
            has_state = any(record.has_state for record in records)
            max_timeout_s = (EXTENDED_TIMEOUT_FACTOR if has_state else TIMEOUT_MARGIN) * timeout_s
            if is_urgent or all(record.deferred_failure for record in records) or silent_s > max_timeout_s:
                membership.hosts.set_flags(name, is_unresponsive=True)
                reason = f"has been silent for {silent_s:.1f} s"
                if name in silent_since:
                    reason = f"has not replied to its peers' probes for {now - silent_since[name]:.1f} s"
                yield from self._report_lost_host(membership, name, reason)

    def _report_lost_host(self, membership: Membership, host: str, reason: str) -> Iterator[Detection]:
        self._end_deadlock_search(membership)
        yield LogEvent(event_types.HostLost(host, membership.step + 1, f"it {reason}"))
        for member in membership.hosts.by_name[host].members:
            yield Exited(member, Failure("unreachable", f"its host {host} {reason}"))

    def _detect_hangs(
        self, membership: Membership, members: _MemberProgress, now: float
    ) -> Iterator[Detection]:
        config = membership.config
        is_first_step = membership.phase is RunPhase.STARTING
        training = [(record, latest) for record, latest in members if record.has_state]
        waiting = [(record, latest) for record, latest in training if latest.is_waiting]
        longest_wait_s = max((latest.stalled_since_commit_s for _, latest in waiting), default=math.inf)
        has_completed_lane = any(record.lane is not None or is_first_step for record, _ in waiting)
        for record, latest in training:
            phase = latest.progress.phase
            if phase == ActivityPhase.IN_ONCE and not waiting and latest.stalled_s > config.once_timeout_s:
                summary = f"job.once() has run on replica {record.member.replica} for over once_timeout_s"
                yield Exited(record.member, Failure("refused", summary))
            if phase not in _HANG_LOCATIONS:
                continue
            base_timeout_s = self._get_base_timeout_s(config, latest.progressed_at)
            max_timeout_s = 0.95 * config.timeout_s if waiting else config.once_timeout_s
            # Each of these suggests that the replica is slow and not hung.
            was_recently_busy = latest.idle_s < base_timeout_s
            may_run_leader_code = phase == ActivityPhase.LEADER_CODE or (
                phase == ActivityPhase.USER_CODE and not waiting
            )
            is_peer_done = has_completed_lane if phase in _MICRO_BATCH_PHASES else bool(waiting)
            match sum([was_recently_busy, is_first_step, may_run_leader_code, not is_peer_done]):
                case 0:
                    adaptive_timeout_s = base_timeout_s
                case 1:
                    adaptive_timeout_s = max(base_timeout_s, EXTENDED_TIMEOUT_FACTOR * config.hang_timeout_s)
                    if phase == ActivityPhase.LEADER_CODE:
                        adaptive_timeout_s = max(adaptive_timeout_s, TIMEOUT_MARGIN * self._leader_stall_s)
                case _:
                    adaptive_timeout_s = max_timeout_s
            adaptive_timeout_s = min(adaptive_timeout_s, max_timeout_s)
            min_timeout_s = self._get_min_timeout_s(phase, config, now)
            timeout_s = min(max(adaptive_timeout_s, min_timeout_s), max_timeout_s)
            if min(latest.stalled_since_commit_s, longest_wait_s) > timeout_s:
                # The loader's extension is left out, or each further hang in this step would multiply it.
                self._record_timeout(membership, latest.stalled_s - (timeout_s - adaptive_timeout_s), now)
                yield Exited(record.member, self._record_hang(membership, latest, now))

    def _record_hang(self, membership: Membership, latest: ProgressRecord, now: float) -> Failure:
        """Return the failure of a hung replica. After MAX_HANGS in one step, it is one that ends the run."""
        phase = latest.progress.phase
        summary = f"it made no progress for {latest.stalled_s:.1f} s {_HANG_LOCATIONS[phase]}"
        if phase == ActivityPhase.LOADING:
            self._slow_loader_until = now + SLOW_LOADER_EXPIRY_S
        if phase == ActivityPhase.LEADER_CODE:
            self._leader_stall_s = max(self._leader_stall_s, latest.stalled_s)
            if membership.config.rank_count > 1:
                summary += _COLLECTIVE_HINT
        if phase in _MICRO_BATCH_PHASES:
            self._hang_times.add(now)
        if len(self._hang_times) < MAX_HANGS:
            return Failure("hung", summary)
        step = membership.step + 1
        return Failure(
            "refused",
            f"step {step} hangs on every replica that tries it. On the last, {summary}. Their stacks are in "
            f"logs/replica-*/. {describe_skip_option(step, membership.config.skip_steps)}",
        )

    def _detect_slow_recoveries(
        self, membership: Membership, members: _MemberProgress, now: float
    ) -> Iterator[Detection]:
        """Eject a recovering replica for which all the others have waited too long."""
        config = membership.config
        recovering = [(record, latest) for record, latest in members if not record.has_state]
        active = [(record, latest) for record, latest in recovering if not latest.is_waiting]
        if membership.quorum.is_paused:  # all members wait for more replicas, so a waiting one is not slow
            recovering = active
        is_loading = any(
            latest.stalled_s < self._get_min_timeout_s(latest.progress.phase, config, now)
            for _, latest in recovering
        )
        are_others_waiting = all(
            latest.is_waiting
            for record, latest in members
            if record.has_state or latest.progress.phase == ActivityPhase.IN_ONCE
        )
        if not recovering or is_loading or not are_others_waiting:
            self._recovery_started_at = None
            return
        self._recovery_started_at = self._recovery_started_at or now
        waited_s = self._recovery_s = now - self._recovery_started_at
        timeout_s = max(
            RECOVERY_TIMEOUT_FACTOR * config.hang_timeout_s,
            self._get_base_timeout_s(config, self._recovery_started_at),
            TIMEOUT_MARGIN * self._previous_recovery_s,
        )
        for record, _ in active or recovering:
            # The timeout doubles with each attempt, so that the transfer of a large state finally succeeds.
            if waited_s > timeout_s * record.backoff_factor:
                self._recovery_started_at = None
                self._recovery_s = 0.0
                summary = f"its rejoin blocked the other replicas for {waited_s:.1f} s"
                yield Exited(record.member, Failure("slow", summary))

    def _detect_deadlock(
        self, membership: Membership, members: _MemberProgress, now: float
    ) -> Iterator[Detection]:
        """Handle all members waiting for each other.

        A new quorum shows which members cannot reach the controller, and probes show which hosts cannot
        reach each other. If neither finds a cause, the member that joined last is ejected.
        """
        config = membership.config
        quorum = membership.quorum
        if quorum.is_paused or not all(latest.is_waiting for _, latest in members):
            self._all_waiting = None
            return
        if self._all_waiting is None or self._all_waiting[0] != quorum.quorum_id:
            self._all_waiting = (quorum.quorum_id, now)
        waited_s = min(now - self._all_waiting[1], *(latest.stalled_since_commit_s for _, latest in members))
        communicator_errors = membership.failure_policy.communicator_errors
        if self._deadlock_retry_count and waited_s > config.hang_timeout_s:
            absent = [
                record.member
                for record, latest in members
                if latest.progress.quorum_id < self._retry_quorum_id
            ]
            if absent:
                self._end_deadlock_search(membership)
                for member in absent:
                    yield Exited(member, Failure("unreachable", "it missed a rendezvous"))
                return
            earliest_joined, _ = members[0]
            if host := membership.hosts.find_most_partitioned(protected_hosts=earliest_joined.hosts):
                membership.hosts.set_flags(host, is_partitioned=True)
                yield from self._report_lost_host(membership, host, "is cut off from other hosts")
                return
            if origin := communicator_errors.find_origin():
                yield self._eject_unreachable(membership, *origin)
                return
        # After repeated errors, no transfer is in progress that a longer timeout would let finish.
        is_failing = communicator_errors.is_repeating
        timeout_s = config.hang_timeout_s if is_failing else self._get_base_timeout_s(config, now)
        if waited_s <= timeout_s:
            return
        if self._deadlock_retry_count < MAX_DEADLOCK_RETRIES:
            self._record_timeout(membership, 0.0 if is_failing else waited_s, now)
            self._deadlock_retry_count += 1
            self._retry_quorum_id = quorum.quorum_id + 1
            membership.hosts.set_probing(True)
            yield Stuck()
            return
        candidates = [record for record, _ in members]
        if self._has_ejected_latest_joined:
            # A recovering replica may only be waiting for the end of the step, so it is skipped this time.
            candidates = [record for record in candidates if record.has_state] or candidates
        self._has_ejected_latest_joined = True
        summary = "the replicas can't exchange gradients, and it joined last"
        yield self._eject_unreachable(membership, candidates[-1].member, summary)

    def _eject_unreachable(self, membership: Membership, member: Member, summary: str) -> Exited:
        self._end_deadlock_search(membership)
        membership.failure_policy.communicator_errors.record_ejection()
        return Exited(member, Failure("unreachable", summary))

    def _record_timeout(self, membership: Membership, waited_s: float, now: float) -> None:
        self._timed_out_s = max(self._timed_out_s, waited_s)
        self._timed_out_at = now
        self._timed_out_step = max(self._timed_out_step, membership.step + 1)

    def _end_deadlock_search(self, membership: Membership) -> None:
        self._deadlock_retry_count = 0
        membership.hosts.set_probing(False)


def _merge_progress(nodes: list[ReplicaProgress]) -> ReplicaProgress:
    """Combine the reports of a replica's hosts into one."""
    return structs.replace(
        nodes[0],
        phase=max(node.phase for node in nodes),
        progress_count=sum(node.progress_count for node in nodes),
        is_busy=any(node.is_busy for node in nodes),
    )


def _lacks_host_majority(membership: Membership, now: float) -> bool:
    """Return True if the heartbeats of most hosts are overdue.

    This becomes true before any of them counts as lost, and lasts long enough for a failover. Meanwhile the
    controller ejects no replica.
    """
    hang_timeout_s = membership.config.hang_timeout_s
    min_age_s = 2 / 3 * HEARTBEAT_TIMEOUT_FACTOR * hang_timeout_s
    max_age_s = FAILOVER_TIMEOUT_FACTOR * hang_timeout_s
    heartbeat_ages_s = [
        now - host.last_heartbeat_at
        for host in membership.hosts.by_name.values()
        if not (host.is_unresponsive or host.is_external)
    ]
    overdue_count = sum(min_age_s < age_s < max_age_s for age_s in heartbeat_ages_s)
    return 2 * overdue_count > len(heartbeat_ages_s)
