"""Checks the invariants of the process groups, and counts the situations that a schedule has reached."""

from collections import Counter

from scheduler import WaitQueue

from everstep.recovery.replica.all_reduce import AllReduce
from everstep.recovery.replica.channel import Channel
from everstep.recovery.replica.communicator import Communicator
from everstep.recovery.replica.group_pool import GroupPool
from everstep.recovery.replica.peer_group import PeerGroup
from everstep.recovery.replica.rendezvous import assign_replica_ranks
from everstep.recovery.replica.state_transfer import send_state


class GroupMonitor:
    def __init__(self, scheduler, connections, has_single_failure):
        self.counts_by_outcome = Counter()
        self.reset_quorum_id = 0  # of the controller's latest quorum
        self.joiner_processes = {}  # the member of each process whose first groups connect slowly
        self.scheduler = scheduler
        self._connections = connections
        self._has_single_failure = has_single_failure
        self._counted = WaitQueue(scheduler)
        self._rendezvous = None  # the latest
        self._committed_step = 0

    def record_outcome(self, outcome):
        self.counts_by_outcome[outcome] += 1
        self._counted.notify_all()

    def wait_for_outcome(self, outcome, timeout_s):
        """Block until the next occurrence of `outcome`."""
        previous_count = self.counts_by_outcome[outcome]
        self._counted.wait_for(lambda: self.counts_by_outcome[outcome] > previous_count, timeout_s)

    def record_step(self, step):
        if step > self._committed_step:
            self._committed_step = step
            self.record_outcome("committed steps")
            if not self._connections.delayed_processes.isdisjoint(self.joiner_processes):
                self.record_outcome("commits during a joiner's slow connect")

    def check_rendezvous(self, rendezvous):
        """Compare `rendezvous` with the previous one, when its first member begins to use it."""
        previous = self._rendezvous
        if previous and rendezvous.quorum_id <= previous.quorum_id:
            return
        self._rendezvous = rendezvous
        if len(rendezvous.grid.rows) > 1:
            self.record_outcome("quorums with several rows")
        if previous:
            self._check_reuse(previous, rendezvous)
        if self._has_single_failure:
            self._check_admission(rendezvous)

    def check_holders(self, rendezvous, requests):
        """A group of the previous rendezvous may be used again only if all of its members still hold it."""
        used_ids = {group.id for group in self._rendezvous.grid.groups} if self._rendezvous else ()
        if self._rendezvous and rendezvous.quorum_id <= self._rendezvous.quorum_id:
            return  # a delayed voter has decided a rendezvous that was aborted
        for request in requests:
            held_ids = {held.id for held in request.held_groups}
            for group in rendezvous.grid.get_groups_of(request.member):
                assert group.id in held_ids or group.id not in used_ids, (
                    f"{request.member} does not hold a group of quorum {rendezvous.quorum_id}: {group}"
                )

    def _check_reuse(self, previous, rendezvous):
        grid = rendezvous.grid
        ids_by_members = {group.members: group.id for group in grid.groups}
        lost_members = set(previous.members).difference(rendezvous.members)
        for group in previous.grid.groups:
            if len(group.members) == 1 or not lost_members.isdisjoint(group.members):
                continue
            if ids_by_members.get(group.members) == group.id:
                self.record_outcome("reused groups")
            elif group.members in ids_by_members:
                assert group.id.quorum_id < self.reset_quorum_id or self._has_failed(group.id), (
                    f"a healthy group is reconnected in quorum {rendezvous.quorum_id}: {group}"
                )
                self.record_outcome("groups reconnected after an error")
            elif self._has_single_failure and grid.summed_by == previous.grid.summed_by:
                assert any(set(group.members) < set(row.members) for row in grid.rows), (
                    f"a healthy group is dissolved in quorum {rendezvous.quorum_id}: {group}"
                )

    def _check_admission(self, rendezvous):
        """With no other failure, no survivor has a reason to wait for a joiner's groups to connect."""
        connections = self._connections
        for process, member in self.joiner_processes.items():
            is_connecting = (
                process in connections.connect_delays_s or process in connections.delayed_processes
            )
            assert not (is_connecting and member in rendezvous.members), (
                f"{member} is admitted in quorum {rendezvous.quorum_id}, before it has connected"
            )

    def _has_failed(self, group_id):
        group_prefix = f"group/{group_id.quorum_id}/{group_id.index}/"
        return any(
            transport.has_failed
            for prefix, transports in self._connections.by_prefix.items()
            if prefix.startswith(group_prefix)
            for transport in transports.values()
        )


# Each of these adds observations to a real class or function. `fake_modules.py` binds `monitor`.


def decide_rendezvous(monitor, quorum, requests, group_sizes):
    rendezvous = assign_replica_ranks(quorum, requests, group_sizes)
    monitor.check_holders(rendezvous, requests)
    return rendezvous


def create_communicator(monitor, client, rendezvous, *arguments):
    monitor.check_rendezvous(rendezvous)
    communicator = Communicator(client, rendezvous, *arguments)
    communicator.is_recovering = communicator.replica_rank in rendezvous.recovering_ranks
    return communicator


def create_peer_group(monitor, *arguments):
    monitor.record_outcome("connect attempts")
    return PeerGroup(*arguments)


def send_and_count_state(monitor, communicator, transfer, *arguments):
    send_state(communicator, transfer, *arguments)
    if not transfer.is_in_row:
        monitor.record_outcome("state transfers along a column")
    if communicator.is_recovering:
        monitor.record_outcome("relayed state transfers")


class MonitoredChannel(Channel):
    def __init__(self, monitor, *arguments):
        super().__init__(*arguments)
        self._monitor = monitor

    def wait_for_transfers(self, timeout_s):
        receives = list(self._pending_receives)
        super().wait_for_transfers(timeout_s)
        self._monitor.scheduler.require_invariant(
            all(receive.is_complete and not receive.is_dummy for receive in receives),
            "a wait has returned without the data of a peer",
        )

    def drain(self, peer_logs, timeout_s):
        transport = self._transport
        previous_count = transport.message_count
        self._monitor.record_outcome("drains")
        transport.is_draining = True
        super().drain(peer_logs, timeout_s)
        transport.is_draining = False
        if transport.message_count > previous_count:
            self._monitor.record_outcome("drains that posted dummies")


class MonitoredGroupPool(GroupPool):
    def adopt_rendezvous(self, rendezvous):
        """A rank that skips a new group leaves the other members connecting until `CONNECT_TIMEOUT_S`."""
        with self._lock:
            previous_quorum_id = self._rendezvous_quorum_id
            groups = super().adopt_rendezvous(rendezvous)
            for spec in self._quorum.grid.get_groups_of(self._client.member):
                assert spec.id.quorum_id <= previous_quorum_id or spec.id in self._groups, (
                    f"rank {self._rank} of {self._client.member} never connects to {spec}"
                )
            return groups


class MonitoredAllReduce(AllReduce):
    def __init__(self, monitor, *arguments):
        super().__init__(*arguments)
        self._monitor = monitor

    def _forward(self, route, chunks, size):
        super()._forward(route, chunks, size)
        if any(incoming for _, incoming in route.forwards):
            self._monitor.record_outcome("forwarded sums")

    def _reduce_group_sums(self, bucket, offset, out):
        super()._reduce_group_sums(bucket, offset, out)
        if len(bucket.ranges) > 1 and len(bucket.pieces) > 1:
            self._monitor.record_outcome("reductions over several columns and pieces")
