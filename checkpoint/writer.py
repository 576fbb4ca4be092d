"""Writing a durable checkpoint: first the data, then the manifest that commits it, and only then pruning."""

import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import count
from numbers import Integral

import zstandard
from msgspec import Struct, msgpack, structs

from everstep.checkpoint import catalog, codec
from everstep.checkpoint.catalog import MANIFEST, PARTIAL_MANIFEST, CheckpointName, Manifest, RankFile
from everstep.checkpoint.format import (
    CheckpointError,
    CorruptCheckpointError,
    Header,
    Shard,
    StorageError,
    WriterPhase,
    compute_checksum,
    encode_manifest,
    read_chunks,
)
from everstep.checkpoint.reader import DurableShard, Index, StoredChunk, get_rank_file
from everstep.checkpoint.storage import Storage, with_retries


class PendingCheckpoint(Struct, frozen=True):
    """A checkpoint that has a directory but is not published. `base` and `delta` are as in `Manifest`."""

    directory: str
    header: Header
    base: str | None
    delta: int


class _BaseUnreadableError(CorruptCheckpointError):
    """The base of a delta checkpoint is corrupt or can't be read."""


class Writer:
    """Writes checkpoints to one `Storage`.

    A save calls `begin` once, `write` for each rank, `publish` once, and then `prune`. Each `write` may run
    in a different process. `publish` is the commit point: readers ignore a checkpoint until then.

    Args:
        storage: The directory of checkpoints.
        keep: The number of recent checkpoints that `prune` keeps.
        deltas: The maximum number of delta checkpoints after each full one.
        injection_hook: Called in each phase, for fault injection.
        fence: Called between listing and removing checkpoints. It must not return if another writer has taken
            over.
        thread_count: The number of threads that encode a delta. With 0 the calling thread encodes, which also
            works during interpreter shutdown, when a thread pool rejects new tasks.
        keep_every_steps: The first checkpoint at or after each multiple of it is full and is never pruned.
    """

    def __init__(
        self,
        storage: Storage,
        keep: int,
        deltas: int,
        injection_hook: Callable[[WriterPhase], None] = lambda _: None,
        fence: Callable[[], None] = lambda: None,
        thread_count: int = 0,
        keep_every_steps: int | None = None,
    ) -> None:
        if keep < 1 or deltas < 0:
            raise CheckpointError(
                f"keep must be 1 or more and deltas 0 or more, but keep={keep} and deltas={deltas}"
            )
        if keep_every_steps is not None and not (
            isinstance(keep_every_steps, Integral) and keep_every_steps > 0
        ):
            raise CheckpointError(
                f"keep_every_steps must be a positive integer or None, but is {keep_every_steps!r}"
            )
        self._storage = storage
        self._keep = keep
        self._deltas = deltas
        self._injection_hook = injection_hook
        self._fence = fence
        self._thread_count = thread_count
        self._keep_every_steps = keep_every_steps

    def choose_branch(self, step: int | None) -> int:
        """Return the branch for a save of `step`. Pruning never removes checkpoints of earlier branches.

        That is a new branch if `step` is None or precedes the newest checkpoint, or if a `Job` saved the
        newest branch. Otherwise it is the newest branch.
        """
        published = catalog.list_checkpoints(self._storage).published
        if not published:
            return 0
        newest = published[0]
        header = catalog.read_newest_header(self._storage, published, newest.branch)
        if step is None or step < newest.step or (header and header.is_from_job):
            return newest.branch + 1
        return newest.branch

    @with_retries
    def begin(self, header: Header) -> PendingCheckpoint:
        """Remove unfinished checkpoints, choose a base, and create the new checkpoint's directory."""
        listing = catalog.list_checkpoints(self._storage)
        with suppress(StorageError):  # `prune` tries again and reports the error
            self._discard_all(listing.unfinished)
        manifests = catalog.read_branch(self._storage, listing, header.branch)
        base, delta = catalog.choose_base(manifests, header, self._deltas, self._keep_every_steps)
        pending = PendingCheckpoint(str(CheckpointName.new(header)), header, base, delta)
        self._storage.make_directory(pending.directory)
        with self._storage.create(f"{pending.directory}/{PARTIAL_MANIFEST}"):
            return pending

    @with_retries
    def write(
        self, pending: PendingCheckpoint, rank: int, shard: Shard, *, compress: bool = True
    ) -> RankFile:
        """Write the data file of `rank`. If the base is corrupt or unreadable, write all chunks raw."""
        if pending.base:
            with suppress(_BaseUnreadableError):
                return self._write_rank_file(
                    pending, rank, shard, _DeltaBase(self._storage, pending.base, rank), compress
                )
        return self._write_rank_file(pending, rank, shard, None, compress=False)

    @with_retries
    def publish(self, pending: PendingCheckpoint, files: list[RankFile]) -> Manifest:
        """Commit the checkpoint by writing its manifest and renaming it."""
        is_delta = not all(file.is_raw for file in files)
        if is_delta:
            manifest = Manifest(pending.header, time.time(), files, pending.base, pending.delta)
        else:
            manifest = Manifest(pending.header, time.time(), files)
        with self._storage.create(f"{pending.directory}/{PARTIAL_MANIFEST}") as write:
            write(encode_manifest(manifest))
        self._injection_hook("publish")
        self._storage.rename(f"{pending.directory}/{PARTIAL_MANIFEST}", f"{pending.directory}/{MANIFEST}")
        return manifest

    @with_retries
    def prune(self, pending: PendingCheckpoint, protected_steps: Collection[int] = ()) -> None:
        """Remove unfinished checkpoints, and those of `pending`'s branch that are no longer needed.

        For each of `protected_steps`, the newest checkpoint at or before that step is also kept.
        """
        listing = catalog.list_checkpoints(self._storage)
        saved = CheckpointName.parse(pending.directory)
        manifests = catalog.read_branch(self._storage, listing, pending.header.branch)
        prunable = []
        if saved and manifests.get(saved):
            prunable = catalog.select_prunable(
                manifests, saved, self._keep, self._keep_every_steps, protected_steps
            )
        self._discard_all([*listing.unfinished, *prunable])

    @contextmanager
    def discard_on_error(self, pending: PendingCheckpoint | None) -> Iterator[None]:
        """Remove `pending` if the block raises, to free its space. If that fails, the next save does it."""
        try:
            yield
        except Exception:
            if pending:
                with suppress(CheckpointError):
                    self.discard(pending.directory)
            raise

    def discard(self, directory: str) -> None:
        """Remove a checkpoint. At every point of the removal it is either valid or marked as unfinished."""
        files = self._storage.list(directory)
        if MANIFEST in files:
            self._storage.rename(f"{directory}/{MANIFEST}", f"{directory}/{PARTIAL_MANIFEST}")
            self._injection_hook("prune")
        for file in (*catalog.select_data_files(files), PARTIAL_MANIFEST):
            self._storage.remove(f"{directory}/{file}")
        # keep a directory that holds files which everstep did not write
        if not self._storage.list(directory):
            self._storage.remove_directory(directory)

    def _discard_all(self, names: Iterable[CheckpointName]) -> None:
        """Try to remove each of `names`, and then raise the first error, if any."""
        self._fence()
        errors = []
        for name in names:
            try:
                self.discard(str(name))
            except StorageError as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def _write_rank_file(
        self, pending: PendingCheckpoint, rank: int, shard: Shard, base: "_DeltaBase | None", compress: bool
    ) -> RankFile:
        stored: list[StoredChunk] = []
        offset = 0
        with self._storage.create(get_rank_file(pending.directory, rank)) as write:
            for entry, data in _encode_chunks(shard, base, compress, self._thread_count):
                stored.append(structs.replace(entry, start=offset))
                write(data)
                offset += len(data)
                self._injection_hook("write")
            encoded_index = zstandard.compress(msgpack.encode(Index(shard.layout, stored)))
            write(encoded_index)
        state_bytes = sum(chunk.size for chunk in shard.chunks)
        is_raw = all(entry.encoding == "raw" for entry in stored)
        return RankFile(
            offset + len(encoded_index), offset, compute_checksum([encoded_index]), state_bytes, is_raw
        )


