"""Manages a run's snapshot directories: claimed at launch, released at the end, reclaimed after a kill."""

import os
import secrets
import shlex
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from rich.filesize import decimal

from everstep.checkpoint.catalog import CheckpointName
from everstep.checkpoint.format import CheckpointError, verify_snapshot
from everstep.checkpoint.nfs import revalidate_path
from everstep.checkpoint.reader import list_staged_snapshots, open_snapshot
from everstep.checkpoint.storage import Storage
from everstep.goodput.events import find_last_events
from everstep.launch.run_state.ownership import get_run_id, read_ownership
from everstep.launch.run_state.run_dir import InUseError, RunDir, write_atomically

RECLAIM_AFTER_S = 3600.0

_LOCK_TIMEOUT_S = 10.0
_PREFIX = "everstep-"
_OWNER_LINK = "run_dir"  # a symlink to the run directory
# A symlink whose target is the name of the run's last checkpoint when an unsaved snapshot was retained.
_RETAINED_LINK = "retained"


def get_directory_name(run_dir: RunDir) -> str | None:
    """Return the name of the run's snapshot directory, which is derived from `get_run_id`."""
    run_id = get_run_id(run_dir)
    return run_id and _PREFIX + run_id


@contextmanager
def claim_snapshot_directories(
    memory_dir: Path, run_dir: RunDir, storage: Storage, print_line: Callable[[str], None]
) -> Iterator[tuple[str, ...]]:
    """Lock and yield the directories for snapshots, in order of preference.

    The first is in `memory_dir`. The fallback, for when that is full or unusable, is in the run directory.
    `release_snapshot_directories` deletes them.
    """
    if not run_dir.identity.exists():
        write_atomically(run_dir.identity, secrets.token_hex().encode())
    directories = [_get_fallback_directory(run_dir)]
    directories[0].mkdir(exist_ok=True)
    with ExitStack() as stack:
        try:
            directories.insert(
                0,
                stack.enter_context(_claim_directory(memory_dir / str(get_directory_name(run_dir)), run_dir)),
            )
        except OSError as error:
            print_line(
                f"Snapshots are staged in the run directory, because {memory_dir} can't be used: {error}"
            )
        reclaim_snapshot_directories(memory_dir, print_line)
        try:
            yield tuple(map(str, directories))
        except BaseException:
            if not run_dir.job_spec.exists():  # otherwise other hosts may still be running the job
                release_snapshot_directories(map(str, directories), run_dir, storage, print_line)
            raise


def release_snapshot_directories(
    directories: Iterable[str], run_dir: RunDir, storage: Storage, print_line: Callable[[str], None]
) -> None:
    """Delete each of `directories`, unless it holds a valid snapshot newer than the last checkpoint."""
    for directory in map(Path, directories):
        if not _has_unsaved_snapshot(directory, run_dir, storage):
            shutil.rmtree(directory, ignore_errors=True)
            continue
        with suppress(OSError):  # a short symlink needs no data block, so it fits in a full file system
            last_saved = _read_last_saved_name(run_dir)
            (directory / _RETAINED_LINK).unlink(missing_ok=True)
            (directory / _RETAINED_LINK).symlink_to(last_saved)
        print_line(
            f"{directory} keeps a snapshot that is not durable. The same command resumes from it, "
            f"and {_format_free_command(run_dir)} deletes it."
        )


def reclaim_snapshot_directories(
    memory_dir: Path, print_line: Callable[[str], None] = lambda _: None
) -> None:
    """Delete the snapshot directories that this user's ended jobs have left in `memory_dir`.

    A directory is deleted if its run no longer exists, or if it has been unused for `RECLAIM_AFTER_S`. A
    snapshot whose save failed has no time limit, and is reported with `print_line`.
    """
    for directory in memory_dir.glob(f"{_PREFIX}{'[0-9a-f]' * 16}"):
        with suppress(OSError):  # such as the timeout of a lock that a live job holds
            if _is_owned_by_user(directory) and (directory / _OWNER_LINK).is_symlink():
                with FileLock(directory / "lock", timeout=0):
                    _reclaim_directory(directory, print_line)


