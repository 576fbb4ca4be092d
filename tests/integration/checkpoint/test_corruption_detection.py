"""A change to any byte of a saved checkpoint is detected, and a restore falls back to a valid one."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from saving import Training, directory_of, flip, restored

from everstep.checkpoint.format import CheckpointRef, CorruptCheckpointError, verify_snapshot
from everstep.checkpoint.reader import open_snapshot


@pytest.fixture(scope="module")
def saved_checkpoints(tmp_path_factory):
    directory = tmp_path_factory.mktemp("checkpoints")
    return directory, Training().train_and_save(directory, [1, 2, 3])


@given(st.sampled_from([1, 2, 3]), st.sampled_from(["manifest.json", "rank-0.data"]), st.integers(0))
def test_any_flipped_byte_is_detected_and_restore_falls_back(saved_checkpoints, step, name, offset):
    directory, digests = saved_checkpoints
    path = directory_of(directory, step) / name
    offset %= path.stat().st_size - name.endswith(".json")
    flip(path, offset)
    try:
        with pytest.raises(CorruptCheckpointError):
            verify_snapshot(open_snapshot(CheckpointRef(str(path.parent))))
        loaded_step, digest = restored(directory)
        assert digest == digests[loaded_step] and loaded_step != step
    finally:
        flip(path, offset)
