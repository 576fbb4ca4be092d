"""`everstep demo`: trains once with faults and once without, and compares the final digests.

The default demo kills replicas. `--cluster` emulates small racks on this machine, and fails a GPU, a host, a
rack and the controller's host in sequence.
"""

import socket
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import psutil
from rich.console import Console

from everstep.configs.loader import load_settings
from everstep.goodput.events import EventFollower
from everstep.launch.commands.agent import AgentCommand
from everstep.launch.launcher import launch_job
from everstep.launch.output.display import Display
from everstep.launch.output.terminal import Terminal
from everstep.launch.run_state import requests
from everstep.launch.run_state.run_dir import RunDir
from everstep.launch.run_state.summary import Summary
from everstep.launch.system.environment import preload_modules, set_environment
from everstep.launch.system.processes import (
    ChildProcess,
    close_on_fork,
    exit_on_parent_death,
    get_descendants,
    kill_and_wait,
    read_log_tail,
)
from everstep.recovery.assignment import Fault
from everstep.recovery.errors import CommandFailed, InputError
from everstep.recovery.protocol import Chaos, Requested
from everstep.recovery.store_server import LOOPBACK

_TRAINING_OVERRIDES = [
    "model=tiny",
    "model.dropout=0.05",
    "data.seq_len=32",
    "train.steps=240",
    "replicas=3",
    "spare_replicas=1",
]
# Replica 3 is never killed, so that one replica has the state however slowly the others restart.
_KILLS = [
    "{replica:1,step:30,phase:backward}",
    "{replica:0,step:80,phase:exchange}",  # the leader
    "{replica:2,step:130,phase:forward}",
    "{replica:1,step:130,phase:forward}",  # two at once
    "{replica:0,step:170,phase:update}",  # after the vote
]


def run_demo(directory: Path, console: Console) -> int:
    summaries = []
    for name, title, faults in (("clean", "With no faults", []), ("kills", "With SIGKILLs", _KILLS)):
        console.rule(title)
        overrides = [
            *_TRAINING_OVERRIDES,
            f"run_dir={directory / name}",
            f"chaos.faults=[{','.join(faults)}]",
        ]
        summaries.append(launch_job(load_settings(overrides), console))
        if summaries[-1].exit_code:
            console.out(summaries[-1].message)
            return 1
    console.rule("Weights and optimizer state")
    return compare_runs(summaries[0], summaries[1], len(_KILLS), console)


def compare_runs(clean: Summary, faulted: Summary, expected_ejections: int, console: Console) -> int:
    """Print both results. Return 0 if the ejection count is as expected and the digests are equal."""
    for summary in (clean, faulted):
        console.out(
            f"{summary.ejections} ejections  {summary.wall_s:5.1f} s  "
            f"loss {summary.loss:.6f}  digest {summary.digest}"
        )
    if faulted.ejections != expected_ejections:
        console.out(f"FAILED: {expected_ejections} ejections were planned.")
        return 1
    is_identical = clean.digest == faulted.digest
    console.out("The same, bit for bit." if is_identical else "FAILED: the digests differ.")
    return 0 if is_identical else 1


# With a constant learning rate, a run that is stopped at step N equals a run with `train.steps=N`.
_RACK_TRAINING_OVERRIDES = [
    "model=tiny",
    "model.layers=1",
    "data.seq_len=32",
    "train.global_batch_size=16",
    "train.final_lr_factor=1",
    "replicas=2",
    "ranks_per_replica=2",
]
_PLATFORM_OVERRIDES = [
    "platform=gb200",
    "platform.gpus_per_host=1",
    "platform.hosts_per_rack=3",
    "platform.spare_hosts=1",
]
_RACK_EJECTION_COUNT = 4
_STEPS_BETWEEN_FAULTS = 5
_TIMEOUT_S = 300.0


