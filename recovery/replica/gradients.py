"""Accumulates the gradients of micro-batches in flat buffers, and installs the step's mean in `.grad`.

`GradientHooks` removes each gradient from its parameter as soon as the backward produces it, and `Gradients`
adds it to the `FlatGradient` that the current `GradientSink` names. `all_reduce.py` then sums those buffers
across replicas.
"""

import math
import queue
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from itertools import accumulate
from typing import Any, NoReturn, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from everstep.checkpoint.tensor_utils import StreamEvents, get_local_shard, is_finite, shard_like, to_local
from everstep.checkpoint.torch_internals import (
    disabled_torch_function,
    get_graph_task_id,
    make_wrapper_subclass,
)
from everstep.recovery.errors import LoopError
from everstep.recovery.replica.plan import BUCKET_BYTES, split_aligned
from everstep.recovery.replica.weights import WeightBackup

# The gradient of an unused parameter. x + -0.0 has the bits of x for every x, but -0.0 + 0.0 is 0.0.
ADDITIVE_IDENTITY = -0.0


def _compute_dense_stride(shard: Tensor) -> tuple[int, ...]:
    """Return dense strides in the memory order of `shard`.

    This uses a plain tensor, because a tensor subclass may not implement `empty_like`.
    """
    return torch.empty_like(torch.empty_strided(shard.shape, shard.stride(), device="meta")).stride()


class FlatGradient:
    """One contiguous buffer, in float32 or wider, for a sum of a rank's gradients.

    `views` has one view of `values` for each parameter. `buckets` are the ranges that the all-reduce
    processes, from the end of the buffer to its start, which is the usual order of a backward.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        shards = [to_local(parameter) for parameter in parameters]
        sizes = [shard.numel() for shard in shards]
        dtype = reduce(torch.promote_types, {shard.dtype for shard in shards}, torch.float32)
        self.values = torch.empty(sum(sizes), dtype=dtype, device=shards[0].device)
        self.starts = list(accumulate(sizes, initial=0))
        # Fused optimizers expect a gradient to be laid out as its parameter is.
        self.views = [
            part.as_strided(shard.shape, _compute_dense_stride(shard))
            for part, shard in zip(self.values.split(sizes), shards, strict=True)
        ]
        bucket_count = max(1, math.ceil(self.values.nbytes / BUCKET_BYTES))
        self.buckets = split_aligned(sum(sizes), bucket_count)[::-1]


class BucketProgress:
    """Signals the communicator's thread when the backward completes each bucket, in bucket order."""

    def __init__(self, flat: FlatGradient) -> None:
        self._starts = flat.starts
        self._device = flat.values.device
        self._pending_starts = [bucket.start for bucket in reversed(flat.buckets)]
        self._unreceived_starts = list(self._pending_starts)  # only the communicator's thread uses this
        self._complete_indices: set[int] = set()
        self._first_complete_index = len(flat.views)  # this parameter and all later ones are complete
        self._streams: set[Any] = set()
        self._completed_buckets: queue.SimpleQueue[StreamEvents] = queue.SimpleQueue()

    def mark_complete(self, index: int, stream: Any = None) -> None:
        """Record that the sum for parameter `index` is final once the work queued on `stream` has run."""
        self._complete_indices.add(index)
        if stream is not None:
            self._streams.add(stream)
        while self._first_complete_index - 1 in self._complete_indices:
            self._first_complete_index -= 1
        while self._pending_starts and self._pending_starts[-1] >= self._starts[self._first_complete_index]:
            self._pending_starts.pop()
            self._completed_buckets.put(StreamEvents(self._device, self._streams))

    def wait_for_start(self, start: int, timeout_s: float) -> None:
        """Wait until the bucket that begins at element `start` is complete, and all that follow it."""
        while self._unreceived_starts and self._unreceived_starts[-1] >= start:
            self._unreceived_starts.pop()
            self._completed_buckets.get(timeout=timeout_s).wait()


# Receives the index of a trainable parameter and this rank's shard of its gradient.
GradientCallback = Callable[[int, Tensor], None]

_GRAD_ACCESS_MESSAGE = (
    ".grad was used after step.backward(), which has already added it to the step's sum. Clip or read "
    "gradients after the loop over step.batches(), and give step.backward() the sum of all losses."
)


