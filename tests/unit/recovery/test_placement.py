"""Placement, drains, power limits and probes, with the real coordinator and simulated hosts."""

import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import msgpack

from everstep.recovery import protocol, store_keys
from everstep.recovery.controller.actions import EndRun, LogEvent, SetKey
from everstep.recovery.controller.config import ControllerConfig
from everstep.recovery.controller.coordinator import Coordinator
from everstep.recovery.controller.hosts import MAX_PROBES
from everstep.recovery.controller.placement import PlacementSpec
from everstep.recovery.protocol import ActivityPhase, Health, Heartbeat, ReplicaProgress

HEALTHY = Health("fit", gpu_count=4, min_limit_w=200)


def select_events(actions, kind):
    events = [action.event for action in actions if isinstance(action, LogEvent)]
    return [event for event in events if event.kind == kind]


class Fleet:
    """The real coordinator, with hosts that only send heartbeats and replicas that are ready at once."""

    def __init__(self, spec, replicas, racks, **config):
        """`racks` has the building and the host count of each rack."""
        self.locations = {
            f"{rack}-{n}": (str(rack), building)
            for rack, (building, size) in enumerate(racks)
            for n in range(size)
        }
        config = {
            "host_count": len(self.locations),
            "lane_count": replicas - config.get("spare_count", 0),
        } | config
        self.coordinator = Coordinator.create(
            ControllerConfig(replicas, spec, 10**6, 1800, 1800, **config), None
        )
        self.preempted = set()
        self.health = dict.fromkeys(self.locations, HEALTHY)
        self.dead = set()
        self.actions = []

    @property
    def membership(self):
        return self.coordinator.membership

    def run_one_second(self):
        coordinator = self.coordinator
        before = len(self.actions)
        coordinator.now += 1
        for name, (rack, building) in self.locations.items():
            if name not in self.dead:
                heartbeat = Heartbeat(
                    name,
                    1,
                    0,
                    (name, 1),
                    rack=rack,
                    building=building,
                    health=self.health[name],
                    has_preemption_notice=name in self.preempted,
                )
                self.actions += coordinator.handle(heartbeat)
        self.actions += coordinator.handle(protocol.Tick())
        return self.actions[before:]

    def commit_step(self):
        """Make every starting replica ready, and commit one step with all members."""
        membership = self.membership
        for record in membership.replicas:
            if record.status == "starting":
                self.actions += self.coordinator.handle(protocol.Ready(record.member, {}))
        if members := membership.quorum.members:
            lanes = (None,) * len(members)
            report = protocol.Committed(
                members[0],
                membership.step + 1,
                0,
                membership.quorum.quorum_id,
                0.0,
                0.0,
                0,
                None,
                {},
                members,
                lanes,
            )
            self.actions += self.coordinator.handle(report)

    def get_events(self, kind):
        return select_events(self.actions, kind)


