"""One rank's exchange of a 4.4 GB gradient. Its code is real, and its transport moves no data."""

import math
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from statistics import median
from unittest.mock import patch

import torch
from cluster_membership import MICRO_BATCHES_PER_LANE, SimulatedJob
from msgspec import structs
from report import format_duration_and_target, format_quantity, format_target

from everstep.checkpoint.tensor_utils import CPU
from everstep.recovery.assignment import Member
from everstep.recovery.grid import GroupSpec
from everstep.recovery.replica import all_reduce, gradients, routes
from everstep.recovery.replica.channel import Channel
from everstep.recovery.replica.client import ControllerClient
from everstep.recovery.replica.communicator import Communicator
from everstep.recovery.replica.peer_group import Channels
from everstep.recovery.replica.plan import Plan, plan_step
from everstep.recovery.replica.rank_group import RankGroup
from everstep.recovery.replica.transports import Messages
from everstep.recovery.worker_context import WorkerContext

LANE_COUNTS, TARGET_LANE_COUNT = (8, 64, 512, 4096), 512
GRADIENT_ELEMENTS = 1_100_000_000
SCALE = 4096  # divides the gradient and every size limit, which leaves about 1 MB of arithmetic
STEP_COUNT = 9
PYTHON_TARGET_S, PEER_TARGET, MESSAGE_TARGET_BYTES = 0.1, 64, 1 << 20


class GradientTransport:
    """Completes every transfer at once. Like gloo, it returns one transfer for each message."""

    def __init__(self, *, fills_buffers: bool) -> None:
        self._fills_buffers = fills_buffers
        self.is_recording = True
        self.message_sizes: list[int] = []

    def post_receives(self, incoming: Messages, tag: int) -> list[int]:
        if self.is_recording and self._fills_buffers:
            for tensor in incoming.values():
                tensor.zero_()  # uninitialized memory could take the path for non-finite gradients
        return self.post_sends(incoming, tag)

    def post_sends(self, outgoing: Messages, tag: int) -> list[int]:
        if self.is_recording:
            self.message_sizes += (tensor.nbytes for tensor in outgoing.values())
        return list(outgoing)

    def wait_for_transfer(self, transfer: int, timeout_s: float) -> None:
        pass


class EchoTransport:
    """Every peer replies with the last message that was sent, so the size check passes."""

    last_message = None

    def post_receives(self, incoming: Messages, tag: int) -> list[int]:
        for tensor in incoming.values():
            tensor.copy_(self.last_message)
        return list(incoming)

    def post_sends(self, outgoing: Messages, tag: int) -> list[int]:
        self.last_message = next(iter(outgoing.values()), self.last_message)
        return list(outgoing)

    def wait_for_transfer(self, transfer: int, timeout_s: float) -> None:
        pass


class ConnectedGroup:
    """The part of `PeerGroup` that a `Communicator` uses."""

    error = None

    def __init__(self, spec: GroupSpec, client: ControllerClient, transports: Iterable[object]) -> None:
        self.spec = spec
        position = (spec.members.index(client.member), len(spec.members))
        self._channels = [Channel(transport, 0, *position, client.context.status) for transport in transports]

    def open_channels(self) -> Channels:
        return Channels(*self._channels)

    def release_channels(self, quorum_id: int) -> None:
        pass

    def wait_until_idle(self, timeout_s: float) -> bool:
        return True


def create_plan(job: SimulatedJob) -> Plan:
    rendezvous = job.rendezvous
    micro_batch_count = MICRO_BATCHES_PER_LANE * sum(job.group_sizes)
    return plan_step(
        micro_batch_count, job.group_sizes, rendezvous.lanes, rendezvous.available_ranks, rendezvous.layout
    )


