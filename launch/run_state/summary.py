"""Reads and writes `summary.json`, which is computed from a launch's events."""

import msgspec
from msgspec import Struct, field

from everstep.checkpoint.nfs import revalidate_path
from everstep.goodput.events import Event, EventFollower
from everstep.launch.run_state.run_dir import RunDir, write_atomically
from everstep.recovery.errors import EXIT_FINISHED, EXIT_STOPPED, InputError

FORMAT_VERSION = 1
_STATUS_BY_EXIT_CODE = {EXIT_FINISHED: "finished", EXIT_STOPPED: "stopped"}


class Summary(Struct):
    """The contents of `summary.json`. The field names are part of the stored format."""

    version: int = FORMAT_VERSION
    status: str = "running"
    exit_code: int | None = None
    message: str = ""
    steps: int = 0
    loss: float | None = None
    metrics: dict[str, float | None] = field(default_factory=dict)
    digest: str | None = None
    checkpoint: str | None = None
    restores: int = 0
    ejections: int = 0
    rejoins: int = 0
    started_at: float = 0.0
    wall_s: float = 0.0

    def add(self, event: Event) -> None:
        match event["kind"]:
            case "launched":
                self.started_at = event["time"]
            case "step":
                self.steps = event["step"]
                self.loss = event["loss"]
                self.metrics |= event["metrics"]
            case "ejected":
                self.ejections += 1
            case "rejoined":
                self.rejoins += 1
            case "restored":
                self.steps = event["step"]
                self.restores += 1
                if event["tier"] == "storage":
                    self.checkpoint = event["location"]
            case "saved":
                self.checkpoint = event["location"]
            case "finished" | "stopped":
                self.steps = event["step"]
                self.digest = event["digest"]
            case "ended" if self.exit_code is None:
                self.exit_code = event["exit_code"]
                self.message = event["message"]
                self.status = _STATUS_BY_EXIT_CODE.get(event["exit_code"], "failed")
                self.wall_s = event["time"] - self.started_at

    def has_finished_training(self) -> bool:
        """Return True if this launch finished training, and False if an earlier launch already had."""
        return self.exit_code == EXIT_FINISHED and not self.message


def read_summary(run_dir: RunDir) -> Summary | None:
    """Return the run's summary, or `None` if it has none.

    If the file is not valid JSON, as after a power failure, the summary is computed from the events.
    """
    if not revalidate_path(run_dir.summary).exists():
        return None
    return _decode_summary(run_dir) or _rebuild_summary(run_dir)


def write_summary(run_dir: RunDir, summary: Summary) -> None:
    write_atomically(run_dir.summary, msgspec.json.format(msgspec.json.encode(summary)) + b"\n")


def repair_summary(run_dir: RunDir) -> None:
    """Rewrite an existing file that is not JSON."""
    if not _decode_summary(run_dir) and (summary := _rebuild_summary(run_dir)):
        write_summary(run_dir, summary)


def _decode_summary(run_dir: RunDir) -> Summary | None:
    try:
        return msgspec.json.decode(run_dir.summary.read_bytes(), type=Summary)
    except msgspec.ValidationError as error:
        raise InputError(f"{run_dir.summary} is damaged: {error}. Delete it.") from None
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None


def _rebuild_summary(run_dir: RunDir) -> Summary | None:
    """Compute what `summary.json` should contain, by replaying the rules of `RunRecorder` on the events."""
    stored = None
    current = Summary()
    for event in EventFollower(run_dir.events).read():
        if event["kind"] == "launched":
            current = Summary()
        current.add(event)
        if event["kind"] == "step" and current.exit_code is None:
            stored = None
        elif event["kind"] == "ended" and (stored is None or current.has_finished_training()):
            stored = current
    return stored
