"""Restarts a machine's services: the agent and the monitor, or the controller and the checkpoint writer."""

import gc
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import psutil

from everstep.launch.agent.agent import Agent, HostContext
from everstep.launch.agent.shared_state import HostSharedState
from everstep.launch.system.name_lookups import disable_name_lookups
from everstep.launch.system.processes import (
    ChildProcess,
    close_on_fork,
    exit_on_parent_death,
    get_process_status,
    read_log_tail,
)
from everstep.recovery.store_address import StoreAddress

_MAX_RESTART_COUNT = 10  # consecutive restarts of a service that exits within _MIN_STABLE_UPTIME_S
_MIN_STABLE_UPTIME_S = 1.0
_MIN_FROZEN_CHECK_COUNT = 4  # consecutive checks that see the process stopped


@dataclass
class _Service:
    start: Callable[[], ChildProcess]
    log: Path
    child: ChildProcess
    should_restart_on_error: bool
    started_at: float = field(default_factory=time.monotonic)
    consecutive_exit_count: int = 0
    stopped_check_count: int = 0


class Supervisor:
    """Forks services, restarts those that are killed, and makes them exit when this process dies."""

    def __init__(self, log_directory: Path, store_address: StoreAddress) -> None:
        self._log_directory = log_directory
        self._store_address = store_address
        parent_socket, self._parent_death_socket = socket.socketpair()
        self._parent_socket = close_on_fork(parent_socket)
        self._services: dict[str, _Service] = {}
        self._host_states: list[HostSharedState] = []
        gc.freeze()  # so that the children's garbage collections don't copy every page of what is preloaded

    def start(
        self,
        name: str,
        serve: Callable[[], None],
        *,
        should_restart_on_error: bool = False,
        on_parent_exit: Callable[[], None] = lambda: None,
    ) -> None:
        """Run `serve` in a child process, which calls `on_parent_exit` if this process dies."""

        def run_service() -> None:
            exit_on_parent_death(self._parent_death_socket, on_parent_exit)
            self._store_address.start_closing_stale_connections()
            serve()

        self._add_service(name, run_service, should_restart_on_error)

    def start_agent(self, name: str, host: HostContext, on_parent_exit: Callable[[], None]) -> None:
        """Start an agent. It detects this process's death itself, so that it can kill its replicas."""

        def run_service() -> None:
            Agent(host, self._parent_death_socket).run()
            on_parent_exit()

        self._host_states.append(host.shared_state)
        self._add_service(name, run_service, should_restart_on_error=False)

    def restart_failed_services(self) -> str | None:
        """Restart each killed or frozen service. Returns the reason if one cannot be restarted."""
        for name, service in self._services.items():
            exit_code = service.child.exit_code
            is_stopped = (
                exit_code is None
                and get_process_status(psutil.Process(service.child.pid)) == psutil.STATUS_STOPPED
            )
            service.stopped_check_count = service.stopped_check_count + 1 if is_stopped else 0
            if exit_code is None and service.stopped_check_count < _MIN_FROZEN_CHECK_COUNT:
                continue
            service.child.kill()
            service.child.reap()
            service.consecutive_exit_count = (
                1
                if time.monotonic() - service.started_at > _MIN_STABLE_UPTIME_S
                else service.consecutive_exit_count + 1
            )
            # Unlike a signal, an error such as a full disk would recur after a restart.
            has_exited_itself = exit_code is not None and exit_code >= 0
            if service.consecutive_exit_count > _MAX_RESTART_COUNT or (
                has_exited_itself and not service.should_restart_on_error
            ):
                return (
                    f"the {name} died with exit code {service.child.exit_code}.\n{read_log_tail(service.log)}"
                )
            service.child = service.start()
            service.started_at = time.monotonic()
            service.stopped_check_count = 0
        return None

    def close(self) -> None:
        for service in reversed(self._services.values()):
            service.child.kill()
            service.child.reap()
        for host_state in self._host_states:
            host_state.kill_all()
        self._parent_socket.close()
        self._parent_death_socket.close()

    def _add_service(self, name: str, run_service: Callable[[], None], should_restart_on_error: bool) -> None:
        def run_child() -> None:
            disable_name_lookups()
            run_service()

        log = self._log_directory / f"{name.replace(' ', '-')}.log"
        start = partial(ChildProcess, f"everstep {name}", log, run_child)
        self._services[name] = _Service(start, log, start(), should_restart_on_error)