def run_rack_demo(directory: Path, console: Console) -> int:
    if (directory / "racks").exists():
        raise InputError(f"{directory} holds an earlier demo")
    with closing(_EmulatedCluster(directory, console)) as cluster:
        console.rule("Three racks of 2+1 hosts. Two replicas work, and the third is the reserve.")
        cluster.start_hosts("a1")
        cluster.wait_for_events("launched")
        cluster.start_hosts("a2", "a3", "b1", "b2", "b3", "c1", "c2", "c3")
        cluster.wait_for_events("started")
        cluster.inject_fault("A GPU of b2 fails", lambda: cluster.fail_gpu("b2"), "rejoined")
        cluster.inject_fault("The host c1 is lost", lambda: cluster.kill_hosts("c1"), "rejoined")
        cluster.inject_fault(
            "All of rack b is lost", lambda: cluster.kill_hosts("b1", "b2", "b3"), "unplaced"
        )
        cluster.inject_fault("A new rack joins", lambda: cluster.start_hosts("d1", "d2", "d3"), "rejoined")
        cluster.inject_fault(
            "The controller's host, a1, is lost", lambda: cluster.kill_hosts("a1"), "rejoined"
        )
        faulted = cluster.stop_job()
    console.rule("The same steps, on one host with no faults")
    clean = launch_job(
        load_settings(
            [*_RACK_TRAINING_OVERRIDES, f"train.steps={faulted.steps}", f"run_dir={directory / 'clean'}"]
        ),
        console,
    )
    if clean.exit_code:
        raise CommandFailed(clean.message)
    console.rule("Weights and optimizer state")
    return compare_runs(clean, faulted, _RACK_EJECTION_COUNT, console)


class _EmulatedCluster:
    """Emulated hosts, each a child process that runs `everstep agent`, and the events of their job."""

    def __init__(self, directory: Path, console: Console) -> None:
        self._directory = directory.absolute()
        self._console = console
        self._display = Display(console)
        self._run_dir = RunDir(self._directory / "racks")
        self._follower = EventFollower(self._run_dir.events)
        self._summary = Summary()
        inventory = self._directory / "hosts.csv"
        self._directory.mkdir(parents=True, exist_ok=True)
        rows = [f"{rack}{number},rack-{rack}\n" for rack in "abcd" for number in (1, 2, 3)]
        inventory.write_text("host,rack\n" + "".join(rows))
        self._settings = load_settings(
            [*_RACK_TRAINING_OVERRIDES, *_PLATFORM_OVERRIDES, "train.steps=1000000", f"inventory={inventory}"]
        )
        self._hosts: dict[str, ChildProcess] = {}
        parent_end, self._parent_death_socket = socket.socketpair()
        self._parent_end = close_on_fork(parent_end)
        set_environment(self._settings.threads, LOOPBACK)
        preload_modules()

    def start_hosts(self, *names: str) -> None:
        for name in names:

            def serve(name: str = name) -> None:
                exit_on_parent_death(self._parent_death_socket)
                AgentCommand(self._run_dir.root, LOOPBACK, name, _TIMEOUT_S, Terminal()).join_or_launch(
                    self._settings, "demo"
                )

            self._hosts[name] = ChildProcess(
                f"everstep host {name}", self._directory / f"hosts/{name}.log", serve
            )

    def kill_hosts(self, *names: str) -> None:
        roots = [psutil.Process(host.pid) for host in map(self._hosts.pop, names) if host.exit_code is None]
        kill_and_wait([process for root in roots for process in (root, *get_descendants(root))])

    def fail_gpu(self, host: str) -> None:
        request = Chaos(Fault(0, kind="gpu_failure", seconds=3600), host=host)
        if rejection := requests.send_request(self._run_dir, request).error:
            raise CommandFailed(rejection)

    def inject_fault(self, title: str, fault: Callable[[], None], until: str) -> None:
        """Wait for a few normal steps, call `fault`, and wait for an event of the kind `until`."""
        self.wait_for_events("step", _STEPS_BETWEEN_FAULTS)
        self._console.rule(title)
        fault()
        self.wait_for_events(until)

    def wait_for_events(self, kind: str, count: int = 1) -> None:
        """Display the job's events until `count` more events of `kind` have occurred."""
        deadline = time.monotonic() + _TIMEOUT_S
        while count > 0:
            failed_host = next((name for name, host in self._hosts.items() if host.exit_code), None)
            if failed_host or time.monotonic() > deadline or self._summary.exit_code is not None:
                details = self._summary.message or (
                    failed_host and read_log_tail(self._directory / f"hosts/{failed_host}.log")
                )
                raise CommandFailed(f"the demo's job did not produce the event {kind}. {details or ''}")
            time.sleep(0.05)
            for event in self._follower.read():
                self._summary.add(event)
                self._display.show_event(event)
                if event["kind"] == kind:
                    count -= 1

    def stop_job(self) -> Summary:
        self.wait_for_events("step", _STEPS_BETWEEN_FAULTS)
        requests.post_request(self._run_dir, Requested("stop"))
        self.wait_for_events("ended")
        for host in self._hosts.values():
            host.reap()
        return self._summary

    def close(self) -> None:
        self.kill_hosts(*self._hosts)
        self._parent_end.close()
        self._parent_death_socket.close()
