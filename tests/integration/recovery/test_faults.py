"""Faults other than a plain SIGKILL, in real processes, compared with a fault-free run."""

import faulthandler
import os
import signal
import threading
import time
from functools import partial

import psutil
import pytest
from harness import Fault, forked, mark_soak, parametrize_layouts, wait_until

from everstep.launch.system.processes import STACKS_SIGNAL, kill_with_stack_dump

ONE_RANK = "ranks_per_replica=1"
PLAIN_LOOP = "fault_cases.run_loop"


@pytest.fixture
def assert_recovers(everstep, clean_run):
    """Run with `faults`, compare with a fault-free run, and check that only `ejected` replicas restarted."""

    def check(faults, *settings, ejected, causes, ranks=1, min_replicas_after=None, delay_s=0, **options):
        layout = f"ranks_per_replica={ranks}"
        clean = clean_run(layout, **options)
        run = everstep.train(
            layout,
            *settings,
            faults=faults,
            min_replicas_after=min_replicas_after,
            delay_s=delay_s,
            **options,
        )
        run.assert_same_as(clean)
        run.assert_only_targets_restarted(ejected, causes)
        return run

    return check


def read_stacks(run, replica, rank=0):
    return (run.dir / f"logs/replica-{replica}/rank-{rank}.log").read_text().partition("--- stacks")[2]


@parametrize_layouts()
def test_frozen_and_hung_processes_dump_stacks_and_are_replaced(assert_recovers, ranks, options):
    faults = [Fault(3, 0, "backward", ranks - 1, "freeze"), Fault(8, 2, "forward", ranks - 1, "hang")]
    run = assert_recovers(
        faults,
        ejected=[0, 2],
        causes=["frozen", "hung"],
        ranks=ranks,
        min_replicas_after={4: 3, 9: 3},
        **options,
    )
    assert [event["replica"] for event in run.events("rejoined")] == [0, 2]
    for replica in (0, 2):
        assert all("train.py" in read_stacks(run, replica, rank) for rank in range(ranks))
    assert "in _inject" in read_stacks(run, 0, ranks - 1)
    assert "in _hang" in read_stacks(run, 2, ranks - 1)


def _freeze_in_deep_recursion(log):
    def descend(depth):
        return descend(depth - 1) if depth else os.kill(os.getpid(), signal.SIGSTOP)

    faulthandler.register(STACKS_SIGNAL, log.open("w"), chain=True)
    for _ in range(6):
        threading.Thread(target=time.sleep, args=(60,), daemon=True).start()
    descend(29)
    time.sleep(60)


def _dump_frozen_stacks_repeatedly(log):
    for _ in range(30):
        if not (pid := os.fork()):
            _freeze_in_deep_recursion(log)
            os._exit(1)
        os.waitpid(pid, os.WUNTRACED)
        kill_with_stack_dump(psutil.Process(pid))
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -STACKS_SIGNAL
        assert log.read_text().count("in descend") == 30


def test_a_stack_dump_shows_the_frame_in_which_a_process_froze(tmp_path):
    assert forked(_dump_frozen_stacks_repeatedly, tmp_path / "stacks") == 0


def test_a_hung_loader_worker_dumps_its_own_stack(everstep):
    case = "fault_cases.hang_in_loader_worker"
    hung = everstep.start_case(case).succeeded()
    (ejected,) = hung.events("ejected")
    assert (ejected["replica"], ejected["cause"]) == (0, "hung") and "loading" in ejected["summary"]
    assert "in make_batch" in read_stacks(hung, 0)
    assert hung.result.digest == everstep.start_case(case).succeeded().result.digest


@pytest.mark.soak
def test_a_freeze_that_ends_the_run_dumps_stacks(everstep):
    faults = [Fault(3, 0, kind="freeze")]
    run = everstep.start_case(
        PLAIN_LOOP, "replicas=1", "max_restarts=0", "checkpoint.enabled=false", faults=faults
    )
    assert "fault_cases.py" in read_stacks(run.failed(1, "no replica is left"), 0)


def test_a_timeout_after_the_loop_dumps_stacks(everstep):
    settings = ("replicas=1", "once_timeout_s=2", "checkpoint.enabled=false")
    run = everstep.start_case("fault_cases.hang_after_loop", *settings)
    assert "in upload" in read_stacks(run.failed(1, "the code after the loop"), 0)


