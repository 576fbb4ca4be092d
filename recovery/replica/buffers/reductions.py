"""Pure functions that combine the changes which a step's micro-batches make to one buffer or attribute.

Every micro-batch starts from the same value. Its change becomes a `Partial`, and those are folded from left
to right: over each lane, each lane group, and the groups. So the result does not depend on the membership.
"""

from collections.abc import Iterable
from functools import reduce
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from everstep.recovery.replica.buffers.module_snapshot import Change, Kind, have_same_bits

DeclaredReduction = Literal["sum", "max", "min", "mean", "first"]
Reduction = Literal[
    DeclaredReduction,
    "equal",  # all micro-batches must leave the same value
    "largest",  # a cache: the value of the micro-batch with the greatest `weight`
    "moving average",  # each micro-batch multiplies the value by `weight`, and adds to it
    "cumulative average",  # each micro-batch adds `weight` samples to a mean
    "conflict",  # the changes cannot be combined
]


class Partial(NamedTuple):
    """The combined change of consecutive micro-batches."""

    reduction: Reduction
    kind: Kind
    dtype: torch.dtype
    value: Tensor
    change_count: int = 1  # the number of micro-batches that changed the value
    weight: float = 0.0
    initial: Tensor | None = None  # replaces the start of a moving average that has no value yet


Partials = dict[str, Partial]  # by path


def widen(value: Tensor) -> Tensor:
    """Convert `value` to float64 or int64."""
    return value.to(torch.float64 if value.is_floating_point() else torch.int64)


def get_comparable_start(start: Tensor | None, value: Tensor) -> Tensor:
    """Return `start` in a wide dtype, or zeros if the forward has created or resized the value."""
    return widen(start if _is_comparable(start, value) and start is not None else torch.zeros_like(value))


def _is_comparable(start: Tensor | None, value: Tensor) -> bool:
    return start is not None and start.shape == value.shape


def create_partial(
    reduction: Reduction, change: Change, start: Tensor | None, weight: float = 0.0, sample_count: int = 0
) -> Partial:
    """Return the partial of one micro-batch. A cumulative average's `start` is of `sample_count` samples."""
    value = change.value
    initial = None
    is_arithmetic = reduction not in ("first", "equal", "largest")
    if change.kind == "opaque" or (change.kind == "packed" and is_arithmetic):
        reduction = "conflict"
    elif reduction in ("sum", "mean"):
        value = widen(value) - get_comparable_start(start, value)
    elif reduction == "moving average":
        if start is None or not _is_comparable(start, value) or start.isinf().any():
            start = initial = value
        value = widen(value) - weight * widen(start)
    elif reduction == "cumulative average":
        value = (sample_count + weight) * widen(value) - sample_count * get_comparable_start(start, value)
    return Partial(reduction, change.kind, change.value.dtype, value, weight=weight, initial=initial)


def combine(earlier: Partial, later: Partial) -> Partial:
    """Return the partial of two consecutive ranges of micro-batches."""
    reduction = earlier.reduction
    combined = earlier._replace(change_count=earlier.change_count + later.change_count)
    if reduction == later.reduction == "largest" and earlier.weight != later.weight:
        return max(earlier, later, key=lambda partial: partial.weight)
    if reduction != later.reduction or earlier.value.shape != later.value.shape:
        return combined._replace(reduction="conflict")
    match reduction:
        case "sum" | "mean" | "cumulative average":
            return combined._replace(value=earlier.value + later.value, weight=earlier.weight + later.weight)
        case "moving average":
            value = later.weight * earlier.value + later.value
            return combined._replace(value=value, weight=earlier.weight * later.weight)
        case "max":
            return combined._replace(value=torch.maximum(earlier.value, later.value))
        case "min":
            return combined._replace(value=torch.minimum(earlier.value, later.value))
    return combined if have_same_bits(earlier.value, later.value) else combined._replace(reduction="conflict")


def fold(ranges: Iterable[Partials]) -> Partials:
    """Combine the partials of consecutive ranges of micro-batches, from left to right."""
    by_path: dict[str, list[Partial]] = {}
    for partials in ranges:
        for path, partial in partials.items():
            by_path.setdefault(path, []).append(partial)
    return {path: reduce(combine, partials) for path, partials in by_path.items()}


def finalize(
    total: Partial, start: Tensor | None, micro_batch_count: int, sample_count: int = 0
) -> Change | None:
    """Return the value after the step, or `None` if its micro-batches' changes cannot be combined."""
    value = total.value
    is_changed_by_all = total.change_count == micro_batch_count
    match total.reduction:
        case "conflict":
            return None
        case "equal" if not is_changed_by_all:
            return None
        case "sum":
            value = get_comparable_start(start, value) + value
        case "mean":
            value = get_comparable_start(start, value) + value.double() / micro_batch_count
            if not total.dtype.is_floating_point:
                value = value.round()
        case "moving average":
            initial = start if total.initial is None else total.initial
            value = total.weight * get_comparable_start(initial, value) + value
        case "cumulative average":
            value_sum = sample_count * get_comparable_start(start, value) + value
            value = value_sum / (sample_count + total.weight)
        case "max" | "min" if not is_changed_by_all and start is not None and _is_comparable(start, value):
            value = (torch.maximum if total.reduction == "max" else torch.minimum)(start, value)
    return Change(total.kind, value.to(total.dtype))
