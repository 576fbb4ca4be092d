"""Applies each report to the `Membership`, and returns the resulting actions."""

from msgspec import structs

from everstep.checkpoint.format import CheckpointRef
from everstep.goodput import event_types
from everstep.recovery import protocol
from everstep.recovery.controller.actions import Action, DeleteKeys, DeleteStaleKeys, EndRun
from everstep.recovery.controller.communicator_errors import MAX_COMMUNICATOR_EJECTIONS
from everstep.recovery.controller.config import EXTENDED_TIMEOUT_FACTOR
from everstep.recovery.controller.membership import Membership, RunPhase
from everstep.recovery.controller.min_hosts import check_min_hosts
from everstep.recovery.controller.replicas import ReplicaLifecycle, ReplicaRecord
from everstep.recovery.errors import EXIT_FAILED, EXIT_FINISHED, EXIT_STOPPED, EXIT_USAGE
from everstep.recovery.failure_messages import describe_divergence, describe_suspect_steps
from everstep.recovery.protocol import AnyReport, Committed, Failure

MAX_COMMUNICATOR_FAILURES = 5  # consecutive, with no ejection that explains them
_FAILOVER_RECONNECT_S = 3.0  # for an agent to time out on the old controller host and connect to the new one


def handle_report(membership: Membership, report: AnyReport, now: float) -> list[Action]:
    membership.now = now
    match report:
        case protocol.Restarted():
            _on_controller_restart(membership, report)
        case protocol.Saved():
            membership.checkpoint = report.location
            membership.audit_history.record_checkpoint(report.step)
        case _ if membership.has_ended:
            pass
        case protocol.Tick():
            _on_tick(membership)
        case protocol.Stuck():
            membership.log_event(event_types.Stuck(membership.step + 1))
            membership.reset_connections()
        case protocol.Drain():
            _on_drain(membership, report)
        case protocol.CordonHost(host):
            membership.actions += membership.hosts.cordon_host(host)
            _remove_draining_replicas(membership)
        case protocol.Requested("stop") if not membership.is_stop_requested:
            _on_stop(membership, report)
        case protocol.Requested("save") if not membership.config.saves_checkpoints:
            membership.log_event(event_types.SaveRequested(membership.step))
            membership.log_event(event_types.SaveFailed(membership.step, "checkpoint.enabled is false"))
        case protocol.Report() if record := membership.replicas.get_running(report.member):
            _on_replica_report(membership, record, report)
    # After a controller restart, work resumes once every member has reconnected or has been ejected.
    quorum = membership.quorum
    if quorum.term != membership.term and membership.disconnected.isdisjoint(quorum.members):
        membership.publish_quorum(term=membership.term, aborted_through_quorum_id=quorum.quorum_id)
    actions = membership.actions
    membership.actions = []
    return actions


def _on_replica_report(membership: Membership, record: ReplicaRecord, report: protocol.Report) -> None:
    match report:
        case protocol.Exited(failure=Failure() as failure):
            if failure.cause == "raised" and membership.replicas.may_be_hardware_fault(record):
                _defer_attribution(membership, record, failure)
            else:
                membership.eject(record, failure)
        case _ if record.deferred_failure:
            pass
        case protocol.Spawned(member, rank, pid, torchrun_pid):
            host = membership.replicas.get_rank_host(record, rank)
            membership.log_event(
                event_types.Spawned(member.replica, member.incarnation, rank, pid, torchrun_pid, host)
            )
        case protocol.Reconnected(member, term) if term == membership.term:
            membership.disconnected.discard(member)
        case protocol.Ready() if membership.replicas.must_leave(record):
            membership.drain_replica(record)
        case protocol.Ready():
            record.store_address = report.store_address
            _on_ready(membership, record, report.fingerprint)
        case protocol.LoopStarted(source=None):
            _on_start_without_checkpoint(membership)
        case protocol.LoopStarted(source=CheckpointRef() as source):
            if source not in membership.restored_sources:
                _on_restored(membership, report, source)
        case protocol.Staged():
            membership.failure_policy.snapshot_step = report.step
        case protocol.ReconfigureRequest():
            _on_reconfigure_request(membership, report)
        case Committed() if report.step > membership.step or membership.first_step is None:
            _on_commit(membership, report)
        case protocol.Diverged():
            _on_divergence(membership, report)
        case protocol.StateLost():
            membership.restart_all(f"no replica is left that holds the state of step {membership.step}")
        case protocol.Finished() if membership.phase is not RunPhase.FINISHING:
            _on_finish(membership, report)
        case protocol.Exited(failure=None):
            _on_clean_exit(membership, record, report.node_index)


