"""Checks that the launcher, `Job` and the demo make without starting a process."""

import multiprocessing
from types import SimpleNamespace

import pytest
from rich.console import Console

from everstep.configs.loader import load_settings
from everstep.launch import launcher
from everstep.launch.commands.demo import compare_runs
from everstep.launch.output.terminal import Terminal
from everstep.launch.run_state.summary import Summary
from everstep.recovery.errors import InputError
from everstep.trainer import Job


def test_the_demo_fails_if_the_digests_differ_or_a_kill_is_missing():
    clean = Summary(loss=1.0, digest="a")
    assert compare_runs(clean, Summary(loss=1.0, digest="a", ejections=5), 5, Console()) == 0
    assert compare_runs(clean, Summary(loss=1.0, digest="b", ejections=5), 5, Console()) == 1
    assert compare_runs(clean, Summary(loss=1.0, digest="a", ejections=0), 5, Console()) == 1


def test_a_worker_that_imports_the_script_again_makes_no_job(monkeypatch):
    monkeypatch.setattr(multiprocessing.current_process(), "_inheriting", True, raising=False)
    with pytest.raises(InputError, match="__main__"):
        Job(None, None, None, global_batch_size=1, micro_batch_size=1)


@pytest.mark.parametrize(
    ("system", "machine", "expected"),
    [("darwin", "arm64", "needs Linux"), ("linux", "riscv64", "is riscv64")],
)
def test_an_unsupported_platform_is_rejected_before_any_write(tmp_path, system, machine, expected):
    settings = load_settings([f"run_dir={tmp_path / 'run'}"])
    with pytest.MonkeyPatch.context() as patches, pytest.raises(InputError, match=expected):
        patches.setattr(launcher, "sys", SimpleNamespace(platform=system))
        patches.setattr(launcher.platform, "machine", lambda: machine)
        launcher.launch_job(settings, Terminal())
    assert not list(tmp_path.iterdir())
