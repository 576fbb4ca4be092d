"""The memory tier, which holds recent snapshots in shared memory.

A slot is a directory that holds one snapshot. Each rank's chunks are divided into stripes, and each replica
writes one stripe, so that the replicas share the cost of the copy. A manifest, written last, commits the
slot.
"""

import ctypes
import errno
import os
import shutil
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from typing import BinaryIO

import psutil
from msgspec import Struct

from everstep.checkpoint.format import (
    CHECKSUM_BYTES,
    RESERVE_BYTES,
    Chunk,
    CorruptCheckpointError,
    Header,
    compute_checksum,
    decode_chunks,
    decode_manifest,
    encode_manifest,
    split_buffers,
)
from everstep.checkpoint.nfs import read_shared_file, revalidate_path

SLOT_COUNT = 3  # the newest valid snapshot, one that the durable writer reads, and one being written

_SHARED_MEMORY = Path("/dev/shm")
_DATA_LOADER_RESERVE_BYTES = 1 << 30  # data loaders crash when shared memory is full
_MANIFEST = "manifest.json"
_READ_BLOCK_BYTES = 512 << 10  # read and hashed at a time, so that the hash finds the bytes in the CPU cache
_IOV_MAX = os.sysconf("SC_IOV_MAX")
_MFD_CLOEXEC = 1

Views = Sequence[memoryview]


class SlotManifest(Struct, frozen=True):
    """The content of a slot's `manifest.json`. It is stored by field name, and outlives a launch."""

    header: Header
    stripes: int
    seals: list[bytes]  # for each rank, the checksum of the checksums of its layout and of its stripes


def list_slots(directory: Path) -> list[Path]:
    return [directory / f"slot-{index}" for index in range(SLOT_COUNT)]


