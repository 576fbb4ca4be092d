"""Monitors a host's GPUs, and quarantines the host while they are unhealthy.

The monitor runs in its own process, because an NVML call can block for as long as a GPU hangs.
"""

import math
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import msgspec
import pynvml
from msgspec import Struct, structs

from everstep.checkpoint.nfs import read_shared_file
from everstep.configs.schema import Settings
from everstep.launch.agent.agent import HostContext
from everstep.launch.health import nvml
from everstep.launch.health.nvml import Gpu, GpuDiscovery, HealthIssue, ReadingHistory, XidListener
from everstep.launch.health.power import PowerLimiter
from everstep.launch.health.self_test import check_host
from everstep.launch.run_state.run_dir import write_atomically
from everstep.launch.run_state.write_retries import WriteErrors
from everstep.recovery.protocol import ActivityPhase, Health

_READ_INTERVAL_S = 1.0
_IDLE_TIMEOUT_S = 5.0  # without work, after which the power limit drops and must ramp up again
_XID_TIMEOUT_S = 0.1
_CHECK_TIMEOUT_S = 300.0
_MAX_DOUBLINGS = 7  # of the quarantine's duration


class QuarantineRecord(Struct, frozen=True):
    """The contents of `quarantine/HOST.json`. The field names are part of the stored format."""

    version: int = 1
    state: Literal["fit", "warning", "failure"] = "fit"
    reason: str = ""
    until: float = 0.0  # the Unix time from which the host may be checked again
    times: int = 0  # how many times the host has been quarantined
    # The most NVLinks that were ever up, by GPU index, so that a link that stays down is still detected.
    most_links: dict[int, int] = {}


class Quarantine:
    """A host's quarantine record in the run directory, which persists across launches and reboots."""

    def __init__(self, path: Path, base_duration_s: float) -> None:
        self._path = path
        self._base_duration_s = base_duration_s

    def read(self) -> QuarantineRecord:
        """Return the record. A missing or corrupt file ends the quarantine, and a health check follows."""
        with suppress(FileNotFoundError, msgspec.DecodeError):
            return msgspec.json.decode(read_shared_file(self._path), type=QuarantineRecord)
        return QuarantineRecord()

    def begin(
        self,
        state: Literal["warning", "failure"],
        reason: str,
        max_link_counts: dict[int, int],
        duration_s: float | None = None,
    ) -> None:
        """Quarantine the host.

        An intermittent fault can pass the health check, so the duration doubles with each quarantine.
        An injected fault gives its own `duration_s`, and is not counted.
        """
        quarantine_count = self.read().times
        if not duration_s:
            duration_s = self._base_duration_s * 2 ** min(quarantine_count, _MAX_DOUBLINGS)
            quarantine_count += 1
        until = time.time() + duration_s
        self._write(
            QuarantineRecord(
                state=state, reason=reason, until=until, times=quarantine_count, most_links=max_link_counts
            )
        )

    def end(self) -> None:
        record = self.read()
        if record.state != "fit":
            self._write(structs.replace(record, state="fit"))

    def _write(self, record: QuarantineRecord) -> None:
        def write() -> None:
            self._path.parent.mkdir(exist_ok=True)
            write_atomically(self._path, msgspec.json.format(msgspec.json.encode(record)) + b"\n")

        WriteErrors().retry_write(self._path, write)


