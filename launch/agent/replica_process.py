"""The agent's handle on one replica's processes: it polls them for progress and failures, and kills them."""

import signal
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import zip_longest

import psutil
from msgspec import structs
from psutil import STATUS_DISK_SLEEP, STATUS_RUNNING, STATUS_STOPPED, STATUS_ZOMBIE

from everstep.launch.agent.shared_state import RANK_FINISHED, ProcessId, ReplicaSharedState
from everstep.launch.run_state.run_dir import RunDir
from everstep.launch.system.processes import (
    get_descendants,
    get_process_status,
    kill_with_stack_dump,
    read_log_tail,
    send_signal,
)
from everstep.recovery.protocol import ActivityPhase, Exited, Failure, ReplicaProgress, Spawned

_MIN_FROZEN_DURATION_S = 0.2  # a profiler stops a process for a shorter time
_MIN_FROZEN_POLL_COUNT = (
    5  # consecutive polls: when a scheduler resumes a suspended job, the agent may wake first
)
_CPU_WINDOW_S = 0.5
_BUSY_CPU_FRACTION = 0.1  # of one core
_STACK_DUMP_TIMEOUT_S = 0.2  # for one process
_EXIT_TIMEOUT_S = 10.0  # until then, a rank may hold GPU memory that its successor needs
_MAX_DUMPED_CHILD_COUNT = 8  # of each rank


