"""The real coordinator and the agents' real prober, on a simulated network with rare heartbeats."""

from collections import defaultdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from everstep.configs.derived import get_controller_config
from everstep.configs.loader import load_settings
from everstep.launch.system.probes import ConnectivityProber
from everstep.recovery import protocol
from everstep.recovery.controller.actions import LogEvent
from everstep.recovery.controller.config import ControllerConfig
from everstep.recovery.controller.coordinator import Coordinator
from everstep.recovery.controller.placement import PlacementSpec

HEARTBEAT_S = 2.35  # as at 523 racks, where the heartbeat timeout is three times this
TICK_S = 0.05
CONTROLLER = "controller"


class SimulatedProbe:
    def __init__(self, is_delivered):
        self._is_delivered = is_delivered

    def has_reply(self):
        return self._is_delivered

    def close(self):
        pass


class SimulatedCluster:
    """Host "3-1" is the second of rack 3. Each rack runs at most one replica, on its first two hosts."""

    def __init__(self, rack_sizes=(3,) * 12, replica_count=None):
        self.hosts = [f"{rack}-{index}" for rack, size in enumerate(rack_sizes) for index in range(size)]
        replica_count = replica_count or sum(size >= 2 for size in rack_sizes)
        config = ControllerConfig(
            replica_count,
            PlacementSpec(2, 1, 1),
            9,
            1800,
            1800,
            lane_count=replica_count,
            host_count=len(self.hosts),
            hang_timeout_s=8 * HEARTBEAT_S,
            heartbeat_s=HEARTBEAT_S,
            can_fail_over=True,
        )
        self.coordinator = Coordinator.create(config, None)
        self.is_dropped = lambda source, destination: False
        self.placements = {}
        self.events = []
        self._probers = {}
        self._heartbeat_due_at = {}
        for index, name in enumerate(self.hosts):
            self.boot_host(name, HEARTBEAT_S * index / len(self.hosts))
        self.handle(protocol.Tick())
        for record in self.coordinator.membership.replicas:
            self.handle(protocol.Ready(record.member, {}))

    def boot_host(self, name, heartbeat_delay_s=0.0, port=1):
        def send_probe(address):
            return SimulatedProbe(not self.is_dropped(name, address[0]))

        self._probers[name] = ConnectivityProber(
            self.coordinator.membership.config.probe_timeout_s, send_probe
        )
        self._heartbeat_due_at[name] = self.coordinator.now + heartbeat_delay_s
        self.send_heartbeat(name, port)

    def handle(self, report):
        for action in self.coordinator.handle(report):
            if isinstance(action, protocol.Placement):
                self.placements[action.host] = action
            elif isinstance(action, LogEvent):
                self.events.append(action.event)

    def send_heartbeat(self, name, port=1):
        prober = self._probers[name]
        silent_peers = prober.get_silence_durations(self.coordinator.now)
        rack = name.split("-")[0]
        self.handle(protocol.Heartbeat(name, 1, 0, (name, port), rack=rack, silent_peers=silent_peers))
        prober.set_targets(self.placements[name].monitored_peers)

    def run_for(self, seconds):
        for _ in range(round(seconds / TICK_S)):
            self.coordinator.now += TICK_S
            now = self.coordinator.now
            for name, prober in self._probers.items():
                if prober.poll(now) or now >= self._heartbeat_due_at[name]:
                    self._heartbeat_due_at[name] = now + HEARTBEAT_S
                    if not self.is_dropped(name, CONTROLLER):
                        self.send_heartbeat(name)
            self.handle(protocol.Tick())

    def isolate(self, hosts):
        """Drop the packets between `hosts` and the others, among which is the controller."""
        self.is_dropped = lambda source, destination: (source in hosts) != (destination in hosts)

    def select_hosts(self, racks):
        return {name for name in self.hosts if int(name.split("-")[0]) in racks}

    def get_lost_hosts(self):
        return {event.host for event in self.events if event.kind == "host_lost"}

    def get_ejection_causes(self):
        return [event.cause for event in self.events if event.kind == "ejected"]


def start_cluster(phase_s=0.0, **options):
    cluster = SimulatedCluster(**options)
    cluster.run_for(HEARTBEAT_S + 0.5 + phase_s)
    return cluster


PHASES_S = pytest.mark.parametrize("phase_s", [0.0, 0.55, 1.1, 1.75])


