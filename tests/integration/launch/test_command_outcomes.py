"""`run`, `stop`, `save`, `drain`, `chaos` and `status` report the actual outcome."""

import json

from harness import Fault, wait_until


def test_commands_fail_if_the_job_is_killed_while_they_wait(everstep):
    (everstep.directory / "pause").touch()
    run = everstep.train("replicas=2", "patience_s=100", features=[], pause_after=2)
    run.wait_for_step(1)
    wait_until((everstep.directory / "paused").exists, "the script to block")
    drain = everstep.begin("drain", run.dir, "--replica", 1)
    run.wait_for_event("draining")
    wait_until(lambda: not any((run.dir / ".everstep" / "requests").iterdir()), "drain to read its reply")
    save = everstep.begin("checkpoint", "save", run.dir)
    run.wait_for_event("save_requested")
    stop = everstep.begin("stop", run.dir)
    run.wait_for_event("stopping")
    run.kill_everything()
    assert [command.wait().exit_code for command in (stop, drain, save)] == [1, 1, 1]
    assert "the job was killed" in stop.stderr and "the job was killed" in drain.stderr


def test_chaos_with_a_count_of_zero_causes_no_fault(everstep):
    run = everstep.train("replicas=2", features=[], steps=10**6, delay_s=0.01)
    run.wait_for_step(1)
    arguments = ("chaos", run.dir, "kill", "--every", 5, "--count", 0)
    assert "would" not in everstep.command(*arguments, "--dry-run").succeeded().stdout
    everstep.command(*arguments).succeeded()
    assert not run.events("injected")


def test_status_shows_why_a_replica_failed_permanently(everstep):
    faults = [Fault(replica=1, step=2)]
    run = everstep.train(
        "replicas=2", "max_restarts=0", faults=faults, features=[], steps=10**6, delay_s=0.01
    )
    run.wait_for_event("gave_up")
    summary = run.events("ejected")[0]["summary"]
    assert f"gave up on replica 1: {summary}" in everstep.command("status", run.dir).succeeded().stdout
    replicas = json.loads(everstep.command("status", run.dir, "--json").succeeded().stdout)["replicas"]
    assert [replica["reason"] for replica in replicas] == ["", f"{summary} (cause: died, step 2)"]


def test_a_launch_repairs_an_empty_summary(everstep):
    first = everstep.train("replicas=1", steps=2).succeeded()
    expected_summary = first.summary
    (first.dir / "summary.json").write_bytes(b"")
    second = everstep.train("replicas=1", steps=2, run_dir=first.dir).succeeded()
    assert second.summary == expected_summary
