"""The all-reduce's arithmetic for any membership, with one thread for each replica."""

import math
from concurrent.futures import Future
from functools import reduce
from itertools import accumulate, pairwise
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from memory_transport import TIMEOUT_S, Wire
from strategies import create_layout, plan_arguments

from everstep.recovery.replica import gradients as gradients_module
from everstep.recovery.replica import routes
from everstep.recovery.replica.all_reduce import AllReduce
from everstep.recovery.replica.gradients import ADDITIVE_IDENTITY, BucketProgress, FlatGradient
from everstep.recovery.replica.peer_group import Channels
from everstep.recovery.replica.plan import get_lane_groups, plan_step, split_aligned, split_evenly


@pytest.fixture(autouse=True, scope="module")
def allow_small_messages():
    with mock.patch.object(routes, "MIN_MESSAGE_BYTES", 16):
        yield


class SynchronousCommunicator:
    """Runs each task on the calling thread, over real channels."""

    peer_timeout_s = transfer_timeout_s = TIMEOUT_S

    def __init__(self, wire, layout, replica_rank):
        self.replica_rank = replica_rank
        self.layout = layout
        self.size = sum(map(len, layout.rows))
        self.scratch_buffers = {}
        row_index, column_index = layout.find_position(replica_rank)
        column = (replica_rank,) if column_index is None else layout.columns[column_index]
        self.row, self.column = (
            Channels(*(wire.create_channel(kind, members, replica_rank) for kind in ("host", "device")))
            for members in (layout.rows[row_index], column)
        )

    def get_scratch_buffer(self, name, size, dtype):
        buffer = self.scratch_buffers.get((name, dtype))
        if buffer is None or len(buffer) < size:
            buffer = self.scratch_buffers[name, dtype] = torch.full((size,), math.nan, dtype=dtype)
        return buffer[:size]

    def submit(self, task):
        future = Future()
        future.set_result(task())
        return future


def run_replica(communicator, plan, gradients, wire_dtype):
    """Return the mean that one replica computes, given the gradient of each micro-batch."""
    lane = FlatGradient(gradients[:1])
    mean = FlatGradient(gradients[:1])
    own_indices = plan.get_own_lane(communicator.replica_rank) or [0]
    lane.values.copy_(reduce(torch.add, [gradients[index] for index in own_indices]))
    original_lane = lane.values.clone()
    communicator.all_reduce = AllReduce(communicator, plan, lane, mean, wire_dtype, lambda: None)
    for round_index, reassigned in enumerate(plan.get_reassigned(communicator.replica_rank)):
        if reassigned:
            mean.values.copy_(reduce(torch.add, [gradients[index] for index in reassigned]))
        communicator.all_reduce.submit_round(round_index)
    assert torch.equal(lane.values.view(torch.int32), original_lane.view(torch.int32))
    return mean.values


def run_all_reduce(plan, gradients, wire_dtype=None):
    """Return the mean of each replica, the communicator of each replica, and the wire."""
    wire = Wire()
    ranks = sorted(plan.layout.get_row_indices())
    communicators = [SynchronousCommunicator(wire, plan.layout, rank) for rank in ranks]
    means = wire.run_threads(lambda member: run_replica(member, plan, gradients, wire_dtype), communicators)
    assert not wire.has_unmatched_transfers()
    return means, communicators, wire


def plan_full_grid(group_sizes, lanes=None):
    ranks = range(sum(group_sizes))
    layout = create_layout(group_sizes, get_lane_groups(group_sizes))
    return plan_step(len(ranks), group_sizes, lanes or ranks, ranks, layout)


def count_gradient_bytes(plan, gradient, wire_dtype=None):
    """Return the bytes sent, by sender and receiver, less those of the check of the gradient's size."""
    micro_batch_count = plan.micro_batch_count
    *_, wire = run_all_reduce(plan, [gradient] * micro_batch_count, wire_dtype)
    *_, empty_wire = run_all_reduce(plan, [torch.ones(0)] * micro_batch_count, wire_dtype)
    return wire.sent_bytes - empty_wire.sent_bytes


@given(
    plan_arguments(),
    st.integers(1, 300),
    st.sampled_from([160, 1024]),
    st.sampled_from([64, 1 << 20]),
    st.sampled_from([None, torch.bfloat16]),
)
def test_every_membership_gives_the_same_bits(arguments, size, bucket_bytes, received_bytes, wire_dtype):
    micro_batch_count, group_sizes, *_ = arguments
    generator = torch.Generator().manual_seed(size)
    unused = torch.full((size,), ADDITIVE_IDENTITY)
    gradients = []
    for index in range(micro_batch_count):
        # The magnitudes vary, so that a different summation order would round differently.
        values = torch.randn(size, generator=generator) * 10 ** (index % 5)
        gradients.append(unused if index % 7 == 3 else values * (values > -1))
    with (
        mock.patch.object(gradients_module, "BUCKET_BYTES", bucket_bytes),
        mock.patch.object(routes, "MAX_RECEIVED_BYTES", received_bytes),
    ):
        means, *_ = run_all_reduce(plan_step(*arguments), gradients, wire_dtype)

    def round_to_wire_dtype(values):
        return values.to(wire_dtype or torch.float32).float()

    def add_in_order(summands):
        return reduce(torch.add, summands, unused)

    lane_sums = [
        round_to_wire_dtype(add_in_order(gradients[lane.start : lane.stop]))
        for lane in split_evenly(range(micro_batch_count), sum(group_sizes))
    ]
    group_bounds = pairwise(accumulate(group_sizes, initial=0))
    group_sums = [add_in_order(lane_sums[start:stop]) for start, stop in group_bounds]
    total = add_in_order(map(round_to_wire_dtype, group_sums)) if len(group_sizes) > 1 else group_sums[0]
    expected = round_to_wire_dtype(total / micro_batch_count)
    for mean in means:
        assert torch.equal(mean.view(torch.int32), expected.view(torch.int32))