def test_a_hang_that_holds_the_gil_is_detected(everstep):
    run = everstep.start_case("fault_cases.hang_holding_gil").succeeded()
    assert [(event["replica"], event["cause"]) for event in run.events("ejected")] == [(1, "hung")]
    assert "fault_cases.py" in read_stacks(run, 1)
    assert run.result.digest == everstep.start_case(PLAIN_LOOP).succeeded().result.digest


def test_slow_evaluations_and_micro_batches_are_not_hangs(everstep):
    run = everstep.start_case("fault_cases.compute_and_evaluate_slowly", "patience_s=2")
    assert not run.succeeded().events("ejected")


def test_a_sample_that_stalls_every_replica_ejects_only_one(everstep):
    run = everstep.start_case("fault_cases.stall_on_one_micro_batch", "replicas=3", "patience_s=2")
    assert [event["cause"] for event in run.succeeded().events("ejected")] == ["hung"]


def test_a_stall_in_all_lanes_is_not_a_hang_while_spares_wait(everstep):
    run = everstep.start_case("fault_cases.stall_once_per_replica", "spare_replicas=2", "patience_s=1")
    assert not run.succeeded().events("ejected")


def test_a_cold_cache_after_a_rejoin_is_not_a_hang(everstep):
    run = everstep.start_case(
        "fault_cases.stall_after_rejoin", "patience_s=1", faults=[Fault(2, 1)]
    ).succeeded()
    assert [event["cause"] for event in run.events("ejected")] == ["died"] and run.events("rejoined")


def test_a_death_in_a_long_evaluation_does_not_deadlock(everstep):
    run = everstep.start_case("fault_cases.die_in_long_evaluation", "replicas=3", "patience_s=2").succeeded()
    assert len(run.events("ejected")) == 1 and not run.events("stuck")


def test_a_host_lost_during_a_controller_restart_is_ejected(assert_recovers):
    faults = [Fault(3, 0, kind="outage", seconds=600), Fault(3, 1, kind="slow", seconds=0.1)]
    faults.append(Fault(3, 1, "backward", kind="kill_controller"))
    run = assert_recovers(faults, "hosts=3", ejected=[0], causes=["unreachable"], delay_s=0.1)
    assert "has been silent" in run.wait_for_event("ejected")["summary"]


def test_suspending_every_process_ejects_no_replica(everstep, clean_run):
    run = everstep.train("hosts=2", "patience_s=2", steps=30, delay_s=0.02)
    run.wait_for_step(3)
    processes = run.processes()
    for process in processes:
        process.suspend()
    time.sleep(3)
    for process in processes:
        process.resume()
    run.assert_same_as(clean_run(ONE_RANK, steps=30))
    assert not run.events("ejected") + run.events("service_restarted")


@parametrize_layouts(fsdp2_in_soak=True)
def test_a_replica_whose_packets_are_dropped_is_replaced(assert_recovers, ranks, options):
    faults = [Fault(4, 1, "forward", ranks - 1, "partition")]
    assert_recovers(faults, ejected=[1], causes=None, ranks=ranks, min_replicas_after={5: 3}, **options)


def test_an_unresponsive_host_is_fenced_when_it_returns(assert_recovers):
    faults = [Fault(3, 0, kind="outage", seconds=4)]  # the leader's
    run = assert_recovers(
        faults, "hosts=3", ejected=[0], causes=["unreachable"], min_replicas_after={9: 3}, delay_s=0.03
    )
    kinds = [event["kind"] for event in run.events() if event["kind"] in ("host_lost", "fenced", "rejoined")]
    assert kinds == ["host_lost", "fenced", "rejoined"]


@parametrize_layouts(fsdp2_in_soak=True)
def test_a_controller_kill_in_any_phase_restarts_no_replica(everstep, assert_recovers, ranks, options):
    phases = ["load", "backward", "exchange", "vote", "update", "snapshot"]
    faults = [
        Fault(1 + 2 * index, index % 3, phase, index % ranks, "kill_controller")
        for index, phase in enumerate(phases)
    ]
    faults.append(Fault(14, 0, "update", kind="kill_controller"))
    run = assert_recovers(faults, "checkpoint.every_steps=4", ejected=[], causes=[], ranks=ranks, **options)
    assert len(run.events("service_restarted")) == len(faults)
    assert run.events("saved")[-1]["step"] == 14
    everstep.command("checkpoint", "verify", run.dir).succeeded()


