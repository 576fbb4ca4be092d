"""A simulated job: the real `Coordinator`, models of its server and of the agents, and the invariants."""

from collections import defaultdict
from itertools import count

from cluster_layout import draw_layout
from fake_modules import install_fakes
from fake_network import CONTROLLER_ADDRESS, Network
from fake_training import compute_reference_weights
from fake_transport import Connections
from group_monitor import GroupMonitor
from msgspec import msgpack
from scheduler import Process, Scheduler
from simulated_replica import SECRET, STEP_COUNT, Collective, Rank

from everstep.goodput.event_types import Ejected
from everstep.recovery import protocol, store_keys
from everstep.recovery.assignment import Member
from everstep.recovery.controller.actions import DeleteKeys, DeleteStaleKeys, EndRun, LogEvent, SetKey
from everstep.recovery.controller.coordinator import Coordinator
from everstep.recovery.protocol import Envelope, Heartbeat, Placement, Quorum
from everstep.recovery.signed_store import SignedStore, Signer
from everstep.recovery.signing import verify_message

TICK_INTERVAL_S = 0.25
_DEADLINE_S = 900.0


class Agent:
    """Starts and terminates the ranks of one host, and reports their progress and their exits."""

    def __init__(self, cluster, location):
        self.host, self._rack, self._building = location
        self.ranks = {}  # by member
        self._cluster = cluster
        self._pids = count(1)
        self.restart_process(0.0)

    def restart_process(self, down_until):
        self.down_until = down_until
        self._pid = next(self._pids)
        self._exit_envelopes = {}  # by member
        self._store = None
        self._delivered_count = 0  # of `_exit_envelopes`, to `_store`

    def send_heartbeat(self):
        cluster = self._cluster
        if cluster.scheduler.now < self.down_until or not cluster.network.can_reach_store(self.host):
            return
        self._report_exits()
        progress_reports = tuple(rank.get_progress() for rank in self.ranks.values())
        self._store.reports.put(
            Heartbeat(
                self.host,
                self._pid,
                progress_reports=progress_reports,
                rack=self._rack,
                building=self._building,
            )
        )
        self._apply_placement(cluster.placements.get(self.host, Placement(self.host)))

    def _report_exits(self):
        """Report each exit once to each store."""
        envelopes = self._exit_envelopes
        for member, rank in self.ranks.items():
            if rank.exit_report and member not in envelopes:
                sequence_number = (self._pid, len(envelopes))
                envelopes[member] = Envelope(f"agent {self.host}", sequence_number, rank.exit_report)
        if self._store is not self._cluster.network.store:
            self._store = self._cluster.network.store
            self._delivered_count = 0
        for envelope in list(envelopes.values())[self._delivered_count :]:
            self._store.reports.put(envelope)
        self._delivered_count = len(envelopes)

    def _apply_placement(self, placement):
        cluster = self._cluster
        starts = {start.member: start for start in placement.starts}
        for member in sorted(self.ranks.keys() - starts.keys()):
            self.ranks.pop(member).process.exit()
        for member in sorted(starts.keys() - self.ranks.keys()):
            start = starts[member]
            assert (member, start.node_index) not in cluster.started_ranks, f"{start} is started twice"
            cluster.started_ranks.add((member, start.node_index))
            self.ranks[member] = Rank(cluster, self.host, start)


