"""Detects replicas whose training state differs, and decides by majority which of them are wrong."""

from collections import Counter
from collections.abc import Iterable, Sequence

import xxhash
from msgspec import Struct

from everstep.recovery.assignment import Member
from everstep.recovery.protocol import Divergence


class StateDigests(Struct, frozen=True, array_like=True, gc=False):
    """One replica's digests of the parts of its training state."""

    member: Member
    joined_step: int  # the step at which the replica received or loaded the state
    digests: dict[str, str]


def combine_digests(by_rank: Sequence[dict[str, str]]) -> dict[str, str]:
    """Return one digest for each part of the state, covering all ranks of a replica."""
    return {
        name: xxhash.xxh3_128_hexdigest(repr([digests.get(name) for digests in by_rank]).encode())
        for name in by_rank[0]
    }


def outvotes_earlier_member(majority: Iterable[StateDigests], minority: Iterable[StateDigests]) -> bool:
    """Return whether a replica in `minority` joined before every replica in `majority`.

    Such a majority must not be trusted. Replicas that rejoined all lack the same unregistered state, so they
    agree with each other even though the earlier member is the correct one.
    """
    earliest_step = min(replica.joined_step for replica in majority)
    return any(replica.joined_step < earliest_step for replica in minority)


def find_divergence(replicas: Sequence[StateDigests], step: int) -> Divergence | None:
    """Return the parts of the state that differ between `replicas`, or `None` if all digests are equal.

    The result names outvoted replicas only if there is a strict majority that can be trusted.
    """
    if all(replica.digests == replicas[0].digests for replica in replicas):
        return None
    names = dict.fromkeys(name for replica in replicas for name in replica.digests)
    parts = tuple(name for name in names if len({replica.digests.get(name) for replica in replicas}) > 1)
    # A replica that received its state in this step holds only a copy of another's, so it does not vote.
    voters = [replica for replica in replicas if replica.joined_step < step] or replicas
    majority_items, vote_count = Counter(tuple(voter.digests.items()) for voter in voters).most_common(1)[0]
    majority_digests = dict(majority_items)
    majority = [voter for voter in voters if voter.digests == majority_digests]
    minority = [replica for replica in replicas if replica.digests != majority_digests]
    if 2 * vote_count <= len(voters) or outvotes_earlier_member(majority, minority):
        return Divergence(parts, ())
    return Divergence(parts, tuple(replica.member for replica in minority))
