"""The test harness accepts exactly the event kinds that the schema defines and the docs list."""

import json
import re
from typing import get_args

import pytest
from cluster import Cluster
from harness import EVENT_KINDS, ROOT
from msgspec import msgpack

from everstep.goodput import event_types
from everstep.goodput.events import log_event
from everstep.recovery.controller.actions import LogEvent


def test_the_known_kinds_equal_those_of_the_schema():
    assert {event_type.__struct_config__.tag for event_type in get_args(event_types.AnyEvent)} == EVENT_KINDS


@pytest.mark.parametrize(
    ("event", "expected"),
    [
        (
            event_types.ServiceRestarted("writer", pid=7),
            '"kind":"service_restarted","service":"writer","pid":7',
        ),
        (event_types.Draining(None, "a"), '"kind":"draining","replica":null,"host":"a"'),
        # `status` searches the log for this prefix.
        (
            event_types.GaveUp(1, 2, 3, 4),
            '"kind":"gave_up","replica":1,"incarnation":2,"step":3,"restarts":4',
        ),
    ],
)
def test_a_journaled_event_keeps_its_field_order(tmp_path, event, expected):
    action = msgpack.decode(msgpack.encode(LogEvent(event, 1.5)), type=LogEvent)
    log_event(tmp_path / "log", action.event, action.time)
    assert (tmp_path / "log").read_text() == '{"time":1.5,' + expected + "}\n"


def test_a_step_event_has_the_time_of_its_commit(tmp_path):
    log_event(tmp_path / "log", event_types.Step(1, 9, 2, 0.5, 1.0, 8, None, {}, None, 0.0, 2, 1, 0), 1.5)
    assert json.loads((tmp_path / "log").read_text())["time"] == 0.5


def test_the_known_kinds_equal_those_that_the_docs_list():
    page = (ROOT / "docs/run-folder.md").read_text()
    table = page.partition("| `kind` |")[2].partition("\n\n")[0]
    first_cells = re.findall(r"^\| (`.*?`) \|", table, re.MULTILINE)
    assert set(re.findall(r"`(\w+)`", " ".join(first_cells))) == EVENT_KINDS


def test_the_harness_rejects_an_unknown_kind(everstep):
    cluster = Cluster(everstep, None)
    run = cluster.agents["a1"] = everstep.command("--version").succeeded()
    assert run.events("ejected") == cluster.events("ejected") == []
    for function in (run.events, run.wait_for_event, cluster.events, cluster.wait_for_event):
        with pytest.raises(ValueError, match="unknown event kind 'evicted'"):
            function("evicted")
