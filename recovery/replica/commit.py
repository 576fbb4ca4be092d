"""Turns the replicas' votes on a step into one decision: commit, reject or recheck."""

import math
import struct
from collections.abc import Sequence

from msgspec import Struct

from everstep.recovery.protocol import AuditOutcome, Divergence, SlotLease, SnapshotRequest
from everstep.recovery.replica import audit
from everstep.recovery.replica.audit import GradientCheck, Recheck
from everstep.recovery.replica.divergence import StateDigests, find_divergence

_MAX_FLOAT16 = 65504.0


class MicroBatchMetrics(Struct, frozen=True, array_like=True, gc=False):
    """The loss and recorded metrics of one micro-batch, each multiplied by its weight."""

    index: int
    weight: float
    has_weight: bool  # whether the loop passed `weight` to `step.backward`
    loss: float
    records: dict[str, tuple[float, float]]  # by metric name: the weighted value and the weight


class Vote(Struct, frozen=True, array_like=True, gc=False):
    """One replica's input to `decide_commit`."""

    state_digests: StateDigests
    micro_batch_metrics: list[MicroBatchMetrics]
    used_mask: bytes  # a bit mask of the trainable parameters that received a gradient
    can_reconfigure: bool  # it has received a newer quorum, and has connected its process groups for that
    # Micro-batch 0, recomputed in its first step by a replica that has no micro-batches of its own.
    validation_metrics: MicroBatchMetrics | None = None
    last_lease_number: int = 0
    gradient_check: GradientCheck = GradientCheck()
    micro_batch_duration_s: float | None = None  # the mean over the replica's lane
    is_paused: bool = False


class Commit(Struct, frozen=True, tag=True):
    """The decision to apply the step, with the values on which all replicas must agree."""

    loss: float
    weight: float | None  # the mean over data-parallel ranks, if the loop gave weights
    metrics: dict[str, float]
    used_mask: bytes
    needs_reconfigure: bool  # all replicas move to the newer quorum before the next step
    lease: SlotLease | None  # for a snapshot after this step
    should_stop: bool
    should_pause: bool
    packed_durations: bytes  # every voter verifies it, but only one that reports the step unpacks it
    audit: AuditOutcome
    audited_replicas: tuple[int, ...]
    idle_replicas: tuple[int, ...]

    def unpack_durations(self) -> dict[int, float]:
        """Return the mean micro-batch duration in seconds, by replica."""
        durations_s = enumerate(struct.iter_unpack("<e", self.packed_durations))
        return {replica: duration_s for replica, (duration_s,) in durations_s if not math.isnan(duration_s)}


class Reject(Struct, frozen=True, tag=True):
    """The decision not to apply the step, because replicas disagree or the gradient is not finite."""

    divergence: Divergence


CommitDecision = Commit | Reject | Recheck


def sum_metrics(summands: Sequence[MicroBatchMetrics], scale: float = 1.0) -> MicroBatchMetrics:
    """Return the sum of `summands`, added in the given order and multiplied by `scale`."""
    records: dict[str, tuple[float, float]] = {}
    for metrics in summands:
        for name, (value, weight) in metrics.records.items():
            value_sum, weight_sum = records.get(name, (0.0, 0.0))
            records[name] = (value_sum + scale * value, weight_sum + scale * weight)
    return MicroBatchMetrics(
        index=summands[0].index,
        weight=scale * sum(metrics.weight for metrics in summands),
        has_weight=any(metrics.has_weight for metrics in summands),
        loss=scale * sum(metrics.loss for metrics in summands),
        records=records,
    )


def union_masks(masks: Sequence[bytes]) -> bytes:
    union = 0
    for mask in masks:
        union |= int.from_bytes(mask)
    return union.to_bytes(len(masks[0]))


def _pack_durations(votes: Sequence[Vote]) -> bytes:
    """Return a float16 for each replica index: its micro-batch duration in seconds, or NaN if it has none."""
    durations_s = [math.nan] * (max(vote.state_digests.member.replica for vote in votes) + 1)
    for vote in votes:
        if vote.micro_batch_duration_s is not None:
            durations_s[vote.state_digests.member.replica] = min(vote.micro_batch_duration_s, _MAX_FLOAT16)
    return struct.pack(f"<{len(durations_s)}e", *durations_s)


def _compute_mean(total: float, weight: float) -> float:
    return total / weight if weight else math.nan


def decide_commit(
    votes: Sequence[Vote],
    step: int,
    micro_batch_count: int,
    snapshot_request: SnapshotRequest,
    every_steps: Sequence[int],
) -> CommitDecision:
    """Decide whether `step` commits, given the votes of all replicas in the quorum.

    The checks run in this order: the state digests are equal, the gradient is finite, new replicas reproduce
    the loss of micro-batch 0, and the audited gradients are equal. The first failure decides.
    """
    if divergence := find_divergence([vote.state_digests for vote in votes], step):
        return Reject(divergence)
    # Add in index order, so that the logged values do not depend on which replica computed a micro-batch.
    all_metrics = sorted(
        (metrics for vote in votes for metrics in vote.micro_batch_metrics), key=lambda metrics: metrics.index
    )
    if [metrics.index for metrics in all_metrics] != list(range(micro_batch_count)):
        raise AssertionError(f"the votes cover micro-batches {[metrics.index for metrics in all_metrics]}")
    total = sum_metrics(all_metrics)
    checks = [(vote.state_digests, vote.gradient_check) for vote in votes]
    if total.weight:  # with a weight of 0, the gradient is not applied
        failure = audit.check_finite(checks)
        if failure is not None:
            return Reject(failure) if isinstance(failure, Divergence) else failure
    # Losses are compared as text, so that NaN equals NaN.
    mismatched_members = tuple(
        vote.state_digests.member
        for vote in votes
        if vote.validation_metrics and repr(vote.validation_metrics.loss) != repr(all_metrics[0].loss)
    )
    if mismatched_members:
        return Reject(Divergence(("the loss of one micro-batch",), mismatched_members))
    outcome = audit.compare_digests(checks)
    if isinstance(outcome, Divergence):
        return Reject(outcome)
    if isinstance(outcome, Recheck):
        return outcome
    used = union_masks([vote.used_mask for vote in votes])
    return Commit(
        loss=_compute_mean(total.loss, total.weight),
        weight=total.weight if total.has_weight else None,
        metrics={name: _compute_mean(*record) for name, record in total.records.items()},
        used_mask=used if total.weight else bytes(len(used)),
        needs_reconfigure=all(vote.can_reconfigure for vote in votes),
        lease=snapshot_request.choose_lease(step, max(vote.last_lease_number for vote in votes), every_steps),
        should_stop=snapshot_request.stop,
        should_pause=any(vote.is_paused for vote in votes),
        packed_durations=_pack_durations(votes),
        audit=outcome.outcome,
        audited_replicas=outcome.replicas,
        idle_replicas=tuple(
            vote.state_digests.member.replica for vote in votes if not vote.micro_batch_metrics
        ),
    )
