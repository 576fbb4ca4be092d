"""Relays quorums and reports through the replica's store, so that only rank 0 connects to the controller."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import timedelta
from typing import Any

from msgspec import msgpack
from torch.distributed import DistStoreError

from everstep.recovery import store_keys
from everstep.recovery.assignment import Assignment
from everstep.recovery.protocol import AnyReport
from everstep.recovery.signed_store import SignedStore, Signer
from everstep.recovery.store_address import Address, StoreAddress
from everstep.recovery.store_client import connect_to_store

_IDLE_TIMEOUT = timedelta(days=1)
_REPORT_COUNT_KEY = "relay/report-count"


def _get_wake_key(rank: int) -> str:
    return f"relay/wake/{rank}"


def _get_report_key(report_number: int) -> str:
    return f"relay/report/{report_number}"


def _get_acknowledgment_key(report_number: int) -> str:
    return f"relay/acknowledgment/{report_number}"


def _wait_indefinitely(store: SignedStore, key: str) -> None:
    """Block a daemon thread until `key` exists. The main thread's waits have the timeouts."""
    while True:
        with suppress(DistStoreError):
            store.wait([key], _IDLE_TIMEOUT)
            return


class Relay:
    """One rank's access to the replica's store. Every method raises `DistError` if that is unreachable.

    Rank 0 calls `publish_quorum` and `forward_reports`. The others call `follow_quorums` and `send_report`.
    """

    def __init__(
        self, address: Address, assignment: Assignment, secret: bytes, rank: int, rank_count: int
    ) -> None:
        self._address = StoreAddress(can_fail_over=True)  # so that c10d logs no attempt after rank 0's exit
        self._address.set(address)
        self._timeout_s = assignment.timeout_s
        self._rank = rank
        self._rank_count = rank_count
        member = assignment.member
        prefix = f"replica-{member.replica}.{member.incarnation}"
        self._signer = Signer(secret, prefix)
        self._quorum_signer = Signer(secret, prefix, lambda: (0, time.monotonic_ns()))
        self._store = self._connect()  # for the calls that return
        self._send_lock = threading.Lock()

    def publish_quorum(self, encoded_quorum: bytes) -> None:
        SignedStore(self._store, self._quorum_signer).set(store_keys.QUORUM_KEY, encoded_quorum)
        wake_keys = list(map(_get_wake_key, range(1, self._rank_count)))
        self._store.multi_set(wake_keys, [b""] * len(wake_keys))

    def follow_quorums(self) -> Iterator[bytes]:
        """Yield the latest encoded quorum, now and after each `publish_quorum`."""
        store = SignedStore(self._connect(), self._quorum_signer)
        wake_key = _get_wake_key(self._rank)
        while True:
            store.delete_key(wake_key)  # before the read, so that any later quorum sets it again
            if encoded_quorum := store.get_or_empty(store_keys.QUORUM_KEY):
                yield encoded_quorum
            _wait_indefinitely(store, wake_key)

    def send_report(self, report: AnyReport) -> None:
        """Return once rank 0 has sent `report` to the controller's store."""
        store = SignedStore(self._store, self._signer)
        # Without the lock, one thread's wait could block the write of the preceding report.
        with self._send_lock:
            report_number = store.add(_REPORT_COUNT_KEY, 1)
            store.set(_get_report_key(report_number), msgpack.encode(report))
            store.get(_get_acknowledgment_key(report_number))
            store.delete_key(_get_acknowledgment_key(report_number))

    def forward_reports(self, send_batch: Callable[[list[AnyReport]], None]) -> None:
        """Pass the other ranks' reports to `send_batch` in order, and then acknowledge them."""
        store = SignedStore(self._connect(), self._signer)
        decoder = msgpack.Decoder(AnyReport)
        batch = range(1, 1)  # of report numbers
        while True:
            _wait_indefinitely(store, _get_report_key(batch.stop))
            batch = range(batch.stop, batch.stop + 1)
            while store.check([_get_report_key(batch.stop)]):  # each rank has at most one report pending
                batch = range(batch.start, batch.stop + 1)
            keys = list(map(_get_report_key, batch))
            send_batch(list(map(decoder.decode, store.multi_get(keys))))
            for report_number in batch:
                store.set(_get_acknowledgment_key(report_number), b"")
            for key in keys:
                store.delete_key(key)

    def _connect(self) -> Any:
        return connect_to_store(self._address, self._timeout_s, "rank 0")
