"""Training scripts for the tests in `integration/launch`, `integration/goodput` and `system`."""

import json
import logging
import multiprocessing
import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist
from common import (
    BATCH_SIZES,
    dataset,
    is_first_call,
    kill_self,
    model,
    optimizer,
    run_case,
    train_step,
)
from quorums import wait_for_replicas

from everstep.trainer import Job


def train(total=3, delay_s=0, num_workers=0):
    for step in Job(model, optimizer, dataset, num_workers=num_workers, **BATCH_SIZES).steps(total=total):
        time.sleep(delay_s)
        train_step(step)


def train_until_stopped(num_workers=0):
    train(10**9, delay_s=0.03, num_workers=num_workers)


def sleep_before_loop():
    time.sleep(600)


def skip_job():
    print("hello")


def create_job(**batch_sizes):
    Job(model, optimizer, dataset, **batch_sizes)


def create_job_with_iterable_dataset():
    Job(model, optimizer, torch.utils.data.ChainDataset([]), **BATCH_SIZES)


def import_missing_module():
    import no_such_module  # noqa: F401


def raise_in_loop():
    for step in Job(model, optimizer, dataset, **BATCH_SIZES).steps(total=3):
        train_step(step)
        raise ZeroDivisionError


def raise_after_loop():
    train()
    raise OSError("no space for the export")


def raise_on_rank_1():
    for step in Job(model, optimizer, dataset, **BATCH_SIZES).steps(total=9):
        for batch in step.batches():
            if step.number == 3 and os.environ["RANK"] == "1":
                raise ValueError("a bad sample")
            step.backward(model(batch).square().mean())
        optimizer.step()


def raise_on_broken_host():
    if os.environ.get("IS_BROKEN_HOST"):
        raise FileNotFoundError("a mount is missing")
    train(20)


def use_own_data_loader():
    assert multiprocessing.get_start_method(allow_none=True) is None
    loader = torch.utils.data.DataLoader(dataset, batch_size=30, num_workers=1)
    job = Job(model, optimizer, dataset, **BATCH_SIZES)
    for step in job.steps(total=2):
        train_step(step)
        step.record("sample_count", job.once(lambda: sum(map(len, loader))))


def block_in_last_step():
    for step in Job(model, optimizer, dataset, num_workers=1, **BATCH_SIZES).steps(total=3):
        for batch in step.batches():
            step.backward(model(batch).mean())
        if step.number == 3:  # The loader workers are idle, and `batch` still references shared memory.
            Path(f"waiting{os.getpid()}").touch()
            time.sleep(600)


def kill_own_torchrun():
    dist.init_process_group("gloo")
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    assert store.add(f"starts of rank {os.environ['RANK']}", 1) == 1
    job = Job(model, optimizer, dataset, **BATCH_SIZES)
    for step in job.steps(total=12):
        train_step(step)
        if step.number == 3 and job.is_leader and is_first_call("killed"):
            os.kill(os.getppid(), signal.SIGKILL)  # The parent is torchrun, which hosts `store`.
            time.sleep(60)
        if step.number == 6:
            wait_for_replicas(job, 2)


def fail_every_restart():
    if Path("killed").exists():
        raise RuntimeError("this host is broken")
    job = Job(model, optimizer, dataset, **BATCH_SIZES)
    for step in job.steps(total=5):
        train_step(step)
        if step.number == 2 and job.is_leader and is_first_call("killed"):
            kill_self()
        while step.number == 4 and "gave_up" not in Path("run0/events.jsonl").read_text():
            time.sleep(0.05)


def die_before_loop():
    if is_first_call("killed"):
        kill_self()
    train()


def log_warning(message):
    logging.warning(message)
    train()


def check_huge_pages():
    def count_advised_mappings():
        return Path("/proc/self/smaps").read_text().count(" hg ")

    initial_count = count_advised_mappings()
    _large_tensor = torch.empty(1 << 24)
    assert count_advised_mappings() > initial_count
    train(1)


def count_flight_recorder_entries():
    dist.init_process_group("gloo")
    for step in Job(model, optimizer, dataset, **BATCH_SIZES).steps(total=6):
        train_step(step)
        dist.all_reduce(torch.ones(1))
    entries = json.loads(torch._C._distributed_c10d._dump_fr_trace_json()).get("entries", [])
    Path(f"records-{len(entries)}").touch()


def train_with_gpu_faults():
    """Train until stopped. The file `raise <run id>` injects an Xid, and `pause` blocks replica 1."""
    run_id = os.environ["TORCHELASTIC_RUN_ID"]
    xid_request = Path(f"raise {run_id}")
    for step in Job(model, optimizer, dataset, **BATCH_SIZES).steps(total=10**9):
        time.sleep(0.03)
        if xid_request.exists():
            with Path(os.environ["FAKE_NVML"], "xids").open("a") as file:
                print(xid_request.read_text(), file=file)
            raise RuntimeError("CUDA error")
        while Path("pause").exists() and run_id == "replica-1.0":
            time.sleep(0.05)
        train_step(step)


def train_with_evaluation_and_error(total, error_message):
    job = Job(model, optimizer, dataset, **BATCH_SIZES)
    for step in job.steps(total=total):
        time.sleep(0.03)
        train_step(step)
        step.record("twice", 2 * step.number)
        if step.number == 10:
            job.once(lambda: time.sleep(1))
        if step.number == 25 and job.is_leader and is_first_call("raised"):
            raise ValueError(error_message)
        if step.number in (20, 30):
            wait_for_replicas(job, 2)


def train_with_slow_evaluations():
    """Spend 15 s in `job.once`, on the leader and on all replicas, in each cycle of 600 steps."""

    def compute_for(seconds):
        deadline = time.time() + seconds
        while time.time() < deadline:
            torch.randn(200, 200).svd()

    job = Job(model, optimizer, dataset, num_workers=1, **BATCH_SIZES)
    for step in job.steps(total=10**9):
        train_step(step)
        cycle_index, offset = divmod(step.number, 600)
        delay = time.sleep if cycle_index % 2 else compute_for
        if offset == 100:
            job.once(lambda: delay(15))  # noqa: B023
        if (offset == 300 and job.is_leader) or offset == 500:
            delay(15)


if __name__ == "__main__":
    run_case(globals())
