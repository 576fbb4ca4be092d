"""What pruning keeps: an independent fallback, milestones and protected steps. Also errors in a write."""

import random
import shutil
import time
import traceback

import pytest
import torch
import torch.distributed.checkpoint as dcp
from checkpoint_faults import damage_random_file, list_checkpoint_files
from fsspec.implementations.local import LocalFileOpener
from fsspec.implementations.memory import MemoryFile
from harness import SCRIPTS, mark_soak
from hypothesis import given
from hypothesis import strategies as st
from saving import DAMAGES, Training, directory_of, flip, restored, saved_steps

from everstep.checkpoint import CheckpointError, CheckpointReader, CheckpointWriter, staging, storage
from everstep.checkpoint import writer as writer_module
from everstep.checkpoint.catalog import CheckpointName, Manifest, choose_base, select_prunable
from everstep.checkpoint.format import Header
from everstep.checkpoint.reader import find_checkpoints_at, use_first_valid
from everstep.checkpoint.serialization import flatten

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

KEEP_COUNTS = st.integers(1, 4)
DELTA_COUNTS = st.integers(0, 4)


def get_root(manifests, name):
    return manifests[name].base or str(name)


@given(KEEP_COUNTS, DELTA_COUNTS, st.lists(st.integers(-2, 5), min_size=2, max_size=30))
def test_two_independent_checkpoints_exist_from_the_second_save(keep, deltas, strides):
    manifests, step = {}, 0
    for save_index, stride in enumerate(strides):
        step = max(1, step + stride)
        header, name = Header(step, 1), CheckpointName(0, step, save_index)
        manifests[name] = Manifest(header, 0.0, [], *choose_base(manifests, header, deltas))
        for pruned in (None, *select_prunable(manifests, name, keep)):
            manifests.pop(pruned, None)
            assert len({get_root(manifests, remaining) for remaining in manifests}) >= min(save_index + 1, 2)


@given(
    KEEP_COUNTS,
    DELTA_COUNTS,
    st.integers(1, 12),
    st.lists(st.integers(0, 40), max_size=2),
    st.lists(st.integers(1, 7), max_size=25),
)
def test_milestones_and_protected_steps_survive_pruning(keep, deltas, interval, protected_steps, strides):
    manifests, steps = {}, []
    for stride in strides:
        steps.append(stride + (steps[-1] if steps else 0))
        header, name = Header(steps[-1], 1), CheckpointName(0, steps[-1], 0)
        manifests[name] = Manifest(header, 0.0, [], *choose_base(manifests, header, deltas, interval))
        for pruned in select_prunable(manifests, name, keep, interval, protected_steps):
            del manifests[pruned]
        milestones = {min(s for s in steps if s >= m) for m in range(interval, steps[-1] + 1, interval)}
        protected = {max(s for s in steps if s <= limit) for limit in protected_steps if limit >= steps[0]}
        assert {remaining.step for remaining in manifests} >= milestones | protected
        assert all(manifests[CheckpointName(0, step, 0)].base is None for step in milestones)
        assert all(
            CheckpointName.parse(get_root(manifests, remaining)) in manifests for remaining in manifests
        )
        assert len(manifests) <= len(milestones) + 2 * len(protected) + 2 * keep + 1


@pytest.mark.parametrize("keep", [1, 3])
def test_checkpointer_restores_after_damage_to_any_one_file(tmp_path, keep):
    training, directory = Training(width=8), tmp_path / "checkpoints"
    digests = training.train_and_save(directory, [1])
    for step in range(2, 6):
        digests |= training.train_and_save(directory, [step], keep=keep, deltas=2)
        for path in list_checkpoint_files(directory):
            content = path.read_bytes()
            flip(path, 0)
            restored_step, digest = restored(directory, width=8)
            assert digest == digests[restored_step]
            path.write_bytes(content)


def test_a_chain_without_a_fallback_gets_one_at_the_next_save(tmp_path):
    training = Training()
    training.train_and_save(tmp_path, [1, 2, 3])
    shutil.rmtree(directory_of(tmp_path, 1))
    digests = training.train_and_save(tmp_path, [4])
    flip(directory_of(tmp_path, 2) / "rank-0.data", 0)
    assert restored(tmp_path) == (4, digests[4])


