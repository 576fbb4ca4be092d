"""The run directory: the paths of its files, and the locks that exclude a second job.

Use `everstep.checkpoint.nfs` to look up a file that another host may have created or removed.
"""

import fcntl
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from everstep.checkpoint.format import CheckpointError
from everstep.checkpoint.nfs import revalidate_path
from everstep.recovery.errors import HostError, InputError

_RELEASE_TIMEOUT_S = 10.0  # for the hosts of a job that has ended to release their locks
_LOCK_TIMEOUT_S = 0.2  # `is_in_use` holds the lock briefly


class InUseError(InputError):
    """Another job or host holds the lock. It may be about to release it."""


@dataclass(frozen=True)
class RunDir:
    root: Path

    @classmethod
    def open_existing(cls, directory: str | os.PathLike[str]) -> "RunDir":
        run_dir = cls(Path(directory).expanduser())
        if not revalidate_path(run_dir.events).is_file() and not run_dir.internal_directory.is_dir():
            raise InputError(f"{directory} is not a run directory: it has no events.jsonl")
        return run_dir

    @property
    def config(self) -> Path:
        return self.root / "config.yaml"

    @property
    def events(self) -> Path:
        return self.root / "events.jsonl"

    @property
    def summary(self) -> Path:
        return self.root / "summary.json"

    @property
    def logs(self) -> Path:
        return self.root / "logs"

    @property
    def leader_log(self) -> Path:
        return self.logs / "leader.log"

    @property
    def internal_directory(self) -> Path:
        """The directory of everstep's internal files. Its presence identifies a run directory."""
        return self.root / ".everstep"

    @property
    def checkpoints(self) -> Path:
        return self.root / "checkpoints"

    @property
    def identity(self) -> Path:
        """A random token that associates the run with its snapshots in shared memory."""
        return self.internal_directory / "identity"

    @property
    def secret(self) -> Path:
        """The key that signs this launch's messages and requests."""
        return self.internal_directory / "secret"

    @property
    def requests(self) -> Path:
        return self.internal_directory / "requests"

    @property
    def stopping(self) -> Path:
        """A marker file from which ranks learn that a stop signal applies to the entire job."""
        return self.internal_directory / "stopping"

    @property
    def job_spec(self) -> Path:
        return self.internal_directory / "invitation"

    @property
    def source_store(self) -> Path:
        """The script and its modules, as they were at the launch."""
        return self.internal_directory / "source"

    @property
    def result(self) -> Path:
        """The `RunResult`. The other hosts exit once it exists."""
        return self.internal_directory / "ending"

    @property
    def controller_leases(self) -> Path:
        """A directory with one file for each time that a host has become the controller's host."""
        return self.internal_directory / "heads"

    @property
    def lease(self) -> Path:
        """The file that the controller rewrites to renew its lease."""
        return self.internal_directory / "lease"

    @property
    def failed_controllers(self) -> Path:
        """A counter of this launch's controller hosts that have failed with an error of their own."""
        return self.internal_directory / "failed-heads"

    @property
    def journals(self) -> Path:
        return self.internal_directory / "journals"

    def get_quarantine_file(self, host: str) -> Path:
        return self.root / "quarantine" / f"{host}.json"

    def is_in_use(self) -> bool:
        """Return True if a job is running in this directory.

        The test takes a shared lock, which needs no write permission and does not conflict with another
        caller's test.
        """
        try:
            with revalidate_path(self.internal_directory / "lock").open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except (FileNotFoundError, NotADirectoryError):
            return False
        except BlockingIOError:
            return not self.has_ended()
        return self._has_hosts() and not self.has_ended()

    def has_ended(self) -> bool:
        return revalidate_path(self.result).exists()

    def is_stopping(self) -> bool:
        return revalidate_path(self.stopping).exists()

    def poll_while_in_use(self, interval_s: float) -> Iterator[bool]:
        """Yield True every `interval_s` while a job is running in this directory, and then False once."""
        while True:
            is_in_use = self.is_in_use()
            revalidate_path(self.events)  # callers follow it, and the launch may only now have created it
            yield is_in_use
            if not is_in_use:
                return
            time.sleep(interval_s)

    def _has_hosts(self) -> bool:
        """Return True if a host holds a lock from `hold_host_lock`. Hosts may outlive the launcher.

        A host must not call this, because closing the file would release its own POSIX lock.
        """
        try:
            with revalidate_path(self.internal_directory / "hosts").open("rb") as file:
                os.lockf(file.fileno(), os.F_TEST, 0)
        except FileNotFoundError:
            return False
        except (BlockingIOError, PermissionError) as error:
            return error.filename is None  # an error from `open` has a filename, one from `lockf` does not
        return False

    def get_replica_log(self, replica: int, rank: int | None) -> Path:
        """Return the path of a rank's log, or of torchrun's log if `rank` is `None`."""
        return self.logs / f"replica-{replica}" / ("torchrun.log" if rank is None else f"rank-{rank}.log")

    def require_no_foreign_files(self) -> None:
        """Raise `InputError` if a launch would overwrite a file that everstep did not create."""
        if revalidate_path(self.internal_directory).is_dir():
            return
        for path in (self.config, self.events, self.summary, self.leader_log):
            # Check `work` again, because another host may have started the job in the meantime.
            if path.exists() and not revalidate_path(self.internal_directory).is_dir():
                raise InputError(f"run_dir={self.root} has a {path.name} that is not everstep's")

    @contextmanager
    def claim(self, control_group: str | None = None) -> Iterator[None]:
        """Lock the directory for a launch, and reset the previous launch's internal files.

        The kernel releases the lock when the job's processes exit, even if they are killed. Raises `InUse` if
        another job is running.
        """
        self.require_no_foreign_files()
        directories = (self.root, self.internal_directory, self.checkpoints)
        new_directories = [path for path in directories if not revalidate_path(path).exists()]
        in_use_error = InUseError(f"run_dir={self.root} is in use by another job")
        try:
            self.internal_directory.mkdir(parents=True, exist_ok=True)
            lock_timeout_s = _RELEASE_TIMEOUT_S if self.has_ended() else _LOCK_TIMEOUT_S
            deadline = time.monotonic() + lock_timeout_s
            lock = FileLock(self.internal_directory / "lock").acquire(timeout=lock_timeout_s)
        except Timeout:
            raise in_use_error from None
        except OSError as error:
            raise InputError(f"run_dir={self.root} can't be written: {error.strerror}") from None
        with lock:
            while self._has_hosts() and time.monotonic() < deadline:
                time.sleep(0.02)
            if self._has_hosts() and not self.has_ended():
                raise in_use_error
            # The last launch may have ended just now. No other host writes here until the next job spec.
            for path in (self.events, self.job_spec):
                revalidate_path(path)
            try:
                self._reset_launch_files(control_group)
                yield
            except HostError:
                raise  # another host may be waiting for the lock
            except (InputError, CheckpointError):
                if not any(path.exists() for path in (self.events, self.job_spec, self.result)):
                    self._remove_created(new_directories)
                raise

    def _remove_created(self, new_directories: list[Path]) -> None:
        """Undo a launch that was rejected before its first event. Files that others have added stay."""
        if self.internal_directory in new_directories:
            shutil.rmtree(self.internal_directory, ignore_errors=True)
        with suppress(OSError):
            lock = self.checkpoints / ".lock"
            if self.checkpoints in new_directories and set(self.checkpoints.iterdir()) <= {lock}:
                lock.unlink(missing_ok=True)
                self.checkpoints.rmdir()
        if self.root in new_directories:
            with suppress(OSError):  # it is not empty
                self.root.rmdir()

    @contextmanager
    def claim_host(self, name: str) -> Iterator[int]:
        """Lock the host name `name`, and yield how many times a host has joined under that name.

        The count orders a host's boots, which its clock cannot do reliably.
        """
        try:
            lock = FileLock(self.internal_directory / f"host-{name}.lock").acquire(timeout=2)
        except Timeout:
            raise InUseError(
                f"a host named {name} has joined the job already. Give this one a --name."
            ) from None
        with lock:
            yield increment_counter(self.internal_directory / f"host-{name}.boots")

    @contextmanager
    def hold_host_lock(self) -> Iterator[None]:
        """Lock a random byte of the `hosts` file, so that `is_in_use` is True while this host runs."""
        with (self.internal_directory / "hosts").open("ab") as hosts:
            # If another host has locked the same byte, its lock has the same effect.
            with suppress(BlockingIOError, PermissionError):
                fcntl.lockf(hosts, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, secrets.randbits(30))
            yield

    def _reset_launch_files(self, control_group: str | None) -> None:
        self.job_spec.unlink(missing_ok=True)
        write_private(self.secret, secrets.token_bytes())
        for path in (self.stopping, self.lease, self.failed_controllers, self.result):
            path.unlink(missing_ok=True)
        for directory, mode in (
            (self.requests, 0o700),
            (self.controller_leases, 0o777),
            (self.journals, 0o777),
        ):
            shutil.rmtree(directory, ignore_errors=True)
            directory.mkdir(mode)
        if control_group is not None:
            try:
                for path, mode in ((self.secret, 0o640), (self.requests, 0o2770)):
                    shutil.chown(path, group=control_group)
                    path.chmod(mode)
            except (LookupError, PermissionError):
                raise InputError(
                    f"control_group={control_group} is not a group that this user is in"
                ) from None


