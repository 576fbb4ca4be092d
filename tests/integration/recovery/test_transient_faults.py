"""Transient faults and communicator errors, in real processes, compared with a fault-free run."""

import json

import pytest
from harness import SCRIPTS, SHARDED, Fault, Launcher, mark_soak, wait_until
from transient_faults import exhaust_file_descriptors, inject_data_fault

STEP_COUNT = 40


def start_run(launcher, *settings, faults=(), **options):
    arguments = json.dumps({"step_count": STEP_COUNT, **options})
    script = f"script={SCRIPTS / 'transient.py'}"
    return launcher.start(script, "replicas=3", *settings, "--", arguments, faults=faults)


def get_ejections(run):
    return [(event["replica"], event["cause"]) for event in run.events("ejected")]


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    launcher = Launcher(tmp_path_factory.mktemp("baseline"))
    yield start_run(launcher).succeeded()
    launcher.kill_all()


@pytest.mark.parametrize(("ranks", "options"), [(1, {}), mark_soak(2, SHARDED)])
def test_a_rank_without_file_descriptors_is_ejected_at_a_reconnect(everstep, clean_run, ranks, options):
    layout = f"ranks_per_replica={ranks}"
    (everstep.directory / "pause").touch()
    run = everstep.train(layout, faults=[Fault(5, 2)], pause_after=3, **options)
    run.wait_for_step(2)
    wait_until((everstep.directory / "paused").exists, "step 3")
    exhaust_file_descriptors(run, replica=1, rank=ranks - 1)
    (everstep.directory / "pause").unlink()
    killed = run.wait_for_event("ejected")
    wait_until(
        lambda: run.events("stuck") or run.events("ejected")[1:], "a reaction to the failed connection"
    )
    assert get_ejections(run) == [(2, "died"), (1, "unreachable")]
    assert "Too many open files" in run.events("ejected")[1]["summary"]
    run.assert_same_as(clean_run(layout, **options))
    assert len(run.events("ejected")) == 2 and run.events("step")[4]["time"] - killed["time"] < 10


@pytest.mark.parametrize("faults", [(), mark_soak([Fault(3, 1)])], ids=["all current", "during a rejoin"])
def test_the_replica_whose_transfers_keep_raising_is_ejected(everstep, baseline, faults):
    run = start_run(everstep, "patience_s=1", faults=faults, broken_links=[(0, 0)])
    run.assert_same_as(baseline)
    assert get_ejections(run) == [*[(1, "died")] * len(faults), (0, "unreachable")]
    assert "no memory for the transfer" in run.events("ejected")[-1]["summary"]


@pytest.mark.soak
def test_a_communicator_error_on_every_replica_ends_the_run(everstep):
    broken_links = [(replica, incarnation) for replica in range(6) for incarnation in range(9)]
    run = start_run(everstep, "replicas=6", "patience_s=1", broken_links=broken_links)
    run.failed(1, "summing the gradients keeps failing", "no memory for the transfer")


@pytest.mark.parametrize(
    ("workers", "is_function"), [mark_soak(0, False), (1, True), mark_soak(0, True), mark_soak(2, False)]
)
def test_a_two_second_dataset_outage_causes_no_restart(everstep, baseline, workers, is_function):
    run = start_run(everstep, "patience_s=1", outage_steps=[15], workers=workers, is_function=is_function)
    run.assert_same_as(baseline)
    assert not run.events("ejected") + run.events("stuck")
    assert "raised ConnectionError; retrying for 60 s" in (run.dir / "logs/replica-0/rank-0.log").read_text()


@pytest.mark.soak
@pytest.mark.parametrize(("kind", "seconds", "max_ejection_count"), [("error", 40, 0), ("stall", 10, 1)])
def test_a_long_data_fault_is_survived_with_default_settings(
    everstep, clean_run, kind, seconds, max_ejection_count
):
    options = {"steps": 20, "workers": 1}
    (everstep.directory / "pause").touch()
    run = everstep.train("spare_replicas=1", pause_after=12, **options)
    wait_until((everstep.directory / "paused").exists, "step 12")
    inject_data_fault(everstep, kind, seconds)
    (everstep.directory / "pause").unlink()
    run.assert_same_as(clean_run("ranks_per_replica=1", **options))
    steps = run.events("step")
    assert steps[-1]["time"] - steps[10]["time"] > seconds
    assert len(run.events("ejected")) <= max_ejection_count


def test_a_logging_call_that_raises_twice_does_not_end_the_run(everstep, baseline):
    run = start_run(everstep, log_error_steps=[10, 30])
    run.assert_same_as(baseline)
    assert [cause for _, cause in get_ejections(run)] == ["raised", "raised"]


@pytest.mark.parametrize(("spare_count", "stall_count"), [(0, 3), mark_soak(1, 6)])
def test_repeated_loader_stalls_cause_at_most_one_restart(everstep, baseline, spare_count, stall_count):
    stall_steps = list(range(5, STEP_COUNT, 6))[:stall_count]
    settings = ("patience_s=1", f"spare_replicas={spare_count}")
    run = start_run(everstep, *settings, stall_steps=stall_steps, stall_s=2.5)
    run.assert_same_as(baseline)
    assert len(list(everstep.directory.glob("stall-*"))) == stall_count
    assert len(run.events("ejected")) <= 1
