"""The address of the controller's store, which changes when the controller fails over to another host."""

import ipaddress
import mmap
import socket
import threading
import time
from contextlib import suppress

import psutil

Address = tuple[str, int]

_POLL_INTERVAL_S = 0.1
_CONNECT_TIMEOUT_S = 0.25
_CLOSE_STALE_FOR_S = 10.0  # longer than a connection attempt, which may have begun just before the failover


class StoreAddress:
    """An IPv4 address and port in shared memory, so that an update reaches every forked process."""

    def __init__(self, *, can_fail_over: bool = False) -> None:
        self._can_fail_over = can_fail_over
        # One 64-bit integer, so that no reader sees half of an update.
        self._packed = memoryview(mmap.mmap(-1, 8)).cast("Q")

    def set(self, address: Address) -> None:
        host, port = address
        self._packed[0] = int(ipaddress.IPv4Address(host)) << 16 | port

    def get(self) -> Address:
        host, port = divmod(self._packed[0], 1 << 16)
        return str(ipaddress.IPv4Address(host)), port

    def get_reachable(self) -> Address:
        """Return the address, or raise `OSError` without the stack trace that c10d logs for each attempt."""
        address = self.get()
        if self._can_fail_over:
            socket.create_connection(address, _CONNECT_TIMEOUT_S).close()
        return address

    def start_closing_stale_connections(self) -> None:
        """Start a thread that shuts down this process's connections to the store's previous addresses.

        A lost host closes no connection, and only a socket shutdown can interrupt a call on a store.
        """
        if self._can_fail_over:
            threading.Thread(target=self._monitor_address, name="everstep-store-address", daemon=True).start()

    def _monitor_address(self) -> None:
        current_address = self.get()
        deadlines: dict[Address, float] = {}  # until which connections to each old address are closed
        while True:
            time.sleep(_POLL_INTERVAL_S)
            address = self.get()
            now = time.monotonic()
            if address != current_address:
                deadlines[current_address] = now + _CLOSE_STALE_FOR_S
                current_address = address
            deadlines = {stale: deadline for stale, deadline in deadlines.items() if now < deadline}
            if deadlines:
                _close_connections(deadlines.keys() - {current_address})


def _close_connections(addresses: set[Address]) -> None:
    for connection in psutil.Process().net_connections("tcp"):
        remote = connection.raddr
        if remote and (remote.ip.removeprefix("::ffff:"), remote.port) in addresses:
            with (
                suppress(OSError),
                socket.fromfd(connection.fd, connection.family, connection.type) as duplicate,
            ):
                if duplicate.getpeername()[1] == remote.port:  # the descriptor has not been reused
                    duplicate.shutdown(socket.SHUT_RDWR)