def test_a_partly_read_commit_decision_survives_a_controller_kill(assert_recovers):
    faults = [
        Fault(5, 0, "vote", kind="slow", seconds=0.1, delay_s=2),  # it has voted, and reads the decision late
        Fault(5, 1, "forward", kind="slow", seconds=0.1, delay_s=0.5),  # so that this replica writes it
        Fault(5, 1, "update", kind="kill_controller"),
    ]
    run = assert_recovers(faults, ejected=[], causes=[])
    assert [event["epoch"] for event in run.events("step")][3:6] == [1, 1, 2]


def test_once_runs_once_across_a_controller_restart(everstep):
    run = everstep.start_case("fault_cases.evaluate_until_released", "replicas=3")
    wait_until((everstep.directory / "evaluations").exists, "the evaluation")
    run.service("controller").kill()
    run.wait_for_event("service_restarted")
    time.sleep(1)  # in which another replica could claim the call
    (everstep.directory / "release").touch()
    assert not run.succeeded().events("ejected")
    assert (everstep.directory / "evaluations").read_text() == "x"
    assert len(list(everstep.directory.glob("result-*"))) == 1


@pytest.mark.parametrize(
    "signal_number", [mark_soak(signal.SIGKILL), signal.SIGSTOP], ids=["killed", "frozen"]
)
def test_restarted_services_keep_monitoring_running_replicas(everstep, clean_run, signal_number):
    (everstep.directory / "pause").touch()
    run = everstep.train(
        faults=[Fault(6, 1), Fault(10, 2, kind="kill_torchrun")],
        pause_after=3,
        min_replicas_after={7: 3, 11: 3},
    )
    run.wait_for_step(2)
    for count, name in enumerate(["agent", "controller", "writer"], start=1):
        run.service(name).send_signal(signal_number)
        assert run.wait_for_event("service_restarted", count)["service"] == name
    (everstep.directory / "pause").unlink()
    run.assert_same_as(clean_run(ONE_RANK))
    run.assert_only_targets_restarted([1, 2])


def test_a_spare_takes_a_stragglers_lane_without_repeating_a_step(assert_recovers):
    faults = [Fault(2, 1, kind="slow", seconds=600, delay_s=0.12)]
    run = assert_recovers(faults, "spare_replicas=1", ejected=[], causes=[], steps=30)
    straggler = run.wait_for_event("straggler")
    assert straggler["replica"] == 1 and straggler["ratio"] > 1.5
    assert [(event["replica"], event["lane"]) for event in run.events("took_over")] == [(3, 1)]
    steps = run.events("step")
    assert {event["working"] for event in steps} == {3}
    assert len({event["epoch"] for event in steps}) == 2


@pytest.mark.soak
def test_a_demoted_straggler_later_audits_as_a_spare(everstep):
    faults = [Fault(2, 1, kind="slow", seconds=600, delay_s=0.12)]
    run = everstep.start_case(PLAIN_LOOP, "spare_replicas=1", faults=faults, total=130).succeeded()
    audits = [event["audit"] for event in run.events("step")]
    assert set(audits[15:110]) == {None} and audits[118] == "passed"


@parametrize_layouts(fsdp2_in_soak=True)
def test_corruption_is_detected_in_a_lane_owner_and_in_a_spare(assert_recovers, ranks, options):
    faults = [Fault(2, 3, rank=ranks - 1, kind="corrupt"), Fault(6, 0, rank=ranks - 1, kind="corrupt")]
    run = assert_recovers(
        faults,
        "spare_replicas=1",
        ejected=[3, 0],
        causes=["corrupt"],
        ranks=ranks,
        min_replicas_after={3: 4},
        **options,
    )
    assert run.events("step")[0]["audit"] == "passed"


def test_corruption_is_detected_with_only_two_replicas(everstep):
    clean = everstep.start_case(PLAIN_LOOP).succeeded()
    assert [event["audit"] for event in clean.events("step")] == [*[None] * 7, "passed"]
    run = everstep.start_case(
        PLAIN_LOOP, "audit.peer_every=3", faults=[Fault(1, 1, kind="corrupt")]
    ).succeeded()
    assert [(e["replica"], e["step"], e["cause"]) for e in run.events("ejected")] == [(1, 3, "corrupt")]
    assert run.result.digest == clean.result.digest


