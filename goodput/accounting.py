"""Attributes each second of a run to one time class. `docs/goodput.md` defines the classes."""

from collections import Counter, deque
from dataclasses import dataclass, field

from everstep.goodput.events import Event

FAULT_CLASSES = ("detection", "rerun", "short-handed", "rejoin", "restore", "redone steps")
CLASSES = ("useful", "start-up", *FAULT_CLASSES, "checkpoint stall", "evaluation", "down")
FAILURE_EXIT_CODES = (1, 2)
_BASELINE_STEP_COUNT = 100
_PLANNED_CAUSES = {"drain", "stop", "resume"}


@dataclass
class Incident:
    """The faults and interruptions between two commits, and the time lost until the next incident."""

    time: float
    step: int
    causes: list[str] = field(default_factory=list)
    summaries: list[str] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)  # by class

    @property
    def is_interruption(self) -> bool:
        return not _PLANNED_CAUSES.issuperset(self.causes)


class GoodputTracker:
    """Consumes a run's events in order, and accumulates the seconds spent in each time class.

    The time between two commits is attributed when the second one is logged: `_begin_interval` makes it
    available, and calls to `_attribute` divide it among the classes.
    """

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(CLASSES, 0.0)
        self.incidents: list[Incident] = []
        self.ejections = Counter[str]()  # by cause
        self.restarts_s: list[float] = []  # from each replica's placement to its rejoin
        self.began_at = 0.0
        self.attributed_until = 0.0  # the end of the time that has been attributed
        self.step = 0
        self.gpus = 0
        self.allocated_gpu_s = 0.0
        self.useful_gpu_s = 0.0
        self._last_event_at = 0.0
        self._saved_at = 0.0
        self._highest_step = 0
        self._working_gpus = 0
        self._is_launched = False
        # The events of a launch of a finished run, which counts only once it commits a step.
        self._pending_launch_events: list[Event] = []
        self._begin_launch()

    @property
    def wall_s(self) -> float:
        return self.attributed_until - self.began_at

    @property
    def goodput(self) -> float:
        return self.seconds["useful"] / (self.wall_s or 1)

    @property
    def gpu_goodput(self) -> float:
        return self.useful_gpu_s / (self.allocated_gpu_s or 1)

    @property
    def interruption_count(self) -> int:
        return sum(incident.is_interruption for incident in self.incidents)

    @property
    def lost_to_faults_s(self) -> float:
        return sum(sum(incident.seconds.values()) for incident in self.incidents if incident.is_interruption)

    @property
    def baseline_step_s(self) -> float:
        """The mean duration of recent steps that no fault or recovery affected, or 0 if there are none."""
        return self._baseline_sum_s / len(self._baseline_durations_s) if self._baseline_durations_s else 0.0

    def add(self, event: Event) -> None:
        if event["kind"] == "launched" and self._has_finished and not self._is_launched:
            self._pending_launch_events = [event]
        elif not self._pending_launch_events:
            self._process_event(event)
        elif event["kind"] != "step":
            self._pending_launch_events.append(event)
        else:
            for pending_event in (*self._pending_launch_events, event):
                self._process_event(pending_event)
            self._pending_launch_events = []

    def _process_event(self, event: Event) -> None:
        kind = event["kind"]
        time = event["time"]
        if kind == "launched":
            self._on_launch(event)
        elif not self._is_launched:
            return
        elif kind == "step":
            self._on_step(event)
        else:
            self._on_other_event(event)
        self._last_event_at = max(self._last_event_at, time)

    def close(self, *, running_at: float | None = None) -> None:
        """Attribute the remaining time of a log that has no `ended` event.

        Pass the current time as `running_at` if the job is still running. Otherwise it counts as killed.
        """
        if not self._is_launched:
            return
        if running_at is None:
            self._record_incident(self.attributed_until, "killed", "the job ended without logging an exit")
        self._begin_interval(max(self._last_event_at, running_at or 0.0))
        self._attribute("useful", self.baseline_step_s if running_at and not self._phase else 0.0)
        self._attribute(self._phase or ("detection" if running_at and not self._paused_at else "down"))

    def _begin_launch(self) -> None:
        self._phase: str | None = "start-up"  # the time class that applies until the next commit, if any
        self._baseline_durations_s: deque[float] = deque()  # reset, because a launch may change settings
        self._baseline_sum_s = 0.0
        self._degraded_excess_s = 0.0  # the last degraded step's duration minus the baseline
        self._unattributed_s = 0.0
        self._pending_seconds: dict[str, float] = {}  # time since the last commit whose class is known
        self._fault_times: list[float] = []  # of detected faults that no step's time includes yet
        self._placement_times: dict[int, float] = {}  # by replica, for those that are still starting
        self._working_count = 0
        self._max_working_count = 0
        self._paused_at: float | None = None
        self._has_finished = False

    def _on_launch(self, event: Event) -> None:
        if not self.began_at:
            self.began_at = self.attributed_until = event["time"]
        elif self._is_launched:
            self.close()
        elif self._has_finished:
            self._record_incident(self.attributed_until, "resume", "the job was launched again")
        self.gpus = 0  # no GPU is allocated between launches
        self._begin_interval(event["time"])
        self._attribute("down")
        self._begin_launch()
        self._is_launched = True
        self.gpus = event["gpus"]
        self._working_gpus = event["working_gpus"]

    def _on_other_event(self, event: Event) -> None:
        time = event["time"]
        match event:
            case {"kind": "ejected", "replica": replica, "cause": cause, "summary": summary}:
                self.ejections[cause] += 1
                self._placement_times.pop(replica, None)
                self._on_fault(time, cause, f"replica {replica}: {summary}")
            case {"kind": "controller_moved"} | {"kind": "service_restarted", "service": "controller"}:
                self._on_fault(time, "controller", "the controller was lost")
            case {"kind": "stuck"}:
                self._on_fault(time, "stuck", "all replicas were waiting for each other")
            case {"kind": "drained", "replica": replica}:
                self._placement_times.pop(replica, None)
                self._record_incident(time, "drain", f"replica {replica} was drained")
            case {"kind": "placed", "replica": replica}:
                self._placement_times[replica] = time
            case {"kind": "started"}:
                self._placement_times.clear()
            case {"kind": "rejoined", "replica": replica} if replica in self._placement_times:
                self.restarts_s.append(time - self._placement_times.pop(replica))
            case {"kind": "snapshot", "blocked_s": seconds}:
                self._add_pending_time("checkpoint stall", seconds)
            case {"kind": "restored", "seconds": seconds}:
                self._pending_seconds["restore"] = max(self._pending_seconds.get("restore", 0.0), seconds)
            case {"kind": "saved"}:
                self._saved_at = time
            case {"kind": "paused"}:
                self._paused_at = time
            case {"kind": "unpaused"} if self._paused_at:
                # The step in progress at the pause still runs to its commit.
                self._add_pending_time(
                    "down", time - max(self._paused_at, self.attributed_until) - self.baseline_step_s
                )
                self._paused_at = None
            case {"kind": "finished"}:
                self._has_finished = True
            case {"kind": "restarting"}:
                self._begin_interval(time)
                self._attribute(self._phase or "redone steps", self.baseline_step_s)
                self._attribute(self._phase or "detection")
                self._phase = self._phase or "restore"
                self._fault_times = []
            case {"kind": "ended", "exit_code": exit_code, "message": message}:
                self._on_end(time, exit_code, message)

    def _on_fault(self, time: float, cause: str, summary: str) -> None:
        self._fault_times.append(time)
        self._record_incident(time, cause, summary)

    def _record_incident(self, time: float, cause: str, summary: str) -> None:
        if not self.incidents or self.incidents[-1].time < self.attributed_until:
            self.incidents.append(Incident(time, self.step + 1))
        self.incidents[-1].causes.append(cause)
        self.incidents[-1].summaries.append(summary)

    def _on_step(self, event: Event) -> None:
        time = event["time"]
        working_count = event["working"]
        baseline_s = self.baseline_step_s
        self.step = event["step"]
        work_class = "useful" if self.step > self._highest_step else "redone steps"
        self._highest_step = max(self._highest_step, self.step)
        was_degraded = self._working_count < self._max_working_count
        self._begin_interval(time)
        # A step is logged after its loop body, so a fault logged before it may follow its commit.
        has_fault = bool(self._fault_times) and self._fault_times[0] <= time
        if self._phase:
            self._attribute(work_class, baseline_s)
            self._attribute(self._phase)
        elif has_fault:
            self._attribute(work_class, baseline_s)
            self._attribute(
                "detection", self._fault_times[0] - (self.attributed_until - self._unattributed_s)
            )
            self._attribute("rerun")
        elif was_degraded and working_count <= self._working_count:
            self._degraded_excess_s = self._attribute_excess("short-handed", work_class)
        elif was_degraded or self._placement_times:
            if was_degraded:
                self._attribute(
                    "short-handed", min(self._degraded_excess_s, self._unattributed_s - baseline_s)
                )
            self._attribute_excess("rejoin", work_class)
        else:
            self._baseline_durations_s.append(self._unattributed_s)
            self._baseline_sum_s += self._unattributed_s
            if len(self._baseline_durations_s) > _BASELINE_STEP_COUNT:
                self._baseline_sum_s -= self._baseline_durations_s.popleft()
            self._attribute(work_class)
        if has_fault:
            self._fault_times = [fault_time for fault_time in self._fault_times if fault_time > time]
        self._phase = None
        self._working_count = working_count
        self._max_working_count = max(working_count, self._max_working_count)
        if once_s := event.get("once_s"):
            self._add_pending_time("evaluation", once_s)

    def _on_end(self, time: float, exit_code: int, message: str) -> None:
        if exit_code in FAILURE_EXIT_CODES:
            self._record_incident(self.attributed_until, "failed", message.partition("\n")[0])
        elif exit_code and not self._paused_at:
            self._record_incident(self.attributed_until, "stop", "the job received a stop request")
        self._begin_interval(time)
        if not self._phase and not self._paused_at:
            self._attribute(
                "checkpoint stall", self._saved_at - (self.attributed_until - self._unattributed_s)
            )
        self._attribute(self._phase or ("evaluation" if self._has_finished else "down"))
        self._is_launched = False

    def _add_pending_time(self, time_class: str, seconds: float) -> None:
        self._pending_seconds[time_class] = self._pending_seconds.get(time_class, 0.0) + max(seconds, 0.0)

    def _begin_interval(self, time: float) -> None:
        """Start attributing the time up to `time`, which may be in the past if hosts' clocks differ."""
        self._unattributed_s = max(time - self.attributed_until, 0.0)
        self.attributed_until = max(time, self.attributed_until)
        self.allocated_gpu_s += self.gpus * self._unattributed_s
        while self._pending_seconds:
            self._attribute(*self._pending_seconds.popitem())

    def _attribute(self, time_class: str, seconds: float | None = None) -> None:
        """Attribute at most `seconds` of the unattributed time to `time_class`, or all of it for `None`."""
        self._add_time(
            time_class,
            self._unattributed_s if seconds is None else min(max(seconds, 0.0), self._unattributed_s),
        )

    def _attribute_excess(self, time_class: str, work_class: str) -> float:
        """Attribute a step's time above the baseline to `time_class`, and the rest to `work_class`.

        Return the excess. It is negative for a fast step, which offsets earlier slow ones, so that timing
        noise does not accumulate as lost time.
        """
        attributed_s = self.incidents[-1].seconds.get(time_class, 0.0) if self.incidents else 0.0
        # With no baseline yet, assume that step time is inversely proportional to the working replicas.
        baseline_s = self.baseline_step_s or self._unattributed_s * self._working_count / max(
            self._max_working_count, 1
        )
        excess_s = max(self._unattributed_s - baseline_s, -attributed_s)
        self._add_time(time_class, excess_s)
        self._attribute(work_class)
        return excess_s

    def _add_time(self, time_class: str, seconds: float) -> None:
        self.seconds[time_class] += seconds
        self._unattributed_s -= seconds
        if time_class == "useful":
            self.useful_gpu_s += self._working_gpus * seconds
        elif (
            seconds and self.incidents and (time_class in FAULT_CLASSES or time_class in ("down", "start-up"))
        ):
            costs = self.incidents[-1].seconds
            costs[time_class] = costs.get(time_class, 0.0) + seconds
