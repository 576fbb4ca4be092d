"""One quorum's transfers between the ranks that have the same index in each replica."""

import queue
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import Any

import torch
from torch import Tensor

from everstep.checkpoint.tensor_utils import CPU, StreamEvents, use_side_stream
from everstep.recovery.grid import GroupSpec
from everstep.recovery.protocol import Quorum, ReconfigureRequest
from everstep.recovery.replica.channel import Channel
from everstep.recovery.replica.client import ControllerClient
from everstep.recovery.replica.peer_group import Channels, PeerGroup
from everstep.recovery.replica.rendezvous import RendezvousResult

# How long a closed communicator may take to release its buffers. Replacing a buffer costs a few page faults
# on the CPU, but may exceed the memory of a GPU.
_CPU_RELEASE_TIMEOUT_S = 0.02
_GPU_RELEASE_TIMEOUT_S = 10.0
_PROGRESS_INTERVAL_S = 0.2


class CommunicatorAborted(Exception):
    """A member has left, or a transfer has failed, so no more work is possible in this quorum."""


class Communicator:
    """Runs transfer tasks in order, on its own thread. Only those tasks use `row` and `column`.

    A gloo call cannot be interrupted, and may be waiting for another survivor. After a fault, a replica
    therefore abandons the communicator's thread, and every buffer that it may still receive into. The process
    groups that have lost no member are drained, and serve the next communicator.
    """

    def __init__(
        self,
        client: ControllerClient,
        rendezvous: RendezvousResult,
        groups: Iterable[PeerGroup],
        device: torch.device,
    ) -> None:
        self.replica_rank = rendezvous.members.index(client.member)
        self.size = len(rendezvous.members)
        self.layout = rendezvous.layout
        self.device = device
        self.has_committed = False  # whether its members have committed a step together
        self._client = client
        self._quorum_id = rendezvous.quorum_id
        self._members = rendezvous.members
        self._status = client.context.status
        self.peer_timeout_s = client.assignment.timeout_s  # for waits that may span a peer's user code
        # If a peer dies in the middle of a message, only this frees the thread that is receiving it.
        self.transfer_timeout_s = self.peer_timeout_s
        self._groups = {group: group.open_channels() for group in groups}
        self.row = self._find_channels(rendezvous.grid.rows)
        self.column = self._find_channels(rendezvous.grid.columns)
        self._scratch: dict[tuple[str, torch.dtype], Tensor] = {}
        self._error: str | None = None
        self._lock = threading.RLock()
        self._is_closed = False
        self._is_connected = False
        self._released = threading.Event()
        self._tasks: queue.SimpleQueue[tuple[Callable[[], Any], StreamEvents, Future[Any]] | None] = (
            queue.SimpleQueue()
        )
        threading.Thread(
            target=self._run_tasks, name=f"everstep-communicator-{rendezvous.quorum_id}", daemon=True
        ).start()
        self.submit(self._wait_for_groups)

    def is_invalidated_by(self, quorum: Quorum) -> bool:
        return quorum.invalidates(self._quorum_id, self._members)

    def is_healthy(self) -> bool:
        """Return False if the quorum cannot continue. An error that only this rank has seen is reported."""
        if self.is_invalidated_by(self._client.quorum):
            return False
        if self._error is not None:
            self._report_error()
            return False
        return True

    def request_replacement(self) -> None:
        """Ask the controller for a new quorum with the same members."""
        self._client.report(ReconfigureRequest(self._client.member, self._quorum_id, self._members))

    def submit[T](self, task: Callable[[], T]) -> "Future[T]":
        """Queue `task`. It runs after the kernels queued so far, and its future includes its own kernels."""
        future: Future[T] = Future()
        self._tasks.put((task, StreamEvents(self.device), future))
        return future

    def wait[T](self, future: "Future[T]") -> T:
        """Return the task's result, or raise `CommunicatorAborted` as soon as the quorum has failed."""
        self._client.wait_until(lambda: future.done() or not self.is_healthy(), "the other replicas")
        if not future.done():
            raise CommunicatorAborted
        return future.result()

    def record_commit(self) -> None:
        """Note that a step has committed, so every member has completed all of its transfers."""
        self.has_committed = True
        for channel in {*self.row, *self.column}:
            channel.truncate_log()

    def close(self) -> None:
        """Stop the communicator, without waiting for a running task. Any thread may call this."""
        with self._lock:
            if not self._is_closed:
                self._is_closed = True
                self._error = self._error or "closed"
                for group in self._groups:
                    group.release_channels(self._quorum_id)
                self._tasks.put(None)

    def wait_for_buffer_release(self) -> bool:
        """After `close`, return True if no task or transfer can write to its buffers any more."""
        if not self._is_connected:
            return True  # no task has received a buffer, and none will start
        if self.device != CPU:
            with self._status.report_progress_during():
                return self._released.wait(_GPU_RELEASE_TIMEOUT_S)
        if not all(group.wait_until_idle(_CPU_RELEASE_TIMEOUT_S) for group in self._groups):
            return False
        # gloo may block the task long after its group has closed, but nothing can arrive there any more. In
        # a group that is still open, the transfer that the task waits for may yet receive a peer's dummy.
        return any(
            group.is_closed and channels.device.is_waiting for group, channels in self._groups.items()
        ) or self._released.wait(_CPU_RELEASE_TIMEOUT_S)

    def get_scratch_buffer(self, name: str, size: int, dtype: torch.dtype) -> Tensor:
        """Return a buffer that is reused for `name` until the communicator closes."""
        buffer = self._scratch.get((name, dtype))
        if buffer is None or buffer.shape[0] < size:
            buffer = self._scratch[name, dtype] = torch.empty(size, dtype=dtype, device=self.device)
        return buffer[:size]

    def _find_channels(self, specs: Sequence[GroupSpec]) -> Channels:
        """Return the channels of this replica's group in `specs`, or local ones if it has no peer there."""
        for group, channels in self._groups.items():
            if any(spec.id == group.spec.id for spec in specs):
                return channels
        local_channel = Channel(None, 0, 0, 1, self._status)
        return Channels(local_channel, local_channel)

    def _report_error(self) -> None:
        self._client.report(
            ReconfigureRequest(self._client.member, self._quorum_id, self._members, self._error)
        )

    def _wait_for_groups(self) -> None:
        """Wait until the groups have connected, or have been drained. Both have their own timeouts."""
        for group in self._groups:
            while not (self._error or group.wait_until_idle(_PROGRESS_INTERVAL_S)):
                if group.is_connecting_devices:  # that takes seconds, and must not look like a deadlock
                    self._status.record_progress()
            if group.error:
                raise ConnectionError(group.error)
        self._is_connected = not self._error

    def _run_tasks(self) -> None:
        use_side_stream(self.device, "communicator")
        while self._error is None and self._run_next_task():
            self._client.notify_waiters()
        self._client.notify_waiters()
        self.close()
        while not self._tasks.empty():
            self._tasks.get()
        if all(group.wait_until_idle(self.peer_timeout_s) for group in self._groups):
            StreamEvents(self.device).wait()
            self._scratch.clear()
            self._released.set()

    def _run_next_task(self) -> bool:
        """Run the next task. Returns False if the communicator has been closed."""
        entry = self._tasks.get()
        if entry is None or self._error:
            return False
        task, queued_kernels, future = entry
        try:
            queued_kernels.wait()
            result = task()
            StreamEvents(self.device).wait()
            future.set_result(result)
        except Exception as error:
            if self._is_closed:
                return False
            self._error = f"{type(error).__name__}: {error}"  # the traceback would keep the group alive
            if not self.is_invalidated_by(self._client.quorum):
                print(f"everstep: a transfer between replicas failed: {self._error}", file=sys.__stderr__)
                # It may be persistent, so the controller must learn of it before the peers fail too.
                if self.size > 1 and not self.has_committed:
                    self._report_error()
        return True
