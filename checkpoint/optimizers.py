"""Saving and loading an optimizer, or a wrapper or container of optimizers, through its own methods."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from everstep.checkpoint.serialization import UnsupportedValue
from everstep.checkpoint.torch_internals import supports_hooks, tree_leaves, tree_map_only

Group = dict[str, Any]

_STATELESS = "everstep.stateless"  # a stored key: the indices of nested optimizers that had no state


def find_nested[T](owner: object, nested_type: type[T]) -> list[T]:
    """Return the instances of `nested_type` that are attributes of `owner`, or in a container attribute.

    The search of a list, tuple or dict stops at its first item of another type.
    """
    instances: dict[int, T] = {}
    for attribute in getattr(owner, "__dict__", {}).values():
        values: Iterable[Any]
        if type(attribute) is dict:
            values = attribute.values()
        else:
            values = attribute if type(attribute) in (list, tuple) else [attribute]
        for value in values:
            if not isinstance(value, nested_type):
                break
            instances[id(value)] = value
    return list(instances.values())


def expand_optimizers(optimizers: list[Optimizer]) -> list[Optimizer]:
    """Return `optimizers`, followed by all optimizers that they wrap or contain, recursively."""
    expanded = list(optimizers)
    for optimizer in expanded:
        expanded += [inner for inner in find_nested(optimizer, Optimizer) if inner not in expanded]
    return expanded


def get_all_groups(optimizers: list[Optimizer]) -> list[Group]:
    """Return the parameter groups of `optimizers` and of their nested optimizers, without duplicates."""
    groups = (
        group
        for optimizer in expand_optimizers(optimizers)
        for group in getattr(optimizer, "param_groups", ())
    )
    return list({id(group): group for group in groups}.values())


def get_parameters(optimizer: Optimizer) -> list[Tensor]:
    groups = getattr(optimizer, "param_groups", None) or get_all_groups([optimizer])
    return [parameter for group in groups for parameter in group["params"]]


def register_step_pre_hook(optimizer: Optimizer, hook: Callable[..., None]) -> list[RemovableHandle]:
    """Register `hook` on `optimizer`, or on its nested optimizers if it skips `Optimizer.__init__`."""
    if supports_hooks(optimizer):
        return [optimizer.register_step_pre_hook(hook)]
    inner_optimizers = find_nested(optimizer, Optimizer)
    return [handle for inner in inner_optimizers for handle in register_step_pre_hook(inner, hook)]


def require_supported_optimizer(optimizer: Optimizer) -> None:
    if any(base.__name__ == "ZeroRedundancyOptimizer" for base in type(optimizer).__mro__):
        raise UnsupportedValue(
            "ZeroRedundancyOptimizer is not supported, because its state_dict() needs the state of all "
            "ranks on one. To shard optimizer state, use fully_shard() with an ordinary optimizer."
        )


def split_state_dict(optimizer: Optimizer) -> tuple[Any, dict[str, Any]]:
    """Split `optimizer.state_dict()` into its large per-parameter state and the remainder.

    If the `state_dict` does not have PyTorch's layout, all of it is the large part. Some containers of
    optimizers create missing state in `state_dict()` by taking a step. That state is cleared again, here and
    in `load_optimizer`.
    """
    optimizers = expand_optimizers([optimizer])
    stateless = [
        index for index, inner in enumerate(optimizers) if index > 0 and not getattr(inner, "state", True)
    ]
    large = optimizer.state_dict()
    remainder = {}
    if "state" in large and "param_groups" in large:
        remainder = large.copy()
        large = remainder.pop("state")
    initialized = [index for index in stateless if optimizers[index].state]
    if initialized:
        remainder[_STATELESS] = initialized
    for index in initialized:
        optimizers[index].state.clear()
    return large, remainder


def load_optimizer(
    optimizer: Optimizer, large: Any, remainder: dict[str, Any], parameters: list[Tensor], needs_move: bool
) -> None:
    """Invert `split_state_dict`. `needs_move` is true if the state was saved on another type of device."""
    state_dict = large
    if "param_groups" in remainder:
        _regroup_parameters(optimizer, remainder["param_groups"], parameters)
        state_dict = {key: value for key, value in remainder.items() if key != _STATELESS} | {"state": large}
    with preserve_loaded_state(optimizer, large, needs_move):
        optimizer.load_state_dict(state_dict)
    for index in remainder.get(_STATELESS, ()):
        expand_optimizers([optimizer])[index].state.clear()


@contextmanager
def preserve_loaded_state(optimizer: Optimizer, state: Any, needs_move: bool = False) -> Iterator[None]:
    """Make `optimizer.load_state_dict` adopt the tensors of `state`, without a cast or a deep copy."""
    with ExitStack() as stack:
        for inner in expand_optimizers([optimizer]):
            if supports_hooks(inner):
                hook = partial(_key_state_by_parameter, needs_move=needs_move)
                stack.enter_context(inner.register_load_state_dict_pre_hook(hook))
                if "differentiable" not in inner.defaults:  # a load adds it, and new groups would inherit it
                    stack.callback(inner.defaults.pop, "differentiable", None)
        stack.enter_context(_SkipDeepCopy(state))
        yield


def move_state_entry(value: Any, key: object, parameter: Tensor, group: Group) -> Any:
    """Move one entry of a parameter's state to the device on which PyTorch's optimizers expect it."""
    if key == "step" and not (group.get("fused") or group.get("capturable")):
        return value
    return tree_map_only(Tensor, lambda tensor: tensor.to(parameter.device), value)


class _SkipDeepCopy(TorchFunctionMode):
    """Makes `deepcopy` return the tensors of `state` unchanged. A copy would double their memory."""

    def __init__(self, state: Any) -> None:
        super().__init__()
        self._tensor_ids = {id(leaf) for leaf in tree_leaves(state) if isinstance(leaf, Tensor)}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__deepcopy__ and id(args[0]) in self._tensor_ids:
            return args[0]
        return function(*args, **(kwargs or {}))


def _key_state_by_parameter(
    optimizer: Optimizer, state_dict: dict[str, Any], needs_move: bool
) -> dict[str, Any]:
    """A `load_state_dict` pre-hook that keys the state by parameter instead of by index.

    `Optimizer.load_state_dict` casts entries that are keyed by an index to the parameter's dtype, which would
    round the fp32 state of bf16 weights. It adopts all other entries unchanged.
    """
    owners = {
        index: (parameter, saved_group)
        for saved_group, group in zip(state_dict["param_groups"], optimizer.param_groups, strict=False)
        for index, parameter in zip(saved_group["params"], group["params"], strict=False)
    }
    state = {}
    for index, entry in state_dict["state"].items():
        if needs_move and index in owners and isinstance(entry, dict):
            entry = {key: move_state_entry(value, key, *owners[index]) for key, value in entry.items()}
        state[owners[index][0] if index in owners else index] = entry
    return {**state_dict, "state": state}


def _regroup_parameters(optimizer: Optimizer, saved_groups: list[Group], parameters: list[Tensor]) -> None:
    """Give `optimizer` the saved groups and members, because the loop may have added some before the save."""
    indices = [index for group in saved_groups for index in group["params"]]
    groups = getattr(optimizer, "param_groups", None)
    is_unchanged = list(map(id, get_parameters(optimizer))) == list(map(id, parameters))
    if groups is None or (is_unchanged and find_nested(optimizer, Optimizer)):
        return
    by_index = dict(zip(indices, parameters, strict=True))
    groups[:] = [
        groups[index] if index < len(groups) else dict(saved) for index, saved in enumerate(saved_groups)
    ]
    for group, saved in zip(groups, saved_groups, strict=True):
        members = [by_index[index] for index in saved["params"]]
        if list(map(id, group["params"])) != list(map(id, members)):
            group["params"] = members
