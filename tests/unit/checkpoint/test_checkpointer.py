"""`Checkpointer` in a single process, and the DCP reader and writer."""

import threading
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from saving import DAMAGES, Training, directory_of, flip, restored, saved_steps
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from everstep.checkpoint import Checkpointer, CheckpointError, CheckpointReader, CheckpointWriter, memory

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def get_directory_size(directory):
    return sum(file.stat().st_size for file in Path(directory).iterdir())


def test_resume_with_dropout_matches_an_uninterrupted_run(tmp_path):
    uninterrupted = Training().train_and_save(tmp_path / "uninterrupted", range(1, 7))
    Training().train_and_save(tmp_path / "a [b]::é", range(1, 4))
    training = Training(seed=1)
    assert training.checkpointer(tmp_path / "empty").restore() == 0
    assert training.checkpointer(tmp_path / "a [b]::é").restore() == 3
    assert training.train_and_save(tmp_path / "a [b]::é", range(4, 7))[6] == uninterrupted[6]
    assert saved_steps(tmp_path / "a [b]::é") == [1, 2, 4, 5, 6]


def test_optimizer_without_state_is_saved_and_restored_without_state(tmp_path):
    training = Training()
    before = training.digest()
    with training.checkpointer(tmp_path) as checkpointer:
        checkpointer.save(0).result()
        assert (training.digest(), training.optimizer.state) == (before, {})
        training.step()
        assert checkpointer.restore() == 0
    assert (training.digest(), training.optimizer.state) == (before, {})


def _write_through_data(training):
    training.model[3].weight.data.mul_(2)
    training.optimizer.state[training.model[3].weight]["exp_avg"].zero_()
    training.model[1].running_mean.add_(1)


def _rebind_tensors(training):
    training.model[3].bias.data = training.model[1].bias.data
    training.model[3].weight.data = torch.zeros(48, 48)
    training.optimizer.state.clear()
    [torch.ones(48, 48) for _ in range(20)]  # reuses the old memory if it was freed


@pytest.mark.parametrize("foreign_memory", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        _write_through_data,
        _rebind_tensors,
        lambda training: training.model[3].weight.detach().numpy().fill(0),
    ],
)
def test_save_stores_the_values_at_the_time_of_the_call(tmp_path, monkeypatch, change, foreign_memory):
    training = Training()
    changed = threading.Event()
    copy = memory.copy_chunks
    if foreign_memory:
        training.model[3].weight.data = torch.from_numpy(np.ones((48, 48), np.float32))
    else:
        monkeypatch.setattr(memory, "copy_chunks", lambda *arguments: changed.wait(60) and copy(*arguments))
    with training.checkpointer(tmp_path) as checkpointer:
        for step in (1, 2):
            changed.clear()
            if not foreign_memory:  # undoes `.numpy()`, which would make the save wait for its copy
                training.model[3].weight.data = training.model[3].weight.data.clone()
            training.step()
            digest = training.digest()
            saving = checkpointer.save(step)
            change(training)
            changed.set()
            saving.result()
            assert training.digest() != digest
            assert restored(tmp_path) == (step, digest)


def test_write_through_a_numpy_view_does_not_affect_a_save(tmp_path):
    training = Training()
    weight = training.model[3].weight
    view = weight.detach().numpy()
    digest = training.digest()
    with training.checkpointer(tmp_path) as checkpointer:
        checkpointer.save(np.int64(1))
        view[:] = 1
        weight.data.mul_(2)
    assert (view == 2).all()
    assert restored(tmp_path) == (1, digest)


def test_module_wrappers_may_change_between_runs(tmp_path):
    digests = Training().train_and_save(tmp_path, [1])
    training = Training(seed=1)
    training.model[1] = checkpoint_wrapper(training.model[1])
    training.model = torch.compile(training.model)
    assert training.checkpointer(tmp_path).restore() == 1
    assert training.digest() == digests[1]


def test_training_during_a_save_keeps_tensor_addresses(tmp_path):
    training = Training()
    training.step()
    addresses = [parameter.data_ptr() for parameter in training.model.parameters()]
    with training.checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1)
        training.step()
    assert [parameter.data_ptr() for parameter in training.model.parameters()] == addresses


def test_unusual_tensors_and_changing_layouts_are_restored(tmp_path):
    def create_model():
        model = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
        model.empty = nn.Parameter(torch.empty(0, 3))
        model.scalar = nn.Parameter(torch.tensor(1.0).bfloat16())
        model.strided = nn.Parameter(torch.randn(6, 4)[::2])
        model.large = nn.Parameter(torch.randn(2_500_000))  # spans chunks
        return model

    model = create_model()
    values = {}
    with Checkpointer(tmp_path, model, state={"values": values}, keep=9) as checkpointer:
        for step in (1, 2, 3, 4):
            values["history"] = (
                torch.arange(step * 5).to(torch.complex128),
                torch.ones(step, dtype=torch.bool),
            )
            model.large.requires_grad_(step == 2).data[step::1000] += 1
            checkpointer.save(step).result()
            other = create_model()
            loaded = {}
            assert Checkpointer(tmp_path, other, state={"values": loaded}).restore() == step
            torch.testing.assert_close(
                (other.state_dict(), loaded), (model.state_dict(), values), rtol=0, atol=0
            )