def _on_controller_restart(membership: Membership, report: protocol.Restarted) -> None:
    hang_timeout_s = membership.config.hang_timeout_s
    membership.term += 1
    membership.disconnected = set() if membership.has_ended else set(membership.quorum.members)
    membership.reconnect_deadline = membership.now + EXTENDED_TIMEOUT_FACTOR * hang_timeout_s
    old_host, new_host = report.moved or (None, None)
    extension_s = hang_timeout_s / 4
    if new_host:
        extension_s += _FAILOVER_RECONNECT_S
        membership.log_event(event_types.ControllerMoved(new_host, old_host))
    else:
        membership.log_event(event_types.ServiceRestarted("controller"))
    failed_host = old_host if report.is_lost and old_host != new_host else None
    membership.hosts.extend_heartbeat_deadlines(membership.now, extension_s, failed_host=failed_host)


def _on_tick(membership: Membership) -> None:
    config = membership.config
    now = membership.now
    racks = membership.hosts.racks
    if not racks.lane_groups:  # the launch is still waiting for hosts
        decision = check_min_hosts(membership.hosts, config, now)
        if isinstance(decision, EndRun):
            membership.end_run(decision.exit_code, decision.message)
        if decision is not True:
            return
        racks.assign_lane_groups(config.lane_count, config.lane_groups)
    if membership.phase is RunPhase.FINISHING and now > membership.finish_deadline:
        message = "the code after the loop ran for longer than once_timeout_s"
        membership.end_run(EXIT_FAILED, message, dump_stacks=True)
    for record in membership.replicas:
        if membership.has_ended:
            return
        _check_replica_deadlines(membership, record)
    if not membership.has_ended:
        membership.actions += membership.replicas.start_due_replicas(now)
    membership.start_if_all_ready()
    _check_min_replicas(membership)


def _check_replica_deadlines(membership: Membership, record: ReplicaRecord) -> None:
    if not record.is_running:
        return
    if record.deferred_failure:
        failure, failed_at = record.deferred_failure
        if membership.replicas.have_all_hosts_reported(record, failed_at):
            membership.eject(record, failure)
    elif record.status is ReplicaLifecycle.STARTING and membership.now > record.deadline:
        membership.eject(record, Failure("timeout", "it did not reach job.steps() in time"))
    elif record.member in membership.disconnected and membership.now > membership.reconnect_deadline:
        membership.eject(record, Failure("unreachable", "it did not find the restarted controller"))


def _check_min_replicas(membership: Membership) -> None:
    """End the run if it has been unable to train for `min_replicas_wait_s`."""
    config = membership.config
    replicas = membership.replicas
    can_train = not membership.quorum.is_paused and any(
        record.is_running or replicas.may_start(record) for record in replicas
    )
    if can_train:
        membership.below_min_replicas_since = None
    elif membership.below_min_replicas_since is None:
        membership.below_min_replicas_since = membership.now
    elif membership.now - membership.below_min_replicas_since > config.min_replicas_wait_s:
        membership.end_run(
            EXIT_STOPPED if config.saves_checkpoints else EXIT_FAILED,
            f"fewer than min_replicas={config.min_replicas} were up for {config.min_replicas_wait_s:g} s",
        )


