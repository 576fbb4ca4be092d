"""The controller's record of each replica: its state, when it restarts, and on which hosts."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from enum import StrEnum, auto

from msgspec import Struct, field

from everstep.goodput import event_types
from everstep.recovery.assignment import Member
from everstep.recovery.controller.actions import LogEvent
from everstep.recovery.controller.config import EXTENDED_TIMEOUT_FACTOR, ControllerConfig
from everstep.recovery.controller.hosts import HostRegistry
from everstep.recovery.controller.placement import Racks
from everstep.recovery.errors import InputError
from everstep.recovery.protocol import Committed, Failure, StartRequest
from everstep.recovery.store_address import Address

STABLE_STEP_COUNT = 10  # an incarnation that commits this many new steps is not in a crash loop
FIRST_BACKOFF_S = 0.25  # keeps a restart from competing with the survivors' retry of the step
MAX_BACKOFF_S = 30.0
_GPU_ERROR_DELAY_S = 0.5  # for a health monitor to receive an Xid error and read the GPU's state

_STACK_DUMP_CAUSES = ("frozen", "hung", "unreachable", "slow", "timeout")
# If a replica fails for one of these causes before it commits a step, its host may be at fault.
_POSSIBLE_HOST_CAUSES = ("died", "raised", "refused", "timeout", "diverged")


class ReplicaLifecycle(StrEnum):
    DOWN = auto()  # waiting for its backoff or for hosts, or drained
    STARTING = auto()  # placed on hosts
    READY = auto()  # has asked to join the quorum
    DONE = auto()  # no longer needed, because the training loop has ended
    FAILED_PERMANENTLY = auto()  # the controller does not restart it


class ReplicaRecord(Struct):
    """One incarnation of a replica. `ReplicaRegistry.replace` creates the record of the next one."""

    member: Member
    status: ReplicaLifecycle = ReplicaLifecycle.DOWN
    deadline: float = 0.0  # if DOWN, when it starts; if STARTING, when it must be ready
    is_rejoining: bool = False
    consecutive_failures: int = 0
    step_count: int = 0  # committed by this incarnation
    new_step_count: int = 0  # the same, excluding steps that were repeated after a restore
    lane: int | None = None
    lane_group: int = 0  # whose lanes it prefers
    store_address: Address = ("", 0)  # of the store that its rank 0 serves, once it is READY
    lost_at: float = 0.0
    hosts: tuple[str, ...] = ()  # if DOWN, those of the previous incarnation
    exited_nodes: set[int] = field(default_factory=set)  # on which all ranks exited successfully
    # An exception and its time, held until the replica's hosts have had time to report another cause.
    deferred_failure: tuple[Failure, float] | None = None
    is_unplaced: bool = False  # its backoff has passed, and no rack has capacity
    is_drained: bool = False
    is_external: bool = False  # a user started it with torchrun, so it is never restarted
    has_injected_corruption: bool = False  # a bad gradient was injected into it
    is_faulty: bool = False  # its GPUs compute wrong gradients, and are withheld

    @property
    def backoff_factor(self) -> float:
        """This is 1 through the first failure, and doubles with each further consecutive failure."""
        return 2.0 ** min(max(self.consecutive_failures - 1, 0), 16)

    @property
    def is_running(self) -> bool:
        return self.status in (ReplicaLifecycle.STARTING, ReplicaLifecycle.READY)

    @property
    def has_state(self) -> bool:
        """Whether the replica holds the current training state."""
        if self.status is not ReplicaLifecycle.READY or self.deferred_failure:
            return False
        return self.step_count > 0 or not self.is_rejoining

    @property
    def has_failed_permanently(self) -> bool:
        return self.status is ReplicaLifecycle.FAILED_PERMANENTLY

    def get_failed_hosts(self, failure: Failure) -> tuple[str, ...]:
        return (
            self.hosts
            if failure.node_index is None
            else self.hosts[failure.node_index : failure.node_index + 1]
        )


class ReplicaRegistry(Struct):
    """The current record of every replica, indexed by replica number."""

    hosts: HostRegistry
    _config: ControllerConfig
    _records: list[ReplicaRecord]
    generation: int = 0  # the number of times that all replicas were restarted together
    has_started: bool = False  # this generation has had a quorum, so a replica that starts now rejoins
    rollback_steps: tuple[int, ...] = ()  # the last trusted step of each rollback
    _generation_started_at: float = 0.0
    _startup_s: float | None = None  # from the start of this generation to its first commit

    @classmethod
    def create(cls, config: ControllerConfig) -> "ReplicaRegistry":
        records = [ReplicaRecord(Member(replica, 0)) for replica in range(config.replica_count)]
        return cls(HostRegistry(Racks(config.placement_spec)), config, records)

    def __getitem__(self, replica: int) -> ReplicaRecord:
        return self._records[replica]

    def __iter__(self) -> Iterator[ReplicaRecord]:
        return iter(self._records)

    def __len__(self) -> int:
        return len(self._records)

    def require_replica(self, replica: int) -> ReplicaRecord:
        """Return the record of a replica that a user named, or raise `InputError`."""
        if not 0 <= replica < len(self):
            raise InputError(f"there is no replica {replica}: the job has 0 to {len(self) - 1}")
        return self[replica]

    def get_running(self, member: Member) -> ReplicaRecord | None:
        """Return the record of `member`, or None if that incarnation is not running."""
        record = self[member.replica]
        return record if record.member == member and record.is_running else None

    def may_start(self, record: ReplicaRecord) -> bool:
        return (
            record.status is ReplicaLifecycle.DOWN
            and not record.is_drained
            and bool(self.hosts.racks.find_free_hosts(record.hosts))
        )

    def must_leave(self, record: ReplicaRecord) -> bool:
        """Return True if the replica is running, and it or one of its hosts is being drained."""
        if not record.is_running:
            return False
        return record.is_drained or any(self.hosts.by_name[name].is_draining for name in record.hosts)

    def get_rank_host(self, record: ReplicaRecord, rank: int) -> str:
        return record.hosts[rank * len(record.hosts) // self._config.rank_count]

    def start_due_replicas(self, now: float) -> Iterator[LogEvent]:
        """Place every replica whose backoff has passed."""
        racks = self.hosts.racks
        down = [record for record in self if record.status is ReplicaLifecycle.DOWN and not record.is_drained]
        if not down:
            return
        deprioritized = [name for name, host in self.hosts.by_name.items() if host.is_deprioritized]
        if deprioritized and not all(racks.find_free_hosts(record.hosts) for record in down):
            self._clear_deprioritized(deprioritized)
        reserved_racks = {
            racks.rack_by_host[record.hosts[0]] for record in down if record.hosts and now < record.deadline
        }
        # Replicas whose previous rack has capacity go first, so that no other replica takes that capacity.
        for record in sorted(down, key=lambda record: not racks.has_capacity_in_last_rack(record.hosts)):
            if now < record.deadline:
                continue
            member = record.member
            if hosts := racks.find_free_hosts(record.hosts, reserved_racks):
                rack = racks.rack_by_host[hosts[0]]
                tier = racks.get_tier(record.hosts, hosts)
                yield LogEvent(event_types.Placed(member.replica, member.incarnation, hosts, rack, tier))
                self._start_replica(record, hosts, now)
            elif not record.is_unplaced:
                record.is_unplaced = True
                previous_rack = racks.rack_by_host[record.hosts[0]] if record.hosts else None
                yield LogEvent(event_types.Unplaced(member.replica, member.incarnation, previous_rack))

    def admit_external(self, host: str, now: float) -> None:
        """Start an external replica, reusing the number of one that has left if there is one."""
        record = next(
            (record for record in self if record.is_external and record.has_failed_permanently), None
        )
        if record is None:
            record = ReplicaRecord(Member(len(self), 0), is_external=True)
            self._records.append(record)
        record.consecutive_failures = 0
        record.lost_at = now
        record.is_drained = False
        self._start_replica(record, (host,), now)

    def on_first_commit(self, now: float) -> None:
        """Measure the startup time, and derive the deadlines of the starting replicas from it."""
        self._startup_s = now - self._generation_started_at
        for record in self:
            if record.status is ReplicaLifecycle.STARTING:
                record.deadline = now + self._get_startup_timeout_s(record)

    def on_commit(self, report: Committed, now: float, *, is_first: bool, is_new: bool) -> Iterator[LogEvent]:
        """Record a step, which `is_first` in its generation, and `is_new` unless a restore repeats it."""
        for member, lane in zip(report.members, report.lanes, strict=True):
            record = self.get_running(member)
            if not record:
                continue
            if record.is_rejoining and record.step_count == 0:
                away_s = now - record.lost_at
                yield LogEvent(
                    event_types.Rejoined(member.replica, member.incarnation, report.step, lane, away_s)
                )
            elif lane is not None and lane != record.lane and not is_first:
                rack = self.hosts.racks.rack_by_host[record.hosts[0]]
                yield LogEvent(
                    event_types.TookOver(
                        member.replica, member.incarnation, report.step, lane, rack, "reserve"
                    )
                )
            record.lane = lane
            record.step_count += 1
            if is_new:
                record.new_step_count += 1
            if record.new_step_count >= STABLE_STEP_COUNT:
                record.consecutive_failures = 0

    def may_be_hardware_fault(self, record: ReplicaRecord) -> bool:
        """Return True if an exception could come from a failed GPU, or from a dead rank on another host."""
        return len(record.hosts) > 1 or self.hosts.by_name[record.hosts[0]].health is not None

    def have_all_hosts_reported(self, record: ReplicaRecord, failed_at: float) -> bool:
        """Return True if each host has sent a heartbeat late enough to show a fault at `failed_at`."""
        earliest = failed_at + self._config.heartbeat_s + _GPU_ERROR_DELAY_S
        return all(self.hosts.by_name[name].last_heartbeat_at > earliest for name in record.hosts)

    def schedule_restart(self, record: ReplicaRecord, failure: Failure, now: float) -> ReplicaRecord:
        """Return the record of the next incarnation, which is FAILED_PERMANENTLY if it may not restart."""
        successor = self.replace(record, dump_stacks=failure.cause in _STACK_DUMP_CAUSES)
        successor.consecutive_failures = record.consecutive_failures + 1
        successor.deadline = now + min(FIRST_BACKOFF_S * successor.backoff_factor, MAX_BACKOFF_S)
        successor.lost_at = now if record.step_count or not record.lost_at else record.lost_at
        changes_hosts = False
        if not record.step_count and failure.cause in _POSSIBLE_HOST_CAUSES:
            changes_hosts = self._deprioritize_hosts(record, failure)
        is_over_budget = successor.consecutive_failures > self._config.max_restarts
        if record.is_faulty and not record.is_external:
            successor.status = ReplicaLifecycle.FAILED_PERMANENTLY
            successor.is_faulty = True
            self.hosts.withhold_gpus(record.hosts, record.member)
        elif is_over_budget or (failure.cause == "refused" and not changes_hosts):
            successor.status = ReplicaLifecycle.FAILED_PERMANENTLY
        return successor

    def reinstate(self, record: ReplicaRecord) -> None:
        """Allow a permanently failed replica to start again."""
        if record.is_faulty:
            self.hosts.release_gpus(record.hosts, record.member.replica)
        record.status = ReplicaLifecycle.DOWN
        record.consecutive_failures = 0
        record.is_faulty = False

    def restart_all(self) -> None:
        """Begin a new generation."""
        for record in self:
            if record.is_running or record.status is ReplicaLifecycle.DONE:
                self.replace(record)
        self.generation += 1
        self.has_started = False
        self._startup_s = None

    def replace(self, record: ReplicaRecord, *, dump_stacks: bool = False) -> ReplicaRecord:
        """Terminate the incarnation of `record`, and return the record of the next one."""
        member = record.member
        self.hosts.remove_replica(record.hosts, member, dump_stacks=dump_stacks)
        successor = ReplicaRecord(
            Member(member.replica, member.incarnation + 1),
            status=ReplicaLifecycle.FAILED_PERMANENTLY if record.is_external else ReplicaLifecycle.DOWN,
            consecutive_failures=record.consecutive_failures,
            hosts=record.hosts,
            is_drained=record.is_drained,
            is_external=record.is_external,
        )
        self._records[member.replica] = successor
        return successor

    def retire(self, record: ReplicaRecord) -> None:
        """Terminate a replica without a restart, after the training loop has ended."""
        self.hosts.remove_replica(record.hosts, record.member)
        record.status = ReplicaLifecycle.DONE

    def _deprioritize_hosts(self, record: ReplicaRecord, failure: Failure) -> bool:
        """Avoid the hosts of a failed start, and return True, if other hosts are free.

        This keeps one bad host from exhausting the restart budget of one replica after another.
        """
        names = record.get_failed_hosts(failure)
        for name in names:
            self.hosts.set_flags(name, is_deprioritized=True)
        if self.hosts.racks.find_free_hosts(record.hosts):
            return True
        self._clear_deprioritized(names)
        return False

    def _clear_deprioritized(self, names: Iterable[str]) -> None:
        for name in names:
            self.hosts.set_flags(name, is_deprioritized=False)

    def _start_replica(self, record: ReplicaRecord, hosts: tuple[str, ...], now: float) -> None:
        config = self._config
        racks = self.hosts.racks
        replica_counts = Counter(other.lane_group for other in self._records if other.is_running)
        if not replica_counts:
            self._generation_started_at = now
        preferred_lane = record.member.replica * config.lane_count // config.working_count
        record.lane_group = racks.choose_lane_group(hosts[0], preferred_lane, replica_counts)
        record.status = ReplicaLifecycle.STARTING
        record.is_rejoining = self.has_started
        record.hosts = hosts
        record.deadline = now + self._get_startup_timeout_s(record)
        start = StartRequest(
            record.member,
            record.is_rejoining,
            self.generation,
            racks.lane_groups,
            record.lane_group,
            rollback_steps=self.rollback_steps,
        )
        self.hosts.place_replica(hosts, start)

    def _get_startup_timeout_s(self, record: ReplicaRecord) -> float:
        config = self._config
        if self._startup_s is None:
            # A rejoining replica waits for the first commit, which has its own deadlines.
            return math.inf if record.is_rejoining else config.timeout_s
        base_timeout_s = max(EXTENDED_TIMEOUT_FACTOR * config.hang_timeout_s, 5 * self._startup_s)
        return min(config.once_timeout_s, base_timeout_s * record.backoff_factor)
