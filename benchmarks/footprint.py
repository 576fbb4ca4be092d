"""The bytes of a delta, the shared memory of a job, and what grows over hundreds of saves."""

import subprocess
import tempfile
import time
from pathlib import Path

import systems
import torch
from report import Target, print_table, print_targets
from torch import nn

from everstep.checkpoint import Checkpointer
from everstep.goodput.events import read_events
from everstep.trainer.llama import Llama

MB = 1e6
TIMEOUT_S = 600


def count_bytes(directory: Path | str) -> int:
    return sum(file.stat().st_size for file in Path(directory).rglob("*") if file.is_file())


def read_saves(run_dir: Path) -> list[dict]:
    return [event for event in read_events(run_dir / "events.jsonl") if event["kind"] == "saved"]


def measure_dense_delta(directory: Path) -> Target:
    """The built-in trainer on its default model and text: step 310 against step 300 of a longer schedule."""
    script = ["train.steps=1000", "data.seq_len=32", "checkpoint.keep=99", f"run_dir={directory}"]
    # Steps 10 to 290 make the first chain, so step 300 begins the second.
    command = [*systems.COMMAND, "run", *script, "checkpoint.every_steps=10", "checkpoint.deltas=27"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as run:
        wait_for_saves(directory, 31)
        run.terminate()
    full, delta = read_saves(directory)[29:31]
    assert (full["step"], delta["step"], delta["base"]) == (300, 310, Path(full["location"]).name)
    return Target(
        "Delta of AdamW state versus the full save",
        *(count_bytes(e["location"]) / MB for e in (delta, full)),
        0.8,
        "MB",
    )


class Adapted(nn.Module):
    def __init__(self, frozen: nn.Linear, rank: int = 8) -> None:
        super().__init__()
        self.frozen = frozen
        self.down, self.up = (
            nn.Linear(frozen.in_features, rank, False),
            nn.Linear(rank, frozen.out_features, False),
        )
        nn.init.zeros_(self.up.weight)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.frozen(x) + self.up(self.down(x))


def measure_lora_delta(directory: Path) -> Target:
    torch.manual_seed(0)
    model = Llama(dim=512, layers=8, heads=8, kv_heads=4, ffn_dim=1536, vocab_size=256)
    model.initialize(0)
    for module in list(model.requires_grad_(False).layers.modules()):
        for name, child in list(module.named_children()):
            if isinstance(child, nn.Linear):
                setattr(module, name, Adapted(child))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=3e-4)
    tokens = torch.tensor(list(Path(__file__).read_bytes()[: 20 * 65])).view(20, 1, 65)
    states = []
    with Checkpointer(directory, model, optimizer) as checkpointer:
        checkpointer.save(0)  # the first two saves are full
        for step, window in enumerate(tokens, start=1):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(window[:, :-1])[0], window[0, 1:]).backward()
            optimizer.step()
            if step % 10 == 0:
                location = checkpointer.save(step).result()
                moments = [tensor for state in optimizer.state.values() for tensor in state.values()]
                states.append([tensor.detach().clone() for tensor in (*model.parameters(), *moments)])
    changed = sum(new.nbytes for old, new in zip(*states, strict=True) if not torch.equal(old, new))
    return Target(
        "Delta of a LoRA fine-tune versus what changed", count_bytes(location) / MB, changed / MB, 1.05, "MB"
    )


def wait_for_saves(run_dir: Path, count: int) -> None:
    deadline = time.monotonic() + TIMEOUT_S
    while len(read_saves(run_dir)) < count:
        assert time.monotonic() < deadline, f"{run_dir} has not saved {count} times"
        time.sleep(0.2)


def measure_growth(directory: Path, replicas: int) -> tuple[Target, list[str]]:
    def commands(*_: object) -> systems.Commands:
        settings = [f"replicas={replicas}", "lanes=3", "checkpoint.every_steps=1"]
        yield from systems.everstep("train_everstep.py", directory, settings, ["small", directory])

    directory.mkdir()
    with systems.System("", commands, is_peer=False).run("", directory):
        measurements = []
        for count in (30, 230, 430):
            wait_for_saves(directory / "run", count)
            samples = [
                time.sleep(0.1)
                or (*systems.measure_job_resources(directory / "run"), count_bytes(directory / "memory") / MB)
                for _ in range(9)
            ]
            measurements.append([sorted(values)[4] for values in zip(*samples, strict=True)])
    state_mb = read_saves(directory / "run")[0]["state_bytes"] / MB
    target = Target(
        f"Shared memory of {replicas} replicas versus the state", measurements[-1][2], state_mb, 4, "MB"
    )
    return target, [
        str(replicas),
        *(" → ".join(f"{value:.0f}" for value in values) for values in zip(*measurements, strict=True)),
    ]


def measure() -> None:
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        shared, growth = zip(
            *(measure_growth(directory / str(replicas), replicas) for replicas in (3, 6)), strict=True
        )
        print_targets(
            "Bytes",
            [measure_dense_delta(directory / "dense"), measure_lora_delta(directory / "lora"), *shared],
        )
    print_table(
        "At saves 30, 230 and 430", ["Replicas", "Anonymous MB", "Descriptors", "Shared MB"], list(growth)
    )
