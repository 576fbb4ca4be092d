"""Training under DDP with `dcp.async_save`. A third argument `overlapped` makes staging async too."""

import contextlib
import shutil
import sys
import time

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from saving_workload import Training
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.nn.parallel import DistributedDataParallel
from workload import MAX_STEP_COUNT, MICRO_BATCHES_PER_REPLICA

training, overlapped = Training(), sys.argv[3] == "overlapped"
dist.init_process_group("gloo")
rank, saving_group = dist.get_rank(), dist.new_group()
model = DistributedDataParallel(training.model, gradient_as_bucket_view=True)
options = StagingOptions(
    use_pinned_memory=False, use_shared_memory=True, use_async_staging=overlapped, use_non_blocking_copy=False
)
stager, planner = DefaultStager(options), dcp.DefaultSavePlanner(enable_plan_caching=True)
upload = staging = blocked_s = None

for step in range(1, MAX_STEP_COUNT):
    training.optimizer.zero_grad()
    for part in range(MICRO_BATCHES_PER_REPLICA):
        with model.no_sync() if part < MICRO_BATCHES_PER_REPLICA - 1 else contextlib.nullcontext():
            training.loss(model, training.batch(step, rank * MICRO_BATCHES_PER_REPLICA + part)).backward()
    if blocked_s is not None:
        started = time.perf_counter()
        if staging:
            staging.result()
        training.log("blocked", step - 1, seconds=blocked_s + time.perf_counter() - started)
        blocked_s = None
    training.optimizer.step()
    training.log("step", step)
    if step % training.shape.period == 0:
        if upload:
            upload.result()  # not counted as blocking
        if rank == 0:
            shutil.rmtree(training.directory / f"dcp-{step - 3 * training.shape.period}", ignore_errors=True)
        started = time.perf_counter()
        state = {"model": training.model.state_dict(), "optimizer": training.optimizer.state_dict()}
        upload = dcp.async_save(
            state,
            checkpoint_id=training.directory / f"dcp-{step}",
            process_group=saving_group,
            async_stager=stager,
            planner=planner,
        )
        if overlapped:
            staging, upload = upload.staging_completion, upload.upload_completion
        blocked_s = time.perf_counter() - started
        upload.add_done_callback(lambda done, step=step: done.exception() or training.log("durable", step))
