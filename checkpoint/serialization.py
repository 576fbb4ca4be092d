"""Splitting a nested value into a JSON tree spec and a dict of tensors, so that nothing is ever unpickled.

In a tree spec, a scalar is itself, and any other value is a list that starts with a type tag.
"""

import base64
import json
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from everstep.checkpoint import tensor_utils
from everstep.checkpoint.format import CheckpointError
from everstep.checkpoint.tensor_utils import CPU

MAX_DEPTH = 64

_SCALARS = (type(None), bool, int, float, str)
_SEQUENCES: dict[str, Any] = {cls.__name__: cls for cls in (list, tuple, set, frozenset, torch.Size)}
_MAPPINGS: dict[str, Any] = {cls.__name__: cls for cls in (dict, OrderedDict, Counter)}
_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}


class UnsupportedValue(TypeError):
    """The state has a value that everstep can't save or send, for example one that needs pickle."""


class TensorSpec(NamedTuple):
    """Describes a tensor's local shard well enough to allocate it, and identifies how it is distributed."""

    dtype: str
    shape: list[int]
    order: list[int]  # see `get_memory_order`
    sharding: str | None  # of a `DTensor`: its global shape, placements and mesh
    on_gpu: bool = False

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorSpec":
        shard = tensor_utils.get_local_shard(tensor)
        sharding = None
        if isinstance(tensor, DTensor):
            mesh = tensor.device_mesh
            sharding = f"{tuple(tensor.shape)} {tensor.placements} {mesh.shape} {mesh.mesh_dim_names}"
        return cls(
            str(shard.dtype),
            list(shard.shape),
            tensor_utils.get_memory_order(shard),
            sharding,
            not shard.is_cpu,
        )

    @property
    def without_device(self) -> tuple[object, ...]:
        return self.dtype, self.shape, self.order, self.sharding

    @property
    def torch_dtype(self) -> torch.dtype:
        return _DTYPES[self.dtype]

    def allocate(self, gpu: torch.device = CPU) -> Tensor:
        device = gpu if self.on_gpu else CPU
        return torch.empty_permuted(self.shape, self.order, dtype=self.torch_dtype, device=device)

    def allocate_meta(self) -> Tensor:
        return torch.empty_permuted(self.shape, self.order, dtype=self.torch_dtype, device="meta")


class SubclassSpec(NamedTuple):
    """A wrapper subclass of `Tensor`, without its inner tensors."""

    class_name: str
    outer: TensorSpec
    context: list[Any] | None  # `[metadata]` from `__tensor_flatten__`, or None if that needs pickle


TensorProvider = Callable[[str, TensorSpec], object]
SubclassAssembler = Callable[[str, SubclassSpec, dict[str, Any]], object]


@dataclass(frozen=True)
class TensorPlaceholder:
    """A tensor in a decoded tree spec, without its data."""

    path: str
    spec: TensorSpec
    class_name: str | None = None  # of a wrapper subclass
    inner: dict[str, "TensorPlaceholder"] = field(default_factory=dict)


@dataclass(frozen=True)
class FlatState:
    """The result of `flatten`."""

    tree_spec: bytes
    tensors: dict[str, Tensor]  # by path, sorted
    subclasses: dict[str, Tensor] = field(default_factory=dict)  # by path; inner tensors are in `tensors`


def get_class_name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}"


def construct_subclass(path: str, spec: SubclassSpec, inner: dict[str, Any]) -> Tensor:
    """Build a tensor subclass from its `inner` tensors. The class must be defined already: nothing is
    imported.
    """
    classes: list[Any] = [Tensor]
    for candidate in classes:
        classes += candidate.__subclasses__()
        name = f"{candidate.__module__}.{candidate.__qualname__}"
        if name == spec.class_name and hasattr(candidate, "__tensor_unflatten__"):
            if spec.context is None:
                raise UnsupportedValue(f"{path} is a {name}, whose metadata can't be sent without pickle")
            outer = spec.outer.allocate_meta()
            return candidate.__tensor_unflatten__(inner, spec.context[0], outer.shape, outer.stride())  # type: ignore[no-any-return]
    raise CheckpointError(
        f"{path} is a {spec.class_name}, but the script has not imported that tensor subclass. "
        "Loading a checkpoint imports nothing."
    )


