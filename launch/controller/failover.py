"""Elects the host that runs the controller and the checkpoint writer.

Hosts claim numbered lease files in the run directory, and only one can create each number. The controller
renews its lease while it receives heartbeats from at least half of the hosts. Another host takes over if the
controller is unreachable and has missed its renewals, or if it has missed them for much longer. A renewal
is a change of a file's content, so clocks are never compared between hosts.
"""

import math
import os
import secrets
import signal
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile

from msgspec import Struct, msgpack

from everstep.checkpoint.nfs import read_shared_file
from everstep.launch.run_state.run_dir import RunDir
from everstep.recovery.controller.config import FAILOVER_TIMEOUT_FACTOR, HEARTBEAT_TIMEOUT_FACTOR


class ControllerLease(Struct, frozen=True):
    number: int
    host: str
    address: tuple[str, int]  # of its store
    follows_failure: bool = False  # the previous holder did not step down


def read_controller_lease(run_dir: RunDir) -> ControllerLease | None:
    """Return the lease with the highest number. Listing the directory also revalidates the NFS cache."""
    with suppress(FileNotFoundError):
        if numbers := [int(path.name) for path in run_dir.controller_leases.iterdir()]:
            return msgpack.decode(
                read_shared_file(run_dir.controller_leases / str(max(numbers))), type=ControllerLease
            )
    return None


def claim_controller(run_dir: RunDir, lease: ControllerLease) -> bool:
    """Try to create `lease`, and return True if it is the current one. Only one host gets each number."""
    with suppress(FileExistsError):
        _create_exclusively(run_dir, run_dir.controller_leases / str(lease.number), msgpack.encode(lease))
    return read_controller_lease(run_dir) == lease


def check_claimable(run_dir: RunDir) -> None:
    """Raise `OSError` if the file system would make `claim_controller` fail."""
    probe = run_dir.internal_directory / f"probe-{secrets.token_hex(8)}"
    _create_exclusively(run_dir, probe, b".")
    probe.unlink()


def _create_exclusively(run_dir: RunDir, path: Path, content: bytes) -> None:
    with NamedTemporaryFile(dir=run_dir.internal_directory) as temporary_file:
        temporary_file.write(content)
        temporary_file.flush()
        os.fsync(temporary_file)
        os.link(temporary_file.name, path)


def exit_if_fenced(run_dir: RunDir, lease: ControllerLease) -> None:
    """Kill this process if a newer lease has replaced `lease`."""
    if read_controller_lease(run_dir) != lease:
        os.kill(os.getpid(), signal.SIGKILL)


def renew_lease(run_dir: RunDir) -> None:
    _write_lease(run_dir, secrets.token_bytes(8))


def step_down(run_dir: RunDir, lease: ControllerLease) -> None:
    """Release `lease` after its controller has exited, so that the next host need not wait for expiry."""
    with suppress(OSError):  # the next host then waits for the lease to expire
        _write_lease(run_dir, msgpack.encode(lease))


def _write_lease(run_dir: RunDir, content: bytes) -> None:
    """Overwrite the file in place. Truncating first would free a block that a full disk may not return."""
    with os.fdopen(os.open(run_dir.lease, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
        file.write(content)
        file.truncate()


def has_stepped_down(run_dir: RunDir, lease: ControllerLease) -> bool:
    return _read_lease(run_dir) == msgpack.encode(lease)


def _read_lease(run_dir: RunDir) -> bytes:
    with suppress(FileNotFoundError):
        return read_shared_file(run_dir.lease)
    return b""


class LeaseMonitor:
    """Decides, on one host, when the controller's lease has expired."""

    def __init__(self, run_dir: RunDir, hang_timeout_s: float) -> None:
        # Set on a host that is leaving, or that was the controller host and may be the partitioned one.
        self.delays_election = False
        self._run_dir = run_dir
        self._unreachable_timeout_s = HEARTBEAT_TIMEOUT_FACTOR * hang_timeout_s
        self._hung_timeout_s = (FAILOVER_TIMEOUT_FACTOR + 1) * hang_timeout_s
        self._last_renewal: tuple[ControllerLease, bytes] | None = None
        self._renewed_at = -math.inf
        self._polled_at = -math.inf

    def reset_timer(self) -> None:
        self._last_renewal = None

    def is_lease_expired(self, lease: ControllerLease, last_contact_at: float, now: float) -> bool:
        """Return True if this host should take over.

        `last_contact_at` is the time of the last reply from the controller's store. The store keeps replying
        while the controller itself hangs, so a longer timeout applies regardless of it.
        """
        was_suspended = now - self._polled_at > self._unreachable_timeout_s
        self._polled_at = now
        content = _read_lease(self._run_dir)
        if (lease, content) != self._last_renewal or was_suspended:
            self._last_renewal = (lease, content)
            self._renewed_at = now
        age_s = now - self._renewed_at
        if self.delays_election:
            age_s -= self._unreachable_timeout_s
        if content == msgpack.encode(lease):  # the holder has stepped down
            return age_s >= 0
        return age_s > self._hung_timeout_s or min(age_s, now - last_contact_at) > self._unreachable_timeout_s
