"""A step of the wall clock, which also moves the boot time that the kernel reports."""

import subprocess
import time

import psutil
import pytest

from everstep.launch.agent.shared_state import ProcessId


@pytest.fixture
def start_process():
    processes = []

    def start():
        processes.append(subprocess.Popen(["sleep", "60"]))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()


def step_clock(monkeypatch, offset_s):
    get_time = time.time
    boot_time = psutil.boot_time() + offset_s
    monkeypatch.setattr(time, "time", lambda: get_time() + offset_s)
    monkeypatch.setattr(psutil._pslinux, "boot_time", lambda: boot_time)


@pytest.mark.parametrize("offset_s", [3600, -3600])
def test_process_id_matches_only_its_process_after_clock_step(start_process, monkeypatch, offset_s):
    process_id = ProcessId()
    process = start_process()
    process_id.record_process(process.pid)
    time.sleep(0.03)  # start times have a resolution of 10 ms
    later_process = start_process()
    step_clock(monkeypatch, offset_s)
    assert process_id.find_process() == psutil.Process(process.pid)
    process_id.pid = later_process.pid  # as if the pid had been reused
    assert process_id.find_process() is None
