"""Jobs whose run directory is temporarily full or read-only."""

import json
import os
import re
import signal
import time

import pytest
from cluster import Cluster
from disk_faults import ERROR_TEXTS, fail_file_writes, inject_disk_fault
from harness import SCRIPTS, mark_soak, wait_until
from namespaces import Tmpfs

SCRIPT = f"script={SCRIPTS / 'verbose_train.py'}"
WRITE_TIMEOUT = "everstep.launch.run_state.write_retries.WRITE_TIMEOUT_S"


@pytest.fixture
def tmpfs(everstep, may_mount):
    file_system = Tmpfs(everstep.directory)
    everstep.mount_namespace = file_system.namespace
    yield file_system
    file_system.close()


def start_job(everstep, run_dir):
    options = json.dumps({"steps": 10**9, "delay_s": 0.01})
    run = everstep.start(SCRIPT, "replicas=2", "--", options, run_dir=run_dir)
    run.wait_for_step(2)
    return run


def start_cluster(everstep, run_dir, *settings):
    cluster = Cluster(everstep, None, SCRIPT, "replicas=2", "hosts=2", *settings, gpus=0, delay_s=0.02)
    cluster.dir = run_dir
    cluster.boot("a0", "a1")
    cluster.wait_for_steps(2)
    return cluster


def read_progress(everstep):
    """The last step of each rank's process, by pid."""
    lines = (everstep.directory / "progress").read_text().splitlines()
    return dict(map(int, line.split()) for line in lines)


def wait_while_running(run, condition, description):
    wait_until(lambda: run.exit_code is not None or condition(), description)
    assert run.exit_code is None, run.stdout[-2000:] + run.stderr


def wait_for_steps(everstep, run, step_count):
    target_step = max(read_progress(everstep).values()) + step_count
    wait_while_running(run, lambda: max(read_progress(everstep).values()) >= target_step, "more steps")


def wait_for_warning(run, error_text):
    pattern = f"Warning: can't write {re.escape(str(run.dir))}/.*: {error_text}"
    wait_while_running(run, lambda: re.search(pattern, run.stdout), "the warning")


def read_printed_steps(log):
    return [int(number) for number in re.findall(r"^update (\d+) \.{1000}$", log.read_text(), re.MULTILINE)]


def assert_complete_logs(run):
    """Each step is in the event log, the leader's log and its rank's log exactly once, in order."""
    expected_steps = list(range(1, run.summary["steps"] + 1))
    events = [json.loads(line) for line in (run.dir / "events.jsonl").read_text().splitlines()]
    assert [event["step"] for event in events if event["kind"] == "step"] == expected_steps
    for log in ("leader.log", "replica-0/rank-0.log"):
        assert read_printed_steps(run.dir / "logs" / log) == expected_steps


def assert_fault_free_result(everstep, run):
    assert_complete_logs(run)
    baseline = everstep.train("replicas=2", steps=run.summary["steps"]).succeeded()
    assert run.summary["digest"] == baseline.summary["digest"]


@pytest.mark.parametrize("kind", ["full", mark_soak("read_only")])
def test_training_and_restarts_work_while_run_dir_is_unwritable(everstep, tmpfs, kind):
    run = start_job(everstep, tmpfs.path / "run")
    (target_pid,) = [event["pid"] for event in run.events("spawned") if event["replica"] == 1]
    with inject_disk_fault(tmpfs, kind):
        wait_for_warning(run, ERROR_TEXTS[kind])
        os.kill(target_pid, signal.SIGKILL)
        wait_while_running(run, lambda: len(read_progress(everstep)) == 3, "a step of the new process")
        if kind == "full":  # its successor takes the unwritten events from the journal
            run.service("controller").kill()
        wait_for_steps(everstep, run, 5)
        restored_at = time.time()
    run.wait_for_event("rejoined")
    target_log = run.dir / "logs/replica-1/rank-0.log"
    wait_while_running(run, lambda: "--- start 1" in target_log.read_text(), "the buffered output")
    wait_while_running(run, lambda: "Writes to run_dir succeed again" in run.stdout, "the recovery message")
    run.process.terminate()
    run.stopped()
    (ejection,) = run.events("ejected")
    assert ejection["replica"] == 1 and ejection["time"] < restored_at
    assert len(run.events("service_restarted")) == (kind == "full")
    assert_fault_free_result(everstep, run)