def _encode_chunks(
    shard: Shard, base: "_DeltaBase | None", compress: bool, thread_count: int
) -> Iterator[tuple[StoredChunk, codec.Buffer]]:
    """Yield the index entry and the stored bytes of each chunk, in order.

    If `thread_count` is positive, a pool encodes the following chunks while the caller writes one.
    """

    def encode_chunk(
        index: int, chunk_and_checksum: tuple[memoryview, bytes]
    ) -> tuple[StoredChunk, codec.Buffer]:
        chunk, checksum = chunk_and_checksum
        if base and (start := base.find_chunk(checksum)) is not None:
            return StoredChunk("same", 0, 0, checksum, None, start), b""
        if not (base and compress):
            return StoredChunk("raw", 0, len(chunk), checksum), chunk
        start, base_chunk = base.read_corresponding_chunk(index, len(chunk))
        encoding, data = codec.encode(chunk, shard.chunks[index].item_size, base_chunk)
        stored_checksum = None if encoding == "raw" else compute_checksum([data])
        return StoredChunk(encoding, 0, len(data), checksum, stored_checksum, start), data

    if not (base and thread_count):
        yield from map(encode_chunk, count(), read_chunks(shard))
        return
    futures: deque[Future[tuple[StoredChunk, codec.Buffer]]] = deque()
    with ThreadPoolExecutor(thread_count, "everstep-encode") as pool:
        for index, chunk_and_checksum in enumerate(read_chunks(shard, buffer_count=thread_count + 1)):
            futures.append(pool.submit(encode_chunk, index, chunk_and_checksum))
            if len(futures) > thread_count:
                yield futures.popleft().result()
        yield from map(Future.result, futures)


class _DeltaBase:
    """One rank's file in the base of a delta checkpoint.

    Each chunk that the delta refers to is read and verified, so the delta is valid when it is published.
    """

    def __init__(self, storage: Storage, directory: str, rank: int) -> None:
        try:
            self._shard = DurableShard(storage, directory, catalog.read_manifest(storage, directory), rank)
        except (CorruptCheckpointError, StorageError):
            raise _BaseUnreadableError from None
        self._by_checksum = {entry.checksum: index for index, entry in enumerate(self._shard.stored)}

    def find_chunk(self, chunk_checksum: bytes) -> int | None:
        """Return the offset of the chunk with `chunk_checksum` in the base's file, or None if it has none."""
        index = self._by_checksum.get(chunk_checksum)
        return None if index is None else self._read(index)[0]

    def read_corresponding_chunk(self, index: int, size: int) -> tuple[int, codec.Buffer | None]:
        """Return the offset and bytes of the base's chunk `index`, or `(0, None)` unless it has `size`."""
        chunks = self._shard.chunks
        if index < len(chunks) and chunks[index].size == size:
            return self._read(index)
        return 0, None

    def _read(self, index: int) -> tuple[int, codec.Buffer]:
        try:
            return self._shard.stored[index].start, self._shard.read_chunk(index)
        except (CorruptCheckpointError, StorageError):
            raise _BaseUnreadableError from None
