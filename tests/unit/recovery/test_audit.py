"""How audits are scheduled, and how they classify faulty replicas and non-deterministic kernels."""

import math
import random
from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st
from strategies import create_layout

from everstep.recovery.assignment import AuditSettings, Member
from everstep.recovery.controller.failure_policy import NONDETERMINISM_WINDOW_STEPS, FailurePolicy
from everstep.recovery.grid import Grid
from everstep.recovery.protocol import Divergence
from everstep.recovery.replica.audit import (
    AuditResult,
    GradientCheck,
    Recheck,
    choose_audits,
    compare_digests,
)
from everstep.recovery.replica.divergence import StateDigests
from everstep.recovery.replica.plan import plan_step
from everstep.recovery.replica.rendezvous import RendezvousResult


def run_audit(replica_count, compute_digest):
    """Audit micro-batch 0 on replicas 0 and 1, perform any recheck, and return the conclusion."""
    digests = {Member(replica, 0): [] for replica in range(replica_count)}
    for replica in (0, 1):
        digests[Member(replica, 0)].append(compute_digest(replica))

    def compare(rechecked):
        checks = [
            (
                StateDigests(member, 1, {}),
                GradientCheck({0: tuple(values)} if values else {}, is_rechecked=rechecked),
            )
            for member, values in digests.items()
        ]
        return compare_digests(checks)

    outcome = compare(rechecked=False)
    if not isinstance(outcome, Recheck):
        return outcome
    for member, _ in outcome.tasks:
        digests[member].append(compute_digest(member.replica))
    return compare(rechecked=True)


@given(st.integers(3, 6), st.integers(0, 1), st.lists(st.sampled_from("abc"), min_size=2, max_size=2))
def test_a_faulty_replica_is_outvoted_for_any_recheck_result(replica_count, faulty, later_digests):
    results = iter(["b", *later_digests])
    outcome = run_audit(replica_count, lambda replica: next(results) if replica == faulty else "a")
    assert outcome.outvoted == (Member(faulty, 0),)
    assert outcome.persistent == (() if later_digests == ["a", "a"] else outcome.outvoted)


def test_two_replicas_that_consistently_disagree_have_no_majority():
    assert run_audit(2, str) == Divergence(("the gradient of micro-batch 0",), (), "corrupt")


@pytest.mark.parametrize("replica_count", [2, 3])
def test_nondeterministic_kernels_rarely_eject_a_replica(replica_count):
    generator = random.Random(0)
    outcomes = [run_audit(replica_count, lambda _: generator.choice("abcd")) for _ in range(2000)]
    divergences = [outcome for outcome in outcomes if isinstance(outcome, Divergence)]
    assert len(divergences) < 0.2 * outcomes.count(AuditResult("not reproducible"))
    assert all(len(divergence.outvoted) <= 1 for divergence in divergences)


def test_two_replicas_outvoted_close_together_suggest_nondeterminism():
    policy = FailurePolicy()
    steps = count(0, NONDETERMINISM_WINDOW_STEPS)
    assert not any(policy.suspects_nondeterminism(Member(replica, 0), next(steps)) for replica in (0, 1, 2))
    assert not policy.suspects_nondeterminism(Member(2, 1), 2 * NONDETERMINISM_WINDOW_STEPS + 1)
    assert policy.suspects_nondeterminism(Member(0, 1), 2 * NONDETERMINISM_WINDOW_STEPS + 2)


def choose_audit_pairs(step, worker_count, spare_count, lane_size, audits, *, is_last=False):
    """Return a pair of owner and auditor for each audit of `step`."""
    size = worker_count + spare_count
    members = tuple(Member(replica, 0) for replica in range(size))
    lanes = (*range(worker_count), *[None] * spare_count)
    rendezvous = RendezvousResult(
        1, step, "", members, lanes, Grid(), create_layout([worker_count], [0] * size), size
    )
    plan = plan_step(
        worker_count * lane_size, [worker_count], lanes, rendezvous.available_ranks, rendezvous.layout
    )
    auditor_by_index = choose_audits(step, plan, rendezvous, audits, is_last=is_last)
    return [(index // lane_size, auditor) for index, auditor in auditor_by_index.items()]


@given(st.integers(1, 40), st.integers(1, 11), st.integers(1, 4), st.integers(1, 1000))
def test_spares_audit_every_replica_in_rotation(worker_count, spare_count, lane_size, start):
    owners = set()
    for step in range(start, start + math.ceil(worker_count / spare_count)):
        pairs = choose_audit_pairs(step, worker_count, spare_count, lane_size, AuditSettings())
        auditors = {auditor for _, auditor in pairs}
        assert len(pairs) == len(auditors) == min(spare_count, worker_count * lane_size)
        assert min(auditors) >= worker_count
        owners.update(owner for owner, _ in pairs)
    assert owners == set(range(worker_count))


@pytest.mark.parametrize(
    ("step", "worker_count", "spare_count", "is_last"),
    [(200, 2, 0, False), (400, 512, 0, False), (200, 512, 1, False), (7, 512, 11, True)],
)
def test_a_peer_audit_covers_every_replica_with_one_more_micro_batch(
    step, worker_count, spare_count, is_last
):
    pairs = choose_audit_pairs(step, worker_count, spare_count, 3, AuditSettings(), is_last=is_last)
    assert {owner for owner, _ in pairs} == set(range(worker_count))
    assert len({auditor for _, auditor in pairs}) == len(pairs)
    assert all(owner != auditor for owner, auditor in pairs)
    assert len(choose_audit_pairs(step + 1, worker_count, spare_count, 3, AuditSettings())) == spare_count
