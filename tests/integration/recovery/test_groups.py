"""Jobs with several lane groups, whose process groups outlast the kills of other groups' replicas."""

import json

import pytest
import torch
from harness import SHARDED, Fault, kills, mark_soak
from scripts.reference import assert_state_close

PHASES = ("forward", "backward", "exchange", "vote", "update")
# The padding makes a gradient large enough for three columns.
LARGE_GRADIENT = {"global_batch": 36, "padding_size": 900_000, "steps": 9}
GRID = ("replicas=9", "patience_s=15")


def read_connections(directory, step):
    """Return the two replicas of each TCP connection between ranks after `step`, by its pair of ports."""
    owners = {
        tuple(ports): int(path.name.rpartition("-")[2])
        for path in directory.glob(f"connections-{step}-*")
        for ports in json.loads(path.read_text())
    }
    return {
        ports: {replica, owners[ports[::-1]]}
        for ports, replica in owners.items()
        if ports < ports[::-1] and owners.get(ports[::-1], replica) != replica
    }


def test_36_replicas_have_few_peers_and_keep_most_connections_through_a_kill(everstep):
    case = "group_cases.record_connections"
    settings = ("replicas=36", "spare_replicas=1", "patience_s=60", "checkpoint.enabled=false")
    run = everstep.start_case(
        case, *settings, faults=[Fault(3, 14, "exchange")], replica_count=37
    ).succeeded()
    assert run.events("started")[0]["lane_groups"] == [6] * 6
    assert [event["replica"] for event in run.events("ejected") + run.events("rejoined")] == [14, 14]

    by_step = {step: read_connections(everstep.directory, step) for step in range(2, 8)}
    for step, connections in by_step.items():
        for replica in set(range(37)) - {14}:
            peers = {other for pair in connections.values() if replica in pair for other in pair} - {replica}
            assert 4 <= len(peers) <= 20, (step, replica, peers)
    assert any(14 in pair for pair in by_step[7].values())
    between_survivors = {ports for ports, pair in by_step[2].items() if 14 not in pair}
    # The row and the column of the killed replica each had 10 connections between survivors.
    assert len(between_survivors - by_step[7].keys()) == 20 < len(between_survivors) / 2

    clean = everstep.start_case(case, "replicas=1", "lanes=36").succeeded()
    assert run.summary["digest"] == clean.summary["digest"]
    everstep.run_case_alone(case, is_reference=True)
    assert_state_close(*(torch.load(everstep.directory / name) for name in ("final-37.pt", "reference.pt")))


@pytest.mark.parametrize(
    "phases",
    [pytest.param(PHASES, id="each"), *(mark_soak([phase] * 5, id=phase) for phase in PHASES)],
)
def test_kills_at_every_phase_with_several_groups(everstep, clean_run, phases):
    faults = [(2 * index, 2 + index, phase) for index, phase in enumerate(phases)]
    run = everstep.train(
        *GRID, "spare_replicas=1", kills(*faults), min_replicas_after={7: 10}, **LARGE_GRADIENT
    )
    run.assert_same_as(clean_run("replicas=1", "lanes=9", **LARGE_GRADIENT))
    run.assert_fired(faults)
    assert run.events("started")[0]["lane_groups"] == [3, 3, 3]
    assert len(run.events("rejoined")) == 5


@pytest.mark.parametrize(
    ("phase", "settings"),
    [
        ("exchange", ()),
        *(mark_soak(phase, ()) for phase in PHASES if phase != "exchange"),
        mark_soak("exchange", ("wire_dtype=bfloat16",)),
    ],
)
def test_a_whole_group_is_killed_and_rejoins(everstep, clean_run, phase, settings):
    faults = [(replica, 3, phase) for replica in (3, 4, 5)]
    run = everstep.train(*GRID, *settings, kills(*faults), min_replicas_after={5: 9}, **LARGE_GRADIENT)
    run.assert_same_as(clean_run("replicas=1", "lanes=9", *settings, **LARGE_GRADIENT))
    run.assert_fired(faults)
    assert sorted(event["replica"] for event in run.events("rejoined")) == [3, 4, 5]
    assert run.events("step")[-1]["working"] == 9


@pytest.mark.soak
@pytest.mark.parametrize(("replica", "phase"), [(3, "send_state"), (4, "receive_state")])
def test_a_kill_during_a_state_transfer_with_several_groups(everstep, clean_run, replica, phase):
    faults = [(4, 2, "forward"), (replica, 3, phase)]
    run = everstep.train(*GRID, kills(*faults), min_replicas_after={3: 9, 6: 9}, **LARGE_GRADIENT)
    run.assert_same_as(clean_run("replicas=1", "lanes=9", **LARGE_GRADIENT))
    run.assert_fired(faults)


@pytest.mark.soak
def test_sharded_replicas_in_several_groups(everstep, clean_run):
    layout = ("ranks_per_replica=2", "lane_groups=[2,2]", "patience_s=15")
    faults = [(1, 3, "exchange", 1), (2, 7, "backward", 0)]
    run = everstep.train(*layout, "replicas=4", kills(*faults), min_replicas_after={4: 4, 8: 4}, **SHARDED)
    run.assert_same_as(clean_run(*layout, "replicas=1", **SHARDED))
    run.assert_fired(faults)


def test_a_stored_run_keeps_its_single_group_of_more_than_eight_lanes(everstep, clean_run):
    run = everstep.train("replicas=1", "lane_groups=[12]", stop_after=3, steps=6)
    run.wait_for_step(2)
    everstep.command("stop", run.dir).succeeded()
    resumed = everstep.train("replicas=2", run_dir=run.stopped().dir.name, steps=6)
    resumed.assert_same_digest_as(clean_run("replicas=1", "lane_groups=[12]", steps=6))
    assert resumed.summary["digest"] != clean_run("replicas=1", "lanes=12", steps=6).summary["digest"]
    assert [event["lane_groups"] for event in resumed.events("started")] == [[12], [12]]


def test_survivors_compute_the_lost_lane_while_their_group_reconnects(everstep):
    case = "group_cases.repair_after_reassigned_work"
    run = everstep.start_case(case, "replicas=3", "max_restarts=0", faults=[Fault(3, 1)]).succeeded()
    assert (everstep.directory / "delayed").exists()
    assert len(run.events("ejected")) == 1 and not run.events("stuck")


def test_survivors_train_while_a_joiner_connects(everstep):
    run = everstep.start_case(
        "group_cases.connect_joiner_late", "replicas=3", faults=[Fault(2, 1)]
    ).succeeded()
    assert (everstep.directory / "delayed").exists()
    assert [(event["replica"], event["step"]) for event in run.events("rejoined")] == [(1, 8)]
    assert len(run.events("ejected")) == 1 and not run.events("stuck")
