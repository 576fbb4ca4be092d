"""Following the commits of a running system."""

import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from systems import System
from workload import WORKLOADS

from everstep.goodput.events import LineFollower

WARM_UP_STEP_COUNT = 4  # after a start or a rejoin, until the step time counts as normal
TIMEOUT_S = 300


class Commit(NamedTuple):
    time: float
    pid: int
    step: int
    micro_batches: int
    working: int
    peak_bytes: int


class CommitLog:
    """Follows the log of a running system."""

    def __init__(self, system: System, directory: Path, workload: str) -> None:
        self._system, self.directory = system, directory
        self.process_count = WORKLOADS[workload].processes + system.spare_count
        self._lines = LineFollower(directory / "commits.log")
        self.commits: list[Commit] = []
        self.steps: list[Commit] = []  # the first commit of each step; a redone step is no progress
        self.latest: dict[int, Commit] = {}  # by process
        self.process_counts: Counter[int] = Counter()

    def wait_until(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + TIMEOUT_S
        while not condition():
            if time.monotonic() > deadline:
                raise TimeoutError(
                    f"{self._system.name} is stuck:\n{(self.directory / 'out.log').read_text()[-3000:]}"
                )
            time.sleep(0.1)
            for line in self._lines.read():
                when, *numbers = line.split()
                commit = Commit(float(when), *map(int, numbers))
                self.latest[commit.pid] = commit
                self.commits.append(commit)
                self.process_counts[commit.step] += 1
                if not self.steps or commit.step > self.steps[-1].step:
                    self.steps.append(commit)

    def wait_for_steps(self, steps: int) -> None:
        target_ratio = len(self.steps) + steps
        self.wait_until(lambda: len(self.steps) >= target_ratio)

    def wait_for_steady_state(self, steps: int = WARM_UP_STEP_COUNT) -> None:
        """Wait until all processes, a restarted one too, have applied a new step, and a little longer."""
        seen = len(self.steps) + 1
        self.wait_until(
            lambda: any(self.process_counts[c.step] >= self.process_count for c in self.steps[seen:])
        )
        self.wait_for_steps(steps)

    def get_working_pids(self) -> list[int]:
        """The process ids of those that hold a share now."""
        return sorted(c.pid for c in self.latest.values() if c.working and c.step >= self.steps[-1].step - 1)

    def measure_step_times(self, steps: int) -> list[float]:
        start = len(self.steps)
        self.wait_for_steps(steps + 1)
        return [after.time - before.time for before, after in pairwise(self.steps[start:])]


@contextmanager
def follow_commits(
    system: System, workload: str, warm_up_step_count: int = WARM_UP_STEP_COUNT
) -> Iterator[CommitLog]:
    with tempfile.TemporaryDirectory() as directory, system.run(workload, Path(directory)):
        commit_log = CommitLog(system, Path(directory), workload)
        commit_log.wait_for_steady_state(warm_up_step_count)
        yield commit_log