def digest_value(value: Any, name: str = "", *, exact: bool = False) -> str:
    """Return a digest that is equal for equal values. It ignores dict order, which a load may change."""
    flat = flatten(value, name, sort_keys=True)
    return tensor_utils.digest_tensors(flat.tensors.values(), flat.tree_spec, exact=exact)


def flatten(value: Any, name: str = "", *, sort_keys: bool = False) -> FlatState:
    """Split `value` into a tree spec and its tensors, which are not copied. Errors refer to it as `name`."""
    tensors: dict[str, Tensor] = {}
    subclasses: dict[str, Tensor] = {}

    def describe_subclass(item: Tensor, inner: dict[str, Tensor], path: str, depth: int) -> Any:
        subclasses[path] = item
        shard: Any = tensor_utils.get_local_shard(item)
        nodes = {}
        for attribute, part in inner.items():
            # An inner tensor with the shard's shape is sharded like the outer one, so it can be resharded.
            distributed = (
                tensor_utils.shard_like(item, part.detach()) if part.shape == shard.shape else part.detach()
            )
            nodes[attribute] = describe_value(distributed, f"{path}.{attribute}", depth + 1)
        outer = TensorSpec.of(item).without_device
        return ["subclass", get_class_name(shard), outer, _describe_context(shard), nodes]

    def describe_value(item: Any, path: str, depth: int) -> Any:
        item_type = type(item)
        if item_type in _SCALARS:
            return item
        if depth > MAX_DEPTH:
            raise UnsupportedValue(f"{name} is nested more than {MAX_DEPTH} deep, or contains itself")
        if isinstance(item, Tensor) and item.layout is torch.strided:
            if item_type not in tensor_utils.PLAIN_TYPES:
                inner = tensor_utils.get_inner_tensors(tensor_utils.get_local_shard(item))
                if inner:
                    return describe_subclass(item, inner, path, depth)
            tensors[path] = item
            spec = TensorSpec.of(item)
            return ["tensor", *(spec if spec.on_gpu else spec.without_device)]
        if item_type in _MAPPINGS.values():
            items = sorted(item.items(), key=lambda pair: repr(pair[0])) if sort_keys else item.items()
            pairs = [
                [describe_value(key, path, depth + 1), describe_value(entry, f"{path}[{key!r}]", depth + 1)]
                for key, entry in items
            ]
            return [item_type.__name__, pairs]
        if item_type in _SEQUENCES.values() or item_type is deque:
            entries = sorted(item, key=repr) if isinstance(item, set | frozenset) else item
            parts = [
                describe_value(entry, f"{path}[{index}]", depth + 1) for index, entry in enumerate(entries)
            ]
            return ["deque", parts, item.maxlen] if item_type is deque else [item_type.__name__, parts]
        if isinstance(item, np.ndarray | np.generic) and item.dtype.kind not in "OV":
            shape = item.shape if isinstance(item, np.ndarray) else None
            return ["numpy", item.dtype.str, shape, base64.b64encode(item.tobytes()).decode()]
        if item_type is bytes:
            return ["bytes", base64.b64encode(item).decode()]
        if item_type is torch.dtype:
            return ["dtype", str(item)]
        description = (
            f"tensor of layout {item.layout}" if isinstance(item, Tensor) else item_type.__qualname__
        )
        raise UnsupportedValue(
            f"{name}{path} is a {description}, which can't be sent without pickle. "
            "Use tensors, arrays, numbers, strings, and plain lists, tuples, sets or dicts of them."
        )

    tree_spec = json.dumps(describe_value(value, "", 0)).encode()
    return FlatState(tree_spec, {path: tensors[path] for path in sorted(tensors)}, subclasses)


