"""Loading a snapshot that has another rank count or sharding than this run. DCP maps shards to ranks."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed.tensor
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from everstep.checkpoint.allocation import TensorFactory
from everstep.checkpoint.dcp import SnapshotReader
from everstep.checkpoint.format import CheckpointError, Snapshot
from everstep.checkpoint.serialization import (
    SubclassSpec,
    TensorPlaceholder,
    TensorSpec,
    decode_tree_spec,
    flatten,
    unflatten_parts,
)
from everstep.checkpoint.state import TrainingState
from everstep.checkpoint.state_loading import load_tree, select_writable_tensors
from everstep.checkpoint.tensor_utils import get_inner_tensors, get_local_shard
from everstep.checkpoint.torch_internals import tree_leaves


def load_resharded(snapshot: Snapshot, state: TrainingState, rank: int) -> None:
    """Load `snapshot` into `state`. Values that were not sharded come from the snapshot's `rank`."""
    reader = SnapshotReader(snapshot, rank)
    flat = flatten(state.get_tree())
    live = flat.tensors
    factory = TensorFactory(flat)
    writable = select_writable_tensors(state, live)
    owners = dict(_iterate_state_owners(decode_tree_spec(reader.tree_specs), state))
    by_shape = {tuple(tensor.shape): tensor for tensor in live.values() if isinstance(tensor, DTensor)}
    targets: dict[str, Tensor] = {}

    def choose_target(path: str, spec: TensorSpec) -> Tensor:
        """Return the tensor that DCP loads `path` into. Its sharding follows a live tensor of equal shape."""
        global_spec = reader.get_global_spec(path)
        owner = owners.get(path)
        candidates = [
            live.get(path),
            owner,
            by_shape.get(tuple(global_spec.shape)) if spec.sharding else None,
        ]
        template = next(
            (
                tensor
                for tensor in candidates
                if tensor is not None and list(tensor.shape) == global_spec.shape
            ),
            None,
        )
        if spec.sharding and isinstance(owner, DTensor) and template is not owner and path not in live:
            return _allocate_sharded_state(global_spec, owner)
        if template is None:
            if spec.sharding and by_shape:
                raise CheckpointError(f"{path} is sharded unlike any parameter, so it needs the same ranks")
            return global_spec.allocate(state.device)
        if template is writable.get(path) and str(template.dtype) == global_spec.dtype:
            return template
        if get_inner_tensors(get_local_shard(template)):
            # The saved tensor is plain optimizer state of a weight that is a tensor subclass.
            if isinstance(template, DTensor):
                return _allocate_sharded_state(global_spec, template)
            return global_spec.allocate(state.device)
        return torch.empty_like(template, dtype=global_spec.torch_dtype)

    def provide_tensor(path: str, spec: TensorSpec) -> Tensor:
        targets[path] = choose_target(path, spec)
        return targets[path]

    def assemble_subclass(path: str, spec: SubclassSpec, inner: dict[str, Tensor]) -> Tensor:
        template = flat.subclasses.get(path, owners.get(path))
        is_sharded = isinstance(template, DTensor)
        if template is None or not (is_sharded or spec.outer.sharding):
            return factory.assemble_subclass(path, spec, inner)
        if any(list(tensor.shape) != list(template.shape) for tensor in inner.values()):
            raise CheckpointError(
                f"{path} is a {spec.class_name} with inner tensors of other shapes than its own, "
                "so it needs the same ranks and sharding"
            )
        outer = TensorSpec.of(template)._replace(dtype=spec.outer.dtype)
        return factory.assemble_subclass(path, spec._replace(outer=outer), inner)

    tree = unflatten_parts(reader.tree_specs, provide_tensor, assemble_subclass)
    reader.load_tensors(targets)
    load_tree(state, tree)


def _allocate_sharded_state(global_spec: TensorSpec, owner: DTensor) -> Tensor:
    """Allocate optimizer state, such as a statistic per row, sharded in the dimensions that match `owner`."""
    placements = [
        placement
        if isinstance(placement, Shard)
        and global_spec.shape[placement.dim :][:1] == [owner.shape[placement.dim]]
        else Replicate()
        for placement in owner.placements
    ]
    return torch.distributed.tensor.empty(
        global_spec.shape, dtype=global_spec.torch_dtype, device_mesh=owner.device_mesh, placements=placements
    )


def _iterate_state_owners(saved: dict[str, Any], state: TrainingState) -> Iterator[tuple[str, Tensor]]:
    """Yield the path of each tensor in the saved optimizer state, and the parameter that it belongs to."""
    for entries, names in zip(saved["optimizer state"], saved["optimized"], strict=True):
        for index, entry in entries.items():
            for leaf in tree_leaves(entry):
                if isinstance(leaf, TensorPlaceholder) and isinstance(index, int):
                    for placeholder in (leaf, *leaf.inner.values()):
                        yield placeholder.path, state.parameters[names[index]]
