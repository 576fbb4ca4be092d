"""Every key of the controller's store. The keys last for one launch, so they are not a stored format."""

import re
from collections.abc import Iterable

REPORTS_KEY = "reports"  # the queue of signed reports to the controller
QUORUM_KEY = "current-quorum"
SNAPSHOT_REQUEST_KEY = "snapshot-request"
TERM_KEY = "term"  # the number of controller restarts
POWER_KEY = "power"  # the power limit of a working GPU, in watts

_QUORUM_SCOPED_KEY = re.compile(r"(quorum|commit|rendezvous)/(\d+)")
_RETAINED_QUORUM_COUNT = 20  # a replica that is still starting may be about to wait for one of these


def get_quorum_key(quorum_id: int) -> str:
    """Return the key that wakes the replicas that wait for `quorum_id`. `QUORUM_KEY` holds the quorum."""
    return f"quorum/{quorum_id}"


def get_rendezvous_key(quorum_id: int) -> str:
    return f"rendezvous/{quorum_id}"


def get_commit_key(quorum_id: int, step: int, *, is_recheck: bool = False) -> str:
    suffix = "/recheck" if is_recheck else ""
    return f"commit/{quorum_id}/{step}{suffix}"


def get_votes_key(decision_key: str) -> str:
    """Return the key to which replicas append their input to a rendezvous or a commit decision."""
    return f"{decision_key}/votes"


def get_vote_count_key(decision_key: str) -> str:
    return f"{decision_key}/count"


def get_once_key(generation: int, call_site: str, call_count: int) -> str:
    """Return the key of the result of a `job.once` call."""
    return f"once/{generation}/{call_site}/{call_count}"


def get_once_claim_key(once_key: str) -> str:
    """Return the key that names the replica that runs a `job.once` call."""
    return f"{once_key}/runner"


def get_first_step_key(generation: int) -> str:
    return f"first-step/{generation}"


def get_placement_key(host: str) -> str:
    return f"placement/{host}"


def get_write_key(writer_pid: int, request_number: int) -> str:
    return f"write/{writer_pid}/{request_number}"


def get_fired_key(fault_id: str) -> str:
    return f"fired/{fault_id}"


def select_stale_keys(keys: Iterable[str], quorum_id: int) -> list[str]:
    """Return the keys that nobody reads once all replicas have committed a step in `quorum_id`."""
    stale_keys = []
    for key in keys:
        if match := _QUORUM_SCOPED_KEY.match(key):
            retained_count = _RETAINED_QUORUM_COUNT if match[1] == "quorum" else 0
            if int(match[2]) < quorum_id - retained_count:
                stale_keys.append(key)
    return stale_keys