@given(plan_arguments(), st.integers(0, 199), st.data())
def test_a_non_finite_gradient_is_attributed_to_its_partial_sum(arguments, index, data):
    plan = plan_step(*arguments)
    gradients = [torch.ones(200) for _ in range(plan.micro_batch_count)]
    faulty = data.draw(st.sampled_from(plan.partial_sums))
    gradients[faulty.micro_batches[-1]][index] = math.inf
    with mock.patch.object(routes, "MAX_RECEIVED_BYTES", 256):
        _, communicators, _ = run_all_reduce(plan, gradients)
    all_reduces = [communicator.all_reduce for communicator in communicators]
    assert not all(all_reduce.is_finite for all_reduce in all_reduces)
    assert set().union(*(all_reduce.non_finite_sums for all_reduce in all_reduces)) == {faulty}


@pytest.mark.parametrize("group_sizes", [[4], [4] * 4])
@pytest.mark.parametrize("wire_dtype", [torch.float32, torch.bfloat16])
def test_each_replica_sends_the_bytes_of_a_ring_all_reduce(group_sizes, wire_dtype):
    replica_count = sum(group_sizes)
    sent_bytes = count_gradient_bytes(plan_full_grid(group_sizes), torch.ones(256), wire_dtype)
    expected = 2 * 256 * wire_dtype.itemsize * (replica_count - 1) // replica_count
    for rank in range(replica_count):
        assert sum(size for (sender, _), size in sent_bytes.items() if sender == rank) == expected


@pytest.mark.parametrize("row_size", [2, 4])
def test_one_gradient_passes_between_two_rows_and_one_more_for_a_foreign_lane(row_size):
    def count_gradients_between_rows(lanes):
        sent_bytes = count_gradient_bytes(plan_full_grid([row_size] * 2, lanes), gradient)
        byte_count = sum(
            size for (sender, receiver), size in sent_bytes.items() if sender < row_size <= receiver
        )
        return byte_count / gradient.nbytes

    gradient = torch.ones(384)
    lanes = list(range(2 * row_size))
    assert count_gradients_between_rows(lanes) == 1
    assert count_gradients_between_rows([lanes[-1], *lanes[1:-1], lanes[0]]) == 2


@pytest.mark.parametrize("group_sizes", [[3], [6] * 6, [23] * 6 + [22] * 17, [64] * 64])
@pytest.mark.parametrize("element_count", [300_000, 40_000_000, 1_100_000_000])
def test_messages_have_at_least_one_mebibyte(monkeypatch, group_sizes, element_count):
    monkeypatch.setattr(routes, "MIN_MESSAGE_BYTES", 1 << 20)
    layout = create_layout(group_sizes, get_lane_groups(group_sizes))
    parts = split_aligned(element_count, math.ceil(4 * element_count / gradients_module.BUCKET_BYTES))[::-1]
    buckets = routes.plan_buckets(parts, 4, layout, 0, max(group_sizes))
    messages = [
        elements
        for bucket in buckets
        for ranges in (*bucket.slices, bucket.pieces)
        for elements in ranges.values()
    ]
    assert 4 * min(map(len, messages)) >= (1 << 20) - 64  # less the alignment
    assert sum(len(bucket.elements) for bucket in buckets) == element_count


@pytest.mark.parametrize("group_sizes", [[12], [4, 4, 4], [2] * 6])
@pytest.mark.parametrize("replica_count", [1, 2, 3, 6, 11])
def test_accumulators_do_not_grow_with_the_number_of_groups(group_sizes, replica_count):
    gradient = torch.ones(2 * 5280)
    lane_groups = get_lane_groups(group_sizes)
    lanes = [rank * 12 // replica_count for rank in range(replica_count)]
    layout = create_layout(group_sizes, [lane_groups[lane] for lane in lanes])
    plan = plan_step(36, group_sizes, lanes, range(replica_count), layout)
    with mock.patch.object(gradients_module, "BUCKET_BYTES", gradient.nbytes // 2):
        _, communicators, _ = run_all_reduce(plan, [gradient] * 36)
    for communicator in communicators:
        sizes = [(name, len(buffer)) for (name, _), buffer in communicator.scratch_buffers.items()]
        accumulator_size = sum(size for name, size in sizes if not name.startswith(("chunk", "piece")))
        assert accumulator_size <= min(2, len(group_sizes)) * len(gradient)


@given(st.lists(st.integers(0, 20), min_size=1, max_size=12), st.randoms(use_true_random=False))
def test_buckets_are_released_in_order_once_complete(sizes, generator):
    with mock.patch.object(gradients_module, "BUCKET_BYTES", 32):
        gradient = FlatGradient([torch.empty(size) for size in sizes])
    progress = BucketProgress(gradient)
    pending_indices = generator.sample(range(len(sizes)), len(sizes))
    while pending_indices:
        progress.mark_complete(pending_indices.pop())
        complete_from = max((gradient.starts[index + 1] for index in pending_indices), default=0)
        expected_count = sum(bucket.start >= complete_from for bucket in gradient.buckets)
        assert progress._completed_buckets.qsize() == expected_count
    assert progress._completed_buckets.qsize() == len(gradient.buckets)
