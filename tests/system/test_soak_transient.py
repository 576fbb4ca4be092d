"""`make soak`: faults of data, storage, the store and the hardware, in random order in one run."""

import os
import random
import shutil
import time
from collections import Counter

import pytest
from checkpoint_faults import damage_random_file, fail_writes
from disk_faults import inject_disk_fault
from harness import Fault, wait_until
from namespaces import Tmpfs
from store_faults import connect_to_store, write_unsigned_controller_values
from transient_faults import exhaust_file_descriptors, inject_data_fault

from everstep.launch.commands.status import read_status
from everstep.launch.run_state import requests
from everstep.launch.run_state.run_dir import RunDir
from everstep.recovery.protocol import Chaos, Drain

ROUND_COUNT = int(os.environ.get("SOAK_ROUNDS", 3))
SEED = int(os.environ.get("SOAK_SEED", 0))
SETTINGS = ("spare_replicas=1", "max_restarts=50", "checkpoint.every_steps=20")

pytestmark = [pytest.mark.soak, pytest.mark.timeout(3600)]


class Job:
    """One run over several launches. Each `inject_*` method checks that its fault took effect."""

    def __init__(self, everstep, tmpfs, generator):
        self._everstep, self._tmpfs, self._generator = everstep, tmpfs, generator
        self._run_dir = RunDir(tmpfs.path / "run")
        self.launch()

    def launch(self):
        self.run = self._everstep.train(*SETTINGS, steps=10**9, delay_s=0.01, run_dir=self._run_dir.root)
        wait_until(self._run_dir.is_in_use, "the launch")
        self.wait_until_healthy()

    def wait_until_healthy(self):
        """Return when all four replicas have taken part in 25 steps, which includes a save."""
        steps = []

        def is_healthy():
            assert self.run.exit_code is None, self.run.stdout[-2000:] + self.run.stderr
            status = read_status(self._run_dir)
            if [replica.role in ("working", "spare", "straggler") for replica in status.replicas] != [
                True
            ] * 4:
                steps.clear()
                return False
            steps.append(status.step)
            return status.step - min(steps) >= 25

        wait_until(is_healthy, "all replicas to train")

    def _choose_workers(self, count):
        replicas = read_status(self._run_dir).replicas
        return self._generator.sample([entry.replica for entry in replicas if entry.lane is not None], count)

    def _inject_data_fault(self, kind, seconds):
        inject_data_fault(self._everstep, kind, seconds)
        time.sleep(seconds - 0.5)
        assert read_status(self._run_dir).step_age_s > seconds - 1.5

    def inject_data_error(self):
        self._inject_data_fault("error", 2.5)

    def inject_data_stall(self):
        self._inject_data_fault("stall", 6)

    def inject_descriptor_exhaustion(self):
        exhausted, killed = self._choose_workers(2)
        ejection_count = len(self.run.events("ejected"))
        exhaust_file_descriptors(self.run, exhausted)
        assert not requests.send_request(self._run_dir, Chaos(Fault(0, killed, "any"))).error
        self.run.wait_for_event("ejected", ejection_count + 2)
        assert {event["replica"] for event in self.run.events("ejected")[ejection_count:]} == {
            exhausted,
            killed,
        }

    def inject_unsigned_values(self):
        ejection_count = len(self.run.events("ejected"))
        write_unsigned_controller_values(connect_to_store(self._run_dir.root))
        self.wait_until_healthy()
        assert len(self.run.events("ejected")) == ejection_count

    def inject_unwritable_run_dir(self):
        warning_count = self.run.stdout.count("can't write")
        with inject_disk_fault(self._tmpfs, self._generator.choice(["full", "read_only"])):
            wait_until(lambda: self.run.stdout.count("can't write") > warning_count, "the warning")
            time.sleep(self._generator.uniform(0, 3))

    def inject_faulty_replica(self):
        (replica,) = self._choose_workers(1)
        marker, rollback_count = (
            self._everstep.directory / f"faulty-{replica}",
            len(self.run.events("rolled_back")),
        )
        marker.touch()
        assert self.run.wait_for_event("rolled_back", rollback_count + 1)["replicas"] == [replica]
        marker.unlink()
        assert not requests.send_request(self._run_dir, Drain(replica, undo=True)).error

    def inject_damaged_checkpoint(self):
        self.run.kill_everything()
        shutil.rmtree(self.run.memory)
        path, _ = damage_random_file(self._run_dir.checkpoints, self._generator)
        restore_count = len(self.run.events("restored"))
        self.launch()
        assert self.run.events("restored")[restore_count]["tier"] == "storage", path

    def inject_failed_final_save(self):
        self.stop()
        fail_writes(self._everstep, OSError("injected write error"))
        self.launch()
        self.run.process.terminate()
        self.run.failed(1, "injected write error")
        self._everstep.constants = {}
        self.launch()
        assert self.run.events("restored")[-1]["tier"] == "memory"

    def stop(self):
        self.run.process.terminate()
        return self.run.stopped().summary


def test_transient_faults_and_rollbacks_change_no_bit(everstep, may_mount):
    generator, tmpfs = random.Random(SEED), Tmpfs(everstep.directory)
    everstep.mount_namespace = tmpfs.namespace
    kinds = [name for name in vars(Job) if name.startswith("inject_")] * ROUND_COUNT
    generator.shuffle(kinds)
    try:
        job = Job(everstep, tmpfs, generator)
        for kind in kinds:
            print(kind)
            getattr(job, kind)()
            job.wait_until_healthy()
        summary = job.stop()
        print(f"{summary['steps']} steps:", dict(Counter(event["kind"] for event in job.run.events())))
    finally:
        everstep.kill_all()
        tmpfs.close()
    everstep.mount_namespace = None
    baseline = everstep.train(steps=summary["steps"])
    baseline.process.join(1800)
    assert baseline.succeeded().summary["digest"] == summary["digest"]