class _RemovedGradient(Tensor):
    """A placeholder in `.grad` after the first backward, which raises `LoopError` when used.

    Without it, clipping inside `step.batches()` would see no gradients and silently do nothing.
    """

    __torch_function__ = disabled_torch_function  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, parameter: Tensor) -> Any:
        return make_wrapper_subclass(cls, parameter.shape, dtype=parameter.dtype, device=parameter.device)

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> NoReturn:
        raise LoopError(_GRAD_ACCESS_MESSAGE)


class GradientHooks:
    """Passes each parameter's complete gradient to a callback during the backward, and clears `.grad`.

    A gradient must be passed in one piece, or the order of the sum would depend on which replica computes it.
    Reentrant activation checkpointing can produce a gradient in several parts. The first backward therefore
    passes its gradients only when it ends, and so do all later ones once any backward has been reentrant or
    has produced parts.
    """

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        self._names, self._parameters = list(parameters), list(parameters.values())
        # `isinstance` is slow on tensors, so the results are cached.
        self._is_sharded = [isinstance(parameter, DTensor) for parameter in self._parameters]
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(partial(self._on_gradient, index))
            for index, parameter in enumerate(self._parameters)
        ]
        self._callback: GradientCallback | None = None
        self._is_first_backward = True
        self._may_come_in_parts = False
        self._seen_indices: set[int] = set()
        self._consumed_indices: set[int] = set()
        self._graph_task_id = 0  # autograd's id of the outermost backward

    def backward(self, loss: Tensor, callback: GradientCallback) -> None:
        self._callback = callback
        self._seen_indices = set()
        self._consumed_indices = set()
        start_hook = loss.register_hook(self._on_start)
        try:
            loss.backward()
            for index, parameter in enumerate(self._parameters):
                if parameter.grad is not None:
                    self._consume_gradient(index, parameter, callback)
        finally:
            self._callback = None
            start_hook.remove()
        if self._is_first_backward:
            for index in self._consumed_indices:
                self._parameters[index].grad = _RemovedGradient(self._parameters[index])
        self._is_first_backward = False

    def end_micro_batch(self) -> None:
        for parameter in self._parameters:
            if parameter.grad is not None:
                if not isinstance(parameter.grad, _RemovedGradient):
                    raise LoopError(_GRAD_ACCESS_MESSAGE)
                parameter.grad = None

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _on_start(self, _: Tensor) -> None:
        self._graph_task_id = get_graph_task_id()

    def _on_gradient(self, index: int, parameter: Tensor) -> None:
        """Handle a new gradient. On a GPU, this runs in autograd's thread, after any FSDP2 reduction."""
        if self._callback is None or (gradient := parameter.grad) is None:
            return
        self._may_come_in_parts |= index in self._seen_indices or get_graph_task_id() > self._graph_task_id
        self._seen_indices.add(index)
        is_deferred = self._is_sharded[index] and _needs_redistribution(gradient, parameter)
        if not (self._is_first_backward or self._may_come_in_parts or is_deferred):
            self._consume_gradient(index, parameter, self._callback)

    def _consume_gradient(self, index: int, parameter: Tensor, callback: GradientCallback) -> None:
        name = self._names[index]
        gradient = parameter.grad
        assert gradient is not None
        if index in self._consumed_indices:
            raise LoopError(
                f"{name} got its gradient in several parts, which no earlier backward had done. "
                "Pass use_reentrant=False to activation checkpointing, or use it in every micro-batch."
            )
        if gradient.is_sparse:
            raise LoopError(f"{name} has a sparse gradient, which is not supported. Use sparse=False.")
        if self._is_sharded[index]:
            if _needs_redistribution(gradient, parameter):
                gradient = gradient.redistribute(placements=parameter.placements)  # type: ignore[attr-defined]
            gradient = get_local_shard(gradient)
        self._consumed_indices.add(index)
        parameter.grad = None
        callback(index, gradient)


def _needs_redistribution(gradient: Tensor, parameter: Tensor) -> bool:
    """Return whether `gradient` needs a collective to match the placements of `parameter`.

    That collective is deferred to the end of the backward, so that all ranks issue them in the same order.
    """
    return (
        isinstance(gradient, DTensor)
        and isinstance(parameter, DTensor)
        and gradient.placements != parameter.placements
    )


