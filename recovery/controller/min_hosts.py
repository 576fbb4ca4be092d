"""Decides whether enough hosts have joined for a launch to place its replicas."""

from everstep.recovery.controller.actions import EndRun
from everstep.recovery.controller.config import EXTENDED_TIMEOUT_FACTOR, ControllerConfig
from everstep.recovery.controller.hosts import HostRegistry
from everstep.recovery.errors import EXIT_FAILED, EXIT_USAGE

_MAX_LISTED_HOSTS = 5


def check_min_hosts(hosts: HostRegistry, config: ControllerConfig, now: float) -> bool | EndRun:
    """Return True to start, False to keep waiting, or an `EndRun` if the job cannot start.

    The launch waits for all hosts, because they determine the lane groups. So that a dead host cannot
    block it, it also starts once the working replicas fit and no host has joined for a while.
    """
    joined_count = sum(host.is_lost or not host.is_checking for host in hosts.by_name.values())
    capacity = hosts.racks.get_capacity()
    if joined_count < config.host_count and now <= config.timeout_s:
        last_call_at = hosts.last_joined_at + EXTENDED_TIMEOUT_FACTOR * config.hang_timeout_s
        return capacity >= config.working_count and now > last_call_at
    if joined_count >= config.host_count and (
        shortage := hosts.racks.describe_shortage(config.working_count)
    ):
        if now <= hosts.last_joined_at + config.hang_timeout_s:
            return False  # more than `config.hosts` hosts may be joining
        return EndRun(EXIT_USAGE, f"the job does not fit: {shortage}")
    if capacity >= config.min_replicas:
        return True
    quarantined = [
        f"{name} is quarantined: {host.health.reason}"
        for name, host in sorted(hosts.by_name.items())
        if host.health and host.is_quarantined
    ]
    lines = [
        f"{joined_count} of {config.host_count} hosts have joined, with capacity for {capacity} replica(s)"
    ]
    if quarantined:
        lines += quarantined[:_MAX_LISTED_HOSTS]
        lines.append("After a repair, delete the host's file in quarantine/ of the run directory.")
    return EndRun(EXIT_FAILED, "\n".join(lines))