@PHASES_S
@pytest.mark.parametrize("hosts", [{"4-1"}, {"4-0", "4-1", "4-2"}], ids=["host", "rack"])
def test_silent_hosts_are_lost_within_two_seconds(hosts, phase_s):
    cluster = start_cluster(phase_s)
    cluster.isolate(hosts)
    cluster.run_for(0.95)
    assert not cluster.get_lost_hosts()
    cluster.run_for(0.8)
    assert cluster.get_lost_hosts() == hosts
    assert cluster.get_ejection_causes() == ["unreachable"]


@PHASES_S
def test_a_controller_without_a_host_majority_ejects_nobody(phase_s):
    cluster = start_cluster(phase_s)
    cluster.isolate(cluster.select_hosts(range(7)))
    cluster.run_for(6)
    assert not cluster.get_lost_hosts()


def test_hosts_that_reach_only_the_controller_cause_no_ejection_of_their_peers():
    cluster = start_cluster()
    victim = "4-1"
    isolated = set(sorted(cluster.placements[victim].monitored_peers)[:2])
    # The victim's agent is down, so no heartbeat contradicts the two reports.
    cluster.is_dropped = lambda source, destination: (
        source == victim if destination == CONTROLLER else bool({source, destination} & isolated)
    )
    cluster.run_for(4)
    assert cluster.get_lost_hosts() <= isolated


def test_one_report_is_not_enough():
    cluster = start_cluster()
    broken_links = {("4-1", CONTROLLER), (min(cluster.placements["4-1"].monitored_peers), "4-1")}
    cluster.is_dropped = lambda *link: link in broken_links
    cluster.run_for(4)
    assert not cluster.get_lost_hosts()


def test_a_heartbeat_during_the_silence_overrides_the_reports():
    cluster = start_cluster()
    cluster.is_dropped = lambda source, destination: destination == "4-1"
    cluster.run_for(0.9)
    cluster.send_heartbeat("4-1")
    cluster.run_for(5)
    assert not cluster.get_lost_hosts()


def test_a_firewall_that_drops_all_probes_to_a_host_causes_no_ejection():
    cluster = SimulatedCluster()
    cluster.is_dropped = lambda *link: link[1] == "4-1" or link == ("4-1", CONTROLLER)
    cluster.run_for(6)
    assert not cluster.get_lost_hosts()


def test_the_last_replica_with_the_state_keeps_its_longer_timeout():
    cluster = start_cluster(replica_count=1)
    cluster.isolate({cluster.coordinator.membership.replicas[0].hosts[0]})
    cluster.run_for(10)
    assert not cluster.get_lost_hosts()


def test_an_ejection_republishes_only_the_placements_of_that_replica():
    cluster = start_cluster()
    previous = dict(cluster.placements)
    cluster.isolate({"4-1"})
    cluster.run_for(3)
    republished = {name for name, placement in cluster.placements.items() if placement is not previous[name]}
    assert republished == {"4-0", "4-1", "4-2"}


@given(st.lists(st.integers(1, 4), min_size=2, max_size=9), st.data())
def test_every_host_is_monitored_from_other_racks_after_hosts_join_or_move(rack_sizes, data):
    cluster = SimulatedCluster([2, *rack_sizes])
    ports = dict.fromkeys(cluster.hosts, 1)
    for _ in range(3):
        name = f"{data.draw(st.integers(0, 11))}-{data.draw(st.integers(0, 4))}"
        ports[name] = ports.get(name, 0) + 1
        cluster.boot_host(name, port=ports[name])
    monitoring_racks = defaultdict(set)
    for name, placement in cluster.placements.items():
        for peer, address in placement.monitored_peers.items():
            assert address == (peer, ports[peer])
            monitoring_racks[peer].add(name.split("-")[0])
    rack_count = len({name.split("-")[0] for name in ports})
    for name in ports:
        assert len(monitoring_racks[name] - {name.split("-")[0]}) == min(4, rack_count - 1)


def test_the_probe_timeout_follows_the_setting_and_not_the_size_of_the_job():
    def get_probe_timeout_s(*settings):
        job = ["platform=gb200", "replicas=512", "address=lo", "dry_run=true"]
        return get_controller_config(load_settings([*job, *settings])).probe_timeout_s

    assert (get_probe_timeout_s(), get_probe_timeout_s("patience_s=60")) == (1, 15)
