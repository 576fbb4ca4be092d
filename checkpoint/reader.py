"""Finding snapshots in memory and in storage, and reading durable checkpoints."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import zstandard
from msgspec import Raw, Struct, msgpack

from everstep.checkpoint import codec, memory
from everstep.checkpoint.catalog import MANIFEST, CheckpointName, Manifest, list_checkpoints, read_manifest
from everstep.checkpoint.foreign import reject_foreign_checkpoint
from everstep.checkpoint.format import (
    CheckpointError,
    CheckpointRef,
    CorruptCheckpointError,
    Count,
    Snapshot,
    Sources,
    StorageError,
    StoredShard,
    compute_checksum,
    decode_chunks,
    scatter_bytes,
)
from everstep.checkpoint.storage import Storage, get_absolute_url
from everstep.checkpoint.suspects import select_suspect


class StoredChunk(Struct, frozen=True, array_like=True):
    """The location and encoding of a chunk in a rank's data file, where chunks are contiguous."""

    encoding: codec.Encoding
    start: Count
    size: Count
    checksum: bytes  # of the decoded chunk
    stored_checksum: bytes | None = None  # of the stored bytes, if they are compressed
    base_start: Count = 0  # the offset in the base's file, where all chunks are raw


class Index(Struct, frozen=True):
    """The table of contents at the end of a rank's data file."""

    layout: bytes
    stored: list[StoredChunk]


def get_rank_file(directory: str, rank: int) -> str:
    return f"{directory}/rank-{rank}.data"


class DurableShard:
    """One rank's data file in a durable checkpoint. It implements `StoredShard`."""

    def __init__(self, storage: Storage, directory: str, manifest: Manifest, rank: int) -> None:
        self._storage = storage
        self._path = get_rank_file(directory, rank)
        self._base_path = get_rank_file(manifest.base or "", rank)
        entry = manifest.files[rank]
        # Check the size first, because an object store reports a read past the end as a transient error.
        size = storage.list(directory).get(self._path.rpartition("/")[2])
        if size != entry.size:
            problem = "is missing" if size is None else f"has {size} bytes, and should have {entry.size}"
            raise CorruptCheckpointError(f"{self._path} {problem}")
        encoded_index = self._read_exactly(self._path, entry.index_start, entry.size - entry.index_start)
        if compute_checksum([encoded_index]) != entry.index_checksum:
            raise CorruptCheckpointError(f"the index of {self._path} fails its checksum")
        index = msgpack.decode(zstandard.decompress(encoded_index), type=Index)
        self.layout = index.layout
        self.stored = index.stored
        self.chunks = decode_chunks(index.layout)
        self.checksums = [entry.checksum for entry in index.stored]

    def read_chunk(self, index: int) -> codec.Buffer:
        """Read, decode and verify chunk `index`."""
        entry = self.stored[index]
        size = self.chunks[index].size
        item_size = self.chunks[index].item_size
        stored = self._read_exactly(self._path, entry.start, entry.size)
        if entry.stored_checksum and compute_checksum([stored]) != entry.stored_checksum:
            raise CorruptCheckpointError(f"chunk {index} of {self._path} fails its checksum")
        chunk = codec.decode(
            entry.encoding,
            stored,
            item_size,
            lambda: self._read_exactly(self._base_path, entry.base_start, size),
        )
        if compute_checksum([chunk]) != entry.checksum:
            corrupt_path = self._base_path if entry.encoding in ("same", "difference") else self._path
            raise CorruptCheckpointError(f"chunk {index} of {corrupt_path} fails its checksum")
        return chunk

    def read(self, index: int, into: Sequence[memoryview]) -> bytes:
        scatter_bytes(self.read_chunk(index), into)
        return self.stored[index].checksum

    def _read_exactly(self, file: str, start: int, size: int) -> bytes:
        data = self._storage.read(file, start, size) if size else b""
        if len(data) != size:
            raise CorruptCheckpointError(f"{file} is truncated: read {len(data)} of {size} bytes at {start}")
        return data


class _JoinedShard:
    """A rank's shard if `Header.shares_first_part`: rank 0's first part, followed by the rank's own parts."""

    def __init__(self, first: DurableShard, local: DurableShard) -> None:
        self._first = first
        self._local = local
        shared_part = msgpack.decode(first.layout, type=list[Raw])[:1]
        self._shared_count = len(decode_chunks(msgpack.encode(shared_part)))
        self.layout = msgpack.encode([*shared_part, *msgpack.decode(local.layout, type=list[Raw])])
        self.chunks = [*first.chunks[: self._shared_count], *local.chunks]
        self.checksums = [*first.checksums[: self._shared_count], *local.checksums]

    def read(self, index: int, into: Sequence[memoryview]) -> bytes:
        if index < self._shared_count:
            return self._first.read(index, into)
        return self._local.read(index - self._shared_count, into)


