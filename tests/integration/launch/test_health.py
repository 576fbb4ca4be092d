"""GPU health checks and power limits in running jobs, with the real pynvml over a fake library."""

import json
import multiprocessing
import signal
from types import SimpleNamespace

import psutil
import pytest
import torch
from fake_nvml import FakeHost
from harness import forked, is_running, wait_until

from everstep.launch.commands.status import read_status
from everstep.launch.health import self_test
from everstep.launch.run_state.run_dir import RunDir

CASE = "launch_cases.train_with_gpu_faults"


@pytest.fixture
def machine(everstep):
    """Four GPUs, which are divided among the emulated hosts of one launcher."""
    host = FakeHost(everstep.directory / "nvml", gpus=4)
    everstep.environment = dict(host.environment)
    return host


def start_job(everstep, *settings, **options):
    run = everstep.start_case(CASE, f"power.state_dir={everstep.directory / 'power'}", *settings, **options)
    steps = len(run.events("step"))
    run.wait_for_step(steps + 2)
    return run


def get_host_states(run):
    return {host.name: host.state for host in read_status(RunDir(run.dir)).hosts}


def stop_and_compare_with_baseline(everstep, run, *settings):
    everstep.command("stop", run.dir).succeeded()
    everstep.environment = {}
    baseline = everstep.start_case("launch_cases.train", *settings, total=run.stopped().summary["steps"])
    assert baseline.succeeded().summary["digest"] == run.summary["digest"]


def check_host_with_fault(fault):
    matmul, copy = torch.matmul, torch.Tensor.copy_
    match fault:
        case "product":
            torch.matmul = lambda *operands: matmul(*operands).fill_diagonal_(0)
        case "memory":
            torch.Tensor.copy_ = lambda block, values: copy(block, values | 1)
        case "all-reduce":
            torch.distributed.all_reduce = lambda _: None
        case "died":
            torch.distributed.all_reduce = lambda _: signal.raise_signal(signal.SIGKILL)
        case "took over":
            torch.distributed.all_reduce = lambda _: signal.pause()
    problem = self_test.check_host([0, 1], 1 if fault == "took over" else 100)
    assert problem is None if fault is None else fault in problem, problem


@pytest.mark.parametrize("fault", [None, "product", "memory", "all-reduce", "died", "took over"])
def test_the_self_test_passes_a_healthy_host_and_detects_faults(fault):
    assert forked(check_host_with_fault, fault) == 0


def check_host_with_full_gpu(stage, faulty_index):
    """GPU 0 is out of memory at once, and the other GPUs finish their checks later."""
    check_gpu, check_stage = self_test._check_gpu, getattr(self_test, stage)
    has_reported = multiprocessing.get_context("fork").Event()

    def fail_on_some_gpus(device_index, listener, timeout_s, parent):
        def send_bytes(result):
            parent.send_bytes(result)
            if device_index == 0:
                has_reported.set()

        def run_stage(device):
            if device_index == 0:
                raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 64.00 MiB")
            assert has_reported.wait(timeout_s)
            if device_index == faulty_index:
                raise self_test.HealthCheckError("a wrong result")
            check_stage(device)

        setattr(self_test, stage, run_stage)
        pipe = SimpleNamespace(send_bytes=send_bytes, poll=parent.poll, recv_bytes=parent.recv_bytes)
        check_gpu(device_index, listener, timeout_s, pipe)

    self_test._check_gpu = fail_on_some_gpus
    expected = faulty_index and f"GPU {faulty_index} failed its check: a wrong result"
    assert self_test.check_host([0, 1, 2], 100) == expected


@pytest.mark.parametrize(
    ("stage", "faulty_index"), [("check_compute", None), ("check_compute", 2), ("check_collective", None)]
)
def test_a_full_gpu_does_not_end_the_check_of_other_gpus(stage, faulty_index):
    assert forked(check_host_with_full_gpu, stage, faulty_index) == 0


