"""A row or a column of the grid, as one rank sees it. It lasts until a member leaves or a transfer fails."""

import os
import queue
import socket
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from enum import IntEnum
from functools import partial
from typing import NamedTuple

import torch
from msgspec import msgpack
from tenacity import retry, retry_if_exception_type, stop_after_delay, wait_fixed

from everstep.checkpoint.tensor_utils import CPU, use_side_stream
from everstep.recovery.grid import GroupSpec
from everstep.recovery.protocol import Exited, Failure
from everstep.recovery.replica.channel import Channel, PeerLog
from everstep.recovery.replica.client import ControllerClient
from everstep.recovery.replica.process_groups import GroupConnectionInfo, load_provider
from everstep.recovery.replica.transports import (
    CONNECT_TIMEOUT_S,
    GlooTransport,
    NcclTransport,
    Transport,
)

_BASE_DESCRIPTOR_COUNT = 8  # the store client, and gloo's listener and event loop
_DESCRIPTOR_TIMEOUT_S = 1.0  # for a closed group to release its sockets


class _Tag(IntEnum):
    DATA = 0
    LOGS = 1


class Channels(NamedTuple):
    """The channels of one group in one quorum. Without a GPU, they are the same object."""

    host: Channel
    device: Channel


@retry(
    retry=retry_if_exception_type(OSError),
    stop=stop_after_delay(_DESCRIPTOR_TIMEOUT_S),
    wait=wait_fixed(0.1),
    reraise=True,
)
def _require_free_descriptors(descriptor_count: int) -> None:
    """Raise `OSError` unless this process can open `descriptor_count` more file descriptors."""
    with ExitStack() as descriptors:
        for _ in range(descriptor_count):
            descriptors.callback(os.close, os.open(os.devnull, os.O_RDONLY))


def _require_listener(address: tuple[str, int]) -> None:
    """Raise `OSError` if the store's replica has died. c10d would retry, and log a stack trace each time."""
    socket.create_connection(address, CONNECT_TIMEOUT_S).close()


