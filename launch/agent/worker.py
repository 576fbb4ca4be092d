"""A rank's entry point: it runs the user's script as `python` would, and reports the result to the agent."""

import atexit
import contextlib
import ctypes
import faulthandler
import gc
import io
import json
import multiprocessing
import os
import platform
import runpy
import shlex
import signal
import sys
import threading
import time
import traceback
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import torch
from setproctitle import setproctitle

from everstep.checkpoint.format import CheckpointError, StorageError
from everstep.checkpoint.serialization import UnsupportedValue
from everstep.launch.agent import gpus, shared_state
from everstep.launch.agent.source_hooks import SourceHooks
from everstep.launch.run_state.logs import LogBuffer, LogStream, append_to_file, flush_logs, redirect_output
from everstep.launch.run_state.run_dir import RunDir
from everstep.launch.run_state.source_store import get_store
from everstep.launch.system.processes import LOG_START_MARKER, STACKS_SIGNAL, STOP_SIGNALS, read_log_tail
from everstep.recovery.assignment import Assignment
from everstep.recovery.errors import InputError, LoopError, StallError
from everstep.recovery.protocol import ActivityPhase, Failure
from everstep.recovery.rank_status import RankActivity
from everstep.recovery.replica.manager import is_initial_leader
from everstep.recovery.store_address import StoreAddress
from everstep.recovery.worker_context import WorkerContext, set_worker_context
from everstep.trainer.compilation import RECOMPILE_LIMIT_MESSAGE, is_recompile_limit_error

RUN_DIR_VARIABLE = "EVERSTEP_RUN_DIR"
ARGV_VARIABLE = "EVERSTEP_ARGV"

# M_TRIM_THRESHOLD: never. M_MMAP_THRESHOLD: the most that glibc allows.
_MALLOC_OPTIONS = {-1: -1, -3: 32 << 20}
_NEW_LEADER_MESSAGE = (
    "This process leads now, but did not when the script set things up under `if job.is_leader`."
)
_NOT_DETERMINISTIC_MESSAGE = (
    "the script uses an operation that has no deterministic kernel. Replace it, or run with "
    "deterministic=false: a fault then changes no sample, but the bits may differ."
)
_NO_DEBUGGER_MESSAGE = (
    "the script entered pdb, but a rank has no terminal. Remove the breakpoint() or pdb.set_trace() call, "
    "or debug the script with plain `python`."
)
_MAX_SUMMARY_LENGTH = 1000
_MAX_DETAILS_LENGTH = 100_000
_MAX_SAMPLE_COUNT = 10_000
_KILL_TIMEOUT_S = 60.0
_FLUSH_TIMEOUT_S = 30.0
_RANK_GRACE_S = 1.0
_CHILD_GRACE_S = 0.25


class _RankOutput(LogStream):
    """Writes to the rank's log and, while the rank is the leader, to the log that the launcher shows."""

    def __init__(self, descriptor: int, leader_log: LogBuffer, activity: RankActivity) -> None:
        super().__init__(descriptor)
        self._leader_log = leader_log
        self._activity = activity

    def write(self, data: Any) -> int:
        # Skip progress bars, which redraw their line: the launcher shows its own.
        if self._activity.is_leader and not bytes(data).startswith(b"\r"):
            self._leader_log.append(bytes(data))
        return super().write(data)


def _reset_inherited_state(script: str) -> None:
    """Undo what this process inherited from torchrun, so that it behaves like a new interpreter."""
    for signal_number in (*STOP_SIGNALS, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(signal_number, signal.SIG_DFL)
    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    multiprocessing.set_start_method(None, force=True)
    # Default to fork. The default since Python 3.14 would run the script again in each loader worker.
    start_methods: Any = multiprocessing.context._default_context
    start_methods._default_context = multiprocessing.get_context("fork")
    if not sys.flags.safe_path:
        del sys.path[0]  # the launcher's directory
    sys.path.insert(0, str(Path(script).parent))
    setproctitle(shlex.join(["python", *sys.argv]))
    faulthandler.enable()
    faulthandler.register(STACKS_SIGNAL, file=2, chain=True)  # loader workers inherit it


def _install_stop_signal_handler(run_dir: RunDir, host_status: shared_state.HostStatus) -> None:
    """Ignore a stop signal that this host's launcher has also received, so that the step can finish.

    A signal to this process alone still terminates it. Forked children inherit the handler. A process pool
    terminates its workers with SIGTERM, so a child ignores only a signal that arrives at the same time as the
    launcher's.
    """
    rank_pid = os.getpid()

    def handle_signal(signal_number: int, _: object) -> None:
        is_rank = os.getpid() == rank_pid
        deadline = time.monotonic() + (_RANK_GRACE_S if is_rank else _CHILD_GRACE_S)
        while time.monotonic() < deadline:
            signaled_at = max(host_status.preemption_noticed_at, host_status.stop_signaled_at)
            if signaled_at and (time.monotonic() - signaled_at < _RANK_GRACE_S or is_rank):
                return
            if is_rank and run_dir.is_stopping():
                return
            time.sleep(0.01)
        signal.signal(signal_number, signal.SIG_DFL)
        signal.raise_signal(signal_number)

    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, handle_signal)


def _configure_malloc() -> None:
    """Make glibc keep freed memory. Otherwise each micro-batch would page-fault on its gradients."""
    if platform.libc_ver()[0] == "glibc":
        for option, value in _MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, value)


