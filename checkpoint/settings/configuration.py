"""Distinguishing the settings that a script configures from the state that its loop changes.

A restore first loads everything that was saved. Then each setting that differs between this launch and the
checkpoint's `SettingsRecord` takes effect, or the resume is rejected with an error that names the setting.
The names of settings are stored in the record, so their wording must not change.
"""

import re
from collections.abc import Collection
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from everstep.checkpoint import tensor_utils
from everstep.checkpoint.collectives import ObjectCollectives
from everstep.checkpoint.format import Header
from everstep.checkpoint.optimizers import expand_optimizers, find_nested
from everstep.checkpoint.plain_values import PlainValues
from everstep.checkpoint.serialization import flatten, unflatten
from everstep.checkpoint.settings.optimizer_settings import Changes, OptimizerSettings, reject_change
from everstep.checkpoint.settings.record import SETTINGS_KEY, SettingsRecord, encode_setting
from everstep.checkpoint.settings.schedules import find_schedulers, get_epoch
from everstep.checkpoint.state import TrainingState
from everstep.checkpoint.tensor_utils import CPU
from everstep.checkpoint.torch_internals import get_non_persistent_names

# A script may generate these values at each launch, and registers them to get the saved values back.
_NOT_A_SETTING = re.compile(r"seed|rng|random|time(stamp)?$|^started|_at$", re.IGNORECASE)


def has_started_training(state: TrainingState) -> bool:
    """Return True if the state of an optimizer or a scheduler shows that it has taken a step."""
    schedulers = [scheduler for extra in state.extras.values() for scheduler in find_schedulers(extra)]
    return any(get_epoch(scheduler) > 0 for scheduler in schedulers) or any(
        isinstance(entry, dict) and entry and entry.get("step", 1)
        for optimizer in expand_optimizers(state.optimizers)
        for entry in getattr(optimizer, "state", {}).values()
    )


