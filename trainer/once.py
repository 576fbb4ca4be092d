"""The implementation of `job.once`. `recovery/replica/run_once.py` elects the replica that runs a call."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from everstep.checkpoint.serialization import pack, unpack
from everstep.recovery import store_keys
from everstep.recovery.replica import run_once
from everstep.recovery.replica.buffers.rules import BufferRules
from everstep.recovery.replica.gradients import Gradients
from everstep.recovery.replica.manager import ReplicaManager
from everstep.trainer.sampling import reseed
from everstep.trainer.state_checks.detector import UnregisteredStateDetector
from everstep.trainer.step import Step

_EMPTY_RESULT = pack({"result": None, "metrics": {}})


@dataclass
class OnceRunner:
    """Runs the functions passed to `job.once`, and keeps the results of the current step for its report."""

    manager: ReplicaManager
    gradients: Gradients
    buffer_rules: BufferRules
    detector: UnregisteredStateDetector
    seed: int
    is_running: bool = field(default=False, init=False)  # this rank is inside a function
    step_results: list[bytes] = field(default_factory=list, init=False)
    step_duration_s: float = field(default=0.0, init=False)
    _call_counts: Counter[str] = field(default_factory=Counter, init=False)  # by call site

    def begin_step(self) -> None:
        self._call_counts.clear()
        self.step_results = []
        self.step_duration_s = 0.0

    def end_step(self) -> None:
        self._call_counts.clear()

    def run(self, function: Callable[[], Any], call_site: str, step: Step | None, *, is_warmup: bool) -> Any:
        """Return the result of `function` from whichever replica runs it. `step` is None outside the loop."""
        manager = self.manager
        self._call_counts[call_site] += 1
        generation = manager.client.assignment.generation
        key = store_keys.get_once_key(generation, call_site, self._call_counts[call_site])
        seed_key = (step.number if step else None, self._call_counts.total())
        started_at = time.perf_counter()
        try:
            if is_warmup:
                packed = self._replay_result(key, step)
            else:
                manager.join()
                manager.snapshots.wait()
                # Results from step 1 and before stay in the store, because warm-ups replay them.
                if step and step.number > 1:
                    manager.schedule_key_deletion(run_once.get_once_keys(key))
                run_function = partial(self._run_isolated, function, step, seed_key)
                packed = run_once.run_once(manager.client, manager.ranks, key, run_function)
        finally:
            reseed(self.seed, "after once", seed_key)
        outcome = unpack(packed, manager.state.device)
        if step:
            step.metrics.update(outcome["metrics"])
            self.step_results.append(packed)
            self.step_duration_s += time.perf_counter() - started_at
        return outcome["result"]

    def _replay_result(self, key: str, step: Step | None) -> bytes:
        """Return the call's result in this generation or, if that began with a restore, in step 1."""
        first_step = self.manager.wait_for_first_step()
        read_result = partial(run_once.read_result, self.manager.client, key)
        stored_result: bytes | None = self.manager.ranks.broadcast_from_rank0(
            "job.once()", read_result, bytes
        )
        if stored_result:
            return stored_result
        call_index = len(self.step_results)
        if step and call_index < len(first_step.once_results):
            return first_step.once_results[call_index]
        return _EMPTY_RESULT

    def _run_isolated(self, function: Callable[[], object], step: Step | None, seed_key: object) -> bytes:
        """Run `function`, then undo the side effects of an evaluation, which would make replicas diverge."""
        manager = self.manager
        state = manager.state
        client = manager.client
        modes = state.get_modes()
        buffer_backup = self.buffer_rules.take_snapshot()
        state.reshard()
        weight_backup = self.gradients.back_up_weights() if step else None
        reseed(self.seed, "once", seed_key)
        torch.clear_autocast_cache()
        self.is_running = True
        client.context.activity.is_leader = manager.ranks.rank == 0 and not client.is_fenced
        try:
            with self.detector.ignore_changes():
                result = function()
        finally:
            self.is_running = False
            client.context.activity.is_leader = manager.is_leader and not client.is_fenced
            state.reshard()
            state.load_modes(modes)
            buffer_backup.roll_back()
            if weight_backup:
                weight_backup.undo_rounding("job.once()")
        return pack({"result": result, "metrics": step.metrics if step else {}}, "job.once()")
