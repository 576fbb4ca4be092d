"""Decides which elements of which partial sums one replica sends, receives and adds. It does no I/O."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from everstep.recovery.replica.plan import GridLayout, PartialSum, Plan, split_aligned, split_evenly

MIN_MESSAGE_BYTES = 1 << 20  # a smaller message costs more in latency and CPU time than in bandwidth
MAX_RECEIVED_BYTES = 128 << 20  # of the chunks that wait to be added, unless messages would be too small


@dataclass(frozen=True)
class Route:
    """One replica's part in one round of a plan. An all-to-all has one message for each pair of replicas."""

    # For each all-to-all in the row: the partial sums that it scatters, by their senders' ranks in the row.
    scatters: list[dict[int, PartialSum]]
    # For each all-to-all in the column: the partial sums that leave this row and that enter it, by row.
    forwards: list[tuple[dict[int, PartialSum], dict[int, PartialSum]]]
    summands: list[PartialSum]  # those that this row adds, in order


@dataclass(frozen=True)
class Bucket:
    """A range of the gradient that is exchanged at once. All ranges index the entire gradient."""

    elements: range
    ranges: dict[int, range]  # the elements that each member of the row adds, by rank in the row
    slices: list[dict[int, range]]  # `ranges`, split so that the received chunks fit `MAX_RECEIVED_BYTES`
    pieces: dict[int, range]  # this replica's range, split among the rows that add the group sums


def plan_routes(plan: Plan, replica_rank: int) -> tuple[list[Route], int]:
    """Return the route of each round, and the most chunks that any replica holds at once."""
    layout = plan.layout
    row_indices = layout.get_row_indices()
    own_row = row_indices[replica_rank]
    ranks_in_row = {rank: index for index, rank in enumerate(layout.rows[own_row])}
    routes = []
    max_chunk_count = 0
    for partial_sums in plan.rounds:
        scatters: dict[bool, dict[int, PartialSum]] = defaultdict(dict)
        forwarded: dict[tuple[int, int], list[PartialSum]] = defaultdict(list)
        summands = []
        chunk_counts: Counter[int] = Counter()
        for summand in partial_sums:
            source, destination = row_indices[summand.replica_rank], layout.summed_by[summand.group]
            chunk_counts[source] += 1
            if source == own_row:
                scatters[summand.is_reassigned][ranks_in_row[summand.replica_rank]] = summand
            if destination == own_row:
                summands.append(summand)
            if source != destination:
                chunk_counts[destination] += 1
                forwarded[source, destination].append(summand)
        forwards: list[tuple[dict[int, PartialSum], dict[int, PartialSum]]] = [
            ({}, {}) for _ in range(max(map(len, forwarded.values()), default=0))
        ]
        for (source, destination), sums in forwarded.items():
            for (outgoing, incoming), summand in zip(forwards, sums, strict=False):
                if source == own_row:
                    outgoing[destination] = summand
                elif destination == own_row:
                    incoming[source] = summand
        routes.append(Route([scatters[key] for key in sorted(scatters)], forwards, summands))
        max_chunk_count = max(max_chunk_count, *chunk_counts.values())
    return routes, max_chunk_count


def plan_buckets(
    parts: Sequence[range], item_size: int, layout: GridLayout, replica_rank: int, chunk_count: int
) -> list[Bucket]:
    """Merge and split `parts`, which run from the gradient's end to its start, into messages.

    A gradient that is too small to give each replica `MIN_MESSAGE_BYTES` is added by fewer replicas.
    """
    row_index, column_index = layout.find_position(replica_rank)
    row_count = len(layout.rows)
    ranks_in_row = {rank: index for index, rank in enumerate(layout.rows[row_index])}
    owners = [ranks_in_row[column[row_index]] for column in layout.columns]

    def count_messages(size: int, limit: int) -> int:
        return max(1, min(limit, size * item_size // MIN_MESSAGE_BYTES))

    def split(elements: range, count: int) -> list[range]:
        start = elements.start
        return [range(start + part.start, start + part.stop) for part in split_aligned(len(elements), count)]

    buckets = []
    bucket_count = count_messages(parts[0].stop // (len(owners) * row_count), len(parts))
    for indices in split_evenly(range(len(parts)), bucket_count):
        elements = range(parts[indices[-1]].start, parts[indices[0]].stop)
        column_ranges = split(elements, count_messages(len(elements), len(owners)))
        size = len(elements) // len(column_ranges)
        slice_count = count_messages(size, math.ceil(chunk_count * size * item_size / MAX_RECEIVED_BYTES))
        slices = zip(*(split(column_range, slice_count) for column_range in column_ranges), strict=True)
        pieces = {}
        if column_index is not None and column_index < len(column_ranges):
            # Columns start at different rows, so that few pieces do not all fall to one row.
            own_pieces = split(column_ranges[column_index], count_messages(size, row_count))
            pieces = {index % row_count: piece for index, piece in enumerate(own_pieces, column_index)}
        buckets.append(
            Bucket(
                elements,
                dict(zip(owners, column_ranges, strict=False)),
                [dict(zip(owners, ranges, strict=False)) for ranges in slices],
                pieces,
            )
        )
    return buckets
