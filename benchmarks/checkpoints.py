"""What saving and restoring cost: everstep versus `torch.distributed.checkpoint` and the bare disk."""

import argparse
import os
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import NamedTuple

import footprint
import systems
from report import Target, format_quantity, print_table, print_targets
from saving_workload import SHAPES, TIMED_SAVES, WARM_UP_SAVES
from systems import System
from workload import REPLICAS

from everstep.checkpoint.reader import list_staged_snapshots
from everstep.goodput.events import read_events

TIMEOUT_S = 900


class Cost(NamedTuple):
    """Medians over saves."""

    blocked_s: float
    added_s: float  # to the run, by one save
    period_s: float  # from one save to the next, had there been none
    durable_s: float


def wait_until(condition: Callable[[], object], directory: Path) -> None:
    deadline = time.monotonic() + TIMEOUT_S
    while not condition():
        output = (directory / "out.log").read_text()
        if time.monotonic() > deadline or "Traceback" in output:
            raise RuntimeError(f"the benchmark is stuck:\n{output[-3000:]}")
        time.sleep(0.2)


def read_values_by_step(log: Path, kind: str, field: str = "time") -> dict[int, float]:
    """The largest value among the processes."""
    values = defaultdict(list)
    for event in read_events(log):
        if event["kind"] == kind:
            values[event["step"]].append(event[field])
    return {step: max(step_values) for step, step_values in values.items()}


def get_timed_steps(period: int, skipped: int) -> range:
    return range((skipped + 1) * period, (skipped + TIMED_SAVES + 1) * period, period)


def measure_saves(directory: Path, saves: range, durable: Callable[[], dict[int, float]]) -> Cost:
    log, half = directory / "times.log", saves.step // 2
    wait_until(lambda: saves.stop in read_values_by_step(log, "step") and saves[-1] in durable(), directory)
    ends, blocked, durable_at = (
        read_values_by_step(log, "step"),
        read_values_by_step(log, "blocked", "seconds"),
        durable(),
    )
    quiet_s = median(ends[step + 2 * half] - ends[step + half] for step in saves)
    return Cost(
        median(blocked[step] for step in saves),
        median(ends[step + half] - ends[step] for step in saves) - quiet_s,
        2 * quiet_s,
        median(durable_at[step] - ends[step] for step in saves),
    )


def time_raw_write(path: Path, data: bytes) -> float:
    started = time.perf_counter()
    with path.open("wb") as file:
        file.write(data)
        os.fsync(file.fileno())
    seconds = time.perf_counter() - started
    path.unlink()
    return seconds


@contextmanager
def run_system(
    commands: Callable[[str, Path], systems.Commands], shape: str, is_peer: bool
) -> Iterator[Path]:
    with (
        tempfile.TemporaryDirectory() as directory,
        System("", commands, is_peer=is_peer).run(shape, Path(directory)),
    ):
        yield Path(directory)


def measure_dcp(shape: str, mode: str) -> Cost:
    def commands(_: str, directory: Path) -> systems.Commands:
        yield [systems.torchrun(REPLICAS, "save_dcp.py", shape, directory, mode)]

    with run_system(commands, shape, is_peer=True) as directory:
        return measure_saves(
            directory,
            get_timed_steps(SHAPES[shape].period, 1),
            lambda: read_values_by_step(directory / "times.log", "durable"),
        )


@contextmanager
def run_everstep(shape: str, period: int, mode: str, *settings: str) -> Iterator[Path]:
    # With the memory tier on the same interval, each period has exactly one snapshot.
    intervals = [f"checkpoint.{name}={period}" for name in ("every_steps", "memory_every_steps")]

    def commands(_: str, directory: Path) -> systems.Commands:
        return systems.everstep(
            "save_everstep.py", directory, [*intervals, *settings], [shape, directory, period, mode]
        )

    with run_system(commands, shape, is_peer=False) as directory:
        yield directory


def measure_everstep(shape: str) -> Cost:
    saves = get_timed_steps(SHAPES[shape].period, WARM_UP_SAVES)
    with run_everstep(shape, saves.step, "busy") as directory:
        return measure_saves(
            directory, saves, lambda: read_values_by_step(directory / "run" / "events.jsonl", "saved")
        )


def compare_with_raw_write(directory: Path, saves: range) -> tuple[float, float]:
    """Return the time until durable and that of a raw write of as many bytes. Training waits for both."""
    events, raw, data = directory / "run" / "events.jsonl", [], b""
    for step in range(saves.step, saves.stop, saves.step):
        wait_until(lambda: step in read_values_by_step(events, "saved"), directory)  # noqa: B023
        data = data or os.urandom(int(read_values_by_step(events, "saved", "state_bytes")[step]))
        time.sleep(1)  # for the pruning
        raw.append(time_raw_write(directory / "raw", data))
        if step != saves[-1]:
            (directory / f"go-{step}").touch()
    saved, ends = read_values_by_step(events, "saved"), read_values_by_step(directory / "times.log", "step")
    return median(saved[step] - ends[step] for step in saves), median(raw[-len(saves) :])


def time_restores(shape: str, directory: Path) -> Callable[[str], float]:
    slot = max(
        list_staged_snapshots(map(str, (directory / "memory").iterdir()))[0], key=lambda entry: entry[0]
    )[1]
    command = systems.torchrun(REPLICAS, "restore_both.py", shape, directory, slot.location, restarts=0)
    subprocess.run(command, env=os.environ | systems.ENVIRONMENT, check=True, timeout=TIMEOUT_S)
    kinds = ("restore", "dcp.load", "cold restore", "cold dcp.load")
    return {
        kind: median(read_values_by_step(directory / "times.log", kind, "seconds").values()) for kind in kinds
    }.__getitem__


def measure(shape: str) -> tuple[list[Target], list[list[str]]]:
    blocking, overlapped = (measure_dcp(shape, mode) for mode in ("blocking", "overlapped"))
    everstep_result = measure_everstep(shape)
    with run_everstep(shape, 1, "idle", "checkpoint.deltas=0") as directory:
        durable_s, raw_s = compare_with_raw_write(directory, get_timed_steps(1, WARM_UP_SAVES))
        seconds = time_restores(shape, directory)
    targets = [
        Target(f"A save blocks versus DCP: {shape}", everstep_result.blocked_s, blocking.blocked_s, 0.25),
        Target(f"A restore versus `dcp.load`: {shape}", seconds("restore"), seconds("dcp.load"), 0.33),
        Target(
            f"The same with no optimizer state yet: {shape}",
            seconds("cold restore"),
            seconds("cold dcp.load"),
            None,
        ),
        Target(f"Until durable versus a raw write: {shape}", durable_s, raw_s, 1.25),
    ]
    return targets, [
        [
            shape,
            name,
            format_quantity(cost.blocked_s),
            f"{cost.added_s / cost.period_s:.1%}",
            format_quantity(cost.durable_s),
        ]
        for name, cost in (("everstep", everstep_result), ("DCP", blocking), ("DCP, overlapped", overlapped))
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = [*SHAPES, "footprint"]
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)} (default: all)")
    parts = parser.parse_args().parts or parts
    if results := [measure(part) for part in parts if part in SHAPES]:
        print_targets("Checkpoints", [target for targets, _ in results for target in targets])
        header = ["State", "System", "Blocks", "Slowdown", "Until durable"]
        print_table("Saves during training", header, [row for _, rows in results for row in rows])
    if "footprint" in parts:
        footprint.measure()


if __name__ == "__main__":
    main()
