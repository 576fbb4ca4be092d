"""Collectives for small typed values between the ranks of the default process group, without pickle."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from msgspec import msgpack

from everstep.checkpoint import tensor_utils
from everstep.checkpoint.format import CheckpointError, CorruptCheckpointError, StorageError

_FRAME_BYTES = 1024  # most messages fit in this size, and then need only one all-gather
_LENGTH_BYTES = 8
# If ranks fail differently, all raise the error that comes last here.
_ERROR_TYPES = (CorruptCheckpointError, StorageError, CheckpointError)


class ObjectCollectives:
    """Collectives over all ranks of the default process group, or over this process if there is no group."""

    def __init__(self, timeout_s: float) -> None:
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self.size = dist.get_world_size() if dist.is_initialized() else 1
        # A separate group, so that these collectives can't be matched with the model's.
        self._group: Any = None
        if self.size > 1:
            self._group = dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout_s))

    def all_gather_object[T](self, value: T, value_type: Any) -> list[T]:
        """Return the `value` of every rank, in rank order. `value_type` is the type that msgspec decodes."""
        if self._group is None:
            return [value]
        body = msgpack.encode(value)
        message = len(body).to_bytes(_LENGTH_BYTES) + body
        frames = self._all_gather(message, _FRAME_BYTES)
        ends = [_LENGTH_BYTES + int.from_bytes(frame[:_LENGTH_BYTES]) for frame in frames]
        if max(ends) > _FRAME_BYTES:
            frames = self._all_gather(message, max(ends))
        return [
            msgpack.decode(frame[_LENGTH_BYTES:end], type=value_type)
            for frame, end in zip(frames, ends, strict=True)
        ]

    def run_collectively[T](
        self, action: Callable[[], T], shared_errors: type[Exception] = CheckpointError
    ) -> T:
        """Run `action` on every rank. If it raises a `CheckpointError` on one rank, raise that on all ranks.

        Any other instance of `shared_errors` propagates on its own rank, and becomes a `CheckpointError` on
        the other ranks.
        """
        failure = None
        try:
            result = action()
        except CheckpointError as error:
            matches = [isinstance(error, error_type) for error_type in _ERROR_TYPES]
            failure = (matches.index(True), str(error))
        except shared_errors as error:
            failure = (_ERROR_TYPES.index(CheckpointError), f"rank {self.rank} raised {error!r}")
            self.all_gather_object(failure, tuple[int, str] | None)
            raise
        failures = list(filter(None, self.all_gather_object(failure, tuple[int, str] | None)))
        if failures:
            type_index, message = max(failures)
            raise _ERROR_TYPES[type_index](message)
        return result

    def run_on_rank0[T](
        self, action: Callable[[], T], value_type: Any, shared_errors: type[Exception] = CheckpointError
    ) -> T:
        """Run `action` on rank 0, and return its result on all ranks. Errors are as in `run_collectively`."""
        local_result = self.run_collectively(lambda: action() if self.rank == 0 else None, shared_errors)
        result: Any = self.all_gather_object(local_result, value_type | None)[0]
        return result  # type: ignore[no-any-return]

    def _all_gather(self, message: bytes, size: int) -> list[bytes]:
        frames = [torch.empty(size, dtype=torch.uint8) for _ in range(self.size)]
        dist.all_gather(frames, tensor_utils.from_bytes(message[:size].ljust(size, b"\0")), group=self._group)
        return [frame.numpy().tobytes() for frame in frames]
