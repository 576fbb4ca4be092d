"""`status`, `chaos` and `drain` on a running job, the secret that they need, and `run_script`."""

import grp
import json
import os
import stat
import subprocess
import sys

import pytest
from harness import SCRIPTS, Fault, forked, wait_until
from msgspec import msgpack
from torch.distributed import TCPStore

from everstep.launch.commands.status import read_status
from everstep.launch.run_state import requests
from everstep.launch.run_state.run_dir import RunDir
from everstep.launch.testing import run_script
from everstep.recovery import store_keys
from everstep.recovery.errors import InputError
from everstep.recovery.protocol import Envelope, Requested
from everstep.recovery.signing import sign_message

ENDLESS_CASE = "launch_cases.train_until_stopped"


def start_job(everstep, *settings):
    run = everstep.start_case(ENDLESS_CASE, "replicas=2", "spare_replicas=1", "max_restarts=50", *settings)
    run.wait_for_step(2)
    return run


def wait_for_roles(run, *roles):
    wait_until(lambda: sorted(r.role for r in read_status(RunDir(run.dir)).replicas) == sorted(roles), roles)


def stop_and_compare_with_baseline(everstep, run, *settings):
    everstep.command("stop", run.dir).succeeded()
    baseline = everstep.start_case("launch_cases.train", *settings, total=run.stopped().summary["steps"])
    assert baseline.succeeded().summary["digest"] == run.summary["digest"]


def test_status_shows_a_running_stopped_and_killed_job(everstep):
    run = start_job(everstep, "checkpoint.every_steps=5")
    run.wait_for_event("saved")
    status = json.loads(everstep.command("status", run.dir, "--json").succeeded().stdout)
    assert status.items() >= {"version": 1, "state": "running", "working": 2, "spares_ready": 1}.items()
    assert status["step"] >= 5 and status["checkpoint"] in [
        event["location"] for event in run.events("saved")
    ]
    assert [(replica["role"], replica["lane"], replica["leader"]) for replica in status["replicas"]] == [
        ("working", 0, True),
        ("working", 1, False),
        ("spare", None, False),
    ]
    table = everstep.command("status", run.dir).succeeded().stdout
    assert all(phrase in table for phrase in ("running", "spares ready: 1", "working, leader", "host-0"))
    watcher = everstep.begin("status", run.dir, "--json", "--watch")
    wait_until(lambda: watcher.stdout.count("\n") >= 2, "two updates")
    everstep.command("stop", run.dir).succeeded()
    lines = [json.loads(line) for line in watcher.succeeded().stdout.splitlines()]
    assert lines[0]["step"] < lines[-1]["step"] == run.stopped().summary["steps"]
    assert lines[-1]["state"] == "stopped"
    relaunch = everstep.start_case(
        "launch_cases.sleep_before_loop", run_dir=run.dir.name
    )  # so that the old summary stays
    relaunch.wait_for_event("launched", 2)
    relaunch.kill_everything()
    assert everstep.command("status", run.dir).succeeded().stdout.startswith("killed")
    everstep.command("status", everstep.directory).failed(2, "not a run directory")


def test_the_tools_do_not_import_torch():
    imports = (
        "import sys, everstep.launch.commands.chaos, everstep.launch.cli; assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-P", "-c", imports], check=True)


def test_chaos_targets_a_rank_a_replica_or_a_service(everstep):
    run = start_job(everstep, "ranks_per_replica=2", "hosts=2")
    for arguments in (
        ["kill", "--replica", 1, "--rank", 1],
        ["freeze", "--replica", 0],
        ["kill", "--replica", 2, "--phase", "exchange"],
        ["kill_controller"],
        ["kill_agent", "--host", "host-0"],
        ["corrupt", "--replica", 1],
    ):
        ejections = len(run.events("ejected")) + ("--replica" in arguments)
        assert (
            f"the fault {arguments[0]}" in everstep.command("chaos", run.dir, *arguments).succeeded().stdout
        )
        run.wait_for_event("rejoined", ejections)
    assert [(e["fault"], e.get("replica"), e["phase"]) for e in run.events("injected")] == [
        ("kill", 1, "any"),
        ("freeze", 0, "any"),
        ("kill", 2, "exchange"),
        ("kill_controller", None, "any"),
        ("kill_agent", None, "any"),
        ("corrupt", 1, "any"),
    ]
    assert [(e["replica"], e["cause"]) for e in run.events("ejected")] == [
        (1, "died"),
        (0, "frozen"),
        (2, "died"),
        (1, "corrupt"),
    ]
    assert "rank 1" in run.events("ejected")[0]["summary"]
    assert [event["service"] for event in run.events("service_restarted")] == ["controller", "agent"]
    stop_and_compare_with_baseline(everstep, run, "ranks_per_replica=2")


def test_chaos_rejects_all_replicas_and_unknown_targets(everstep):
    run = start_job(everstep)
    for arguments, expected in (
        (["kill", "--all"], "--force"),
        (["outage"], "--force"),
        (["kill", "--all", "--dry-run"], "--force"),
        (["kill", "--replica", 7], "no replica 7"),
        (["kill", "--rank", 1], "no rank 1"),
        (["kill", "--host", "elsewhere"], "no host elsewhere"),
        (["explode"], "invalid choice"),
    ):
        everstep.command("chaos", run.dir, *arguments).failed(2, expected)
    assert not run.events("injected")


