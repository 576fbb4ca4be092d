"""The private PyTorch APIs that everstep uses, each with a test in tests/unit/checkpoint.

PyTorch may change any of them in a release. All exist in torch 2.11 to 2.16. The module avoids wrapper
functions where a name is called for every tensor in every step.
"""

import sys
from collections.abc import Callable, Iterable
from datetime import timedelta
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor
from torch.nn.modules.batchnorm import _NormBase as NormBase
from torch.nn.utils.parametrizations import _SpectralNorm as SpectralNorm
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

__all__ = ["AsyncCollectiveTensor", "NormBase", "SpectralNorm", "tree_leaves", "tree_map", "tree_map_only"]

# Tensors.
clone_copy_on_write = torch._lazy_clone
is_copy_on_write = torch._C._is_cow_tensor
foreach_copy = torch._foreach_copy_
construct_storage = torch._C._construct_storage_from_data_pointer
make_wrapper_subclass = Tensor._make_wrapper_subclass
disabled_torch_function = torch._C._disabled_torch_function_impl
get_graph_task_id = torch._C._current_graph_task_id
get_version_counter: Callable[[Tensor], int] = attrgetter("_version")
get_storage_id: Callable[[torch.UntypedStorage], int] = attrgetter("_cdata")
get_local_tensor: Callable[[Tensor], Tensor] = attrgetter("_local_tensor")  # of a DTensor, with no new view

# Modules. Unlike `named_buffers()`, these dicts are writable, and include entries that are `None`.
get_own_buffers: Callable[[nn.Module], dict[str, Tensor | None]] = attrgetter("_buffers")
get_own_parameters: Callable[[nn.Module], dict[str, nn.Parameter | None]] = attrgetter("_parameters")
get_non_persistent_names: Callable[[nn.Module], set[str]] = attrgetter("_non_persistent_buffers_set")

# Attributes under which activation checkpointing and `torch.compile` hold the module that they wrap.
COMPILED_MODULE_ATTRIBUTE = "_orig_mod"
WRAPPED_MODULE_ATTRIBUTES = ("_checkpoint_wrapped_module", COMPILED_MODULE_ATTRIBUTE)
FORWARD_HOOK_ATTRIBUTES = ("_forward_hooks", "_forward_pre_hooks")


def get_shard_offsets(tensor: DTensor) -> list[int]:
    """Return the index of the local shard's first element in the global tensor."""
    return list(tensor.__create_chunk_list__()[0].offsets)


def get_save_hooks(module: nn.Module) -> list[Any]:
    return [*module._state_dict_hooks.values(), *module._state_dict_pre_hooks.values()]


def get_load_hooks(module: nn.Module) -> list[Any]:
    return [*module._load_state_dict_pre_hooks.values(), *module._load_state_dict_post_hooks.values()]


def supports_hooks(optimizer: Optimizer) -> bool:
    """Return False for a wrapper that skips `Optimizer.__init__`, which creates the dicts of hooks."""
    return {"_optimizer_step_pre_hooks", "_optimizer_load_state_dict_pre_hooks"} <= vars(optimizer).keys()


def get_fsdp_groups(module: Any) -> Iterable[Any]:
    """Return the `FSDPParamGroup`s of an `FSDPModule`. Before torch 2.12, it has at most one."""
    state = module._get_fsdp_state()
    return getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group])


def get_unsharded_gradients(fsdp_group: Any) -> list[Tensor]:
    """Return the gradients that FSDP2 has not reduced. It creates `_unsharded_param` in the first forward."""
    parameters = (getattr(parameter, "_unsharded_param", None) for parameter in fsdp_group.fsdp_params)
    return [
        parameter.grad for parameter in parameters if parameter is not None and parameter.grad is not None
    ]


def get_pipeline_stage_types() -> tuple[type, ...]:
    """Return the base class of pipeline stages if its module, which is slow to import, has been imported."""
    stages = sys.modules.get("torch.distributed.pipelining.stage")
    return (stages._PipelineStageBase,) if stages else ()


def set_backend_timeout(options: Any, timeout: timedelta) -> None:
    """Set the timeout of a c10d backend's `Options`."""
    options._timeout = timeout
