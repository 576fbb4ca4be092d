"""A replica that keeps computing wrong gradients does not affect the result."""

import json
import shutil

import pytest
from harness import SHARDED, mark_soak, wait_until

AUDITED = ("audit.peer_every=6", "checkpoint.every_steps=1", "checkpoint.keep=1")


def get_rollbacks(run):
    return [(event["step"], event["trusted_step"], event["replicas"]) for event in run.events("rolled_back")]


def test_the_last_step_is_audited_by_default_and_the_run_restarts(everstep, clean_run):
    run = everstep.train(faulty_from={1: 3})
    run.assert_same_digest_as(clean_run("ranks_per_replica=1"))
    assert get_rollbacks(run) == [(14, 0, [1])]
    assert [(event["replica"], event["cause"]) for event in run.events("ejected")] == [(1, "corrupt")]
    assert [event["replica"] for event in run.events("gave_up")] == [1]
    assert "Steps 1 to 13 may have applied a wrong gradient" in run.stdout


@pytest.mark.parametrize(("ranks", "options"), [(1, {}), mark_soak(2, SHARDED)])
def test_pruning_keeps_a_checkpoint_from_before_the_last_audit(everstep, clean_run, ranks, options):
    layout = f"ranks_per_replica={ranks}"
    run = everstep.train(layout, *AUDITED, faulty_from={0: 8}, saved=[*range(1, 11)], **options)
    run.assert_same_digest_as(clean_run(layout, **options))
    assert get_rollbacks(run) == [(12, 5, [0])]
    assert [(event["step"], event["tier"]) for event in run.events("restored")] == [(5, "storage")]
    assert ".1." in run.summary["checkpoint"].rpartition("/")[2]


def test_spares_audit_the_replicas_round_robin(everstep, clean_run):
    run = everstep.train("spare_replicas=2", "checkpoint.memory_every_steps=4", faulty_from={2: 9})
    run.assert_same_digest_as(clean_run("ranks_per_replica=1"))
    ((failed_step, trusted_step, replicas),) = get_rollbacks(run)
    assert replicas == [2] and failed_step in (9, 10) and trusted_step >= 6


def test_a_launch_after_a_rollback_ignores_suspect_checkpoints(everstep, clean_run):
    (everstep.directory / "pause").touch()
    first = everstep.train(*AUDITED, faulty_from={1: 8}, saved=[5, 9], run_dir="run", pause_after=11)
    wait_until((everstep.directory / "paused").exists, "step 11")
    (everstep.directory / "pause").unlink()
    first.wait_for_event("rolled_back")
    first.kill_everything()
    for checkpoint in first.dir.glob("checkpoints/step-*.1.*"):  # in case the kill came after its first save
        shutil.rmtree(checkpoint)
    shutil.rmtree(first.memory)
    exported = everstep.command("checkpoint", "export", first.dir, "weights.safetensors").succeeded()
    assert "exported step 5 " in exported.stdout
    second = everstep.train(*AUDITED, run_dir="run")
    second.assert_same_digest_as(clean_run("ranks_per_replica=1"))
    assert second.events("restored")[-1]["step"] == 5


def test_without_checkpoints_the_run_fails_naming_the_suspect_steps(everstep):
    run = everstep.train("audit.peer_every=6", "checkpoint.enabled=false", faulty_from={1: 8})
    run.failed(1, "replica 1 computes wrong gradients", "Steps 6 to 11 may have applied")


def test_a_missing_trusted_checkpoint_fails_the_run_and_a_relaunch(everstep):
    (everstep.directory / "pause").touch()
    run = everstep.train(*AUDITED, faulty_from={1: 8}, saved=[5, 10], pause_after=11, run_dir="run")
    wait_until((everstep.directory / "paused").exists, "step 11")
    for checkpoint in run.dir.glob("checkpoints/step-0000000[1-5].*"):
        shutil.rmtree(checkpoint)
    (everstep.directory / "pause").unlink()
    run.failed(1, "Steps 6 to 11 may have applied", "its earlier checkpoints are gone")
    everstep.train(*AUDITED, run_dir="run").failed(2, "Steps 6 to 11 may have applied", "resume_from")


def test_after_an_audit_with_no_majority_the_next_launch_rolls_back(everstep, clean_run):
    settings = ("replicas=2", "lanes=3", *AUDITED)
    run = everstep.train(*settings, faulty_from={1: 8}, saved=[5, 10], run_dir="run")
    run.failed(2, "Steps 6 to 11 may have applied", "next launch")
    checkpoints = run.dir / "checkpoints"
    assert "suspect" in everstep.command("checkpoint", "list", checkpoints).succeeded().stdout
    exported = everstep.command("checkpoint", "export", checkpoints, "weights.safetensors").succeeded()
    assert "exported step 5 " in exported.stdout
    rows = json.loads(everstep.command("checkpoint", "list", checkpoints, "--json").succeeded().stdout)
    suspect_step = max(row["step"] for row in rows if row["suspect"])
    everstep.train(*settings, f"resume_from={suspect_step}", run_dir="run").failed(2, "a later audit failed")
    resumed = everstep.train(*settings, run_dir="run")
    resumed.assert_same_digest_as(clean_run("ranks_per_replica=1"))
    assert [event["step"] for event in resumed.events("restored")] == [5]


def stop_at(run, step):
    run.wait_for_step(step - 1)
    run.process.terminate()
    return run.stopped()


def test_a_rollback_undoes_the_unaudited_steps_of_an_earlier_launch(everstep, clean_run):
    first = stop_at(everstep.train(*AUDITED, faulty_from={1: 8}, saved=[5], stop_after=9, run_dir="run"), 9)
    assert first.summary["steps"] in (9, 10)
    second = everstep.train(*AUDITED, faulty_from={1: 8}, run_dir="run")
    second.assert_same_digest_as(clean_run("ranks_per_replica=1"))
    assert get_rollbacks(second) == [(12, 5, [1])]


def test_a_later_launch_can_roll_back_to_the_origin_of_its_branch(everstep, clean_run):
    origin = everstep.train(steps=2, run_dir="origin").succeeded()
    settings = ("checkpoint.every_steps=1", f"resume_from={origin.dir}")
    first = everstep.train(*settings, faulty_from={1: 4}, saved=[3, 4], stop_after=7, run_dir="run")
    assert stop_at(first, 5).summary["steps"] > 4
    second = everstep.train(*settings, faulty_from={1: 4}, run_dir="run")
    second.assert_same_digest_as(clean_run("ranks_per_replica=1"))
    assert second.events("restored")[-1]["location"] == origin.summary["checkpoint"]