def _on_ready(membership: Membership, record: ReplicaRecord, fingerprint: dict[str, str]) -> None:
    member = record.member
    expected = membership.fingerprint = membership.fingerprint or fingerprint
    differences = [
        f"{name} ({value}, where the run has {expected[name]})"
        for name, value in fingerprint.items()
        if value != expected.get(name, value)  # a restarted replica may import other modules
    ]
    if differences:
        membership.eject(record, Failure("refused", f"it differs in {', '.join(differences)}"))
        return
    if record.status is ReplicaLifecycle.STARTING:
        record.status = ReplicaLifecycle.READY
        membership.log_event(event_types.Ready(member.replica, member.incarnation))
    if not membership.replicas.has_started:
        membership.start_if_all_ready()
    elif member in membership.quorum.members:
        membership.publish_quorum()
    else:
        membership.publish_quorum(members=(*membership.quorum.members, member))


def _on_start_without_checkpoint(membership: Membership) -> None:
    if membership.rollback and membership.rollback.has_checkpoint:
        membership.end_run(EXIT_FAILED, membership.describe_rollback("its earlier checkpoints are gone"))
    elif membership.checkpoint and not membership.rollback:
        membership.end_run(
            EXIT_USAGE, "every replica was lost, and the checkpoints that this run had are gone"
        )
    else:
        membership.failure_policy.losses.clear()  # the initial weights may be unseeded


def _on_restored(membership: Membership, report: protocol.LoopStarted, source: CheckpointRef) -> None:
    membership.restored_sources.add(source)
    if not (source.in_memory and membership.max_step):  # a snapshot of this launch may be overwritten
        membership.audit_history.record_checkpoint(report.step)
    if report.unaudited and not membership.max_step:  # the first restore of this launch
        membership.audit_history.inherit(report.unaudited, range(len(membership.replicas)))
    membership.restored_first_step = report.first_step
    membership.step = max(membership.step, report.step)
    if not source.in_memory:
        membership.checkpoint = source.location
    membership.log_event(
        event_types.Restored(
            step=report.step,
            tier="memory" if source.in_memory else "storage",
            location=source.location,
            skipped=report.skipped,
            differences=report.differences,
            seconds=report.seconds,
        )
    )


def _on_reconfigure_request(membership: Membership, report: protocol.ReconfigureRequest) -> None:
    if membership.quorum.invalidates(report.quorum_id, report.participants):
        return  # a newer quorum has been published already
    errors = membership.failure_policy.communicator_errors
    if report.error is not None:
        membership.communicator_failure_count += 1
    errors.record_report(report)
    if report.error is None or membership.communicator_failure_count <= MAX_COMMUNICATOR_FAILURES:
        membership.publish_quorum(aborted_through_quorum_id=report.quorum_id)
    elif len(report.participants) == 1 or errors.ejection_count >= MAX_COMMUNICATOR_EJECTIONS:
        membership.end_run(EXIT_FAILED, f"summing the gradients keeps failing: {report.error}")
    # Otherwise the replicas wait until the failure detector ejects one of them.


