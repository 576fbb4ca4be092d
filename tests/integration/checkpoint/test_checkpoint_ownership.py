"""Runs that share a `checkpoint.dir` or a `checkpoint.memory_dir` leave each other's state intact."""

import errno
import json
import os
import shutil

import pytest
from checkpoint_faults import fail_writes, list_checkpoint_files
from harness import ROOT, SCRIPTS, mark_soak
from safetensors.torch import load_file
from saving import Training, directory_of, flip

from everstep.goodput.events import append_event
from everstep.launch.run_state import snapshot_dirs

RELEASED = ROOT / "tests" / "data" / "release-0.1.0"
SHARED = ("checkpoint.dir=shared", "checkpoint.keep=1", "checkpoint.deltas=0")


def start_run(everstep, run_dir, total, *settings, stop_steps=()):
    script = f"script={SCRIPTS / 'linear.py'}"
    return everstep.start(script, "replicas=1", *settings, "--", total, *stop_steps, run_dir=run_dir)


def read_files(directory):
    return {path: path.read_bytes() for path in list_checkpoint_files(directory)}


def list_steps(everstep, location):
    rows = json.loads(everstep.command("checkpoint", "list", location, "--json").succeeded().stdout)
    return [(row["branch"], row["step"]) for row in rows]


def export_weights(everstep, location):
    output = everstep.directory / "weights.safetensors"
    output.unlink(missing_ok=True)
    everstep.command("checkpoint", "export", location, output).succeeded()
    return load_file(output)["weight"].tolist()


def get_restored_steps(run):
    return [event["step"] for event in run.events("restored")]


def expire_snapshots(memory_dir):
    for path in memory_dir.glob("*/*"):
        os.utime(path, (0, 0), follow_symlinks=False)


def test_a_new_run_neither_prunes_nor_shadows_a_finished_run(everstep):
    start_run(everstep, "first", 3, *SHARED).succeeded()
    files, weights = read_files(everstep.directory / "shared"), export_weights(everstep, "first")
    second = start_run(everstep, "second", 9, *SHARED, "checkpoint.every_steps=2").succeeded()
    assert export_weights(everstep, "first") == weights != export_weights(everstep, "second")
    assert read_files(everstep.directory / "shared").items() >= files.items()
    assert get_restored_steps(second) == [3] and "has another run's checkpoints" in second.stdout

    second_steps = list_steps(everstep, "second")
    first = start_run(everstep, "first", 9, *SHARED).succeeded()
    assert (get_restored_steps(first), first.summary["digest"]) == ([3], second.summary["digest"])
    assert list_steps(everstep, "shared") == [(0, 3), (0, 9), *second_steps]


def test_a_new_run_neither_prunes_nor_shadows_a_released_run(everstep):
    directory = shutil.copytree(RELEASED / "run", everstep.directory / "first") / "checkpoints"
    files = read_files(directory)
    settings = (f"script={RELEASED / 'train.py'}", f"checkpoint.dir={directory}", "checkpoint.keep=1")
    second = everstep.start(*settings, "checkpoint.deltas=0", "--", "--steps=6").succeeded()
    assert read_files(directory).items() >= files.items()
    assert (list_steps(everstep, "first"), list_steps(everstep, second.dir)) == ([(0, 2), (0, 4)], [(1, 6)])


def test_a_checkpointer_does_not_prune_a_run(tmp_path):
    directory = shutil.copytree(RELEASED / "run" / "checkpoints", tmp_path / "checkpoints")
    files = read_files(directory)
    Training(width=4).train_and_save(directory, [5, 6, 7], keep=1, deltas=0)
    assert read_files(directory).items() >= files.items()


def test_a_copied_run_has_its_own_branch_and_falls_back_to_origin(everstep):
    start_run(everstep, "first", 3, *SHARED).succeeded()
    shutil.copytree(everstep.directory / "first", everstep.directory / "copy")
    digest = start_run(everstep, "copy", 6, *SHARED).succeeded().summary["digest"]
    assert (list_steps(everstep, "first"), list_steps(everstep, "copy")) == ([(0, 3)], [(0, 3), (1, 6)])
    flip(directory_of(everstep.directory / "shared", 6) / "manifest.json")
    shutil.rmtree(everstep.directory / "copy")
    run = start_run(everstep, "new", 6, *SHARED).succeeded()
    assert (get_restored_steps(run), run.summary["digest"]) == ([3], digest)


