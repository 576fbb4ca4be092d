"""Changes the GPUs' power limits in small steps, and restores the original limits.

A limit outlives the process that set it. The original limit is therefore first written to a file, which the
process keeps locked. `restore_limits` restores the limits in the files that are no longer locked.
"""

import fcntl
import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import pynvml
from pynvml import NVMLError

from everstep.launch.health.nvml import Gpu


def get_next_limit_w(
    current_w: float, ceiling_w: float, min_w: float, max_w: float, step_w: float, *, is_working: bool
) -> float:
    """Return the next power limit: at most `step_w` closer to `ceiling_w`, within the GPU's range.

    An idle GPU draws little power, so its limit drops to `min_w` at once. The limit then ramps up when work
    resumes.
    """
    target_w = max(min_w, min(ceiling_w, max_w))
    return min(max(target_w, current_w - step_w), current_w + step_w) if is_working else min_w


class _LimitedGpu(NamedTuple):
    gpu: Gpu
    limit_file: BinaryIO
    min_w: float
    max_w: float  # the original limit


class PowerLimiter:
    """Controls the power limits of `gpus`. If it cannot, it controls none, and `error` has the reason."""

    def __init__(self, gpus: Sequence[Gpu], directory: Path, step_w: float) -> None:
        self.error = ""
        self.min_limit_w = 0.0
        self._directory = directory
        self._step_w = step_w
        self._limited_gpus: list[_LimitedGpu] = []
        self._lock = threading.Lock()
        try:
            for gpu in gpus:
                self._acquire_gpu(gpu)
        except (NVMLError, OSError) as error:
            self.release_limits()
            reason = "another job sets them" if isinstance(error, BlockingIOError) else f"{error}"
            if isinstance(error, PermissionError | pynvml.NVMLError_NoPermission):
                reason += ". That needs root"
            self.error = f"the power limits can't be set: {reason}"

    def adjust(self, ceiling_w: float, *, is_working: bool) -> None:
        with self._lock:
            for gpu, _, min_w, max_w in self._limited_gpus:
                with suppress(NVMLError):  # the monitor reports a lost GPU
                    current_w = pynvml.nvmlDeviceGetPowerManagementLimit(gpu.handle) / 1000
                    watts = get_next_limit_w(
                        current_w, ceiling_w, min_w, max_w, self._step_w, is_working=is_working
                    )
                    if watts != current_w:
                        pynvml.nvmlDeviceSetPowerManagementLimit(gpu.handle, round(1000 * watts))

    def release_limits(self) -> None:
        """Restore the original limits and unlock their files. This method is thread-safe."""
        with self._lock:
            for limited in self._limited_gpus:
                _restore_limit(limited.gpu, limited.limit_file)
                limited.limit_file.close()
            self._limited_gpus = []

    def _acquire_gpu(self, gpu: Gpu) -> None:
        self._directory.mkdir(mode=0o755, parents=True, exist_ok=True)
        limit_file = _open_locked(self._directory / gpu.read_uuid())
        original_mw = _read_original_limit_mw(limit_file)
        if not original_mw:  # otherwise a previous monitor has recorded it
            original_mw = pynvml.nvmlDeviceGetPowerManagementLimit(gpu.handle)
            limit_file.write(b"%d" % original_mw)
        min_mw = pynvml.nvmlDeviceGetPowerManagementLimitConstraints(gpu.handle)[0]
        self._limited_gpus.append(_LimitedGpu(gpu, limit_file, min_mw / 1000, original_mw / 1000))
        self.min_limit_w = max(self.min_limit_w, min_mw / 1000)
        # Set the current limit again, to test for permission without changing anything.
        pynvml.nvmlDeviceSetPowerManagementLimit(
            gpu.handle, pynvml.nvmlDeviceGetPowerManagementLimit(gpu.handle)
        )


def restore_limits(directory: Path) -> None:
    """Restore the original limits recorded in `directory`, except those that a running job has locked."""
    if not os.access(directory, os.W_OK):
        return
    pynvml.nvmlInit()
    for gpu in map(Gpu, range(pynvml.nvmlDeviceGetCount())):
        with suppress(NVMLError, OSError):
            if (path := directory / gpu.read_uuid()).exists():
                with _open_locked(path) as limit_file:
                    _restore_limit(gpu, limit_file)
    pynvml.nvmlShutdown()


def _open_locked(path: Path) -> BinaryIO:
    """Open `path` with a POSIX lock, which forked processes do not inherit."""
    limit_file = path.open("a+b", buffering=0)
    try:
        fcntl.lockf(limit_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        limit_file.close()
        raise
    return limit_file


def _read_original_limit_mw(limit_file: BinaryIO) -> int:
    return int(os.pread(limit_file.fileno(), 32, 0) or 0)


def _restore_limit(gpu: Gpu, limit_file: BinaryIO) -> None:
    with suppress(NVMLError):
        original_mw = _read_original_limit_mw(limit_file)
        if original_mw not in (0, pynvml.nvmlDeviceGetPowerManagementLimit(gpu.handle)):
            pynvml.nvmlDeviceSetPowerManagementLimit(gpu.handle, original_mw)
        limit_file.truncate(0)
