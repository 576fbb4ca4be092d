"""Restores after the loss of all replicas, the job or the writer, and after corruption of saved state."""

import os
import random
import shutil
import signal
import time

import psutil
import pytest
from harness import SHARDED, Fault, kills, mark_soak, wait_until
from saving import DAMAGES, directory_of, flip, saved_steps

from everstep.launch.run_state import snapshot_dirs

LAYOUTS = pytest.mark.parametrize(
    ("layout", "options"),
    [("ranks_per_replica=1", {}), mark_soak("ranks_per_replica=2", SHARDED)],
    ids=["unsharded", "fsdp"],
)
TIERS = ("checkpoint.every_steps=4", "checkpoint.memory_every_steps=3")
ONE_RANK = "ranks_per_replica=1"


def target_all_replicas(step, phase="forward"):
    return [(replica, step, phase) for replica in range(3)]


def get_restores(run):
    return [(event["tier"], event["step"]) for event in run.events("restored")]


def start_and_block_after(everstep, step, *settings, **options):
    """Start a run that blocks after `step` for as long as the file `hold` exists, with step 8 durable."""
    (everstep.directory / "pause").touch()
    run = everstep.train(*TIERS, *settings, run_dir="run", pause_after=step, saved=[4, 8], **options)
    wait_until(
        lambda: run.exit_code is not None or (everstep.directory / "paused").exists(), "the script to block"
    )
    wait_until(lambda: 9 in [event["step"] for event in run.events("snapshot")], "the snapshot of step 9")
    return run


def start_and_kill_at_step_10(everstep, *settings, **options):
    run = start_and_block_after(everstep, 10, *settings, **options)
    run.kill_everything()
    (everstep.directory / "pause").unlink()
    return run


@LAYOUTS
def test_killing_every_replica_restores_from_memory_each_time(everstep, clean_run, layout, options):
    faults = [*target_all_replicas(5, "update"), *target_all_replicas(11, "update")]
    run = everstep.train(layout, "checkpoint.memory_every_steps=3", kills(*faults), **options)
    run.assert_same_as(clean_run(layout, **options))
    assert len(run.events("injected")) == len(faults)
    assert get_restores(run) == [("memory", 3), ("memory", 9)]
    assert not run.memory.exists()


def test_all_replicas_die_before_and_in_a_snapshot_and_a_restore(everstep, clean_run):
    faults = [
        *target_all_replicas(2),
        *target_all_replicas(6, "snapshot"),
        (1, 3, "restore"),
        (2, 12, "forward"),
    ]
    run = everstep.train("checkpoint.memory_every_steps=3", kills(*faults), min_replicas_after={12: 3})
    run.assert_same_as(clean_run(ONE_RANK))
    assert len(run.events("injected")) == len(faults)
    assert (len(run.events("restarting")), get_restores(run)) == (2, [("memory", 3)])
    assert [event["replica"] for event in run.events("rejoined")] == [2]


def test_a_save_that_a_death_interrupts_is_retried(everstep, clean_run):
    run = everstep.train("checkpoint.every_steps=8", kills((1, 8, "snapshot")), delay_s=0.02)
    run.assert_same_as(clean_run(ONE_RANK))
    run.assert_fired([(1, 8, "snapshot")])
    assert 8 < run.events("saved")[0]["step"] < 14


@pytest.mark.parametrize(
    ("layout", "options", "tier"),
    [
        pytest.param(ONE_RANK, {}, "memory", id="memory-unsharded"),
        mark_soak(ONE_RANK, {}, "storage", id="storage-unsharded"),
        mark_soak("ranks_per_replica=2", SHARDED, "memory", id="memory-fsdp"),
        pytest.param("ranks_per_replica=2", SHARDED, "storage", id="storage-fsdp"),
    ],
)
def test_a_killed_job_resumes_from_its_newest_tier(everstep, clean_run, layout, options, tier):
    first = start_and_kill_at_step_10(everstep, layout, **options)
    if tier == "storage":
        shutil.rmtree(first.memory)
    run = everstep.train(layout, *TIERS, run_dir="run", **options)
    run.assert_same_as(clean_run(layout, **options))
    assert get_restores(run) == [(tier, 9 if tier == "memory" else 8)]
    assert not run.memory.exists()


