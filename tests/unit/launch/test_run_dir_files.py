"""The files that a rejected launch removes, and a summary that a power failure has corrupted."""

import os

import pytest

from everstep.checkpoint.storage import Storage
from everstep.goodput.events import append_event
from everstep.launch.run_state.run_dir import RunDir, write_atomically
from everstep.launch.run_state.summary import read_summary
from everstep.recovery.errors import InputError


@pytest.fixture
def run_dir(tmp_path):
    return RunDir(tmp_path / "run")


def test_a_rejected_launch_removes_only_what_it_created(run_dir):
    with pytest.raises(InputError), run_dir.claim(), Storage(run_dir.checkpoints).claim():
        (run_dir.root / "scheduler.log").touch()
        raise InputError("refused")
    assert [path.name for path in run_dir.root.iterdir()] == ["scheduler.log"]


def test_an_error_after_the_launch_removes_nothing(run_dir):
    checkpoint = run_dir.checkpoints / "step-1"
    with pytest.raises(InputError), run_dir.claim():
        append_event(run_dir.events, "launched")
        checkpoint.mkdir(parents=True)
        raise InputError("an error during training")
    assert checkpoint.exists() and run_dir.events.exists() and run_dir.internal_directory.exists()


def test_write_atomically_syncs_the_file_and_then_the_directory(tmp_path, monkeypatch):
    path, syncs = tmp_path / "summary.json", []
    monkeypatch.setattr(os, "fsync", lambda file: syncs.append((isinstance(file, int), path.exists())))
    write_atomically(path, b"{}")
    assert syncs == [(False, False), (True, True)]


@pytest.mark.parametrize("content", [b"", bytes(100), b'{"version": 1, "sta'], ids=["empty", "zeros", "torn"])
def test_a_corrupt_summary_is_rebuilt_from_the_event_log(run_dir, content):
    run_dir.root.mkdir()
    for step, exit_code in ((3, 75), (5, 0), (None, 2)):
        append_event(run_dir.events, "launched")
        if step:
            append_event(run_dir.events, "step", step=step, loss=0.5, metrics={})
        append_event(run_dir.events, "ended", exit_code=exit_code, message="")
    run_dir.summary.write_bytes(content)
    summary = read_summary(run_dir)
    assert (summary.status, summary.steps) == ("finished", 5)


def test_two_writers_of_one_file_do_not_share_a_temporary_file(tmp_path, monkeypatch):
    path, fsync = tmp_path / "config.yaml", os.fsync

    def write_from_another_host(_):
        monkeypatch.setattr(os, "fsync", fsync)
        write_atomically(path, b"second")

    monkeypatch.setattr(os, "fsync", write_from_another_host)
    write_atomically(path, b"first")
    assert [(file.name, file.read_bytes()) for file in tmp_path.iterdir()] == [("config.yaml", b"first")]
