"""Which steps and checkpoints a failed audit makes suspect."""

from hypothesis import given
from hypothesis import strategies as st

from everstep.checkpoint.format import Sources
from everstep.recovery.assignment import Member
from everstep.recovery.controller.audit_history import AuditHistory
from everstep.recovery.protocol import Committed


@given(st.lists(st.tuples(st.sets(st.integers(0, 3)), st.sets(st.integers(0, 3))), min_size=1, max_size=20))
def test_no_unaudited_step_precedes_the_first_suspect_step(commits):
    history, members = AuditHistory(), tuple(Member(replica, 0) for replica in range(4))
    for step, (audited, idle) in enumerate(commits, 1):
        fields = {"audited_replicas": tuple(audited), "idle_replicas": tuple(idle)}
        history.record_commit(Committed(members[0], step, 99, 1, 0, 0, 0, None, {}, members, (), **fields))
    for replica in range(4):
        last_audit = max(
            (step for step, (audited, _) in enumerate(commits, 1) if replica in audited), default=0
        )
        suspect = [
            step for step, (_, idle) in enumerate(commits, 1) if step >= last_audit and replica not in idle
        ]
        assert history.first_suspect_steps.get(replica) == min(suspect, default=None)


@given(st.lists(st.integers(0, 20), max_size=4), st.integers(0, 6), st.integers(0, 21))
def test_a_checkpoint_is_a_source_unless_a_rollback_undid_its_step(rollback_steps, branch, step):
    sources = Sources("url", branch=2).roll_back(*rollback_steps)
    is_of_this_run = 2 <= branch <= 2 + len(rollback_steps)
    expected = is_of_this_run and all(step <= limit for limit in rollback_steps[branch - 2 :])
    assert sources.includes(branch, step) == expected


def test_an_absent_replica_does_not_hold_back_the_others_target():
    history = AuditHistory({0: 200, 1: 200, 2: 11}, oldest_checkpoint_step=10)
    targets = history.get_targets(present=[0, 1], absent=[2])
    assert (targets.trusted_step, targets.absent_step, targets.is_staggered) == (199, 10, False)
