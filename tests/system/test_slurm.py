"""A submitted job on a real Slurm, whose nodes are emulated hosts. `make test-slurm` runs this, as root."""

import contextlib
import json
import os
import secrets
import subprocess
import tempfile
from pathlib import Path

import namespaces
import psutil
import pytest
from harness import EVERSTEP, SCRIPTS, RunDirectory, is_running, wait_until

pytestmark = pytest.mark.timeout(900)

NODES = ["n1", "n2", "n3", "n4"]
CONFIG = """
ClusterName=test
SlurmctldHost=ctl(192.0.2.1)
SlurmUser=root
AuthInfo=socket={directory}/munge.socket,cred_expire=5
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool-%n
SlurmctldPidFile={directory}/ctl.pid
SlurmdPidFile={directory}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SlurmdTimeout=10
ReturnToService=2
KillOnBadExit=1
SlurmdParameters=config_overrides
{nodes}
PartitionName=all Nodes=ALL Default=YES MaxTime=INFINITE State=UP
"""


class Slurm:
    def __init__(self, directory):
        self.directory, self.network, self.daemons = directory, namespaces.Network(1 + len(NODES)), {}
        self._hosts = dict(zip(["ctl", *NODES], self.network.hosts, strict=True))
        nodes = "\n".join(f"NodeName={name} NodeAddr={self._hosts[name].address} CPUs=1" for name in NODES)
        (directory / "slurm.conf").write_text(CONFIG.format(directory=directory, nodes=nodes))
        (directory / "munge.key").write_bytes(secrets.token_bytes(128))
        (directory / "munge.key").chmod(0o600)
        self._environment = os.environ | {"SLURM_CONF": str(directory / "slurm.conf")}

    def start(self):
        files = [
            f"--{name}={self.directory}/munge.{name.removesuffix('-file')}"
            for name in ("socket", "key-file", "pid-file", "seed-file")
        ]
        self._start_daemon("munge", "ctl", "munged", "--foreground", "--force", *files)
        wait_until((self.directory / "munge.socket").exists, "munged")
        self._start_daemon("ctl", "ctl", "slurmctld", "-D")
        for name in NODES:
            self.boot(name)
        wait_until(lambda: self.run("sinfo", "-h", "-o", "%D %T", check=False) == "4 idle", "the nodes")

    def boot(self, name):
        self.network.plug_in(1 + NODES.index(name))
        self._start_daemon(name, name, "slurmd", "-D", "-N", name)

    def power_off(self, name):
        self.network.unplug(1 + NODES.index(name))
        self._kill_host_processes(self._hosts[name])

    def run(self, *command, check=True):
        arguments = [*self._hosts["ctl"].prefix, *map(str, command)]
        result = subprocess.run(
            arguments, env=self._environment, cwd=self.directory, capture_output=True, text=True, timeout=120
        )
        assert not (check and result.returncode), result.stderr
        return result.stdout.strip()

    def get_job(self):
        return dict(
            field.split("=", 1) for field in self.run("scontrol", "-o", "show", "job").split() if "=" in field
        )

    def close(self):
        for host in self._hosts.values():
            self._kill_host_processes(host)
        for daemon in self.daemons.values():
            daemon.wait()
        self.network.close()

    def _start_daemon(self, title, name, *command):
        wrapped_command = ["unshare", "--uts", "sh", "-c", 'hostname "$0" && exec "$@"', name, *command]
        with (self.directory / f"{title}.log").open("a") as log:
            self.daemons[title] = subprocess.Popen(
                [*self._hosts[name].prefix, *wrapped_command], env=self._environment, stdout=log, stderr=log
            )

    def _kill_host_processes(self, host):
        """Slurm's helpers daemonize, so they are found by the network namespace that this test created."""
        host_namespace = Path(host.path).readlink()
        processes = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):
                if (
                    process.pid != host.holder.pid
                    and Path(f"/proc/{process.pid}/ns/net").readlink() == host_namespace
                ):
                    processes.append(process)
        for send_signal in (psutil.Process.suspend, psutil.Process.kill):
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    send_signal(process)
        wait_until(lambda: not any(map(is_running, processes)), "the host's processes to end")


@pytest.fixture
def slurm():
    with (
        tempfile.TemporaryDirectory() as directory,
        contextlib.closing(Slurm(Path(directory))) as cluster,
    ):  # a short path
        cluster.start()
        yield cluster


