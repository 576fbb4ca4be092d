"""Renders a run's report: summary figures and SVG charts in one self-contained HTML page.

The size of the page is bounded, however long the run is.
"""

import io
from array import array
from collections import Counter
from importlib.resources import files
from pathlib import Path
from typing import Literal, NamedTuple, cast

import jinja2
import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from everstep.goodput.accounting import CLASSES, FAULT_CLASSES, GoodputTracker, Incident
from everstep.goodput.events import Event, EventFollower

State = Literal["starting", "up"]


class Span(NamedTuple):
    """A time interval in which a replica was in one state."""

    replica: int
    state: State
    start: float
    stop: float


class History:
    """The data for the charts: losses, replica states, ejections and checkpoint times."""

    def __init__(self) -> None:
        self.steps = array("q")
        self.losses = array("d")
        self.spans: list[Span] = []
        self.faults: list[tuple[float, int]] = []  # a time and a replica
        self.saves: list[float] = []
        self._open_spans: dict[int, tuple[State, float]] = {}
        self._last_event_at = 0.0

    def add(self, event: Event) -> None:
        kind = event["kind"]
        time = event["time"]
        if kind == "step":
            self._on_step(event["step"], event["loss"])
        elif kind in ("placed", "rejoined"):
            self._set_state(event["replica"], "starting" if kind == "placed" else "up", time)
        elif kind in ("ejected", "drained"):
            self._set_state(event["replica"], None, time)
            if kind == "ejected":
                self.faults.append((time, event["replica"]))
        elif kind == "started":
            for replica in list(self._open_spans):
                self._set_state(replica, "up", time)
        elif kind in ("restarting", "ended", "launched"):
            self.close(None if kind == "launched" else time)
        elif kind == "saved":
            self.saves.append(time)
        self._last_event_at = time

    def close(self, time: float | None = None) -> None:
        for replica in list(self._open_spans):
            self._set_state(replica, None, time or self._last_event_at)

    def _on_step(self, step: int, loss: float | None) -> None:
        while self.steps and self.steps[-1] >= step:  # a restore has rolled these steps back
            self.steps.pop()
            self.losses.pop()
        if loss is not None:
            self.steps.append(step)
            self.losses.append(loss)

    def _set_state(self, replica: int, state: State | None, time: float) -> None:
        if previous := self._open_spans.pop(replica, None):
            self.spans.append(Span(replica, *previous, time))
        if state:
            self._open_spans[replica] = (state, time)


GOOD_COLOR = "#4c9f70"
STARTING_COLOR = "#f2c14e"
FAULT_COLOR = "#c8383a"
OTHER_COLOR = "#8a94a6"
SAVE_COLOR = "#2f6db5"
_FIGURE_WIDTH_INCHES = 10.0
_MAX_VECTOR_SHAPE_COUNT = 2000  # a layer with more shapes is rasterized
_MAX_LOSS_POINT_COUNT = 1500
_AXIS_UNITS = ((2 * 86400, 86400, "days"), (2 * 3600, 3600, "hours"), (600, 60, "minutes"), (0, 1, "seconds"))


def create_axes(height: float) -> Axes:
    axes = Figure((_FIGURE_WIDTH_INCHES, height), layout="constrained").subplots()
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def get_figure(axes: Axes) -> Figure:
    return cast(Figure, axes.figure)


def render_svg(axes: Axes) -> str:
    text = io.StringIO()
    with rc_context({"svg.fonttype": "none"}):
        empty_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        get_figure(axes).savefig(text, format="svg", dpi=150, metadata=empty_metadata)
    return "<svg" + text.getvalue().partition("<svg")[2]


def plot_time_by_class(tracker: GoodputTracker) -> str:
    axes = create_axes(3.2)
    wall_s = tracker.wall_s or 1
    names = list(tracker.seconds)
    percentages = [100 * seconds / wall_s for seconds in tracker.seconds.values()]
    colors = [
        GOOD_COLOR if name == "useful" else FAULT_COLOR if name in FAULT_CLASSES else OTHER_COLOR
        for name in names
    ]
    axes.bar_label(axes.barh(names, percentages, color=colors), fmt="%.2f%%", padding=3)
    axes.invert_yaxis()
    axes.set(xlabel="% of wall time", xlim=(0, 108))
    return render_svg(axes)


def plot_timeline(history: History, tracker: GoodputTracker) -> str:
    unit_s, unit = next(
        (seconds, name) for min_wall_s, seconds, name in _AXIS_UNITS if tracker.wall_s >= min_wall_s
    )
    row_count = 1 + max((span.replica for span in history.spans), default=0)
    axes = create_axes(min(1.6 + 0.3 * row_count, 8))

    def to_axis_time(time: float) -> float:
        return (time - tracker.began_at) / unit_s

    for state, color in (("up", GOOD_COLOR), ("starting", STARTING_COLOR)):
        boxes = [
            [
                (to_axis_time(time), span.replica + edge)
                for time, edge in ((span.start, -0.3), (span.start, 0.3), (span.stop, 0.3), (span.stop, -0.3))
            ]
            for span in history.spans
            if span.state == state
        ]
        axes.add_collection(
            PolyCollection(
                boxes, facecolors=color, label=state, rasterized=len(boxes) > _MAX_VECTOR_SHAPE_COUNT
            )
        )
    saves = [(time, -1) for time in history.saves]
    for points, marker, color, label in (
        (history.faults, "x", FAULT_COLOR, "ejected"),
        (saves, "v", SAVE_COLOR, "checkpoint"),
    ):
        is_rasterized = len(points) > _MAX_VECTOR_SHAPE_COUNT
        axes.plot(
            [to_axis_time(time) for time, _ in points],
            [row for _, row in points],
            marker,
            color=color,
            label=label,
            rasterized=is_rasterized,
            markersize=2 if is_rasterized else 7,
            clip_on=False,
        )
    axes.set(
        xlabel=f"{unit} since the first launch",
        ylabel="replica",
        xlim=(0, tracker.wall_s / unit_s or 1),
        ylim=(row_count - 0.4, -1.5),
    )
    axes.set_yticks(
        [
            row
            for row in MaxNLocator(integer=True, min_n_ticks=1).tick_values(0, row_count)
            if 0 <= row < row_count
        ]
    )
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=4, frameon=False)
    return render_svg(axes)


