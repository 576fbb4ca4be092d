"""The gradient reduction overlaps with the backward, within a bounded amount of memory."""

import pytest
from harness import Fault, mark_soak


def test_the_last_layer_is_reduced_before_the_backward_ends(everstep):
    run = everstep.start_case("overlap_cases.wait_for_mean_during_backward").succeeded()
    assert [event["metrics"] for event in run.events("step")] == [{}, {"overlapped": 1}, {"overlapped": 1}]


@pytest.mark.parametrize(
    ("replica_count", "micro_batch_count"), [mark_soak(2, 4), mark_soak(3, 6), (3, 24), mark_soak(6, 24)]
)
def test_recomputing_a_lost_lane_takes_at_most_three_gradient_copies(
    everstep, replica_count, micro_batch_count
):
    settings = (f"replicas={replica_count}", "max_restarts=0", "checkpoint.enabled=false")
    run = everstep.start_case(
        "overlap_cases.record_peak_memory",
        *settings,
        faults=[Fault(2, 1)],
        micro_batch_count=micro_batch_count,
    ).succeeded()
    assert 2 <= run.events("step")[-1]["metrics"]["peak"] < 3.1
