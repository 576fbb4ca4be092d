"""One step's gradient as a transaction: compute, all-reduce, vote, and retry until it commits."""

import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from everstep.checkpoint import tensor_utils
from everstep.checkpoint.tensor_utils import SideThread, StreamEvents
from everstep.recovery import store_keys
from everstep.recovery.errors import LoopError
from everstep.recovery.replica.all_reduce import AllReduce
from everstep.recovery.replica.audit import (
    GradientCheck,
    NonFiniteRange,
    Recheck,
    choose_audits,
    merge_gradient_checks,
)
from everstep.recovery.replica.buffers.module_snapshot import Changes
from everstep.recovery.replica.buffers.reductions import Partials
from everstep.recovery.replica.buffers.rules import BufferRules
from everstep.recovery.replica.buffers.update import BufferUpdate
from everstep.recovery.replica.commit import (
    Commit,
    CommitDecision,
    MicroBatchMetrics,
    Reject,
    Vote,
    decide_commit,
    sum_metrics,
    union_masks,
)
from everstep.recovery.replica.communicator import CommunicatorAborted
from everstep.recovery.replica.divergence import combine_digests
from everstep.recovery.replica.gradients import BucketProgress, Gradients, GradientSink
from everstep.recovery.replica.manager import ReplicaManager
from everstep.recovery.replica.plan import Plan, plan_step
from everstep.recovery.replica.weights import WeightAccess, WeightGuard

# Yields a micro-batch to the user's loop. It returns a getter, so that the host need not wait for the GPU.
RunMicroBatch = Callable[[int], Generator[Any, None, Callable[[], MicroBatchMetrics]]]

_WEIGHTS_KEY = "the weights"  # in the digests, whose keys appear in messages
_get_side_thread = cache(SideThread)


@dataclass(frozen=True)
class _MicroBatchResult:
    """The outputs of a micro-batch other than its gradient."""

    get_metrics: Callable[[], MicroBatchMetrics]
    used_parameters: set[int]
    get_buffer_changes: Callable[[], Changes]


class _RankVote(NamedTuple):
    """One rank's input to its replica's vote."""

    gradient_check: GradientCheck | None  # None if the all-reduce failed
    metrics: list[MicroBatchMetrics]
    used_mask: bytes
    fsdp_hashes: list[int]
    digests: dict[str, str]
    can_reconfigure: bool


def _average_over_ranks(metrics: Sequence[MicroBatchMetrics]) -> MicroBatchMetrics:
    """Average a micro-batch's metrics over the ranks, as its gradients are averaged."""
    return sum_metrics(metrics, 1 / len(metrics))


