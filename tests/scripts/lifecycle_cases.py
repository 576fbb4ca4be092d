"""Scripts that use `once`, `stop`, `is_leader` and the code after the loop, for `test_job_lifecycle.py`."""

import atexit
import os
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import psutil
import torch
from common import (
    BATCH_SIZES,
    dataset,
    get_member,
    is_first_call,
    kill_self,
    model,
    optimizer,
    run_case,
    train_step,
)
from quorums import wait_for_replicas

from everstep.recovery.replica import state_transfer
from everstep.trainer import Job


def create_job():
    return Job(model, optimizer, dataset, **BATCH_SIZES)


def transfer_state_slowly():
    split_into_chunks = state_transfer._split_into_chunks

    def split_slowly(tensors):
        for chunk in split_into_chunks(tensors):
            time.sleep(0.05)
            yield chunk

    mock.patch.multiple(state_transfer, CHUNK_BYTES=4, _split_into_chunks=split_slowly).start()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    job = Job(model, optimizer, dataset, **BATCH_SIZES)
    for step in job.steps(total=8):
        for batch in step.batches():
            step.backward(model(batch).square().mean())
        optimizer.step()
        if step.number == 3:
            wait_for_replicas(job, 2)


def warm_up_slowly():
    """A restarted replica's first forward lasts until the other is in step 30, and 11 s more."""
    job = create_job()
    for step in job.steps(total=40):
        for batch in step.batches():
            if step.number == 1 and get_member(job).incarnation:
                while not Path("reached-step-30").exists():
                    time.sleep(0.05)
                time.sleep(11)
            step.backward(model(batch).square().mean())
        optimizer.step()
        if step.number == 30:
            Path("reached-step-30").touch()
            wait_for_replicas(job, 2)


def initialize_by_pid():
    torch.manual_seed(os.getpid())
    model.reset_parameters()
    for step in create_job().steps(total=3):
        train_step(step)
    Path(f"weights{os.getpid()}").write_text(str(model.weight.tolist()))


def die_inside_once():
    def evaluate():
        if os.environ["RANK"] == "0" and is_first_call("killed"):
            kill_self()
        if job.is_leader:
            with Path("evaluations").open("a") as file:
                print("evaluated", file=file)
        return {"pid": os.getpid(), "weight": model.weight.detach()}

    job = create_job()
    result_before_loop = job.once(os.getpid)
    for step in job.steps(total=6):
        train_step(step)
        if step.number == 2:
            result = job.once(evaluate)
            assert torch.equal(result["weight"], model.weight)
        if step.number == 3:
            wait_for_replicas(job, 3)
    Path(f"result{os.getpid()}").write_text(str((result_before_loop, job.once(os.getpid))))


def hang_inside_once():
    job = create_job()
    for step in job.steps(total=1):
        train_step(step)
        job.once(lambda: time.sleep(600))


def call_once_on_leader_only():
    job = create_job()
    for step in job.steps(total=2):
        train_step(step)
        if job.is_leader:
            job.once(print)


def stop_in_step_4(total, caller=None):
    """`caller` is "all", "leader", or None if no process calls `job.stop()`."""
    job = create_job()
    for step in job.steps(total=total):
        train_step(step)
        if step.number == 4 and (caller == "all" or (caller == "leader" and job.is_leader)):
            job.stop()
    assert step.number == 4


def print_role():
    job = create_job()
    for step in job.steps(total=8):
        train_step(step)
        print(f"[bold]{step.number}[/bold] led" if job.is_leader else "followed")
        if step.number == 4:
            wait_for_replicas(job, 3)


def die_after_loop():
    job = create_job()
    for step in job.steps(total=3):
        train_step(step)
    if job.is_leader:
        if is_first_call("killed"):
            kill_self()
        time.sleep(1)
        os.unclosed_file = Path("export").open("w")  # noqa: SIM115 (only the exit may flush it)
        os.unclosed_file.write("the weights")
        atexit.register(Path("at exit").touch)


def rejoin_after_last_step():
    job = create_job()
    for step in job.steps(total=3):
        train_step(step)
        if step.number == 3:
            wait_for_replicas(job, 2)  # the killed replica is back, but there is no step left to join
    Path(f"after{get_member(job).replica}").touch()


def misuse_loop(mistake):
    job = create_job()
    for step in job.steps(total=3):
        train_step(step)
        if mistake == "break":
            break
        if mistake == "exit":
            sys.exit()
        job.once(object)
    Path("after").touch()


def check_for_leaks():
    def count_threads_and_descriptors():
        return psutil.Process().num_threads(), psutil.Process().num_fds()

    def count_store_keys():
        return job._client.call_store(lambda store: store.num_keys())

    job = create_job()
    for step in job.steps(total=200):
        train_step(step)
        job.once(int)
        if step.number % 5 == 0:
            wait_for_replicas(job, 3)
        if job.is_leader and step.number == 3:
            limits = count_threads_and_descriptors()
        if job.is_leader and step.number == 50:
            key_count = count_store_keys()
    if job.is_leader:
        assert count_store_keys() < key_count + 20
        while any(
            count > limit for count, limit in zip(count_threads_and_descriptors(), limits, strict=True)
        ):
            time.sleep(0.05)


def open_log_on_first_leader_only():
    global log  # so that the error is a plain NameError, as in a script without functions
    job = create_job()
    if job.is_leader:
        log = Path("log").open("w")  # noqa: SIM115
    for step in job.steps(total=20):
        train_step(step)
        if job.is_leader and step.number % 3 == 0:
            print(step.loss, file=log)


def catch_error_from_once():
    def evaluate():
        model.eval()
        Path("no/such/directory").write_text("")

    job = create_job()
    for step in job.steps(total=3):
        train_step(step)
        try:
            job.once(evaluate)
        except OSError:
            step.record("failed", 1)


def record_on_slow_leader():
    def record_step_number():
        step.record("once", step.number)

    job = create_job()
    for step in job.steps(total=3):
        train_step(step)
        if job.is_leader:
            time.sleep(0.3)  # so that another replica claims the call
        job.once(record_step_number)
        if job.is_leader:
            time.sleep(0.3)
            step.record("leader", step.number)


def die_in_background_save():
    def save():
        time.sleep(0.5)
        if is_first_call("killed"):
            kill_self()
        Path("saved").touch()

    job = create_job()
    for step in job.steps(total=2):
        train_step(step)
    if job.is_leader:
        threading.Thread(target=save).start()


run_case(globals())
