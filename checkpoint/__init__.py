"""Capturing training state, and saving and restoring it in two tiers: shared memory and durable storage.

A save runs through `state` (name and capture the tensors), `staging` (split them into chunks), `memory` (copy
the chunks to the memory tier) and `writer` (write, publish and prune a durable checkpoint). A restore runs
through `reader` (find and open a snapshot), `restore` (validate it and read its tensors) and `state_loading`
(call each `load_state_dict`). `format` and `catalog` define what is stored.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from everstep.checkpoint.format import CheckpointError

if TYPE_CHECKING:
    from everstep.checkpoint.checkpointer import Checkpointer
    from everstep.checkpoint.dcp import CheckpointReader, CheckpointWriter

__all__ = ["CheckpointError", "CheckpointReader", "CheckpointWriter", "Checkpointer"]

_MODULES = {"Checkpointer": "checkpointer", "CheckpointReader": "dcp", "CheckpointWriter": "dcp"}


def __getattr__(name: str) -> Any:
    """Import a public class on first use, because it imports torch, which the CLI must not wait for."""
    if name not in _MODULES:
        raise AttributeError(name)
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
