"""The training that is checkpointed, and the log by which its saves are timed."""

import json
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn
from workload import DEVICE_TIME_S, MICRO_BATCH_SIZE

WARM_UP_SAVES = 3  # they allocate the staging memory
TIMED_SAVES = 4


@dataclass(frozen=True)
class Shape:
    width: int
    layers: int
    period: int  # steps from one save to the next. A save is over within the first half.


SHAPES = {
    "100MB-few": Shape(width=1024, layers=8, period=12),
    "100MB-many": Shape(width=91, layers=1000, period=12),
    "1GiB-few": Shape(width=3344, layers=8, period=6),
    "1GiB-many": Shape(width=299, layers=1000, period=6),
}


class Branches(nn.ModuleList):
    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        return torch.stack([layer(batch) for layer in self]).mean(0).tanh()


class Training:
    """One process's model, data and log. The command line gives the shape's name and a directory."""

    def __init__(self) -> None:
        self.shape, self.directory = SHAPES[sys.argv[1]], Path(sys.argv[2])
        torch.manual_seed(0)
        self.model = Branches(nn.Linear(self.shape.width, self.shape.width) for _ in range(self.shape.layers))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4, fused=True)
        self._log = (self.directory / "times.log").open("ab", buffering=0)

    def batch(self, step: int, index: int, data_rank: int = 0) -> torch.Tensor:
        generator = torch.Generator().manual_seed(step * 1000 + index)
        return torch.randn(MICRO_BATCH_SIZE, self.shape.width, generator=generator)

    def loss(self, model: nn.Module, batch: torch.Tensor) -> torch.Tensor:
        time.sleep(DEVICE_TIME_S)
        return nn.functional.mse_loss(model(batch), batch)

    def log(self, kind: str, step: int, **fields: float) -> None:
        self._log.write(
            json.dumps({"kind": kind, "step": step, "time": time.time(), **fields}).encode() + b"\n"
        )
