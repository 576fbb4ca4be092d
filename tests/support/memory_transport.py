"""An in-memory transport for real `Channel` objects, with one thread for each member of a group."""

import threading
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

import torch

from everstep.recovery.rank_status import RankStatus
from everstep.recovery.replica.channel import Channel

TIMEOUT_S = 30


class Wire:
    """The state that all groups share."""

    def __init__(self):
        self.changed = threading.Condition()
        self.posted = defaultdict(list)  # by group, sender, receiver and "send" or "receive"
        self.sent_bytes = Counter()  # by sender and receiver
        self.message_sizes = []
        self.is_broken = False

    def create_channel(self, name, members, member):
        rank = members.index(member)
        transport = Transport(self, (name, members), members, member) if len(members) > 1 else None
        return Channel(transport, 0, rank, len(members), RankStatus())

    def has_unmatched_transfers(self):
        counts = {key: len(tensors) for key, tensors in self.posted.items()}
        return any(
            counts.get((*key[:-1], "send"), 0) != counts.get((*key[:-1], "receive"), 0) for key in counts
        )

    def run_threads(self, function, arguments):
        """Return the result of `function` for each of `arguments`, or raise the first error."""
        errors = []

        def run_thread(argument):
            try:
                return function(argument)
            except Exception as error:
                with self.changed:
                    errors.append(error)
                    self.is_broken = True  # the other threads fail at once
                    self.changed.notify_all()

        with ThreadPoolExecutor(len(arguments)) as pool:
            results = list(pool.map(run_thread, arguments))
        if errors:
            raise errors[0]
        return results


class Transport:
    """As strict as NCCL: the n-th all-to-all of each member matches the n-th of all others, in every size."""

    device = torch.device("cpu")

    def __init__(self, wire, group, members, member):
        self._wire, self._group, self._members, self._member = wire, group, members, member

    def post_receives(self, incoming, _tag):
        return self._post(incoming, "receive", "send")

    def post_sends(self, outgoing, _tag):
        return self._post(outgoing, "send", "receive")

    def wait_for_transfer(self, transfer, _timeout_s):
        counterparts, index = transfer
        wire = self._wire
        with wire.changed:
            wire.changed.wait_for(lambda: len(counterparts) > index or wire.is_broken, TIMEOUT_S)
            assert len(counterparts) > index, f"all-to-all {index} of {self._group} has no counterpart"

    def _post(self, messages, kind, other_kind):
        wire = self._wire
        transfers = []
        assert self._members.index(self._member) not in messages
        with wire.changed:
            for rank, peer in enumerate(self._members):
                if peer == self._member:
                    continue
                pair = (self._member, peer) if kind == "send" else (peer, self._member)
                own, counterparts = (wire.posted[self._group, *pair, key] for key in (kind, other_kind))
                index = len(own)
                own.append(messages.get(rank))
                if index < len(counterparts):
                    self._deliver(
                        pair, *(wire.posted[self._group, *pair, key][index] for key in ("send", "receive"))
                    )
                if rank in messages:
                    transfers.append((counterparts, index))
            wire.changed.notify_all()
        return transfers

    def _deliver(self, pair, source, destination):
        assert (source is None) == (destination is None)
        if source is not None:
            assert source.nbytes == destination.nbytes
            destination.view(torch.uint8).copy_(source.view(torch.uint8))
            self._wire.sent_bytes[pair] += source.nbytes
            self._wire.message_sizes.append(source.nbytes)
