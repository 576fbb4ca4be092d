"""Chooses the hosts of each replica. A rack is one NVLink domain, and a replica never spans two."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate
from typing import Literal

from msgspec import Struct, field

Tier = Literal["first", "same hosts", "in-rack spare", "another rack"]
_RackPriority = tuple[int, int, int, str]  # a sort key that ends in the rack's name; the minimum is best
_MAX_LISTED_RACKS = 5
MAX_UNSPLIT_LANES = 8  # a new run with more lanes has several lane groups in a building


class PlacementSpec(Struct, frozen=True):
    """The footprint of a replica: one unit of capacity on each of `host_count` hosts."""

    host_count: int
    host_capacity: int  # the number of replicas that can share a host
    replicas_per_rack: int  # the maximum replica count of a rack; its remaining hosts are in-rack spares
    packs_racks: bool = True  # fill one rack before using the next

    @classmethod
    def spread_evenly(cls, replicas: int, hosts: int) -> "PlacementSpec":
        """Return the spec that distributes `replicas` evenly over hosts that are each their own rack."""
        capacity = math.ceil(replicas / hosts)
        return cls(1, capacity, capacity, packs_racks=False)

    def get_rack_capacity(self, hosts: int) -> int:
        """Return the number of replicas that a rack of `hosts` hosts can run."""
        return min(self.replicas_per_rack, hosts * self.host_capacity // self.host_count)


class Rack(Struct):
    building: str
    loads: dict[str, int] = field(default_factory=dict)  # keyed by host name
    usable_hosts: set[str] = field(default_factory=set)
    replica_count: int = 0


class Racks(Struct):
    """The load and the usable hosts of every rack, with an index of the racks that have free capacity."""

    spec: PlacementSpec
    by_name: dict[str, Rack] = field(default_factory=dict)
    rack_by_host: dict[str, str] = field(default_factory=dict)  # keyed by host name
    lane_groups: tuple[int, ...] = ()  # empty until `assign_lane_groups`
    _groups_by_building: dict[str, list[int]] = field(default_factory=dict)  # the next two have these keys
    _replica_counts: dict[str, int] = field(default_factory=dict)
    _free_racks: dict[str, dict[str, _RackPriority]] = field(default_factory=dict)

    def set_host(self, host: str, rack: str, building: str, *, usable: bool) -> None:
        """Add or update a host. A host may change its rack only while it runs no replica."""
        if (previous_rack := self.rack_by_host.get(host, rack)) != rack:
            del self.by_name[previous_rack].loads[host]
            self.by_name[previous_rack].usable_hosts.discard(host)
            self._update_free_racks(previous_rack)
        self.rack_by_host[host] = rack
        record = self.by_name.setdefault(rack, Rack(building))
        record.loads.setdefault(host, 0)
        if usable:
            record.usable_hosts.add(host)
        else:
            record.usable_hosts.discard(host)
        self._update_free_racks(rack)

    def update_load(self, hosts: Sequence[str], change: Literal[1, -1]) -> None:
        """Record that a replica was added to `hosts` (1) or removed from them (-1)."""
        name = self.rack_by_host[hosts[0]]
        rack = self.by_name[name]
        for host in hosts:
            rack.loads[host] += change
        rack.replica_count += change
        self._replica_counts[rack.building] = self._replica_counts.get(rack.building, 0) + change
        self._update_free_racks(name)

    def has_capacity_in_last_rack(self, previous_hosts: Sequence[str]) -> bool:
        if not previous_hosts:
            return False
        name = self.rack_by_host[previous_hosts[0]]
        return name in self._free_racks[self.by_name[name].building]

    def find_free_hosts(
        self, previous_hosts: Sequence[str] = (), reserved_racks: Collection[str] = ()
    ) -> tuple[str, ...]:
        """Return hosts for a replica, or an empty tuple if there is no capacity.

        The order of preference is `previous_hosts`, spares in their rack, and a rack not in `reserved_racks`.
        """
        if self.has_capacity_in_last_rack(previous_hosts):
            return self._choose_hosts(self.rack_by_host[previous_hosts[0]], previous_hosts)
        for building in sorted(self._free_racks, key=self._get_building_priority):
            free_racks = self._free_racks[building]
            if reserved_racks:
                free_racks = {name: free_racks[name] for name in free_racks.keys() - reserved_racks}
            if best := min(free_racks.values(), default=None):
                return self._choose_hosts(best[-1], ())
        return ()

    def get_tier(self, previous_hosts: Sequence[str], chosen: Sequence[str]) -> Tier:
        if not previous_hosts or set(previous_hosts) == set(chosen):
            return "same hosts" if previous_hosts else "first"
        return (
            "in-rack spare"
            if self.rack_by_host[previous_hosts[0]] == self.rack_by_host[chosen[0]]
            else "another rack"
        )

    def get_capacity(self, *, without: str | None = None) -> int:
        """Return the number of replicas that the usable hosts can run, excluding the host `without`."""
        return sum(
            self.spec.get_rack_capacity(len(rack.usable_hosts) - (without in rack.usable_hosts))
            for rack in self.by_name.values()
        )

    def describe_shortage(self, replicas: int) -> str | None:
        """Describe the hosts that `replicas` replicas would lack even if every host were usable."""
        spec = self.spec
        sizes = {name: len(rack.loads) for name, rack in self.by_name.items() if rack.loads}
        capacity = sum(map(spec.get_rack_capacity, sizes.values()))
        if capacity >= replicas:
            return None
        slice_size = math.ceil(spec.replicas_per_rack * spec.host_count / spec.host_capacity)
        if slice_size > 1 and set(sizes.values()) == {1}:
            return "no two hosts are in one NVLink domain, by NVML or by the inventory"
        missing_slice_count = math.ceil((replicas - capacity) / spec.replicas_per_rack)
        message = (
            f"there is capacity for {capacity} of {replicas} replicas. {sum(sizes.values())} host(s) are in "
            f"{len(sizes)} NVLink domain(s), and the job is {missing_slice_count} "
            f"slice(s) of {slice_size} host(s) short."
        )
        deficits = sorted((slice_size - size, name) for name, size in sizes.items() if size < slice_size)
        if not deficits:
            return message
        entries = [f"{name} lacks {deficit}" for deficit, name in deficits[:_MAX_LISTED_RACKS]]
        if len(deficits) > _MAX_LISTED_RACKS:
            entries.append("...")
        return f"{message} Of the hosts for a slice, {', '.join(entries)}."

    def assign_lane_groups(self, lanes: int, groups: Sequence[int] = ()) -> None:
        """Distribute `groups` over the buildings, or else form groups that fit the buildings' capacities."""
        capacities: Counter[str] = Counter()
        for rack in self.by_name.values():
            capacities[rack.building] += self.spec.get_rack_capacity(len(rack.usable_hosts))
        shares = _share_lanes(lanes, capacities)
        self.lane_groups = groups = tuple(
            groups or (size for share in shares.values() for size in split_into_groups(share, lanes))
        )
        self._groups_by_building = {}
        if len(groups) <= len(shares):
            largest_first = sorted(range(len(groups)), key=lambda index: -groups[index])
            self._groups_by_building = {
                building: [group] for building, group in zip(shares, largest_first, strict=False)
            }
            return
        building_by_lane = [building for building, share in shares.items() for _ in range(share)]
        for group, end in enumerate(accumulate(groups)):
            middle_lane = end - 1 - groups[group] // 2
            self._groups_by_building.setdefault(building_by_lane[middle_lane], []).append(group)

    def choose_lane_group(self, host: str, preferred_lane: int, replica_counts: Mapping[int, int]) -> int:
        """Return the lane group for a replica on `host`, given the number of replicas of each group.

        It is a group of the host's building, if that has any: the one with `preferred_lane` unless that is
        full, and otherwise the one that lacks the most replicas.
        """
        sizes = self.lane_groups
        building = self.by_name[self.rack_by_host[host]].building
        candidates = self._groups_by_building.get(building) or range(len(sizes))
        preferred = bisect_right(list(accumulate(sizes)), preferred_lane)
        if preferred in candidates and replica_counts[preferred] < sizes[preferred]:
            return preferred
        return min(candidates, key=lambda group: replica_counts[group] - sizes[group])

    def _get_building_priority(self, building: str) -> tuple[float, str]:
        """Return a sort key that gives each building replicas for its lanes, and then its share of spares."""
        lane_count = sum(self.lane_groups[group] for group in self._groups_by_building.get(building, ()))
        replica_count = self._replica_counts.get(building, 0)
        return (replica_count + 1) / lane_count if lane_count else math.inf, building

    def _choose_hosts(self, name: str, previous_hosts: Sequence[str]) -> tuple[str, ...]:
        rack = self.by_name[name]
        free = [host for host in rack.usable_hosts if rack.loads[host] < self.spec.host_capacity]
        kept = set(previous_hosts).intersection(free)
        spares = iter(sorted(set(free) - kept, key=lambda host: (-rack.loads[host], len(host), host)))
        if not previous_hosts:
            return tuple(next(spares) for _ in range(self.spec.host_count))
        return tuple(host if host in kept else next(spares) for host in previous_hosts)

    def _update_free_racks(self, name: str) -> None:
        rack = self.by_name[name]
        spec = self.spec
        free_racks = self._free_racks.setdefault(rack.building, {})
        free_capacity = sum(spec.host_capacity - rack.loads[host] for host in rack.usable_hosts)
        if rack.replica_count < spec.replicas_per_rack and free_capacity >= spec.host_count:
            load_priority = -rack.replica_count if spec.packs_racks else rack.replica_count
            free_racks[name] = (load_priority, -len(rack.usable_hosts), len(name), name)
        else:
            free_racks.pop(name, None)


def split_into_groups(lane_count: int, total_lane_count: int) -> list[int]:
    """Return the sizes of the lane groups of a building with `lane_count` of a run's `total_lane_count`."""
    group_count = 1
    if total_lane_count > MAX_UNSPLIT_LANES:
        group_count = max(1, round(lane_count / math.sqrt(total_lane_count)))
    size, remainder = divmod(lane_count, group_count)
    return [size + (group < remainder) for group in range(group_count) if size]


def _share_lanes(lane_count: int, capacities: Mapping[str, int]) -> dict[str, int]:
    """Split `lane_count` in proportion to `capacities`. The result lists the largest building first."""
    buildings = sorted(capacities, key=lambda building: (-capacities[building], building))
    total = sum(capacities.values())
    shares = {building: lane_count * capacities[building] // total for building in buildings}
    by_remainder = sorted(buildings, key=lambda building: -(lane_count * capacities[building] % total))
    for building in by_remainder[: lane_count - sum(shares.values())]:
        shares[building] += 1
    return shares
