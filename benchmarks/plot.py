"""The README's plot: every step that each replica applies around one SIGKILL versus tuned torchft."""

import os
import signal
import time

import systems
from commit_log import follow_commits
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from report import ROOT

from everstep.goodput.report import FAULT_COLOR, GOOD_COLOR, OTHER_COLOR

BEFORE_S, AFTER_S = 1.0, 5.0
_TITLES = {
    systems.EVERSTEP_SPARE: "everstep, with a spare",
    systems.TORCHFT_SPARE: "torchft, tuned, with a spare",
}


def plot_kill(axes: Axes, system: systems.System) -> None:
    with follow_commits(system, "small") as commit_log:
        time.sleep(BEFORE_S)
        commit_log.wait_for_steps(2)
        get_working_pids = commit_log.get_working_pids()
        rows = [*get_working_pids, *(pid for pid in commit_log.latest if pid not in get_working_pids)]
        killed_at = time.monotonic()
        os.kill(rows[1], signal.SIGKILL)
        commit_log.wait_until(lambda: commit_log.steps[-1].time > killed_at + AFTER_S)
    for working, colour, label in ((1, GOOD_COLOR, "a step, as a worker"), (0, OTHER_COLOR, "as a spare")):
        commits = [commit for commit in commit_log.commits if commit.working == working]
        row_indices = [rows.index(commit.pid) if commit.pid in rows else 1 for commit in commits]
        axes.plot(
            [c.time - killed_at for c in commits], row_indices, "|", color=colour, ms=9, mew=3, label=label
        )
    axes.plot([0], [1], "x", color=FAULT_COLOR, ms=10, mew=3, label="SIGKILL")
    axes.set(
        xlim=(-BEFORE_S, AFTER_S), ylim=(len(rows) - 0.4, -0.6), yticks=range(len(rows)), ylabel="replica"
    )
    axes.set_title(_TITLES[system], loc="left", fontsize=11)
    axes.spines[["top", "right"]].set_visible(False)


if __name__ == "__main__":
    figure = Figure((9, 3.2), layout="constrained")
    for axes, system in zip(figure.subplots(2, sharex=True), _TITLES, strict=True):
        plot_kill(axes, system)
    axes.set_xlabel("seconds after the kill")
    figure.legend(*axes.get_legend_handles_labels(), loc="upper right", ncols=3, frameon=False, fontsize=9)
    path = ROOT / ("docs" if os.environ.get("RECORD") else "build") / "recovery.png"
    figure.savefig(path, dpi=110, metadata={"Software": None})
    print(f"wrote {path}")