class SubmittedJob:
    """Two racks of 1+1 hosts, which have no GPUs. This Slurm is older than --segment."""

    def __init__(self, slurm, everstep):
        self.dir = everstep.directory / "it's 100% a $run #1"
        (everstep.directory / "hosts.csv").write_text("host,rack\nn1,a\nn2,a\nn3,b\nn4,b\n")
        slurm.run(
            *[EVERSTEP, "submit", "slurm", f"script={SCRIPTS / 'train.py'}", f"run_dir={self.dir}"],
            *["platform.gpus_per_host=1", "platform.hosts_per_rack=2", "platform.spare_hosts=1"],
            *[f"inventory={everstep.directory / 'hosts.csv'}", "address=192.0.2.0/24"],
            "slurm.options=['--gpus-per-node=','--segment=','--time=60',"
            "'--signal=USR1@540','--comment=two words']",
            *["--", json.dumps({"steps": 10**9, "delay_s": 0.01})],
        )

    def events(self, kind):
        return RunDirectory(self.dir).events(kind)

    def wait_for_steps(self):
        count = len(self.events("step")) + 5
        wait_until(lambda: len(self.events("step")) >= count, "more steps")

    def wait_for_resume(self):
        (restored,) = wait_until(lambda: self.events("restored"), "the job to resume")
        assert restored["step"] == self.events("stopped")[0]["step"]
        self.wait_for_steps()

    def power_off_node(self, slurm, node):
        """Power `node` off, and assert that training continues after Slurm has marked it down."""
        slurm.power_off(node)
        wait_until(lambda: "down" in slurm.run("sinfo", "-h", "-n", node, "-o", "%T"), "Slurm to notice")
        self.wait_for_steps()
        assert slurm.get_job()["JobState"] == "RUNNING"

    def stop(self, slurm, everstep):
        slurm.run(EVERSTEP, "stop", self.dir)
        wait_until(lambda: slurm.get_job()["JobState"] not in ("RUNNING", "COMPLETING"), "the job to end")
        stopped = self.events("stopped")[-1]
        assert (
            everstep.train("replicas=2", steps=stopped["step"]).succeeded().summary["digest"]
            == stopped["digest"]
        )


def test_a_job_outlives_its_time_limit_and_a_node(slurm, everstep):
    job = SubmittedJob(slurm, everstep)
    job.wait_for_steps()
    slurm.run(
        "scontrol", "update", "job=1", "TimeLimit=9"
    )  # within the 540 s of --signal, so the signal is sent now
    wait_until(lambda: slurm.get_job()["Restarts"] == "1", "the requeue")
    slurm.run("scontrol", "update", "job=1", "TimeLimit=60")
    job.wait_for_resume()
    job.power_off_node(slurm, "n3")
    wait_until(lambda: job.events("rejoined"), "the spare")
    assert [(e["tier"], e["hosts"]) for e in job.events("placed")[4:]] == [("in-rack spare", ["n4"])]
    job.stop(slurm, everstep)
    assert (slurm.get_job()["JobState"], slurm.get_job()["Restarts"]) == ("COMPLETED", "1")


def test_a_job_trains_requeues_and_ends_without_its_batch_node(slurm, everstep):
    job = SubmittedJob(slurm, everstep)
    job.wait_for_steps()
    assert slurm.get_job()["BatchHost"] == "n1"
    job.power_off_node(slurm, "n1")
    slurm.boot("n1")
    slurm.run("scancel", "--signal=USR1", "1")  # this Slurm can't change the limit of a job that has shrunk
    job.wait_for_resume()
    assert slurm.get_job()["NumNodes"] == "4"
    job.power_off_node(slurm, slurm.get_job()["BatchHost"])
    job.stop(slurm, everstep)
    assert "3 idle" in slurm.run("sinfo", "-h", "-o", "%D %T")


def test_a_job_that_is_cancelled_saves_and_stays_cancelled(slurm, everstep):
    job = SubmittedJob(slurm, everstep)
    job.wait_for_steps()
    slurm.run("scancel", "1")
    wait_until(lambda: slurm.run("sinfo", "-h", "-o", "%T") == "idle", "the job to end")
    assert (slurm.get_job()["JobState"], slurm.get_job()["Restarts"]) == ("CANCELLED", "0")
    assert job.events("saved")[-1]["step"] == job.events("stopped")[0]["step"]
