"""One training with the kinds of weights, optimizers and references that a restore must keep working.

As a script it trains under a Job up to the step in its argument. `train_plain` is the reference.
"""

import os
import sys
from pathlib import Path

import torch
from quorums import wait_for_replicas
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

from everstep.trainer import Job

GLOBAL_BATCH_SIZE, MICRO_BATCH_SIZE = 8, 4
SAMPLES = torch.randn(80, 8, generator=torch.Generator().manual_seed(1))


class OptimizerContainer(torch.optim.Optimizer):
    """Like torchtitan's: its state_dict is flat, and creates missing state by taking a step."""

    def __init__(self, parts):
        self.parts, self.optimizers = parts, [torch.optim.AdamW(p.parameters(), lr=0.01) for p in parts]
        super().__init__([parameter for part in parts for parameter in part.parameters()], {})

    def step(self):
        for optimizer in self.optimizers:
            optimizer.step()

    def state_dict(self):
        return {
            f"{index}/{key}": value
            for index, pair in enumerate(zip(self.parts, self.optimizers, strict=True))
            for key, value in get_optimizer_state_dict(*pair, options=self._get_options()).items()
        }

    def load_state_dict(self, state_dict):
        for index, pair in enumerate(zip(self.parts, self.optimizers, strict=True)):
            own = {key[2:]: value for key, value in state_dict.items() if key.startswith(f"{index}/")}
            set_optimizer_state_dict(*pair, own, options=self._get_options())

    def _get_options(self):
        return StateDictOptions(flatten_optimizer_state_dict=True)


class MasterWeightSGD(torch.optim.Optimizer):
    """It keeps fp32 copies of bf16 weights, and an integer and a string, none of which may be cast."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                state = self.state[parameter]
                if not state:
                    state.update(master=parameter.float(), count=torch.tensor(1000), format="fp32")
                state["count"] += 1
                parameter.copy_(state["master"].sub_(group["lr"] * parameter.grad.float()))


def build_quantized_parts():
    """Layers and optimizers from bitsandbytes, torchao and Accelerate."""
    import bitsandbytes
    import torchao.optim
    from accelerate import Accelerator
    from torchao.prototype.quantized_training import int8_weight_only_quantized_training

    torch.compiler.set_stance("force_eager")
    layers = [nn.Linear(8, 512), nn.Linear(512, 8), nn.Linear(8, 8)]  # 4096 weights get 8-bit state
    torchao.quantize_(layers[2], int8_weight_only_quantized_training())
    return layers, [
        bitsandbytes.optim.AdamW8bit(layers[0].parameters(), lr=1e-3),
        torchao.optim.AdamW8bit(layers[1].parameters(), lr=1e-3),
        Accelerator(cpu=True).prepare(
            torch.optim.AdamW(layers[2].parameters(), weight_decay=0, foreach=False)
        ),
    ]


def add_fp32_weight(module, state_dict, prefix, _):
    state_dict[f"{prefix}fp32_weight"] = module.weight.detach().float()


class Training:
    def __init__(self):
        torch.manual_seed(0)
        layers, self.optimizers = build_quantized_parts()
        contained, self.head = [nn.Linear(8, 8), nn.Linear(8, 8)], nn.Linear(8, 1, dtype=torch.bfloat16)
        self.body = nn.Sequential(*layers, nn.Tanh(), *contained)
        self.model = nn.ModuleList([self.body, self.head])
        self.model.register_buffer("scale", torch.ones(()))
        self.head.register_state_dict_post_hook(add_fp32_weight)
        self.lr = torch.tensor(0.05)
        self.optimizers += [OptimizerContainer(contained), MasterWeightSGD(self.head.parameters(), self.lr)]
        self.head_state = self.optimizers[-1].state[self.head.weight]
        self.history, self.total, self.constant = [], torch.zeros(()), torch.ones(())
        self.values = {"log": {"history": self.history, "total": self.total}, "decayed": self.constant}

    def compute_loss(self, batch):
        output = self.head(self.body(batch).bfloat16()).float() * self.model.scale
        return (output - batch.sum(1, keepdim=True).sin()).square().mean()

    def update(self, step_number):
        torch.manual_seed(step_number)  # for the stochastic rounding of the int8 weight
        for optimizer in self.optimizers:
            optimizer.step()
        self.lr.mul_(0.9)
        self.history.append(self.head_state["count"].item())
        self.total += self.head_state["master"].sum()
        self.values["decayed"] = 0.5 * self.values["decayed"]
        self.model.scale.copy_(
            self.constant + 0.01 * (len(self.history) + self.total + self.values["decayed"])
        )

    def collect_tensors(self):
        def expand(value):
            if hasattr(value, "__tensor_flatten__"):
                return {name: getattr(value, name) for name in value.__tensor_flatten__()[0]}
            return list(value.encode()) if isinstance(value, str) else value

        optimizers = [inner for outer in self.optimizers for inner in getattr(outer, "optimizers", [outer])]
        states = [entry for optimizer in optimizers for entry in optimizer.state.values()]
        return {
            "model": {key: expand(value) for key, value in self.model.state_dict().items()},
            "optimizers": [{key: expand(value) for key, value in entry.items()} for entry in states],
            "references": [self.lr, self.history, self.total, self.constant],
        }


def train_plain(total, output_path):
    training = Training()
    for step_number, samples in enumerate(SAMPLES.split(GLOBAL_BATCH_SIZE)[:total], 1):
        training.model.zero_grad()
        for batch in samples.split(MICRO_BATCH_SIZE):
            (training.compute_loss(batch) / 2).backward()
        training.update(step_number)
    torch.save(training.collect_tensors(), output_path)


def train_with_job(total, rejoin_step=None):
    training = Training()
    sizes = {"global_batch_size": GLOBAL_BATCH_SIZE, "micro_batch_size": MICRO_BATCH_SIZE}
    state = {"values": training.values}
    job = Job(training.model, training.optimizers, SAMPLES, shuffle=False, state=state, **sizes)
    for step in job.steps(total=total):
        for batch in step.batches():
            step.backward(training.compute_loss(batch))
        training.update(step.number)
        if step.number == rejoin_step:
            wait_for_replicas(job, 2)
    if job.is_leader:
        torch.save(training.collect_tensors(), Path(os.environ.get("EVERSTEP_RUN_DIR", "."), "final.pt"))


if __name__ == "__main__":
    if sys.argv[1] == "reference":  # both in one process, because the imports take most of the time
        train_plain(int(sys.argv[2]), "plain.pt")
        train_with_job(int(sys.argv[2]))
    else:
        train_with_job(*map(int, sys.argv[1:]))
