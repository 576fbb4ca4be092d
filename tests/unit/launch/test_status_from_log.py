"""The status of a job that is no longer running, which comes from its event log."""

from everstep.goodput.events import append_event
from everstep.launch.commands.status import read_status
from everstep.launch.run_state.run_dir import RunDir


def test_status_of_a_killed_job_uses_the_last_complete_events(tmp_path):
    log = tmp_path / "events.jsonl"
    append_event(log, "launched")
    append_event(log, "restored", step=4, tier="storage", location="elsewhere")
    append_event(log, "step", step=6, loss=0.5, metrics={"kind": 1.0})
    append_event(log, "restored", step=5, tier="memory", location="slot-0")
    with log.open("a") as file:
        file.write('{"time":1,"kind":"step","st{"time":2,"kind":"stuck"}\n{"time":3,"kind":"saved"')
    status = read_status(RunDir(tmp_path))
    assert (status.state, status.step, status.loss, status.checkpoint) == ("killed", 5, 0.5, "elsewhere")
