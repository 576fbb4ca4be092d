"""A fake `GlooTransport` that enforces the constraints of both gloo and NCCL.

Messages match in order within a tag, and must have equal sizes and belong to the same all-to-all. A send
completes only once its receive is posted. No transfer can be cancelled: the data is read and written at some
time after the match, unless either side has closed the group by then.
"""

from collections import Counter, defaultdict, deque
from dataclasses import dataclass

from scheduler import WaitQueue
from torch import Tensor

from everstep.checkpoint.tensor_utils import CPU
from everstep.recovery.replica.transports import CONNECT_TIMEOUT_S

_RETRANSMISSION_INTERVAL_S = 0.2


class Connections:
    """The transports of all processes."""

    def __init__(self, network):
        self.network = network
        self.by_prefix = defaultdict(dict)  # and then by rank in the group
        self.connect_delays_s = {}  # by process, until its first connection attempt
        self._delays_ended = WaitQueue(network.scheduler)
        self.delayed_processes = set()  # those whose delay has begun and has not ended

    def wait_for_connect_delay(self, process):
        """Block until the delay of `process`, which begins with its first connection attempt, has ended."""
        if delay_s := self.connect_delays_s.pop(process, None):
            self.delayed_processes.add(process)
            self.network.scheduler.call_later(delay_s, self._end_connect_delay, process)
        self._delays_ended.wait_for(lambda: process not in self.delayed_processes)

    def get_open_transports(self):
        transports = (transport for peers in self.by_prefix.values() for transport in peers.values())
        return [transport for transport in transports if transport.is_open]

    def _end_connect_delay(self, process):
        self.delayed_processes.remove(process)
        self._delays_ended.notify_all()


@dataclass(eq=False, slots=True)
class Transfer:
    peer: "Transport"
    tensor: Tensor
    all_to_all_index: int
    is_dummy: bool  # a drain has posted it, or has posted the send that it has matched
    is_send: bool
    is_matched: bool = False
    is_complete: bool = False
    error: str | None = None


