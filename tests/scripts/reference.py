"""The reference implementation of the loop: ordinary gradient accumulation in one plain PyTorch process.

It takes only the samples and the random seeds from everstep, so that both train on the same micro-batches.
"""

from collections import Counter

import torch
from torch.distributed.tensor import DTensor
from torch.utils.data import default_collate

from everstep.trainer.loader import MicroBatches
from everstep.trainer.sampling import SampleOrder, reseed


class ReferenceJob:
    """Has the interface of both `Job` and `Step`. Each forward sees what the previous one left."""

    is_leader = True

    def __init__(
        self,
        model,
        _,
        dataset,
        global_batch_size,
        micro_batch_size,
        seed=0,
        shuffle=True,
        collate_fn=None,
        **__,
    ):
        sizes = (global_batch_size, micro_batch_size, 1)
        order = SampleOrder(len(dataset), *sizes, seed, shuffle) if hasattr(dataset, "__len__") else None
        self._model, self._seed = model, seed
        self._micro_batch_count = global_batch_size // micro_batch_size
        self._micro_batches = MicroBatches(dataset, order, collate_fn or default_collate, seed, 0)

    def steps(self, total):
        for self.number in range(1, total + 1):
            self.metrics = {}
            yield self

    def batches(self):
        self._model.zero_grad()
        self._total_weight = self._total_loss = 0
        for index in range(self._micro_batch_count):
            batch = self._micro_batches[self.number, index]
            reseed(self._seed, "compute", self.number, index, 0)
            yield batch
        self.loss = float(self._total_loss / self._total_weight)
        for parameter in self._model.parameters():
            if parameter.grad is not None:
                parameter.grad /= self._total_weight

    def backward(self, loss, weight=1):
        (loss * weight).backward()
        self._total_weight += weight
        self._total_loss += loss.detach() * weight

    def once(self, function):
        result = function()
        self._model.train()
        return result

    def record(self, name, value):
        self.metrics[name] = float(value.detach() if torch.is_tensor(value) else value)


def collect_state(model, optimizers):
    """Return the weights, all buffers and the optimizers' state by name, unsharded and on the CPU."""
    parameters = dict(model.named_parameters())
    state = {f"weight {name}": parameter for name, parameter in parameters.items()}
    state |= {f"buffer {name}": buffer for name, buffer in model.named_buffers()}
    for optimizer in optimizers:
        for name, parameter in parameters.items():
            entries = optimizer.state.get(parameter, {}).items()
            state |= {f"optimizer {name} {key}": value for key, value in entries if torch.is_tensor(value)}
    return {
        name.replace("._checkpoint_wrapped_module", ""): (
            (value.full_tensor() if isinstance(value, DTensor) else value).detach().cpu().clone()
        )
        for name, value in state.items()
    }


def get_weights(state):
    """Return the weights in a result of `collect_state`, under the model's own names."""
    return {
        name.removeprefix("weight "): value for name, value in state.items() if name.startswith("weight ")
    }


def assert_trained_alike(actual, expected, initial, tolerance):
    """Compare each buffer, each kind of optimizer state, and how far all weights are from `initial`."""
    assert actual.keys() == expected.keys(), sorted(actual.keys() ^ expected.keys())
    errors, norms = Counter(), Counter()
    for name, value in expected.items():
        kind, *_, last_word = name.split()
        group = {"weight": "weights", "optimizer": last_word, "buffer": name}[kind]
        errors[group] += float((actual[name].double() - value).square().sum())
        norms[group] += float((value.double() - (initial[name] if kind == "weight" else 0)).square().sum())
    for group, error in errors.items():
        assert error <= tolerance**2 * norms[group], (group, error**0.5, norms[group] ** 0.5)


def assert_state_close(actual, expected, tolerance=1e-3):
    """Compare the results of `collect_state`. The error of each tensor is relative to its norm."""
    assert actual.keys() == expected.keys(), sorted(actual.keys() ^ expected.keys())
    for name, value in expected.items():
        assert (actual[name].shape, actual[name].dtype) == (value.shape, value.dtype), name
        error = (actual[name].double() - value.double()).norm()
        allowed = tolerance * value.double().norm() + 1e-6 if value.is_floating_point() else 0
        assert torch.equal(actual[name], value) or error <= allowed, (name, actual[name], value)