@pytest.mark.soak
def test_steps_continue_while_the_journal_is_unwritable(everstep):
    run = start_job(everstep, "run")
    with fail_file_writes(run.service("controller")):
        wait_for_warning(run, "File too large")
        wait_for_steps(everstep, run, 40)
    run.process.terminate()
    assert not run.stopped().events("ejected")
    assert_fault_free_result(everstep, run)


@pytest.mark.soak
def test_a_stop_signal_takes_effect_once_run_dir_is_writable(everstep, tmpfs):
    run = start_job(everstep, tmpfs.path / "run")
    with inject_disk_fault(tmpfs, "read_only"):
        for process in run.processes():
            process.terminate()
        wait_for_steps(everstep, run, 30)
    assert not run.stopped().events("ejected")
    assert_fault_free_result(everstep, run)


@pytest.mark.parametrize("kind", [mark_soak("full"), "read_only"])
def test_the_job_ends_and_names_the_path_after_the_write_timeout(everstep, tmpfs, kind):
    everstep.constants = {WRITE_TIMEOUT: 1.0}
    run = start_job(everstep, tmpfs.path / "run")
    with inject_disk_fault(tmpfs, kind):
        run.failed(1, f"can't write {run.dir}/", ERROR_TEXTS[kind], "Writes have failed for 1 s")


@pytest.mark.parametrize("kind", [mark_soak("full"), "read_only"])
def test_an_unwritable_lease_starts_no_second_controller(everstep, tmpfs, kind):
    cluster = start_cluster(everstep, tmpfs.path / "run", "patience_s=2")
    controller_host, follower = cluster.agents.values()
    with inject_disk_fault(tmpfs, kind):
        wait_for_warning(controller_host, ERROR_TEXTS[kind])
        if kind == "read_only":  # the lease has expired, and the follower has failed to claim it
            wait_for_warning(follower, ERROR_TEXTS[kind])
        wait_for_steps(everstep, controller_host, 3)
    cluster.wait_for_steps()
    cluster.stop_and_compare_with_baseline("replicas=2")
    assert [path.name for path in (cluster.dir / ".everstep/heads").iterdir()] == ["0"]
    assert not cluster.events("ejected")
    assert_complete_logs(controller_host)


@pytest.mark.soak
@pytest.mark.parametrize("kind", ERROR_TEXTS)
def test_a_lost_controller_is_replaced_once_run_dir_is_writable(everstep, tmpfs, kind):
    cluster = start_cluster(everstep, tmpfs.path / "run")
    controller_host, follower = cluster.agents.values()
    with inject_disk_fault(tmpfs, kind):
        wait_for_warning(controller_host, ERROR_TEXTS[kind])
        cluster.power_off("a0")
        wait_for_warning(follower, ERROR_TEXTS[kind])
    cluster.wait_for_event("controller_moved")
    cluster.wait_for_steps()
    cluster.stop_and_compare_with_baseline("replicas=2")


@pytest.mark.soak
@pytest.mark.parametrize("kind", ERROR_TEXTS)
def test_every_host_exits_with_the_path_after_the_write_timeout(everstep, tmpfs, kind):
    everstep.constants = {WRITE_TIMEOUT: 1.0}
    cluster = start_cluster(everstep, tmpfs.path / "run")
    with inject_disk_fault(tmpfs, kind):
        for agent in cluster.agents.values():
            agent.failed(1, f"can't write {cluster.dir}/", ERROR_TEXTS[kind])
