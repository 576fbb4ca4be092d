"""The messages between the controller and the agents, replicas, checkpoint writer and commands.

Reports (`AnyReport`) go to the controller through a queue in its store. The controller publishes a `Quorum`
and a `SnapshotRequest` for the replicas, a `Placement` for each agent, and a `WriteRequest` for the writer.
"""

import math
from collections.abc import Iterable
from enum import IntEnum
from typing import Literal

from msgspec import Struct, field

from everstep.checkpoint.format import CheckpointRef, UnauditedSteps
from everstep.recovery.assignment import Fault, Member
from everstep.recovery.grid import Grid
from everstep.recovery.store_address import Address


class ActivityPhase(IntEnum):
    """What a rank is executing. The phase of a replica is the maximum over its ranks."""

    WAITING_FOR_RANKS = 0  # waiting for another rank of the same replica
    WAITING_FOR_REPLICAS = 1  # waiting for other replicas
    COMPUTING = 2
    LOADING = 3
    USER_CODE = 4  # the script's own code, outside step.batches()
    LEADER_CODE = 5  # the script's own code, on the leader
    IN_ONCE = 6  # in job.once


class ReplicaProgress(Struct, frozen=True, array_like=True):
    member: Member
    phase: ActivityPhase
    progress_count: int  # changes with any progress
    quorum_id: int  # of the last rendezvous that it joined
    is_busy: bool = False  # it has made no progress for a while, but uses a CPU or a disk
    node_index: int = 0  # the index of this host among the replica's hosts
    port: int = 0  # of the replica's own store, on its first host


class Health(Struct, frozen=True, array_like=True):
    """The health monitor's assessment of a host's GPUs. The state "fit" means healthy."""

    state: Literal["checking", "fit", "warning", "failure"] = "checking"
    reason: str = ""
    gpu_count: int = 0
    min_limit_w: float = 0.0  # the minimum power limit of one GPU
    power_error: str = ""
    failed_gpu_groups: tuple[int, ...] = ()


class Heartbeat(Struct, frozen=True, tag=True):
    host: str
    agent_pid: int
    boot_count: int = 0  # increases each time that all of the host's processes restart
    address: tuple[str, int] | None = None  # for other hosts' probes
    progress_reports: tuple[ReplicaProgress, ...] = ()
    last_fault_number: int = 0  # of the last `FaultRequest` that the agent handled
    unreachable_hosts: tuple[str, ...] | None = (
        None  # the hosts that failed the probe; None until a probe completes
    )
    rack: str = ""  # its NVLink domain, if that spans several hosts
    building: str = ""
    health: Health | None = None  # None if the host has no health monitor
    has_preemption_notice: bool = False  # a scheduler signalled that it will reclaim the host
    is_external: bool = False  # the sender is a replica that a user started with torchrun, not an agent
    silent_peers: dict[str, float] = {}  # the seconds for which each has not replied to probes


class StartRequest(Struct, frozen=True):
    """The fields of `Assignment` that the controller chooses for each start of a replica."""

    member: Member
    is_rejoining: bool
    generation: int = 0
    lane_groups: tuple[int, ...] = ()
    lane_group: int = 0
    node_index: int = 0
    # The replica's own store. Its hosts other than the first wait until this is set.
    store_address: tuple[str, int] | None = None
    rollback_steps: tuple[int, ...] = ()


class FaultRequest(Struct, frozen=True):
    """A fault that an agent injects itself or forwards to a rank."""

    number: int
    id: str
    fault: Fault
    member: Member | None = None
    all_ranks: bool = False


class Placement(Struct, frozen=True):
    """The desired state of a host. Its agent starts missing replicas and terminates all others."""

    host: str
    boot_count: int = 0
    starts: tuple[StartRequest, ...] = ()
    stack_dumps: tuple[Member, ...] = ()  # their stacks are logged before they are terminated
    fault_requests: tuple[FaultRequest, ...] = ()
    probe_targets: dict[str, tuple[str, int]] = {}  # the hosts to probe for the cause of a deadlock
    monitored_peers: dict[str, tuple[str, int]] = {}  # the hosts to probe at all times
    faulty_members: tuple[Member, ...] = ()  # no other replica may use the GPUs on which these ran