@pytest.mark.parametrize("keep", [1, 3])
def test_the_dcp_writer_survives_damage_to_any_one_file(tmp_path, keep):
    for step in range(1, 5):
        state = {"frozen": torch.ones(999), "step": torch.tensor(step)}
        dcp.save(state, storage_writer=CheckpointWriter(tmp_path, step, keep=keep), no_dist=True)
    for path in list_checkpoint_files(tmp_path):
        content = path.read_bytes()
        DAMAGES["missing"](path)
        candidates = find_checkpoints_at(str(tmp_path))
        values, ref, _ = use_first_valid(
            candidates, lambda ref: CheckpointReader(ref.location).read_unsharded()
        )
        assert values["step"] == CheckpointReader(ref.location).step
        path.write_bytes(content)


@pytest.mark.parametrize("seed", [None, *map(mark_soak, range(3))])
def test_a_run_resumes_after_damage_to_one_file(everstep, clean_run, seed):
    settings = ("checkpoint.every_steps=2", "checkpoint.keep=1", "checkpoint.keep_every_steps=3")
    first = everstep.train(*settings, run_dir="run", steps=8, saved=[2, 3, 4, 6]).succeeded()
    directory = first.dir / "checkpoints"
    assert saved_steps(directory) == [3, 6, 8]
    if seed is None:
        flip(directory_of(directory, 6) / "rank-0.data", 0)
        flip(directory_of(directory, 8) / "manifest.json")  # it may not depend on the damaged chunk
    else:
        damage_random_file(directory, random.Random(seed))
    run = everstep.train(*settings, run_dir="run")
    run.assert_same_as(clean_run("ranks_per_replica=1"))
    assert seed is not None or run.events("restored")[0]["step"] == 3


def test_both_library_writers_keep_milestones(tmp_path):
    options = {"keep": 1, "deltas": 0, "keep_every_steps": 4}
    digests = Training(width=8).train_and_save(tmp_path / "plain", range(1, 12), **options)
    assert restored(tmp_path / "plain", 4, width=8) == (4, digests[4])
    for step in range(1, 12):
        writer = CheckpointWriter(tmp_path / "dcp", step, **options)
        dcp.save({"step": torch.tensor(step)}, storage_writer=writer, no_dist=True)
    assert saved_steps(tmp_path / "plain") == saved_steps(tmp_path / "dcp") == [4, 8, 10, 11]


@pytest.mark.parametrize("interval", [0, -1, 2.5, "4"])
def test_an_invalid_keep_every_steps_is_rejected(tmp_path, interval):
    with pytest.raises(CheckpointError, match="keep_every_steps must be a positive integer"):
        CheckpointWriter(tmp_path, 1, keep_every_steps=interval)


def test_prune_keeps_a_protected_checkpoint_and_its_base(tmp_path):
    writer = writer_module.Writer(storage.Storage(tmp_path), keep=1, deltas=1)
    for step in range(2, 17, 2):
        pending, section = writer.begin(Header(step, 1)), staging.create_section(flatten(torch.ones(999)), {})
        writer.publish(pending, [writer.write(pending, 0, staging.StagedState([section]))])
        writer.prune(pending, protected_steps=(0, 7))
    assert saved_steps(tmp_path) == [4, 6, 12, 16]


@pytest.mark.parametrize(
    ("is_remote", "owner", "name", "error_type", "is_retried"),
    [
        (False, LocalFileOpener, "write", TypeError, False),
        (False, LocalFileOpener, "write", RuntimeError, False),
        (False, writer_module, "_encode_chunks", ValueError, False),
        (True, MemoryFile, "write", AttributeError, False),
        (True, writer_module, "_encode_chunks", ValueError, False),
        (False, LocalFileOpener, "write", OSError, True),
        (True, MemoryFile, "write", RuntimeError, True),
    ],
)
def test_only_a_storage_failure_is_retried(
    tmp_path, monkeypatch, caplog, is_remote, owner, name, error_type, is_retried
):
    calls = []

    def raise_error(*_):
        calls.append(True)
        raise error_type("injected")

    monkeypatch.setattr(time, "sleep", lambda _: None)
    monkeypatch.setattr(owner, name, raise_error)
    url = f"memory://{tmp_path.name}" if is_remote else tmp_path
    with pytest.raises(CheckpointError if is_retried else error_type, match="injected") as raised:
        Training(width=8).train_and_save(url, [1])
    assert len(calls) == (storage.MAX_ATTEMPTS if is_retried else 1)
    assert not [entry for entry in storage.Storage(url).list() if entry.startswith("step-")]
    if not is_retried:
        assert "raise_error" in "".join(traceback.format_exception(raised.value))
        assert "raise_error" in caplog.text


def test_a_programming_error_on_one_rank_fails_the_save_on_all(everstep):
    everstep.torchrun(2, SCRIPTS / "failing_write.py")
    assert (everstep.directory / "error-0").read_text().startswith("CheckpointError")
    assert (everstep.directory / "error-1").read_text().startswith("TypeError")
