"""Jobs on racks of emulated hosts that lose a GPU, a host, a rack and the controller's host."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, closing

import namespaces
import psutil
import pytest
from cluster import SMALL_RACKS, Cluster
from fake_nvml import GPU_IS_LOST
from harness import EVERSTEP, SHARDED, Fault, is_running, mark_soak, wait_until

from everstep.launch.run_state.run_dir import RunDir

needs_namespaces = pytest.mark.skipif(not namespaces.are_available(), reason="needs ip, nft and namespaces")
# The cheapest FSDP2 job, for long tests: one micro-batch for each of two replicas.
SMALL_FSDP2 = {"parallel": "fsdp", "global_batch": 8, "features": ["random", "batchnorm", "ema"]}


@pytest.fixture
def create_network():
    with ExitStack() as stack:
        yield lambda host_count: stack.enter_context(closing(namespaces.Network(host_count)))


@needs_namespaces
@pytest.mark.timeout(900)  # five recoveries on twelve hosts
def test_a_job_survives_losing_a_gpu_host_rack_and_controller(everstep, create_network):
    cluster = Cluster(everstep, create_network(12), *SMALL_RACKS, "replicas=2", delay_s=0.8, **SMALL_FSDP2)
    cluster.boot(*(f"{rack}{number}" for rack in "abc" for number in (1, 2, 3)))
    cluster.wait_for_steps()
    racks = {gpus.rack: name[0] for name, gpus in cluster.gpus.items()}
    assert [event["hosts"] for event in cluster.events("placed")] == [
        ["a1", "a2"],
        ["b1", "b2"],
        ["c1", "c2"],
    ]

    def inject_and_collect(fault, until):
        """Call `fault`. Return the ejections, takeovers and placements up to the next `until` event."""
        before, count = len(cluster.events()), len(cluster.events(until))
        fault()
        cluster.wait_for_event(until, count + 1)
        cluster.wait_for_steps()
        racks.update({gpus.rack: name[0] for name, gpus in cluster.gpus.items()})
        outcomes = set()
        for event in cluster.events()[before:]:
            match event:
                case {"kind": "ejected", "replica": replica, "cause": cause}:
                    outcomes.add((replica, cause))
                case {"kind": "took_over", "tier": tier, "rack": rack}:
                    outcomes.add((tier, racks[rack]))
                case {"kind": "placed", "tier": tier, "hosts": hosts}:
                    outcomes.add((tier, *hosts))
        return outcomes

    def lose_gpu():
        cluster.gpus["b2"].xid(0, 79)
        cluster.gpus["b2"].change(0, error=GPU_IS_LOST)

    assert inject_and_collect(lose_gpu, "rejoined") == {
        (1, "gpu"),
        ("reserve", "c"),
        ("in-rack spare", "b1", "b3"),
    }
    assert [event["host"] for event in cluster.events("quarantined")] == ["b2"]
    outcomes = inject_and_collect(lambda: cluster.power_off("c1"), "rejoined")
    assert outcomes == {(2, "unreachable"), ("reserve", "b"), ("in-rack spare", "c3", "c2")}
    assert inject_and_collect(lambda: cluster.power_off("b1", "b2", "b3"), "unplaced") == {
        (1, "unreachable"),
        ("reserve", "c"),
    }
    ((tier, *hosts),) = inject_and_collect(lambda: cluster.boot("d1", "d2", "d3"), "rejoined")
    assert tier == "another rack" and {host[0] for host in hosts} == {"d"}
    outcomes = inject_and_collect(lambda: cluster.power_off("a1"), "rejoined")
    assert outcomes == {(0, "unreachable"), ("reserve", "d"), ("in-rack spare", "a3", "a2")}
    assert [event["old_host"] for event in cluster.events("controller_moved")] == ["a1"]
    assert not cluster.events("restarting") and {event["working"] for event in cluster.events("step")} == {2}
    cluster.stop_and_compare_with_baseline("replicas=2", "ranks_per_replica=2")


@needs_namespaces
def test_a_partitioned_or_frozen_controller_host_is_fenced(everstep, create_network):
    cluster = Cluster(
        everstep, create_network(3), "replicas=3", "hosts=3", "checkpoint.every_steps=5", gpus=0
    )
    cluster.boot("a1", "b1", "c1")
    cluster.wait_for_event("saved")
    services = [cluster.agents["a1"].service(name) for name in ("controller", "writer")]
    cluster.unplug("a1")  # it can still reach the run directory
    controller_host = cluster.wait_for_event("controller_moved")["host"]
    wait_until(lambda: not any(map(is_running, services)), "the old controller and writer to end")
    cluster.wait_for_steps()
    cluster.plug_in("a1")
    cluster.wait_for_event("rejoined")

    frozen = cluster.agents[controller_host].processes()
    services = [cluster.agents[controller_host].service(name) for name in ("controller", "writer")]
    for process in frozen:
        process.suspend()
    cluster.wait_for_event("controller_moved", 2)
    cluster.wait_for_event("saved", len(cluster.events("saved")) + 2)
    for process in frozen[1:]:  # the old controller wakes before its host can end it
        process.resume()
    wait_until(lambda: not is_running(services[0]), "the old controller to end itself")
    frozen[0].resume()
    cluster.wait_for_event("rejoined", 2)
    host_of = {event["replica"]: event["host"] for event in cluster.events("spawned")}
    assert [host_of[event["replica"]] for event in cluster.events("ejected")] == ["a1", controller_host]
    assert len(cluster.events("controller_moved")) == 2 and not cluster.events("restarting")
    cluster.stop_and_compare_with_baseline("replicas=3")
    everstep.command("checkpoint", "verify", cluster.dir).succeeded()


def test_preemption_drains_one_host_or_saves_if_all_are_notified(everstep):
    cluster = Cluster(everstep, None, "replicas=2", "spare_replicas=1", "hosts=3", gpus=0)
    cluster.boot("a1", "b1", "c1")
    cluster.wait_for_steps()
    for process in cluster.agents["a1"].processes():  # the controller host, as when its node is drained
        process.send_signal(signal.SIGTERM)
    cluster.wait_for_event("drained", host="a1")
    assert "handed its work over" in cluster.agents.pop("a1").stopped().stdout
    cluster.wait_for_event("controller_moved")
    cluster.wait_for_steps()
    assert "in use" in everstep.train(run_dir="job").failed(2).stderr
    for agent in cluster.agents.values():
        psutil.Process(agent.process.pid).send_signal(signal.SIGUSR1)
    for agent in cluster.agents.values():
        agent.stopped()
    assert not cluster.events("ejected")
    stopped_at = cluster.events("stopped")[0]["step"]
    cluster.boot("c1", "a1", "b1")
    wait_until(lambda: cluster.events("step")[-1]["step"] > stopped_at, "the job to resume")
    assert [event["step"] for event in cluster.events("restored")] == [stopped_at]
    cluster.stop_and_compare_with_baseline("replicas=2")
    # A pod that starts after the end of the job launches nothing.
    everstep.begin(*cluster.agents["a1"].arguments).succeeded()
    assert len(cluster.events("launched")) == 2


def test_a_failing_controller_moves_until_three_have_failed(everstep):
    cluster = Cluster(everstep, None, "replicas=2", "hosts=2", "patience_s=2", gpus=0)
    cluster.boot("a1", "b1")
    cluster.wait_for_steps()
    os.mkfifo(stuck := RunDir(cluster.dir).requests / "a.request")  # reading it blocks, as on a hung mount
    with stuck.open("wb"):  # which returns once the controller has opened it
        stuck.unlink()
        assert cluster.wait_for_event("controller_moved")["host"] == "b1"
    for moves in (2, 3, None):
        cluster.wait_for_steps()
        controller = cluster.agents[cluster.get_status().controller].service("controller")
        controller.rlimit(psutil.RLIMIT_NOFILE, (3, 3))
        if moves:
            cluster.wait_for_event("controller_moved", moves)
    for agent in cluster.agents.values():
        agent.failed(1, "the controller died")
    assert not cluster.events("ejected")


def test_a_host_that_cannot_start_replicas_is_deprioritized(everstep):
    everstep.environment = {"IS_BROKEN_HOST": "1"}
    run = everstep.start_case(
        "launch_cases.raise_on_broken_host", "replicas=2", "hosts=3", "address=lo", "max_restarts=1"
    )
    everstep.environment = {}
    others = [
        everstep.begin("agent", run.dir, "--name", letter * 100) for letter in "yz"
    ]  # these names sort last
    assert [event["hosts"] for event in run.succeeded().events("ejected")] == [[socket.gethostname()]]
    assert {event["working"] for event in run.events("step")} == {2}
    assert all(agent.succeeded() for agent in others)


def test_a_death_is_not_attributed_to_ranks_on_another_host(everstep, clean_run):
    clean = clean_run("ranks_per_replica=2", **SHARDED)
    faults = [
        Fault(3, 1, "backward", rank=1),
        Fault(3, 2, "backward", rank=0),
        Fault(8, 1, "forward", rank=1),
    ]
    run = everstep.train(
        *SMALL_RACKS, "spare_replicas=0", faults=faults, min_replicas_after={5: 3}, **SHARDED
    )
    run.assert_same_as(clean)
    run.assert_only_targets_restarted([1, 1, 2])
    assert [(e["host"], e["rank"]) for e in run.events("injected") if e["replica"] == 1] == [
        ("host-4", 1)
    ] * 2


def test_a_bad_sample_ends_a_run_whose_replicas_span_hosts(everstep):
    run = everstep.start_case("launch_cases.raise_on_rank_1", *SMALL_RACKS, "spare_replicas=0", "lanes=1")
    run.failed(1, "two replicas raised at the same location", "a bad sample")


def test_lane_groups_follow_buildings_and_persist_on_resume(everstep, clean_run):
    lines = [f"host-{number},{building}" for number, building in enumerate(["east"] * 3 + ["west"] * 2)]
    (everstep.directory / "hosts.csv").write_text("\n".join(["host,building", *lines]))
    uneven = {"global_batch": 36}  # lanes of four and of five
    clean = clean_run("replicas=1", "lane_groups=[2,2]", **uneven)
    assert clean.summary["digest"] != clean_run("replicas=1", "lanes=4", **uneven).summary["digest"]
    # The west loses both of its replicas at once, so its group is summed in the east for a while.
    faults = [Fault(3, 1, "exchange"), Fault(3, 3, "backward"), Fault(7, 0, "vote")]
    settings = ["replicas=4", "spare_replicas=1", "hosts=5", "inventory=hosts.csv"]
    run = everstep.train(*settings, faults=faults, min_replicas_after={5: 5}, stop_after=9, **uneven)
    run.wait_for_step(8)
    everstep.command("stop", run.dir).succeeded()
    assert run.stopped().events("started")[0]["lane_groups"] == [2, 2]
    assert {event["hosts"][0] for event in run.events("placed") if event["replica"] in (1, 3)} == {
        "host-3",
        "host-4",
    }
    everstep.train("replicas=2", run_dir=run.dir.name, **uneven).assert_same_as(clean)


@pytest.mark.parametrize(
    ("ranks", "options"), [(1, {}), mark_soak(2, SMALL_FSDP2)], ids=["unsharded", "fsdp2"]
)
def test_an_external_torchrun_replica_joins_takes_a_lane_and_dies(everstep, ranks, options):
    layout = ("replicas=2", f"ranks_per_replica={ranks}")
    cluster = Cluster(everstep, None, *layout, "hosts=2", gpus=0, delay_s=0.8, **options)
    cluster.boot("a1", "b1")
    cluster.wait_for_steps()
    torchruns = []

    def start_external_replica():
        command = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            f"--nproc-per-node={ranks}",
            "--rdzv-backend=c10d",
        ]
        command += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m", "everstep.launch.guest"]
        torchruns.append(subprocess.Popen([*command, cluster.dir], cwd=everstep.directory))
        return cluster.wait_for_event("rejoined", len(torchruns), replica=2)

    try:
        assert start_external_replica()["lane"] is None
        psutil.Process(cluster.events("spawned", replica=2, rank=ranks - 1)[0]["pid"]).kill()
        assert torchruns[0].wait(60) == 1
        cluster.wait_for_event("ejected", replica=2)
        start_external_replica()
        cluster.power_off("a1")
        cluster.wait_for_event("took_over", replica=2)
        cluster.wait_for_steps()
        assert [event["replica"] for event in cluster.events("ejected")] == [2, 0]
        cluster.stop_and_compare_with_baseline(*layout)
        assert torchruns[1].wait(60) == 0
    finally:
        for process in torchruns:
            process.terminate()


@pytest.mark.soak
def test_the_cluster_demo(tmp_path):
    demo = subprocess.run([EVERSTEP, "demo", "--cluster"], cwd=tmp_path, capture_output=True, text=True)
    assert demo.returncode == 0, demo.stdout + demo.stderr
    for phrase in ("quarantined", "in-rack spare", "another rack", "The controller has moved", "bit for bit"):
        assert phrase in demo.stdout
