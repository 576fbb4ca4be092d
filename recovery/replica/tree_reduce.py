"""An all-reduce of small values in host memory, along the rows and then along the first column."""

from collections.abc import Callable

from everstep.recovery.replica.communicator import Communicator


def tree_reduce[T](
    communicator: Communicator,
    value: T,
    merge: Callable[[list[T], bool], T],
    encode: Callable[[T], bytes],
    decode: Callable[[bytes], T],
) -> T:
    """Return the merged value of all replicas. It runs as a communicator task, and acts as a barrier.

    `merge` gets the values of a row or of the column, in no fixed order, and whether they cover all replicas.
    """
    layout = communicator.layout
    row_index, column_index = layout.find_position(communicator.replica_rank)
    levels = [(communicator.row.host, layout.rows[row_index].index(layout.columns[0][row_index]))]
    if column_index == 0 and len(layout.rows) > 1:
        levels.append((communicator.column.host, 0))
    timeout_s = communicator.peer_timeout_s

    for level, (channel, root) in enumerate(levels):
        if channel.rank == root:
            values = [value, *map(decode, channel.exchange_bytes({}, channel.peers, timeout_s))]
            value = merge(values, level == 1 or len(layout.rows) == 1)
        else:
            channel.exchange_bytes({root: encode(value)}, (), timeout_s)

    message = None
    for channel, root in reversed(levels):
        if channel.rank != root:
            (message,) = channel.exchange_bytes({}, [root], timeout_s)
        elif channel.peers:
            outgoing = dict.fromkeys(channel.peers, encode(value) if message is None else message)
            channel.exchange_bytes(outgoing, (), timeout_s)
    for channel, _ in levels:
        channel.wait_for_transfers(communicator.transfer_timeout_s)
    return value if message is None else decode(message)
