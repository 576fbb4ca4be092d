"""Applying a script's changes to the settings of one optimizer and its schedulers, after a restore."""

from collections.abc import Collection, Mapping
from copy import deepcopy
from typing import Any, NoReturn

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from everstep.checkpoint.format import CheckpointError
from everstep.checkpoint.optimizers import Group, move_state_entry
from everstep.checkpoint.serialization import digest_value
from everstep.checkpoint.settings import schedules
from everstep.checkpoint.settings.record import decode_setting, encode_setting

_MEMBERSHIP_KEYS = ("params", "param_names")
_LAYOUT_KEYS = ("amsgrad", "centered")  # these determine which tensors the state has
_SCHEDULED_KEYS = ("lr", "momentum", "betas")  # the keys that a scheduler may write

Changes = Mapping[str, str | None]  # the recorded value of each changed setting


def reject_change(name: str, reason: str) -> NoReturn:
    raise CheckpointError(
        f"can't resume: the script changed {name}, {reason}. Change it back, or start a new run."
    )


class OptimizerSettings:
    """A copy of one optimizer's settings, and of its schedulers', at the start of training.

    `schedulers` is keyed by display name. `parameter_names` is keyed by the `id` of each parameter.
    """

    def __init__(
        self,
        name: str,
        optimizer: Optimizer,
        schedulers: dict[str, LRScheduler],
        parameter_names: Mapping[int, str],
    ) -> None:
        self._name = name
        self._optimizer = optimizer
        self._schedulers = schedulers
        self._parameter_names = parameter_names
        groups = optimizer.param_groups
        self._groups = [deepcopy(_get_settings(group)) for group in groups]
        self._members = [
            {key: list(group[key]) for key in _MEMBERSHIP_KEYS if key in group} for group in groups
        ]
        self._scheduler_states = {
            name: deepcopy(scheduler.state_dict()) for name, scheduler in schedulers.items()
        }
        self._probes: dict[str, tuple[int, list[float] | None]] = {}

    def probe_functions(self, epoch: int) -> None:
        """Evaluate each `LambdaLR`'s functions at `epoch`, before the restore.

        If the restore changes a function's result, the function depends on the state, so a different learning
        rate does not show that the script changed the function.
        """
        self._probes = {
            name: (epoch, schedules.evaluate_functions(scheduler, epoch))
            for name, scheduler in self._schedulers.items()
        }

    def collect_settings(self) -> dict[str, Any]:
        settings: dict[str, Any] = {f"the class of {self._name}": type(self._optimizer).__name__}
        for index, (group, members) in enumerate(zip(self._groups, self._members, strict=True)):
            settings[self._get_setting_name(index, "params")] = self._hash_members(members)
            settings |= {self._get_setting_name(index, key): value for key, value in group.items()}
        for name, state in self._scheduler_states.items():
            settings[f"the class of {name}"] = type(self._schedulers[name]).__name__
            settings |= {f"{name}.{key}": value for key, value in state.items()}
        return settings

    def infer_changes(self, changed_keys: Collection[str]) -> dict[str, str | None]:
        """Find changes for a checkpoint with no record, from the values that PyTorch's schedulers never
        write.

        `changed_keys` are the keys of the groups that are known to have changed.
        """
        restored: dict[str, Any] = {}
        for index, (group, members) in enumerate(
            zip(self._optimizer.param_groups, self._members, strict=False)
        ):
            keys = [key for key in group if key in changed_keys or key in ("initial_lr", "max_lr")]
            restored |= {self._get_setting_name(index, key): group[key] for key in keys}
            if not set(map(id, members["params"])) <= set(map(id, group["params"])):
                restored[self._get_setting_name(index, "params")] = self._hash_members(group)
        launch_settings = self.collect_settings()
        for name, scheduler in self._schedulers.items():
            if type(scheduler).__module__ == LRScheduler.__module__:
                for key, value in schedules.remove_progress(scheduler.state_dict()).items():
                    launch_value = schedules.remove_progress(self._scheduler_states[name].get(key, value))
                    if encode_setting(value) != encode_setting(launch_value):
                        restored[f"{name}.{key}"] = scheduler.state_dict()[key]
        changes: dict[str, str | None] = {
            name: encode_setting(value)
            for name, value in restored.items()
            if name in launch_settings and encode_setting(value) != encode_setting(launch_settings[name])
        }
        for index in range(len(self._optimizer.param_groups), len(self._groups)):
            changes[self._get_setting_name(index, "params")] = None
        return changes

    def apply_changes(self, changes: Changes, recorded: Mapping[str, str] | None) -> list[str]:
        """Apply `changes`, and return the names of those that took effect.

        `recorded` holds all settings in the checkpoint's record, or is None if it has no record.
        """
        for name in (self._name, *self._schedulers):
            if f"the class of {name}" in changes:
                reject_change(f"the class of {name}", "so the saved state does not fit it")
        applied = self._apply_membership(changes)
        group_changes = [
            (index, key)
            for index, group in enumerate(self._groups)
            for key in group
            if self._get_setting_name(index, key) in changes
        ]
        scheduler_changes = [
            (name, key)
            for name, state in self._scheduler_states.items()
            for key in state
            if changes.get(f"{name}.{key}")
        ]
        for name, (epoch, factors) in self._probes.items():
            scheduler = self._schedulers[name]
            is_pure = factors is not None and factors == schedules.evaluate_functions(scheduler, epoch)
            if is_pure and schedules.has_new_function(scheduler):
                scheduler_changes.append((name, "lr_lambdas"))
        names = [self._get_setting_name(index, key) for index, key in group_changes]
        names += [f"{name}.{key}" for name, key in scheduler_changes]
        replayable = list(map(schedules.is_replayable, self._schedulers.values()))
        changes_schedule = scheduler_changes or any(key == "lr" for _, key in group_changes)
        replayed: Collection[tuple[int, str]] = ()
        if changes_schedule and any(replayable):
            if not all(replayable):
                reject_change(names[0], "and a ReduceLROnPlateau also drives the optimizer's lr")
            replayed = self._replay_schedule(names[0], recorded)
        else:
            for name, key in scheduler_changes:
                if key != "_last_lr":
                    setattr(self._schedulers[name], key, deepcopy(self._scheduler_states[name][key]))
        for index, key in group_changes:
            if (index, key) not in replayed:
                self._apply_group_change(index, key, changes[self._get_setting_name(index, key)])
        return [*applied, *(name for name in names if not name.endswith("._last_lr"))]

    def _apply_membership(self, changes: Changes) -> list[str]:
        """Give each changed group the script's parameters, and drop the state of parameters that were
        removed.
        """
        groups = self._optimizer.param_groups
        names = [
            self._get_setting_name(index, "params") for index in range(max(len(groups), len(self._groups)))
        ]
        changed = [name for name in names if name in changes]
        if not changed:
            return []
        if len(groups) != len(self._groups):
            reject_change(changed[-1], f"and has {len(self._groups)} groups for the saved {len(groups)}")
        for name, group, members in zip(names, groups, self._members, strict=True):
            if name in changes:
                if changes[name] != encode_setting(self._hash_members(group)):
                    reject_change(name, "which the loop has changed too")
                group.update({key: list(value) for key, value in members.items()})
        optimized = {id(parameter) for group in groups for parameter in group["params"]}
        for parameter in [key for key in self._optimizer.state if id(key) in self._parameter_names]:
            if id(parameter) not in optimized:
                del self._optimizer.state[parameter]
        return changed

    def _apply_group_change(self, index: int, key: str, recorded: str | None) -> None:
        name = self._get_setting_name(index, key)
        group = self._optimizer.param_groups[index]
        value = self._groups[index][key]
        if recorded is not None and key in _LAYOUT_KEYS:
            reject_change(name, "which decides what state the optimizer has")
        restored = encode_setting(group.get(key))
        if recorded is not None and restored not in (recorded, encode_setting(value)):
            # A rate that the loop has decayed keeps its ratio to the initial one.
            initial = decode_setting(recorded) if key == "lr" else None
            if not initial:
                reject_change(name, "which the loop has changed too")
            value = float(group[key]) * float(value) / initial
        schedules.assign_setting(group, key, value)
        if key in ("fused", "capturable"):
            for parameter in group["params"]:
                state = self._optimizer.state.get(parameter, {})
                if "step" in state:
                    state["step"] = move_state_entry(state["step"], "step", parameter, group)

    def _replay_schedule(self, name: str, recorded: Mapping[str, str] | None) -> list[tuple[int, str]]:
        """Replay the new schedule to the restored epoch. Return the `(group index, key)` pairs that it wrote.

        `name` is the changed setting that an error reports.
        """
        optimizer = self._optimizer
        schedulers = list(self._schedulers.values())
        epoch, *other_epochs = set(map(schedules.get_epoch, schedulers))
        if other_epochs or len(optimizer.param_groups) != len(self._groups):
            reject_change(name, "but the loop adds groups or steps its schedulers at different intervals")
        keys = [*_SCHEDULED_KEYS, "initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum"]
        if not any("max_momentum" in group for group in self._groups):
            keys = [key for key in keys if key not in ("momentum", "betas")]
        groups = [{key: group[key] for key in keys if key in group} for group in self._groups]
        try:
            # A function's code is not recorded, so its earlier schedule can't be reproduced.
            if recorded is not None and "lr_lambdas" not in encode_setting(self._scheduler_states):
                self._require_reproducible(name, recorded, groups, epoch)
            schedules.replay_schedule(
                optimizer, schedulers, groups, list(self._scheduler_states.values()), epoch
            )
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            reject_change(name, f"and the schedule does not reach epoch {epoch} ({error})")
        return [(index, key) for index, group in enumerate(groups) for key in group]

    def _require_reproducible(
        self, name: str, recorded: Mapping[str, str], groups: list[Group], epoch: int
    ) -> None:
        """Replay the recorded settings, and reject the change unless that reproduces the saved learning
        rates.
        """

        def get_recorded(setting: str, default: Any) -> Any:
            return decode_setting(recorded[setting]) if recorded.get(setting) else default

        rates = [float(group["lr"]) for group in self._optimizer.param_groups]
        earlier_groups = [
            {key: get_recorded(self._get_setting_name(index, key), value) for key, value in group.items()}
            for index, group in enumerate(groups)
        ]
        earlier_states = [
            {key: get_recorded(f"{scheduler}.{key}", value) for key, value in state.items()}
            for scheduler, state in self._scheduler_states.items()
        ]
        schedulers = list(self._schedulers.values())
        schedules.replay_schedule(self._optimizer, schedulers, earlier_groups, earlier_states, epoch)
        if not schedules.has_rates(self._optimizer, rates):
            reject_change(name, "but the saved lr does not follow from the earlier schedule alone")

    def _get_setting_name(self, index: int, key: str) -> str:
        return f"{self._name}.param_groups[{index}][{key!r}]"

    def _hash_members(self, group: Group) -> str:
        return digest_value([self._parameter_names.get(id(parameter)) for parameter in group["params"]])


def _get_settings(group: Group) -> Group:
    return {key: value for key, value in group.items() if key not in _MEMBERSHIP_KEYS}