def test_nondeterministic_gradients_disable_audits_without_ejections(everstep):
    run = everstep.start_case("fault_cases.add_gradient_noise", "spare_replicas=1").succeeded()
    assert len(run.events("audits_off")) == 1 and not run.events("ejected")
    assert run.events("step")[-1]["audit"] is None


@parametrize_layouts(fsdp2_in_soak=True)
def test_a_nan_on_one_replica_is_recomputed_on_another(assert_recovers, ranks, options):
    faults = [Fault(3, 1, rank=ranks - 1, kind="nan"), Fault(8, 2), Fault(8, 0, "any", kind="nan")]
    assert_recovers(
        faults,
        ejected=[1, 2, 0],
        causes=["non-finite", "died"],
        ranks=ranks,
        min_replicas_after={4: 3},
        **options,
    )


@pytest.mark.parametrize(("ranks", "value"), [(1, "nan"), mark_soak(2, "inf")])
def test_a_non_finite_sample_stops_the_run_until_its_step_is_skipped(everstep, ranks, value):
    settings = (f"ranks_per_replica={ranks}", "checkpoint.memory_every_steps=1")
    start = partial(everstep.start_case, "fault_cases.train_on_non_finite_sample", *settings, value=value)
    samples = "[40, 41]" if ranks == 1 else "[40, 41, 42, 43]"
    stopped = start(run_dir="run").failed(1, f"samples {samples}", "skip_steps=[4]")
    assert not stopped.events("ejected")
    assert [event["step"] for event in stopped.events("step")] == [1, 2, 3]
    resumed = start("skip_steps=[4]", run_dir="run").succeeded()
    assert resumed.events("restored")[0]["step"] == 3
    assert [event["loss"] is None for event in resumed.events("step")[3:]] == [True, False]
    killed = start("skip_steps=[4]", faults=[Fault(4, 0, "exchange")])
    assert killed.succeeded().result.digest == resumed.result.digest


def test_below_min_replicas_the_job_saves_and_waits_for_more(assert_recovers):
    run = assert_recovers([Fault(5, 1)], "min_replicas=3", ejected=[1], causes=["died"])
    kinds = [(event["kind"], event.get("step")) for event in run.events()]
    assert kinds.index(("paused", 5)) < kinds.index(("step", 5)) < kinds.index(("step", 6))
    assert ("saved", 5) in kinds and ("rejoined", 6) in kinds


def test_a_crash_loop_backs_off_and_exits_75_below_min_replicas(everstep):
    case = "fault_cases.crash_repeatedly"
    (everstep.directory / "broken").touch()
    settings = ("min_replicas=2", "min_replicas_wait_s=5", "max_restarts=3")
    run = everstep.start_case(case, *settings, run_dir="run").stopped()
    assert "fewer than min_replicas=2" in run.stdout
    restarts = [event for event in run.events("spawned") if event["incarnation"]]
    delays_s = [
        start["time"] - end["time"] for end, start in zip(run.events("ejected"), restarts, strict=False)
    ]
    assert delays_s and all(delay_s >= 0.24 * 2**index for index, delay_s in enumerate(delays_s))
    assert [event["step"] for event in run.events("step")] == [1, 2, 3, 4]
    assert [event["step"] for event in run.events("saved")] == [4]
    (everstep.directory / "broken").unlink()
    resumed = everstep.start_case(case, *settings, run_dir="run").succeeded()
    assert resumed.result.digest == everstep.start_case(PLAIN_LOOP).succeeded().result.digest


@pytest.mark.soak
def test_a_state_transfer_that_hangs_is_aborted(assert_recovers):
    faults = [Fault(2, 1), Fault(2, 1, "receive_state", kind="hang")]
    run = assert_recovers(
        faults, "patience_s=1", ejected=[1, 1], causes=["died", "slow"], min_replicas_after={3: 3, 7: 3}
    )
    assert [event["incarnation"] for event in run.events("rejoined")] == [2]


def test_a_state_transfer_that_progresses_too_slowly_is_aborted(everstep):
    run = everstep.start_case(
        "fault_cases.load_state_forever", "patience_s=1", faults=[Fault(2, 1)]
    ).succeeded()
    assert [event["cause"] for event in run.events("ejected")] == ["died", "slow"]
    assert [event["incarnation"] for event in run.events("rejoined")] == [2]
