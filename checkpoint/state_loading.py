"""Loading a state tree into a `TrainingState`, so that the script's references stay valid.

A script may hold a reference to a list, dict or tensor that a `load_state_dict` replaces, such as
`optimizer.param_groups[0]`. So a load records those objects, calls each `load_state_dict`, and then copies
the loaded values back into the recorded objects. See `references`.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from everstep.checkpoint import tensor_utils
from everstep.checkpoint.allocation import TensorFactory
from everstep.checkpoint.format import CheckpointError
from everstep.checkpoint.optimizers import expand_optimizers, load_optimizer, preserve_loaded_state
from everstep.checkpoint.plain_values import PlainValues
from everstep.checkpoint.references import References
from everstep.checkpoint.serialization import TensorSpec, flatten, unflatten_parts
from everstep.checkpoint.state_tree import MODEL_STATE_DICT, REBOUND_PATHS, is_large_path
from everstep.checkpoint.torch_internals import get_own_buffers

if TYPE_CHECKING:
    from everstep.checkpoint.state import TrainingState


def create_launch_references(state: "TrainingState") -> References:
    """Record the mutable objects in the optimizers' groups and in the script's `state`."""
    roots: dict[str, tuple[dict[Any, Any], list[Any] | None]] = {}
    for index, optimizer in enumerate(expand_optimizers(state.optimizers)):
        for group_index, group in enumerate(vars(optimizer).get("param_groups", ())):
            keys = [key for key in group if key not in ("params", "param_names")]
            roots[f"optimizer {index}['param_groups'][{group_index}]"] = group, keys
    for name, extra in state.extras.items():
        if isinstance(extra, PlainValues):
            roots[f"state[{name!r}]"] = extra.values, None
        elif not isinstance(extra, nn.Module | Optimizer):
            state_dict = extra.state_dict()
            if isinstance(state_dict, dict):
                attributes = getattr(extra, "__dict__", {})
                roots[f"state[{name!r}]"] = attributes, [key for key in attributes if key in state_dict]
    return References(roots)


def restore_state(
    state: "TrainingState", tree_specs: Iterable[bytes], fill: Callable[[dict[str, Tensor]], None]
) -> None:
    """Choose a destination for each tensor in `tree_specs`, have `fill` write them, and load the tree."""
    live = flatten(state.get_tree())
    factory = TensorFactory(live)
    writable = select_writable_tensors(state, live.tensors)
    targets: dict[str, Tensor] = {}

    def provide_tensor(path: str, spec: TensorSpec) -> Tensor:
        target = writable.get(path)
        if target is None or TensorSpec.of(target) != spec or not tensor_utils.is_dense(target):
            target = factory.distribute_shard(path, spec, spec.allocate(state.device))
        targets[path] = target
        return target

    tree = unflatten_parts(tree_specs, provide_tensor, factory.assemble_subclass)
    fill(targets)
    load_tree(state, tree)


def select_writable_tensors(state: "TrainingState", tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the `tensors` that a restore may write in place, by path.

    These are the parameters, the optimizer state, and the weights of modules in the script's `state`, such
    as an EMA model. Any other tensor may share its memory with an unrelated object.
    """
    models = [extra for extra in state.extras.values() if isinstance(extra, nn.Module)]
    storage_ids = {
        id(part.untyped_storage())
        for model in models
        for parameter in model.parameters()
        for part in tensor_utils.get_plain_tensors(parameter)
    }
    return {
        path: tensor
        for path, tensor in tensors.items()
        if is_large_path(path)
        or (storage_ids and id(tensor_utils.get_local_shard(tensor).untyped_storage()) in storage_ids)
    }


@torch.no_grad()
def load_tree(state: "TrainingState", tree: dict[str, Any], *, is_round_trip: bool = False) -> None:
    """Give each object its part of `tree`, and keep the script's references valid.

    If `is_round_trip` is true, `tree` holds the current values, so every existing object can be kept.
    """
    launch_references = state.launch_references
    rebound_paths = launch_references.find_rebound_paths() if is_round_trip else tree.get(REBOUND_PATHS, [])
    launch_references.discard_paths(rebound_paths)
    retained_paths = launch_references.get_paths()
    references = References({name: (root, None) for name, root in _get_reference_roots(state).items()})

    _load_parameters(state, tree)
    _load_forward_state(state, tree)
    _load_buffers(state, tree)
    _load_modules(state, tree)
    _load_extras(state, tree)
    _load_optimizers(state, tree)  # last, because loading a scheduler may write a learning rate

    references.relink_objects(
        lambda path: is_round_trip or path in retained_paths or _is_optimizer_structure(path),
        [*state.parameters.values(), *state.get_buffers().values()],
    )
    launch_references.refresh_objects()


