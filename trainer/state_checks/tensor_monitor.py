"""Detects changes to modules, optimizers and copies of the weights that are not in the training state.

It compares a few elements of a few tensors of each. Version counters would miss updates through `.data`.
"""

import math
import random
import weakref
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from everstep.checkpoint.state import TrainingState
from everstep.checkpoint.tensor_utils import get_local_shard
from everstep.checkpoint.torch_internals import NormBase, get_own_buffers, get_own_parameters, get_storage_id
from everstep.trainer.state_checks.object_graph import NamedObject

_MAX_TENSOR_COUNT = 32
_SAMPLED_ELEMENT_COUNT = 64
_MAX_AVERAGE_DISTANCE = 0.5  # from the weights, relative to their norm


@dataclass(frozen=True)
class _Sample:
    shape: torch.Size
    values: Tensor

    def is_changed_from(self, earlier: "_Sample") -> bool:
        """Compare the values. A new dtype or shape, as when FSDP2 gathers a parameter, is not a change."""
        if (self.shape, self.values.dtype) != (earlier.shape, earlier.values.dtype):
            return False
        return not torch.equal(self.values.view(torch.uint8), earlier.values.view(torch.uint8))


type _Samples = dict[Any, _Sample]


def _get_storage_id(tensor: Tensor) -> int:
    """Return 0 if the tensor has no elements that can be read directly."""
    shard = get_local_shard(tensor)
    is_plain = type(shard) in (Tensor, nn.Parameter) and shard.layout is torch.strided
    if not is_plain or shard.is_meta or shard.is_quantized or shard.is_nested or not shard.numel():
        return 0
    storage = shard.untyped_storage()  # its `data_ptr` would copy a copy-on-write tensor
    return get_storage_id(storage) if storage.nbytes() else 0


def _sample_tensors(tensors: dict[Any, Tensor], max_count: int = _MAX_TENSOR_COUNT) -> _Samples:
    keys = list(tensors) if len(tensors) <= max_count else random.Random(0).sample(list(tensors), max_count)
    samples = {}
    for key in keys:
        if _get_storage_id(tensors[key]):
            shard = get_local_shard(tensors[key]).detach()
            stride = shard.numel() // _SAMPLED_ELEMENT_COUNT | 1  # odd, so that it spans rows and columns
            values = shard.reshape(-1)[::stride]
            copy = torch.empty(values.shape, dtype=values.dtype, device="cpu").copy_(values)
            samples[key] = _Sample(shard.shape, copy)
    return samples


def _select_changed(current: _Samples, earlier: _Samples) -> _Samples:
    return {
        key: sample for key, sample in current.items() if sample.is_changed_from(earlier.get(key, sample))
    }


def _get_mutable_tensors(
    owner: nn.Module | Optimizer, skipped_ids: set[int]
) -> Iterable[tuple[Any, Tensor | None]]:
    """Yield the tensors of `owner`, except caches and running statistics that are only written."""
    if isinstance(owner, Optimizer):
        for index, state in enumerate(list(owner.state.values())):
            if isinstance(state, dict):
                yield from (
                    ((index, key), value) for key, value in state.items() if isinstance(value, Tensor)
                )
        return
    for prefix, module in owner.named_modules():
        if id(module) in skipped_ids:
            continue
        yield from (((prefix, name), value) for name, value in get_own_parameters(module).items())
        if not (module.training and isinstance(module, NormBase)):
            caches = getattr(module, "_non_persistent_buffers_set", ())
            yield from (
                ((prefix, name), value)
                for name, value in get_own_buffers(module).items()
                if name not in caches
            )


@dataclass
class _Owner:
    """An unregistered module or optimizer, with the last samples of its tensors."""

    name: str
    reference: "weakref.ref[nn.Module | Optimizer]"
    samples: _Samples
    copied_keys: frozenset[Any] = frozenset()  # tensors that a step overwrites before its micro-batches


