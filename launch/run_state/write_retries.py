"""Retries writes to a run directory that is temporarily full or read-only."""

import ctypes
import errno
import mmap
import time
from collections.abc import Callable
from pathlib import Path

from tenacity import Retrying, retry_if_result, stop_after_delay, wait_fixed

from everstep.recovery.errors import CommandFailed

WRITE_TIMEOUT_S = 600.0  # of consecutive failures, after which the job ends
RETRY_INTERVAL_S = 0.5

# The errors that a file system can recover from. Others, such as ENOENT or EMFILE, are raised at once.
RETRIED_ERRNOS = frozenset(
    getattr(errno, name)
    for name in ("ENOSPC", "EDQUOT", "EFBIG", "EROFS", "EACCES", "EPERM", "EIO", "ESTALE", "ETIMEDOUT")
)

_MAX_MESSAGE_BYTES = 8192

Write = Callable[[], object]


def retry_until(is_done: Callable[[], bool], timeout_s: float) -> bool:
    """Call `is_done` until it returns True. Returns False if `timeout_s` expires first."""
    return Retrying(
        retry=retry_if_result(lambda result: not result),
        stop=stop_after_delay(timeout_s),
        wait=wait_fixed(RETRY_INTERVAL_S),
        retry_error_callback=lambda _: False,
    )(is_done)


class WriteErrors:
    """The current write error of each path. The process that forked the writer can read the oldest one."""

    def __init__(self) -> None:
        self._errors: dict[Path, str] = {}
        self._oldest = (ctypes.c_char * _MAX_MESSAGE_BYTES).from_buffer(mmap.mmap(-1, _MAX_MESSAGE_BYTES))

    def get_oldest(self) -> str:
        """Return the oldest current error, or an empty string if the last write to each path succeeded."""
        return self._oldest.value.decode(errors="replace")

    def try_write(self, path: Path, write: Write) -> bool:
        """Call `write` once, and return whether it succeeded."""
        try:
            write()
        except OSError as error:
            if error.errno not in RETRIED_ERRNOS:
                raise
            self._errors[path] = f"can't write {path}: {error.strerror}"
            self._publish_oldest()
            return False
        self.clear(path)
        return True

    def retry_write(self, path: Path, write: Write) -> None:
        """Block until `write` succeeds. Raises `CommandFailed` after twice `WRITE_TIMEOUT_S`.

        That lets the launcher, which can still print a message, time out first.
        """
        if self.try_write(path, write):
            return  # this path runs in every step, so it avoids tenacity's overhead
        if not retry_until(lambda: self.try_write(path, write), 2 * WRITE_TIMEOUT_S):
            raise CommandFailed(self._errors[path])

    def clear(self, path: Path) -> None:
        self._errors.pop(path, None)
        self._publish_oldest()

    def _publish_oldest(self) -> None:
        message = next(iter(self._errors.values()), "")
        self._oldest.value = message.encode(errors="replace")[: _MAX_MESSAGE_BYTES - 1]


class WriteQueue:
    """Retries a launcher's failed writes without blocking, and enforces `WRITE_TIMEOUT_S` for its host."""

    def __init__(self, print_line: Callable[[str], None]) -> None:
        self._print_line = print_line
        self._errors = WriteErrors()
        self._pending: dict[Path, Write] = {}
        self._retried_at = 0.0
        self._failing_since: float | None = None

    def submit(self, path: Path, write: Write) -> None:
        """Call `write` now, and queue it if it fails. It replaces a queued write to the same `path`."""
        if self._errors.try_write(path, write):
            self._pending.pop(path, None)
        else:
            self._pending[path] = write

    def is_pending(self, path: Path) -> bool:
        return path in self._pending

    def cancel(self, *paths: Path) -> None:
        for path in paths:
            self._pending.pop(path, None)
            self._errors.clear(path)

    def poll(self, controller_error: str = "") -> str | None:
        """Retry the queued writes. Returns a message once writes have failed for `WRITE_TIMEOUT_S`."""
        now = time.monotonic()
        if now - self._retried_at >= RETRY_INTERVAL_S:
            self._retried_at = now
            for path, write in list(self._pending.items()):
                self.submit(path, write)
        error = controller_error or self._errors.get_oldest()
        if not error:
            if self._failing_since is not None:
                self._print_line(f"Writes to run_dir succeed again after {now - self._failing_since:.1f} s.")
            self._failing_since = None
            return None
        if self._failing_since is None:
            self._failing_since = now
            self._print_line(f"Warning: {error}. Retrying for up to {WRITE_TIMEOUT_S:g} s.")
        is_timed_out = now - self._failing_since >= WRITE_TIMEOUT_S
        return f"{error}. Writes have failed for {WRITE_TIMEOUT_S:g} s." if is_timed_out else None

    def drain(self, is_aborted: Callable[[], bool]) -> str | None:
        """Block until the queue is empty. Returns a message after `WRITE_TIMEOUT_S` or an abort."""
        retry_until(lambda: bool(self.poll()) or not self._pending or is_aborted(), WRITE_TIMEOUT_S)
        if not self._pending:
            return None
        return self.poll() or self._errors.get_oldest()