class DataParallel(Protocol):
    """The ranks of a replica that train on different samples."""

    size: int
    own_rank: int  # among all of the replica's ranks
    rank_count: int

    def get_groups(self, parameter: Tensor) -> tuple[Hashable, ...] | None:
        """Return the groups to average a gradient over, or `None` if the backward has done that."""

    def average(self, values: Tensor, groups: tuple[Any, ...]) -> None: ...


@dataclass
class GradientSink:
    """The destination of one micro-batch's gradient."""

    sum: FlatGradient | None = None  # `None` discards the gradient
    is_first_summand: bool = False  # the gradient is the first summand, so it overwrites `sum`
    progress: BucketProgress | None = None  # set for the last summand, to overlap the all-reduce with it
    inspectors: list[GradientCallback] = field(default_factory=list)
    used_indices: set[int] = field(
        default_factory=set
    )  # the indices of the parameters that received a gradient


class Gradients:
    """The two gradient buffers of a rank.

    `lane` holds the sum over this replica's own lane. It stays intact until the step commits, so a failed
    all-reduce can be repeated without recomputing it. `mean` receives the result of the all-reduce, and
    before that holds the gradient of reassigned micro-batches.
    """

    _sink: GradientSink

    def __init__(self, parameters: Mapping[str, Tensor], data_parallel: DataParallel) -> None:
        self._parameters = parameters
        self._data_parallel = data_parallel
        self._requires_grad_flags: list[bool] | None = None

    def prepare(self) -> None:
        """Clear `.grad`, and rebuild the buffers and hooks if the set of trainable parameters has changed."""
        self.clear()
        requires_grad_flags = [parameter.requires_grad for parameter in self._parameters.values()]
        if requires_grad_flags == self._requires_grad_flags:
            return
        if not any(requires_grad_flags):
            raise LoopError("no parameter of the model requires a gradient")
        self.release()
        self._requires_grad_flags = requires_grad_flags
        self._frozen = {
            name: parameter for name, parameter in self._parameters.items() if not parameter.requires_grad
        }
        trainable_by_name = {
            name: parameter for name, parameter in self._parameters.items() if parameter.requires_grad
        }
        # Parameters with the same groups are adjacent and come first, so that one collective averages them.
        by_groups: dict[tuple[Hashable, ...], dict[str, Tensor]] = {}
        for name, parameter in trainable_by_name.items():
            if (groups := self._data_parallel.get_groups(parameter)) is not None:
                by_groups.setdefault(groups, {})[name] = parameter
        self._averaged_sizes = {
            groups: sum(to_local(parameter).numel() for parameter in parameters.values())
            for groups, parameters in by_groups.items()
        }
        unreduced = {
            name: parameter for parameters in by_groups.values() for name, parameter in parameters.items()
        }
        # FSDP2 reduces the gradients from this index on across ranks, during the backward.
        self._unreduced_count = len(unreduced if self._data_parallel.size > 1 else trainable_by_name)
        self._trainable_by_name = unreduced | trainable_by_name
        self.trainable = list(self._trainable_by_name.values())
        self._assign_bit_indices(list(by_groups.get((), ())))
        self._hooks = GradientHooks(self._trainable_by_name)
        self.lane = FlatGradient(self.trainable)
        self.mean = FlatGradient(self.trainable)

    def _assign_bit_indices(self, rank_local_names: list[str]) -> None:
        """Give each trainable parameter a bit in the mask of used parameters.

        Ranks share a bit, so a parameter counts as used if any rank used it. A parameter in
        `rank_local_names` differs between ranks, so it has a separate bit for each rank.
        """
        local_count = len(rank_local_names)
        first_local_index = len(self._parameters) + self._data_parallel.own_rank * local_count
        local_indices = {name: index for index, name in enumerate(rank_local_names, first_local_index)}
        self._bit_indices = np.array(
            [local_indices.get(name, index) for index, name in enumerate(self._trainable_by_name)]
        )
        self._bit_count = len(self._parameters) + self._data_parallel.rank_count * local_count

    def back_up_weights(self) -> WeightBackup:
        """Copy the trainable weights to `lane`, which is unused outside `step.batches()`."""
        if self._requires_grad_flags is None:
            self.prepare()
        return WeightBackup(self.trainable, self.lane.views)

    def release(self) -> None:
        if self._requires_grad_flags is not None:
            self._hooks.close()
            self._requires_grad_flags = None
            del self.lane, self.mean

    def replace_mean(self) -> None:
        """Allocate a new `mean`, because an aborted all-reduce may still write to the old one."""
        self.mean = FlatGradient(self.trainable)

    def clear(self) -> None:
        for parameter in self._parameters.values():
            parameter.grad = None

    def begin_micro_batch(self, sink: GradientSink) -> None:
        self._sink = sink

    def backward(self, loss: Tensor, weight: float | Tensor) -> None:
        """Run the backward into the current sink.

        A `weight` on a GPU is not read on the host, because that would synchronize with the device.
        """
        self._hooks.backward(loss, partial(self._accumulate, weight == 0))

    def end_micro_batch(self) -> None:
        self._hooks.end_micro_batch()
        for name, parameter in self._frozen.items():
            if parameter.grad is not None:
                raise LoopError(f"{name} was unfrozen inside step.batches(). Do that before or after it.")
        sink = self._sink
        if sink.sum and (sink.is_first_summand or sink.progress):
            for index in set(range(len(self._trainable_by_name))) - sink.used_indices:
                if sink.is_first_summand:
                    sink.sum.views[index].fill_(ADDITIVE_IDENTITY)
                if sink.progress:
                    sink.progress.mark_complete(index)

    def encode_used_mask(self, used: set[int]) -> bytes:
        """Return the parameter indices in `used` as a bit mask."""
        bits = np.zeros(self._bit_count, dtype=bool)
        bits[self._bit_indices[list(used)]] = True
        return np.packbits(bits).tobytes()

    def hash_fsdp_reduced_parameters(self, used: set[int]) -> int:
        """Hash the indices in `used` whose gradients FSDP2 has reduced.

        FSDP2 matches gradients between ranks only by their order, so all ranks must have the same hash.
        """
        return hash(tuple(sorted(index for index in used if index >= self._unreduced_count)))

    def install_mean(self, used: bytes, scale: float = 1.0) -> None:
        """Set `.grad` to `mean` times `scale`. Unused parameters keep `None`, so optimizers skip them."""
        start = 0
        for groups, size in self._averaged_sizes.items():
            if groups:
                self._data_parallel.average(self.mean.values[start : start + size], groups)
            start += size
        if scale != 1:
            self.mean.values.mul_(scale)
        bits = np.unpackbits(np.frombuffer(used, dtype=np.uint8))[self._bit_indices].tolist()
        for parameter, view, is_used in zip(self.trainable, self.mean.views, bits, strict=True):
            if is_used:
                rounded = view if view.dtype is parameter.dtype else view.to(parameter.dtype)
                parameter.grad = shard_like(parameter, rounded)

    def _accumulate(self, has_zero_weight: bool | Tensor, index: int, gradient: Tensor) -> None:
        sink = self._sink
        stream = None
        if not gradient.is_cpu:
            # FSDP2 may have allocated it on another stream, which could reuse the memory once it is freed.
            stream = torch.get_device_module(gradient.device).current_stream(gradient.device)
            gradient.record_stream(stream)
        if has_zero_weight is not False:
            self._discard_if_zero_weight(has_zero_weight, index, gradient)
        for inspect in sink.inspectors:
            inspect(index, gradient)
        sink.used_indices.add(index)
        if sink.sum:
            view = sink.sum.views[index]
            if sink.is_first_summand:
                view.copy_(gradient)
            else:
                view.add_(gradient)
        if sink.progress:
            sink.progress.mark_complete(index, stream)

    def _discard_if_zero_weight(self, has_zero_weight: bool | Tensor, index: int, gradient: Tensor) -> None:
        """Overwrite the gradient of a micro-batch of weight 0. Its loss is often 0/0, and 0 * NaN is NaN."""
        if index < self._unreduced_count:
            gradient.masked_fill_(torch.as_tensor(has_zero_weight, device=gradient.device), ADDITIVE_IDENTITY)
        elif has_zero_weight is True and not is_finite(gradient):
            raise LoopError(
                f"a batch of weight 0 gave {list(self._trainable_by_name)[index]} a NaN gradient, "
                "which FSDP2 has already mixed with the other ranks'. "
                "Keep its loss finite, as in total / count.clamp(min=1)."
            )
