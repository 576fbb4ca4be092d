"""Composes and validates the settings of `everstep run` and `everstep plan`."""

import difflib
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args

import msgspec
import yaml
from hydra import compose, initialize_config_module
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from everstep.checkpoint.format import WriterPhase
from everstep.configs import schema
from everstep.configs.derived import fit_to_platform
from everstep.configs.plan import DEFAULT_PLATFORM, PlanSettings
from everstep.configs.schema import AdamWSettings, DataSettings, LlamaSettings, Settings
from everstep.configs.yaml_limits import check_alias_expansion
from everstep.recovery.assignment import Fault, Kind, Phase, ProviderName
from everstep.recovery.errors import InputError
from everstep.recovery.replica.plan import count_micro_batches

DEFAULT_PRESETS = {"model": "small", "platform": "laptop"}
MAX_CONFIG_BYTES = 1 << 20
TRAINER_SECTIONS = ("train", "model", "optimizer", "data")

_BUILT_IN_TARGETS: dict[str, tuple[str, Any]] = {
    "model": (schema.LLAMA, LlamaSettings),
    "optimizer": (schema.ADAMW, AdamWSettings),
    "data": (schema.CORPUS, DataSettings),
}
_CHOICES = {"kind": Kind, "phase": Phase, "wire_dtype": schema.WireDtype, "process_group": ProviderName}
# OmegaConf treats `${` as an interpolation, so it is escaped in the user's text.
_LITERAL_DOLLAR = re.compile(r"(\\*)\$\{")
_UNESCAPED_DOLLAR = re.compile(r"(?<!\\)((?:\\\\)*)\$\{")  # `to_yaml` writes only escaped ones
_ESCAPED_TIMESTAMP = re.compile(r"\\(\$\{now:[^${}]*\})")
_PATH_SETTINGS = (
    "script",
    "run_dir",
    "data.path",
    "data.tokenizer",
    "checkpoint.dir",
    "checkpoint.memory_dir",
    "resume_from",
    "inventory",
    "address",
    "power.state_dir",
    "kubernetes.image",
    "kubernetes.claim",
    "kubernetes.mount",
    "kubernetes.name",
    "kubernetes.namespace",
)
_PLAN_PATH_SETTINGS = ("from_run", "sweep")


def load_settings(
    overrides: Sequence[str], config_file: Path | None = None, script_args: Sequence[str] = ()
) -> Settings:
    """Merge the defaults, the presets, `config_file` and `overrides`, in that order, and validate them.

    Raises `InputError` with a message that names the invalid setting.
    """
    try:
        from_file = _read_config_file(config_file) if config_file else {}
        overrides = [_quote_path(override) for override in overrides]
        given_names = {
            *_list_dotted_names(from_file),
            *(parsed.key_or_group for parsed in OverridesParser.create().parse_overrides(overrides)),
        }
        values = _compose_settings(from_file, overrides)
    except MissingConfigException as error:
        raise InputError(
            f"no preset {error.missing_cfg_file}. There are: {', '.join(error.options or ())}"
        ) from None
    except (HydraException, OmegaConfBaseException) as error:
        raise InputError(_describe_hydra_error(error)) from None

    for section, (target, section_type) in _BUILT_IN_TARGETS.items():
        node = values[section]
        if not isinstance(node, dict):
            raise InputError(f"{section} is a group of settings, not a value")
        if node.get("_target_") == target:
            node |= msgspec.to_builtins(convert_settings(node, section_type, section))
        else:  # the built-in defaults would be unknown arguments to another class
            keys = {name.split(".")[1] for name in given_names if name.startswith(f"{section}.")}
            values[section] = {key: value for key, value in node.items() if key in keys}
    with suppress(TypeError, KeyError):  # `convert_settings` reports a malformed value
        for fault in values["chaos"]["faults"]:
            if "kind" in fault:
                fault["kind"] = str(fault["kind"])  # Hydra reads `nan` as a number
    unset = [name for name in schema.PLATFORM_DERIVED_SETTINGS if values.get(name) is None]
    settings = convert_settings(
        {name: value for name, value in values.items() if name not in unset}, Settings
    )
    settings = fit_to_platform(settings, unset)
    settings = msgspec.structs.replace(settings, script_args=tuple(script_args) or settings.script_args)
    _check_settings(settings, given_names)
    return settings


def convert_settings[T](
    values: Any, value_type: type[T], section: str = "", known: dict[str, Any] | None = None
) -> T:
    """Convert `values` to `value_type`, or raise `InputError` with the setting's name under `section`.

    For an unknown name, the error suggests one from `known`, which defaults to the settings of `everstep
    run`.
    """
    try:
        return msgspec.convert(values, value_type)
    except msgspec.ValidationError as error:
        problem, _, location = str(error).partition(" - at `$")
        name = (section + location.rstrip("`")).lstrip(".")
        if unknown := re.search(r"unknown field `(.*)`", problem):
            raise InputError(_describe_unknown_setting(f"{name}.{unknown[1]}".lstrip("."), known)) from None
        choices = _CHOICES.get(name.rpartition(".")[2])
        hint = f". It may be {', '.join(get_args(choices))}" if choices else ""
        raise InputError(f"bad setting {name}: {problem}{hint}") from None


