"""Values that were written to the controller's store without the run's secret are never acted on."""

import os
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import store_faults
import torch
from harness import SCRIPTS, Launcher, forked, mark_soak, wait_until

from everstep.checkpoint.serialization import pack
from everstep.recovery import store_keys
from everstep.recovery.replica.process_groups import GroupConnectionInfo, load_provider
from everstep.recovery.store_server import LOOPBACK, create_listener, serve_store

HELD_STEP = 3
SETTINGS = (f"script={SCRIPTS / 'once_scaled_loss.py'}", "replicas=2")


def connect_with_different_secrets():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = serve_store(create_listener(), 60)

    def connect(rank):
        group = load_provider(None)(torch.device("cpu"), timedelta(seconds=2))
        with pytest.raises(RuntimeError, match="not signed for that key"):
            group.connect(GroupConnectionInfo(LOOPBACK, store.port, "link", rank, 2, bytes([rank + 1])))

    with ThreadPoolExecutor() as pool:
        list(pool.map(connect, range(2)))


def test_gloo_rejects_an_address_signed_with_another_secret():
    assert forked(connect_with_different_secrets) == 0


@pytest.fixture(scope="module")
def expected_digest(tmp_path_factory):
    launcher = Launcher(tmp_path_factory.mktemp("clean"))
    try:
        return launcher.start(*SETTINGS).succeeded().summary["digest"]
    finally:
        launcher.kill_all()


def run_with_store_fault(everstep, inject):
    (pause_marker := everstep.directory / "pause").touch()
    run = everstep.start(*SETTINGS)
    wait_until(
        lambda: len(list(everstep.directory.glob("holding.*"))) == 2, f"both replicas in step {HELD_STEP}"
    )
    inject(store_faults.connect_to_store(run.dir), HELD_STEP)
    pause_marker.unlink()
    return run.succeeded()


def get_once_key(store, step):
    (key,) = [key for key in store.list_keys() if key.startswith("once/0/1/") and "runner" not in key]
    return key.replace("once/0/1/", f"once/0/{step}/")


def copy_once_result(store, step):
    store.set(get_once_key(store, step), store.get(get_once_key(store, 1)))


def write_unsigned_once_result(store, step):
    store.set(get_once_key(store, step), pack({"result": 7.0, "metrics": {}}))


def write_unsigned_once_claim(store, step):
    store.set(f"{get_once_key(store, step)}/runner", b"\xc1")


@pytest.mark.parametrize(
    "inject",
    [
        copy_once_result,
        mark_soak(write_unsigned_once_result),
        mark_soak(write_unsigned_once_claim),
        mark_soak(store_faults.write_unsigned_decision),
        mark_soak(store_faults.replay_vote),
    ],
)
def test_a_replica_that_reads_an_invalid_value_is_restarted(everstep, expected_digest, inject):
    run = run_with_store_fault(everstep, inject)
    assert run.summary["digest"] == expected_digest
    assert "is not signed for that key" in run.events("ejected")[0]["summary"]


def test_invalid_controller_values_and_vote_counts_are_ignored(everstep, expected_digest):
    def inject(store, step):
        store_faults.increment_vote_count(store, step)
        store_faults.write_unsigned_controller_values(store)
        for key in (store_keys.QUORUM_KEY, store_keys.get_placement_key("host-0")):
            wait_until(lambda key=key: has_warning(key), f"the warning about {key}")

    def has_warning(key):
        logs = (everstep.directory / "run0" / "logs").rglob("*.log")
        return any(f"the value of {key!r}" in log.read_text() for log in logs)

    run = run_with_store_fault(everstep, inject)
    assert run.summary["digest"] == expected_digest
    assert not run.events("ejected") + run.events("service_restarted")
