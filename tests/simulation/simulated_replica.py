"""The ranks of a simulated replica, each on its own host, which run the real replica protocol.

Everything in `recovery/replica/` is real, except the transports, snapshots, module buffers and gradient
hooks. `Rank` stands in for `Job` and the user's script.
"""

import math
import os
import zlib
from collections import defaultdict
from functools import partial

import fake_training
from fake_network import StoreAddress
from msgspec import msgpack
from scheduler import Process, WaitQueue

from everstep.checkpoint.format import CheckpointRef
from everstep.recovery.assignment import Assignment, AuditSettings
from everstep.recovery.protocol import ActivityPhase, Exited, FirstStep, LoopStarted, ReplicaProgress
from everstep.recovery.rank_status import RankStatus
from everstep.recovery.replica import client, manager, transaction
from everstep.recovery.replica.commit import MicroBatchMetrics
from everstep.recovery.replica.rank_group import RankGroup
from everstep.recovery.worker_context import WorkerContext

STEP_COUNT = 12
SECRET = b""  # the content of `os.devnull`, which is the replicas' `secret_file`
# Longer than a simulation may run, so that the controller must resolve every stall.
_REPLICA_TIMEOUT_S = 3600.0


class Collective:
    """The all-gathers among the ranks of one replica. If one has died, the others block until killed."""

    def __init__(self, network, size):
        self.size = size
        self._network = network
        self._messages = defaultdict(list)  # by rank
        self._hosts = {}  # by rank
        self._changed = WaitQueue(network.scheduler)

    def all_gather(self, rank, message):
        network = self._network
        host = self._hosts[rank] = network.scheduler.get_current_process().host
        index = len(self._messages[rank])
        self._messages[rank].append(message)
        self._changed.notify_all()
        self._changed.wait_for(lambda: all(len(self._messages[peer]) > index for peer in range(self.size)))
        network.sleep_for_latency()
        for peer_host in self._hosts.values():
            network.wait_for_route(host, peer_host)
        return [self._messages[peer][index] for peer in range(self.size)]


class _SimulatedRankGroup(RankGroup):
    """The real class, with a `Collective` as its process group."""

    def __init__(self, collective, rank, status):
        self.rank = rank
        self.size = collective.size
        self._status = status
        self._group = collective if self.size > 1 else None

    def _all_gather(self, message, size):
        return self._group.all_gather(self.rank, message[:size])


