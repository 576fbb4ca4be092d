"""Attributes a repeating error of the cross-replica communicator to the replica where it originates."""

from collections import Counter
from collections.abc import Iterable

from msgspec import Struct, field

from everstep.recovery.assignment import Member
from everstep.recovery.protocol import ReconfigureRequest

MAX_COMMUNICATOR_EJECTIONS = 3  # with no commit in between, before the error counts as common to all replicas
MAX_FAILED_QUORUMS = 10  # before a replica is ejected, even if the replicas never stop to wait
_MIN_REPORT_COUNT = 3
_MIN_REPORT_SHARE = 0.75


class CommunicatorErrors(Struct):
    """A rank reports its error before it closes its connections, so its report precedes its peers'."""

    ejection_count: int = 0  # since the last commit
    _reports: list[ReconfigureRequest] = field(default_factory=list)  # the first of each failed quorum

    @property
    def is_repeating(self) -> bool:
        return len(self._reports) >= _MIN_REPORT_COUNT

    @property
    def is_over_budget(self) -> bool:
        return len(self._reports) >= MAX_FAILED_QUORUMS

    def record_report(self, report: ReconfigureRequest) -> None:
        if report.error is not None and all(report.quorum_id != known.quorum_id for known in self._reports):
            self._reports.append(report)

    def record_ejection(self) -> None:
        if self.is_repeating:
            self.ejection_count += 1

    def record_commit(self, participants: Iterable[Member]) -> None:
        """Discard the errors among `participants`. Those that involve an absent replica may recur."""
        self.ejection_count = 0
        if self._reports:
            connected = set(participants)
            self._reports = [
                report for report in self._reports if not connected.issuperset(report.participants)
            ]

    def discard_explained(self, members: Iterable[Member]) -> None:
        """Discard the errors of communicators with a participant that is no longer in `members`."""
        if self._reports:
            remaining = set(members)
            self._reports = [report for report in self._reports if remaining.issuperset(report.participants)]

    def find_origin(self) -> tuple[Member, str] | None:
        """Return the member that reported first in most failed quorums, and the summary for its ejection."""
        for member, report_count in Counter(report.member for report in self._reports).most_common(1):
            if report_count >= max(_MIN_REPORT_COUNT, _MIN_REPORT_SHARE * len(self._reports)):
                error = next(report.error for report in reversed(self._reports) if report.member == member)
                return (
                    member,
                    f"its communicator with the other replicas failed {report_count} times: {error}",
                )
        return None

    def get_latest_joined(self) -> tuple[Member, str]:
        """Return the latest member to join, and a summary. Use this if `find_origin` finds none."""
        report = self._reports[-1]
        return report.participants[-1], f"the communicator keeps failing, and it joined last: {report.error}"