def _on_commit(membership: Membership, report: Committed) -> None:
    is_first = membership.first_step is None  # of this generation
    if membership.config.deterministic and (
        end := membership.failure_policy.decide_on_loss(report, is_first=is_first)
    ):
        membership.end_run(end.exit_code, end.message)
        return
    if is_first:
        membership.first_step = report.first_step or membership.restored_first_step
        membership.actions += membership.get_first_step_actions()
        membership.replicas.on_first_commit(membership.now)
        membership.rollback = None
    if membership.phase is RunPhase.STARTING:
        membership.phase = RunPhase.TRAINING
    membership.audit_history.record_commit(report)
    membership.actions.append(DeleteKeys(report.expired_keys))
    if membership.last_commit and report.quorum_id > membership.last_commit.quorum_id:
        membership.actions.append(DeleteStaleKeys(report.quorum_id))
    is_new = report.step > membership.max_step
    membership.max_step = max(membership.max_step, report.step)
    membership.step = report.step
    membership.communicator_failure_count = 0
    # The large fields are dropped because the journal stores this report on every step.
    membership.last_commit = structs.replace(report, first_step=b"", expired_keys=[], metrics={})
    spare_count = report.lanes.count(None)
    membership.log_event(
        event_types.Step(
            step=report.step,
            total=report.total,
            quorum_id=report.quorum_id,
            time=report.time,
            loss=report.loss,
            samples=report.samples,
            weight=report.weight,
            metrics=report.metrics,
            audit=report.audit,
            once_s=report.once_s,
            epoch=report.quorum_id,
            working=len(report.lanes) - spare_count,
            spares=spare_count,
        )
    )
    membership.actions += membership.replicas.on_commit(
        report, membership.now, is_first=is_first, is_new=is_new
    )
    if report.audit == "not reproducible":
        _disable_audits(membership, report.step)
    _update_demotions(membership, report, spare_count)
    # A draining member stays for as long as no other replica holds the state. A new quorum lets it leave.
    leaving = set(membership.quorum.draining)
    if report.quorum_id == membership.quorum.quorum_id and leaving and leaving < set(report.members):
        membership.publish_quorum()


def _update_demotions(membership: Membership, report: Committed, spare_count: int) -> None:
    """Lift expired demotions, and demote new stragglers: at most one for each spare, and at least one."""
    detector = membership.stragglers
    demoted = tuple(
        member for member in membership.quorum.demoted if detector.is_demoted(member.replica, report.step)
    )
    if demoted != membership.quorum.demoted:
        membership.publish_quorum(demoted=demoted)
    spares = {record.member.replica for record in membership.replicas if record.lane is None}
    ratios = detector.find_stragglers(report.step, report.micro_batch_durations_s, spares)
    for member in report.members:
        quorum = membership.quorum
        if member.replica in ratios and member in quorum.members and member not in quorum.demoted:
            ratio = ratios[member.replica]
            membership.log_event(
                event_types.Straggler(member.replica, member.incarnation, report.step, ratio)
            )
            membership.publish_quorum(demoted=(*quorum.demoted, member)[-max(spare_count, 1) :])


def _disable_audits(membership: Membership, step: int) -> None:
    if membership.quorum.are_audits_enabled:
        membership.log_event(event_types.AuditsOff(step))
        membership.publish_quorum(are_audits_enabled=False)


def _on_divergence(membership: Membership, report: protocol.Diverged) -> None:
    divergence = report.divergence
    outvoted_members = [member for member in divergence.outvoted if member in membership.quorum.members]
    if divergence.outvoted and not outvoted_members:
        return  # another replica reported it first
    if end := membership.failure_policy.decide_on_divergence(
        divergence, report.step, membership.config.skip_steps
    ):
        advice = _distrust_all_replicas(membership, report.step) if divergence.cause == "corrupt" else ""
        membership.end_run(end.exit_code, end.message + advice)
        return
    records = list(filter(None, map(membership.replicas.get_running, outvoted_members)))
    for record in records:
        record.is_faulty = record.member in divergence.persistent and not record.has_injected_corruption
    # Before the ejections, one of which may end the run: that must not save a suspect snapshot.
    rollback = membership.begin_rollback(
        {record.member.replica for record in records if record.is_faulty}, report.step
    )
    for record in records:
        is_unexplained = (
            divergence.cause == "corrupt" and not record.has_injected_corruption and not record.is_faulty
        )
        if is_unexplained and membership.failure_policy.suspects_nondeterminism(record.member, report.step):
            _disable_audits(membership, report.step)
        membership.eject(record, Failure(divergence.cause, describe_divergence(divergence, report.step)))
    if rollback and membership.quorum.members:
        membership.restart_all(membership.describe_rollback("checkpoint.enabled is false"))


def _distrust_all_replicas(membership: Membership, failed_step: int) -> str:
    """After an audit with no majority, make the next launch roll back. Return the advice for the user."""
    rollback = membership.begin_rollback(
        [member.replica for member in membership.quorum.members], failed_step
    )
    if rollback is None:
        return ""
    return (
        f"\n\n{describe_suspect_steps(rollback.trusted_step, failed_step)} "
        "If a machine is faulty, replace it. The next launch of this run starts from before those steps."
    )