class Cluster:
    """A job of the given `topology`, whose size is drawn from `rng`."""

    def __init__(self, rng, topology):
        self.rng = rng
        self.layout = layout = draw_layout(rng, topology)
        config = layout.config
        self.scheduler = Scheduler(rng)
        # Every step waits for its slowest message, so a larger job has fewer delays for each message.
        process_count = config.replica_count * config.rank_count
        self.network = Network(self.scheduler, rng, delay_probability=0.02 / process_count)
        self.connections = Connections(self.network)
        self.monitor = GroupMonitor(self.scheduler, self.connections, layout.has_single_failure)
        self.collectives = defaultdict(lambda: Collective(self.network, config.rank_count))  # by member
        self.reference_weights = []  # by rank and step, once the controller has chosen the lane groups
        self.agents = [Agent(self, location) for location in layout.host_locations]
        self.placements = {}  # by host
        self.saved_step = layout.restored_step  # the newest step that a restarted job can restore
        self.started_ranks = set()
        self.faulted_members = set()
        self.hosts_without_heartbeat = set()  # since the end of a fault that delayed their heartbeats
        self.counts_by_outcome = self.monitor.counts_by_outcome
        self._coordinator = Coordinator.create(config, None)
        self._final_leaders = []  # the replicas that have begun the code after the loop
        self._end = None

    def run_job(self):
        """Run until the controller ends the job, and return the number of each fault, ejection and event."""
        self._start_controller([])
        self.scheduler.spawn_thread(Process("cluster"), self._send_ticks)
        with install_fakes(self):
            try:
                while not self._end:
                    self.scheduler.run_next_timer()
            finally:
                self.scheduler.close()
        assert self._end == EndRun(0), self._end
        assert self.counts_by_outcome["event finished"], "the run ended with no `finished` event"
        assert self._final_leaders, "no replica ran the code after the loop"
        return self.counts_by_outcome

    def get_live_ranks(self):
        return [rank for agent in self.agents for rank in agent.ranks.values() if not rank.exit_report]

    def get_reference_weights(self, rank, step):
        """Return the weights of `rank` after `step` steps of a fault-free run."""
        return self.reference_weights[rank.index][step]

    def compute_reference(self, group_sizes):
        """Compute the fault-free run, whose bits depend on the controller's choice of `group_sizes`."""
        layout = self.layout
        self.reference_weights = self.reference_weights or [
            compute_reference_weights(STEP_COUNT, layout.micro_batch_count, group_sizes, rank)
            for rank in range(layout.config.rank_count)
        ]

    def _send_ticks(self):
        while True:
            step = self._coordinator.membership.step + 1
            assert self.scheduler.now < _DEADLINE_S, f"the run is stuck in step {step}"
            for agent in self.agents:
                agent.send_heartbeat()
            if self.network.store:
                self.network.store.reports.put(protocol.Tick())
            self.scheduler.sleep(TICK_INTERVAL_S)

    # The controller's server.

    def kill_controller(self):
        self._controller_process.is_running = False
        self.placements = {}
        self.network.stop_store(CONTROLLER_ADDRESS)

    def restart_controller(self):
        self._coordinator = msgpack.decode(self._journal, type=Coordinator)
        self._start_controller(self._coordinator.handle(protocol.Restarted()))

    def handle_request(self, request):
        """Handle a user's request, which reaches the controller through a file and not through the store."""
        self._execute_actions(self._coordinator.handle(request))

    def _start_controller(self, actions):
        self._signed_store = SignedStore(self.network.start_store(CONTROLLER_ADDRESS), Signer(SECRET))
        self._execute_actions([*actions, *self._coordinator.get_initial_store_actions()])
        self._controller_process = Process("controller")
        self.scheduler.spawn_thread(self._controller_process, self._serve_reports)

    def _serve_reports(self):
        reports = self.network.store.reports
        while not self._end:
            message = reports.get()
            if self.rng.random() < 0.1:  # the controller lags, and may die with unread reports
                self.scheduler.sleep(self.rng.expovariate(50))
            self._execute_actions(self._handle_message(message))

    def _handle_message(self, message):
        match message:
            case bytes():
                envelope = verify_message(SECRET, message, Envelope)
                self._check_replica_report(envelope.report)
                return self._coordinator.receive(envelope)
            case Envelope():
                return self._coordinator.receive(message)
            case Heartbeat():
                self.hosts_without_heartbeat.discard(message.host)
            case protocol.Tick():
                self._coordinator.now += TICK_INTERVAL_S
        return self._coordinator.handle(message)

    def _execute_actions(self, actions):
        store = self._signed_store
        if actions:
            self._journal = msgpack.encode(self._coordinator)
        for action in actions:
            match action:
                case Quorum():
                    self.monitor.reset_quorum_id = action.reset_quorum_id
                    store.set(store_keys.QUORUM_KEY, msgpack.encode(action))
                    store.set(store_keys.get_quorum_key(action.quorum_id), b"")
                case Placement(host):
                    self.placements[host] = action
                case SetKey(key, value):
                    store.set(key, value)
                case DeleteKeys(keys):
                    for key in keys:
                        store.delete_key(key)
                case DeleteStaleKeys(quorum_id):
                    for key in store_keys.select_stale_keys(store.list_keys(), quorum_id):
                        store.delete_key(key)
                case LogEvent(Ejected() as event):
                    self._check_ejection(event)
                    self.counts_by_outcome[f"ejected as {event.cause}"] += 1
                case LogEvent(event):
                    assert event.kind != "stuck" or self.counts_by_outcome["partition"], (
                        f"all replicas wait for each other in step {event.step}"
                    )
                    self.counts_by_outcome[f"event {event.kind}"] += 1
                case EndRun():
                    self._end = action

    # The invariants.

    def check_applied_step(self, rank, step):
        if self._is_fenced(rank.member):
            return
        assert (rank.state.weights == self.get_reference_weights(rank, step)).all(), (
            f"step {step} differs from the fault-free one"
        )
        quorum_ids = {
            other.quorum_ids_by_step[step]
            for other in self.get_live_ranks()
            if step in other.quorum_ids_by_step and not self._is_fenced(other.member)
        }
        assert len(quorum_ids) <= 1, f"two commits of step {step}, in quorums {quorum_ids}"
        self.saved_step = max(self.saved_step, step - 1)
        self.monitor.record_step(step)

    def record_final_leader(self, rank):
        """Check that `rank` has the final weights, and that every earlier leader has been ejected."""
        expected_weights = self.get_reference_weights(rank, STEP_COUNT)
        assert (rank.state.weights == expected_weights).all(), f"{rank.member} has wrong weights"
        self._final_leaders.append(rank)
        members = [leader.member for leader in self._final_leaders if not self._is_fenced(leader.member)]
        assert len(members) <= 1, f"two leaders run the code after the loop: {members}"

    def _is_fenced(self, member):
        return not self._coordinator.membership.replicas.get_running(member)

    def _check_ejection(self, event):
        """A replica may also have been placed on a host that has sent no heartbeat since a partition."""
        hosts = self.network.partitioned_hosts | self.hosts_without_heartbeat
        is_host_faulted = any(f"{host} has been silent" in event.summary for host in hosts)
        is_faulted = Member(event.replica, event.incarnation) in self.faulted_members
        assert is_faulted or is_host_faulted, f"wrongly ejected: {event}"

    def _check_replica_report(self, report):
        """No simulated fault makes a replica miss a commit decision or diverge, not even a faulted one."""
        match report:
            case protocol.Exited(member, failure):
                # The controller may delete a key that an ejected replica is about to read.
                is_deleted_key = self._is_fenced(member) and "was deleted" in failure.summary
                assert is_deleted_key, f"{member} requested its own ejection: {failure.summary}"
            case protocol.Diverged(member, step, divergence):
                assert divergence.cause != "diverged", f"{member} reported {divergence} in step {step}"
