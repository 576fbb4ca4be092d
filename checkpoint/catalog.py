"""Listing the checkpoints in a directory, choosing the base of a delta, and choosing what to prune.

A full checkpoint stores every chunk raw. A delta checkpoint refers to the chunks of one full checkpoint, its
base. A branch is a sequence of checkpoints with a common history, and is pruned separately.
"""

import re
import time
from bisect import bisect_right
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Annotated, NamedTuple, Self

from msgspec import Meta, Struct

from everstep.checkpoint.format import CorruptCheckpointError, Count, Header, decode_manifest
from everstep.checkpoint.storage import Storage

MANIFEST = "manifest.json"
# This file is created first and removed last. It distinguishes an unfinished checkpoint from a published one
# that has lost its manifest.
PARTIAL_MANIFEST = "manifest.json.partial"
MAX_MANIFEST_BYTES = 16 << 20

_NAME_PATTERN = r"step-(\d+)\.(\d+)\.([0-9a-f]+)"


class CheckpointName(NamedTuple):
    """The name of a checkpoint's directory. It is unique to a save, and names sort from oldest to newest."""

    branch: int
    step: int
    timestamp: int

    def __str__(self) -> str:
        return f"step-{self.step:08d}.{self.branch}.{self.timestamp:x}"

    @classmethod
    def new(cls, header: Header) -> Self:
        return cls(header.branch, header.step, time.time_ns() // 1000)

    @classmethod
    def parse(cls, text: str) -> Self | None:
        """Return None unless `text` is exactly what `str()` gives for some name."""
        match = re.fullmatch(_NAME_PATTERN, text)
        name = cls(int(match[2]), int(match[1]), int(match[3], 16)) if match else None
        return name if str(name) == text else None


class RankFile(Struct, frozen=True):
    """A rank's data file, which holds its chunks and then, from `index_start` to the end, its index."""

    size: Count
    index_start: Count
    index_checksum: bytes
    state_bytes: Count
    is_raw: bool  # all chunks are raw, so the file does not depend on a base


class Manifest(Struct, frozen=True):
    """The content of `manifest.json`, whose presence commits a checkpoint."""

    header: Header
    time: float
    files: list[RankFile]
    base: Annotated[str, Meta(pattern=f"^{_NAME_PATTERN}$")] | None = None  # always a full checkpoint
    delta: Count = 0  # the 1-based index among the deltas of `base`; 0 for a full checkpoint


class Listing(NamedTuple):
    published: list[CheckpointName]  # newest first; some may be corrupt
    unfinished: list[CheckpointName]


def select_data_files(files: Iterable[str]) -> list[str]:
    return sorted(file for file in files if re.fullmatch(r"rank-\d+\.data", file))


def list_checkpoints(storage: Storage) -> Listing:
    listing = Listing([], [])
    for name in sorted(filter(None, map(CheckpointName.parse, storage.list())), reverse=True):
        files = storage.list(str(name))
        if MANIFEST not in files and (PARTIAL_MANIFEST in files or not select_data_files(files)):
            listing.unfinished.append(name)
        else:
            listing.published.append(name)
    return listing


def read_manifest(storage: Storage, directory: str) -> Manifest:
    return decode_manifest(storage.read(f"{directory}/{MANIFEST}", 0, MAX_MANIFEST_BYTES), Manifest)


def read_newest_header(storage: Storage, published: Iterable[CheckpointName], branch: int) -> Header | None:
    """Return the header of the newest valid manifest of `branch`. `published` must be sorted newest first."""
    for name in published:
        if name.branch == branch:
            with suppress(CorruptCheckpointError):
                return read_manifest(storage, str(name)).header
    return None


Manifests = Mapping[CheckpointName, Manifest | None]  # of one branch; None for a corrupt manifest


def read_branch(storage: Storage, listing: Listing, branch: int) -> Manifests:
    manifests: dict[CheckpointName, Manifest | None] = {
        name: None for name in listing.published if name.branch == branch
    }
    for name in manifests:
        try:
            manifests[name] = read_manifest(storage, str(name))
        except CorruptCheckpointError:
            continue
    return manifests


def choose_base(
    manifests: Manifests, header: Header, deltas: int, keep_every_steps: int | None = None
) -> tuple[str | None, int]:
    """Return `Manifest.base` and `Manifest.delta` for the next checkpoint, or `(None, 0)` for a full one."""
    earlier = [name for name in manifests if name.step <= header.step]
    last = manifests[max(earlier)] if earlier else None
    if last is None or last.delta >= deltas or last.header.ranks != header.ranks:
        return None, 0
    base = last.base or str(max(earlier))
    # A corrupt base invalidates all of its deltas, so another full checkpoint must exist first.
    has_fallback = any(str(name) != base for name in _select_full(manifests, earlier))
    steps = {header.step, *(name.step for name in earlier if manifests[name])}
    if not has_fallback or header.step in _select_milestone_steps(steps, keep_every_steps):
        return None, 0
    return base, last.delta + 1


def select_prunable(
    manifests: Manifests,
    saved: CheckpointName,
    keep: int,
    keep_every_steps: int | None = None,
    protected_steps: Iterable[int] = (),
) -> list[CheckpointName]:
    """Return the checkpoints that can be removed now that `saved` is durable, with deltas before bases."""
    # For each valid checkpoint, the full checkpoint that it depends on: its base, or itself.
    full_checkpoints = {
        name: CheckpointName.parse(manifest.base) if manifest.base else name
        for name, manifest in manifests.items()
        if manifest
    }
    # If a step was saved again after a fallback, only the newer copy counts.
    by_step = {name.step: name for name in (*sorted(full_checkpoints), saved) if name.step <= saved.step}
    steps = sorted(by_step)
    recent = [by_step[step] for step in steps[-keep:]]
    kept = {*recent, *(name for name in manifests if name.step > saved.step)}
    # One recent checkpoint must share no file with `saved`. A superseded copy is the last choice.
    fallbacks = _select_full(
        manifests,
        (name for name in full_checkpoints if name.step <= saved.step and name != full_checkpoints[saved]),
    )
    if fallbacks and not {full_checkpoints[name] for name in recent}.intersection(fallbacks):
        kept.add(max(fallbacks, key=lambda name: (by_step[name.step] == name, name)))
    kept.update(by_step[step] for step in _select_milestone_steps(steps, keep_every_steps))
    for protected_step in protected_steps:
        if count := bisect_right(steps, protected_step):
            kept.add(by_step[steps[count - 1]])
    needed = kept | {full_checkpoints.get(name) for name in kept}
    return sorted(
        (name for name in manifests if name not in needed),
        key=lambda name: full_checkpoints.get(name) == name,
    )


def _select_full(manifests: Manifests, names: Iterable[CheckpointName]) -> list[CheckpointName]:
    return [name for name in names if (manifest := manifests[name]) and not manifest.base]


def _select_milestone_steps(steps: Iterable[int], keep_every_steps: int | None) -> set[int]:
    """Return the first of `steps` at or after each positive multiple of `keep_every_steps`."""
    if keep_every_steps is None:
        return set()
    first_by_interval = {step // keep_every_steps: step for step in sorted(steps, reverse=True)}
    return {step for interval, step in first_by_interval.items() if interval}