def _get_reference_roots(state: "TrainingState") -> dict[str, dict[Any, Any]]:
    """Return the dicts through which a load reaches the objects that it may replace."""
    optimizers = expand_optimizers(state.optimizers)
    optimizers += [
        extra for extra in state.extras.values() if isinstance(extra, Optimizer) and extra not in optimizers
    ]
    roots = {
        f"optimizer {index}": vars(optimizer) for index, optimizer in enumerate(expand_optimizers(optimizers))
    }
    roots |= {f"module {name}": vars(module) for name, module in state.extra_state_modules.items()}
    for name, extra in state.extras.items():
        if not isinstance(extra, Optimizer):
            is_plain = isinstance(extra, PlainValues)
            roots[f"state[{name!r}]"] = extra.state_dict() if is_plain else getattr(extra, "__dict__", {})
    return roots


def _load_parameters(state: "TrainingState", tree: dict[str, Any]) -> None:
    for (name, parameter), is_trainable in zip(state.parameters.items(), tree["trainable"], strict=True):
        if tree["parameters"][name] is not parameter:
            tensor_utils.copy_tensor(parameter, tree["parameters"][name])
        parameter.requires_grad_(bool(is_trainable))


def _load_forward_state(state: "TrainingState", tree: dict[str, Any]) -> None:
    """Load the module attributes that a forward pass changes, and the buffers that it replaces.

    A replaced tensor is assigned instead of copied, because the initial tensor may have aliases.
    """
    state.replaced_paths = set(tree.get("replaced", ()))
    for path in state.replaced_paths & tree["buffers"].keys():
        state.assign_buffer(path, tree["buffers"][path])
    state.attribute_paths = set()
    for path, value in tree.get("attributes", {}).items():
        module_name, _, name = path.rpartition(".")
        if module_name not in state.modules:
            continue
        state.attribute_paths.add(path)
        namespace = vars(state.modules[module_name])
        if path not in state.replaced_paths and _has_same_spec(namespace.get(name), value):
            tensor_utils.copy_tensor(namespace[name], value)
        else:
            namespace[name] = value


def _load_buffers(state: "TrainingState", tree: dict[str, Any]) -> None:
    live_buffers = state.get_buffers()
    for path in live_buffers.keys() - tree["buffers"].keys():
        state.assign_buffer(path, None)
    for path, buffer in tree["buffers"].items():
        if buffer is not live_buffers.get(path):
            _load_buffer(state, path, buffer)


def _load_buffer(state: "TrainingState", path: str, value: Tensor) -> None:
    """Copy `value` in place if the specs match, so that modules that share the buffer keep sharing it."""
    module_name, _, name = path.rpartition(".")
    buffer = get_own_buffers(state.modules[module_name]).get(name)
    if buffer is not None and _has_same_spec(buffer, value):
        tensor_utils.copy_tensor(buffer, value)
    else:
        state.assign_buffer(path, value)


def _load_modules(state: "TrainingState", tree: dict[str, Any]) -> None:
    """Load the modules' train/eval modes and extra state, and run their `load_state_dict` hooks."""
    # A resumed script may have added a module that has no parameters, so the checkpoint may lack one.
    if len(tree["modes"]) == len(state.modules):
        state.load_modes(tree["modes"])
    for name, module in state.extra_state_modules.items():
        if name in tree["modules"]:
            with _convert_script_error(f"{name}.set_extra_state()"):
                module.set_extra_state(tree["modules"][name])
    with _convert_script_error("model.load_state_dict()"):
        state.model_hooks.run_custom_loaders(tree.get(MODEL_STATE_DICT))


def _load_extras(state: "TrainingState", tree: dict[str, Any]) -> None:
    for name, extra in state.extras.items():
        if name not in tree["state"]:
            continue  # the checkpoint was saved before the script registered this object
        saved = tree["state"][name]
        with (
            _convert_script_error(f"state[{name!r}].load_state_dict()"),
            preserve_loaded_state(extra, saved.get("state"))
            if isinstance(extra, Optimizer)
            else nullcontext(),
        ):
            extra.load_state_dict(saved)


def _load_optimizers(state: "TrainingState", tree: dict[str, Any]) -> None:
    parts = zip(tree["optimizer state"], tree["optimizers"], tree["optimized"], strict=True)
    for optimizer, (large, remainder, names) in zip(state.optimizers, parts, strict=True):
        parameters = [state.parameters[name] for name in names]
        needs_move = any(tree["parameters"][name].device != state.parameters[name].device for name in names)
        with _convert_script_error(f"{type(optimizer).__name__}.load_state_dict()"):
            load_optimizer(optimizer, large, remainder, parameters, needs_move)


@contextmanager
def _convert_script_error(call: str) -> Iterator[None]:
    """Convert an error in the script's method `call` to `CheckpointError`, which causes no restart.

    A restart would only repeat such an error. Device and communication errors are faults, and propagate.
    """
    try:
        yield
    except (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        if isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError | torch.distributed.DistError):
            raise
        raise CheckpointError(f"{call} rejected the saved state: {type(error).__name__}: {error}") from error


def _has_same_spec(first: object, second: object) -> bool:
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return False
    return TensorSpec.of(first).without_device == TensorSpec.of(second).without_device


def _is_optimizer_structure(path: str) -> bool:
    """Return True if `path` is in an optimizer's `state`, or is its `param_groups` or one group."""
    return re.fullmatch(r"optimizer \d+(\['state'\].*|\['param_groups'\](\[\d+\])?)", path) is not None
