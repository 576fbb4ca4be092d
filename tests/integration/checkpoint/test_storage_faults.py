"""Kills, errors, a full disk and leaks, while a process saves and prunes."""

import errno
import gc
import itertools
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from fsspec.implementations.local import LocalFileOpener, LocalFileSystem
from harness import ROOT, forked, mark_soak, own_mounts
from saving import Training, directory_of, restored, saved_steps
from torch import nn

from everstep.checkpoint import Checkpointer, CheckpointError, storage
from everstep.checkpoint.format import verify_snapshot
from everstep.checkpoint.reader import find_checkpoints_at, open_snapshot

WRITE_OPERATIONS = [
    (LocalFileSystem, "makedirs"),
    (LocalFileSystem, "_open"),
    (LocalFileOpener, "write"),
    (os, "fsync"),
    (LocalFileSystem, "mv"),
    (LocalFileSystem, "rm_file"),
    (LocalFileSystem, "rmdir"),
]
OPTIONS = {"keep": 1, "deltas": 1}  # so that the fourth save prunes a delta and a full checkpoint
STEPS = (1, 2, 3, 4)
OPERATION_STRIDE = 6
# Each case injects a fault at every sixth storage operation. Together they cover all operations.
OPERATION_OFFSETS = pytest.mark.parametrize("offset", [0, *map(mark_soak, range(1, OPERATION_STRIDE))])


def inject_fault(operations, operation_index, fault, patch=setattr):
    """Call `fault` before the storage operation whose index is `operation_index`."""
    counter = itertools.count()
    for owner, name in operations:
        original = getattr(owner, name)

        def count_and_call(*arguments, _original=original, **options):
            if options.get("mode") != "rb" and next(counter) == operation_index:
                fault()
            return _original(*arguments, **options)

        patch(owner, name, count_and_call)


def _save_until_killed(directory, operation_index):
    training = Training()
    inject_fault(WRITE_OPERATIONS, operation_index, lambda: os.kill(os.getpid(), signal.SIGKILL))
    with training.checkpointer(directory, **OPTIONS) as checkpointer:
        for step in STEPS:
            training.step()
            checkpointer.save(step).result()
            (directory / f"reported-{step}").touch()


@pytest.fixture(scope="module")
def digests(tmp_path_factory):
    return Training().train_and_save(tmp_path_factory.mktemp("clean"), STEPS)


@OPERATION_OFFSETS
def test_a_kill_before_each_operation_of_saving_and_pruning(tmp_path, digests, offset):
    for operation_index in itertools.count(offset, OPERATION_STRIDE):
        directory = tmp_path / str(operation_index)
        if (exit_code := forked(_save_until_killed, directory, operation_index)) == 0:
            break
        assert exit_code == -signal.SIGKILL
        step, digest = restored(directory)
        assert step >= len(list(directory.glob("reported-*")))
        assert step == 0 or digest == digests[step]
        for ref in find_checkpoints_at(str(directory)) if step else ():
            verify_snapshot(open_snapshot(ref))
        # The dead writer's lock is free, and the next save removes its partial files.
        Training().train_and_save(directory, [5], keep=1, deltas=0)
        assert len(list(directory.glob("step-*"))) == len(saved_steps(directory)) == 1 + bool(step)
    assert operation_index > 50


@OPERATION_OFFSETS
def test_a_transient_error_in_each_operation_loses_nothing(tmp_path, digests, monkeypatch, offset):
    monkeypatch.setattr(time, "sleep", lambda _: None)
    operations = [*WRITE_OPERATIONS, (LocalFileSystem, "ls"), (LocalFileSystem, "cat_file")]
    for operation_index in itertools.count(offset, OPERATION_STRIDE):
        fired = []

        def raise_io_error():
            fired.append(True)  # noqa: B023
            raise OSError(errno.EIO, "Input/output error")

        with monkeypatch.context() as patches:
            inject_fault(operations, operation_index, raise_io_error, patches.setattr)
            Training().train_and_save(tmp_path / str(operation_index), STEPS, **OPTIONS)
            assert restored(tmp_path / str(operation_index)) == (4, digests[4])
        names = sorted(path.name[:13] for path in (tmp_path / str(operation_index)).glob("step-*"))
        assert (
            names[-1] == "step-00000004"
            and len(names) == len(saved_steps(tmp_path / str(operation_index))) <= 3
        )
        if not fired:
            break
    assert operation_index > 80


