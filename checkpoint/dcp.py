"""Adapters between everstep's checkpoint format and `torch.distributed.checkpoint` (DCP).

`CheckpointReader` and `CheckpointWriter` implement DCP's storage interfaces.
"""

import io
import os
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, groupby
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint import ChunkStorageMetadata, TensorStorageMetadata
from torch.distributed.checkpoint.metadata import TensorProperties
from torch.distributed.checkpoint.planner import LoadItemType
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from everstep.checkpoint.format import (
    DEFAULT_DELTAS,
    DEFAULT_KEEP,
    CheckpointError,
    Header,
    ShardMetadata,
    Snapshot,
    create_range_reader,
    decode_parts,
)
from everstep.checkpoint.model_hooks import strip_wrapper_names
from everstep.checkpoint.rank_differences import OPTIMIZER_ENTRIES, WEIGHT_ENTRIES, require_equal_ranks
from everstep.checkpoint.reader import find_checkpoints_at, open_snapshot
from everstep.checkpoint.serialization import SubclassSpec, TensorSpec, flatten, unflatten_parts
from everstep.checkpoint.staging import StagedState, create_section
from everstep.checkpoint.state_tree import MODEL_STATE_DICT
from everstep.checkpoint.storage import Storage
from everstep.checkpoint.tensor_utils import get_memoryview
from everstep.checkpoint.writer import PendingCheckpoint, Writer

_DCP_KEY = "dcp"  # the only top-level key in a checkpoint that `CheckpointWriter` saved


@dataclass(frozen=True)
class _SavedShard:
    """The shard of a tensor that one rank saved."""

    rank: int
    start: int  # the offset in that rank's bytes
    metadata: ShardMetadata
    spec: TensorSpec


