"""Divides a power budget among the GPUs."""

import math
from collections.abc import Iterator

from msgspec import Struct

from everstep.goodput import event_types
from everstep.recovery import store_keys
from everstep.recovery.controller.actions import Action, LogEvent, SetKey
from everstep.recovery.controller.hosts import HostRegistry


class PowerBudget(Struct):
    """The per-GPU limits sum to at most `budget_w`, so the budget holds under any load."""

    budget_w: float
    _limit_w: int | None = None  # of each working GPU
    _has_logged_problem: bool = False

    def get_initial_store_actions(self) -> list[Action]:
        if self._limit_w is None:
            return []
        return [SetKey(store_keys.POWER_KEY, str(self._limit_w).encode())]

    def update_limit(self, hosts: HostRegistry) -> Iterator[Action]:
        """Recompute the limit of a working GPU. The GPUs of an idle host stay at their minimum limit."""
        working_gpu_count = 0
        idle_w = 0.0
        min_limit_w = 0.0
        problems = []
        for name, host in hosts.by_name.items():
            health = host.health
            if not health or not health.gpu_count:
                if not host.is_checking:
                    problems.append(f"{name} has no GPU that NVML knows of")
                continue
            if health.power_error:
                problems.append(f"{name}: {health.power_error}")
            if host.placement.starts or host.running:
                working_gpu_count += health.gpu_count
                min_limit_w = max(min_limit_w, health.min_limit_w)
            else:
                idle_w += health.gpu_count * health.min_limit_w

        limit_w = 0
        if working_gpu_count:
            limit_w = max(0, math.floor((self.budget_w - idle_w) / working_gpu_count))
            if limit_w < min_limit_w:
                min_total_w = idle_w + working_gpu_count * min_limit_w
                problems.append(f"the GPUs' lowest limits add up to {min_total_w:.0f} W")
        if problems and not self._has_logged_problem:
            self._has_logged_problem = True
            yield LogEvent(event_types.PowerNotHeld(problems[0]))
        if limit_w != self._limit_w:
            self._limit_w = limit_w
            yield from self.get_initial_store_actions()
            if working_gpu_count:
                yield LogEvent(event_types.PowerLimit(watts=limit_w, gpus=working_gpu_count))
