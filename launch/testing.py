"""The public API for testing a training script under scripted faults."""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import msgspec

from everstep.configs.loader import convert_settings
from everstep.goodput.events import Event, EventFollower
from everstep.launch.run_state.run_dir import RunDir
from everstep.recovery.assignment import Fault

__all__ = ["Fault", "Result", "run_script"]


class Result:
    """The outcome of one `everstep run`, as `run_script` returns it.

    The arguments other than `faults` become attributes of the same name.

    Args:
        exit_code: The command's exit code. It is 0 if training finished.
        output: The command's stdout and stderr, interleaved.
        events: The events of this launch, as dicts, oldest first.
        faults: The faults that the launch was given.

    Attributes:
        digest: The digest of the final training state, or `None` if training did not finish. Two runs
            with the same digest ended with bitwise identical state.

    Raises:
        AssertionError: If `events` shows that one of `faults` never fired.
    """

    def __init__(
        self, exit_code: int, output: str, events: list[Event], faults: Sequence[Fault] = ()
    ) -> None:
        self.exit_code = exit_code
        self.output = output
        self.events = events
        finished_events = self.events_of("finished")
        self.digest: str | None = finished_events[-1]["digest"] if finished_events else None
        fired_ids = {event["id"] for event in self.events_of("injected")}
        unfired = [fault for index, fault in enumerate(faults) if str(index) not in fired_ids]
        if unfired:
            needs_audit = any(fault.kind == "corrupt" for fault in unfired)
            hint = " (`corrupt` waits for an audit: try audit.peer_every=1)" if needs_audit else ""
            raise AssertionError(
                f"{unfired} never fired{hint}. The run ended with exit code {exit_code}:\n{output}"
            )

    def events_of(self, kind: str) -> list[Event]:
        """Return this launch's events of one kind, oldest first.

        Args:
            kind: The value of the events' `kind` field, such as `"ejected"`.
        """
        return [event for event in self.events if event["kind"] == kind]

    def __repr__(self) -> str:
        return f"Result(exit_code={self.exit_code}, digest={self.digest}, output={self.output[-2000:]!r})"


def format_faults_setting(faults: Sequence[Fault]) -> str:
    """Validate `faults`, and return them as a `chaos.faults=[...]` override."""
    validated = convert_settings(msgspec.to_builtins(faults), list[Fault], "faults")
    entries = []
    for fields in msgspec.to_builtins(validated):
        pairs = (f"{name}:{'null' if value is None else value}" for name, value in fields.items())
        entries.append("{" + ",".join(pairs) + "}")
    return f"chaos.faults=[{','.join(entries)}]"


def run_script(
    script: str | os.PathLike[str],
    run_dir: str | os.PathLike[str],
    *,
    faults: Sequence[Fault] = (),
    settings: Sequence[str] = (),
    args: Sequence[str] = (),
    timeout_s: float = 600,
) -> Result:
    """Run `script` with `everstep run`, in real processes, and wait until the job ends.

    A job that fails does not raise, so check `Result.exit_code`.

    Args:
        script: The path of the training script.
        run_dir: The run directory. If it holds an earlier run, that run is resumed.
        faults: The faults to inject. Each fires once.
        settings: Overrides for `everstep run`, such as `["replicas=3"]`.
        args: The script's own command-line arguments.
        timeout_s: The time limit for the job, in seconds.

    Returns:
        The exit code, output, events and final digest of this launch.

    Raises:
        AssertionError: If one of `faults` never fired.
        InputError: If a field of one of `faults` has an invalid value.
        TypeError: If `settings` or `args` is a single string.
        subprocess.TimeoutExpired: If the job runs for longer than `timeout_s`. The job is killed first.
    """
    if isinstance(settings, str) or isinstance(args, str):
        raise TypeError('settings and args must be lists of strings, such as ["replicas=3"]')
    directory = Path(run_dir).absolute()
    follower = EventFollower(RunDir(directory).events, from_end=True)
    arguments = [
        f"script={os.fspath(script)}",
        f"run_dir={directory}",
        *settings,
        format_faults_setting(faults),
        "--",
        *args,
    ]
    process = subprocess.run(
        [sys.executable, "-P", "-m", "everstep.launch", "run", *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=timeout_s,
    )
    return Result(process.returncode, process.stdout, list(follower.read()), faults)
