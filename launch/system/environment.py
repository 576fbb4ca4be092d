"""Sets the environment and preloads the modules that all of a host's forked processes inherit."""

import gc
import importlib
import os
import resource

from everstep.launch.system.network import get_interface, require_interfaces
from everstep.recovery.assignment import ProviderName
from everstep.recovery.store_server import LOOPBACK

# Every replica would otherwise import these at every start. An optimizer's first use imports Dynamo.
_PRELOADED = (
    "everstep.trainer.pretrain",
    "torch._dynamo",
    "torch.distributed.elastic.rendezvous.static_tcp_rendezvous",
    "multiprocessing.queues",
    "encodings.idna",
)
_MAX_OPEN_FILES = 1 << 20  # some containers have a hard limit of 2**30, which slows loops over descriptors
_GPU_ENVIRONMENT = {
    # Otherwise torchrun's check for a GPU initializes CUDA, which the ranks that it forks then cannot use.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    # If enabled, each of these four aborts a healthy rank when its peer dies. torchrun sets the first to 1.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    # A watchdog that sees a peer's error sleeps four times this long, and its group can't be freed meanwhile.
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "0",
}


def set_environment(threads: int, address: str) -> None:
    """Set the variables that configure PyTorch, gloo and NCCL. Call this before importing PyTorch."""
    # The thread count changes numerical results, and torchrun sets it only for replicas of several ranks.
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ[name] = str(threads)
    # Otherwise gloo listens on whatever the host's name resolves to, if it does.
    if address == LOOPBACK or not os.environ.get("GLOO_SOCKET_IFNAME"):
        os.environ["GLOO_SOCKET_IFNAME"] = get_interface(address)
    require_interfaces("GLOO_SOCKET_IFNAME", os.environ["GLOO_SOCKET_IFNAME"].split(","))
    # Otherwise gloo makes three round trips to the store for each peer's address, instead of one `multi_get`.
    os.environ.setdefault("GLOO_ENABLE_STORE_V2_API", "1")
    # Huge pages for large tensors. Page faults would be half of what a restarted replica spends on the CPU.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # The flight recorder's small entries outlive each collective's buffers, and keep glibc from reusing them.
    os.environ.setdefault("TORCH_FR_BUFFER_SIZE", os.environ.get("TORCH_NCCL_TRACE_BUFFER_SIZE", "0"))
    os.environ.update(_GPU_ENVIRONMENT)
    os.environ.pop("NCCL_COMM_BLOCKING", None)  # only a non-blocking communicator can be aborted
    os.environ.setdefault("TORCH_NCCL_NONBLOCKING_TIMEOUT", "120")  # connect timeout, torch < 2.15
    if address == LOOPBACK:
        os.environ["NCCL_SOCKET_IFNAME"] = f"={get_interface(address)}"
    _raise_open_file_limit()


def _raise_open_file_limit() -> None:
    """Raise the soft limit, usually 1,024, because ranks and the controller have sockets for each peer."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (max(soft_limit, min(hard_limit, _MAX_OPEN_FILES)), hard_limit)
    )


def preload_modules(process_group: ProviderName | None = None) -> None:
    """Import PyTorch and the process group's provider once, so that forked replicas start quickly."""
    gc.disable()  # imports make little garbage, and collecting it takes a fifth of their time
    for name in _PRELOADED:
        importlib.import_module(name)
    # This is not at the top, because it imports PyTorch.
    from everstep.recovery.replica.process_groups import load_provider

    load_provider(process_group)
    gc.freeze()
    gc.enable()
