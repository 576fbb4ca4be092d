"""Displays a launch's events and, on the controller host, writes `config.yaml` and `summary.json`."""

import time
from contextlib import suppress
from functools import partial
from typing import Literal

from msgspec.structs import replace

from everstep.checkpoint.format import StorageError
from everstep.checkpoint.nfs import revalidate_path
from everstep.checkpoint.storage import Storage
from everstep.checkpoint.suspects import write_suspect_markers
from everstep.configs.loader import to_yaml
from everstep.goodput import events
from everstep.launch.output.display import Display
from everstep.launch.run_state.job_spec import JobSpec, RunResult
from everstep.launch.run_state.rollbacks import parse_rollback
from everstep.launch.run_state.run_dir import RunDir, write_atomically
from everstep.launch.run_state.summary import Summary, repair_summary, write_summary
from everstep.launch.run_state.write_retries import WriteQueue
from everstep.recovery.controller.placement import MAX_UNSPLIT_LANES
from everstep.recovery.errors import EXIT_FAILED


class RunRecorder:
    def __init__(self, job_spec: JobSpec, run_dir: RunDir, display: Display, writes: WriteQueue) -> None:
        """Read the launch's existing events without displaying them. Only later events are displayed."""
        self.summary = Summary()
        self._checkpoint_url = job_spec.resume_plan.sources.url
        self._launch = job_spec.launch_id
        self._stopped_by: Literal["a user", "a signal"] | None = None
        self._settings = job_spec.settings
        self._run_dir = run_dir
        self._display = display
        self._writes = writes
        self._event_follower = events.EventFollower(run_dir.events, offset=job_spec.log_offset)
        self._leader_log_follower = events.LineFollower(run_dir.leader_log, from_end=True)
        self._unfired_fault_ids = set(map(str, range(len(self._settings.chaos.faults))))
        self._has_trained = self._has_written_config = False
        for event in self._event_follower.read():
            self._record_event(event)

    def process_new_events(self, *, is_controller_host: bool) -> None:
        run_dir = self._run_dir
        for path in (run_dir.events, run_dir.leader_log):  # the first also covers the config and the summary
            revalidate_path(path)
        new_events = list(self._event_follower.read())
        for text in self._leader_log_follower.read():
            self._display.print_line(text.decode(errors="replace"))
        for event in new_events:
            self._record_event(event)
            self._display.show_event(event)
            if event["kind"] == "stopping" and not run_dir.is_stopping():
                self._writes.submit(run_dir.stopping, run_dir.stopping.touch)
            if is_controller_host and event["kind"] == "started" and not run_dir.config.exists():
                self._write_config()
            if is_controller_host and event["kind"] == "rolled_back":
                with suppress(StorageError):  # the run's next launch writes them too
                    write_suspect_markers(Storage(self._checkpoint_url), parse_rollback(event).trusted_steps)
        # A launch that is rejected, or that trains no step, keeps the files of the previous launch.
        if is_controller_host and self._has_trained and not self._has_written_config:
            self._has_written_config = True
            self._writes.submit(run_dir.summary, partial(run_dir.summary.unlink, missing_ok=True))
            self._write_config()
        self._display.refresh()

    def add_failure(self, message: str) -> None:
        """Record a failure in the summary only, if the event log is unwritable or belongs to another host."""
        self.summary.add({"kind": "ended", "time": time.time(), "exit_code": EXIT_FAILED, "message": message})

    def close(self, *, is_controller_host: bool) -> RunResult:
        self.process_new_events(is_controller_host=is_controller_host)
        summary = self.summary
        path = self._run_dir.summary
        if self._unfired_fault_ids and not summary.exit_code:
            self._display.print_line(f"{len(self._unfired_fault_ids)} of the scripted faults never fired.")
        if is_controller_host:
            replaces_summary = (
                self._has_written_config or not path.exists() or summary.has_finished_training()
            )
            write = partial(write_summary, summary=summary) if replaces_summary else repair_summary
            self._writes.submit(path, partial(write, self._run_dir))
        exit_code = EXIT_FAILED if summary.exit_code is None else summary.exit_code
        return RunResult(self._launch, exit_code, summary.message, self._stopped_by, self._has_trained)

    def _write_config(self) -> None:
        path = self._run_dir.config
        self._writes.submit(path, partial(write_atomically, path, to_yaml(self._settings).encode()))

    def _record_event(self, event: events.Event) -> None:
        self.summary.add(event)
        self._unfired_fault_ids.discard(event.get("id", ""))
        match event:
            case {"kind": "step"}:
                self._has_trained = True
            case {"kind": "started", "lane_groups": groups}:
                is_default = len(groups) == 1 and groups[0] <= MAX_UNSPLIT_LANES
                self._settings = replace(self._settings, lane_groups=() if is_default else tuple(groups))
            case {"kind": "stopping", "by_signal": by_signal}:
                self._stopped_by = "a signal" if by_signal else "a user"
