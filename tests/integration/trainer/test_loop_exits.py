"""Leaving the loop over `job.steps()` early gives an error that names the real cause."""

import pytest
from harness import SCRIPTS, mark_soak


@pytest.mark.parametrize(
    ("exit_kind", "message"),
    [("break", "left with `break`"), ("breakpoint", "entered pdb"), mark_soak("set_trace", "entered pdb")],
)
def test_the_error_names_how_the_loop_was_left(everstep, exit_kind, message):
    everstep.start(f"script={SCRIPTS / 'leave_loop.py'}", "replicas=1", "--", exit_kind).failed(2, message)
    assert not (everstep.directory / "after").exists()