def test_a_failed_save_is_logged_and_prunes_nothing(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(time, "sleep", lambda _: None)
    training, attempts = Training(), []
    digests = training.train_and_save(tmp_path, [1])

    def raise_io_error(_):
        attempts.append(True)
        raise OSError(errno.EIO, "Input/output error")

    with training.checkpointer(tmp_path, keep=1, deltas=0) as checkpointer:
        with monkeypatch.context() as patches:
            patches.setattr(os, "fsync", raise_io_error)
            assert isinstance(checkpointer.save(2).exception(), CheckpointError)
        assert len(attempts) == storage.MAX_ATTEMPTS
        assert "step 2 was not saved" in caplog.text
        assert restored(tmp_path) == (1, digests[1])
        checkpointer.save(3)
    assert saved_steps(tmp_path) == [1, 3]


def test_an_unreadable_or_unremovable_file_stops_no_save(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(time, "sleep", lambda _: None)
    training = Training()
    digests = training.train_and_save(tmp_path, [1, 2], deltas=0)
    faulty_path = str(directory_of(tmp_path, 2) / "rank-0.data")
    for name in ("cat_file", "rm_file"):
        original = getattr(LocalFileSystem, name)

        def fail_on_faulty_path(self, path, _original=original, **options):
            if path == faulty_path:
                raise OSError(errno.EIO, "Input/output error")
            return _original(self, path, **options)

        monkeypatch.setattr(LocalFileSystem, name, fail_on_faulty_path)
    assert restored(tmp_path) == (1, digests[1])
    notes = directory_of(tmp_path, 1) / "notes.txt"
    notes.touch()
    digests = training.train_and_save(tmp_path, [3, 4], keep=1, deltas=0)
    assert (saved_steps(tmp_path), restored(tmp_path)) == ([3, 4], (4, digests[4]))
    assert notes.exists() and "old checkpoints were not removed" in caplog.text


def test_a_save_is_reported_only_after_its_data_and_names_are_synced(tmp_path, monkeypatch):
    operations, sync, move = [], os.fsync, LocalFileSystem.mv
    monkeypatch.setattr(
        os, "fsync", lambda fd: (operations.append(Path(f"/proc/self/fd/{fd}").readlink().name), sync(fd))
    )
    monkeypatch.setattr(
        LocalFileSystem, "mv", lambda *arguments: (operations.append("rename"), move(*arguments))
    )
    directory = Path(Training().checkpointer(tmp_path).save(1).result())
    assert operations == ["rank-0.data", "manifest.json.partial", "rename", directory.name, tmp_path.name]


def _fill_a_disk(directory):
    own_mounts(directory, "3m")
    training, digests = Training(width=256), {}
    time.sleep = lambda _: None
    with pytest.raises(CheckpointError, match="No space left"):
        for step in range(1, 9):
            digests |= training.train_and_save(directory, [step], keep=9, deltas=0)
    assert len(list(directory.glob("step-*"))) == len(digests) > 0
    assert restored(directory, width=256) == max(digests.items())
    subprocess.run(["mount", "-o", "remount,size=9m", directory], check=True)
    assert training.train_and_save(directory, [9])[9] == restored(directory, width=256)[1]


@pytest.mark.usefixtures("may_mount")
def test_a_full_disk_loses_nothing_and_later_saves_succeed(tmp_path):
    assert forked(_fill_a_disk, tmp_path) == 0


def test_exit_waits_for_the_last_save(tmp_path):
    script = (
        "import os, sys, time, saving\n"
        "os.fsync = lambda _: time.sleep(0.3)\n"
        "saving.Training().checkpointer(sys.argv[1]).save(1)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], cwd=ROOT / "tests" / "support", check=True)
    assert restored(tmp_path) == (1, Training().digest())


def _save_200_times(directory):
    training, process, usage_samples = Training(width=256), psutil.Process(), []
    with training.checkpointer(directory) as checkpointer:
        for step in range(220):
            training.step()
            checkpointer.save(step).result()
            if step in (19, 219):
                gc.collect()
                usage_samples.append((process.memory_info().rss, process.num_fds(), process.num_threads()))
    assert usage_samples[1][0] - usage_samples[0][0] < 8 << 20  # a leak of one state a save would be 200 MB
    assert usage_samples[1][1:] == usage_samples[0][1:]


def test_nothing_grows_over_200_saves(tmp_path):
    assert forked(_save_200_times, tmp_path) == 0


def _save_or_restore_large(directory, is_saving):
    model = nn.ParameterList(torch.ones(10_000_000) for _ in range(4))
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model:
        optimizer.state[parameter].update(step=torch.tensor(1.0))
        if is_saving:
            optimizer.state[parameter].update(exp_avg=parameter.detach(), exp_avg_sq=parameter.detach())
    with Checkpointer(directory, model, optimizer) as checkpointer:
        if is_saving:
            checkpointer.save(1)
            return
        before = psutil.Process().memory_info().rss
        for _ in range(2):  # into a fresh optimizer, and into one that has its state
            checkpointer.restore()
    assert optimizer.state[model[3]]["exp_avg_sq"][-1] == 1
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before < 1.3 * 320e6


def test_a_restore_holds_the_optimizer_state_once(tmp_path):
    assert [forked(_save_or_restore_large, tmp_path, is_saving) for is_saving in (True, False)] == [0, 0]
