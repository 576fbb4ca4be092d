"""The workload under everstep."""

import sys

from workload import MAX_STEP_COUNT, WORKLOADS, Training

from everstep.trainer import Job

workload = WORKLOADS[sys.argv[1]]
training = Training((workload.ranks,) if workload.ranks > 1 else ())
count = workload.replicas * workload.micro_batches
job = Job(
    training.model,
    training.optimizer,
    training.batch,
    global_batch_size=count * workload.rows * workload.ranks,
    micro_batch_size=workload.rows,
)
for step in job.steps(total=MAX_STEP_COUNT):
    computed = 0
    for batch in step.batches():
        step.backward(training.loss(training.model, batch))
        computed += 1
    training.optimizer.step()
    if step.number > 1:  # a restarted replica replays step 1 as a warm-up, which commits nothing
        training.log_commit(step.number, count, working=computed >= workload.micro_batches)
