"""A commit of 512 replicas. The store and the clients are real, and each replica's rank 0 is a thread."""

import multiprocessing
import os
import threading
import time
from pathlib import Path
from statistics import median

import psutil
import torch
from msgspec import structs
from report import format_duration_and_target

from everstep.recovery import protocol
from everstep.recovery.assignment import Member
from everstep.recovery.replica.client import ControllerClient
from everstep.recovery.replica.commit import Commit, CommitDecision, MicroBatchMetrics, Vote, decide_commit
from everstep.recovery.replica.divergence import StateDigests
from everstep.recovery.replica.rank_group import RankGroup
from everstep.recovery.store_address import StoreAddress
from everstep.recovery.store_client import Reporter, connect_to_store
from everstep.recovery.worker_context import WorkerContext

VOTERS, MICRO_BATCHES, COMMIT_COUNT, VOTING_PROCESSES = 512, 4, 30, 16
THREAD_START_S, COMMIT_INTERVAL_S, BASELINE_S, TIMEOUT_S = 1.0, 0.5, 3.0, 60
STORE_THREAD_NAME = "pt_tcpstore_uv"
QUORUM = protocol.Quorum(1, tuple(Member(replica, 0) for replica in range(VOTERS)))
FORK = multiprocessing.get_context("fork")


class Timings:
    """The measurements of all voting processes, in shared memory."""

    def __init__(self) -> None:
        self.started_at = FORK.RawValue("d")
        self.connected = FORK.Barrier(VOTING_PROCESSES + 1, self._schedule_start, TIMEOUT_S)
        # By step, then by replica rank.
        self.voted_at = [FORK.RawArray("d", VOTERS) for _ in range(COMMIT_COUNT)]
        self.decided_at = [FORK.RawArray("d", VOTERS) for _ in range(COMMIT_COUNT)]
        self.cpu_s = [FORK.RawArray("d", VOTERS) for _ in range(COMMIT_COUNT)]
        self.last_voter_ranks = FORK.RawArray("i", COMMIT_COUNT)  # by step

    def _schedule_start(self) -> None:
        self.started_at.value = time.monotonic() + THREAD_START_S


def create_client(store_address: StoreAddress, replica_rank: int) -> ControllerClient:
    """Return a client with the main thread's connection. A real one also has a watcher, which is idle."""
    context = WorkerContext()
    client = ControllerClient(context, RankGroup(TIMEOUT_S, torch.device("cpu"), context.status))
    client.assignment = structs.replace(client.assignment, timeout_s=TIMEOUT_S, secret_file=os.devnull)
    client.quorum = QUORUM
    client.reporter = Reporter(client.assignment, f"voter {replica_rank}", 0, TIMEOUT_S, store_address)
    client._store = client.reporter.reconnect()
    return client


def create_vote(replica_rank: int) -> Vote:
    digests = dict.fromkeys(("the weights", "the buffers", "the optimizer's settings", "state"), 32 * "a")
    metrics = [
        MicroBatchMetrics(replica_rank * MICRO_BATCHES + index, 1.0, False, 0.5, {})
        for index in range(MICRO_BATCHES)
    ]
    state_digests = StateDigests(Member(replica_rank, 0), 1, digests)
    return Vote(state_digests, metrics, 91 * b"\xff", False, micro_batch_duration_s=0.25)


def cast_votes(client: ControllerClient, replica_rank: int, timings: Timings) -> None:
    vote = create_vote(replica_rank)
    started_at = timings.started_at.value
    key_prefix = f"benchmark/{started_at}"

    def decide(votes, store) -> CommitDecision:
        timings.last_voter_ranks[step] = replica_rank
        store.get_or_empty(f"{key_prefix}/snapshot-request")
        return decide_commit(votes, 2, VOTERS * MICRO_BATCHES, protocol.SnapshotRequest(), ())

    for step in range(COMMIT_COUNT):
        time.sleep(max(0.0, started_at + step * COMMIT_INTERVAL_S - time.monotonic()))
        voted_at, cpu_s = time.monotonic(), time.thread_time()
        decision = client.gather_and_decide(
            f"{key_prefix}/{step}",
            vote,
            VOTERS,
            decide,
            outcome_type=CommitDecision,
            should_abort=lambda quorum: quorum.invalidates(QUORUM.quorum_id, QUORUM.members),
            timeout_s=TIMEOUT_S,
        )
        assert isinstance(decision, Commit)
        timings.decided_at[step][replica_rank] = time.monotonic()
        timings.cpu_s[step][replica_rank] = time.thread_time() - cpu_s
        timings.voted_at[step][replica_rank] = voted_at


