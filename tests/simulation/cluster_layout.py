"""Draws the size, the hosts and the settings of a simulated job."""

from typing import NamedTuple

from everstep.recovery.controller.config import ControllerConfig
from everstep.recovery.controller.placement import PlacementSpec

SINGLE_ROW = "single row"  # at most three lanes, in one lane group
GRID = "grid"  # several lane groups
MULTI_HOST = "multi-host"  # each replica has two ranks, on two hosts

_GROUP_SIZES = {
    SINGLE_ROW: [(1,), (2,), (3,)],
    GRID: [(2, 2), (2, 2), (2, 1), (3, 2), (1, 1, 1), (3, 2, 2), (3, 3, 3)],
    MULTI_HOST: [(2,), (2,), (3,), (2, 2)],
}


class ClusterLayout(NamedTuple):
    config: ControllerConfig
    host_locations: list[tuple[str, str, str]]  # the name, the rack and the building of each host
    micro_batch_count: int
    min_message_bytes: int  # with a small value, the all-reduce uses all columns and several pieces
    restored_step: int  # the newest step that an initial member may restore, or 0 in a new run
    has_single_failure: bool  # the only fault is the death of one rank, and its replacement connects slowly


def draw_layout(rng, topology):
    group_sizes = rng.choice(_GROUP_SIZES[topology])
    lane_count = sum(group_sizes)
    replica_count = max(1, lane_count + rng.choice([-1, 0, 0, 1, 1, 2]))
    has_single_failure = replica_count > 1 and rng.random() < (0.1 if topology == SINGLE_ROW else 0.25)
    building_count = rng.randint(1, len(group_sizes))
    if topology == MULTI_HOST:
        placement_spec = PlacementSpec(host_count=2, host_capacity=1, replicas_per_rack=1)
        rack_sizes = [rng.choice([2, 3]) for _ in range(replica_count)]  # a third host is an in-rack spare
    else:
        host_count = rng.randint(1, 3) if topology == SINGLE_ROW else rng.randint(2, lane_count)
        placement_spec = PlacementSpec.spread_evenly(replica_count, host_count)
        rack_sizes = [1] * host_count
    host_locations = [
        (f"host-{rack}-{index}", f"rack-{rack}", f"building-{rack % building_count}")
        for rack, rack_size in enumerate(rack_sizes)
        for index in range(rack_size)
    ]
    follows_buildings = building_count > 1 and rng.random() < 0.3
    config = ControllerConfig(
        replica_count,
        placement_spec,
        max_restarts=99,
        timeout_s=300,
        once_timeout_s=300,
        spare_count=max(0, replica_count - lane_count),
        lane_count=lane_count,
        lane_groups=() if follows_buildings else group_sizes,
        rank_count=placement_spec.host_count,
        host_count=len(host_locations),
        hang_timeout_s=2,
        min_replicas=1 if has_single_failure else rng.choice([1, 1, replica_count]),
    )
    return ClusterLayout(
        config,
        host_locations,
        micro_batch_count=lane_count + rng.randint(0, 4),
        min_message_bytes=rng.choice([32, 32, 128, 1 << 20]),
        restored_step=rng.choice([0, 0, 2]),
        has_single_failure=has_single_failure,
    )
