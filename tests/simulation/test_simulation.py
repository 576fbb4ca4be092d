"""Seeded schedules of crashes, delays and lost replies. `make soak` runs 4,000."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import pytest
from cluster_layout import GRID, MULTI_HOST, SINGLE_ROW
from fault_schedule import FAULT_KINDS
from msgspec import msgpack, structs
from simulation import simulate_schedule

from everstep.recovery import protocol, store_client
from everstep.recovery.controller import coordinator
from everstep.recovery.controller.failure_detector import FailureDetector
from everstep.recovery.replica import audit, rendezvous, transaction
from everstep.recovery.replica.channel import Channel
from everstep.recovery.replica.client import ControllerClient
from everstep.recovery.replica.group_pool import GroupPool
from everstep.recovery.replica.manager import ReplicaManager
from everstep.recovery.replica.plan import Plan
from everstep.recovery.replica.relay import Relay
from everstep.recovery.replica.transaction import Transaction

SEEDS = range(20)
SEARCH_SEEDS = range(500)  # a search for an outcome, or for a mutation's failure, ends at the first match

count_outcomes = cache(simulate_schedule)


def test_every_schedule_ends_fault_free_and_ejects_only_targets():
    for seed in SEEDS:
        assert count_outcomes(seed)["event finished"]


@pytest.mark.parametrize(
    "outcome",
    [
        *(f"ejected as {cause}" for cause in ("died", "hung", "unreachable", "corrupt", "non-finite")),
        *(f"event {kind}" for kind in ("service_restarted", "host_lost", "fenced", "drained")),
        *(f"event {kind}" for kind in ("paused", "restarting", "rejoined")),
        "reductions over several columns and pieces",
        "forwarded sums",
        "drains that posted dummies",
        "reused groups",
        "groups reconnected after an error",
        "commits during a joiner's slow connect",
        "state transfers along a column",
        "relayed state transfers",
        "single failure",
        "lane group",
        "fault on host 0 of a replica",
        "fault on host 1 of a replica",
    ],
)
def test_a_correct_schedule_reaches_an_outcome(outcome):
    assert any(count_outcomes(seed)[outcome] for seed in SEARCH_SEEDS)


def test_a_schedule_is_deterministic():
    assert list(map(simulate_schedule, range(4))) == list(map(count_outcomes, range(4)))


# Each mutation takes the original attribute and returns its replacement.


def return_constant(value):
    return lambda _original: lambda *_: value


def resume_before_all_reconnect(original):
    def handle_report(membership, report, now):
        actions = original(membership, report, now)
        membership.disconnected.clear()
        return actions

    return handle_report


def drop_reassigned_micro_batches(_original):
    return lambda step_plan, replica_rank: list(step_plan.get_own_lane(replica_rank))


def reverse_group_sizes(original):
    return lambda count, group_sizes, *arguments: original(count, group_sizes[::-1], *arguments)


def skip_restoring_last_decision(original):
    return lambda client, call, key, _cache_name: original(client, call, key, None)


def ignore_failed_transfer(original):
    def transfer_state(manager):
        if not original(manager):
            manager.step = manager.rendezvous.step
        return True

    return transfer_state


def expire_keys_one_step_early(_original):
    def schedule_key_deletion(manager, keys):
        manager._expiring_keys.setdefault(manager.step - 1, []).extend(keys)

    return schedule_key_deletion


def skip_leader_election(_original):
    def wait_for_leadership(manager):
        manager.client.wait_until(lambda: manager.client.quorum.is_finished, "the end of the loop")
        return True

    return wait_for_leadership


def invert_recheck_result(original):
    def check_finite(step_transaction, index):
        return not (yield from original(step_transaction, index))

    return check_finite


def skip_closed_channel_check(_original):
    def wait_for_transfers(channel, timeout_s):
        channel._wait(channel._pending_sends, timeout_s)
        channel._wait(channel._pending_receives, timeout_s)

    return wait_for_transfers


def reuse_partly_held_groups(original):
    def choose_grid(quorum, requests, group_sizes):
        held_ids = {held.id for request in requests for held in request.held_groups}

        def add_groups_of_peers(request):
            claimed_groups = (
                rendezvous.HeldGroup(group.id, group.members.index(request.member), len(group.members))
                for group in quorum.grid.get_groups_of(request.member)
                if group.id in held_ids
            )
            return structs.replace(request, held_groups=(*request.held_groups, *claimed_groups))

        return original(quorum, list(map(add_groups_of_peers, requests)), group_sizes)

    return choose_grid


def publish_only_first_quorums(original):
    def publish_quorum(relay, encoded_quorum):
        if msgpack.decode(encoded_quorum, type=protocol.Quorum).quorum_id <= 1:
            original(relay, encoded_quorum)

    return publish_quorum


# A member that misses the result of a rendezvous does not hold its groups.
MISSED_DECISION = "did not receive the commit decision|votes cover|a healthy group is reconnected"
WRONG_WEIGHTS = "differs from the fault-free"
STALLED = "wrongly ejected|is stuck|wait for each other|fewer than min_replicas"


class Mutation(NamedTuple):
    """The last two fields restrict the search to the schedules that are likely to detect the mutation."""

    owner: object
    name: str
    mutate: Callable
    expected_error: str
    fault_kinds: tuple[str, ...] = FAULT_KINDS
    topology: str = SINGLE_ROW


MUTATIONS = [
    Mutation(coordinator, "handle_report", resume_before_all_reconnect, MISSED_DECISION, ("controller",)),
    Mutation(Plan, "get_micro_batches", drop_reassigned_micro_batches, "votes cover micro-batches"),
    Mutation(transaction, "plan_step", reverse_group_sizes, WRONG_WEIGHTS, topology=GRID),
    Mutation(
        audit, "compare_digests", return_constant(audit.AuditResult("passed")), WRONG_WEIGHTS, ("corrupt",)
    ),
    Mutation(FailureDetector, "detect_failures", return_constant([]), "is stuck", ("hang",)),
    Mutation(protocol.Quorum, "invalidates", return_constant(False), STALLED, ("kill",)),
    Mutation(ControllerClient, "_call_once", skip_restoring_last_decision, MISSED_DECISION, ("controller",)),
    Mutation(ControllerClient, "_abort_stale_decision", return_constant(None), STALLED),
    Mutation(ControllerClient, "notify_waiters", return_constant(None), STALLED),
    Mutation(store_client, "_RESEND_BUFFER_LENGTH", lambda _original: 0, STALLED, ("controller",)),
    Mutation(
        ReplicaManager,
        "_transfer_state",
        ignore_failed_transfer,
        f"{WRONG_WEIGHTS}|{MISSED_DECISION}|diverged",
        ("kill",),
    ),
    Mutation(ReplicaManager, "schedule_key_deletion", expire_keys_one_step_early, f"own ejection|{STALLED}"),
    Mutation(ReplicaManager, "_wait_for_leadership", skip_leader_election, "two leaders"),
    Mutation(Transaction, "_check_finite", invert_recheck_result, r"EndRun\(exit_code=[^0]", ("nan",)),
    Mutation(Channel, "drain", return_constant(None), f"mismatched messages|{STALLED}", ("kill",), GRID),
    Mutation(Channel, "wait_for_transfers", skip_closed_channel_check, "without the data", ("kill",), GRID),
    Mutation(
        rendezvous, "_choose_grid", reuse_partly_held_groups, "does not hold a group", ("connection reset",)
    ),
    Mutation(
        GroupPool, "get_held_groups", return_constant([]), "a healthy group is reconnected", topology=GRID
    ),
    Mutation(GroupPool, "is_ready_for", return_constant(True), "before it has connected"),
    Mutation(Relay, "publish_quorum", publish_only_first_quorums, STALLED, topology=MULTI_HOST),
]


@pytest.mark.parametrize("mutation", MUTATIONS, ids=lambda mutation: mutation.name)
def test_the_simulation_detects_a_mutation(monkeypatch, mutation):
    owner, name, mutate, expected_error, fault_kinds, topology = mutation
    monkeypatch.setattr(owner, name, mutate(getattr(owner, name)))
    with pytest.raises(AssertionError, match=expected_error):
        for seed in SEARCH_SEEDS:
            simulate_schedule(seed, topology, fault_kinds)
