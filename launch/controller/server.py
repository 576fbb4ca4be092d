"""The controller process. It serves the store, passes reports to the coordinator and executes its actions."""

import os
import resource
import signal
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil
from msgspec import msgpack, structs
from torch.distributed import TCPStore

from everstep.checkpoint import memory
from everstep.goodput import event_types
from everstep.launch.controller.event_writer import EventWriter
from everstep.launch.controller.failover import ControllerLease, exit_if_fenced, renew_lease
from everstep.launch.controller.journal import Journal, JournalEntry, read_journal
from everstep.launch.run_state import requests
from everstep.launch.run_state.run_dir import RunDir
from everstep.launch.run_state.write_retries import WriteErrors
from everstep.recovery import store_keys
from everstep.recovery.controller.actions import (
    Action,
    DeleteKeys,
    DeleteStaleKeys,
    DurableAction,
    EndRun,
    KillProcess,
    LogEvent,
    PublishSnapshot,
    Reply,
    SetKey,
)
from everstep.recovery.controller.coordinator import Coordinator
from everstep.recovery.protocol import (
    Envelope,
    Placement,
    Quorum,
    Restarted,
    SnapshotRequest,
    Tick,
    WriteRequest,
)
from everstep.recovery.signed_store import SignedStore, Signer
from everstep.recovery.signing import verify_message
from everstep.recovery.store_server import serve_store

_TICK = b"tick"
_TICK_INTERVAL_S = 0.1
# The coordinator's clock advances by at most this per message, so that a stalled controller ejects nobody.
_MAX_CLOCK_STEP_S = 0.25
_JOURNAL_INTERVAL_S = 0.5  # when there are no actions
_MAX_BATCH_S = 0.05  # for the reports that share one journal write


def run_controller(
    listener: socket.socket,
    initial_state: Coordinator,
    run_dir: RunDir,
    lease: ControllerLease,
    errors: WriteErrors | None = None,
) -> None:
    """Run until terminated or fenced. The state is the journal's if there is one, or else `initial_state`."""
    max_file_count = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError):  # every host and replica has connections
        resource.setrlimit(resource.RLIMIT_NOFILE, (max_file_count, max_file_count))
    exit_if_fenced(run_dir, lease)
    last_entry = read_journal(run_dir)
    controller = Controller(
        serve_store(listener, 60),
        last_entry or JournalEntry(0, lease, initial_state, [], 0),
        run_dir,
        lease,
        errors or WriteErrors(),
    )
    controller.run(is_restart=last_entry is not None)


