"""A model of the Linux NFS client's lookup and attribute caches, installed in the processes of one test host.

It follows `fs/nfs/dir.c` with the default mount options, except that no entry expires:

- The result of a lookup is cached: that the name is missing, or the attributes of a regular file.
- Opening a directory invalidates its entries. Opening a file that is cached as missing fails.
- Opening a file that is cached as present refreshes its attributes, and `O_CREAT` bypasses the cache.
- A host sees its own changes at once.

FUSE's `negative_timeout` is not used, because opening a directory does not invalidate those entries.
"""

import builtins
import errno
import hashlib
import io
import os
import pickle
import stat
from contextlib import suppress
from functools import partial
from pathlib import Path

from everstep.launch.cli import _execute

_open, _os_open, _stat = open, os.open, os.stat


class ClientCache:
    """For paths below `mount`. The state is in `cache_directory`, so that a host's processes share it."""

    def __init__(self, mount, cache_directory):
        self._mount, self._cache_directory = str(mount), cache_directory
        Path(cache_directory).mkdir(parents=True, exist_ok=True)

    def install(self, set_attribute=setattr):
        for module, name, wrapper in (
            *((module, "open", self._open_file) for module in (io, builtins)),
            (os, "open", self._open_descriptor),
            *((os, name, self._get_attributes) for name in ("stat", "lstat")),
            *((os, name, self._list_directory) for name in ("scandir", "listdir")),
            *((os, name, self._remove) for name in ("unlink", "remove", "rmdir")),
            *((os, name, self._create_from) for name in ("rename", "replace", "link", "symlink")),
            (os, "mkdir", self._create),
        ):
            set_attribute(module, name, partial(wrapper, getattr(module, name)))

    def has_cached_as_missing(self, path):
        with suppress(FileNotFoundError, EOFError), _open(self._get_state_file("entry", path), "rb") as file:
            return pickle.load(file)[1] is None
        return False

    def _resolve(self, path, dir_fd=None):
        """The absolute path, or `None` if it is not below the mount."""
        if path is None or isinstance(path, int):
            return None
        base = Path.cwd() if dir_fd is None else Path(f"/proc/self/fd/{dir_fd}").readlink()
        path = os.path.normpath(base / os.fsdecode(path))
        return Path(path) if f"{path}/".startswith(f"{self._mount}/") else None

    def _get_state_file(self, kind, path):
        return f"{self._cache_directory}/{hashlib.sha256(bytes(path)).hexdigest()}.{kind}"

    def _increment(self, counter, path):
        with _open(self._get_state_file(counter, path), "ab") as file:
            file.write(b".")

    def _get_count(self, counter, path):
        with suppress(FileNotFoundError):
            return _stat(self._get_state_file(counter, path)).st_size
        return 0

    def _look_up(self, path, *, refresh=False):
        """Raises `FileNotFoundError`, or returns the attributes of a file that only other hosts write."""
        if path is None or not str(path).startswith(f"{self._mount}/"):
            return None
        self._look_up(path.parent)
        # Read before the lookup, so that a concurrent invalidation also applies to the new entry.
        verifier = self._get_count("opens", path.parent), self._get_count("writes", path)
        cached_verifier = attributes = None
        with (
            suppress(FileNotFoundError, EOFError, pickle.UnpicklingError),
            _open(self._get_state_file("entry", path), "rb") as file,
        ):
            cached_verifier, attributes = pickle.load(file)
        if cached_verifier != verifier or (attributes and refresh):
            attributes = None
            with suppress(FileNotFoundError, NotADirectoryError):
                attributes = _stat(path, follow_symlinks=False)
            with _open(self._get_state_file("entry", path), "wb", buffering=0) as file:
                file.write(pickle.dumps((verifier, attributes)))
        if attributes is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
        return attributes if stat.S_ISREG(attributes.st_mode) and not verifier[1] else None

    def _write(self, paths, operation):
        paths = list(filter(None, paths))
        for path in paths:
            self._look_up(path.parent)
        try:
            return operation()
        finally:
            for path in paths:
                self._increment("writes", path)

    def _open_path(self, path, creates, operation):
        if creates:
            return self._write([path], operation)
        if path:
            self._look_up(path, refresh=True)
            self._increment("opens", path)
        return operation()

    def _open_file(self, function, file, mode="r", *args, **kwargs):
        operation = partial(function, file, mode, *args, **kwargs)
        return self._open_path(self._resolve(file), "r" not in mode, operation)

    def _open_descriptor(self, function, path, flags, mode=0o777, *, dir_fd=None):
        operation = partial(function, path, flags, mode, dir_fd=dir_fd)
        return self._open_path(self._resolve(path, dir_fd), flags & os.O_CREAT, operation)

    def _list_directory(self, function, path=None):
        return self._open_path(self._resolve(path), False, partial(function, path))

    def _get_attributes(self, function, path, **kwargs):
        return self._look_up(self._resolve(path, kwargs.get("dir_fd"))) or function(path, **kwargs)

    def _remove(self, function, path, *, dir_fd=None):
        self._look_up(resolved := self._resolve(path, dir_fd))
        return self._write([resolved], partial(function, path, dir_fd=dir_fd))

    def _create(self, function, path, *args, **kwargs):
        return self._write([self._resolve(path)], partial(function, path, *args, **kwargs))

    def _create_from(self, function, source, target, *args, **kwargs):
        operation = partial(function, source, target, *args, **kwargs)
        return self._write([self._resolve(source), self._resolve(target)], operation)

    def get_constants(self):
        """For `Launcher.constants`: the next command runs on this host."""
        return {"everstep.launch.cli._execute": self._execute}

    def _execute(self, arguments):
        self.install()
        return _execute(arguments)