def _describe_context(shard: Any) -> Any:
    try:
        flat = flatten([shard.__tensor_flatten__()[1]])
    except UnsupportedValue:
        return None
    return None if flat.tensors else json.loads(flat.tree_spec)


def _get_inner_values(path: str, spec: SubclassSpec, inner: dict[str, Any]) -> dict[str, Any]:
    return inner


def unflatten(
    tree_spec: bytes, provide: TensorProvider, assemble: SubclassAssembler = _get_inner_values
) -> Any:
    """Invert `flatten`, with the tensor that `provide` returns for each path.

    `assemble` builds a tensor subclass from its inner tensors. The default returns the dict of them.
    """

    def build_value(node: Any, path: str) -> Any:
        if type(node) is not list:
            return node
        match node:
            case ["tensor", *spec]:
                return provide(path, TensorSpec(*spec))
            case ["subclass", class_name, outer, context, nodes]:
                inner = {
                    attribute: build_value(part, f"{path}.{attribute}") for attribute, part in nodes.items()
                }
                return assemble(
                    path, SubclassSpec(class_name, TensorSpec(*outer), build_value(context, path)), inner
                )
            case ["numpy", dtype, shape, data]:
                array = np.frombuffer(base64.b64decode(data), dtype=dtype).copy()
                return array[0] if shape is None else array.reshape(shape)
            case ["bytes", data]:
                return base64.b64decode(data)
            case ["dtype", dtype]:
                return _DTYPES[dtype]
            case [tag, pairs] if tag in _MAPPINGS:
                keyed = ((build_value(key, path), entry) for key, entry in pairs)
                return _MAPPINGS[tag]({key: build_value(entry, f"{path}[{key!r}]") for key, entry in keyed})
            case [tag, parts, *maxlen]:
                entries = [build_value(part, f"{path}[{index}]") for index, part in enumerate(parts)]
                return deque(entries, *maxlen) if tag == "deque" else _SEQUENCES[tag](entries)
        raise ValueError(f"{node!r} is not a valid node of a tree spec")

    return build_value(json.loads(tree_spec), "")


def unflatten_parts(
    tree_specs: Iterable[bytes], provide: TensorProvider, assemble: SubclassAssembler = _get_inner_values
) -> dict[str, Any]:
    """Unflatten `tree_specs`, each of which describes a dict, and merge the dicts."""
    parts = [unflatten(tree_spec, provide, assemble) for tree_spec in tree_specs]
    return {key: value for part in parts for key, value in part.items()}


def decode_tree_spec(tree_specs: Iterable[bytes]) -> dict[str, Any]:
    """Like `unflatten_parts`, with a `TensorPlaceholder` for each tensor."""
    return unflatten_parts(
        tree_specs,
        TensorPlaceholder,
        lambda path, spec, inner: TensorPlaceholder(path, spec.outer, spec.class_name, inner),
    )


def pack(value: Any, name: str = "") -> bytes:
    """Serialize a small value, including its tensors, as one message."""
    flat = flatten(value, name)
    for path, tensor in (flat.tensors | flat.subclasses).items():
        if isinstance(tensor, DTensor):
            raise UnsupportedValue(f"{name}{path} is sharded over ranks. Call full_tensor() on it first.")
    contents = {
        path: tensor_utils.view_bytes(tensor).cpu().numpy().data for path, tensor in flat.tensors.items()
    }
    return msgspec.msgpack.encode((flat.tree_spec, contents))


def unpack(message: bytes, gpu: torch.device = CPU) -> Any:
    """Invert `pack`. Tensors that were on a GPU are created on `gpu`."""
    tree_spec, contents = msgspec.msgpack.decode(message, type=tuple[bytes, dict[str, bytes]])

    def provide_tensor(path: str, spec: TensorSpec) -> Tensor:
        tensor = spec.allocate(gpu)
        tensor_utils.view_bytes(tensor).copy_(tensor_utils.from_bytes(contents[path]))
        return tensor

    return unflatten(tree_spec, provide_tensor, construct_subclass)