class Monitor:
    """Monitors the GPUs that this host's replicas use, and publishes their health in the host's shared state.

    A `device_index` is a GPU's index among the visible ones, as in CUDA. `Gpu.index` is NVML's index.
    """

    def __init__(self, host: HostContext, discovery: GpuDiscovery, settings: Settings) -> None:
        self._shared_state = host.shared_state
        self._host_status = host.shared_state.host_status
        self._settings = settings
        self._quarantine = Quarantine(
            host.program.run_dir.get_quarantine_file(host.name), settings.health.quarantine_s
        )
        rank_count = host.program.ranks_per_host
        self._gpu_groups: dict[int, list[int]] = {}  # by device index
        if discovery.gpus:
            for replica_state in host.shared_state.replicas:
                for rank in range(rank_count):
                    device_index = (replica_state.gpu_group * rank_count + rank) % len(discovery.gpus)
                    self._gpu_groups.setdefault(device_index, []).append(replica_state.gpu_group)
        self._gpus = {device_index: Gpu(discovery.gpus[device_index]) for device_index in self._gpu_groups}
        self._missing_gpu_error = discovery.get_missing_gpu_error(settings.platform.gpus_per_host)
        self._histories: dict[int, ReadingHistory] = {}
        self._power_limiter: PowerLimiter | None = None
        self._last_progress_count = 0  # summed over the host's ranks
        self._last_worked_at = -math.inf

    def run(self) -> None:
        """Monitor the GPUs until this process is killed."""
        power = self._settings.power
        gpus = list(self._gpus.values())
        if gpus:
            pynvml.nvmlInit()
        if power.budget_w:
            self._power_limiter = limiter = PowerLimiter(gpus, Path(power.state_dir), power.step_w)
            self._update_health(
                gpu_count=len(gpus), min_limit_w=limiter.min_limit_w, power_error=limiter.error
            )
            self._adjust_power_limits()
        is_enabled = self._settings.health.enabled
        xid_listener = XidListener(gpus if is_enabled else [])
        if is_enabled:
            self._initialize_health()
        else:
            self._update_health(state="fit")
        read_at = -math.inf
        while True:
            self._host_status.monitored_at = time.monotonic()
            if xid_event := xid_listener.wait(_XID_TIMEOUT_S):
                self._handle_xid(*xid_event)
            if duration_s := self._host_status.injected_failure_s:
                self._host_status.injected_failure_s = 0
                self._report_issue(HealthIssue("failure", "an injected fault"), None, duration_s)
            is_due = time.monotonic() - read_at >= _READ_INTERVAL_S
            if is_enabled and (is_due or xid_event):  # most Xids also show in a reading
                self._read_gpus()
            if is_due:
                read_at = time.monotonic()
                self._adjust_power_limits()
                if (
                    self._health.state != "fit"
                    and not self._shared_state.running_replicas
                    and self._is_quarantine_expired()
                ):
                    self._run_health_check()

    def release_limits(self) -> None:
        if self._power_limiter:
            self._power_limiter.release_limits()

    @property
    def _health(self) -> Health:
        return self._host_status.health or Health()

    def _update_health(self, **changes: Any) -> None:
        self._host_status.monitored_at = time.monotonic()
        self._host_status.set_health(structs.replace(self._health, **changes))

    def _initialize_health(self) -> None:
        record = self._quarantine.read()
        self._reset_histories()
        if self._health.state != "checking":
            return  # this monitor was restarted, and the previous one has set the state
        if record.state != "fit" and not self._is_quarantine_expired():
            self._update_health(state=record.state, reason=record.reason)
        elif self._gpus or self._missing_gpu_error or record.state != "fit":
            self._run_health_check()
        else:
            self._update_health(state="fit")

    def _is_quarantine_expired(self) -> bool:
        return time.time() >= self._quarantine.read().until

    def _reset_histories(self) -> None:
        stored_link_counts = self._quarantine.read().most_links
        readings = {device_index: gpu.read() for device_index, gpu in self._gpus.items()}
        expected_link_count = 0
        if self._settings.platform.gpus_per_host:
            # All GPUs of a platform have the same NVLinks, which reveals a link that was down from the start.
            expected_link_count = max((reading.links_up for reading in readings.values()), default=0)
        self._histories = {}
        for device_index, reading in readings.items():
            stored_link_count = stored_link_counts.get(self._gpus[device_index].index, 0)
            self._histories[device_index] = ReadingHistory(
                reading, max(stored_link_count, expected_link_count)
            )

    def _handle_xid(self, source: Gpu, xid: int) -> None:
        device_index = next(index for index, gpu in self._gpus.items() if gpu is source)
        if issue := nvml.classify_xid(xid):
            self._report_issue(issue, device_index)

    def _read_gpus(self) -> None:
        """Take a reading of every GPU, and then report the issues in them."""
        issues = {index: self._histories[index].add(gpu.read()) for index, gpu in self._gpus.items()}
        for device_index, issue in issues.items():
            if issue:
                self._report_issue(issue, device_index)

    def _run_health_check(self) -> None:
        """Run the self-test, and end the quarantine if the host passes.

        NVML is read after the self-test, so that it also shows the errors that the load has caused.
        """
        self._update_health(state="checking", failed_gpu_groups=())
        self._reset_histories()
        error = self._missing_gpu_error or check_host(list(self._gpus) or [0], _CHECK_TIMEOUT_S)
        for _ in range(nvml.MIN_CONSECUTIVE_READINGS):
            self._read_gpus()
            if not any(history.needs_more_readings for history in self._histories.values()):
                break
            time.sleep(_READ_INTERVAL_S)
        if error:
            self._report_issue(HealthIssue("failure", error), None)
        if self._health.state == "checking":
            self._quarantine.end()
            self._update_health(state="fit", reason="")

    def _report_issue(
        self, issue: HealthIssue, device_index: int | None, quarantine_s: float | None = None
    ) -> None:
        """Publish `issue`, and quarantine the host. If `device_index` is `None`, it applies to all GPUs."""
        health = self._health
        if device_index is None:
            gpu_groups = [replica_state.gpu_group for replica_state in self._shared_state.replicas]
            reason = issue.description
        else:
            gpu_groups = self._gpu_groups[device_index]
            reason = f"GPU {self._gpus[device_index].index}: {issue.description}"
        failed_groups = set(health.failed_gpu_groups)
        if issue.severity == "failure":
            failed_groups.update(gpu_groups)
        failed_gpu_groups = tuple(sorted(failed_groups))
        if health.state in ("failure", issue.severity):  # only a higher severity starts a new quarantine
            self._update_health(failed_gpu_groups=failed_gpu_groups)
            return
        link_counts = {
            self._gpus[index].index: history.max_link_count for index, history in self._histories.items()
        }
        self._quarantine.begin(issue.severity, reason, link_counts, quarantine_s)
        self._update_health(state=issue.severity, reason=reason, failed_gpu_groups=failed_gpu_groups)

    def _adjust_power_limits(self) -> None:
        if not self._power_limiter:
            return
        statuses = [
            rank_state.status
            for replica_state in self._shared_state.running_replicas
            for rank_state in replica_state.ranks
        ]
        progress_count = sum(status.progress_count for status in statuses)
        now = time.monotonic()
        # A rank's `progress_count` is 0 until it has created its `Job`.
        is_busy = any(
            status.progress_count and status.phase > ActivityPhase.WAITING_FOR_REPLICAS for status in statuses
        )
        if is_busy or (statuses and progress_count != self._last_progress_count):
            self._last_progress_count = progress_count
            self._last_worked_at = now
        is_working = now - self._last_worked_at < _IDLE_TIMEOUT_S
        self._power_limiter.adjust(self._host_status.ceiling_w, is_working=is_working)