def increment_counter(counter: Path) -> int:
    """Durably increment `counter` and return its value.

    The value is the file's size, so that several hosts can share the counter.
    """
    with counter.open("ab", buffering=0) as file:
        file.write(b".")
        os.fsync(file)
        return file.tell()


def write_private(path: Path, content: bytes, *, is_group_readable: bool = False) -> None:
    """Atomically replace `path` with a file that only this user can read. It is not synced to disk.

    If `is_group_readable` is True, the directory's group can read it too.
    """
    descriptor, name = tempfile.mkstemp(prefix=".", dir=path.parent)
    with _replace_on_success(path, Path(name)), os.fdopen(descriptor, "wb") as file:
        os.fchmod(descriptor, 0o640 if is_group_readable else 0o600)
        file.write(content)


def write_atomically(path: Path, content: bytes) -> None:
    """Replace a file, so that a reader sees the old one or the new one, even after a power failure."""
    # During a failover, the old and the new controller host may both write the same file.
    partial_path = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    with _replace_on_success(path, partial_path), partial_path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file)
    with suppress(OSError):  # some file systems can't sync a directory
        directory = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(directory)
        finally:
            os.close(directory)


@contextmanager
def _replace_on_success(path: Path, partial_path: Path) -> Iterator[None]:
    """Rename `partial_path` to `path` after the block. An `OSError` removes it, and names `path`."""
    try:
        yield
        partial_path.replace(path)
    except OSError as error:
        with suppress(OSError):
            partial_path.unlink()
        raise OSError(error.errno, error.strerror, str(path)) from None
