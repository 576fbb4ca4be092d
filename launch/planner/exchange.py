"""The cost of the grid's all-reduce (`recovery/replica/all_reduce.py`), in closed form.

The real routes take time in proportion to the number of replicas and buckets, and a plan may have millions.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from everstep.configs.plan import Network
from everstep.launch.planner import measured_costs
from everstep.recovery.controller.placement import split_into_groups
from everstep.recovery.replica.plan import BUCKET_BYTES, split_evenly
from everstep.recovery.replica.routes import MAX_RECEIVED_BYTES, MIN_MESSAGE_BYTES

_FIBRE_S_PER_KM = 5e-6
_ALL_TO_ALL_LATENCY_S = 50e-6  # an assumption, inside a building


def compute_transfer_s(byte_count: float, gbps: float) -> float:
    return 8 * byte_count / (gbps * 1e9)


def _count_messages(byte_count: float, limit: int) -> int:
    return max(1, min(limit, int(byte_count // MIN_MESSAGE_BYTES)))


@dataclass(frozen=True)
class Exchange:
    """One step's all-reduce, as the busiest rank sees it. Its phases run one after another."""

    network: Network
    rank_count: int  # of a replica
    gradient_bytes: float  # of one rank
    row_count: int
    column_count: int  # the size of the shortest row
    max_row_size: int  # with its spares
    max_group_size: int  # in lanes
    building_row_count: int  # in the building that has the most rows
    forwarded_lane_count: int = 0  # that one row computes for another

    @classmethod
    def create(
        cls, network: Network, lane_count: int, spare_count: int, rank_count: int, gradient_bytes: float
    ) -> "Exchange":
        """Return the exchange of a job with no failure, in buildings of equal capacity."""
        lane_counts = sorted(map(len, split_evenly(range(lane_count), network.buildings)), reverse=True)
        groups_by_building = [split_into_groups(count, lane_count) for count in lane_counts]
        group_sizes = [size for groups in groups_by_building for size in groups]
        spares_per_row, longer_row_count = divmod(spare_count, len(group_sizes))
        row_sizes = [size + spares_per_row + (row < longer_row_count) for row, size in enumerate(group_sizes)]
        return cls(
            network,
            rank_count,
            gradient_bytes,
            row_count=len(row_sizes),
            column_count=min(row_sizes),
            max_row_size=max(row_sizes),
            max_group_size=max(group_sizes),
            building_row_count=max(map(len, groups_by_building)),
        )

    def lose_replica(self) -> "Exchange":
        """Return the worst case with a replica down: a lost column, and a lane that another row computes."""
        return replace(
            self, column_count=max(1, self.column_count - 1), forwarded_lane_count=int(self.row_count > 1)
        )

    @property
    def peer_count(self) -> int:
        return self.max_row_size - 1 + self.row_count - 1

    @cached_property
    def bucket_count(self) -> int:
        return _count_messages(
            self.gradient_bytes / (self.column_count * self.row_count),
            math.ceil(self.gradient_bytes / BUCKET_BYTES),
        )

    @cached_property
    def range_count(self) -> int:
        """The number of a row's members that add a range of each bucket."""
        return _count_messages(self.gradient_bytes / self.bucket_count, self.column_count)

    @property
    def range_bytes(self) -> float:
        """The total size of the ranges that one of those members adds."""
        return self.gradient_bytes / self.range_count

    @cached_property
    def slice_count(self) -> int:
        size = self.range_bytes / self.bucket_count
        chunk_count = self.max_group_size + self.forwarded_lane_count
        return _count_messages(size, math.ceil(chunk_count * size / MAX_RECEIVED_BYTES))

    @cached_property
    def piece_count(self) -> int:
        """The number of a column's members that add a piece of each range."""
        return _count_messages(self.range_bytes / self.bucket_count, self.row_count)

    @property
    def message_count(self) -> int:
        """The number of messages that the rank sends and receives."""
        scatter_count = self.max_group_size - 1 + self.range_count - 1 + self.forwarded_lane_count
        column_count = 2 * (self.row_count - 1 + self.piece_count - 1)
        gather_count = self.max_row_size - 1 + self.range_count - 1
        return self.bucket_count * (self.slice_count * scatter_count + column_count + gather_count)

    @property
    def scatter_bytes(self) -> float:
        """The most that a rank sends or receives in the row's reduce-scatter."""
        # A replica that adds no range sends its entire gradient.
        sent_count = self.range_count - (self.range_count == self.max_row_size)
        return max(self.max_group_size - 1, sent_count) * self.range_bytes

    @property
    def gather_bytes(self) -> float:
        """The most that a rank sends in the row's all-gather. No rank receives more."""
        return (self.max_row_size - 1) * self.range_bytes

    @property
    def column_bytes(self) -> float:
        """The most that a rank receives in the column's reduce-scatter and sends in its all-gather."""
        return (2 * (self.row_count - 1) / self.piece_count + self.forwarded_lane_count) * self.range_bytes

    @property
    def building_bytes(self) -> float:
        """What all ranks of one building send to other buildings. Each row's sum goes to all rows."""
        remote_share = 1 - self.building_row_count / self.row_count
        gradient_count = 2 * self.building_row_count * remote_share
        if remote_share:
            gradient_count += self.forwarded_lane_count
        return gradient_count * self.gradient_bytes * self.rank_count

    @property
    def scatter_s(self) -> float:
        latency_s = self.bucket_count * self.slice_count * _ALL_TO_ALL_LATENCY_S
        return compute_transfer_s(self.scatter_bytes, self.network.gbps) + latency_s

    @property
    def row_s(self) -> float:
        if self.max_row_size == 1:
            return 0.0
        latency_s = self.bucket_count * _ALL_TO_ALL_LATENCY_S
        return self.scatter_s + compute_transfer_s(self.gather_bytes, self.network.gbps) + latency_s

    @property
    def column_s(self) -> float:
        if self.row_count == 1:
            return 0.0
        network = self.network
        latency_s = _ALL_TO_ALL_LATENCY_S + (network.km * _FIBRE_S_PER_KM if self.building_bytes else 0.0)
        all_to_all_count = self.bucket_count * (2 + self.slice_count * self.forwarded_lane_count)
        return all_to_all_count * latency_s + max(
            compute_transfer_s(self.column_bytes, network.gbps),
            compute_transfer_s(self.building_bytes, network.building_gbps),
        )

    @property
    def python_s(self) -> float:
        message_s = measured_costs.EXCHANGE_PYTHON_S.value / measured_costs.EXCHANGE_MESSAGE_COUNT.value
        return self.message_count * message_s

    @property
    def duration_s(self) -> float:
        return self.row_s + self.column_s + self.python_s
