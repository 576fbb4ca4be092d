"""Step time and peak memory with no fault: everstep versus DDP and FSDP2's own HSDP."""

import argparse
import fcntl
import math
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import product
from pathlib import Path
from statistics import median
from typing import NamedTuple

import systems
from commit_log import CommitLog
from report import Target, print_targets
from systems import System
from workload import SIZES, WORKLOADS, get_variant_name

TARGET_RATIO = 1.03
_WARM_UP_STEPS = 2
_MIN_INTERVAL_COUNT = 4
_INTERVAL_S = 0.5
# The peers save nothing either.
EVERSTEP = systems.create_everstep_system("everstep", "checkpoint.enabled=false")


class GatedSystem:
    """A system that trains only in `time_steps`. Between calls, it waits for a lock that this holds."""

    def __init__(self, system: System, workload: str, directory: Path) -> None:
        self._commit_log, self._processes = (
            CommitLog(system, directory, workload),
            WORKLOADS[workload].processes,
        )
        self._step, self.gate = _WARM_UP_STEPS, self._close_gate(_WARM_UP_STEPS)

    def wait_for_gate(self) -> None:
        self._commit_log.wait_until(lambda: self._commit_log.process_counts[self._step] >= self._processes)

    def time_steps(self, steps: int) -> float:
        """The seconds of one step."""
        self._step += steps
        opened, self.gate, started = self.gate, self._close_gate(self._step), time.monotonic()
        opened.close()
        self.wait_for_gate()
        return (max(commit.time for commit in self._commit_log.latest.values()) - started) / steps

    @property
    def peak_bytes(self) -> int:
        return max(commit.peak_bytes for commit in self._commit_log.latest.values())

    def _close_gate(self, step: int):
        gate = (self._commit_log.directory / f"gate-{step}").open("w")
        fcntl.flock(gate, fcntl.LOCK_EX)
        return gate


@contextmanager
def run_gated(system: System, workload: str) -> Iterator[GatedSystem]:
    with tempfile.TemporaryDirectory() as directory:
        gated_system = GatedSystem(system, workload, Path(directory))
        with system.run(workload, Path(directory)):
            gated_system.wait_for_gate()
            yield gated_system
        gated_system.gate.close()


class Result(NamedTuple):
    step_s: float  # the median ratio over pairs of intervals, times the peer's step
    peer_s: float
    peak_bytes: int
    peer_bytes: int


def compare(workload: str, peer: System, seconds: float) -> Result:
    """Alternate the two systems in short intervals, so that a drift in machine speed affects both."""
    with ExitStack() as stack:
        everstep_system, peer_system = (
            stack.enter_context(run_gated(system, workload)) for system in (EVERSTEP, peer)
        )
        step_s = max(everstep_system.time_steps(1), peer_system.time_steps(1))
        steps = math.ceil(_INTERVAL_S / step_s)
        intervals = range(max(_MIN_INTERVAL_COUNT, round(seconds / (steps * step_s))))
        pairs = [(everstep_system.time_steps(steps), peer_system.time_steps(steps)) for _ in intervals]
    ratio, peer_s = median(one / other for one, other in pairs), median(other for _, other in pairs)
    return Result(ratio * peer_s, peer_s, everstep_system.peak_bytes, peer_system.peak_bytes)


def print_step_comparison(compared: list[tuple[str, System]], seconds: float, where: str = "") -> None:
    targets, peaks = [], []
    for workload, peer in compared:
        result, shape = compare(workload, peer, seconds), WORKLOADS[workload]
        name = f"{peer.name}: {workload.partition('-')[0]} parameters, {shape.micro_batches} micro-batch(es)"
        targets.append(Target(f"A step versus {name}", result.step_s, result.peer_s, TARGET_RATIO))
        peaks.append(Target(f"Versus {name}", result.peak_bytes / 1e6, result.peer_bytes / 1e6, None, "MB"))
    print_targets(f"Steps{where}", targets)
    print_targets(f"Peak memory{where}", peaks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--micro-batches", nargs="+", type=int, choices=(1, 8), default=[1, 8])
    parser.add_argument("--ranks", nargs="+", type=int, choices=(1, 2), default=[1, 2], help="2 is HSDP")
    parser.add_argument("--seconds", type=float, default=15, help="for which each system is timed")
    options, compared = parser.parse_args(), []
    for ranks, size, micro_batches in product(options.ranks, options.sizes, options.micro_batches):
        workload = get_variant_name(size, micro_batches, ranks)
        compared.append((workload, systems.HSDP if ranks > 1 else systems.DDP))
        if (ranks, size, micro_batches) == (2, "40M", 8):
            compared.append((workload, systems.HSDP_DEFERRED))
    print_step_comparison(compared, options.seconds)


if __name__ == "__main__":
    main()
