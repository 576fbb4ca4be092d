"""The commands `everstep report` and `everstep metrics`.

They only read the event log, so they keep working when the job's hosts are lost.
"""

import signal
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import get_args

from rich.console import Console
from rich.table import Table

from everstep.goodput.events import Event, EventFollower
from everstep.launch.events import POLL_S
from everstep.launch.run_state.run_dir import RunDir, write_atomically
from everstep.recovery.errors import InputError
from everstep.recovery.protocol import Cause


def require_output_directory(file: Path) -> None:
    """Raise `InputError` if `file` is a directory or its parent directory is missing."""
    if file.is_dir():
        raise InputError(f"can't write {file}: it is a directory")
    if not file.parent.is_dir():
        raise InputError(f"can't write {file}: its directory is missing")


def write_report(directory: Path, output: Path | None, console: Console) -> int:
    from everstep.goodput.report import (  # matplotlib is slow to import
        format_duration,
        get_headlines,
        read_run,
        render_html,
    )

    run_dir = RunDir.open_existing(directory)
    report_path = output or run_dir.root / "report.html"
    require_output_directory(report_path)
    tracker, history = read_run(run_dir.events, running_at=time.time() if run_dir.is_in_use() else None)
    if not tracker.began_at:
        raise InputError(f"{run_dir.events} has no launch in it")
    headline_table = Table.grid(padding=(0, 2))
    class_table = Table("Class", "Time", "Share", box=None, pad_edge=False)
    for name, value in get_headlines(tracker).items():
        headline_table.add_row(name, value)
    for name, seconds in tracker.seconds.items():
        class_table.add_row(name, format_duration(seconds), f"{seconds / (tracker.wall_s or 1):.2%}")
    console.print(headline_table, "", class_table, "")
    write_atomically(
        report_path, render_html(run_dir.root.resolve().name, tracker, history).encode(errors="replace")
    )
    console.out(f"wrote {report_path}")
    return 0


def export_metrics(
    directory: Path, port: int | None, listen: str, tensorboard: Path | None, console: Console
) -> int:
    """Export the run's events to Prometheus, TensorBoard or both, until the job ends.

    With `port`, keep serving until interrupted, so that an alert can detect that the job has died.
    """
    run_dir = RunDir.open_existing(directory)
    consumers: list[Callable[[Event], None]] = []
    if port is None and tensorboard is None:
        raise InputError("give --port for Prometheus, --tensorboard for TensorBoard, or both")
    # A shell starts its background jobs with SIGINT ignored.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.default_int_handler)
    with ExitStack() as stack, suppress(KeyboardInterrupt):
        if tensorboard:
            try:
                from everstep.goodput.tensorboard import ScalarWriter
            except ModuleNotFoundError:
                raise InputError("--tensorboard needs the package tensorboard") from None
            consumers.append(stack.enter_context(closing(ScalarWriter(tensorboard.expanduser()))).add)
        if port is not None:
            from prometheus_client import CollectorRegistry, start_http_server

            from everstep.goodput.prometheus import MetricsCollector

            registry = CollectorRegistry()
            metrics = MetricsCollector(run_dir.is_in_use, get_args(Cause))
            registry.register(metrics)
            consumers.append(metrics.add)
        follower = EventFollower(run_dir.events)

        def consume_new_events() -> None:
            for event in follower.read():
                for consume in consumers:
                    consume(event)

        # Read the existing events before serving, or a scrape could report an old commit as the latest.
        consume_new_events()
        if port is not None:
            server, _ = start_http_server(port, listen, registry)
            console.out(f"serving http://{listen}:{server.server_port}/metrics")
        for _ in run_dir.poll_while_in_use(POLL_S):
            consume_new_events()
        while port is not None:
            time.sleep(POLL_S)
            consume_new_events()
    return 0
