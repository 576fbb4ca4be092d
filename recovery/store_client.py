"""Connects to the controller's store, and delivers reports even if the controller restarts."""

import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from itertools import count
from pathlib import Path
from typing import Any

from tenacity import Retrying, retry_if_exception_type, stop_after_delay, wait_fixed
from torch.distributed import DistError, TCPStore

from everstep.recovery import store_keys
from everstep.recovery.assignment import Assignment
from everstep.recovery.protocol import AnyReport, Envelope
from everstep.recovery.signed_store import InvalidValueError, SignedStore, Signer
from everstep.recovery.signing import sign_message
from everstep.recovery.store_address import StoreAddress

RETRY_S = 0.02
INVALID_VALUE_POLL_S = 0.25  # a store cannot wait for an existing key to be overwritten
_CONNECT_TIMEOUT = timedelta(seconds=0.25)  # too short for c10d's own retries, which ignore a failover
_RESEND_BUFFER_LENGTH = 64  # the controller is never that far behind one process
_RESEND_COUNT_PER_RELAYED_RANK = 8  # a rank reports only once for each snapshot lease, and after errors


def connect_to_store(address: StoreAddress, timeout_s: float, server_name: str = "the controller") -> Any:
    """Return a client of the store at `address`. A client serves one call at a time."""
    retrying = Retrying(
        retry=retry_if_exception_type((DistError, OSError)),
        stop=stop_after_delay(timeout_s),
        wait=wait_fixed(RETRY_S),
        reraise=True,
    )
    try:
        store = retrying(
            lambda: TCPStore(*address.get_reachable(), is_master=False, timeout=_CONNECT_TIMEOUT)
        )
    except (DistError, OSError) as error:
        raise DistError(f"{server_name} is unreachable: {error}") from None
    store.set_timeout(timedelta(seconds=timeout_s))
    return store


def _wait_for_delivery(store: Any) -> None:
    """Make a round trip, after which all earlier pushes have arrived.

    `queue_len` would hold the GIL, so no other thread could close the connection to a lost host.
    """
    store.check([store_keys.REPORTS_KEY])


class Reporter:
    """Sends signed reports, and resends the recent ones to each new store. It is thread-safe."""

    def __init__(
        self,
        assignment: Assignment,
        name: str,
        start_number: int,
        timeout_s: float,
        address: StoreAddress,
        *,
        relayed_rank_count: int = 0,
        keeps_connection: bool = True,
    ) -> None:
        """`start_number` must exceed that of every earlier process with this `name`.

        It also sends for `relayed_rank_count` other ranks. Without `keeps_connection`, each call connects.
        """
        self._name = name
        self._timeout_s = timeout_s
        self._address = address
        self.secret = Path(assignment.secret_file).read_bytes()
        self.signer = Signer(self.secret)  # shared by all connections, so that versions outlast a controller
        self._start_number = start_number
        self._sequence_numbers = count()
        self._resend_buffer: deque[bytes] = deque(
            maxlen=_RESEND_BUFFER_LENGTH + _RESEND_COUNT_PER_RELAYED_RANK * relayed_rank_count
        )
        self._undelivered_count = 0  # of the newest reports in the buffer, which may still be in transit
        self._lock = threading.RLock()
        self._store: Any = None
        self._keeps_connection = keeps_connection
        self._reservation_key: str | None = None

    def send(self, report: AnyReport, *, wait: bool = True, can_resend: bool = True) -> None:
        """Send `report`. If the controller is unreachable, the next `reconnect` sends it.

        With `wait`, return only once it is in the store, so that it precedes any report of the sender's exit.
        Without `can_resend`, it is sent at most once.
        """
        self.send_batch([report], wait=wait, can_resend=can_resend)

    def send_batch(self, reports: Sequence[AnyReport], *, wait: bool = True, can_resend: bool = True) -> None:
        """Like `send`, with at most one round trip for all `reports`."""
        with self._lock:
            messages = [
                sign_message(
                    self.secret,
                    Envelope(self._name, (self._start_number, next(self._sequence_numbers)), report),
                )
                for report in reports
            ]
            if can_resend:
                self._resend_buffer.extend(messages)
                self._undelivered_count += len(messages)
            reservation_key = self._reservation_key
            if reservation_key or not self._keeps_connection:
                with suppress(DistError):
                    store = connect_to_store(self._address, self._timeout_s)
                    has_earlier_reports = bool(reservation_key and store.check([reservation_key]))
                    self._resend_reports(store, self._undelivered_count if has_earlier_reports else None)
                return
            if self._store is not None:
                with suppress(DistError):
                    for message in messages:
                        self._store.queue_push(store_keys.REPORTS_KEY, message)
                    if wait:
                        _wait_for_delivery(self._store)
                        self._undelivered_count = 0
                    return
            with suppress(DistError):
                self.reconnect()

    def reconnect(self) -> SignedStore:
        """Replace the connection and resend the recent reports. The caller may share the new connection.

        Each method of a `SignedStore` releases the GIL before it takes the connection's mutex.
        """
        with self._lock:
            self._store = None
            store = connect_to_store(self._address, self._timeout_s)
            self._resend_reports(store)
            self._store = store
            return SignedStore(store, self.signer)

    def reserve_connection(self, key: str) -> None:
        """Let the caller block on the shared connection. Reports use transient ones until it is released.

        The caller may be waiting for a quorum that only another thread's report can cause. `key` must exist
        only in a store to which this reporter has connected, because no earlier report is resent to that.
        """
        with self._lock:
            self._reservation_key = key

    def release_connection(self) -> None:
        self._reservation_key = None

    def connect_signed(self, timeout_s: float) -> SignedStore:
        """Return a new client of the controller's store."""
        return SignedStore(connect_to_store(self._address, timeout_s), self.signer)

    def peek(self, key: str) -> bytes | None:
        """Like `SignedStore.get_or_empty`, but return None if the controller is unreachable."""
        with self._lock:
            try:
                if self._store is None:
                    self.reconnect()
                return SignedStore(self._store, self.signer).get_or_empty(key)
            except DistError:
                self._store = None
                return None

    def wait_for_reply(self, key: str, timeout_s: float) -> bytes:
        """Return the value that the controller, or its successor, writes to `key` in reply to a report."""
        deadline = time.monotonic() + timeout_s
        cause = ""
        while (remaining_s := deadline - time.monotonic()) > 0:
            try:
                store = connect_to_store(self._address, remaining_s)
                if not store.check([key]):
                    self._resend_reports(store)  # it may be the store of a new controller
                return SignedStore(store, self.signer).get(key)
            except DistError:
                time.sleep(RETRY_S)
            except InvalidValueError as error:  # the reply will overwrite it
                self.signer.warn_once(error)
                cause = f", and {error}"
                time.sleep(INVALID_VALUE_POLL_S)
        raise TimeoutError(f"waited {timeout_s:g} s for the controller{cause}")

    def _resend_reports(self, store: Any, report_count: int | None = None) -> None:
        """Send the newest `report_count` reports, or all that are buffered, and wait for their delivery.

        None may be skipped, because the controller ignores a report that arrives after a later one.
        """
        with self._lock:
            for message in deque(self._resend_buffer, maxlen=report_count):
                store.queue_push(store_keys.REPORTS_KEY, message)
            _wait_for_delivery(store)
            self._undelivered_count = 0
