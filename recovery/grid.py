"""Arranges replicas in a grid, whose rows and columns are the only process groups that span replicas.

A row holds the replicas that compute one lane group. A column holds one replica of each row. Every replica is
in one row and in at most one column, so n replicas have about 2 * sqrt(n) peers each. The grid affects only
where the additions happen, and never their order.

The controller publishes the grid of each quorum, so that replicas can connect while they still compute.
"""

import math
from collections.abc import Iterable, Sequence
from statistics import median_high

from msgspec import Struct

from everstep.recovery.assignment import Member
from everstep.recovery.store_address import Address


class GridMember(Struct, frozen=True, array_like=True):
    """What `arrange_grid` must know about a replica."""

    member: Member
    lane_group: int  # the group whose lanes it prefers, which the controller chose for its building
    store_address: Address  # of the store that its rank 0 serves


class GroupId(Struct, frozen=True, order=True, array_like=True):
    """Identifies one set of connections. A group that connects again, after an error, has a new id."""

    quorum_id: int  # in which it was formed
    index: int  # negative if the rendezvous formed it, and not the controller


class GroupSpec(Struct, frozen=True, array_like=True):
    """A process group. Each rank of a replica has its own, with that rank of the other members."""

    id: GroupId
    members: tuple[Member, ...]
    store_address: Address  # where the members exchange their addresses


class Grid(Struct, frozen=True):
    rows: tuple[GroupSpec, ...] = ()
    columns: tuple[GroupSpec, ...] = ()  # the members of each are in the order of `rows`
    summed_by: tuple[int, ...] = ()  # for each lane group, the index of the row that adds it

    @property
    def groups(self) -> tuple[GroupSpec, ...]:
        return (*self.rows, *self.columns)

    def get_groups_of(self, member: Member) -> list[GroupSpec]:
        """Return the groups that connect `member` to other replicas."""
        return [group for group in self.groups if len(group.members) > 1 and member in group.members]


def arrange_grid(
    replicas: Iterable[GridMember], group_sizes: Sequence[int], previous: Grid, quorum_id: int
) -> Grid:
    """Return the grid of `replicas`, with as many of the groups of `previous` as possible.

    Args:
        replicas: The members of the grid.
        group_sizes: The number of lanes in each lane group.
        previous: The grid before the membership changed.
        quorum_id: The quorum to which the ids of new groups belong.
    """
    by_member = {replica.member: replica for replica in replicas}
    if not by_member:
        return Grid()
    rows, summed_by = _arrange_rows(list(by_member.values()), group_sizes)
    columns = _arrange_columns(rows, [column.members for column in previous.columns])
    known_groups = {group.members: group for group in previous.groups}
    groups = [
        known_groups.get(members)
        # The last member serves the store, which spreads the rows and the columns over all replicas.
        or GroupSpec(GroupId(quorum_id, index), members, by_member[members[-1]].store_address)
        for index, members in enumerate((*rows, *columns))
    ]
    return Grid(tuple(groups[: len(rows)]), tuple(groups[len(rows) :]), summed_by)


def _arrange_rows(
    replicas: Sequence[GridMember], group_sizes: Sequence[int]
) -> tuple[list[tuple[Member, ...]], tuple[int, ...]]:
    """Return the members of each row, and the index of the row that adds each lane group."""
    group_count = len(group_sizes)
    # With so few replicas, each would hold the unfinished sums of entire lane groups.
    if len(replicas) < min(2 * group_count, sum(group_sizes)):
        return [tuple(sorted(replica.member for replica in replicas))], (0,) * group_count

    members_by_group: list[list[Member]] = [[] for _ in group_sizes]
    for replica in replicas:
        members_by_group[replica.lane_group].append(replica.member)
    # The shortest row limits the number of columns, so a short row joins another. The groups of a building
    # are consecutive, so the nearest row is usually in the same building.
    # A long row stays separate even beside longer ones: its gradients would all cross to another building.
    median_size = median_high(len(members) for members in members_by_group if members)
    min_size = min(median_size, math.sqrt(len(replicas))) / 2
    rows = {group: members for group, members in enumerate(members_by_group) if len(members) >= min_size}
    row_by_group = {group: group for group in rows}
    merged_rows: list[int] = []
    for group, members in enumerate(members_by_group):
        if group not in rows:
            row = min(rows, key=lambda row, group=group: (merged_rows.count(row), abs(row - group)))  # type: ignore[misc]
            rows[row] += members
            row_by_group[group] = row
            merged_rows.append(row)
    row_indices = {row: index for index, row in enumerate(rows)}
    summed_by = tuple(row_indices[row_by_group[group]] for group in range(group_count))
    return [tuple(sorted(members)) for members in rows.values()], summed_by


def _arrange_columns(
    rows: Sequence[tuple[Member, ...]], previous_columns: Iterable[tuple[Member, ...]]
) -> list[tuple[Member, ...]]:
    """Keep each column that still has one member of every row, and form new ones from the other members."""
    row_indices = {member: index for index, row in enumerate(rows) for member in row}
    expected_indices = list(range(len(rows)))
    kept = [column for column in previous_columns if list(map(row_indices.get, column)) == expected_indices]
    in_kept = {member for column in kept for member in column}
    remaining = ([member for member in row if member not in in_kept] for row in rows)
    return [*kept, *zip(*remaining, strict=False)]
