"""Reads of the run directory through the NFS client caches that `nfs_client.py` models."""

import errno
import os
from contextlib import contextmanager
from pathlib import Path

import pytest
from nfs_client import ClientCache

from everstep.checkpoint import memory
from everstep.checkpoint.format import Header
from everstep.checkpoint.reader import list_staged_snapshots
from everstep.checkpoint.storage import Storage
from everstep.goodput.events import EventFollower, append_event
from everstep.launch.controller import failover
from everstep.launch.health.monitor import Quarantine
from everstep.launch.run_state.job_spec import RunResult, read_run_result
from everstep.launch.run_state.run_dir import RunDir
from everstep.launch.run_state.summary import read_summary
from everstep.recovery.errors import InputError

LEASE = failover.ControllerLease(0, "a0", ("127.0.0.1", 1))


MANIFEST = memory.SlotManifest(Header(7, 1), 1, [b""])


@pytest.fixture
def run_dir(tmp_path):
    (tmp_path / "mount").mkdir()
    return RunDir(tmp_path / "mount/run")


@pytest.fixture
def on_client(tmp_path):
    """Code inside `with on_client():` runs on one NFS client. Code outside it runs on another host."""
    cache = ClientCache(tmp_path / "mount", tmp_path / "cache")

    @contextmanager
    def install_cache():
        with pytest.MonkeyPatch.context() as patch:
            cache.install(patch.setattr)
            yield

    return install_cache


def test_the_model_caches_a_missing_name_until_its_directory_is_opened(run_dir, on_client):
    with on_client():
        assert not run_dir.root.exists()
    run_dir.root.touch()
    with on_client():
        assert not run_dir.root.exists()
        with pytest.raises(FileNotFoundError):
            run_dir.root.read_bytes()
        assert list(run_dir.root.parent.iterdir()) == [run_dir.root] and run_dir.root.exists()


def publish_snapshot(run_dir):
    memory.prepare_slot(run_dir.internal_directory / "slot-0", 1, 1)
    memory.publish_slot(run_dir.internal_directory / "slot-0", MANIFEST)


def get_quarantine(run_dir):
    return Quarantine(run_dir.get_quarantine_file("a0"), 1)


@pytest.mark.parametrize("directory_exists", [False, True])
@pytest.mark.parametrize(
    ("create", "is_visible"),
    [
        pytest.param(RunResult("a", 0, "").write, read_run_result, id="result"),
        pytest.param(
            lambda run_dir: failover.step_down(run_dir, LEASE),
            lambda run_dir: failover.has_stepped_down(run_dir, LEASE),
            id="lease",
        ),
        pytest.param(lambda run_dir: run_dir.summary.write_text("{}"), read_summary, id="summary"),
        pytest.param(
            lambda run_dir: get_quarantine(run_dir).begin("failure", "Xid 79", {}),
            lambda run_dir: get_quarantine(run_dir).read().reason,
            id="quarantine",
        ),
        pytest.param(
            publish_snapshot,
            lambda run_dir: list_staged_snapshots([run_dir.internal_directory])[0],
            id="snapshot",
        ),
        pytest.param(
            lambda run_dir: (run_dir.checkpoints / "step").mkdir(parents=True),
            lambda run_dir: Storage(run_dir.checkpoints).list(),
            id="checkpoint",
        ),
    ],
)
def test_a_client_sees_a_name_that_it_has_cached_as_missing(
    run_dir, on_client, create, is_visible, directory_exists
):
    if directory_exists:
        run_dir.internal_directory.mkdir(parents=True)
    with on_client():
        assert not is_visible(run_dir)
    run_dir.internal_directory.mkdir(parents=True, exist_ok=True)
    create(run_dir)
    with on_client():
        assert is_visible(run_dir)


def test_a_client_reopens_a_slot_that_another_host_has_changed(run_dir, on_client):
    slot = run_dir.internal_directory / "slot-0"
    run_dir.internal_directory.mkdir(parents=True)
    with on_client():
        assert not slot.exists()
    slot.mkdir()
    with on_client():
        memory.publish_slot(slot, MANIFEST)
        memory.prepare_slot(slot, 1, 1)
        assert not (slot / "manifest.json").exists()
    memory.publish_slot(slot, MANIFEST)
    with on_client():
        memory.prepare_slot(slot, 1, 1)
    assert not memory.is_published(slot)


def test_a_client_sees_that_a_new_launch_has_removed_the_result(run_dir, on_client):
    with run_dir.claim():
        run_dir.result.write_text('{"launch":"a","exit_code":75,"message":"","stopped_by":"a signal"}')
        with on_client():
            assert not run_dir.is_in_use() and read_run_result(run_dir) == RunResult("a", 75, "", "a signal")
    with run_dir.claim(), on_client():
        assert run_dir.is_in_use()


def test_a_rejected_launch_keeps_a_run_dir_cached_as_missing(run_dir, on_client):
    with on_client():
        assert not run_dir.root.exists()
    run_dir.internal_directory.mkdir(parents=True)
    with on_client(), pytest.raises(InputError, match="refused"), run_dir.claim():
        raise InputError("refused")
    assert run_dir.internal_directory.is_dir()


def test_a_follower_from_the_end_ignores_the_cached_size_of_the_log(run_dir, on_client):
    run_dir.root.mkdir()
    append_event(run_dir.events, "launched")
    with on_client():
        assert run_dir.events.stat().st_size
    append_event(run_dir.events, "saved")
    with on_client():
        assert not list(EventFollower(run_dir.events, from_end=True).read())


@pytest.mark.parametrize("stale_read_count", [1, 100])
def test_a_read_of_a_stale_file_handle_is_retried_within_a_budget(run_dir, monkeypatch, stale_read_count):
    run_dir.internal_directory.mkdir(parents=True)
    RunResult("a", 0, "").write(run_dir)
    errors, read_bytes = (
        [OSError(errno.ESTALE, os.strerror(errno.ESTALE))] * stale_read_count,
        Path.read_bytes,
    )

    def read_or_fail(path):
        if errors:
            raise errors.pop()
        return read_bytes(path)

    monkeypatch.setattr(Path, "read_bytes", read_or_fail)
    if stale_read_count == 1:
        assert read_run_result(run_dir) == RunResult("a", 0, "")
    else:
        with pytest.raises(OSError, match=os.strerror(errno.ESTALE)):
            read_run_result(run_dir)
