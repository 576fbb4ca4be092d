"""Selects a host's network address, and configures TCP keepalive."""

import ipaddress
import math
import socket
from collections.abc import Iterable
from contextlib import suppress

import psutil

from everstep.recovery.errors import HostError, InputError
from everstep.recovery.store_server import LOOPBACK

# This address is reserved for documentation, so only the default route matches it. No packet is sent to it.
_DEFAULT_ROUTE_ADDRESS = ("203.0.113.1", 9)
_MAX_KEEPALIVE_S = 32767  # the largest value that Linux accepts


def enable_keepalive(listener: socket.socket, hang_timeout_s: float) -> None:
    """Make the connections that `listener` accepts close after 6 * `hang_timeout_s` without a response.

    A lost host does not close its connections, so they would otherwise stay open.
    """
    seconds = min(math.ceil(hang_timeout_s), _MAX_KEEPALIVE_S // 3)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options = {socket.TCP_KEEPIDLE: 3 * seconds, socket.TCP_KEEPINTVL: seconds, socket.TCP_KEEPCNT: 3}
    for option, value in options.items():
        listener.setsockopt(socket.IPPROTO_TCP, option, value)
    # No keepalive is sent while a reply is unacknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 6000 * seconds)


def get_local_address(requested: str) -> str:
    """Return this host's IPv4 address that matches `requested`: an address, a subnet or an interface.

    `auto` selects the address that the host's name resolves to, or else the one on the default route.
    """
    interfaces = _interfaces()
    matches = [address for address, interface in interfaces.items() if requested == interface]
    with suppress(ValueError):
        subnet = ipaddress.IPv4Network(requested, strict=False)
        matches = [address for address in interfaces if ipaddress.IPv4Address(address) in subnet]
    if requested == "auto":
        with suppress(OSError):
            matches = [get_source_address(_DEFAULT_ROUTE_ADDRESS)]
        with suppress(OSError):
            resolved = socket.gethostbyname_ex(socket.gethostname())[2]
            matches = [
                address for address in resolved if address in interfaces and address != LOOPBACK
            ] or matches
    if not matches:
        available = ", ".join(f"{address} on {interface}" for address, interface in interfaces.items())
        raise InputError(f"the address {requested} is not one of this host's: {available}")
    return matches[0]


def get_source_address(destination: tuple[str, int]) -> str:
    """Return the local address from which this host would send to `destination`."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect(destination)  # connecting a UDP socket sends no packet
        return str(probe.getsockname()[0])


def get_interface(address: str) -> str:
    return _interfaces()[get_local_address(address)]


def require_interfaces(variable: str, names: Iterable[str]) -> None:
    """Raise `HostError` unless this host has each interface in `names`, which come from `variable`."""
    available = psutil.net_if_addrs()
    for name in names:
        if name not in available:
            raise HostError(
                f"{variable} names the interface {name!r}, but this host has only {', '.join(available)}. "
                "Correct the variable, or unset it."
            )


def _interfaces() -> dict[str, str]:
    """Map each of this host's IPv4 addresses to the name of its interface."""
    return {
        entry.address: name
        for name, addresses in psutil.net_if_addrs().items()
        for entry in addresses
        if entry.family == socket.AF_INET
    }
