"""Staging: exposing one rank's state as chunks of bytes that another thread copies while training continues.

`Stager` runs on the training thread, and makes the large tensors copy-on-write instead of copying them.
`RankStager` runs on the save thread of a `Checkpointer`, and copies data that is equal on all ranks only
once.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any

import torch
from msgspec import Raw, msgpack
from torch import Tensor
from torch.distributed.tensor import DTensor

from everstep.checkpoint import memory, tensor_utils, torch_internals
from everstep.checkpoint.collectives import ObjectCollectives
from everstep.checkpoint.format import (
    CHUNK_BYTES,
    CheckpointError,
    Chunk,
    Part,
    ShardMetadata,
    compute_checksum,
    scatter_bytes,
    split_buffers,
)
from everstep.checkpoint.serialization import FlatState, digest_value, flatten, unflatten
from everstep.checkpoint.state import TrainingState
from everstep.checkpoint.tensor_utils import PLAIN_TYPES, Span, copy_to_host, get_span
from everstep.checkpoint.torch_internals import clone_copy_on_write, get_shard_offsets


@dataclass(frozen=True)
class Section:
    """An encoded `Part` and the memory of each of its chunks. `tensors` keeps the memory of `spans` alive."""

    encoded: bytes
    chunks: list[Chunk]
    spans: list[list[Span]]
    tensors: list[Tensor]


def get_shard_metadata(path: str, tensor: Tensor) -> ShardMetadata:
    size = tensor_utils.get_local_shard(tensor).nbytes
    if not isinstance(tensor, DTensor):
        return ShardMetadata(path, size)
    if any(placement.is_partial() for placement in tensor.placements):  # a partial sum has no offsets
        return ShardMetadata(path, size, list(tensor.shape))
    return ShardMetadata(path, size, list(tensor.shape), get_shard_offsets(tensor))


def create_section(
    flat: FlatState,
    model_keys: dict[str, str],
    describe_shard: Callable[[str, Tensor], ShardMetadata] = get_shard_metadata,
) -> Section:
    """Lay out the tensors of `flat` in chunks.

    Tensors are grouped by whether they are in `model_keys`, by `requires_grad` and by element size. So a
    frozen weight shares no chunk with a weight that changes, and a delta checkpoint can omit it.
    """
    model_paths = set(model_keys.values())

    def get_group_key(entry: tuple[str, Tensor]) -> tuple[bool, bool, int]:
        path, tensor = entry
        return path not in model_paths, tensor.requires_grad, tensor.element_size()

    entries = sorted(flat.tensors.items(), key=get_group_key)
    chunks = []
    for (*_, item_size), group in groupby(entries, key=get_group_key):
        size = sum(tensor_utils.get_local_shard(tensor).nbytes for _, tensor in group)
        chunks += [Chunk(min(CHUNK_BYTES, size - start), item_size) for start in range(0, size, CHUNK_BYTES)]
    part = Part(flat.tree_spec, [describe_shard(*entry) for entry in entries], chunks, model_keys)
    tensors = [
        tensor if tensor_utils.is_dense(tensor) else tensor_utils.view_bytes(tensor) for _, tensor in entries
    ]
    spans = list(split_buffers(map(get_span, tensors), (chunk.size for chunk in chunks)))
    return Section(msgpack.encode(part), chunks, spans, tensors)


class StagedState:
    """One rank's state as chunks that refer to live memory. It implements `Shard`.

    `owner` is any object that must stay alive for that memory to stay valid.
    """

    def __init__(self, sections: Sequence[Section], owner: object = None) -> None:
        self.sections = sections
        self.chunks = [chunk for section in sections for chunk in section.chunks]
        self._spans = [spans for section in sections for spans in section.spans]
        self._copy_on_write_shards: Sequence[Tensor] = ()
        self._clones: list[Tensor] = []
        self._storages: list[torch.UntypedStorage] = []
        self._owners = [owner]  # these keep the memory of the spans alive

    @property
    def layout(self) -> bytes:
        return msgpack.encode([Raw(section.encoded) for section in self.sections])

    def get_views(self, index: int) -> list[memoryview]:
        """Return the bytes of chunk `index`. From a GPU, they are copied on this thread's stream."""
        return copy_to_host(self._spans[index])

    def read(self, index: int, into: Sequence[memoryview]) -> bytes:
        """Copy chunk `index` into `into`. This is for a synchronous save, which training waits for."""
        scatter_bytes(b"".join(self.get_views(index)), into)
        return compute_checksum(into)

    def enable_copy_on_write(self, shards: Sequence[Tensor]) -> bool:
        """Make `shards` copy-on-write: a tensor that is written gets new memory, and the spans keep the old.

        Return False if a tensor can't get new memory, because PyTorch does not own its memory or a NumPy
        array points into it.
        """
        # With thousands of tensors, `map` takes half the time of a loop.
        self._copy_on_write_shards = shards
        self._storages = list(map(Tensor.untyped_storage, shards))
        if not all(map(torch.UntypedStorage.resizable, self._storages)):
            return False
        try:
            with torch.no_grad():
                self._clones.extend(map(clone_copy_on_write, shards))
        except RuntimeError:
            self.disable_copy_on_write()
            return False
        return True

    def disable_copy_on_write(self) -> None:
        """End copy-on-write. From this call until the chunks are copied, nothing may write the tensors.

        Call it on the training thread before another thread reads the tensors, because leaving copy-on-write
        is not thread-safe.
        """
        # The clone of a tensor that was written or rebound is now the only owner of the staged memory.
        self._owners += [
            clone
            for shard, clone, storage in zip(
                self._copy_on_write_shards, self._clones, self._storages, strict=False
            )
            if shard.untyped_storage() is not storage or not torch_internals.is_copy_on_write(shard)
        ]
        self._clones.clear()
        # Each other storage is now its memory's only owner, so `data_ptr` ends copy-on-write with no copy.
        list(map(torch.UntypedStorage.data_ptr, self._storages))


