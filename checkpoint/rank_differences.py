"""Finding the unsharded weights and optimizer state that differ between the ranks of a snapshot."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

from everstep.checkpoint.format import (
    CHUNK_BYTES,
    CheckpointError,
    Snapshot,
    StoredShard,
    create_range_reader,
    decode_parts,
)
from everstep.checkpoint.serialization import TensorPlaceholder, decode_tree_spec

WEIGHT_ENTRIES = ("parameters",)
OPTIMIZER_ENTRIES = ("optimizer state", "optimizers")


def require_equal_ranks(snapshot: Snapshot, entries: Sequence[str]) -> None:
    """Raise unless the unsharded values under the top-level keys `entries` are equal on all ranks."""
    if snapshot.header.ranks == 1:
        return
    with snapshot.open_shard(0) as first_shard:
        first = _RankContents(first_shard, entries)
        for rank in range(1, snapshot.header.ranks):
            with snapshot.open_shard(rank) as shard:
                name = first.find_difference(_RankContents(shard, entries))
            if name:
                raise CheckpointError(
                    f"{name} differs between ranks 0 and {rank} of the checkpoint, so it has no single "
                    f"value to reshard or export. Restore it with {snapshot.header.ranks} ranks and the "
                    "same sharding, or make it a DTensor."
                )


class _RankContents:
    """The leaves of one rank's saved tree, by display name, with access to their bytes."""

    def __init__(self, shard: StoredShard, entries: Sequence[str]) -> None:
        parts = decode_parts(shard.layout)
        tree = decode_tree_spec(part.skeleton for part in parts)
        tensors = [tensor for part in parts for tensor in part.tensors]
        starts = accumulate((tensor.size for tensor in tensors), initial=0)
        self._ranges = {
            tensor.path: range(start, start + tensor.size)
            for tensor, start in zip(tensors, starts, strict=False)
        }
        self._chunk_starts = list(accumulate((chunk.size for chunk in shard.chunks), initial=0))
        self._checksums = shard.checksums
        self._read_range = create_range_reader(shard)
        self._leaves = {
            name: leaf
            for root_name, root in _iterate_roots(tree, entries)
            for name, leaf in _iterate_leaves(root_name, root)
        }

    def find_difference(self, other: "_RankContents") -> str | None:
        """Return the name of the first unsharded leaf that differs from `other`'s, or None."""
        for name in self._leaves | other._leaves:
            if name not in self._leaves or name not in other._leaves:
                return name
            local, remote = self._leaves[name], other._leaves[name]
            if not (isinstance(local, TensorPlaceholder) and isinstance(remote, TensorPlaceholder)):
                if repr(local) != repr(remote):
                    return name
            elif not local.spec.sharding and not self._has_equal_tensor(local, other, remote):
                return name
        return None

    def _has_equal_tensor(
        self, local: TensorPlaceholder, other: "_RankContents", remote: TensorPlaceholder
    ) -> bool:
        if local.spec != remote.spec:
            return False
        local_range, remote_range = self._ranges[local.path], other._ranges[remote.path]
        if self._identify_range(local_range) == other._identify_range(remote_range):
            return True
        return all(
            self._read_bytes(local_range[offset : offset + CHUNK_BYTES])
            == other._read_bytes(remote_range[offset : offset + CHUNK_BYTES])
            for offset in range(0, len(local_range), CHUNK_BYTES)
        )

    def _identify_range(self, byte_range: range) -> tuple[int, Sequence[bytes]]:
        """Return the range's offset in its first chunk and its chunks' checksums, which need no data read."""
        first = bisect_right(self._chunk_starts, byte_range.start) - 1
        end = bisect_left(self._chunk_starts, byte_range.stop)
        return byte_range.start - self._chunk_starts[first], self._checksums[first:end]

    def _read_bytes(self, byte_range: range) -> bytearray:
        data = bytearray(len(byte_range))
        self._read_range(byte_range.start, memoryview(data))
        return data


def _iterate_roots(tree: dict[str, Any], entries: Sequence[str]) -> Iterator[tuple[str, Any]]:
    if "parameters" in entries:
        yield from ((f"the parameter {name}", value) for name, value in tree["parameters"].items())
    if "optimizer state" in entries:
        for index, (state, names) in enumerate(zip(tree["optimizer state"], tree["optimized"], strict=True)):
            names_by_index = dict(enumerate(names))
            for key, value in state.items():
                yield f"optimizer {index}'s state[{names_by_index.get(key, key)!r}]", value
    if "optimizers" in entries:
        yield from (
            (f"optimizer {index}'s state_dict()", value) for index, value in enumerate(tree["optimizers"])
        )


def _iterate_leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, TensorPlaceholder) and value.inner:
        for attribute, inner in value.inner.items():
            yield from _iterate_leaves(f"{name}.{attribute}", inner)
    elif isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for key, item in items:
            yield from _iterate_leaves(f"{name}[{key!r}]", item)
    else:
        yield name, value
