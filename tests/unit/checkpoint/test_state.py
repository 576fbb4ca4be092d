"""Capturing and restoring state, without pickle."""

import random
from collections import Counter, OrderedDict, deque

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.optim import lr_scheduler

from everstep.checkpoint.serialization import UnsupportedValue, digest_value, pack, unpack
from everstep.checkpoint.state import TrainingState
from everstep.checkpoint.tensor_utils import view_bytes
from everstep.recovery.replica.state_transfer import capture_state

scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
keys = st.integers() | st.text() | st.tuples(st.integers(), st.text())
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(keys, inner),
    max_leaves=12,
)


@given(values)
def test_plain_values_round_trip(value):
    assert repr(unpack(pack(value))) == repr(value)


@pytest.mark.parametrize(
    "value",
    [
        ["tensor", "torch.float32", [1]],
        Counter({30: 2}),
        OrderedDict(b=1, a=2),
        deque([1.5], maxlen=3),
        {1, 2},
        np.float32(0.1),
        np.arange(6).reshape(2, 3).T,
        np.random.default_rng(0).bit_generator.state,
        random.Random(0).getstate(),
        torch.bfloat16,
        torch.tensor(2.5, dtype=torch.bfloat16),
        torch.empty(0, 3),
        torch.arange(10)[::3],
        torch.ones(1).expand(2, 2),
        {"b": torch.tensor([True]), "a": torch.zeros(2)},
    ],
    ids=lambda value: type(value).__name__,
)
def test_typical_state_dict_values_round_trip(value):
    assert repr(unpack(pack(value))) == repr(value)


def test_digest_ignores_only_key_order():
    assert digest_value({"a": torch.ones(2), "b": 1}) == digest_value({"b": 1, "a": torch.ones(2)})
    variants = [
        torch.zeros(2),
        -torch.zeros(2),
        torch.zeros(1, 2),
        torch.zeros(2).int(),
        [0.0, 0.0],
        (0.0, 0.0),
    ]
    assert len({digest_value(variant) for variant in variants}) == len(variants)


def test_cyclic_value_is_rejected():
    cyclic = []
    cyclic.append(cyclic)
    with pytest.raises(UnsupportedValue, match="nested more than 64"):
        pack(cyclic)


def copy_state(source, target):
    parts = capture_state(source)

    def fill(targets):
        for path, value in (entry for part in parts for entry in part.tensors.items()):
            view_bytes(targets[path]).copy_(view_bytes(value))

    target.restore([part.tree_spec for part in parts], fill)


def create_training(create_optimizer, create_scheduler):
    model = nn.Sequential(nn.Conv2d(3, 4, 2), nn.BatchNorm2d(4)).to(memory_format=torch.channels_last)
    optimizer = create_optimizer(model.parameters())
    scheduler = create_scheduler(optimizer)
    group = optimizer.param_groups[0]

    def run_step():
        assert group is optimizer.param_groups[0]
        optimizer.zero_grad()
        model(torch.linspace(0, 1, 54).view(2, 3, 3, 3)).sin().mean().backward()
        optimizer.step()
        scheduler.step()

    return TrainingState(model, [optimizer], {"scheduler": scheduler}), run_step


@pytest.mark.parametrize("has_warmed_up", [False, True])
@pytest.mark.parametrize(
    ("create_optimizer", "create_scheduler"),
    [
        (
            lambda parameters: torch.optim.AdamW(parameters, fused=True),
            lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=20),
        ),
        (
            lambda parameters: torch.optim.SGD(parameters, momentum=0.9),
            lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [2, 4]),
        ),
        (
            torch.optim.Adafactor,
            lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step)),
        ),
        (
            torch.optim.NAdam,
            lambda optimizer: lr_scheduler.SequentialLR(
                optimizer,
                [lr_scheduler.LinearLR(optimizer), lr_scheduler.CosineAnnealingLR(optimizer, 9)],
                [4],
            ),
        ),
    ],
)
def test_restored_replica_trains_identically_to_its_source(create_optimizer, create_scheduler, has_warmed_up):
    (source, step_source), (target, step_target) = (
        create_training(create_optimizer, create_scheduler) for _ in range(2)
    )
    for _ in range(3):
        step_source()
    if has_warmed_up:
        step_target()
    assert source.compute_digest() != target.compute_digest()
    copy_state(source, target)
    for _ in range(3):
        assert (source.compute_digest(), source.compute_digests()) == (
            target.compute_digest(),
            target.compute_digests(),
        )
        step_source()
        step_target()


def test_fp32_optimizer_state_of_bf16_weights_is_not_rounded():
    models = [nn.Linear(1, 1, dtype=torch.bfloat16) for _ in range(2)]
    optimizers = [torch.optim.SGD(model.parameters()) for model in models]
    optimizers[0].state[models[0].weight]["master"] = torch.tensor([[1.0001]])
    copy_state(
        *(TrainingState(model, [optimizer], {}) for model, optimizer in zip(models, optimizers, strict=True))
    )
    assert torch.equal(optimizers[1].state[models[1].weight]["master"], torch.tensor([[1.0001]]))
