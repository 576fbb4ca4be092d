"""The controller's configuration, derived from a launch's settings."""

from msgspec import Struct

from everstep.recovery.controller.placement import PlacementSpec

# Each factor multiplies `hang_timeout_s`.
EXTENDED_TIMEOUT_FACTOR = 15  # for work that may legitimately be slow
HEARTBEAT_TIMEOUT_FACTOR = 3 / 8  # for a host's heartbeat
FAILOVER_TIMEOUT_FACTOR = 3  # for another host to replace a controller that a minority can reach


class ControllerConfig(Struct, frozen=True):
    replica_count: int  # spares included
    placement_spec: PlacementSpec
    max_restarts: int
    timeout_s: float
    once_timeout_s: float
    spare_count: int = 0
    lane_count: int = 1
    lane_groups: tuple[int, ...] = ()  # if empty, the groups follow the buildings
    saves_checkpoints: bool = True
    rank_count: int = 1
    host_count: int = 1  # the number of hosts to wait for
    are_audits_enabled: bool = True
    deterministic: bool = True
    hang_timeout_s: float = 4.0
    heartbeat_s: float = 0.1
    probe_timeout_s: float = 1.0  # for a host to reply to another host's probes
    min_replicas: int = 1
    min_replicas_wait_s: float = 600.0
    skip_steps: tuple[int, ...] = ()
    can_fail_over: bool = False  # another host can take over as the controller host
    power_budget_w: float | None = None

    @property
    def working_count(self) -> int:
        return self.replica_count - self.spare_count