@pytest.mark.soak
def test_random_kills_of_any_process_do_not_change_the_result(everstep, clean_run):
    settings = ("checkpoint.every_steps=3", "checkpoint.memory_every_steps=1", "max_restarts=50")
    generator = random.Random(0)

    def wait_for_random_time(run):
        run.wait_for_event("step", len(run.events("step")) + 2)
        time.sleep(generator.uniform(0, 0.1))

    for launch in range(3):
        run = everstep.train(*settings, run_dir="run", steps=60, delay_s=0.05)
        wait_for_random_time(run)
        ranks = [psutil.Process(event["pid"]) for event in run.events("spawned")[-3:]]
        for process in generator.sample([*ranks, run.service("writer")], 4):
            process.kill()
        run.wait_for_event("restarting", launch + 1)
        wait_for_random_time(run)
        run.kill_everything()
    run = everstep.train(*settings, run_dir="run", steps=60)
    run.assert_same_as(clean_run(ONE_RANK, steps=60))
    assert len(get_restores(run)) >= 4


def test_a_kill_of_the_writer_in_each_phase_loses_no_save(everstep, clean_run):
    faults = [(None, 4, "write"), (None, 8, "publish"), (None, 12, "prune")]
    settings = ("checkpoint.every_steps=4", "checkpoint.keep=1", "checkpoint.deltas=0", kills(*faults))
    run = everstep.train(*settings, saved=[4, 8, 12])
    run.assert_same_as(clean_run(ONE_RANK))
    assert [event["phase"] for event in run.events("injected")] == ["write", "publish", "prune"]
    assert [event["step"] for event in run.events("saved")] == [4, 8, 12, 14]
    assert not run.events("ejected")
    assert sorted(path.name[:13] for path in run.dir.glob("checkpoints/step-*")) == [
        "step-00000012",
        "step-00000014",
    ]


def test_a_slow_writer_skips_saves_and_training_continues(everstep, clean_run):
    slow = Fault(12, phase="publish", kind="slow", seconds=1, delay_s=600)
    run = everstep.train(*TIERS, faults=[slow], steps=60, saved=[4, 8])
    run.wait_for_event("save_skipped", 3)
    assert len(list(run.memory.glob("slot-*"))) == 3
    run.service("writer").kill()  # ends the delay, which must outlast those steps on any machine
    run.assert_same_as(clean_run(ONE_RANK, steps=60))
    assert run.events("saved")[-1]["step"] == 60
    assert run.events("save_skipped")


def test_corrupt_snapshots_and_checkpoints_are_skipped_and_named(everstep, clean_run):
    first = start_and_kill_at_step_10(everstep, "checkpoint.deltas=0")
    for slot in first.memory.glob("slot-*"):
        flip(max(slot.glob("*.stripe-*"), key=lambda path: path.stat().st_size))
    DAMAGES["truncated"](directory_of(first.dir / "checkpoints", 8) / "rank-0.data")
    run = everstep.train(*TIERS, run_dir="run")
    run.assert_same_as(clean_run(ONE_RANK))
    assert get_restores(run) == [("storage", 4)]
    assert run.stdout.count("is damaged") == 4
    assert str(directory_of(first.dir / "checkpoints", 4)) in run.stdout


