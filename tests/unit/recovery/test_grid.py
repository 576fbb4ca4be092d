"""The grid of replicas: its shape, which groups a membership change keeps, and the paths of a state."""

import math
import random
from functools import partial
from itertools import combinations
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from strategies import plan_arguments

from everstep.recovery.assignment import Member
from everstep.recovery.controller.placement import split_into_groups
from everstep.recovery.grid import Grid, GridMember, arrange_grid
from everstep.recovery.protocol import Quorum
from everstep.recovery.replica import group_pool
from everstep.recovery.replica.plan import get_lane_groups
from everstep.recovery.replica.state_transfer import plan_transfers


def create_replicas(group_sizes, spare_count):
    groups = [*get_lane_groups(group_sizes), *(index % len(group_sizes) for index in range(spare_count))]
    return [GridMember(Member(index, 0), group, ("host", index)) for index, group in enumerate(groups)]


def count_max_peers(grid):
    peer_counts = {}
    for group in grid.groups:
        for member in group.members:
            peer_counts[member] = peer_counts.get(member, 0) + len(group.members) - 1
    return max(peer_counts.values())


@given(st.integers(1, 4096))
def test_more_than_eight_lanes_get_groups_of_about_the_square_root(lane_count):
    sizes = split_into_groups(lane_count, lane_count)
    assert sum(sizes) == lane_count
    if lane_count <= 8:
        assert sizes == [lane_count]
    else:
        assert all(abs(size - math.sqrt(lane_count)) < 2 for size in sizes)


@given(st.lists(st.integers(1, 6), min_size=1, max_size=6), st.data())
def test_each_replica_is_in_one_row_and_at_most_one_column(group_sizes, data):
    replicas = create_replicas(group_sizes, 2)
    grid = Grid()
    for quorum_id in range(1, 4):
        present = data.draw(st.lists(st.sampled_from(replicas), min_size=1, unique=True))
        grid = arrange_grid(present, group_sizes, grid, quorum_id)
        in_rows = [member for row in grid.rows for member in row.members]
        in_columns = [member for column in grid.columns for member in column.members]
        assert sorted(in_rows) == sorted(replica.member for replica in present)
        assert len(set(in_columns)) == len(in_columns)
        assert len(grid.columns) == min(len(row.members) for row in grid.rows)
        for column in grid.columns:
            assert all(member in row.members for member, row in zip(column.members, grid.rows, strict=True))
        assert len(grid.summed_by) == len(group_sizes) and set(grid.summed_by) == set(range(len(grid.rows)))
        connected = [group for group in grid.groups if len(group.members) > 1]
        assert len({group.id for group in connected}) == len(connected)
        assert set(connected) <= set(arrange_grid(present, group_sizes, grid, 9).groups)


@pytest.mark.parametrize(("lane_count", "spare_count", "max_peer_count"), [(36, 1, 20), (512, 11, 64)])
def test_a_failure_replaces_only_the_groups_that_contained_the_replica(
    lane_count, spare_count, max_peer_count
):
    group_sizes = split_into_groups(lane_count, lane_count)
    replicas = create_replicas(group_sizes, spare_count)
    random.Random(0).shuffle(replicas)
    grid = arrange_grid(replicas, group_sizes, Grid(), 1)
    for quorum_id in range(2, 2 + lane_count // 6):
        failed = replicas.pop().member
        previous, grid = grid, arrange_grid(replicas, group_sizes, grid, quorum_id)
        assert count_max_peers(grid) <= max_peer_count
        assert {group for group in previous.groups if failed not in group.members} <= set(grid.groups)
        assert len(set(grid.groups) - set(previous.groups)) <= 2


@pytest.mark.parametrize("survivor_count", [0, 1, 2])
def test_the_rest_of_a_lost_group_joins_another_row(survivor_count):
    group_sizes = [6] * 6
    replicas = create_replicas(group_sizes, 0)[6 - survivor_count :]
    grid = arrange_grid(replicas, group_sizes, Grid(), 1)
    assert (len(grid.rows), len(grid.columns), grid.summed_by) == (5, 6, (0, 0, 1, 2, 3, 4))
    assert count_max_peers(grid) <= 20


@pytest.mark.parametrize("group_sizes", [[400, 112], [342, 170], [6, 2]])
def test_unequal_buildings_keep_their_own_rows(group_sizes):
    grid = arrange_grid(create_replicas(group_sizes, 0), group_sizes, Grid(), 1)
    assert [len(row.members) for row in grid.rows] == group_sizes


def test_a_series_of_joiners_leaves_few_groups_open(monkeypatch):
    def create_group(spec, *_):
        group = SimpleNamespace(spec=spec, error=None, stream_index=0)
        group.close = partial(setattr, group, "error", "closed")
        opened.append(group)
        return group

    opened = []
    monkeypatch.setattr(group_pool, "PeerGroup", create_group)
    replicas = create_replicas([12], 0)
    pool = group_pool.GroupPool(SimpleNamespace(member=replicas[0].member), 0, None)
    grid = Grid()
    for count in range(2, 13):
        grid = arrange_grid(replicas[:count], [12], grid, count)
        pool.follow_quorum(Quorum(count, grid.rows[0].members, grid=grid))
    assert [len(group.spec.members) for group in opened if not group.error] == [10, 11, 12]


@given(plan_arguments(), st.data())
def test_the_state_reaches_every_replica_once_and_only_within_groups(arguments, data):
    layout = arguments[-1]
    ranks = range(len(arguments[2]))
    sources = data.draw(st.sets(st.sampled_from(ranks), min_size=1))
    transfers_by_rank = {rank: plan_transfers(layout, sources, rank) for rank in ranks}
    for rank, transfers in transfers_by_rank.items():
        receipts = [index for index, transfer in enumerate(transfers) if transfer.is_receiving]
        assert receipts == ([] if rank in sources else [0])
    for is_in_row, groups in ((True, layout.rows), (False, layout.columns)):
        for first, second in (pair for group in groups for pair in combinations(group, 2)):
            views = [
                [transfer[1:3] for transfer in transfers_by_rank[rank] if transfer.is_in_row == is_in_row]
                for rank in (first, second)
            ]
            assert views[0] == views[1]