def check_real_gpus():
    assert self_test.check_host(range(max(1, torch.cuda.device_count())), 100) is None


@pytest.mark.gpu
def test_this_machine_passes_the_check():
    assert forked(check_real_gpus) == 0


def test_a_warning_drains_and_quarantines_until_a_check_passes(everstep, machine):
    settings = ["replicas=2", "spare_replicas=1", "hosts=4"]
    run = start_job(everstep, *settings)
    machine.change(1, sram_worn=1)
    run.wait_for_event("rejoined")
    assert [event["host"] for kind in ("quarantined", "drained") for event in run.events(kind)] == [
        "host-1"
    ] * 2
    assert run.events("placed")[-1]["hosts"] == ["host-3"]
    everstep.command("stop", run.dir).succeeded()
    run.stopped()
    run = start_job(everstep, *settings, run_dir=run.dir.name)
    assert get_host_states(run)["host-1"] == "quarantined"
    assert "SRAM" in everstep.command("status", run.dir).succeeded().stdout
    record = run.dir / "quarantine/host-1.json"
    record.unlink()  # this requests an immediate check
    wait_until(record.exists, "the check to fail")
    assert not run.events("host_cleared")
    machine.change(1, sram_worn=0)
    record.unlink()
    run.wait_for_event("host_cleared")
    assert set(get_host_states(run).values()) == {"up"} and not run.events("ejected")
    stop_and_compare_with_baseline(everstep, run)


def test_an_error_is_attributed_to_gpu_or_script_by_its_xid(everstep, machine):
    run = start_job(everstep, "replicas=3", "hosts=4")
    for count, (replica, xid) in enumerate([("0.0", "0 31"), ("1.0", "1 48"), ("2.0", "2 95")], 1):
        (everstep.directory / f"raise replica-{replica}").write_text(xid)
        run.wait_for_event("ejected", count)
        run.wait_for_event("rejoined", min(count, 2))
    # All three raised on one line, which would have ended the run if two had been the script's fault.
    assert [event["cause"] for event in run.events("ejected")] == ["raised", "gpu", "gpu"]
    run.wait_for_event("quarantined", 2)  # a host reports its replica's failure before its own health
    stop_and_compare_with_baseline(everstep, run, "replicas=3")
    assert [event["host"] for event in run.events("quarantined")] == ["host-1", "host-2"]


def test_a_failed_gpu_is_not_reused_between_slow_heartbeats(everstep, machine):
    everstep.constants = {"everstep.configs.derived._HEARTBEAT_S": 2.0}  # as with 8,000 hosts
    run = start_job(everstep, "hosts=3")  # the next heartbeat is almost 2 s away
    machine.xid(1, 79)
    assert run.wait_for_event("placed", 3)["hosts"] == ["host-2"]
    assert [(event["cause"], event["hosts"]) for event in run.events("ejected")] == [("gpu", ["host-1"])]


def test_on_a_single_host_only_a_failed_gpus_replica_is_ejected(everstep, machine):
    run = start_job(everstep, "replicas=3")
    machine.xid(3, 79)  # not one of the job's
    machine.change(0, uncorrected=1)
    run.wait_for_event("gpu_warning")
    machine.xid(2, 79)
    assert "GPU 2: Xid 79" in run.wait_for_event("ejected")["summary"]
    run.wait_for_step(len(run.events("step")) + 5)
    assert [event["replica"] for event in run.events("ejected")] == [2] and not run.events("drained")
    stop_and_compare_with_baseline(everstep, run, "replicas=3")
    everstep.environment = dict(machine.environment)
    everstep.start_case(CASE, run_dir=run.dir.name).failed(1, "host-0 is quarantined: GPU 2: Xid 79")


