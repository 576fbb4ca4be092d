"""Stopping a run, resuming it, and the `everstep checkpoint` commands."""

import json
import os
import shutil
import signal

import pytest
import torch
import torch.distributed.checkpoint as dcp
from harness import SHARDED, Launcher, kills, wait_until
from safetensors.torch import load_file
from saving import directory_of, flip, saved_steps
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

ONE_RANK = "ranks_per_replica=1"
TINY = ("model=tiny", "data.seq_len=16", "train.eval_samples=4")


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def stop_run(method, everstep, run):
    if method == "command":
        assert "saved" in everstep.command("stop", run.dir).succeeded().stdout
    elif method == "scheduler":
        for process in reversed(run.processes()):
            process.terminate()
    else:
        os.kill(run.process.pid, signal.Signals[method])


def test_each_stop_method_saves_and_any_replica_count_resumes(everstep, clean_run):
    replica_counts = {"SIGTERM": 3, "SIGUSR1": 1, "SIGINT": 4, "scheduler": 2, "command": 3}
    run = None
    for method, replicas in replica_counts.items():
        steps = len(run.events("step")) if run else 0
        run = everstep.train(f"replicas={replicas}", run_dir="run", steps=60, stop_after=steps + 2, workers=1)
        run.wait_for_step(steps + 1)
        stop_run(method, everstep, run)
        last = run.stopped().events("step")[-1]["step"]
        assert (run.summary["status"], run.summary["steps"]) == ("stopped", last)
        assert run.summary["checkpoint"] == str(directory_of(run.dir / "checkpoints", last))
        assert not (run.memory.exists() or run.events("ejected") or (run.dir / "final.pt").exists())
    run = everstep.train("replicas=2", run_dir="run", steps=60)
    run.assert_same_as(clean_run(ONE_RANK, steps=60))
    assert [event["step"] for event in run.events("step")] == list(range(1, 61))


def test_a_stop_survives_the_leaders_death_and_runs_atexit(everstep):
    run = everstep.start_case(
        "checkpoint_cases.train_with_exit_handler",
        "checkpoint.memory_every_steps=1000000",
        kills((0, 1, "snapshot")),
    )
    run.wait_for_step(2)
    stop_run("command", everstep, run)
    assert len(run.stopped().events("injected")) == 1
    assert saved_steps(run.dir / "checkpoints") == [run.summary["steps"]]
    assert (everstep.directory / "cleaned up").exists()


def test_a_stop_before_training_and_a_signal_to_one_rank(everstep):
    early = everstep.start_case("launch_cases.sleep_before_loop")
    early.wait_for_event("spawned")
    os.kill(early.process.pid, signal.SIGTERM)
    assert early.stopped().summary["checkpoint"] is None
    everstep.command("stop", early.dir).failed(2, "no job is running")
    run = everstep.train(steps=10**6)
    run.wait_for_step(1)
    os.kill(run.events("spawned")[0]["pid"], signal.SIGTERM)
    assert run.wait_for_event("ejected")["cause"] == "died"
    assert not run.events("stopping")


def test_other_rank_counts_restore_the_same_tensors_and_train(everstep):
    options = {"features": ["bf16", "ema"], "steps": 4}
    layouts = [(2, "fsdp"), (3, "fsdp"), (1, None), (2, "tensor"), (2, "fsdp")]
    source = None
    for index, (ranks, parallel) in enumerate(layouts):
        settings = [
            "replicas=1",
            f"ranks_per_replica={ranks}",
            *([f"resume_from={source.dir}"] if source else []),
        ]
        run = everstep.train(*settings, run_dir=f"ranks{index}", parallel=parallel, **options).succeeded()
        if source:
            torch.testing.assert_close(run.final_state(), source.final_state(), rtol=0, atol=0)
            assert "This run differs" in run.stdout
        source = run
    extended_runs = [
        everstep.train(
            "replicas=1",
            f"ranks_per_replica={ranks}",
            "resume_from=ranks0",
            parallel="fsdp",
            **options | {"steps": 6},
        )
        for ranks in (2, 3)
    ]
    losses = [[event["loss"] for event in run.succeeded().events("step")] for run in extended_runs]
    assert losses[1] == pytest.approx(losses[0], rel=0.02)


