"""A machine's top-level process: it supervises the services and takes part in controller failover."""

import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from everstep.checkpoint.format import CheckpointError
from everstep.checkpoint.nfs import read_shared_file, revalidate_path
from everstep.checkpoint.storage import Storage
from everstep.configs.derived import get_controller_config
from everstep.goodput.event_types import Ended
from everstep.goodput.events import log_event, truncate_partial_line
from everstep.launch.agent.agent import HostContext
from everstep.launch.controller import failover
from everstep.launch.controller.failover import ControllerLease, LeaseMonitor
from everstep.launch.controller.recorder import RunRecorder
from everstep.launch.node.process_supervisor import Supervisor
from everstep.launch.node.services import run_controller_services, run_host_services
from everstep.launch.output.display import Display
from everstep.launch.run_state import requests
from everstep.launch.run_state.job_spec import JobSpec, RunResult, read_run_result
from everstep.launch.run_state.run_dir import RunDir, increment_counter
from everstep.launch.run_state.snapshot_dirs import release_snapshot_directories
from everstep.launch.run_state.write_retries import WriteErrors, WriteQueue
from everstep.recovery.errors import EXIT_FAILED, EXIT_STOPPED, CommandFailed
from everstep.recovery.protocol import Requested
from everstep.recovery.store_address import StoreAddress
from everstep.recovery.store_server import create_listener

_DISPLAY_INTERVAL_S = 0.1
_MAX_FAILED_CONTROLLER_COUNT = 3


class _ControllerRole(NamedTuple):
    """What a machine holds while it is the controller host."""

    lease: ControllerLease
    supervisor: Supervisor


