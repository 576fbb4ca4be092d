"""Sends the training state to recovering replicas, in chunks striped over the replicas that hold it.

A recovering replica normally gets it from its row. A row in which no replica holds it gets it along the
columns, and passes it on to its members that are in no column.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import batched, cycle
from typing import NamedTuple

import torch
from torch import Tensor

from everstep.checkpoint.format import CHUNK_BYTES, split_buffers
from everstep.checkpoint.serialization import FlatState, flatten
from everstep.checkpoint.state import TrainingState
from everstep.checkpoint.tensor_utils import get_local_shard, view_bytes
from everstep.checkpoint.torch_internals import foreach_copy
from everstep.recovery.replica.communicator import Communicator
from everstep.recovery.replica.peer_group import Channels
from everstep.recovery.replica.plan import GridLayout

_CHUNKS_IN_FLIGHT = 8


class Transfer(NamedTuple):
    """One transfer of the entire state within a process group, in terms of the ranks in that group."""

    is_in_row: bool  # or else in the column
    sources: list[int]
    receivers: list[int]
    is_receiving: bool  # whether this replica is one of `receivers`


def plan_transfers(layout: GridLayout, source_ranks: Iterable[int], replica_rank: int) -> list[Transfer]:
    """Return the transfers in which `replica_rank` takes part, in order. Only the first can be a receipt."""
    holders = set(source_ranks)
    transfers = []
    for is_in_row, groups in ((True, layout.rows), (False, layout.columns), (True, layout.rows)):
        for ranks in groups:
            sources = [index for index, rank in enumerate(ranks) if rank in holders]
            receivers = [index for index, rank in enumerate(ranks) if rank not in holders]
            if sources and receivers:
                if replica_rank in ranks:
                    transfers.append(Transfer(is_in_row, sources, receivers, replica_rank not in holders))
                holders.update(ranks)
    return transfers


def _get_channels(communicator: Communicator, transfer: Transfer) -> Channels:
    return communicator.row if transfer.is_in_row else communicator.column


def _split_into_chunks(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """Split the concatenated bytes of `tensors` into chunks. Each chunk is a list of views."""
    tensor_list = list(tensors)
    byte_count = sum(get_local_shard(tensor).nbytes for tensor in tensor_list)
    return split_buffers(
        map(view_bytes, tensor_list),
        (min(CHUNK_BYTES, byte_count - start) for start in range(0, byte_count, CHUNK_BYTES)),
    )


def _assign_chunks(tensors: dict[str, Tensor], sources: Sequence[int]) -> Iterator[dict[int, list[Tensor]]]:
    """Yield, for each all-to-all, the chunk that each source sends, by its rank in the group."""
    assigned_chunks = zip(cycle(sources), _split_into_chunks(tensors[path] for path in sorted(tensors)))
    return map(dict, batched(assigned_chunks, min(len(sources), _CHUNKS_IN_FLIGHT)))


def capture_state(state: TrainingState) -> list[FlatState]:
    """Return references to the state, which stays unchanged until the next `optimizer.step()`."""
    large, small = state.capture()
    return [flatten(large), small]


def send_state(
    communicator: Communicator, transfer: Transfer, parts: list[FlatState], injection_hook: Callable[[], None]
) -> None:
    """Send this source's chunks to all receivers. It runs as a communicator task."""
    host, device = _get_channels(communicator, transfer)
    timeout_s = communicator.transfer_timeout_s
    # Sends must not wait for a slow receiver, so each reports that it is ready.
    host.exchange_bytes({}, transfer.receivers, communicator.peer_timeout_s)
    tree_specs = b"\n".join(part.tree_spec for part in parts) if host.rank == transfer.sources[0] else b""
    host.exchange_bytes(dict.fromkeys(transfer.receivers, tree_specs), (), timeout_s)
    host.wait_for_transfers(timeout_s)
    injection_hook()
    tensors = {path: tensor for part in parts for path, tensor in part.tensors.items()}
    for chunks in _assign_chunks(tensors, transfer.sources):
        outgoing = {}
        if views := [view.to(communicator.device) for view in chunks.get(device.rank, ())]:
            outgoing = dict.fromkeys(transfer.receivers, views[0] if len(views) == 1 else torch.cat(views))
        device.all_to_all(outgoing, {}, timeout_s)


def receive_state(
    communicator: Communicator, transfer: Transfer, state: TrainingState, injection_hook: Callable[[], None]
) -> None:
    """Overwrite `state` with that of the sources. After `CommunicatorAborted`, it is partly overwritten."""
    host, device = _get_channels(communicator, transfer)
    sources = transfer.sources

    def receive_tree_specs() -> bytes:
        host.exchange_bytes(dict.fromkeys(sources, b""), (), communicator.peer_timeout_s)
        tree_specs, *_ = host.exchange_bytes({}, sources, communicator.peer_timeout_s)
        host.wait_for_transfers(communicator.transfer_timeout_s)
        return tree_specs

    def receive_rounds(rounds: list[dict[int, Tensor]]) -> None:
        for incoming in rounds:
            device.post_receives(incoming)
            device.post_sends({})
        device.wait_for_transfers(communicator.transfer_timeout_s)

    def fill_tensors(targets: dict[str, Tensor]) -> None:
        # Never receive directly into the state: an abandoned communicator could write there at any time.
        staging = torch.empty(_CHUNKS_IN_FLIGHT, CHUNK_BYTES, dtype=torch.uint8, device=communicator.device)
        rounds_in_flight = max(1, _CHUNKS_IN_FLIGHT // len(sources))
        for batch in batched(_assign_chunks(targets, sources), rounds_in_flight):
            staging_buffers = iter(staging)
            rounds = [
                {source: next(staging_buffers)[: sum(map(len, views))] for source, views in chunks.items()}
                for chunks in batch
            ]
            communicator.wait(communicator.submit(partial(receive_rounds, rounds)))
            for chunks, incoming in zip(batch, rounds, strict=True):
                for source, views in chunks.items():
                    foreach_copy(views, incoming[source].split([len(view) for view in views]))
            injection_hook()

    state.restore(communicator.wait(communicator.submit(receive_tree_specs)).splitlines(), fill_tensors)
