"""The commit decision, and its majority vote over state digests."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import structs

from everstep.recovery.assignment import Member
from everstep.recovery.protocol import (
    SnapshotRequest,
)
from everstep.recovery.replica.commit import MicroBatchMetrics, Vote, decide_commit
from everstep.recovery.replica.divergence import StateDigests, find_divergence


def create_digests(*digests_and_join_steps):
    return [
        StateDigests(Member(n, 0), since, {"same": "x", "part": d})
        for n, (d, since) in enumerate(digests_and_join_steps)
    ]


@given(st.dictionaries(st.integers(0, 600), st.none() | st.floats(1e-4, 1e6), min_size=1))
def test_a_commit_keeps_each_duration_to_three_digits(durations_s):
    votes = [
        Vote(
            StateDigests(Member(replica, 0), 1, {}),
            [MicroBatchMetrics(index, 1.0, False, 0.5, {})],
            b"\x01",
            False,
            micro_batch_duration_s=duration_s,
        )
        for index, (replica, duration_s) in enumerate(durations_s.items())
    ]
    commit = decide_commit(votes, 1, len(votes), SnapshotRequest(), ())
    expected = {replica: min(seconds, 65504) for replica, seconds in durations_s.items() if seconds}
    assert commit.unpack_durations() == pytest.approx(expected, rel=1e-3)


def test_only_a_majority_that_joined_no_later_can_outvote():
    assert find_divergence(create_digests(("a", 1), ("a", 5)), 20) is None
    outvoted = find_divergence(create_digests(("b", 1), ("a", 1), ("a", 9)), 20)
    assert (outvoted.parts, outvoted.outvoted) == (("part",), (Member(0, 0),))
    assert find_divergence(create_digests(("a", 1), ("b", 1)), 20).outvoted == ()
    assert find_divergence(create_digests(("a", 1), ("b", 9), ("b", 9)), 20).outvoted == ()
    assert find_divergence(create_digests(("a", 1), ("b", 20)), 20).outvoted == (Member(1, 0),)


@given(
    st.lists(st.tuples(st.floats(0.1, 1e6), st.floats(-1e6, 1e6)), min_size=1, max_size=12),
    st.integers(1, 5),
    st.randoms(),
)
def test_a_commit_does_not_depend_on_who_computed_what(numbers, replica_count, rng):
    metrics = [MicroBatchMetrics(i, w, True, loss, {"m": (loss, w)}) for i, (w, loss) in enumerate(numbers)]
    digests = StateDigests(Member(0, 0), 1, {})
    shuffled = rng.sample(metrics, len(metrics))
    shared = [
        Vote(digests, shuffled[replica_rank::replica_count], b"\x01" if replica_rank else b"\x81", False)
        for replica_rank in range(replica_count)
    ]
    expected = decide_commit([Vote(digests, metrics, b"\x81", False)], 1, len(metrics), SnapshotRequest(), ())
    assert (
        structs.replace(decide_commit(shared, 1, len(metrics), SnapshotRequest(), ()), idle_replicas=())
        == expected
    )