def simulate_voters(store_address: StoreAddress, replica_ranks: range, timings: Timings) -> None:
    threads = [
        threading.Thread(
            target=cast_votes, args=(create_client(store_address, replica_rank), replica_rank, timings)
        )
        for replica_rank in replica_ranks
    ]
    timings.connected.wait()
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def find_store_thread(store_address: StoreAddress) -> Path:
    """Return the /proc directory of the thread that serves the store, in a child of this process."""
    connect_to_store(store_address, TIMEOUT_S).num_keys()  # returns once the thread runs
    (thread_directory,) = {
        directory
        for process in psutil.Process().children(recursive=True)
        for directory in Path(f"/proc/{process.pid}/task").iterdir()
        if (directory / "comm").read_text().strip() == STORE_THREAD_NAME
        and any(connection.laddr == store_address.get() for connection in process.net_connections("tcp"))
    }
    return thread_directory


def measure_thread_cpu(thread_directory: Path, duration_s: float) -> float:
    """Return the fraction of a core that the thread uses in the next `duration_s`."""

    def read_cpu_s() -> float:
        return int((thread_directory / "schedstat").read_text().split()[0]) / 1e9

    cpu_s = read_cpu_s()
    time.sleep(duration_s)
    return (read_cpu_s() - cpu_s) / duration_s


def measure_commits(store_address: StoreAddress, when: str, target_s: float | None) -> list[list[str]]:
    """Return the table rows for commits through the store at `store_address`, which a child process serves.

    The first two rows include the CPU time of all voters, which share this machine's cores. On a cluster,
    only the store's time and the last voter's are serial.
    """
    store_thread = find_store_thread(store_address)
    baseline_load = measure_thread_cpu(store_thread, BASELINE_S)
    timings = Timings()
    processes = [
        FORK.Process(
            target=simulate_voters, args=(store_address, range(index, VOTERS, VOTING_PROCESSES), timings)
        )
        for index in range(VOTING_PROCESSES)
    ]
    for process in processes:
        process.start()
    timings.connected.wait()
    # The window starts and ends between commits. It excludes the last, after which the voters disconnect.
    time.sleep(max(0.0, timings.started_at.value - COMMIT_INTERVAL_S / 10 - time.monotonic()))
    store_load = measure_thread_cpu(store_thread, (COMMIT_COUNT - 1) * COMMIT_INTERVAL_S)
    for process in processes:
        process.join()
    assert all(map(all, timings.voted_at)), "a voter failed"
    steps = list(zip(timings.voted_at, timings.decided_at, strict=True))
    total_s = median(max(decided_at) - min(voted_at) for voted_at, decided_at in steps)
    from_last_vote_s = median(max(decided_at) - max(voted_at) for voted_at, decided_at in steps)
    store_cpu_s = (store_load - baseline_load) * COMMIT_INTERVAL_S
    last_voter_cpu_s = median(
        cpu_s[replica_rank]
        for cpu_s, replica_rank in zip(timings.cpu_s, timings.last_voter_ranks, strict=True)
    )
    return [
        [
            f"A commit of {VOTERS} replicas {when}: from the first vote until all know",
            *format_duration_and_target(total_s, target_s),
        ],
        ["The same, from the last vote", *format_duration_and_target(from_last_vote_s, target_s)],
        ["The store's CPU time for that commit", *format_duration_and_target(store_cpu_s, None)],
        [
            "The last voter's CPU time, in which it verifies the votes and decides",
            *format_duration_and_target(last_voter_cpu_s, None),
        ],
        [
            "Each other voter's CPU time",
            *format_duration_and_target(median(map(median, timings.cpu_s)), None),
        ],
    ]
