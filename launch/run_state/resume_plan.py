"""Decides what a launch resumes from: the run's newest snapshot, `resume_from`, or nothing."""

import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from msgspec.structs import replace

from everstep.checkpoint.catalog import CheckpointName, list_checkpoints
from everstep.checkpoint.foreign import reject_foreign_checkpoint
from everstep.checkpoint.format import CheckpointError, CheckpointRef, Header, Sources, StorageError
from everstep.checkpoint.nfs import revalidate_path
from everstep.checkpoint.origins import read_fallback_origins, read_origins
from everstep.checkpoint.reader import (
    find_checkpoints_at,
    list_candidates,
    list_staged_snapshots,
    open_snapshot,
    select_checkpoints,
    use_first_valid,
)
from everstep.checkpoint.storage import Storage, get_absolute_url
from everstep.configs.loader import unescape_text
from everstep.configs.yaml_limits import check_alias_expansion
from everstep.goodput.events import find_last_events
from everstep.launch.run_state.ownership import Ownership, is_inside_run_dir, read_ownership
from everstep.launch.run_state.rollbacks import read_last_rollback
from everstep.launch.run_state.run_dir import RunDir
from everstep.launch.run_state.summary import read_summary
from everstep.recovery.errors import InputError


@dataclass(frozen=True)
class ResumePlan:
    sources: Sources
    resumed_from: str | None = None
    lane_groups: tuple[int, ...] = ()  # of the run that is resumed
    finished_step: int | None = None
    note: str | None = None  # printed at launch


def read_checkpoint_settings(run_dir: RunDir) -> dict[str, Any]:
    """The `checkpoint` section of the run's `config.yaml`. It is empty if there is no such file."""
    if not revalidate_path(run_dir.config).is_file():
        return {}
    try:
        content = run_dir.config.read_bytes()
        check_alias_expansion(content)
        section = yaml.safe_load(content).get("checkpoint", {})
        return {
            name: unescape_text(value) if isinstance(value, str) else value for name, value in section.items()
        }
    except (OSError, yaml.YAMLError, AttributeError, TypeError, ValueError) as error:
        raise InputError(f"can't read {run_dir.config}: {error}") from None


def get_checkpoint_location(location: str) -> str:
    """Return `location` as an absolute URL. A run directory resolves to its checkpoint directory."""
    run_dir = _parse_run_dir(location)
    return get_absolute_url(
        read_checkpoint_settings(run_dir).get("dir") or run_dir.checkpoints if run_dir else location
    )


def list_checkpoint_names(location: str) -> list[CheckpointName]:
    """Return the checkpoints at `location`, newest first.

    For a run directory, other runs' checkpoints in its `checkpoint.dir` are omitted.
    """
    run_dir, storage = _parse_run_dir(location), Storage(get_checkpoint_location(location))
    if run_dir is None:
        return list_checkpoints(storage).published
    ownership = read_ownership(run_dir, storage)
    if ownership.published and not ownership.owned and not is_inside_run_dir(storage, run_dir):
        raise CheckpointError(
            f"the run in {run_dir.root} saved none of the checkpoints in {storage.url}. "
            "Name that directory to use another run's."
        )
    return ownership.owned or ownership.published


def find_checkpoints(location: str, step: int | None = None) -> list[CheckpointRef]:
    """Like `find_checkpoints_at`, but a run directory resolves to that run's own checkpoints."""
    url, run_dir = get_checkpoint_location(location), _parse_run_dir(location)
    names = list_checkpoint_names(location) if run_dir else []
    rollback = read_last_rollback(run_dir) if run_dir and step is None else None
    if rollback and rollback.is_pending(names):
        names = rollback.select_trusted(names)
        if not names:
            if origins := read_origins(Storage(url), min(rollback.trusted_steps)):
                return list(origins)
            raise CheckpointError(
                f"{rollback.describe_missing_checkpoint()} To use a later one anyway, give its path."
            )
    return select_checkpoints(url, names, step) if names else find_checkpoints_at(url, step)


def _parse_run_dir(location: str) -> RunDir | None:
    run_dir = RunDir(Path(location).expanduser())
    return run_dir if "://" not in location and revalidate_path(run_dir.config).is_file() else None


def open_checkpoint_storage(directory: str | None, run_dir: RunDir) -> Storage:
    """Return the storage for `checkpoint.dir`. Raise if it holds only another tool's checkpoints."""
    storage = Storage(directory or run_dir.checkpoints)
    # In the default directory of a run that has started, such files are the script's own.
    with suppress(StorageError):  # the claim that follows reports it
        if (directory or not run_dir.config.exists()) and not list_checkpoints(storage).published:
            reject_foreign_checkpoint(storage)
    return storage


