"""The all-reduce of gradients across replicas, which adds in the fixed order that `plan.py` defines.

A library all-reduce adds in an order that depends on the number of ranks. This one uses only point-to-point
transfers and local additions. Each bucket of the gradient is split into one range per column of the grid:

1. Reduce-scatter in the row. Each replica receives its range of every partial sum that its row has computed.
   It forwards along its column those that belong to another row's lane group, and adds the rest in the plan's
   order. This repeats for each round of the plan, and gives a range of each group sum.
2. All-reduce in the column. The range is split again. Each member adds its piece of all group sums, in group
   order, and sends the mean to the others. A single row adds the group sums as it completes them.
3. All-gather in the row.

Addition is element-wise, so the ranges, which depend on the membership, do not affect the result. With no
reassigned work, a full grid transfers as many bytes as a ring all-reduce.
"""

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from functools import partial

import torch
from torch import Tensor

from everstep.checkpoint.tensor_utils import is_finite
from everstep.recovery.replica.channel import Channel
from everstep.recovery.replica.communicator import Communicator
from everstep.recovery.replica.gradients import BucketProgress, FlatGradient
from everstep.recovery.replica.plan import PartialSum, Plan
from everstep.recovery.replica.routes import Bucket, Route, plan_buckets, plan_routes
from everstep.recovery.replica.tree_reduce import tree_reduce

_Chunks = dict[PartialSum, Tensor]  # one range of each partial sum


