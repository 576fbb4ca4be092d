"""A small training loop, and functions that corrupt its checkpoints."""

from pathlib import Path

import torch
from torch import nn

from everstep.checkpoint import Checkpointer
from everstep.checkpoint.catalog import list_checkpoints
from everstep.checkpoint.state import TrainingState
from everstep.checkpoint.storage import Storage


class Training:
    def __init__(self, width=48, seed=0):
        torch.manual_seed(seed)
        layers = [nn.Linear(width, width), nn.BatchNorm1d(width), nn.Dropout(0.2), nn.Linear(width, width)]
        self.model = nn.Sequential(*layers)
        self.model[0].requires_grad_(False)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-3)
        self.scheduler = torch.optim.lr_scheduler.LinearLR(self.optimizer, total_iters=20)
        self.width = width

    def checkpointer(self, directory, **options):
        return Checkpointer(
            directory, self.model, self.optimizer, state={"scheduler": self.scheduler}, **options
        )

    def step(self):
        self.optimizer.zero_grad()
        self.model(torch.randn(8, self.width)).sin().mean().backward()
        self.optimizer.step()
        self.scheduler.step()

    def digest(self):
        return TrainingState(self.model, [self.optimizer], {"scheduler": self.scheduler}).compute_digest()

    def train_and_save(self, directory, steps, **options):
        """Train and save each of `steps`. Return the digests by step."""
        digests = {}
        with self.checkpointer(directory, **options) as checkpointer:
            for step in steps:
                self.step()
                checkpointer.save(step).result()
                digests[step] = self.digest()
        return digests


def restored(directory, step=None, width=48):
    """Restore into a new `Training`, and return the step and the digest."""
    training = Training(width, seed=1)
    with training.checkpointer(directory) as checkpointer:
        return checkpointer.restore(step), training.digest()


def saved_steps(directory):
    return sorted(name.step for name in list_checkpoints(Storage(directory)).published)


def directory_of(directory, step):
    return max(Path(directory).glob(f"step-{step:08d}.*"))


def flip(path, position=None):
    data = bytearray(path.read_bytes())
    data[len(data) // 3 if position is None else position % len(data)] ^= 0x10
    path.write_bytes(data)


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


DAMAGES = {
    "flipped": flip,
    "truncated": truncate,
    "emptied": lambda path: path.write_bytes(b""),
    "missing": Path.unlink,
}