def test_without_a_valid_checkpoint_a_run_fails_and_deletes_nothing(everstep):
    first = start_and_kill_at_step_10(everstep)
    shutil.rmtree(first.memory)
    checkpoints, steps = first.dir / "checkpoints", len(first.events("step"))
    for step in (4, 8):
        flip(directory_of(checkpoints, step) / "rank-0.data")
    everstep.train(*TIERS, run_dir="run").failed(2, "no checkpoint is valid", "fails its checksum")
    for step in (4, 8):
        (directory_of(checkpoints, step) / "manifest.json").unlink()
    everstep.train(*TIERS, run_dir="run").failed(2, "no checkpoint is valid", "manifest.json is missing")
    assert saved_steps(checkpoints) == [4, 8]
    shutil.rmtree(checkpoints)
    everstep.train(*TIERS, run_dir="run").failed(2, "has saved checkpoints, but there are none")
    assert len(first.events("step")) == steps


def test_a_corrupt_snapshot_without_fallback_ends_the_run(everstep, clean_run):
    run = start_and_block_after(everstep, 10)
    shutil.rmtree(run.dir / "checkpoints")
    for layout in run.memory.glob("slot-*/*.layout"):
        flip(layout)
    for event in run.events("spawned"):
        os.kill(event["pid"], signal.SIGKILL)
    run.failed(2, "no checkpoint is valid")
    assert len(run.events("restarting")) == 1
    assert not run.memory.exists()


def test_a_running_job_whose_checkpoints_vanish_does_not_start_again(everstep):
    run = start_and_block_after(everstep, 10)
    for directory in (*run.memory.glob("slot-*"), *run.dir.glob("checkpoints/step-*")):
        shutil.rmtree(directory)
    for event in run.events("spawned"):
        os.kill(event["pid"], signal.SIGKILL)
    run.failed(2, "the checkpoints that this run had are gone")


def test_a_replica_restarted_after_a_restore_runs_the_warmup_step(everstep):
    clean = everstep.start_case("checkpoint_cases.add_parameter_group", total=9).succeeded()
    everstep.start_case("checkpoint_cases.add_parameter_group", run_dir="run", total=3).succeeded()
    run = everstep.start_case(
        "checkpoint_cases.add_parameter_group",
        "checkpoint.memory_every_steps=1",
        kills((1, 6, "vote")),
        run_dir="run",
        total=9,
    )
    assert run.succeeded().summary["digest"] == clean.summary["digest"]
    assert (run.summary["ejections"], run.summary["rejoins"]) == (1, 1)


def test_a_step_that_always_kills_all_replicas_ends_the_run(everstep):
    run = everstep.start_case(
        "checkpoint_cases.die_in_step_19", "checkpoint.memory_every_steps=20", "max_restarts=2"
    )
    run.failed(1, "no replica is left")
    assert len(run.events("restarting")) <= 3


def test_code_after_the_loop_reruns_if_the_last_replica_dies(everstep):
    run = everstep.start_case("checkpoint_cases.die_after_loop", "replicas=1").succeeded()
    assert get_restores(run) == [("memory", 3)]
    assert len({event["digest"] for event in run.events("finished")}) == 1
    assert (everstep.directory / "weights.pt").exists()


def test_unregistered_state_is_an_error_after_a_restore(everstep):
    faults = kills((0, 6, "vote"), (1, 6, "vote"))
    everstep.start_case(
        "checkpoint_cases.scale_loss_by_unregistered_counter", "checkpoint.memory_every_steps=3", faults
    ).failed(2, "step 4 has another loss")


def test_a_snapshot_excludes_weight_changes_of_the_next_step(everstep):
    clean = everstep.start_case("checkpoint_cases.modify_weights_before_batches").succeeded()
    run = everstep.start_case(
        "checkpoint_cases.modify_weights_before_batches",
        "checkpoint.memory_every_steps=3",
        kills((0, 5, "vote"), (1, 5, "vote")),
    )
    assert run.succeeded().summary["digest"] == clean.summary["digest"]
    assert get_restores(run) == [("memory", 3)]


def test_by_default_snapshots_are_taken_in_a_few_copies_of_memory(everstep):
    run = everstep.train("replicas=4", steps=10**6, padding_size=2_000_000)
    run.wait_for_event("snapshot", 3)
    shared = sum(file.stat().st_size for file in run.memory.rglob("*"))
    everstep.command("stop", run.dir).succeeded()
    assert 2 < shared / run.stopped().events("saved")[0]["state_bytes"] < 3.1
    assert not run.memory.exists()


