"""A replica's membership in the run: joining, reconfiguring for each new quorum, and finishing."""

import time
from enum import Enum, auto
from functools import partial

from msgspec import msgpack, structs

from everstep.checkpoint.state import TrainingState
from everstep.recovery import protocol, store_keys
from everstep.recovery.assignment import Assignment
from everstep.recovery.errors import Stopped
from everstep.recovery.fault_injection import FaultInjector
from everstep.recovery.protocol import (
    AnyReport,
    Committed,
    Diverged,
    Divergence,
    Finished,
    FirstStep,
    Quorum,
    Ready,
    ReconfigureRequest,
)
from everstep.recovery.replica.client import ControllerClient
from everstep.recovery.replica.commit import Commit
from everstep.recovery.replica.communicator import Communicator, CommunicatorAborted
from everstep.recovery.replica.divergence import StateDigests, combine_digests
from everstep.recovery.replica.group_pool import GroupPool
from everstep.recovery.replica.rank_group import RankGroup
from everstep.recovery.replica.rendezvous import (
    HeldGroup,
    RendezvousRequest,
    RendezvousResult,
    Stage,
    assign_replica_ranks,
)
from everstep.recovery.replica.snapshot import SnapshotStager
from everstep.recovery.replica.state_transfer import capture_state, plan_transfers, receive_state, send_state

_MAX_KEPT_ONCE_BYTES = 1 << 20  # every manifest stores step 1's `job.once` results
_BASE_TRANSFER_TIMEOUT_S = 30.0  # the transfer timeout adds four times the last step's duration to this


class _BoundaryAction(Enum):
    """What the last commit decision requires before the next step."""

    CONTINUE = auto()
    RECONFIGURE = auto()
    PAUSE = auto()  # wait until there are enough replicas, then reconfigure


def is_initial_leader(assignment: Assignment, rank: int) -> bool:
    """Return True for the process that is the leader before the first rendezvous."""
    return assignment.member.replica == 0 and not assignment.is_rejoining and rank == 0


