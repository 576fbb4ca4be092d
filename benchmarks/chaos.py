"""Goodput under repeated kills versus tuned torchft, the goodput accounting and the planner."""

import argparse
import json
import os
import random
import signal
import tempfile
import time
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import systems
from commit_log import WARM_UP_STEP_COUNT, CommitLog, follow_commits
from report import (
    Target,
    format_duration_and_target,
    format_quantity,
    format_target,
    print_table,
    print_targets,
)
from workload import MICRO_BATCHES_PER_REPLICA, REPLICAS

from everstep.configs.loader import load_plan
from everstep.goodput.accounting import GoodputTracker
from everstep.goodput.events import read_events
from everstep.launch.commands.plan import simulate_plan
from everstep.launch.planner.simulation import compute_goodput

FULL_BATCH = REPLICAS * MICRO_BATCHES_PER_REPLICA
NO_HARDWARE = [f"failures.mix.{kind}=0" for kind in ("gpu", "host", "network", "corruption", "rack", "job")]


class KillRunResult(NamedTuple):
    seconds: float
    lost_s: float
    kills: int


def compute_lost_s(commit_log: CommitLog, start: int, processes: int) -> float:
    """From that commit on versus the step time between recoveries, so that a drift in speed is no loss."""
    commits = commit_log.steps[start:]
    has_all = [commit_log.process_counts[commit.step] >= processes for commit in commits]
    step_s = mean(
        commits[index].time - commits[index - 1].time
        for index in range(WARM_UP_STEP_COUNT, len(commits))
        if all(has_all[index - WARM_UP_STEP_COUNT : index + 1])
    )
    trained = sum(commit.micro_batches for commit in commits[1:]) / FULL_BATCH
    return commits[-1].time - commits[0].time - trained * step_s


def run_with_kills(
    system: systems.System, seconds: float, every_s: float, keep: Path | None = None
) -> KillRunResult:
    with follow_commits(system, "small") as commit_log:
        generator, start, started, kills = random.Random(0), len(commit_log.steps) - 1, time.monotonic(), 0
        while (due := started + kills * every_s + generator.uniform(0, 1)) < started + seconds - 1:
            commit_log.wait_until(lambda: time.monotonic() >= due)
            os.kill(generator.choice(commit_log.get_working_pids()), signal.SIGKILL)
            kills += 1
        commit_log.wait_until(lambda: time.monotonic() >= started + seconds)
        commit_log.wait_for_steady_state()
        if keep:
            keep.mkdir()
            (keep / "events.jsonl").write_bytes((commit_log.directory / "run/events.jsonl").read_bytes())
    took_s = commit_log.steps[-1].time - commit_log.steps[start].time
    return KillRunResult(took_s, compute_lost_s(commit_log, start, commit_log.process_count), kills)


def get_accounted_loss_s(directory: Path) -> float:
    tracker = GoodputTracker()
    for event in read_events(directory / "events.jsonl"):
        tracker.add(event)
    return tracker.lost_to_faults_s


def predict_goodput(directory: Path, every_s: float) -> float:
    job = [
        "platform=laptop",
        f"replicas={REPLICAS}",
        "spare_replicas=1",
        f"micro_batches={MICRO_BATCHES_PER_REPLICA}",
    ]
    model, trials = simulate_plan(
        load_plan([*job, *NO_HARDWARE, f"from_run={directory}", f"failures.every_s={every_s}", "days=0.1"])
    )
    return mean(compute_goodput(model, trial) for trial in trials)


def write_long_log(source: Path, directory: Path, steps: int) -> None:
    """A real run's events from its first step to its last, over and over."""
    events = read_events(source / "events.jsonl")
    first, *_, last = (index for index, event in enumerate(events) if event["kind"] == "step")
    span_s, span_steps = (events[last][name] - events[first][name] for name in ("time", "step"))
    directory.mkdir()
    with (directory / "events.jsonl").open("w") as log:
        log.writelines(json.dumps(event) + "\n" for event in events[: first + 1])
        for repetition in range(-(-steps // span_steps)):
            for event in events[first + 1 : last + 1]:
                moved = {
                    "time": event["time"] + repetition * span_s,
                    "step": event.get("step", 0) + repetition * span_steps,
                }
                log.write(json.dumps(event | moved) + "\n")


def format_agreement(name: str, one: float, other: float) -> list[str]:
    return [
        name,
        f"{one:.2%} and {other:.2%}",
        format_target("within 2 points", is_met=abs(one - other) <= 0.02),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=300)
    seconds = parser.parse_args().seconds
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        everstep_result = run_with_kills(systems.EVERSTEP_SPARE, seconds, 15, directory / "rare")
        peer_result = run_with_kills(systems.TORCHFT_SPARE, seconds, 15)
        often = run_with_kills(systems.EVERSTEP_SPARE, seconds / 4, 3, directory / "often")
        write_long_log(directory / "rare", directory / "long", 10**6)
        prediction = predict_goodput(directory / "rare", often.seconds / often.kills)
        attributed_s = {log: get_accounted_loss_s(directory / log) for log in ("rare", "often")}
        kept, often_kept = (
            1 - everstep_result.lost_s / everstep_result.seconds,
            1 - often.lost_s / often.seconds,
        )
        rows = [
            [
                f"Throughput kept under {everstep_result.kills} kills",
                f"{kept:.2%}",
                format_target("98%", is_met=kept >= 0.98),
            ],
            [
                f"The same for tuned torchft, under {peer_result.kills}",
                f"{1 - peer_result.lost_s / peer_result.seconds:.2%}",
                "",
            ],
            format_agreement(
                "Lost at a kill every 15 s: measured, and attributed to faults",
                1 - kept,
                attributed_s["rare"] / everstep_result.seconds,
            ),
            format_agreement(
                "The same at a kill every 3 s", 1 - often_kept, attributed_s["often"] / often.seconds
            ),
            format_agreement(
                "Goodput at a kill every 3 s: measured, and as planned from the first run",
                often_kept,
                prediction,
            ),
            [
                "`everstep plan gpus=1000000`",
                *format_duration_and_target(systems.time_command("plan", "gpus=1000000"), 30),
            ],
            [
                "`everstep report` on a million steps",
                *format_duration_and_target(systems.time_command("report", directory / "long"), 10),
            ],
        ]
        page_mb = (directory / "long/report.html").stat().st_size / 1e6
    print_table(
        "Goodput",
        ["Measure", "Result", "Target"],
        [
            *rows,
            [
                "That report's size",
                format_quantity(page_mb, "MB"),
                format_target("5 MB", is_met=page_mb <= 5),
            ],
        ],
    )
    name = "Time lost to a kill every 15 s versus tuned torchft, each with a spare"
    print_targets(
        "Repeated kills",
        [Target(name, max(everstep_result.lost_s, attributed_s["rare"]), peer_result.lost_s, 0.2)],
    )


if __name__ == "__main__":
    main()