class AllReduce:
    """One attempt to compute a step's mean gradient, within one quorum.

    `lane` holds this replica's lane sum, and is never modified. `mean` holds its reassigned partial sum, if
    it has one in the submitted round, and receives the result in the last round.

    With a `wire_dtype`, each lane sum is rounded to that dtype exactly once, whether one replica computed
    it or several did. So is the mean and, if there are several lane groups, each group sum.
    """

    def __init__(
        self,
        communicator: Communicator,
        plan: Plan,
        lane: FlatGradient,
        mean: FlatGradient,
        wire_dtype: torch.dtype | None,
        injection_hook: Callable[[], None],
    ) -> None:
        self.is_finite = True  # whether the sums that this replica has computed are finite
        self.non_finite_sums: set[PartialSum] = set()  # those with a non-finite chunk on this replica
        self._communicator = communicator
        self._row = communicator.row.device
        self._column = communicator.column.device
        self._plan = plan
        self._injection_hook = injection_hook
        self._lane = lane.values
        self._mean = mean.values
        self._dtype = self._mean.dtype
        self._wire_dtype = wire_dtype or self._dtype
        rank = communicator.replica_rank
        self._routes, chunk_count = plan_routes(plan, rank)
        self._buckets = plan_buckets(mean.buckets, self._wire_dtype.itemsize, plan.layout, rank, chunk_count)
        self._is_single_row = len(plan.layout.rows) == 1
        self._has_several_rounds = len(plan.rounds) > 1
        # Buckets share the accumulators, unless their values are needed in a later round.
        sizes = [len(bucket.ranges.get(self._row.rank, ())) for bucket in self._buckets]
        self._accumulator_size = sum(sizes) if self._has_several_rounds else max(sizes)
        # Adding directly in `mean` is faster, but would overwrite a reassigned summand held there.
        self._adds_in_mean = (
            len(plan.layout.summed_by) == 1
            and self._wire_dtype == self._dtype
            and not plan.get_reassigned(rank)[-1]
        )
        self._round_futures: dict[int, Future[None]] = {}
        self._has_equal_sizes = communicator.size == 1
        if communicator.size > 1:
            communicator.submit(self._compare_sizes)

    def submit_round(self, round_index: int, progress: BucketProgress | None = None) -> "Future[None]":
        """Queue a round on the communicator's thread, unless it is already queued, and return its future.

        Pass `progress` if a backward is still adding to this replica's last partial sum of the round. Each
        bucket is then sent once complete.
        """
        if round_index not in self._round_futures:
            task = partial(self._run_round, round_index, progress)
            self._round_futures[round_index] = self._communicator.submit(task)
        return self._round_futures[round_index]

    def _compare_sizes(self) -> None:
        """Check that all gradients have one size. gloo aborts a process that receives excess bytes."""

        def merge(sizes: list[bytes], _: bool) -> bytes:
            return sizes[0] if len(set(sizes)) == 1 else b""

        own_size = f"{self._mean.nbytes} {self._dtype.itemsize}".encode()
        self._has_equal_sizes = bool(tree_reduce(self._communicator, own_size, merge, bytes, bytes))

    def _run_round(self, round_index: int, progress: BucketProgress | None) -> None:
        if not self._has_equal_sizes:
            return  # the state digests differ too, so the vote will identify the replica that diverged
        route = self._routes[round_index]
        is_last_round = round_index == len(self._routes) - 1
        accumulator_start = 0
        for bucket in self._buckets:
            own_range = bucket.ranges.get(self._row.rank, range(0))
            offset = own_range.start - accumulator_start  # from an accumulator's index to the gradient's
            for ranges in bucket.slices:
                elements = ranges.get(self._row.rank)
                chunks = self._post_scatter_receives(route, elements)
                self._scatter(route, ranges, chunks, bucket, progress)
                self._injection_hook()
                if elements is not None:
                    self._forward(route, chunks, len(elements))
                    self._reduce_slice(route, chunks, bucket, elements, offset, is_last_round=is_last_round)
            if is_last_round:
                self._gather_mean(bucket, offset)
            if self._has_several_rounds:
                accumulator_start += len(own_range)

    def _post_scatter_receives(self, route: Route, elements: range | None) -> _Chunks:
        chunks: _Chunks = {}
        for senders in route.scatters:
            incoming = {}
            if elements is not None:
                for sender, summand in senders.items():
                    if sender != self._row.rank:
                        incoming[sender] = self._allocate_chunk(chunks, summand, len(elements))
            self._row.post_receives(incoming)
        return chunks

    def _scatter(
        self,
        route: Route,
        ranges: Mapping[int, range],
        chunks: _Chunks,
        bucket: Bucket,
        progress: BucketProgress | None,
    ) -> None:
        """Send this replica's partial sums to its row, add its own to `chunks`, and wait for the others."""
        row = self._row
        own_sums = [senders[row.rank] for senders in route.scatters if row.rank in senders]
        for senders in route.scatters:
            outgoing = {}
            if summand := senders.get(row.rank):
                if progress and summand is own_sums[-1]:
                    progress.wait_for_start(bucket.elements.start, self._communicator.peer_timeout_s)
                outgoing = _slice_ranges(self._mean if summand.is_reassigned else self._lane, ranges)
                if (dtype := self._get_transfer_dtype(summand)) != self._dtype:
                    outgoing = {rank: chunk.to(dtype) for rank, chunk in outgoing.items()}
                if row.rank in outgoing:
                    chunks[summand] = outgoing.pop(row.rank)
            row.post_sends(outgoing)
        row.wait_for_transfers(self._communicator.transfer_timeout_s)

    def _forward(self, route: Route, chunks: _Chunks, size: int) -> None:
        """Pass each chunk to the row that adds its lane group, and add those that arrive to `chunks`."""
        for outgoing, incoming in route.forwards:
            self._column.post_receives(
                {row: self._allocate_chunk(chunks, summand, size) for row, summand in incoming.items()}
            )
            self._column.post_sends({row: chunks[summand] for row, summand in outgoing.items()})
        if route.forwards:
            self._column.wait_for_transfers(self._communicator.transfer_timeout_s)

    def _allocate_chunk(self, chunks: _Chunks, summand: PartialSum, size: int) -> Tensor:
        dtype = self._get_transfer_dtype(summand)
        chunk = chunks[summand] = self._communicator.get_scratch_buffer(f"chunk {len(chunks)}", size, dtype)
        return chunk

    def _get_transfer_dtype(self, summand: PartialSum) -> torch.dtype:
        """Part of a lane is sent unrounded, because only the complete lane sum may be rounded."""
        return self._wire_dtype if summand.is_entire_lane else self._dtype

    def _reduce_slice(
        self,
        route: Route,
        chunks: _Chunks,
        bucket: Bucket,
        elements: range,
        offset: int,
        *,
        is_last_round: bool,
    ) -> None:
        """Add `chunks`. In its last round, a single row also divides the total, into the gathered mean."""
        window = slice(elements.start - offset, elements.stop - offset)
        if not is_last_round:
            self._record_non_finite(chunks, route.summands)
            self._accumulate(route.summands, chunks, window)
            return
        # The mean can overwrite a reassigned chunk, so those are checked first. The other chunks stay
        # intact, and need a check only if their sum is not finite.
        self._record_non_finite(chunks, (summand for summand in route.summands if summand.is_reassigned))
        if self._is_single_row:
            start = elements.start - bucket.elements.start
            mean = self._get_gathered(bucket)[start : start + len(elements)]
            total = self._accumulate(route.summands, chunks, window, mean if self._adds_in_mean else None)
            assert total is not None
            sums = [torch.div(total, self._plan.micro_batch_count, out=mean)]
        else:
            self._accumulate(route.summands, chunks, window)
            groups = {summand.group for summand in route.summands}
            sums = [self._get_accumulator(f"group {group}", window) for group in groups]
        if not all(map(is_finite, sums)):
            self.is_finite = False
            self._record_non_finite(
                chunks, (summand for summand in route.summands if not summand.is_reassigned)
            )

    def _record_non_finite(self, chunks: _Chunks, summands: Iterable[PartialSum]) -> None:
        self.non_finite_sums.update(summand for summand in summands if not is_finite(chunks[summand]))

    def _get_accumulator(self, name: str, window: slice) -> Tensor:
        return self._communicator.get_scratch_buffer(name, self._accumulator_size, self._dtype)[window]

    def _accumulate(
        self, summands: Iterable[PartialSum], chunks: _Chunks, window: slice, out: Tensor | None = None
    ) -> Tensor | None:
        """Add the chunks of `summands`, in order, to `window` of the accumulators of their lanes and groups.

        In a single row's last round, this returns the sum of all groups. Additions to the sum of an only
        group write to `out`, if that is given.
        """
        accumulators: dict[str, Tensor] = {}

        def get_accumulator(name: str) -> Tensor:
            if name not in accumulators:
                accumulators[name] = self._get_accumulator(name, window)
            return accumulators[name]

        group_sum = total = None
        for summand in summands:
            lane_sum = chunk = chunks[summand]
            if not summand.is_entire_lane:
                lane_sum = get_accumulator("lane")
                lane_sum = lane_sum.copy_(chunk) if summand.is_lane_start else lane_sum.add_(chunk)
                if not summand.is_lane_end:
                    continue
                lane_sum = lane_sum.to(self._wire_dtype)
            name = "group" if self._is_single_row else f"group {summand.group}"
            if not summand.is_in_first_lane:
                previous = get_accumulator(name) if group_sum is None else group_sum
                group_sum = torch.add(previous, lane_sum, out=get_accumulator(name) if out is None else out)
            elif self._can_stay_in_chunk(summand):
                group_sum = lane_sum
            else:
                group_sum = get_accumulator(name).copy_(lane_sum)
            if self._is_single_row and summand.is_in_last_lane:
                total = group_sum
                if len(self._plan.layout.summed_by) > 1:
                    total, rounded = get_accumulator("total"), group_sum.to(self._wire_dtype)
                    total = total.add_(rounded) if summand.group else total.copy_(rounded)
        return total

    def _can_stay_in_chunk(self, summand: PartialSum) -> bool:
        """Return whether a group's first lane sum needs no copy, since it is read before any overwrite."""
        is_read_later = self._has_several_rounds or (summand.is_in_last_lane and not self._is_single_row)
        return summand.is_entire_lane and self._wire_dtype == self._dtype and not is_read_later

    def _get_gathered(self, bucket: Bucket) -> Tensor:
        """Return the buffer in which the mean of `bucket` is assembled."""
        if self._wire_dtype == self._dtype:
            return self._mean[bucket.elements.start : bucket.elements.stop]
        return self._communicator.get_scratch_buffer("mean", len(bucket.elements), self._wire_dtype)

    def _gather_mean(self, bucket: Bucket, offset: int) -> None:
        """Overwrite the bucket in `mean`. Any reassigned partial sum that it held has already been sent."""
        gathered = self._get_gathered(bucket)
        start = bucket.elements.start
        if bucket.pieces and not self._is_single_row:
            pieces = _slice_ranges(gathered, bucket.pieces, start)
            self._reduce_group_sums(bucket, offset, pieces.get(self._column.rank))
            self._all_gather(self._column, pieces)
        self._all_gather(self._row, _slice_ranges(gathered, bucket.ranges, start))
        if self._wire_dtype != self._dtype:
            self._mean[start : bucket.elements.stop].copy_(gathered)

    def _reduce_group_sums(self, bucket: Bucket, offset: int, out: Tensor | None) -> None:
        """Send this row's group sums along the column. `out` gets the mean of this replica's piece."""
        communicator = self._communicator
        column = self._column
        own_range = bucket.ranges[self._row.rank]
        window = slice(own_range.start - offset, own_range.stop - offset)
        received: dict[int, Tensor] = {}
        for group_by_row in self._plan.layout.get_group_passes():
            incoming = {}
            outgoing = {}
            for row, group in group_by_row.items():
                if row == column.rank:
                    group_sum = self._get_accumulator(f"group {group}", window).to(self._wire_dtype)
                    outgoing = _slice_ranges(group_sum, bucket.pieces, own_range.start)
                    if out is not None:
                        received[group] = outgoing.pop(row)
                elif out is not None:
                    piece = communicator.get_scratch_buffer(f"piece {group}", out.shape[0], self._wire_dtype)
                    incoming[row] = received[group] = piece
            column.post_receives(incoming)
            column.post_sends(outgoing)
        column.wait_for_transfers(communicator.transfer_timeout_s)
        if out is not None:
            total = communicator.get_scratch_buffer("total", out.shape[0], self._dtype).copy_(received[0])
            for group in range(1, len(received)):
                total.add_(received[group])
            self.is_finite &= is_finite(torch.div(total, self._plan.micro_batch_count, out=out))

    def _all_gather(self, channel: Channel, chunks: dict[int, Tensor]) -> None:
        """Fill `chunks`, each of which is complete on the member whose rank is its key."""
        own_chunk = chunks.pop(channel.rank, None)
        outgoing = {} if own_chunk is None else dict.fromkeys(channel.peers, own_chunk)
        channel.all_to_all(outgoing, chunks, self._communicator.transfer_timeout_s)


def _slice_ranges(values: Tensor, ranges: Mapping[int, range], start: int = 0) -> dict[int, Tensor]:
    """Return a view for each of `ranges`. `values` holds the gradient's elements from index `start`."""
    return {rank: values[elements.start - start : elements.stop - start] for rank, elements in ranges.items()}
