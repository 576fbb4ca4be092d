"""Detection and rollback of the changes that a forward makes to buffers and plain module attributes."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, cached_property
from operator import is_
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from everstep.checkpoint.serialization import pack, unpack
from everstep.checkpoint.state import TrainingState
from everstep.checkpoint.tensor_utils import (
    CPU,
    StreamEvents,
    from_bytes,
    get_inner_tensors,
    get_local_shard,
    shard_like,
    to_local,
    view_bytes,
)
from everstep.checkpoint.torch_internals import (
    FORWARD_HOOK_ATTRIBUTES,
    foreach_copy,
    get_own_buffers,
    get_version_counter,
)

# On a GPU, a larger tensor is copied to the host only if its version counter shows a write.
_MAX_ALWAYS_COPIED_BYTES = 64 << 10
# A larger tensor in a plain attribute is not checked for writes in place, which would need a copy of it.
_MAX_MONITORED_ATTRIBUTE_BYTES = 1 << 20
_MISSING: Any = object()

Kind = Literal["in place", "host tensor", "device tensor", "number", "packed", "opaque"]


class Change(NamedTuple):
    """The value that a micro-batch left, encoded as a tensor on the host. An `opaque` one is not encoded."""

    kind: Kind
    value: Tensor


Changes = dict[str, Change]  # by path: a module's name, a dot, and the name of its buffer or attribute


class MonitoredModules:
    """An index of the modules that all snapshots share, so that thousands of modules are checked quickly."""

    def __init__(self, state: TrainingState) -> None:
        self.prefixes = list(state.modules)
        self.namespaces: list[dict[str, Any]] = list(map(vars, state.modules.values()))
        arrays = {
            (index, name): value
            for index, namespace in enumerate(self.namespaces)
            for name, value in namespace.items()
            if isinstance(value, Tensor | np.ndarray)
        }
        # The paths of the tensor attributes that are checked for in-place writes, like buffers.
        self.tensor_attributes = {
            f"{self.prefixes[index]}.{name}"
            for (index, name), value in arrays.items()
            if isinstance(value, Tensor)
            and _is_data(value)
            and value.nbytes <= _MAX_MONITORED_ATTRIBUTE_BYTES
        }
        # The modules that are always checked individually, because they hold arrays or changed before.
        self.volatile_indices = {index for index, _ in arrays}
        self._hooks = [namespace[name] for namespace in self.namespaces for name in FORWARD_HOOK_ATTRIBUTES]

    def count_hooks(self) -> int:
        return sum(map(len, self._hooks))

    def find_possibly_changed(self, saved_namespaces: list[dict[str, Any]]) -> Iterable[int]:
        """Return the indices of the modules that may have changed. One comparison covers the others."""
        expected = saved_namespaces.copy()
        for index in self.volatile_indices:
            expected[index] = self.namespaces[index]
        with suppress(RuntimeError, ValueError):  # raised by the truth value of a new array
            if self.namespaces == expected:
                return sorted(self.volatile_indices)
        return range(len(self.namespaces))


def have_same_bits(first: Tensor, second: Tensor | None) -> bool:
    """Return whether two tensors have the same shape, dtype, device and bytes."""
    return (
        second is not None
        and (first.shape, first.dtype, first.device) == (second.shape, second.dtype, second.device)
        and torch.equal(view_bytes(first), view_bytes(second))
    )


class ModuleSnapshot:
    """A copy of the buffers and plain attributes of all modules, for detecting and undoing changes.

    The attributes in `ignored` are never rolled back. No method but `find_unseen_writes` and the function
    that `capture` returns makes the host wait for a GPU.
    """

    def __init__(self, state: TrainingState, monitored: MonitoredModules, ignored: set[str]) -> None:
        self._state = state
        self._ignored = ignored
        self._monitored = monitored
        self._prefixes = monitored.prefixes
        self._namespaces = monitored.namespaces
        self._saved_namespaces = list(map(dict.copy, self._namespaces))
        self._hook_count = monitored.count_hooks()
        self.assigned: dict[str, Any] = {}  # the last object that was rolled back, by path
        self._buffers = state.get_buffers()
        self.has_state = bool(self._buffers or state.attribute_paths)  # the same on all replicas
        attributes = {
            path: self.read(path) for path in (*monitored.tensor_attributes, *state.attribute_paths)
        }
        # A tensor subclass, such as a quantized table, has no bytes of its own to compare.
        plain_buffers = {
            path: buffer
            for path, buffer in self._buffers.items()
            if not get_inner_tensors(get_local_shard(buffer))
        }
        self._tensors = plain_buffers | {
            path: value
            for path, value in attributes.items()
            if isinstance(value, Tensor) and _is_data(value) and path not in ignored
        }
        self._saved = {path: to_local(tensor).clone() for path, tensor in self._tensors.items()}
        self._versions = self._read_versions()
        self._host_values: dict[str, Tensor] = {}
        for path, saved in self._saved.items():
            if saved.nbytes <= _MAX_ALWAYS_COPIED_BYTES:
                self._host_values[path] = saved.to(CPU, non_blocking=True)

    def is_buffer(self, path: str) -> bool:
        prefix, _, name = path.rpartition(".")
        return name in get_own_buffers(self._state.modules[prefix])

    def get_start(self, path: str) -> Tensor | None:
        """Return the encoded value that `path` has in the snapshot, or `None` if it has none."""
        if path not in self._host_values:
            if path in self._saved:
                self._host_values[path] = self._saved[path].cpu()
            elif (change := self._encode(path)).kind != "opaque":
                StreamEvents(self._state.device).wait()
                self._host_values[path] = change.value
        return self._host_values.get(path)

    def capture(self, forced: Collection[str] = (), skipped: Collection[str] = ()) -> Callable[[], Changes]:
        """Roll back, and return a function that returns the changes to all paths not in `skipped`.

        The tensors in `forced` are read even if their version counters are unchanged.
        """
        written = self._find_written(forced)
        replaced = self._find_replaced()
        candidates = {
            path: Change("in place", to_local(self._tensors[path]).to(CPU, non_blocking=True, copy=True))
            for path in written
            if path not in skipped and path not in replaced
        }
        candidates |= {path: self._encode(path) for path in replaced if path not in skipped}
        self.assigned |= {path: self.read(path) for path in replaced}
        self._restore(written, replaced)

        @cache
        def get_changes() -> Changes:
            if candidates:
                StreamEvents(self._state.device).wait()
            return {
                path: change
                for path, change in candidates.items()
                if change.kind == "opaque" or not have_same_bits(change.value, self.get_start(path))
            }

        return get_changes

    def roll_back(self) -> None:
        self._restore(self._find_written(self._tensors), self._find_replaced())

    def find_unseen_writes(self) -> list[str]:
        """Return the large tensors on a GPU that were written with no change of their version counters."""
        return [
            path
            for path, saved in self._saved.items()
            if not saved.is_cpu
            and saved.nbytes > _MAX_ALWAYS_COPIED_BYTES
            and not have_same_bits(to_local(self._tensors[path]), saved)
        ]

    def write(self, path: str, change: Change) -> None:
        """Give `path` a value, in place or by assignment as the forward did."""
        current = self.read(path)
        value: Any = change.value
        if change.kind == "in place" and isinstance(current, Tensor):
            if get_local_shard(current).shape == value.shape and current.dtype == value.dtype:
                to_local(current).copy_(value)
            else:
                current.data = value.to(current.device, copy=True)
            return
        if change.kind == "number":
            value = value.item()
        elif change.kind == "packed":
            value = unpack(value.numpy().tobytes(), self._state.device)
        else:
            value = value.to(self._state.device if change.kind == "device tensor" else CPU, copy=True)
            if isinstance(current, DTensor):
                value = shard_like(current, value)
        self.assign(path, value)

    def read(self, path: str) -> Any:
        """Return the current value of a buffer or attribute, or `_MISSING` if it does not exist."""
        prefix, _, name = path.rpartition(".")
        module = self._state.modules[prefix]
        buffers = get_own_buffers(module)
        return buffers[name] if name in buffers else vars(module).get(name, _MISSING)

    def _encode(self, path: str) -> Change:
        value = self.read(path)
        if isinstance(value, Tensor):
            if self.is_buffer(path):
                value = to_local(value)
            elif _is_data(value) and id(value.untyped_storage()) in self._weight_storages:
                value = _MISSING  # a copy of a view would not follow the weight
        return _encode_value(value)

    @cached_property
    def _weight_storages(self) -> set[int]:
        shards = map(get_local_shard, self._state.parameters.values())
        return {id(shard.untyped_storage()) for shard in shards}

    def assign(self, path: str, value: Any) -> None:
        prefix, _, name = path.rpartition(".")
        namespace = vars(self._state.modules[prefix])
        if self.is_buffer(path):
            self._state.assign_buffer(path, None if value is _MISSING else value)
        elif value is _MISSING:
            namespace.pop(name, None)
        else:
            namespace[name] = value

    def _read_versions(self) -> dict[str, int]:
        return {
            path: get_version_counter(tensor)
            for path, tensor in self._tensors.items()
            if not tensor.is_cpu and not tensor.is_inference()
        }

    def _find_written(self, forced: Collection[str]) -> list[str]:
        """Return the paths of the tensors that may have been written in place.

        Kernels write running statistics without incrementing a tensor's version counter. So CPU tensors are
        compared byte by byte, and small GPU tensors are always included.
        """
        versions = self._read_versions()
        written = []
        for path, saved in self._saved.items():
            if _is_expanded(self._tensors[path]) or path in self._ignored:
                continue
            if saved.is_cpu:
                is_written = not have_same_bits(to_local(self._tensors[path]), saved)
            else:
                is_written = (
                    saved.nbytes <= _MAX_ALWAYS_COPIED_BYTES
                    or path in forced
                    or versions.get(path) != self._versions.get(path)
                )
            if is_written:
                written.append(path)
        return written

    def _find_replaced(self) -> dict[str, Any]:
        """Return the original of each buffer or attribute that now is another object."""
        buffers = self._state.get_buffers()
        replaced: dict[str, Any] = {
            path: self._buffers.get(path, _MISSING)
            for path in buffers | self._buffers
            if buffers.get(path) is not self._buffers.get(path)
        }
        # A hook stays installed, so the flag that records its installation must stay too.
        previous_hook_count = self._hook_count
        self._hook_count = self._monitored.count_hooks()
        for index in self._find_changed_namespaces():
            namespace = self._namespaces[index]
            saved = self._saved_namespaces[index]
            for name in namespace | saved:
                path = f"{self._prefixes[index]}.{name}"
                original = saved.get(name, _MISSING)
                if namespace.get(name, _MISSING) is original:
                    continue
                if self._hook_count > previous_hook_count and isinstance(namespace.get(name), bool):
                    self._ignored.add(path)
                if name != "training" and path not in self._ignored:  # the modes have their own checks
                    replaced[path] = original
                elif name in namespace:
                    saved[name] = namespace[name]
        return replaced

    def _find_changed_namespaces(self) -> Iterator[int]:
        """Yield the indices of changed modules, comparing by identity because tensor `==` runs a kernel."""
        for index in self._monitored.find_possibly_changed(self._saved_namespaces):
            namespace = self._namespaces[index]
            saved = self._saved_namespaces[index]
            if len(namespace) != len(saved) or not all(map(is_, namespace.values(), saved.values())):
                self._monitored.volatile_indices.add(index)
                yield index

    def _restore(self, written: Collection[str], replaced: Mapping[str, Any]) -> None:
        for path, original in replaced.items():
            self.assign(path, original)
        targets, sources = [], []
        for path in written:
            tensor = self._tensors[path]
            saved = self._saved[path]
            metadata = (get_local_shard(tensor).shape, tensor.dtype, tensor.device)
            if metadata == (saved.shape, saved.dtype, saved.device):
                targets.append(to_local(tensor))
                sources.append(saved)
            else:  # it was resized in place
                tensor.data = saved.clone()
        if targets:
            foreach_copy(targets, sources)
            self._versions = self._read_versions()


def _is_data(value: Any) -> bool:
    """Return whether a copy can replace `value`. That is not so for a parameter or an activation."""
    if isinstance(value, Tensor):
        is_plain = not isinstance(value, torch.nn.Parameter | DTensor) and not value.is_meta
        is_plain = is_plain and not get_inner_tensors(value)
        return is_plain and not value.requires_grad and value.layout is torch.strided
    if type(value) in (tuple, list, torch.Size):
        return all(map(_is_data, value))
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind not in "OV"
    return value is None or type(value) in (bool, int, float, str, torch.dtype)


def _encode_value(value: Any) -> Change:
    if not _is_data(value):
        return Change("opaque", torch.empty(0))
    if isinstance(value, Tensor):
        kind: Kind = "host tensor" if value.is_cpu else "device tensor"
        return Change(kind, value.to(CPU, non_blocking=True, copy=True))
    if type(value) is float or (type(value) is int and value.bit_length() < 63):
        return Change(
            "number", torch.tensor(value, dtype=torch.int64 if type(value) is int else torch.float64)
        )
    return Change("packed", from_bytes(pack(value)))


def _is_expanded(tensor: Tensor) -> bool:
    """Return whether elements share memory, in which case nothing can write to the tensor."""
    return any(size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
