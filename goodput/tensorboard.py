"""Writes a run's losses, metrics and goodput as TensorBoard scalars."""

from pathlib import Path

from tensorboard.compat.proto import event_pb2, summary_pb2
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from everstep.goodput.accounting import GoodputTracker
from everstep.goodput.events import Event

_SUFFIX = ".everstep"


class ScalarWriter:
    def __init__(self, directory: Path) -> None:
        """Delete the event files of earlier exports from `directory`, because the entire run is rewritten."""
        for path in directory.glob(f"events.out.tfevents.*{_SUFFIX}"):
            path.unlink()
        self._writer = EventFileWriter(
            str(directory), max_queue_size=1000, flush_secs=5, filename_suffix=_SUFFIX
        )
        self._tracker = GoodputTracker()

    def add(self, event: Event) -> None:
        previous_step = self._tracker.step
        self._tracker.add(event)
        if event["kind"] != "step":
            return
        event_fields = {"wall_time": event["time"], "step": event["step"]}
        if not previous_step or event["step"] <= previous_step:
            # A session start makes TensorBoard discard its data from this step on.
            start = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
            self._writer.add_event(event_pb2.Event(**event_fields, session_log=start))
        run_values = {
            "goodput": self._tracker.goodput,
            "working": event["working"],
            "spares": event["spares"],
        }
        values = {
            "loss": event["loss"],
            **event["metrics"],
            **{f"everstep/{name}": value for name, value in run_values.items()},
        }
        scalars = [{"tag": tag, "simple_value": value} for tag, value in values.items() if value is not None]
        self._writer.add_event(event_pb2.Event(**event_fields, summary=summary_pb2.Summary(value=scalars)))

    def close(self) -> None:
        self._writer.close()
