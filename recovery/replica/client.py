"""A rank's client of the controller: it receives quorums, sends reports, and votes through the store."""

import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import cache
from typing import Any, NamedTuple, NoReturn

import msgspec
from msgspec import msgpack
from torch.distributed import DistError, DistStoreError, HashStore

from everstep.recovery import failure_messages, protocol, store_keys
from everstep.recovery.assignment import Assignment, Member
from everstep.recovery.errors import StallError
from everstep.recovery.protocol import ActivityPhase, AnyReport, Quorum, SnapshotRequest
from everstep.recovery.replica.rank_group import RankGroup
from everstep.recovery.replica.relay import Relay
from everstep.recovery.signed_store import InvalidValueError, SignedStore, Signer
from everstep.recovery.store_address import Address
from everstep.recovery.store_client import INVALID_VALUE_POLL_S, RETRY_S, Reporter
from everstep.recovery.store_server import create_listener, serve_store
from everstep.recovery.worker_context import WorkerContext

_ABORT = msgpack.encode(None)
_DAY_S = 86400.0
_LAST_DECISION = "the last decision"  # only the latest outcome of `gather_and_decide` is cached


@cache  # each step decodes these, and msgspec would analyze a union or a list type every time
def _get_decoder(value_type: Any) -> Any:
    return msgpack.Decoder(value_type)


def get_assignment(context: WorkerContext) -> Assignment:
    """Return the launcher's assignment, or that of a standalone replica if there is no launcher."""
    return context.assignment or Assignment(Member(0, 0), False, (1,), _DAY_S, _DAY_S)


class _CacheEntry(NamedTuple):
    key: str
    value: bytes


class _StoreLostError(Exception):
    """The controller died during a store call, which may or may not have taken effect."""


