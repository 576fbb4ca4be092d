"""One step's update of the buffers and attributes that its forwards change."""

from collections.abc import Callable, Generator, Iterable, Mapping
from itertools import groupby
from typing import Any

import torch

from everstep.checkpoint.serialization import pack, unpack
from everstep.checkpoint.state import TrainingState
from everstep.recovery.errors import LoopError
from everstep.recovery.replica.buffers.module_snapshot import Change, Changes
from everstep.recovery.replica.buffers.reductions import Partial, Partials, create_partial, finalize, fold
from everstep.recovery.replica.buffers.rules import (
    BufferRules,
    Recompute,
    get_cache_size,
    get_display_name,
    is_quantization_module,
)
from everstep.recovery.replica.communicator import Communicator
from everstep.recovery.replica.plan import PartialSum, Plan
from everstep.recovery.replica.rank_group import RankGroup
from everstep.recovery.replica.tree_reduce import tree_reduce

_MAX_LISTED_PATHS = 5


class BufferUpdate:
    """Records each micro-batch's changes, and combines them with those of this rank in other replicas."""

    def __init__(self, state: TrainingState, rules: BufferRules, micro_batch_count: int) -> None:
        self._state = state
        self._rules = rules
        self._micro_batch_count = micro_batch_count
        self._snapshot = rules.take_snapshot()
        self._observed: dict[int, Callable[[], Changes]] = {}

    def end_micro_batch(self, index: int) -> Callable[[], Changes]:
        """Roll the modules back, and return the function that gives what the micro-batch changed."""
        reductions = self._rules.reductions
        skipped = {path for path, reduction in reductions.items() if reduction == "first"} if index else ()
        get_changes = self._snapshot.capture(reductions, skipped)
        self._observed.setdefault(index, get_changes)
        return get_changes

    def classify(self, ranks: RankGroup, recompute: Recompute) -> Generator[Any, None, None]:
        """Find the reduction of each change so far. A change with no rule causes extra forwards."""
        if paths := self._snapshot.find_unseen_writes():
            raise LoopError(
                f"the forward writes to {get_display_name(paths[0])} through .data or a custom kernel. "
                "Name it in Job(..., buffer_reductions=...), or use an ordinary in-place operation."
            )
        yield from self._rules.classify(
            self._observed, self._snapshot, ranks, recompute, self._micro_batch_count
        )

    def prepare_all_reduce(self, communicator: Communicator, plan: Plan) -> Callable[[], Partials] | None:
        """Return a task for the communicator's thread that combines the changes of all replicas.

        A model with no buffers or carried attributes skips this after the communicator's first commit. If it
        has a change nevertheless, this returns `None`, and the step needs a new communicator.
        """
        local: dict[int, Partials] = {}  # by the first micro-batch of each of this replica's partial sums
        for partial_sum in plan.partial_sums:
            if partial_sum.replica_rank == communicator.replica_rank:
                partials = fold(map(self._create_partials, partial_sum.micro_batches))
                if partials:
                    local[partial_sum.micro_batches.start] = partials
        if communicator.size > 1 and communicator.has_committed and not self._snapshot.has_state:
            return None if local else dict  # `dict` is a task that returns no changes

        def merge(values: list[dict[int, Partials]], is_final: bool) -> dict[int, Partials]:
            by_start_index = {start: partials for value in values for start, partials in value.items()}
            if not by_start_index:
                return {}
            if is_final:
                return {0: _fold_in_order(by_start_index, plan.partial_sums)}
            row_index, _ = plan.layout.find_position(communicator.replica_rank)
            return _fold_groups_of_row(by_start_index, plan, set(plan.layout.rows[row_index]))

        return lambda: tree_reduce(communicator, local, merge, _pack, _unpack).get(0, {})

    def apply(self, total: Partials) -> None:
        """Write the step's result to the modules. Raises `LoopError` if a change has no reduction."""
        results = {
            path: finalize(
                partial, self._snapshot.get_start(path), self._micro_batch_count, self._get_sample_count(path)
            )
            for path, partial in total.items()
        }
        changes = {path: change for path, change in results.items() if change is not None}
        if conflicts := sorted(results.keys() - changes.keys()):
            raise LoopError(_describe_conflicts(conflicts))
        for path, change in changes.items():
            self._snapshot.write(path, change)
            if not self._snapshot.is_buffer(path):
                self._state.attribute_paths.add(path)
            if change.kind != "in place":
                self._state.replaced_paths.add(path)
        if self._micro_batch_count > 1:
            self._recompute_quantization_parameters(changes)

    def apply_micro_batch(self, index: int) -> None:
        """Apply one micro-batch's changes, so that a warm-up step keeps what a forward creates."""
        for path, change in self._observed[index]().items():
            if not self._rules.is_ignored(path) and change.kind != "opaque":
                self._snapshot.write(path, change)

    def _create_partials(self, index: int) -> Partials:
        changes = self._observed[index]()
        partials = {}
        for path, change in changes.items():
            if self._rules.is_ignored(path):
                continue
            reduction = self._rules.reductions[path] if self._micro_batch_count > 1 else "first"
            if reduction == "first" and index:
                continue
            prefix = path.rpartition(".")[0]
            weight = 0.0
            if reduction == "largest":
                weight = get_cache_size(changes, prefix)
            elif reduction in ("moving average", "cumulative average"):
                # Only batch normalization counts its calls. Any other module is assumed to run once.
                counter = changes.get(f"{prefix}.num_batches_tracked")
                weight = int(counter.value) - self._get_sample_count(path) if counter else 1
                if reduction == "moving average":
                    module: Any = self._state.modules[prefix]
                    momentum = module.momentum if hasattr(module, "momentum") else module.averaging_constant
                    weight = (1 - momentum) ** weight
            start = self._snapshot.get_start(path)
            partials[path] = create_partial(reduction, change, start, weight, self._get_sample_count(path))
        return partials

    def _get_sample_count(self, path: str) -> int:
        """Return how many batches the running statistics of the module of `path` have seen."""
        prefix, _, name = path.rpartition(".")
        if not name.startswith("running_"):
            return 0
        start = self._snapshot.get_start(f"{prefix}.num_batches_tracked")
        return 0 if start is None or start.dim() else int(start)

    def _recompute_quantization_parameters(self, changes: Changes) -> None:
        observers = {path.rpartition(".")[0] for path in changes if path.endswith((".min_val", ".max_val"))}
        for prefix in (name.rpartition(".")[0] for name in observers):
            module: Any = self._state.modules[prefix]
            if is_quantization_module(module, "FakeQuantize"):
                values = zip(("scale", "zero_point"), module.calculate_qparams(), strict=True)
                for name, value in values:
                    dtype: torch.dtype = getattr(module, name).dtype
                    self._snapshot.write(f"{prefix}.{name}", Change("in place", value.to(dtype)))


