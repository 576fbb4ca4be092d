"""Naming and capturing all state that determines the rest of a run.

`state_tree` describes the captured form, and `state_loading` loads it back.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from everstep.checkpoint import state_loading, tensor_utils
from everstep.checkpoint.generators import GeneratorState, is_generator
from everstep.checkpoint.model_hooks import ModelHooks, strip_wrapper_names
from everstep.checkpoint.optimizers import (
    expand_optimizers,
    get_all_groups,
    get_parameters,
    require_supported_optimizer,
    split_state_dict,
)
from everstep.checkpoint.plain_values import PlainValues
from everstep.checkpoint.serialization import FlatState, UnsupportedValue, digest_value, flatten
from everstep.checkpoint.state_tree import LARGE_KEYS, MODEL_STATE_DICT, REBOUND_PATHS
from everstep.checkpoint.tensor_utils import CPU
from everstep.checkpoint.torch_internals import (
    COMPILED_MODULE_ATTRIBUTE,
    get_non_persistent_names,
    get_own_buffers,
)


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


def as_stateful(extras: Mapping[str, Any]) -> dict[str, Stateful]:
    """Wrap the plain dicts and random generators in a script's `state`, and check all other values."""
    wrapped = {name: PlainValues(extra) if type(extra) is dict else extra for name, extra in extras.items()}
    wrapped |= {name: GeneratorState(extra) for name, extra in extras.items() if is_generator(extra)}
    for name, extra in wrapped.items():
        if not (hasattr(extra, "state_dict") and hasattr(extra, "load_state_dict")):
            raise UnsupportedValue(
                f"state[{name!r}] must be a dict, or have state_dict and load_state_dict, "
                f"but its type is {type(extra).__name__}"
            )
    return wrapped