def resolve_resume_source(
    resume_from: int | str | None, run_dir: RunDir, storage: Storage, memory: tuple[str, ...]
) -> ResumePlan:
    ownership = read_ownership(run_dir, storage)
    staged = [name for name, _ in list_staged_snapshots(memory)[0]]
    rollback = read_last_rollback(run_dir)
    new_branch = max((name.branch for name in (*ownership.published, *staged)), default=-1) + 1
    new_branch = max(new_branch, rollback.branch if rollback else 0)
    unstarted = Sources(storage.url, memory, new_branch, (), uuid.uuid4().hex, unused_branch=new_branch)
    has_saved = bool(find_last_events(run_dir.events, "saved"))
    sources, note = _continue_run(storage, unstarted, ownership, staged, has_saved=has_saved)
    is_rolling_back = rollback is not None and rollback.is_pending([*ownership.owned, *staged])
    if rollback and is_rolling_back:
        origins = list(read_origins(storage, min(rollback.trusted_steps)))
        sources = replace(unstarted, trusted_steps=rollback.trusted_steps, origins=tuple(origins))
        note = None
        has_saved = False
    elif sources.branch != unstarted.branch:  # the run continues a branch of its own
        trusted_steps = rollback.trusted_steps if rollback and rollback.branch == sources.branch else {}
        rollback_origins = read_origins(storage, min(trusted_steps, default=sources.branch))
        sources = replace(sources, trusted_steps=trusted_steps, rollback_origins=rollback_origins)
    own = list_candidates(sources)
    summary = read_summary(run_dir)
    finished_step = summary.steps if summary and summary.status == "finished" else None
    if resume_from is None:
        if not own and rollback and is_rolling_back and rollback.has_checkpoint:
            raise InputError(
                f"{rollback.describe_missing_checkpoint()} "
                "Set resume_from, or start a new run in another run_dir."
            )
        if not own:
            return _plan_new_run(sources, run_dir, has_saved=has_saved, is_finished=finished_step is not None)
        header = _read_newest_header(own)
        return ResumePlan(sources, header.resumed_from, _get_lane_groups(header), finished_step, note)

    request = str(resume_from) if isinstance(resume_from, int) else get_absolute_url(resume_from)
    # A scheduler restarts a job with the same command, which must not return to `resume_from` a second time.
    if (branched := _try_read_newest_header(own)) and branched.resumed_from == request:
        note = note or f"This run has resumed from {resume_from} before, so it uses its own newest snapshot."
        return ResumePlan(sources, request, _get_lane_groups(branched), finished_step, note)
    if not isinstance(resume_from, int):
        origins = find_checkpoints(resume_from)
    elif ownership.owned:
        origins = select_checkpoints(storage.url, ownership.owned, resume_from)
    else:
        origins = find_checkpoints_at(storage.url, resume_from)
    return ResumePlan(
        replace(unstarted, origins=tuple(origins)), request, _get_lane_groups(_read_newest_header(origins))
    )


def _continue_run(
    storage: Storage,
    unstarted: Sources,
    ownership: Ownership,
    staged: list[CheckpointName],
    *,
    has_saved: bool,
) -> tuple[Sources, str | None]:
    """The sources of a launch without `resume_from`, and a note if it can't save to the branch it resumes.

    `unstarted` has an unused branch and no origins.
    """
    if names := [*ownership.owned, *staged]:
        branch = max(names).branch
        sources = replace(unstarted, branch=branch)
        if branch not in ownership.read_only_branches:
            return replace(sources, origins=read_fallback_origins(storage, ownership.published, branch)), None
        origins = list_candidates(sources)
        if any(name.branch == branch for name in ownership.owned):
            origins += read_fallback_origins(storage, ownership.published, branch)
        else:  # another run took the branch before this one's first save
            origins = [checkpoint for checkpoint in origins if checkpoint.in_memory]
        note = f"Branch {branch} of {storage.url} is read-only for this run."
    elif ownership.published and not has_saved:
        origins = select_checkpoints(storage.url, ownership.published)
        origins += read_fallback_origins(storage, ownership.published, ownership.published[0].branch)
        note = f"{storage.url} has another run's checkpoints. This run continues from the newest."
    else:
        return unstarted, None
    return (
        replace(unstarted, origins=tuple(replace(checkpoint, is_implicit=True) for checkpoint in origins)),
        f"{note} It saves to branch {unstarted.branch}, and prunes no other.",
    )


def _plan_new_run(sources: Sources, run_dir: RunDir, *, has_saved: bool, is_finished: bool) -> ResumePlan:
    if has_saved:
        raise InputError(
            f"the run in {run_dir.root} has saved checkpoints, but there are none of them in {sources.url}. "
            "Point checkpoint.dir at them, set resume_from, or start a new run in another run_dir."
        )
    if is_finished:
        raise InputError(
            f"run_dir={run_dir.root} holds a finished run with no checkpoint. Choose another run_dir."
        )
    note = "The earlier run in this directory left no checkpoint. This one starts from step 1."
    return ResumePlan(sources, note=note if run_dir.config.exists() else None)


def _get_lane_groups(header: Header) -> tuple[int, ...]:
    return header.lane_groups or ((header.lanes,) if header.lanes else ())


def _read_newest_header(candidates: list[CheckpointRef]) -> Header:
    return use_first_valid(candidates, lambda checkpoint: open_snapshot(checkpoint).header)[0]


def _try_read_newest_header(candidates: list[CheckpointRef]) -> Header | None:
    try:
        return _read_newest_header(candidates)
    except CheckpointError:  # a corrupt checkpoint must not prevent `resume_from` from naming another
        return None
