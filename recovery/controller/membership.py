"""The run's phase and quorum, and the operations that change them."""

from collections.abc import Collection
from enum import Enum, auto
from typing import Any

from msgspec import Struct, field, msgpack, structs

from everstep.checkpoint.format import CheckpointRef
from everstep.goodput import event_types
from everstep.recovery import protocol, store_keys
from everstep.recovery.assignment import Member
from everstep.recovery.controller.actions import Action, EndRun, LogEvent, Rollback, SetKey
from everstep.recovery.controller.audit_history import AuditHistory, RollbackTargets
from everstep.recovery.controller.config import ControllerConfig
from everstep.recovery.controller.failure_policy import FailurePolicy
from everstep.recovery.controller.hosts import HostRegistry
from everstep.recovery.controller.replicas import ReplicaLifecycle, ReplicaRecord, ReplicaRegistry
from everstep.recovery.controller.stragglers import StragglerDetector
from everstep.recovery.errors import EXIT_FAILED, EXIT_FINISHED, EXIT_STOPPED
from everstep.recovery.failure_messages import describe_failure, describe_suspect_steps
from everstep.recovery.grid import Grid, GridMember, arrange_grid
from everstep.recovery.protocol import Committed, Failure, Quorum


class RunPhase(Enum):
    """The phases advance in this order. `Membership.restart_all` returns to STARTING, except from ENDED."""

    STARTING = auto()  # this generation has committed no step
    TRAINING = auto()
    FINISHING = auto()  # the training loop has ended, and the code after it is running
    ENDED = auto()  # the exit code is decided, though the last checkpoint may still be in progress


