"""The workload under FSDP2's own HSDP. A third argument, `deferred`, keeps whole gradients until the last."""

import os
import sys

from workload import MAX_STEP_COUNT, WORKLOADS, Training, share_gpus

workload = WORKLOADS[sys.argv[1]]
share_gpus()
training = Training((workload.replicas, workload.ranks))
model, (replica, data_rank) = training.model, divmod(int(os.environ["RANK"]), workload.ranks)
set_sync = model.set_requires_gradient_sync if sys.argv[3:] == ["deferred"] else model.set_requires_all_reduce

for step in range(1, MAX_STEP_COUNT):
    training.optimizer.zero_grad()
    for part in range(workload.micro_batches):
        set_sync(part == workload.micro_batches - 1)
        batch = training.batch(step, replica * workload.micro_batches + part, data_rank)
        (training.loss(model, batch) / workload.micro_batches).backward()
    training.optimizer.step()
    training.log_commit(step, workload.replicas * workload.micro_batches, working=True)
