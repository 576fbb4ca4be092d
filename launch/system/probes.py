"""Probes whether other hosts are reachable, without blocking.

A probe is a TCP connection attempt to a port on which nothing listens. The target's kernel refuses it, which
is the reply. So a reply needs no process on the target, and there is no accept backlog that could fill up.
"""

import errno
import select
import socket
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Protocol

from everstep.launch.system.processes import close_on_fork
from everstep.recovery.store_address import Address

PROBES_PER_TIMEOUT = 8
MIN_FAILED_PROBES = 4  # so that one lost packet is no timeout, even if the prober was not polled for a while


def reserve_probe_port(address: str) -> socket.socket:
    """Return a socket that is bound to a free port of `address`, so that no process can listen there."""
    reservation = socket.socket()
    reservation.bind((address, 0))
    return reservation


class Probe(Protocol):
    def has_reply(self) -> bool: ...

    def close(self) -> None: ...


class TcpProbe:
    _REPLY_CODES = (0, errno.ECONNREFUSED)  # other errors come from a router or from this host

    def __init__(self, address: Address) -> None:
        self._socket = close_on_fork(socket.socket())
        self._socket.setblocking(False)
        self._error_code = self._socket.connect_ex(address)

    def has_reply(self) -> bool:
        if self._error_code == errno.EINPROGRESS:
            poll = select.poll()
            poll.register(self._socket, select.POLLOUT)
            if poll.poll(0):
                self._error_code = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        return self._error_code in self._REPLY_CODES

    def close(self) -> None:
        self._socket.close()


@dataclass
class _Target:
    address: Address
    pending_probes: deque[Probe] = field(default_factory=deque)  # the latest since the last reply
    first_probe_at: float = 0.0  # since the last reply
    has_replied: bool = False
    has_timed_out: bool = False

    def close_probes(self, keep_count: int = 0) -> None:
        while len(self.pending_probes) > keep_count:
            self.pending_probes.popleft().close()


class ConnectivityProber:
    """Probes each target `PROBES_PER_TIMEOUT` times in `timeout_s`, and tracks which have timed out."""

    def __init__(self, timeout_s: float, send_probe: Callable[[Address], Probe] = TcpProbe) -> None:
        self._timeout_s = timeout_s
        self._send_probe = send_probe
        self._targets: dict[str, _Target] = {}
        self._next_round_at = 0.0

    def set_targets(self, addresses: Mapping[str, Address]) -> None:
        """Probe the hosts in `addresses` from now on. A host whose address is unchanged keeps its history."""
        for name, target in list(self._targets.items()):
            if addresses.get(name) != target.address:
                self._targets.pop(name).close_probes()
        for name in addresses.keys() - self._targets.keys():
            self._targets[name] = _Target(addresses[name])

    def poll(self, now: float) -> bool:
        """Run a round of probes if one is due. Return True if a host became or ceased to be silent."""
        if now < self._next_round_at:
            return False
        self._next_round_at = now + self._timeout_s / PROBES_PER_TIMEOUT
        previously_silent = self.get_silence_durations(now).keys()
        for target in self._targets.values():
            self._probe_target(target, now)
        return self.get_silence_durations(now).keys() != previously_silent

    def get_silence_durations(self, now: float) -> dict[str, float]:
        """Return the seconds since the first failed probe, for each host that replied and then timed out.

        A host that has never replied is omitted, because a firewall may drop the probes.
        """
        return {
            name: now - target.first_probe_at
            for name, target in self._targets.items()
            if target.has_replied and target.has_timed_out
        }

    def select_unreachable(self, names: Iterable[str]) -> tuple[str, ...] | None:
        """Return the targets in `names` that have timed out, or None unless all of them have a result."""
        targets = {name: self._targets[name] for name in names}
        if not targets or not all(target.has_replied or target.has_timed_out for target in targets.values()):
            return None
        return tuple(name for name, target in targets.items() if target.has_timed_out)

    def _probe_target(self, target: _Target, now: float) -> None:
        if any(probe.has_reply() for probe in target.pending_probes):
            target.has_replied = True
            target.close_probes()
        if not target.pending_probes:
            target.first_probe_at = now
        target.has_timed_out = (
            len(target.pending_probes) >= MIN_FAILED_PROBES and now - target.first_probe_at >= self._timeout_s
        )
        with suppress(OSError):  # this process is out of file descriptors, which says nothing about `target`
            target.pending_probes.append(self._send_probe(target.address))
        target.close_probes(keep_count=PROBES_PER_TIMEOUT)
