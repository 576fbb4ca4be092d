"""Moves tensors within one process group: over gloo in host memory, and over NCCL on a GPU.

An all-to-all is a call of `post_receives` followed by one of `post_sends`. NCCL has no tags, so every member
of the group makes every call, in the same order, even if it has no message in it.
"""

import threading
import time
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.distributed import Work
from torch.distributed.distributed_c10d import AllToAllOptions

from everstep.checkpoint.tensor_utils import CPU, StreamEvents
from everstep.recovery.replica.process_groups import Group, GroupConnectionInfo

Messages = Mapping[int, Tensor]  # by the peer's rank in the group

# All members start to connect when they receive the quorum, so a group that takes longer has lost one of
# them. gloo waits five times as long for a peer that dies after it has published its address.
CONNECT_TIMEOUT_S = 60.0
_UNUSED_TAG = 1 << 20
_POLL_INTERVAL_S = 0.0001


class GlooTransport:
    """Uses point-to-point sends and receives, which are faster on gloo than its collectives."""

    device = CPU

    def __init__(self, provider: type[Group]) -> None:
        self._group = provider(CPU, timedelta(seconds=CONNECT_TIMEOUT_S))
        self._peers: Iterable[int] = ()

    def connect(self, connection: GroupConnectionInfo) -> None:
        self._peers = [rank for rank in range(connection.size) if rank != connection.rank]
        self._group.connect(connection._replace(prefix=f"{connection.prefix}/gloo"))

    def post_receives(self, incoming: Messages, tag: int) -> list[Any]:
        backend = self._group.backend
        return [backend.recv([tensor], peer, tag) for peer, tensor in incoming.items()]

    def post_sends(self, outgoing: Messages, tag: int) -> list[Any]:
        backend = self._group.backend
        return [backend.send([tensor], peer, tag) for peer, tensor in outgoing.items()]

    def wait_for_transfer(self, transfer: Work, timeout_s: float) -> None:
        transfer.wait(timedelta(seconds=timeout_s))

    def close(self) -> None:
        """Close the connections. Only a timeout, which fails the entire group, unblocks other threads."""
        if (backend := self._group.backend) is not None:
            for peer in self._peers:
                with suppress(RuntimeError):  # the connection has already failed
                    backend.recv([torch.empty(1)], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
            self._group.abort()


class NcclTransport:
    """Uses NCCL's all-to-all, on the stream of the calling thread."""

    def __init__(self, provider: type[Group], device: torch.device, timeout_s: float) -> None:
        self.device = device
        self._timeout = timedelta(seconds=timeout_s)
        self._group = provider(device, timedelta(seconds=CONNECT_TIMEOUT_S))
        self._is_open = True
        self._lock = threading.Lock()  # so that an abort never frees what a call is using
        self._is_connected = False
        self._posted_receives: deque[Messages] = deque()

    def connect(self, connection: GroupConnectionInfo) -> None:
        self._ranks = range(connection.size)
        self._empty_tensor = torch.empty(0, dtype=torch.uint8, device=self.device)
        self._group.connect(connection._replace(prefix=f"{connection.prefix}/nccl"))
        self._is_connected = True
        # The first call blocks until each pair has connected, so make it before a step depends on it.
        outgoing, incoming = torch.zeros(2, connection.size, 1, dtype=torch.uint8, device=self.device)
        self.post_receives(dict(enumerate(incoming)), 0)
        (transfer,) = self.post_sends(dict(enumerate(outgoing)), 0)
        self.wait_for_transfer(transfer, CONNECT_TIMEOUT_S)
        with self._lock:
            # The backend fails any call that takes longer, and a transfer may wait for a peer's backward.
            self._get_backend().set_timeout(self._timeout)

    def post_receives(self, incoming: Messages, tag: int) -> list[Any]:
        self._posted_receives.append(incoming)
        return []

    def post_sends(self, outgoing: Messages, tag: int) -> list[Any]:
        """Launch the oldest posted all-to-all. The returned transfer keeps its tensors alive."""
        tensor_lists = [
            [messages.get(rank, self._empty_tensor).view(torch.uint8) for rank in self._ranks]
            for messages in (self._posted_receives.popleft(), outgoing)
        ]
        options = AllToAllOptions()
        # Use the current stream. Otherwise each new group takes the next stream from a pool of 32, and
        # eventually shares one with FSDP2.
        options.asyncOp = False
        with self._lock:
            self._get_backend().alltoall(*tensor_lists, options)
        return [(StreamEvents(self.device), tensor_lists)]

    def wait_for_transfer(self, transfer: tuple[StreamEvents, object], timeout_s: float) -> None:
        """Poll for completion, because the training thread may be blocked by a kernel with a dead peer.

        With PyTorch's own error handling turned off, such a kernel runs until `close` aborts it.
        """
        events, _ = transfer
        deadline = time.monotonic() + timeout_s
        while self._is_open and not events.is_complete() and time.monotonic() < deadline:
            time.sleep(_POLL_INTERVAL_S)
        is_complete = events.is_complete()
        if not (is_complete and self._is_open):  # an aborted kernel completes too
            self.close()
            events.wait()  # until then, the kernel may use the tensors
            raise TimeoutError(f"a transfer over NCCL was aborted, or took longer than {timeout_s:g} s")

    def close(self) -> None:
        """Abort the kernels that are still waiting."""
        self._is_open = False
        with self._lock:
            if self._is_connected:
                self._is_connected = False
                self._group.abort()

    def _get_backend(self) -> Any:
        if not self._is_connected:
            raise ConnectionError("the NCCL group was aborted")
        return self._group.backend


Transport = GlooTransport | NcclTransport