class SimulatedRank:
    """At full size, its gradient buffers are not initialized, so they take no physical memory."""

    def __init__(self, job: SimulatedJob, replica_rank: int, echo: EchoTransport, scale: int) -> None:
        self.transport = GradientTransport(fills_buffers=scale > 1)
        self._job = job
        context = WorkerContext()
        client = ControllerClient(context, RankGroup(60, CPU, context.status))
        client.assignment = structs.replace(client.assignment, member=job.rendezvous.members[replica_rank])
        client.quorum = job.quorum
        groups = [
            ConnectedGroup(spec, client, (echo, self.transport))
            for spec in job.rendezvous.grid.get_groups_of(client.member)
        ]
        self._communicator = Communicator(client, job.rendezvous, groups, CPU)
        parameters = [torch.empty(GRADIENT_ELEMENTS // scale)]
        self._lane, self._mean = gradients.FlatGradient(parameters), gradients.FlatGradient(parameters)
        if scale > 1:
            self._lane.values.zero_()
            self._mean.values.zero_()

    def time_step(self) -> float:
        """Return the CPU time of one step's exchange, in all threads."""
        communicator = self._communicator
        started = time.process_time()
        plan = create_plan(self._job)
        exchange = all_reduce.AllReduce(communicator, plan, self._lane, self._mean, None, lambda: None)
        for round_index in range(len(plan.rounds)):
            communicator.wait(exchange.submit_round(round_index))
        communicator.record_commit()
        duration_s = time.process_time() - started
        assert exchange.is_finite and self.transport.message_sizes, "the gradient was not exchanged"
        self.transport.is_recording = False
        return duration_s

    def close(self) -> None:
        self._communicator.close()


@contextmanager
def scale_size_limits() -> Iterator[None]:
    with (
        patch.object(gradients, "BUCKET_BYTES", gradients.BUCKET_BYTES // SCALE),
        patch.object(routes, "MIN_MESSAGE_BYTES", routes.MIN_MESSAGE_BYTES // SCALE),
        patch.object(routes, "MAX_RECEIVED_BYTES", routes.MAX_RECEIVED_BYTES // SCALE),
    ):
        yield


def record_message_sizes(job: SimulatedJob, replica_rank: int, echo: EchoTransport, scale: int) -> list[int]:
    with closing(SimulatedRank(job, replica_rank, echo, scale)) as rank:
        rank.time_step()
        return rank.transport.message_sizes


def create_echo(job: SimulatedJob, scale: int) -> EchoTransport:
    """Return a transport that has a message to echo. Outside the first column, a rank sends first."""
    echo = EchoTransport()
    record_message_sizes(job, job.rendezvous.layout.columns[-1][0], echo, scale)
    return echo


def select_ranks_by_role(job: SimulatedJob) -> Iterable[int]:
    """Return a rank of the first column for each kind of row, and each rank with reassigned work."""
    layout, partial_sums = job.rendezvous.layout, create_plan(job).partial_sums
    by_role = {}
    for row_index, row in enumerate(layout.rows):
        computed_count = sum(summand.replica_rank in row for summand in partial_sums)
        added_count = sum(layout.summed_by[summand.group] == row_index for summand in partial_sums)
        by_role.setdefault((len(row), computed_count, added_count), layout.columns[0][row_index])
    return sorted({*by_role.values(), *(part.replica_rank for part in partial_sums if part.is_reassigned)})


def measure_step(job: SimulatedJob) -> tuple[float, list[int]]:
    """Return the median CPU time of the rank with the most messages, and those messages' full sizes."""
    with scale_size_limits():
        echo = create_echo(job, SCALE)
        replica_rank = max(
            select_ranks_by_role(job), key=lambda rank: len(record_message_sizes(job, rank, echo, SCALE))
        )
        with closing(SimulatedRank(job, replica_rank, echo, SCALE)) as rank:
            _, *durations_s = (rank.time_step() for _ in range(1 + STEP_COUNT))
    with (  # at full size, only the messages matter
        patch.object(all_reduce, "is_finite", lambda _: True),
        patch.object(all_reduce.AllReduce, "_reduce_slice", lambda *_, **__: None),
    ):
        sizes = record_message_sizes(job, replica_rank, create_echo(job, 1), 1)
    scaled_count = len(rank.transport.message_sizes)
    assert scaled_count == len(sizes), f"SCALE={SCALE} changes {len(sizes)} messages to {scaled_count}"
    return median(durations_s), sizes


def count_connections(groups: Iterable[GroupSpec]) -> int:
    return sum(math.comb(len(group.members), 2) for group in groups)


def count_max_peers(job: SimulatedJob) -> int:
    """Include the groups of the controller's grid, to which replicas connect before the rendezvous."""
    peers: dict[Member, set[Member]] = {member: set() for member in job.quorum.members}
    for group in {*job.quorum.grid.groups, *job.rendezvous.grid.groups}:
        for member in group.members:
            peers[member].update(group.members)
    return max(map(len, peers.values())) - 1


def measure_connections(job: SimulatedJob) -> list[list[str]]:
    """Lose and rejoin one replica of each row, each time from `job`, and report the worst cases."""
    initial_groups = set(job.rendezvous.grid.groups)
    peer_count, opened_count, closed_counts = count_max_peers(job), 0, []
    for member in job.rendezvous.grid.columns[0].members:
        after_loss = job.lose_replica(member)
        changes = (after_loss, after_loss.rejoin_replica(member))
        grids = [set(grid.groups) for new in changes for grid in (new.quorum.grid, new.rendezvous.grid)]
        peer_count = max(peer_count, *map(count_max_peers, changes))
        opened_count = max(opened_count, count_connections(set.union(*grids) - initial_groups))
        closed_count = count_connections(initial_groups - set.intersection(*grids))
        closed_counts.append((closed_count, count_connections(job.rendezvous.grid.get_groups_of(member))))
    closed_count, limit = max(closed_counts, key=lambda counts: (counts[0] - counts[1], counts[0]))
    return [
        [
            f"The most peers of a rank, over {len(job.quorum.members)} replicas",
            str(peer_count),
            format_target(PEER_TARGET, is_met=peer_count <= PEER_TARGET),
        ],
        [
            "Connections that a failure and a rejoin close, for each rank index",
            f"{closed_count:,} of {count_connections(initial_groups):,}",
            format_target(f"the {limit:,} of its row and column", is_met=closed_count <= limit),
        ],
        ["Connections that they open, in the two membership changes together", f"{opened_count:,}", ""],
    ]


def measure_exchange() -> list[list[str]]:
    rows = []
    for lane_count in LANE_COUNTS:
        job = SimulatedJob.launch(lane_count)
        is_target = lane_count == TARGET_LANE_COUNT
        # The last row has no spare unless it is the only one, so the loss also costs a column.
        after_loss = job.lose_replica(job.rendezvous.grid.rows[-1].members[0])
        (healthy_s, healthy_sizes), (lost_s, lost_sizes) = measure_step(job), measure_step(after_loss)
        target_s = PYTHON_TARGET_S if is_target else None
        name = f"Python time of one rank's exchange at {lane_count:,} replicas"
        rows += [
            [name, *format_duration_and_target(healthy_s, target_s)],
            [f"{name}, with one lost", *format_duration_and_target(lost_s, target_s)],
        ]
        if is_target:
            min_size = min(*healthy_sizes, *lost_sizes)
            target_rows = [
                [
                    f"Messages that a rank sends and receives in a step at {lane_count} replicas",
                    f"{len(healthy_sizes):,}",
                    "",
                ],
                [
                    "The smallest of them, with or without a lost replica",
                    format_quantity(min_size / (1 << 20), "MiB"),
                    format_target("1 MiB or more", is_met=min_size >= MESSAGE_TARGET_BYTES),
                ],
                *measure_connections(job),
            ]
    return rows + target_rows