def test_delta_stores_only_changed_bytes(tmp_path):
    frozen = [nn.Linear(256, 256).requires_grad_(False) for _ in range(8)]
    model = nn.Sequential(
        *(part for layer in frozen for part in (layer, nn.Linear(256, 4), nn.Linear(4, 256)))
    )
    optimizer = torch.optim.AdamW(model.parameters())
    with Checkpointer(tmp_path, model, optimizer) as checkpointer:
        sizes = []
        for step in (1, 2, 3):
            model(torch.randn(4, 256)).sum().backward()
            optimizer.step()
            sizes.append(get_directory_size(checkpointer.save(step).result()))
    changed = 3 * sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)
    assert sizes[2] < changed < sizes[0] / 5


@pytest.mark.parametrize("name", ["manifest.json", "rank-0.data"])
@pytest.mark.parametrize("damage", DAMAGES)
def test_restore_falls_back_with_a_warning_until_none_is_valid(tmp_path, caplog, damage, name):
    digests = Training().train_and_save(tmp_path, [1, 2], deltas=0)
    DAMAGES[damage](directory_of(tmp_path, 2) / name)
    assert restored(tmp_path) == (1, digests[1])
    assert f"{directory_of(tmp_path, 2)} is damaged" in caplog.text
    DAMAGES[damage](directory_of(tmp_path, 1) / name)
    with pytest.raises(CheckpointError, match="no checkpoint is valid"):
        restored(tmp_path)


@pytest.mark.parametrize("damage", DAMAGES)
def test_new_checkpoint_never_depends_on_a_corrupt_base(tmp_path, damage):
    training = Training()
    training.train_and_save(tmp_path, [1, 2, 3])
    DAMAGES[damage](directory_of(tmp_path, 2) / "rank-0.data")
    digests = training.train_and_save(tmp_path, [4])
    assert restored(tmp_path) == (4, digests[4])


def test_corrupt_later_checkpoint_does_not_get_a_new_one_pruned(tmp_path):
    Training().train_and_save(tmp_path, [1, 5], keep=2, deltas=0)
    flip(directory_of(tmp_path, 5) / "rank-0.data")
    training = Training()
    with training.checkpointer(tmp_path, keep=1, deltas=0) as checkpointer:
        assert checkpointer.restore() == 1
        checkpointer.save(2)
    assert restored(tmp_path) == (2, training.digest())


def test_restoring_an_earlier_step_prunes_nothing(tmp_path):
    digests = Training().train_and_save(tmp_path, [1, 2, 3])
    training = Training()
    with training.checkpointer(tmp_path, keep=1) as checkpointer:
        checkpointer.restore(2)
        checkpointer.save(9)
    assert saved_steps(tmp_path) == [1, 2, 3, 9]
    assert (restored(tmp_path), restored(tmp_path, 3)) == ((9, digests[2]), (3, digests[3]))


def test_mismatched_model_or_second_writer_is_rejected(tmp_path):
    training = Training()
    with training.checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1).result()
        with pytest.raises(CheckpointError, match="another job is saving"):
            Training().train_and_save(tmp_path, [2])
        with pytest.raises(CheckpointError, match=r"has no checkpoint of step 4\. It has steps 1"):
            checkpointer.restore(4)
    with pytest.raises(
        CheckpointError, match=r"0.weight is torch.float32 of shape \[8, 8\], but .* \[48, 48\]"
    ):
        restored(tmp_path, width=8)
    with pytest.raises(CheckpointError, match="on meta has no plain bytes"):
        Checkpointer(tmp_path, nn.Linear(2, 2, device="meta")).save(2)
    with pytest.raises(CheckpointError, match="only the checkpoint has 'scheduler'"):
        Checkpointer(tmp_path, training.model, training.optimizer).restore()


def test_dcp_reads_a_training_checkpoint_with_standard_keys(tmp_path):
    source, target = Training(), Training(seed=1)
    source.train_and_save(tmp_path, [1, 2])
    model, optimizer = get_state_dict(target.model, target.optimizer)
    loaded = {"model": model, "optimizer": optimizer, "step": 0}
    dcp.load(loaded, storage_reader=CheckpointReader(tmp_path))
    set_state_dict(target.model, target.optimizer, model_state_dict=model, optim_state_dict=optimizer)
    assert loaded["step"] == 2
    assert target.optimizer.param_groups[0]["lr"] == source.optimizer.param_groups[0]["lr"]
    states = [
        (training.model.state_dict(), training.optimizer.state_dict()["state"])
        for training in (source, target)
    ]
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_dcp_round_trips_through_the_writer_and_reader(tmp_path):
    state = {"weights": {"a": torch.randn(300, 40), "b": torch.arange(5)}, "note": "text", "sizes": [1, 2]}
    for step in (1, 2, 3):
        state["weights"]["b"] += 1
        dcp.save(state, storage_writer=CheckpointWriter(tmp_path, step))
    assert get_directory_size(directory_of(tmp_path, 3)) < get_directory_size(directory_of(tmp_path, 1)) / 20
    loaded = {"weights": {"a": torch.empty(300, 40), "b": torch.zeros(5).long()}, "note": "", "sizes": []}
    dcp.load(loaded, storage_reader=CheckpointReader(tmp_path))
    torch.testing.assert_close(loaded.pop("weights"), state.pop("weights"), rtol=0, atol=0)
    assert loaded == state