def _create_completed_future(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future


class SnapshotReader(dcp.StorageReader):
    """Gives DCP each tensor of a snapshot, keyed by its path. Unsharded values come from `source_rank`."""

    def __init__(self, snapshot: Snapshot, source_rank: int = 0) -> None:
        self._snapshot = snapshot
        self._shards: dict[str, dict[tuple[int, ...], _SavedShard]] = {}
        self._trees: list[dict[str, Any]] = []
        self._placeholders: dict[str, Tensor] = {}
        self._subclasses: dict[str, Any] = {}
        # `source_rank` comes first, because the first copy of a replicated shard is the one that is read.
        for rank in sorted(range(snapshot.header.ranks), key=lambda rank: rank != source_rank):
            with snapshot.open_shard(rank) as shard:
                parts = decode_parts(shard.layout)
            if rank == source_rank:
                self.tree_specs = [part.skeleton for part in parts]
                self._model_keys = {key: path for part in parts for key, path in part.model_keys.items()}
            tensors = [tensor for part in parts for tensor in part.tensors]
            starts = accumulate((tensor.size for tensor in tensors), initial=0)
            locations = {tensor.path: (start, tensor) for tensor, start in zip(tensors, starts, strict=False)}
            self._trees.append(
                unflatten_parts(
                    (part.skeleton for part in parts),
                    partial(self._register_shard, rank, locations),
                    self._register_subclass,
                )
            )
        self._paths = {path: path for path in self._shards}  # by DCP's key
        self._values: dict[str, Any] = {}  # the values that are not tensors, by DCP's key

    def get_global_spec(self, path: str) -> TensorSpec:
        """Return the spec of the unsharded tensor at `path`."""
        saved_shard = next(iter(self._shards[path].values()))
        return saved_shard.spec._replace(
            shape=saved_shard.metadata.global_shape or saved_shard.spec.shape, sharding=None
        )

    def load_tensors(self, targets: dict[str, Any]) -> None:
        """Run `dcp.load` into `targets` with no collectives, and unwrap its `CheckpointException`."""
        try:
            with warnings.catch_warnings(action="ignore"):  # DCP warns that it assumes a single process
                dcp.load(targets, storage_reader=self, no_dist=True)
        except dcp.CheckpointException as error:
            raise error.failures[0][0] from None

    def read_metadata(self, *_: Any, **__: Any) -> dcp.Metadata:
        entries: dict[str, Any] = {key: dcp.BytesStorageMetadata() for key in self._values}
        for key, path in self._paths.items():
            global_spec = self.get_global_spec(path)
            chunks = [
                ChunkStorageMetadata(torch.Size(offsets), torch.Size(saved_shard.spec.shape))
                for offsets, saved_shard in self._shards[path].items()
            ]
            entries[key] = TensorStorageMetadata(
                TensorProperties(global_spec.torch_dtype), torch.Size(global_spec.shape), chunks
            )
        return dcp.Metadata(entries)

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        requests = []
        for item in plan.items:
            key = item.storage_index.fqn
            if item.type is LoadItemType.BYTE_IO:
                # DCP unpickles these bytes. This process creates them, so none come from the file.
                buffer = io.BytesIO()
                torch.save(self._values[key], buffer)
                buffer.seek(0)
                planner.load_bytes(item, buffer)
            else:
                saved_shard = self._shards[self._paths[key]][tuple(item.storage_index.offset or ())]
                if "Partial" in (saved_shard.spec.sharding or ""):
                    raise CheckpointError(
                        f"{saved_shard.metadata.path} is a partial sum on each rank, "
                        "so it needs the same ranks"
                    )
                requests.append((saved_shard, item))
        requests.sort(key=lambda entry: (entry[0].rank, entry[0].start))
        for rank, entries in groupby(requests, key=lambda entry: entry[0].rank):
            with self._snapshot.open_shard(rank) as shard:
                read_range = create_range_reader(shard)
                for saved_shard, item in entries:
                    saved = saved_shard.spec.allocate()
                    read_range(saved_shard.start, get_memoryview(saved))
                    region = tuple(
                        slice(start, start + length)
                        for start, length in zip(item.storage_offsets, item.lengths, strict=True)
                    )
                    target = planner.resolve_tensor(item).detach()
                    planner.commit_tensor(item, target.copy_(saved[region]))
        return _create_completed_future(None)

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        _reject_checkpoint_id(checkpoint_id)

    def set_up_storage_reader(self, *_: Any, **__: Any) -> None:
        pass

    def prepare_local_plan(self, plan: dcp.LoadPlan) -> dcp.LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[dcp.LoadPlan]) -> list[dcp.LoadPlan]:
        return plans

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return False

    def _register_shard(
        self, rank: int, locations: dict[str, tuple[int, ShardMetadata]], path: str, spec: TensorSpec
    ) -> Tensor:
        """Record where `rank` saved its shard of the tensor at `path`, and return a placeholder tensor."""
        start, metadata = locations[path]
        offsets = tuple(metadata.offsets or [0] * len(spec.shape))
        saved_shards = self._shards.setdefault(path, {})
        # keep the first non-empty shard at these offsets
        if offsets not in saved_shards or not saved_shards[offsets].metadata.size:
            saved_shards[offsets] = _SavedShard(rank, start, metadata, spec)
        return self._placeholders.setdefault(path, torch.empty(0, device="meta"))

    def _register_subclass(self, path: str, spec: SubclassSpec, inner: dict[str, Any]) -> Any:
        """Represent a subclass by its only inner tensor if shape and dtype match, and else by `inner`."""
        value: Any = inner
        if len(inner) == 1 and (saved_shards := self._shards.get(f"{path}.{next(iter(inner))}")):
            inner_spec = next(iter(saved_shards.values())).spec
            if (inner_spec.dtype, inner_spec.shape) == (spec.outer.dtype, spec.outer.shape):
                (value,) = inner.values()
        return self._subclasses.setdefault(path, value)


