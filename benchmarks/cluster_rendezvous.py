"""The store traffic of a membership change of 523 replicas of 64 ranks. Each store has its own process."""

import gc
import multiprocessing
import secrets
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

import psutil
import systems
from cluster_membership import SimulatedJob
from commit_log import follow_commits
from msgspec import msgpack, structs
from report import format_duration_and_target, format_target
from workload import get_variant_name

from everstep.checkpoint.tensor_utils import CPU
from everstep.goodput.events import read_events
from everstep.launch.controller.failover import read_controller_lease
from everstep.launch.run_state.run_dir import RunDir
from everstep.launch.system.environment import set_environment
from everstep.recovery import protocol, store_keys
from everstep.recovery.assignment import Assignment, Member
from everstep.recovery.grid import GroupSpec
from everstep.recovery.replica.client import ControllerClient
from everstep.recovery.replica.peer_group import PeerGroup
from everstep.recovery.replica.rank_group import RankGroup
from everstep.recovery.replica.relay import Relay
from everstep.recovery.replica.rendezvous import RendezvousResult, assign_replica_ranks
from everstep.recovery.signed_store import SignedStore, Signer
from everstep.recovery.signing import verify_message
from everstep.recovery.store_address import StoreAddress
from everstep.recovery.store_client import connect_to_store
from everstep.recovery.store_server import LOOPBACK, create_listener, serve_store
from everstep.recovery.worker_context import WorkerContext

LANE_COUNT, RANK_COUNT, CLIENT_PROCESS_COUNT, FAILURE_COUNT = 512, 64, 16, 3
CONNECTED_RANK_COUNT = 8  # whose groups connect. The store's time is scaled from these to `RANK_COUNT`.
STORE_TARGET_S, TIMEOUT_S, IDLE_INTERVAL_S = 1.0, 120.0, 0.2
SECRET = secrets.token_bytes(32)
FORK = multiprocessing.get_context("fork")


@contextmanager
def run_process(target: Callable[..., None], *arguments: object) -> Iterator[multiprocessing.Process]:
    process = FORK.Process(target=target, args=arguments, daemon=True)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join(TIMEOUT_S)


def wait_until(condition: Callable[[], object], description: str) -> None:
    deadline = time.monotonic() + TIMEOUT_S
    while not condition():
        assert time.monotonic() < deadline, f"waited {TIMEOUT_S:g} s for {description}"
        time.sleep(0.02)


class StoreProcess:
    """A `TCPStore`. As the controller does, its process also verifies and decodes each report."""

    def __init__(self, stack: ExitStack) -> None:
        self.address = StoreAddress()
        with create_listener() as listener:
            self.address.set(listener.getsockname())
            self._pid = stack.enter_context(run_process(self._serve, listener)).pid

    def read_cpu_s(self) -> float:
        """Return the CPU time of the process so far, once it is idle."""
        samples_ns = [0]

        def is_idle() -> bool:
            time.sleep(IDLE_INTERVAL_S)
            paths = Path(f"/proc/{self._pid}/task").glob("*/schedstat")
            samples_ns.append(sum(int(path.read_text().split()[0]) for path in paths))
            return samples_ns[-1] == samples_ns[-2]

        wait_until(is_idle, "the store to be idle")
        return samples_ns[-1] / 1e9

    @staticmethod
    def _serve(listener) -> None:
        store = serve_store(listener, 10 * TIMEOUT_S)
        while True:
            verify_message(SECRET, store.queue_pop(store_keys.REPORTS_KEY), protocol.Envelope)


def create_client(context: WorkerContext) -> ControllerClient:
    return ControllerClient(context, RankGroup(TIMEOUT_S, CPU, context.status))


def run_rendezvous(client: ControllerClient, job: SimulatedJob) -> RendezvousResult:
    """Make the calls of `ReplicaManager` on rank 0, from the quorum's arrival to the rendezvous's result."""
    client.wait_until(lambda: client.quorum.quorum_id == job.quorum.quorum_id, "a new quorum")
    quorum = client.quorum
    return client.gather_and_decide(
        store_keys.get_rendezvous_key(quorum.quorum_id),
        next(request for request in job.requests if request.member.replica == client.member.replica),
        len(quorum.members),
        lambda requests, _: assign_replica_ranks(quorum, requests, job.group_sizes),
        outcome_type=RendezvousResult,
        should_abort=lambda _: False,
        timeout_s=TIMEOUT_S,
    )


def create_step_report(member: Member, rendezvous: RendezvousResult) -> protocol.Committed:
    return protocol.Committed(
        member,
        step=1,
        total=10**6,
        quorum_id=rendezvous.quorum_id,
        time=time.time(),
        loss=1.0,
        samples=1,
        weight=None,
        metrics={},
        members=rendezvous.members,
        lanes=rendezvous.lanes,
        micro_batch_durations_s={other.replica: 0.25 for other in rendezvous.members},
    )


