"""Reads a run's last rollback from its event log, so that no later command uses a suspect checkpoint."""

from collections.abc import Iterable

import msgspec
from msgspec import Struct

from everstep.checkpoint.catalog import CheckpointName
from everstep.goodput.events import Event, find_last_events
from everstep.launch.run_state.run_dir import RunDir
from everstep.recovery.failure_messages import describe_suspect_steps


class RollbackEvent(Struct, frozen=True):
    step: int
    trusted_step: int
    branch: int
    trusted_steps: dict[int, int]
    has_checkpoint: bool

    def is_pending(self, names: Iterable[CheckpointName]) -> bool:
        """Return True if none of the run's snapshots in `names` is from after the rollback."""
        return all(name.branch < self.branch for name in names)

    def select_trusted(self, names: Iterable[CheckpointName]) -> list[CheckpointName]:
        return [name for name in names if name.step <= self.trusted_steps.get(name.branch, -1)]

    def describe_missing_checkpoint(self) -> str:
        suspect_steps = describe_suspect_steps(self.trusted_step, self.step)
        return f"the run has no checkpoint from before its failed audit. {suspect_steps}"


def read_last_rollback(run_dir: RunDir) -> RollbackEvent | None:
    events = find_last_events(run_dir.events, "rolled_back")
    return parse_rollback(events[0]) if events else None


def parse_rollback(event: Event) -> RollbackEvent:
    return msgspec.convert(event, RollbackEvent, str_keys=True)
