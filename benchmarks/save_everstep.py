"""Training under everstep. Further arguments: the steps between saves, and `idle` to wait during each."""

import sys
import time
from functools import wraps

from saving_workload import Training
from workload import MAX_STEP_COUNT, MICRO_BATCH_SIZE, MICRO_BATCHES_PER_REPLICA, REPLICAS

from everstep.recovery.replica.snapshot import SnapshotStager
from everstep.trainer import Job

training, period, idle = Training(), int(sys.argv[3]), sys.argv[4] == "idle"
spans: list[tuple[float, float]] = []


def timed(method):
    @wraps(method)
    def call(*arguments, **options):
        started, outer = time.perf_counter(), len(spans)
        method(*arguments, **options)
        spans[outer:] = [(started, time.perf_counter())]

    return call


# All that a snapshot does on the training thread.
SnapshotStager.capture, SnapshotStager.start_copy, SnapshotStager.wait = map(
    timed, (SnapshotStager.capture, SnapshotStager.start_copy, SnapshotStager.wait)
)

job = Job(
    training.model,
    training.optimizer,
    training.batch,
    global_batch_size=REPLICAS * MICRO_BATCHES_PER_REPLICA * MICRO_BATCH_SIZE,
    micro_batch_size=MICRO_BATCH_SIZE,
)
for step in job.steps(total=MAX_STEP_COUNT):
    last = step.number - 1
    is_saving = last > 0 and last % period == 0
    for batch in step.batches():
        while is_saving and idle and not (training.directory / f"go-{last}").exists():
            time.sleep(0.05)
        step.backward(training.loss(training.model, batch))
    training.optimizer.step()
    if is_saving:
        training.log("blocked", last, seconds=sum(end - start for start, end in spans))
    spans.clear()
    training.log("step", step.number)
