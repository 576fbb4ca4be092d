"""Reads GPUs through NVML, and classifies the readings as warnings or failures.

The classification follows NVIDIA's Xid catalog.
"""

import ctypes
import os
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple
from uuid import UUID

import pynvml
from pynvml import NVMLError
from tenacity import retry, retry_if_result, stop_after_delay, wait_fixed

MIN_CONSECUTIVE_READINGS = 5  # before reporting a condition that a healthy GPU can also have briefly

# Other Xids are application errors (13, 31, 43, 45), are harmless (63, 92), or set the recovery action.
_FATAL_XIDS = {
    46: "it stopped processing",
    48: "a double-bit ECC error",
    62: "a halted micro-controller",
    64: "a failed row remapping",
    74: "an NVLink error",
    79: "it fell off the bus",
    95: "an uncontained memory error",
    109: "a context switch that timed out",
    110: "a security fault",
    119: "a GSP timeout",
    120: "a GSP error",
    136: "a failed link training",
    140: "an unrecovered ECC error",
    143: "a failed initialization",
    155: "a software-defined NVLink error",
    156: "a resource retirement",
    158: "a fatal timeout",
}
_URGENT_ACTIONS = {1: "a reset", 2: "a reboot", 6: "a bus reset", 7: "a reboot of the system"}
_DEFERRABLE_ACTIONS = {
    3: "its peer traffic drained",
    4: "a drain and a reset",
    5: "its IMEX domain recovered",
}
_THROTTLES = {0x8: "a hardware slowdown", 0x20 | 0x40: "heat", 0x80: "the power brake"}
# The keys are the offsets of two-bit fields in the fabric's health mask, in which 1 is true and 2 is false.
_FABRIC_FAULTS = {0: "degraded bandwidth", 4: "an unhealthy route"}


class HealthIssue(NamedTuple):
    severity: Literal["warning", "failure"]
    description: str


@dataclass(frozen=True)
class GpuReading:
    """One sample of a GPU's state. A value that the GPU does not support has its healthy default."""

    error: str = ""  # if it is set, NVML failed and the counters are unknown
    is_lost: bool = False
    recovery_action: int = 0
    uncorrected: int = 0  # ECC errors, since the driver was loaded
    sram_worn: bool = False
    remap_failed: bool = False
    links_up: int = 0
    failed_recoveries: int = 0  # summed over all NVLinks
    link_errors: int = 0  # summed over all NVLinks
    throttles: int = 0
    fabric_mask: int = 0
    fabric_failed: bool = False


def classify_xid(xid: int) -> HealthIssue | None:
    return HealthIssue("failure", f"Xid {xid}, {_FATAL_XIDS[xid]}") if xid in _FATAL_XIDS else None


@dataclass
class ReadingHistory:
    """One GPU's readings since its last health check. An error counter is an issue only if it rises."""

    last: GpuReading
    max_link_count: int = 0  # the most NVLinks ever up; models differ, and some links are off by design
    _streaks: dict[str, int] = field(default_factory=dict)  # consecutive readings, by condition

    @property
    def needs_more_readings(self) -> bool:
        """True if a transient condition is present, but not yet for `MIN_CONSECUTIVE_READINGS` readings."""
        return any(streak < MIN_CONSECUTIVE_READINGS for streak in self._streaks.values())

    def add(self, reading: GpuReading) -> HealthIssue | None:
        """Record `reading`, and return the most severe issue that it shows, if any."""
        if reading.error:
            self._streaks[reading.error] = streak = self._streaks.get(reading.error, 0) + 1
            if reading.is_lost:
                return HealthIssue("failure", reading.error)
            return HealthIssue("warning", reading.error) if streak >= MIN_CONSECUTIVE_READINGS else None
        previous = reading if self.last.error else self.last
        self.last = reading
        self.max_link_count = max(self.max_link_count, previous.links_up)
        action = reading.recovery_action
        failures = {
            f"the driver requests {_URGENT_ACTIONS.get(action)}": action in _URGENT_ACTIONS,
            "a row remapping failed": reading.remap_failed,
        }
        warnings = {
            f"the driver requests {_DEFERRABLE_ACTIONS.get(action)}": action in _DEFERRABLE_ACTIONS,
            "an uncorrected ECC error": reading.uncorrected > previous.uncorrected,
            "its SRAM errors are over the threshold": reading.sram_worn,
            f"only {reading.links_up} of {self.max_link_count} NVLinks are up": reading.links_up
            < self.max_link_count,
            "it could not join its NVLink fabric": reading.fabric_failed,
            "an NVLink failed to recover": reading.failed_recoveries > previous.failed_recoveries,
        }
        transient = {
            "its NVLink errors keep rising": reading.link_errors > previous.link_errors,
            **{
                f"it is throttled by {cause}": bool(reading.throttles & bits)
                for bits, cause in _THROTTLES.items()
            },
            **{
                f"its fabric has {description}": reading.fabric_mask >> shift & 3 == 1
                for shift, description in _FABRIC_FAULTS.items()
            },
        }
        self._streaks = {
            description: self._streaks.get(description, 0) + 1
            for description, is_present in transient.items()
            if is_present
        }
        warnings |= {
            description: streak >= MIN_CONSECUTIVE_READINGS for description, streak in self._streaks.items()
        }
        issues = [
            HealthIssue("failure", description) for description, is_present in failures.items() if is_present
        ]
        issues += [
            HealthIssue("warning", description) for description, is_present in warnings.items() if is_present
        ]
        return issues[0] if issues else None


