"""Values derived from the settings and the platform: the job's size, its placement and its timeouts."""

import math
from collections.abc import Collection

from msgspec.structs import replace

from everstep.configs.schema import MAX_PROCESSES, Settings
from everstep.recovery.controller.config import HEARTBEAT_TIMEOUT_FACTOR, ControllerConfig
from everstep.recovery.controller.placement import PlacementSpec
from everstep.recovery.errors import InputError

_HEARTBEAT_S = 0.1  # the minimum interval between one host's heartbeats
_MAX_HEARTBEATS_PER_S = 4000  # the maximum rate from all hosts together
_MIN_MISSED_HEARTBEATS = 3  # the minimum before a host is declared lost
_PROBE_TIMEOUT_FACTOR = 1 / 4  # multiplies `patience_s`, however far apart the heartbeats are


def fit_to_platform(settings: Settings, unset: Collection[str]) -> Settings:
    """Derive the settings in `unset`, a subset of `PLATFORM_DERIVED_SETTINGS`, from the platform.

    A slice is the GPUs of one rack without its spare hosts. Raises `InputError` if a replica does not fit in
    one.
    """
    platform = settings.platform
    if platform.spare_hosts >= platform.hosts_per_rack:
        raise InputError("platform.spare_hosts must be less than platform.hosts_per_rack")
    if platform.gpus_per_host is None:
        if platform.hosts_per_rack > 1:
            raise InputError("a platform with racks needs platform.gpus_per_host")
        return settings
    slice_gpu_count = platform.gpus_per_host * (platform.hosts_per_rack - platform.spare_hosts)
    rank_count = slice_gpu_count if "ranks_per_replica" in unset else settings.ranks_per_replica
    if rank_count > slice_gpu_count:
        raise InputError(
            f"ranks_per_replica={rank_count} is {rank_count - slice_gpu_count} more than the "
            f"{slice_gpu_count} GPUs of a slice, and a replica can't straddle two NVLink domains"
        )
    if rank_count > platform.gpus_per_host and rank_count % platform.gpus_per_host:
        raise InputError(
            f"ranks_per_replica={rank_count} must fill whole hosts of {platform.gpus_per_host} GPUs"
        )
    settings = replace(settings, ranks_per_replica=rank_count)
    replicas_per_rack = get_placement_spec(settings).replicas_per_rack
    if "spare_replicas" in unset:
        rack_count = math.ceil(settings.replicas / replicas_per_rack)
        reserve_rack_count = math.ceil(round(rack_count * platform.reserve, 6)) if rack_count > 1 else 0
        if "hosts" not in unset:
            reserve_rack_count = max(
                0, min(reserve_rack_count, settings.hosts // platform.hosts_per_rack - rack_count)
            )
        settings = replace(settings, spare_replicas=reserve_rack_count * replicas_per_rack)
    if "hosts" in unset:
        rack_count = math.ceil((settings.replicas + settings.spare_replicas) / replicas_per_rack)
        settings = replace(settings, hosts=rack_count * platform.hosts_per_rack)
    return settings


def get_placement_spec(settings: Settings) -> PlacementSpec:
    platform = settings.platform
    if platform.gpus_per_host is None:
        return PlacementSpec.spread_evenly(settings.replicas + settings.spare_replicas, settings.hosts)
    hosts_per_replica = max(1, settings.ranks_per_replica // platform.gpus_per_host)
    replicas_per_host = max(1, platform.gpus_per_host // settings.ranks_per_replica)
    working_host_count = platform.hosts_per_rack - platform.spare_hosts
    replicas_per_rack = working_host_count * replicas_per_host // hosts_per_replica
    return PlacementSpec(hosts_per_replica, replicas_per_host, replicas_per_rack)


def count_reserved_gpus(settings: Settings) -> int:
    """Count the job's GPUs, including spare hosts and spare replicas. Without GPUs, count its ranks."""
    rank_count = (settings.replicas + settings.spare_replicas) * settings.ranks_per_replica
    return settings.hosts * (settings.platform.gpus_per_host or 0) or rank_count


def count_local_ranks(settings: Settings) -> int:
    """Return the maximum number of ranks on this machine. Without `address`, it emulates all hosts."""
    spec = get_placement_spec(settings)
    total_rank_count = (settings.replicas + settings.spare_replicas) * settings.ranks_per_replica
    ranks_per_host = spec.host_capacity * settings.ranks_per_replica // spec.host_count
    local_host_count = 1 if settings.address else settings.hosts
    return min(ranks_per_host * local_host_count, total_rank_count)


def check_local_process_count(settings: Settings) -> None:
    """Raise `InputError` if this machine would run more than `MAX_PROCESSES` ranks or emulated hosts."""
    process_count = max(count_local_ranks(settings), 0 if settings.address else settings.hosts)
    if process_count > MAX_PROCESSES:
        raise InputError(
            f"that is {process_count} processes on this machine, which is over {MAX_PROCESSES}. "
            "For other hosts, give address= or use `everstep submit`. dry_run=true only shows the placement."
        )


def get_controller_config(settings: Settings) -> ControllerConfig:
    """Convert `settings` for the controller. The setting `patience_s` becomes `hang_timeout_s` here."""
    heartbeat_s = max(_HEARTBEAT_S, settings.hosts / _MAX_HEARTBEATS_PER_S)
    return ControllerConfig(
        settings.replicas + settings.spare_replicas,
        get_placement_spec(settings),
        settings.max_restarts,
        settings.timeout_s,
        settings.once_timeout_s,
        spare_count=settings.spare_replicas,
        lane_count=settings.lanes or settings.replicas,
        lane_groups=settings.lane_groups,
        saves_checkpoints=settings.checkpoint.enabled,
        rank_count=settings.ranks_per_replica,
        host_count=settings.hosts,
        are_audits_enabled=settings.deterministic
        and bool(settings.audit.spare_every or settings.audit.peer_every),
        deterministic=settings.deterministic,
        hang_timeout_s=max(
            settings.patience_s, _MIN_MISSED_HEARTBEATS * heartbeat_s / HEARTBEAT_TIMEOUT_FACTOR
        ),
        heartbeat_s=heartbeat_s,
        probe_timeout_s=_PROBE_TIMEOUT_FACTOR * settings.patience_s,
        min_replicas=settings.min_replicas,
        min_replicas_wait_s=settings.min_replicas_wait_s,
        skip_steps=settings.skip_steps,
        can_fail_over=settings.address is not None,
        power_budget_w=settings.power.budget_w,
    )
