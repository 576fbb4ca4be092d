"""Tests a host's compute, memory and collectives, before its first use and after a quarantine."""

import multiprocessing
import os
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from typing import cast

import torch
import torch.distributed as dist

from everstep.launch.system.network import get_interface
from everstep.recovery.store_server import LOOPBACK, create_listener, serve_store

_GPU_MATRIX_SIZE = 4096
_CPU_MATRIX_SIZE = 128
_MEMORY_SHARE = 0.8  # the fraction that is tested, if no other program uses the GPU
_GPU_BLOCK_SIZE = 1 << 25  # int64 elements
_CPU_BLOCK_SIZE = 1 << 18
_PATTERNS = (0x5555_5555_5555_5555, ~0x5555_5555_5555_5555)
_OUT_OF_MEMORY = "out of memory"  # in the messages of PyTorch's allocator, of CUDA and of NCCL


class HealthCheckError(Exception):
    """A device failed the self-test."""


def check_host(device_indices: Sequence[int], timeout_s: float) -> str | None:
    """Test the visible GPUs in `device_indices`, and return the first error or `None`.

    Without CUDA, the CPU is tested. A GPU that is out of memory is in use by another program, which is no
    evidence of a fault. It is left out of the collective, and the other GPUs are still tested.
    """
    context = multiprocessing.get_context("fork")
    deadline = time.monotonic() + timeout_s
    pipes = {}
    processes = []
    with create_listener() as listener:
        for device_index in device_indices:
            parent_end, child_end = context.Pipe()
            processes.append(
                context.Process(target=_check_gpu, args=(device_index, listener, timeout_s, child_end))
            )
            processes[-1].start()
            child_end.close()
            pipes[parent_end] = device_index
    try:
        passed = {pipe: pipes[pipe] for pipe, has_memory in _receive_results(pipes, deadline) if has_memory}
        for rank, pipe in enumerate(sorted(passed, key=passed.__getitem__)):
            with suppress(OSError):  # the process has died, which its result shows
                pipe.send_bytes(f"{rank} {len(passed)}".encode())
        for _, has_memory in _receive_results(passed, deadline):
            if not has_memory:
                break  # the other ranks would wait for this one
    except HealthCheckError as error:
        return str(error)
    except TimeoutError:
        return f"its check took over {timeout_s:g} s"
    finally:
        for process in processes:
            process.kill()
        for process in processes:
            process.join(timeout_s)
    return None


def _receive_results(pipes: Mapping[Connection, int], deadline: float) -> Iterator[tuple[Connection, bool]]:
    """Yield each pipe, and whether its GPU had enough memory. Other errors raise `HealthCheckError`."""
    pending = dict(pipes)
    while pending:
        if not (ready := wait(pending, max(0.0, deadline - time.monotonic()))):
            raise TimeoutError
        for pipe in cast(list[Connection], ready):
            device_index = pending.pop(pipe)
            problem = "its process died"
            with suppress(EOFError, OSError):
                problem = pipe.recv_bytes().decode()
            if problem not in ("", _OUT_OF_MEMORY):
                raise HealthCheckError(f"GPU {device_index} failed its check: {problem}")
            yield pipe, not problem


def _check_gpu(device_index: int, listener: socket.socket, timeout_s: float, parent: Connection) -> None:
    """Send one result for the GPU alone. If that passes, receive a rank and send one for the collective."""
    try:
        device = torch.device("cuda", device_index) if torch.cuda.is_available() else torch.device("cpu")
        if device.type == "cuda":
            torch.cuda.set_device(device)
        check_compute(device)
        check_memory(device)
        parent.send_bytes(b"")
        if not parent.poll(timeout_s):
            return
        rank, rank_count = map(int, parent.recv_bytes().split())
        _init_process_group(device, rank, rank_count, listener, timeout_s)
        check_collective(device)
        parent.send_bytes(b"")
    except Exception as error:
        summary = str(error).partition("\n")[0][:500] or type(error).__name__
        parent.send_bytes((_OUT_OF_MEMORY if _OUT_OF_MEMORY in str(error) else summary).encode())
    time.sleep(timeout_s)  # until it is killed: its exit would make the others fail too


def check_compute(device: torch.device) -> None:
    """Check a matrix product. Entries of -1, 0 and 1 make it exact, and a vector verifies it cheaply."""
    size = _GPU_MATRIX_SIZE if device.type == "cuda" else _CPU_MATRIX_SIZE
    generator = torch.Generator().manual_seed(0)
    left, right = torch.randint(-1, 2, (2, size, size), generator=generator).float()
    probe = torch.randint(1, 1000, (size,), generator=generator).double()
    for dtype in (torch.float32, torch.float16):  # float16 uses the tensor cores
        product = torch.matmul(left.to(device, dtype), right.to(device, dtype)).cpu()
        if not torch.equal(product.double().mv(probe), left.double().mv(right.double().mv(probe))):
            raise HealthCheckError("a matrix product came out wrong")


def check_memory(device: torch.device) -> None:
    """Write each element's index XOR a pattern and read it back, to detect bad cells and address lines."""
    block_size = _CPU_BLOCK_SIZE
    block_count = 2
    if device.type == "cuda":
        free_bytes, total_bytes = torch.cuda.mem_get_info(device)
        block_size = _GPU_BLOCK_SIZE
        is_unshared = free_bytes > (1 + _MEMORY_SHARE) / 2 * total_bytes
        block_count = max(1, int(_MEMORY_SHARE * total_bytes) // (8 * block_size) - 2) if is_unshared else 1

    def create_block(block_index: int, pattern: int) -> torch.Tensor:
        return torch.arange(
            block_index * block_size, (block_index + 1) * block_size, device=device
        ).bitwise_xor_(pattern)

    with suppress(torch.OutOfMemoryError):  # another program may be using the GPU
        blocks = [torch.empty(block_size, dtype=torch.int64, device=device) for _ in range(block_count)]
        for pattern in _PATTERNS:
            for block_index, block in enumerate(blocks):
                block.copy_(create_block(block_index, pattern))
            if not all(
                torch.equal(block, create_block(block_index, pattern))
                for block_index, block in enumerate(blocks)
            ):
                raise HealthCheckError("its memory returned other bits than were written")
    blocks = []
    torch.cuda.empty_cache()


def check_collective(device: torch.device) -> None:
    rank_count = dist.get_world_size()
    values = torch.arange(_CPU_BLOCK_SIZE, device=device)
    total = values * (dist.get_rank() + 1)
    dist.all_reduce(total)
    if not torch.equal(total, values * (rank_count * (rank_count + 1) // 2)):
        raise HealthCheckError("an all-reduce came out wrong")


def _init_process_group(
    device: torch.device, rank: int, rank_count: int, listener: socket.socket, timeout_s: float
) -> None:
    timeout = timedelta(seconds=timeout_s)
    loopback = get_interface(LOOPBACK)
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=f"={loopback}")
    store = (
        dist.TCPStore(LOOPBACK, listener.getsockname()[1], timeout=timeout)
        if rank
        else serve_store(listener, timeout_s)
    )
    backend, device_id = ("nccl", device) if device.type == "cuda" else ("gloo", None)
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=rank_count, timeout=timeout, device_id=device_id
    )
