"""What a rank is doing now: its progress, which its agent reads, and its position in the training loop."""

import ctypes
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from everstep.recovery.protocol import ActivityPhase

_FAULT_REQUEST_BYTES = 1024
_PROGRESS_INTERVAL_S = 0.2


@dataclass
class RankActivity:
    """The position of a rank in the loop, which routes its output and goes into its failure report."""

    is_leader: bool = False
    step: int = 0
    micro_batch: int | None = None
    get_samples: Callable[[], list[int]] = list  # returns the sample indices of `micro_batch`


class RankStatus(ctypes.Structure):
    """Memory that a rank shares with its agent, which can read it even while the rank is blocked in C."""

    phase: int
    progress_count: int
    _fields_ = (
        ("progress_count", ctypes.c_uint64),
        ("quorum_id", ctypes.c_int64),  # of the last rendezvous that the rank entered
        ("phase", ctypes.c_int),  # an `ActivityPhase`
        ("is_leader", ctypes.c_bool),
        ("has_fault_request", ctypes.c_bool),
        ("fault_request", ctypes.c_char * _FAULT_REQUEST_BYTES),  # a `FaultRequest` from the agent, as JSON
    )

    def record_progress(self) -> None:
        """Show the failure detector that this rank is not hung. Any thread may call this."""
        self.progress_count += 1

    @contextmanager
    def report_progress_during(self, is_active: Callable[[], bool] = lambda: True) -> Iterator[None]:
        """Record progress periodically, while `is_active()`, during a call that has its own timeout."""
        ended = threading.Event()

        def record_until_ended() -> None:
            while not ended.wait(_PROGRESS_INTERVAL_S) and is_active():
                self.record_progress()

        threading.Thread(target=record_until_ended, name="everstep-progress", daemon=True).start()
        try:
            yield
        finally:
            ended.set()

    @contextmanager
    def enter_phase(self, phase: ActivityPhase) -> Iterator[None]:
        """Set `phase` for the duration of the block. Entry and exit both count as progress."""
        previous_phase = self.phase
        self.phase = phase
        self.record_progress()
        try:
            yield
        finally:
            self.phase = previous_phase
            self.record_progress()
