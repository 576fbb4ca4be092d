"""Validating a snapshot against the training state, and loading it in place."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from everstep.checkpoint.collectives import ObjectCollectives
from everstep.checkpoint.format import (
    THREAD_COUNT,
    CheckpointError,
    CheckpointRef,
    Header,
    Part,
    Shard,
    ShardMetadata,
    decode_parts,
    split_buffers,
)
from everstep.checkpoint.rank_differences import OPTIMIZER_ENTRIES, WEIGHT_ENTRIES, require_equal_ranks
from everstep.checkpoint.reader import open_snapshot, use_first_valid
from everstep.checkpoint.reshard import load_resharded
from everstep.checkpoint.serialization import TensorPlaceholder, TensorSpec, decode_tree_spec, flatten
from everstep.checkpoint.settings.record import SETTINGS_KEY
from everstep.checkpoint.staging import get_shard_metadata
from everstep.checkpoint.state import TrainingState
from everstep.checkpoint.tensor_utils import Span, StreamEvents, fill_spans, get_span, use_side_stream


@dataclass(frozen=True)
class Restored:
    """The snapshot that `restore_newest` loaded."""

    header: Header
    ref: CheckpointRef
    skipped: list[str]  # a message for each corrupt snapshot that was tried before this one


def restore_newest(
    list_candidates: Callable[[], list[CheckpointRef]],
    state: TrainingState,
    collectives: ObjectCollectives,
    check_header: Callable[[Header], None] = lambda _: None,
) -> Restored | None:
    """Load the first valid snapshot that `list_candidates` returns on rank 0. All ranks must call it.

    Return None if there is no candidate. `check_header` may raise to reject a snapshot. If this function
    raises, `state` may be partly overwritten.
    """
    candidates = collectives.run_on_rank0(list_candidates, list[CheckpointRef])
    if not candidates:
        return None
    load = partial(_load_snapshot, state, collectives, check_header)
    return Restored(
        *use_first_valid(candidates, lambda ref: collectives.run_collectively(partial(load, ref)))
    )


def _load_snapshot(
    state: TrainingState,
    collectives: ObjectCollectives,
    check_header: Callable[[Header], None],
    ref: CheckpointRef,
) -> Header:
    snapshot = open_snapshot(ref)
    check_header(snapshot.header)
    has_same_ranks = collectives.size == snapshot.header.ranks
    rank = collectives.rank if has_same_ranks else 0
    with snapshot.open_shard(rank) as shard:
        parts = decode_parts(shard.layout)
        saved = decode_tree_spec(part.skeleton for part in parts)
        metadata_by_path = {tensor.path: tensor for part in parts for tensor in part.tensors}
        _require_same_model(saved, state)
        _materialize_lazy_tensors(saved, metadata_by_path, state)
        has_same_sharding = _has_same_sharding(saved, metadata_by_path, state)
        _require_same_state_names(saved, snapshot.header, state)
        if not has_same_ranks or _shards_plain_parameter(saved, state):
            require_equal_ranks(snapshot, (*WEIGHT_ENTRIES, *OPTIMIZER_ENTRIES))
        if has_same_sharding:
            state.restore(
                [part.skeleton for part in parts], partial(_read_into_targets, shard, parts, state.device)
            )
            return snapshot.header
    load_resharded(snapshot, state, rank)
    return snapshot.header


def _require_same_state_names(saved: dict[str, Any], header: Header, state: TrainingState) -> None:
    """Raise unless the checkpoint and the script have the same names in `state`.

    The exception is a `Job` checkpoint with no settings record, which may lack objects that its script is now
    required to register.
    """
    may_lack_names = bool(header.facts) and SETTINGS_KEY not in header.facts
    required = state.extras.keys() & saved["state"].keys() if may_lack_names else state.extras
    _require_same_names("the names in state", saved["state"], required)


def _shards_plain_parameter(saved: dict[str, Any], state: TrainingState) -> bool:
    """Return True if this run shards a parameter that the checkpoint holds unsharded."""
    return any(
        isinstance(parameter, DTensor) and not saved["parameters"][name].spec.sharding
        for name, parameter in state.parameters.items()
    )


def _require_same_model(saved: dict[str, Any], state: TrainingState) -> None:
    """Raise unless the saved tree has the optimizer count, modules and parameter names of `state`."""
    if "parameters" not in saved:
        raise CheckpointError("the checkpoint was written by dcp.save, so read it with dcp.load")
    if len(saved["optimizers"]) != len(state.optimizers):
        raise CheckpointError(
            f"the checkpoint has {len(saved['optimizers'])} optimizers, and this run {len(state.optimizers)}"
        )
    module_names = {*saved["modules"], *(path.rpartition(".")[0] for path in saved["buffers"])}
    _require_same_names("the modules", module_names, module_names & state.modules.keys())
    _require_same_names("the parameters", saved["parameters"], state.parameters)
    if list(saved["parameters"]) != list(state.parameters):
        raise CheckpointError("the checkpoint has the model's parameters in another order")


def _has_same_sharding(
    saved: dict[str, Any], metadata_by_path: dict[str, ShardMetadata], state: TrainingState
) -> bool:
    """Return True if every parameter has its saved sharding. Raise if a class, dtype or shape differs."""
    flat = flatten({"parameters": state.parameters})
    live_placeholders = decode_tree_spec([flat.tree_spec])["parameters"]
    has_same_sharding = True
    for name in state.parameters:
        live_parameter = live_placeholders[name]
        saved_parameter = saved["parameters"][name]
        if live_parameter.class_name != saved_parameter.class_name:
            raise CheckpointError(
                f"{name} is a {live_parameter.class_name or 'Tensor'}, "
                f"but a {saved_parameter.class_name or 'Tensor'} in the checkpoint"
            )
        saved_specs = dict(_iterate_plain_tensors(saved_parameter))
        live_specs = dict(_iterate_plain_tensors(live_parameter))
        _require_same_names(f"the inner tensors of {name}", saved_specs, live_specs)
        for path, spec in saved_specs.items():
            tensor = flat.tensors[path]
            metadata = metadata_by_path[path]
            if spec.sharding != TensorSpec.of(tensor).sharding or metadata != get_shard_metadata(
                path, tensor
            ):
                has_same_sharding = False
            live_layout = f"{tensor.dtype} of shape {list(tensor.shape)}"
            saved_layout = f"{spec.dtype} of shape {metadata.global_shape or spec.shape}"
            if live_layout != saved_layout:
                label = name + path.removeprefix(live_parameter.path)
                raise CheckpointError(f"{label} is {live_layout}, but {saved_layout} in the checkpoint")
    return has_same_sharding


def _iterate_plain_tensors(placeholder: TensorPlaceholder) -> Iterator[tuple[str, TensorSpec]]:
    if not placeholder.inner:
        yield placeholder.path, placeholder.spec
    for inner in placeholder.inner.values():
        yield from _iterate_plain_tensors(inner)


def _materialize_lazy_tensors(
    saved: dict[str, Any], metadata_by_path: dict[str, ShardMetadata], state: TrainingState
) -> None:
    """Give lazy parameters and buffers their saved shapes, as `load_state_dict` does."""
    placeholders = saved["parameters"] | saved["buffers"]
    for name, tensor in (state.parameters | state.get_buffers()).items():
        if nn.parameter.is_lazy(tensor) and name in placeholders:
            tensor.materialize(
                tuple(metadata_by_path[placeholders[name].path].global_shape or placeholders[name].spec.shape)
            )
    state.require_initialized()


def _require_same_names(subject: str, saved: Iterable[object], live: Iterable[object]) -> None:
    saved_names = set(saved)
    live_names = set(live)
    for side, names in (("the checkpoint", saved_names - live_names), ("this run", live_names - saved_names)):
        if names:
            examples = ", ".join(sorted(map(repr, names))[:5])
            raise CheckpointError(f"{subject} differ: only {side} has {examples}")


def _read_into_targets(
    shard: Shard, parts: list[Part], device: torch.device, targets: dict[str, Tensor]
) -> None:
    """Read the chunks of `shard` into the memory of `targets`, with several threads."""
    target_spans = [get_span(targets[tensor.path]) for part in parts for tensor in part.tensors]

    def read_chunk(index: int, spans: list[Span]) -> None:
        with fill_spans(spans) as views:
            shard.read(index, views)

    StreamEvents(device).wait()  # kernels that initialize the weights may still be running
    with ThreadPoolExecutor(THREAD_COUNT, "everstep-restore", use_side_stream, (device, "restore")) as pool:
        list(
            pool.map(read_chunk, count(), split_buffers(target_spans, (chunk.size for chunk in shard.chunks)))
        )
