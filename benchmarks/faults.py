"""The pause after a freeze, a hang or a partition, and what a rejoin costs: everstep versus torchft."""

import argparse
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median

import systems
from commit_log import WARM_UP_STEP_COUNT, CommitLog, follow_commits
from report import Target, format_quantity, print_table, print_targets
from systems import Commands, System
from workload import HANG_SIGNAL, REPLICAS

sys.path.append(str(systems.BENCHMARK_DIRECTORY.parent / "tests" / "support"))
import namespaces

LIGHTHOUSE_PORT = 29510

Injector = Callable[
    [CommitLog, int], int
]  # causes a fault in the nth trial, and returns the target's process id


def create_signal_injector(number: int) -> Injector:
    def inject(commit_log: CommitLog, trial: int) -> int:
        target_pid = commit_log.get_working_pids()[trial % REPLICAS]
        os.kill(target_pid, number)
        return target_pid

    return inject


def measure_pause(
    system: System, inject: Injector, trials: int, repair: Callable[[], None] = lambda: None
) -> float:
    """The longest gap in the 20 steps after the fault, less a normal step."""
    pauses = []
    with follow_commits(system, "small") as commit_log:
        for trial in range(trials):
            step_s, start = median(commit_log.measure_step_times(10)), len(commit_log.steps) - 1
            time.sleep(
                (commit_log.steps[-1].time + step_s * (trial + 0.5) / trials - time.monotonic()) % step_s
            )
            target_pid = inject(commit_log, trial)
            commit_log.wait_for_steps(20)
            pauses.append(max(b.time - a.time for a, b in pairwise(commit_log.steps[start:])) - step_s)
            if system.is_peer:  # it never replaces such a replica
                with suppress(ProcessLookupError):
                    os.kill(target_pid, signal.SIGKILL)
            repair()
            commit_log.wait_for_steady_state()
    return median(pauses)


def get_everstep_commands(network: namespaces.Network, workload: str, directory: Path) -> Commands:
    first, *others = network.hosts
    settings = [f"hosts={REPLICAS}", f"address={first.address}"]
    join = [*systems.COMMAND, "agent", str(directory / "run")]
    agents = [[*host.prefix, *join, "--address", host.address, "--name", host.address] for host in others]
    for (run,) in systems.everstep("train_everstep.py", directory, settings, [workload, directory]):
        yield [[*first.prefix, *run], *agents]


def get_torchft_commands(network: namespaces.Network, workload: str, directory: Path) -> Commands:
    first = network.hosts[0]
    options = [f"--{name}={value}" for name, value in systems.README_TIMING.items()]
    address, program = (
        f"{first.address}:{LIGHTHOUSE_PORT}",
        Path(sys.executable).with_name("torchft_lighthouse"),
    )
    environment = ["env", "RUST_LOG=error", "GLOO_SOCKET_IFNAME=eth0", f"TORCHFT_LIGHTHOUSE=http://{address}"]
    yield [
        [*first.prefix, *environment, str(program), f"--bind={address}", "--min_replicas=1", *options],
        *(
            [
                *host.prefix,
                *environment,
                *systems.torchrun(
                    1, "train_torchft.py", workload, directory, number, "readme", address=host.address
                ),
            ]
            for number, host in enumerate(network.hosts)
        ),
    ]


def measure_partition_pause(commands: Callable[..., Commands], trials: int, *, is_peer: bool) -> float:
    with closing(namespaces.Network(REPLICAS)) as network:

        def inject(commit_log: CommitLog, trial: int) -> int:
            number = 1 + trial % (REPLICAS - 1)  # the first host has the controller, or the lighthouse
            host = Path(network.hosts[number].path)
            (target_pid,) = [
                pid for pid in commit_log.get_working_pids() if host.samefile(f"/proc/{pid}/ns/net")
            ]
            network.cut(number)
            return target_pid

        return measure_pause(
            System("", partial(commands, network), is_peer=is_peer), inject, trials, network.reconnect
        )


def measure_rejoin_delay(system: System, workload: str, trials: int) -> float:
    """Return how much longer the first step with the restarted replica takes than a step without it."""
    delays = []
    with follow_commits(system, workload) as commit_log:
        for trial in range(trials):
            (commit_log.directory / "delay-start").touch()
            create_signal_injector(signal.SIGKILL)(commit_log, trial)
            commit_log.wait_for_steps(WARM_UP_STEP_COUNT)
            alone_s, start = (
                median(commit_log.measure_step_times(WARM_UP_STEP_COUNT)),
                len(commit_log.steps) - 1,
            )
            (commit_log.directory / "delay-start").unlink()
            commit_log.wait_for_steady_state()
            gaps = pairwise(commit_log.steps[start:])
            delays.append(
                next(b.time - a.time for a, b in gaps if commit_log.process_counts[b.step] == REPLICAS)
                - alone_s
            )
    return median(delays)


def main() -> None:
    parser, parts = argparse.ArgumentParser(description=__doc__), ["freeze", "hang", "partition", "rejoin"]
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)} (default: all)")
    parser.add_argument("--trials", type=int, default=3, help="of each fault, in each system")
    options = parser.parse_args()
    parts, trials, targets = options.parts or parts, options.trials, []
    compared = (systems.EVERSTEP, systems.TORCHFT_TUNED, systems.TORCHFT_README)
    pauses = {
        name: [measure_pause(system, create_signal_injector(number), trials) for system in compared]
        for name, number in (("freeze", signal.SIGSTOP), ("hang", HANG_SIGNAL))
        if name in parts
    }
    if "freeze" in pauses:
        targets.append(Target("The pause after SIGSTOP versus tuned torchft", *pauses["freeze"][:2], 0.5))
    if "hang" in pauses:
        targets.append(Target("The pause after a hang versus README torchft", *pauses["hang"][::2], 0.5))
    if "partition" in parts and not namespaces.are_available():
        print("Partitions are left out: they need ip, nft and network namespaces.")
    elif "partition" in parts:
        everstep_result = measure_partition_pause(get_everstep_commands, trials, is_peer=False)
        peer_result = measure_partition_pause(get_torchft_commands, trials, is_peer=True)
        targets.append(
            Target("The pause after a partition versus README torchft", everstep_result, peer_result, 0.5)
        )
    for workload in ("large", "large-idle") if "rejoin" in parts else ():
        everstep_result, peer_result = (
            measure_rejoin_delay(system, workload, trials) for system in compared[:2]
        )
        targets.append(
            Target(
                f"The delay from a rejoin versus tuned torchft: {workload}", everstep_result, peer_result, 0.5
            )
        )
    rows = [[name, *map(format_quantity, durations)] for name, durations in pauses.items()]
    print_table("Pauses", ["Fault", *(system.name for system in compared)], rows)
    print_targets("Other faults", targets)


if __name__ == "__main__":
    main()
