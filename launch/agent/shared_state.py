"""Shared memory through which ranks report to their agent. It outlasts the agent, so a new one can resume."""

import ctypes
import mmap
import os
import signal
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import msgspec
import psutil

from everstep.launch.system.processes import get_descendants, kill_and_wait, signal_group
from everstep.recovery.assignment import Member
from everstep.recovery.protocol import Failure, Health
from everstep.recovery.rank_status import RankStatus

MAX_FAILURE_REPORT_BYTES = 1 << 20  # pages that are never written cost nothing
RANK_FINISHED = -1
_HEALTH_BYTES = 16 << 10
_MONITOR_TIMEOUT_S = 60.0
_START_TIME_INDEX = 19  # of `starttime` among the fields after `comm`: see proc_pid_stat(5)


class ProcessId(ctypes.Structure):
    """Identifies one process, even after its pid has been reused."""

    _fields_ = (("pid", ctypes.c_int), ("start_ticks", ctypes.c_int64))

    def record_process(self, pid: int | None = None) -> None:
        pid = pid or os.getpid()
        self.start_ticks = _read_start_ticks(pid) or 0
        self.pid = pid

    def find_process(self) -> psutil.Process | None:
        with suppress(psutil.NoSuchProcess):
            if pid := self.pid:
                process = psutil.Process(pid)
                return process if _read_start_ticks(pid) == self.start_ticks else None
        return None


def _read_start_ticks(pid: int) -> int | None:
    """Clock ticks from boot to the start of `pid`. Unlike `create_time`, this ignores the wall clock."""
    try:
        stat = Path(f"/proc/{pid}/stat").read_bytes()
    except (FileNotFoundError, ProcessLookupError):
        return None
    return int(stat.rpartition(b")")[2].split()[_START_TIME_INDEX])


class RankSharedState(ctypes.Structure):
    """One rank's identity, progress and result."""

    _fields_ = (
        ("process_id", ProcessId),
        ("is_spawn_reported", ctypes.c_bool),
        ("status", RankStatus),
        # 0 while the rank runs. Then RANK_FINISHED, or the size of `failure_report`.
        ("result_size", ctypes.c_int),
        ("failure_report", ctypes.c_ubyte * MAX_FAILURE_REPORT_BYTES),
    )

    @property
    def failure(self) -> Failure | None:
        size = self.result_size
        if size <= 0:
            return None
        return msgspec.msgpack.decode(memoryview(self.failure_report)[:size], type=Failure)

    def set_failure(self, failure: Failure) -> None:
        encoded = msgspec.msgpack.encode(failure)
        memoryview(self.failure_report).cast("B")[: len(encoded)] = encoded
        self.result_size = len(encoded)  # last, so that the agent never reads a partial report

    def clear(self) -> None:
        ctypes.memset(ctypes.addressof(self), 0, RankSharedState.failure_report.offset)


class ReplicaInfo(ctypes.Structure):
    """The replica that occupies a `ReplicaSharedState`, or that occupied it last."""

    _fields_ = (
        ("is_present", ctypes.c_bool),
        ("replica", ctypes.c_int),
        ("incarnation", ctypes.c_int64),
        ("node", ctypes.c_int),  # the index of this host among the replica's hosts
        ("port", ctypes.c_int),  # of the replica's own store, if it spans hosts and this is its first
        ("torchrun", ProcessId),
    )

    @property
    def member(self) -> Member:
        return Member(self.replica, self.incarnation)


class HostStatus(ctypes.Structure):
    """What a host's supervisor, agent, monitor and ranks share. All times are from `time.monotonic`."""

    health_index: int
    _fields_ = (
        ("last_fault_number", ctypes.c_int64),  # of the last `FaultRequest` that the agent handled
        ("controller_reached_at", ctypes.c_double),
        ("preemption_noticed_at", ctypes.c_double),
        ("stop_signaled_at", ctypes.c_double),  # when `everstep run` last got a stop signal
        ("injected_failure_s", ctypes.c_double),  # of a requested GPU failure, until the monitor reads it
        ("ceiling_w", ctypes.c_double),  # the controller's power limit for one GPU
        ("monitored_at", ctypes.c_double),
        ("health_index", ctypes.c_int),
        ("health_buffers", ctypes.c_char * _HEALTH_BYTES * 2),  # two, so that one is always complete
    )

    @property
    def health(self) -> Health | None:
        text = self.health_buffers[self.health_index].value
        return msgspec.json.decode(text, type=Health) if text else None

    def get_health(self, now: float) -> Health | None:
        """Return `health`, downgraded to a warning if the monitor has stopped updating it."""
        health = self.health
        if health and health.state == "fit" and now - self.monitored_at > _MONITOR_TIMEOUT_S:
            return msgspec.structs.replace(health, state="warning", reason="NVML does not answer")
        return health

    def set_health(self, health: Health) -> None:
        self.health_buffers[1 - self.health_index].value = msgspec.json.encode(health)
        self.health_index = 1 - self.health_index


@dataclass(frozen=True)
class ReplicaSharedState:
    """The shared memory for one group of a host's GPUs, which one replica uses at a time."""

    gpu_group: int
    info: ReplicaInfo
    ranks: "ctypes.Array[RankSharedState]"
    host_status: HostStatus

    def send_signal(self, signal_number: int) -> None:
        """Signal the replica's process group, whose id cannot be reused while any of its members lives."""
        process_ids = (self.info.torchrun, *(rank_state.process_id for rank_state in self.ranks))
        if self.info.torchrun.pid and any(process_id.find_process() for process_id in process_ids):
            signal_group(self.info.torchrun.pid, signal_number)


class HostSharedState:
    """All of a host's shared memory. Create it before forking the processes that use it."""

    def __init__(self, gpu_groups: range, rank_count: int, boot: int) -> None:
        self.boot = boot
        self.host_status = cast(HostStatus, _allocate_shared(HostStatus))
        self.host_status.controller_reached_at = time.monotonic()
        infos = _allocate_shared(ReplicaInfo * len(gpu_groups))
        rank_arrays = _allocate_shared(RankSharedState * rank_count * len(gpu_groups))
        self.replicas = [
            ReplicaSharedState(gpu_group, info, rank_states, self.host_status)
            for gpu_group, info, rank_states in zip(gpu_groups, infos, rank_arrays, strict=True)
        ]

    @property
    def running_replicas(self) -> list[ReplicaSharedState]:
        return [replica_state for replica_state in self.replicas if replica_state.info.is_present]

    def kill_all(self) -> None:
        """Kill all replicas on this host, and wait until their processes have stopped running."""
        replica_states = self.running_replicas
        roots = [
            root for replica_state in replica_states if (root := replica_state.info.torchrun.find_process())
        ]
        processes = [*roots, *(child for root in roots for child in get_descendants(root))]
        for replica_state in replica_states:
            replica_state.send_signal(signal.SIGKILL)
        kill_and_wait(processes)


def _allocate_shared(ctypes_type: Any) -> Any:
    return ctypes_type.from_buffer(mmap.mmap(-1, ctypes.sizeof(ctypes_type)))
