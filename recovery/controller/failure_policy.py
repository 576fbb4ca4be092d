"""Decides which failures end the run, because a restarted replica would fail in the same way."""

from collections.abc import Iterable
from itertools import pairwise

from msgspec import Struct, field

from everstep.recovery.assignment import Member
from everstep.recovery.controller.actions import EndRun
from everstep.recovery.controller.communicator_errors import CommunicatorErrors
from everstep.recovery.errors import EXIT_FAILED, EXIT_USAGE
from everstep.recovery.failure_messages import describe_divergence, describe_failure
from everstep.recovery.protocol import Committed, Divergence, Failure

MAX_RECORDED_LOSSES = 1000  # losses kept for comparison with the first step after a restore
NONDETERMINISM_WINDOW_STEPS = (
    1000  # two faulty machines within this many steps are less likely than nondeterminism
)
ERROR_EXPIRY_STEPS = 10  # two errors at one location are one incident if fewer steps separate them
PERIODIC_ERROR_COUNT = 4  # at a constant interval, as from an evaluation that always fails
FREQUENT_ERROR_COUNT = 10  # within FREQUENT_ERROR_WINDOW_S, at any intervals
FREQUENT_ERROR_WINDOW_S = 3600.0
_PERIOD_TOLERANCE = 1.1  # the longest interval over the shortest, for a period that is set in seconds


class RaisedError(Struct, frozen=True):
    source: str
    step: int
    time: float


def _describe_recurrence(errors: list[RaisedError]) -> str | None:
    """Return why `errors`, from one location and oldest first, are not transient, or `None` if they are."""
    *earlier, latest = errors
    if any(abs(latest.step - error.step) < ERROR_EXPIRY_STEPS for error in earlier):
        return "two replicas raised at the same location"
    steps = [error.step for error in errors[-PERIODIC_ERROR_COUNT:]]
    intervals = [end - start for start, end in pairwise(steps)]
    if len(steps) == PERIODIC_ERROR_COUNT and max(intervals) <= _PERIOD_TOLERANCE * min(intervals):
        return f"the same line raised at a constant interval, in steps {steps}"
    if sum(latest.time - error.time < FREQUENT_ERROR_WINDOW_S for error in errors) >= FREQUENT_ERROR_COUNT:
        return f"the same line raised {FREQUENT_ERROR_COUNT} times within {FREQUENT_ERROR_WINDOW_S:g} s"
    return None


class FailurePolicy(Struct):
    errors_by_location: dict[str, list[RaisedError]] = field(default_factory=dict)  # the latest, by location
    communicator_errors: CommunicatorErrors = field(default_factory=CommunicatorErrors)
    diverged_parts: set[str] = field(default_factory=set)  # the parts of the state that have diverged
    losses: dict[int, float] = field(default_factory=dict)  # of the steps that follow a snapshot
    snapshot_step: int = 0
    last_corrupt: tuple[int, int] | None = None  # the replica and step of the last failed audit

    def suspects_nondeterminism(self, outvoted: Member, step: int) -> bool:
        """Record a failed audit, and return True if a different replica failed one recently."""
        previous = self.last_corrupt
        self.last_corrupt = (outvoted.replica, step)
        if previous is None:
            return False
        previous_replica, previous_step = previous
        return previous_replica != outvoted.replica and step - previous_step < NONDETERMINISM_WINDOW_STEPS

    def decide_on_failure(
        self,
        member: Member,
        failure: Failure,
        *,
        source: str,
        is_stopping: bool,
        is_after_loop: bool,
        max_step: int,
        now: float,
    ) -> EndRun | None:
        """Return an `EndRun` if `failure` is fatal or recurs. Each `source` counts only once."""
        if failure.cause == "refused":
            return EndRun(EXIT_USAGE, "\n\n".join(filter(None, [failure.summary, failure.details])))
        if failure.cause == "stalled":
            return EndRun(
                EXIT_FAILED,
                f"replica {member.replica} {failure.summary} in step {failure.step}. "
                "If the wait is as it should be, raise timeout_s.",
            )
        if failure.cause != "raised" or is_stopping:
            return None
        if is_after_loop:
            return EndRun(
                EXIT_FAILED, describe_failure(f"replica {member.replica} failed after the loop", failure)
            )
        # A line counts over all steps, because in each step only one replica runs the leader's code.
        location = failure.line if failure.micro_batch is None else f"{failure.step}/{failure.micro_batch}"
        # An error before the loop, or in a given micro-batch, has the same `failure.step` every time.
        step = failure.step if failure.step and failure.micro_batch is None else max_step
        errors = [error for error in self.errors_by_location.get(location, ()) if error.source != source]
        self.errors_by_location[location] = [*errors, RaisedError(source, step, now)][-FREQUENT_ERROR_COUNT:]
        headline = _describe_recurrence(self.errors_by_location[location])
        return EndRun(EXIT_FAILED, describe_failure(headline, failure)) if headline else None

    def decide_on_divergence(
        self, divergence: Divergence, step: int, skip_steps: Iterable[int]
    ) -> EndRun | None:
        """Return an `EndRun`, or None if ejecting the outvoted replicas is enough."""
        if divergence.cause == "non-finite":
            if divergence.outvoted:
                return None
            return EndRun(EXIT_FAILED, describe_divergence(divergence, step, skip_steps))
        if divergence.cause == "corrupt" and not divergence.outvoted:
            return EndRun(
                EXIT_USAGE,
                f"{describe_divergence(divergence, step)}, and each gets its own result every time. "
                "Either a machine is faulty and too few others can outvote it, or the gradient depends on "
                "state that is missing from Job(state=...). "
                "To skip this check, set audit.spare_every=0 audit.peer_every=0.",
            )
        parts = divergence.parts if divergence.cause == "diverged" else ()
        is_repeated = any(part in self.diverged_parts for part in parts)
        self.diverged_parts.update(parts)
        if divergence.outvoted and not is_repeated:
            return None
        return EndRun(
            EXIT_USAGE,
            f"the replicas differ in {' and '.join(divergence.parts)} in step {step}, "
            f"{'and not for the first time' if is_repeated else 'with no majority'}. "
            "The loop may change it on some replicas only (under `if job.is_leader`, or in job.once). "
            "Or it depends on something that differs between processes: an unseeded shuffle, a counter "
            "where step.number belongs, or state that is missing from Job(state=...).",
        )

    def decide_on_loss(self, report: Committed, *, is_first: bool) -> EndRun | None:
        """Return an `EndRun` if the first step after a restore has a different loss than it had before.

        Later steps are not compared: with nondeterministic kernels, only the first has identical weights.
        """
        previous_loss = self.losses.get(report.step, report.loss)
        if is_first and repr(previous_loss) != repr(report.loss):
            return EndRun(
                EXIT_USAGE,
                f"step {report.step} has another loss after the restore ({report.loss}) than before "
                f"({previous_loss}). The loop depends on state that is missing from Job(state=...).",
            )
        if is_first or report.step == self.snapshot_step + 1:
            self.losses[report.step] = report.loss
        if len(self.losses) > MAX_RECORDED_LOSSES:
            del self.losses[next(iter(self.losses))]
        return None
