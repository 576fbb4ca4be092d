"""Which recurring errors end a run."""

from itertools import accumulate

import pytest
from hypothesis import given
from hypothesis import strategies as st

from everstep.recovery.assignment import Member
from everstep.recovery.controller import failure_policy
from everstep.recovery.protocol import Failure


def count_errors_until_end(steps, step_s=1.0):
    """Return how many errors at one line, each from a new process, end the run, or `None` if it goes on."""
    policy = failure_policy.FailurePolicy()
    for index, step in enumerate(steps):
        failure = Failure("raised", "an error", step=step, line="train.py:1")
        context = {"is_stopping": False, "is_after_loop": False, "max_step": step, "now": step * step_s}
        if policy.decide_on_failure(Member(0, index), failure, source=str(index), **context):
            return index + 1
    return None


@given(st.integers(1, 10**5), st.integers(0, 10**5), st.floats(0.001, 100))
def test_an_error_at_a_constant_interval_ends_the_run(first_step, interval, step_s):
    expected = 2 if interval < failure_policy.ERROR_EXPIRY_STEPS else failure_policy.PERIODIC_ERROR_COUNT
    assert count_errors_until_end([first_step + index * interval for index in range(20)], step_s) == expected


@given(st.lists(st.integers(failure_policy.ERROR_EXPIRY_STEPS, 10**5), min_size=2, max_size=3))
def test_three_separate_errors_do_not_end_the_run(intervals):
    assert count_errors_until_end(accumulate(intervals)) is None


@pytest.mark.parametrize(("step_s", "expected"), [(1.0, failure_policy.FREQUENT_ERROR_COUNT), (60.0, None)])
def test_irregular_errors_end_the_run_only_if_frequent(step_s, expected):
    assert count_errors_until_end(accumulate([20, 50] * 50), step_s) == expected