class Quorum(Struct, frozen=True):
    """A numbered list of the participating replicas, in join order. Only the controller creates one."""

    quorum_id: int
    members: tuple[Member, ...]
    aborted_through_quorum_id: int = 0  # work in this quorum or an earlier one is cancelled
    is_finished: bool = False  # the controller knows that the loop has ended
    is_leader_done: bool = False  # one replica has run the code after the loop to its end
    term: int = 0  # the number of controller restarts after which all members have reconnected
    demoted: tuple[Member, ...] = ()  # stragglers, which get no lane if a spare is available
    draining: tuple[Member, ...] = ()  # draining; they leave at the next step boundary
    is_paused: bool = False  # there are fewer members than `min_replicas`, so no new step begins
    are_audits_enabled: bool = True
    grid: Grid = Grid()  # of the members that are not draining
    reset_quorum_id: int = 0  # process groups that were formed in an earlier quorum must not be used

    def invalidates(self, quorum_id: int, participants: Iterable[Member]) -> bool:
        """Return True if work in `quorum_id` must abort. An added member alone does not abort a step."""
        if self.aborted_through_quorum_id >= quorum_id:
            return True
        return self.quorum_id != quorum_id and not set(self.members).issuperset(participants)


class SlotLease(Struct, frozen=True):
    """Permission to write one snapshot to the directory `slot`. `number` increases with each lease."""

    number: int
    slot: str


class SnapshotRequest(Struct, frozen=True):
    """The controller's requests for snapshots. A step's commit decision applies them to all replicas."""

    leases: tuple[SlotLease, ...] = ()
    is_due: bool = False  # use the first lease now, if it is still unused
    stop: bool = False
    final: Literal["not due", "requested", "resolved"] = "not due"  # the snapshot after the loop

    def get_next_lease(self, last_lease_number: int) -> SlotLease | None:
        return next((lease for lease in self.leases if lease.number > last_lease_number), None)

    def choose_lease(self, step: int, last_lease_number: int, every_steps: Iterable[int]) -> SlotLease | None:
        """Return the lease for a snapshot after `step`, or None if none is due or no lease is left."""
        lease = self.get_next_lease(last_lease_number)
        is_requested = self.is_due and lease in self.leases[:1]
        is_scheduled = any(step % interval == 0 for interval in every_steps)
        return lease if is_requested or is_scheduled else None


class Report(Struct, frozen=True, tag=True):
    """The base class of reports from or about one replica. They are ignored once it is ejected."""

    member: Member


class Spawned(Report, frozen=True):
    rank: int
    pid: int
    torchrun_pid: int


class Ready(Report, frozen=True):
    """A request to join the quorum. Replicas whose fingerprints differ could compute different bits."""

    fingerprint: dict[str, str]
    store_address: Address = ("", 0)  # of the store that its rank 0 serves


class Reconnected(Report, frozen=True):
    """The replica has connected in `term`, and has restored the keys that it knew from the previous store."""

    term: int


class LoopStarted(Report, frozen=True):
    """An initial member has reached its training loop with the state after `step`."""

    run_metadata: dict[str, str]
    step: int = 0
    source: CheckpointRef | None = None
    skipped: tuple[str, ...] = ()  # the error of each newer snapshot that could not be used
    differences: tuple[str, ...] = ()  # between this run's metadata and the snapshot's
    seconds: float = 0.0
    first_step: bytes = b""
    ended: bool = False  # by `job.stop()`
    lane_groups: tuple[int, ...] = ()
    reconfigured: bool = False  # the script's changed settings were applied to the restored state
    unaudited: UnauditedSteps | None = None  # of the restored state, if a rollback could undo them


class Staged(Report, frozen=True):
    """One rank has copied its stripe of a snapshot, and has hashed the next one."""

    lease_number: int
    step: int
    rank: int
    stripe_index: int
    stripe_count: int
    ended: bool = False
    layout_checksum: bytes = b""  # the checksum of the tensor layout
    stripe_checksum: bytes = b""  # the checksum of this stripe
    next_stripe_checksum: bytes = b""  # the checksum of the next stripe, which another replica copies
    values_digest: str = ""  # the digest of the values that are not tensors
    blocked_s: float = 0.0
    busy_s: float = 0.0
    error: str | None = None


class ReconfigureRequest(Report, frozen=True):
    """A request for a new quorum, either to finish or because the communicator raised `error`."""

    quorum_id: int
    participants: tuple[Member, ...]
    error: str | None = None


class FirstStep(Struct, frozen=True):
    """The results of step 1, which a restarted replica replays as its warm-up step. Checkpoints store it."""

    loss: float = math.nan
    metrics: dict[str, float] = {}
    once_results: list[bytes] = []


AuditOutcome = Literal["passed", "not reproducible"] | None


class Committed(Report, frozen=True):
    step: int
    total: int
    quorum_id: int
    time: float
    loss: float
    samples: int
    weight: float | None
    metrics: dict[str, float]
    members: tuple[Member, ...]
    lanes: tuple[int | None, ...]  # each member's lane in the next step
    expired_keys: list[str] = field(default_factory=list)  # for the controller to delete
    first_step: bytes = b""  # in step 1, its `FirstStep`
    micro_batch_durations_s: dict[int, float] = {}  # by replica, over the micro-batches of a lane
    audit: AuditOutcome = None
    once_s: float = 0.0  # in `job.once`, during this step
    audited_replicas: tuple[int, ...] = ()  # those that passed an audit in this step
    idle_replicas: tuple[int, ...] = ()  # those that contributed no micro-batch to it


