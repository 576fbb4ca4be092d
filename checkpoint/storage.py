"""File operations on a directory of checkpoints, on a local or shared disk or at any fsspec URL."""

import errno
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

import fsspec
from filelock import FileLock, Timeout
from fsspec.asyn import AsyncFileSystem
from fsspec.implementations.local import LocalFileSystem
from tenacity import retry, retry_if_exception_type, stop_after_attempt, wait_exponential

from everstep.checkpoint.format import RESERVE_BYTES, CheckpointError, CorruptCheckpointError, StorageError
from everstep.checkpoint.nfs import revalidate_path

MAX_ATTEMPTS = 5

# A remote backend raises error types of its own, so any other type from it counts as a storage failure.
_PROGRAMMING_ERRORS = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    LookupError,
    NameError,
    NotImplementedError,
    RecursionError,
    TypeError,
)

WriteFunction = Callable[[bytes | memoryview], None]


class _DiskIOError(StorageError):
    """A local or shared disk returned EIO."""


with_retries = retry(
    retry=retry_if_exception_type(StorageError),
    stop=stop_after_attempt(MAX_ATTEMPTS),
    wait=wait_exponential(multiplier=0.2),
    reraise=True,
)


def get_absolute_url(location: str | os.PathLike[str]) -> str:
    """Return a path or URL for `location` that does not depend on the working directory or the user."""
    text = os.fspath(location)
    return text.rstrip("/") if "://" in text else os.path.abspath(Path(text).expanduser())  # noqa: PTH100


class Storage:
    """A directory at `url`. All paths are relative to it, and a failed operation raises `StorageError`."""

    def __init__(self, url: str | os.PathLike[str]) -> None:
        self.url = get_absolute_url(url)
        self._fs: Any = None
        self._root: str
        with self._convert_errors("open"):
            if "://" in self.url:
                self._fs, self._root = fsspec.url_to_fs(self.url)
            else:
                self._fs = LocalFileSystem()
                self._root = self.url
        self._is_local = isinstance(self._fs, LocalFileSystem)

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Check that the directory is writable, and hold its `lock` until the block ends."""
        if not self._is_local:
            self._check_writable()
        with self.lock():
            yield

    @contextmanager
    def lock(self) -> Iterator[None]:
        """On a disk, exclude other writers until the block or process ends. A remote store has no lock."""
        if not self._is_local:
            yield
            return
        try:
            Path(self._root).mkdir(parents=True, exist_ok=True)
            lock = FileLock(self._get_full_path(".lock"), thread_local=False).acquire(timeout=0)
        except Timeout:
            raise CheckpointError(f"another job is saving checkpoints to {self.url}") from None
        except OSError as error:
            raise StorageError(f"can't write {self.url}: {error.strerror}") from None
        with lock:
            yield

    @with_retries
    def list(self, directory: str = "") -> dict[str, int]:
        """Return the size of each entry in `directory`, by name. A missing directory has no entries."""
        with self._convert_errors("list", directory), suppress(FileNotFoundError, NotADirectoryError):
            self._fs.invalidate_cache()
            if self._is_local:
                revalidate_path(Path(self._get_full_path(directory)))
            entries = self._fs.ls(self._get_full_path(directory), detail=True)
            return {PurePosixPath(entry["name"]).name: entry["size"] for entry in entries}
        return {}

    @with_retries
    def is_file(self) -> bool:
        with self._convert_errors("open"):
            return bool(self._fs.isfile(self._root))

    def read(self, path: str, start: int, size: int) -> bytes:
        """Read up to `size` bytes from offset `start`.

        Raise `CorruptCheckpointError` if the file is missing, or if every attempt fails with EIO.
        """
        try:
            return self._read_with_retries(path, start, size)
        except _DiskIOError as error:
            raise CorruptCheckpointError(str(error)) from None

    @with_retries
    def _read_with_retries(self, path: str, start: int, size: int) -> bytes:
        with self._convert_errors("read", path), suppress(FileNotFoundError, NotADirectoryError):
            return self._fs.cat_file(self._get_full_path(path), start=start, end=start + size)  # type: ignore[no-any-return]
        raise CorruptCheckpointError(f"{path} is missing")

    def make_directory(self, directory: str) -> None:
        # An object store has no directories, and `makedirs` would create a bucket.
        if not isinstance(self._fs, AsyncFileSystem):
            with self._convert_errors("make", directory):
                self._fs.makedirs(self._get_full_path(directory), exist_ok=True)

    @contextmanager
    def create(self, path: str) -> Iterator[WriteFunction]:
        """Create a file, and yield a function that appends to it. It is durable when the block ends."""
        with self._convert_errors("write", path):
            file = self._fs.open(self._get_full_path(path), "wb")

        def write(data: bytes | memoryview) -> None:
            with self._convert_errors("write", path):
                if self._is_local:
                    self._write_to_disk(file, data)
                else:
                    file.write(data)

        try:
            with self._convert_errors("write", path, calls_backend=False):
                yield write
        except BaseException:
            with suppress(Exception):  # it must not replace the first error
                file.close()
            raise
        with self._convert_errors("write", path), file:
            if self._is_local:
                file.flush()
                if file.tell():
                    os.fsync(file.fileno())

    def rename(self, source: str, destination: str) -> None:
        """Rename a file durably.

        On a disk this syncs the file's directory and its parent, which also makes the names of the other
        files in the directory, and the directory's own name, durable.
        """
        with self._convert_errors("rename", source):
            self._fs.mv(self._get_full_path(source), self._get_full_path(destination))
            if not self._is_local:
                return
            for directory in Path(self._get_full_path(destination)).parents[:2]:
                descriptor = os.open(directory, os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)

    def remove(self, path: str) -> None:
        with self._convert_errors("remove", path), suppress(FileNotFoundError):
            self._fs.rm_file(self._get_full_path(path))

    def remove_directory(self, directory: str) -> None:
        if not isinstance(self._fs, AsyncFileSystem):
            with self._convert_errors("remove", directory), suppress(FileNotFoundError):
                self._fs.rmdir(self._get_full_path(directory))

    @with_retries
    def _check_writable(self) -> None:
        self.make_directory("")
        with self.create(".probe"):
            pass
        self.remove(".probe")

    def _write_to_disk(self, file: BinaryIO, data: bytes | memoryview) -> None:
        disk = shutil.disk_usage(self._root)
        if disk.free - len(data) < min(RESERVE_BYTES, disk.total // 20):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        file.write(data)
        if hasattr(os, "posix_fadvise"):  # start the write-back now, and keep the page cache free
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def _get_full_path(self, path: str) -> str:
        return f"{self._root}/{path}" if path else str(self._root)

    @contextmanager
    def _convert_errors(self, verb: str, path: str = "", *, calls_backend: bool = True) -> Iterator[None]:
        """Convert a storage failure to `StorageError`, which is retried. Other errors propagate unchanged."""
        try:
            yield
        except CheckpointError:
            raise
        except Exception as error:
            is_local = isinstance(self._fs, LocalFileSystem)
            is_remote_failure = calls_backend and not is_local and not isinstance(error, _PROGRAMMING_ERRORS)
            if not (isinstance(error, OSError) or is_remote_failure):
                raise
            reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
            is_eio = is_local and getattr(error, "errno", None) == errno.EIO
            raise (_DiskIOError if is_eio else StorageError)(
                f"can't {verb} {self.url}{'/' if path else ''}{path}: {reason}"
            ) from error