@pytest.mark.parametrize("resume_from", [mark_soak("shared"), mark_soak("3")])
def test_resume_from_works_after_the_run_directory_is_lost(everstep, resume_from):
    shutil.rmtree(start_run(everstep, "run", 3, *SHARED).succeeded().dir)
    run = start_run(everstep, "run", 6, *SHARED, f"resume_from={resume_from}").succeeded()
    assert (get_restored_steps(run), list_steps(everstep, "shared")) == ([3], [(0, 3), (1, 6)])


@pytest.mark.soak
def test_a_run_that_job_stop_ended_stays_finished_in_a_new_run_dir(everstep):
    start_run(everstep, "first", 9, *SHARED, stop_steps=[3]).succeeded()
    assert not start_run(everstep, "second", 9, *SHARED).succeeded().events("step")


def test_an_unsaved_snapshot_is_reported_and_kept_until_it_is_durable(everstep):
    memory_dir = everstep.directory / "memory"
    memory_dir.mkdir()
    settings = (*SHARED, "checkpoint.memory_dir=memory")
    fail_writes(everstep, OSError(errno.ENOSPC, "No space left on device"))
    start_run(everstep, "first", 3, *settings).failed(1, "the last checkpoint was not saved", "No space left")
    everstep.constants = {}
    expire_snapshots(memory_dir)
    # It also takes branch 0, which the unsaved snapshot has.
    second = start_run(everstep, "second", 5, *settings).succeeded()
    assert list(memory_dir.glob("*/slot-*"))
    assert f"everstep checkpoint free {everstep.directory / 'first'}" in second.stdout

    first = start_run(everstep, "first", 3, *settings).succeeded()
    assert [(event["tier"], event["step"]) for event in first.events("restored")] == [("memory", 3)]
    assert (list_steps(everstep, "first"), list_steps(everstep, "second")) == ([(1, 3)], [(0, 5)])
    assert not list(memory_dir.iterdir())


def test_a_writer_bug_is_shown_and_its_snapshot_can_be_freed(everstep, tmp_path):
    memory_dir = tmp_path / "memory"
    memory_dir.mkdir()
    fail_writes(everstep, TypeError("injected"))
    run = start_run(everstep, "run", 3, "checkpoint.memory_dir=memory")
    run.failed(1, "Traceback", "checkpoint_faults.py", "TypeError: injected")
    assert not run.events("service_restarted")

    backup = shutil.copytree(memory_dir, tmp_path / "backup", symlinks=True)
    assert "freed" in everstep.command("checkpoint", "free", "run").succeeded().stdout
    assert not list(memory_dir.iterdir())
    assert "has no snapshot" in everstep.command("checkpoint", "free", "run").succeeded().stdout
    everstep.command("checkpoint", "free", "missing").failed(2, "is not a run directory")

    run.dir.joinpath("events.jsonl").write_bytes(b"")  # as if the log could not be written either
    expire_snapshots(backup)
    snapshot_dirs.reclaim_snapshot_directories(backup)
    assert list(backup.glob("*/slot-*"))
    shutil.rmtree(run.dir)
    snapshot_dirs.reclaim_snapshot_directories(backup)
    assert not list(backup.iterdir())


def test_a_snapshot_does_not_expire_after_a_failed_save(everstep):
    memory_dir = everstep.directory / "memory"
    memory_dir.mkdir()
    fail_writes(everstep, TypeError("injected"))
    run = start_run(everstep, "run", 10**6, "checkpoint.memory_dir=memory", "checkpoint.every_steps=50")
    run.wait_for_event("save_failed")
    everstep.command("checkpoint", "free", "run").failed(2, "is in use by a job")
    run.kill_everything()
    expire_snapshots(memory_dir)
    snapshot_dirs.reclaim_snapshot_directories(memory_dir)
    assert list(memory_dir.glob("*/slot-*"))
    append_event(run.dir / "events.jsonl", "saved", location="checkpoints/step-00000050.0.1")
    snapshot_dirs.reclaim_snapshot_directories(memory_dir)
    assert not list(memory_dir.iterdir())
