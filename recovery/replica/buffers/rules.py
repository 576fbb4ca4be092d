"""Chooses the reduction of each buffer or attribute: a declared one, a built-in one, or an inferred one."""

import math
from collections.abc import Callable, Collection, Generator, Mapping
from contextlib import AbstractContextManager
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, get_args

import torch
from torch import Tensor, nn

from everstep.checkpoint.state import TrainingState
from everstep.checkpoint.tensor_utils import get_rounding_tolerance
from everstep.checkpoint.torch_internals import (
    NormBase,
    SpectralNorm,
    get_non_persistent_names,
    get_own_parameters,
)
from everstep.recovery.errors import InputError, LoopError
from everstep.recovery.replica.buffers.module_snapshot import (
    Change,
    Changes,
    ModuleSnapshot,
    MonitoredModules,
    have_same_bits,
)
from everstep.recovery.replica.buffers.probe import Probe
from everstep.recovery.replica.buffers.reductions import (
    DeclaredReduction,
    Reduction,
    get_comparable_start,
    widen,
)
from everstep.recovery.replica.rank_group import RankGroup

# A `RunMicroBatch` that takes the micro-batch's index first.
Recompute = Callable[[int, AbstractContextManager[Any]], Generator[Any, None, tuple[float, Changes]]]

_MAX_SINGLE_PROBES = 16
# A probe repeats a float32 or float64 change this often, to detect a limit before training reaches it.
_MIN_REPEAT_COUNT = 1024
_LOSS_TOLERANCE = 1e-5  # relative, for kernels that are not deterministic


def get_display_name(path: str) -> str:
    return path.removeprefix(".")


def is_quantization_module(module: nn.Module, *class_names: str) -> bool:
    """Return whether `module` has one of `class_names`. torch.ao and torchao each define those classes."""
    return any(
        base.__name__ in class_names and base.__module__.startswith(("torch.ao.", "torchao."))
        for base in type(module).__mro__
    )


def get_built_in_reduction(module: nn.Module, name: str) -> Reduction | None:
    """Return the reduction that reproduces a sequence of forwards of one of PyTorch's own modules."""
    if isinstance(module, NormBase):
        if name in ("running_mean", "running_var"):
            return "cumulative average" if module.momentum is None else "moving average"
        if name == "num_batches_tracked":
            return "sum"
    if name in ("min_val", "max_val") and is_quantization_module(
        module, "MinMaxObserver", "PerChannelMinMaxObserver"
    ):
        if hasattr(module, "averaging_constant"):
            return "moving average"
        return "min" if name == "min_val" else "max"
    if name in ("scale", "zero_point") and is_quantization_module(module, "FakeQuantize"):
        return "first"  # and then computed again from the observer
    is_spectral_hook = f"{name[:-2]}_orig" in get_own_parameters(module)
    if name.endswith(("_u", "_v")) and (isinstance(module, SpectralNorm) or is_spectral_hook):
        return "first"  # the power iteration does not depend on the data
    return None


