"""On a GPU: step time, the cost of deterministic kernels, snapshot stall and the pause after a kill."""

from statistics import median

import steps
import systems
import torch
from commit_log import follow_commits
from report import format_quantity, print_table
from workload import get_variant_name

from everstep.goodput.events import read_events
from recovery import measure_kill_costs

_KILLS = 3
_SECONDS = 3
_SNAPSHOT_STEPS = 10


def measure_snapshot_costs(workload: str) -> tuple[float, float]:
    """How long a snapshot blocks the loop, and what it adds to the step that its copy overlaps."""
    system = systems.create_everstep_system("everstep", f"checkpoint.memory_every_steps={_SNAPSHOT_STEPS}")
    with follow_commits(system, workload, 3 * _SNAPSHOT_STEPS) as commit_log:
        start = len(commit_log.steps)
        gaps = commit_log.measure_step_times(4 * _SNAPSHOT_STEPS)
        overlapped_gaps = [
            gap
            for gap, last in zip(gaps, commit_log.steps[start:], strict=False)
            if last.step % _SNAPSHOT_STEPS == 0
        ]
        events = read_events(commit_log.directory / "run" / "events.jsonl")
        blocked_s = median(event["blocked_s"] for event in events if event["kind"] == "snapshot")
    return blocked_s, median(overlapped_gaps) - median(gaps)


def main(on_gpu: bool = True) -> None:
    workload, sharded = (get_variant_name("120M", 1, ranks, on_gpu=on_gpu) for ranks in (1, 2))
    fastest = systems.create_everstep_system(
        "deterministic=false", "checkpoint.enabled=false", "deterministic=false"
    )
    compared = [
        (get_variant_name("40M", 8, 1, on_gpu=on_gpu), systems.DDP),
        (workload, systems.DDP),
        (sharded, systems.HSDP),
        (workload, fastest),
    ]
    steps.print_step_comparison(compared, _SECONDS, " on a GPU")
    blocked_s, added_s = measure_snapshot_costs(workload)
    figures = {"A snapshot blocks the loop": blocked_s, "A snapshot adds to a step": added_s}
    print_table(
        "Snapshots on a GPU",
        ["Measure", "everstep"],
        [[name, format_quantity(s)] for name, s in figures.items()],
    )
    rows = [
        [
            system.name,
            *map(
                format_quantity,
                measure_kill_costs(system, get_variant_name("40M", 1, 1, on_gpu=on_gpu), _KILLS),
            ),
        ]
        for system in (systems.EVERSTEP, systems.DDP_RESTARTS)
    ]
    print_table("One SIGKILL on a GPU", ["System", "Step", "Pause", "Lost", "Back"], rows)


if __name__ == "__main__":
    if torch.cuda.device_count():
        main()
    else:
        print("Skipped: there is no GPU.")
