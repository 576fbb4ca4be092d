"""Moving a learning-rate schedule whose settings have changed to the step of a checkpoint."""

import math
import warnings
from copy import deepcopy
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from everstep.checkpoint.optimizers import Group, find_nested

# The keys that PyTorch's schedulers change as they step. Every other key of their state_dict is a setting.
_PROGRESS_KEYS = frozenset(
    (
        *("last_epoch", "_step_count", "_last_lr", "_is_initial", "_get_lr_called_within_step"),
        *("T_cur", "T_i", "best", "num_bad_epochs", "cooldown_counter"),
    )
)


def find_schedulers(extra: object) -> list[LRScheduler]:
    """Return `extra` if it is a scheduler, and otherwise the schedulers that it wraps or contains."""
    return [extra] if isinstance(extra, LRScheduler) else find_nested(extra, LRScheduler)


def is_replayable(scheduler: LRScheduler) -> bool:
    return not isinstance(scheduler, ReduceLROnPlateau)  # its steps depend on past metrics


def remove_progress(state: Any) -> Any:
    """Return only the settings in `state`, the `state_dict` of one of PyTorch's schedulers."""
    if type(state) is dict:
        return {key: remove_progress(value) for key, value in state.items() if key not in _PROGRESS_KEYS}
    return list(map(remove_progress, state)) if type(state) is list else state


def get_epoch(scheduler: LRScheduler) -> int:
    """Return `last_epoch`. A `ChainedScheduler` has none, so it comes from its first nested scheduler."""
    while not hasattr(scheduler, "last_epoch") and (inner := find_nested(scheduler, LRScheduler)):
        scheduler = inner[0]
    return int(getattr(scheduler, "last_epoch", 0))


def evaluate_functions(scheduler: LRScheduler, epoch: int) -> list[float] | None:
    """Return a `LambdaLR`'s factors at `epoch`, or None for another scheduler or if a function raises.

    A function may raise because it reads a variable that the loop has not defined yet.
    """
    if not isinstance(scheduler, LambdaLR):
        return None
    try:
        return [float(function(epoch)) for function in scheduler.lr_lambdas]
    except (ArithmeticError, AttributeError, LookupError, NameError, TypeError, ValueError):
        return None


def has_new_function(scheduler: LRScheduler) -> bool:
    """Return True if a restored `LambdaLR`'s functions give other rates than those that it last computed."""
    factors = evaluate_functions(scheduler, get_epoch(scheduler))
    return factors is not None and not all(
        math.isclose(float(base) * factor, float(rate), rel_tol=1e-6)
        for base, factor, rate in zip(scheduler.base_lrs, factors, scheduler.get_last_lr(), strict=False)
    )


def assign_setting(group: Group, key: str, value: Any) -> None:
    """Set `group[key]`. A tensor is written in place, because the script or a CUDA graph may refer to it."""
    if isinstance(group.get(key), Tensor) and isinstance(value, Tensor | int | float):
        group[key].detach().copy_(group[key].new_tensor(value) if not isinstance(value, Tensor) else value)
    else:
        group[key] = deepcopy(value)


def replay_schedule(
    optimizer: Optimizer, schedulers: list[LRScheduler], groups: list[Group], states: list[Any], epoch: int
) -> None:
    """Start from `groups` and `states`, and step `schedulers` to `epoch`.

    Most schedulers compute a rate from the previous one, so only a replay gives the rate of new settings.
    """
    for group, settings in zip(optimizer.param_groups, groups, strict=True):
        for key, value in settings.items():
            assign_setting(group, key, value)
    for scheduler, state in zip(schedulers, states, strict=True):
        scheduler.load_state_dict(deepcopy(state))
    with warnings.catch_warnings(action="ignore"):  # schedulers warn that optimizer.step() was not called
        for _ in range(epoch - get_epoch(schedulers[0])):
            for scheduler in schedulers:
                scheduler.step()


def has_rates(optimizer: Optimizer, rates: list[float]) -> bool:
    """Return True if the groups have `rates`, within the error of a float32 rate computed step by step."""
    return all(
        math.isclose(float(group["lr"]), rate, rel_tol=1e-3, abs_tol=1e-6 * float(group.get("initial_lr", 0)))
        for group, rate in zip(optimizer.param_groups, rates, strict=True)
    )
