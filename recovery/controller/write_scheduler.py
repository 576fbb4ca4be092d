"""Decides which snapshots become durable checkpoints, and tracks the checkpoint writer."""

import math
from collections.abc import Iterator

from msgspec import Struct

from everstep.goodput import event_types
from everstep.recovery import protocol, store_keys
from everstep.recovery.controller.actions import Action, DeleteKeys, LogEvent
from everstep.recovery.controller.audit_history import RollbackTargets
from everstep.recovery.protocol import WriteRequest

MAX_WRITER_DEATHS = 3  # while it writes one snapshot
RETRY_S = 30.0  # the longest delay after a failed snapshot or write


def get_durable_interval_s(write_s: float) -> float:
    """Return the checkpoint interval at which the writer is busy for 2% of the time."""
    return min(max(50 * write_s, 60.0), 1800.0)


class SnapshotRecord(Struct):
    """A complete snapshot in memory, and the state of its write."""

    slot: str
    step: int
    needs_write: bool = False
    is_saved: bool = False
    error: str | None = None
    attempt_count: int = 0


class WriteScheduler(Struct):
    """The writer saves one snapshot at a time, and only the newest can wait for it."""

    uses_timer: bool  # `checkpoint.every_steps` is unset, so the interval follows the measured write time
    newest: SnapshotRecord | None = None
    writing: SnapshotRecord | None = None
    request: WriteRequest | None = None  # for `writing`
    pending_save_step: int | None = None  # the first snapshot from this step on must become durable
    _idle_writer: protocol.WriterIdle | None = None
    _next_save_at: float = math.inf
    rollback_targets: RollbackTargets | None = None
    _next_trusted_step: int = 0  # of a checkpoint that is kept until the trusted step reaches it

    def __post_init__(self) -> None:
        # `writing` and `newest` may be one object, which the journal decodes as two.
        if self.writing and self.newest and self.writing.slot == self.newest.slot:
            self.writing = self.newest

    @property
    def is_busy(self) -> bool:
        return bool(self.writing or (self.newest and self.newest.needs_write))

    @property
    def needs_snapshot(self) -> bool:
        """Whether a save is pending that the newest snapshot is too old for."""
        return self.pending_save_step is not None and not self._satisfies_pending_save()

    def on_rollback(self) -> None:
        self.newest = None
        self._next_trusted_step = 0

    def on_commit(self, now: float) -> None:
        if self._next_save_at == math.inf and self.uses_timer:
            self._next_save_at = now + get_durable_interval_s(0)

    def on_saved(self, report: protocol.Saved, now: float) -> Iterator[Action]:
        if not self.writing:
            return
        self.writing.is_saved = True
        self.writing.error = None
        if self.uses_timer:
            self._next_save_at = now + get_durable_interval_s(report.seconds)
        yield LogEvent(
            event_types.Saved(
                report.step, report.location, report.bytes, report.state_bytes, report.base, report.seconds
            )
        )

    def on_save_failed(self, report: protocol.SaveFailed, now: float) -> Iterator[Action]:
        if self.writing:
            yield self._fail_write(self.writing, report.error, now)

    def on_writer_idle(
        self, writer: protocol.WriterIdle, now: float, *, is_stopping: bool
    ) -> Iterator[Action]:
        """Complete the current write. If it has no result, the writer died, so it is requested again."""
        if self.request:
            yield DeleteKeys([store_keys.get_write_key(self.request.writer_pid, self.request.number)])
        snapshot = self.writing
        self._idle_writer = writer
        self.writing = None
        self.request = None
        if snapshot is None or snapshot.is_saved or snapshot.error:
            return
        if snapshot.attempt_count < MAX_WRITER_DEATHS:
            yield self._request_write(snapshot, writer, is_stopping)
        else:
            yield self._fail_write(snapshot, f"the writer died {snapshot.attempt_count} times", now)

    def save_newest(self) -> None:
        if self.newest and self.newest is not self.writing:
            self.newest.needs_write = not self.newest.is_saved

    def start_due_write(self, step: int, now: float, *, is_stopping: bool) -> Iterator[Action]:
        """Check the save timer, and request a write if the writer is idle and one is due."""
        if now >= self._next_save_at and not self.writing:
            self._next_save_at = math.inf
            self.pending_save_step = self.pending_save_step or step + 1
        if self.newest is None or self._idle_writer is None:
            return
        if self._satisfies_pending_save():
            self.pending_save_step = None
        elif not self.newest.needs_write:
            return
        yield self._request_write(self.newest, self._idle_writer, is_stopping)

    def _satisfies_pending_save(self) -> bool:
        if self.newest is None or self.pending_save_step is None:
            return False
        return self.newest.step >= self.pending_save_step

    def _request_write(
        self, snapshot: SnapshotRecord, writer: protocol.WriterIdle, is_stopping: bool
    ) -> WriteRequest:
        protected_steps = self._choose_protected_steps(snapshot.step)
        self.request = WriteRequest(
            writer.pid, writer.request_count, snapshot.slot, snapshot.step, is_stopping, protected_steps
        )
        snapshot.needs_write = False
        snapshot.error = None
        snapshot.attempt_count += 1
        self.writing = snapshot
        self._idle_writer = None
        return self.request

    def _fail_write(self, snapshot: SnapshotRecord, error: str, now: float) -> LogEvent:
        snapshot.error = error
        self._next_save_at = now + RETRY_S
        return LogEvent(event_types.SaveFailed(snapshot.step, error))

    def _choose_protected_steps(self, saved_step: int) -> tuple[int, ...]:
        targets = self.rollback_targets
        if targets is None:
            return ()
        steps = [targets.trusted_step]
        if targets.is_staggered:
            # `trusted_step` then lags, and every later checkpoint could be pruned before it gets there.
            if self._next_trusted_step <= targets.trusted_step:
                self._next_trusted_step = saved_step
            steps.append(self._next_trusted_step)
        if targets.absent_step is not None:
            steps.append(targets.absent_step)
        return tuple(steps)