class Configuration:
    """The script's settings at the start of training. Construct it on all ranks, before any restore."""

    def __init__(self, state: TrainingState, collectives: ObjectCollectives, launch_id: str) -> None:
        self._state = state
        self._optimizers = _collect_optimizer_settings(state)
        self._trainable = {name: parameter.requires_grad for name, parameter in state.parameters.items()}
        self._modes = {name: module.training for name, module in state.modules.items()}
        self._buffers = {
            path: buffer for path, buffer in state.get_buffers().items() if not nn.parameter.is_lazy(buffer)
        }
        self._buffer_values: dict[str, Tensor] = {}
        self._numbers = {name: _get_numbers(extra) for name, extra in state.extras.items()}
        self._plain_values = {
            name: dict(extra.values) for name, extra in state.extras.items() if isinstance(extra, PlainValues)
        }
        self.record = SettingsRecord.gather(launch_id, self._collect_settings(), collectives)

    def prepare_restore(self, header: Header) -> None:
        """Save the initial values that `apply_changes` needs, before the restore overwrites them."""
        recorded = _get_record(header)
        if recorded is None or recorded.launch_id != self.record.launch_id:
            for optimizer in self._optimizers:
                optimizer.probe_functions(header.step)
        changes = self._find_changes(recorded)
        for path, buffer in self._buffers.items():
            if path not in self._buffer_values and not changes.keys().isdisjoint(_get_buffer_names(path)):
                self._buffer_values[path] = tensor_utils.to_local(buffer).to(CPU, copy=True)

    def apply_changes(self, header: Header, changed_group_keys: Collection[str] = ()) -> list[str]:
        """After the restore, apply the settings that the script changed, and return their names.

        `changed_group_keys` are keys of the optimizer's groups that are known to differ. They are used only
        if `header` has no record.
        """
        recorded = _get_record(header)
        if recorded and recorded.launch_id == self.record.launch_id:
            self.record = recorded
            return []
        changes = (
            self._find_changes(recorded) if recorded else self._infer_changes(header, changed_group_keys)
        )
        applied = self._apply_flags(changes) + self._apply_buffers(changes) + self._apply_extras(changes)
        for optimizer in self._optimizers:
            applied += optimizer.apply_changes(changes, recorded.values if recorded else None)
        return applied

    def _collect_settings(self) -> dict[str, Any]:
        settings: dict[str, Any] = {}
        for optimizer in self._optimizers:
            settings |= optimizer.collect_settings()
        settings |= {
            f"{name}.requires_grad": False for name, is_enabled in self._trainable.items() if not is_enabled
        }
        settings |= {
            _get_mode_name(name): False for name, is_enabled in self._modes.items() if not is_enabled
        }
        for path, buffer in self._buffers.items():
            settings |= self._describe_buffer(path, buffer)
        for name, numbers in self._numbers.items():
            settings |= {f"state[{name!r}].{key}": value for key, value in numbers.items()}
        for name, values in self._plain_values.items():
            settings |= {f"state[{name!r}][{key!r}]": True for key in values}
        return settings

    def _describe_buffer(self, path: str, buffer: Tensor) -> dict[str, str]:
        """Return a buffer's settings: its dtype and shape and, if it is non-persistent, its digest."""
        module_name, _, name = path.rpartition(".")
        layout_name, value_name = _get_buffer_names(path)
        description = {layout_name: f"{buffer.dtype} of shape {list(buffer.shape)}"}
        if name in get_non_persistent_names(self._state.modules[module_name]) and not isinstance(
            buffer, DTensor
        ):
            description[value_name] = tensor_utils.digest_tensors([buffer], exact=True)
        return description

    def _find_changes(self, recorded: SettingsRecord | None) -> dict[str, str | None]:
        if recorded is None or recorded.launch_id == self.record.launch_id:
            return {}
        return self.record.find_changes(recorded)

    def _infer_changes(self, header: Header, changed_group_keys: Collection[str]) -> dict[str, str | None]:
        """Find changes without a record. A difference counts only if the loop is unlikely to have made it."""
        changes: dict[str, str | None] = {}
        for optimizer in self._optimizers:
            changes |= optimizer.infer_changes(changed_group_keys)
        for path in self._buffers.keys() - self._state.get_buffers().keys():
            changes[_get_buffer_names(path)[0]] = None
        step_counts = {
            id(parameter): entry.get("step")
            for optimizer in expand_optimizers(self._state.optimizers)
            for parameter, entry in getattr(optimizer, "state", {}).items()
            if isinstance(entry, dict)
        }
        for name, parameter in self._state.parameters.items():
            # A parameter that was updated in every step was trainable from the start, so the script has
            # frozen it since.
            is_unfrozen = parameter.requires_grad and not self._trainable[name]
            if is_unfrozen and step_counts.get(id(parameter)) == header.step:
                changes[f"{name}.requires_grad"] = None
        return changes

    def _apply_flags(self, changes: Changes) -> list[str]:
        applied = []
        for name, parameter in self._state.parameters.items():
            setting = f"{name}.requires_grad"
            if setting in changes:
                parameter.requires_grad_(self._trainable[name])
                applied.append(setting)
        for name, module in self._state.modules.items():
            setting = _get_mode_name(name)
            if setting in changes:
                module.training = self._modes[name]
                applied.append(setting)
        return applied

    def _apply_buffers(self, changes: Changes) -> list[str]:
        """Add, remove or reset each buffer that the script changed, unless the loop has changed it too."""
        applied = []
        restored = self._state.get_buffers()
        for path in restored | self._buffers:
            layout_name, value_name = _get_buffer_names(path)
            if layout_name not in changes and not (changes.get(value_name) and path in self._buffers):
                continue
            buffer = self._buffers.get(path)
            if buffer is not None and path in restored:
                description = self._describe_buffer(path, restored[path])
                is_as_recorded = value_name in description and all(
                    changes.get(name, self.record.values.get(name)) == encode_setting(value)
                    for name, value in description.items()
                )
                if not is_as_recorded:  # the saved buffer is state, not a setting, so it is kept
                    if (
                        changes.get(layout_name)
                        and description[layout_name] != self._describe_buffer(path, buffer)[layout_name]
                    ):
                        reject_change(layout_name, f"which is {description[layout_name]} in the checkpoint")
                    continue
            if buffer is not None and path in self._buffer_values and tensor_utils.is_dense(buffer):
                tensor_utils.copy_tensor(buffer, self._buffer_values[path])
            self._state.assign_buffer(path, buffer)
            applied.append(f"the buffer {path.lstrip('.')}")
        return applied

    def _apply_extras(self, changes: Changes) -> list[str]:
        """Apply changed numbers and new dict keys in `state`. A number that the loop changed is kept."""
        applied = []
        for name, numbers in self._numbers.items():
            extra = self._state.extras[name]
            prefix = f"state[{name!r}]."
            changed = [key for key in numbers if changes.get(f"{prefix}{key}")]
            if changed:
                restored = _get_numbers(extra)
                updates = {
                    key: numbers[key]
                    for key in changed
                    if encode_setting(restored.get(key)) == changes[f"{prefix}{key}"]
                }
                if updates:
                    extra.load_state_dict(_copy_containers(extra.state_dict()) | updates)
                applied += [f"{prefix}{key}" for key in updates]
        for name, values in self._plain_values.items():
            live = self._state.extras[name].state_dict()
            for key, value in values.items():
                setting = f"state[{name!r}][{key!r}]"
                if key not in live and setting in changes:
                    live[key] = value
                    applied.append(setting)
        return applied


