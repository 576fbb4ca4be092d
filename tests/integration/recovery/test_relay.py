"""Only rank 0 of a replica connects to the controller's store, and it relays for the other ranks."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from threading import Thread

import psutil
from harness import DEADLINE_S, forked, wait_until

from everstep.launch.controller.failover import read_controller_lease
from everstep.launch.run_state.run_dir import RunDir
from everstep.recovery import store_keys
from everstep.recovery.assignment import Assignment, Member
from everstep.recovery.protocol import Envelope, WriterIdle
from everstep.recovery.replica.relay import Relay
from everstep.recovery.signing import verify_message
from everstep.recovery.store_address import StoreAddress
from everstep.recovery.store_client import Reporter
from everstep.recovery.store_server import create_listener, serve_store

SECRET = b"secret"


def count_store_connections(run):
    """Return the number of established connections to the controller's store that each pid has opened."""
    port = read_controller_lease(RunDir(run.dir)).address[1]
    pids_by_address = {}
    for process in run.processes():  # parents come first, and a forked child inherits their sockets
        for connection in process.net_connections("tcp"):
            if connection.status == psutil.CONN_ESTABLISHED and connection.raddr.port == port:
                pids_by_address.setdefault(connection.laddr, process.pid)
    return Counter(pids_by_address.values())


def test_a_replica_holds_two_connections_and_a_host_one(everstep):
    run = everstep.start_case("launch_cases.train_until_stopped", "replicas=2", "ranks_per_replica=2")
    run.wait_for_step(2)
    ranks_by_pid = {event["pid"]: event["rank"] for event in run.events("spawned")}
    assert sorted(ranks_by_pid.values()) == [0, 0, 1, 1]
    expected_counts = {pid: 2 if rank == 0 else 0 for pid, rank in ranks_by_pid.items()}
    expected_counts[run.service("agent").pid] = 1

    def assert_connection_counts():
        counts = count_store_connections(run)
        assert {pid: counts[pid] for pid in expected_counts} == expected_counts

    assert_connection_counts()
    run.service("controller").kill()
    run.wait_for_event("service_restarted")
    run.wait_for_step(run.events("step")[-1]["step"] + 3)
    assert_connection_counts()
    everstep.command("stop", run.dir).succeeded()
    assert not run.stopped().events("ejected")


def start_store(store_address):
    listener = create_listener()
    store_address.set(listener.getsockname())
    return serve_store(listener, DEADLINE_S)


def pop_reports(store):
    messages = [
        store.queue_pop(store_keys.REPORTS_KEY) for _ in range(store.queue_len(store_keys.REPORTS_KEY))
    ]
    return [verify_message(SECRET, message, Envelope).report for message in messages]


def create_assignment(directory):
    (directory / "secret").write_bytes(SECRET)
    return Assignment(
        Member(0, 0), False, (1,), DEADLINE_S, DEADLINE_S, secret_file=str(directory / "secret")
    )


def relay_for_64_ranks(assignment):
    rank_count = 64
    controller_address, replica_address = StoreAddress(), StoreAddress()
    controller_store, replica_store = start_store(controller_address), start_store(replica_address)
    reporter = Reporter(
        assignment, "rank 0", 0, DEADLINE_S, controller_address, relayed_rank_count=rank_count - 1
    )
    rank0_relay, *relays = [
        Relay(replica_address.get(), assignment, SECRET, rank, rank_count) for rank in range(rank_count)
    ]
    Thread(target=rank0_relay.forward_reports, args=(reporter.send_batch,), daemon=True).start()
    received_quorums = [[] for _ in relays]
    for relay, quorums in zip(relays, received_quorums, strict=True):
        Thread(target=quorums.extend, args=(relay.follow_quorums(),), daemon=True).start()

    def send_reports(index):
        for number in range(3):
            relays[index].send_report(WriterIdle(index, number))

    with ThreadPoolExecutor(len(relays)) as pool:
        list(pool.map(send_reports, range(len(relays))))
    reports = pop_reports(controller_store)  # without a wait, because each send has been acknowledged
    expected_reports = [WriterIdle(index, number) for index in range(len(relays)) for number in range(3)]
    assert sorted(reports, key=lambda report: report.pid) == expected_reports

    next_controller_store = start_store(controller_address)
    reporter.reconnect()
    assert pop_reports(next_controller_store) == reports

    for quorum_id in range(50):
        rank0_relay.publish_quorum(b"%d" % quorum_id)
    wait_until(lambda: all(quorums[-1:] == [b"49"] for quorums in received_quorums), "the last quorum")
    assert all(quorums == sorted(quorums, key=int) for quorums in received_quorums)
    wait_until(lambda: replica_store.num_keys() == 2, "the deletion of all keys but the quorum and a counter")


def test_rank0_relays_reports_and_quorums_in_order_and_leaves_no_keys(tmp_path):
    assert forked(relay_for_64_ranks, create_assignment(tmp_path)) == 0


def report_during_wait(assignment):
    store_address = StoreAddress()
    store = start_store(store_address)
    reporter = Reporter(assignment, "rank 0", 0, DEADLINE_S, store_address)
    shared_store = reporter.reconnect()
    reports = [WriterIdle(pid) for pid in range(3)]
    reporter.send(reports[0])
    store.set("votes", b"")
    reporter.reserve_connection("votes")
    with ThreadPoolExecutor() as pool:
        blocked_wait = pool.submit(shared_store.wait, ["decision"], timedelta(seconds=DEADLINE_S))
        wait_until(blocked_wait.running, "the wait")
        reporter.send(reports[1])
        assert pop_reports(store) == reports[:2]
        next_store = start_store(store_address)
        reporter.send(reports[2])
        assert pop_reports(next_store) == reports
        assert not blocked_wait.done()
        store.set("decision", b"")
        blocked_wait.result()


def test_a_wait_on_the_shared_connection_delays_no_report(tmp_path):
    assert forked(report_during_wait, create_assignment(tmp_path)) == 0