class PeerGroup:
    """Connects on its own thread, lends its transports to one communicator at a time, and drains them."""

    def __init__(
        self, spec: GroupSpec, client: ControllerClient, rank: int, device: torch.device, stream_index: int
    ) -> None:
        """No two open groups may share a `stream_index`: their members launch kernels in different orders."""
        self.spec = spec
        self.group_rank = spec.members.index(client.member)
        self.stream_index = stream_index
        self.error: str | None = None  # why the group can't be used any more
        self.is_connecting_devices = False
        self._client = client
        self._rank = rank
        self._device = device
        self._timeout_s = client.assignment.timeout_s
        self._connect_deadline = time.monotonic() + CONNECT_TIMEOUT_S
        provider = load_provider(client.assignment.process_group)
        self._transports: list[Transport] = [GlooTransport(provider)]
        if device != CPU:
            self._transports.append(NcclTransport(provider, device, self._timeout_s))
        self._channels: list[Channel] = []  # the last communicator's, one for each transport
        self._logs_channel = self._create_channel(self._transports[0], _Tag.LOGS)
        self._changed = threading.Condition()
        self.is_closed = False  # no transfer can write to its buffer any more
        self._pending_task_count = 0
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._submit(self._connect)
        threading.Thread(target=self._run_tasks, name="everstep-group", daemon=True).start()

    @property
    def is_usable(self) -> bool:
        return not (self.error or any(channel.has_failed for channel in self._channels))

    @property
    def is_connecting(self) -> bool:
        return not self.error and time.monotonic() < self._connect_deadline

    def open_channels(self) -> Channels:
        """Return channels that may be used once `wait_until_idle` has returned True."""
        with self._changed:
            self._channels = [self._create_channel(transport, _Tag.DATA) for transport in self._transports]
            if self.error:
                self._close_channels()
            return Channels(self._channels[0], self._channels[-1])

    def release_channels(self, quorum_id: int) -> None:
        """Close the channels, and drain them in the background. Every member must call this."""
        self._close_channels()
        self._submit(partial(self._drain, self._channels, quorum_id))

    def wait_until_idle(self, timeout_s: float) -> bool:
        """Return True once the group has connected and has drained its released channels, or is closed."""
        with self._changed:
            return self._changed.wait_for(lambda: self.is_closed or not self._pending_task_count, timeout_s)

    def close(self, reason: str = "the process group was closed") -> None:
        """Close the connections in the background, which fails all pending transfers."""
        with self._changed:
            if self.error:
                return
            self.error = reason
        self._tasks.put(None)
        threading.Thread(target=self._close_transports, name="everstep-group-close", daemon=True).start()

    def _create_channel(self, transport: Transport, tag: _Tag) -> Channel:
        return Channel(transport, tag, self.group_rank, len(self.spec.members), self._client.context.status)

    def _close_channels(self) -> None:
        for channel in self._channels:
            channel.close()

    def _close_transports(self) -> None:
        self._close_channels()
        with ExitStack() as stack:  # so that an error in one call skips no other
            stack.callback(self._record_closed)
            for transport in self._transports:
                stack.callback(transport.close)

    def _record_closed(self) -> None:
        with self._changed:
            self.is_closed = True
            self._changed.notify_all()

    def _submit(self, task: Callable[[], None]) -> None:
        with self._changed:
            self._pending_task_count += 1
            if not self.error:
                self._tasks.put(task)

    def _run_tasks(self) -> None:
        use_side_stream(self._device, f"group {self.stream_index}")
        while not self.error and (task := self._tasks.get()):
            try:
                task()
            except Exception as error:
                self.close(f"{type(error).__name__}: {error}")  # a traceback would keep the sockets open
            if not self.error:
                with self._changed:
                    self._pending_task_count -= 1
                    self._changed.notify_all()
        while not self._tasks.empty():  # a task refers to this group, and so would keep its buffers alive
            self._tasks.get()

    def _connect(self) -> None:
        spec = self.spec
        prefix = f"group/{spec.id.quorum_id}/{spec.id.index}/{self._rank}"
        connection = GroupConnectionInfo(
            *spec.store_address, prefix, self.group_rank, len(spec.members), self._client.secret
        )
        self._check_descriptors()
        _require_listener(spec.store_address)
        for transport in self._transports:
            self.is_connecting_devices = transport.device != CPU
            try:
                transport.connect(connection)
            finally:
                self.is_connecting_devices = False
                if self.error:  # `close` can't interrupt a connection attempt
                    transport.close()
            if self.error:
                return
        self._connect_deadline = 0.0

    def _check_descriptors(self) -> None:
        """Report a shortage of file descriptors, which c10d would silently retry for a minute.

        During that time the peers would look just as stuck as this rank.
        """
        descriptor_count = _BASE_DESCRIPTOR_COUNT + len(self.spec.members) - 1
        try:
            _require_free_descriptors(descriptor_count)
        except OSError as error:
            summary = (
                f"rank {self._rank} cannot open the {descriptor_count} file descriptors that it needs to "
                f"connect to the other replicas: {error.strerror}"
            )
            self._client.report(Exited(self._client.member, Failure("unreachable", summary)))
            raise

    def _drain(self, channels: list[Channel], quorum_id: int) -> None:
        if any(channel.has_failed for channel in channels):
            raise ConnectionError(f"a transfer in this process group failed in quorum {quorum_id}")
        logs_channel = self._logs_channel
        peers = logs_channel.peers
        outgoing = {
            peer: msgpack.encode((quorum_id, [channel.get_log(peer) for channel in channels]))
            for peer in peers
        }
        logs_by_peer = {}
        for peer, message in zip(
            peers, logs_channel.exchange_bytes(outgoing, peers, self._timeout_s), strict=True
        ):
            peer_quorum_id, logs_by_peer[peer] = msgpack.decode(message, type=tuple[int, list[PeerLog]])
            if peer_quorum_id != quorum_id:
                raise ConnectionError(f"a peer left quorum {peer_quorum_id}, and this rank left {quorum_id}")
        logs_channel.wait_for_transfers(self._timeout_s)
        logs_channel.truncate_log()
        for index, channel in enumerate(channels):
            channel.drain({peer: logs[index] for peer, logs in logs_by_peer.items()}, self._timeout_s)
