"""Looking up a name that another host may have created, replaced or removed.

An NFS client caches the result of a lookup, even for a missing name, until it notices that the parent
directory has changed. By default it checks that only every 30 to 60 s (`acdirmin`, `acdirmax`). Close-to-open
consistency also applies to directories, so opening the parent makes the client check at once.
"""

import errno
import os
from contextlib import suppress
from pathlib import Path

_MAX_READ_ATTEMPTS = 3


def revalidate_path(path: Path) -> Path:
    """Make this host's next lookup of `path`, or of a sibling, reflect the server's state. Return `path`."""
    if not _open_directory(path.parent) and path.parent != path:
        revalidate_path(path.parent)  # the parent itself may be cached as missing
        _open_directory(path.parent)
    return path


def read_shared_file(path: Path) -> bytes:
    """Return the current content of `path`. Raise `FileNotFoundError` if it is missing on the server."""
    for _ in range(_MAX_READ_ATTEMPTS - 1):
        try:
            return revalidate_path(path).read_bytes()
        except OSError as error:
            # ESTALE means that another host replaced or removed the file between `open` and `read`.
            if error.errno != errno.ESTALE:
                raise
    return revalidate_path(path).read_bytes()


def _open_directory(directory: Path) -> bool:
    """Open and close `directory`. Return False if it is missing; the caller's access reports other errors."""
    with suppress(OSError):
        try:
            os.close(os.open(directory, os.O_RDONLY | os.O_DIRECTORY))
        except FileNotFoundError:
            return False
    return True