class Rank:
    def __init__(self, cluster, host, start):
        self.start = start
        self.member = start.member
        self.index = start.node_index
        self.process = Process(host)
        self.state = fake_training.TrainingState(self.index)
        self.exit_report = None
        self.gradient_fault = None  # "nan" or "corrupt", until it has been injected
        self.quorum_ids_by_step = {}  # of the applied steps
        self._cluster = cluster
        self._scheduler = cluster.scheduler
        self._gradients = fake_training.Gradients()
        self._status = RankStatus(phase=ActivityPhase.USER_CODE)
        self._ranks = _SimulatedRankGroup(cluster.collectives[self.member], self.index, self._status)
        self._assignment = Assignment(
            start.member,
            start.is_rejoining,
            start.lane_groups,
            _REPLICA_TIMEOUT_S,
            _REPLICA_TIMEOUT_S,
            generation=start.generation,
            secret_file=os.devnull,
            audits=AuditSettings(spare_every=1, peer_every=3),
            lane_group=start.lane_group,
            host_address=host,
            node_index=start.node_index,
        )
        cluster.compute_reference(start.lane_groups)
        if cluster.rng.random() < 0.2 or (start.is_rejoining and cluster.layout.has_single_failure):
            cluster.connections.connect_delays_s[self.process] = cluster.rng.uniform(0.3, 1.0)
            if start.is_rejoining:
                cluster.monitor.joiner_processes[self.process] = self.member
        self._scheduler.spawn_thread(self.process, self._run_script)

    def get_progress(self):
        status = self._status
        phase = ActivityPhase(status.phase)
        return ReplicaProgress(
            self.member, phase, status.progress_count, status.quorum_id, node_index=self.index
        )

    def hang_process(self):
        self.process.is_running = False
        self._status.phase = ActivityPhase.COMPUTING

    def fail_process(self, failure):
        self.process.exit()
        self.exit_report = Exited(self.member, failure, self.index)

    def _run_script(self):
        """Call the manager in the same order as `Job.steps`. The process then runs until it is terminated."""
        cluster = self._cluster
        self._scheduler.sleep(cluster.rng.uniform(0.1, 0.6))
        context = WorkerContext(self._assignment, self._status, store_address=StoreAddress())
        controller_client = client.ControllerClient(context, self._ranks)
        self._manager = manager.ReplicaManager(controller_client, self._ranks, self.state, {})
        if self._assignment.is_rejoining:
            self._manager.wait_for_first_step()
            self._manager.join()
        else:
            self._manager.start_from_checkpoint(self._restore_snapshot())
        while self._manager.step <= STEP_COUNT:
            self._manager.capture_snapshot()
            self._manager.update_membership()
            self._run_step()
            self._manager.report_step({}, [], 0.0)
        self._manager.finish(has_steps_left=False, is_ended_by_script=False)
        if self._manager.is_leader:
            cluster.record_final_leader(self)
        cluster.network.sleep_for_latency()
        self.exit_report = Exited(self.member, None, self.index)

    def _restore_snapshot(self):
        """Restore a random recent step, because initial members may restore different steps."""
        cluster = self._cluster
        choose_step = partial(cluster.rng.randint, cluster.saved_step // 2, cluster.saved_step)
        step = self._ranks.broadcast_from_rank0("the restored step", choose_step, int)
        if not step:
            return LoopStarted(self.member, {})
        self.state.weights[:] = cluster.get_reference_weights(self, step)
        source = CheckpointRef(str(step), in_memory=True)
        return LoopStarted(self.member, {}, step, source, first_step=msgpack.encode(FirstStep()))

    def _run_step(self):
        step = self._manager.step
        self.state.is_in_step = True
        for index in self._run_batches():
            # Like the collectives of a sharded forward pass, this needs all ranks in the same micro-batch.
            self._ranks.all_agree(f"micro-batch {index} of step {step}", True)
            self._status.record_progress()
            self._scheduler.sleep(self._cluster.rng.uniform(0.05, 0.12))
            gradient = fake_training.compute_gradient(self.state.weights, step, index)
            self._gradients.accumulate_gradient(self._apply_gradient_fault(gradient))
        self._cluster.network.sleep_for_latency()  # an abandoned transfer may write to `mean` meanwhile
        fake_training.update_weights(self.state.weights, self._gradients.mean.values.numpy())
        self.state.is_in_step = False
        self.quorum_ids_by_step[step] = self._manager.rendezvous.quorum_id
        self._cluster.check_applied_step(self, step)

    def _run_batches(self):
        step_transaction = transaction.Transaction(
            self._manager,
            self._gradients,
            fake_training.WeightGuard(),
            self._cluster.layout.micro_batch_count,
            self._run_micro_batch,
        )
        step_transaction.begin(None)
        with self._status.enter_phase(ActivityPhase.COMPUTING):
            commit = yield from step_transaction.run(
                step_transaction.create_plan(),
                {},
                is_first=not self.quorum_ids_by_step,
                is_last=self._manager.step == STEP_COUNT,
            )
        self._manager.record_commit(commit, total=STEP_COUNT, sample_count=0, weight=None)

    def _run_micro_batch(self, index):
        yield index
        loss = float((zlib.crc32(self.state.weights) + index) % 1000)
        return partial(MicroBatchMetrics, index, 1.0, False, loss, {})

    def _apply_gradient_fault(self, gradient):
        """Like `FaultInjector`, corrupt only an audited gradient, which is one that has an inspector."""
        if self.gradient_fault == "nan":
            self.gradient_fault = None
            return gradient * math.nan
        if self.gradient_fault == "corrupt" and self._gradients.sink.inspectors:
            self.gradient_fault = None
            return -gradient
        return gradient