class TensorMonitor:
    def __init__(self, state: TrainingState) -> None:
        self._state = state
        self._parameters = state.parameters
        self._owners: dict[int, _Owner] = {}
        self._registered_ids: set[int] = set()
        self._registered_storage_ids: set[int] = set()
        self._collections: dict[str, _Samples] = {}  # by name, as they were last sampled
        self._weights: _Samples = {}

    def set_registered(self, objects: list[Any]) -> None:
        """Record the modules and tensors in the training state. Tensors sharing their storage are exempt."""
        self._registered_ids = set(map(id, objects))
        tensors = (value for value in objects if issubclass(type(value), Tensor))
        self._registered_storage_ids = {0, *map(_get_storage_id, tensors)}

    def set_owners(self, objects: list[NamedObject]) -> None:
        previous = self._owners
        self._owners = {}
        submodule_ids: set[int] = set()
        for name, value in objects:
            if issubclass(type(value), nn.Module | Optimizer) and id(value) not in submodule_ids:
                owner = previous.get(id(value))
                if not owner or owner.reference() is not value:
                    owner = _Owner(name, weakref.ref(value), self._sample_owner(value))
                self._owners[id(value)] = owner
                if isinstance(value, nn.Module):
                    submodule_ids.update(map(id, value.modules()))

    def find_changed_owner(self, *, allow_copies: bool) -> NamedObject | None:
        """Return a module or optimizer whose tensors have changed since they were last sampled.

        With `allow_copies`, a module may be overwritten with the current weights, if that happens every time.
        """
        for owner in self._owners.values():
            if (value := owner.reference()) is None:
                continue
            samples = self._sample_owner(value)
            changed = _select_changed(samples, owner.samples)
            if isinstance(value, Optimizer):
                if changed or (samples and not owner.samples):
                    return owner.name, value
            elif allow_copies and (changed or owner.copied_keys):
                owner.copied_keys = owner.copied_keys or frozenset(changed)
                copies = changed | {key: samples[key] for key in owner.copied_keys & samples.keys()}
                if not self._is_copy(copies, self._sample_weights()):
                    return owner.name, value
            elif changed:
                return owner.name, value
            owner.samples |= samples
        return None

    @contextmanager
    def ignore_changes(self) -> Iterator[None]:
        before = [
            (owner, value, self._sample_owner(value))
            for owner in self._owners.values()
            if (value := owner.reference()) is not None and (owner.samples or isinstance(value, Optimizer))
        ]
        yield
        for owner, value, earlier in before:
            samples = self._sample_owner(value)
            if samples.keys() != earlier.keys() or _select_changed(samples, earlier):
                owner.samples = samples

    @property
    def has_collections(self) -> bool:
        return bool(self._collections)

    def record_collections(self, objects: list[NamedObject]) -> None:
        self._collections = self._sample_collections(objects)
        self._weights = self._sample_weights() if self._collections else {}

    def find_moving_average(self, objects: list[NamedObject]) -> str | None:
        """Return the name of a list or dict of tensors that followed the weights since it was last sampled.

        Copies of the weights from before or after the update, and saved gradients, are not averages.
        """
        earlier = self._collections
        self._collections = self._sample_collections(objects)
        for name, samples in self._collections.items():
            if _select_changed(samples, earlier.get(name, {})):
                weights = self._sample_weights()
                is_copy = self._is_copy(samples, self._weights) or self._is_copy(samples, weights)
                if not is_copy and self._is_near(samples, weights):
                    return name
        return None

    def _sample_owner(self, owner: nn.Module | Optimizer) -> _Samples:
        return _sample_tensors(self._omit_registered(_get_mutable_tensors(owner, self._registered_ids)))

    def _omit_registered(self, tensors: Iterable[tuple[Any, Tensor | None]]) -> dict[Any, Tensor]:
        return {
            key: tensor
            for key, tensor in tensors
            if tensor is not None
            and id(tensor) not in self._registered_ids
            and _get_storage_id(tensor) not in self._registered_storage_ids
        }

    def _sample_weights(self) -> _Samples:
        tensors = self._parameters | self._state.get_buffers()  # a copy of a `state_dict` has both
        return _sample_tensors(tensors, len(tensors))

    def _sample_collections(self, objects: list[NamedObject]) -> dict[str, _Samples]:
        """Sample the lists and dicts that hold a tensor in the shape of each trainable parameter."""
        shapes = Counter(
            parameter.shape for parameter in self._parameters.values() if parameter.requires_grad
        )
        collections = {}
        for name, value in objects:
            if type(value) not in (list, dict, OrderedDict) or not 0 < shapes.total() <= len(value):
                continue
            items = islice(value if type(value) is list else value.values(), 4 * len(self._parameters))
            tensors = [
                item for item in list(items) if type(item) in (Tensor, DTensor) and _get_storage_id(item)
            ]
            if shapes <= Counter(tensor.shape for tensor in tensors):
                matching = [tensor for tensor in tensors if tensor.shape in shapes]
                if unregistered := self._omit_registered(enumerate(matching)):
                    collections[name] = _sample_tensors(unregistered)
        return collections

    @staticmethod
    def _is_copy(samples: _Samples, weights: _Samples) -> bool:
        return all(
            any(
                weight.shape == sample.shape
                and torch.equal(weight.values.to(sample.values.dtype), sample.values)
                for weight in weights.values()
            )
            for sample in samples.values()
        )

    @staticmethod
    def _is_near(samples: _Samples, weights: _Samples) -> bool:
        distance = norm = 0.0
        for sample in samples.values():
            values = sample.values.double()
            candidates = (
                weight.values.double() for weight in weights.values() if weight.shape == sample.shape
            )
            distance += min(
                (float((values - weight).square().sum()) for weight in candidates), default=math.inf
            )
            norm += float(values.square().sum())
        return distance < _MAX_AVERAGE_DISTANCE**2 * norm