class Transaction:
    """Produces the mean gradient of one step. Call `begin`, then iterate over `run`.

    Nothing is applied until all replicas have voted to commit. The sum over this replica's own lane
    survives a failed attempt, so a retry computes only the micro-batches of the lanes that were lost.
    """

    _buffers: BufferUpdate  # set by `begin`
    _digests: dict[str, str]  # set by `run`

    def __init__(
        self,
        manager: ReplicaManager,
        gradients: Gradients,
        weight_guard: WeightGuard,
        micro_batch_count: int,
        run_micro_batch: RunMicroBatch,
    ) -> None:
        self._manager = manager
        self._state = manager.state
        self._gradients = gradients
        self._weight_guard = weight_guard
        self._micro_batch_count = micro_batch_count
        self._run_micro_batch = run_micro_batch
        self._results: dict[int, _MicroBatchResult] = {}  # of the micro-batches that enter the sum
        self._weights_digest: Future[str] | None = None  # while another thread computes it
        self._buffer_changes: Partials = {}  # of the global batch
        self._validation_metrics: MicroBatchMetrics | None = None
        self._audited_indices: set[int] = set()
        # By micro-batch index, then for each computation of that micro-batch, then by parameter index.
        self._audit_checksums: dict[int, list[dict[int, Tensor]]] = {}
        self._micro_batch_duration_s: float | None = None

    def begin(self, buffer_rules: BufferRules) -> None:
        """Prepare the gradient buffers, and start to track changes to the weights and module buffers."""
        self._state.reshard()
        self._gradients.prepare()
        self._weight_guard.begin_step(self._gradients.trainable, self._gradients.mean.views)
        self._buffers = BufferUpdate(self._state, buffer_rules, self._micro_batch_count)

    def create_plan(self) -> Plan:
        """Assign the step's micro-batches to the replicas of the current quorum."""
        rendezvous = self._manager.rendezvous
        lane_groups = self._manager.client.assignment.lane_groups
        return plan_step(
            self._micro_batch_count,
            lane_groups,
            rendezvous.lanes,
            rendezvous.available_ranks,
            rendezvous.layout,
        )

    def run_warmup_step(self) -> Generator[Any, None, None]:
        """Leave one micro-batch's gradient in `.grad`, without communicating with other replicas."""
        gradients = self._gradients
        result = yield from self._compute_micro_batch(0, GradientSink(gradients.lane, is_first_summand=True))
        yield from self._end_computation()
        self._buffers.apply_micro_batch(0)
        # This also faults in the pages of both buffers before any peer waits for this replica.
        gradients.mean.values.copy_(gradients.lane.values)
        self._state.reshard()
        gradients.install_mean(gradients.encode_used_mask(result.used_parameters))

    def run(
        self, plan: Plan, digests: dict[str, str], *, is_first: bool, is_last: bool
    ) -> Generator[Any, None, Commit]:
        """Yield this replica's micro-batches, and leave the global batch's mean gradient in `.grad`.

        All replicas must agree on `digests`. `is_first` marks this process's first step, which gets extra
        checks. `is_last` marks the run's last step, which gets an audit.
        """
        manager = self._manager
        gradients = self._gradients
        self._digests = self._state.compute_digests() | digests
        if is_first or self._weight_guard.access is not WeightAccess.READ_ONLY:
            self._digests[_WEIGHTS_KEY] = self._state.compute_weights_digest()
        if is_first and not plan.get_micro_batches(manager.communicator.replica_rank):
            # This warms a spare up, and shows that a recovered replica has all state that the loss uses.
            result = yield from self._compute_micro_batch(0, GradientSink())
            self._validation_metrics = _average_over_ranks(
                manager.ranks.gather("the validation loss", result.get_metrics(), MicroBatchMetrics)
            )

        all_reduce = yield from self._compute_lane(plan, is_last)
        while True:
            decision = yield from self._attempt_commit(plan, all_reduce, is_first)
            if isinstance(decision, Commit):
                break
            if isinstance(decision, Reject):
                manager.report_divergence(decision.divergence)
            old_communicator = manager.communicator
            manager.reconfigure("in a step")
            if not old_communicator.wait_for_buffer_release():
                gradients.replace_mean()
            plan = self.create_plan()
            all_reduce = self._create_all_reduce(plan)

        manager.communicator.record_commit()
        manager.faults.maybe_inject("update", manager.step)
        self._state.reshard()
        gradients.install_mean(
            decision.used_mask, self._micro_batch_count / (decision.weight or self._micro_batch_count)
        )
        self._buffers.apply(self._buffer_changes)
        return decision

    def _compute_lane(self, plan: Plan, is_last: bool) -> Generator[Any, None, AllReduce]:
        """Compute this replica's lane and its audits. The all-reduce overlaps the last backward pass."""
        manager = self._manager
        replica_rank = manager.communicator.replica_rank
        lane_sum = self._gradients.lane
        device = self._state.device
        audits = choose_audits(
            manager.step, plan, manager.rendezvous, manager.client.assignment.audits, is_last=is_last
        )
        self._audited_indices.update(audits)
        lane = plan.get_own_lane(replica_rank)
        started_at = time.perf_counter()
        for index in lane[:-1]:
            sink = self._add_inspectors(index, GradientSink(lane_sum, index == lane.start))
            self._results[index] = yield from self._compute_micro_batch(index, sink)

        # The hash and the all-reduce overlap the last micro-batch. If they started earlier, they would
        # slow down the peers that are still in their optimizer step.
        if _WEIGHTS_KEY not in self._digests:
            self._weights_digest = _get_side_thread(device, "hash").submit(self._state.compute_weights_digest)
        all_reduce = self._create_all_reduce(plan)
        progress = BucketProgress(lane_sum) if lane else None
        if not plan.get_reassigned(replica_rank)[0] and not self._weight_guard.is_using_buffers:
            all_reduce.submit_round(0, progress)
        if lane:
            index = lane[-1]
            sink = self._add_inspectors(index, GradientSink(lane_sum, index == lane.start, progress))
            self._results[index] = yield from self._compute_micro_batch(index, sink)
            StreamEvents(device).wait()
            self._micro_batch_duration_s = (time.perf_counter() - started_at) / len(lane)

        for index, auditor in audits.items():
            if auditor != replica_rank:
                continue
            yield from self._compute_micro_batch(index, self._add_inspectors(index, GradientSink()))
            if not lane:  # a spare delays the step only if its audit takes longer than an entire lane
                StreamEvents(device).wait()
                lane_length = len(plan.partial_sums[-1].lane)
                self._micro_batch_duration_s = (time.perf_counter() - started_at) / lane_length
        return all_reduce

    def _attempt_commit(
        self, plan: Plan, all_reduce: AllReduce, is_first: bool
    ) -> Generator[Any, None, CommitDecision | None]:
        """Compute any reassigned micro-batches, finish the all-reduce and vote, in the current quorum.

        Returns None if the quorum failed. All ranks return together, or one would block in a forward pass.
        """
        communicator = self._manager.communicator
        is_healthy = True
        for round_index, reassigned in enumerate(plan.get_reassigned(communicator.replica_rank)):
            if is_healthy and round_index > 0:
                is_healthy = self._wait_for_success(all_reduce.submit_round(round_index - 1))
            for index in reassigned:
                can_continue = is_healthy and communicator.is_healthy()
                if not self._manager.ranks.all_agree("a reassigned micro-batch", can_continue):
                    return None
                sink = self._add_inspectors(
                    index, GradientSink(self._gradients.mean, index == reassigned.start)
                )
                if index == reassigned[-1]:  # the round overlaps this micro-batch
                    sink.progress = BucketProgress(self._gradients.mean)
                    all_reduce.submit_round(round_index, sink.progress)
                self._results[index] = yield from self._compute_micro_batch(index, sink)
            is_healthy = is_healthy and communicator.is_healthy()
            if is_healthy:
                all_reduce.submit_round(round_index)
        yield from self._end_computation()
        buffer_reduction = self._submit_buffer_reduction(plan) if is_healthy else None
        results = [self._results[index] for index in plan.get_micro_batches(communicator.replica_rank)]
        if is_first:
            self._require_unchanged({_WEIGHTS_KEY: self._state.compute_weights_digest()})
        if is_first or any(partial_sum.is_reassigned for partial_sum in plan.partial_sums):
            self._require_unchanged(self._state.compute_registered_digests())

        is_reduced = buffer_reduction is not None and self._wait_for_success(buffer_reduction)
        decision = self._vote_on_commit(all_reduce if is_reduced else None, results)
        if isinstance(decision, Recheck):
            non_finite_samples = yield from self._run_recheck(decision)
            decision = self._vote_on_commit(all_reduce, results, non_finite_samples)
        if isinstance(decision, Commit) and buffer_reduction:
            self._buffer_changes = buffer_reduction.result()
        return decision

    def _vote_on_commit(
        self,
        all_reduce: AllReduce | None,
        results: list[_MicroBatchResult],
        non_finite_samples: dict[int, list[int]] | None = None,
    ) -> CommitDecision | None:
        """Cast this replica's vote, and return the decision, or None if the quorum failed first.

        `all_reduce` is None if it failed on this rank. `non_finite_samples` is given only after a recheck.
        """
        manager = self._manager
        client = manager.client
        manager.snapshots.wait()  # no replica may update its state before the entire snapshot is reported
        vote = self._create_vote(all_reduce, results, non_finite_samples)
        if vote is None:
            return None  # the step cannot commit without this vote, and the next quorum unblocks the voters
        key = store_keys.get_commit_key(
            manager.rendezvous.quorum_id, manager.step, is_recheck=non_finite_samples is not None
        )
        manager.schedule_key_deletion(client.get_gather_keys(key))
        if manager.ranks.rank != 0:
            manager.faults.maybe_inject("vote", manager.step)
        cast_vote = partial(
            client.gather_and_decide,
            key,
            vote,
            len(manager.rendezvous.members),
            lambda votes, store: decide_commit(
                votes,
                manager.step,
                self._micro_batch_count,
                client.read_snapshot_request(store),
                client.assignment.every_steps,
            ),
            outcome_type=CommitDecision,
            should_abort=manager.communicator.is_invalidated_by,
            timeout_s=client.assignment.timeout_s,
            after_voting=partial(manager.faults.maybe_inject, "vote", manager.step),
        )
        return manager.ranks.broadcast_from_rank0("the commit decision", cast_vote, CommitDecision)

    def _create_vote(
        self,
        all_reduce: AllReduce | None,
        results: list[_MicroBatchResult],
        non_finite_samples: dict[int, list[int]] | None,
    ) -> Vote | None:
        """Combine the results of this replica's ranks. Returns None if the all-reduce failed on any."""
        manager = self._manager
        client = manager.client
        local_vote = _RankVote(
            self._create_gradient_check(all_reduce) if all_reduce else None,
            [result.get_metrics() for result in results],
            self._gradients.encode_used_mask(
                {
                    index
                    for result in results
                    if result.get_metrics().weight
                    for index in result.used_parameters
                }
            ),
            [self._gradients.hash_fsdp_reduced_parameters(result.used_parameters) for result in results],
            self._digests,
            manager.check_next_quorum(),
        )
        rank_votes = manager.ranks.gather("the end of step.batches()", local_vote, _RankVote)
        gradient_checks, metrics, used_masks, fsdp_hashes, digests, ready_flags = zip(
            *rank_votes, strict=True
        )
        if any(hashes != fsdp_hashes[0] for hashes in fsdp_hashes):
            raise LoopError(
                "the ranks used different parameters in a micro-batch, so FSDP2 mixed up their gradients. "
                "Call set_reduce_scatter_unused_params(True), and don't shard experts one by one."
            )
        if not all(gradient_checks):
            return None
        return Vote(
            manager.create_state_digests(combine_digests(digests)),
            [_average_over_ranks(rank_metrics) for rank_metrics in zip(*metrics, strict=True)],
            union_masks(used_masks),
            can_reconfigure=all(ready_flags),
            validation_metrics=self._validation_metrics if client.assignment.deterministic else None,
            last_lease_number=manager.snapshots.last_lease_number,
            gradient_check=merge_gradient_checks(gradient_checks, non_finite_samples),
            micro_batch_duration_s=self._micro_batch_duration_s,
            is_paused=client.quorum.is_paused,
        )

    def _compute_micro_batch(
        self, index: int, sink: GradientSink, context: AbstractContextManager[Any] | None = None
    ) -> Generator[Any, None, _MicroBatchResult]:
        """Yield micro-batch `index` to the user's loop, inside `context`, and send its gradient to `sink`."""
        if sink.sum is self._gradients.mean:
            self._weight_guard.release_buffers()
        self._gradients.begin_micro_batch(sink)
        with context or nullcontext():
            get_metrics = yield from self._run_micro_batch(index)
        self._gradients.end_micro_batch()
        self._weight_guard.end_micro_batch()
        return _MicroBatchResult(get_metrics, sink.used_indices, self._buffers.end_micro_batch(index))

    def _add_inspectors(self, index: int, sink: GradientSink) -> GradientSink:
        """Return `sink`, with the hooks through which fault injection and audits access each gradient."""
        manager = self._manager
        is_audited = index in self._audited_indices
        checksums: dict[int, Tensor] = {}

        def inject_fault(_: int, gradient: Tensor) -> None:
            manager.faults.maybe_corrupt_gradient(gradient, manager.step, is_audited=is_audited)

        def record_checksum(parameter_index: int, gradient: Tensor) -> None:
            checksums[parameter_index] = tensor_utils.compute_device_checksum(gradient)

        if manager.faults:
            sink.inspectors.append(inject_fault)
        if is_audited:
            sink.inspectors.append(record_checksum)
            self._audit_checksums.setdefault(index, []).append(checksums)
        return sink

    def _recompute_micro_batch(
        self, index: int, context: AbstractContextManager[Any]
    ) -> Generator[Any, None, tuple[float, Changes]]:
        result = yield from self._compute_micro_batch(index, GradientSink(), context)
        return result.get_metrics().loss, result.get_buffer_changes()

    def _end_computation(self) -> Generator[Any, None, None]:
        """Determine how the micro-batches so far have changed the module buffers and the weights."""
        yield from self._buffers.classify(self._manager.ranks, self._recompute_micro_batch)
        if self._weights_digest:
            self._digests[_WEIGHTS_KEY] = self._weights_digest.result(
                self._manager.communicator.peer_timeout_s
            )
        if self._weight_guard.update_access() and self._weights_digest:
            # The weights changed while the other thread hashed them.
            self._digests[_WEIGHTS_KEY] = self._state.compute_weights_digest()
        self._weights_digest = None
        if self._weight_guard.access is WeightAccess.PERTURBED:
            self._manager.keeps_weights_unchanged = False

    def _run_recheck(self, recheck: Recheck) -> Generator[Any, None, dict[int, list[int]]]:
        """Recompute this replica's part of `recheck`. Returns the samples of each non-finite micro-batch."""
        manager = self._manager
        non_finite_samples = {}
        if recheck.is_audit:
            self._audited_indices.update(index for _, index in recheck.tasks)
        for member, index in recheck.tasks:
            if member != manager.client.member:
                continue
            is_finite = yield from self._check_finite(index)
            local_result = (is_finite, manager.client.context.activity.get_samples())
            rank_results = manager.ranks.gather("a recheck", local_result, tuple[bool, list[int]])
            if not all(is_finite for is_finite, _ in rank_results):
                samples = (sample for _, rank_samples in rank_results for sample in rank_samples)
                non_finite_samples[index] = list(dict.fromkeys(samples))
        return non_finite_samples

    def _check_finite(self, index: int) -> Generator[Any, None, bool]:
        """Recompute micro-batch `index`, and return True if its gradient is finite on this rank."""
        finite_flags: list[bool] = []
        sink = self._add_inspectors(index, GradientSink())
        sink.inspectors.append(lambda _, gradient: finite_flags.append(tensor_utils.is_finite(gradient)))
        yield from self._compute_micro_batch(index, sink)
        return all(finite_flags)

    def _create_all_reduce(self, plan: Plan) -> AllReduce:
        manager = self._manager
        reduce_dtype = torch.bfloat16 if manager.client.assignment.reduce_in_bf16 else None
        injection_hook = partial(manager.faults.maybe_inject, "exchange", manager.step)
        return AllReduce(
            manager.communicator,
            plan,
            self._gradients.lane,
            self._gradients.mean,
            reduce_dtype,
            injection_hook,
        )

    def _submit_buffer_reduction(self, plan: Plan) -> "Future[Partials] | None":
        """Queue the reduction of the module buffers' changes, or request a new quorum and return None."""
        communicator = self._manager.communicator
        if task := self._buffers.prepare_all_reduce(communicator, plan):
            return communicator.submit(task)
        communicator.request_replacement()
        return None

    def _wait_for_success(self, task: "Future[Any]") -> bool:
        """Return True if `task` succeeds, which implies that the communicator's earlier tasks did."""
        try:
            self._manager.communicator.wait(task)
        except CommunicatorAborted:
            return False
        return True

    def _require_unchanged(self, digests: dict[str, str]) -> None:
        for part, digest in digests.items():
            if digest != self._digests[part]:
                raise LoopError(
                    f"{part} changed inside step.batches(), so it depends on how many micro-batches "
                    "this replica computes. Make the change after that loop (step.metrics can carry numbers)."
                )

    def _create_gradient_check(self, all_reduce: AllReduce) -> GradientCheck:
        members = self._manager.rendezvous.members
        non_finite_ranges = tuple(
            NonFiniteRange(
                partial_sum.micro_batches.start,
                partial_sum.micro_batches.stop,
                members[partial_sum.replica_rank],
            )
            for partial_sum in all_reduce.non_finite_sums
        )
        audit_digests = {
            index: tuple(
                tensor_utils.digest_tensors(checksums[key] for key in sorted(checksums))
                for checksums in computations
            )
            for index, computations in self._audit_checksums.items()
        }
        return GradientCheck(audit_digests, all_reduce.is_finite, non_finite_ranges)
