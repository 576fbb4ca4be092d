"""Real agents on test hosts, and a network that silently drops packets."""

import signal
import time
from pathlib import Path

import namespaces
import psutil
import pytest
from cluster import Cluster
from harness import Fault, is_running, parametrize_layouts, wait_until

pytestmark = pytest.mark.skipif(not namespaces.are_available(), reason="needs ip, nft and network namespaces")
STEP_COUNT = 20


@pytest.fixture
def network():
    test_network = namespaces.Network(3)
    yield test_network
    test_network.close()


def start_agent(everstep, network, run, index):
    everstep.namespace, address = network.hosts[index].path, network.hosts[index].address
    return everstep.begin("agent", run.dir, "--address", address, "--name", f"node{index}")


def start_cluster(everstep, network, *settings, **options):
    """Start a run on three hosts. It waits after step 16 until `assert_finishes` is called."""
    (everstep.directory / "pause").touch()
    everstep.namespace = network.hosts[0].path
    address = f"address={network.hosts[0].address}"
    run = everstep.train(
        "hosts=3", address, *settings, steps=STEP_COUNT, delay_s=0.06, pause_after=16, **options
    )
    agents = {index: start_agent(everstep, network, run, index) for index in (1, 2)}
    run.wait_for_step(3)
    return run, agents


def assert_finishes(everstep, run, clean, lost_host):
    run.wait_for_event("ready", 4)
    (everstep.directory / "pause").unlink()
    run.assert_same_as(clean)
    lost_replicas = {event["replica"] for event in run.events("spawned") if event["host"] == lost_host}
    run.assert_only_targets_restarted(lost_replicas, causes=["unreachable"])
    assert {event["replica"] for event in run.events("rejoined")} == lost_replicas


@parametrize_layouts(fsdp2_in_soak=True)
def test_a_partitioned_host_is_ejected_and_fenced_when_it_returns(
    everstep, clean_run, network, ranks, options
):
    layout = f"ranks_per_replica={ranks}"
    clean = clean_run(layout, steps=STEP_COUNT, **options)
    run, agents = start_cluster(everstep, network, layout, **options)
    isolated_processes = [
        psutil.Process(event["pid"]) for event in run.events("spawned") if event["host"] == "node2"
    ]
    network.cut(2)
    assert run.wait_for_event("host_lost")["host"] == "node2"
    run.wait_for_step(len(run.events("step")) + 3)
    assert all(map(is_running, isolated_processes))
    network.reconnect()
    assert run.wait_for_event("fenced")["host"] == "node2"
    wait_until(lambda: not any(map(is_running, isolated_processes)), "the fenced replica to end")
    assert_finishes(everstep, run, clean, "node2")
    for agent in agents.values():
        assert "The job has ended" in agent.succeeded().stdout


def test_a_partition_between_two_agents_ejects_one_host(everstep, clean_run, network):
    clean = clean_run("ranks_per_replica=1", steps=STEP_COUNT)
    # Otherwise one replica adds this small gradient, and the other two exchange nothing with each other.
    everstep.constants = {"everstep.recovery.replica.routes.MIN_MESSAGE_BYTES": 16}
    run, _ = start_cluster(everstep, network)
    network.cut(1, 2)
    lost = run.wait_for_event("host_lost")
    assert lost["host"] in ("node1", "node2") and "cut off" in lost["summary"]
    run.wait_for_step(len(run.events("step")) + 3)
    assert not run.events("host_back")
    network.reconnect()
    assert_finishes(everstep, run, clean, lost["host"])


def test_a_host_that_loses_power_rejoins_after_a_reboot(everstep, clean_run, network):
    clean = clean_run("ranks_per_replica=1", steps=STEP_COUNT)
    run, agents = start_cluster(everstep, network)
    assert "has joined the job already" in start_agent(everstep, network, run, 2).failed(2).stderr
    network.cut(1)
    agents[1].kill_everything()
    assert agents[1].exit_code == -signal.SIGKILL
    run.wait_for_event("host_lost")
    network.reconnect()
    start_agent(everstep, network, run, 1)
    assert_finishes(everstep, run, clean, "node1")


def test_peers_detect_a_silent_host_but_ignore_a_dead_agent(everstep, network):
    everstep.constants = {"everstep.recovery.controller.failure_detector.HEARTBEAT_TIMEOUT_FACTOR": 1000}
    cluster = Cluster(everstep, network, "replicas=3", "hosts=3", gpus=0)
    cluster.boot("a1", "b1", "c1")
    cluster.wait_for_steps()

    supervisor = psutil.Process(cluster.agents["b1"].process.pid)
    agent = cluster.agents["b1"].service("agent b1")
    supervisor.suspend()  # so that it does not restart the agent
    agent.kill()
    time.sleep(3)  # three probe timeouts
    cluster.wait_for_steps()
    supervisor.resume()
    cluster.wait_for_event("service_restarted", host="b1")
    assert not cluster.events("host_lost") + cluster.events("ejected")

    cluster.wait_for_steps(5)  # the new agent reports only a peer that has replied to it
    cluster.unplug("c1")
    ejected = cluster.wait_for_event("ejected")
    assert ejected["cause"] == "unreachable"
    assert "its host c1 has not replied to its peers' probes" in ejected["summary"]
    cluster.wait_for_steps()
    cluster.plug_in("c1")
    cluster.wait_for_event("rejoined")
    assert len(cluster.events("ejected")) == 1
    cluster.stop_and_compare_with_baseline()


def test_a_recovery_sends_no_dns_query(everstep, network):
    host = network.hosts[0]
    host.ip("route add local default dev lo")  # so that a query is sent and counted, whatever its address
    everstep.namespace = host.path
    everstep.train(
        faults=[Fault(3, 1), Fault(8, 0, kind="kill_controller")], min_replicas_after={4: 3}
    ).succeeded()
    counters = Path(f"/proc/{host.holder.pid}/net/snmp").read_text().splitlines()
    names, values = (line.split() for line in counters if line.startswith("Udp:"))
    assert values[names.index("OutDatagrams")] == "0"
