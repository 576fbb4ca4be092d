"""The structs, checksums and interfaces that snapshots in memory and durable checkpoints share.

A snapshot has a `Header` and one `Shard` for each rank. A shard consists of `Part`s, and each part's tensor
bytes are split into `Chunk`s. `docs/checkpoint-format.md` describes the bytes. The structs are stored by
field name or position, so their fields must not change. The CLI imports this module, so it imports neither
torch nor NumPy.
"""

import os
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import AbstractContextManager
from functools import lru_cache
from itertools import accumulate, count, cycle
from typing import Annotated, Any, Literal, Protocol

import msgspec
import xxhash
from msgspec import Meta, Raw, Struct, msgpack, structs

FORMAT_VERSION = 1
CHUNK_BYTES = 4 << 20
CHECKSUM_BYTES = 16
RESERVE_BYTES = 64 << 20  # left free on a disk, which may also hold the run's logs
DEFAULT_KEEP = 3
DEFAULT_DELTAS = 7
THREAD_COUNT = min(8, os.cpu_count() or 1)  # the threads that encode or decode one rank's chunks

WriterPhase = Literal["write", "publish", "prune"]

Count = Annotated[int, Meta(ge=0)]


class CheckpointError(Exception):
    """A checkpoint can't be saved, found or restored. The message gives the reason."""


class CorruptCheckpointError(CheckpointError):
    """A snapshot is incomplete or fails a checksum. An older snapshot may still be valid."""


class StorageError(CheckpointError):
    """A storage operation failed. The failure may be transient, so callers retry it."""


class UnauditedSteps(Struct, frozen=True):
    """The last steps of a snapshot, which some replica contributed to after its last passed audit."""

    first_step: int
    has_checkpoint: bool  # from before `first_step`


class Header(Struct, frozen=True):
    """The run and the step at which a snapshot was taken."""

    step: Count
    ranks: Annotated[int, Meta(ge=1)]
    branch: Count = 0  # increases with each `resume_from` and each rollback
    resumed_from: str | None = None
    lanes: int | None = None
    ended: bool = False  # `job.stop()` ended the run at this step
    facts: dict[str, str] = {}  # run metadata that a resume is compared with
    first_step: bytes = b""  # what a restarted replica needs to replay step 1 as a warm-up
    lane_groups: tuple[int, ...] = ()  # the lane count of each group; empty for one group
    shares_first_part: bool = False  # the first part is equal on all ranks, so only rank 0 stores it
    run_id: str | None = None  # of the run directory whose writer saved it
    unaudited: UnauditedSteps | None = None

    @property
    def is_from_job(self) -> bool:
        """True if a `Job` saved the snapshot, and False if `Checkpointer` or `CheckpointWriter` did."""
        return self.lanes is not None


class CheckpointRef(Struct, frozen=True):
    """The location of a published snapshot. Only reading the snapshot shows whether it is still valid."""

    location: str
    in_memory: bool = False
    is_implicit: bool = False  # an origin that the run continues from without `resume_from`


class Sources(Struct, frozen=True):
    """The locations and branches from which a run may restore its state."""

    url: str  # the directory of durable checkpoints
    memory: tuple[str, ...] = ()  # the directories that hold slots of the memory tier
    branch: int = 0
    origins: tuple[CheckpointRef, ...] = ()  # the checkpoints that `resume_from` selects
    launch_id: str = ""  # differs for each launch of the run
    trusted_steps: dict[int, int] = {}  # for each earlier branch, its last step that is still valid
    unused_branch: int = 0  # at launch, no run had a checkpoint on this branch or a later one
    rollback_origins: tuple[CheckpointRef, ...] = ()  # replace empty `origins` after a rollback

    def roll_back(self, *steps: int) -> "Sources":
        """Return the sources after a rollback to each of `steps`. Each rollback begins a branch."""
        branch = self.branch
        trusted_steps = self.trusted_steps
        for step in steps:
            trusted_steps = {earlier: min(limit, step) for earlier, limit in trusted_steps.items()}
            trusted_steps[branch] = step
            branch = max(branch + 1, self.unused_branch)
        origins = self.origins or (self.rollback_origins if steps else ())
        return structs.replace(self, branch=branch, trusted_steps=trusted_steps, origins=origins)

    def includes(self, branch: int, step: int) -> bool:
        """Return True if a snapshot of `step` on `branch` belongs to this run's history."""
        return branch == self.branch or step <= self.trusted_steps.get(branch, -1)


class ShardMetadata(Struct, frozen=True, array_like=True):
    """A tensor in a rank's bytes. For a `DTensor`, it also has the global shape and the shard's offsets."""

    path: str
    size: Count
    global_shape: list[int] | None = None
    offsets: list[int] | None = None


class Chunk(Struct, frozen=True, array_like=True):
    """The unit of checksums and compression. All of its elements have `item_size` bytes."""

    size: Annotated[int, Meta(ge=1, le=CHUNK_BYTES)]
    item_size: Annotated[int, Meta(ge=1, le=16)]


class Part(Struct, frozen=True):
    """Some top-level entries of the state tree. Their tensors are concatenated and split into chunks."""

    skeleton: bytes  # a `FlatState.tree_spec`
    tensors: list[ShardMetadata]
    chunks: list[Chunk]
    model_keys: dict[str, str] = {}  # the path of each key of `model.state_dict()`


