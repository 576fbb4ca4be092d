"""Determines which checkpoints in a directory belong to a run.

Several runs may share a checkpoint directory, but never a branch.
"""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
import xxhash

from everstep.checkpoint.catalog import CheckpointName, list_checkpoints, read_newest_header
from everstep.checkpoint.nfs import revalidate_path
from everstep.checkpoint.storage import Storage, get_absolute_url
from everstep.goodput.events import LineFollower
from everstep.launch.run_state.run_dir import RunDir


@dataclass(frozen=True)
class Ownership:
    """A directory's checkpoints, and the subset that one run owns. Both lists are sorted newest first."""

    published: list[CheckpointName]  # of all runs
    owned: list[CheckpointName]
    read_only_branches: frozenset[int]  # the run must not save to these, or prune them


class _SavedEvent(msgspec.Struct):
    kind: str
    location: str


def get_run_id(run_dir: RunDir) -> str | None:
    """Return the run's ID, or `None` if the run has never been launched.

    The ID differs for a new run at the same path, and for a copied or moved `run_dir`.
    """
    if not revalidate_path(run_dir.identity).exists():
        return None
    return xxhash.xxh3_64_hexdigest(run_dir.identity.read_bytes() + bytes(run_dir.root.resolve()))


def is_inside_run_dir(storage: Storage, run_dir: RunDir) -> bool:
    return Path(storage.url).is_relative_to(get_absolute_url(run_dir.root))


def read_ownership(run_dir: RunDir, storage: Storage) -> Ownership:
    """A run owns the branches that have its `run_id`, or a checkpoint that its event log reports as saved.

    A copy of `run_dir` has the same log. So the log permits writes only to a directory inside `run_dir`.
    """
    published, run_id = list_checkpoints(storage).published, get_run_id(run_dir)
    if not published:
        return Ownership([], [], frozenset())
    branches = {name.branch for name in published}
    marked = {
        branch
        for branch in branches
        if run_id and (header := read_newest_header(storage, published, branch)) and header.run_id == run_id
    }
    saved_names = _read_saved_names(run_dir)
    logged = {name.branch for name in published if name in saved_names}
    owned = marked | logged
    writable = owned if is_inside_run_dir(storage, run_dir) else marked
    return Ownership(
        published, [name for name in published if name.branch in owned], frozenset(branches - writable)
    )


def _read_saved_names(run_dir: RunDir) -> set[CheckpointName | None]:
    names = set()
    for line in LineFollower(revalidate_path(run_dir.events)).read():
        if b'"saved"' in line:  # much faster than decoding the event of every step
            with suppress(msgspec.DecodeError, UnicodeDecodeError):
                event = msgspec.json.decode(line, type=_SavedEvent)
                if event.kind == "saved":
                    names.add(CheckpointName.parse(event.location.rpartition("/")[2]))
    return names
