"""Rebuilding DTensors and tensor subclasses from their descriptions, with no import and no pickle."""

import re
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from everstep.checkpoint import tensor_utils
from everstep.checkpoint.format import CheckpointError
from everstep.checkpoint.serialization import (
    FlatState,
    SubclassSpec,
    TensorSpec,
    construct_subclass,
    get_class_name,
)

_MAX_SHARDED_DIMENSIONS = 8
_OPTIMIZER_STATE = "['optimizer state']"


class TensorFactory:
    """Builds tensors with the meshes and subclass metadata of `live`, the flattened state of this process.

    The optimizer state in `live` is not searched for templates, because a newly started process has none.
    """

    def __init__(self, live: FlatState) -> None:
        self._live = live
        self._templates = {
            path: tensor
            for path, tensor in (live.tensors | live.subclasses).items()
            if not path.startswith(_OPTIMIZER_STATE)
        }

    def distribute_shard(self, path: str, spec: TensorSpec, shard: Tensor) -> Tensor:
        """Return `shard` as the DTensor that `spec.sharding` describes, or unchanged if that is `None`."""
        if spec.sharding is None:
            return shard
        for template in (self._live.tensors.get(path), self._by_sharding.get(spec.sharding)):
            if template is not None and TensorSpec.of(template).sharding == spec.sharding:
                return tensor_utils.shard_like(template, shard)
        shape_text, _, remainder = spec.sharding.partition(") ")
        placement_text, _, mesh_text = remainder.partition(") ")
        names = re.findall(r"\w+\([^()]*\)", placement_text)
        if mesh_text not in self._meshes or not self._placements.keys() >= set(names):
            raise CheckpointError(
                f"{path} is a DTensor with the sharding {spec.sharding}, whose mesh or placements "
                "no parameter of the model has"
            )
        shape = torch.Size(map(int, re.findall(r"\d+", shape_text)))
        placements = [self._placements[name] for name in names]
        stride = _compute_stride(shape, spec.order)
        return DTensor.from_local(shard, self._meshes[mesh_text], placements, shape=shape, stride=stride)

    def assemble_subclass(self, path: str, spec: SubclassSpec, inner: dict[str, Tensor]) -> Tensor:
        """Return the live tensor at `path` if it consists of `inner`, and otherwise a new tensor."""
        shards = {name: tensor_utils.get_local_shard(tensor) for name, tensor in inner.items()}
        if spec.context is None:
            spec = spec._replace(context=[self._find_context(path, spec)])
        live = self._live.subclasses.get(path)
        if live is not None and get_class_name(tensor_utils.get_local_shard(live)) == spec.class_name:
            live_shards = tensor_utils.get_inner_tensors(tensor_utils.get_local_shard(live))
            live_keys = list(map(tensor_utils.get_memory_key, live_shards.values()))
            if live_keys == list(map(tensor_utils.get_memory_key, shards.values())):
                return live
        return self.distribute_shard(path, spec.outer, construct_subclass(path, spec, shards))

    def _find_context(self, path: str, spec: SubclassSpec) -> Any:
        """Return the `__tensor_flatten__` metadata of a live tensor with the class and shape of `spec`."""
        for template in (self._templates.get(path), *self._templates.values()):
            shard: Any = None if template is None else tensor_utils.get_local_shard(template)
            if get_class_name(shard) == spec.class_name and list(shard.shape) == spec.outer.shape:
                return shard.__tensor_flatten__()[1]
        raise CheckpointError(
            f"{path} is a {spec.class_name} whose __tensor_flatten__() metadata can't be saved without "
            "pickle, and the model has no tensor of that class and shape to take it from"
        )

    @cached_property
    def _by_sharding(self) -> dict[str | None, DTensor]:
        return {
            TensorSpec.of(tensor).sharding: tensor
            for tensor in self._templates.values()
            if isinstance(tensor, DTensor)
        }

    @cached_property
    def _meshes(self) -> dict[str, Any]:
        meshes = [tensor.device_mesh for tensor in self._by_sharding.values()]
        return {f"{mesh.shape} {mesh.mesh_dim_names}": mesh for mesh in meshes}

    @cached_property
    def _placements(self) -> dict[str, Any]:
        placements = [
            Replicate(),
            *map(Shard, range(_MAX_SHARDED_DIMENSIONS)),
            *map(Partial, ("sum", "avg", "min", "max")),
            *(placement for tensor in self._by_sharding.values() for placement in tensor.placements),
        ]
        return {repr(placement): placement for placement in placements}


def _compute_stride(shape: torch.Size, order: list[int]) -> tuple[int, ...]:
    return torch.empty_permuted(shape, order, device="meta").stride()