class Transport:
    device = CPU

    def __init__(self, connections, _provider):
        self.is_draining = False
        self.has_failed = False
        self.message_count = 0
        self._connections = connections
        self._network = connections.network
        self._scheduler = self._network.scheduler
        self._process = self._scheduler.get_current_process()
        self._changed = WaitQueue(self._scheduler)
        self._is_connected = False
        self._is_closed = False
        self._peers = {}  # by rank in the group, including this one
        self._reset_peers = set()  # those that are known to have closed their connections
        self._unmatched = defaultdict(deque)  # by peer, tag and `is_send`
        self._incomplete = {}  # an ordered set of transfers
        self._all_to_all_counts = Counter()  # by tag and `is_send`

    @property
    def is_open(self):
        return self._is_connected and not self._is_closed

    def inject_reset(self):
        """Break the connections of this member, as a transient network error does."""
        self.has_failed = True
        self._break_connections()

    def connect(self, connection):
        """Block until all members have connected to the same prefix, in a store that is still served."""
        network = self._network
        address = (connection.host, connection.port)
        self._connections.wait_for_connect_delay(self._process)
        network.sleep_for_latency()
        network.require_listener(address)
        peers = self._peers = self._connections.by_prefix[connection.prefix]
        self._scheduler.require_invariant(
            connection.rank not in peers, f"prefix={connection.prefix} is connected twice"
        )
        self._group_key = (address, connection.size)
        self._scheduler.require_invariant(
            all(peer._group_key == self._group_key for peer in peers.values()),
            f"the members of prefix={connection.prefix} disagree on its store or its size",
        )
        peers[connection.rank] = self
        self._process.exit_callbacks.append(self._break_connections)
        network.changed.notify_all()

        def can_return():
            return address not in network.stores or (
                len(peers) == connection.size
                and all(network.can_reach(self._process.host, peer._process.host) for peer in peers.values())
            )

        has_returned = network.changed.wait_for(can_return, CONNECT_TIMEOUT_S)
        network.sleep_for_latency()
        if not has_returned or address not in network.stores:
            self._raise_error(f"prefix={connection.prefix} did not connect")
        self._is_connected = True

    def post_receives(self, incoming, tag):
        return self._post_transfers(incoming, tag, is_send=False)

    def post_sends(self, outgoing, tag):
        return self._post_transfers(outgoing, tag, is_send=True)

    def wait_for_transfer(self, transfer, timeout_s):
        if not self._changed.wait_for(lambda: transfer.is_complete or transfer.error, timeout_s):
            self._raise_error(f"a transfer took longer than timeout_s={timeout_s}")
        if transfer.error:
            self.has_failed = True
            raise ConnectionError(transfer.error)

    def close(self):
        """As with gloo, this has no effect on a connection attempt."""
        if self._is_connected:
            self._scheduler.sleep(0.001)
            self._break_connections()

    def _raise_error(self, message):
        self.has_failed = True
        self._break_connections()
        raise ConnectionError(message)

    def _post_transfers(self, messages, tag, *, is_send):
        self._scheduler.require_invariant(
            self._is_connected or self._is_closed, "a transfer is posted before its group has connected"
        )
        index = self._all_to_all_counts[tag, is_send]
        self._all_to_all_counts[tag, is_send] += 1
        transfers = []
        for peer_rank, tensor in messages.items():
            peer = self._peers[peer_rank]
            if self._is_closed or peer in self._reset_peers:
                self.has_failed = True
                raise ConnectionError(f"the connection to peer {peer_rank} is closed")
            transfer = Transfer(peer, tensor, index, self.is_draining, is_send)
            transfers.append(transfer)
            self._incomplete[transfer] = None
            self.message_count += 1
            if peer._is_closed:
                continue
            if counterparts := peer._unmatched[self, tag, not is_send]:
                counterpart = counterparts.popleft()
                self._match_transfers(*((transfer, counterpart) if is_send else (counterpart, transfer)))
            else:
                self._unmatched[peer, tag, is_send].append(transfer)
        return transfers

    def _match_transfers(self, send, receive):
        sent, expected = ((side.tensor.nbytes, side.all_to_all_index) for side in (send, receive))
        if sent != expected:
            self._scheduler.require_invariant(
                False, f"mismatched messages: (byte count, all-to-all index) is {sent}, expected {expected}"
            )
        send.is_matched = receive.is_matched = True
        receive.is_dummy |= send.is_dummy
        self._scheduler.call_later(self._network.draw_latency_s(), self._deliver_message, send, receive)

    def _deliver_message(self, send, receive):
        sender, receiver = receive.peer, send.peer
        if sender._is_closed or receiver._is_closed:
            return
        if not self._network.can_reach(sender._process.host, receiver._process.host):
            self._scheduler.call_later(_RETRANSMISSION_INTERVAL_S, self._deliver_message, send, receive)
            return
        receive.tensor.numpy().view("uint8")[:] = send.tensor.numpy().view("uint8")
        for transport, transfer in ((sender, send), (receiver, receive)):
            transfer.is_complete = True
            del transport._incomplete[transfer]
            transport._changed.notify_all()

    def _break_connections(self):
        if self._is_closed:
            return
        self._is_closed = True
        for transfer in self._incomplete:
            if transfer.peer not in self._reset_peers:
                transfer.error = "the process group was closed"
        self._changed.notify_all()
        for peer in self._peers.values():
            if peer is not self:
                self._scheduler.call_later(self._network.draw_latency_s(), peer._receive_reset, self)

    def _receive_reset(self, peer):
        """As with gloo, only a timeout ends a pending send, or the receive of a partly sent message."""
        if not self._network.can_reach(self._process.host, peer._process.host):
            self._scheduler.call_later(_RETRANSMISSION_INTERVAL_S, self._receive_reset, peer)
            return
        self._reset_peers.add(peer)
        for transfer in self._incomplete:
            if transfer.peer is peer and not (transfer.is_send or transfer.is_matched):
                transfer.error = "the peer closed the connection"
        self._changed.notify_all()
