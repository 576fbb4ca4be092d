"""The pause after a kill and the time lost to a kill: everstep versus DDP and torchft."""

import argparse
import os
import random
import signal
import time
from itertools import pairwise
from statistics import mean, median
from typing import NamedTuple

import systems
from commit_log import WARM_UP_STEP_COUNT, follow_commits
from report import Target, format_quantity, print_table, print_targets
from systems import System
from workload import REPLICAS, WORKLOADS

PAUSE_TARGETS = {"small": 0.25, "large": 0.5, "small-16": 0.25}


class Cost(NamedTuple):
    step_s: float
    pause_s: float
    lost_s: float
    back_s: float  # until the restarted replica has applied a step


def measure_kill_costs(system: System, workload: str, kills: int) -> Cost:
    """The medians over kills of a working replica, at moments spread evenly over a step."""
    generator = random.Random(0)
    windows, step_times, absences = [], [], []
    with follow_commits(system, workload) as commit_log:
        step_times += commit_log.measure_step_times(WORKLOADS[workload].sample_step_count // 2)
        for number in range(kills):
            last, step_s = commit_log.steps[-1], median(step_times)
            start = len(commit_log.steps) - 1
            time.sleep((last.time + step_s * (number + 0.5) / kills - time.monotonic()) % step_s)
            killed_at, known = time.monotonic(), set(commit_log.latest)
            os.kill(generator.choice(commit_log.get_working_pids()), signal.SIGKILL)
            commit_log.wait_for_steps(2)
            commit_log.wait_for_steady_state()
            absences.append(
                next(commit.time for commit in commit_log.commits if commit.pid not in known) - killed_at
            )
            windows.append(commit_log.steps[start:])
            step_times += commit_log.measure_step_times(WARM_UP_STEP_COUNT)
    # A window's time is a sum of steps, so it is set against their mean.
    full = WORKLOADS[workload].replicas * WORKLOADS[workload].micro_batches
    useful = [
        mean(step_times) * sum(commit.micro_batches for commit in window[1:]) / full for window in windows
    ]
    return Cost(
        step_s=median(step_times),
        pause_s=median(max(b.time - a.time for a, b in pairwise(window)) for window in windows)
        - median(step_times),
        lost_s=median(
            window[-1].time - window[0].time - s for window, s in zip(windows, useful, strict=True)
        ),
        back_s=median(absences),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(PAUSE_TARGETS))
    parser.add_argument("--kills", type=int, default=5, help="of each system")
    parser.add_argument("--tuned-only", action="store_true", help="omit the peers that no target uses")
    options, targets = parser.parse_args(), []
    for workload in options.workloads:
        compared = [systems.TORCHFT_TUNED, systems.TORCHFT_SPARE]
        # With more replicas, the slower peers take many minutes.
        if WORKLOADS[workload].replicas == REPLICAS and not options.tuned_only:
            compared = [systems.DDP_RESTARTS, systems.TORCHFT_README, *compared]
        costs = {
            s: measure_kill_costs(s, workload, options.kills)
            for s in (*compared, systems.EVERSTEP, systems.EVERSTEP_SPARE)
        }
        rows = [[system.name, *map(format_quantity, cost)] for system, cost in costs.items()]
        print_table(f"One SIGKILL: {workload}", ["System", "Step", "Pause", "Lost", "Back"], rows)
        everstep_result, tuned = costs[systems.EVERSTEP], costs[systems.TORCHFT_TUNED]
        lost_s, least_s = (
            costs[systems.EVERSTEP_SPARE].lost_s,
            min(tuned.lost_s, costs[systems.TORCHFT_SPARE].lost_s),
        )
        targets += [
            Target(
                f"The pause after a kill versus tuned torchft: {workload}",
                everstep_result.pause_s,
                tuned.pause_s,
                PAUSE_TARGETS.get(workload),
            ),
            Target(
                f"Time lost to a kill with a spare versus torchft's best: {workload}", lost_s, least_s, 0.1
            ),
            Target(
                f"Until a killed replica is back versus tuned torchft: {workload}",
                everstep_result.back_s,
                tuned.back_s,
                0.4,
            ),
        ]
    print_targets("Kills", targets)


if __name__ == "__main__":
    main()
