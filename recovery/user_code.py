"""Distinguishes the user's source files from those of the Python installation."""

import os
import sysconfig

_PACKAGE_DIRECTORY_NAMES = {"site-packages", "dist-packages"}
_STDLIB_PREFIXES = tuple({sysconfig.get_path("stdlib") + os.sep, os.path.dirname(os.__file__) + os.sep})  # noqa: PTH120

# A digest of each of the user's files that this process has imported, by its fact key in a manifest.
source_metadata: dict[str, str] = {}


def is_installed(path: str) -> bool:
    """Return True if the absolute `path` is in site-packages or in the standard library."""
    is_in_stdlib = (path + os.sep).startswith(_STDLIB_PREFIXES)
    return is_in_stdlib or not _PACKAGE_DIRECTORY_NAMES.isdisjoint(path.split(os.sep))  # noqa: PTH206
