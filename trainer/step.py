"""`Step`: one optimizer step, as the user's loop sees it."""

import math
from collections.abc import Callable, Generator, Iterator
from enum import Enum, auto
from functools import cache, partial
from typing import Any, SupportsFloat

from torch import Tensor
from torch.distributed.tensor import DTensor

from everstep.recovery.errors import LoopError
from everstep.recovery.replica.commit import MicroBatchMetrics
from everstep.trainer.breaks import forbid_break

_BREAK_MESSAGE = (
    "the loop over step.batches() ended early. It must run to its end: to skip a batch, give it weight=0."
)

Scalar = float | Tensor
# Yields a step's micro-batches, and returns the loss and the metrics of the global batch.
BatchGenerator = Generator[Any, None, tuple[float, dict[str, float]]]


class StepPhase(Enum):
    BEFORE_BATCHES = auto()
    IN_BATCHES = auto()
    AFTER_BATCHES = auto()


class StepState:
    """What the user's loop has done in a step so far. `Step` writes it, and `Job` reads it."""

    def __init__(self) -> None:
        self.phase = StepPhase.BEFORE_BATCHES
        self.loss_and_weight: tuple[Scalar, Scalar] | None = None  # of the current micro-batch
        self.records: dict[str, Scalar] = {}  # of the current micro-batch

    def end_micro_batch(self, index: int) -> Callable[[], MicroBatchMetrics]:
        """Return a getter of the micro-batch's metrics, which may block on the GPU when it is called."""
        if self.loss_and_weight is None:
            raise LoopError(
                "a batch ended without step.backward(loss). Use it in place of loss.backward(); "
                "to skip a batch, give it weight=0."
            )
        get_metrics = cache(partial(_compute_metrics, index, *self.loss_and_weight, self.records))
        self.loss_and_weight = None
        self.records = {}
        return get_metrics

    def require_batches_done(self, event: str) -> None:
        if self.phase is not StepPhase.AFTER_BATCHES:
            raise LoopError(f"{event} before the loop over step.batches() had run to its end")


class Step:
    """One optimizer step. `Job.steps` yields these; do not construct one.

    Attributes:
        number: The step number, counted from 1. Unlike `enumerate`, it is correct after a restart.
        metrics: The values passed to `record`, by name.
    """

    def __init__(
        self,
        number: int,
        state: StepState,
        run_batches: Callable[["Step"], BatchGenerator],
        backpropagate: Callable[[Tensor, Scalar], None],
    ) -> None:
        self.number = number
        self.metrics: dict[str, float] = {}
        self._state = state
        self._run_batches = run_batches
        self._backpropagate = backpropagate
        self._loss = math.nan

    @property
    def loss(self) -> float:
        """The weighted mean loss of the global batch.

        Raises:
            LoopError: The loop over `batches()` has not ended.
        """
        if self._state.phase is not StepPhase.AFTER_BATCHES:
            raise LoopError("step.loss is known only after the loop over step.batches()")
        return self._loss

    def batches(self) -> Iterator[Any]:
        """Yield this replica's micro-batches, then commit the step together with the other replicas.

        The number of micro-batches varies: a replica takes over those of one that fails, and recomputes
        some as audits. When the iteration ends, `.grad` holds the mean gradient of the global batch, or
        None for a parameter that no micro-batch used. The next step reuses that memory.

        Raises:
            LoopError: The step's batches were already iterated, the loop was left early, or its body did
                not call `backward` or changed the training state.
        """
        if self._state.phase is not StepPhase.BEFORE_BATCHES:
            raise LoopError("step.batches() can be looped over only once in a step")
        self._state.phase = StepPhase.IN_BATCHES
        with forbid_break(_BREAK_MESSAGE):
            self._loss, metrics = yield from self._run_batches(self)
        self.metrics.update(metrics)
        self._state.phase = StepPhase.AFTER_BATCHES

    def backward(self, loss: Tensor, weight: SupportsFloat = 1) -> None:
        """Backpropagate the current micro-batch. Call it once per micro-batch, not `loss.backward()`.

        Args:
            loss: The mean loss of the micro-batch, with one element.
            weight: The micro-batch's weight in the mean over the global batch, such as its token count.
                A weight of 0 skips the micro-batch.

        Raises:
            LoopError: It was called outside `batches()` or twice for one micro-batch, an argument is not a
                single number, or `weight` is negative or not finite.
        """
        if self._state.phase is not StepPhase.IN_BATCHES:
            raise LoopError("step.backward() belongs inside the loop over step.batches()")
        if self._state.loss_and_weight:
            raise LoopError(
                "step.backward() was called twice for one batch. Add the losses, and call it once."
            )
        scale = _to_scalar(weight, "the weight")
        self._state.loss_and_weight = (_to_scalar(loss, "the loss"), scale)
        is_unit_weight = isinstance(scale, float) and _validate_weight(scale) == 1
        self._backpropagate(loss if is_unit_weight else loss * scale, scale)

    def record(self, name: str, value: SupportsFloat) -> None:
        """Log a metric, and add it to `metrics`.

        Args:
            name: The name of the metric.
            value: A number, or a tensor with one element. Inside `batches()` it is averaged over the global
                batch with the same weights as the loss. Outside, the leader's value is logged.

        Raises:
            LoopError: `name` is not a string, or `value` is not a single number.
        """
        if not isinstance(name, str):
            raise LoopError(f"the name in step.record() must be a string, not {name!r}")
        if self._state.phase is StepPhase.IN_BATCHES:
            self._state.records[name] = _to_scalar(value, name)
        else:
            self.metrics[name] = float(_to_scalar(value, name))


def _to_scalar(value: SupportsFloat, description: str) -> Scalar:
    """Return `value` as a float. A GPU tensor stays on its device, because reading it would synchronize."""
    if isinstance(value, DTensor):
        value = value.full_tensor()
    try:
        if not isinstance(value, Tensor):
            return float(value)
        return float(value.detach()) if value.is_cpu else value.detach().reshape(()).clone()
    except (TypeError, ValueError, RuntimeError) as error:
        raise LoopError(f"{description} must be a single number: {error}") from None


def _validate_weight(weight: float) -> float:
    if not 0 <= weight < math.inf:
        raise LoopError(f"the weight must be finite and not negative, but is {weight}")
    return weight


def _compute_metrics(
    index: int, loss: Scalar, raw_weight: Scalar, records: dict[str, Scalar]
) -> MicroBatchMetrics:
    weight = _validate_weight(float(raw_weight))
    if not weight:  # the mean over zero tokens is NaN, so the loss is ignored
        return MicroBatchMetrics(index, 0.0, True, 0.0, {})
    weighted_records = {name: (float(value) * weight, weight) for name, value in records.items()}
    return MicroBatchMetrics(index, weight, weight != 1, float(loss) * weight, weighted_records)
