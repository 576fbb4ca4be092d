"""Processes random failures and repairs as discrete events. The controller's `Racks` places the replicas."""

import heapq
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import count

from everstep.configs.derived import get_placement_spec
from everstep.launch.planner.model import Model
from everstep.recovery.controller.placement import Racks

_UNRESPONSIVE_KINDS = ("host", "network", "rack")  # detected only by missing heartbeats


@dataclass
class Trial:
    """The time lost in one simulated period of `plan.days`.

    Every failure counts in full, even if it occurs during the stall from another failure.
    """

    seconds: float
    failures: int = 0
    lost: dict[str, float] = field(
        default_factory=lambda: dict.fromkeys(("pauses", "short-handed", "restores"), 0.0)
    )
    baseline_lost_s: float = 0.0  # by a job that restarts from its checkpoint


class Simulation:
    """A discrete-event simulation of one job's failures, restarts and host repairs."""

    def __init__(self, model: Model) -> None:
        job = model.job
        self._model = model
        self._random = random.Random(model.plan.seed)
        self._racks = Racks(get_placement_spec(job))
        self._hosts_per_rack = job.platform.hosts_per_rack
        self._hosts_by_replica: list[tuple[str, ...]] = []  # a replica that is down keeps its last hosts
        self._replicas_by_host: dict[str, set[int]] = {}
        self._incarnations = [0] * (job.replicas + job.spare_replicas)  # by replica
        self._is_up = [True] * len(self._incarnations)
        self._up_count = len(self._incarnations)
        self._kinds = list(model.shares)
        self._weights = list(model.shares.values())
        self._unplaced: dict[int, None] = {}  # an ordered set of the replicas that wait for hosts
        self._pending_repair_counts: dict[str, int] = {}  # by host
        self._queue: list[tuple[float, int, Callable[[], None]]] = []  # a heap of (time, sequence, callback)
        self._sequence = count()
        self._now = 0.0
        self._trial = Trial(0.0)
        # Fill each rack as it is added, so that `find_free_hosts` has few racks to choose from.
        for first_host in range(0, job.hosts, self._hosts_per_rack):
            for host in range(first_host, first_host + self._hosts_per_rack):
                self._set_usable(str(host), True)
            while len(self._hosts_by_replica) < len(self._incarnations) and (
                hosts := self._racks.find_free_hosts()
            ):
                self._hosts_by_replica.append(hosts)
                self._assign_hosts(len(self._hosts_by_replica) - 1, hosts)
        self._schedule_failure()

    def run(self) -> list[Trial]:
        """Simulate the trials consecutively, so that all but the first start with hosts under repair."""
        trials = []
        for _ in range(self._model.plan.trials):
            self._trial = Trial(86400 * self._model.plan.days)
            end = self._now + self._trial.seconds
            while self._queue[0][0] < end:
                time, _, callback = heapq.heappop(self._queue)
                self._advance_clock(time)
                callback()
            self._advance_clock(end)
            trials.append(self._trial)
        return trials

    def _advance_clock(self, until: float) -> None:
        """Advance the clock, and record the throughput lost while replicas are down."""
        step_s = self._model.step_s
        if self._up_count < len(self._incarnations):
            speed = 0.0
            if self._up_count:
                speed = step_s / (step_s + self._model.compute_step_delay_s(self._up_count))
            self._trial.lost["short-handed"] += (until - self._now) * (1 - speed)
        self._now = until

    def _schedule_callback(self, seconds: float, callback: Callable[[], None]) -> None:
        heapq.heappush(self._queue, (self._now + seconds, next(self._sequence), callback))

    def _schedule_failure(self) -> None:
        self._schedule_callback(
            self._random.expovariate(1 / self._model.mean_failure_interval_s), self._simulate_failure
        )

    def _simulate_failure(self) -> None:
        costs = self._model.costs
        trial = self._trial
        self._schedule_failure()
        (kind,) = self._random.choices(self._kinds, self._weights)
        trial.failures += 1
        trial.baseline_lost_s += costs["stall_s"]
        if kind == "job":
            trial.lost["restores"] += costs["restart_s"] + self._sample_restore_s()
            return
        replica = self._random.randrange(len(self._incarnations))
        while self._up_count and not self._is_up[replica]:
            replica = self._random.randrange(len(self._incarnations))
        host = self._random.choice(self._hosts_by_replica[replica])
        failed_replicas = {replica} if self._up_count else set()
        for failed_host in self._get_failed_hosts(kind, host):
            failed_replicas |= self._replicas_by_host.get(failed_host, set())
            self._pending_repair_counts[failed_host] = self._pending_repair_counts.get(failed_host, 0) + 1
            self._set_usable(failed_host, False)
            self._schedule_callback(
                self._model.plan.failures.repair_s, partial(self._repair_host, failed_host)
            )
        trial.lost["pauses"] += (
            costs["silence_s" if kind in _UNRESPONSIVE_KINDS else "detection_s"] + costs["rerun_s"]
        )
        for replica in sorted(failed_replicas):
            self._eject_replica(replica)
        if failed_replicas and not self._up_count:  # no replica has the state any more
            trial.lost["restores"] += self._sample_restore_s()
        for replica in sorted(failed_replicas):
            self._place_replica(replica)

    def _get_failed_hosts(self, kind: str, host: str) -> list[str]:
        """Return the hosts that need repair after a failure of `kind` on `host`."""
        if kind == "software":
            return []
        if kind != "rack":
            return [host]
        first_host = int(host) // self._hosts_per_rack * self._hosts_per_rack
        return [str(index) for index in range(first_host, first_host + self._hosts_per_rack)]

    def _sample_restore_s(self) -> float:
        """Return the time to restore a snapshot and to recompute the steps since it was taken."""
        return self._model.costs["restore_s"] + self._random.uniform(0, self._model.snapshot_every_s)

    def _eject_replica(self, replica: int) -> None:
        if self._is_up[replica]:
            self._up_count -= 1
        self._is_up[replica] = False
        self._incarnations[replica] += 1
        self._racks.update_load(self._hosts_by_replica[replica], -1)
        for host in self._hosts_by_replica[replica]:
            self._replicas_by_host[host].discard(replica)

    def _place_replica(self, replica: int) -> bool:
        if not (hosts := self._racks.find_free_hosts(self._hosts_by_replica[replica])):
            self._unplaced[replica] = None
            return False
        self._unplaced.pop(replica, None)
        self._assign_hosts(replica, hosts)
        self._schedule_callback(
            self._model.costs["restart_s"],
            partial(self._rejoin_replica, replica, self._incarnations[replica]),
        )
        return True

    def _assign_hosts(self, replica: int, hosts: tuple[str, ...]) -> None:
        self._hosts_by_replica[replica] = hosts
        self._racks.update_load(hosts, 1)
        for host in hosts:
            self._replicas_by_host.setdefault(host, set()).add(replica)

    def _rejoin_replica(self, replica: int, incarnation: int) -> None:
        if incarnation == self._incarnations[replica]:  # otherwise it failed again while restarting
            self._is_up[replica] = True
            self._up_count += 1
            self._trial.lost["pauses"] += self._model.costs["rejoin_s"]

    def _repair_host(self, host: str) -> None:
        self._pending_repair_counts[host] -= 1
        self._set_usable(host, not self._pending_repair_counts[host])
        while self._unplaced and self._place_replica(next(iter(self._unplaced))):
            pass

    def _set_usable(self, host: str, usable: bool) -> None:
        self._racks.set_host(host, str(int(host) // self._hosts_per_rack), "", usable=usable)


def compute_goodput(model: Model, trial: Trial) -> float:
    """Return the fraction of the trial's time that everstep spends on useful training."""
    save_overhead = model.costs["snapshot_s"] / model.snapshot_every_s
    return max(0.0, 1 - sum(trial.lost.values()) / trial.seconds) * (1 - min(save_overhead, 1))


def compute_baseline_goodput(model: Model, trial: Trial) -> float:
    """Return the goodput of the restart-from-checkpoint baseline.

    A `stall_s` that the user states is assumed to include the cost of saving.
    """
    save_overhead = (
        0.0 if model.sources["stall_s"] == "stated" else model.costs["snapshot_s"] / model.baseline_every_s
    )
    return max(0.0, 1 - trial.baseline_lost_s / trial.seconds) * (1 - min(save_overhead, 1))
