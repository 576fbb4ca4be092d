"""Forks, signals and kills child processes, which must not outlive the launcher.

All of them are forked from a launcher that has already imported PyTorch. That reduces a replica's restart
from several seconds to less than one.
"""

import contextlib
import ctypes
import multiprocessing
import os
import platform
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from weakref import WeakSet

import psutil
from setproctitle import setproctitle

from everstep.launch.run_state.logs import redirect_output

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)  # schedulers send them to every process of a job
STACKS_SIGNAL = signal.SIGVTALRM  # scripts do not use it, and it terminates a process without a core dump

_REAP_TIMEOUT_S = 30.0
LOG_START_MARKER = "--- start"  # begins each process's output in a log file
_TAIL_CHARACTERS = 2000
_CRASH_LINES = 20
_CRASH_BYTES = 100_000
TGKILL = {"x86_64": 234, "aarch64": 131}  # system call numbers: glibc has no wrapper before 2.30

# A parent-death socket reads EOF only when no process holds its other end, so no child may inherit that end.
_parent_only_sockets: WeakSet[socket.socket] = WeakSet()


def close_on_fork(connection: socket.socket) -> socket.socket:
    """Close `connection` in every process that is forked from now on, and return it."""
    _parent_only_sockets.add(connection)
    return connection


def _close_parent_only_sockets() -> None:
    for connection in list(_parent_only_sockets):
        connection.close()


os.register_at_fork(after_in_child=_close_parent_only_sockets)


def read_log_tail(log: Path) -> str:
    """Return the end of the last process's output in `log`.

    If faulthandler dumped the stacks, only the top frames of the thread that crashed are included.
    """
    if not log.exists():
        return ""
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _CRASH_BYTES))
        tail = file.read().decode(errors="replace")
    tail = tail[max(0, tail.rfind(LOG_START_MARKER)) :]
    crash_offset = tail.rfind("Fatal Python error")
    if crash_offset < 0:
        return tail[-_TAIL_CHARACTERS:]
    cause, _, stacks = tail[crash_offset:].partition("\n")
    # faulthandler writes the main thread last, and marks none if a thread without Python crashed.
    crashed_stack = stacks[max(0, stacks.find("Current thread")) :].strip().partition("\n\n")[0]
    return "\n".join(
        [tail[:crash_offset][-_TAIL_CHARACTERS:] + cause, *crashed_stack.splitlines()[:_CRASH_LINES]]
    )


def exit_on_parent_death(
    parent_death_socket: socket.socket, on_parent_exit: Callable[[], None] = lambda: None
) -> None:
    """Call `on_parent_exit` and SIGKILL this process group when `parent_death_socket` reads EOF."""

    def wait_for_parent_exit() -> None:
        with contextlib.suppress(OSError):
            parent_death_socket.recv(1)
        try:
            on_parent_exit()
        finally:
            os.killpg(0, signal.SIGKILL)

    threading.Thread(target=wait_for_parent_exit, name="everstep-parent-death", daemon=True).start()


def get_process_status(process: psutil.Process) -> str:
    """Return the psutil status of `process`. A process that no longer exists counts as a zombie."""
    try:
        return process.status()
    except psutil.NoSuchProcess:
        return psutil.STATUS_ZOMBIE


def get_descendants(process: psutil.Process) -> list[psutil.Process]:
    try:
        return process.children(recursive=True)
    except psutil.NoSuchProcess:
        return []


def send_signal(processes: Iterable[psutil.Process], *signal_numbers: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            for signal_number in signal_numbers:
                process.send_signal(signal_number)


def kill_with_stack_dump(process: psutil.Process) -> None:
    """Send `STACKS_SIGNAL` to the main thread of `process`, which dumps its stacks and exits.

    The signal must go to the main thread. After SIGCONT, another thread would read the main thread's stack
    while it is unwinding.
    """
    if process.is_running():  # also False if the pid has been reused
        syscall_arguments = (TGKILL[platform.machine()], process.pid, process.pid, STACKS_SIGNAL)
        ctypes.CDLL(None).syscall(*map(ctypes.c_long, syscall_arguments))
    send_signal([process], signal.SIGCONT)


def signal_group(leader_pid: int, signal_number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader_pid, signal_number)


def kill_and_wait(processes: list[psutil.Process]) -> None:
    send_signal(processes, signal.SIGKILL)
    deadline = time.monotonic() + _REAP_TIMEOUT_S
    for process in processes:
        # `psutil.wait_procs` is unsuitable, because in a container an orphan may never be reaped.
        while get_process_status(process) != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
            time.sleep(0.002)


class ChildProcess:
    """A forked process that leads its own process group."""

    def __init__(self, title: str, log: Path, target: Callable[[], None]) -> None:
        def main() -> None:
            os.setsid()  # only the launcher receives Ctrl-C
            for signal_number in (signal.SIGINT, signal.SIGHUP):
                signal.signal(signal_number, signal.SIG_DFL)
            for signal_number in STOP_SIGNALS:
                signal.signal(signal_number, signal.SIG_IGN)
            setproctitle(title)
            redirect_output(log)
            target()

        self._process = multiprocessing.get_context("fork").Process(target=main, name=title)
        self._process.start()
        self.pid: int = self._process.pid or 0

    @property
    def exit_code(self) -> int | None:
        return self._process.exitcode

    def kill(self) -> None:
        """Send SIGKILL to the process and its process group."""
        self._process.kill()  # it may not have made its group yet
        signal_group(self.pid, signal.SIGKILL)

    def reap(self) -> None:
        """Wait for the process to exit. `Process.join` would wait on a pipe that its children hold open."""
        deadline = time.monotonic() + _REAP_TIMEOUT_S
        while self.exit_code is None and time.monotonic() < deadline:
            time.sleep(0.002)