def check_batch(settings: Settings, lane_count: int) -> None:
    """Raise `InputError` if the built-in trainer's batch cannot be divided among `lane_count` lanes."""
    train = settings.train
    count_micro_batches(
        train.global_batch_size, train.micro_batch_size, settings.ranks_per_replica, lane_count
    )


def check_script(settings: Settings) -> None:
    """Raise `InputError` if `settings.script` does not exist. Call this on the machine that runs it."""
    if settings.script and not Path(settings.script).expanduser().is_file():
        raise InputError(f"script: no file at {settings.script}")


def to_yaml(settings: Settings) -> str:
    """Return a config file from which `load_settings` reproduces `settings`."""
    values = msgspec.to_builtins(settings)
    if settings.script:
        values = {name: value for name, value in values.items() if name not in TRAINER_SECTIONS}
    return OmegaConf.to_yaml(_escape_interpolations(values))


def unescape_text(text: str) -> str:
    """Return the original of a string that `to_yaml` has written."""
    return _LITERAL_DOLLAR.sub(lambda match: match[1][: len(match[1]) // 2] + "${", text)


def _escape_interpolations(value: Any, pattern: re.Pattern[str] = _LITERAL_DOLLAR) -> Any:
    """Escape the matches of `pattern` in every string in `value`, so that OmegaConf keeps them as text."""
    if isinstance(value, dict):
        return {name: _escape_interpolations(item, pattern) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_escape_interpolations(item, pattern) for item in value]
    return pattern.sub(r"\1\1\\${", value) if isinstance(value, str) else value


def _escape_setting(name: str, value: Any, pattern: re.Pattern[str]) -> Any:
    """Escape all interpolations except `${now:FORMAT}` in `run_dir`, which `--help` prints as its default."""
    escaped = _escape_interpolations(value, pattern)
    if name == "run_dir" and isinstance(value, str) and "\\" not in value:
        return _ESCAPED_TIMESTAMP.sub(r"\1", escaped)
    return escaped


def _compose_settings(from_file: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """Merge the defaults, the presets, `from_file` and `overrides` with Hydra."""
    # A file names a preset as the command line does, or with Hydra's own `defaults` list.
    file_values = {name: value for name, value in from_file.items() if name != "defaults"}
    presets = DEFAULT_PRESETS | {
        name: file_values.pop(name) for name in DEFAULT_PRESETS if isinstance(file_values.get(name), str)
    }
    for entry in from_file.get("defaults") or ():
        chosen = (
            {str(name).removeprefix("override "): entry[name] for name in entry}
            if isinstance(entry, dict)
            else {}
        )
        if chosen and chosen.keys() <= presets.keys():
            presets |= chosen
        elif entry != "_self_":
            raise InputError(
                f"the config file's defaults can only choose a model or a platform, not {entry!r}"
            )
    defaults = ["everstep_defaults", *({name: preset} for name, preset in presets.items()), "_self_"]
    store = ConfigStore.instance()
    store.store("everstep_defaults", schema.get_defaults())
    store.store("everstep_run", {"defaults": defaults, **file_values})
    with initialize_config_module("everstep.configs", version_base="1.3"):
        return OmegaConf.to_container(compose("everstep_run", list(overrides)), resolve=True)  # type: ignore[return-value]


def _read_config_file(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise InputError(f"the config file {path} is larger than {MAX_CONFIG_BYTES >> 20} MiB")
        content = path.read_bytes()  # bytes, so that YAML's own rules find the encoding
        check_alias_expansion(content)
        loaded = OmegaConf.load(io.BytesIO(content))
    except (OSError, yaml.YAMLError, RecursionError) as error:
        raise InputError(f"can't read the config file {path}: {error}") from None
    if not isinstance(loaded, DictConfig):
        raise InputError(f"the config file {path} must hold `name: value` pairs")
    nested = OmegaConf.create()
    for name, value in OmegaConf.to_container(loaded).items():  # type: ignore[union-attr]
        is_section = isinstance(schema.get_defaults().get(str(name)), dict)
        if value is not None or not is_section:  # a section may be all comments
            text = _escape_setting(str(name), value, _UNESCAPED_DOLLAR)
            OmegaConf.update(nested, str(name), text)  # expands dotted names such as `train.steps`
    return OmegaConf.to_container(nested)  # type: ignore[return-value]


def _quote_path(override: str) -> str:
    """Quote a path's value, so that Hydra's grammar does not interpret commas, brackets, digits or `${`."""
    name, equals, value = override.partition("=")
    if not equals and override.endswith((".py", ".yaml", ".yml")):
        raise InputError(f"write {'script=' if override.endswith('.py') else '--config '}{override}")
    if not equals or name not in _PATH_SETTINGS or value == "null":
        return override
    if value.startswith(("'", '"')):
        return f"{name}={_escape_setting(name, value, _UNESCAPED_DOLLAR)}"
    if name == "resume_from" and value.isdecimal():
        return f"{name}={int(value)}"
    value = _escape_setting(name, value, _LITERAL_DOLLAR)
    value = value.replace("'", "\\'")
    return f"{name}='{value}'"


def _list_dotted_names(values: dict[str, Any], prefix: str = "") -> Iterator[str]:
    """Yield the dotted name of every leaf in `values`."""
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _list_dotted_names(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}"


def _describe_unknown_setting(name: str, defaults: dict[str, Any] | None = None) -> str:
    known = list(_list_dotted_names(defaults or schema.get_defaults()))
    suggestions = [
        candidate for candidate in known if candidate.endswith(f".{name}")
    ] or difflib.get_close_matches(name, known, n=1)
    hint = f"Did you mean {suggestions[0]}?" if suggestions else "The command's --help lists the settings."
    if name.split(".")[0] in _BUILT_IN_TARGETS and not defaults:
        hint += f" An argument for your own _target_ needs a plus: +{name}=..."
    return f"unknown setting {name}. {hint}"


def _describe_hydra_error(error: Exception) -> str:
    if unknown := re.match(r"Could not override '(.*)'\.", str(error)):
        return _describe_unknown_setting(unknown[1])
    override = getattr(error, "override", None)
    first_line = str(error).splitlines()[0]
    return (
        f"can't read `{override}` as name=value: {first_line}" if override else f"bad settings: {first_line}"
    )


def _check_settings(settings: Settings, given_names: set[str]) -> None:
    """Check the constraints between settings. `given_names` has the names that the user has set."""
    replica_count = settings.replicas + settings.spare_replicas
    if settings.hosts > schema.MAX_HOSTS or settings.spare_replicas > schema.MAX_REPLICAS:
        raise InputError(
            f"the job needs {settings.hosts} hosts, and everstep takes at most {schema.MAX_HOSTS}"
        )
    if settings.min_replicas > replica_count:
        raise InputError(
            f"min_replicas={settings.min_replicas} is more than the {replica_count} replicas and spares"
        )
    if settings.lane_groups and settings.lanes not in (None, sum(settings.lane_groups)):
        raise InputError(f"lane_groups={list(settings.lane_groups)} must add up to lanes={settings.lanes}")
    for fault in settings.chaos.faults:
        _check_fault(fault, settings)
    if settings.script is None:
        if settings.script_args:
            raise InputError("the arguments after `--` are for a script, but no script= is given")
        # The default of `lanes` depends on the run's checkpoints, so the launcher checks again.
        if not settings.dry_run:
            check_batch(settings, settings.lanes or 1)
    elif ignored := sorted(name for name in given_names if name.split(".")[0] in TRAINER_SECTIONS):
        raise InputError(
            f"{ignored[0]} is a setting of the built-in trainer, which script= replaces. "
            "A script's own arguments go after `--`."
        )


def _check_fault(fault: Fault, settings: Settings) -> None:
    is_writer_phase = fault.phase in get_args(WriterPhase)
    if (fault.replica is None) != is_writer_phase:
        requirement = (
            "is the checkpoint writer's, and takes no replica" if is_writer_phase else "needs a replica"
        )
        raise InputError(f"chaos.faults: the phase {fault.phase} {requirement}")
    if is_writer_phase and fault.kind not in ("kill", "freeze", "slow"):
        raise InputError(f"chaos.faults: the writer takes kill, freeze or slow, not {fault.kind}")
    replica_count = settings.replicas + settings.spare_replicas
    if not (0 <= (fault.replica or 0) < replica_count and 0 <= fault.rank < settings.ranks_per_replica):
        raise InputError(f"chaos.faults: there is no replica {fault.replica} with a rank {fault.rank}")


def load_plan(overrides: Sequence[str]) -> PlanSettings:
    """Validate the overrides of `everstep plan`. The platform is loaded as for `everstep run`."""
    platform_overrides = [
        override for override in overrides if override.startswith(("platform=", "platform."))
    ]
    platform = load_settings([f"platform={DEFAULT_PLATFORM}", *platform_overrides, "dry_run=true"]).platform
    paths = {
        name: value
        for name, _, value in (override.partition("=") for override in overrides)
        if name in _PLAN_PATH_SETTINGS
    }
    other_overrides = [
        override
        for override in overrides
        if override not in platform_overrides and override.partition("=")[0] not in paths
    ]
    if malformed := next((override for override in other_overrides if "=" not in override), None):
        raise InputError(f"can't read `{malformed}` as name=value")
    try:
        for override in other_overrides:
            check_alias_expansion(override.partition("=")[2])
        values = OmegaConf.to_container(OmegaConf.from_dotlist(other_overrides))
    except (OmegaConfBaseException, yaml.YAMLError, RecursionError) as error:
        raise InputError(f"bad settings: {str(error).splitlines()[0]}") from None
    defaults = msgspec.to_builtins(PlanSettings(platform))
    assert isinstance(values, dict)
    merged = {**values, **paths, "platform": defaults["platform"]}
    return convert_settings(merged, PlanSettings, known=defaults)