class Controller:
    def __init__(
        self, store: Any, entry: JournalEntry, run_dir: RunDir, lease: ControllerLease, errors: WriteErrors
    ) -> None:
        self._store = store
        self._entry = entry
        self._run_dir = run_dir
        self._lease = lease
        self._coordinator = entry.coordinator
        self._fails_over = entry.coordinator.membership.config.can_fail_over
        self._journal = Journal(run_dir, lease, use_fsync=self._fails_over)
        self._journaled_at = -_JOURNAL_INTERVAL_S
        self._write_errors = errors
        events = [action for action in entry.actions if isinstance(action, LogEvent)]
        self._events = EventWriter(run_dir.events, errors, entry.log_size, events)
        self._secret = run_dir.secret.read_bytes()
        # The controllers of one lease run on one host, so their monotonic clocks are comparable.
        signer = Signer(self._secret, get_version=lambda: (lease.number, time.monotonic_ns()))
        self._signed_store = SignedStore(store, signer)

    def run(self, *, is_restart: bool) -> None:
        coordinator = self._coordinator
        previous_lease = self._entry.lease
        actions: list[Action] = []
        if is_restart:
            self._replay_journaled_actions()
            moved = None if previous_lease == self._lease else (previous_lease.host, self._lease.host)
            actions = coordinator.handle(Restarted(moved, bool(moved) and self._lease.follows_failure))
        self._journal_and_execute([*actions, *coordinator.get_initial_store_actions()])
        threading.Thread(target=_send_ticks, args=(self._store.host, self._store.port), daemon=True).start()
        last_message_at = time.monotonic()
        while True:
            actions = []
            has_ticked = False
            for message in self._read_batch():
                now = time.monotonic()
                coordinator.now += min(now - last_message_at, _MAX_CLOCK_STEP_S)
                last_message_at = now
                if message == _TICK:
                    self._serve_requests(actions)
                    actions += coordinator.handle(Tick())
                    has_ticked = True
                elif envelope := verify_message(self._secret, message, Envelope):
                    actions += coordinator.receive(envelope)
            self._journal_and_execute(actions)
            if has_ticked and self._fails_over and not coordinator.failure_detector.lacks_host_majority:
                self._write_errors.try_write(self._run_dir.lease, partial(renew_lease, self._run_dir))

    def _read_batch(self) -> Iterator[bytes]:
        """Wait for the next message, and then yield it and those that are queued behind it."""
        yield self._store.queue_pop(store_keys.REPORTS_KEY)
        deadline = time.monotonic() + _MAX_BATCH_S
        for _ in range(self._store.queue_len(store_keys.REPORTS_KEY)):
            if time.monotonic() < deadline:
                yield self._store.queue_pop(store_keys.REPORTS_KEY, False)

    def _serve_requests(self, actions: list[Action]) -> None:
        """Handle each request file, and delete it once the journal has its result.

        That entry also reflects the earlier `actions`, so they are executed and cleared as well.
        """
        for path, envelope in requests.list_pending(self._run_dir, self._secret):
            if envelope:
                actions += self._coordinator.receive(envelope)
            else:
                actions.append(
                    LogEvent(event_types.RequestRefused("it was not signed with the run's secret"))
                )
            self._journal_and_execute(actions, force_journal=True)
            actions.clear()
            self._write_errors.retry_write(path, partial(path.unlink, missing_ok=True))
            if envelope:
                del self._coordinator.last_sequence_numbers[envelope.sender]

    def _journal_and_execute(self, actions: list[Action], *, force_journal: bool = False) -> None:
        """Write the journal, and then execute `actions`.

        This blocks while the journal is unwritable, because a successor must know every action. Training
        continues meanwhile, because the store has its own thread.
        """
        now = self._coordinator.now
        actions = list(map(_add_timestamp, actions))
        if actions or force_journal or now - self._journaled_at >= _JOURNAL_INTERVAL_S:
            self._events.advance_offset()
            durable_actions = [
                action for action in (*self._events.events, *actions) if isinstance(action, DurableAction)
            ]
            self._entry = JournalEntry(
                self._entry.number + 1, self._lease, self._coordinator, durable_actions, self._events.offset
            )
            self._write_errors.retry_write(self._run_dir.journals, partial(self._journal.write, self._entry))
            self._journaled_at = now
            # A successor claims the lease before it reads the journal, so it has this entry.
            if self._fails_over:
                exit_if_fenced(self._run_dir, self._lease)
            self._events.retry_backlog()
        for action in actions:
            self._execute_action(action)

    def _replay_journaled_actions(self) -> None:
        """Repeat the previous controller's last actions. Its events are in the backlog of `_events`."""
        for action in self._entry.actions:
            if not isinstance(action, LogEvent):
                self._execute_action(action)

    def _execute_action(self, action: Action) -> None:
        store = self._signed_store
        match action:
            case Quorum():
                store.set(store_keys.QUORUM_KEY, msgpack.encode(action))
                store.set(store_keys.get_quorum_key(action.quorum_id), b"")
            case Placement():
                store.set(store_keys.get_placement_key(action.host), msgpack.encode(action))
            case SnapshotRequest():
                store.set(store_keys.SNAPSHOT_REQUEST_KEY, msgpack.encode(action))
            case WriteRequest():
                store.set(store_keys.get_write_key(action.writer_pid, action.number), msgpack.encode(action))
            case SetKey(key, value):
                store.set(key, value)
            case PublishSnapshot(slot, manifest):
                with suppress(OSError):  # the snapshot is then missing, which the writer reports
                    memory.publish_slot(Path(slot), manifest)
            case DeleteKeys(keys):
                for key in keys:
                    store.delete_key(key)
            case DeleteStaleKeys(quorum_id):
                for key in store_keys.select_stale_keys(store.list_keys(), quorum_id):
                    store.delete_key(key)
            case Reply():
                write_reply = partial(requests.write_reply, self._run_dir, action)
                self._write_errors.retry_write(self._run_dir.requests, write_reply)
            case KillProcess(pid):
                with suppress(ProcessLookupError, psutil.NoSuchProcess):
                    if pid is None or psutil.Process(pid).ppid() == os.getppid():  # the pid was not reused
                        os.kill(pid or os.getpid(), signal.SIGKILL)
            case LogEvent():
                self._events.append(action)


def _add_timestamp(action: Action) -> Action:
    """Turn `EndRun` into its event, and stamp each event now, because its write may be delayed."""
    if isinstance(action, EndRun):
        action = LogEvent(event_types.Ended(action.exit_code, action.message))
    if isinstance(action, LogEvent):
        return structs.replace(action, time=time.time())
    return action


def _send_ticks(host: str, port: int) -> None:
    """Send ticks through the report queue, so that no deadline expires before earlier reports are read."""
    store: Any = TCPStore(host, port, is_master=False)
    while True:
        store.queue_push(store_keys.REPORTS_KEY, _TICK)
        time.sleep(_TICK_INTERVAL_S)
