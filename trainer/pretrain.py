"""The built-in trainer: next-token prediction, written against the public `Job` API like any script."""

import math
import sys
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import torch
import torch.distributed as dist
from hydra.errors import InstantiationException
from hydra.utils import instantiate
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Subset

from everstep.configs.schema import LLAMA, TrainerSettings, TrainSettings
from everstep.trainer import InputError, Job, bind_device


def instantiate_target(name: str, node: dict[str, Any], *arguments: Any) -> Any:
    """Call the `_target_` of the config section `name`, reporting a bad config as `InputError`."""
    try:
        return instantiate(node, _partial_=True, _convert_="all")(*arguments)
    except InputError:
        raise
    except (InstantiationException, TypeError, ValueError) as error:
        raise InputError(f"can't build {name}._target_={node['_target_']}: {error}") from error


def build_model(
    node: dict[str, Any], vocab_size: int, train: TrainSettings, rank_count: int, device: torch.device
) -> nn.Module:
    if "vocab_size" in node:
        node = {**node, "vocab_size": node["vocab_size"] or vocab_size}
        if node["vocab_size"] < vocab_size:
            raise InputError(f"model.vocab_size={node['vocab_size']} is less than the data's {vocab_size}")
    is_llama = node["_target_"] == LLAMA
    torch.manual_seed(train.seed)
    # On the meta device, a rank never holds more than its own shard.
    with torch.device("meta" if is_llama else "cpu"):
        model = instantiate_target("model", node)
    if rank_count > 1:
        mesh = init_device_mesh(device.type, (rank_count,))
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32) if train.bf16 else MixedPrecisionPolicy()
        for module in (*getattr(model, "layers", ()), model):
            fully_shard(module, mesh=mesh, mp_policy=policy)
    if is_llama:
        model.to_empty(device=device).initialize(train.seed)
    elif rank_count == 1:
        model.to(device)
    return model  # type: ignore[no-any-return]


def compute_learning_rate_factor(train: TrainSettings, completed_steps: int) -> float:
    """Return the learning rate's multiplier: a linear warm-up, then cosine decay to `final_lr_factor`."""
    if completed_steps < train.warmup_steps:
        return (completed_steps + 1) / train.warmup_steps
    progress = (completed_steps - train.warmup_steps) / max(1, train.steps - 1 - train.warmup_steps)
    return train.final_lr_factor + (1 - train.final_lr_factor) * (1 + math.cos(math.pi * progress)) / 2


def compute_next_token_loss(model: nn.Module, windows: Tensor, train: TrainSettings) -> Tensor:
    windows = windows.to(next(model.parameters()).device, non_blocking=True)
    with torch.autocast(windows.device.type, torch.bfloat16, enabled=train.bf16):
        output = model(windows[:, :-1])
    logits = getattr(output, "logits", output)
    return cross_entropy(logits.flatten(0, 1).float(), windows[:, 1:].flatten())


@torch.no_grad()
def evaluate(model: nn.Module, held_out: Any, train: TrainSettings) -> float:
    """Return the mean loss over evenly spaced held-out samples. Every rank computes all of them."""
    model.eval()
    sample_count = min(train.eval_samples, len(held_out))
    samples = Subset(held_out, [len(held_out) * index // sample_count for index in range(sample_count)])
    batches = DataLoader(samples, batch_size=train.micro_batch_size)
    losses = (compute_next_token_loss(model, windows, train).item() * len(windows) for windows in batches)
    return sum(losses) / sample_count


def main(settings: TrainerSettings) -> None:
    train = settings.train
    sys.path[0] = str(Path.cwd())  # so that a `_target_` can name a module in the working directory
    device = bind_device()
    if settings.ranks > 1:
        dist.init_process_group(
            dist.get_default_backend_for_device(device),
            timeout=timedelta(seconds=settings.timeout_s),
            device_id=device if device.type == "cuda" else None,
        )
    data = instantiate_target("data", settings.data)
    model = build_model(settings.model, data.vocab_size, train, settings.ranks, device)
    optimizer = instantiate_target("optimizer", settings.optimizer, model.parameters())
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda completed_steps: compute_learning_rate_factor(train, completed_steps)
    )
    job = Job(
        model,
        optimizer,
        data.train,
        global_batch_size=train.global_batch_size,
        micro_batch_size=train.micro_batch_size,
        seed=train.seed,
        num_workers=train.num_workers,
        state={"scheduler": scheduler},
    )
    for step in job.steps(total=train.steps):
        for windows in step.batches():
            step.backward(compute_next_token_loss(model, windows, train), weight=windows[:, 1:].numel())
        step.record("grad_norm", nn.utils.clip_grad_norm_(model.parameters(), train.clip_norm))
        step.record("lr", scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()
        if len(data.held_out) and (step.number % train.eval_every == 0 or step.number == train.steps):
            step.record("held_out_loss", job.once(partial(evaluate, model, data.held_out, train)))


if __name__ == "__main__":
    main(msgspec.json.decode(Path(sys.argv[1]).read_bytes(), type=TrainerSettings))