def test_an_incompatible_resume_is_rejected_and_changes_nothing(everstep):
    def start_run(**changes):
        return everstep.start_case("checkpoint_cases.train_with_changes", run_dir="run", **changes)

    def read_saved_state(run):
        return read_files(run.dir / "checkpoints"), run.summary, (run.dir / "config.yaml").read_text()

    first = start_run(total=3).succeeded()
    expected_state = read_saved_state(first)
    for changes, expected in [
        ({"seed": 1}, "seed (1, and was 0)"),
        ({"global_batch_size": 24}, "global_batch_size (24, and was 12)"),
        ({"micro_batch_size": 3}, "micro_batch_size (3, and was 2)"),
        ({"first_sample_index": 1}, "dataset size (59, and was 60)"),
        ({"sample_offset": 1}, "differs in the data"),
        ({"has_extra_parameter": True}, "only this run has 'extra'"),
    ]:
        start_run(**changes).failed(2, expected)
    assert read_saved_state(first) == expected_state
    run = start_run(lr=0.5).succeeded()
    assert "optimizer.param_groups[0]['lr'] (the new value applies)" in run.stdout
    assert run.summary["steps"] == 4


def test_a_changed_corpus_or_head_count_is_rejected(everstep):
    corpus = everstep.directory / "corpus.txt"
    corpus.write_text("some words " * 20_000)
    everstep.start(*TINY, "data.path=corpus.txt", "train.steps=2", run_dir="run").succeeded()
    corpus.write_text("some words " * 19_999 + "some birds ")
    everstep.start(*TINY, "data.path=corpus.txt", "train.steps=4", run_dir="run").failed(2, "the corpus")
    corpus.write_text("some words " * 20_000)
    heads = ("model.heads=2", "model.kv_heads=1")  # the shapes stay as they are
    everstep.start(*TINY, "data.path=corpus.txt", *heads, run_dir="run").failed(
        2, "model.heads (2, and was 4)"
    )


def test_a_run_that_job_stop_finished_is_not_run_again(everstep):
    summary = everstep.start_case("checkpoint_cases.stop_at_step_4", run_dir="run").succeeded().summary
    relaunch = everstep.start_case("checkpoint_cases.stop_at_step_4", run_dir="run").succeeded()
    assert "finished 4 steps in an earlier launch" in relaunch.stdout
    assert (relaunch.summary, saved_steps(relaunch.dir / "checkpoints")) == (summary, [4])
    assert len((everstep.directory / "after").read_text().splitlines()) == 1
    assert (
        everstep.start_case("checkpoint_cases.stop_at_step_4", "resume_from=run").succeeded().summary["steps"]
        == 9
    )


def test_a_finished_run_recreates_its_corrupt_last_checkpoint(everstep, finished_run):
    shutil.copytree(finished_run.dir, everstep.directory / "copy")
    flip(directory_of(everstep.directory / "copy" / "checkpoints", 14) / "rank-0.data")
    everstep.train("ranks_per_replica=2", run_dir="copy", **SHARDED).assert_same_as(finished_run)
    assert "exported step 14" in everstep.command("checkpoint", "export", "copy", "out").succeeded().stdout


def test_a_stop_saves_during_an_evaluation_in_a_process_pool(everstep):
    run = everstep.start_case(
        "checkpoint_cases.evaluate_in_pool_until_saved", "checkpoint.memory_every_steps=3", run_dir="run"
    )
    wait_until((everstep.directory / "evaluating").exists, "the evaluation")
    stop_run("scheduler", everstep, run)
    assert [event["step"] for event in run.stopped().events("saved")] == [
        3,
        5,
    ]  # step 4 was already committed
    assert not run.events("ejected")


def test_code_before_the_loop_does_not_affect_restored_state(everstep):
    clean = everstep.start_case("checkpoint_cases.modify_weights_before_loop", total=6).succeeded()
    everstep.start_case("checkpoint_cases.modify_weights_before_loop", run_dir="run", total=3).succeeded()
    assert (
        everstep.start_case("checkpoint_cases.modify_weights_before_loop", run_dir="run", total=6)
        .succeeded()
        .summary["digest"]
        == clean.summary["digest"]
    )


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    """A sharded run with checkpoints of steps 4, 8, 12 and 14."""
    launcher = Launcher(tmp_path_factory.mktemp("finished"))
    settings = ("ranks_per_replica=2", "checkpoint.every_steps=4", "checkpoint.keep=9")
    return launcher.train(*settings, **SHARDED, saved=[4, 8, 12]).succeeded()


