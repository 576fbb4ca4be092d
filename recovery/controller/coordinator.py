"""The entry point of the controller's state machine: it takes a report and returns actions."""

from msgspec import Struct, field

from everstep.goodput import event_types
from everstep.recovery import protocol
from everstep.recovery.controller.actions import Action, EndRun, LogEvent, Reply, Rollback
from everstep.recovery.controller.chaos import ChaosScheduler
from everstep.recovery.controller.checkpoint_scheduler import CheckpointPolicy, CheckpointScheduler
from everstep.recovery.controller.config import ControllerConfig
from everstep.recovery.controller.drain import check_drain, drain_unhealthy_hosts
from everstep.recovery.controller.failure_detector import FailureDetector
from everstep.recovery.controller.handlers import handle_report
from everstep.recovery.controller.membership import Membership, RunPhase
from everstep.recovery.controller.power import PowerBudget
from everstep.recovery.controller.replicas import ReplicaLifecycle
from everstep.recovery.errors import InputError
from everstep.recovery.protocol import AnyReport, Chaos, Drain, Envelope, Heartbeat, Quorum

_STACK_DUMP_TIMEOUT_S = 2.0  # how long the end of a run waits for agents to log stacks


class Coordinator(Struct):
    """All of the controller's state, as one value that a restarted controller decodes from the journal."""

    membership: Membership
    scheduler: CheckpointScheduler | None
    power: PowerBudget | None
    failure_detector: FailureDetector = field(default_factory=FailureDetector)
    chaos: ChaosScheduler = field(default_factory=ChaosScheduler)
    now: float = 0.0  # the seconds for which a controller has been running, excluding its pauses
    last_sequence_numbers: dict[str, tuple[int, int]] = field(default_factory=dict)  # by sender
    _pending_end: EndRun | None = None  # decided, but not yet announced to the launchers
    _end_decided_at: float = 0.0

    @classmethod
    def create(cls, config: ControllerConfig, policy: CheckpointPolicy | None) -> "Coordinator":
        power = PowerBudget(config.power_budget_w) if config.power_budget_w else None
        return cls(Membership.create(config), CheckpointScheduler.create(policy) if policy else None, power)

    def get_initial_store_actions(self) -> list[Action]:
        """Return the actions that populate an empty store. Replicas wait for the term, so it is last."""
        *actions, set_term = self.membership.get_initial_store_actions()
        for component in (self.scheduler, self.power, self.chaos):
            if component:
                actions += component.get_initial_store_actions()
        return [*actions, *self.membership.hosts.pop_changed_placements(), set_term]

    def receive(self, envelope: Envelope) -> list[Action]:
        """Handle the report in `envelope`, unless it is a duplicate."""
        if envelope.sequence_number <= self.last_sequence_numbers.get(envelope.sender, (-1, -1)):
            return []
        self.last_sequence_numbers[envelope.sender] = envelope.sequence_number
        return self.handle(envelope.report, envelope.sender)

    def handle(self, report: AnyReport, sender: str = "") -> list[Action]:
        membership = self.membership
        actions: list[Action]
        match report:
            case Heartbeat():
                actions = self._on_heartbeat(report)
            case protocol.Tick():
                actions = self._on_tick(report)
            case protocol.Injected():
                actions = self.chaos.on_injected(report, membership)
            case Chaos() | Drain():
                actions = self._on_user_request(report, sender)
            case protocol.Report() if not membership.replicas.get_running(report.member):
                actions = []  # the replica has been ejected
            case _:
                actions = self._dispatch_report(report)
        return [*actions, *self._release_end(), *membership.hosts.pop_changed_placements()]

    def _on_heartbeat(self, heartbeat: Heartbeat) -> list[Action]:
        membership = self.membership
        hosts = membership.hosts
        actions: list[Action] = []
        if hosts.is_outdated(heartbeat):
            return actions
        if heartbeat.is_external and heartbeat.host not in hosts.by_name:
            if membership.phase is RunPhase.TRAINING:
                actions += hosts.handle_heartbeat(heartbeat, self.now)
                membership.replicas.admit_external(heartbeat.host, self.now)
            return actions
        for member in hosts.get_members_lost_in_reboot(heartbeat):
            failure = protocol.Failure("died", f"its host {heartbeat.host} restarted")
            actions += self._dispatch_report(protocol.Exited(member, failure))
        actions += hosts.handle_heartbeat(heartbeat, self.now)
        for progress in heartbeat.progress_reports:
            if record := membership.replicas.get_running(progress.member):
                self.failure_detector.record_progress(progress, record, membership.config, self.now)
                if progress.port and record.status is ReplicaLifecycle.STARTING:
                    hosts.publish_store_address(record.hosts, record.member, progress.port)
        return actions

    def _on_tick(self, tick: protocol.Tick) -> list[Action]:
        actions: list[Action] = []
        for detection in self.failure_detector.detect_failures(self.membership, self.now):
            if isinstance(detection, LogEvent):
                actions.append(detection)
            else:
                actions += self._dispatch_report(detection)
        for decision in drain_unhealthy_hosts(self.membership):
            actions += self._dispatch_report(decision)
        actions += self._dispatch_report(tick)
        # Emulated hosts share one kernel. Before the first placement, most hosts may have yet to join.
        if self.membership.config.can_fail_over and self.membership.hosts.racks.lane_groups:
            self.membership.hosts.start_peer_monitoring()
        if self.power:
            actions += self.power.update_limit(self.membership.hosts)
        return actions

    def _on_user_request(self, request: Chaos | Drain, request_id: str) -> list[Action]:
        try:
            if self.membership.is_ending:
                raise InputError("the job is ending")
            if isinstance(request, Chaos):
                return self.chaos.on_request(request_id, request, self.membership, self.now)
            check_drain(request, self.membership)
        except InputError as error:
            return [Reply(request_id, str(error))]
        return [*self._dispatch_report(request), Reply(request_id)]

    def _dispatch_report(self, report: AnyReport) -> list[Action]:
        """Pass `report` to the checkpoint scheduler and to the membership handlers."""
        membership = self.membership
        scheduler = self.scheduler
        previous_commit = membership.last_commit
        actions: list[Action] = []
        if isinstance(report, protocol.Restarted) and report.moved:
            self.chaos.writer_pid = None  # that pid belongs to the previous controller host
        if isinstance(report, protocol.WriterIdle):
            if self.chaos.writer_pid not in (None, report.pid):
                actions.append(LogEvent(event_types.ServiceRestarted("writer", pid=report.pid)))
            self.chaos.writer_pid = report.pid
        # The scheduler runs first: its snapshot request must be current when a new quorum wakes a replica.
        if scheduler:
            actions += scheduler.handle(report, self.now)
        for action in handle_report(membership, report, self.now):
            if scheduler and isinstance(action, EndRun | Quorum | Rollback):
                actions += scheduler.handle(action, self.now)
            if isinstance(action, EndRun):
                self._pending_end = action
                self._end_decided_at = self.now
            elif not isinstance(action, Rollback):
                actions.append(action)
        if membership.last_commit is not previous_commit:
            if scheduler:
                scheduler.set_rollback_targets(membership.get_rollback_targets())
            self.failure_detector.on_commit(membership, self.now)
        return actions

    def _release_end(self) -> list[EndRun]:
        """Hold `EndRun` until stack dumps and the last save are done: launchers then kill everything."""
        if not self._pending_end:
            return []
        waited_s = self.now - self._end_decided_at
        if waited_s < _STACK_DUMP_TIMEOUT_S and self.membership.hosts.has_pending_stack_dumps():
            return []
        end = self.scheduler.close(self._pending_end, waited_s) if self.scheduler else self._pending_end
        if not end:
            return []
        self._pending_end = None
        return [end]