def test_chaos_spares_the_last_replica_unless_forced(everstep):
    run = start_job(everstep)
    for replica in (0, 1):  # a replica with a pending fault already counts as lost
        everstep.command(
            "chaos", run.dir, "kill", "--replica", replica, "--phase", "restore", "--timeout", 0.1
        ).failed(1, "The request stands")
    everstep.command("chaos", run.dir, "kill", "--replica", 2).failed(2, "--force")
    everstep.command("chaos", run.dir, "kill", "--all", "--force").succeeded()
    run.wait_for_event("restarting")
    wait_for_roles(run, "working", "working", "spare")
    # The faults that were pending before the restart no longer count against the new replicas.
    everstep.command("chaos", run.dir, "kill", "--replica", 2, "--dry-run").succeeded()
    assert len(run.events("restarting")) == 1
    stop_and_compare_with_baseline(everstep, run)
    everstep.command("chaos", run.dir, "kill").failed(2, "no job is running")


def test_a_chaos_dry_run_predicts_the_faults_and_injects_none(everstep):
    run = start_job(everstep)
    arguments = ["chaos", run.dir, "kill", "freeze", "--every", 0.3, "--count", 4, "--seed"]
    dry_runs = [everstep.command(*arguments, seed, "--dry-run").succeeded().stdout for seed in (5, 5, 6)]
    assert dry_runs[0] == dry_runs[1] != dry_runs[2] and dry_runs[0].count("would cause") == 4
    assert not run.events("injected")
    output = everstep.command(*arguments, 5).succeeded().stdout
    assert output.splitlines()[1] == dry_runs[0].splitlines()[1].replace("would cause", "causing")
    run.wait_for_event("ejected")
    wait_for_roles(run, "working", "working", "spare")
    assert not run.events("restarting")
    stop_and_compare_with_baseline(everstep, run)


def test_drain_and_undo_move_work_without_redoing_a_step(everstep):
    run = start_job(everstep, "hosts=2")  # replicas 0 and 2 share a host
    everstep.command("drain", run.dir, "--replica", 0).succeeded()
    wait_for_roles(run, "drained", "working", "working")
    assert {event["working"] for event in run.events("step")} == {2}
    everstep.command("drain", run.dir, "--replica", 0, "--undo").succeeded()
    wait_for_roles(run, "spare", "working", "working")
    everstep.command("drain", run.dir, "--host", "host-0").succeeded()
    assert not run.service("agent").children()
    wait_for_roles(run, "drained", "working", "working")  # one has moved
    everstep.command("drain", run.dir, "--host", "host-1").failed(2, "would leave 0", "everstep stop")
    everstep.command("drain", run.dir, "--host", "host-9").failed(2, "no host host-9")
    everstep.command("drain", run.dir, "--host", "host-0", "--undo").succeeded()
    wait_for_roles(run, "spare", "working", "working")
    assert not run.events("ejected") + run.events("stuck")
    assert len(run.events("drained")) == 3
    stop_and_compare_with_baseline(everstep, run)


def test_an_unsigned_request_is_rejected_by_file_and_by_store(everstep):
    run = start_job(everstep)
    directory = RunDir(run.dir)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (directory.secret, directory.requests)] == [
        0o600,
        0o700,
    ]
    forged = Envelope("someone", (0, 0), Requested("stop"))
    (listening,) = [
        connection
        for connection in run.service("controller").net_connections()
        if connection.status == "LISTEN"
    ]
    store = TCPStore(*listening.laddr, is_master=False)
    for message in (sign_message(b"wrong secret", forged), msgpack.encode(forged), b"\xc1"):
        store.queue_push(store_keys.REPORTS_KEY, message)
    (directory.requests / "forged.request").write_bytes(sign_message(b"wrong secret", forged))
    run.wait_for_event("request_refused")
    run.wait_for_step(len(run.events("step")) + 5)
    assert not run.events("stopping") + run.events("service_restarted")
    store.queue_push(store_keys.REPORTS_KEY, sign_message(directory.secret.read_bytes(), forged))
    run.stopped()


def drain_as(directory, group):
    from everstep.recovery.protocol import Drain

    os.chdir(directory)
    os.chroot(".")  # pytest's parent directories are not readable by other users
    os.setgroups([])
    os.setgid(group)
    os.setuid(54321)
    run_dir = requests.require_running_job(type(directory)("."))
    assert read_status(run_dir).state == "running"
    try:
        assert not requests.send_request(run_dir, Drain(2)).error
    except InputError as error:
        sys.exit(2 if "secret" in str(error) else 1)


@pytest.mark.skipif(os.getuid(), reason="only root can act as another user")
def test_only_the_owner_and_the_named_group_may_control_a_job(everstep):
    group = next(entry for entry in grp.getgrall() if entry.gr_gid)
    run = start_job(everstep, f"control_group={group.gr_name}")
    assert forked(drain_as, run.dir, 54321) == 2
    assert not run.events("draining")
    assert forked(drain_as, run.dir, group.gr_gid) == 0
    run.wait_for_event("drained")
    everstep.start_case(ENDLESS_CASE, "control_group=no-such-group").failed(2, "control_group")


def test_run_script_returns_a_result_and_detects_unfired_faults(tmp_path, everstep):
    script = SCRIPTS / "launch_cases.py"
    clean = everstep.start_case("launch_cases.train", total=6).succeeded().result
    faulty = run_script(
        script,
        tmp_path / "faulty run",
        faults=[Fault(step=3, replica=1, kind="freeze")],
        args=["train", '{"total": 6}'],
    )
    assert (faulty.exit_code, faulty.digest) == (0, clean.digest) and faulty.digest
    assert [event["cause"] for event in faulty.events_of("ejected")] == ["frozen"]
    with pytest.raises(AssertionError, match=r"step=3.*never fired"):  # the resumed run begins at step 7
        run_script(
            script,
            tmp_path / "faulty run",
            faults=[Fault(3, 1, "send_state")],
            args=["train", '{"total": 8}'],
        )
