"""Keeping the lists, dicts and tensors that a script refers to valid across a load."""

import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn

from everstep.checkpoint import tensor_utils
from everstep.checkpoint.serialization import TensorSpec, UnsupportedValue, digest_value

_MUTABLE = (dict, list, set, deque, np.ndarray, Tensor)


@dataclass
class _Node:
    """A recorded object and its mutable descendants, by key or index."""

    path: str
    value: Any
    children: dict[Any, "_Node"]


class References:
    """Records which mutable object is at each path below some dicts, the roots.

    `roots` maps a name to a root and to those of its keys that are recorded (`None` for all).
    """

    def __init__(self, roots: Mapping[str, tuple[dict[Any, Any], list[Any] | None]]) -> None:
        self._roots = [
            _Node(name, root, _record_children(root, name, keys, {id(root)}))
            for name, (root, keys) in roots.items()
        ]
        self._rebound: set[str] = set()

    def get_paths(self) -> set[str]:
        return {node.path for node in _iterate_descendants(self._roots)}

    def find_rebound_paths(self) -> list[str]:
        """Return the paths to which another object has been assigned, and drop the references to their
        objects.
        """
        for root in self._roots:
            self._release_rebound(root, root.value)
        return sorted(self._rebound)

    def discard_paths(self, paths: list[str]) -> None:
        """Treat `paths` as rebound."""
        self._rebound = set(paths)
        for node in (*self._roots, *_iterate_descendants(self._roots)):
            node.children = {
                key: child for key, child in node.children.items() if child.path not in self._rebound
            }

    def refresh_objects(self) -> None:
        """Record the objects that are at the recorded paths now."""
        for root in self._roots:
            _refresh_children(root, root.value)

    def relink_objects(self, is_writable: Callable[[str], bool], model_tensors: Iterable[Tensor]) -> None:
        """Copy the value at each path into the object recorded for it, and put that object back at the path.

        No value changes. The new object stays if `is_writable(path)` is false, or if the recorded object
        already holds a different value: that of an earlier path, or of one of `model_tensors`.
        """
        relinker = _Relinker(is_writable, model_tensors)
        for root in self._roots:
            relinker.relink_node(root, root.value)

    def _release_rebound(self, node: _Node, container: Any) -> None:
        for key, child in list(node.children.items()):
            current = _get_item(container, key)
            if current is child.value or type(current) is type(child.value) is tuple:
                self._release_rebound(child, current)
            else:
                self._rebound.add(node.children.pop(key).path)


def _record_children(value: Any, path: str, keys: list[Any] | None, ancestors: set[int]) -> dict[Any, _Node]:
    if keys is None:
        if type(value) in (list, tuple):
            keys = list(range(len(value)))
        else:
            keys = list(value) if isinstance(value, dict) else []
    children = {}
    for key in keys:
        child = value[key]
        if (isinstance(child, _MUTABLE) or type(child) is tuple) and id(child) not in ancestors:
            child_path = f"{path}[{'' if isinstance(key, Tensor) else repr(key)}]"
            descendants = _record_children(child, child_path, None, ancestors | {id(child)})
            if descendants or type(child) is not tuple:
                children[key] = _Node(child_path, child, descendants)
    return children


def _iterate_descendants(nodes: list[_Node]) -> Iterator[_Node]:
    for node in nodes:
        children = list(node.children.values())
        yield from children
        yield from _iterate_descendants(children)


def _get_item(container: Any, key: Any) -> Any:
    if isinstance(container, dict):
        return container.get(key)
    is_present = type(container) in (list, tuple) and isinstance(key, int) and key < len(container)
    return container[key] if is_present else None


def _refresh_children(node: _Node, container: Any) -> None:
    for key, child in node.children.items():
        child.value = _get_item(container, key)
        _refresh_children(child, child.value)


class _Relinker:
    """Holds the state of one `References.relink_objects` call."""

    def __init__(self, is_writable: Callable[[str], bool], model_tensors: Iterable[Tensor]) -> None:
        self._is_writable = is_writable
        self._model_storages = {tensor_utils.get_memory_key(tensor)[0] for tensor in model_tensors}
        self._sources: dict[object, Any] = {}  # for each object written so far, the object copied into it

    def relink_node(self, node: _Node, new: Any) -> Any:
        """Return the object that must be at `node.path`, with the value of `new`."""
        old = node.value
        if new is not old and not (self._is_writable(node.path) and _is_compatible(old, new)):
            return new
        if new is not old and type(new) is not tuple:
            key = tensor_utils.get_memory_key(old) if isinstance(old, Tensor) else (id(old),)
            if key in self._sources or (isinstance(old, Tensor) and key[0] in self._model_storages):
                return old if self._sources.get(key) is new or _has_equal_value(old, new) else new
            self._sources[key] = new
        items = list(new) if type(new) is tuple else new
        for child_key, child in node.children.items():
            current = _get_item(items, child_key)
            if current is None:
                continue
            relinked = self.relink_node(child, current)
            if relinked is not current:
                items[child_key] = relinked
        if type(new) is tuple:
            return new if all(map(operator.is_, items, new)) else tuple(items)
        if new is not old:
            _assign_contents(old, new)
        return old


def _has_equal_value(old: Any, new: Any) -> bool:
    try:
        return digest_value(old) == digest_value(new)
    except UnsupportedValue:
        return False


def _is_compatible(old: Any, new: Any) -> bool:
    """Return True if `old` can take the value of `new` in place."""
    if isinstance(old, Tensor) and isinstance(new, Tensor):
        return (
            not isinstance(new, nn.Parameter)  # a parameter is a reference to a weight, not a loaded value
            and tensor_utils.is_dense(old)
            and _describe_tensor(old) == _describe_tensor(new)
        )
    if type(old) is not type(new):
        return False
    if isinstance(old, np.ndarray):
        return old.flags.writeable and (old.shape, old.dtype) == (new.shape, new.dtype)
    return not isinstance(old, deque) or old.maxlen == new.maxlen


def _describe_tensor(tensor: Tensor) -> list[TensorSpec]:
    return [TensorSpec.of(part) for part in (tensor, *tensor_utils.get_plain_tensors(tensor))]


def _assign_contents(old: Any, new: Any) -> None:
    if isinstance(old, Tensor):
        tensor_utils.copy_tensor(old, new)
    elif isinstance(old, np.ndarray):
        old[...] = new
    elif isinstance(old, list | deque):
        old.clear()
        old.extend(new)
    else:
        old.clear()
        old.update(new)
