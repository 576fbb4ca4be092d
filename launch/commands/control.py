"""`everstep stop`, `save` and `drain`: send a request to a running job and wait for its result."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from rich.console import Console

from everstep.goodput.events import Event, EventFollower, find_last_events
from everstep.launch.commands.status import read_status
from everstep.launch.output.event_messages import describe_incident
from everstep.launch.run_state import requests
from everstep.launch.run_state.run_dir import RunDir
from everstep.recovery.errors import EXIT_FINISHED, EXIT_STOPPED, CommandFailed, InputError
from everstep.recovery.protocol import Drain, Requested


def request_stop(directory: Path, timeout_s: float, console: Console) -> int:
    """Stop the job, and wait until it has released its run directory, so that it can be resumed."""
    ended = None
    for event in _request_and_follow(directory, "stop", timeout_s):
        if event["kind"] == "ended":
            ended = event
        elif event["kind"] == "saved":
            console.out(describe_incident(event))
    console.out(_describe_successful_end(RunDir(directory.expanduser()), ended))
    return 0


def request_save(directory: Path, timeout_s: float, console: Console) -> int:
    requested_step = None
    for event in _request_and_follow(directory, "save", timeout_s):
        match event:
            case {"kind": "save_requested", "step": step}:
                requested_step = step
            case {"kind": "saved" | "save_failed", "step": step} if (
                requested_step is not None and step >= requested_step
            ):
                if event["kind"] == "save_failed":
                    raise CommandFailed(str(describe_incident(event)))
                console.out(describe_incident(event))
                return 0
    raise CommandFailed("the job ended before it could save")


def request_drain(directory: Path, request: Drain, timeout_s: float, console: Console) -> int:
    """Drain a replica or a host, and wait until the affected replicas have been terminated."""
    run_dir = requests.require_running_job(directory)
    target = f"Replica {request.replica}" if request.host is None else f"Host {request.host}"
    if error := requests.send_request(run_dir, request).error:
        raise InputError(error)
    if request.undo:
        console.out(f"{target} may take part again.")
        return 0
    for _ in requests.poll_while_running(run_dir, timeout_s):
        if not (status := read_status(run_dir)).hosts:  # the job has ended, or the journal was unreadable
            continue
        running = [
            replica for host in status.hosts if request.host in (None, host.name) for replica in host.replicas
        ]
        if not running or (request.replica is not None and request.replica not in running):
            console.out(f"{target} is drained. `--undo` brings it back.")
            return 0
    console.out(_describe_successful_end(run_dir))
    return 0


def _describe_successful_end(run_dir: RunDir, ended: Event | None = None) -> str:
    """Raise `CommandFailed` if the job failed or was killed. `ended` is its event, if the caller has it."""
    events = [ended] if ended else find_last_events(run_dir.events, "launched", "ended")
    if not events or events[-1]["kind"] != "ended":
        raise CommandFailed("the job was killed before it completed the request. `everstep run` resumes it.")
    if events[-1]["exit_code"] not in (EXIT_FINISHED, EXIT_STOPPED):
        raise CommandFailed(f"the job failed: {events[-1]['message']}")
    return "The job has finished." if events[-1]["exit_code"] == EXIT_FINISHED else "The job has stopped."


def _request_and_follow(
    directory: Path, request_kind: Literal["save", "stop"], timeout_s: float
) -> Iterator[Event]:
    """Post a request, and yield the job's later events for as long as it runs."""
    run_dir = requests.require_running_job(directory)
    follower = EventFollower(run_dir.events, from_end=True)
    requests.post_request(run_dir, Requested(request_kind))
    for _ in requests.poll_while_running(run_dir, timeout_s):
        yield from follower.read()
