"""The parallelism inside one replica: each rank's device, and which ranks average which gradients."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from everstep.checkpoint.serialization import digest_value
from everstep.checkpoint.state import TrainingState
from everstep.checkpoint.tensor_utils import get_plain_tensors, to_local
from everstep.checkpoint.torch_internals import get_fsdp_groups, get_unsharded_gradients
from everstep.recovery.errors import InputError, LoopError
from everstep.recovery.replica.rank_group import RankGroup


class DataParallel:
    """The ranks of a replica that get different samples.

    FSDP2 averages the gradients of its parameters over these ranks during the backward. This class averages
    the gradients of all other parameters, once in each step.
    """

    def __init__(self, mesh: DeviceMesh | None, ranks: RankGroup, state: TrainingState) -> None:
        self.own_rank = ranks.rank
        self.rank_count = ranks.size
        self._ranks = ranks
        self._state = state
        # Overrides `_groups` for a parameter that DDP covers. It is empty for one that each rank owns.
        self._groups_by_parameter_id: dict[int, tuple[Any, ...]] = {}
        self._groups: tuple[Any, ...]
        if mesh is None:
            self.size = ranks.size
            self.rank = ranks.rank
            self._data_ranks = set(range(ranks.size))
            self._groups = (dist.group.WORLD,)
            _reject_tensor_parallelism(state)
        else:
            self.size = mesh.size()
            self.rank = int(np.ravel_multi_index(tuple(mesh.get_coordinate() or ()), mesh.shape))
            self._data_ranks = set(mesh.mesh.flatten().tolist())
            self._groups = tuple(mesh.get_all_groups())

    def configure(self, wrappers: Iterable[DistributedDataParallel]) -> None:
        """Decide which ranks share each plain parameter. All ranks call it, when the loop starts."""
        self._disable_ddp_reduction(wrappers)
        if self.rank_count == 1:
            return
        parameters = self._state.parameters
        unwrapped = {
            name: parameter
            for name, parameter in parameters.items()
            if not isinstance(parameter, DTensor) and id(parameter) not in self._groups_by_parameter_id
        }
        different = _find_differences(unwrapped, self._ranks)
        # A plain parameter inside an FSDP2 module is one of its `ignored_params`.
        ignored = {id(parameter) for module in self._state.fsdp_modules for parameter in module.parameters()}
        ambiguous = [name for name in different if id(parameters[name]) not in ignored]
        self._groups_by_parameter_id |= {
            id(parameters[name]): () for name in different if name not in ambiguous
        }
        if not ambiguous:
            return
        # If the ranks have no random weight in common, the script has only left its initialization unseeded.
        is_unseeded = len(unwrapped) == len(parameters) and all(
            _is_constant(parameters[name]) for name in parameters.keys() - set(different)
        )
        if is_unseeded:
            ambiguous = _find_differences(self._state.get_buffers(), self._ranks)
            if not ambiguous:
                self._broadcast_from_rank0(parameters[name] for name in different)
                return
        raise InputError(
            f"{ambiguous[0].removeprefix('.')} differs between the ranks of a replica, and no wrapper says "
            "whether it should. If it should not, call torch.manual_seed with one seed on all ranks before "
            "you build the model. If each rank has its own, pass it in fully_shard(ignored_params=...), or "
            "have a DistributedDataParallel wrapper ignore it."
        )

    def _broadcast_from_rank0(self, parameters: Iterable[Tensor]) -> None:
        for parameter in parameters:
            for tensor in get_plain_tensors(parameter):
                value = to_local(tensor).contiguous().to(self._state.device)
                dist.broadcast(value, src=0)
                to_local(tensor).copy_(value)

    def _disable_ddp_reduction(self, wrappers: Iterable[DistributedDataParallel]) -> None:
        """Put each wrapper permanently in its `no_sync()` mode, and record its group for `average`."""
        trained = set(map(id, self._state.parameters.values()))
        ignored = []
        wrapper_rank_sets = []
        for wrapper in wrappers:
            if trained.isdisjoint(map(id, wrapper.parameters())):
                continue
            wrapper.require_backward_grad_sync = wrapper.require_forward_param_sync = False
            wrapper.static_graph = False  # otherwise its first backward would still reduce
            wrapper_rank_sets.append(set(dist.get_process_group_ranks(wrapper.process_group)))
            for name, parameter in wrapper.module.named_parameters():
                if name in wrapper.parameters_to_ignore:
                    ignored.append(parameter)
                elif not isinstance(parameter, DTensor):
                    self._groups_by_parameter_id[id(parameter)] = (wrapper.process_group,)
        for parameter in ignored:
            if not isinstance(parameter, DTensor):
                # Another wrapper may cover the parameter.
                self._groups_by_parameter_id.setdefault(id(parameter), ())
        if wrapper_rank_sets and not any(rank_set >= self._data_ranks for rank_set in wrapper_rank_sets):
            raise InputError(
                f"DistributedDataParallel averages over the ranks {sorted(wrapper_rank_sets[0])}, "
                f"but the ranks {sorted(self._data_ranks)} get different samples. "
                "Pass the wrapper's ranks as data_mesh."
            )

    def get_groups(self, parameter: Tensor) -> tuple[Any, ...] | None:
        """Return the groups to average a gradient over, or `None` if the backward has done that."""
        if id(parameter) in self._groups_by_parameter_id:
            return self._groups_by_parameter_id[id(parameter)]
        holder_ranks = {self.own_rank}
        if isinstance(parameter, DTensor):
            holder_ranks = set(parameter.device_mesh.mesh.flatten().tolist())
        if holder_ranks & self._data_ranks not in (self._data_ranks, {self.own_rank}):
            raise InputError("a parameter is sharded over only some of the ranks of data_mesh")
        return None if holder_ranks >= self._data_ranks else self._groups

    def require_one_dataset(self, sample_digests: Sequence[str | None]) -> None:
        """Raise `InputError` unless the data-parallel ranks have equal digests of the same samples."""
        if len({sample_digests[rank] for rank in self._data_ranks} - {None}) > 1:
            raise InputError(
                "the ranks have different datasets. Give every rank the entire dataset, with no "
                "DistributedSampler or slice by rank, and seed any shuffle. The Job distributes the samples."
            )

    def average(self, values: Tensor, groups: tuple[Any, ...]) -> None:
        for group in groups:
            dist.all_reduce(values, group=group)
        values.div_(math.prod(group.size() for group in groups))


def _reject_tensor_parallelism(state: TrainingState) -> None:
    for name, parameter in state.parameters.items():
        if not isinstance(parameter, DTensor) or parameter.device_mesh.size() == 1:
            continue
        if (
            not state.fsdp_modules
            or sum(not placement.is_replicate() for placement in parameter.placements) > 1
        ):
            raise InputError(
                f"{name} is tensor-parallel, so some ranks must get the same samples. "
                'Name the ranks that get different ones, as in Job(..., data_mesh=mesh["dp"]).'
            )


def require_one_model(ranks: RankGroup, state: TrainingState) -> None:
    """Raise `InputError` unless all ranks have parameters with the same names, shapes and dtypes."""
    local_shapes = {
        name: f"{tuple(parameter.shape)} {parameter.dtype}" for name, parameter in state.parameters.items()
    }
    if len(set(ranks.gather("the Job", digest_value(local_shapes), str))) > 1:
        shapes_by_rank = [
            set(shapes.items()) for shapes in ranks.gather("the Job", local_shapes, dict[str, str])
        ]
        name, _ = min(set.union(*shapes_by_rank) - set.intersection(*shapes_by_rank))
        raise InputError(
            f"the ranks hold different parameters, such as {name}. Pipeline stages are not supported, and "
            "what is split over ranks must be a DTensor, as under fully_shard() or parallelize_module()."
        )


def _is_constant(tensor: Tensor) -> bool:
    parts = (to_local(part).flatten() for part in get_plain_tensors(tensor))
    return all(bool((values == values[:1]).all()) for values in parts)


def _find_differences(tensors: Mapping[str, Tensor], ranks: RankGroup) -> list[str]:
    """Return the names of the tensors that are not the same on all ranks."""
    local_digests = {name: digest_value(tensor) for name, tensor in tensors.items()}
    by_rank = ranks.gather("the initial weights", local_digests, dict[str, str])
    names = dict.fromkeys(name for digests in by_rank for name in digests)
    return [name for name in names if len({digests.get(name) for digests in by_rank}) > 1]


def reject_unsupported_reduction(modules: Iterable[FSDPModule]) -> None:
    """Raise `LoopError` unless FSDP2 gives each micro-batch's mean gradient over its ranks."""
    for group in _iterate_fsdp_groups(modules):
        if not (group.reduce_grads and group.all_reduce_grads):
            raise LoopError(
                "FSDP2's gradient sync is turned off, so its sum would depend on which micro-batches this "
                "replica computes. Remove set_requires_gradient_sync(False): the Job does the accumulating."
            )
        if group.gradient_divide_factor is None:
            continue
        mesh_info = group.mesh_info
        rank_count = getattr(mesh_info, "shard_mesh_size", 1) * getattr(mesh_info, "replicate_mesh_size", 1)
        if group.gradient_divide_factor != rank_count:
            raise LoopError(
                f"FSDP2 divides the gradients of {rank_count} rank(s) by {group.gradient_divide_factor:g}, "
                "so they are not a mean. Remove set_gradient_divide_factor(), and give step.backward() each "
                "micro-batch's mean loss. To average over tokens, pass their count as its weight."
            )


def reject_leftover_gradients(modules: Iterable[FSDPModule]) -> None:
    """Raise `LoopError` if FSDP2 still holds an unreduced gradient after a backward."""
    for group in _iterate_fsdp_groups(modules):
        if get_unsharded_gradients(group):
            raise LoopError(
                "FSDP2 has left part of a gradient behind for the next micro-batch. "
                "It does if a block runs twice under reentrant checkpointing: pass use_reentrant=False."
            )


def _iterate_fsdp_groups(modules: Iterable[FSDPModule]) -> Iterator[Any]:
    for module in modules:
        yield from get_fsdp_groups(module)


def bind_device() -> torch.device:
    """Select this rank's GPU from `LOCAL_RANK`, and make it the current device.

    Returns:
        That device, or the CPU if CUDA is not available.
    """
    if not torch.cuda.is_available():
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device