def _fold_in_order(by_start_index: Mapping[int, Partials], partial_sums: Iterable[PartialSum]) -> Partials:
    """Fold the changes within each lane, then within each lane group, and then across the groups."""
    return fold(
        fold(
            fold(by_start_index.get(partial_sum.micro_batches.start, {}) for partial_sum in lane_sums)
            for _, lane_sums in groupby(group_sums, lambda partial_sum: partial_sum.lane)
        )
        for _, group_sums in groupby(partial_sums, lambda partial_sum: partial_sum.group)
    )


def _fold_groups_of_row(
    by_start_index: dict[int, Partials], plan: Plan, row: set[int]
) -> dict[int, Partials]:
    """Replace the entries of each lane group that `row` has computed entirely with one, at its start."""
    for _, group_sums in groupby(plan.partial_sums, lambda partial_sum: partial_sum.group):
        partial_sums = list(group_sums)
        if all(partial_sum.replica_rank in row for partial_sum in partial_sums):
            total = _fold_in_order(by_start_index, partial_sums)
            for partial_sum in partial_sums:
                by_start_index.pop(partial_sum.micro_batches.start, None)
            by_start_index[partial_sums[0].micro_batches.start] = total
    return by_start_index


def _describe_conflicts(paths: list[str]) -> str:
    names = ", ".join(map(get_display_name, paths[:_MAX_LISTED_PATHS]))
    if len(paths) > _MAX_LISTED_PATHS:
        names += f" and {len(paths) - _MAX_LISTED_PATHS} more"
    return (
        f"the micro-batches of this step change {names} in different ways, or by more than an addition. "
        f'Say how the changes combine, as in Job(..., buffer_reductions={{"*.{paths[0].rpartition(".")[2]}": '
        "...}), with sum, max, min, mean or first. All but first need numbers of one shape."
    )


def _pack(by_start_index: Mapping[int, Partials]) -> bytes:
    plain = {
        start: {path: tuple(partial) for path, partial in partials.items()}
        for start, partials in by_start_index.items()
    }
    return pack(plain, "the model's buffers") if plain else b""


def _unpack(message: bytes) -> dict[int, Partials]:
    plain = unpack(message) if message else {}
    return {
        start: {path: Partial(*partial) for path, partial in partials.items()}
        for start, partials in plain.items()
    }
