"""Low-level tensor helpers for code that reads or writes state outside the training thread.

They cover side streams and their synchronization, a tensor's local shard and its bytes, digests, and spans,
which are byte ranges on any device.
"""

import ctypes
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.distributed.tensor import DTensor

from everstep.checkpoint.format import CheckpointError, split_buffers
from everstep.checkpoint.torch_internals import (
    AsyncCollectiveTensor,
    construct_storage,
    get_local_tensor,
    get_storage_id,
)

CPU = torch.device("cpu")


class StreamEvents:
    """Records the work queued so far on the current stream and on `streams`, for any thread to wait for.

    On the CPU there is nothing to wait for.
    """

    def __init__(self, device: torch.device, streams: Iterable[Any] = ()) -> None:
        self._events = []
        if device != CPU:
            module = torch.get_device_module(device)
            for stream in {module.current_stream(device), *streams}:
                # the waiting thread sleeps instead of spinning
                self._events.append(module.Event(blocking=True))
                self._events[-1].record(stream)

    def is_complete(self) -> bool:
        """Return True if all recorded work has finished."""
        return all(event.query() for event in self._events)

    def wait(self) -> None:
        for event in self._events:
            event.synchronize()


def use_side_stream(device: torch.device, purpose: str) -> None:
    """Switch this thread to a stream that neither waits for training's kernels nor delays them."""
    if device != CPU:
        module = torch.get_device_module(device)
        module.set_device(device)
        module.set_stream(_get_side_stream(device, purpose))


@cache  # one stream for each purpose, because the allocator caches freed memory by stream
def _get_side_stream(device: torch.device, purpose: str) -> Any:
    return torch.get_device_module(device).Stream(device)


class SideThread:
    """Runs tasks in order on one thread and side stream.

    A task starts only after the kernels that were queued before its submission have finished.
    """

    def __init__(self, device: torch.device, purpose: str) -> None:
        self._device = device
        self._pool = ThreadPoolExecutor(1, f"everstep-{purpose}", use_side_stream, (device, purpose))

    def submit[T](self, task: Callable[..., T], *arguments: Any) -> "Future[T]":
        events = StreamEvents(self._device)

        def run_task() -> T:
            events.wait()
            return task(*arguments)

        return self._pool.submit(run_task)

    def close(self) -> None:
        self._pool.shutdown(wait=False)


_HASH_KEY_WORD_COUNT = 1 << 21
PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def get_local_shard(tensor: Tensor) -> Tensor:
    """Return this rank's shard of `tensor`. Unlike `to_local`, it is fast: it creates no tensor object."""
    return get_local_tensor(tensor) if isinstance(tensor, DTensor) else tensor


def to_local(tensor: Tensor) -> Tensor:
    """Return this rank's shard of `tensor`, detached from autograd and sharing its memory."""
    return get_local_shard(tensor).detach()


def shard_like(template: Tensor, shard: Tensor) -> Tensor:
    """Invert `to_local`: return `shard` with the mesh, placements and global shape of `template`."""
    if not isinstance(template, DTensor):
        return shard
    return DTensor.from_local(
        shard, template.device_mesh, template.placements, shape=template.shape, stride=template.stride()
    )


def get_inner_tensors(shard: Tensor) -> dict[str, Tensor]:
    """Return the tensors that hold a wrapper subclass's data, by attribute. Other tensors have none."""
    if type(shard) in PLAIN_TYPES or isinstance(shard, AsyncCollectiveTensor):
        return {}
    names = shard.__tensor_flatten__()[0] if hasattr(shard, "__tensor_flatten__") else ()
    return {name: getattr(shard, name) for name in names}


def get_plain_tensors(tensor: Tensor) -> list[Tensor]:
    """Return the tensors that hold this rank's bytes of `tensor`: its shard, or its inner tensors."""
    if type(tensor) in PLAIN_TYPES:
        return [tensor]
    shard = get_local_shard(tensor)
    inner = get_inner_tensors(shard).values()
    return [plain for part in inner for plain in get_plain_tensors(part)] or [shard]


