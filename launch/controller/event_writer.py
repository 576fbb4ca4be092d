"""Appends the controller's events exactly once and in order, across failed writes and restarts."""

from functools import partial
from pathlib import Path

from everstep.goodput.events import log_event, truncate_partial_line
from everstep.launch.run_state.write_retries import WriteErrors
from everstep.recovery.controller.actions import LogEvent


class EventWriter:
    """The lines of the log from `offset` on are a prefix of `events`. The journal stores both."""

    def __init__(self, log: Path, errors: WriteErrors, offset: int, events: list[LogEvent]) -> None:
        self.offset = offset
        self.events = events
        self._log = log
        self._errors = errors
        self._has_backlog = bool(events)

    def advance_offset(self) -> None:
        """Discard `events` if all are in the log."""
        if not self._has_backlog:
            self.offset = self._log.stat().st_size
            self.events = []

    def append(self, event: LogEvent) -> None:
        self.events.append(event)
        if not self._has_backlog:
            write = partial(self._write_event, event)
            self._has_backlog = not self._errors.try_write(self._log, write)

    def retry_backlog(self) -> None:
        if self._has_backlog:
            self._has_backlog = not self._errors.try_write(self._log, self._write_missing_events)

    def _write_missing_events(self) -> None:
        """A failed write may have stored any part of its line, so only the log shows what is missing."""
        truncate_partial_line(self._log)
        with self._log.open("rb") as file:
            file.seek(self.offset)
            written_count = file.read().count(b"\n")
        for event in self.events[written_count:]:
            self._write_event(event)

    def _write_event(self, action: LogEvent) -> None:
        log_event(self._log, action.event, action.time)