def _collect_optimizer_settings(state: TrainingState) -> list[OptimizerSettings]:
    names = {id(parameter): name for name, parameter in state.parameters.items()}
    schedulers: dict[str, LRScheduler] = {}
    for name, extra in state.extras.items():
        for index, scheduler in enumerate(find_schedulers(extra)):
            if scheduler not in schedulers.values():
                schedulers[f"state[{name!r}]" + (f"[{index}]" if index else "")] = scheduler
    # A SequentialLR steps its nested schedulers, so only the outer one is kept.
    nested = [inner for outer in schedulers.values() for inner in find_nested(outer, LRScheduler)]
    schedulers = {name: scheduler for name, scheduler in schedulers.items() if scheduler not in nested}
    # Wrappers are skipped, so that a script may add or remove one.
    optimizers = [
        optimizer
        for outer in state.optimizers
        for optimizer in expand_optimizers([outer])
        if not find_nested(optimizer, Optimizer)
    ]
    return [
        OptimizerSettings(
            f"optimizers[{index}]" if len(optimizers) > 1 else "optimizer",
            optimizer,
            {
                name: scheduler
                for name, scheduler in schedulers.items()
                if getattr(getattr(scheduler, "optimizer", None), "param_groups", None)
                is optimizer.param_groups
            },
            names,
        )
        for index, optimizer in enumerate(optimizers)
    ]


def _get_numbers(extra: Any) -> dict[str, Any]:
    """Return the top-level numbers in `extra.state_dict()`, such as the decay of a moving average."""
    if isinstance(extra, PlainValues | nn.Module | Optimizer) or find_schedulers(extra):
        return {}
    state_dict = extra.state_dict()
    if not isinstance(state_dict, dict):
        return {}
    return {
        key: value
        for key, value in state_dict.items()
        if isinstance(value, int | float) and isinstance(key, str) and not _NOT_A_SETTING.search(key)
    }


def _copy_containers(value: Any) -> Any:
    """Copy the containers in `value`, but not its tensors.

    `load_state_dict` may clear an object's own container before it reads its argument.
    """
    flat = flatten(value)
    return unflatten(
        flat.tree_spec, lambda path, _: flat.tensors[path], lambda path, *_: flat.subclasses[path]
    )


def _get_record(header: Header) -> SettingsRecord | None:
    return SettingsRecord.decode(header.facts[SETTINGS_KEY]) if SETTINGS_KEY in header.facts else None


def _get_mode_name(module_name: str) -> str:
    return f"{module_name or 'model'}.training"


def _get_buffer_names(path: str) -> tuple[str, str]:
    """Return the names of a buffer's two settings: its dtype and shape, and its value."""
    return f"the buffer {path.lstrip('.')}", f"the value of the buffer {path.lstrip('.')}"
