"""Decides which hosts probe each other continuously, and which hosts their reports show to be silent.

In a large job, heartbeats are seconds apart, so a host's peers notice its silence before the controller does.
The racks form a ring, and each host monitors one host in each of the nearest racks. The ring does not depend
on the quorum, so an ejection or a rejoin changes no host's peers.
"""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from hashlib import blake2b

from msgspec import Struct, field

_RING_OFFSETS = (-2, -1, 1, 2)
MIN_REPORTING_RACKS = 2


class RackRing(Struct):
    """Racks in the order of their names' hashes, so that racks that share a switch are rarely neighbors."""

    _racks: list[str] = field(default_factory=list)

    def add_rack(self, rack: str) -> None:
        if self._find_index(rack) is None:
            insort(self._racks, rack, key=_hash_name)

    def get_neighbors(self, rack: str) -> list[str]:
        """Return the racks that monitor `rack`, which are also those that it monitors."""
        index = self._find_index(rack)
        if index is None or len(self._racks) <= MIN_REPORTING_RACKS:
            return []
        neighbors = {self._racks[(index + offset) % len(self._racks)] for offset in _RING_OFFSETS}
        return sorted(neighbors)

    def _find_index(self, rack: str) -> int | None:
        index = bisect_left(self._racks, _hash_name(rack), key=_hash_name)
        return index if self._racks[index : index + 1] == [rack] else None


@cache
def _hash_name(name: str) -> bytes:
    return blake2b(name.encode(), digest_size=16).digest()


def select_peers(host_index: int, host_count: int, other_rack: Sequence[str]) -> list[str]:
    """Return the hosts of `other_rack` that host `host_index` of a rack with `host_count` hosts monitors."""
    if not other_rack:
        return []
    indices = range(host_index, max(host_count, len(other_rack)), host_count)
    return [other_rack[index % len(other_rack)] for index in indices]


class SilenceReport(Struct, frozen=True, array_like=True):
    """The peers that have stopped replying to one host's probes."""

    rack: str  # of the reporting host
    peer_count: int  # the number of hosts that it monitors
    silent_since: dict[str, float]  # the time of the first failed probe, by peer


def find_silent_hosts(
    reports: Sequence[SilenceReport], heartbeat_times: Mapping[str, float], probe_timeout_s: float
) -> dict[str, float]:
    """Return the hosts that `MIN_REPORTING_RACKS` racks report as silent, and since when.

    Args:
        reports: The latest report of each live host that has one.
        heartbeat_times: The time of the last heartbeat of each live host.
        probe_timeout_s: The duration of silence after which a host reports a peer.
    """
    # More than half of the hosts have sent a heartbeat at or after this time.
    majority_heartbeat_at = sorted(heartbeat_times.values())[(len(heartbeat_times) - 1) // 2]
    times_by_host: defaultdict[str, dict[str, float]] = defaultdict(dict)  # the inner key is a rack
    for report in reports:
        live_peers = {name: since for name, since in report.silent_since.items() if name in heartbeat_times}
        reachable_count = report.peer_count - len(report.silent_since)
        if len(live_peers) > reachable_count:  # the reporting host may be the partitioned one
            continue
        for name, since in live_peers.items():
            # A heartbeat from before the silence may have waited in the controller's queue.
            has_sent_heartbeat = heartbeat_times[name] > since + probe_timeout_s / 2
            if since < majority_heartbeat_at and not has_sent_heartbeat:
                times_by_host[name][report.rack] = since
    return {
        name: max(times.values())
        for name, times in times_by_host.items()
        if len(times) >= MIN_REPORTING_RACKS
    }
