"""Fault injection for a running job, shared by the tests and by `make soak`."""

import os
import resource
import time


def exhaust_file_descriptors(run, replica, rank=0):
    """Make every later `open` or `socket` call fail with EMFILE in the current process of one rank."""
    spawned = [
        event for event in run.events("spawned") if (event["replica"], event["rank"]) == (replica, rank)
    ]
    resource.prlimit(spawned[-1]["pid"], resource.RLIMIT_NOFILE, (3, 3))


def inject_data_fault(launcher, kind, seconds):
    """For `seconds`, every load of `scripts/train.py` raises (`kind="error"`) or blocks (`kind="stall"`)."""
    marker, end_time = launcher.directory / f"data-fault-{kind}", time.time() + seconds
    marker.touch()
    os.utime(marker, (end_time, end_time))
