"""Support for models that customize `state_dict` or `load_state_dict` with hooks or overrides."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from everstep.checkpoint import tensor_utils
from everstep.checkpoint.serialization import UnsupportedValue, flatten
from everstep.checkpoint.torch_internals import WRAPPED_MODULE_ATTRIBUTES, get_load_hooks, get_save_hooks

# Hooks and overrides from these packages are ignored, because they only undo their own wrapping or convert
# older layouts.
_IGNORED_FOR_SAVE = "torch.distributed."
_IGNORED_FOR_LOAD = "torch."


def strip_wrapper_names(name: str) -> str:
    """Remove the components that activation checkpointing and `torch.compile` add to a dotted `name`.

    A resumed script may add or remove those wrappers, so stored names must not depend on them.
    """
    return ".".join(
        component for component in name.split(".") if component and component not in WRAPPED_MODULE_ATTRIBUTES
    )


class ModelHooks:
    """Runs the hooks and overrides of a model that has them. For any other model it does nothing."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._modules = dict(model.named_modules())
        self._overrides_save = any(
            _is_overridden(module, ("state_dict", "_save_to_state_dict"), _IGNORED_FOR_SAVE)
            for module in self._modules.values()
        )

    def has_custom_save(self) -> bool:
        return self._overrides_save or any(
            _has_custom_function(get_save_hooks(module), _IGNORED_FOR_SAVE)
            for module in self._modules.values()
            if get_save_hooks(module)
        )

    def find_custom_loaders(self) -> tuple[str, ...]:
        """Return the key prefix of each module that customizes `load_state_dict`."""
        return tuple(
            f"{strip_wrapper_names(name)}.".lstrip(".")
            for name, module in self._modules.items()
            if _is_overridden(module, ("_load_from_state_dict",), _IGNORED_FOR_LOAD)
            or (module is self._model and _is_overridden(module, ("load_state_dict",), _IGNORED_FOR_LOAD))
            or _has_custom_function(get_load_hooks(module), _IGNORED_FOR_LOAD)
        )

    def describe_state_dict(self, captured: Mapping[str, Tensor]) -> dict[str, Any]:
        """Describe `model.state_dict()` without repeating the tensors in `captured`, which is keyed by path.

        In the result, "paths" maps keys to paths in `captured`, "values" holds all other values, and "errors"
        has a message for each value that can't be serialized.
        """
        paths = {tensor_utils.get_memory_key(tensor): path for path, tensor in captured.items()}
        description: dict[str, Any] = {"paths": {}, "values": {}, "errors": []}
        for wrapped_key, value in self._model.state_dict().items():
            key = strip_wrapper_names(wrapped_key)
            try:
                flatten(value, f"model.state_dict()[{key!r}]")
            except UnsupportedValue as error:
                description["errors"].append(str(error))
                continue
            if isinstance(value, Tensor) and (path := paths.get(tensor_utils.get_memory_key(value))):
                description["paths"][key] = path
            else:
                description["values"][key] = value
        return description

    def run_custom_loaders(self, description: Mapping[str, Any] | None) -> None:
        """Call `model.load_state_dict` for the modules that customize it. Their weights must be loaded
        already.
        """
        prefixes = self.find_custom_loaders()
        if not prefixes:
            return
        values = dict(description["values"]) if description else {}
        state_dict = self._model.state_dict()
        for key in list(state_dict):
            state_dict[key] = values.pop(strip_wrapper_names(key), state_dict[key])
        state_dict.update(values)
        for key in [key for key in state_dict if not strip_wrapper_names(key).startswith(prefixes)]:
            del state_dict[key]
        if _is_overridden(self._model, ("load_state_dict",), _IGNORED_FOR_LOAD):  # it may not accept `strict`
            self._model.load_state_dict(state_dict)
        else:
            self._model.load_state_dict(state_dict, strict=False)


def _is_overridden(module: nn.Module, method_names: Iterable[str], ignored_package: str) -> bool:
    methods = [vars(module).get(name) or getattr(type(module), name) for name in method_names]
    overrides = [method for method in methods if getattr(method, "__module__", "") != nn.Module.__module__]
    return _has_custom_function(overrides, ignored_package)


def _has_custom_function(functions: Iterable[Any], ignored_package: str) -> bool:
    hooks = (getattr(function, "hook", function) for function in functions)
    return any(
        not (getattr(hook, "func", hook).__module__ or "").startswith(ignored_package) for hook in hooks
    )
