"""Finds the objects that the user's code can reach, each with an expression that names it.

The search reads only dictionaries, slots and closures, so it runs none of the user's code. It does not
enter the globals of installed modules, which hold the generators of `tempfile` and the like.
"""

import argparse
import inspect
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import islice
from types import (
    BuiltinMethodType,
    CodeType,
    FrameType,
    FunctionType,
    GeneratorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

from torch import Tensor, nn

from everstep.recovery.user_code import is_installed

type NamedObject = tuple[str, Any]

_MAX_OBJECT_COUNT = 50_000
_MAX_CONTAINER_SIZE = 256  # a larger container is assumed to be data, and only its start is searched
_SAMPLED_ITEM_COUNT = 8
_ATOMIC_TYPES = {type(None), bool, int, float, complex, str, bytes}
_MODULE_INTERNALS = vars(nn.Module()).keys()


def get_user_frames() -> list[FrameType]:
    """Return the frame that called everstep, and the other frames of the user's code, innermost first."""
    frames: list[FrameType] = []
    frame = inspect.currentframe()
    while frame:
        is_direct_caller = not frames and not _is_harness_module(frame.f_globals.get("__name__"))
        if is_direct_caller or _is_user_namespace(frame.f_globals):
            frames.append(frame)
        if frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__":
            break  # the frames above the script are the launcher's
        frame = frame.f_back
    return frames


def get_variables(frame: FrameType, *, include_globals: bool = True) -> dict[str, Any]:
    local_variables = frame.f_locals
    variables = dict(_get_public_items((frame.f_globals if include_globals else {}) | dict(local_variables)))
    if sys.version_info < (3, 13) and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        local_variables.clear()  # the frame keeps this copy, which would keep tensors alive
    return variables


def walk_objects(
    roots: Iterable[NamedObject], should_enter: Callable[[str, Any], bool] = lambda *_: True
) -> Iterator[NamedObject]:
    """Yield each object once, breadth-first, so that it gets its shortest name. Tensors are omitted."""
    queue: deque[NamedObject] = deque()
    visited: dict[int, object] = {}  # the references keep the ids unique

    def enqueue(candidates: Iterable[NamedObject]) -> None:
        for name, value in candidates:
            is_searched = type(value) not in _ATOMIC_TYPES and not issubclass(type(value), Tensor)
            if is_searched and id(value) not in visited and len(visited) < _MAX_OBJECT_COUNT:
                visited[id(value)] = value
                queue.append((name, value))

    enqueue(roots)
    while queue:
        name, value = queue.popleft()
        yield name, value
        with suppress(RuntimeError):  # another thread has resized a container
            if should_enter(name, value):
                enqueue(_get_children(name, value))


def _get_children(name: str, value: Any) -> Iterator[NamedObject]:
    value_type = type(value)
    if value_type is FunctionType:
        yield from _get_function_variables(value)
    elif value_type in (MethodType, BuiltinMethodType):
        yield f"{name}.__self__", value.__self__
        yield name, getattr(value, "__func__", None)
    elif value_type is partial:
        yield from ((f"{name}.{field}", getattr(value, field)) for field in ("func", "args", "keywords"))
    elif value_type is GeneratorType:
        if value.gi_frame:
            yield from get_variables(value.gi_frame, include_globals=False).items()
    elif issubclass(value_type, ModuleType):
        if _is_user_namespace(namespace := _get_namespace(value)):
            yield from ((f"{name}.{key}", child) for key, child in _get_public_items(namespace))
    elif issubclass(value_type, type):
        if _is_user_module(value.__module__):
            yield from ((f"{value.__name__}.{key}", child) for key, child in list(vars(value).items()))
            yield from ((name, base) for base in value.__bases__)
    else:
        yield from _get_items(name, value)
        if _has_searched_attributes(value_type):
            yield from ((f"{name}.{key}", child) for key, child in _get_attributes(value))
            yield name, value_type


def _get_items(name: str, value: Any) -> Iterator[NamedObject]:
    container_type: Any
    for container_type in (dict, list, tuple, deque):
        if issubclass(type(value), container_type):
            items = dict.items(value) if container_type is dict else enumerate(container_type.__iter__(value))
            is_large = container_type.__len__(value) > _MAX_CONTAINER_SIZE
            for key, child in list(islice(items, _SAMPLED_ITEM_COUNT if is_large else None)):
                yield f"{name}[{repr(key) if type(key) in _ATOMIC_TYPES else '...'}]", child


def _get_attributes(value: Any) -> Iterator[NamedObject]:
    namespace = _get_namespace(value)
    if issubclass(type(value), nn.Module):
        yield from ((key, child) for key, child in list(namespace.items()) if key not in _MODULE_INTERNALS)
        yield from list(namespace.get("_modules", {}).items())
        return
    yield from list(namespace.items())
    for base in type(value).__mro__:
        if "__slots__" not in vars(base):
            continue
        for key, slot in vars(base).items():
            if type(slot) is MemberDescriptorType:
                with suppress(AttributeError):
                    yield key, slot.__get__(value)


def _get_function_variables(function: FunctionType) -> Iterator[NamedObject]:
    """Yield its closure, its defaults, and those of the user's globals that its code mentions."""
    code = function.__code__
    if _is_harness_module(function.__globals__.get("__name__")):
        return
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the cell is empty
            yield name, cell.cell_contents
    if _is_user_namespace(function.__globals__):
        parameter_names = reversed(code.co_varnames[: code.co_argcount])
        yield from zip(parameter_names, reversed(function.__defaults__ or ()), strict=False)
        yield from (function.__kwdefaults__ or {}).items()
        namespace = function.__globals__
        yield from ((name, namespace[name]) for name in _get_global_names(code) if name in namespace)


def get_variable_names(function: FunctionType) -> list[str]:
    """Return the names of the variables outside `function` that it may read or write."""
    return [name for name, _ in _get_function_variables(function)]


def _get_global_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _get_global_names(constant)


def _get_namespace(value: object) -> dict[str, Any]:
    with suppress(AttributeError, TypeError):
        if isinstance(namespace := object.__getattribute__(value, "__dict__"), dict):
            return namespace
    return {}


def _get_public_items(namespace: dict[str, Any]) -> list[NamedObject]:
    return [(name, value) for name, value in list(namespace.items()) if not name.startswith("__")]


def _has_searched_attributes(value_type: type) -> bool:
    """Exclude standard library and everstep types, since a logger or thread reaches every library."""
    if value_type in (SimpleNamespace, argparse.Namespace):
        return True
    module_name = str(value_type.__module__)
    is_stdlib = module_name.partition(".")[0] in sys.stdlib_module_names
    return not (is_stdlib or _is_harness_module(module_name))


def _is_harness_module(module_name: object) -> bool:
    return str(module_name).startswith("everstep.")


def _is_user_module(module_name: object) -> bool:
    return _is_user_namespace(_get_namespace(sys.modules.get(str(module_name))))


def _is_user_namespace(namespace: dict[str, Any]) -> bool:
    name = namespace.get("__name__")
    path = namespace.get("__file__")
    if name == "__main__" or _is_harness_module(name):
        return name == "__main__"
    return isinstance(path, str) and not _is_installed_file(path)


_is_installed_file = cache(is_installed)
