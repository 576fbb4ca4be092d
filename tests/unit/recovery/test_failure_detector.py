"""Timeouts that are too long, and message orders that are too rare, to test with real processes."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from everstep.recovery.assignment import Member
from everstep.recovery.controller.actions import LogEvent
from everstep.recovery.controller.config import ControllerConfig
from everstep.recovery.controller.coordinator import Coordinator
from everstep.recovery.controller.failure_detector import MAX_HANGS, FailureDetector
from everstep.recovery.controller.handlers import handle_report
from everstep.recovery.controller.membership import Membership, RunPhase
from everstep.recovery.controller.placement import PlacementSpec
from everstep.recovery.controller.replicas import ReplicaLifecycle
from everstep.recovery.protocol import (
    ActivityPhase,
    Heartbeat,
    Quorum,
    Ready,
    ReconfigureRequest,
    ReplicaProgress,
    Tick,
)


def test_repeated_hangs_extend_the_timeout_then_end_the_run():
    config = ControllerConfig(1, PlacementSpec.spread_evenly(1, 1), 9, 1800, 21600, skip_steps=(2,))
    membership = Membership.create(config)
    detector = FailureDetector()
    (record,) = membership.replicas
    record.status = ReplicaLifecycle.READY
    membership.phase = RunPhase.TRAINING
    membership.quorum = Quorum(1, (record.member,))
    now = 0
    waits = []
    failures = []
    for _ in range(MAX_HANGS):
        for membership.step in range(1, 7):
            detector.on_commit(membership, now)
        started_at = now
        while not (detections := detector.detect_failures(membership, now)):
            now += 0.5
            detector.record_progress(
                ReplicaProgress(record.member, ActivityPhase.LOADING, 0, 1), record, membership.config, now
            )
        detector.progress_records.clear()
        waits.append(now - started_at)
        failures.append(detections[0].failure)
    assert all(later > 2.9 * earlier for earlier, later in pairwise(waits))
    assert [failure.cause for failure in failures] == ["hung"] * (MAX_HANGS - 1) + ["refused"]
    assert "step 7 hangs" in failures[-1].summary and "skip_steps=[2,7]" in failures[-1].summary


@pytest.mark.parametrize("boots", [(1, 2, 2), (2, 1, 2)], ids=["before its successor's", "after"])
def test_a_late_heartbeat_of_a_dead_host_ejects_only_once(boots):
    config = ControllerConfig(2, PlacementSpec.spread_evenly(2, 2), 9, 1800, 21600, host_count=2)
    coordinator = Coordinator.create(config, None)
    logged = []
    late_heartbeat = Heartbeat(
        "b", 1, 1, progress_reports=(ReplicaProgress(Member(1, 0), ActivityPhase.WAITING_FOR_REPLICAS, 0, 1),)
    )

    def run_one_second(*reports):
        coordinator.now += 1
        for report in (Heartbeat("a", 1), *reports, Tick()):
            logged.extend(
                action.event.kind for action in coordinator.handle(report) if isinstance(action, LogEvent)
            )

    run_one_second(Heartbeat("b", 1, 1))
    run_one_second(late_heartbeat, Ready(Member(0, 0), {}), Ready(Member(1, 0), {}))
    run_one_second()
    run_one_second()
    for boot in boots:
        run_one_second(late_heartbeat if boot == 1 else Heartbeat("b", 2, boot))
    assert [kind for kind in logged[logged.index("host_lost") :] if "placed" not in kind] == [
        "host_lost",
        "ejected",
        "fenced",
        "host_back",
    ]
    assert coordinator.membership.hosts.by_name["b"].members == [Member(1, 1)]


class SimulatedJob:
    """Three lanes and `spare_count` spares with default config. An ejected replica is back at once."""

    def __init__(self, spare_count=0):
        replica_count = 3 + spare_count
        config = ControllerConfig(
            replica_count,
            PlacementSpec.spread_evenly(replica_count, 1),
            9,
            1800,
            21600,
            spare_count,
            lane_count=3,
        )
        self.membership = Membership.create(config)
        self.membership.hosts.racks.lane_groups = (3,)
        self.detector = FailureDetector()
        self.now = 0.0
        self.progress_count = 0
        self.members = tuple(record.member for record in self.membership.replicas)
        self.membership.phase = RunPhase.TRAINING
        self.membership.quorum = Quorum(1, self.members)
        for index, record in enumerate(self.membership.replicas):
            record.status = ReplicaLifecycle.READY
            record.step_count = 1
            record.lane = index if index < 3 else None

    def run_step(self, stalled=(), stall_s=0.0, phase=ActivityPhase.LOADING):
        """Return the seconds until each ejection, in a step in which the `stalled` replicas block."""
        stalled = set(stalled)
        started_at = self.now
        ejections = []
        self.progress_count += 2
        while stalled and self.now - started_at < stall_s:
            self.send_progress(self.progress_count, dict.fromkeys(stalled, phase))
            for detection in self.detector.detect_failures(self.membership, self.now):
                stalled.remove(detection.member.replica)
                ejections.append(self.now - started_at)
        self.send_progress(self.progress_count + 1, {})
        self.membership.step += 1
        self.detector.on_commit(self.membership, self.now)
        return ejections

    def send_progress(self, progress_count, phases):
        self.now += 0.25
        for record in self.membership.replicas:
            progress = ReplicaProgress(
                record.member,
                phases.get(record.member.replica, ActivityPhase.WAITING_FOR_REPLICAS),
                progress_count,
                1,
            )
            self.detector.record_progress(progress, record, self.membership.config, self.now)

    def advance_time(self, seconds):
        self.now += seconds
        self.run_step()
        self.run_step()


@given(st.integers(0, 2), st.data())
def test_six_loader_stalls_cost_at_most_one_restart(spare_count, data):
    job = SimulatedJob(spare_count)
    ejections = []
    for _ in range(6):
        job.advance_time(data.draw(st.sampled_from([0, 30, 600, 4 * 3600])))
        ejections += job.run_step(data.draw(st.sets(st.integers(0, 2 + spare_count), min_size=1)), 10)
    assert len(ejections) <= 1


def test_a_loader_hang_extends_only_the_loader_timeout():
    job = SimulatedJob()

    def measure_detection_s(phase, idle_s=4 * 3600):
        job.advance_time(idle_s)
        (seconds,) = job.run_step([1], 1000, phase)
        return int(seconds)

    assert [measure_detection_s(ActivityPhase.LOADING) for _ in range(3)] == [4, 60, 60]
    assert measure_detection_s(ActivityPhase.COMPUTING) == 4
    assert measure_detection_s(ActivityPhase.LOADING, idle_s=2 * 86400) == 4


@pytest.mark.parametrize(
    ("reporters", "expected"), [([0], 0), ([0, 1, 2], 2)], ids=["one origin", "no origin"]
)
def test_repeated_communicator_errors_eject_without_a_wait(reporters, expected):
    job = SimulatedJob()
    membership = job.membership
    detections = []
    for index in range(20):
        membership.publish_quorum()  # as the request of a waiting replica does
        reporter = job.members[reporters[index % len(reporters)]]
        handle_report(
            membership,
            ReconfigureRequest(reporter, membership.quorum.quorum_id, job.members, "an error"),
            job.now,
        )
        job.send_progress(index, {})
        if detections := job.detector.detect_failures(membership, job.now):
            break
    assert [detection.member.replica for detection in detections] == [expected]
