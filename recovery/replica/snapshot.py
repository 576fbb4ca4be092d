"""A rank's part in a snapshot: it copies one stripe of its state to the memory tier, during the next step."""

import os
import time
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path

from msgspec import structs

from everstep.checkpoint import memory
from everstep.checkpoint.format import compute_checksum
from everstep.checkpoint.serialization import digest_value, unflatten
from everstep.checkpoint.staging import Stager, StagingResult
from everstep.checkpoint.state import TrainingState
from everstep.checkpoint.tensor_utils import SideThread
from everstep.recovery.errors import StallError
from everstep.recovery.fault_injection import FaultInjector
from everstep.recovery.protocol import SlotLease, Staged
from everstep.recovery.replica.client import ControllerClient
from everstep.recovery.replica.rank_group import RankGroup
from everstep.recovery.replica.weights import read_versions

_POLL_INTERVAL_S = 0.002


def _lower_thread_priority() -> None:
    """Make this thread wait for a free core when it wakes, and not preempt the training thread."""
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


class SnapshotStager:
    """Takes a snapshot in three calls.

    `capture` runs between steps and makes the state copy-on-write. `start_copy` runs when `step.batches()`
    begins, and starts the copy on another thread. `wait` must precede anything that changes the state: the
    vote that allows the optimizer step, a state transfer, or `job.once`.
    """

    def __init__(
        self, client: ControllerClient, ranks: RankGroup, state: TrainingState, faults: FaultInjector
    ) -> None:
        self.last_lease_number = 0
        self._client = client
        self._ranks = ranks
        self._faults = faults
        self._parameters = list(state.parameters.values())
        self._stager = Stager(state)
        self._thread = SideThread(state.device, "snapshot")
        self._captured: tuple[StagingResult, Path, Staged] | None = None
        self._copy_future: Future[None] | None = None

    def capture(
        self,
        lease: SlotLease,
        step: int,
        stripe_index: int,
        stripe_count: int,
        *,
        is_blocking: bool,
        is_ended_by_script: bool,
    ) -> None:
        """Preserve the current state against any change that the loop makes before `start_copy`."""
        started_at = time.perf_counter()
        self.last_lease_number = lease.number
        capture = self._stager.stage(copy_on_write=not is_blocking)
        report = Staged(
            self._client.member,
            lease.number,
            step,
            self._ranks.rank,
            stripe_index,
            stripe_count,
            is_ended_by_script,
        )
        report = structs.replace(report, blocked_s=time.perf_counter() - started_at)
        self._captured = (capture, Path(lease.slot), report)
        if not capture.is_copy_on_write:
            self.wait()

    def start_copy(self) -> None:
        """Start to copy the captured state, if any. The state must not change until `wait` returns."""
        if self._captured:
            capture, slot, report = self._captured
            self._captured = None
            started_at = time.perf_counter()
            capture.staged_state.disable_copy_on_write()
            report = structs.replace(report, blocked_s=report.blocked_s + time.perf_counter() - started_at)
            self._copy_future = self._thread.submit(
                self._copy_and_report, capture, slot, report, read_versions(self._parameters)
            )

    def wait(self) -> None:
        """Block until the captured state, if any, has been copied."""
        self.start_copy()
        if self._copy_future:
            self._copy_future.result(self._client.assignment.timeout_s)
            self._copy_future = None

    def take_final_snapshot(self, step: int, *, is_ended_by_script: bool) -> None:
        """Copy the agreed final state from this replica alone, so that no other replica has to survive."""
        while lease := self._ranks.broadcast_from_rank0(
            "the last snapshot", self._wait_for_final_lease, SlotLease
        ):
            self.capture(lease, step, 0, 1, is_blocking=True, is_ended_by_script=is_ended_by_script)

    def _wait_for_final_lease(self) -> SlotLease | None:
        """Return the next lease for the final snapshot, or None once the controller needs no more."""
        timeout_s = self._client.assignment.timeout_s
        deadline = time.monotonic() + timeout_s
        while (snapshot_request := self._client.read_snapshot_request()).final != "resolved":
            # The lease used last stays published until the controller has received its reports.
            if (
                snapshot_request.final == "requested"
                and snapshot_request.leases
                and snapshot_request.leases[0].number > self.last_lease_number
            ):
                return snapshot_request.leases[0]
            if time.monotonic() > deadline:
                raise StallError(f"waited {timeout_s:g} s for the controller to confirm the final snapshot")
            time.sleep(_POLL_INTERVAL_S)
        return None

    def _copy_and_report(
        self, capture: StagingResult, slot: Path, report: Staged, versions: list[int]
    ) -> None:
        _lower_thread_priority()
        started_at = time.thread_time()
        try:
            report = self._copy_stripe(capture, slot, report)
        except OSError as error:
            report = structs.replace(report, error=error.strerror)
        if read_versions(self._parameters) != versions:
            return  # the loop has begun to perturb the weights, and the controller will ask again
        self._client.report(structs.replace(report, busy_s=time.thread_time() - started_at))

    def _copy_stripe(self, capture: StagingResult, slot: Path, report: Staged) -> Staged:
        staged_state = capture.staged_state
        rank = report.rank
        stripe_index = report.stripe_index
        stripe_count = report.stripe_count
        ranges = memory.get_stripe_ranges(staged_state.chunks, stripe_count)
        memory.require_capacity(slot, self._ranks.size * sum(chunk.size for chunk in staged_state.chunks))
        memory.prepare_slot(slot, self._ranks.size, stripe_count)
        injection_hook = partial(self._faults.maybe_inject, "snapshot", report.step)
        size = sum(staged_state.chunks[index].size for index in ranges[stripe_index])
        own_checksum = memory.write_stripe(
            slot, rank, stripe_index, map(staged_state.get_views, ranges[stripe_index]), size, injection_hook
        )
        # Hashing the next stripe too lets the controller verify that the replicas hold the same state.
        next_checksums = (
            compute_checksum(staged_state.get_views(index))
            for index in ranges[(stripe_index + 1) % stripe_count]
        )
        return structs.replace(
            report,
            layout_checksum=b"" if stripe_index else memory.write_layout(slot, rank, staged_state.layout),
            stripe_checksum=own_checksum,
            next_stripe_checksum=compute_checksum(next_checksums) if stripe_count > 1 else own_checksum,
            values_digest=digest_value(unflatten(capture.small.tree_spec, lambda *_: None)),
        )
