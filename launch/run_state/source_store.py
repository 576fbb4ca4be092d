"""The user's source as it was at the launch, in one append-only file that all hosts share.

The launcher writes the first record. Each host reads the file once, and its ranks inherit the contents,
so a restart does not open it. A rank appends a record only for a file that the launcher's scan did not
reach. The first record of a path is final. The file exists before any other host looks for it, so a cache
of missing names cannot hide it.
"""

import errno
import fcntl
import hashlib
import os
import struct
import sys
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import BinaryIO

import xxhash
from msgspec import Struct, msgpack, structs

from everstep.launch.run_state.run_dir import RunDir, write_private
from everstep.recovery.errors import InputError, StallError
from everstep.recovery.protocol import ActivityPhase
from everstep.recovery.rank_status import RankStatus
from everstep.recovery.user_code import is_installed

# transformers copies a model's code into this package just before it imports it, so an earlier copy is stale.
GENERATED_PACKAGE = "transformers_modules"

_MAX_DIRECTORY_ENTRIES = 5000
_MAX_SCAN_ENTRIES = 100_000
_MAX_DEPTH_WITHOUT_SOURCE = 2
_SCAN_TIMEOUT_S = 5.0

MAX_CONTENT_BYTES = 64 << 20  # beyond this, a record holds only a file's digest
MAX_STORE_BYTES = 80 << 20

_RECORD_HEADER = struct.Struct("<QQ")  # the length and the checksum of a record
_LOCK_TIMEOUT_S = 600.0
_MIN_POLL_INTERVAL_S, _MAX_POLL_INTERVAL_S = 0.01, 1.0


class SourceFile(Struct, frozen=True, array_like=True):
    content: bytes | None  # None if the store had no capacity for it
    digest: str
    size: int
    modified_at: float  # validates cached bytecode, together with `size`


class SourceSet(Struct, array_like=True):
    """Files, and the names of the source files and subdirectories of directories, by absolute path."""

    files: dict[str, SourceFile] = {}
    directories: dict[str, frozenset[str]] = {}


def read_source_file(path: str) -> SourceFile:
    with Path(path).open("rb") as file:
        content = file.read()
        modified_at = os.fstat(file.fileno()).st_mtime
    return SourceFile(content, xxhash.xxh3_64_hexdigest(content), len(content), modified_at)


def get_import_roots() -> list[str]:
    """Return the entries of `sys.path`, and the packages that setuptools installed as editable."""
    roots = list(sys.path if sys.flags.safe_path else sys.path[1:])
    for name, module in list(sys.modules.items()):
        if name.startswith("__editable__"):
            roots += getattr(module, "MAPPING", {}).values()
    return roots


def scan_directories(roots: Iterable[str], known: SourceSet, max_bytes: int) -> SourceSet:
    """Return the source under `roots` that is not in `known`, searching breadth-first within limits."""
    scanned = SourceSet()
    entry_count = 0
    deadline = time.monotonic() + _SCAN_TIMEOUT_S
    queue = deque((os.path.abspath(root), 0) for root in roots)  # noqa: PTH100
    while queue and entry_count < _MAX_SCAN_ENTRIES and time.monotonic() < deadline:
        directory, depth_without_source = queue.popleft()
        if directory in known.directories or directory in scanned.directories or is_installed(directory):
            continue
        with suppress(OSError), os.scandir(directory) as iterator:
            entries = list(islice(iterator, _MAX_DIRECTORY_ENTRIES))
            entry_count += len(entries)
            if len(entries) == _MAX_DIRECTORY_ENTRIES or any(entry.name == "pyvenv.cfg" for entry in entries):
                continue
            files = [entry for entry in entries if entry.name.endswith(".py") and entry.is_file()]
            packages = [entry for entry in entries if entry.name.isidentifier() and entry.is_dir()]
            scanned.directories[directory] = frozenset(entry.name for entry in (*files, *packages))
            for entry in files:
                with suppress(OSError):
                    if time.monotonic() < deadline and entry.stat().st_size <= max_bytes:
                        scanned.files[entry.path] = source = read_source_file(entry.path)
                        max_bytes -= source.size
            depth = 0 if files else depth_without_source + 1
            if depth <= _MAX_DEPTH_WITHOUT_SOURCE:
                excluded = ("__pycache__", GENERATED_PACKAGE)
                queue.extend((entry.path, depth) for entry in packages if entry.name not in excluded)
    return scanned


