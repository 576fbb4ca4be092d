"""The built-in Llama model, its presets and its learning rate schedule."""

import pytest
import torch
from hydra.utils import instantiate

from everstep.configs.loader import load_settings
from everstep.configs.schema import TrainSettings
from everstep.trainer.pretrain import build_model, compute_learning_rate_factor


@pytest.mark.parametrize(("preset", "count"), [("8b", 8_030_261_248), ("70b", 70_553_706_496)])
def test_large_presets_have_llama_3s_size_and_build_on_meta(preset, count):
    with torch.device("meta"):
        model = instantiate(load_settings([f"model={preset}"]).model)
    assert sum(parameter.numel() for parameter in model.parameters()) == count
    assert model(torch.zeros(1, 8, dtype=torch.long, device="meta")).shape == (1, 8, 128256)


def test_the_model_is_causal_and_depends_on_positions():
    settings = load_settings(["model=tiny", "model.layers=1"])
    model = build_model(settings.model, 256, settings.train, 1, torch.device("cpu"))
    logits = model(torch.tensor([[1, 2, 3, 4], [1, 2, 3, 9], [2, 1, 3, 4]]))
    assert torch.equal(logits[0, :3], logits[1, :3])
    assert not torch.allclose(logits[0, 3], logits[2, 3], atol=1e-6)


def test_the_learning_rate_warms_up_and_decays():
    factors = [
        compute_learning_rate_factor(TrainSettings(steps=15, warmup_steps=4), done) for done in range(15)
    ]
    assert factors[:5] == [0.25, 0.5, 0.75, 1, 1]
    assert (factors[9], factors[14]) == pytest.approx((0.55, 0.1))
