"""How long the loader retries a failing load, in simulated time."""

import time

import pytest
import torch

from everstep.recovery.errors import InputError
from everstep.trainer import loader


@pytest.mark.parametrize(
    ("failing_step", "error", "expected_s"),
    [
        (2, KeyError("label"), loader.INITIAL_RETRY_TIMEOUT_S),
        (11, KeyError("label"), loader.RETRY_TIMEOUT_S),
        (11, InputError("a bad file"), 0),
    ],
)
def test_a_bad_sample_raises_after_the_retry_timeout(monkeypatch, failing_step, error, expected_s):
    def load_batch(step, index, data_rank):
        if step == failing_step:
            raise error
        return torch.zeros(1)

    sleeps = []
    monkeypatch.setattr(time, "sleep", sleeps.append)
    monkeypatch.setattr(time, "monotonic", lambda: sum(sleeps))
    micro_batches = loader.MicroBatches(load_batch, None, list, seed=0, data_rank=0)
    batch_loader = loader.Loader(micro_batches, 0, 20, 1800, pin_memory=False, repeat_first_loads=True)
    batch_loader.load((1, 0))
    with pytest.raises(type(error)):
        batch_loader.load((failing_step, 0))
    assert expected_s <= sum(sleeps) <= 1.1 * expected_s