def free_snapshots(memory_dir: Path, run_dir: RunDir) -> dict[Path, int]:
    """Delete the snapshots of a run that has ended. Returns the bytes that each directory held."""
    in_use_error = InUseError(f"run_dir={run_dir.root} is in use by a job, which needs its snapshots")
    if run_dir.is_in_use():
        raise in_use_error
    name = str(get_directory_name(run_dir))
    byte_counts = {}
    for directory in (memory_dir / name, run_dir.internal_directory / name, _get_fallback_directory(run_dir)):
        if directory.is_dir() and not directory.is_symlink():
            try:
                with FileLock(directory / "lock", timeout=_LOCK_TIMEOUT_S):
                    byte_counts[directory] = _count_snapshot_bytes(directory)
                    shutil.rmtree(directory)
            except Timeout:
                raise in_use_error from None
    return {directory: byte_count for directory, byte_count in byte_counts.items() if byte_count}


@contextmanager
def _claim_directory(directory: Path, run_dir: RunDir) -> Iterator[Path]:
    directory.mkdir(mode=0o700, exist_ok=True)
    if not _is_owned_by_user(directory):
        raise PermissionError(f"{directory} belongs to another user")
    with FileLock(directory / "lock", timeout=_LOCK_TIMEOUT_S):
        (directory / _OWNER_LINK).unlink(missing_ok=True)
        (directory / _OWNER_LINK).symlink_to(run_dir.root)
        yield directory


def _reclaim_directory(directory: Path, print_line: Callable[[str], None]) -> None:
    last_used = max(path.lstat().st_mtime for path in (directory / _OWNER_LINK, *directory.glob("slot-*")))
    owner = RunDir((directory / _OWNER_LINK).readlink())
    has_owner = get_directory_name(owner) == directory.name
    if has_owner and _is_save_pending(directory, owner):
        print_line(
            f"{directory} holds {decimal(_count_snapshot_bytes(directory))} of snapshots that the run in "
            f"{owner.root} could not save. Resume it, or delete them with {_format_free_command(owner)}."
        )
    elif not has_owner or time.time() - last_used > RECLAIM_AFTER_S:
        shutil.rmtree(directory)


def _is_save_pending(directory: Path, owner: RunDir) -> bool:
    """Return True if `owner` has saved nothing since a save failed, or since `directory` was retained."""
    marker = directory / _RETAINED_LINK
    if marker.is_symlink() and str(marker.readlink()) == _read_last_saved_name(owner):
        return True
    kinds = [event["kind"] for event in find_last_events(owner.events, "saved", "save_failed")]
    return kinds[-1:] == ["save_failed"] and any(directory.glob("slot-*"))


def _read_last_saved_name(run_dir: RunDir) -> str:
    events = find_last_events(revalidate_path(run_dir.events), "saved")
    return str(events[0]["location"]).rpartition("/")[2] if events else "none"


def _count_snapshot_bytes(directory: Path) -> int:
    return sum(file.stat().st_size for file in directory.glob("slot-*/*"))


def _format_free_command(run_dir: RunDir) -> str:
    return f"`everstep checkpoint free {shlex.quote(str(run_dir.root))}`"


def _get_fallback_directory(run_dir: RunDir) -> Path:
    return run_dir.internal_directory / "staging"


def _is_owned_by_user(directory: Path) -> bool:
    return not directory.is_symlink() and directory.stat().st_uid == os.getuid()


def _has_unsaved_snapshot(directory: Path, run_dir: RunDir, storage: Storage) -> bool:
    staged = list_staged_snapshots([str(directory)])[0]
    durable: list[CheckpointName] = []
    with suppress(CheckpointError, OSError):
        durable = read_ownership(run_dir, storage).owned[:1] if staged else []
    for name, snapshot in staged:
        with suppress(CheckpointError):
            if all(name > durable_name for durable_name in durable):
                verify_snapshot(open_snapshot(snapshot))
                return True
    return False
