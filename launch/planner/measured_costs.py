"""The costs that `make bench-cluster` measures. A test compares them with `docs/benchmarks.md`."""

from typing import NamedTuple

REPLICA_COUNT = 523  # of the benchmark's job, with its reserve
RANK_COUNT = 64  # of a replica in that job
PEER_COUNT = 45  # the most of any rank in that job
MAX_DEVIATION_FACTOR = 2.0  # between a value here and the one in the docs


class Measurement(NamedTuple):
    row: str  # the first cell of its row in the table "523 racks"
    value: float


EXCHANGE_PYTHON_S = Measurement("Python time of one rank's exchange at 512 replicas", 0.0479)
EXCHANGE_MESSAGE_COUNT = Measurement(
    "Messages that a rank sends and receives in a step at 512 replicas", 2776
)
COMMIT_S = Measurement("A commit of 512 replicas with heartbeats: from the first vote until all know", 0.207)
RENDEZVOUS_STORE_S = Measurement(
    "The controller's store: CPU time for one membership change of 523 replicas", 0.252
)
RENDEZVOUS_DECISION_S = Measurement(
    "The most CPU time of a replica in that rendezvous, which verifies the requests and decides", 0.00917
)
GROUP_STORE_S = Measurement(
    "The busiest replica's store: CPU time for a new row and column of 64 ranks each", 1.52
)
SILENCE_S = Measurement("From a host's silence to its replica's ejection", 1.6)
