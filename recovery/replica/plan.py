"""Assigns a step's micro-batches to replicas, without changing the order in which gradients are added.

Floating-point addition is not associative, so a run gives the same bits after a failure only if the order of
the sum does not depend on the membership. The order is fixed at three levels, each from left to right:

    lane sum  = sum of the gradients of the lane's micro-batches
    group sum = sum of the lane sums of the lane group
    gradient  = sum of the group sums, divided by the number of micro-batches

A lane is a fixed range of consecutive micro-batches: a logical data-parallel shard. A lane group is a fixed
range of consecutive lanes, normally computed in one row of the grid (`recovery/grid.py`), so that only its
sum has to leave that row.

A replica normally owns one lane and accumulates its sum locally. The micro-batches of a lane with no owner
are reassigned, one to each available replica in each round, and `all_reduce.py` adds them in index order. For
example, with 6 micro-batches in 3 lanes, after the owner of lane 1 has failed:

    round 0: (g0 + g1) from rank 0, g2 from rank 0, g3 from rank 1, (g4 + g5) from rank 1
    total:   ((g0 + g1) + (g2 + g3)) + (g4 + g5), as with no failure

Everything here is a pure function, so all replicas derive the same plan without communication.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from msgspec import Struct, structs

from everstep.recovery.assignment import Member
from everstep.recovery.errors import InputError
from everstep.recovery.grid import Grid

BUCKET_BYTES = 32 << 20  # the all-reduce processes a gradient in buckets of at most about this size
MAX_MICRO_BATCHES = 1 << 16  # a step's votes list every micro-batch, and must fit in one store value
_ALIGNMENT = 8  # elements, because NCCL is fastest at multiples of 16 bytes
_UNASSIGNED = -1


class GridLayout(Struct, frozen=True):
    """A `Grid` in terms of replica ranks."""

    rows: tuple[tuple[int, ...], ...] = ()
    columns: tuple[tuple[int, ...], ...] = ()  # each has one replica of every row, in the order of `rows`
    summed_by: tuple[int, ...] = ()  # for each lane group, the index of the row that adds it

    @classmethod
    def from_grid(cls, grid: Grid, members: Sequence[Member]) -> "GridLayout":
        """`members` lists the grid's members by replica rank."""
        ranks = {member: rank for rank, member in enumerate(members)}
        rows, columns = (
            tuple(tuple(ranks[member] for member in group.members) for group in groups)
            for groups in (grid.rows, grid.columns)
        )
        return cls(rows, columns, grid.summed_by)

    def find_position(self, replica_rank: int) -> tuple[int, int | None]:
        """Return the index of the replica's row, and that of its column if it is in one."""
        row = next(index for index, ranks in enumerate(self.rows) if replica_rank in ranks)
        return row, next(
            (index for index, ranks in enumerate(self.columns) if ranks[row] == replica_rank), None
        )

    def get_row_indices(self) -> dict[int, int]:
        """Return the index of the row of each replica rank."""
        return {rank: index for index, ranks in enumerate(self.rows) for rank in ranks}

    def get_group_passes(self) -> list[dict[int, int]]:
        """Return the lane groups by row, in as few mappings as possible."""
        passes: list[dict[int, int]] = []
        for group, row in enumerate(self.summed_by):
            if not passes or row in passes[-1]:
                passes.append({})
            next(groups for groups in passes if row not in groups)[row] = group
        return passes


class PartialSum(Struct, frozen=True, cache_hash=True):
    """The summed gradient of consecutive micro-batches, computed by one replica.

    It covers either the replica's own lane, or all or part of a lane that has no owner (`is_reassigned`).
    """

    replica_rank: int
    micro_batches: range
    lane: range
    group: int  # the index of the lane's group
    is_in_first_lane: bool  # of that group
    is_in_last_lane: bool
    is_reassigned: bool

    @property
    def is_lane_start(self) -> bool:
        return self.micro_batches.start == self.lane.start

    @property
    def is_lane_end(self) -> bool:
        return self.micro_batches.stop == self.lane.stop

    @property
    def is_entire_lane(self) -> bool:
        return self.micro_batches == self.lane


@dataclass(frozen=True)
class Plan:
    """The partial sums of one step, and the replicas that add them."""

    # Each row adds the partial sums of its lane groups in this order. A replica has one buffer for reassigned
    # work, so it gets at most one reassigned partial sum in each round.
    rounds: tuple[tuple[PartialSum, ...], ...]
    layout: GridLayout

    @cached_property
    def partial_sums(self) -> list[PartialSum]:
        """All partial sums, in summation order."""
        partial_sums = (partial_sum for round_sums in self.rounds for partial_sum in round_sums)
        return sorted(partial_sums, key=lambda partial_sum: partial_sum.micro_batches.start)

    @property
    def micro_batch_count(self) -> int:
        return self.partial_sums[-1].lane.stop

    def get_own_lane(self, replica_rank: int) -> range:
        """Return the micro-batches of the lane that `replica_rank` owns, or an empty range."""
        for partial_sum in self.partial_sums:
            if partial_sum.replica_rank == replica_rank and not partial_sum.is_reassigned:
                return partial_sum.micro_batches
        return range(0)

    def get_reassigned(self, replica_rank: int) -> list[range]:
        """Return the micro-batches reassigned to `replica_rank`, as one possibly empty range per round."""
        reassigned = [range(0)] * len(self.rounds)
        for round_index, round_sums in enumerate(self.rounds):
            for partial_sum in round_sums:
                if partial_sum.replica_rank == replica_rank and partial_sum.is_reassigned:
                    reassigned[round_index] = partial_sum.micro_batches
                    break
        return reassigned

    def get_micro_batches(self, replica_rank: int) -> list[int]:
        """Return all micro-batches of `replica_rank`, in the order in which it computes them."""
        return [
            *self.get_own_lane(replica_rank),
            *(index for part in self.get_reassigned(replica_rank) for index in part),
        ]


