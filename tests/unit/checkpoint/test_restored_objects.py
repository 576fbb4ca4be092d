"""A restore calls each object's own methods, and writes into the existing objects."""

import sys
from copy import deepcopy

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.utils._pytree import tree_map_only

from everstep.checkpoint import Checkpointer, CheckpointError, CheckpointReader
from everstep.checkpoint.export import export_checkpoint
from everstep.checkpoint.round_trip import verify_round_trip
from everstep.checkpoint.serialization import pack, unpack
from everstep.checkpoint.state import TrainingState, as_stateful
from everstep.trainer import Job

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def run_step(model, optimizer):
    optimizer.zero_grad()
    model(torch.linspace(0, 1, 4, dtype=next(model.parameters()).dtype)).sin().sum().backward()
    optimizer.step()


def save_checkpoint(directory, *arguments, **options):
    with Checkpointer(directory, *arguments, **options) as checkpointer:
        checkpointer.save(1)


def restore_checkpoint(directory, *arguments, **options):
    with Checkpointer(directory, *arguments, **options) as checkpointer:
        assert checkpointer.restore() == 1


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_restore_writes_into_the_existing_objects(tmp_path):
    model = nn.Linear(4, 2)
    lr = torch.tensor(0.1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr, foreach=False)
    values = {"nested": {"history": [1], "sum": torch.zeros(2)}, "pair": ([], np.zeros(2))}

    def get_objects():
        entry = optimizer.state[model.weight]
        groups = optimizer.param_groups
        nested = values["nested"]
        containers = [optimizer.state, entry, groups, groups[0], nested]
        return [*containers, *entry.values(), groups[0]["lr"], *nested.values(), *values["pair"]]

    def get_values():
        return deepcopy((optimizer.state_dict()["state"], lr, values))

    run_step(model, optimizer)
    objects = get_objects()
    expected = get_values()
    with Checkpointer(tmp_path, model, optimizer, state={"values": values}) as checkpointer:
        checkpointer.save(1)
        run_step(model, optimizer)
        lr.fill_(0.5)
        values["nested"]["history"].append(2)
        values["nested"]["sum"] += 1
        values["pair"][0].append(3)
        values["pair"][1].fill(4)
        checkpointer.restore()
    assert list(map(id, get_objects())) == list(map(id, objects))
    assert_equal(get_values(), expected)


@pytest.mark.parametrize("records_rebinding", [True, False])
def test_restore_does_not_write_through_a_rebound_alias(tmp_path, records_rebinding):
    def create_state():
        model = nn.Linear(4, 2)
        shared = torch.zeros(2)
        constant = [1, 2]
        return model, {"best": model.bias.detach(), "a": shared, "b": shared, "order": constant}, constant

    model, values, _ = create_state()
    early_checkpointer = Checkpointer(tmp_path, model, state={"values": values})
    values.update(best=torch.full((2,), 5.0), a=torch.ones(2), b=-torch.ones(2), order=[2, 1])
    late_checkpointer = Checkpointer(tmp_path, model, state={"values": values})
    with early_checkpointer if records_rebinding else late_checkpointer as checkpointer:
        checkpointer.save(1)
    other, loaded, constant = create_state()
    restore_checkpoint(tmp_path, other, state={"values": loaded})
    assert_equal((other.state_dict(), loaded), (model.state_dict(), values))
    assert constant == [1, 2] or not records_rebinding


class PackingSGD(torch.optim.SGD):
    """An optimizer whose `state_dict` has another layout than its state, and whose load deep-copies."""

    def state_dict(self):
        state_dict = super().state_dict()
        return {**state_dict, "state": {key: {"packed": entry} for key, entry in state_dict["state"].items()}}

    def load_state_dict(self, state_dict):
        copied = deepcopy(state_dict)
        self.loaded = [entry["packed"]["momentum_buffer"] for entry in copied["state"].values()]
        super().load_state_dict({**copied, "state": {k: v["packed"] for k, v in copied["state"].items()}})


