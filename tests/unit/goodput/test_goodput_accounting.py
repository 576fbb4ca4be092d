"""Goodput accounting and the report, on synthetic event logs."""

import json

import pytest
from fake_events import FIELDS, event, step
from hypothesis import given
from hypothesis import strategies as st

from everstep.goodput.accounting import GoodputTracker
from everstep.goodput.report import MAX_INCIDENT_COUNT, read_run, render_html


def create_tracker(*events):
    """Return a tracker that has processed a start-up of 10 s, two steps of 1 s, and then `events`."""
    tracker = GoodputTracker()
    for entry in (event(0, "launched"), step(10, 1), step(11, 2), step(12, 3), *events):
        tracker.add(entry)
    return tracker


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ([event(12.5, "ejected"), step(13.5, 4)], {"useful": 3, "rerun": 0.5}),
        ([event(17, "ejected"), step(18, 4)], {"useful": 3, "detection": 4, "rerun": 1}),
        ([event(13.2, "ejected"), step(13, 4), step(14.5, 5)], {"useful": 4, "rerun": 0.5}),
        (
            [
                *[
                    event(12.5, "ejected"),
                    step(14, 4, working=1),
                    event(14.1, "placed"),
                    step(16, 5, working=1),
                ],
                *[step(18.5, 6), event(18.6, "rejoined"), step(19.5, 7)],
            ],
            {"useful": 6, "rerun": 1, "short-handed": 2, "rejoin": 0.5},
        ),
        (
            [event(12.1, "drained"), event(12.2, "placed"), step(13.25, 4), step(14, 5), step(15.5, 6)],
            {"useful": 5, "rejoin": 0.5},
        ),
        (
            [step(13, 4, once_s=5), event(18.5, "snapshot"), step(19.25, 5)],
            {"useful": 4, "evaluation": 5, "checkpoint stall": 0.25},
        ),
        (
            [
                event(12.5, "ejected"),
                event(12.5, "restarting"),
                event(16, "restored"),
                step(18, 3),
                step(19, 4),
            ],
            {"useful": 3, "restore": 4.5, "redone steps": 1.5},
        ),
        ([event(12, "paused"), event(42, "unpaused"), step(42, 4)], {"useful": 3, "down": 29}),
        (
            [event(12, "finished"), event(14, "saved"), event(17, "ended")],
            {"useful": 2, "checkpoint stall": 2, "evaluation": 3},
        ),
        (
            [event(100, "launched"), event(104, "restored"), step(107, 3), step(108, 4)],
            {"useful": 3, "down": 88, "restore": 2, "start-up": 15},
        ),
    ],
    ids=[
        "kill",
        "hang",
        "kill in the update",
        "no spare",
        "noise",
        "side work",
        "restore",
        "pause",
        "end",
        "cut off",
    ],
)
def test_time_is_attributed_to_the_expected_classes(events, expected):
    seconds = {
        name: duration_s
        for name, duration_s in create_tracker(*events).seconds.items()
        if abs(duration_s) > 1e-9
    }
    assert seconds == pytest.approx({"start-up": 10} | expected)


def test_gpu_goodput_counts_spares_but_not_time_between_launches():
    tracker = create_tracker(
        *[
            event(12.1, "drained"),
            step(13, 4),
            event(13.5, "ejected"),
            event(13.6, "ejected", replica=0),
            step(15, 5),
        ],
        *[event(15, "ended", exit_code=75), event(95, "launched"), step(100, 6)],
    )
    assert (tracker.goodput, tracker.gpu_goodput) == pytest.approx((4 / 100, 2 * 4 / (4 * 20)))
    assert [incident.causes for incident in tracker.incidents] == [["drain"], ["died", "died"], ["stop"]]
    assert (tracker.interruption_count, tracker.lost_to_faults_s) == (1, 1)
    assert tracker.incidents[2].seconds == {"down": 80, "start-up": 5}


def test_a_launch_that_finds_the_run_finished_changes_nothing():
    done = [event(12, "finished"), event(13, "ended")]
    relaunch = [event(500, "launched"), event(505, "restored"), event(506, "finished"), event(507, "ended")]
    assert create_tracker(*done, *relaunch).seconds == create_tracker(*done).seconds


def test_a_replica_lost_before_a_baseline_step_still_costs_time():
    tracker = GoodputTracker()
    for entry in (
        event(0, "launched"),
        step(1, 1),
        event(1.5, "ejected"),
        *(step(2 * n, n, working=1) for n in range(2, 9)),
    ):
        tracker.add(entry)
    assert (tracker.seconds["useful"], tracker.seconds["short-handed"]) == (6, 6)


def test_a_log_without_an_end_event_means_killed_or_stuck():
    killed, stuck = create_tracker(), create_tracker()
    killed.close()
    stuck.close(running_at=1020)
    assert (killed.interruption_count, stuck.interruption_count, stuck.seconds["detection"]) == (1, 0, 7)


@given(
    st.lists(
        st.tuples(st.floats(-1, 20), st.sampled_from([*FIELDS, *["step"] * 9]), st.integers(1, 3)),
        max_size=60,
    )
)
def test_any_events_in_any_order_add_up_to_the_wall_time(samples):
    events, time = [], 12.0
    for number, (gap, kind, working) in enumerate(samples):
        time += gap
        events.append(event(time, kind, step=number // working, working=working, once_s=working - 1))
    tracker = create_tracker(*events)
    tracker.close()
    assert (
        sum(tracker.seconds.values()) == pytest.approx(tracker.wall_s)
        and min(tracker.seconds.values()) > -1e-9
    )


def test_the_report_stays_small_with_thousands_of_incidents(tmp_path):
    events = [event(0, "launched")]
    for number in range(1, 6001):
        faults = [
            event(number - 0.5, kind, replica=number % 500)
            for kind in ("ejected", "placed", "rejoined", "saved")
        ]
        events += [*faults, step(number, number, loss=None if number == 7 else 1 / number)]
    (tmp_path / "log").write_text(
        "".join(json.dumps(entry) + "\n" for entry in events).replace("\n", '\n{"time":\n', 1)
    )
    page = render_html("big", *read_run(tmp_path / "log"))
    assert len(page) < 2e6 and f"{6001 - MAX_INCIDENT_COUNT} more" in page
