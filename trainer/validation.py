"""Validates the arguments of `Job`, and rejects unsupported objects that the script has created."""

import gc
import multiprocessing
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.amp import GradScaler
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, IterableDataset

from everstep.checkpoint.optimizers import expand_optimizers, get_parameters
from everstep.checkpoint.serialization import UnsupportedValue, flatten
from everstep.checkpoint.state import TrainingState, as_stateful
from everstep.checkpoint.torch_internals import get_pipeline_stage_types
from everstep.recovery.errors import InputError

DEVICE_TYPES = ["cpu", "cuda"]
_PIPELINE_MESSAGE = "pipeline stages are not supported. Split the model with FSDP2 and tensor parallelism."


def validate_unregistered_objects(state: TrainingState) -> list[DistributedDataParallel]:
    """Check the objects that affect a step but are not passed to `Job`, and return the DDP wrappers.

    Raises:
        InputError: If there is a pipeline stage, an enabled `GradScaler` or an unregistered scheduler.
    """
    objects = _find_unregistered_objects()
    if _describe_unsupported_use(state, objects):
        # The object may be garbage that has not been collected yet, so collect and search again.
        objects.clear()
        gc.collect()
        objects = _find_unregistered_objects()
        if message := _describe_unsupported_use(state, objects):
            raise InputError(message)
    return [instance for instance in objects if isinstance(instance, DistributedDataParallel)]


def _find_unregistered_objects() -> list[Any]:
    """Return all DDP wrappers, gradient scalers, schedulers and pipeline stages in the process.

    This avoids `gc.get_objects`, because a reference to a tuple that another thread is still building makes
    that thread fail.
    """
    types: list[type] = [DistributedDataParallel, GradScaler, LRScheduler, *get_pipeline_stage_types()]
    for base in types:  # the list grows, so this also reaches indirect subclasses
        types += base.__subclasses__()
    return [instance for instance in gc.get_referrers(*types) if type(instance) in types]


def _describe_unsupported_use(state: TrainingState, objects: list[Any]) -> str | None:
    if any(isinstance(instance, get_pipeline_stage_types()) for instance in objects):
        return _PIPELINE_MESSAGE
    if any(instance.is_enabled() for instance in objects if isinstance(instance, GradScaler)):
        return (
            "GradScaler is not supported: it skips a step that overflows, which everstep treats as a "
            "fault. Use torch.autocast with dtype=torch.bfloat16, which needs no scaler."
        )
    optimizers = expand_optimizers(state.optimizers)
    schedulers = [vars(instance) for instance in objects if isinstance(instance, LRScheduler)]
    scheduler_count = sum(
        "last_epoch" in attributes and attributes.get("optimizer") in optimizers for attributes in schedulers
    )
    # Each scheduler's state has one `last_epoch`, even when it is nested in another registered object.
    tree_spec = flatten([extra.state_dict() for extra in state.extras.values()]).tree_spec
    if tree_spec.count(b'"last_epoch"') < scheduler_count:
        return (
            "the optimizer has a learning-rate scheduler that a rejoining replica could not recover. "
            'Pass it as Job(..., state={"scheduler": scheduler}).'
        )
    return None


def require_main_process() -> None:
    """Reject a `spawn` or `forkserver` worker, which imports the script again and would join as a rank."""
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        raise InputError(
            "a worker process of the script has reached Job(...) while it imported the script. "
            'Put the training code under `if __name__ == "__main__":`, or use the `fork` start method.'
        )


def require_int(name: str, value: Any, minimum: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < minimum:
        raise InputError(f"{name} must be an integer, {minimum} or more, but is {value!r}")
    return operator.index(value)


def get_dataset_size(dataset: Any) -> int | None:
    """Validate `dataset` and return its length, or `None` if it is a function."""
    if isinstance(dataset, DataLoader):
        raise InputError("pass the dataset itself, not a DataLoader: the Job makes the batches")
    if isinstance(dataset, IterableDataset) or not (callable(dataset) or _is_map_style(dataset)):
        type_name = "IterableDataset" if isinstance(dataset, IterableDataset) else type(dataset).__name__
        raise InputError(
            f"dataset must support random access, but its type is {type_name}. Pass a map-style dataset "
            "(__len__ and __getitem__) or a function (step, index, data_rank) -> batch."
        )
    if not _is_map_style(dataset):
        return None
    if len(dataset) == 0:
        raise InputError("the dataset is empty")
    return len(dataset)


def _is_map_style(dataset: Any) -> bool:
    return hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")


def create_training_state(model: Any, optimizer: Any, extras: Any) -> TrainingState:
    """Validate the `model`, `optimizer` and `state` arguments of `Job`, and combine them."""
    if type(model).__module__.startswith("torch.distributed.pipelining"):
        raise InputError(_PIPELINE_MESSAGE)
    if not isinstance(model, nn.Module):
        raise InputError(f"the model must be a torch.nn.Module, not a {type(model).__name__}")
    if any(isinstance(module, FullyShardedDataParallel) for module in model.modules()):
        raise InputError(
            "FullyShardedDataParallel is not supported. Use FSDP2: torch.distributed.fsdp.fully_shard."
        )
    optimizers = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
    if not optimizers or not all(isinstance(instance, Optimizer) for instance in optimizers):
        raise InputError("the optimizer must be a torch.optim.Optimizer, or a list of them")
    if not isinstance(extras, Mapping):
        raise InputError('state must be a dict, such as {"scheduler": scheduler}')
    try:
        state = TrainingState(model, optimizers, as_stateful(extras))
        state.require_initialized()
        state.compute_registered_digests()
    except UnsupportedValue as error:
        raise InputError(str(error)) from None
    optimized = {id(parameter) for instance in optimizers for parameter in get_parameters(instance)}
    if optimized.isdisjoint(id(parameter) for parameter in model.parameters()):
        raise InputError("the optimizer has none of the model's parameters. Make it after fully_shard().")
    for name, parameter in state.parameters.items():
        if parameter.is_complex():
            raise InputError(f"{name} is complex, and complex parameters are not supported")
    _require_one_device(state)
    if state.device.type == "cuda":
        torch.cuda.set_device(state.device)
        _require_deterministic_kernels()
    return state


def _require_one_device(state: TrainingState) -> None:
    for name, parameter in state.parameters.items():
        if parameter.device.type not in DEVICE_TYPES:
            raise InputError(f"{name} is on {parameter.device}, and everstep trains on the CPU or on CUDA")
        is_offloaded = (
            isinstance(parameter, DTensor) and parameter.device_mesh.device_type != parameter.device.type
        )
        if parameter.device != state.device or is_offloaded:
            raise InputError(
                f"{name} is on the CPU, but the model computes on a GPU. Offloading is not supported."
            )


def _require_deterministic_kernels() -> None:
    if torch.are_deterministic_algorithms_enabled() and torch.backends.cudnn.benchmark:
        raise InputError(
            "torch.backends.cudnn.benchmark lets each replica choose different kernels. "
            "Turn it off, or run with deterministic=false."
        )
