"""Preloaded by the tests' fork server, so that each child inherits the imports and caches."""

import ctypes
import gc
import importlib
from pathlib import Path

from everstep.configs.loader import load_settings
from everstep.launch.system.environment import preload_modules

_MADV_COLLAPSE = 25  # from Linux 6.1


def _use_huge_pages():
    """A fork and an exit then take a third of the time, and the tests make thousands."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, access, _, _, inode, *_ = line.split()
        start, end = (int(address, 16) for address in span.split("-"))
        if (access, inode) == ("rw-p", "0"):
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), _MADV_COLLAPSE)


for name in (
    "harness",
    "pytest",
    "saving",
    *(f"everstep.launch.{x}" for x in ("cli", "launcher", "node.node_supervisor")),
):
    importlib.import_module(name)
load_settings(["model=tiny"])  # Hydra finds its plugins, and its parsers fill their caches
preload_modules()
gc.unfreeze()  # or Triton reports its objects as leaks when the server exits
_use_huge_pages()
