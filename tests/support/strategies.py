"""Hypothesis strategies that several test modules use."""

from hypothesis import strategies as st

from everstep.recovery.assignment import Member
from everstep.recovery.grid import Grid, GridMember, arrange_grid
from everstep.recovery.replica.plan import GridLayout


def create_layout(group_sizes, lane_groups):
    """Return the layout of replicas that prefer the lane groups `lane_groups`, by replica rank."""
    members = [Member(rank, 0) for rank in range(len(lane_groups))]
    replicas = [
        GridMember(member, group, ("", 0)) for member, group in zip(members, lane_groups, strict=True)
    ]
    return GridLayout.from_grid(arrange_grid(replicas, group_sizes, Grid(), 1), members)


@st.composite
def plan_arguments(draw, max_group_count=3):
    """Draw the arguments of `plan_step`: any lane groups, lane owners, available replicas and grid."""
    group_sizes = draw(
        st.lists(st.integers(1, 6 // max_group_count + 1), min_size=1, max_size=max_group_count)
    )
    lane_count = sum(group_sizes)
    replica_count = draw(st.integers(1, 9))
    owned_lanes = draw(st.permutations([*range(lane_count), *[None] * replica_count]))[:replica_count]
    groups = st.integers(0, len(group_sizes) - 1)
    layout = create_layout(
        group_sizes, draw(st.lists(groups, min_size=replica_count, max_size=replica_count))
    )
    micro_batch_count = draw(st.integers(lane_count, 30))
    available_ranks = range(draw(st.integers(1, replica_count)))
    return micro_batch_count, group_sizes, owned_lanes, available_ranks, layout
