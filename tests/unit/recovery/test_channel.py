"""Draining a channel that its members abandoned at different points."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from memory_transport import TIMEOUT_S, Wire

from everstep.recovery.replica.channel import ChannelClosed

MEMBERS = (0, 1, 2)
PAIRS = [(sender, receiver) for sender in MEMBERS for receiver in MEMBERS if sender != receiver]
all_to_alls = st.lists(st.dictionaries(st.sampled_from(PAIRS), st.integers(1, 9)), max_size=4)


def post_all_to_alls(channel, sizes_by_call, call_count):
    """Make the first `call_count` calls of `post_receives` and `post_sends`, which alternate."""
    for index in range(call_count):
        sizes = sizes_by_call[index // 2]
        own_end = 0 if index % 2 else 1
        messages = {
            pair[1 - own_end]: torch.ones(size)
            for pair, size in sizes.items()
            if pair[own_end] == channel.rank
        }
        (channel.post_sends if index % 2 else channel.post_receives)(messages)


@given(all_to_alls, all_to_alls, st.data())
def test_a_drained_group_carries_the_next_quorum_intact(committed, abandoned, data):
    wire = Wire()
    channels = [wire.create_channel("row", MEMBERS, member) for member in MEMBERS]
    for channel in channels:
        post_all_to_alls(channel, committed, 2 * len(committed))
    for channel in channels:
        channel.wait_for_transfers(TIMEOUT_S)
        if data.draw(st.booleans()):  # a member may be closed before it learns of the commit
            channel.truncate_log()
    for channel in channels:
        post_all_to_alls(channel, abandoned, data.draw(st.integers(0, 2 * len(abandoned))))
        channel.close()
    logs = {(sender, receiver): channels[sender].get_log(receiver) for sender, receiver in PAIRS}

    def drain_and_exchange(channel):
        channel.drain({peer: logs[peer, channel.rank] for peer in channel.peers}, TIMEOUT_S)
        successor = wire.create_channel("row", MEMBERS, channel.rank)
        outgoing = {peer: bytes([channel.rank]) * (30 * channel.rank + 1) for peer in channel.peers}
        return successor.exchange_bytes(outgoing, channel.peers, TIMEOUT_S)

    for channel, received in zip(channels, wire.run_threads(drain_and_exchange, channels), strict=True):
        assert received == [bytes([peer]) * (30 * peer + 1) for peer in channel.peers]
    assert not wire.has_unmatched_transfers()


def test_a_receive_that_a_dummy_completes_does_not_succeed():
    wire = Wire()
    receiver, sender = (wire.create_channel("row", (0, 1), member) for member in (0, 1))
    buffer = torch.ones(4)
    receiver.post_receives({1: buffer})
    receiver.post_sends({})
    for channel in (receiver, sender):
        channel.close()
    sender.drain({0: receiver.get_log(1)}, TIMEOUT_S)
    assert not buffer.any()
    with pytest.raises(ChannelClosed):
        receiver.wait_for_transfers(TIMEOUT_S)