def plot_loss_curve(history: History) -> str:
    """Plot the loss. Where one point averages several steps, a band shows their minimum and maximum."""
    axes = create_axes(3.2)
    steps = np.asarray(history.steps)
    losses = np.asarray(history.losses)
    if len(steps):
        starts = np.arange(0, len(steps), -(-len(steps) // _MAX_LOSS_POINT_COUNT))
        means = np.add.reduceat(losses, starts) / np.diff(starts, append=len(steps))
        extremes = np.minimum.reduceat(losses, starts), np.maximum.reduceat(losses, starts)
        axes.fill_between(steps[starts], *extremes, color=SAVE_COLOR, alpha=0.25, linewidth=0)
        axes.plot(steps[starts], means, color=SAVE_COLOR, linewidth=1, marker="." if len(steps) < 50 else "")
    axes.set(xlabel="step", ylabel="loss")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return render_svg(axes)


MAX_INCIDENT_COUNT = 1000  # only the most expensive incidents are listed
_MAX_SUMMARY_COUNT = 3
_MAX_SUMMARY_LENGTH = 200
_DURATION_UNITS = ((86400, "d"), (3600, "h"), (60, "min"))


def read_run(log: Path, *, running_at: float | None = None) -> tuple[GoodputTracker, History]:
    """Read an event log. Pass the current time as `running_at` if the job is still running."""
    tracker = GoodputTracker()
    history = History()
    for event in EventFollower(log).read():
        tracker.add(event)
        history.add(event)
    tracker.close(running_at=running_at)
    history.close(running_at)
    return tracker, history


def format_duration(seconds: float) -> str:
    size, unit = next(((size, unit) for size, unit in _DURATION_UNITS if seconds >= 2 * size), (1, "s"))
    return f"{seconds / size:.{2 if seconds < 10 else 1}f} {unit}"


def get_headlines(tracker: GoodputTracker) -> dict[str, str]:
    interruption_count = tracker.interruption_count
    interval = "none yet"
    if interruption_count:
        gpu_hours = tracker.allocated_gpu_s / 3600 / interruption_count
        rounded = float(f"{gpu_hours:.3g}")  # 3 significant digits, printed below with no exponent
        interval = f"{rounded:,.12g}"
    return {
        "Goodput by time": f"{tracker.goodput:.1%}",
        "Goodput by GPU-hours, with spares": f"{tracker.gpu_goodput:.1%}",
        "Wall time": format_duration(tracker.wall_s),
        "Last step": f"{tracker.step:,}",
        "Lost to faults": format_duration(tracker.lost_to_faults_s),
        "Interruptions": f"{interruption_count:,}",
        "GPU-hours between interruptions": interval,
    }


def render_html(title: str, tracker: GoodputTracker, history: History) -> str:
    costliest = sorted(tracker.incidents, key=lambda incident: -sum(incident.seconds.values()))[
        :MAX_INCIDENT_COUNT
    ]

    def create_row(incident: Incident) -> dict[str, object]:
        causes = [
            f"{cause} ({count})" if count > 1 else cause for cause, count in Counter(incident.causes).items()
        ]
        summaries = [text[:_MAX_SUMMARY_LENGTH] for text in incident.summaries[:_MAX_SUMMARY_COUNT]]
        if len(incident.summaries) > _MAX_SUMMARY_COUNT:
            summaries.append(f"and {len(incident.summaries) - _MAX_SUMMARY_COUNT} more")
        return {
            "after": format_duration(incident.time - tracker.began_at),
            "step": incident.step,
            "cause": ", ".join(causes),
            "summaries": summaries,
            "phases": [
                f"{name} {format_duration(incident.seconds[name])}"
                for name in CLASSES
                if name in incident.seconds
            ],
            "cost": format_duration(sum(incident.seconds.values())),
        }

    template = files("everstep.goodput").joinpath("report.html").read_text("utf-8")
    return (
        jinja2.Environment(autoescape=True, trim_blocks=True)
        .from_string(template)
        .render(
            title=title,
            headlines=get_headlines(tracker),
            time_by_class=plot_time_by_class(tracker),
            timeline=plot_timeline(history, tracker),
            loss_curve=plot_loss_curve(history),
            incidents=[
                create_row(incident) for incident in sorted(costliest, key=lambda incident: incident.time)
            ],
            unlisted=len(tracker.incidents) - len(costliest),
        )
    )