@dataclass(frozen=True)
class StagingResult:
    staged_state: StagedState
    small: FlatState  # the entries that `TrainingState.capture` copied immediately
    is_copy_on_write: bool  # if False, `staged_state` must be copied before training continues


class Stager:
    """Stages a `TrainingState`. It caches the layout of the large tensors, which is slow to compute."""

    def __init__(self, state: TrainingState) -> None:
        self._state = state
        self._cached_layout: tuple[list[object], Section] | None = None

    def stage(self, *, copy_on_write: bool) -> StagingResult:
        """Capture the state. If `copy_on_write` is true, try to make the large tensors copy-on-write."""
        large, small = self._state.capture(for_export=True)
        layout_key: list[object] = []
        shards: list[Tensor] = []
        is_cacheable = _collect_layout_key([large], layout_key, shards)
        if is_cacheable and self._cached_layout and self._cached_layout[0] == layout_key:
            section = self._cached_layout[1]
        else:
            section = create_section(flatten(large), self._state.parameter_keys)
            is_cacheable = is_cacheable and all(map(tensor_utils.is_dense, shards))
            self._cached_layout = (layout_key, replace(section, tensors=[])) if is_cacheable else None
        staged_state = StagedState(
            [section, create_section(small, self._state.get_buffer_keys())], owner=large
        )
        is_copy_on_write = copy_on_write and is_cacheable and staged_state.enable_copy_on_write(shards)
        return StagingResult(staged_state, small, is_copy_on_write)


