"""Elects one replica to run a function, and another if that one dies or raises."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec import msgpack

from everstep.recovery import store_keys
from everstep.recovery.assignment import Member
from everstep.recovery.errors import LoopError
from everstep.recovery.protocol import ActivityPhase
from everstep.recovery.replica.client import ControllerClient
from everstep.recovery.replica.rank_group import RankGroup

MAX_RESULT_BYTES = 7 << 20  # the store's limit for one value is 8 MiB
_NO_RUNNER = Member(-1, 0)


def run_once(client: ControllerClient, ranks: RankGroup, key: str, run: Callable[[], bytes]) -> bytes:
    """Return the result stored at `key`. The first replica to claim it calls `run` on all its ranks."""

    def wait_on_rank0() -> bytes | None:
        with client.context.status.enter_phase(ActivityPhase.WAITING_FOR_REPLICAS):
            return _wait_for_result_or_claim(client, key)

    ranks.gather("job.once()", None, None)  # a barrier, so that rank 0 claims only calls that all ranks make
    result = ranks.broadcast_from_rank0("job.once()", wait_on_rank0, bytes | None)
    if result is not None:
        return result
    try:
        with client.context.status.enter_phase(ActivityPhase.IN_ONCE):
            local_result = run()
    except Exception:
        # The loop may catch the exception and continue, so release the claim to the next replica now.
        if ranks.rank == 0:
            client.discard_cached_keys(get_once_keys(key))
            client.call_store(
                lambda store: store.set(store_keys.get_once_claim_key(key), msgpack.encode(_NO_RUNNER))
            )
        raise
    if len(local_result) > MAX_RESULT_BYTES:
        raise LoopError(
            f"the function given to job.once() returned {len(local_result) / 2**20:.1f} MiB, "
            f"and the limit is {MAX_RESULT_BYTES >> 20} MiB. "
            "Write large results to a file, and return its path."
        )
    publish_result = partial(
        client.call_store, lambda store: store.compare_set(key, b"", local_result), cache_key=key
    )
    stored_result: bytes = ranks.broadcast_from_rank0("job.once()", publish_result, bytes)
    return stored_result


def read_result(client: ControllerClient, key: str) -> bytes | None:
    return client.call_store(
        lambda store: store.get_existing(key) if store.check([key]) else None, cache_key=key
    )


def get_once_keys(key: str) -> list[str]:
    return [key, store_keys.get_once_claim_key(key)]


def _wait_for_result_or_claim(client: ControllerClient, key: str) -> bytes | None:
    """Return another replica's result, or None once this replica has claimed the call."""
    claim_key = store_keys.get_once_claim_key(key)
    own_claim = msgpack.encode(client.member)
    expected_claim = b""  # the claim that this replica may replace
    last_claim = b""
    claimed_at = time.monotonic()

    def try_to_claim(store: Any) -> bytes:
        # A new controller lacks the key. `compare_set` would then return `expected_claim` and set nothing.
        return store.compare_set(claim_key, expected_claim if store.check([claim_key]) else b"", own_claim)  # type: ignore[no-any-return]

    while (result := read_result(client, key)) is None:
        claim = client.call_store(try_to_claim, cache_key=claim_key)
        if claim == own_claim:
            return read_result(client, key)  # the last runner may have finished just before it died
        client.discard_cached_keys([claim_key])  # only its runner knows whether a claim is still valid
        if claim != last_claim:
            claimed_at = time.monotonic()
            last_claim = claim
        runner = msgpack.decode(claim, type=Member)
        if runner not in client.quorum.members:
            expected_claim = claim
        waited_s = time.monotonic() - claimed_at
        if waited_s > client.assignment.once_timeout_s:
            raise LoopError(
                f"job.once() has run on replica {runner.replica} for {waited_s:.0f} s. "
                "If it needs longer, raise once_timeout_s."
            )
        time.sleep(min(0.001 + waited_s / 20, 0.1))
    return result