def test_a_killed_jobs_snapshots_are_reclaimed_and_never_reused(everstep, tmp_path):
    shared = tmp_path / "shared"
    shared.mkdir()
    first = start_and_block_after(everstep, 10, f"checkpoint.memory_dir={shared}")
    (directory,) = shared.iterdir()

    def is_reclaimed_when_expired():
        for path in directory.iterdir():
            os.utime(path, (0, 0), follow_symlinks=False)
        snapshot_dirs.reclaim_snapshot_directories(shared)
        return not directory.exists()

    snapshot_dirs.reclaim_snapshot_directories(shared)
    shutil.copytree(directory, tmp_path / "copy", symlinks=True)
    assert not is_reclaimed_when_expired()
    first.kill_everything()
    assert is_reclaimed_when_expired()
    shutil.copytree(tmp_path / "copy", directory, symlinks=True)
    snapshot_dirs.reclaim_snapshot_directories(shared)
    assert directory.exists()
    shutil.rmtree(first.dir)
    run = everstep.train(f"checkpoint.memory_dir={shared}", run_dir="run").succeeded()
    assert (get_restores(run), list(shared.iterdir())) == ([], [])


@pytest.mark.usefixtures("may_mount")
def test_a_64_mb_dev_shm_is_left_to_the_loaders(everstep, clean_run):
    everstep.mounts = {"/dev/shm": "64m"}
    options = {"padding_size": 3_000_000, "workers": 1}
    run = everstep.train(
        "checkpoint.memory_every_steps=3", kills(*target_all_replicas(11, "update")), **options
    )
    run.assert_same_as(clean_run(ONE_RANK, **options))
    assert "/dev/shm has only" in run.events("staging_moved")[0]["error"]
    assert get_restores(run) == [("memory", 9)]
    assert not (run.dir / ".everstep" / "staging").exists()


@pytest.mark.usefixtures("may_mount")
def test_a_full_disk_keeps_training_and_the_final_snapshot(everstep, clean_run):
    (everstep.directory / "disk").mkdir()
    everstep.mounts = {everstep.directory / "disk": "2m"}
    settings = ("checkpoint.dir=disk", "checkpoint.every_steps=4", "checkpoint.deltas=0")
    first = everstep.train(*settings, run_dir="run", saved=[4], padding_size=100_000)
    first.failed(1, "the last checkpoint was not saved", "No space left")
    assert [event["step"] for event in first.events("saved")] == [4]
    assert "keeps a snapshot that is not durable" in first.stdout
    everstep.mounts = {}
    run = everstep.train(*settings, run_dir="run", padding_size=100_000)
    run.assert_same_as(clean_run(ONE_RANK, padding_size=100_000))
    assert (get_restores(run), saved_steps(everstep.directory / "disk")) == ([("memory", 14)], [14])


@pytest.mark.soak
def test_no_process_of_a_job_grows_over_200_saves(everstep):
    run = everstep.train(
        "checkpoint.every_steps=1", "replicas=2", steps=10**6, features=[], padding_size=50_000
    )

    def measure_usage(save_count):
        run.wait_for_event("saved", save_count)
        processes = run.processes()
        samples = []
        for _ in range(20):
            time.sleep(0.02)
            samples.append(sum(map(psutil.Process.num_fds, processes)))
        return min(samples), [process.memory_full_info().uss for process in processes]

    (descriptors, memory), (later_descriptors, later_memory) = measure_usage(20), measure_usage(220)
    assert later_descriptors <= descriptors + 2  # the files of a save that is in progress
    # A process may grow once, by 7 MB. A leak of one state a save would be 120 MB.
    growths = [later - earlier for earlier, later in zip(memory, later_memory, strict=True)]
    assert max(growths) < 15e6 and sum(growth - 7e6 if growth > 6e6 else growth for growth in growths) < 20e6