def test_resume_from_deletes_nothing_and_rewinds_only_once(everstep, finished_run):
    before = read_files(finished_run.dir)
    settings = ("ranks_per_replica=2", "checkpoint.every_steps=3", "checkpoint.keep=1")
    other = everstep.train(
        *settings, "replicas=2", f"resume_from={directory_of(finished_run.dir / 'checkpoints', 8)}", **SHARDED
    )
    other.assert_same_as(finished_run)
    assert other.events("step")[0]["step"] == 9
    assert read_files(finished_run.dir) == before

    shutil.copytree(finished_run.dir, everstep.directory / "copy")
    before = read_files(everstep.directory / "copy" / "checkpoints")
    everstep.train(*settings, "resume_from=5", run_dir="copy", **SHARDED).failed(
        2, "It has steps 4, 8, 12, 14"
    )
    everstep.train(*settings, "resume_from=4", run_dir="copy", steps=7, **SHARDED).succeeded()
    run = everstep.train(*settings, "resume_from=4", run_dir="copy", **SHARDED)
    run.assert_same_as(finished_run)
    assert [event["step"] for event in run.events("restored")] == [4, 7]
    assert read_files(run.dir / "checkpoints").items() >= before.items()


def test_list_and_verify(everstep, finished_run):
    shutil.copytree(finished_run.dir, everstep.directory / "copy")
    rows = json.loads(everstep.command("checkpoint", "list", "copy", "--json").succeeded().stdout)
    assert [(row["step"], row["base"] is None) for row in rows] == [
        (4, True),
        (8, True),
        (12, False),
        (14, False),
    ]
    assert everstep.command("checkpoint", "verify", "copy").succeeded().stdout.count("whole") == 4
    flip(directory_of(everstep.directory / "copy" / "checkpoints", 12) / "rank-1.data")
    flip(directory_of(everstep.directory / "copy" / "checkpoints", 14) / "manifest.json")
    verified = everstep.command("checkpoint", "verify", "copy").failed(1, "2 of 4 checkpoints are damaged")
    assert "rank-1.data fails its checksum" in verified.stdout
    everstep.command("checkpoint", "verify", "copy", "--step", 8).succeeded()
    table = everstep.command("checkpoint", "list", "copy").succeeded().stdout
    assert all(
        phrase in table for phrase in ("full", "delta", "damaged", rows[0]["location"].rpartition("/")[2])
    )
    assert "exported step 8" in everstep.command("checkpoint", "export", "copy", "out").succeeded().stdout
    everstep.command("checkpoint", "list", "nowhere").failed(2, "no directory")


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_exports_open_with_stock_tools(everstep, finished_run):
    final = finished_run.final_state()
    weights = {name: value for name, value in final.items() if "/" not in name}
    for output in ("stock", "weights.safetensors"):
        everstep.command("checkpoint", "export", finished_run.dir, output).succeeded()
    everstep.command("checkpoint", "export", finished_run.dir, "stock").failed(2, "exists already")
    loaded = {"model": {name: torch.empty_like(value) for name, value in weights.items()}}
    dcp.load(loaded, checkpoint_id=everstep.directory / "stock")
    for exported in (loaded["model"], load_file(everstep.directory / "weights.safetensors")):
        torch.testing.assert_close(exported, weights, rtol=0, atol=0)
    dcp_to_torch_save(everstep.directory / "stock", everstep.directory / "all.pt")
    exported_state = torch.load(everstep.directory / "all.pt")
    assert torch.equal(
        exported_state["optimizer"]["state"]["first.weight"]["exp_avg"], final["first.weight/exp_avg"]
    )
    assert (exported_state["step"], exported_state["state"]["average"]["updates"]) == (14, 14)


def test_a_save_on_request(everstep):
    run = everstep.train(steps=10**6)
    run.wait_for_step(3)
    assert "saved" in everstep.command("checkpoint", "save", run.dir).succeeded().stdout
    (step,) = saved_steps(run.dir / "checkpoints")
    assert step > 3
    run.wait_for_step(step + 3)


def test_a_run_with_an_old_config_and_a_torn_log_relaunches(everstep):
    first = everstep.start(*TINY, "train.steps=2", "checkpoint.enabled=false", run_dir="run").succeeded()
    config = first.dir / "config.yaml"
    config.write_text("version: 1\nreplicas: 2\nlanes: 2\nchaos:\n  faults: []\n")
    (first.dir / "summary.json").write_text('{"version": 1, "status": "failed", "exit_code": 1, "steps": 2}')
    with (first.dir / "events.jsonl").open("ab") as log:
        log.write(b'{"time":1,"kind":"st')
    run = everstep.start("--config", config, *TINY, "train.steps=2", run_dir="run").succeeded()
    assert "starts from step 1" in run.stdout
    assert len(run.events("launched")) == 2
