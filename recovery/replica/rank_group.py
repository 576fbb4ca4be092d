"""Collectives among the ranks of one replica, which must all follow the same control flow."""

import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from msgspec import Raw, msgpack

from everstep.checkpoint.collectives import ObjectCollectives
from everstep.recovery.errors import LoopError
from everstep.recovery.protocol import ActivityPhase
from everstep.recovery.rank_status import RankStatus


class RankGroup(ObjectCollectives):
    """Each call has a `topic`, so that ranks at different calls raise `LoopError` and do not deadlock."""

    def __init__(self, timeout_s: float, device: torch.device, status: RankStatus) -> None:
        self._status = status
        if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", "1")) > 1:
            is_cuda = device.type == "cuda"
            dist.init_process_group(
                "cpu:gloo,cuda:nccl" if is_cuda else "gloo",
                timeout=timedelta(seconds=timeout_s),
                device_id=device if is_cuda else None,
            )
        super().__init__(timeout_s)

    def gather[T](self, topic: str, value: T, value_type: Any) -> list[T]:
        """Return every rank's `value`, decoded as `value_type`."""
        if self.size == 1:
            return [value]
        with self._status.enter_phase(ActivityPhase.WAITING_FOR_RANKS):
            received: list[tuple[str, Any]] = self.all_gather_object((topic, value), tuple[str, Raw])
        for rank, (remote_topic, _) in enumerate(received):
            if remote_topic != topic:
                raise LoopError(
                    f"rank {self.rank} is at {topic} while rank {rank} is at {remote_topic}. "
                    "All ranks must make the same calls on the Job: don't put one under `if job.is_leader`."
                )
        return [msgpack.decode(raw, type=value_type) for _, raw in received]

    def all_agree(self, topic: str, condition: bool) -> bool:
        """Return True if `condition` is true on every rank."""
        return all(self.gather(topic, condition, bool))

    def broadcast_from_rank0[T](self, topic: str, decide: Callable[[], T], value_type: Any) -> T:
        """Call `decide` on rank 0 only, and return its result on every rank."""
        decision: Any = self.gather(topic, decide() if self.rank == 0 else None, value_type | None)[0]
        return decision  # type: ignore[no-any-return]
