"""Exports a run's state and goodput as Prometheus metrics."""

import threading
import time
from collections.abc import Callable, Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from everstep.goodput.accounting import FAILURE_EXIT_CODES, GoodputTracker
from everstep.goodput.events import Event

_GAUGE_DESCRIPTIONS = {
    "last_commit_timestamp_seconds": "When the last step was committed.",
    "last_checkpoint_timestamp_seconds": "When the last checkpoint became durable.",
    "last_checkpoint_step": "The step of the last durable checkpoint.",
    "launch_timestamp_seconds": "When the job was last launched.",
    "step": "The last step that was committed.",
    "replicas_working": "Replicas that hold a lane.",
    "spares_ready": "Replicas that are current, and hold no lane.",
    "running": "1 while a job holds the run directory.",
    "failed": "1 if the last launch failed or was killed.",
    "goodput_ratio": "Useful work, over the time since the first launch.",
    "gpu_goodput_ratio": "The same by GPU-hours, spares included.",
}


class MetricsCollector(Collector):
    """A Prometheus collector that is updated from a run's events."""

    def __init__(self, is_running: Callable[[], bool], causes: tuple[str, ...]) -> None:
        """The ejection counters of `causes` start at 0, so that Prometheus sees their first increase."""
        self._is_running = is_running
        self._causes = causes
        self._tracker = GoodputTracker()
        self._lock = threading.Lock()
        self._values = dict.fromkeys(_GAUGE_DESCRIPTIONS, 0.0)
        self._has_ended_cleanly = True

    def add(self, event: Event) -> None:
        with self._lock:
            self._tracker.add(event)
            match event:
                case {"kind": "step", "time": event_time, "step": step, "working": working, "spares": spares}:
                    self._values.update(
                        last_commit_timestamp_seconds=event_time,
                        step=step,
                        replicas_working=working,
                        spares_ready=spares,
                    )
                case {"kind": "saved", "time": event_time, "step": step}:
                    self._values.update(
                        last_checkpoint_timestamp_seconds=event_time, last_checkpoint_step=step
                    )
                case {"kind": "launched" | "restarting" as kind, "time": event_time}:
                    self._has_ended_cleanly = False
                    self._values.update(replicas_working=0, spares_ready=0)
                    if kind == "launched":
                        self._values["launch_timestamp_seconds"] = event_time
                case {"kind": "ended", "exit_code": exit_code}:
                    self._has_ended_cleanly = exit_code not in FAILURE_EXIT_CODES

    def collect(self) -> Iterator[Metric]:
        is_running = self._is_running()
        with self._lock:
            tracker = self._tracker
            values = dict(self._values)
            wall_s = tracker.wall_s
            if is_running:  # a stuck job logs no events, but its goodput must still decrease
                wall_s = max(wall_s, time.time() - tracker.began_at - tracker.baseline_step_s)
            held_gpu_s = tracker.allocated_gpu_s + tracker.gpus * (wall_s - tracker.wall_s)
            values.update(running=is_running, failed=not (is_running or self._has_ended_cleanly))
            values.update(
                goodput_ratio=tracker.seconds["useful"] / (wall_s or 1),
                gpu_goodput_ratio=tracker.useful_gpu_s / (held_gpu_s or 1),
            )
            if not is_running:
                values.update(replicas_working=0, spares_ready=0)
            ejections = dict.fromkeys(self._causes, 0) | tracker.ejections
            seconds = dict(tracker.seconds)
        for name, value in values.items():
            yield GaugeMetricFamily(f"everstep_{name}", _GAUGE_DESCRIPTIONS[name], float(value))
        counter = CounterMetricFamily("everstep_ejections", "Replicas ejected, by cause.", labels=["cause"])
        gauge = GaugeMetricFamily("everstep_time_seconds", "Where the run's time went.", labels=["class"])
        for family, by_label in ((counter, ejections), (gauge, seconds)):
            for label, value in by_label.items():
                family.add_metric([label], value)
            yield family