class Shard(Protocol):
    """One rank's data in a snapshot."""

    @property
    def layout(self) -> bytes:
        """The shard's `list[Part]`, encoded with msgpack."""

    @property
    def chunks(self) -> Sequence[Chunk]: ...

    def read(self, index: int, into: Sequence[memoryview]) -> bytes:
        """Read chunk `index` into the views `into` and return its checksum.

        Raise `CorruptCheckpointError` if the bytes do not match the checksum.
        """


class StoredShard(Shard, Protocol):
    @property
    def checksums(self) -> Sequence[bytes]:
        """The checksum of each chunk, which is available without reading the chunk."""


class Snapshot(Protocol):
    """The saved state of all ranks at one step, in memory or in storage."""

    @property
    def header(self) -> Header: ...

    def open_shard(self, rank: int) -> AbstractContextManager[StoredShard]: ...


def compute_checksum(buffers: Iterable[bytes | memoryview]) -> bytes:
    hasher = xxhash.xxh3_128()
    for buffer in buffers:
        hasher.update(buffer)
    return hasher.digest()


def decode_parts(layout: bytes) -> list[Part]:
    return msgpack.decode(layout, type=list[Part])


def decode_chunks(layout: bytes) -> list[Chunk]:
    return [chunk for part in msgpack.decode(layout, type=list[_PartChunks]) for chunk in part.chunks]


class _PartChunks(Struct):
    """The `chunks` field of a `Part`. Decoding only this field skips the cost of decoding `tensors`."""

    chunks: list[Chunk]


def split_buffers[B: Sized](buffers: Iterable[B], sizes: Iterable[int]) -> Iterator[list[B]]:
    """Treat `buffers` as one byte stream, and yield the slices that cover each of `sizes` in order."""
    remaining_buffers = iter(buffers)
    remainder: Any = b""
    for size in sizes:
        views = []
        while size:
            while not len(remainder):
                remainder = next(remaining_buffers)
            views.append(remainder[:size])
            remainder = remainder[size:]
            size -= len(views[-1])
        yield views


def scatter_bytes(data: bytes | memoryview, into: Iterable[memoryview]) -> None:
    """Copy consecutive ranges of `data` into the views `into`."""
    remainder = memoryview(data)
    for view in into:
        view[:] = remainder[: len(view)]
        remainder = remainder[len(view) :]


def read_chunks(shard: Shard, buffer_count: int = 1) -> Iterator[tuple[memoryview, bytes]]:
    """Yield each chunk and its checksum. A chunk's buffer is reused `buffer_count` chunks later."""
    size = max((chunk.size for chunk in shard.chunks), default=0)
    ring = cycle(memoryview(bytearray(size)) for _ in range(buffer_count))
    for index, chunk, buffer in zip(count(), shard.chunks, ring):
        yield buffer[: chunk.size], shard.read(index, [buffer[: chunk.size]])


def create_range_reader(shard: Shard) -> Callable[[int, memoryview], None]:
    """Return a function `(start, into)` that fills `into` with the bytes of `shard` from offset `start`."""
    starts = [0, *accumulate(chunk.size for chunk in shard.chunks)]

    @lru_cache(maxsize=1)
    def read_chunk(index: int) -> memoryview:
        buffer = memoryview(bytearray(shard.chunks[index].size))
        shard.read(index, [buffer])
        return buffer

    def read_range(start: int, into: memoryview) -> None:
        while into:
            index = bisect_right(starts, start) - 1
            data = read_chunk(index)[start - starts[index] :][: len(into)]
            into[: len(data)] = data
            start += len(data)
            into = into[len(data) :]

    return read_range


def verify_snapshot(snapshot: Snapshot) -> None:
    """Read every chunk of every rank, and raise `CorruptCheckpointError` if one is invalid."""
    for rank in range(snapshot.header.ranks):
        with snapshot.open_shard(rank) as shard:
            for _ in read_chunks(shard):
                pass


class _ManifestEnvelope(Struct):
    checksum: str
    content: Raw


class _VersionField(Struct):
    version: int


def encode_manifest(manifest: Struct) -> bytes:
    """Encode `manifest` as JSON, with the format version and a checksum of the content."""
    content = msgspec.json.encode({"version": FORMAT_VERSION, **msgspec.structs.asdict(manifest)})
    return msgspec.json.encode(_ManifestEnvelope(compute_checksum([content]).hex(), Raw(content))) + b"\n"


def decode_manifest[T](data: bytes, manifest_type: type[T]) -> T:
    """Invert `encode_manifest`. An unknown format version raises `CheckpointError`, as it is not corrupt."""
    try:
        envelope = msgspec.json.decode(data, type=_ManifestEnvelope)
        if envelope.checksum != compute_checksum([bytes(envelope.content)]).hex():
            raise CorruptCheckpointError("its manifest fails its checksum")
        version = msgspec.json.decode(envelope.content, type=_VersionField).version
        if version != FORMAT_VERSION:
            raise CheckpointError(f"a checkpoint has format version {version}, which needs a newer everstep")
        return msgspec.json.decode(envelope.content, type=manifest_type)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise CorruptCheckpointError(f"its manifest can't be read: {error}") from None