@st.composite
def fleets(draw):
    host_count, capacity = draw(st.sampled_from([(1, 1), (1, 2), (1, 4), (2, 1), (3, 1), (4, 1)]))
    slice_size = draw(st.integers(host_count, 5))
    spare = draw(st.integers(0, 2))
    spec = PlacementSpec(host_count, capacity, slice_size * capacity // host_count)
    racks = [(building, slice_size + spare) for building in draw(st.text("xyz", min_size=1, max_size=5))]
    replicas = draw(st.integers(1, spec.replicas_per_rack * len(racks)))
    return Fleet(
        spec, replicas, racks, spare_count=draw(st.integers(0, replicas - 1)), min_replicas_wait_s=1e6
    )


@given(fleets(), st.integers())
def test_placement_invariants_hold_under_random_failures(fleet, seed):
    rng = random.Random(seed)
    spec = fleet.membership.config.placement_spec
    last_placed = {}
    for _ in range(40):
        placed = select_events(fleet.run_one_second(), "placed")
        hosts = fleet.membership.hosts.by_name
        records = list(fleet.membership.replicas)
        running = [record for record in records if record.is_running]
        loads = Counter(name for record in running for name in record.hosts)
        in_rack = Counter(fleet.locations[record.hosts[0]][0] for record in running)
        for record in running:
            assert (
                len(set(record.hosts)) == spec.host_count
                and len({fleet.locations[name] for name in record.hosts}) == 1
            )
            nodes = [
                next(s.node_index for s in hosts[name].placement.starts if s.member == record.member)
                for name in record.hosts
            ]
            assert nodes == list(range(spec.host_count))
        assert all(
            len(host.placement.starts) == loads[name] <= spec.host_capacity for name, host in hosts.items()
        )
        assert max(in_rack.values(), default=0) <= spec.replicas_per_rack

        usable = {
            name
            for name, host in hosts.items()
            if not (host.is_lost or host.is_deprioritized)
            and host.health.state != "failure"
            and not host.is_draining
        }
        free = Counter()
        for name in usable:
            free[fleet.locations[name][0]] += spec.host_capacity - loads[name]
        free_racks = {
            rack for rack in free if free[rack] >= spec.host_count and in_rack[rack] < spec.replicas_per_rack
        }
        for event in placed:
            before = last_placed.get(event.replica)
            last_placed[event.replica] = event
            assert usable.issuperset(event.hosts)
            if before is None or before.rack != event.rack:
                assert event.tier == ("another rack" if before else "first")
                assert not before or before.rack not in free_racks, "its previous rack had free spares"
            else:
                assert (event.tier == "same hosts") == (event.hosts == before.hosts)
        if any(record.status == "down" and record.deadline <= fleet.coordinator.now for record in records):
            reserved_racks = {
                last_placed[s.member.replica].rack
                for s in records
                if s.status == "down" and s.deadline > fleet.coordinator.now
            }
            assert free_racks <= reserved_racks, "a replica is unplaced although a rack has capacity"

        fleet.commit_step()
        name = rng.choice(list(fleet.locations))
        match rng.randrange(7):
            case 0:
                fleet.dead.add(name)
            case 1:
                fleet.dead |= {
                    other for other, location in fleet.locations.items() if location == fleet.locations[name]
                }
            case 2:
                fleet.health[name] = Health(rng.choice(["warning", "failure"]))
            case 3:
                fleet.dead = set()
                fleet.health = dict.fromkeys(fleet.locations, HEALTHY)
            case 4 if running:
                fleet.coordinator.handle(
                    protocol.Exited(rng.choice(running).member, protocol.Failure("died", ""))
                )
            case 5:
                fleet.coordinator = msgpack.decode(msgpack.encode(fleet.coordinator), type=Coordinator)


@given(fleets())
def test_a_launch_packs_racks_and_fills_each_lane_group(fleet):
    fleet.run_one_second()
    membership = fleet.membership
    config = membership.config
    starts = {
        s.member.replica: s for host in membership.hosts.by_name.values() for s in host.placement.starts
    }
    groups = starts[0].lane_groups
    assert len(starts) == config.replica_count and sum(groups) == config.lane_count
    assert Counter(starts[replica].lane_group for replica in range(config.working_count)) == dict(
        enumerate(groups)
    )
    in_rack = Counter(fleet.locations[record.hosts[0]] for record in membership.replicas)
    partial_rack_counts = Counter(
        building
        for (_, building), count in in_rack.items()
        if count < config.placement_spec.replicas_per_rack
    )
    assert max(partial_rack_counts.values(), default=0) <= 1


def test_a_launch_skips_a_dead_spare_and_reports_a_shortage():
    fleet = Fleet(PlacementSpec(2, 1, 1), 2, [("", 3), ("", 3)])
    fleet.dead = {"0-2"}
    waited = next(seconds for seconds in range(99) if fleet.run_one_second() and fleet.get_events("placed"))
    assert 55 < waited < 65
    fleet = Fleet(PlacementSpec(2, 1, 1), 2, [("", 3), ("", 1), ("", 1), ("", 1)])
    (end,) = [action for _ in range(9) for action in fleet.run_one_second() if isinstance(action, EndRun)]
    assert end.exit_code == 2 and "capacity for 1 of 2" in end.message and "1 lacks 1" in end.message


def test_old_preemption_notices_do_not_add_up_to_a_stop():
    fleet = Fleet(PlacementSpec(1, 1, 1), 2, [("", 1)] * 5)
    for name in ("0-0", "2-0", "3-0"):
        for notices in (fleet.preempted, fleet.dead):
            for _ in range(6):
                fleet.run_one_second()
                fleet.commit_step()
            notices.add(name)
    assert len(fleet.get_events("host_noticed")) == 3 and not fleet.get_events("stopping")


def test_warnings_on_all_hosts_drain_only_spare_capacity():
    fleet = Fleet(PlacementSpec(2, 1, 1), 4, [("", 3)] * 4, spare_count=1)
    fleet.run_one_second()
    fleet.commit_step()
    fleet.health = dict.fromkeys(fleet.locations, Health("warning"))
    for _ in range(30):
        fleet.run_one_second()
        fleet.commit_step()
        assert (
            sum(
                record.has_state and record.member not in fleet.membership.quorum.draining
                for record in fleet.membership.replicas
            )
            >= 2
        )
    assert len(fleet.get_events("quarantined")) == 6 and fleet.membership.hosts.racks.get_capacity() == 3


@given(fleets(), st.integers(200, 1500))
def test_power_limits_sum_to_at_most_the_budget(fleet, watts_per_gpu):
    budget = watts_per_gpu * 4 * len(fleet.locations)
    config = fleet.membership.config
    racks = [(building, size) for (_, building), size in Counter(fleet.locations.values()).items()]
    fleet = Fleet(config.placement_spec, config.replica_count, racks, power_budget_w=budget)
    limit_w = [
        int(action.value)
        for action in fleet.run_one_second()
        if isinstance(action, SetKey) and action.key == store_keys.POWER_KEY
    ][-1]
    total = sum(
        4 * (limit_w if host.placement.starts else 200) for host in fleet.membership.hosts.by_name.values()
    )
    assert budget - 4 * len(fleet.locations) < total <= budget and not fleet.get_events("power_not_held")


def test_probes_are_bounded_and_evenly_distributed():
    fleet = Fleet(PlacementSpec(16, 1, 1), 10, [("", 18)] * 10)
    fleet.run_one_second()
    fleet.membership.hosts.set_probing(True)
    probes = [host.placement.probe_targets for host in fleet.membership.hosts.by_name.values()]
    (count,) = {*map(len, probes), *Counter(name for probe in probes for name in probe).values()}
    assert MAX_PROBES // 2 <= count <= MAX_PROBES + 1


@pytest.mark.parametrize("is_terminated", [True, False])
def test_the_end_waits_for_the_stack_dump_of_a_hung_replica(is_terminated):
    fleet = Fleet(PlacementSpec(1, 1, 1), 1, [("", 1)], saves_checkpoints=False)
    fleet.run_one_second()
    fleet.commit_step()
    coordinator = fleet.coordinator
    (member,) = fleet.membership.quorum.members

    def is_ended_by(report):
        return any(isinstance(action, EndRun) for action in coordinator.handle(report))

    def create_heartbeat(*progress_reports):
        return Heartbeat("0-0", 1, 0, None, progress_reports, health=HEALTHY)

    running_heartbeat = create_heartbeat(ReplicaProgress(member, ActivityPhase.USER_CODE, 0, 1, False, 0, 0))
    assert not any(
        map(
            is_ended_by,
            [running_heartbeat, protocol.Exited(member, protocol.Failure("hung", "")), running_heartbeat],
        )
    )
    assert fleet.membership.has_ended
    coordinator.now += 0 if is_terminated else 2
    assert is_ended_by(create_heartbeat() if is_terminated else running_heartbeat)
    assert not is_ended_by(protocol.Tick())


def test_the_end_waits_for_a_stack_dump_after_a_replacement():
    fleet = Fleet(PlacementSpec(1, 2, 2), 2, [("", 1)], saves_checkpoints=False)
    fleet.run_one_second()
    fleet.commit_step()
    coordinator = fleet.coordinator
    members = fleet.membership.quorum.members
    progress_reports = tuple(
        ReplicaProgress(member, ActivityPhase.USER_CODE, 0, 1, False, 0, 0) for member in members
    )
    coordinator.handle(Heartbeat("0-0", 1, 0, None, progress_reports, health=HEALTHY))
    coordinator.handle(protocol.Exited(members[1], protocol.Failure("hung", "")))
    coordinator.now += 0.3
    coordinator.handle(protocol.Tick())
    assert fleet.membership.replicas[1].status == "starting"
    assert not any(isinstance(action, EndRun) for action in coordinator.handle(protocol.Requested("stop")))
    assert fleet.membership.has_ended