class Membership(Struct, dict=True):
    """The state that `handlers.py` updates. Operations append their side effects to `actions`."""

    config: ControllerConfig
    replicas: ReplicaRegistry
    quorum: Quorum = Quorum(0, ())
    phase: RunPhase = RunPhase.STARTING
    is_stop_requested: bool = False  # not a phase, because a stop passes through the phases as a finish does
    finish_deadline: float = 0.0  # for the code after the loop, in FINISHING
    success_exit_code: int = EXIT_FINISHED

    step: int = 0  # the last committed or restored step
    max_step: int = 0  # the highest step committed in this launch, which a restore does not lower
    last_commit: Committed | None = None
    checkpoint: str | None = None  # the location of the last durable checkpoint
    first_step: bytes | None = None  # the encoded `FirstStep`, once this generation has committed a step
    restored_first_step: bytes = b""  # the same, from the restored snapshot
    restored_sources: set[CheckpointRef] = field(default_factory=set)  # in this generation
    fingerprint: dict[str, str] | None = None

    failure_policy: FailurePolicy = field(default_factory=FailurePolicy)
    stragglers: StragglerDetector = field(default_factory=StragglerDetector)
    audit_history: AuditHistory = field(default_factory=AuditHistory)
    rollback: Rollback | None = None  # until a step has been committed after it
    communicator_failure_count: int = 0  # since the last commit or ejection
    below_min_replicas_since: float | None = None

    term: int = 0  # the number of controller restarts
    disconnected: set[Member] = field(default_factory=set)  # members that have yet to reconnect in this term
    reconnect_deadline: float = 0.0

    def __post_init__(self) -> None:
        # These last for one report. They are not fields, so that the journal does not store them.
        self.now = 0.0
        self.actions: list[Action] = []

    @classmethod
    def create(cls, config: ControllerConfig) -> "Membership":
        return cls(
            config,
            ReplicaRegistry.create(config),
            Quorum(0, (), are_audits_enabled=config.are_audits_enabled),
        )

    @property
    def hosts(self) -> HostRegistry:
        return self.replicas.hosts

    @property
    def has_ended(self) -> bool:
        return self.phase is RunPhase.ENDED

    @property
    def is_ending(self) -> bool:
        return self.phase in (RunPhase.FINISHING, RunPhase.ENDED)

    def get_initial_store_actions(self) -> list[Action]:
        """Return the actions that populate an empty store, and mark every placement for publication."""
        self.hosts.changed.update(self.hosts.by_name)
        set_term = SetKey(store_keys.TERM_KEY, str(self.term).encode())
        return [self.quorum, *self.get_first_step_actions(), set_term]

    def get_first_step_actions(self) -> list[Action]:
        """Return the action that publishes the results of step 1, for which rejoining replicas wait."""
        if self.first_step is None:
            return []
        encoded = self.first_step or msgpack.encode(protocol.FirstStep())
        return [SetKey(store_keys.get_first_step_key(self.replicas.generation), encoded)]

    def start_if_all_ready(self) -> None:
        """Publish the first quorum of this generation, once no further replica is about to become ready."""
        if self.replicas.has_started or self.has_ended:
            return
        if any(
            record.status is ReplicaLifecycle.STARTING
            or record.deferred_failure
            or self.replicas.may_start(record)
            for record in self.replicas
        ):
            return
        ready = tuple(record.member for record in self.replicas if record.status is ReplicaLifecycle.READY)
        if ready:
            self.replicas.has_started = True
            self.log_event(event_types.Started(self.fingerprint, self.hosts.racks.lane_groups))
            self.publish_quorum(members=ready)

    def restart_all(self, failure_message: str) -> None:
        """Restart all replicas from the newest snapshot, or else end the run with `failure_message`."""
        if self.is_stop_requested:
            self.end_run(EXIT_STOPPED)
            return
        if not self.config.saves_checkpoints or self._have_all_failed_permanently():
            self.end_run(EXIT_FAILED, failure_message)
            return
        self.log_event(event_types.Restarting(self.step))
        self.replicas.restart_all()
        if not self.has_ended:
            self.phase = RunPhase.STARTING
        self.stragglers = StragglerDetector()
        self.first_step = None
        self.step = 0
        self.restored_sources.clear()
        self.publish_quorum(members=(), is_finished=False)

    def begin_rollback(self, replicas: Collection[int], failed_step: int) -> Rollback | None:
        """Distrust the steps that `replicas` contributed to since their last passed audits, if any."""
        history = self.audit_history
        suspect_steps = [step for replica, step in history.first_suspect_steps.items() if replica in replicas]
        if not suspect_steps:
            return None
        trusted_step = min(suspect_steps) - 1
        has_checkpoint = history.has_checkpoint_through(trusted_step)
        self.rollback = Rollback(trusted_step, failed_step, tuple(sorted(replicas)), has_checkpoint)
        self.replicas.rollback_steps += (trusted_step,)
        self.checkpoint = None
        self.failure_policy.losses.clear()
        history.discard_after(trusted_step)
        self.actions.append(self.rollback)
        return self.rollback

    def describe_rollback(self, problem: str) -> str:
        assert self.rollback
        rollback = self.rollback
        suspect_steps = describe_suspect_steps(rollback.trusted_step, rollback.failed_step)
        replicas = ", ".join(map(str, rollback.replicas))
        return (
            f"replica {replicas} computes wrong gradients. {suspect_steps} "
            f"The run can't roll back: {problem}."
        )

    def get_rollback_targets(self) -> RollbackTargets | None:
        """Return None if no audit can make the run roll back."""
        if not self.quorum.are_audits_enabled or len(self.replicas) == 1:
            return None
        present = []
        absent = []  # these may stay away for days, so they must not hold back the others' target
        for record in self.replicas:
            if record.is_running or self.replicas.may_start(record):
                present.append(record.member.replica)
            elif not record.has_failed_permanently:
                absent.append(record.member.replica)
        return self.audit_history.get_targets(present, absent)

    def get_draining_members(self, members: tuple[Member, ...]) -> tuple[Member, ...]:
        return tuple(member for member in members if self.replicas.must_leave(self.replicas[member.replica]))

    def drain_replica(self, record: ReplicaRecord) -> None:
        """Remove a replica now, without counting a failure against it."""
        member = record.member
        self.log_event(event_types.Drained(member.replica, member.incarnation, self.step, record.hosts[0]))
        self.stragglers.reset_replica(member.replica)
        successor = self.replicas.replace(record)
        successor.lost_at = self.now
        if member in self.quorum.members:
            self.publish_quorum(members=self.get_members_without(member))
            if not self.quorum.members:
                self.restart_all("no replica is left")

    def eject(self, record: ReplicaRecord, failure: Failure) -> None:
        """Remove a failed replica and schedule its restart, unless the failure policy ends the run."""
        if end := self._decide_on_failure(record, failure):
            self.end_run(end.exit_code, end.message)
            return
        member = record.member
        is_finishing = self.phase is RunPhase.FINISHING
        self.log_event(
            event_types.Ejected(
                member.replica,
                member.incarnation,
                step=self.step if is_finishing else self.step + 1,
                cause=failure.cause,
                summary=failure.summary,
                hosts=record.get_failed_hosts(failure),
            )
        )
        self.communicator_failure_count = 0
        self.stragglers.reset_replica(member.replica)
        successor = self.replicas.schedule_restart(record, failure, self.now)
        if successor.has_failed_permanently:
            self.log_event(
                event_types.GaveUp(
                    member.replica, member.incarnation, self.step + 1, record.consecutive_failures
                )
            )
        elif is_finishing:
            successor.status = ReplicaLifecycle.DONE

        was_last_member = False
        if member in self.quorum.members:
            self.publish_quorum(members=self.get_members_without(member))
            was_last_member = not self.quorum.members
        if was_last_member and self.quorum.is_leader_done:
            self.end_run(self.success_exit_code)
        elif was_last_member or self._have_all_failed_permanently():
            self.restart_all(
                describe_failure(f"no replica is left. The last was replica {member.replica}", failure)
            )
        else:
            self.start_if_all_ready()

    def _decide_on_failure(self, record: ReplicaRecord, failure: Failure) -> EndRun | None:
        # The failure of a replica that is still recovering is no reason to stop the others.
        if record.is_rejoining and record.step_count == 0 and failure.step <= 1:
            return None
        # An error before an incarnation's first micro-batch may be specific to its host (a missing file).
        is_host_specific = self.config.can_fail_over and not record.step_count and failure.micro_batch is None
        return self.failure_policy.decide_on_failure(
            record.member,
            failure,
            source=str(record.get_failed_hosts(failure) if is_host_specific else record.member),
            # The signal that stops a job may also have killed a process that the script needs.
            is_stopping=self.is_stop_requested and self.phase is not RunPhase.FINISHING,
            is_after_loop=self.quorum.is_leader_done,
            max_step=self.max_step,
            now=self.now,
        )

    def _have_all_failed_permanently(self) -> bool:
        return all(record.has_failed_permanently for record in self.replicas)

    def get_members_without(self, member: Member) -> tuple[Member, ...]:
        return tuple(other for other in self.quorum.members if other != member)

    def publish_quorum(self, **changes: Any) -> None:
        """Publish the next quorum with `changes`, and recompute the fields that depend on its members."""
        quorum = structs.replace(self.quorum, quorum_id=self.quorum.quorum_id + 1, **changes)
        members = quorum.members
        min_replicas = self.config.min_replicas
        is_paused = 0 < len(members) < min_replicas and not (self.is_stop_requested or quorum.is_finished)
        if is_paused != self.quorum.is_paused:
            event_type = event_types.Paused if is_paused else event_types.Unpaused
            self.log_event(event_type(step=self.step + 1, replicas=len(members), needed=min_replicas))
        draining = self.get_draining_members(members)
        self.quorum = structs.replace(
            quorum,
            grid=self._arrange_grid(quorum, draining),
            demoted=tuple(member for member in quorum.demoted if member in members),
            draining=draining,
            is_paused=is_paused,
        )
        self.actions.append(self.quorum)

    def reset_connections(self) -> None:
        """Abort the current quorum, and have all process groups connect again."""
        quorum_id = self.quorum.quorum_id
        self.publish_quorum(aborted_through_quorum_id=quorum_id, reset_quorum_id=quorum_id + 1, grid=Grid())

    def _arrange_grid(self, quorum: Quorum, draining: Collection[Member]) -> Grid:
        if quorum.is_finished:
            return Grid()
        records = (self.replicas[member.replica] for member in quorum.members if member not in draining)
        replicas = (GridMember(record.member, record.lane_group, record.store_address) for record in records)
        return arrange_grid(replicas, self.hosts.racks.lane_groups, quorum.grid, quorum.quorum_id)

    def log_event(self, event: event_types.AnyEvent) -> None:
        self.actions.append(LogEvent(event))

    def end_run(self, exit_code: int, message: str = "", *, dump_stacks: bool = False) -> None:
        """Enter ENDED and terminate all replicas. Only the first call has an effect."""
        if self.has_ended:
            return
        self.phase = RunPhase.ENDED
        self.disconnected = set()
        for record in self.replicas:  # they must not keep training while the last checkpoint is written
            self.hosts.remove_replica(record.hosts, record.member, dump_stacks=dump_stacks)
        self.actions.append(EndRun(exit_code, message))
