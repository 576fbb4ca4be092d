"""Everything that a rank receives from the process that started it."""

import os
from dataclasses import dataclass, field

from everstep.recovery.assignment import Assignment
from everstep.recovery.errors import InputError
from everstep.recovery.rank_status import RankActivity, RankStatus
from everstep.recovery.store_address import StoreAddress


@dataclass(frozen=True)
class WorkerContext:
    """A rank's connection to its launcher. The defaults describe plain `python train.py`, which has none."""

    assignment: Assignment | None = None
    status: RankStatus = field(default_factory=RankStatus)
    activity: RankActivity = field(default_factory=RankActivity)
    store_address: StoreAddress = field(default_factory=StoreAddress)


_WORKER_VARIABLE = "EVERSTEP_WORKER"  # unlike the context, it survives `exec`
_context: WorkerContext | None = None


def set_worker_context(context: WorkerContext) -> None:
    """Install `context` for this process, before the user's script runs."""
    global _context
    _context = context
    os.environ[_WORKER_VARIABLE] = "1"


def get_worker_context() -> WorkerContext:
    """Return the context of this process.

    The user's script constructs `Job`, so the context cannot be one of its arguments. `Job` calls this
    function once and passes the result to everything that it creates.
    """
    if _context is None and _WORKER_VARIABLE in os.environ:
        raise InputError(
            "Job was created in a new program that the script started, where it would train alone and save "
            "nothing. Import the training code or use runpy, instead of subprocess or os.exec."
        )
    return _context or WorkerContext()
