"""The schema of the event log: one struct for each event kind.

Kinds and field names are a public format, so they may be added but not renamed. Fields are written in the
order of their definition, after `time` and `kind`. Readers decode events as dicts (see `events.py`), because
a log may come from another version.
"""

from typing import Literal

from msgspec import UNSET, Struct, UnsetType


class BaseEvent(Struct, frozen=True, tag_field="kind"):
    @property
    def kind(self) -> str:
        return str(self.__struct_config__.tag)


class ReplicaEvent(BaseEvent, frozen=True):
    """The base class of events about one incarnation of a replica."""

    replica: int
    incarnation: int


# The launch and its end


class Launched(BaseEvent, frozen=True, tag="launched"):
    """`everstep run` started. `gpus` includes the GPUs of spares, and `working_gpus` does not."""

    version: int
    pid: int
    gpus: int
    working_gpus: int


class Started(BaseEvent, frozen=True, tag="started"):
    """All initial replicas are ready. A replica that joins later must match `fingerprint`."""

    fingerprint: dict[str, str] | None
    lane_groups: tuple[int, ...]


class Restarting(BaseEvent, frozen=True, tag="restarting"):
    """No replica holds a usable state, so all of them restart from the newest snapshot."""

    step: int


class Stopping(BaseEvent, frozen=True, tag="stopping"):
    """A user or a signal requested a stop."""

    by_signal: bool


class Stopped(BaseEvent, frozen=True, tag="stopped"):
    """The replicas agreed on the state digest after a stop request."""

    step: int
    digest: str


class Finished(BaseEvent, frozen=True, tag="finished"):
    """The replicas agreed on the state digest after the last step."""

    step: int
    digest: str


class Ended(BaseEvent, frozen=True, tag="ended"):
    """The launch is over."""

    exit_code: int
    message: str


class RequestRefused(BaseEvent, frozen=True, tag="request_refused"):
    """The controller rejected a request file."""

    reason: str


class ServiceRestarted(BaseEvent, frozen=True, tag="service_restarted"):
    """The controller, an agent (with `host` and `pid`) or the writer (with `pid`) restarted."""

    service: Literal["controller", "agent", "writer"]
    host: str | UnsetType = UNSET
    pid: int | UnsetType = UNSET


class ControllerMoved(BaseEvent, frozen=True, tag="controller_moved"):
    """The controller failed over from `old_host` to `host`."""

    host: str
    old_host: str | None


# Steps


class Step(BaseEvent, frozen=True, tag="step"):
    """A step was committed at `time`. `epoch` equals `quorum_id`: it is not a pass over the data."""

    step: int
    total: int
    quorum_id: int
    time: float
    loss: float
    samples: int
    weight: float | None
    metrics: dict[str, float]
    audit: Literal["passed", "not reproducible"] | None
    once_s: float
    epoch: int
    working: int
    spares: int


class Stuck(BaseEvent, frozen=True, tag="stuck"):
    """All replicas were waiting for each other, so the controller published a new quorum."""

    step: int


class Paused(BaseEvent, frozen=True, tag="paused"):
    """The quorum has `replicas` members, fewer than the `needed` of `min_replicas`."""

    step: int
    replicas: int
    needed: int


class Unpaused(BaseEvent, frozen=True, tag="unpaused"):
    """The run no longer waits for `min_replicas`."""

    step: int
    replicas: int
    needed: int


class AuditsOff(BaseEvent, frozen=True, tag="audits_off"):
    """Audits are disabled because the gradients appear not to be reproducible."""

    step: int


class RolledBack(BaseEvent, frozen=True, tag="rolled_back"):
    """The audit of `step` found a fault among `replicas`, so the steps after `trusted_step` are undone."""

    step: int
    trusted_step: int
    replicas: tuple[int, ...]
    branch: int
    trusted_steps: dict[int, int]
    has_checkpoint: bool


class Injected(BaseEvent, frozen=True, kw_only=True, tag="injected"):
    """An injected fault fired. A fault of a host or a service has no `replica` or `incarnation`."""

    replica: int | UnsetType = UNSET
    incarnation: int | UnsetType = UNSET
    step: int
    host: str | None
    id: str
    fault: str
    rank: int
    phase: str


# Replicas


class Placed(ReplicaEvent, frozen=True, tag="placed"):
    """The replica was assigned to `hosts`. `tier` compares them with its previous hosts."""

    hosts: tuple[str, ...]
    rack: str
    tier: str


class Unplaced(ReplicaEvent, frozen=True, tag="unplaced"):
    """No rack has capacity for the replica. `rack` is its previous rack."""

    rack: str | None


class Spawned(ReplicaEvent, frozen=True, tag="spawned"):
    """One rank process of the replica started."""

    rank: int
    pid: int
    torchrun_pid: int
    host: str


class Ready(ReplicaEvent, frozen=True, tag="ready"):
    """The replica asked to join the quorum."""


class Ejected(ReplicaEvent, frozen=True, tag="ejected"):
    """The replica failed. `hosts` has the host at fault if that is known, and otherwise all of its hosts."""

    step: int
    cause: str
    summary: str
    hosts: tuple[str, ...]


class GaveUp(ReplicaEvent, frozen=True, tag="gave_up"):
    """The replica failed permanently and will not be restarted."""

    step: int
    restarts: int