def _reject_checkpoint_id(checkpoint_id: object) -> None:
    if checkpoint_id is not None:
        raise CheckpointError(
            f"checkpoint_id must be None, but is {checkpoint_id!r}. "
            "Pass the location to CheckpointReader or CheckpointWriter instead."
        )


class CheckpointReader(SnapshotReader):
    """A `storage_reader` for `dcp.load` that reads an everstep checkpoint.

    A checkpoint of a `Job` or a `Checkpointer` has the keys `model` and `optimizer`, in the form that
    `get_state_dict` returns, and the keys `state` and `step`. A checkpoint of a `CheckpointWriter` has the
    keys that were saved. Unlike `Checkpointer.restore`, the reader does not fall back to an older checkpoint
    if the selected one is corrupt.

    Example:
        dcp.load({"model": model.state_dict()}, storage_reader=CheckpointReader("runs/a"))

    Args:
        location: The path or fsspec URL of one checkpoint, a directory of checkpoints, or a run directory.
        step: The step to read. The default is the newest checkpoint.

    Attributes:
        step: The step of the selected checkpoint.

    Raises:
        CheckpointError: If `location` has no such checkpoint, or its manifest or an index is corrupt.
    """

    def __init__(self, location: str | os.PathLike[str], step: int | None = None) -> None:
        snapshot = open_snapshot(find_checkpoints_at(os.fspath(location), step)[0])
        super().__init__(snapshot)
        self.step = snapshot.header.step
        self._checked_roots: set[str] = set()
        planner = dcp.DefaultSavePlanner()
        planner.set_up_planner(self._build_dcp_tree())  # used only to flatten the keys as DCP does
        paths = {id(placeholder): path for path, placeholder in self._placeholders.items()}
        self.nesting = planner.mappings
        self._paths = {
            key: paths[id(value)] for key, value in planner.state_dict.items() if id(value) in paths
        }
        self._values = {key: value for key, value in planner.state_dict.items() if key not in self._paths}

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        self._require_single_values(item.storage_index.fqn for item in plan.items)
        return super().read_data(plan, planner)

    def _require_single_values(self, keys: Iterable[str]) -> None:
        """Raise if `keys` include a model or optimizer that is incomplete, or that differs between ranks."""
        roots = {key.partition(".")[0] for key in keys} - self._checked_roots
        if _DCP_KEY in self._trees[0]:
            return
        if "model" in roots:
            errors = self._trees[0].get(MODEL_STATE_DICT, {}).get("errors")
            if errors:
                raise CheckpointError(f"the checkpoint lacks a value of the model: {errors[0]}")
            require_equal_ranks(self._snapshot, WEIGHT_ENTRIES)
        if "optimizer" in roots:
            require_equal_ranks(self._snapshot, OPTIMIZER_ENTRIES)
        self._checked_roots |= roots

    def read_unsharded(self, prefix: str = "") -> dict[str, Any]:
        """Return every value whose flattened DCP key starts with `prefix`. Tensors are unsharded."""
        self._require_single_values(key for key in self._paths | self._values if key.startswith(prefix))
        values = {
            key: self.get_global_spec(path).allocate()
            for key, path in self._paths.items()
            if key.startswith(prefix)
        }
        self.load_tensors(values)
        return values | {key: value for key, value in self._values.items() if key.startswith(prefix)}

    def _build_dcp_tree(self) -> dict[str, Any]:
        """Convert the state tree to the layout of `get_state_dict`, with a placeholder for each tensor."""
        tree = self._trees[0]
        if _DCP_KEY in tree:
            return {key: value for rank_tree in self._trees for key, value in rank_tree[_DCP_KEY].items()}
        extra_state = {
            strip_wrapper_names(f"{name}._extra_state"): value for name, value in tree["modules"].items()
        }
        description = tree.get(MODEL_STATE_DICT, {"paths": self._model_keys, "values": extra_state})
        by_path = self._placeholders | self._subclasses
        model = {key: by_path[path] for key, path in description["paths"].items()} | description["values"]
        optimizer: dict[str, Any] = {}
        state: dict[Any, Any] = {}
        groups = []
        for remainder, entries, names in zip(
            tree["optimizers"], tree["optimizer state"], tree["optimized"], strict=True
        ):
            if "param_groups" not in remainder:  # a state_dict with a custom layout keeps its keys
                optimizer |= entries
                continue
            names_by_index = dict(enumerate(names))
            state |= {names_by_index.get(index, index): entry for index, entry in entries.items()}
            groups += [
                {**group, "params": [names_by_index[index] for index in group["params"]]}
                for group in remainder["param_groups"]
            ]
        if groups:
            optimizer |= {"state": state, "param_groups": groups}
        dcp_tree: dict[str, Any] = {"model": model}
        if optimizer:
            dcp_tree["optimizer"] = optimizer
        return dcp_tree | {"state": tree["state"], "step": self.step}


