"""`Job`: the training loop's interface to data loading, gradient averaging and fault recovery.

To follow a step, start at `Job._run_steps`.
"""

import inspect
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import nullcontext
from enum import Enum, auto
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer
from torch.utils.data import default_collate

from everstep.checkpoint.generators import RandomGenerator
from everstep.checkpoint.optimizers import register_step_pre_hook
from everstep.checkpoint.round_trip import verify_round_trip
from everstep.checkpoint.state import Stateful
from everstep.recovery.errors import LoopError
from everstep.recovery.protocol import ActivityPhase, FirstStep
from everstep.recovery.replica.buffers.reductions import DeclaredReduction
from everstep.recovery.replica.buffers.rules import BufferRules
from everstep.recovery.replica.client import ControllerClient, get_assignment
from everstep.recovery.replica.commit import MicroBatchMetrics
from everstep.recovery.replica.gradients import Gradients
from everstep.recovery.replica.manager import ReplicaManager
from everstep.recovery.replica.plan import count_micro_batches
from everstep.recovery.replica.rank_group import RankGroup
from everstep.recovery.replica.transaction import Transaction
from everstep.recovery.replica.weights import WeightAccess, WeightGuard
from everstep.recovery.user_code import source_metadata
from everstep.recovery.worker_context import get_worker_context
from everstep.trainer import parallel, resume, validation
from everstep.trainer.breaks import GuardedIterator, forbid_break
from everstep.trainer.compilation import pin_compiled_kernels
from everstep.trainer.loader import Loader, MicroBatches, digest_batch
from everstep.trainer.once import OnceRunner
from everstep.trainer.resume import compute_fingerprint
from everstep.trainer.sampling import SampleOrder, reseed
from everstep.trainer.state_checks.dataset_digest import DatasetDigest
from everstep.trainer.state_checks.detector import UnregisteredStateDetector
from everstep.trainer.step import BatchGenerator, Step, StepPhase, StepState

_BREAK_MESSAGE = (
    "the loop over job.steps() was left with `break` or `return`. To end a run early, call job.stop()."
)


class _JobPhase(Enum):
    SETUP = auto()  # `steps` has not been called
    WARMUP = auto()  # a restarted replica replays step 1, on weights that it then discards
    FIRST_STEP = auto()  # this process has committed no step, so its next step gets extra checks
    TRAINING = auto()


