"""Restores the exact weights after a loop changes them temporarily, in a micro-batch or `job.once`.

Adding a perturbation and subtracting it again leaves rounding errors. Replicas run different numbers of
micro-batches, so their weights would diverge unless the original bits were restored.
"""

import math
from collections.abc import Iterable, Sequence
from enum import Enum, auto

import torch
from torch import Tensor

from everstep.checkpoint.tensor_utils import (
    get_inner_tensors,
    get_local_shard,
    get_rounding_tolerance,
    to_local,
)
from everstep.checkpoint.torch_internals import foreach_copy, get_version_counter
from everstep.recovery.errors import LoopError

_MAX_RELATIVE_ERROR = 2**-7  # one unit in the last place of bfloat16


def read_versions(parameters: Iterable[Tensor]) -> list[int]:
    """Return the version counters, which every in-place operation increments except through `.data`."""
    return [get_version_counter(parameter) for parameter in parameters]


class WeightBackup:
    """A copy of `parameters`, in `buffers` if they are given. A buffer may have a wider dtype."""

    def __init__(self, parameters: Sequence[Tensor], buffers: Sequence[Tensor] | None = None) -> None:
        # A tensor subclass, such as a quantized weight, may not survive a copy to a plain tensor and back.
        indices = [
            index
            for index, parameter in enumerate(parameters)
            if not get_inner_tensors(get_local_shard(parameter))
        ]
        self._parameters = [parameters[index] for index in indices]
        self._copies = [
            torch.empty_like(to_local(parameters[index])) if buffers is None else buffers[index]
            for index in indices
        ]
        if indices:
            foreach_copy(self._copies, self._get_shards())

    def compare(self) -> Tensor:
        """Return whether any weight differs from the copy, without making the host wait for a GPU."""
        pairs = list(zip(self._get_shards(), self._copies, strict=True))
        if all(copy.is_cpu for copy in self._copies):
            return torch.tensor(not all(torch.equal(shard, copy.to(shard.dtype)) for shard, copy in pairs))
        return torch.stack([(shard != copy).any() for shard, copy in pairs]).any()

    def undo_rounding(self, location: str) -> None:
        """Restore the exact bits. Raises `LoopError` if the weights differ by more than rounding."""
        if not self.compare():
            return
        shards = self._get_shards()
        norms = torch.stack([copy.norm(dtype=torch.float64) for copy in self._copies])
        typical_magnitude = norms.norm() / math.sqrt(sum(copy.numel() for copy in self._copies))
        exceeded = []
        for shard, copy, norm in zip(shards, self._copies, norms, strict=True):
            # A small tensor, such as a bias, is rounded at the magnitude of what was added to it.
            scale = torch.maximum(norm, typical_magnitude * math.sqrt(copy.numel()))
            tolerance = min(get_rounding_tolerance(shard.dtype), _MAX_RELATIVE_ERROR)
            exceeded.append((shard - copy).norm(dtype=torch.float64) > tolerance * scale)
        if torch.stack(exceeded).any():
            raise LoopError(
                f"the weights changed inside {location}, which each replica runs a different number of "
                f"times. Undo the change there, or make it outside {location}."
            )
        foreach_copy(shards, self._copies)

    def _get_shards(self) -> list[Tensor]:
        return list(map(to_local, self._parameters))  # not cached, because the loop may assign `.data`


class WeightAccess(Enum):
    """What the loop does with the weights inside a micro-batch."""

    UNKNOWN = auto()
    READ_ONLY = auto()  # other threads may hash and copy the weights during a micro-batch
    PERTURBED = auto()


class WeightGuard:
    """Detects whether micro-batches perturb the weights, and if so restores them after each one."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self.access = WeightAccess.UNKNOWN
        self._parameters = list(parameters)
        self._trainable: Sequence[Tensor] = ()
        self._versions: list[int] = []
        self._backup: WeightBackup | None = None
        self._comparisons: list[Tensor] = []

    def begin_step(self, trainable: Sequence[Tensor], buffers: Sequence[Tensor]) -> None:
        """While `access` is unknown, `buffers` hold a copy of `trainable` during the first micro-batch."""
        self._trainable = trainable
        self._versions = read_versions(self._parameters)
        if self.access is not WeightAccess.READ_ONLY:
            self._backup = None  # release the old copy before allocating a new one
            self._backup = WeightBackup(trainable, buffers if self.access is WeightAccess.UNKNOWN else None)

    @property
    def is_using_buffers(self) -> bool:
        return self.access is WeightAccess.UNKNOWN and self._backup is not None

    def release_buffers(self) -> None:
        """Move the copy out of the buffers of `begin_step`, before the first micro-batch writes to them."""
        if self.is_using_buffers:
            self._backup = WeightBackup(self._trainable)

    def begin_backward(self) -> None:
        if self.access is WeightAccess.UNKNOWN and self._backup:
            self._comparisons.append(self._backup.compare())

    def end_micro_batch(self) -> None:
        if not self._backup:
            return
        if self.access is WeightAccess.PERTURBED:
            self._backup.undo_rounding("step.batches()")
            return
        backup, self._backup = self._backup, None
        self._comparisons.append(backup.compare())
        if self._has_new_versions() or any(differs.is_cpu and differs for differs in self._comparisons):
            backup.undo_rounding("step.batches()")
            self.access = WeightAccess.PERTURBED
            self._backup = WeightBackup(self._trainable)

    def update_access(self) -> bool:
        """Update `access` after the micro-batches. Return whether it has just become `PERTURBED`."""
        if self.access is WeightAccess.PERTURBED:
            return False
        is_perturbed = self._has_new_versions() or any(self._comparisons)
        if is_perturbed:
            self.access = WeightAccess.PERTURBED
        elif self._comparisons:
            self.access = WeightAccess.READ_ONLY
        self._backup = None
        self._comparisons = []
        return is_perturbed

    def _has_new_versions(self) -> bool:
        return read_versions(self._parameters) != self._versions