class BufferRules:
    """The reductions that this process knows. If replicas infer different ones, the step has a conflict."""

    def __init__(self, state: TrainingState, declared: Mapping[str, DeclaredReduction] | None) -> None:
        choices = get_args(DeclaredReduction)
        declared = {} if declared is None else declared
        if not isinstance(declared, Mapping) or not all(isinstance(glob, str) for glob in declared):
            raise InputError(
                f'buffer_reductions must be a dict such as {{"*.amax": "max"}}, not {declared!r}'
            )
        for glob, reduction in declared.items():
            if reduction not in choices:
                raise InputError(
                    f"buffer_reductions[{glob!r}] is {reduction!r}. It may be {', '.join(choices)}."
                )
        self._state = state
        self._declared = dict(declared)
        self.reductions: dict[str, Reduction] = {}
        self._ignored: set[str] = set()  # attributes that carry nothing from one forward to the next
        self._monitored = MonitoredModules(state)
        self._increasing: set[str] = set()  # inferred sums that have never decreased
        for path in state.get_buffers():
            if known := self._find_reduction(path):
                self.reductions[path] = known

    def take_snapshot(self) -> ModuleSnapshot:
        return ModuleSnapshot(self._state, self._monitored, self._ignored)

    def is_ignored(self, path: str) -> bool:
        return path in self._ignored

    def classify(
        self,
        observed: Mapping[int, Callable[[], Changes]],
        snapshot: ModuleSnapshot,
        ranks: RankGroup,
        recompute: Recompute,
        micro_batch_count: int,
    ) -> Generator[Any, None, None]:
        """Find a rule for each change in `observed`, which is keyed by micro-batch. All ranks call it."""
        probed_indices: set[int] = set()
        while True:
            pending = (
                index
                for index in observed
                if index not in probed_indices and self._find_unknown(observed[index](), snapshot)
            )
            indices = ranks.gather("the buffers", min(pending, default=None), int | None)
            if all(index is None for index in indices):
                return
            index = min(index for index in indices if index is not None)
            probed_indices.add(index)
            latest = snapshot.assigned | {path: snapshot.read(path) for path in self._ignored}
            probe = Probe(self._state, snapshot, ranks, partial(recompute, index))
            yield from self._infer(observed[index](), snapshot, probe, micro_batch_count)
            snapshot.assigned = latest
            for path in self._ignored & latest.keys():  # the loop may read what its last micro-batch left
                snapshot.assign(path, latest[path])

    def _find_reduction(self, path: str) -> Reduction | None:
        for glob, reduction in self._declared.items():
            if fnmatchcase(path, glob) or fnmatchcase(get_display_name(path), glob):
                return reduction
        prefix, _, name = path.rpartition(".")
        return get_built_in_reduction(self._state.modules[prefix], name)

    def _find_unknown(self, changes: Changes, snapshot: ModuleSnapshot) -> list[str]:
        """Return the paths that need a rule, including counters that decreased and so may have wrapped."""
        return [
            path
            for path, change in changes.items()
            if (path not in self.reductions and path not in self._ignored)
            or (path in self._increasing and _has_decreased(change, snapshot.get_start(path)))
        ]

    def _infer(
        self, changes: Changes, snapshot: ModuleSnapshot, probe: Probe, micro_batch_count: int
    ) -> Generator[Any, None, None]:
        """Infer rules by running a micro-batch from the step's start values, and then from its own result."""
        unknown = self._find_unknown(changes, snapshot)
        assigned = {
            path for path in unknown if not snapshot.is_buffer(path) and changes[path].kind != "in place"
        }
        opaque = {path for path in assigned if changes[path].kind == "opaque"}
        self._ignored |= opaque
        undeclared = self._record_known_reductions(set(unknown) - assigned, micro_batch_count)
        if not probe.is_needed(undeclared or assigned):
            return

        first = yield from probe.run({}, assigned)
        objects = {path: snapshot.read(path) for path in opaque}
        second = yield from probe.run(
            {path: change for path, change in changes.items() if path not in self._ignored}, assigned
        )
        read = first.read | second.read
        for path in opaque & read:
            is_derived = isinstance(self._state.modules[_get_prefix(path)], nn.RNNBase)  # lists its weights
            if path in first.read and snapshot.read(path) is not objects[path] and not is_derived:
                raise LoopError(_describe_unsaved_attribute(path))
        results = second.changes
        stable = {
            path
            for path in changes
            if path in results and have_same_bits(results[path].value, changes[path].value)
        }
        self._ignore_local_attributes(assigned, read, opaque, stable)
        undeclared += self._record_known_reductions(assigned - self._ignored, micro_batch_count)

        idempotent = [path for path in undeclared if path in stable]
        self._require_not_summed(idempotent)
        self.reductions |= dict.fromkeys(idempotent, "equal")
        if math.isclose(first.loss, second.loss, rel_tol=_LOSS_TOLERANCE):
            self.reductions |= dict.fromkeys(self._find_caches(idempotent, changes, snapshot), "largest")
        yield from self._find_sums(
            [path for path in undeclared if path not in stable], changes, snapshot, probe
        )

    def _record_known_reductions(self, paths: set[str], micro_batch_count: int) -> list[str]:
        """Record the reductions that need no inference, and return the other paths."""
        remaining = []
        for path in sorted(paths):
            reduction = "first" if micro_batch_count == 1 else self._find_reduction(path)
            if reduction:
                self.reductions[path] = reduction
            else:
                remaining.append(path)
        return remaining

    def _find_sums(
        self, paths: list[str], changes: Changes, snapshot: ModuleSnapshot, probe: Probe
    ) -> Generator[Any, None, None]:
        """Probe all `paths` at once, and then each failure alone, because another may have affected it."""
        self.reductions |= dict.fromkeys(paths, "conflict")
        groups = [paths] if paths else []
        summed = set()
        while probe.is_needed(groups):
            group = groups.pop(0) if groups else []
            starts = {path: _extrapolate(changes[path], snapshot.get_start(path)) for path in group}
            results = (yield from probe.run(starts, set())).changes
            for path in group:
                start = snapshot.get_start(path)
                if path in results and _is_additive(start, changes[path], starts[path], results[path]):
                    summed.add(path)
                    self.reductions[path] = "sum"
                    if _has_decreased(changes[path], start):
                        self._increasing.discard(path)
                    else:
                        self._increasing.add(path)
                elif len(group) > 1 and len(groups) < _MAX_SINGLE_PROBES:
                    groups.append([path])
        self._require_not_summed(set(paths) - summed)

    def _require_not_summed(self, paths: Collection[str]) -> None:
        for path in self._increasing.intersection(paths):
            raise LoopError(
                f"the forward only added to {get_display_name(path)} so far, and now it wraps around or "
                "is limited, so the micro-batches' changes cannot be summed. Let the forward only add "
                "to it, and apply the limit after the loop over step.batches()."
            )

    def _ignore_local_attributes(
        self, assigned: set[str], read: set[str], opaque: set[str], stable: set[str]
    ) -> None:
        """Ignore attributes that are assigned before they are read, or initialized once with an object."""
        self._ignored |= assigned - read
        for path in opaque & read:
            prefix = _get_prefix(path)
            coupled = [sibling for sibling in stable - self._ignored if _get_prefix(sibling) == prefix]
            if not assigned.issuperset(coupled):
                raise LoopError(_describe_unsaved_attribute(path))
            self._ignored.update(coupled)

    def _find_caches(self, paths: list[str], changes: Changes, snapshot: ModuleSnapshot) -> set[str]:
        """Return the paths of modules that rebuild non-persistent tensors for a greater input length."""
        by_module: dict[str, list[str]] = {}
        for path in paths:
            by_module.setdefault(_get_prefix(path), []).append(path)
        candidates: set[str] = set()
        for prefix, module_paths in by_module.items():
            non_persistent_names = get_non_persistent_names(self._state.modules[prefix])
            if any(
                snapshot.is_buffer(path) and path.rpartition(".")[2] not in non_persistent_names
                for path in module_paths
            ):
                continue
            tables = [path for path in module_paths if changes[path].value.dim()]
            starts = {path: snapshot.get_start(path) for path in module_paths}
            is_resized = any(
                (start := starts[path]) is None or start.shape != changes[path].value.shape for path in tables
            )
            has_length = any(_is_length(changes[path].value) for path in module_paths)
            if is_resized or (tables and has_length):
                candidates.update(module_paths)
        return candidates