class CheckpointWriter(dcp.StorageWriter):
    """A `storage_writer` for `dcp.save` that saves one checkpoint in everstep's format, and then prunes.

    It takes no lock, so only one `dcp.save` at a time may use `folder`. With several ranks it needs DCP's
    default, `use_collectives=True`.

    Example:
        dcp.save({"model": model.state_dict()}, storage_writer=CheckpointWriter("weights", step=5))

    Args:
        folder: The directory or fsspec URL that holds the checkpoints.
        step: The step number to store in the checkpoint.
        keep: The number of recent checkpoints that pruning keeps, in addition to their bases and one
            independent full checkpoint.
        keep_every_steps: If set, the first checkpoint at or after each multiple of it is never pruned.
        deltas: The maximum number of delta checkpoints after each full one. With 0, all are full.

    Raises:
        CheckpointError: If `keep`, `keep_every_steps` or `deltas` is out of range, or `folder` can't be
            opened.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        step: int,
        *,
        keep: int = DEFAULT_KEEP,
        keep_every_steps: int | None = None,
        deltas: int = DEFAULT_DELTAS,
    ) -> None:
        self._writer = Writer(Storage(folder), keep, deltas, keep_every_steps=keep_every_steps)
        self._step = step

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        self._pending = self._writer.begin(
            Header(self._step, len(plans), self._writer.choose_branch(self._step))
        )
        return [replace(plan, storage_data=(self._pending, rank)) for rank, plan in enumerate(plans)]

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[WriteResult]]:
        pending: PendingCheckpoint
        pending, rank = plan.storage_data
        values = {}
        shard_positions = {}  # the global shape and the offsets of each tensor, by its id
        for item in plan.items:
            key = item.index.fqn
            if key in values:
                raise CheckpointError(
                    f"{key} has several shards on one rank, but CheckpointWriter supports one"
                )
            if item.tensor_data is None:
                values[key] = planner.lookup_object(item.index)  # type: ignore[attr-defined]
            else:
                values[key] = planner.resolve_data(item).cpu()  # type: ignore[union-attr]
                shard_positions[id(values[key])] = (
                    list(item.tensor_data.size),
                    list(item.tensor_data.chunk.offsets),
                )
        flat = flatten({_DCP_KEY: values})
        section = create_section(
            flat,
            {},
            lambda path, tensor: ShardMetadata(path, tensor.nbytes, *shard_positions.get(id(tensor), ())),
        )
        file = self._writer.write(pending, rank, StagedState([section]))
        return _create_completed_future([WriteResult(dcp.metadata.MetadataIndex(""), file.size, file)])

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        self._writer.publish(self._pending, [result.storage_data for (result,) in results])
        self._writer.prune(self._pending)

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        _reject_checkpoint_id(checkpoint_id)

    def set_up_storage_writer(self, *_: Any, **options: Any) -> None:
        if dist.is_initialized() and not options.get("use_collectives", True):
            raise CheckpointError("this writer needs use_collectives=True: one rank commits for all")

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        return plan

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return False