def split_evenly(indices: range, part_count: int) -> list[range]:
    """Split `indices` into consecutive ranges whose lengths differ by at most 1."""
    size = len(indices)
    return [
        indices[size * part // part_count : size * (part + 1) // part_count] for part in range(part_count)
    ]


def split_aligned(size: int, part_count: int) -> list[range]:
    """Split `range(size)` into nearly equal ranges that start at multiples of `_ALIGNMENT`."""
    blocks = split_evenly(range(0, size, _ALIGNMENT), part_count)
    return [range(min(block.start, size), min(block.stop, size)) for block in blocks]


def get_lane_groups(group_sizes: Sequence[int]) -> list[int]:
    """Return the group index of each lane, given the number of lanes in each group."""
    return [group for group, lane_count in enumerate(group_sizes) for _ in range(lane_count)]


def plan_step(
    micro_batch_count: int,
    group_sizes: Sequence[int],
    owned_lanes: Sequence[int | None],
    available_ranks: Sequence[int],
    layout: GridLayout,
) -> Plan:
    """Give each replica the lane that it owns, and reassign the micro-batches of the other lanes.

    Args:
        micro_batch_count: The number of micro-batches in a step.
        group_sizes: The number of lanes in each lane group.
        owned_lanes: For each replica rank, the index of its lane, or `None`.
        available_ranks: The replica ranks that can take reassigned micro-batches.
        layout: The grid of the replicas. A row takes the reassigned micro-batches of its own groups first.
    """
    owners = {lane: replica_rank for replica_rank, lane in enumerate(owned_lanes) if lane is not None}
    lanes = enumerate(split_evenly(range(micro_batch_count), sum(group_sizes)))
    pending_by_row: list[deque[PartialSum]] = [deque() for _ in layout.rows]
    for group, lane_count in enumerate(group_sizes):
        pending = pending_by_row[layout.summed_by[group]]
        for index in range(lane_count):
            lane_index, lane = next(lanes)
            position = (group, index == 0, index == lane_count - 1)
            if lane_index in owners:
                pending.append(PartialSum(owners[lane_index], lane, lane, *position, is_reassigned=False))
                continue
            # A single available replica accumulates the lane locally, which saves the running sum's buffer.
            for part in split_evenly(lane, len(lane) if len(available_ranks) > 1 else 1):
                pending.append(PartialSum(_UNASSIGNED, part, lane, *position, is_reassigned=True))

    # The end of this list is used first: replicas with no lane, and then the lowest ranks.
    by_priority = sorted(available_ranks, key=lambda rank: (owned_lanes[rank] is None, -rank))
    row_indices = layout.get_row_indices()
    rounds = []
    while any(pending_by_row):
        free_by_row: list[list[int]] = [[] for _ in layout.rows]
        for rank in by_priority:
            free_by_row[row_indices[rank]].append(rank)
        round_sums = []
        for pending, free_ranks in zip(pending_by_row, free_by_row, strict=True):
            round_sums += _take_partial_sums(pending, free_ranks)
        idle_ranks = {rank for free_ranks in free_by_row for rank in free_ranks}
        for rank in reversed(by_priority):
            if rank in idle_ranks and any(pending_by_row):
                round_sums += _take_partial_sums(max(pending_by_row, key=len), [rank])
        rounds.append(tuple(round_sums))
    return Plan(tuple(rounds), layout)


def _take_partial_sums(pending: deque[PartialSum], free_ranks: list[int]) -> list[PartialSum]:
    """Remove partial sums from the start of `pending`, until a reassigned one finds `free_ranks` empty."""
    taken = []
    while pending and (free_ranks or not pending[0].is_reassigned):
        partial_sum = pending.popleft()
        if partial_sum.is_reassigned:
            partial_sum = structs.replace(partial_sum, replica_rank=free_ranks.pop())
        taken.append(partial_sum)
    return taken


def count_reassigned_per_replica(reassigned_count: int, available_count: int) -> int:
    """Return the largest number of reassigned micro-batches that `plan_step` gives to one replica."""
    return -(-reassigned_count // available_count)


def count_micro_batches(
    global_batch_size: int, micro_batch_size: int, data_rank_count: int, lane_count: int
) -> int:
    """Return the number of micro-batches in a step. Raise `InputError` if the sizes are inconsistent."""
    count, remainder = divmod(global_batch_size, micro_batch_size * data_rank_count)
    unit = f"micro_batch_size={micro_batch_size}"
    if data_rank_count > 1:
        unit += f" times {data_rank_count} data-parallel ranks"
    if remainder:
        raise InputError(f"global_batch_size={global_batch_size} does not divide by {unit}")
    if not lane_count <= count <= MAX_MICRO_BATCHES:
        raise InputError(
            f"global_batch_size={global_batch_size} over {unit} makes {count} micro-batches a step. "
            f"There must be at least one for each of the {lane_count} replicas, "
            f"and at most {MAX_MICRO_BATCHES}."
        )
    return count
