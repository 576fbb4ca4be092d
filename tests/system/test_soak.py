"""`make soak`: hundreds of faults in one run, and none in a run that is starved of CPU."""

import os
import random
import subprocess
import sys
import time
from collections import Counter
from typing import get_args

import psutil
import pytest
from harness import SHARDED, Fault, wait_until

from everstep.launch.commands.status import read_status
from everstep.launch.run_state import requests
from everstep.launch.run_state.run_dir import RunDir
from everstep.recovery.assignment import Kind
from everstep.recovery.protocol import Chaos, Drain

FAULT_COUNT = int(os.environ.get("SOAK_FAULTS", 300))
RANKS = int(os.environ.get("SOAK_RANKS", 1))
SEED = int(os.environ.get("SOAK_SEED", 0))
OVERLOAD_S = 600
ABANDON_TIMEOUT_S = 62  # until a communicator that lost a peer has timed out
CONNECT_TIMEOUT_S = 5 * 60  # gloo waits five times its timeout for a peer that has published its address
PHASES = ["any", "any", "load", "forward", "backward", "exchange", "vote", "update"]
KINDS = [kind for kind in get_args(Kind) if kind != "gpu_failure"]  # these hosts have no monitors
SERVICES = ["kill_controller", "kill_agent", "kill_writer"]

pytestmark = [pytest.mark.soak, pytest.mark.timeout(7200)]


def draw_fault(generator, spare_services):
    """Replica 0 and its host are spared, so that there are processes whose growth can be measured."""
    kinds = [kind for kind in KINDS if kind not in SERVICES] + ["kill", "kill", "freeze"]
    kind = generator.choice(kinds if spare_services else [*kinds, *SERVICES, *["kill_controller"] * 3])
    # A hung all-reduce thread is abandoned with its communicator, so it causes no ejection.
    phase = generator.choice([name for name in PHASES if kind != "hang" or name != "exchange"])
    fault = Fault(
        0, generator.randint(1, 3), phase, generator.randrange(RANKS), kind, generator.choice([1, 3]), 0.1
    )
    return Chaos(fault)


def wait_until_healthy(run):
    def is_healthy():
        assert run.exit_code is None, run.stdout[-2000:] + run.stderr
        status = read_status(RunDir(run.dir))
        is_complete = status.working == 3 and all(
            replica.role in ("working", "spare", "straggler") for replica in status.replicas
        )
        observations.append((is_complete, [replica.incarnation for replica in status.replicas], status.step))
        steady = [step for *state, step in observations if state == [True, observations[-1][1]]]
        return is_complete and status.step - steady[0] >= 12  # which clears a replica's count of restarts

    observations = []
    wait_until(is_healthy, "all replicas to be back")


def find_first_rank(run):
    return next(psutil.Process(event["pid"]) for event in run.events("spawned") if event["replica"] == 0)


def wait_for_abandoned_threads(run, baseline_thread_count):
    deadline = time.monotonic() + CONNECT_TIMEOUT_S + 2
    time.sleep(ABANDON_TIMEOUT_S)
    while (threads := find_first_rank(run).num_threads()) > baseline_thread_count:
        assert time.monotonic() < deadline, f"a rank has {threads} threads, and had {baseline_thread_count}"
        time.sleep(1)


def measure_usage(everstep, run):
    """Return the minimum of several samples, because a snapshot or a restart briefly raises the usage."""
    for _ in range(3):  # a writer's first delta allocates its buffers
        everstep.command("checkpoint", "save", run.dir).succeeded()
    processes = {name: run.service(name) for name in ("controller", "agent", "writer")}
    processes["launcher"] = psutil.Process(run.process.pid)
    processes["rank"] = find_first_rank(run)
    samples = {name: [] for name in processes}
    for _ in range(20):
        time.sleep(0.2)
        for name, process in processes.items():
            memory = process.memory_info()
            samples[name].append(
                (round((memory.rss - memory.shared) / 1e6, 1), process.num_threads(), process.num_fds())
            )
    return {name: (processes[name].pid, *map(min, zip(*rows, strict=True))) for name, rows in samples.items()}


def test_hundreds_of_faults_keep_the_result_and_leak_nothing(everstep):
    generator, options = random.Random(SEED), (SHARDED if RANKS > 1 else {}) | {"workers": 1}
    layout = f"ranks_per_replica={RANKS}"
    run = everstep.train(
        layout, "spare_replicas=1", "hosts=4", "max_restarts=50", steps=10**9, delay_s=0.01, **options
    )
    directory, before = RunDir(run.dir), None
    run.wait_for_step(1)
    _, _, initial_thread_count, _ = measure_usage(everstep, run)["rank"]
    while len(run.events("injected")) < FAULT_COUNT:
        wait_until_healthy(run)
        if before is None and len(run.events("injected")) >= FAULT_COUNT // 2:
            wait_for_abandoned_threads(run, initial_thread_count)
            before = measure_usage(everstep, run)
        for _ in range(
            generator.randint(1, 4)
        ):  # each fault arrives during the recovery from the previous one
            requests.send_request(directory, draw_fault(generator, spare_services=before is not None))
            time.sleep(generator.uniform(0, 0.6))
        if generator.random() < 0.1:
            for undo in (False, True):
                requests.send_request(directory, Drain(3, undo=undo))
                time.sleep(0.5)
    wait_until_healthy(run)
    wait_for_abandoned_threads(run, initial_thread_count)
    wait_until_healthy(run)
    after = measure_usage(everstep, run)
    everstep.command("stop", run.dir).succeeded()
    steps, fired = run.stopped().summary["steps"], Counter(event["fault"] for event in run.events("injected"))
    print(f"\n{steps} steps in {run.summary['wall_s']:.0f} s, with {fired.total()} faults: {dict(fired)}")
    print("ejections:", dict(Counter(event["cause"] for event in run.events("ejected"))))
    for name in after:
        print(f"{name}: MB, threads and descriptors {before[name][1:]} -> {after[name][1:]}")

    assert fired.keys() == set(KINDS)
    targets = {
        (event["replica"], event["incarnation"]) for event in run.events("injected") if "replica" in event
    }
    for event in run.events("ejected"):
        assert (event["replica"], event["incarnation"]) in targets or "has been silent" in event["summary"], (
            event
        )
    assert [event["step"] for event in run.events("step")] == list(range(1, steps + 1))
    for name, (pid, megabytes, threads, descriptors) in before.items():
        assert after[name][0] == pid and after[name][1] <= 1.02 * megabytes, name
        assert after[name][2] <= threads and after[name][3] <= descriptors, name
    clean = everstep.train(layout, steps=steps, **options)
    clean.process.join(3600)
    assert clean.succeeded().summary["digest"] == run.summary["digest"]


def test_overload_and_slow_evaluations_cause_no_ejection(everstep):
    load_generators = [
        subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(4 * os.cpu_count())
    ]
    try:
        run = everstep.start_case(
            "launch_cases.train_with_slow_evaluations", "replicas=3", "spare_replicas=1", "hosts=2"
        )
        run.wait_for_step(1)
        time.sleep(OVERLOAD_S)
        everstep.command("stop", run.dir).succeeded()
    finally:
        for process in load_generators:
            process.kill()
            process.wait()
    print(
        f"\n{run.stopped().summary['steps']} steps:", dict(Counter(event["kind"] for event in run.events()))
    )
    assert run.summary["steps"] > 1200
    assert not run.events("ejected") + run.events("host_lost") + run.events("service_restarted")
