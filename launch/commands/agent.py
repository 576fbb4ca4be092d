"""`everstep agent`: joins this host to a job through a shared run directory, or starts the job."""

import os
import signal
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace
from rich.console import Console

from everstep.configs.schema import Settings
from everstep.launch.controller.failover import read_controller_lease
from everstep.launch.inventory import check_host_name
from everstep.launch.launcher import is_usage_error, start_first_node
from everstep.launch.output.display import Display
from everstep.launch.run_state.job_spec import JobSpec, RunResult, read_job_spec, read_run_result
from everstep.launch.run_state.run_dir import InUseError, RunDir
from everstep.launch.run_state.source_store import load_store
from everstep.launch.schedulers import slurm
from everstep.launch.system.environment import preload_modules, set_environment
from everstep.launch.system.network import get_local_address, get_source_address
from everstep.launch.system.processes import STOP_SIGNALS
from everstep.recovery.errors import (
    EXIT_FAILED,
    EXIT_FINISHED,
    EXIT_HOST_FAILED,
    EXIT_STOPPED,
    HostError,
    InputError,
)

if TYPE_CHECKING:
    from everstep.launch.node.node_supervisor import NodeSupervisor

_POLL_S = 0.1


class AgentCommand:
    def __init__(
        self, directory: Path, address: str | None, name: str, timeout_s: float, console: Console
    ) -> None:
        check_host_name(name)
        self._run_dir = RunDir(directory.expanduser().absolute())
        self._address = address and get_local_address(address)
        self._name = name
        self._timeout_s = timeout_s
        self._console = console

    def join(self) -> int:
        """Wait for a job to start, serve it until it ends, and return the exit code."""
        deadline = time.monotonic() + self._timeout_s
        while not (spec_and_secret := self._read_job_spec()):
            self._sleep_or_time_out(deadline, "no job with an address= has started")
        result = self._serve_node(self._create_node(*spec_and_secret), launches=False)
        if result is None:
            return EXIT_FINISHED
        self._print_result(result)
        return EXIT_FINISHED if result.exit_code in (EXIT_FINISHED, EXIT_STOPPED) else EXIT_FAILED

    def join_or_launch(self, settings: Settings, launch_id: str) -> int:
        """Join the launch `launch_id`, or start it if no host has. Return the exit code.

        A scheduler runs this on every host, and runs it again after `EXIT_STOPPED` or `EXIT_HOST_FAILED`.
        """
        try:
            result = self._serve_launch(settings, launch_id)
            self._print_result(result)
            return _get_scheduler_exit_code(result)
        except HostError as error:
            print(f"everstep: {error}", file=sys.stderr)
            return EXIT_HOST_FAILED
        except Exception as error:
            if is_usage_error(error):
                raise
            traceback.print_exception(error)
            return EXIT_HOST_FAILED

    def _print_result(self, result: RunResult) -> None:
        if result.exit_code in (EXIT_FINISHED, EXIT_STOPPED):
            self._console.out(result.message or "The job has ended.")
        else:
            print(f"everstep: the job has failed: {result.message}", file=sys.stderr)

    def _serve_launch(self, settings: Settings, launch_id: str) -> RunResult:
        settings = replace(
            settings, run_dir=str(self._run_dir.root), address=self._address or settings.address or "auto"
        )
        launch_timeout_s = settings.once_timeout_s  # the first host may be tokenizing a corpus
        deadline = time.monotonic() + launch_timeout_s
        result = None
        while not result:
            last_result = read_run_result(self._run_dir)
            if (
                last_result
                and launch_id
                and last_result.launch == launch_id
                and _get_scheduler_exit_code(last_result) != EXIT_STOPPED
            ):
                result = last_result  # this launch ended before this host started
            elif (spec_and_secret := self._read_job_spec()) and spec_and_secret[0].launch_id == launch_id:
                result = self._serve_node(self._create_node(*spec_and_secret), launches=False)
                deadline = time.monotonic() + launch_timeout_s
            elif not self._run_dir.is_in_use():
                display = Display(self._console)
                with (
                    suppress(InUseError),
                    start_first_node(settings, self._run_dir, self._name, display, launch_id) as node,
                ):
                    result = self._serve_node(node, launches=True)
            if not result:
                self._sleep_or_time_out(deadline, "this launch has not begun")
        return result

    def _read_job_spec(self) -> tuple[JobSpec, bytes] | None:
        return read_job_spec(self._run_dir) if self._run_dir.is_in_use() else None

    def _sleep_or_time_out(self, deadline: float, problem: str) -> None:
        """Sleep for one poll interval, or raise `InputError` with `problem` if `deadline` has passed."""
        if time.monotonic() > deadline:
            raise InputError(f"{problem} in {self._run_dir.root} in time")
        time.sleep(_POLL_S)

    def _create_node(self, job_spec: JobSpec, secret: bytes) -> "NodeSupervisor":
        """Set up this process for the job in `job_spec`, and return the host's supervisor."""
        lease = read_controller_lease(self._run_dir)
        address = self._address or (get_source_address(lease.address) if lease else get_local_address("auto"))
        os.chdir(job_spec.working_directory)
        set_environment(job_spec.settings.threads, address)
        load_store(self._run_dir)
        preload_modules(job_spec.settings.process_group)
        # These import PyTorch, which must wait until the environment is set.
        from everstep.launch.health.fabric import require_rdma
        from everstep.launch.node.node_supervisor import NodeSupervisor

        require_rdma(job_spec.settings, self._console.out)
        self._console.out(f"{self._name} joins the job in {self._run_dir.root}.")
        return NodeSupervisor(job_spec, secret, self._run_dir, self._name, address, Display(self._console))

    def _serve_node(self, node: "NodeSupervisor", *, launches: bool) -> RunResult | None:
        for signal_number in STOP_SIGNALS:
            signal.signal(signal_number, lambda *_: node.handle_preemption_notice())
        result = node.serve(is_launcher=launches)
        if result and node.was_last_controller_host:
            slurm.report_result(self._run_dir, result, _get_scheduler_exit_code(result))
        return result


def _get_scheduler_exit_code(result: RunResult) -> int:
    """Report `everstep stop` as `EXIT_FINISHED`, because a scheduler restarts a job after `EXIT_STOPPED`."""
    if result.exit_code == EXIT_STOPPED and result.stopped_by == "a user":
        return EXIT_FINISHED
    return result.exit_code
