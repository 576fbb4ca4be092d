"""A process has its launcher's context, or none at all."""

import pytest

from everstep.recovery.errors import InputError
from everstep.recovery.worker_context import get_worker_context


def test_a_program_that_a_rank_started_cannot_train_as_a_standalone_job(monkeypatch):
    assert get_worker_context().assignment is None
    monkeypatch.setenv("EVERSTEP_WORKER", "1")
    with pytest.raises(InputError, match="a new program that the script started"):
        get_worker_context()
