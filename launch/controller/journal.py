"""The controller's state on disk. It is written before its actions run, so that a successor can resume.

`everstep status` and `everstep chaos --dry-run` also read it, so this module must not import torch.
"""

import os
from contextlib import suppress
from pathlib import Path

from msgspec import Struct, msgpack

from everstep.checkpoint.format import CHECKSUM_BYTES, compute_checksum
from everstep.checkpoint.nfs import read_shared_file, revalidate_path
from everstep.launch.controller.failover import ControllerLease
from everstep.launch.run_state.run_dir import RunDir
from everstep.recovery.controller.actions import DurableAction
from everstep.recovery.controller.coordinator import Coordinator

_SIZE_BYTES = 8
_RESERVED_BYTES = 256 << 10  # beyond an entry's size, for the backlog of events while the disk is full


class JournalEntry(Struct):
    number: int
    lease: ControllerLease
    coordinator: Coordinator
    actions: list[DurableAction]  # about to be executed
    log_size: int  # of the event log, before `actions`


class Journal:
    """Writes alternate between two files, so one is always valid. A rename would force a flush each step."""

    def __init__(self, run_dir: RunDir, lease: ControllerLease, *, use_fsync: bool) -> None:
        """Each lease has its own files, so that a fenced controller cannot corrupt its successor's."""
        self._paths = _get_journal_paths(run_dir, lease.number)
        self._use_fsync = use_fsync
        self._files: dict[Path, int] = {}
        self._allocated_bytes = 0

    def write(self, entry: JournalEntry) -> None:
        """After an `OSError`, the previous entry is intact, and the call may be repeated."""
        for path in self._paths:
            if path not in self._files:
                self._files[path] = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        body = msgpack.encode(entry)
        file = self._files[self._paths[entry.number % 2]]
        content = len(body).to_bytes(_SIZE_BYTES) + compute_checksum([body]) + body
        self._preallocate(len(content))
        offset = 0
        while offset < len(content):  # after a short write, the next one raises the cause
            offset += os.pwrite(file, content[offset:], offset)
        if self._use_fsync:
            os.fdatasync(file)

    def _preallocate(self, entry_bytes: int) -> None:
        """On a full disk, allocated blocks can still be overwritten, unless they are copy-on-write."""
        if entry_bytes + _RESERVED_BYTES // 2 > self._allocated_bytes:
            with suppress(OSError):
                for file in self._files.values():
                    os.posix_fallocate(file, 0, entry_bytes + _RESERVED_BYTES)
                self._allocated_bytes = entry_bytes + _RESERVED_BYTES


def read_journal(run_dir: RunDir) -> JournalEntry | None:
    """Return the newest valid entry of the latest lease that has one."""
    lease_numbers = {int(path.stem) for path in revalidate_path(run_dir.journals).glob("*")}
    for lease_number in sorted(lease_numbers, reverse=True):
        if entries := list(filter(None, map(_read_entry, _get_journal_paths(run_dir, lease_number)))):
            return max(entries, key=lambda entry: entry.number)
    return None


def _get_journal_paths(run_dir: RunDir, lease_number: int) -> list[Path]:
    return [run_dir.journals / f"{lease_number}.{index}" for index in range(2)]


def _read_entry(path: Path) -> JournalEntry | None:
    with suppress(FileNotFoundError):
        content = read_shared_file(path)
        size = int.from_bytes(content[:_SIZE_BYTES])
        body_offset = _SIZE_BYTES + CHECKSUM_BYTES
        body = content[body_offset : body_offset + size]
        if compute_checksum([body]) == content[_SIZE_BYTES:body_offset]:
            return msgpack.decode(body, type=JournalEntry)
    return None