class TrainingState:
    """One rank's model, optimizers and extras, which are the objects in the script's `state` argument."""

    def __init__(self, model: nn.Module, optimizers: Sequence[Optimizer], extras: Mapping[str, Stateful]):
        model = _unwrap_ddp(model)
        self.optimizers = list(optimizers)
        self.extras = dict(extras)
        for optimizer in expand_optimizers(self.optimizers):
            require_supported_optimizer(optimizer)
        self.model_hooks = ModelHooks(model)
        self.record_references()

        # A wrapper and the module inside it have the same stripped name, and the inner module comes last.
        self.modules = {strip_wrapper_names(name): module for name, module in model.named_modules()}
        self.fsdp_modules = [module for module in model.modules() if isinstance(module, FSDPModule)]
        self.extra_state_modules = {
            name: module
            for name, module in self.modules.items()
            if type(module).get_extra_state is not nn.Module.get_extra_state
        }
        # The attributes that a forward pass has changed in a committed step, and the attributes and buffers
        # to which it has assigned a new object. The paths have the form of the keys of `get_buffers()`.
        self.attribute_paths: set[str] = set()
        self.replaced_paths: set[str] = set()

        self.reshard()
        self.parameters: dict[str, Tensor] = {
            strip_wrapper_names(name): parameter for name, parameter in model.named_parameters()
        }
        self._names_by_id = {id(parameter): name for name, parameter in self.parameters.items()}
        # An optimizer may also hold parameters that are not in the model.
        for optimizer_index, optimizer in enumerate(self.optimizers):
            for index, parameter in enumerate(get_parameters(optimizer)):
                default_name = f"optimizer {optimizer_index}, parameter {index}"
                name = self._names_by_id.setdefault(id(parameter), default_name)
                self.parameters[name] = parameter
        # The path in the state tree of each parameter in `model.state_dict()`, by its key there.
        self.parameter_keys = {
            strip_wrapper_names(key): f"['parameters'][{self._names_by_id[id(parameter)]!r}]"
            for key, parameter in model.named_parameters(remove_duplicate=False)
        }
        self._module_aliases = list(model.named_modules(remove_duplicate=False))

        tensors = (*self.parameters.values(), *self.get_buffers().values())
        gpus = {tensor.device for tensor in tensors} - {CPU}
        self.device, *other_devices = gpus or {CPU}
        if other_devices:
            raise UnsupportedValue(
                f"the model is on {self.device} and {other_devices[0]}, but a process has one GPU. "
                "Move the model to one device."
            )

    def reshard(self) -> None:
        """Free FSDP2's gathered weights. An evaluation leaves them behind, and an update would miss them."""
        for module in self.fsdp_modules:
            module.reshard()

    def require_initialized(self) -> None:
        """Raise `UnsupportedValue` if a parameter or buffer is lazy and has not been materialized."""
        for name, tensor in (self.parameters | self.get_buffers()).items():
            if nn.parameter.is_lazy(tensor):
                raise UnsupportedValue(
                    f"{name.lstrip('.')} is lazy and has no shape yet. Run one forward pass first."
                )

    def get_buffers(self) -> dict[str, Tensor]:
        """Return every buffer, persistent or not, under each "<module name>.<buffer name>" that it has."""
        return {
            f"{module_name}.{name}": buffer
            for module_name, module in self.modules.items()
            if get_own_buffers(module)  # a fast path, for models with thousands of modules
            for name, buffer in get_own_buffers(module).items()
            if buffer is not None
        }

    def get_buffer_keys(self) -> dict[str, str]:
        """Return the path in the state tree of each buffer in `model.state_dict()`, by its key there."""
        module_names = {id(module): name for name, module in self.modules.items()}
        return {
            strip_wrapper_names(f"{alias}.{name}"): f"['buffers'][{module_names[id(module)] + '.' + name!r}]"
            for alias, module in self._module_aliases
            for name, buffer in get_own_buffers(module).items()
            if buffer is not None
            and id(module) in module_names
            and name not in get_non_persistent_names(module)
        }

    def assign_buffer(self, path: str, buffer: Tensor | None) -> None:
        module_name, _, name = path.rpartition(".")
        get_own_buffers(self.modules[module_name])[name] = buffer

    def get_attributes(self) -> dict[str, Any]:
        """Return the plain module attributes that carry state from one forward pass to the next."""
        attributes = {}
        for path in sorted(self.attribute_paths):
            module_name, _, name = path.rpartition(".")
            attributes[path] = vars(self.modules[module_name]).get(name)
        return attributes

    def get_modes(self) -> bytes:
        """Return the `training` flag of each module."""
        return bytes(module.training for module in self.modules.values())

    def load_modes(self, modes: bytes) -> None:
        for module, is_training in zip(self.modules.values(), modes, strict=True):
            module.training = bool(is_training)

    def get_tree(self) -> dict[str, Any]:
        """Return the state tree. Its tensors are the live ones, not copies."""
        self.reshard()
        state_dicts = [split_state_dict(optimizer) for optimizer in self.optimizers]
        tree = {
            "parameters": self.parameters,
            "optimizer state": [large for large, _ in state_dicts],
            "optimizers": [remainder for _, remainder in state_dicts],
            "optimized": [
                [self._names_by_id[id(parameter)] for parameter in get_parameters(optimizer)]
                for optimizer in self.optimizers
            ],
            "buffers": self.get_buffers(),
            "modes": self.get_modes(),
            "trainable": self._get_trainable_flags(),
            "state": {name: extra.state_dict() for name, extra in self.extras.items()},
            "modules": {name: module.get_extra_state() for name, module in self.extra_state_modules.items()},
        }
        if self.attribute_paths:
            tree["attributes"] = self.get_attributes()
        if self.replaced_paths:
            tree["replaced"] = sorted(self.replaced_paths)
        return tree

    def describe_model(self, tree: dict[str, Any], for_export: bool) -> dict[str, Any]:
        """Return the `MODEL_STATE_DICT` entry to add to `tree`, or an empty dict if it is not needed.

        Only a model that customizes `state_dict` has the entry, and only an export or a custom loader
        reads it.
        """
        hooks = self.model_hooks
        if not (hooks.has_custom_save() and (for_export or hooks.find_custom_loaders())):
            return {}
        captured = {
            f"[{key!r}][{name!r}]": tensor
            for key in ("parameters", "buffers")
            for name, tensor in tree[key].items()
        }
        return {MODEL_STATE_DICT: hooks.describe_state_dict(captured)}

    def capture(self, for_export: bool = False) -> tuple[dict[str, Any], FlatState]:
        """Return the tree's large entries without a copy, and a CPU copy of all other entries.

        The copy from the GPU is asynchronous. Wait for a `StreamEvents` of `self.device` before reading it.
        """
        tree = self.get_tree()
        tree |= self.describe_model(tree, for_export)
        tree[REBOUND_PATHS] = self.launch_references.find_rebound_paths()
        large = {key: tree.pop(key) for key in LARGE_KEYS}
        small = flatten(tree)
        for path, tensor in small.tensors.items():
            # The caller's `StreamEvents` cover only `self.device`, so a copy from another device blocks.
            is_on_model_device = tensor.device == self.device
            small.tensors[path] = tensor.detach().to(CPU, non_blocking=is_on_model_device, copy=True)
        return large, small

    def compute_digest(self) -> str:
        """Return an exact digest of the complete state tree."""
        return digest_value(self.get_tree(), exact=True)

    def compute_weights_digest(self) -> str:
        return tensor_utils.digest_tensors(self.parameters.values())

    def compute_registered_digests(self) -> dict[str, str]:
        """Return a digest of each value that must not change while micro-batches run, by display name."""
        return {name: digest_value(value, name) for name, value in self._get_registered_values().items()}

    def compute_digests(self) -> dict[str, str]:
        """Return a digest of each value that a gradient depends on, except the weights, by display name.

        The optimizer state is omitted, because a difference in it changes the weights before it can change
        a gradient.
        """
        digests = {"the buffers": tensor_utils.digest_tensors(self.get_buffers().values())}
        if self.attribute_paths:
            digests["the modules' attributes"] = digest_value(self.get_attributes())
        flags = self.get_modes() + self._get_trainable_flags()
        digests["train/eval mode or requires_grad"] = tensor_utils.digest_tensors((), flags)
        return digests | self.compute_registered_digests()

    def record_references(self) -> None:
        """Record the script's mutable objects as training starts, so that a load can write into them.

        A load does not write into an object that the loop has since replaced, as in `values["best"] = new`,
        because that object may be a constant.
        """
        self.launch_references = state_loading.create_launch_references(self)

    def restore(self, tree_specs: Iterable[bytes], fill: Callable[[dict[str, Tensor]], None]) -> None:
        """Load a captured state. `fill` receives a destination tensor for each path, and must write them."""
        state_loading.restore_state(self, tree_specs, fill)

    def _get_trainable_flags(self) -> bytes:
        return bytes(parameter.requires_grad for parameter in self.parameters.values())

    def _get_registered_values(self) -> dict[str, Any]:
        groups = get_all_groups(self.optimizers)
        if not all(
            id(parameter) in self._names_by_id
            for optimizer in self.optimizers
            for parameter in get_parameters(optimizer)
        ):
            raise UnsupportedValue(
                "the optimizer holds a parameter that was made after the Job. Create all parameters first."
            )
        return {
            "the optimizer's settings": [{**group, "params": len(group["params"])} for group in groups],
            **{f"state[{name!r}]": extra.state_dict() for name, extra in self.extras.items()},
            **{
                f"{name}.get_extra_state()": module.get_extra_state()
                for name, module in self.extra_state_modules.items()
            },
        }


def _unwrap_ddp(model: nn.Module) -> nn.Module:
    """Return the module inside a `DistributedDataParallel`, which may be compiled, or else `model`."""
    inner = getattr(model, COMPILED_MODULE_ATTRIBUTE, model)
    return inner.module if isinstance(inner, DistributedDataParallel) else model
