"""The side effects that the coordinator returns, and that `launch/controller/server.py` executes."""

from msgspec import Struct

from everstep.checkpoint.memory import SlotManifest
from everstep.goodput.event_types import AnyEvent
from everstep.recovery.protocol import Placement, Quorum, SnapshotRequest, WriteRequest


class _Action(Struct, frozen=True, tag=True):
    pass


class LogEvent(_Action, frozen=True):
    event: AnyEvent
    time: float | None = None  # Unix time, which the server sets before it journals the action


class EndRun(_Action, frozen=True):
    exit_code: int
    message: str = ""


class DeleteKeys(_Action, frozen=True):
    keys: list[str]


class DeleteStaleKeys(_Action, frozen=True):
    """Delete the keys of earlier quorums, now that all replicas have committed a step in `quorum_id`."""

    quorum_id: int


class SetKey(_Action, frozen=True):
    key: str
    value: bytes


class PublishSnapshot(_Action, frozen=True):
    """Mark a snapshot in memory as complete."""

    slot: str
    manifest: SlotManifest


class Reply(_Action, frozen=True):
    """Answer a user's request. `error` is the reason if it was rejected."""

    request: str
    error: str | None = None
    targets: tuple[str, ...] = ()  # descriptions, such as "replica 1"
    fault_ids: tuple[str, ...] = ()


class KillProcess(_Action, frozen=True):
    """SIGKILL the writer or, with no pid, the controller itself."""

    pid: int | None


class Rollback(_Action, frozen=True):
    """The state after `trusted_step` is suspect. The coordinator passes this to the checkpoint scheduler."""

    trusted_step: int
    failed_step: int  # the one whose audit found the fault
    replicas: tuple[int, ...]
    has_checkpoint: bool  # from `trusted_step` or earlier; otherwise the run starts from step 1


# These take effect outside the store, so the journal holds them and a restarted controller replays them.
DurableAction = LogEvent | EndRun | PublishSnapshot | Reply
Action = (
    DurableAction
    | Quorum
    | Placement
    | SnapshotRequest
    | WriteRequest
    | SetKey
    | DeleteKeys
    | DeleteStaleKeys
    | KillProcess
    | Rollback
)