def _run_script(script: str) -> None:
    try:
        # Its globals must outlive the exit handlers.
        _globals = runpy.run_path(script, run_name="__main__")
    except SystemExit as exit_:
        if exit_.code not in (0, None):
            raise
    # A forked process skips the interpreter's shutdown, which waits for threads, runs exit handlers and
    # flushes open files.
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    _globals = {}
    gc.collect()
    # `get_objects` can break a daemon thread that is building a tuple, but none has any work left.
    file_types = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
    for file in [candidate for candidate in gc.get_objects() if type(candidate) in file_types]:
        with contextlib.suppress(ValueError, OSError):
            file.flush()


def _classify_error(
    error: BaseException, script: str, rank: int, log: Path, activity: RankActivity
) -> Failure:
    """Print the script's traceback, and return the failure report for the controller."""
    trace = error.__traceback__
    while trace and trace.tb_frame.f_code.co_filename != script:
        trace = trace.tb_next
    details = "".join(traceback.format_exception(type(error), error, trace))
    is_usage_exit = isinstance(error, SystemExit) and error.code == 2  # argparse has printed its reason
    log_tail = read_log_tail(log).partition("\n")[2] if is_usage_exit else ""
    print(details, file=sys.stderr)
    frames = traceback.extract_tb(trace)
    if isinstance(error, StallError):
        return Failure("stalled", str(error), step=activity.step)
    usage_errors = InputError | CheckpointError | LoopError | UnsupportedValue
    if isinstance(error, usage_errors) and not isinstance(error, StorageError):
        line_numbers = [frame.lineno for frame in frames if frame.filename == script]
        location = ""
        if line_numbers and not isinstance(error, InputError | CheckpointError):
            location = f" (near {Path(script).name} line {line_numbers[-1]})"
        return Failure("refused", f"{error}{location}"[:_MAX_DETAILS_LENGTH], step=activity.step)
    if isinstance(error, RuntimeError) and "does not have a deterministic implementation" in str(error):
        return Failure("refused", _NOT_DETERMINISTIC_MESSAGE, details[-_MAX_DETAILS_LENGTH:], activity.step)
    if is_recompile_limit_error(error):
        return Failure("refused", RECOMPILE_LIMIT_MESSAGE, details[-_MAX_DETAILS_LENGTH:], activity.step)
    if frames and Path(frames[-1].filename).name in ("pdb.py", "bdb.py"):  # it quits at the end of stdin
        return Failure("refused", _NO_DEBUGGER_MESSAGE, step=activity.step)
    if is_usage_exit:
        return Failure("refused", "the script exited with code 2:", log_tail, activity.step)
    return Failure(
        "raised",
        f"rank {rank} raised {type(error).__name__}: {str(error).partition(chr(10))[0]}"[
            :_MAX_SUMMARY_LENGTH
        ],
        details[-_MAX_DETAILS_LENGTH:],
        activity.step,
        f"{frames[-1].filename}:{frames[-1].lineno}" if frames else "",
        activity.micro_batch,
        () if activity.micro_batch is None else tuple(activity.get_samples()[:_MAX_SAMPLE_COUNT]),
    )


def run_rank(
    assignment: Assignment, replica_state: shared_state.ReplicaSharedState, store_address: StoreAddress
) -> None:
    """Run the user's script in this process, and publish its result in `replica_state` for the agent."""
    rank = int(os.environ["RANK"])
    member = assignment.member
    run_dir = RunDir(Path(os.environ[RUN_DIR_VARIABLE]))
    log = run_dir.get_replica_log(member.replica, rank)
    rank_state = replica_state.ranks[int(os.environ["LOCAL_RANK"])]
    activity = RankActivity()
    context = WorkerContext(assignment, rank_state.status, activity, store_address)
    set_worker_context(context)
    context.status.phase = ActivityPhase.USER_CODE
    rank_state.process_id.record_process()
    leader_log = LogBuffer(partial(append_to_file, run_dir.leader_log))
    redirect_output(log, partial(_RankOutput, leader_log=leader_log, activity=activity))
    print(f"{LOG_START_MARKER} {member.incarnation}: process {os.getpid()}")
    was_initial_leader = is_initial_leader(assignment, rank)
    activity.is_leader = was_initial_leader
    sys.argv = json.loads(os.environ.pop(ARGV_VARIABLE))
    script = sys.argv[0]
    _reset_inherited_state(script)
    _install_stop_signal_handler(run_dir, replica_state.host_status)
    store_address.start_closing_stale_connections()
    _configure_malloc()
    gpus.prepare_rank(rank, deterministic=assignment.deterministic)
    try:
        is_restart = assignment.is_rejoining or assignment.generation > 0
        SourceHooks(get_store(run_dir), script, context.status, is_restart=is_restart).install()
        _run_script(script)
    except BaseException as error:
        is_new_leader = activity.is_leader and not was_initial_leader
        activity.is_leader = False  # the traceback goes only to this rank's log
        failure = _classify_error(error, script, rank, log, activity)
        if is_new_leader and isinstance(error, NameError | AttributeError):
            failure = msgspec.structs.replace(failure, details=f"{_NEW_LEADER_MESSAGE}\n\n{failure.details}")
        rank_state.set_failure(failure)
        # Wait for the agent to kill the replica: exiting would make the other ranks raise too.
        time.sleep(_KILL_TIMEOUT_S)
        raise
    if os.getpid() == rank_state.process_id.pid:  # not in a process that the script has forked
        flush_logs(_FLUSH_TIMEOUT_S)
        rank_state.result_size = shared_state.RANK_FINISHED