class NodeSupervisor:
    """Runs one machine's part of a launch. Any machine may become the controller host."""

    def __init__(
        self,
        job_spec: JobSpec,
        secret: bytes,
        run_dir: RunDir,
        name: str,
        address: str,
        display: Display,
    ) -> None:
        self.recorder: RunRecorder | None = None  # exists once this machine has hosted the controller
        self.was_last_controller_host = False
        self._job_spec = job_spec
        self._secret = secret
        self._run_dir = run_dir
        self._name = name
        self._address = address
        self._display = display
        self._config = get_controller_config(job_spec.settings)
        self._store_address = StoreAddress(can_fail_over=self._config.can_fail_over)
        self._lease_monitor = LeaseMonitor(run_dir, self._config.hang_timeout_s)
        self._hosts: list[HostContext] = []
        self._preemption_noticed_at = 0.0
        self._controller_stack = ExitStack()
        self._controller_role: _ControllerRole | None = None
        self._writes = WriteQueue(display.print_line)
        self._controller_errors = WriteErrors()

    def request_stop(self) -> None:
        """Ask the job to stop. A signal handler calls this, so it neither blocks nor raises on a write."""
        for host in self._hosts:
            host.shared_state.host_status.stop_signaled_at = time.monotonic()
        run_dir = self._run_dir
        request = Requested("stop", by_signal=True)
        self._writes.submit(run_dir.stopping, run_dir.stopping.touch)
        self._writes.submit(run_dir.requests, partial(requests.post_request, run_dir, request))

    def handle_preemption_notice(self) -> None:
        """Record that the scheduler is about to take this host away."""
        self._preemption_noticed_at = time.monotonic()
        self._lease_monitor.delays_election = True
        for host in self._hosts:
            host.shared_state.host_status.preemption_noticed_at = self._preemption_noticed_at

    def serve(self, *, is_launcher: bool, is_aborted: Callable[[], bool] = lambda: False) -> RunResult | None:
        """Run until the job ends for this host. Returns None if another launch has taken the run directory.

        The machine with `is_launcher` publishes the job and is its first controller host.
        """
        job_spec = self._job_spec
        run_dir = self._run_dir
        if not is_launcher:
            self._writes.submit(run_dir.internal_directory, partial(failover.check_claimable, run_dir))
            if error := self._writes.drain(is_aborted):
                raise CommandFailed(error)
        with ExitStack() as stack:
            stack.enter_context(run_dir.hold_host_lock())
            stack.callback(self._clean_up_run)
            stack.enter_context(self._controller_stack)
            if is_launcher:
                self._claim_controller(0, is_failover=False)
            elif lease := failover.read_controller_lease(run_dir):
                self._store_address.set(lease.address)
            supervisor, self._hosts = stack.enter_context(
                run_host_services(job_spec, run_dir, self._name, self._address, self._store_address)
            )
            stack.callback(self._controller_stack.close)  # first, or the controller would see replicas die
            if self._preemption_noticed_at:
                self.handle_preemption_notice()
            if is_launcher and self._config.can_fail_over:
                job_spec.write(run_dir)
            stack.enter_context(self._display)
            self._print_gpu_warnings()
            return self._supervise(supervisor, is_aborted)

    def _print_gpu_warnings(self) -> None:
        settings = self._job_spec.settings
        gpus = self._hosts[0].gpus
        if gpus.are_shared:
            self._display.print_line(
                f"{gpus.requested_count} ranks share {len(gpus.names)} GPU(s), which is slow."
            )
        if settings.platform.gpus_per_host and settings.address and not gpus.names:
            self._display.print_line(f"PyTorch finds no GPU on {self._name}, so its ranks use the CPU.")

    def _supervise(self, supervisor: Supervisor, is_aborted: Callable[[], bool]) -> RunResult | None:
        """Poll the controller lease, the pending writes and the services until the job ends for this host."""
        run_dir = self._run_dir
        launch = self._job_spec.launch_id
        while True:
            time.sleep(_DISPLAY_INTERVAL_S if self.recorder else self._config.heartbeat_s)
            if self._config.can_fail_over:
                if read_shared_file(run_dir.secret) != self._secret:
                    return None
                if run_result := read_run_result(run_dir):
                    return self._finalize_run(is_aborted) if self.recorder else run_result
                self._poll_controller_lease()
                if self._can_leave():
                    self._step_down()
                    return RunResult(launch, EXIT_STOPPED, "This host has handed its work over.", "a signal")
            if error := self._writes.poll(
                self._controller_errors.get_oldest() if self._controller_role else ""
            ):
                if not self.recorder:
                    return RunResult(launch, EXIT_FAILED, error)
                return self._fail_run(error, is_aborted, should_log=bool(self._controller_role))
            reason = "interrupted by a second Ctrl-C" if is_aborted() else self._check_services(supervisor)
            if reason:
                if self._controller_role:
                    return self._fail_run(reason, is_aborted, should_log=True)
                self._writes.submit(run_dir.events, partial(self._log_failure, reason))
                if is_aborted() and self._writes.is_pending(run_dir.events):
                    raise CommandFailed(reason)
            if self.recorder:
                self.recorder.process_new_events(is_controller_host=bool(self._controller_role))
                if self._controller_role and self.recorder.summary.exit_code is not None:
                    return self._finalize_run(is_aborted)

    def _log_failure(self, message: str) -> None:
        truncate_partial_line(self._run_dir.events)
        log_event(self._run_dir.events, Ended(EXIT_FAILED, message))

    def _fail_run(self, message: str, is_aborted: Callable[[], bool], *, should_log: bool) -> RunResult:
        assert self.recorder
        if should_log:
            self._writes.submit(self._run_dir.events, partial(self._log_failure, message))
        self.recorder.process_new_events(is_controller_host=bool(self._controller_role))
        self.recorder.add_failure(message)
        return self._finalize_run(is_aborted)

    def _check_services(self, supervisor: Supervisor) -> str | None:
        """Restart failed services, and return the reason if the job cannot continue.

        With failover, a failure of this host's own services removes only this host.
        """
        reason = supervisor.restart_failed_services()
        if reason and self._config.can_fail_over:
            raise CommandFailed(reason)
        if not reason and self._controller_role:
            reason = self._controller_role.supervisor.restart_failed_services()
        if (
            reason
            and self._config.can_fail_over
            and self._count_failed_controller() < _MAX_FAILED_CONTROLLER_COUNT
        ):
            self._display.print_line(f"This host stops hosting the controller: {reason}")
            self._step_down()
            return None
        return reason

    def _count_failed_controller(self) -> int:
        """Count a controller host's failure, and return the total.

        It is not counted while the run directory is unwritable, which also prevents a successor.
        """
        with suppress(OSError):
            return increment_counter(self._run_dir.failed_controllers)
        return 0

    def _can_leave(self) -> bool:
        """Return True if this host has a preemption notice, has no replicas, and the job continues.

        It waits for `hang_timeout_s` first. If all hosts have a notice, the job has begun to stop by then,
        and this host may have to save it.
        """
        has_waited = 0 < self._preemption_noticed_at < time.monotonic() - self._config.hang_timeout_s
        return (
            has_waited
            and not self._hosts[0].shared_state.running_replicas
            and not self._run_dir.is_stopping()
        )

    def _step_down(self) -> None:
        role = self._controller_role
        self._controller_role = None
        self._controller_stack.close()
        self._writes.cancel(
            self._run_dir.config, self._run_dir.summary
        )  # the next controller host writes them
        if role and role.lease == failover.read_controller_lease(self._run_dir):
            failover.step_down(self._run_dir, role.lease)

    def _poll_controller_lease(self) -> None:
        """Follow the current controller, and try to replace it if its lease has expired."""
        if not (lease := failover.read_controller_lease(self._run_dir)):
            return
        if self._controller_role and self._controller_role.lease != lease:
            self._step_down()  # first, or this host's writer would register with the new controller
        self._store_address.set(lease.address)
        controller_reached_at = self._hosts[0].shared_state.host_status.controller_reached_at
        if self._controller_role or not self._lease_monitor.is_lease_expired(
            lease, controller_reached_at, time.monotonic()
        ):
            self._writes.cancel(self._run_dir.controller_leases)
        elif not self._writes.is_pending(self._run_dir.controller_leases):
            self._claim_controller(
                lease.number + 1, is_failover=not failover.has_stepped_down(self._run_dir, lease)
            )

    def _restart_election(self) -> None:
        """Give the controller host a full timeout to renew its lease, as its writes may have failed too."""
        failover.check_claimable(self._run_dir)
        self._lease_monitor.reset_timer()

    def _claim_controller(self, lease_number: int, *, is_failover: bool) -> None:
        """Try to acquire lease `lease_number`. If that succeeds, start the controller on this machine."""
        job_spec = self._job_spec
        run_dir = self._run_dir
        listener = create_listener(self._address)
        lease = ControllerLease(lease_number, self._name, listener.getsockname(), is_failover)
        try:
            is_elected = failover.claim_controller(run_dir, lease)
        except OSError as error:
            if not lease_number:
                raise CommandFailed(f"can't write {run_dir.controller_leases}: {error.strerror}") from None
            is_elected = False
            self._writes.submit(run_dir.controller_leases, self._restart_election)
        if not is_elected:
            listener.close()
            return
        revalidate_path(run_dir.events)  # this host may have looked it up before the launch
        self._store_address.set(lease.address)
        self._lease_monitor.delays_election = True
        self._controller_errors = WriteErrors()
        services = run_controller_services(
            job_spec, run_dir, lease, listener, self._controller_errors, self._store_address
        )
        self._controller_role = _ControllerRole(lease, self._controller_stack.enter_context(services))
        # The recorder is created after the services have started, because it reads the entire event log.
        self.recorder = self.recorder or RunRecorder(job_spec, run_dir, self._display, self._writes)
        if lease_number and job_spec.settings.checkpoint.enabled:
            with suppress(CheckpointError):  # the launcher's lock may remain, which is equally effective
                self._controller_stack.enter_context(Storage(job_spec.resume_plan.sources.url).lock())

    def _finalize_run(self, is_aborted: Callable[[], bool]) -> RunResult:
        """Finish all pending writes, and publish the run's result if this is the controller host."""
        assert self.recorder
        run_dir = self._run_dir
        summary = self.recorder.summary
        self.was_last_controller_host = bool(self._controller_role)
        self._writes.cancel(run_dir.controller_leases, run_dir.requests, run_dir.stopping)
        run_result = self.recorder.close(is_controller_host=self.was_last_controller_host)
        # Drain first: other hosts take the run result to mean that all writes have finished.
        error = self._writes.drain(is_aborted)
        if error and run_result.exit_code != EXIT_FAILED:
            summary.exit_code = EXIT_FAILED
            summary.message = error
            run_result = replace(run_result, exit_code=EXIT_FAILED, message=error)
        if self._controller_role and self._config.can_fail_over:
            self._writes.submit(run_dir.result, partial(run_result.write, run_dir))
            if self._writes.drain(is_aborted):
                # Another host may still take over, and needs the snapshots.
                self.was_last_controller_host = False
        return run_result

    def _clean_up_run(self) -> None:
        if self.was_last_controller_host and read_shared_file(self._run_dir.secret) == self._secret:
            try:
                self._run_dir.source_store.unlink(missing_ok=True)  # the user's files may hold credentials
            except OSError as error:
                self._display.print_line(
                    f"Warning: can't remove {self._run_dir.source_store}: {error.strerror}"
                )
            sources = self._job_spec.resume_plan.sources
            release_snapshot_directories(
                sources.memory, self._run_dir, Storage(sources.url), self._display.print_line
            )