class Checkpoint:
    """A durable checkpoint. It implements `Snapshot`."""

    def __init__(self, storage: Storage, directory: str) -> None:
        self._storage = storage
        self._directory = directory
        self.manifest = read_manifest(storage, directory)
        self.header = self.manifest.header

    @contextmanager
    def open_shard(self, rank: int) -> Iterator[StoredShard]:
        open_file = partial(DurableShard, self._storage, self._directory, self.manifest)
        if rank > 0 and self.header.shares_first_part:
            yield _JoinedShard(open_file(0), open_file(rank))
        else:
            yield open_file(rank)


def open_snapshot(ref: CheckpointRef) -> Snapshot:
    """Read the manifest of the snapshot at `ref`, in either tier."""
    if ref.in_memory:
        return memory.SlotSnapshot(Path(ref.location))
    parent, _, directory = ref.location.rpartition("/")
    return Checkpoint(Storage(parent or "/"), directory)


def list_candidates(sources: Sources) -> list[CheckpointRef]:
    """Return the snapshots that a run may restore: newest first, and memory before storage for equal steps.

    Slots with a corrupt manifest come first, so that the restore reports them. `sources.origins` come last.
    """
    staged, unreadable = list_staged_snapshots(sources.memory)
    try:
        names = list_checkpoints(Storage(sources.url)).published
    except StorageError:
        if not any(sources.includes(name.branch, name.step) for name, _ in staged):
            raise
        names = []  # a storage outage must not end a job whose state is in memory
    stored = [(name, CheckpointRef(f"{sources.url}/{name}")) for name in names]
    ranked = sorted([*staged, *stored], key=lambda entry: -entry[0].step)
    return [
        *unreadable,
        *(ref for name, ref in ranked if sources.includes(name.branch, name.step)),
        *sources.origins,
    ]


def list_staged_snapshots(
    directories: Iterable[str],
) -> tuple[list[tuple[CheckpointName, CheckpointRef]], list[CheckpointRef]]:
    """Return the published slots in `directories` that have a valid manifest, and those that don't."""
    staged = []
    unreadable = []
    for slot in (slot for directory in directories for slot in memory.list_slots(Path(directory))):
        ref = CheckpointRef(str(slot), in_memory=True)
        try:
            header = open_snapshot(ref).header
            staged.append((CheckpointName(header.branch, header.step, 0), ref))
        except CorruptCheckpointError:
            if memory.is_published(slot):
                unreadable.append(ref)
    return staged, unreadable


def find_checkpoints_at(location: str, step: int | None = None) -> list[CheckpointRef]:
    """Return the checkpoints at `location`, newest first, as `select_checkpoints` chooses them.

    `location` is one checkpoint, a directory of checkpoints, or a run directory.
    """
    url = get_absolute_url(location)
    storage = Storage(url)
    contents = storage.list()
    if MANIFEST in contents or CheckpointName.parse(url.rpartition("/")[2]):
        if step is not None and open_snapshot(CheckpointRef(url)).header.step != step:
            raise CheckpointError(f"{url} is not a checkpoint of step {step}")
        return [CheckpointRef(url)]
    names = list_checkpoints(storage).published
    if not names and "checkpoints" in contents and not storage.is_file():  # a run directory
        return find_checkpoints_at(f"{url}/checkpoints", step)
    if not names:
        reject_foreign_checkpoint(storage)
        raise CheckpointError(f"there is no checkpoint in {url}")
    return select_checkpoints(url, names, step)


def select_checkpoints(url: str, names: list[CheckpointName], step: int | None = None) -> list[CheckpointRef]:
    """Return the checkpoints of the newest branch, or those of `step` in the newest branch that has it.

    `names` must be sorted newest first. Checkpoints that a rollback has undone are never selected.
    """
    matching = [name for name in names if step in (None, name.step)]
    if not matching:
        steps = ", ".join(map(str, sorted({name.step for name in names})))
        raise CheckpointError(f"{url} has no checkpoint of step {step}. It has steps {steps}.")
    suspect_names = select_suspect(Storage(url), matching)
    trusted = [name for name in matching if name not in suspect_names]
    if not trusted:
        raise CheckpointError(
            f"{url}/{matching[0]} may contain wrong gradients: a later audit failed. "
            "To use it anyway, give its path."
        )
    return [CheckpointRef(f"{url}/{name}") for name in trusted if name.branch == trusted[0].branch]


def use_first_valid[T](
    candidates: Iterable[CheckpointRef], use: Callable[[CheckpointRef], T]
) -> tuple[T, CheckpointRef, list[str]]:
    """Call `use` on each candidate until a call does not raise `CorruptCheckpointError`.

    Return that call's result, its candidate, and a message for each corrupt candidate before it.
    """
    problems: list[str] = []
    for ref in candidates:
        try:
            return use(ref), ref, problems
        except CorruptCheckpointError as error:
            problems.append(f"{ref.location} is damaged: {error}")
    raise CheckpointError("\n  ".join(["no checkpoint is valid:", *problems]))