def simulate_replicas(
    contexts: Sequence[WorkerContext], jobs: Sequence[SimulatedJob], finished_at, voter_cpu_s
) -> None:
    """Run each replica's rank 0 in a thread. The two outputs are by quorum id, and then by replica."""

    def follow_changes(client: ControllerClient) -> None:
        step_report = None
        for job in jobs:
            if client.member in job.quorum.members:
                cpu_s = time.thread_time()
                result = run_rendezvous(client, job)
                voter_cpu_s[job.quorum.quorum_id][client.member.replica] = time.thread_time() - cpu_s
                if step_report:  # `ReplicaManager` resends it, in case the leader died before it did
                    client.report(step_report)
                assert result.layout == job.rendezvous.layout
            finished_at[job.quorum.quorum_id][client.member.replica] = time.monotonic()
            step_report = create_step_report(client.member, result)

    gc.disable()  # this process holds the quorums of dozens of replicas, and the parent's heap
    for context in contexts:
        client = create_client(context)
        client.wait_until(lambda client=client: client._store, "the controller")
        finished_at[0][client.member.replica] = time.monotonic()
        threading.Thread(target=follow_changes, args=(client,)).start()
    time.sleep(10 * TIMEOUT_S)  # the connections stay open until the parent kills this process


def measure_controller_store(launch: SimulatedJob, template: Assignment) -> list[list[str]]:
    jobs = [launch]
    for row in launch.rendezvous.grid.rows[-FAILURE_COUNT:]:
        jobs.append(jobs[-1].lose_replica(row.members[0]))
    finished_at, voter_cpu_s = (
        [FORK.RawArray("d", len(launch.replicas)) for _ in range(len(jobs) + 1)] for _ in range(2)
    )
    cpu_durations_s, wall_durations_s = [], []
    with ExitStack() as stack:
        server = StoreProcess(stack)
        store = SignedStore(connect_to_store(server.address, TIMEOUT_S), Signer(SECRET))
        store.set(store_keys.TERM_KEY, b"0")
        store.set(store_keys.QUORUM_KEY, msgpack.encode(protocol.Quorum(0, ())))
        contexts = [
            WorkerContext(structs.replace(template, member=member), store_address=server.address)
            for member in launch.quorum.members
        ]
        cpu_s = server.read_cpu_s()
        for index in range(CLIENT_PROCESS_COUNT):
            share = contexts[index::CLIENT_PROCESS_COUNT]
            stack.enter_context(run_process(simulate_replicas, share, jobs, finished_at, voter_cpu_s))
        wait_until(lambda: all(finished_at[0]), "the replicas to connect")
        for job in jobs:
            times = finished_at[job.quorum.quorum_id]
            published_at = time.monotonic()
            store.set(store_keys.QUORUM_KEY, msgpack.encode(job.quorum))
            store.set(store_keys.get_quorum_key(job.quorum.quorum_id), b"")
            wait_until(lambda times=times: all(times), f"rendezvous {job.quorum.quorum_id}")
            previous_cpu_s, cpu_s = cpu_s, server.read_cpu_s()
            cpu_durations_s.append(cpu_s - previous_cpu_s)
            wall_durations_s.append(max(times) - published_at)
    return [
        [
            f"The controller's store: CPU time for one membership change of {len(contexts)} replicas",
            *format_duration_and_target(median(cpu_durations_s[1:]), STORE_TARGET_S),
        ],
        [
            "The most CPU time of a replica in that rendezvous, which verifies the requests and decides",
            *format_duration_and_target(median(map(max, voter_cpu_s[2:])), None),
        ],
        [
            "That change, from the new quorum until all replicas know the rendezvous's result",
            *format_duration_and_target(median(wall_durations_s[1:]), None),
        ],
        [
            "The controller's store: CPU time for the replicas' connections and first rendezvous",
            *format_duration_and_target(cpu_durations_s[0], None),
        ],
        ["The first rendezvous", *format_duration_and_target(wall_durations_s[0], None)],
    ]


def connect_group(spec: GroupSpec, rank: int, template: Assignment) -> float:
    """Return the seconds in which real `PeerGroup`s, one for each member, connect over gloo."""
    clients = [create_client(WorkerContext()) for _ in spec.members]
    for client, member in zip(clients, spec.members, strict=True):
        client.assignment = structs.replace(template, member=member)
    started = time.monotonic()
    groups = [PeerGroup(spec, client, rank, CPU, 0) for client in clients]
    assert all(group.wait_until_idle(TIMEOUT_S) and group.is_usable for group in groups)
    duration_s = time.monotonic() - started
    for group in groups:
        group.close()
    wait_until(lambda: all(group.is_closed for group in groups), "the groups to close")
    return duration_s


