"""One quorum's stream of messages in a process group, which can be abandoned without breaking the group.

Neither gloo nor NCCL can cancel a posted transfer. When a fault interrupts a step, the members of a healthy
group have posted different numbers of them. Each channel therefore logs the sizes of its messages. The
members exchange those logs, and `Channel.drain` posts a dummy for every transfer that has no counterpart.
"""

import threading
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from msgspec import Struct

from everstep.checkpoint.tensor_utils import from_bytes
from everstep.recovery.rank_status import RankStatus
from everstep.recovery.replica.transports import Messages, Transport

_LENGTH_BYTES = 8
_INLINE_BYTES = 56  # a shorter message follows its length, and so needs no second transfer


class ChannelClosed(Exception):
    """The channel's quorum has ended, or its process group has been closed."""


class PeerLog(Struct, frozen=True, array_like=True):
    """The sizes of the messages between a channel and one peer, for each all-to-all. `None` is no message."""

    first_index: int  # all members have completed the earlier all-to-alls
    received: list[int | None]
    sent: list[int | None]


class Channel:
    """Posts all-to-alls, which every member of the group must post in the same order."""

    def __init__(
        self, transport: Transport | None, tag: int, rank: int, size: int, status: RankStatus
    ) -> None:
        """A group of one member has no `transport`, and its messages must be empty mappings."""
        self.rank = rank
        self.peers = [peer for peer in range(size) if peer != rank]
        self.has_failed = False  # its transport has raised, and can't be used again
        self.is_waiting = False  # after `close`, this means that the calling task will do nothing but raise
        self._transport = transport
        self._tag = tag
        self._status = status
        self._lock = threading.RLock()
        self._is_open = True
        self._first_index = 0
        self._received_sizes: list[dict[int, int]] = []
        self._sent_sizes: list[dict[int, int]] = []
        self._pending_receives: deque[Any] = deque()
        self._pending_sends: deque[Any] = deque()

    def post_receives(self, incoming: Messages) -> None:
        """Begin an all-to-all. A peer's data may then arrive before the local data is ready."""
        if self._transport:
            self._post(self._transport.post_receives, incoming, self._received_sizes, self._pending_receives)

    def post_sends(self, outgoing: Messages) -> None:
        """Complete the oldest all-to-all that `post_receives` has begun."""
        if self._transport:
            self._post(self._transport.post_sends, outgoing, self._sent_sizes, self._pending_sends)

    def wait_for_transfers(self, timeout_s: float) -> None:
        """Wait for the receives first, because gloo does not fail a pending send when its peer dies."""
        self.is_waiting = True
        self._wait(self._pending_receives, timeout_s)
        self._wait(self._pending_sends, timeout_s)
        self.is_waiting = False
        self._require_open()  # the data may be a peer's dummy

    def all_to_all(self, outgoing: Messages, incoming: Messages, timeout_s: float) -> None:
        self.post_receives(incoming)
        self.post_sends(outgoing)
        self.wait_for_transfers(timeout_s)

    def exchange_bytes(
        self, outgoing: Mapping[int, bytes], sources: Iterable[int], timeout_s: float
    ) -> list[bytes]:
        """Post messages of any length on gloo, and return those of `sources`.

        This waits only for the receives. Call `wait_for_transfers` once the receivers are known to be ready.
        """
        headers = {peer: bytearray(_LENGTH_BYTES + _INLINE_BYTES) for peer in sources}
        own_headers = {
            peer: len(message).to_bytes(_LENGTH_BYTES) + message[:_INLINE_BYTES].ljust(_INLINE_BYTES)
            for peer, message in outgoing.items()
        }
        self._exchange_buffers(own_headers, headers, timeout_s)
        lengths = {peer: int.from_bytes(header[:_LENGTH_BYTES]) for peer, header in headers.items()}
        bodies = {peer: bytearray(length) for peer, length in lengths.items() if length > _INLINE_BYTES}
        own_bodies = {peer: message for peer, message in outgoing.items() if len(message) > _INLINE_BYTES}
        self._exchange_buffers(own_bodies, bodies, timeout_s)
        return [
            bytes(bodies.get(peer) or headers[peer][_LENGTH_BYTES : _LENGTH_BYTES + length])
            for peer, length in lengths.items()
        ]

    def truncate_log(self) -> None:
        """Discard the log. Call this only when every member has completed all of its all-to-alls."""
        with self._lock:
            if self._is_open:
                self._first_index += len(self._sent_sizes)
                self._received_sizes.clear()
                self._sent_sizes.clear()

    def close(self) -> None:
        """Make all further calls raise `ChannelClosed`, except `get_log` and `drain`."""
        self._is_open = False  # without the lock, which a blocked launch of an NCCL kernel may hold

    def get_log(self, peer: int) -> PeerLog:
        with self._lock:
            return PeerLog(
                self._first_index,
                [sizes.get(peer) for sizes in self._received_sizes],
                [sizes.get(peer) for sizes in self._sent_sizes],
            )

    def drain(self, peer_logs: Mapping[int, PeerLog], timeout_s: float) -> None:
        """After `close` on all members, complete every all-to-all that any of them has begun."""
        transport = self._transport
        assert transport
        receive_count = self._first_index + len(self._received_sizes)
        send_count = self._first_index + len(self._sent_sizes)
        total = max(receive_count, *(log.first_index + len(log.received) for log in peer_logs.values()))

        def create_dummies(index: int, *, for_sending: bool) -> Messages:
            sizes = {}
            for peer, log in peer_logs.items():
                entries = log.received if for_sending else log.sent
                offset = index - log.first_index
                if offset < len(entries) and (size := entries[offset]) is not None:
                    sizes[peer] = size
            dummy = torch.zeros(max(sizes.values(), default=0), dtype=torch.uint8, device=transport.device)
            return {peer: dummy[:size] for peer, size in sizes.items()}

        for index in range(send_count, total):
            if index >= receive_count:
                incoming = create_dummies(index, for_sending=False)
                self._pending_receives += transport.post_receives(incoming, self._tag)
            self._pending_sends += transport.post_sends(create_dummies(index, for_sending=True), self._tag)
        self._wait(self._pending_receives, timeout_s)
        self._wait(self._pending_sends, timeout_s)

    def _exchange_buffers(
        self, outgoing: Mapping[int, bytes], incoming: Mapping[int, bytearray], timeout_s: float
    ) -> None:
        self.post_receives(
            {peer: torch.frombuffer(buffer, dtype=torch.uint8) for peer, buffer in incoming.items()}
        )
        self.post_sends({peer: from_bytes(message) for peer, message in outgoing.items()})
        self._wait(self._pending_receives, timeout_s)
        self._require_open()

    def _post(self, post: Any, messages: Messages, log: list[dict[int, int]], pending: deque[Any]) -> None:
        with self._lock:
            self._require_open()
            log.append({peer: tensor.nbytes for peer, tensor in messages.items()})
            try:
                pending += post(messages, self._tag)
            except Exception:
                self.has_failed = True
                raise

    def _wait(self, pending: deque[Any], timeout_s: float) -> None:
        """Wait for each transfer once. An abandoned task and `drain` may both call this."""
        while self._transport:
            try:
                transfer = pending.popleft()
            except IndexError:
                return
            try:
                self._transport.wait_for_transfer(transfer, timeout_s)
            except Exception:
                self.has_failed = True
                raise
            self._status.record_progress()

    def _require_open(self) -> None:
        if not self._is_open:
            raise ChannelClosed
