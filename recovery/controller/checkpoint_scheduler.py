"""Decides when the replicas take a snapshot and in which slot, and verifies each one.

A complete snapshot goes to the `WriteScheduler`, which decides whether it becomes a durable checkpoint.
"""

import math

from msgspec import Struct, field, structs

from everstep.checkpoint.format import Header, Sources, UnauditedSteps, compute_checksum
from everstep.checkpoint.memory import SlotManifest
from everstep.goodput import event_types
from everstep.recovery import protocol
from everstep.recovery.controller.actions import Action, EndRun, LogEvent, PublishSnapshot, Rollback
from everstep.recovery.controller.audit_history import RollbackTargets
from everstep.recovery.controller.write_scheduler import RETRY_S, SnapshotRecord, WriteScheduler
from everstep.recovery.errors import EXIT_FAILED, EXIT_FINISHED, EXIT_STOPPED
from everstep.recovery.protocol import AnyReport, Quorum, SlotLease, SnapshotRequest, Staged

STOP_TIMEOUT_S = 5.0  # for the step to end after a stop request, before an earlier snapshot is saved too

_Message = AnyReport | EndRun | Quorum | Rollback
_Stripes = dict[tuple[int, int], Staged]  # by rank and stripe


def get_memory_interval_s(cost_s: float) -> float:
    """Return the snapshot interval at which snapshots take 0.5% of a rank's time."""
    return min(max(200 * cost_s, 2.0), 600.0)


class CheckpointPolicy(Struct, frozen=True):
    header: Header  # the fields that all snapshots of this launch share
    slots: tuple[tuple[str, ...], ...]  # by tier: the slots in shared memory, then the fallback slots
    every_steps: int | None
    memory_every_steps: int | None
    timeout_s: float  # for the last save
    keep_every_steps: int | None = None
    sources: Sources = Sources("")  # as of the launch, before any rollback


