"""The assignment of replica ranks and lanes."""

from hypothesis import given
from hypothesis import strategies as st
from strategies import plan_arguments

from everstep.recovery.assignment import Member
from everstep.recovery.grid import Grid, GridMember, GroupId, arrange_grid
from everstep.recovery.protocol import (
    Quorum,
)
from everstep.recovery.replica.plan import get_lane_groups
from everstep.recovery.replica.rendezvous import (
    HeldGroup,
    RendezvousRequest,
    RendezvousResult,
    assign_replica_ranks,
)


@given(plan_arguments())
def test_lanes_move_to_the_rows_that_add_them_and_stay(plan_inputs):
    _, groups, held_lanes, _, layout = plan_inputs
    members = tuple(Member(replica_rank, 0) for replica_rank in range(len(held_lanes)))
    rendezvous = RendezvousResult(
        1, 2, "", members, tuple(held_lanes), Grid(), layout, len(held_lanes)
    ).advance_after_commit(groups)
    taken = [lane for lane in rendezvous.lanes if lane is not None]
    assert len(set(taken)) == len(taken) == min(sum(groups), len(held_lanes))
    assert rendezvous.advance_after_commit(groups) == rendezvous
    lane_groups = get_lane_groups(groups)
    for row_index, row in enumerate(layout.rows):
        owners = [
            replica_rank
            for replica_rank, lane in enumerate(rendezvous.lanes)
            if lane is not None and layout.summed_by[lane_groups[lane]] == row_index
        ]
        assert sum(replica_rank in row for replica_rank in owners) == min(len(owners), len(row))


def test_a_joiner_is_admitted_only_if_every_voter_has_connected_for_it():
    members = tuple(Member(replica, 0) for replica in range(4))

    def count_members(*joiner_sets):
        requests = [
            RendezvousRequest(member, 5, "between steps", member.replica, "", connected_joiners=joiners)
            for member, joiners in zip(members, joiner_sets, strict=False)
        ]
        requests += [RendezvousRequest(member, 0, "between steps", None, "") for member in members[2:]]
        return len(assign_replica_ranks(Quorum(3, members), requests, [4]).members)

    assert count_members(frozenset(members[2:]), frozenset(members[2:3])) == 3
    assert count_members(frozenset(members[2:]), None) == count_members(None, None) == 4


def choose_row_ids(held_by_replica, *, last_quorum_id=1, reset_quorum_id=0):
    """Return the ids of the rows of a 2 x 2 grid, which quorum 1 formed, after the rendezvous of quorum 5."""
    replicas = [GridMember(Member(index, 0), index // 2, ("", 0)) for index in range(4)]
    members = tuple(replica.member for replica in replicas)
    quorum = Quorum(
        5, members, grid=arrange_grid(replicas, [2, 2], Grid(), 1), reset_quorum_id=reset_quorum_id
    )
    requests = [
        RendezvousRequest(
            member,
            2,
            "in a step",
            member.replica,
            "origin",
            lane_group=member.replica // 2,
            held_groups=tuple(HeldGroup(group_id, member.replica % 2, 2) for group_id in held),
            last_quorum_id=last_quorum_id,
        )
        for member, held in zip(members, held_by_replica, strict=True)
    ]
    return [row.id for row in assign_replica_ranks(quorum, requests, [2, 2]).grid.rows]


def test_a_group_is_reused_only_if_all_of_its_members_hold_it():
    first, second, repaired = GroupId(1, 0), GroupId(1, 1), GroupId(3, -2)
    fresh = [GroupId(5, -1), GroupId(5, -2)]
    assert choose_row_ids([[first], [first], [repaired], [repaired]]) == [first, repaired]
    assert choose_row_ids([[first], [first], [second], []]) == [first, fresh[1]]
    assert choose_row_ids([[first], [first], [repaired], [repaired]], reset_quorum_id=2) == [
        fresh[0],
        repaired,
    ]
    assert choose_row_ids([[]] * 4, last_quorum_id=0) == [first, second]  # they are still connecting


@given(
    st.integers(1, 5),
    st.integers(2, 9),
    st.lists(st.tuples(st.booleans(), st.booleans(), st.booleans()), min_size=1, max_size=6),
)
def test_rendezvous_keeps_lanes_and_admits_only_between_steps(lanes, step, replica_flags):
    requests = [
        RendezvousRequest(
            Member(index, 0),
            step if current else 0,
            "in a step" if current and busy else "between steps",
            index if current and has_lane and index < lanes else None,
            "origin",
        )
        for index, (current, busy, has_lane) in enumerate(replica_flags)
    ]
    quorum = Quorum(7, tuple(request.member for request in requests))
    rendezvous = assign_replica_ranks(quorum, requests[::-1], [lanes])
    current = [request for request in requests if request.step]
    assert rendezvous.members[: rendezvous.source_count] == tuple(request.member for request in current)
    between = bool(current) and all(request.stage == "between steps" for request in current)
    assert len(rendezvous.members) == len(requests if between else current)
    for replica_rank, request in enumerate(current):
        assert rendezvous.lanes[replica_rank] == request.lane or (request.lane is None and between)
    assert all(rendezvous.lanes[replica_rank] is None for replica_rank in rendezvous.recovering_ranks)
    held_lanes = [lane for lane in rendezvous.advance_after_commit([lanes]).lanes if lane is not None]
    assert len(held_lanes) == len(set(held_lanes)) == min(lanes, len(rendezvous.members))
