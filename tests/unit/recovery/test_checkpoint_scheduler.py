"""The snapshot and write schedulers, against a model of the replicas and the checkpoint writer."""

import random

from hypothesis import given
from hypothesis import strategies as st

from everstep.checkpoint.format import Header
from everstep.recovery import protocol
from everstep.recovery.assignment import Member
from everstep.recovery.controller.actions import EndRun, LogEvent, PublishSnapshot
from everstep.recovery.controller.checkpoint_scheduler import CheckpointPolicy, CheckpointScheduler
from everstep.recovery.controller.write_scheduler import MAX_WRITER_DEATHS
from everstep.recovery.protocol import Committed, SnapshotRequest, Staged, Tick, WriteRequest, WriterIdle

MEMBER = Member(0, 0)


class SimulatedJob:
    """Two replicas, whose reports reach the controller late, and a writer."""

    def __init__(self, every_steps=None, memory_every_steps=None):
        self.intervals = [interval for interval in (every_steps, memory_every_steps) if interval]
        self.scheduler = CheckpointScheduler.create(
            CheckpointPolicy(Header(0, 1), (("a", "b", "c"),), every_steps, memory_every_steps, 1e9)
        )
        self.snapshot_request = SnapshotRequest()
        self.write_request = None
        self.end = None
        self.now = self.step = self.last_lease_number = 0
        self.slots = {}
        self.queue = [WriterIdle(1), protocol.LoopStarted(MEMBER, {})]
        self.saved = []
        self.logged = []

    def deliver_reports(self, count=1000):
        for _ in range(min(count, len(self.queue))):
            for action in self.scheduler.handle(self.queue.pop(0), self.now):
                match action:
                    case SnapshotRequest():
                        self.snapshot_request = action
                    case PublishSnapshot(slot, manifest):
                        self.slots[slot] = manifest.header.step
                    case WriteRequest():
                        assert self.write_request is None and self.slots[action.slot] == action.step
                        self.write_request = action
                    case LogEvent(event):
                        self.logged.append((event.kind, event.step))

    def stage_snapshot(self, lease, stripes, report_count, **fields):
        newest = max(self.slots.values(), default=None)
        self.slots.pop(lease.slot, None)
        assert newest is None or newest in self.slots.values(), "the newest snapshot is overwritten"
        assert not self.write_request or self.write_request.slot != lease.slot, (
            "the writer's snapshot is overwritten"
        )
        self.last_lease_number = lease.number
        self.queue += [
            Staged(MEMBER, lease.number, self.step, 0, s, stripes, **fields) for s in range(report_count)
        ]

    def run_step(self, seconds=1, report_count=2, **fields):
        self.now += seconds
        self.step += 1
        self.queue += [Committed(MEMBER, self.step, 0, 0, 0, 0, 0, None, {}, (), ()), Tick()]
        if lease := self.snapshot_request.choose_lease(self.step, self.last_lease_number, self.intervals):
            self.stage_snapshot(lease, 2, report_count, **fields)

    def complete_write(self, outcome="saved", seconds=1.0):
        if write_request := self.write_request:
            self.write_request = None
            if outcome == "saved":
                self.saved.append(write_request.step)
                self.queue.append(protocol.Saved(write_request.step, "", 0, 0, None, seconds))
            elif outcome == "failed":
                self.queue.append(protocol.SaveFailed(write_request.step, "no room"))
            self.queue.append(WriterIdle(1))

    def finish_run(self, outcome="saved"):
        self.step += 1
        self.queue.append(protocol.Finished(MEMBER, self.step, "", ()))
        self.deliver_reports()
        self.stage_snapshot(self.snapshot_request.get_next_lease(self.last_lease_number), 1, 1)
        self.queue.append(EndRun(0))
        for _ in range(2 * MAX_WRITER_DEATHS + 2):
            self.deliver_reports()
            self.end = self.end or self.scheduler.close(EndRun(0), waited_s=0)
            assert self.end is None or self.write_request is None
            self.complete_write(outcome)


@given(st.none() | st.integers(1, 4), st.none() | st.integers(1, 4), st.integers())
def test_faults_never_lose_the_newest_snapshot_or_the_last_save(every, memory_every, seed):
    rng = random.Random(seed)
    job = SimulatedJob(every, memory_every)
    for _ in range(80):
        job.run_step(
            rng.choice([0.1, 30]), rng.choice([2, 2, 1]), stripe_checksum=rng.choice([b"", b"", b"odd"])
        )
        job.deliver_reports(rng.choice([0, 3, 1000]))
        if rng.random() < 0.3:
            job.complete_write(rng.choice(["saved", "failed", "died"]))
        if rng.random() < 0.05:
            job.queue.append(protocol.Requested("save"))
    job.finish_run()
    assert (job.end, job.saved[-1]) == (EndRun(0), job.step)
    assert job.saved == sorted(set(job.saved))


def run_steps(job, steps, write_s=1.0, **fields):
    for _ in range(steps):
        job.deliver_reports()
        job.run_step(**fields)
        job.deliver_reports()
        job.complete_write(seconds=write_s)
    return [step for kind, step in job.logged if kind == "snapshot"]


def test_every_steps_fixes_the_durable_interval():
    job = SimulatedJob(every_steps=5)
    assert len(run_steps(job, 200)) > 60
    assert job.saved == list(range(5, 201, 5))


def test_default_intervals_follow_the_measured_costs():
    cheap = SimulatedJob()
    expensive = SimulatedJob()
    snapshots = (
        run_steps(cheap, 2000, write_s=0.1, busy_s=0.001),
        run_steps(expensive, 2000, write_s=8, busy_s=0.25),
    )
    assert 2 <= 2000 / len(snapshots[0]) <= 4 and 45 <= 2000 / len(snapshots[1]) <= 55
    assert (
        60 <= cheap.saved[2] - cheap.saved[1] <= 65 and 400 <= expensive.saved[2] - expensive.saved[1] <= 405
    )


def test_an_inconsistent_snapshot_is_never_published():
    job = SimulatedJob(every_steps=1)
    run_steps(job, 5, stripe_checksum=b"odd")
    assert (job.slots, job.saved) == ({}, [])
    assert ("snapshot_failed", 5) in job.logged


def test_the_final_snapshot_never_mixes_two_leaders():
    scheduler = CheckpointScheduler.create(
        CheckpointPolicy(Header(0, 2), (("a", "b", "c"),), None, None, 1e9)
    )
    lease = scheduler.handle(protocol.Finished(MEMBER, 5, "", ()), 0)[0].leases[0].number
    reports = [(MEMBER, 0), (Member(1, 0), 1), (Member(1, 0), 0)]
    actions = [scheduler.handle(Staged(member, lease, 5, rank, 0, 1), 0) for member, rank in reports]
    assert [any(isinstance(action, PublishSnapshot) for action in batch) for batch in actions] == [
        False,
        False,
        True,
    ]


def test_a_failed_last_save_fails_the_run():
    for outcome, expected_message in (("failed", "no room"), ("died", "the writer died")):
        job = SimulatedJob()
        job.finish_run(outcome)
        assert job.end.exit_code == 1 and expected_message in job.end.message
