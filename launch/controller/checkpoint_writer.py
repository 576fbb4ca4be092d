"""The checkpoint writer process, which saves in-memory snapshots as durable checkpoints, one at a time."""

import os
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path

from msgspec import msgpack, structs

from everstep.checkpoint.format import THREAD_COUNT, CheckpointError, Sources, WriterPhase
from everstep.checkpoint.memory import SlotSnapshot
from everstep.checkpoint.storage import Storage
from everstep.checkpoint.writer import Writer
from everstep.configs.schema import CheckpointSettings
from everstep.launch.controller.failover import ControllerLease, exit_if_fenced
from everstep.launch.run_state.ownership import get_run_id
from everstep.launch.run_state.run_dir import RunDir
from everstep.recovery import store_keys
from everstep.recovery.assignment import Assignment
from everstep.recovery.fault_injection import FaultInjector
from everstep.recovery.protocol import Saved, SaveFailed, WriteRequest, WriterIdle
from everstep.recovery.store_address import StoreAddress
from everstep.recovery.store_client import Reporter

_DAY_S = 86400.0


def run_writer(
    url: str,
    settings: CheckpointSettings,
    assignment: Assignment,
    run_dir: RunDir,
    lease: ControllerLease,
    store_address: StoreAddress,
) -> None:
    """Serve write requests until the launcher terminates the process."""
    assert assignment.sources
    reporter = Reporter(
        assignment, f"writer {lease.number}", time.monotonic_ns(), assignment.timeout_s, store_address
    )
    storage = Storage(url)
    faults = FaultInjector(assignment, reporter, None)
    run_id = get_run_id(run_dir)
    fence = partial(exit_if_fenced, run_dir, lease)
    for number in count():
        reporter.send(WriterIdle(os.getpid(), number))
        message = b""
        while not message:
            with suppress(TimeoutError):  # there was no request for a day
                message = reporter.wait_for_reply(store_keys.get_write_key(os.getpid(), number), _DAY_S)
        request = msgpack.decode(message, type=WriteRequest)
        injection_hook: Callable[[WriterPhase], None] = partial(faults.maybe_inject, step=request.step)
        writer = Writer(
            storage,
            settings.keep,
            settings.deltas,
            injection_hook,
            fence,
            THREAD_COUNT,
            settings.keep_every_steps,
        )
        _save_snapshot(request, writer, assignment.sources, run_id, reporter.send)


def _save_snapshot(
    request: WriteRequest,
    writer: Writer,
    sources: Sources,
    run_id: str | None,
    send_report: Callable[[Saved | SaveFailed], None],
) -> None:
    started_at = time.perf_counter()
    try:
        snapshot = SlotSnapshot(Path(request.slot))
        # The branch of an earlier launch's snapshot may belong to another run by now.
        branch = max(snapshot.header.branch, sources.branch)
        pending = writer.begin(structs.replace(snapshot.header, branch=branch, run_id=run_id))
        files = []
        with writer.discard_on_error(pending):
            for rank in range(snapshot.header.ranks):
                with snapshot.open_shard(rank) as shard:
                    files.append(writer.write(pending, rank, shard, compress=not request.skip_compression))
            manifest = writer.publish(pending, files)
    except CheckpointError as error:
        send_report(SaveFailed(request.step, str(error)))
        return
    except Exception:  # a programming error, which a restart of the writer would only repeat
        traceback.print_exc()
        send_report(SaveFailed(request.step, traceback.format_exc().rstrip()))
        return
    send_report(
        Saved(
            manifest.header.step,
            f"{sources.url}/{pending.directory}",
            sum(file.size for file in files),
            sum(file.state_bytes for file in files),
            manifest.base,
            time.perf_counter() - started_at,
        )
    )
    try:
        writer.prune(pending, request.protected_steps)
    except CheckpointError as error:
        print(f"Old checkpoints stay until the next save: {error}")
