"""The controller at the size of 523 racks. It and its store are real. Hosts and replicas are simulated."""

import gc
import multiprocessing
import resource
import tempfile
import time
from contextlib import closing, contextmanager
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import psutil
from cluster_commits import measure_commits
from cluster_exchange import measure_exchange
from cluster_rendezvous import measure_rendezvous
from msgspec import msgpack, structs
from report import format_duration_and_target, print_table

from everstep.configs.derived import get_controller_config
from everstep.configs.loader import load_settings
from everstep.goodput.events import EventFollower
from everstep.launch.controller import failover
from everstep.launch.controller.server import run_controller
from everstep.launch.node.process_supervisor import Supervisor
from everstep.launch.run_state.run_dir import RunDir
from everstep.launch.run_state.write_retries import WriteErrors
from everstep.launch.system.name_lookups import disable_name_lookups
from everstep.launch.system.probes import ConnectivityProber
from everstep.recovery import protocol, store_keys
from everstep.recovery.assignment import Assignment, Member
from everstep.recovery.controller.actions import LogEvent
from everstep.recovery.controller.coordinator import Coordinator
from everstep.recovery.protocol import ActivityPhase, Health, Heartbeat, Placement, ReplicaProgress
from everstep.recovery.store_address import Address, StoreAddress
from everstep.recovery.store_client import Reporter, connect_to_store
from everstep.recovery.store_server import create_listener

VOTERS = 512
MEASUREMENT_S = 30.0
AGENT_POLL_INTERVAL_S = 0.02
SILENT_HOSTS = {"host": range(100, 101), "rack": range(180, 198)}
CONFIG = get_controller_config(
    load_settings(["platform=gb200", f"replicas={VOTERS}", "address=lo", "dry_run=true"])
)
HOSTS = [f"node-{number:05}" for number in range(CONFIG.host_count)]
HEALTHY = Health("fit")
STORE_ADDRESS = StoreAddress()
FORK = multiprocessing.get_context("fork")


def create_heartbeat(
    number: int, progress_reports: tuple[ReplicaProgress, ...] = (), health: Health = HEALTHY
) -> Heartbeat:
    rack = number // 18
    return Heartbeat(
        HOSTS[number],
        1,
        0,
        ("192.0.2.1", number + 1),  # no packet is sent to it
        progress_reports,
        rack=f"rack-{rack}",
        building=f"hall-{rack % 5}",
        health=health,
    )


def create_ready_report(member: Member) -> protocol.Ready:
    return protocol.Ready(member, {}, ("192.0.2.1", member.replica + 1))


def create_commit_report(step: int, members: tuple[Member, ...]) -> protocol.Committed:
    lanes = (*range(VOTERS), *[None] * VOTERS)[: len(members)]
    durations_s = {member.replica: 0.25 for member in members}
    return protocol.Committed(
        members[0],
        step,
        10**6,
        1,
        time.time(),
        1.0,
        1,
        None,
        {},
        members,
        lanes,
        micro_batch_durations_s=durations_s,
    )


def measure_decisions() -> list[list[str]]:
    gc.freeze()  # as a launcher does before it forks the controller
    coordinator = Coordinator.create(CONFIG, None)
    members, dead = coordinator.membership, set[int]()

    def time_reports(*reports: protocol.AnyReport) -> tuple[float, list[str]]:
        started = time.perf_counter()
        actions = [action for report in reports for action in coordinator.handle(report)]
        return time.perf_counter() - started, [
            getattr(action.event, "tier", action.event.kind)
            for action in actions
            if isinstance(action, LogEvent)
        ]

    def advance_time(seconds: float) -> None:
        coordinator.now += seconds
        time_reports(*(create_heartbeat(number) for number in range(len(HOSTS)) if number not in dead))

    def lose_hosts(hosts: range, outcome: str) -> float:
        time_reports(
            *(
                create_ready_report(record.member)
                for record in members.replicas
                if record.status == "starting"
            )
        )
        time_reports(create_commit_report(members.step + 1, members.quorum.members))
        dead.update(hosts)
        advance_time(CONFIG.hang_timeout_s)
        detection_s, event_kinds = time_reports(protocol.Tick())
        advance_time(1)
        placing_s, placed = time_reports(protocol.Tick())
        assert event_kinds.count("ejected") == 1 and placed == [outcome], (event_kinds, placed)
        return detection_s + placing_s

    advance_time(0)
    placing_s, placed = time_reports(protocol.Tick())
    assert placed == ["first"] * CONFIG.replica_count
    hosts = [lose_hosts(range(first, first + 1), "in-rack spare") for first in range(18, 180, 18)]
    racks = [lose_hosts(range(first, first + 18), "unplaced") for first in range(180, 342, 18)]
    return [
        [
            f"Placing {CONFIG.replica_count} replicas on {len(HOSTS)} hosts",
            *format_duration_and_target(placing_s, 1.0),
        ],
        [
            "Finding a lost host and repairing its slice, the longest of 9",
            *format_duration_and_target(max(hosts), 0.05),
        ],
        ["The same for a whole rack", *format_duration_and_target(max(racks), 0.05)],
    ]


