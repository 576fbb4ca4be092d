"""The planner's simulation, compared with published figures and closed-form results."""

import json
from statistics import mean

import pytest
from fake_events import event, step
from hypothesis import given
from strategies import plan_arguments

from everstep.configs.loader import load_plan
from everstep.launch.commands.plan import simulate_plan
from everstep.launch.planner.model import build_model, compute_connect_s, compute_mean_wait_s
from everstep.launch.planner.simulation import compute_baseline_goodput, compute_goodput
from everstep.recovery.errors import InputError
from everstep.recovery.replica.plan import count_reassigned_per_replica, plan_step

KINDS = ("gpu", "host", "network", "software", "corruption", "rack", "job")


ZERO_COSTS = [
    f"costs.{name}_s=0"
    for name in ("detection", "silence", "rerun", "degraded", "restart", "rejoin", "restore", "snapshot")
]


def select_failure_kind(kind):
    return [f"failures.mix.{name}={int(name == kind)}" for name in KINDS]


def create_model(*overrides):
    return build_model(load_plan(overrides))


def simulate_goodput(*overrides, measure=compute_goodput):
    model, trials = simulate_plan(load_plan(overrides))
    return mean(measure(model, trial) for trial in trials)


def test_a_stall_of_ten_minutes_in_every_eighteen_leaves_44_percent():
    settings = ["gpus=32768", "failures.every_s=1080", "costs.stall_s=600"]
    assert simulate_goodput(*settings, measure=compute_baseline_goodput) == pytest.approx(0.444, abs=0.01)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ([*select_failure_kind("software"), "costs.rerun_s=50", "costs.rejoin_s=10"], 1 - 60 / 1000),
        ([*select_failure_kind("host"), "costs.silence_s=30", "costs.detection_s=999"], 1 - 30 / 1000),
        # With no reserve, a slice is missing for 100 s in 1000, and a step then takes 5/4 as long.
        ([*select_failure_kind("gpu"), "costs.restart_s=100", "spare_replicas=0"], 1 - 0.095 / 5),
        ([*select_failure_kind("gpu"), "costs.restart_s=100", "spare_replicas=3"], 1),
        # A spare computes the lane meanwhile, but a step takes 5/4 as long on the smaller grid.
        (
            [*select_failure_kind("gpu"), "costs.restart_s=100", "spare_replicas=3", "costs.degraded_s=2.5"],
            1 - 0.095 / 5,
        ),
        # A rack's spares can't replace it, so its slice is missing until the repair.
        pytest.param(
            [*select_failure_kind("rack"), "failures.repair_s=100", "spare_replicas=0"],
            1 - 0.095 / 5,
            marks=pytest.mark.soak,
        ),
        ([*select_failure_kind("job"), "costs.restart_s=80", "costs.restore_s=15"], 1 - (95 + 10 / 2) / 1000),
    ],
)
def test_each_failure_kind_has_the_expected_cost(settings, expected):
    assert simulate_goodput(
        "replicas=64", "failures.every_s=1000", "failures.repair_s=1", *ZERO_COSTS, *settings
    ) == pytest.approx(expected, abs=0.003)


def test_a_small_job_takes_snapshots_against_losing_all_replicas():
    small = ["platform=laptop", "replicas=3", "spare_replicas=1", "step_s=0.1", "micro_batches=2", "days=0.1"]
    costs = [*ZERO_COSTS, "costs.restart_s=0.4", "costs.snapshot_s=0.001", "costs.rerun_s=0.06"]
    assert (
        0.97 < simulate_goodput(*small, *select_failure_kind("software"), "failures.every_s=3", *costs) < 0.98
    )


def test_slow_repairs_and_long_distances_lower_goodput():
    slow = ["gpus=8192", "failures.repair_s=604800", "spare_replicas=1"]
    assert (
        simulate_goodput(*slow, "platform.hosts_per_rack=16", "platform.spare_hosts=0")
        < simulate_goodput(*slow) - 0.1
    )
    near, far = (create_model("gpus=640", "network.buildings=2", f"network.km={km}") for km in (1, 1000))
    assert far.exchange.duration_s - near.exchange.duration_s == pytest.approx(2 * 131 * 999 * 5e-6)
    assert far.costs["rerun_s"] > near.costs["rerun_s"] + 1


def test_the_target_job_detects_a_silent_host_in_under_two_seconds():
    assert create_model("replicas=512").costs["silence_s"] < 2


@pytest.mark.parametrize("duration_s", [-1, 0, 4, 10, 25])
def test_the_mean_wait_is_the_average_over_failure_times(duration_s):
    waits_s = [max(0, duration_s - (index + 0.5) / 100) for index in range(1000)]
    assert compute_mean_wait_s(duration_s, 10) == pytest.approx(mean(waits_s), abs=1e-4)


def test_survivors_wait_for_connections_only_if_they_have_nothing_to_compute(monkeypatch):
    settings = ("replicas=512", "step_s=80")  # a micro-batch takes 20 s
    model = create_model(*settings)
    assert 0 < compute_connect_s(model.job, model.exchange) < 20
    monkeypatch.setattr("everstep.launch.planner.model._NCCL_CONNECT_S", 0.0)
    assert create_model(*settings).costs["rerun_s"] == model.costs["rerun_s"]
    monkeypatch.setattr("everstep.launch.planner.model._NCCL_CONNECT_S", 100.0)
    slow = create_model(*settings)
    assert slow.costs["rerun_s"] > model.costs["rerun_s"] + 40
    assert slow.costs["rejoin_s"] == model.costs["rejoin_s"]


@given(plan_arguments())
def test_the_planner_counts_reassigned_micro_batches_as_plan_step(quorum_layout):
    plan, available_ranks = plan_step(*quorum_layout), quorum_layout[3]
    reassigned_counts = [sum(map(len, plan.get_reassigned(replica_rank))) for replica_rank in available_ranks]
    assert max(reassigned_counts) == count_reassigned_per_replica(
        sum(reassigned_counts), len(available_ranks)
    )


def test_costs_come_from_a_runs_log_unless_they_are_stated(tmp_path):
    events = [
        event(0, "launched"),
        step(10, 1),
        step(12, 2),
        event(17, "ejected"),
        step(18, 3),
        event(18, "placed"),
    ]
    events += [step(20.5, 4), event(20.5, "rejoined", away_s=3.5)]
    (tmp_path / "events.jsonl").write_text("".join(json.dumps(entry) + "\n" for entry in events))
    model, _ = simulate_plan(
        load_plan(["platform=laptop", "replicas=3", f"from_run={tmp_path}", "costs.rerun_s=7"])
    )
    assert model.step_s == 2 and (model.sources["rerun_s"], model.sources["restore_s"]) == (
        "stated",
        "assumed",
    )
    assert model.costs.items() >= {"detection_s": 3, "rerun_s": 7, "rejoin_s": 0.5, "restart_s": 2.5}.items()


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("", "gpus="),
        ("gpus=1000", "nearest is 1024"),
        ("gpus=64 failures.repair=1", "Did you mean failures.repair_s"),
        ("gpus=64 days=soon", "days"),
        ("gpus=64 failures.every_s=0.01", "fewer days"),
        ("gpus=64 from_run=nowhere", "not a run directory"),
        ("gpus=64 platform=gb900", "gb200"),
        ("gpus=128 network.gbps=1", "over step_s=10"),
        ("gpus=64 days", "name=value"),
        ("replicas=4000000", "at most"),
    ],
)
def test_an_invalid_plan_setting_is_named(overrides, expected):
    with pytest.raises(InputError, match=expected):
        simulate_plan(load_plan(overrides.split()))
