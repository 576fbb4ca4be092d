"""Sends requests to a running job. Each is a file in the run directory, signed with the run's secret."""

import secrets
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from msgspec import msgpack

from everstep.checkpoint.nfs import read_shared_file, revalidate_path
from everstep.launch.run_state.run_dir import RunDir, write_private
from everstep.recovery.controller.actions import Reply
from everstep.recovery.errors import CommandFailed, InputError
from everstep.recovery.protocol import Chaos, Drain, Envelope, Requested
from everstep.recovery.signing import sign_message, verify_message

POLL_S = 0.02
_MAX_BYTES = 1 << 16
_REPLY_TIMEOUT_S = 30.0


def require_running_job(directory: Path) -> RunDir:
    run_dir = RunDir(directory.expanduser())
    if not run_dir.is_in_use():
        raise InputError(f"no job is running in {directory}")
    return run_dir


def post_request(run_dir: RunDir, request: Requested | Chaos | Drain) -> Path:
    """Write `request` without waiting for a reply, and return the path of its file."""
    name = f"{time.time_ns():x}-{secrets.token_hex(2)}"  # so that they sort by age
    path = run_dir.requests / f"{name}.request"
    try:
        write_private(
            path,
            sign_message(read_shared_file(run_dir.secret), Envelope(name, (0, 0), request)),
            is_group_readable=True,
        )
    except PermissionError:
        raise InputError(
            f"this needs the secret of the job in {run_dir.root}, which only its owner and its "
            "control_group may read"
        ) from None
    return path


def send_request(run_dir: RunDir, request: Chaos | Drain) -> Reply:
    """Post `request` and return the controller's reply. Withdraw the request if no reply arrives."""
    request_path = post_request(run_dir, request)
    deadline = time.monotonic() + _REPLY_TIMEOUT_S
    reply_path = request_path.with_suffix(".answer")
    try:
        for _ in run_dir.poll_while_in_use(POLL_S):
            if time.monotonic() >= deadline:
                break
            if revalidate_path(reply_path).exists():
                return msgpack.decode(reply_path.read_bytes(), type=Reply)
        raise CommandFailed("the job has not answered, so the request is withdrawn")
    finally:
        request_path.unlink(missing_ok=True)
        revalidate_path(reply_path).unlink(missing_ok=True)


def poll_while_running(run_dir: RunDir, timeout_s: float) -> Iterator[None]:
    """Yield every `POLL_S` while the job runs, and once more after it ends.

    The caller checks each time whether its request has completed. Raises `CommandFailed` after `timeout_s`.
    """
    deadline = time.monotonic() + timeout_s
    for is_running in run_dir.poll_while_in_use(POLL_S):
        if is_running and time.monotonic() > deadline:
            raise CommandFailed(
                f"the job has not completed the request after {timeout_s:g} s. The request stands."
            )
        yield


def list_pending(run_dir: RunDir, secret: bytes) -> Iterator[tuple[Path, Envelope | None]]:
    """Yield each request's path and envelope, oldest first. An invalid signature gives `None`."""
    for path in sorted(run_dir.requests.glob("*.request")):
        content = b""
        with suppress(OSError), path.open("rb") as file:
            content = file.read(_MAX_BYTES)
        if revalidate_path(path).exists():
            yield path, verify_message(secret, content, Envelope)


def write_reply(run_dir: RunDir, reply: Reply) -> None:
    write_private(run_dir.requests / f"{reply.request}.answer", msgpack.encode(reply), is_group_readable=True)
