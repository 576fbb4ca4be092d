"""The assignment of micro-batches to replicas."""

import math

from hypothesis import given
from strategies import create_layout, plan_arguments

from everstep.recovery.replica.plan import plan_step, split_evenly


@given(plan_arguments())
def test_a_plan_covers_each_micro_batch_once_in_reduction_order(plan_inputs):
    micro_batches, groups, held_lanes, available_ranks, _ = plan_inputs
    plan = plan_step(*plan_inputs)
    lanes = sum(groups)
    assert [index for partial_sum in plan.partial_sums for index in partial_sum.micro_batches] == list(
        range(micro_batches)
    )
    assert list(dict.fromkeys(partial_sum.lane for partial_sum in plan.partial_sums)) == split_evenly(
        range(micro_batches), lanes
    )
    assert sorted(
        index for replica_rank in range(len(held_lanes)) for index in plan.get_micro_batches(replica_rank)
    ) == list(range(micro_batches))
    reassigned_counts = [sum(map(bool, plan.get_reassigned(rank))) for rank in range(len(held_lanes))]
    assert not any(reassigned_counts[len(available_ranks) :])
    assert len(plan.rounds) == max(1, math.ceil(sum(reassigned_counts) / len(available_ranks)))
    assert sum(reassigned_counts) == sum(partial_sum.is_reassigned for partial_sum in plan.partial_sums)


def test_a_lost_lane_is_reassigned_to_a_spare_first():
    plan = plan_step(3, [3], [0, 2, None], range(3), create_layout([3], [0] * 3))
    assert [plan.get_micro_batches(replica_rank) for replica_rank in range(3)] == [[0], [2], [1]]


def test_a_lost_lane_is_reassigned_within_its_row_first():
    plan = plan_step(4, [2, 2], [0, None, 2, 1], range(4), create_layout([2, 2], [0, 0, 1, 1]))
    assert [plan.get_micro_batches(replica_rank) for replica_rank in range(4)] == [[0], [], [2, 3], [1]]
