"""Displays a running job: its progress, a line for each incident, and the leader's output."""

import math
import time
from collections import deque
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.text import Text

from everstep.goodput.events import Event
from everstep.launch.output.event_messages import describe_incident

_PLAIN_LINE_EVERY_S = 5.0
_RATE_WINDOW_STEPS = 50


class Display:
    """Shows progress as a live bar on a terminal, and otherwise as a plain line every few seconds."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._commit_times: deque[float] = deque(maxlen=_RATE_WINDOW_STEPS)
        self._status = ""
        self._printed_status = ""
        self._printed_at = -math.inf
        self._progress = Progress(
            BarColumn(bar_width=None),
            TextColumn("{task.description}", markup=False),
            console=console,
            auto_refresh=False,  # a thread would make the launcher unsafe to fork
            redirect_stdout=False,
            redirect_stderr=False,
            transient=True,
            disable=not console.is_terminal,
        )
        self._task = self._progress.add_task("starting", total=None)

    def __enter__(self) -> "Display":
        self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._progress.stop()
        self._print_status()

    def print_line(self, line: str) -> None:
        self._console.print(Text(line), soft_wrap=True)

    def show_event(self, event: Event) -> None:
        if line := describe_incident(event):
            self.print_line(line)
            if event["kind"] == "restored":
                self._commit_times.clear()
        elif event["kind"] == "step":
            if (held_out_loss := event["metrics"].get("held_out_loss")) is not None:
                self.print_line(f"step {event['step']}: held-out loss {held_out_loss:.4g}")
            self._status = self._describe_step(event)
            self._progress.update(
                self._task, description=self._status, completed=event["step"], total=event["total"]
            )
            if not self._console.is_terminal and time.monotonic() - self._printed_at > _PLAIN_LINE_EVERY_S:
                self._print_status()

    def refresh(self) -> None:
        self._progress.refresh()

    def _print_status(self) -> None:
        if self._status != self._printed_status:
            self.print_line(self._status)
            self._printed_status, self._printed_at = self._status, time.monotonic()

    def _describe_step(self, event: Event) -> str:
        self._commit_times.append(event["time"])
        loss = math.nan if event["loss"] is None else event["loss"]
        spares = f"+{event['spares']}" if event["spares"] else ""
        parts = [
            f"step {event['step']}/{event['total']}",
            f"loss {loss:.4g}",
            f"replicas {event['working']}{spares}",
        ]
        window_s = self._commit_times[-1] - self._commit_times[0]
        if window_s > 0:
            step_s = window_s / (len(self._commit_times) - 1)
            amount, unit = (event["weight"], "tokens") if event["weight"] else (event["samples"], "samples")
            remaining = timedelta(seconds=round(step_s * (event["total"] - event["step"])))
            parts += [f"{amount / step_s:,.0f} {unit}/s", f"{remaining} left"]
        return "  ".join(parts)