class Fenced(ReplicaEvent, frozen=True, tag="fenced"):
    """A replica that was ejected while its host was unresponsive has now been terminated."""

    host: str


class Rejoined(ReplicaEvent, frozen=True, tag="rejoined"):
    """A restarted replica committed its first step. `lane` is None for a spare."""

    step: int
    lane: int | None
    away_s: float


class TookOver(ReplicaEvent, frozen=True, tag="took_over"):
    """The replica computes `lane` from the next step."""

    step: int
    lane: int
    rack: str
    tier: str


class Straggler(ReplicaEvent, frozen=True, tag="straggler"):
    """The replica is persistently `ratio` times slower than the median replica."""

    step: int
    ratio: float


class Drained(ReplicaEvent, frozen=True, tag="drained"):
    """The replica was removed by a drain."""

    step: int
    host: str


class Draining(BaseEvent, frozen=True, tag="draining"):
    """A user requested the drain of a replica or a host."""

    replica: int | None
    host: str | None


class Undrained(BaseEvent, frozen=True, tag="undrained"):
    """A user cancelled the drain of a replica or a host."""

    replica: int | None
    host: str | None


# Hosts


class HostJoined(BaseEvent, frozen=True, tag="host_joined"):
    """The agent of a new host sent its first heartbeat."""

    host: str
    pid: int
    rack: str
    building: str


class HostLost(BaseEvent, frozen=True, tag="host_lost"):
    """The host is unresponsive or partitioned from other hosts."""

    host: str
    step: int
    summary: str


class HostBack(BaseEvent, frozen=True, tag="host_back"):
    """A lost host is reachable again."""

    host: str


class HostNoticed(BaseEvent, frozen=True, tag="host_noticed"):
    """The host received a preemption notice (SIGTERM or SIGUSR1)."""

    host: str


class HostCleared(BaseEvent, frozen=True, tag="host_cleared"):
    """A suspect host passed its health check."""

    host: str


class GpuWarning(BaseEvent, frozen=True, tag="gpu_warning"):
    """The host's monitor reported a GPU warning."""

    host: str
    reason: str


class GpuFailure(BaseEvent, frozen=True, tag="gpu_failure"):
    """The host's monitor reported a GPU failure."""

    host: str
    reason: str


class Quarantined(BaseEvent, frozen=True, tag="quarantined"):
    """The host gets no replicas until it passes a health check."""

    host: str
    reason: str


class PowerLimit(BaseEvent, frozen=True, tag="power_limit"):
    """Each of the `gpus` working GPUs may draw `watts`."""

    watts: int
    gpus: int


class PowerNotHeld(BaseEvent, frozen=True, tag="power_not_held"):
    """The power budget cannot be enforced."""

    reason: str


# Snapshots and checkpoints


class Snapshot(BaseEvent, frozen=True, tag="snapshot"):
    """A snapshot is complete in memory. The durations are the maximum over the ranks."""

    step: int
    blocked_s: float
    busy_s: float


class SnapshotFailed(BaseEvent, frozen=True, tag="snapshot_failed"):
    """A snapshot could not be staged."""

    step: int
    error: str


class StagingMoved(BaseEvent, frozen=True, tag="staging_moved"):
    """Staging failed, so later snapshots use the fallback slots in the run directory."""

    step: int
    error: str


class SaveRequested(BaseEvent, frozen=True, tag="save_requested"):
    """A user requested a checkpoint."""

    step: int


class SaveSkipped(BaseEvent, frozen=True, tag="save_skipped"):
    """A snapshot was superseded before the writer could save it."""

    step: int


class SaveFailed(BaseEvent, frozen=True, tag="save_failed"):
    """A checkpoint could not be written."""

    step: int
    error: str


class Saved(BaseEvent, frozen=True, tag="saved"):
    """A checkpoint is durable. `base` is set for a delta checkpoint."""

    step: int
    location: str
    bytes: int
    state_bytes: int
    base: str | None
    seconds: float


class Restored(BaseEvent, frozen=True, tag="restored"):
    """The replicas restored `step`. `skipped` describes each newer snapshot that was corrupt."""

    step: int
    tier: Literal["memory", "storage"]
    location: str
    skipped: tuple[str, ...]
    differences: tuple[str, ...]
    seconds: float


AnyEvent = (
    Launched
    | Started
    | Restarting
    | Stopping
    | Stopped
    | Finished
    | Ended
    | RequestRefused
    | ServiceRestarted
    | ControllerMoved
    | Step
    | Stuck
    | Paused
    | Unpaused
    | AuditsOff
    | RolledBack
    | Injected
    | Placed
    | Unplaced
    | Spawned
    | Ready
    | Ejected
    | GaveUp
    | Fenced
    | Rejoined
    | TookOver
    | Straggler
    | Drained
    | Draining
    | Undrained
    | HostJoined
    | HostLost
    | HostBack
    | HostNoticed
    | HostCleared
    | GpuWarning
    | GpuFailure
    | Quarantined
    | PowerLimit
    | PowerNotHeld
    | Snapshot
    | SnapshotFailed
    | StagingMoved
    | SaveRequested
    | SaveSkipped
    | SaveFailed
    | Saved
    | Restored
)
