"""Marker files for the checkpoints that a rollback has undone, so that no run or export selects them."""

import re
from collections.abc import Iterable, Mapping

from msgspec import Struct

from everstep.checkpoint.catalog import MAX_MANIFEST_BYTES, CheckpointName
from everstep.checkpoint.format import CorruptCheckpointError, decode_manifest, encode_manifest
from everstep.checkpoint.storage import Storage, with_retries

_MARKER_NAME = re.compile(r"branch-(\d+)\.suspect\.json")


class _Marker(Struct, frozen=True):
    trusted_step: int  # the branch's later checkpoints are suspect


@with_retries
def write_suspect_markers(storage: Storage, trusted_steps: Mapping[int, int]) -> None:
    """Mark the checkpoints of each branch in `trusted_steps` that follow its trusted step."""
    for branch, trusted_step in trusted_steps.items():
        with storage.create(f"branch-{branch}.suspect.json") as write:
            write(encode_manifest(_Marker(trusted_step)))


@with_retries
def remove_suspect_markers(storage: Storage, first_branch: int) -> None:
    """Remove the markers of `first_branch` and later branches, whose checkpoints have been deleted."""
    for branch, file_name in _list_markers(storage).items():
        if branch >= first_branch:
            storage.remove(file_name)


def select_suspect(storage: Storage, names: Iterable[CheckpointName]) -> set[CheckpointName]:
    """Return those of `names` that a marker covers. A corrupt marker covers its whole branch."""
    trusted_steps = {}
    for branch, file_name in _list_markers(storage).items():
        try:
            marker = decode_manifest(storage.read(file_name, 0, MAX_MANIFEST_BYTES), _Marker)
        except CorruptCheckpointError:
            marker = _Marker(-1)
        trusted_steps[branch] = marker.trusted_step
    return {name for name in names if name.step > trusted_steps.get(name.branch, name.step)}


def _list_markers(storage: Storage) -> dict[int, str]:
    matches = filter(None, map(_MARKER_NAME.fullmatch, storage.list()))
    return {int(match[1]): match[0] for match in matches}