def test_custom_optimizer_load_is_used_and_copies_no_tensor(tmp_path):
    source, target = (
        (model, PackingSGD(model.parameters(), momentum=0.9)) for model in (nn.Linear(4, 2), nn.Linear(4, 2))
    )
    run_step(*source)
    verify_round_trip(TrainingState(source[0], [source[1]], {}))
    assert source[1].loaded[0] is source[1].state[source[0].weight]["momentum_buffer"]
    save_checkpoint(tmp_path, *source)
    restore_checkpoint(tmp_path, *target)
    for training in (source, target):
        run_step(*training)
    assert_equal(target[0].state_dict(), source[0].state_dict())


class Scaled(torch.Tensor):
    """A wrapper subclass. Its `tag` may be a value that only pickle could save."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, inner, tag):
        tensor = cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        tensor.inner, tensor.tag = inner, tag
        return tensor

    def __tensor_flatten__(self):
        return ["inner"], self.tag

    @staticmethod
    def __tensor_unflatten__(inner, tag, size, stride):
        return Scaled(inner["inner"], tag)

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        result = function(*tree_map_only(cls, lambda tensor: tensor.inner, args), **kwargs or {})
        return cls(result, args[0].tag) if function is torch.ops.aten.detach.default else result


def test_subclass_with_opaque_metadata_is_restored_and_exported(tmp_path):
    source, target = nn.Module(), nn.Module()
    for model in (source, target):
        model.weight = nn.Parameter(Scaled(torch.randn(3), object()))
    save_checkpoint(tmp_path, source)
    restore_checkpoint(tmp_path, target)
    assert_equal(target.weight.inner, source.weight.inner)
    assert_equal(CheckpointReader(tmp_path).read_unsharded("model."), {"model.weight": source.weight.inner})
    target.weight = nn.Parameter(torch.zeros(3))
    with pytest.raises(CheckpointError, match=r"weight is a Tensor, but a .*Scaled in the checkpoint"):
        restore_checkpoint(tmp_path, target)


def test_loading_never_imports_a_tensor_subclass(monkeypatch):
    assert unpack(pack(Scaled(torch.ones(2), "tag"))).tag == "tag"
    with monkeypatch.context() as patch:
        patch.setattr(Scaled, "__module__", "this")
        message = pack(Scaled(torch.ones(2), "tag"))
    with pytest.raises(CheckpointError, match=r"this\.Scaled, but the script has not imported"):
        unpack(message)
    assert "this" not in sys.modules


class RoundingAverage:
    value = torch.tensor(1.0001)

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"].bfloat16().float()


class MisspelledKey(RoundingAverage):
    def load_state_dict(self, state):
        self.value = state["valeu"]


def run_job(model, optimizer, after_update=lambda: None, state=None):
    """Yield the number of each step as it starts."""
    job = Job(model, optimizer, torch.arange(4), global_batch_size=4, micro_batch_size=2, state=state)
    for step in job.steps(total=3):
        yield step.number
        for batch in step.batches():
            step.backward(model(batch).sum())
        optimizer.step()
        after_update()


@pytest.mark.parametrize(
    ("entry", "extra", "message"),
    [
        (object(), {}, r"\['optimizer state'\]\[0\]\[0\]\['entry'\] is a object"),
        (torch.ones(2).to_sparse(), {}, "is a tensor of layout torch.sparse_coo"),
        (Scaled(torch.ones(2), object()), {}, r"\['entry'\] is a .*Scaled whose .* metadata"),
        (None, RoundingAverage(), r"state\['extra'\] changed when the state was saved and loaded back"),
        (None, MisspelledKey(), r"state\['extra'\].load_state_dict\(\) rejected .* KeyError: 'valeu'"),
    ],
    ids=["object", "sparse", "opaque subclass", "lossy load", "failing load"],
)
def test_state_that_cannot_be_restored_is_reported_in_step_1(entry, extra, message):
    model = nn.Embedding(4, 2)
    started_steps = []
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises((CheckpointError, TypeError), match=message):
        started_steps.extend(
            run_job(
                model, optimizer, lambda: optimizer.state[model.weight].update(entry=entry), {"extra": extra}
            )
        )
    assert started_steps == [1]


def test_round_trip_keeps_objects_that_load_state_dict_replaces():
    class Tracker:
        def state_dict(self):
            return {"entries": self.history}

        def load_state_dict(self, state):
            self.history = state["entries"]

    tracker = Tracker()
    history = tracker.history = [torch.ones(2)]
    tensor = history[0]
    verify_round_trip(TrainingState(nn.Linear(1, 1), [], as_stateful({"tracker": tracker})))
    assert tracker.history is history and history[0] is tensor


def test_lazy_module_is_restored_but_not_trained_or_saved(tmp_path):
    source, target = (nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d()) for _ in range(2))
    with pytest.raises(ValueError, match=r"0\.weight is lazy .* Run one forward pass first"):
        next(run_job(target, torch.optim.SGD(target.parameters())))
    with pytest.raises(TypeError, match=r"0\.weight is lazy"):
        save_checkpoint(tmp_path, target)
    source(torch.randn(3, 4))
    save_checkpoint(tmp_path, source)
    restore_checkpoint(tmp_path, target)
    assert_equal(target.state_dict(), source.state_dict())


class FusedLinear(nn.Linear):
    """A layer whose `state_dict` splits the weight, renames the bias, and adds a count that is no buffer."""

    def __init__(self):
        super().__init__(4, 6)
        self.count = 0
        self.register_state_dict_post_hook(FusedLinear.split_weight)
        self.register_load_state_dict_pre_hook(FusedLinear.join_weight)

    def split_weight(self, state, prefix, _):
        state[f"{prefix}gate"], state[f"{prefix}up"] = state.pop(f"{prefix}weight").t().chunk(2, dim=1)
        state[f"{prefix}offset"] = state.pop(f"{prefix}bias")
        state[f"{prefix}count"] = torch.tensor(self.count)

    def join_weight(self, state, prefix, *_):
        state[f"{prefix}weight"] = torch.cat([state.pop(f"{prefix}gate"), state.pop(f"{prefix}up")], 1).t()
        state[f"{prefix}bias"] = state.pop(f"{prefix}offset")
        self.count = int(state.pop(f"{prefix}count"))


def test_exports_and_restores_follow_the_models_state_dict_hooks(tmp_path):
    source, target = (nn.Sequential(FusedLinear(), nn.BatchNorm1d(6)) for _ in range(2))
    source[0].count = 7
    verify_round_trip(TrainingState(source, [], {}))
    save_checkpoint(tmp_path / "checkpoints", torch.compile(source))
    export_checkpoint(CheckpointReader(tmp_path / "checkpoints"), tmp_path / "weights.safetensors")
    assert_equal(safetensors.torch.load_file(tmp_path / "weights.safetensors"), dict(source.state_dict()))
    loaded = {"model": {key: torch.zeros_like(value) for key, value in source.state_dict().items()}}
    dcp.load(loaded, storage_reader=CheckpointReader(tmp_path / "checkpoints"))
    assert_equal(loaded["model"], dict(source.state_dict()))
    restore_checkpoint(tmp_path / "checkpoints", target)
    assert_equal(target.state_dict(), source.state_dict())


@pytest.mark.parametrize(
    ("location", "instruction"),
    [
        ("stock", r"dcp\.load\(.*stock/step-1000"),
        ("stock/step-900", r"dcp\.load\(.*stock/step-900"),
        ("weights", r"load_file\(.*model\.safetensors"),
        ("weights/model.safetensors", r"load_file\(.*model\.safetensors"),
    ],
)
def test_foreign_checkpoint_error_has_load_instructions(tmp_path, location, instruction):
    model = nn.Linear(1, 1)
    for step in (900, 1000):
        dcp.save({"model": model.state_dict()}, checkpoint_id=tmp_path / f"stock/step-{step}")
    (tmp_path / "weights").mkdir()
    safetensors.torch.save_file(model.state_dict(), tmp_path / "weights/model.safetensors")
    with pytest.raises(CheckpointError, match=instruction):
        Checkpointer(tmp_path / location, model).restore()