class ReplicaProcess:
    def __init__(self, replica_state: ReplicaSharedState, run_dir: RunDir) -> None:
        self.member = replica_state.info.member
        self.replica_state = replica_state
        self._first_rank = replica_state.info.node * len(replica_state.ranks)
        self._run_dir = run_dir
        self._processes: dict[int, psutil.Process | None] = {}
        self._reported_outcome = ""  # the failure cause or "done", once the exit has been reported
        self._stopped_times: list[float] = []  # the times of the consecutive polls that saw a stopped process
        self._progress_count = 0
        self._sampled_at = time.monotonic()  # when the count last changed, or the CPU time was last read
        self._cpu_s: float | None = None
        self._is_busy = False

    def poll_events(self, *, is_full_check: bool) -> Iterator[Spawned | Exited]:
        """Yield the new reports about this replica. A full check also covers its torchrun and GPUs."""
        for rank, rank_state in enumerate(self.replica_state.ranks, self._first_rank):
            if rank_state.process_id.pid and not rank_state.is_spawn_reported:
                yield Spawned(
                    self.member, rank, rank_state.process_id.pid, self.replica_state.info.torchrun.pid
                )
                rank_state.is_spawn_reported = True
        failure = self._detect_gpu_failure() if is_full_check else None
        if self._reported_outcome and (not failure or self._reported_outcome == "gpu"):
            return
        failure = failure or self._detect_process_failure(
            is_full_check=is_full_check or bool(self._stopped_times)
        )
        if failure or all(rank_state.result_size == RANK_FINISHED for rank_state in self.replica_state.ranks):
            self._reported_outcome = failure.cause if failure else "done"
            node = self.replica_state.info.node
            yield Exited(self.member, structs.replace(failure, node_index=node) if failure else None, node)
            # A frozen replica has yet to dump its stacks, and other hosts may need a finished one's store.
            if failure and failure.cause != "frozen":
                self.replica_state.send_signal(signal.SIGKILL)

    def get_progress(self) -> ReplicaProgress:
        """Summarize the ranks' shared status for a heartbeat."""
        statuses = [rank_state.status for rank_state in self.replica_state.ranks]
        phase = max(
            ActivityPhase.LEADER_CODE
            if status.is_leader and status.phase == ActivityPhase.USER_CODE
            else status.phase
            for status in statuses
        )
        progress_count = sum(status.progress_count for status in statuses)
        now = time.monotonic()
        if progress_count != self._progress_count or phase == ActivityPhase.WAITING_FOR_REPLICAS:
            self._progress_count = progress_count
            self._sampled_at = now
            self._cpu_s = None
            self._is_busy = False
        elif now - self._sampled_at > _CPU_WINDOW_S:
            self._measure_cpu_use(now - self._sampled_at)
            self._sampled_at = now
        replica_info = self.replica_state.info
        return ReplicaProgress(
            self.member,
            ActivityPhase(phase),
            progress_count,
            statuses[0].quorum_id,
            self._is_busy,
            replica_info.node,
            replica_info.port,
        )

    def get_rank_processes(self) -> list[psutil.Process | None]:
        return [self.find_process(rank_state.process_id) for rank_state in self.replica_state.ranks]

    def find_process(self, process_id: ProcessId) -> psutil.Process | None:
        if process_id.pid and process_id.pid not in self._processes:
            self._processes[process_id.pid] = process_id.find_process()
        return self._processes.get(process_id.pid)

    def terminate(self, *, should_dump_stacks: bool) -> Iterator[None]:
        """Kill the replica. This yields wherever it would block, so that the agent can continue its loop."""
        if should_dump_stacks:
            yield from self._dump_stacks()
        self.replica_state.send_signal(signal.SIGKILL)
        deadline = time.monotonic() + _EXIT_TIMEOUT_S
        for process in filter(None, [*self.get_rank_processes(), self._find_torchrun()]):
            while get_process_status(process) != STATUS_ZOMBIE and time.monotonic() < deadline:
                yield
        self.replica_state.info.is_present = False

    def _dump_stacks(self) -> Iterator[None]:
        """Kill the ranks and their children with a signal that makes each write its stacks to the log."""
        process_trees = [
            [rank, *get_descendants(rank)[:_MAX_DUMPED_CHILD_COUNT]] if rank else []
            for rank in self.get_rank_processes()
        ]
        # All ranks dump together, before one's exit can disturb another. Each log has one writer at a time.
        for batch in zip_longest(*process_trees):
            processes = {rank: process for rank, process in enumerate(batch, self._first_rank) if process}
            for rank, process in processes.items():
                path = self._run_dir.get_replica_log(self.member.replica, rank)
                with suppress(OSError), path.open("a") as log:  # if this fails, the stacks are lost too
                    log.write(f"--- stacks of process {process.pid}, as it is ended\n")
            for process in processes.values():
                kill_with_stack_dump(process)
            deadline = time.monotonic() + _STACK_DUMP_TIMEOUT_S
            while not all(map(_is_dying, processes.values())) and time.monotonic() < deadline:
                yield
        send_signal((process for tree in process_trees for process in tree), signal.SIGKILL)

    def _find_torchrun(self) -> psutil.Process | None:
        return self.find_process(self.replica_state.info.torchrun)

    def _detect_gpu_failure(self) -> Failure | None:
        """Return a failure of this replica's GPUs, which may appear after a rank has raised or died of it."""
        health = self.replica_state.host_status.health
        if health and self.replica_state.gpu_group in health.failed_gpu_groups:
            return Failure("gpu", health.reason)
        return None

    def _detect_process_failure(self, *, is_full_check: bool) -> Failure | None:
        """Return a failure if a process has died, raised or frozen, in that order of precedence."""
        rank_states = self.replica_state.ranks
        processes = self.get_rank_processes()
        states = [get_process_status(process) if process else STATUS_ZOMBIE for process in processes]
        # These are read after the states, because a rank writes its result before it exits.
        result_sizes = [rank_state.result_size for rank_state in rank_states]
        errors: list[Failure] = [
            rank_state.failure for rank_state, size in zip(rank_states, result_sizes, strict=True) if size > 0
        ]
        for local_rank, process in enumerate(processes):
            # One rank's death makes the others raise, and their micro-batches are not the cause.
            is_dead = states[local_rank] == STATUS_ZOMBIE or (errors and process and _is_dying(process))
            if (
                is_dead
                and rank_states[local_rank].is_spawn_reported
                and not rank_states[local_rank].result_size
            ):
                torchrun = self._find_torchrun()
                if torchrun is None or _is_dying(torchrun):
                    return self._describe_death("its torchrun died", None)  # which kills its ranks too
                rank = self._first_rank + local_rank
                return self._describe_death(f"rank {rank} died", rank)
        if errors:
            return errors[0]
        if is_full_check and any(size != RANK_FINISHED for size in result_sizes):
            torchrun = self._find_torchrun()
            if torchrun is None or get_process_status(torchrun) == STATUS_ZOMBIE:
                return self._describe_death("its torchrun died", None)
            states.append(get_process_status(torchrun))
            if not all(rank_state.process_id.pid for rank_state in rank_states):
                starting_ranks = [child for child in get_descendants(torchrun) if child not in processes]
                states += map(get_process_status, starting_ranks)
                if any(get_process_status(child) == STATUS_ZOMBIE for child in starting_ranks):
                    return self._describe_death("a rank died as it started", None)
        self._stopped_times = [*self._stopped_times, time.monotonic()] if STATUS_STOPPED in states else []
        if (
            len(self._stopped_times) >= _MIN_FROZEN_POLL_COUNT
            and self._stopped_times[-1] - self._stopped_times[0] >= _MIN_FROZEN_DURATION_S
        ):
            index = states.index(STATUS_STOPPED)
            name = f"rank {self._first_rank + index}" if index < len(processes) else "its torchrun"
            return Failure("frozen", f"{name} is frozen")
        return None

    def _measure_cpu_use(self, window_s: float) -> None:
        """Set `_is_busy`, by which the failure detector distinguishes a slow replica from a hung one."""
        processes = [
            process
            for rank in self.get_rank_processes()
            if rank
            for process in (rank, *get_descendants(rank))
        ]
        cpu_s = 0.0
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                cpu_s += sum(process.cpu_times()[:4])  # including children that have exited
        has_used_cpu = self._cpu_s is not None and cpu_s - self._cpu_s > _BUSY_CPU_FRACTION * window_s
        # On an overloaded host, a runnable process may get very little CPU time.
        self._is_busy = has_used_cpu or any(
            get_process_status(process) in (STATUS_RUNNING, STATUS_DISK_SLEEP) for process in processes
        )
        self._cpu_s = cpu_s

    def _describe_death(self, summary: str, rank: int | None) -> Failure:
        log = self._run_dir.get_replica_log(self.member.replica, rank)
        return Failure("died", summary, f"{summary}. The end of {log}:\n{read_log_tail(log)}")


def _is_dying(process: psutil.Process) -> bool:
    """Return True once `process` has freed its memory, which precedes the closing of its sockets.

    The agent therefore sees a death before another rank can.
    """
    try:
        return process.memory_info().vms == 0
    except psutil.NoSuchProcess:
        return True
