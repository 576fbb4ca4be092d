"""Detects silent data corruption and non-finite gradients by computing micro-batches again.

An audit computes one micro-batch on two replicas and compares the digests of the gradients. If they differ,
or if the step's gradient is not finite, a recheck computes the micro-batches involved again. The results
distinguish a faulty machine from bad data and from non-deterministic kernels.
"""

import math
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import xxhash
from msgspec import Struct

from everstep.recovery.assignment import AuditSettings, Member
from everstep.recovery.protocol import AuditOutcome, Divergence
from everstep.recovery.replica.divergence import StateDigests, outvotes_earlier_member
from everstep.recovery.replica.plan import Plan
from everstep.recovery.replica.rendezvous import RendezvousResult

_RECHECK_REPLICA_COUNT = 3  # enough to break a tie
_COMPUTATIONS_PER_REPLICA = 3  # enough to distinguish a faulty replica from non-deterministic kernels
_MAX_LISTED_MICRO_BATCHES = 8


class NonFiniteRange(Struct, frozen=True, order=True, array_like=True):
    """The micro-batches of a partial sum that is not finite, and the member that computed it."""

    start: int
    stop: int
    member: Member


class GradientCheck(Struct, frozen=True, omit_defaults=True):
    """One replica's observations about a step's gradient."""

    digests: dict[int, tuple[str, ...]] = {}  # by audited micro-batch, one for each computation of it
    is_finite: bool = True  # whether the replica's chunks of the mean are finite
    non_finite_ranges: tuple[NonFiniteRange, ...] = ()
    is_rechecked: bool = False
    # The sample indices of each micro-batch whose gradient was not finite in the recheck.
    non_finite_samples: dict[int, list[int]] = {}


class Recheck(Struct, frozen=True, tag=True):
    """The decision to compute some micro-batches again and then repeat the vote."""

    tasks: list[tuple[Member, int]]  # a member and a micro-batch index for each computation
    is_audit: bool = False  # whether digests are compared, as opposed to checking for finite values


class AuditResult(NamedTuple):
    outcome: AuditOutcome
    replicas: tuple[int, ...] = ()  # those whose digest matched another replica's


ReplicaCheck = tuple[StateDigests, GradientCheck]
_ReplicaDigests = tuple[StateDigests, tuple[str, ...]]  # one replica's digests of one micro-batch


def merge_gradient_checks(
    by_rank: Sequence[GradientCheck], non_finite_samples: dict[int, list[int]] | None
) -> GradientCheck:
    """Combine the checks of a replica's ranks. `non_finite_samples` is `None` before a recheck."""
    return GradientCheck(
        {
            index: tuple(
                xxhash.xxh3_128_hexdigest("".join(digests).encode())
                for digests in zip(*(check.digests[index] for check in by_rank), strict=True)
            )
            for index in by_rank[0].digests
        },
        all(check.is_finite for check in by_rank),
        tuple(sorted({non_finite for check in by_rank for non_finite in check.non_finite_ranges})),
        is_rechecked=non_finite_samples is not None,
        non_finite_samples=non_finite_samples or {},
    )