class ControllerClient:
    """One rank's connection to the controller, which outlasts restarts of the controller.

    A new controller has an empty store. Each replica writes back the outcomes that it has acted on, and none
    uses the store again until all have. An outcome that any replica knows therefore stays the outcome.

    Only rank 0 is connected and may use the store: the watcher thread has one connection, and the main thread
    shares another with the `Reporter`. The other ranks get quorums and send reports through a `Relay`.

    With no assignment (plain `python train.py`), the replica is the only member and the store is local.
    """

    def __init__(self, context: WorkerContext, ranks: RankGroup) -> None:
        """All `ranks` must call this together."""
        self.context = context
        self.assignment = get_assignment(context)
        self.is_supervised = context.assignment is not None
        self.is_fenced = False  # this replica has been ejected, but is still running
        self.reporter: Reporter | None = None  # except on rank 0, it connects only for the duration of a call
        self.secret = b""
        # Rank 0 serves that store. Process groups exchange their addresses through it.
        self.replica_store_address: Address = ("", 0)
        self.quorum_listeners: list[Callable[[Quorum], None]] = []  # called on the watcher's thread
        self._changed = threading.Condition()
        # The key of the decision that the main thread waits for, and the condition for aborting it.
        self._pending_decision: tuple[str, Callable[[Quorum], bool]] | None = None
        self._cached_values: dict[str, _CacheEntry] = {}  # to restore in a new controller's store
        self._store: Any = None  # the main thread's connection; None while there is no controller
        self._rank = ranks.rank
        self._relay: Relay | None = None
        if not self.is_supervised:
            self.quorum = Quorum(1, (self.member,))
            self._store = SignedStore(HashStore(), Signer(self.secret))
            return
        self.quorum = Quorum(0, ())
        self.reporter = Reporter(
            self.assignment,
            f"replica {self.member.replica}, rank {ranks.rank}",
            self.member.incarnation,
            self.assignment.timeout_s,
            context.store_address,
            relayed_rank_count=ranks.size - 1,
            keeps_connection=ranks.rank == 0,
        )
        self.secret = self.reporter.secret
        self.replica_store_address = ranks.broadcast_from_rank0("Job()", self._serve_replica_store, Address)
        if ranks.size > 1:
            self._relay = Relay(
                self.replica_store_address, self.assignment, self.secret, ranks.rank, ranks.size
            )
            if ranks.rank == 0:
                threading.Thread(target=self._forward_reports, name="everstep-relay", daemon=True).start()
        threading.Thread(target=self._watch_quorums, name="everstep-quorums", daemon=True).start()

    @property
    def member(self) -> Member:
        return self.assignment.member

    def call_store[T](self, call: Callable[[Any], T], *, cache_key: str | None = None) -> T:
        """Return `call(store)`. It is repeated if the controller restarts, so it must be idempotent.

        With `cache_key`, the result is that key's final value, and is written back to each new store.
        """
        while True:
            with suppress(_StoreLostError):
                return self._call_once(call, cache_key, cache_key)

    def discard_cached_keys(self, keys: Iterable[str]) -> None:
        """Stop writing `keys` back to the store of a new controller."""
        with self._changed:
            for key in keys:
                self._cached_values.pop(key, None)

    def report(self, report: AnyReport, *, wait: bool = True) -> None:
        """Send `report` to the controller. With `wait`, return only once it is in the store."""
        if self._relay and self._rank != 0:
            with suppress(DistError, InvalidValueError):  # if the relay fails, the report is sent directly
                self._relay.send_report(report)
                return
        if self.reporter:
            self.reporter.send(report, wait=wait)
            return
        match report:  # a standalone replica emulates the few controller actions that it needs
            case protocol.Committed():
                for key in report.expired_keys:
                    self._store.delete_key(key)
            case protocol.ReconfigureRequest(error=None):
                self.quorum = Quorum(self.quorum.quorum_id + 1, (self.member,))
            case protocol.ReconfigureRequest():
                raise RuntimeError(f"summing the gradients failed: {report.error}")
            case protocol.Diverged():
                raise FloatingPointError(failure_messages.describe_divergence(report.divergence, report.step))
            case protocol.Finished():
                self.quorum = msgspec.structs.replace(self.quorum, is_finished=True)

    def read_snapshot_request(self, store: Any = None) -> SnapshotRequest:
        """Read the controller's request. Inside `gather_and_decide`, pass the store that `decide` gets."""
        if not self.assignment.saves_checkpoints:
            return SnapshotRequest()
        key = store_keys.SNAPSHOT_REQUEST_KEY
        published = (
            store.get_or_empty(key) if store else self.call_store(lambda store: store.get_or_empty(key))
        )
        return msgpack.decode(published, type=SnapshotRequest) if published else SnapshotRequest()

    def notify_waiters(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def wait_until(
        self, condition: Callable[[], object], description: str, timeout_s: float | None = None
    ) -> None:
        """Wait for a `condition` that only a new quorum or `notify_waiters` can make true."""
        timeout_s = timeout_s or self.assignment.timeout_s
        with self.context.status.enter_phase(ActivityPhase.WAITING_FOR_REPLICAS), self._changed:
            if not self._changed.wait_for(condition, timeout_s):
                raise StallError(f"waited {timeout_s:g} s for {description}")

    def wait_for_termination(self) -> NoReturn:
        """Block until the controller kills this replica, which must not reach the code after the loop."""
        time.sleep(self.assignment.timeout_s)
        raise TimeoutError(
            f"the controller did not terminate this replica within timeout_s={self.assignment.timeout_s:g}"
        )

    def gather_and_decide[T, V](
        self,
        key: str,
        vote: V,
        voter_count: int,
        decide: Callable[[Sequence[V], Any], T],
        *,
        outcome_type: Any,
        should_abort: Callable[[Quorum], bool],
        timeout_s: float,
        after_voting: Callable[[], None] = lambda: None,
    ) -> T | None:
        """Cast `vote`, and return the outcome that all voters get, or None if one of them aborted first.

        The last voter writes `decide(votes, store)` to `key`. A waiting voter writes an abort once
        `should_abort(quorum)` is true for the latest quorum. The first write wins. Each `vote` must identify
        its voter, because equal votes count once.
        """
        votes_key = store_keys.get_votes_key(key)

        def cast_vote(store: SignedStore) -> bytes:
            store.append(votes_key, msgpack.encode(vote))
            vote_count = store.add(store_keys.get_vote_count_key(key), 1)
            after_voting()
            # The counter has no signature, so only the verified votes show that all have voted.
            encoded_votes = store.get_appended(votes_key) if vote_count >= voter_count else []
            if len(encoded_votes) == voter_count:
                votes = list(map(_get_decoder(type(vote)).decode, encoded_votes))  # type: ignore[arg-type]
                return store.compare_set(key, b"", msgpack.encode(decide(votes, store)))
            return self._wait_for_decision(store, key, should_abort, timeout_s)

        def abort_decision(store: SignedStore) -> bytes:
            return store.compare_set(key, b"", _ABORT)

        call = cast_vote
        while True:
            try:
                outcome = self._call_once(call, key, _LAST_DECISION)
                return None if outcome == _ABORT else _get_decoder(outcome_type).decode(outcome)
            except _StoreLostError:
                call = abort_decision  # the votes are lost, but a restored outcome still takes precedence

    @staticmethod
    def get_gather_keys(key: str) -> list[str]:
        """Return all store keys that `gather_and_decide` uses for `key`."""
        return [key, store_keys.get_votes_key(key), store_keys.get_vote_count_key(key)]

    def _wait_for_decision(
        self, store: SignedStore, key: str, should_abort: Callable[[Quorum], bool], timeout_s: float
    ) -> bytes:
        assert self.reporter, "a standalone replica is always the last voter"
        self._pending_decision = (key, should_abort)
        # No replica votes in a new store before all have reconnected to it.
        self.reporter.reserve_connection(store_keys.get_votes_key(key))
        try:
            self._abort_stale_decision(store)
            with self.context.status.enter_phase(ActivityPhase.WAITING_FOR_REPLICAS):
                if timeout_s == self.assignment.timeout_s:  # the connection's timeout, so one call suffices
                    return store.get(key)
                store.wait([key], timedelta(seconds=timeout_s))
            return store.get_existing(key)
        except DistStoreError:
            raise StallError(f"waited {timeout_s:g} s for the other replicas") from None
        finally:
            self.reporter.release_connection()
            self._pending_decision = None

    def _call_once[T](self, call: Callable[[Any], T], key: str | None, cache_name: str | None) -> T:
        """Call the current store, and cache the result as the value of `key`, under `cache_name`."""
        assert self._rank == 0 or not self.is_supervised, "only rank 0 is connected to the controller's store"
        while (store := self._store) is None:
            self.wait_until(lambda: self._store is not None, "the controller")
        try:
            result = call(store)
        except DistError:
            self.wait_until(lambda: self._store is not store, "the controller")
            raise _StoreLostError from None
        except InvalidValueError as error:
            self._request_ejection(error)
        with self._changed:
            if self._store is not store:  # the new controller's store cannot get this result any more
                raise _StoreLostError
            if key and cache_name and isinstance(result, bytes) and result not in (b"", _ABORT):
                self._cached_values[cache_name] = _CacheEntry(key, result)
        return result

    def _request_ejection(self, error: Exception) -> NoReturn:
        """Have this replica restarted, because others may have acted on the value that was overwritten.

        Raising would not do: the script could catch the exception and diverge.
        """
        assert self.reporter
        self.reporter.send(protocol.Exited(self.member, protocol.Failure("unreachable", str(error))))
        self.wait_for_termination()

    def _abort_stale_decision(self, store: Any) -> None:
        # The main thread sets `_pending_decision` and the watcher sets `quorum`, each before it calls this
        # method, so at least one of them sees both.
        if pending_decision := self._pending_decision:
            key, should_abort = pending_decision
            if should_abort(self.quorum):
                store.compare_set(key, b"", _ABORT)

    def _serve_replica_store(self) -> Address:
        listener = create_listener(self.assignment.host_address)
        address: Address = listener.getsockname()
        self._replica_store = serve_store(listener, self.assignment.timeout_s)
        return address

    def _forward_reports(self) -> None:
        assert self._relay and self.reporter
        try:
            self._relay.forward_reports(self.reporter.send_batch)
        except (DistError, InvalidValueError) as error:
            self._request_ejection(error)

    def _watch_quorums(self) -> None:
        """Follow each controller in succession. This has no timeout, because the main thread's waits do."""
        follow_quorums = self._follow_controller if self._rank == 0 else self._follow_relay
        while True:
            try:
                with suppress(DistError):
                    follow_quorums()
            except InvalidValueError as error:
                self._request_ejection(error)
            with self._changed:
                self._store = None
                self._changed.notify_all()
            time.sleep(RETRY_S)

    def _follow_controller(self) -> None:
        """Restore the cached values in the current store, then track its quorums until it fails."""
        assert self.reporter
        store = self.reporter.connect_signed(self.assignment.timeout_s)
        term = int(store.get(store_keys.TERM_KEY))
        with self._changed:
            cached_values = list(self._cached_values.values())
        for key, value in cached_values:
            store.compare_set(key, b"", value)
        main_thread_store = self.reporter.reconnect()
        self.reporter.send(protocol.Reconnected(self.member, term))
        next_quorum_id = 0
        while True:
            if published := store.get_or_empty(store_keys.QUORUM_KEY):
                self._set_quorum(published)
                if self._relay:
                    self._relay.publish_quorum(published)
            if self.quorum.term == term:
                self._store = main_thread_store
                self._abort_stale_decision(store)
            self._announce_quorum()
            if not published or self.quorum.quorum_id < next_quorum_id:  # the wait would return at once
                time.sleep(INVALID_VALUE_POLL_S)
            next_quorum_id = self.quorum.quorum_id + 1
            with suppress(DistStoreError):  # a day without a change
                if published:
                    store.wait([store_keys.get_quorum_key(next_quorum_id)], timedelta(seconds=_DAY_S))

    def _follow_relay(self) -> None:
        assert self._relay
        for published in self._relay.follow_quorums():
            self._set_quorum(published)
            self._announce_quorum()

    def _set_quorum(self, published: bytes) -> None:
        was_member = self.member in self.quorum.members
        self.quorum = msgpack.decode(published, type=Quorum)
        self.is_fenced |= was_member and self.member not in self.quorum.members

    def _announce_quorum(self) -> None:
        self.notify_waiters()
        for notify_listener in self.quorum_listeners:
            notify_listener(self.quorum)
