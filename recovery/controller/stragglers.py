"""Distinguishes a persistently slow replica from one that had a few slow steps."""

from collections.abc import Collection, Mapping
from statistics import median_low

from msgspec import Struct, field

SLOW_RATIO = 1.5  # of a replica's micro-batch duration to the median
MIN_SLOW_STEPS = 10  # consecutive
MIN_LOST_S = 1.0  # summed over those steps, for one micro-batch of each
DEMOTION_FACTOR = 10  # a demotion lasts this many times the steps that the detection took


class StragglerDetector(Struct):
    """Every dict is keyed by replica."""

    streaks: dict[int, tuple[int, float]] = field(default_factory=dict)  # slow step count, seconds lost
    detection_counts: dict[int, int] = field(default_factory=dict)
    demoted_until_steps: dict[int, int] = field(default_factory=dict)

    def find_stragglers(
        self, step: int, durations_s: Mapping[int, float], spares: Collection[int]
    ) -> dict[int, float]:
        """Record a step's micro-batch durations, and return the slowdown ratio of each new straggler."""
        working_durations_s = [seconds for replica, seconds in durations_s.items() if replica not in spares]
        median_s = median_low(working_durations_s or [0.0])
        stragglers = {}
        for replica, duration_s in durations_s.items():
            step_count, lost_s = self.streaks.pop(replica, (0, 0.0))
            if not duration_s > SLOW_RATIO * median_s > 0:
                continue
            step_count += 1
            lost_s = lost_s + duration_s - median_s
            # The threshold doubles, so that a lane whose own work is slow is reassigned ever more rarely.
            detection_count = self.detection_counts.get(replica, 0)
            if step_count >= MIN_SLOW_STEPS * 2**detection_count and lost_s >= MIN_LOST_S:
                self.detection_counts[replica] = detection_count + 1
                self.demoted_until_steps[replica] = step + DEMOTION_FACTOR * step_count
                stragglers[replica] = duration_s / median_s
            else:
                self.streaks[replica] = (step_count, lost_s)
        return stragglers

    def is_demoted(self, replica: int, step: int) -> bool:
        return step < self.demoted_until_steps.get(replica, 0)

    def reset_replica(self, replica: int) -> None:
        for records in (self.streaks, self.detection_counts, self.demoted_until_steps):
            records.pop(replica, None)