def test_a_host_that_fails_its_first_check_is_never_used(everstep, machine):
    machine.change(0, remapped=[0, 1, 0, 1])
    run = start_job(everstep, "hosts=3")
    assert sorted(event["host"] for event in run.events("spawned")) == ["host-1", "host-2"]
    assert (
        json.loads((run.dir / "quarantine/host-0.json").read_text())["reason"]
        == "GPU 0: a row remapping failed"
    )


@pytest.mark.soak
def test_the_first_check_detects_throttling_and_a_down_nvlink(everstep):
    host = FakeHost(everstep.directory / "nvml", gpus=6)
    host.change(0, throttles=0x40)
    host.change(3, fields={"165/4": 0})
    everstep.environment = host.environment
    run = start_job(everstep, "platform.gpus_per_host=2", "ranks_per_replica=1", "hosts=3")
    assert {event["host"] for event in run.events("spawned")} == {"host-2"}
    reasons = {event["reason"] for event in run.events("quarantined")}
    assert reasons == {"GPU 0: it is throttled by heat", "GPU 3: only 17 of 18 NVLinks are up"}


def test_a_host_with_a_missing_gpu_or_driver_fails_its_check(everstep, machine):
    everstep.start_case(CASE, "platform=h100", "ranks_per_replica=1").failed(1, "4 of 8 GPUs", "quarantine/")
    machine.break_driver()
    everstep.start_case(CASE, "platform=h100", "ranks_per_replica=1").failed(1, "NVML does not start")


def test_the_power_ramps_up_to_the_budget_and_again_after_a_pause(everstep, machine):
    run = start_job(everstep, "hosts=3", "patience_s=30", "power.budget_w=1000", "power.step_w=100")
    wait_until(lambda: machine.limits_w(0)[-1] == machine.limits_w(1)[-1] == 400, "the ramp")
    assert machine.limits_w(0) == [1200, 1200, 200, 300, 400]
    assert machine.limits_w(2)[-1] == 200 and machine.limits_w(3) == [1200]
    ranks = [psutil.Process(event["pid"]) for event in run.events("spawned")]
    (everstep.directory / "pause").touch()
    wait_until(lambda: machine.limits_w(0)[-1] == 200, "the pause")
    assert machine.limits_w(1)[-1] == 400  # its own code may be using the GPU
    (everstep.directory / "pause").unlink()
    wait_until(lambda: machine.limits_w(0)[-1] == 400, "the second ramp")
    assert machine.limits_w(0)[4:] == [400, 200, 300, 400] and all(map(is_running, ranks))
    assert not run.events("power_not_held")
    stop_and_compare_with_baseline(everstep, run)
    assert [machine.limits_w(gpu)[-1] for gpu in range(4)] == [1200] * 4


def test_power_limits_are_restored_after_any_kill(everstep, machine):
    def get_limit_w():
        return machine.limits_w(0)[-1]

    for has_successor in (True, False):
        run = start_job(everstep, "power.budget_w=600", "power.step_w=100")
        launcher, monitor, changes = run.processes()[0], run.service("monitor"), len(machine.limits_w(0))
        if not has_successor:
            launcher.suspend()
        monitor.kill()
        wait_until(lambda: not is_running(monitor), "the monitor to exit")  # noqa: B023
        if has_successor:
            wait_until(lambda: len(machine.limits_w(0)) > changes, "the new monitor to set a limit")  # noqa: B023
        assert get_limit_w() < 1200
        launcher.kill()
        wait_until(lambda: get_limit_w() == 1200, "the monitor or the agent to restore the limit")
    start_job(everstep, "power.budget_w=600").kill_everything()
    assert get_limit_w() < 1200
    start_job(everstep)  # any later job
    assert get_limit_w() == 1200


def test_without_root_the_job_warns_once_and_trains(everstep):
    everstep.environment = FakeHost(everstep.directory / "nvml", gpus=2, root=False).environment
    run = start_job(everstep, "hosts=2", "power.budget_w=600")
    everstep.command("stop", run.dir).succeeded()
    assert run.stopped().stdout.count("needs root") == 1