_FABRIC_TIMEOUT_S = 60.0  # for the fabric manager to finish after a boot
_GPU_LOST_ERRORS = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)
_UNSUPPORTED_ERRORS = (
    pynvml.NVML_ERROR_INVALID_ARGUMENT,
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_NO_PERMISSION,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH,
)
_LINK_UP_STATES = (1, 2)  # active, and asleep
_LINK_ERROR_FIELDS = (  # the first is for GPUs before Blackwell
    pynvml.NVML_FI_DEV_NVLINK_ERROR_DL_RECOVERY,
    pynvml.NVML_FI_DEV_NVLINK_COUNT_RCV_ERRORS,
    pynvml.NVML_FI_DEV_NVLINK_COUNT_LOCAL_LINK_INTEGRITY_ERRORS,
    pynvml.NVML_FI_DEV_NVLINK_COUNT_EFFECTIVE_ERRORS,
)
_VALUE_NAMES = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")  # by `valueType`


class GpuDiscovery(NamedTuple):
    gpus: tuple[int, ...] = ()  # the NVML indices of the visible GPUs, in CUDA's order
    rack: str = ""
    error: str = ""  # NVML is installed, but does not start

    def get_missing_gpu_error(self, expected: int | None) -> str:
        """Return why the host has fewer than `expected` GPUs, or "". A host without NVML gets no error."""
        if expected and self.error:
            return f"NVML does not start: {self.error}"
        if expected and 0 < len(self.gpus) < expected:
            return f"NVML shows {len(self.gpus)} of {expected} GPUs"
        return ""


def discover_gpus() -> GpuDiscovery:
    """Return the visible GPUs and their rack. The result is empty on a host without NVML."""
    try:
        pynvml.nvmlInit()
    except NVMLError as error:
        return GpuDiscovery(error="" if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND else str(error))
    try:
        indices = _select_visible_gpus(range(_call_or_default(pynvml.nvmlDeviceGetCount, 0)))
        racks = {rack for index in indices if (rack := _read_rack(index))}
        return GpuDiscovery(indices, racks.pop() if len(racks) == 1 else "")
    finally:
        pynvml.nvmlShutdown()


def _select_visible_gpus(indices: range) -> tuple[int, ...]:
    """Select and order `indices` as `CUDA_VISIBLE_DEVICES` does."""
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible_devices is None:
        return tuple(indices)
    uuids = {index: _call_or_default(lambda index=index: Gpu(index).read_uuid(), "") for index in indices}  # type: ignore[misc]
    visible = []
    for name in map(str.strip, visible_devices.split(",")):
        matches = [
            index for index in indices if name == str(index) or (name and uuids[index].startswith(name))
        ]
        if len(matches) != 1:
            break  # CUDA also ignores everything from the first invalid entry on
        visible += matches
    return tuple(visible)


@retry(
    retry=retry_if_result(lambda rack: rack is None),
    stop=stop_after_delay(_FABRIC_TIMEOUT_S),
    wait=wait_fixed(0.5),
    retry_error_callback=lambda _: "",
)
def _read_rack(index: int) -> str | None:
    """Return the GPU's NVLink domain in the format of Kubernetes' clique label, or "" if it has none.

    `None` causes a retry while the fabric is initializing. Eight-GPU hosts have a fabric too, but its UUID is
    zero.
    """
    with suppress(NVMLError):
        fabric = Gpu(index).read_fabric_info()
        if fabric.state == pynvml.NVML_GPU_FABRIC_STATE_IN_PROGRESS:
            return None
        if (
            fabric.state == pynvml.NVML_GPU_FABRIC_STATE_COMPLETED
            and not fabric.status
            and any(fabric.clusterUuid)
        ):
            return f"{UUID(bytes=bytes(fabric.clusterUuid))}.{fabric.cliqueId}"
    return ""


def _call_or_default[T](call: Callable[[], T], default: T) -> T:
    try:
        return call()
    except NVMLError:
        return default


def _call_if_supported[T](call: Callable[[], T], default: T) -> T:
    try:
        return call()
    except NVMLError as error:
        if error.value not in _UNSUPPORTED_ERRORS:
            raise
        return default


