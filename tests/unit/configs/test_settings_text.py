"""The user's text is not interpolated, and YAML aliases cannot expand without bound."""

import json
import re

import pytest

from everstep.configs.loader import load_plan, load_settings, to_yaml
from everstep.launch.run_state.resume_plan import get_checkpoint_location
from everstep.recovery.errors import InputError


def create_nested_aliases(depth):
    levels = [f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]" for n in range(depth)]
    return "{" + ", ".join(["a0: &a0 [x]", *levels]) + "}"


def test_nested_aliases_are_rejected(tmp_path):
    (config_file := tmp_path / "config.yaml").write_text(create_nested_aliases(4))
    with pytest.raises(InputError, match="aliases expand to more than"):
        load_settings([], config_file)
    with pytest.raises(InputError, match="aliases expand to more than"):
        load_plan([f"trials={create_nested_aliases(4)}"])
    config_file.write_text("a: &a [*a]")
    with pytest.raises(InputError, match="recursive"):
        load_settings([], config_file)


def test_ordinary_aliases_work(tmp_path):
    (config_file := tmp_path / "config.yaml").write_text("replicas: &count 3\nlanes: *count")
    assert load_settings([], config_file).lanes == 3


@pytest.mark.parametrize("path", ["${oc.env:HOME}/a", "a/${replicas}"])
def test_a_path_is_not_interpolated(tmp_path, path):
    (config_file := tmp_path / "config.yaml").write_text(json.dumps({"checkpoint": {"dir": path}}))
    settings = load_settings([f"run_dir={path}", f"resume_from='{path}'"], config_file)
    assert (settings.run_dir, settings.resume_from, settings.checkpoint.dir) == (path, path, path)
    config_file.write_text(to_yaml(settings))
    assert load_settings([], config_file) == settings
    assert get_checkpoint_location(str(tmp_path)).endswith(path)


@pytest.mark.parametrize("path", ["a${", "a\\${b}", "a\\\\${b}", "\\${now:%Y}"])
def test_a_path_on_the_command_line_has_no_escapes(path):
    assert load_settings([f"run_dir={path}"]).run_dir == path


def test_the_timestamp_in_the_default_run_dir_can_be_reused(tmp_path):
    (config_file := tmp_path / "config.yaml").write_text("run_dir: a/${now:%Y}")
    for settings in (load_settings([], config_file), load_settings(["run_dir=a/${now:%Y}"])):
        assert re.fullmatch(r"a/\d{4}", settings.run_dir)
