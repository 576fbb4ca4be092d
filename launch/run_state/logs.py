"""Redirects a process's standard streams to a log file.

While the file cannot be written, the output is buffered and no write raises.
"""

import io
import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakSet

from everstep.launch.run_state import write_retries

MAX_BUFFERED_BYTES = 1 << 20  # per `LogBuffer`. Further output is dropped.


class LogBuffer:
    """Passes data to `write`, and retries in a thread after an `OSError` or a short write."""

    def __init__(self, write: Callable[[bytes], int]) -> None:
        self._write = write
        self.reset()
        _buffers.add(self)

    def reset(self) -> None:
        self._chunks: deque[bytes] = deque()
        self._byte_count = 0
        self._lock = threading.RLock()  # a signal handler may print
        self._is_retrying = False

    def append(self, data: bytes) -> None:
        with self._lock:
            if self._byte_count < MAX_BUFFERED_BYTES:
                self._chunks.append(data)
                self._byte_count += len(data)
            if not self.flush() and not self._is_retrying:
                self._is_retrying = True
                with suppress(RuntimeError):  # the interpreter is shutting down
                    threading.Thread(target=self._retry, name="everstep-log", daemon=True).start()

    def flush(self) -> bool:
        """Write the buffered data, and return True if the buffer is now empty."""
        with self._lock:
            while self._chunks:
                chunk = self._chunks.popleft()
                self._byte_count -= len(chunk)
                try:
                    while chunk:
                        chunk = chunk[self._write(chunk) :]
                except OSError:
                    self._chunks.appendleft(chunk)
                    self._byte_count += len(chunk)
                    return False
            self._is_retrying = False
            return True

    def _retry(self) -> None:
        write_retries.retry_until(self.flush, write_retries.WRITE_TIMEOUT_S)


_buffers: WeakSet[LogBuffer] = WeakSet()
_unopened_log: Path | None = None  # descriptors 1 and 2 refer to /dev/null until it can be opened


def _reset_buffers() -> None:
    """Empty the buffers in a forked child, because the parent writes what they hold."""
    for buffer in list(_buffers):
        buffer.reset()


os.register_at_fork(after_in_child=_reset_buffers)


class LogStream(io.FileIO):
    """A stream for file descriptor 1 or 2 that writes through a `LogBuffer`."""

    def __init__(self, descriptor: int) -> None:
        super().__init__(descriptor, "w", closefd=False)
        self._buffer = LogBuffer(partial(_write_descriptor, descriptor))

    def write(self, data: Any) -> int:
        self._buffer.append(content := bytes(data))
        return len(content)


def redirect_output(log: Path, create_stream: Callable[[int], LogStream] = LogStream) -> None:
    """Append this process's stdout and stderr to `log`, and connect its stdin to /dev/null."""
    global _unopened_log
    with Path(os.devnull).open("r+b", buffering=0) as null_device:
        for descriptor in (0, 1, 2):
            os.dup2(null_device.fileno(), descriptor)
    _unopened_log = log
    with suppress(OSError):
        _open_log()
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(create_stream(descriptor), "utf-8", "backslashreplace", line_buffering=True)
        for descriptor in (1, 2)
    )


def append_to_file(path: Path, data: bytes) -> int:
    """Append `data` with one write call, and return the number of bytes written."""
    with path.open("ab", buffering=0) as file:
        return file.write(data)


def flush_logs(timeout_s: float) -> None:
    """Wait up to `timeout_s` until this process's buffered output is written."""
    write_retries.retry_until(lambda: all(buffer.flush() for buffer in list(_buffers)), timeout_s)


def _open_log() -> None:
    global _unopened_log
    if log := _unopened_log:
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("ab") as file:
            for descriptor in (1, 2):
                os.dup2(file.fileno(), descriptor)
        _unopened_log = None


def _write_descriptor(descriptor: int, data: bytes) -> int:
    _open_log()
    return os.write(descriptor, data)
