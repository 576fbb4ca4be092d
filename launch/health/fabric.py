"""Detects NCCL's silent fallback to TCP sockets on a host with no usable RDMA device."""

import multiprocessing
import os
import re
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from tempfile import NamedTemporaryFile

import torch
import torch.distributed as dist

from everstep.configs.schema import Settings
from everstep.recovery.errors import HostError
from everstep.recovery.replica.process_groups import create_nccl_backend

_PROBE_TIMEOUT_S = 120.0
_SELECTED_NETWORK = re.compile(r"NCCL INFO Using network (.+)")


def require_rdma(settings: Settings, print_line: Callable[[str], None]) -> None:
    """Raise `HostError` if the job spans several GPU hosts and NCCL selects sockets on this one."""
    spans_gpu_hosts = settings.platform.gpus_per_host and settings.address and settings.hosts > 1
    if settings.allow_nccl_sockets or not spans_gpu_hosts or not torch.cuda.is_available():
        return
    network = detect_nccl_network()
    if network == "Socket":
        raise HostError(
            f"NCCL finds no RDMA device on {os.uname().nodename}, and would send gradients over TCP sockets. "
            "Install libibverbs or the fabric's NCCL plugin, expose /dev/infiniband to the job, and check "
            "NCCL_NET, NCCL_IB_HCA and NCCL_IB_DISABLE. To train over TCP, set allow_nccl_sockets=true."
        )
    if network is None:
        print_line("NCCL did not start on this host's first GPU, so its network could not be checked.")


def detect_nccl_network() -> str | None:
    """Return the name of the network that NCCL selects, or `None` if NCCL does not get that far.

    NCCL states its choice only in its log. A child process runs it, because CUDA cannot be used after a fork.
    """
    with NamedTemporaryFile(prefix="everstep-nccl-") as log:
        process = multiprocessing.get_context("fork").Process(target=_start_nccl, args=(log.name,))
        process.start()
        process.join(_PROBE_TIMEOUT_S)
        process.kill()
        selected = _SELECTED_NETWORK.search(Path(log.name).read_text(errors="replace"))
    return selected[1].strip() if selected else None


def _start_nccl(log_path: str) -> None:
    os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT,NET", NCCL_DEBUG_FILE=log_path)
    device = torch.device("cuda", 0)
    create_nccl_backend(dist.HashStore(), 0, 1, device, timedelta(seconds=_PROBE_TIMEOUT_S)).abort()