def _describe_unsaved_attribute(path: str) -> str:
    return (
        f"the forward carries state in the attribute {get_display_name(path)}, but its value cannot be "
        "saved. Set it before the loop, or keep only numbers and detached tensors in it."
    )


def get_cache_size(changes: Changes, prefix: str) -> float:
    """Return a number that grows with the input length for which a module has rebuilt its cache."""
    values = (change.value for path, change in changes.items() if _get_prefix(path) == prefix)
    return float(sum(int(value) if _is_length(value) else value.numel() for value in values))


def _is_length(value: Tensor) -> bool:
    return value.dim() == 0 and value.dtype in (torch.int32, torch.int64)


def _get_prefix(path: str) -> str:
    return path.rpartition(".")[0]


def _is_numeric(change: Change) -> bool:
    value = change.value
    return change.kind not in ("packed", "opaque") and value.dtype != torch.bool and not value.is_complex()


def _get_delta(change: Change, start: Tensor | None) -> Tensor:
    return widen(change.value) - get_comparable_start(start, change.value)


def _has_decreased(change: Change, start: Tensor | None) -> bool:
    return not _is_numeric(change) or bool((_get_delta(change, start) < 0).any())


def _extrapolate(change: Change, start: Tensor | None) -> Change:
    """Repeat a floating-point change until it is as large as the value or more, so that a decay shows."""
    if not _is_numeric(change) or not change.value.is_floating_point() or not change.value.numel():
        return change
    value = widen(change.value)
    delta = _get_delta(change, start)
    repeat_count = (value.abs().max() / delta.abs().max()).round() - 1
    if not repeat_count < math.inf:
        return change
    repeat_count = repeat_count.clamp(min=_MIN_REPEAT_COUNT if change.value.element_size() > 2 else 0)
    return change._replace(value=(value + repeat_count * delta).to(change.value.dtype))


def _is_additive(start: Tensor | None, result: Change, second_start: Change, second_result: Change) -> bool:
    """Return whether a micro-batch made the same non-zero difference to two different start values."""
    if not (_is_numeric(result) and _is_numeric(second_result)):
        return False
    if result.value.shape != second_result.value.shape or not result.value.numel():
        return False
    delta = _get_delta(result, start)
    second_delta = _get_delta(second_result, second_start.value)
    magnitude = torch.maximum(widen(result.value).abs(), widen(second_result.value).abs())
    tolerance = get_rounding_tolerance(result.value.dtype) * magnitude.max()
    return bool(delta.any() and second_delta.any() and ((delta - second_delta).abs() <= tolerance).all())