@contextmanager
def run_real_controller():
    with (
        tempfile.TemporaryDirectory() as directory,
        (run_dir := RunDir(Path(directory))).claim(),
        create_listener() as listener,
    ):
        run_dir.events.touch()
        failover.claim_controller(
            run_dir, lease := failover.ControllerLease(0, "controller-host", listener.getsockname())
        )
        STORE_ADDRESS.set(lease.address)
        with closing(Supervisor(run_dir.logs, STORE_ADDRESS)) as supervisor:
            supervisor.start(
                "controller",
                partial(
                    run_controller, listener, Coordinator.create(CONFIG, None), run_dir, lease, WriteErrors()
                ),
            )
            yield run_dir, psutil.Process().children()[-1]


class SimulatedProbe(NamedTuple):
    is_delivered: bool

    def has_reply(self) -> bool:
        return self.is_delivered

    def close(self) -> None:
        pass


def simulate_hosts(run_dir: RunDir, is_silent) -> None:
    """Each host has its own connection, and at each heartbeat makes the calls that an agent makes.

    The hosts that monitor one of `SILENT_HOSTS` also run the agent's prober, with simulated packets.
    """
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    template = Assignment(Member(0, 0), False, (), 60, 60, secret_file=str(run_dir.secret))
    reporters = [Reporter(template, name, 0, 60, STORE_ADDRESS) for name in HOSTS]
    for reporter in reporters:
        reporter.reconnect()
    starts = [()] * len(HOSTS)
    ready_members = set[Member]()
    probers: dict[int, ConnectivityProber] = {}
    silent_names = {HOSTS[number] for numbers in SILENT_HOSTS.values() for number in numbers}

    def send_probe(address: Address) -> SimulatedProbe:
        return SimulatedProbe(not is_silent[address[1] - 1])

    def send_heartbeat(number: int, progress_count: int) -> None:
        if is_silent[number]:
            return
        reporter = reporters[number]
        progress_reports = tuple(
            ReplicaProgress(
                start.member, ActivityPhase.COMPUTING, progress_count, 1, node_index=start.node_index
            )
            for start in starts[number]
        )
        heartbeat = create_heartbeat(number, progress_reports)
        if prober := probers.get(number):
            heartbeat = structs.replace(
                heartbeat, silent_peers=prober.get_silence_durations(time.monotonic())
            )
        reporter.send(heartbeat, wait=False, can_resend=False)
        if published := reporter.peek(store_keys.get_placement_key(HOSTS[number])):
            placement = msgpack.decode(published, type=Placement)
            starts[number] = placement.starts
            if not silent_names.isdisjoint(placement.monitored_peers):
                probers[number] = prober or ConnectivityProber(CONFIG.probe_timeout_s, send_probe)
                probers[number].set_targets(placement.monitored_peers)
        for start in starts[number]:
            if not start.node_index and start.member not in ready_members:
                ready_members.add(start.member)
                reporter.send(create_ready_report(start.member))

    due_at = time.monotonic()
    stepped_at = polled_at = 0.0
    for progress_count, number in enumerate(cycle(range(len(HOSTS))), 1):
        due_at += CONFIG.heartbeat_s / len(HOSTS)
        if (early_s := due_at - time.monotonic()) > 0.002:
            time.sleep(early_s)
        send_heartbeat(number, progress_count)
        now = time.monotonic()
        if now > polled_at + AGENT_POLL_INTERVAL_S:
            polled_at = now
            for source in [source for source, prober in probers.items() if prober.poll(now)]:
                send_heartbeat(source, progress_count)
        if len(ready_members) >= CONFIG.replica_count and now > stepped_at + 1 and 1 not in bytes(is_silent):
            stepped_at = now
            reporters[number].send(create_commit_report(progress_count, tuple(sorted(ready_members))))


