"""Tracks the committed steps that depend on a replica's unaudited gradients."""

from collections.abc import Iterable

from msgspec import Struct, field

from everstep.checkpoint.format import UnauditedSteps
from everstep.recovery.protocol import Committed


class RollbackTargets(Struct, frozen=True):
    """The steps to which a failed audit could make the run roll back."""

    trusted_step: int  # the earliest, over the replicas that are running or about to restart
    has_checkpoint: bool  # from `trusted_step` or earlier
    is_staggered: bool  # some of those replicas have a later one
    absent_step: int | None  # the earliest, over the replicas that are drained or wait for hosts


class AuditHistory(Struct):
    """What the controller knows of each replica's audits. Snapshots carry a summary to the next launch."""

    # By replica, over all of its incarnations: the first step that it has contributed to since it last
    # passed an audit. The audited step is included, because the audit covered one micro-batch of it.
    first_suspect_steps: dict[int, int] = field(default_factory=dict)
    oldest_checkpoint_step: int | None = None  # of those that this launch restored or saved

    def record_commit(self, report: Committed) -> None:
        steps = self.first_suspect_steps
        idle_replicas = set(report.idle_replicas)
        for replica in report.audited_replicas:
            steps.pop(replica, None)
        for member in report.members:
            if member.replica not in idle_replicas:
                # After a restore, the recorded step can be later than the committed one.
                steps[member.replica] = min(steps.get(member.replica, report.step), report.step)

    def inherit(self, unaudited: UnauditedSteps, replicas: Iterable[int]) -> None:
        """Take over an earlier launch's unaudited steps. Any of `replicas` may now run on its GPUs."""
        self.first_suspect_steps = dict.fromkeys(replicas, unaudited.first_step)
        if unaudited.has_checkpoint:
            self.record_checkpoint(unaudited.first_step - 1)

    def record_checkpoint(self, step: int) -> None:
        if self.oldest_checkpoint_step is None or step < self.oldest_checkpoint_step:
            self.oldest_checkpoint_step = step

    def has_checkpoint_through(self, step: int) -> bool:
        return self.oldest_checkpoint_step is not None and self.oldest_checkpoint_step <= step

    def get_targets(self, present: Iterable[int], absent: Iterable[int]) -> RollbackTargets | None:
        """Return None if no replica in `present` has unaudited steps."""
        steps = self.first_suspect_steps
        trusted_steps = {steps[replica] - 1 for replica in present if replica in steps}
        if not trusted_steps:
            return None
        return RollbackTargets(
            min(trusted_steps),
            self.has_checkpoint_through(min(trusted_steps)),
            is_staggered=len(trusted_steps) > 1,
            absent_step=min((steps[replica] - 1 for replica in absent if replica in steps), default=None),
        )

    def discard_after(self, trusted_step: int) -> None:
        """Drop the records of the steps that a rollback to `trusted_step` undoes."""
        steps = self.first_suspect_steps
        self.first_suspect_steps = {replica: step for replica, step in steps.items() if step <= trusted_step}
        if not self.has_checkpoint_through(trusted_step):
            self.oldest_checkpoint_step = None