class CheckpointScheduler(Struct, dict=True):
    """Each slot holds the newest snapshot, holds the one being written, or is leased to the replicas."""

    _policy: CheckpointPolicy
    _writes: WriteScheduler
    _step: int = 0

    # The header fields that the replicas report.
    _run_metadata: dict[str, str] = {}
    _first_step: bytes = b""
    _lane_groups: tuple[int, ...] = ()

    _tier_index: int = 0  # into the policy's slots
    _last_lease_number: int = 0
    _leases: list[SlotLease] = field(default_factory=list)
    _stripe_reports: dict[int, list[Staged]] = field(default_factory=dict)  # by lease number
    _snapshot_request: SnapshotRequest = SnapshotRequest()  # as last published
    # The interval uses the minimum of the last few costs, because a slot's first use also allocates it.
    _recent_costs_s: list[float] = field(default_factory=list)
    _next_snapshot_at: float = math.inf
    _retry_at: float = 0.0
    _consecutive_failures: int = 0
    _last_error: str = ""

    _final_step: int | None = None  # set once the training loop has ended
    _is_final_resolved: bool = False  # the snapshot of `_final_step` has completed or failed
    _is_stop_requested: bool = False
    _stop_deadline: float = math.inf
    _is_paused: bool = False
    _is_closed: bool = False

    _rollback_steps: tuple[int, ...] = ()
    _is_branch_new: bool = False  # no replica has restored since the last rollback

    @classmethod
    def create(cls, policy: CheckpointPolicy) -> "CheckpointScheduler":
        return cls(policy, WriteScheduler(uses_timer=policy.every_steps is None))

    def get_initial_store_actions(self) -> list[Action]:
        actions: list[Action] = [self._snapshot_request]
        if self._writes.request:
            actions.append(self._writes.request)
        return actions

    def handle(self, message: _Message, now: float) -> list[Action]:
        # These last for one message. They are not fields, so that the journal does not store them.
        self._now = now
        self._actions: list[Action] = []
        if self._is_closed:
            return []
        self._apply_message(message)
        if now >= self._stop_deadline:
            self._stop_deadline = math.inf
            self._writes.save_newest()
        self._actions += self._writes.start_due_write(self._step, now, is_stopping=self._is_stop_requested)
        self._update_snapshot_request()
        return self._actions

    def set_rollback_targets(self, targets: RollbackTargets | None) -> None:
        """Have pruning keep a checkpoint for each of `targets`, and snapshots record them."""
        self._writes.rollback_targets = targets

    def close(self, end: EndRun, waited_s: float) -> EndRun | None:
        """Return `end`, a failure if the last save failed, or None while that save is in progress."""
        if self._writes.is_busy and waited_s < self._policy.timeout_s:
            return None
        self._is_closed = True
        newest = self._writes.newest
        error = None
        if self._final_step is not None and (newest is None or newest.step != self._final_step):
            error = self._last_error or "its replicas were lost first"
        elif newest and not newest.is_saved:
            error = newest.error or "the writer took longer than once_timeout_s"
        if error and end.exit_code in (EXIT_FINISHED, EXIT_STOPPED):
            return EndRun(EXIT_FAILED, f"the last checkpoint was not saved: {error}")
        return end

    def _apply_message(self, message: _Message) -> None:
        writes = self._writes
        match message:
            case protocol.LoopStarted():
                self._on_loop_started(message)
            case protocol.Committed():
                self._on_commit(message)
            case Staged() if any(lease.number == message.lease_number for lease in self._leases):
                self._on_staged(message)
            case protocol.Finished(was_already_finished=False) if message.step != self._final_step:
                self._final_step = message.step
                if not message.stopped:  # the run is over, and its last step was audited
                    writes.rollback_targets = None
                self._is_final_resolved = False
                self._consecutive_failures = 0
                self._revoke_all_leases()
            case protocol.Requested("save"):
                writes.pending_save_step = self._step + 1
                self._log_event(event_types.SaveRequested(writes.pending_save_step))
            case protocol.Requested("stop") if not self._is_stop_requested:
                self._is_stop_requested = True
                self._stop_deadline = self._now + STOP_TIMEOUT_S
            case protocol.Saved():
                self._actions += writes.on_saved(message, self._now)
            case protocol.SaveFailed():
                self._actions += writes.on_save_failed(message, self._now)
            case protocol.WriterIdle():
                self._actions += writes.on_writer_idle(
                    message, self._now, is_stopping=self._is_stop_requested
                )
            case Quorum():
                self._is_paused = message.is_paused
            case EndRun():
                writes.save_newest()
            case Rollback():
                self._on_rollback(message)

    @property
    def _sources(self) -> Sources:
        return self._policy.sources.roll_back(*self._rollback_steps)

    def _on_rollback(self, rollback: Rollback) -> None:
        self._rollback_steps += (rollback.trusted_step,)
        self._is_branch_new = True
        self._writes.on_rollback()
        self._log_event(
            event_types.RolledBack(
                step=rollback.failed_step,
                trusted_step=rollback.trusted_step,
                replicas=rollback.replicas,
                branch=self._sources.branch,
                trusted_steps=self._sources.trusted_steps,
                has_checkpoint=rollback.has_checkpoint,
            )
        )

    def _on_loop_started(self, report: protocol.LoopStarted) -> None:
        writes = self._writes
        self._run_metadata = report.run_metadata
        self._first_step = report.first_step
        self._lane_groups = report.lane_groups
        self._step = report.step
        self._next_snapshot_at = math.inf
        self._final_step = None
        self._is_final_resolved = False
        self._revoke_all_leases()
        if self._is_branch_new:  # until it has a checkpoint, the suspect ones are the newest in the directory
            self._is_branch_new = False
            writes.pending_save_step = report.step + 1
        if not (report.source and report.source.in_memory):
            writes.newest = None
        elif not (writes.newest and writes.newest.slot == report.source.location):
            writes.newest = SnapshotRecord(report.source.location, report.step)

    def _on_commit(self, report: protocol.Committed) -> None:
        self._step = max(self._step, report.step)
        self._first_step = report.first_step or self._first_step
        if self._next_snapshot_at == math.inf and self._policy.memory_every_steps is None:
            self._next_snapshot_at = self._now + get_memory_interval_s(0)
        self._writes.on_commit(self._now)
        # A replica reports its stripe before it votes again, so a stripe that is missing now never arrives.
        for lease_number, stripe_reports in sorted(self._stripe_reports.items()):
            if stripe_reports[0].step < report.step:
                self._abandon_snapshot(lease_number, stripe_reports[0].step)

    def _on_staged(self, report: Staged) -> None:
        reports = self._stripe_reports.setdefault(report.lease_number, [])
        reports.append(report)
        # If the leader dies during the final snapshot, the next leader reuses the lease and stages all ranks.
        stripes = {
            (staged.rank, staged.stripe_index): staged
            for staged in reports
            if report.stripe_count > 1 or staged.member == report.member
        }
        if len(stripes) < self._policy.header.ranks * report.stripe_count:
            return
        if error := next((staged.error for staged in stripes.values() if staged.error), None):
            self._fail_snapshot(report, error, try_next_tier=True)
        elif not _are_stripes_consistent(stripes):
            self._fail_snapshot(report, "two replicas hold different states", try_next_tier=False)
        else:
            self._complete_snapshot(report, stripes)

    def _complete_snapshot(self, report: Staged, stripes: _Stripes) -> None:
        slot = self._release_lease(report.lease_number)
        checksums = [
            compute_checksum(
                [
                    stripes[rank, 0].layout_checksum,
                    *(stripes[rank, index].stripe_checksum for index in range(report.stripe_count)),
                ]
            )
            for rank in range(self._policy.header.ranks)
        ]
        targets = self._writes.rollback_targets
        header = structs.replace(
            self._policy.header,
            step=report.step,
            branch=self._sources.branch,
            ended=report.ended,
            facts=self._run_metadata,
            first_step=self._first_step,
            lane_groups=self._lane_groups,
            unaudited=UnauditedSteps(targets.trusted_step + 1, targets.has_checkpoint) if targets else None,
        )
        self._actions.append(PublishSnapshot(slot, SlotManifest(header, report.stripe_count, checksums)))
        blocked_s = max(staged.blocked_s for staged in stripes.values())
        busy_s = max(staged.busy_s for staged in stripes.values())
        self._log_event(event_types.Snapshot(report.step, blocked_s, busy_s))
        previous = self._writes.newest
        if previous and previous.needs_write:
            self._log_event(event_types.SaveSkipped(previous.step))
        self._is_final_resolved = report.step == self._final_step
        needs_write = self._is_final_resolved or self._is_paused or self._is_checkpoint_step(report.step)
        self._writes.newest = SnapshotRecord(slot, report.step, needs_write)
        self._consecutive_failures = 0
        self._recent_costs_s = [*self._recent_costs_s[-3:], blocked_s + busy_s]
        if self._policy.memory_every_steps is None:
            self._next_snapshot_at = self._now + get_memory_interval_s(min(self._recent_costs_s))

    def _fail_snapshot(self, report: Staged, error: str, *, try_next_tier: bool) -> None:
        self._abandon_snapshot(report.lease_number, report.step)
        if self._policy.memory_every_steps is None:
            self._next_snapshot_at = self._now
        if try_next_tier and self._tier_index + 1 < len(self._policy.slots):
            self._tier_index += 1
            self._revoke_all_leases()
            self._log_event(event_types.StagingMoved(report.step, error))
            return
        self._consecutive_failures += 1
        self._last_error = error
        self._retry_at = self._now + min(2.0 ** min(self._consecutive_failures - 1, 16), RETRY_S)
        self._is_final_resolved = self._final_step is not None
        self._log_event(event_types.SnapshotFailed(report.step, error))

    def _abandon_snapshot(self, lease_number: int, step: int) -> None:
        """Release the lease of an incomplete snapshot. If `step` was to be saved, the next snapshot is."""
        self._release_lease(lease_number)
        if self._is_checkpoint_step(step):
            self._writes.pending_save_step = step

    def _release_lease(self, lease_number: int) -> str:
        """Withdraw a lease and all older ones, which no replica will use now. Return its slot."""
        slot = next(lease.slot for lease in self._leases if lease.number == lease_number)
        self._leases = [lease for lease in self._leases if lease.number > lease_number]
        self._stripe_reports = {
            number: reports for number, reports in self._stripe_reports.items() if number > lease_number
        }
        return slot

    def _revoke_all_leases(self) -> None:
        self._leases = []
        self._stripe_reports = {}

    def _is_checkpoint_step(self, step: int) -> bool:
        intervals = (self._policy.every_steps, self._policy.keep_every_steps)
        return any(step % interval == 0 for interval in intervals if interval)

    def _update_snapshot_request(self) -> None:
        """Lease every free slot, and publish the snapshot request if it has changed."""
        writes = self._writes
        used_slots = {holder.slot for holder in (writes.newest, writes.writing, *self._leases) if holder}
        for slot in self._policy.slots[self._tier_index]:
            if slot not in used_slots:
                self._last_lease_number += 1
                self._leases.append(SlotLease(self._last_lease_number, slot))
        needs_snapshot = writes.needs_snapshot or self._is_paused or self._now >= self._next_snapshot_at
        request = SnapshotRequest(
            tuple(self._leases),
            is_due=needs_snapshot and self._now >= self._retry_at,
            stop=self._is_stop_requested,
        )
        if self._final_step is not None:
            request = structs.replace(request, final="resolved" if self._is_final_resolved else "requested")
        if request != self._snapshot_request:
            self._snapshot_request = request
            self._actions.append(request)

    def _log_event(self, event: event_types.AnyEvent) -> None:
        self._actions.append(LogEvent(event))


def _are_stripes_consistent(stripes: _Stripes) -> bool:
    """Return True if the two replicas that hashed each stripe have the same checksum for it."""
    for staged in stripes.values():
        neighbor = stripes[staged.rank, (staged.stripe_index + 1) % staged.stripe_count]
        if (
            staged.next_stripe_checksum != neighbor.stripe_checksum
            or staged.values_digest != neighbor.values_digest
        ):
            return False
    return True