class SourceStore:
    """One process's view of the store file. `sources` holds the records that it has read so far."""

    def __init__(self, run_dir: RunDir) -> None:
        self.sources = SourceSet()
        self._path = run_dir.source_store
        self._launch_id = _compute_launch_id(run_dir)
        self._offset = len(self._launch_id)  # the end of the last valid record that was read
        with self._open_file("rb") as file:
            self._read_records(file)

    def read_updates(self) -> None:
        with self._open_file("rb") as file:
            self._read_records(file)

    def add_file(self, path: str, status: RankStatus, *, scan_directory: bool) -> None:
        """Add `path`, unless another process does so first. With `scan_directory`, add its siblings too.

        Of the ranks that need it at once, one takes the lock and the others poll for its record.
        """
        deadline = time.monotonic() + _LOCK_TIMEOUT_S
        interval_s = _MIN_POLL_INTERVAL_S
        self.read_updates()
        while path not in self.sources.files:
            cause = "another process holds its lock"
            try:
                with self._open_file("r+b") as file, _try_lock(file) as is_locked:
                    self._read_records(file)
                    if path in self.sources.files:
                        return
                    if is_locked:
                        roots = [str(Path(path).parent)] if scan_directory else []
                        self._append_record(file, _collect_sources(path, roots, self.sources, self._offset))
                        if path in self.sources.files:
                            return
                        cause = "the write was incomplete"
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EROFS):
                    raise
                cause = str(error.strerror)
            if time.monotonic() > deadline:
                raise StallError(f"waited {_LOCK_TIMEOUT_S:g} s to write {self._path}: {cause}")
            with status.enter_phase(ActivityPhase.WAITING_FOR_REPLICAS):
                time.sleep(interval_s)
            interval_s = min(2 * interval_s, _MAX_POLL_INTERVAL_S)

    @contextmanager
    def _open_file(self, mode: str) -> Iterator[BinaryIO]:
        """Open the file and check its owner and launch. NFS revalidates its cache at each open."""
        with self._path.open(mode) as file:
            if os.fstat(file.fileno()).st_uid != os.getuid():
                raise InputError(f"{self._path} holds code to run, but another user owns it")
            if file.read(len(self._launch_id)) != self._launch_id:
                raise InputError(f"{self._path} belongs to another launch")
            yield file  # type: ignore[misc]

    def _read_records(self, file: BinaryIO) -> None:
        offset = file.seek(self._offset)
        while len(header := file.read(_RECORD_HEADER.size)) == _RECORD_HEADER.size:
            length, checksum = _RECORD_HEADER.unpack(header)
            payload = file.read(min(length, MAX_STORE_BYTES))
            if xxhash.xxh3_64_intdigest(payload) != checksum:
                break  # its writer has not finished, or was killed
            record = msgpack.decode(payload, type=SourceSet)
            self.sources.files = record.files | self.sources.files
            self.sources.directories = record.directories | self.sources.directories
            offset += len(header) + length
            self._offset = max(self._offset, offset)  # another thread may be ahead

    def _append_record(self, file: BinaryIO, sources: SourceSet) -> None:
        record = _encode_record(sources)
        if self._offset + len(record) > MAX_STORE_BYTES:
            raise InputError(
                f"{self._path} has reached its limit of {MAX_STORE_BYTES >> 20} MiB. "
                "Install the largest packages that the script imports into site-packages."
            )
        file.truncate(self._offset)
        os.pwrite(file.fileno(), record, self._offset)
        os.fsync(file)
        self.read_updates()


_loaded_store: SourceStore | None = None


def create_store(run_dir: RunDir, script: Path, import_directory: Path) -> None:
    """Replace the store of the previous launch. `import_directory` is the script's `sys.path[0]`."""
    sources = _collect_sources(
        os.path.normpath(script), [str(import_directory), *get_import_roots()], SourceSet(), 0
    )
    write_private(run_dir.source_store, _compute_launch_id(run_dir) + _encode_record(sources))
    load_store(run_dir)


def load_store(run_dir: RunDir) -> SourceStore:
    """Read the store, for this process and those that it forks."""
    global _loaded_store
    _loaded_store = SourceStore(run_dir)
    return _loaded_store


def get_store(run_dir: RunDir) -> SourceStore:
    """Return the store that this process inherited. The ranks of an external replica inherit none."""
    return _loaded_store or load_store(run_dir)


def _collect_sources(path: str, roots: list[str], known: SourceSet, store_bytes: int) -> SourceSet:
    """Read `path` and scan `roots`. The scan leaves half of the free capacity to later imports."""
    source = read_source_file(path)
    free_bytes = MAX_CONTENT_BYTES - store_bytes
    if source.size > free_bytes:
        return SourceSet({path: structs.replace(source, content=None)})
    sources = scan_directories(roots, known, (free_bytes - source.size) // 2)
    sources.files[path] = source
    return sources


def _compute_launch_id(run_dir: RunDir) -> bytes:
    return hashlib.sha256(b"source store" + run_dir.secret.read_bytes()).digest()


def _encode_record(sources: SourceSet) -> bytes:
    payload = msgpack.encode(sources)
    return _RECORD_HEADER.pack(len(payload), xxhash.xxh3_64_intdigest(payload)) + payload


@contextmanager
def _try_lock(file: BinaryIO) -> Iterator[bool]:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        yield False
        return
    try:
        yield True
    finally:
        fcntl.flock(file, fcntl.LOCK_UN)  # a process that was forked meanwhile shares the descriptor