def _collect_layout_key(values: Sequence[Any], layout_key: list[object], shards: list[Tensor]) -> bool:
    """Append the tensors in `values` to `shards`, and items that identify their layout to `layout_key`.

    Return False if a value has a type whose changes the key can't represent.
    """
    for value in values:
        is_plain = type(value) in PLAIN_TYPES
        if is_plain or isinstance(value, Tensor):  # `isinstance` is slow on tensors
            shard = value if is_plain else tensor_utils.get_local_shard(value)
            if type(shard) not in PLAIN_TYPES and (inner := tensor_utils.get_inner_tensors(shard)):
                layout_key += type(shard), repr(shard.__tensor_flatten__()), value.requires_grad  # type: ignore[union-attr]
                _collect_layout_key(list(inner.values()), layout_key, shards)
                continue
            shards.append(shard)
            layout_key += (
                shard.data_ptr(),
                hash((shard.shape, shard.stride(), shard.dtype)),
                value.requires_grad,
            )
        elif isinstance(value, dict | list | tuple):
            entries = list(value.values()) if isinstance(value, dict) else value
            layout_key += len(value), *(value if isinstance(value, dict) else ())
            if not _collect_layout_key(entries, layout_key, shards):
                return False
        elif value is None or isinstance(value, int | float | str):
            layout_key.append(repr(value))
        else:
            return False
    return True


@dataclass(frozen=True)
class StagedRank:
    """The result of `RankStager.copy_state` on one rank."""

    shard: memory.StagedShard | None  # `None` if rank 0 saves for this rank
    rank_count: int  # the number of ranks that write a data file
    shares_first_part: bool = False  # see `Header`


class RankStager:
    """Copies a staged state to a file in memory, and omits data that is equal to rank 0's.

    Until it finds that the large parts differ, it compares the ranks at each save. Rank 0 copies its state
    while the other ranks compute digests.
    """

    def __init__(self, collectives: ObjectCollectives, file_descriptor: int, is_sharded: bool) -> None:
        self._collectives = collectives
        self._file_descriptor = file_descriptor
        self.stages_all_ranks = is_sharded or collectives.size == 1

    def copy_state(self, staging_result: StagingResult) -> StagedRank:
        """Copy the data that this rank must save. All ranks must call it.

        The comparison ignores the tree's "state" entry. So unless `stages_all_ranks` is true, the caller must
        save the ranks' differences in that entry itself.
        """
        collectives = self._collectives
        staged_state = staging_result.staged_state
        if self.stages_all_ranks:
            return StagedRank(
                collectives.run_collectively(partial(self._copy_to_file, staged_state)), collectives.size
            )
        shard, digests = collectives.run_collectively(partial(self._compute_digests, staging_result))
        digests_by_rank = collectives.all_gather_object(digests, tuple[bytes, str])
        large_digests = {large_digest for large_digest, _ in digests_by_rank}
        small_digests = {small_digest for _, small_digest in digests_by_rank}
        if len(large_digests) == len(small_digests) == 1:
            return StagedRank(shard, 1)
        self.stages_all_ranks = len(large_digests) > 1
        local_state = staged_state if self.stages_all_ranks else StagedState(staged_state.sections[1:])
        shard = collectives.run_collectively(lambda: shard or self._copy_to_file(local_state))
        return StagedRank(shard, collectives.size, shares_first_part=not self.stages_all_ranks)

    def _compute_digests(
        self, staging_result: StagingResult
    ) -> tuple[memory.StagedShard | None, tuple[bytes, str]]:
        """Return rank 0's copy, and digests of the large part and of the small part without `state`."""
        staged_state = staging_result.staged_state
        small = staging_result.small
        large = staged_state.sections[0]
        shard = self._copy_to_file(staged_state) if self._collectives.rank == 0 else None
        checksums = (
            shard.checksums[index] if shard else compute_checksum(staged_state.get_views(index))
            for index in range(len(large.chunks))
        )
        tree = unflatten(small.tree_spec, lambda path, _: small.tensors[path])
        del tree["state"]
        return shard, (compute_checksum([large.encoded, *checksums]), digest_value(tree))

    def _copy_to_file(self, staged_state: StagedState) -> memory.StagedShard:
        descriptor = self._file_descriptor
        try:
            checksums = list(
                memory.copy_chunks(descriptor, map(staged_state.get_views, range(len(staged_state.chunks))))
            )
        except OSError as error:
            raise CheckpointError(f"can't copy the state: {error}") from None
        return memory.StagedShard(
            staged_state.layout,
            staged_state.chunks,
            memory.get_chunk_locations(descriptor, staged_state.chunks),
            checksums,
        )