def measure_heartbeats(run_dir: RunDir, controller: psutil.Process) -> list[list[str]]:
    is_silent, following, seen = FORK.RawArray("b", len(HOSTS)), EventFollower(run_dir.events), []
    hosts = FORK.Process(target=simulate_hosts, args=(run_dir, is_silent), daemon=True)

    def wait_for_event(kind: str, **fields: object) -> float:
        started = time.monotonic()
        while not any(event["kind"] == kind and event.items() >= fields.items() for event in seen):
            assert time.monotonic() < started + 300 and hosts.is_alive(), f"no {kind} event"
            time.sleep(0.05)
            seen.extend(following.read())
        return time.monotonic() - started

    def silence_hosts(numbers: range) -> float:
        """Return the seconds until the replica on these hosts is ejected."""
        (replica,) = {
            event["replica"]
            for event in seen
            if event["kind"] == "placed" and HOSTS[numbers[0]] in event["hosts"]
        }
        is_silent[numbers.start : numbers.stop] = [1] * len(numbers)
        return wait_for_event("ejected", replica=replica)

    hosts.start()
    start_s = wait_for_event("step")
    time.sleep(2 * CONFIG.heartbeat_s)
    store, waiting, cpu_s = connect_to_store(STORE_ADDRESS, 60), [], sum(controller.cpu_times()[:2])
    for _ in range(round(MEASUREMENT_S / 0.05)):
        time.sleep(0.05)
        waiting.append(store.queue_len(store_keys.REPORTS_KEY))
    busy, rate = (sum(controller.cpu_times()[:2]) - cpu_s) / MEASUREMENT_S, len(HOSTS) / CONFIG.heartbeat_s
    rows = measure_commits(STORE_ADDRESS, "with heartbeats", None)
    host_ejection_s = silence_hosts(SILENT_HOSTS["host"])
    repair_s = host_ejection_s + wait_for_event("placed", tier="in-rack spare")
    time.sleep(2 * CONFIG.heartbeat_s)
    rack_ejection_s = silence_hosts(SILENT_HOSTS["rack"])
    silent_names = [name for name, flag in zip(HOSTS, is_silent, strict=True) if flag]
    for name in silent_names:
        wait_for_event("host_lost", host=name)
    hosts.kill()
    assert sorted(event["host"] for event in seen if event["kind"] == "host_lost") == silent_names
    return [
        [f"From the first of {len(HOSTS)} hosts connecting to the first step", f"{start_s:.1f} s", ""],
        [f"The controller's and store's use of a core, at {rate:.0f} heartbeats a second", f"{busy:.0%}", ""],
        [
            "The longest backlog of heartbeats",
            *format_duration_and_target(max(waiting) / rate, CONFIG.heartbeat_s),
        ],
        *rows,
        [
            "From a host's silence to its replica's ejection",
            *format_duration_and_target(host_ejection_s, 2.0),
        ],
        [
            "From a rack's silence to its replica's ejection",
            *format_duration_and_target(rack_ejection_s, 2.0),
        ],
        ["From a host's silence to its slice's new placement", f"{repair_s:.1f} s", ""],
    ]


if __name__ == "__main__":
    disable_name_lookups()
    rows = measure_decisions()
    with run_real_controller() as (run_dir, controller):
        rows += measure_commits(STORE_ADDRESS, "with no heartbeats", 0.05)
        rows += measure_heartbeats(run_dir, controller)
    rows += measure_exchange() + measure_rendezvous()
    print_table("523 racks", ["Measure", "Result", "Target"], rows)
    gc.unfreeze()  # or Triton reports as leaks the objects that the supervisor froze
