"""Recomputes a micro-batch to observe how a forward reads and writes buffers and attributes."""

from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

from everstep.checkpoint.state import TrainingState
from everstep.recovery.replica.buffers.module_snapshot import Changes, ModuleSnapshot
from everstep.recovery.replica.rank_group import RankGroup

# Yields a micro-batch to the loop, inside the context, and returns its loss and its changes.
RunMicroBatch = Callable[[AbstractContextManager[Any]], Generator[Any, None, tuple[float, Changes]]]


class ProbeResult(NamedTuple):
    loss: float
    changes: Changes
    read: set[str]  # the attributes that were read before any assignment


class Probe:
    """Runs one micro-batch again. A forward may have collectives, so all ranks make the same calls."""

    def __init__(
        self, state: TrainingState, snapshot: ModuleSnapshot, ranks: RankGroup, run_micro_batch: RunMicroBatch
    ) -> None:
        self._state = state
        self._snapshot = snapshot
        self._ranks = ranks
        self._run_micro_batch = run_micro_batch

    def is_needed(self, paths: Collection[Any]) -> bool:
        """Return whether `paths` is non-empty on any rank of the replica."""
        return not self._ranks.all_agree("a check of the buffers", not paths)

    def run(self, starts: Changes, attributes: Collection[str]) -> Generator[Any, None, ProbeResult]:
        """Run from the values in `starts`, and find out which of `attributes` the forward reads."""
        for path, change in starts.items():
            if change.kind != "opaque":
                self._snapshot.write(path, change)
        read: set[str] = set()
        context = ExitStack()
        if self.is_needed(attributes):
            context.enter_context(torch.compiler.set_stance("force_eager"))  # compiled code hides its reads
            read = context.enter_context(_record_reads(self._state, attributes))
        loss, changes = yield from self._run_micro_batch(context)
        return ProbeResult(loss, changes, read)


@contextmanager
def _record_reads(state: TrainingState, paths: Collection[str]) -> Iterator[set[str]]:
    """Yield the set of those attributes in `paths` that are read before they are assigned.

    Each is removed from its module, so that a read reaches `__getattr__` until the forward assigns it.
    """
    read: set[str] = set()
    hidden: dict[tuple[int, str], tuple[str, list[Any]]] = {}
    for path in paths:
        prefix, _, name = path.rpartition(".")
        module = state.modules[prefix]
        if hasattr(type(module), name):  # a default in the class would answer a read
            read.add(path)
        else:
            hidden[id(module), name] = (path, [vars(module).pop(name)] if name in vars(module) else [])
    get_attribute = nn.Module.__getattr__

    def get_hidden_attribute(module: nn.Module, name: str) -> Any:
        path, values = hidden.get((id(module), name), ("", []))
        if path:
            read.add(path)
        return values[0] if values else get_attribute(module, name)

    nn.Module.__getattr__ = get_hidden_attribute  # type: ignore[method-assign]
    try:
        yield read
    finally:
        nn.Module.__getattr__ = get_attribute  # type: ignore[method-assign]
        for path, values in hidden.values():
            prefix, _, name = path.rpartition(".")
            if values:
                vars(state.modules[prefix]).setdefault(name, values[0])