class Gpu:
    """One GPU, for use after `pynvml.nvmlInit`. Once the GPU is lost, even getting its handle fails."""

    def __init__(self, index: int) -> None:
        self.index = index

    @property
    def handle(self) -> Any:
        return pynvml.nvmlDeviceGetHandleByIndex(self.index)

    def read_uuid(self) -> str:
        return str(pynvml.nvmlDeviceGetUUID(self.handle))

    def read_fabric_info(self) -> Any:
        info = pynvml.c_nvmlGpuFabricInfo_v2_t()  # older drivers reject v3
        pynvml.nvmlDeviceGetGpuFabricInfoV(self.handle, ctypes.byref(info))
        return info

    def read(self) -> GpuReading:
        try:
            return self._read_values()
        except NVMLError as error:
            return GpuReading(error=f"NVML error: {error}", is_lost=error.value in _GPU_LOST_ERRORS)

    def _read_values(self) -> GpuReading:
        links = range(sum(self._read_fields([pynvml.NVML_FI_DEV_NVLINK_LINK_COUNT])))
        uncorrected = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
        states = self._read_fields([pynvml.NVML_FI_DEV_NVLINK_GET_STATE], links)
        recoveries = self._read_fields([pynvml.NVML_FI_DEV_NVLINK_COUNT_LINK_RECOVERY_FAILED_EVENTS], links)
        fabric = _call_if_supported(self.read_fabric_info, pynvml.c_nvmlGpuFabricInfo_v2_t())
        return GpuReading(
            recovery_action=sum(self._read_fields([pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION])),
            uncorrected=_call_if_supported(
                lambda: pynvml.nvmlDeviceGetTotalEccErrors(self.handle, *uncorrected), 0
            ),
            sram_worn=_call_if_supported(self._is_sram_worn, False),
            remap_failed=_call_if_supported(
                lambda: bool(pynvml.nvmlDeviceGetRemappedRows(self.handle)[3]), False
            ),
            links_up=sum(state in _LINK_UP_STATES for state in states),
            failed_recoveries=sum(recoveries),
            link_errors=sum(self._read_fields(_LINK_ERROR_FIELDS, links)),
            throttles=_call_if_supported(
                lambda: pynvml.nvmlDeviceGetCurrentClocksEventReasons(self.handle), 0
            ),
            fabric_mask=fabric.healthMask,
            fabric_failed=fabric.state == pynvml.NVML_GPU_FABRIC_STATE_COMPLETED
            and fabric.status not in (0, *_UNSUPPORTED_ERRORS),
        )

    def _read_fields(self, field_ids: Iterable[int], scopes: Iterable[int] = (0,)) -> list[int]:
        """Return the value of each field in each scope, omitting those that the GPU does not support."""
        queries = [(field_id, scope) for field_id in field_ids for scope in scopes]
        if not queries:
            return []
        entries: Any = _call_if_supported(lambda: pynvml.nvmlDeviceGetFieldValues(self.handle, queries), ())
        if errors := {entry.nvmlReturn for entry in entries} & {*_GPU_LOST_ERRORS, pynvml.NVML_ERROR_TIMEOUT}:
            raise NVMLError(errors.pop())
        return [
            int(getattr(entry.value, _VALUE_NAMES[entry.valueType]))
            for entry in entries
            if not entry.nvmlReturn
        ]

    def _is_sram_worn(self) -> bool:
        status = pynvml.c_nvmlEccSramErrorStatus_v1_t()
        pynvml.nvmlDeviceGetSramEccErrorStatus(self.handle, ctypes.byref(status))
        return bool(status.bThresholdExceeded)


class XidListener:
    """Receives the Xid errors that occur on `gpus` after it is created."""

    def __init__(self, gpus: Sequence[Gpu]) -> None:
        self._event_set: Any = _call_or_default(pynvml.nvmlEventSetCreate, None) if gpus else None
        self._gpus_by_handle: dict[int | None, Gpu] = {}
        if self._event_set is None:
            return
        for gpu in gpus:
            with suppress(NVMLError):
                pynvml.nvmlDeviceRegisterEvents(
                    gpu.handle, pynvml.nvmlEventTypeXidCriticalError, self._event_set
                )
                self._gpus_by_handle[_get_handle_address(gpu.handle)] = gpu

    def wait(self, timeout_s: float) -> tuple[Gpu, int] | None:
        """Return the next GPU and Xid, or `None` after `timeout_s`."""
        deadline = time.monotonic() + timeout_s
        # NVML raises on a timeout. It also raises for a lost GPU, which the next reading reports.
        with suppress(NVMLError, KeyError):
            if self._gpus_by_handle:
                event = pynvml.nvmlEventSetWait_v2(self._event_set, round(1000 * timeout_s))
                return self._gpus_by_handle[_get_handle_address(event.device)], event.eventData
        time.sleep(max(0.0, deadline - time.monotonic()))
        return None


def _get_handle_address(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value
