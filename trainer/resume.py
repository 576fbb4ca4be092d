"""Resumes a run from its newest valid snapshot, after checking that its settings are compatible.

The run metadata is stored in each manifest under `facts`. Its keys are part of the checkpoint format: a key
that a checkpoint lacks counts as unchanged, so renaming one silently disables its check.
"""

import platform
import time
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import torch
import xxhash

from everstep.checkpoint.format import Header
from everstep.checkpoint.optimizers import get_all_groups
from everstep.checkpoint.reader import list_candidates
from everstep.checkpoint.restore import restore_newest
from everstep.checkpoint.settings.configuration import Configuration
from everstep.checkpoint.settings.record import SETTINGS_KEY
from everstep.checkpoint.state import TrainingState
from everstep.recovery.assignment import Assignment
from everstep.recovery.errors import InputError
from everstep.recovery.protocol import LoopStarted
from everstep.recovery.replica.rank_group import RankGroup

SAMPLES_KEY = "the data"  # the metadata key of a digest of some samples
_OPTIMIZER_PREFIX = "the optimizer's "
# A resume must not change these, which determine a step's samples or the meaning of the weights.
_IMMUTABLE_KEYS = (
    "global_batch_size",
    "seed",
    "shuffle",
    "dataset size",
    "the corpus",
    "model.heads",
    "model.kv_heads",
)
# The values of these keys are digests, which messages omit.
_DIGEST_KEY_PREFIXES = (SAMPLES_KEY, "the corpus", "the source of", "parameter shapes")
_MAX_LISTED_SETTINGS = 10


def compute_fingerprint(state: TrainingState, settings: dict[str, object]) -> dict[str, str]:
    """Return the run metadata: everything except the state that determines a replica's exact results."""
    shapes = [(name, tuple(parameter.shape), parameter.dtype) for name, parameter in state.parameters.items()]
    run_metadata = {
        **settings,
        "torch version": torch.__version__,
        "NumPy version": np.__version__,
        "Python version": platform.python_version(),
        "device type": state.device.type,
        **({"GPU": torch.cuda.get_device_name(state.device)} if state.device.type == "cuda" else {}),
        "CPU capability": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "deterministic algorithms": torch.are_deterministic_algorithms_enabled(),
        "parameter shapes": xxhash.xxh3_64_hexdigest(repr(shapes).encode()),
        "optimizers": [type(optimizer).__name__ for optimizer in state.optimizers],
        "names in state": list(state.extras),
    }
    return {name: str(value) for name, value in run_metadata.items()}


def get_optimizer_metadata(state: TrainingState) -> dict[str, str]:
    """Return the optimizers' settings as the script set them. A scheduler keeps `lr` in `initial_lr`."""
    values: dict[str, dict[str, None]] = {}
    for group in get_all_groups(state.optimizers):
        for key in group.keys() - {"params", "param_names", "initial_lr"}:
            value = group.get("initial_lr", group[key]) if key == "lr" else group[key]
            values.setdefault(f"{_OPTIMIZER_PREFIX}{key}", {})[str(value)] = None
    return {name: " and ".join(distinct) for name, distinct in sorted(values.items())}


def compare_metadata(saved: Mapping[str, str], current: Mapping[str, str]) -> tuple[list[str], list[str]]:
    """Return descriptions of the differences that forbid a resume, and of the other differences."""
    changed = [name for name, value in current.items() if saved.get(name, value) != value]
    immutable_keys = set(_IMMUTABLE_KEYS)
    # With a different number of ranks, the global batch may divide only by another micro-batch size.
    if "data-parallel ranks" not in changed:
        immutable_keys.add("micro_batch_size")
    forbidden = [name for name in changed if name in immutable_keys]
    # Most of those settings also change the samples, so that difference is reported only on its own.
    if not forbidden and SAMPLES_KEY in changed:
        forbidden = [SAMPLES_KEY]

    def describe(name: str) -> str:
        return (
            name
            if name.startswith(_DIGEST_KEY_PREFIXES)
            else f"{name} ({current[name]}, and was {saved[name]})"
        )

    others = [name for name in changed if name not in forbidden and not name.startswith(_OPTIMIZER_PREFIX)]
    return list(map(describe, forbidden)), list(map(describe, others))


def resume_run(
    assignment: Assignment,
    state: TrainingState,
    ranks: RankGroup,
    run_metadata: dict[str, str],
    injection_hook: Callable[[int], None],
) -> LoopStarted:
    """Load the newest valid snapshot, if there is one, and return the report for the controller."""
    assert assignment.sources is not None
    configuration = Configuration(state, ranks, assignment.sources.launch_id)

    def check_header(header: Header) -> None:
        forbidden, _ = compare_metadata(header.facts, run_metadata)
        if forbidden:
            raise InputError(
                f"can't resume from step {header.step}: this run differs in {', '.join(forbidden)}. "
                "Change that back, or start a new run in another run_dir."
            )
        configuration.prepare_restore(header)
        injection_hook(header.step)

    start_time = time.perf_counter()
    sources = assignment.sources.roll_back(*assignment.rollback_steps)
    restored = restore_newest(partial(list_candidates, sources), state, ranks, check_header)
    if restored is None:
        run_metadata = run_metadata | {SETTINGS_KEY: configuration.record.encode()}
        return LoopStarted(assignment.member, run_metadata, lane_groups=assignment.lane_groups)
    header = restored.header
    is_origin = restored.ref in sources.origins
    changed_keys = [
        name.removeprefix(_OPTIMIZER_PREFIX)
        for name, value in run_metadata.items()
        if name.startswith(_OPTIMIZER_PREFIX) and header.facts.get(name, value) != value
    ]
    applied = ranks.run_collectively(partial(configuration.apply_changes, header, changed_keys))
    if len(applied) > _MAX_LISTED_SETTINGS:
        applied[_MAX_LISTED_SETTINGS:] = [f"{len(applied) - _MAX_LISTED_SETTINGS} more settings"]
    return LoopStarted(
        assignment.member,
        run_metadata | {SETTINGS_KEY: configuration.record.encode()},
        header.step,
        restored.ref,
        skipped=tuple(restored.skipped),
        differences=(
            *compare_metadata(header.facts, run_metadata)[1],
            *(f"{name} (the new value applies)" for name in applied),
        ),
        seconds=time.perf_counter() - start_time,
        first_step=header.first_step,
        ended=header.ended and (restored.ref.is_implicit or not is_origin),
        reconfigured=bool(applied),
        # The run can't go back before an origin, and a rollback has established trust in earlier branches.
        unaudited=header.unaudited if header.branch == sources.branch and not is_origin else None,
        lane_groups=assignment.lane_groups,
    )