def choose_audits(
    step: int, plan: Plan, rendezvous: RendezvousResult, audits: AuditSettings, *, is_last: bool
) -> dict[int, int]:
    """Return the micro-batches that are computed twice in `step`, each with its auditor's replica rank.

    Spares audit the working replicas in rotation. In a peer audit, the working replicas all audit each other
    at once, so the step is one micro-batch longer whatever their number.
    """
    peer_every, spare_every = audits.peer_every, audits.spare_every
    has_spares = spare_every and len(rendezvous.available_ranks) > 1 and None in rendezvous.lanes
    is_peer_step = peer_every and (is_last or step % peer_every == 0)
    if not (rendezvous.audits and (has_spares or is_peer_step)):
        return {}
    micro_batches_by_rank: dict[int, list[int]] = defaultdict(list)
    for partial_sum in plan.partial_sums:
        micro_batches_by_rank[partial_sum.replica_rank] += partial_sum.micro_batches
    workers = sorted(micro_batches_by_rank)
    auditors = [
        replica_rank
        for replica_rank in rendezvous.available_ranks
        if replica_rank not in rendezvous.demoted_ranks
    ]
    spares = [rank for rank in auditors if rank not in micro_batches_by_rank] if spare_every else []
    offset = xxhash.xxh3_64_intdigest(step.to_bytes(8))

    auditor_by_index: dict[int, int] = {}
    if spares and step % spare_every == 0:
        for spare_index, spare in enumerate(spares):
            worker = workers[(step // spare_every * len(spares) + spare_index) % len(workers)]
            indices = micro_batches_by_rank[worker]
            auditor_by_index[indices[(offset + spare_index // len(workers)) % len(indices)]] = spare
    spares_suffice = spares and math.ceil(len(workers) / len(spares)) * spare_every <= peer_every
    busy_spares = set(auditor_by_index.values())
    peers = [replica_rank for replica_rank in auditors if replica_rank not in busy_spares]
    if is_peer_step and peers and (is_last or not spares_suffice):
        for worker in workers:
            auditor = peers[bisect_right(peers, worker) % len(peers)]
            if auditor != worker:
                indices = micro_batches_by_rank[worker]
                auditor_by_index.setdefault(indices[offset % len(indices)], auditor)
    return auditor_by_index


def check_finite(checks: Sequence[ReplicaCheck]) -> Recheck | Divergence | None:
    """Return `None` if the mean gradient is finite, and otherwise a recheck or its conclusion.

    Other replicas recompute the non-finite partial sums. If those are again not finite, the data or the model
    is the cause. If they are finite, the replicas that first computed them are faulty.
    """
    if all(check.is_finite for _, check in checks):
        return None
    non_finite_ranges = sorted({non_finite for _, check in checks for non_finite in check.non_finite_ranges})
    if not non_finite_ranges:
        return Divergence(("the sum of the gradients",), (), "non-finite")
    suspects = sorted({non_finite.member for non_finite in non_finite_ranges})
    if not all(check.is_rechecked for _, check in checks):
        members = sorted(state_digests.member for state_digests, _ in checks)
        unsuspected = [member for member in members if member not in suspects]
        tasks = []
        for non_finite in non_finite_ranges:
            candidates = (
                unsuspected or [member for member in members if member != non_finite.member] or members
            )
            tasks += [
                (candidates[index % len(candidates)], index)
                for index in range(non_finite.start, non_finite.stop)
            ]
        return Recheck(tasks)
    reproduced = sorted(entry for _, check in checks for entry in check.non_finite_samples.items())
    if reproduced:
        listed = ", ".join(str(index) for index, _ in reproduced[:_MAX_LISTED_MICRO_BATCHES])
        if len(reproduced) > _MAX_LISTED_MICRO_BATCHES:
            listed += f" and {len(reproduced) - _MAX_LISTED_MICRO_BATCHES} more"
        samples = tuple(sample for _, batch_samples in reproduced for sample in batch_samples)
        return Divergence((f"the gradient of micro-batch {listed}",), (), "non-finite", samples)
    return Divergence(("its gradient",), tuple(suspects), "non-finite")


def compare_digests(checks: Sequence[ReplicaCheck]) -> Recheck | Divergence | AuditResult:
    """Compare the digests of each audited micro-batch. A mismatch causes one recheck before a decision."""
    by_index: dict[int, list[_ReplicaDigests]] = defaultdict(list)
    for state_digests, check in checks:
        for index, digests in check.digests.items():
            by_index[index].append((state_digests, digests))
    disputed = {index: results for index, results in sorted(by_index.items()) if not _is_unanimous(results)}
    if not disputed:
        compared = [results for results in by_index.values() if len(results) > 1]
        replicas = {state_digests.member.replica for results in compared for state_digests, _ in results}
        return AuditResult("passed" if by_index else None, tuple(sorted(replicas)))
    if not all(check.is_rechecked for _, check in checks):
        members = sorted(state_digests.member for state_digests, _ in checks)
        tasks: list[tuple[Member, int]] = []
        for dispute_index, (index, results) in enumerate(disputed.items()):
            tasks += [(member, index) for member in _choose_rechecks(results, members, dispute_index)]
        return Recheck(tasks, is_audit=True)
    divergences = [_find_corruption(index, results) for index, results in disputed.items()]
    if None in divergences:
        return AuditResult("not reproducible")
    return max(filter(None, divergences), key=lambda divergence: bool(divergence.persistent))


def _is_unanimous(results: Sequence[_ReplicaDigests]) -> bool:
    """Return whether there are at least two digests and all are equal.

    A single digest is not enough: the replica that computed the other has failed, and may have disagreed.
    """
    digests = [digest for _, replica_digests in results for digest in replica_digests]
    return len(digests) > 1 and len(set(digests)) == 1


def _choose_rechecks(
    results: Sequence[_ReplicaDigests], members: Sequence[Member], dispute_index: int
) -> list[Member]:
    """Return a member for each further computation. `dispute_index` rotates the tie-breaking replica."""
    digest_counts = {state_digests.member: len(digests) for state_digests, digests in results}
    for offset in range(len(members)):
        if len(digest_counts) >= _RECHECK_REPLICA_COUNT:
            break
        digest_counts.setdefault(members[(dispute_index + offset) % len(members)], 0)
    return [
        member
        for member, count in digest_counts.items()
        for _ in range(max(_COMPUTATIONS_PER_REPLICA - count, 1))
    ]


def _find_corruption(index: int, results: Sequence[_ReplicaDigests]) -> Divergence | None:
    """Identify the faulty replicas from the digests of the rechecked micro-batch `index`.

    Return `None` if the digests show that the kernels are not deterministic.
    """
    counts = Counter(digest for _, digests in results for digest in digests)
    (majority, count), (_, runner_up_count) = counts.most_common(2)
    dissenters = [
        (state_digests, digests) for state_digests, digests in results if set(digests) != {majority}
    ]
    has_varying_dissenter = any(len(set(digests)) > 1 for _, digests in dissenters)
    if count == 1 or (has_varying_dissenter and len(dissenters) > 1):
        return None
    parts = (f"the gradient of micro-batch {index}",)
    agreeing = [state_digests for state_digests, digests in results if majority in digests]
    # Unregistered state gives the same digest every time. A replica whose digests vary is faulty anyway.
    consistent_dissenters = [state_digests for state_digests, digests in dissenters if len(set(digests)) == 1]
    if count == runner_up_count or outvotes_earlier_member(agreeing, consistent_dissenters):
        return Divergence(parts, (), "corrupt")
    return Divergence(
        parts,
        tuple(state_digests.member for state_digests, _ in dissenters),
        "corrupt",
        persistent=tuple(
            state_digests.member
            for state_digests, digests in dissenters
            if len(digests) - digests.count(majority) > 1
        ),
    )