class ReplicaManager:
    """Keeps a replica in the current quorum. Each rank has one, and all call it in the same order.

    A replica starts with `join` or `start_from_checkpoint`. Each step then calls `capture_snapshot`,
    `update_membership`, `record_commit` and `report_step`, and `reconfigure` after a fault. `finish` follows
    the last step.
    """

    # These exist once the replica has joined.
    rendezvous: RendezvousResult
    communicator: Communicator
    _last_commit: Commit  # exists once it has committed a step

    def __init__(
        self, client: ControllerClient, ranks: RankGroup, state: TrainingState, fingerprint: dict[str, str]
    ) -> None:
        self.client = client
        self.ranks = ranks
        self.state = state
        self.faults = FaultInjector(
            client.assignment, client.reporter, client.member, ranks.rank, client.context.status
        )
        self.snapshots = SnapshotStager(client, ranks, state, self.faults)
        self.is_stop_requested = False  # by the controller
        self.step = 0  # the first step not yet applied; 0 while this replica has no state
        self.is_leader = is_initial_leader(client.assignment, ranks.rank)
        # Whether the loop leaves the weights unchanged until `step.batches()` ends. If so, a state transfer
        # may overlap the step.
        self.keeps_weights_unchanged = True
        self._ready_report = Ready(client.member, fingerprint, client.replica_store_address)
        self.groups = GroupPool(client, ranks.rank, state.device)
        self._open_communicator: Communicator | None = None
        self._quorum_id = 0
        self._checked_quorum = client.quorum  # the newest at the last vote
        self._joined_step = 1
        self._state_origin = ""  # replicas with the same step and origin need no state transfer
        self._lane: int | None = None
        self._boundary_action = _BoundaryAction.CONTINUE
        self._transfer_timeout_s = client.assignment.timeout_s
        self._snapshot_lease: protocol.SlotLease | None = None
        self._step_report: Committed | None = None  # of the last committed step
        self._expiring_keys: dict[int, list[str]] = {}  # by the step that used them
        client.quorum_listeners.append(self._follow_quorum)

    def wait_for_first_step(self) -> FirstStep:
        """Return step 1's results for a warm-up. They exist once this generation has committed a step."""
        assignment = self.client.assignment
        assert self.client.reporter
        key = store_keys.get_first_step_key(assignment.generation)
        wait_for_reply = partial(self.client.reporter.wait_for_reply, key, assignment.once_timeout_s)
        encoded = self.ranks.broadcast_from_rank0("the results of step 1", wait_for_reply, bytes)
        return msgpack.decode(encoded, type=FirstStep)

    def join(self) -> None:
        """Block until this replica is in a quorum and holds the run's state. Does nothing if it does."""
        if self.step:
            return
        if not self.client.assignment.is_rejoining:
            self._state_origin = self._compute_replica_digest()
            self.step = 1
        self._send_report(self._ready_report)
        self.reconfigure("between steps")

    def start_from_checkpoint(self, loop_started: protocol.LoopStarted) -> None:
        """Like `join`, for an initial member. If a replica has restored a later step, all receive that."""
        self._send_report(loop_started)
        if loop_started.source is None:
            self.join()
            return
        if self.step:  # a `job.once` before the loop has already joined, with the initial state
            self._request_new_quorum()
        else:
            self._send_report(self._ready_report)
        # A changed setting may be an unseeded value, and then one replica must send its state to the others.
        self._state_origin = self._compute_replica_digest() if loop_started.reconfigured else "a snapshot"
        self.step = loop_started.step + 1
        self.reconfigure("between steps")

    def capture_snapshot(self) -> None:
        """Capture the state after the previous step, if its commit decision granted a snapshot slot."""
        if self._snapshot_lease:
            self.snapshots.capture(
                self._snapshot_lease,
                self.step - 1,
                self.communicator.replica_rank,
                self.communicator.size,
                # A state transfer reads the state on another thread, which rules out copy-on-write.
                is_blocking=self._boundary_action is not _BoundaryAction.CONTINUE,
                is_ended_by_script=False,
            )

    def update_membership(self) -> None:
        """Pause, or move to a new quorum, if the previous step's commit decision requires it."""
        client = self.client
        if self._boundary_action is _BoundaryAction.PAUSE:
            self._resend_step_report()
            client.wait_until(
                lambda: not client.quorum.is_paused, "more replicas", client.assignment.once_timeout_s
            )
        if self._boundary_action is not _BoundaryAction.CONTINUE:
            self.reconfigure("between steps")

    def check_next_quorum(self) -> bool:
        """Return whether this rank has received a newer quorum, and has connected its groups for it."""
        quorum = self._checked_quorum = self.client.quorum
        return quorum.quorum_id > self.rendezvous.quorum_id and self.groups.is_ready_for(quorum)

    def record_commit(self, decision: Commit, *, total: int, sample_count: int, weight: float | None) -> None:
        """Store what `decision` requires of the next step, and prepare this step's report."""
        rendezvous = self.rendezvous = self.rendezvous.advance_after_commit(
            self.client.assignment.lane_groups
        )
        self._lane = rendezvous.lanes[self.communicator.replica_rank]
        self._snapshot_lease = decision.lease
        self.is_stop_requested = decision.should_stop
        if decision.should_pause:
            self._boundary_action = _BoundaryAction.PAUSE
        elif decision.needs_reconfigure:
            self._boundary_action = _BoundaryAction.RECONFIGURE
        else:
            self._boundary_action = _BoundaryAction.CONTINUE
        if self._step_report:
            step_duration_s = abs(time.time() - self._step_report.time)
            self._set_transfer_timeout(_BASE_TRANSFER_TIMEOUT_S + 4 * step_duration_s)
        # All replicas have voted on this step, so none will read the previous step's keys again.
        expired_keys = self._expiring_keys.pop(self.step - 1, [])
        self.client.discard_cached_keys(expired_keys)
        self._last_commit = decision
        self._step_report = Committed(
            self.client.member,
            step=self.step,
            total=total,
            quorum_id=rendezvous.quorum_id,
            time=time.time(),
            loss=decision.loss,
            samples=sample_count,
            weight=weight,
            metrics={},
            members=rendezvous.members,
            lanes=rendezvous.lanes,
            expired_keys=expired_keys,
            audit=decision.audit,
            audited_replicas=decision.audited_replicas,
            idle_replicas=decision.idle_replicas,
        )

    def report_step(
        self, metrics: dict[str, float], once_results: list[bytes], once_duration_s: float
    ) -> None:
        """Complete the step's report, which the leader sends to the controller, and advance `step`."""
        assert self._step_report is not None
        self._step_report.metrics.update(metrics)
        self._step_report = structs.replace(self._step_report, once_s=once_duration_s)
        if self.step == 1:
            kept_results = once_results if sum(map(len, once_results)) <= _MAX_KEPT_ONCE_BYTES else []
            first_step = msgpack.encode(FirstStep(self._step_report.loss, metrics, kept_results))
            self._step_report = structs.replace(self._step_report, first_step=first_step)
        if self.is_leader:
            # The first snapshot needs step 1's report.
            self.client.report(self._add_durations(self._step_report), wait=self.step == 1)
        self.step += 1

    def schedule_key_deletion(self, keys: list[str]) -> None:
        """Have the controller delete `keys` from the store once the next step has committed."""
        self._expiring_keys.setdefault(self.step, []).extend(keys)

    def finish(self, *, has_steps_left: bool, is_ended_by_script: bool) -> None:
        """Block until the replicas agree on the final state, and this one may run the code after the loop.

        `is_ended_by_script` means that the script called `job.stop()`. If the run was stopped from outside,
        this raises `Stopped`.
        """
        client = self.client
        last_step = self.step - 1
        digest = self._compute_replica_digest()
        final_digests = self.create_state_digests({"the final state": digest})
        self._request_new_quorum()
        self.reconfigure(
            "stopping" if has_steps_left and not is_ended_by_script else "finishing", final_digests
        )
        is_stopped = self.rendezvous.is_stopped
        was_already_finished = self._step_report is None and last_step == client.assignment.finished_step
        self._send_report(
            Finished(
                client.member, last_step, digest, self.rendezvous.members, is_stopped, was_already_finished
            )
        )
        if was_already_finished:
            client.wait_for_termination()
        is_leader_replica = self.ranks.broadcast_from_rank0(
            "the end of the loop", self._wait_for_leadership, bool
        )
        self._set_leader(is_leader_replica)
        if is_leader_replica and client.assignment.saves_checkpoints:
            self.snapshots.take_final_snapshot(
                last_step, is_ended_by_script=has_steps_left and not is_stopped
            )
        if is_stopped:
            raise Stopped

    def create_state_digests(self, digests: dict[str, str]) -> StateDigests:
        return StateDigests(self.client.member, self._joined_step, digests)

    def report_divergence(self, divergence: Divergence) -> None:
        """Report that the replicas disagree. This returns only on the replicas of the majority."""
        self._send_report(Diverged(self.client.member, self.step, divergence))
        self.keeps_weights_unchanged = False  # the loop may have changed the weights during a transfer
        if not divergence.outvoted or self.client.member in divergence.outvoted:
            self.client.wait_for_termination()

    def reconfigure(self, stage: Stage, final_digests: StateDigests | None = None) -> None:
        """Leave the current quorum, and block until this replica is in a newer one and holds its state."""
        self.snapshots.wait()
        connected_joiners = None
        if stage == "between steps" and self._boundary_action is _BoundaryAction.RECONFIGURE:
            connected_joiners = frozenset(self._checked_quorum.members).difference(self.rendezvous.members)
        while True:
            if self._open_communicator:
                self._open_communicator.close()
            held_by_rank = self.ranks.gather("a rendezvous", self.groups.get_held_groups(), list[HeldGroup])
            request = RendezvousRequest(
                self.client.member,
                self.step,
                stage,
                self._lane,
                self._state_origin,
                final_digests,
                self.client.assignment.lane_group,
                self.client.replica_store_address,
                tuple(held for held in held_by_rank[0] if all(held in others for others in held_by_rank)),
                self._quorum_id,
                connected_joiners,
            )
            rendezvous = self.ranks.broadcast_from_rank0(
                "a rendezvous", partial(self._run_rendezvous, request), RendezvousResult
            )
            self._quorum_id = rendezvous.quorum_id
            self._resend_step_report()
            if self._enter_quorum(rendezvous, stage):
                return
            connected_joiners = None

    def _follow_quorum(self, quorum: Quorum) -> None:
        """Repair the connections while the main thread computes, or is blocked by an abandoned kernel."""
        communicator = self._open_communicator
        if communicator and communicator.is_invalidated_by(quorum):
            communicator.close()
        self.groups.follow_quorum(quorum)

    def _request_new_quorum(self) -> None:
        self._send_report(ReconfigureRequest(self.client.member, self._quorum_id, self.rendezvous.members))

    def _resend_step_report(self) -> None:
        """Report the last step, in case the leader died before it did. The controller ignores duplicates."""
        if self._step_report:
            self._send_report(self._add_durations(self._step_report))

    def _add_durations(self, step_report: Committed) -> Committed:
        return structs.replace(step_report, micro_batch_durations_s=self._last_commit.unpack_durations())

    def _run_rendezvous(self, request: RendezvousRequest) -> RendezvousResult:
        """Take part in the rendezvous of each new quorum that includes this replica, until one completes."""
        client = self.client
        timeout_s = client.assignment.timeout_s
        if not self.step or self._boundary_action is _BoundaryAction.PAUSE:
            timeout_s = client.assignment.once_timeout_s  # a joining replica's wait may span an evaluation
        last_quorum_id = self._quorum_id

        def has_new_quorum() -> bool:
            return client.quorum.quorum_id > last_quorum_id and client.member in client.quorum.members

        while True:
            client.wait_until(has_new_quorum, "a new quorum", timeout_s)
            quorum = client.quorum
            last_quorum_id = quorum.quorum_id
            rendezvous = self._attempt_rendezvous(quorum, request, timeout_s)
            if rendezvous is not None:
                return rendezvous

    def _attempt_rendezvous(
        self, quorum: Quorum, request: RendezvousRequest, timeout_s: float
    ) -> RendezvousResult | None:
        """Return None if a newer quorum is published before all members of `quorum` have arrived."""
        client = self.client
        return client.gather_and_decide(
            store_keys.get_rendezvous_key(quorum.quorum_id),
            request,
            len(quorum.members),
            lambda requests, _: assign_replica_ranks(quorum, requests, client.assignment.lane_groups),
            outcome_type=RendezvousResult,
            should_abort=lambda latest_quorum: latest_quorum.quorum_id > quorum.quorum_id,
            timeout_s=timeout_s,
            after_voting=partial(setattr, client.context.status, "quorum_id", quorum.quorum_id),
        )

    def _enter_quorum(self, rendezvous: RendezvousResult, stage: Stage) -> bool:
        """Connect to the peers and transfer the state. Returns False if another rendezvous is needed."""
        member = self.client.member
        # Each rank receives quorums on its own, and an older one would invalidate the new communicator.
        self.client.wait_until(lambda: self.client.quorum.quorum_id >= rendezvous.quorum_id, "a new quorum")
        groups = self.groups.adopt_rendezvous(rendezvous)
        if not rendezvous.members:
            self._send_report(protocol.StateLost(member))
            self.client.wait_for_termination()
        if member not in rendezvous.members:
            if rendezvous.is_finishing:
                return False  # the controller terminates this replica, unless the others die first
            if stage == "in a step":  # the user's loop cannot leave the step that it is in
                summary = f"it did not receive the commit decision for step {self.step}"
                self._send_report(protocol.Exited(member, protocol.Failure("unreachable", summary)))
                self.client.wait_for_termination()
            self.step = 0
            self._send_report(self._ready_report)  # to join at the next step boundary
            return False
        if rendezvous.divergence:
            self.report_divergence(rendezvous.divergence)
            return False
        self.rendezvous = rendezvous
        if rendezvous.is_finishing:
            return True
        self.communicator = Communicator(self.client, rendezvous, groups, self.state.device)
        self._open_communicator = self.communicator
        self._follow_quorum(self.client.quorum)
        self._set_transfer_timeout(2 * self._transfer_timeout_s)  # it may have aborted the last communicator
        self._lane = rendezvous.lanes[self.communicator.replica_rank]
        self._set_leader(self.communicator.replica_rank == 0)
        return not rendezvous.recovering_ranks or self._transfer_state()

    def _transfer_state(self) -> bool:
        """Send or receive the training state. Returns False if the transfer failed on any rank."""
        rendezvous = self.rendezvous
        communicator = self.communicator
        is_recovering = communicator.replica_rank in rendezvous.recovering_ranks
        try:
            if is_recovering:
                # A partial transfer leaves no valid state, but any mix of initial weights can start a run.
                self._state_origin = f"mixed on {self.client.member}"
                if rendezvous.step > 1:
                    self.step = 0
            for transfer in plan_transfers(
                rendezvous.layout, rendezvous.source_ranks, communicator.replica_rank
            ):
                if transfer.is_receiving:
                    injection_hook = partial(self.faults.maybe_inject, "receive_state", rendezvous.step)
                    receive_state(communicator, transfer, self.state, injection_hook)
                    continue
                injection_hook = partial(self.faults.maybe_inject, "send_state", rendezvous.step)
                send_task = communicator.submit(
                    partial(send_state, communicator, transfer, capture_state(self.state), injection_hook)
                )
                # Later transfers overlap the step. Before the first step, the script may change anything.
                if is_recovering or self._step_report is None or not self.keeps_weights_unchanged:
                    communicator.wait(send_task)
            has_succeeded = True
        except CommunicatorAborted:
            has_succeeded = False
        if not self.ranks.all_agree("a state transfer", has_succeeded):
            return False
        if is_recovering:
            self.step = self._joined_step = rendezvous.step
            self._state_origin = rendezvous.origin
        return True

    def _wait_for_leadership(self) -> bool:
        """Return True when this replica must run the code after the loop, or False once the leader has.

        The other replicas wait here so that one of them can take over if the leader dies.
        """

        def is_leader_replica() -> bool:
            quorum = self.client.quorum
            live_members = [member for member in self.rendezvous.members if member in quorum.members]
            return (
                quorum.is_finished and not quorum.is_leader_done and live_members[:1] == [self.client.member]
            )

        self.client.wait_until(
            lambda: is_leader_replica() or self.client.quorum.is_leader_done,
            "the leader's code after the loop",
            self.client.assignment.once_timeout_s,
        )
        return is_leader_replica()

    def _set_transfer_timeout(self, timeout_s: float) -> None:
        self._transfer_timeout_s = min(timeout_s, self.client.assignment.timeout_s)
        self.communicator.transfer_timeout_s = self._transfer_timeout_s

    def _set_leader(self, is_leader_replica: bool) -> None:
        self.is_leader = is_leader_replica and self.ranks.rank == 0
        self.client.context.activity.is_leader = self.is_leader  # routes this process's output
        self.client.context.status.is_leader = self.is_leader  # for the agent

    def _compute_replica_digest(self) -> str:
        """Return one digest of the training state of all of this replica's ranks."""
        rank_digests = self.ranks.gather("a digest", {"": self.state.compute_digest()}, dict[str, str])
        return combine_digests(rank_digests)[""]

    def _send_report(self, report: AnyReport) -> None:
        """Send `report` once for the replica. With no controller, each rank's client needs its own copy."""
        if self.ranks.rank == 0 or not self.client.is_supervised:
            self.client.report(report)
