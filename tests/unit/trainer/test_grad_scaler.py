"""A `Job` rejects loss scaling, which it does not support."""

import pytest
import torch
from small_job import make_job

from everstep.trainer import InputError


def test_an_enabled_grad_scaler_is_rejected():
    scaler = torch.amp.GradScaler("cpu", enabled=False)
    make_job()[2].steps(total=1)
    scaler = torch.amp.GradScaler("cpu")
    with pytest.raises(InputError, match=r"GradScaler is not supported.*bfloat16"):
        make_job()[2].steps(total=1)
    del scaler