def get_memory_key(tensor: Tensor) -> tuple[Any, ...]:
    """Return a key that is equal for identical views of the same memory. Its first item is a storage ID."""
    return tuple(
        item
        for part in get_plain_tensors(tensor)
        for item in (
            get_storage_id(part.untyped_storage()),
            part.storage_offset(),
            part.shape,
            part.stride(),
            part.dtype,
        )
    )


def copy_tensor(destination: Tensor, source: Tensor) -> None:
    """Copy this rank's data exactly. The `copy_` of a subclass may quantize, or skip an inner tensor."""
    for target, value in zip(get_plain_tensors(destination), get_plain_tensors(source), strict=True):
        if target is not value:
            target.detach().copy_(value.detach())


def get_memory_order(shard: Tensor) -> list[int]:
    """Return the dimensions from outermost to innermost in memory.

    The order, such as channels-last, selects the kernels, so it affects the bits of a result.
    """
    if shard.is_contiguous():
        return list(range(shard.dim()))
    return sorted(range(shard.dim()), key=shard.stride().__getitem__, reverse=True)


def is_dense(tensor: Tensor) -> bool:
    """Return True if the shard's memory has no gaps or overlaps, so that `view_bytes` makes no copy."""
    shard = get_local_shard(tensor)
    return shard.is_contiguous() or shard.permute(get_memory_order(shard)).is_contiguous()


def view_bytes(tensor: Tensor) -> Tensor:
    """Return the local shard as a flat uint8 tensor in memory order. It is a copy unless `is_dense`."""
    shard = to_local(tensor)
    if not shard.is_contiguous():
        shard = shard.permute(get_memory_order(shard)).contiguous()
    return shard.as_strided((shard.numel(),), (1,)).view(torch.uint8)


def has_plain_bytes(shard: Tensor) -> bool:
    """Return True if `shard` has memory that holds its values, with no lazy conjugation or negation."""
    return bool(shard.nbytes and shard.data_ptr()) and not (shard.is_conj() or shard.is_neg())


def get_memoryview(tensor: Tensor) -> memoryview:
    """Return the bytes of a dense CPU tensor's shard. The view does not keep the memory alive."""
    shard = get_local_shard(tensor)
    if shard.nbytes and not has_plain_bytes(shard):
        raise _create_bytes_error(shard)
    return memoryview(_get_ctypes_array(shard)).cast("B")


def _get_ctypes_array(shard: Tensor) -> Any:
    size = shard.nbytes
    if not size:
        return bytearray()
    address = shard.data_ptr() if shard.is_cpu else 0
    if not address:
        raise _create_bytes_error(shard)
    return (ctypes.c_char * size).from_address(address)


def _create_bytes_error(shard: Tensor) -> CheckpointError:
    return CheckpointError(f"a {type(shard).__name__} on {shard.device} has no plain bytes")


def is_finite(shard: Tensor) -> bool:
    """Return True if all elements are finite. A sum is several times faster to test, but may overflow."""
    return math.isfinite(shard.sum()) or bool(shard.isfinite().all())


def get_rounding_tolerance(dtype: torch.dtype) -> float:
    """Return the relative error that a few operations in `dtype` can make by rounding alone."""
    return min(16 * torch.finfo(dtype).eps, 2**-6) if dtype.is_floating_point else 0.0


def from_bytes(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8) if data else torch.empty(0, dtype=torch.uint8)


def compute_device_checksum(tensor: Tensor) -> Tensor:
    """Return a short checksum of the local shard, computed on its device without synchronizing.

    On a GPU it is the NH hash of each block with a fixed key: add the key to the 32-bit words, multiply them
    in pairs, and sum the products. A plain sum would miss a change that is the same in every word, such as a
    flipped sign.
    """
    shard = get_local_shard(tensor)
    if shard.is_cpu:
        return from_bytes(digest_tensors([shard]).encode())
    key = _get_hash_key(shard.device)
    sums = []
    for block in view_bytes(shard).split(key.nbytes):
        if len(block) % 8 or block.storage_offset() % 4 or not len(block):
            block = torch.cat([block, block.new_zeros(-len(block) % 8 if len(block) else 8)])
        words = block.view(torch.int32)
        first, second = (words + key[: len(words)]).long().view(2, -1)
        sums.append(first.mul_(second).sum())
    return torch.stack(sums).view(torch.uint8)


