"""The controller's membership decisions."""

import random
from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from everstep.recovery import protocol
from everstep.recovery.assignment import Member
from everstep.recovery.controller.actions import EndRun
from everstep.recovery.controller.config import ControllerConfig
from everstep.recovery.controller.handlers import MAX_COMMUNICATOR_FAILURES, handle_report
from everstep.recovery.controller.membership import Membership
from everstep.recovery.controller.placement import PlacementSpec
from everstep.recovery.protocol import (
    Committed,
    Exited,
    Failure,
    Heartbeat,
    Quorum,
    Ready,
    Tick,
)


def get_starts(membership):
    return membership.hosts.by_name["host"].placement.starts


def create_started_membership(replicas, max_restarts=2):
    membership = Membership.create(
        ControllerConfig(replicas, PlacementSpec.spread_evenly(replicas, 1), max_restarts, 1e9, 1e9)
    )
    list(membership.hosts.handle_heartbeat(Heartbeat("host", 1), 0))
    handle_report(membership, Tick(), 0)
    for start in get_starts(membership):
        handle_report(membership, Ready(start.member, {"threads": "1"}), 0)
    members = tuple(Member(replica, 0) for replica in range(replicas))
    assert membership.quorum == Quorum(1, members, grid=membership.quorum.grid)
    assert [row.members for row in membership.quorum.grid.rows] == [members]
    return membership


@given(st.integers(1, 4), st.integers(0, 3), st.integers())
def test_membership_under_any_order_of_deaths_and_late_reports(replicas, budget, seed):
    rng = random.Random(seed)
    membership = create_started_membership(replicas, budget)
    started = list(membership.quorum.members)
    dead = set()
    quorums = [membership.quorum]
    failed = []
    for now in range(60):
        member = rng.choice(started)
        report = rng.choice([Tick(), Ready(member, {"threads": "1"}), Exited(member, Failure("died", ""))])
        before = set(get_starts(membership))
        actions = handle_report(membership, report, now)
        starts = sorted(set(get_starts(membership)) - before, key=lambda start: start.member)
        if isinstance(report, Exited) and member not in dead:
            failed.append(member.replica)
        if member in dead and report != Tick():
            assert actions == []
        dead |= {start.member for start in before - set(get_starts(membership))}
        assert not isinstance(report, Exited) or member in dead
        started += [start.member for start in starts]
        quorums += [action for action in actions if isinstance(action, Quorum)]
        assert dead.isdisjoint(quorums[-1].members)
        assert len({member.replica for member in quorums[-1].members}) == len(quorums[-1].members)
        if any(isinstance(action, EndRun) for action in actions):
            assert not quorums[-1].members
            break
        restarting = not quorums[-1].members
        assert not restarting or not any(start.is_rejoining for start in starts)
    assert [quorum.quorum_id for quorum in quorums] == list(range(1, len(quorums) + 1))
    assert len(set(started)) == len(started)
    assert max(Counter(failed).values(), default=0) <= budget + 1


def test_a_stable_replica_regains_its_restart_budget():
    membership = create_started_membership(2, max_restarts=1)
    step = 0
    for incarnation in range(4):
        members = membership.quorum.members
        assert members[-1] == Member(1, incarnation)
        for _ in range(10):
            step += 1
            handle_report(
                membership, Committed(members[0], step, 99, 1, 0, 0, 1, None, {}, members, (0, 1)), step
            )
        handle_report(membership, Exited(members[-1], Failure("died", "")), step)
        handle_report(membership, Tick(), step + 1)
        handle_report(membership, Ready(get_starts(membership)[-1].member, {"threads": "1"}), step + 1)


def test_communicator_errors_get_a_limited_number_of_quorums():
    membership = create_started_membership(1)
    for _ in range(MAX_COMMUNICATOR_FAILURES + 1):
        quorum = membership.quorum
        request = protocol.ReconfigureRequest(
            quorum.members[0], quorum.quorum_id, quorum.members, "connection reset"
        )
        action = handle_report(membership, request, 0)[-1]
        assert handle_report(membership, request, 0) == []
    assert action.exit_code == 1
    assert quorum.quorum_id == MAX_COMMUNICATOR_FAILURES + 1