def get_stripe_ranges(chunks: Sequence[Chunk], stripe_count: int) -> list[range]:
    """Divide `chunks` into `stripe_count` ranges of consecutive indices, with about equal byte counts."""
    starts = [0, *accumulate(chunk.size for chunk in chunks)]
    boundaries = [
        bisect_left(starts, starts[-1] * index // stripe_count) for index in range(stripe_count + 1)
    ]
    return [range(*pair) for pair in pairwise(boundaries)]


def create_anonymous_file() -> BinaryIO:
    """Create a file in memory that does not count against the size limit of `/dev/shm`.

    It calls libc, because conda's Python has no `os.memfd_create`.
    """
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"everstep", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return os.fdopen(descriptor, "rb")


def transfer_buffers(
    system_call: Callable[[int, Views, int], int], descriptor: int, views: Views, offset: int
) -> None:
    """Repeat `system_call`, which is `os.pwritev` or `os.preadv`, until it has transferred all of `views`.

    One call transfers many tensors with the GIL released.
    """
    remaining = list(views)
    while remaining:
        byte_count = system_call(descriptor, remaining[:_IOV_MAX], offset)
        if not byte_count:
            raise CorruptCheckpointError(f"one of its files is truncated at offset {offset}")
        offset += byte_count
        index = 0  # of the first view that is not complete
        while index < len(remaining) and byte_count >= len(remaining[index]):
            byte_count -= len(remaining[index])
            index += 1
        if index == len(remaining):
            return
        remaining = [remaining[index][byte_count:], *remaining[index + 1 :]]


def copy_chunks(descriptor: int, chunks: Iterable[Views]) -> Iterator[bytes]:
    """Write `chunks` contiguously from offset 0, and yield the checksum of each."""
    offset = 0
    for views in chunks:
        checksum = compute_checksum(views)  # first, so that the copy finds the chunk in the cache
        transfer_buffers(os.pwritev, descriptor, views, offset)
        offset += sum(map(len, views))
        yield checksum


def require_capacity(slot: Path, snapshot_bytes: int) -> None:
    """Raise `OSError` (ENOSPC) unless the file system of `slot` can hold snapshots of `snapshot_bytes`.

    Shared memory must hold all slots and a large reserve. A disk is the last resort, so it must hold only
    one.
    """
    directory = slot.parent
    free_bytes = shutil.disk_usage(directory).free
    if _SHARED_MEMORY.exists() and directory.stat().st_dev == _SHARED_MEMORY.stat().st_dev:
        available_bytes = min(free_bytes, psutil.virtual_memory().available) + _count_stripe_bytes(
            list_slots(directory)
        )
        required_bytes = SLOT_COUNT * snapshot_bytes + max(_DATA_LOADER_RESERVE_BYTES, available_bytes // 4)
    else:
        available_bytes = free_bytes + _count_stripe_bytes([slot])
        required_bytes = snapshot_bytes + RESERVE_BYTES
    if required_bytes > available_bytes:
        raise OSError(
            errno.ENOSPC,
            f"{directory.parent} has only {available_bytes >> 20} MiB free, and needs {required_bytes >> 20}",
        )


def _count_stripe_bytes(slots: Iterable[Path]) -> int:
    size = 0
    for file in (file for slot in slots for file in slot.glob("*.stripe-*")):
        with suppress(FileNotFoundError):  # another rank is removing stale stripes
            size += file.stat().st_size
    return size


def prepare_slot(slot: Path, rank_count: int, stripe_count: int) -> None:
    """Prepare `slot` for a new snapshot: remove its manifest, and the stripes that won't be overwritten.

    Every rank that writes to the slot calls this first.
    """
    slot.mkdir(exist_ok=True)
    revalidate_path(slot / _MANIFEST).unlink(missing_ok=True)
    for file in slot.glob("rank-*.stripe-*"):
        rank, stripe = (int(component.partition("-")[2]) for component in file.name.split("."))
        if rank >= rank_count or stripe >= stripe_count:
            file.unlink(missing_ok=True)


def write_stripe(
    slot: Path, rank: int, stripe: int, chunks: Iterable[Views], size: int, injection_hook: Callable[[], None]
) -> bytes:
    """Write `chunks`, which total `size` bytes, followed by their checksums. Return a checksum of those."""
    # The file is not truncated first, so that its pages are allocated only once. Each stripe has its own
    # file, because the kernel serializes writes to one file.
    descriptor = os.open(slot / f"rank-{rank}.stripe-{stripe}", os.O_WRONLY | os.O_CREAT, 0o600)
    try:
        checksums = b"".join(copy_chunks(descriptor, chunks))
        injection_hook()
        transfer_buffers(os.pwritev, descriptor, [memoryview(checksums)] if checksums else [], size)
        os.ftruncate(descriptor, size + len(checksums))
    finally:
        os.close(descriptor)
    return compute_checksum([checksums])


def write_layout(slot: Path, rank: int, layout: bytes) -> bytes:
    """Write the `Shard.layout` of `rank`, and return its checksum."""
    (slot / f"rank-{rank}.layout").write_bytes(layout)
    return compute_checksum([layout])


def publish_slot(slot: Path, manifest: SlotManifest) -> None:
    """Commit the snapshot in `slot` by writing its manifest atomically."""
    temporary_path = revalidate_path(slot / f"{_MANIFEST}.partial")
    temporary_path.write_bytes(encode_manifest(manifest))
    temporary_path.replace(slot / _MANIFEST)


def is_published(slot: Path) -> bool:
    return revalidate_path(slot / _MANIFEST).exists()


@dataclass(frozen=True)
class StagedShard:
    """One rank's chunks in open files. It implements `StoredShard`."""

    layout: bytes
    chunks: Sequence[Chunk]
    locations: Sequence[tuple[int, int]]  # a file descriptor and an offset for each chunk
    checksums: Sequence[bytes]

    def read(self, index: int, into: Views) -> bytes:
        descriptor, offset = self.locations[index]
        size = self.chunks[index].size

        def read_blocks() -> Iterator[memoryview]:
            starts = range(0, size, _READ_BLOCK_BYTES)
            blocks = split_buffers(into, (min(_READ_BLOCK_BYTES, size - start) for start in starts))
            for start, views in zip(starts, blocks, strict=True):
                transfer_buffers(os.preadv, descriptor, views, offset + start)
                yield from views

        if compute_checksum(read_blocks()) != self.checksums[index]:
            raise CorruptCheckpointError(f"chunk {index} fails its checksum")
        return self.checksums[index]


def get_chunk_locations(descriptor: int, chunks: Sequence[Chunk]) -> list[tuple[int, int]]:
    """Return `StagedShard.locations` for `chunks` that are contiguous from offset 0 of one file."""
    return [(descriptor, offset) for offset in accumulate((chunk.size for chunk in chunks), initial=0)][:-1]


class SlotSnapshot:
    """The snapshot in a published slot. It implements `Snapshot`."""

    def __init__(self, slot: Path) -> None:
        self._slot = slot
        with _report_as_corrupt():
            self._manifest = decode_manifest(read_shared_file(slot / _MANIFEST), SlotManifest)
        self.header = self._manifest.header

    @contextmanager
    def open_shard(self, rank: int) -> Iterator[StagedShard]:
        with ExitStack() as files:
            with _report_as_corrupt():
                shard = self._open_files(rank, files)
            yield shard

    def _open_files(self, rank: int, files: ExitStack) -> StagedShard:
        layout = (self._slot / f"rank-{rank}.layout").read_bytes()
        chunks = decode_chunks(layout)
        locations = []
        checksum_tables = []
        for index, stripe in enumerate(get_stripe_ranges(chunks, self._manifest.stripes)):
            descriptor = files.enter_context((self._slot / f"rank-{rank}.stripe-{index}").open("rb")).fileno()
            stripe_chunks = chunks[stripe.start : stripe.stop]
            locations += get_chunk_locations(descriptor, stripe_chunks)
            checksum_tables.append(
                os.pread(
                    descriptor,
                    CHECKSUM_BYTES * len(stripe_chunks),
                    sum(chunk.size for chunk in stripe_chunks),
                )
            )
        rank_checksum = compute_checksum(compute_checksum([data]) for data in (layout, *checksum_tables))
        if rank_checksum != self._manifest.seals[rank]:
            raise CorruptCheckpointError(f"the layout or a stripe of rank {rank} fails its checksum")
        checksum_table = b"".join(checksum_tables)
        checksums = [
            checksum_table[start : start + CHECKSUM_BYTES]
            for start in range(0, len(checksum_table), CHECKSUM_BYTES)
        ]
        return StagedShard(layout, chunks, locations, checksums)


@contextmanager
def _report_as_corrupt() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise CorruptCheckpointError(f"it can't be read: {error}") from None
