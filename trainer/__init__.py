"""The training API: `Job`, `Step`, their errors, and `bind_device`."""

from everstep.recovery.errors import InputError, LoopError
from everstep.trainer.job import Job
from everstep.trainer.parallel import bind_device
from everstep.trainer.step import Step

__all__ = ["InputError", "Job", "LoopError", "Step", "bind_device"]