def _defer_attribution(membership: Membership, record: ReplicaRecord, failure: Failure) -> None:
    """Remove a replica that raised from the quorum now, and eject it once its hosts have reported.

    The exception counts against the script only if no host reports a hardware fault first.
    """
    record.deferred_failure = record.deferred_failure or (failure, membership.now)
    quorum = membership.quorum
    if record.member in quorum.members and len(quorum.members) > 1 and not quorum.is_finished:
        membership.publish_quorum(members=membership.get_members_without(record.member))


def _on_drain(membership: Membership, request: protocol.Drain) -> None:
    if request.host is not None:
        membership.hosts.set_flags(request.host, is_drained=not request.undo)
    if request.replica is not None:
        record = membership.replicas[request.replica]
        record.is_drained = not request.undo
        if request.undo and record.has_failed_permanently and not record.is_external:
            membership.replicas.reinstate(record)
    event_type = event_types.Undrained if request.undo else event_types.Draining
    membership.log_event(event_type(request.replica, request.host))
    _remove_draining_replicas(membership)


def _remove_draining_replicas(membership: Membership) -> None:
    """Mark draining replicas that are training to leave at the next step boundary. Remove the rest now."""
    for record in membership.replicas:
        if membership.replicas.must_leave(record):
            is_training = record.has_state and record.member in membership.quorum.members
            if not is_training:
                membership.drain_replica(record)
    if membership.quorum.draining != membership.get_draining_members(membership.quorum.members):
        membership.publish_quorum()


def _on_stop(membership: Membership, request: protocol.Requested) -> None:
    membership.is_stop_requested = True
    membership.log_event(event_types.Stopping(request.by_signal))
    if not membership.config.saves_checkpoints:
        membership.end_run(EXIT_FAILED, "stopped, with nothing saved: checkpoint.enabled is false")
    elif membership.phase is RunPhase.STARTING:
        membership.end_run(EXIT_STOPPED)
    elif membership.quorum.is_paused:
        # Replicas learn of a stop from a commit decision, so they are unpaused for one more step.
        membership.publish_quorum()


def _on_finish(membership: Membership, report: protocol.Finished) -> None:
    membership.phase = RunPhase.FINISHING
    membership.finish_deadline = membership.now + membership.config.once_timeout_s
    membership.success_exit_code = EXIT_STOPPED if report.stopped else EXIT_FINISHED
    event_type = event_types.Stopped if report.stopped else event_types.Finished
    membership.log_event(event_type(report.step, report.digest))
    if report.was_already_finished:
        membership.end_run(EXIT_FINISHED, "the run had finished already")
        return
    for record in membership.replicas:
        if record.member not in report.members and not record.has_failed_permanently:
            membership.replicas.retire(record)
    members = tuple(member for member in membership.quorum.members if member in report.members)
    membership.publish_quorum(members=members, is_finished=True)
    if not members:
        membership.restart_all("no replica is left that holds the final state")


def _on_clean_exit(membership: Membership, record: ReplicaRecord, node: int) -> None:
    """Handle exit code 0 on one of a replica's hosts. The run ends when the last member has exited."""
    if membership.phase is not RunPhase.FINISHING:
        if record.status is ReplicaLifecycle.STARTING:
            message = "the script exited without training: it must make a Job and loop over job.steps()."
        else:
            message = "the script exited before job.steps() had ended. To end a run early, call job.stop()."
        membership.eject(record, Failure("refused", message))
        return
    record.exited_nodes.add(node)
    if len(record.exited_nodes) < len(record.hosts):
        return
    membership.replicas.retire(record)
    membership.publish_quorum(members=membership.get_members_without(record.member), is_leader_done=True)
    if not membership.quorum.members:
        membership.end_run(membership.success_exit_code)