class Divergence(Struct, frozen=True):
    parts: tuple[str, ...]
    outvoted: tuple[Member, ...]  # empty if there is no reliable majority, or no replica is at fault
    cause: Literal["diverged", "corrupt", "non-finite"] = "diverged"
    samples: tuple[int, ...] = ()
    persistent: tuple[Member, ...] = ()  # the outvoted replicas that computed a wrong gradient repeatedly


class Diverged(Report, frozen=True):
    step: int
    divergence: Divergence


class StateLost(Report, frozen=True):
    """No remaining replica holds the state: all were still waiting to receive it."""


class Finished(Report, frozen=True):
    step: int
    digest: str
    members: tuple[Member, ...]
    stopped: bool = False  # by a stop request, before the last step
    was_already_finished: bool = False  # an earlier launch has finished here, and this one had nothing to do


class Injected(Struct, frozen=True, tag=True):
    id: str
    fault: Fault
    step: int
    member: Member | None = None
    host: str | None = None
    claim: bytes = b""  # a scripted fault fires only in the process whose claim the controller echoes


Cause = Literal[
    "died",
    "raised",
    "refused",
    "stalled",
    "timeout",
    "diverged",
    "frozen",
    "hung",
    "unreachable",
    "slow",
    "corrupt",
    "non-finite",
    "gpu",
]


class Failure(Struct, frozen=True):
    cause: Cause
    summary: str
    details: str = ""
    step: int = 0
    line: str = ""  # the source location of the exception
    micro_batch: int | None = None
    samples: tuple[int, ...] = ()
    node_index: int | None = None  # the index of the failed host among the replica's hosts, if known


class Exited(Report, frozen=True):
    failure: Failure | None
    node_index: int = 0  # the index of the reporting host


class Tick(Struct, frozen=True, tag=True):
    """A periodic message on which the controller checks its deadlines."""


class Restarted(Struct, frozen=True, tag=True):
    """The controller has restarted, and its store is empty."""

    moved: tuple[str, str] | None = None  # the old and the new controller host, after a failover
    is_lost: bool = False  # the old host did not step down, so it may have failed


class Stuck(Struct, frozen=True, tag=True):
    """Every replica is waiting for another."""


class Requested(Struct, frozen=True, tag=True):
    """A save or a stop that a user or a signal requested."""

    kind: Literal["save", "stop"]
    by_signal: bool = False


class Chaos(Struct, frozen=True, tag=True):
    """A request to inject a fault. If it names no replica or host, `seed` selects the target."""

    fault: Fault
    all_ranks: bool = False
    all_targets: bool = False
    host: str | None = None
    seed: int = 0
    force: bool = False


class Drain(Struct, frozen=True, tag=True):
    replica: int | None = None
    host: str | None = None
    undo: bool = False


class CordonHost(Struct, frozen=True, tag=True):
    """The controller's own decision to drain a host."""

    host: str


class WriterIdle(Struct, frozen=True, tag=True):
    """The checkpoint writer has started, or has completed its last request."""

    pid: int
    request_count: int = 0  # the number of requests that this process has received


class Saved(Struct, frozen=True, tag=True):
    step: int
    location: str
    bytes: int
    state_bytes: int
    base: str | None
    seconds: float


class SaveFailed(Struct, frozen=True, tag=True):
    step: int
    error: str


AnyReport = (
    Spawned
    | Ready
    | Reconnected
    | LoopStarted
    | Staged
    | ReconfigureRequest
    | Committed
    | Diverged
    | StateLost
    | Finished
    | Exited
    | Injected
    | Tick
    | Restarted
    | Stuck
    | Heartbeat
    | WriterIdle
    | Saved
    | SaveFailed
    | Requested
    | Chaos
    | Drain
    | CordonHost
)


class Envelope(Struct, frozen=True, array_like=True):
    """A report with a sequence number, for deduplication: the sender's start, then its report count."""

    sender: str
    sequence_number: tuple[int, int]
    report: AnyReport


class WriteRequest(Struct, frozen=True):
    """A request that the checkpoint writer save the snapshot in `slot`."""

    writer_pid: int
    number: int
    slot: str
    step: int
    skip_compression: bool  # the job is stopping, and a scheduler may kill it soon
    protected_steps: tuple[int, ...] = ()  # pruning keeps the newest checkpoint at or before each
