"""The controller's record of each host: its liveness, its health, and what it should run."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from textwrap import shorten
from typing import Any

from msgspec import Struct, field, structs

from everstep.goodput import event_types
from everstep.recovery.assignment import Member
from everstep.recovery.controller.actions import LogEvent
from everstep.recovery.controller.peer_monitoring import (
    RackRing,
    SilenceReport,
    find_silent_hosts,
    select_peers,
)
from everstep.recovery.controller.placement import Racks
from everstep.recovery.errors import InputError
from everstep.recovery.protocol import FaultRequest, Health, Heartbeat, Placement, StartRequest
from everstep.recovery.store_address import Address

MAX_PROBES = 16  # the number of other hosts that one host probes


class HostRecord(Struct):
    placement: Placement  # without `monitored_peers`, which would enlarge the journal
    agent_pid: int
    last_heartbeat_at: float
    address: tuple[str, int] | None = None
    is_unresponsive: bool = False
    is_partitioned: bool = False  # from other hosts, though not from the controller
    is_external: bool = False
    is_drained: bool = False  # by a user
    is_cordoned: bool = False  # by the controller, for its health or a preemption notice
    has_preemption_notice: bool = False
    is_deprioritized: bool = False  # a replica failed to start on it, so it is used only if no other is free
    was_controller_host: bool = False  # before a failover, and has sent no heartbeat since
    health: Health | None = None
    was_suspect: bool = False  # and has passed no health check since
    unreachable: tuple[str, ...] = ()  # the hosts that failed its probes
    unfenced: tuple[Member, ...] = ()  # ejected while the host was unresponsive, and possibly still running
    running: tuple[Member, ...] = ()  # according to its last heartbeat
    fault_request_count: int = 0

    @property
    def members(self) -> list[Member]:
        return [start.member for start in self.placement.starts]

    @property
    def is_lost(self) -> bool:
        return self.is_unresponsive or self.is_partitioned

    @property
    def is_draining(self) -> bool:
        return self.is_drained or self.is_cordoned

    @property
    def is_quarantined(self) -> bool:
        return self.health is not None and (
            self.health.state == "failure" or (self.is_cordoned and not self.has_preemption_notice)
        )

    @property
    def is_checking(self) -> bool:
        return self.health is not None and self.health.state == "checking"

    @property
    def is_usable(self) -> bool:
        """Whether a replica may be placed on this host."""
        is_unavailable = self.is_external or self.is_lost or self.is_draining or self.has_preemption_notice
        return not (is_unavailable or self.is_deprioritized or self.is_quarantined or self.is_checking)

    def log_quarantine(self) -> Iterator[LogEvent]:
        if self.health and self.is_quarantined:
            yield LogEvent(event_types.Quarantined(self.placement.host, self.health.reason))


class HostRegistry(Struct):
    racks: Racks
    by_name: dict[str, HostRecord] = field(default_factory=dict)
    changed: set[str] = field(default_factory=set)  # hosts whose placement must be published
    unhealthy: set[str] = field(default_factory=set)  # hosts that should be drained and are not yet cordoned
    last_joined_at: float = 0.0
    _is_probing: bool = False
    _rack_ring: RackRing | None = None  # None until `start_peer_monitoring`
    _silence_reports: dict[str, SilenceReport] = field(default_factory=dict)  # by reporting host

    def get_agent_hosts(self) -> set[str]:
        """Return the names of all hosts, excluding external replicas."""
        return {name for name, host in self.by_name.items() if not host.is_external}

    def require_host(self, name: str) -> str:
        """Return `name`, which a user gave, or raise `InputError` if no agent has that name."""
        names = self.get_agent_hosts()
        if name not in names:
            raise InputError(f"there is no host {name}: the job has {shorten(', '.join(sorted(names)), 200)}")
        return name

    def is_outdated(self, heartbeat: Heartbeat) -> bool:
        """Return True for a heartbeat from before a reboot, which can arrive after a newer one."""
        host = self.by_name.get(heartbeat.host)
        return host is not None and heartbeat.boot_count < host.placement.boot_count

    def handle_heartbeat(self, heartbeat: Heartbeat, now: float) -> Iterator[LogEvent]:
        name = heartbeat.host
        rack = heartbeat.rack or name
        is_new = name not in self.by_name
        if is_new:
            self.by_name[name] = HostRecord(
                Placement(name, heartbeat.boot_count),
                heartbeat.agent_pid,
                now,
                is_external=heartbeat.is_external,
            )
            self.last_joined_at = now
            self.changed.add(name)
            yield LogEvent(event_types.HostJoined(name, heartbeat.agent_pid, rack, heartbeat.building))
        host = self.by_name[name]
        has_rebooted = host.placement.boot_count != heartbeat.boot_count
        if has_rebooted:
            self._update_placement(host, boot_count=heartbeat.boot_count, fault_requests=())
            host.is_deprioritized = False
        elif host.agent_pid != heartbeat.agent_pid:
            yield LogEvent(event_types.ServiceRestarted("agent", host=name, pid=heartbeat.agent_pid))

        was_lost = host.is_lost
        previous_address = host.address
        previous_rack = self.racks.rack_by_host.get(name, rack)
        yield from self._update_liveness(host, heartbeat, now)
        if was_lost and not host.is_lost:
            yield LogEvent(event_types.HostBack(name))
        if requests := host.placement.fault_requests:
            pending = tuple(request for request in requests if request.number > heartbeat.last_fault_number)
            self._update_placement(host, fault_requests=pending)
        if (
            is_new
            or has_rebooted
            or was_lost != host.is_lost
            or host.health != heartbeat.health
            or host.has_preemption_notice != heartbeat.has_preemption_notice
        ):
            yield from self._update_health(host, heartbeat)
            self.racks.set_host(name, rack, heartbeat.building, usable=host.is_usable)
        current_rack = self.racks.rack_by_host[name]
        if host.address != previous_address or current_rack != previous_rack:
            self._republish_peers({previous_rack, current_rack})
        self._record_silent_peers(heartbeat, now)

    def _update_liveness(self, host: HostRecord, heartbeat: Heartbeat, now: float) -> Iterator[LogEvent]:
        host.was_controller_host = False
        host.agent_pid = heartbeat.agent_pid
        host.address = heartbeat.address
        host.last_heartbeat_at = now
        host.running = tuple(progress.member for progress in heartbeat.progress_reports)
        if host.unfenced:
            for member in host.unfenced:
                if member not in host.running:
                    yield LogEvent(event_types.Fenced(member.replica, member.incarnation, heartbeat.host))
            host.unfenced = tuple(member for member in host.unfenced if member in host.running)
        # A heartbeat that still lists an ejected replica may have been sent before the host was lost.
        host.is_unresponsive = bool(host.unfenced)
        host.unreachable = heartbeat.unreachable_hosts or ()
        has_probed = heartbeat.unreachable_hosts is not None
        if host.is_partitioned and has_probed and not self._select_live_hosts(host.unreachable):
            host.is_partitioned = False
            self._update_placement(host, probe_targets={})

    def _update_health(self, host: HostRecord, heartbeat: Heartbeat) -> Iterator[LogEvent]:
        name = heartbeat.host
        health = heartbeat.health
        previous_state = host.health.state if host.health else None
        was_quarantined = host.is_quarantined
        has_gpu_issue = health is not None and health.state in ("warning", "failure")
        needs_drain = heartbeat.has_preemption_notice or has_gpu_issue
        if heartbeat.has_preemption_notice and not host.has_preemption_notice:
            yield LogEvent(event_types.HostNoticed(name))
        host.health = health
        host.has_preemption_notice = heartbeat.has_preemption_notice
        if not (needs_drain or host.is_checking):
            host.is_cordoned = False
        if needs_drain and not host.is_cordoned:
            self.unhealthy.add(name)
        else:
            self.unhealthy.discard(name)
        if health and has_gpu_issue and health.state != previous_state:
            host.was_suspect = True
            event_type = event_types.GpuWarning if health.state == "warning" else event_types.GpuFailure
            yield LogEvent(event_type(name, health.reason))
        if health and health.state == "fit" and host.was_suspect:
            host.was_suspect = False
            yield LogEvent(event_types.HostCleared(name))
        if not was_quarantined:
            yield from host.log_quarantine()

    def set_flags(self, name: str, **flags: bool) -> None:
        """Set boolean fields of a `HostRecord`, and update whether placement may use the host."""
        host = self.by_name[name]
        for flag, value in flags.items():
            setattr(host, flag, value)
        rack = self.racks.rack_by_host[name]
        self.racks.set_host(name, rack, self.racks.by_name[rack].building, usable=host.is_usable)

    def cordon_host(self, name: str) -> Iterator[LogEvent]:
        host = self.by_name[name]
        was_quarantined = host.is_quarantined
        self.unhealthy.discard(name)
        self.set_flags(name, is_cordoned=True)
        if not was_quarantined:
            yield from host.log_quarantine()

    def extend_heartbeat_deadlines(self, now: float, seconds: float, *, failed_host: str | None) -> None:
        """Give every agent but that of `failed_host` extra `seconds` to connect to a new controller."""
        for name, host in self.by_name.items():
            if not (host.is_unresponsive or host.was_controller_host):
                host.was_controller_host = name == failed_host
                host.last_heartbeat_at = now if host.was_controller_host else now + seconds

    def get_members_lost_in_reboot(self, heartbeat: Heartbeat) -> list[Member]:
        host = self.by_name.get(heartbeat.host)
        return host.members if host and host.placement.boot_count != heartbeat.boot_count else []

    def place_replica(self, names: Sequence[str], start: StartRequest) -> None:
        self.racks.update_load(names, 1)
        for node, name in enumerate(names):
            host = self.by_name[name]
            self._update_placement(
                host, starts=(*host.placement.starts, structs.replace(start, node_index=node))
            )

    def publish_store_address(self, names: Sequence[str], member: Member, port: int) -> None:
        """Send the address of a replica's store, which is on its first host, to its other hosts."""
        first_host, *other_hosts = (self.by_name[name] for name in names)
        address = (first_host.address[0], port) if first_host.address else None
        for host in other_hosts:
            starts = tuple(
                structs.replace(start, store_address=address) if start.member == member else start
                for start in host.placement.starts
            )
            self._update_placement(host, starts=starts)

    def remove_replica(self, names: Sequence[str], member: Member, *, dump_stacks: bool = False) -> None:
        """Remove `member` from its hosts' placements, so that their agents terminate it."""
        if not names or member not in self.by_name[names[0]].members:
            return
        self.racks.update_load(names, -1)
        for name in names:
            host = self.by_name[name]
            if host.is_unresponsive:
                host.unfenced += (member,)
            stack_dumps = tuple(
                other
                for other in host.placement.stack_dumps
                if other.replica != member.replica or other in host.running
            )
            if dump_stacks:
                stack_dumps += (member,)
            starts = tuple(start for start in host.placement.starts if start.member != member)
            self._update_placement(host, starts=starts, stack_dumps=stack_dumps)

    def withhold_gpus(self, names: Sequence[str], member: Member) -> None:
        """Keep other replicas off the GPUs on which `member` computed wrong gradients."""
        self.racks.update_load(names, 1)
        for host in (self.by_name[name] for name in names):
            self._update_placement(host, faulty_members=(*host.placement.faulty_members, member))

    def release_gpus(self, names: Sequence[str], replica: int) -> None:
        """Undo `withhold_gpus`."""
        self.racks.update_load(names, -1)
        for host in (self.by_name[name] for name in names):
            faulty = tuple(member for member in host.placement.faulty_members if member.replica != replica)
            self._update_placement(host, faulty_members=faulty)

    def has_pending_stack_dumps(self) -> bool:
        hosts = (host for host in self.by_name.values() if not host.is_unresponsive)
        return any(member in host.running for host in hosts for member in host.placement.stack_dumps)

    def request_fault(self, name: str, request: FaultRequest) -> None:
        """Give `request` the host's next number, and add it to the host's placement."""
        host = self.by_name[name]
        host.fault_request_count += 1
        request = structs.replace(request, number=host.fault_request_count)
        self._update_placement(host, fault_requests=(*host.placement.fault_requests, request))

    def set_probing(self, is_enabled: bool) -> None:
        """Start or stop host-to-host probes. A partitioned host keeps probing, to detect its recovery."""
        if not (is_enabled or self._is_probing):
            return
        self._is_probing = is_enabled
        targets = [
            (name, host.address) for name, host in self.by_name.items() if host.address and not host.is_lost
        ]
        targets.sort(key=lambda target: self.racks.rack_by_host[target[0]])
        # With evenly spaced offsets, each host probes other racks and is probed as often as it probes.
        stride = math.ceil(len(targets) / (MAX_PROBES + 1)) or 1
        offsets = range(1, len(targets), stride) if is_enabled else range(0)
        for index, (name, _) in enumerate(targets):
            probe = dict(targets[(index + offset) % len(targets)] for offset in offsets)
            self._update_placement(self.by_name[name], probe_targets=probe)
        for host in self.by_name.values():
            if host.is_unresponsive and not host.is_partitioned:
                self._update_placement(host, probe_targets={})

    def find_most_partitioned(self, protected_hosts: Collection[str]) -> str | None:
        """Return the host in the most failed probes. In a tie, prefer one outside `protected_hosts`."""
        counts = Counter(
            endpoint
            for source in self._select_live_hosts(self.by_name)
            for target in self._select_live_hosts(self.by_name[source].unreachable)
            for endpoint in (source, target)
        )
        return max(counts, key=lambda name: (counts[name], name not in protected_hosts, name), default=None)

    def start_peer_monitoring(self) -> None:
        """Give every host its `monitored_peers`. Only the first call has an effect."""
        if self._rack_ring is None:
            self._rack_ring = RackRing()
            self._republish_peers(
                {self.racks.rack_by_host[name] for name, host in self.by_name.items() if host.address}
            )

    def find_silent_hosts(self, probe_timeout_s: float) -> dict[str, float]:
        """Return the live hosts that have stopped replying to their peers' probes, and since when."""
        reports = [
            report
            for name, report in self._silence_reports.items()
            if not self.by_name[name].is_lost and self._select_live_hosts(report.silent_since)
        ]
        if not reports:
            return {}
        heartbeat_times = {
            name: host.last_heartbeat_at
            for name, host in self.by_name.items()
            if not (host.is_lost or host.is_external)
        }
        return find_silent_hosts(reports, heartbeat_times, probe_timeout_s)

    def pop_changed_placements(self) -> list[Placement]:
        placements = [
            structs.replace(self.by_name[name].placement, monitored_peers=self._get_monitored_peers(name))
            for name in sorted(self.changed)
        ]
        self.changed.clear()
        return placements

    def _get_monitored_peers(self, name: str) -> dict[str, Address]:
        if self._rack_ring is None:
            return {}
        rack = self.racks.rack_by_host[name]
        rack_hosts = list(self.racks.by_name[rack].loads)
        host_index = rack_hosts.index(name)
        return {
            peer: address
            for neighbor in self._rack_ring.get_neighbors(rack)
            for peer in select_peers(host_index, len(rack_hosts), list(self.racks.by_name[neighbor].loads))
            if (address := self.by_name[peer].address)
        }

    def _republish_peers(self, racks: Collection[str]) -> None:
        """Mark for publication each placement whose `monitored_peers` depend on the hosts of `racks`."""
        if self._rack_ring is None:
            return
        for rack in racks:
            self._rack_ring.add_rack(rack)
        for rack in racks:
            for affected_rack in (rack, *self._rack_ring.get_neighbors(rack)):
                self.changed.update(self.racks.by_name[affected_rack].loads)

    def _record_silent_peers(self, heartbeat: Heartbeat, now: float) -> None:
        name = heartbeat.host
        if not heartbeat.silent_peers:
            self._silence_reports.pop(name, None)
            return
        peers = self._get_monitored_peers(name)
        silent_since = {
            peer: now - seconds for peer, seconds in heartbeat.silent_peers.items() if peer in peers
        }
        self._silence_reports[name] = SilenceReport(self.racks.rack_by_host[name], len(peers), silent_since)

    def _select_live_hosts(self, names: Collection[str]) -> list[str]:
        return [name for name in names if not self.by_name[name].is_lost]

    def _update_placement(self, host: HostRecord, **changes: Any) -> None:
        placement = structs.replace(host.placement, **changes)
        if placement != host.placement:
            host.placement = placement
            self.changed.add(placement.host)
