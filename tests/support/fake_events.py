"""Builders of the events that an event log holds."""

FIELDS = {
    "launched": {"gpus": 4, "working_gpus": 2},
    "ejected": {"replica": 1, "cause": "died", "summary": "it died"},
    "placed": {"replica": 1},
    "drained": {"replica": 1},
    "rejoined": {"replica": 1, "away_s": 1.0},
    "snapshot": {"blocked_s": 0.25},
    "restored": {"seconds": 2.0},
    "step": {"working": 2, "spares": 0, "loss": 1.0, "metrics": {}},
    "ended": {"exit_code": 0, "message": ""},
    **{kind: {} for kind in ("started", "saved", "paused", "unpaused", "restarting", "stuck", "finished")},
}


def event(time, kind, **fields):
    return {"time": 1000.0 + time, "kind": kind, **FIELDS[kind], **fields}


def step(time, number, **fields):
    return event(time, "step", step=number, **fields)
