"""SIGKILL real processes at each point of a step, and compare with a run that had no fault."""

import os
import random
import signal
import time

import pytest
from harness import SHARDED, kills, mark_soak, parametrize_layouts, wait_until

PHASES = ("forward", "backward", "exchange", "vote", "update")


@pytest.fixture
def assert_recovers(everstep, clean_run, ranks, options):
    def check(faults, *, spares, min_replicas_after=None, **script_options):
        layout = f"ranks_per_replica={ranks}"
        clean = clean_run(layout, **options, **script_options)
        killed = everstep.train(
            layout,
            f"spare_replicas={spares}",
            kills(*faults),
            min_replicas_after=min_replicas_after,
            **options,
            **script_options,
        )
        killed.assert_same_as(clean)
        killed.assert_fired(faults)
        return killed

    return check


@pytest.mark.parametrize(
    ("ranks", "options", "phases"),
    [
        pytest.param(1, {}, ["exchange", "vote", "exchange"], id="unsharded"),
        *(mark_soak(1, {}, [phase] * 3, id=f"unsharded-{phase}") for phase in PHASES),
        # Replica 1 loses its second rank, and the others their first, which votes.
        mark_soak(2, SHARDED, ["forward", "vote", "exchange"], id="fsdp2-a"),
        pytest.param(2, SHARDED, ["vote", "update", "backward"], id="fsdp2-b"),
        mark_soak(2, SHARDED, ["update", "exchange", "vote"], id="fsdp2-c"),
    ],
)
def test_each_replica_is_killed_and_rejoins(assert_recovers, ranks, phases):
    faults = [(replica, 2 + 4 * replica, phase, replica % ranks) for replica, phase in enumerate(phases)]
    run = assert_recovers(faults, spares=0, min_replicas_after={3: 3, 7: 3, 11: 3})
    assert [event["replica"] for event in run.events("rejoined")] == [0, 1, 2]
    assert run.events("step")[-1]["working"] == 3


@parametrize_layouts(fsdp2_in_soak=True)
def test_a_spare_takes_the_lane_and_the_killed_replica_becomes_a_spare(assert_recovers, ranks):
    run = assert_recovers([(1, 4, "backward", ranks - 1)], spares=1, min_replicas_after={6: 4}, steps=9)
    assert [(event["replica"], event["lane"], event["step"]) for event in run.events("took_over")] == [
        (3, 1, 4)
    ]
    assert [(event["replica"], event["lane"]) for event in run.events("rejoined")] == [(1, None)]
    assert all(event["working"] == 3 for event in run.events("step"))


@parametrize_layouts(fsdp2_in_soak=True)
@pytest.mark.parametrize(
    "phases", [mark_soak(("forward", "backward")), mark_soak(("exchange", "exchange")), ("vote", "update")]
)
def test_two_replicas_are_killed_in_one_step(assert_recovers, ranks, phases):
    run = assert_recovers(
        [(0, 5, phases[0]), (2, 5, phases[1], ranks - 1)], spares=1, min_replicas_after={7: 4}, steps=9
    )
    assert len(run.events("rejoined")) == 2


@parametrize_layouts(fsdp2_in_soak=True)
def test_the_spare_is_killed(assert_recovers, ranks):
    faults = [(3, 2, "exchange"), (3, 6, "vote", ranks - 1), (3, 10, "update")]
    assert_recovers(faults, spares=1, min_replicas_after={3: 4, 7: 4})


@parametrize_layouts(fsdp2_in_soak=True)
def test_the_spare_is_killed_while_it_recomputes_a_lost_lane(assert_recovers, ranks):
    assert_recovers(
        [(0, 4, "backward"), (3, 4, "forward", ranks - 1)], spares=1, min_replicas_after={6: 4}, steps=9
    )


@pytest.mark.soak
@parametrize_layouts(fsdp2_in_soak=True)
def test_all_replicas_but_one_are_killed(assert_recovers):
    assert_recovers([(0, 3, "forward"), (1, 3, "exchange")], spares=0, min_replicas_after={6: 3}, steps=9)


@parametrize_layouts(fsdp2_in_soak=True)
def test_a_replica_is_killed_while_it_receives_state(assert_recovers, ranks):
    run = assert_recovers(
        [(1, 2, "forward"), (1, 2, "receive_state", ranks - 1)],
        spares=0,
        min_replicas_after={3: 3, 6: 3},
        steps=9,
    )
    assert [event["incarnation"] for event in run.events("rejoined")] == [2]


@parametrize_layouts(fsdp2_in_soak=True)
@pytest.mark.parametrize("source", [0, mark_soak(2)])
def test_a_replica_is_killed_while_it_sends_state(assert_recovers, ranks, source):
    # `padding_size` pads the state to several chunks, so the recovering replica needs both sources.
    faults = [(1, 2, "forward"), (source, 3, "send_state", ranks - 1)]
    run = assert_recovers(faults, spares=0, min_replicas_after={3: 3, 6: 3}, steps=9, padding_size=1_500_000)
    assert sorted((event["replica"], event["incarnation"]) for event in run.events("rejoined")) == sorted(
        [(1, 1), (source, 1)]
    )


@parametrize_layouts(fsdp2_in_soak=True)
def test_replicas_are_killed_in_the_first_and_last_steps(assert_recovers):
    assert_recovers([(0, 1, "backward"), (1, 9, "update")], spares=0, min_replicas_after={3: 3}, steps=9)


@pytest.mark.soak
@parametrize_layouts(fsdp2_in_soak=True)
def test_replicas_are_killed_externally_at_random_times(everstep, clean_run, ranks, options):
    layout, options = f"ranks_per_replica={ranks}", {**options, "steps": 24}
    clean = clean_run(layout, **options)
    (everstep.directory / "pause").touch()
    run = everstep.train(
        layout, "spare_replicas=1", "max_restarts=50", delay_s=0.02, pause_after=22, **options
    )
    rng, killed_replicas, killed_pids = random.Random(ranks), [], set()
    run.wait_for_step(1)
    while len(run.events("step")) < 18:
        time.sleep(rng.uniform(0, 0.5))
        # Replica 2 is spared, so that the state survives. The others die in any phase.
        alive = [
            event
            for event in run.events("spawned")
            if event["replica"] != 2 and event["torchrun_pid"] not in killed_pids
        ]
        if alive:
            target = rng.choice(alive)
            os.kill(target[rng.choice(["pid", "pid", "torchrun_pid"])], signal.SIGKILL)
            killed_replicas.append(target["replica"])
            killed_pids.add(target["torchrun_pid"])
            wait_until(lambda: len(run.events("ejected")) >= len(killed_replicas), "the ejection")
    (everstep.directory / "pause").unlink()
    run.assert_same_as(clean)
    run.assert_only_targets_restarted(killed_replicas)
    assert len(killed_replicas) >= 2


def test_the_result_depends_on_the_lane_count_not_the_replica_count(everstep, clean_run):
    clean = clean_run("ranks_per_replica=1")
    for replica_count in (1, 2, 5):
        everstep.train(f"replicas={replica_count}", "lanes=3").assert_same_as(clean)
    assert everstep.train("replicas=2").succeeded().summary["digest"] != clean.summary["digest"]


def test_with_checkpoints_off_losing_every_replica_fails(everstep):
    run = everstep.train(
        "checkpoint.enabled=false", kills(*((replica, 3, "forward") for replica in range(3)))
    )
    run.failed(1, "no replica is left")
    assert [event["step"] for event in run.events("step")] in ([1], [1, 2])
