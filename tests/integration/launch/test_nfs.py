"""Hosts whose NFS clients cache lookups and attributes in the run directory. `nfs_client.py` is the model."""

from cluster import Cluster
from harness import wait_until
from nfs_client import ClientCache

from everstep.launch.run_state.run_dir import RunDir


class NfsCluster(Cluster):
    """Each agent, and the host `login` on which commands run, has its own `ClientCache`."""

    def __init__(self, everstep, *settings, **options):
        super().__init__(everstep, None, "replicas=2", "hosts=2", *settings, gpus=0, **options)

    def get_cache(self, host):
        return ClientCache(self.everstep.directory, self.everstep.directory.with_suffix(".nfs") / host)

    def start_command(self, host, *arguments):
        self.everstep.constants = self.get_cache(host).get_constants()
        return self.everstep.begin(*arguments)

    def boot(self, *names):
        for name in names:
            self.everstep.constants = self.get_cache(name).get_constants()
            super().boot(name)


def test_every_host_sees_the_end_of_a_job_without_an_election(everstep):
    cluster = NfsCluster(everstep, "checkpoint.every_steps=2", steps=5, delay_s=0)
    cluster.boot("a0", "b0")
    cluster.agents["a0"].succeeded()
    agent, leases = cluster.agents["b0"], RunDir(cluster.dir).controller_leases
    wait_until(lambda: agent.exit_code is not None or (leases / "1").exists(), "the exit of b0")
    assert [path.name for path in leases.iterdir()] == ["0"]
    agent.succeeded()
    assert cluster.events("saved")[-1]["step"] == 5 and not cluster.events("save_failed")


def test_a_waiting_host_joins_and_drain_and_stop_report_success(everstep):
    cluster = NfsCluster(everstep)
    waiting = cluster.start_command("b0", "agent", cluster.dir, "--address=lo", "--name=b0")
    wait_until(lambda: cluster.get_cache("b0").has_cached_as_missing(cluster.dir), "the first poll of b0")
    cluster.boot("a0")
    cluster.wait_for_event("host_joined", host="b0")
    cluster.wait_for_steps()
    assert (
        "is drained" in cluster.start_command("login", "drain", cluster.dir, "--host=b0").succeeded().stdout
    )
    assert len(cluster.events("drained")) == 1
    assert "has stopped" in cluster.start_command("login", "stop", cluster.dir).succeeded().stdout
    for agent in (cluster.agents["a0"], waiting):
        agent.succeeded()
    assert cluster.events("saved")[-1]["step"] == cluster.events("stopped")[0]["step"]
    assert not cluster.events("controller_moved")


def test_drain_from_a_host_that_has_seen_the_launch_reports_success(everstep):
    cluster = NfsCluster(everstep, "checkpoint.enabled=false")
    cluster.boot("a0", "b0")
    cluster.wait_for_steps()
    assert "is drained" in cluster.start_command("b0", "drain", cluster.dir, "--replica=1").succeeded().stdout


def test_a_new_controller_continues_from_the_journal_and_saves(everstep):
    cluster = NfsCluster(everstep)
    cluster.boot("a0", "b0")
    cluster.wait_for_steps()
    cluster.power_off("a0")
    assert cluster.wait_for_event("controller_moved")["host"] == "b0"
    cluster.wait_for_steps()
    cluster.start_command("login", "stop", cluster.dir).succeeded()
    cluster.agents["b0"].succeeded()
    assert cluster.events("saved")[-1]["step"] == cluster.events("stopped")[0]["step"]