@cache
def _get_hash_key(device: torch.device) -> Tensor:
    words = np.random.default_rng(0).integers(-(1 << 31), 1 << 31, _HASH_KEY_WORD_COUNT, dtype=np.int32)
    return torch.from_numpy(words).to(device)


def _iterate_plain_tensors(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    """Yield the `get_plain_tensors` of each tensor.

    Plain tensors have a fast path, because every step hashes all weights.
    """
    for tensor in tensors:
        shard = get_local_tensor(tensor) if type(tensor) is DTensor else tensor
        if type(shard) in PLAIN_TYPES:
            yield shard
        else:
            yield from get_plain_tensors(shard)


def digest_tensors(tensors: Iterable[Tensor], header: bytes = b"", *, exact: bool = False) -> str:
    """Return a hash of `header` and of this rank's bytes of `tensors`.

    Unless `exact` is true, a tensor on a GPU contributes only its `compute_device_checksum`, so that its
    bytes are not copied to the host.
    """
    hasher = xxhash.xxh3_128(header)
    device_checksums = []
    for shard in _iterate_plain_tensors(tensors):
        if shard.is_cpu:
            dense = shard if shard.is_contiguous() else view_bytes(shard)
            hasher.update(
                _get_ctypes_array(dense)
            )  # not `.numpy()`, after which a tensor can't be copy-on-write
        elif exact:
            hasher.update(view_bytes(shard).cpu().numpy().data)
        else:
            device_checksums.append(compute_device_checksum(shard))
    if device_checksums:
        hasher.update(torch.cat(device_checksums).cpu().numpy().data)
    return hasher.hexdigest()


Span = memoryview | Tensor  # a byte range: a memoryview on the host, or a flat uint8 tensor on a GPU


def get_span(tensor: Tensor) -> Span:
    """Return the bytes of a dense tensor's shard, on any device.

    The span does not keep the memory alive, and keeps its address if copy-on-write moves the tensor.
    """
    shard = get_local_shard(tensor)
    if shard.is_cpu or not has_plain_bytes(shard):
        return get_memoryview(shard)  # raises for a tensor that has no plain bytes
    return create_alias(shard.data_ptr(), shard.nbytes, shard.device)


def create_alias(address: int, size: int, device: torch.device) -> Tensor:
    """Return a uint8 tensor over `size` bytes at `address`. It does not own the memory."""
    storage = construct_storage(address, device, size)
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)


def copy_to_host(spans: Sequence[Span]) -> list[memoryview]:
    """Return a host view of each span. Spans on a GPU are copied to pinned memory on this thread's stream."""
    views, copies = _allocate_pinned_views(spans)
    for on_device, pinned in copies:
        pinned.copy_(on_device, non_blocking=True)
    _wait_for_copies(copies)
    return views


@contextmanager
def fill_spans(spans: Sequence[Span]) -> Iterator[list[memoryview]]:
    """Yield a host view for each span. When the block ends, the spans hold what was written to the views."""
    views, copies = _allocate_pinned_views(spans)
    yield views
    for on_device, pinned in copies:
        on_device.copy_(pinned, non_blocking=True)
    _wait_for_copies(copies)


def _allocate_pinned_views(spans: Sequence[Span]) -> tuple[list[memoryview], list[tuple[Tensor, Tensor]]]:
    """Return a host view for each span, and a `(span, pinned tensor)` pair for each span on a GPU."""
    device_spans = [span for span in spans if not isinstance(span, memoryview)]
    if not device_spans:
        return list(spans), []  # type: ignore[arg-type]
    sizes = [len(span) for span in device_spans]
    buffer = torch.empty(sum(sizes), dtype=torch.uint8, pin_memory=True)  # PyTorch pins once, and reuses it
    pinned_views = split_buffers([buffer.numpy().data], sizes)
    views = [span if isinstance(span, memoryview) else next(pinned_views)[0] for span in spans]
    return views, list(zip(device_spans, buffer.split(sizes), strict=True))


def _wait_for_copies(copies: Sequence[tuple[Tensor, Tensor]]) -> None:
    if copies:
        StreamEvents(copies[0][0].device).wait()
