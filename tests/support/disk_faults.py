"""Makes a run directory on a `namespaces.Tmpfs` unwritable for a while."""

import errno
import os
import resource
from contextlib import contextmanager

# The text of the error that each kind of fault causes.
ERROR_TEXTS = {"full": os.strerror(errno.ENOSPC), "read_only": os.strerror(errno.EROFS)}


@contextmanager
def inject_disk_fault(tmpfs, kind):
    """`kind` is a key of `ERROR_TEXTS`. The fault lasts until the block ends."""
    set_fault = {"full": tmpfs.set_full, "read_only": tmpfs.set_read_only}[kind]
    set_fault(True)
    try:
        yield
    finally:
        set_fault(False)


@contextmanager
def fail_file_writes(process):
    """Each write of `process` to a file fails with EFBIG, even through a descriptor that is open."""
    limits = process.rlimit(resource.RLIMIT_FSIZE)
    process.rlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        yield
    finally:
        if process.is_running():
            process.rlimit(resource.RLIMIT_FSIZE, limits)
