"""Loading settings from presets, config files and overrides, and the errors for invalid ones."""

import pytest

from everstep.configs.loader import load_settings, to_yaml
from everstep.recovery.errors import InputError


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        (["train.stepz=5"], "Did you mean train.steps?"),
        (["steps=5"], "Did you mean train.steps?"),
        (["+train.stepz=5"], "unknown setting train.stepz"),
        (["+model.depth=5"], "unknown setting model.depth"),
        (["replicas=three"], "bad setting replicas: Expected `int`"),
        (["replicas=0"], "bad setting replicas: Expected `int` >= 1"),
        (["replicas=100000"], "<= 10000"),
        (["optimizer.lr=fast"], "bad setting optimizer.lr"),
        (["model=9b"], "8b"),
        (["train.py"], "script=train.py"),
        (["train=3"], "train"),
        (["chaos.faults=[{replica:7,step:1}]"], "no replica 7"),
        (["chaos.faults=[{replica:0,step:1,phase:lunch}]"], "lunch"),
        (["lanes=7"], "each of the 7 replicas"),
        (["chaos.faults=[{step:1}]"], "needs a replica"),
        (["chaos.faults=[{replica:0,step:1,phase:prune}]"], "takes no replica"),
        (["checkpoint.every=5"], "Did you mean checkpoint.every_steps?"),
        (["checkpoint.keep=0"], "bad setting checkpoint.keep"),
        (["resume_from=0"], "bad setting resume_from"),
        ([f"script={__file__}", "train.steps=5"], "built-in trainer"),
    ],
)
def test_error_names_the_invalid_setting(overrides, expected_message):
    with pytest.raises(InputError) as error:
        load_settings(overrides)
    assert expected_message in str(error.value)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("preset", ["model: 8b", "defaults:\n  - model: 8b\n  - _self_"])
def test_precedence_is_overrides_then_file_then_preset(tmp_path, encoding, preset):
    file = tmp_path / "my settings.yaml"
    text = f"{preset}\n\nreplicas: 3\nrun_dir: größe\noptimizer:\n  lr: 1e-5\ntrain:\n  steps: 7\n"
    file.write_text(text, encoding=encoding, newline="\r\n")
    settings = load_settings(["train.steps=9", "model.layers=2"], file)
    assert (settings.replicas, settings.run_dir, settings.train.steps) == (3, "größe", 9)
    assert (settings.model["dim"], settings.model["layers"], settings.optimizer["lr"]) == (4096, 2, 1e-5)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("replica: 3", "Did you mean replicas"),
        ("- 1", "name: value"),
        ("a: [", "can't read"),
        ("replicas: 1\nreplicas: 2", "duplicate"),
    ],
)
def test_error_describes_the_invalid_config_file(tmp_path, text, expected_message):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(InputError, match=expected_message):
        load_settings([], tmp_path / "a.yaml")


def test_the_saved_config_gives_the_same_settings(tmp_path):
    settings = load_settings(
        ["model=tiny", "optimizer._target_=torch.optim.SGD", "+optimizer.momentum=0.9", "data.path=1e3"]
    )
    assert settings.optimizer == {"_target_": "torch.optim.SGD", "momentum": 0.9}
    (tmp_path / "config.yaml").write_text(to_yaml(settings))
    assert load_settings([], tmp_path / "config.yaml") == settings


def test_a_file_may_have_dotted_names_and_emptied_sections(tmp_path):
    (tmp_path / "a.yaml").write_text("train.steps: 2\ntrain:\n  seed: 5\ndata:\n  # path: a.txt\n")
    settings = load_settings(["data.seq_len=9"], tmp_path / "a.yaml")
    assert (settings.train.steps, settings.train.seed, settings.data["seq_len"]) == (2, 5, 9)
