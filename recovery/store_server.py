"""Serves a c10d `TCPStore` on one address."""

import socket
from datetime import timedelta

from torch.distributed import TCPStore

LOOPBACK = "127.0.0.1"


def create_listener(address: str = LOOPBACK) -> socket.socket:
    """Return a socket that listens on a free port of `address`.

    Pass it to `serve_store`, because a `TCPStore` would otherwise bind to every interface.
    """
    return socket.create_server((address, 0), backlog=socket.SOMAXCONN)


def serve_store(listener: socket.socket, timeout_s: float) -> TCPStore:
    """Start a store server that takes ownership of `listener`."""
    host, port = listener.getsockname()
    return TCPStore(
        host,
        port,
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,
        timeout=timedelta(seconds=timeout_s),
        master_listen_fd=listener.detach(),
    )