class Job:
    """A fault-tolerant training loop: the loss of a replica does not change any bit of the result.

    The job loads the data, averages the gradients, saves checkpoints and restores the state. Under plain
    `python`, it runs as one replica without fault tolerance or checkpoints.

    Example::

        job = Job(model, optimizer, dataset, global_batch_size=48, micro_batch_size=4)
        for step in job.steps(total=100):
            for batch in step.batches():
                step.backward(loss_fn(model, batch))
            optimizer.step()

    Args:
        model: The module to train, already on its device. The job clears its gradients.
        optimizer: An optimizer, a wrapper or container of optimizers, or a list of them.
        dataset: A map-style dataset, or a pure function `(step, index, data_rank) -> batch`. Every process
            must build the same one.
        global_batch_size: The number of samples in a step, over all replicas.
        micro_batch_size: The number of samples in a micro-batch, for each data-parallel rank.
        seed: The seed of the sample order and of the global random number generators.
        shuffle: Whether each epoch has a new permutation of the samples.
        state: Everything else that the loop carries between steps, by name: objects with `state_dict` and
            `load_state_dict`, random number generators, or plain dicts.
        collate_fn: Merges a list of samples into a batch, as in a `DataLoader`.
        num_workers: The number of persistent loader processes, as in a `DataLoader`.
        data_mesh: The ranks that get different samples. The default is all ranks of the replica.
        buffer_reductions: How the micro-batches' changes to a buffer or attribute combine, by glob, as in
            `{"*.amax": "max"}`. It is needed only where the job cannot infer the reduction.

    Raises:
        InputError: An argument is invalid, or the batch sizes do not fit the ranks and lanes.
        LoopError: The model or the way it is parallelized could not be recovered exactly after a fault.
    """

    # These exist once the loop has started.
    _total: int
    _loader: Loader
    _dataset_digest: DatasetDigest

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        dataset: Any,
        *,
        global_batch_size: int,
        micro_batch_size: int,
        seed: int = 0,
        shuffle: bool = True,
        state: Mapping[str, Stateful | RandomGenerator | dict[Any, Any]] | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        num_workers: int = 0,
        data_mesh: DeviceMesh | None = None,
        buffer_reductions: Mapping[str, DeclaredReduction] | None = None,
    ) -> None:
        validation.require_main_process()
        self._global_batch_size = validation.require_int("global_batch_size", global_batch_size, 1)
        micro_batch_size = validation.require_int("micro_batch_size", micro_batch_size, 1)
        self._seed = validation.require_int("seed", seed, 0)
        self._worker_count = validation.require_int("num_workers", num_workers, 0)
        dataset_size = validation.get_dataset_size(dataset)
        self._state = validation.create_training_state(model, optimizer, {} if state is None else state)
        self._buffer_rules = BufferRules(self._state, buffer_reductions)
        self._weight_guard = WeightGuard(self._state.parameters.values())

        self._context = get_worker_context()
        assignment = get_assignment(self._context)
        self._ranks = RankGroup(
            assignment.once_timeout_s + assignment.timeout_s, self._state.device, self._context.status
        )
        self._client = ControllerClient(self._context, self._ranks)
        parallel.require_one_model(self._ranks, self._state)
        self._data_parallel = parallel.DataParallel(data_mesh, self._ranks, self._state)
        self._micro_batch_count = count_micro_batches(
            self._global_batch_size, micro_batch_size, self._data_parallel.size, assignment.lane_count
        )
        order = None
        if dataset_size:
            order = SampleOrder(
                dataset_size,
                self._global_batch_size,
                micro_batch_size,
                self._data_parallel.size,
                self._seed,
                shuffle,
            )
        self._micro_batches = MicroBatches(
            dataset, order, collate_fn or default_collate, self._seed, self._data_parallel.rank
        )
        self._gradients = Gradients(self._state.parameters, self._data_parallel)
        # These keys are stored in checkpoints.
        settings: dict[str, object] = {
            "global_batch_size": self._global_batch_size,
            "micro_batch_size": micro_batch_size,
            "seed": self._seed,
            "shuffle": bool(shuffle),
            "dataset size": dataset_size,
            "ranks": self._ranks.size,
            "data-parallel ranks": self._data_parallel.size,
        }
        self._fingerprint = compute_fingerprint(self._state, settings)
        self._manager = ReplicaManager(self._client, self._ranks, self._state, self._fingerprint)

        self._detector = UnregisteredStateDetector(self._state)
        self._once = OnceRunner(
            self._manager, self._gradients, self._buffer_rules, self._detector, self._seed
        )

        self._phase = _JobPhase.SETUP
        self._step: Step | None = None  # None outside the body of the loop
        self._step_state = StepState()
        self._is_stop_requested = False
        self._should_check_gradients = False  # at the next `optimizer.step()`
        self._initial_step = 1  # the first step since all replicas started together
        self._weights_digest_at_yield: str | None = None
        reseed(self._seed, "start")

    @property
    def is_leader(self) -> bool:
        """True in one process of the job. Inside `once`, true in rank 0 of the replica that runs it.

        Leadership moves to another process when the leader dies.
        """
        if self._once.is_running:
            is_leader = self._ranks.rank == 0
        else:
            is_leader = self._manager.is_leader
            if is_leader:
                self._detector.begin_leader_branch()
        return is_leader and not self._client.is_fenced

    def steps(self, total: int) -> Iterator[Step]:
        """Return an iterator over the remaining steps, which first restores the newest checkpoint.

        Only replicas that hold the final state continue past the loop.

        Args:
            total: The number of the last step, counted over all epochs and all launches.

        Raises:
            InputError: `total` is not a positive integer.
            LoopError: It was called twice, or the loop was left with `break` or `return`.
        """
        self._total = validation.require_int("total", total, 1)
        if self._phase is not _JobPhase.SETUP:
            raise LoopError("job.steps() can be called only once. Pass it the total over all epochs.")
        self._data_parallel.configure(validation.validate_unregistered_objects(self._state))
        self._phase = _JobPhase.WARMUP if self._client.assignment.is_rejoining else _JobPhase.FIRST_STEP
        return GuardedIterator(self._run_loop(), _BREAK_MESSAGE)

    def stop(self) -> None:
        """End the run successfully after the current step. Call it on every replica.

        Raises:
            LoopError: It was called outside the loop over `steps()`.
        """
        if self._step is None:
            raise LoopError("job.stop() belongs inside the loop over job.steps()")
        self._is_stop_requested = not self._is_warming_up

    def once[T](self, function: Callable[[], T]) -> T:
        """Run `function` on all ranks of one replica, or of another if that one dies or raises.

        Call it on every rank, for evaluations and exports. Afterwards the job restores the model's train
        or eval modes, its buffers and its attributes.

        Args:
            function: Takes no arguments. Its result may hold what a `state_dict` may, up to 7 MiB.

        Returns:
            The result from rank 0 of the replica that ran `function`.

        Raises:
            LoopError: It was called inside `step.batches()` or another `once`, the result is too large, or
                another replica has run `function` for longer than `once_timeout_s`.
        """
        if self._once.is_running or (self._step and self._step_state.phase is StepPhase.IN_BATCHES):
            raise LoopError("job.once() can't be called inside step.batches(), or inside another job.once()")
        scope = "start" if self._phase is _JobPhase.SETUP else "end"
        if self._step:
            scope = str(self._step.number)
        # The line identifies the call, so one that only some replicas make gets no other call's result.
        line_number = inspect.currentframe().f_back.f_lineno  # type: ignore[union-attr]
        result: T = self._once.run(
            function, f"{scope}/{line_number}", self._step, is_warmup=self._is_warming_up
        )
        return result

    # One step: `_run_steps` surrounds the user's loop body, and `step.batches()` runs `_run_batches`.

    def _run_steps(self) -> Iterator[Step]:
        manager = self._manager
        while manager.step <= self._total and self._should_continue():
            manager.capture_snapshot()  # of the previous step, if its commit decision asked for one
            manager.update_membership()  # replicas join and leave here
            self._detector.begin_step(manager.step)
            step = self._begin_step(manager.step, self._run_batches)
            yield step  # the user's loop body: `step.batches()`, then `optimizer.step()`
            self._end_step(step)
            self._detector.end_step()
            if step.number == self._initial_step:
                verify_round_trip(self._state)
            manager.report_step(step.metrics, self._once.step_results, self._once.step_duration_s)

    def _run_batches(self, step: Step) -> BatchGenerator:
        """Compute this replica's micro-batches, and commit the mean gradient with the other replicas."""
        manager = self._manager
        self._detector.begin_batches()
        manager.snapshots.start_copy()  # overlaps the computation; the vote waits for it
        if self._weight_guard.access is not WeightAccess.READ_ONLY:
            manager.snapshots.wait()  # the micro-batches may write to the weights

        transaction = self._begin_transaction(step)
        digests = self._compute_data_digests(step)
        plan = transaction.create_plan()
        indices = () if self._is_skipped(step) else plan.get_micro_batches(manager.communicator.replica_rank)
        self._loader.prefetch(step.number, indices)
        with self._context.status.enter_phase(ActivityPhase.COMPUTING):
            # Compute, all-reduce and vote. After a fault, this repeats in a new quorum until it commits.
            commit = yield from transaction.run(
                plan,
                digests,
                is_first=self._phase is _JobPhase.FIRST_STEP,
                is_last=step.number == self._total,
            )

        self._phase = _JobPhase.TRAINING
        # After step 1, a loop may clear the gradients on purpose, to skip an update.
        self._should_check_gradients = step.number == 1 and any(commit.used_mask)
        weight = None if commit.weight is None else commit.weight * self._data_parallel.size
        manager.record_commit(commit, total=self._total, sample_count=self._global_batch_size, weight=weight)
        reseed(self._seed, "update", step.number)
        return commit.loss, commit.metrics

    def _run_micro_batch(
        self, step: Step, index: int
    ) -> Generator[Any, None, Callable[[], MicroBatchMetrics]]:
        """Yield one micro-batch to the user's loop. The transaction decides which."""
        if self._is_skipped(step):
            return partial(MicroBatchMetrics, index, 0.0, True, 0.0, {})
        batch = self._load_micro_batch(step, index)
        reseed(self._seed, "compute", step.number, index, self._data_parallel.rank)
        torch.clear_autocast_cache()  # under an outer autocast, it holds casts of earlier weights
        self._manager.faults.maybe_inject("forward", self._manager.step)
        with self._detector.monitor_micro_batch():
            yield batch
        self._context.activity.micro_batch = None
        return self._step_state.end_micro_batch(index)

    # The parts of a step.

    def _should_continue(self) -> bool:
        """Return False if any rank called `stop`, or the controller asked the run to stop."""
        self._is_stop_requested = not self._ranks.all_agree("the end of a step", not self._is_stop_requested)
        return not (self._is_stop_requested or self._manager.is_stop_requested)

    def _begin_step(self, number: int, run_batches: Callable[[Step], BatchGenerator]) -> Step:
        self._step_state = StepState()
        self._step = Step(number, self._step_state, run_batches, self._backpropagate)
        self._context.activity.step = number
        self._once.begin_step()
        self._gradients.clear()
        self._state.reshard()
        self._weights_digest_at_yield = (
            self._state.compute_weights_digest() if number == self._initial_step else None
        )
        reseed(self._seed, "step", number)
        return self._step

    def _end_step(self, step: Step) -> None:
        self._step_state.require_batches_done(f"step {step.number} ended")
        self._step = None
        self._once.end_step()

    def _begin_transaction(self, step: Step) -> Transaction:
        transaction = Transaction(
            self._manager,
            self._gradients,
            self._weight_guard,
            self._micro_batch_count,
            partial(self._run_micro_batch, step),
        )
        transaction.begin(self._buffer_rules)
        if self._weights_digest_at_yield:
            self._manager.keeps_weights_unchanged = (
                self._weights_digest_at_yield == self._state.compute_weights_digest()
            )
        return transaction

    def _compute_data_digests(self, step: Step) -> dict[str, str]:
        """Return the digests of the data that the replicas compare when they vote on `step`."""
        digests = {}
        if step.number == self._initial_step and self._client.is_supervised and not self._is_skipped(step):
            # Replicas never load the same samples otherwise, so an unseeded split would go undetected.
            digests["the dataset's first batch"] = digest_batch(self._load_micro_batch(step, 0))
            self._context.activity.micro_batch = None
        return digests | self._dataset_digest.get_digests()

    def _is_skipped(self, step: Step) -> bool:
        return step.number in self._client.assignment.skip_steps

    def _load_micro_batch(self, step: Step, index: int) -> Any:
        key = (step.number, index)
        self._context.activity.micro_batch = index
        self._context.activity.get_samples = partial(self._micro_batches.get_samples, key)
        with self._context.status.enter_phase(ActivityPhase.LOADING):
            self._manager.faults.maybe_inject("load", self._manager.step)
            return self._loader.load(key)

    def _backpropagate(self, loss: Tensor, weight: float | Tensor) -> None:
        parallel.reject_unsupported_reduction(self._state.fsdp_modules)
        self._weight_guard.begin_backward()
        if self._manager.faults:
            loss.register_hook(lambda _: self._manager.faults.maybe_inject("backward", self._manager.step))
        self._gradients.backward(loss, weight)
        parallel.reject_leftover_gradients(self._state.fsdp_modules)

    def _check_optimizer_step(self, *_: object) -> None:
        """Raise `LoopError` if `optimizer.step()` is about to run without the step's gradients."""
        if self._step:
            self._step_state.require_batches_done("optimizer.step() was called")
        if not self._should_check_gradients:
            return
        self._should_check_gradients = False
        if all(parameter.grad is None for parameter in self._state.parameters.values()):
            raise LoopError(
                "the gradients were cleared before optimizer.step(), so nothing would be learned. "
                "Remove zero_grad(): the Job clears them."
            )

    # Before the first step and after the last.

    @property
    def _is_warming_up(self) -> bool:
        """True while a restarted replica replays the script, from its top to the end of step 1."""
        return self._client.assignment.is_rejoining and self._phase in (_JobPhase.SETUP, _JobPhase.WARMUP)

    def _run_loop(self) -> Iterator[Step]:
        """Obtain the training state, run the steps, and agree on the final state."""
        manager = self._manager
        assignment = self._client.assignment
        self._loader = Loader(
            self._micro_batches,
            self._worker_count,
            self._total,
            assignment.timeout_s,
            pin_memory=self._state.device.type == "cuda",
            repeat_first_loads=not self._is_warming_up,
            status=self._context.status,
        )
        self._dataset_digest = DatasetDigest(self._micro_batches.source)
        hooks = [
            hook
            for optimizer in self._state.optimizers
            for hook in register_step_pre_hook(optimizer, self._check_optimizer_step)
        ]
        self._state.record_references()
        try:
            with (
                forbid_break(_BREAK_MESSAGE),
                pin_compiled_kernels() if assignment.deterministic else nullcontext(),
            ):
                if self._is_warming_up:
                    yield from self._warm_up_and_rejoin()
                else:
                    self._start_from_checkpoint()
                    self._detector.start(manager.step, self._total)
                yield from self._run_steps()
        finally:
            for hook in hooks:
                hook.remove()
            del self._loader  # terminates its workers
            self._gradients.release()
        manager.finish(has_steps_left=manager.step <= self._total, is_ended_by_script=self._is_stop_requested)
        reseed(self._seed, "end")

    def _start_from_checkpoint(self) -> None:
        """Start together with the other replicas, from the newest snapshot if there is one."""
        if not self._client.is_supervised:
            self._manager.join()
            return
        assignment = self._client.assignment
        run_metadata = self._fingerprint | assignment.run_metadata
        run_metadata["lanes"] = "+".join(map(str, assignment.lane_groups))
        run_metadata |= resume.get_optimizer_metadata(self._state) | source_metadata
        if sample_digest := self._compute_sample_digest():
            run_metadata[resume.SAMPLES_KEY] = sample_digest
        injection_hook = partial(self._manager.faults.maybe_inject, "restore")
        loop_started = resume.resume_run(assignment, self._state, self._ranks, run_metadata, injection_hook)
        self._manager.start_from_checkpoint(loop_started)
        self._initial_step = self._manager.step
        self._is_stop_requested = loop_started.ended

    def _compute_sample_digest(self) -> str | None:
        """Return a digest of the first samples, with which a resume detects a changed dataset."""
        topic = "the start of the loop"
        if not self._micro_batches.order:  # a batch function may depend on the data rank in any way
            return self._ranks.broadcast_from_rank0(topic, self._micro_batches.digest_first_samples, str)
        digests = self._ranks.gather(topic, self._micro_batches.digest_first_samples(), str | None)
        self._data_parallel.require_one_dataset(digests)
        return digests[0]

    def _warm_up_and_rejoin(self) -> Iterator[Step]:
        """Replay step 1 alone, so that no peer waits for lazy initialization, then receive the state."""
        step = self._begin_step(1, partial(self._run_warmup_batches, self._manager.wait_for_first_step()))
        yield step
        self._end_step(step)
        self._phase = _JobPhase.FIRST_STEP
        self._detector.start(1, self._total)
        self._manager.join()

    def _run_warmup_batches(self, first_step: FirstStep, step: Step) -> BatchGenerator:
        yield from self._begin_transaction(step).run_warmup_step()
        return first_step.loss, first_step.metrics