def relay_quorum(server: StoreProcess, quorum: protocol.Quorum, template: Assignment) -> tuple[float, float]:
    """Return the store's CPU time and the wall time for one quorum to reach a replica's other ranks."""
    publisher, *followers = (
        Relay(server.address.get(), template, SECRET, rank, RANK_COUNT) for rank in range(RANK_COUNT)
    )
    streams = [follower.follow_quorums() for follower in followers]
    encoded_quorum = msgpack.encode(quorum)
    with ThreadPoolExecutor(len(streams)) as executor:
        for _ in range(2):  # the first time, the followers also connect
            received = executor.map(next, streams, timeout=TIMEOUT_S)
            cpu_s, started = server.read_cpu_s(), time.monotonic()
            publisher.publish_quorum(encoded_quorum)
            assert set(received) == {encoded_quorum}
            duration_s = time.monotonic() - started
    return server.read_cpu_s() - cpu_s, duration_s


def measure_replica_store(launch: SimulatedJob, template: Assignment) -> list[list[str]]:
    """Measure the worst case, in which one replica serves the store of both new groups."""
    member = launch.rendezvous.grid.rows[-1].members[0]
    quorum = launch.lose_replica(member).rejoin_replica(member).quorum
    with ExitStack() as stack:
        server = StoreProcess(stack)
        specs = [
            structs.replace(spec, store_address=server.address.get())
            for spec in quorum.grid.get_groups_of(quorum.members[-1])
        ]
        cpu_s = server.read_cpu_s()
        durations_s = [
            sum(connect_group(spec, rank, template) for spec in specs) for rank in range(CONNECTED_RANK_COUNT)
        ]
        groups_cpu_s = (server.read_cpu_s() - cpu_s) * RANK_COUNT / CONNECTED_RANK_COUNT
        relay_cpu_s, relay_s = relay_quorum(server, quorum, template)
    return [
        [
            f"The busiest replica's store: CPU time for a new row and column of {RANK_COUNT} ranks each",
            *format_duration_and_target(groups_cpu_s, None),
        ],
        [
            "Connecting one rank's row and column over gloo",
            *format_duration_and_target(median(durations_s), None),
        ],
        [
            f"Every replica's store: CPU time to relay a quorum to {RANK_COUNT - 1} ranks",
            *format_duration_and_target(relay_cpu_s, None),
        ],
        ["Relaying that quorum", *format_duration_and_target(relay_s, None)],
    ]


def measure_store_connections() -> list[list[str]]:
    """Count the connections to the controller's store in a real job of 2 replicas of 2 ranks on one host."""
    with follow_commits(systems.EVERSTEP, get_variant_name("1M", 1, 2)) as commit_log:
        run_dir = RunDir(commit_log.directory / "run")
        port = read_controller_lease(run_dir).address[1]
        spawned = [event for event in read_events(run_dir.events) if event["kind"] == "spawned"]
        replicas_by_pid = {event["pid"]: event["replica"] for event in spawned}
        agent_pids = set()
        pids_by_address = {}
        for process in psutil.Process().children(recursive=True):  # a child inherits its parent's sockets
            if " ".join(process.cmdline()).strip() == "everstep agent":
                agent_pids.add(process.pid)
            for connection in process.net_connections("tcp"):
                if connection.status == psutil.CONN_ESTABLISHED and connection.raddr.port == port:
                    pids_by_address.setdefault(connection.laddr, process.pid)
    pids = list(pids_by_address.values())
    replica_count = max(Counter(replicas_by_pid[pid] for pid in pids if pid in replicas_by_pid).values())
    host_count = max(Counter(pid for pid in pids if pid in agent_pids).values())
    return [
        [
            "Connections to the controller's store, for each replica and for each host",
            f"{replica_count} and {host_count}",
            format_target("2 and 1", is_met=replica_count <= 2 and host_count <= 1),
        ]
    ]


def measure_rendezvous() -> list[list[str]]:
    set_environment(1, LOOPBACK)
    launch = SimulatedJob.launch(LANE_COUNT)
    with tempfile.NamedTemporaryFile(buffering=0) as secret_file:
        secret_file.write(SECRET)
        template = Assignment(
            Member(0, 0), False, launch.group_sizes, TIMEOUT_S, TIMEOUT_S, secret_file=secret_file.name
        )
        rows = measure_controller_store(launch, template) + measure_replica_store(launch, template)
    return rows + measure_store_connections()
