"""The configuration that a replica's ranks receive when they start."""

from importlib.util import find_spec
from typing import Annotated, Literal

from msgspec import Meta, Struct

from everstep.checkpoint.format import Sources, WriterPhase
from everstep.recovery.errors import InputError

ProviderName = Literal["torchft", "c10d"]


def resolve_provider(name: ProviderName | None) -> ProviderName:
    """Return the provider of process groups for the `process_group` setting, without importing torch."""
    has_torchft = find_spec("torchft") is not None
    if name == "torchft" and not has_torchft:
        raise InputError(
            "process_group=torchft, but torchft is not installed: it has wheels only for x86-64 and "
            "Python 3.13 or earlier. Use process_group=c10d, which gives the same bits."
        )
    return name or ("torchft" if has_torchft else "c10d")


class Member(Struct, frozen=True, order=True, array_like=True):
    """One incarnation of a replica. The number tells an ejected process from its replacement."""

    replica: int
    incarnation: int


RankPhase = Literal[
    "any",
    "load",
    "forward",
    "backward",
    "exchange",
    "vote",
    "update",
    "send_state",
    "receive_state",
    "snapshot",
    "restore",
]
Phase = Literal[RankPhase, WriterPhase]
ReplicaKind = Literal["kill", "freeze", "hang", "slow", "nan", "corrupt", "partition", "kill_torchrun"]
HostKind = Literal["outage", "kill_agent", "gpu_failure"]
ServiceKind = Literal["kill_controller", "kill_writer"]
Kind = Literal[ReplicaKind, HostKind, ServiceKind]


class Fault(Struct, frozen=True, forbid_unknown_fields=True):
    """A fault to inject into a job, for `run_script` or the `chaos.faults` setting.

    It fires once, when its rank or the checkpoint writer first reaches `phase` in `step` or a later step.
    The constructor does not validate the fields; `run_script` and `everstep run` do.

    Args:
        step: The first step in which the fault may fire.
        replica: The index of the target replica. It must be `None` if and only if `phase` is one of the
            checkpoint writer's.
        phase: The point in the step or the save at which the fault fires. `docs/testing.md` lists the
            phases. The kinds `nan` and `corrupt` ignore it.
        rank: The target rank within the replica.
        kind: What happens, such as `"kill"`, `"freeze"` or `"slow"`. A kind that affects a host applies
            to the host of `rank`.
        seconds: The duration of `slow`, `outage` and `gpu_failure`.
        delay_s: The delay that `slow` adds each time, in seconds.
    """

    step: int
    replica: int | None = None
    phase: Phase = "forward"
    rank: int = 0
    kind: Kind = "kill"
    seconds: Annotated[float, Meta(gt=0, le=1e7)] = 10.0
    delay_s: Annotated[float, Meta(gt=0, le=1e7)] = 0.5


class AuditSettings(Struct, frozen=True, forbid_unknown_fields=True):
    """The step intervals at which a spare or a peer recomputes a micro-batch. 0 disables that audit."""

    spare_every: Annotated[int, Meta(ge=0)] = 1
    peer_every: Annotated[int, Meta(ge=0)] = 200


class Assignment(Struct, frozen=True):
    """The identity and settings of a replica, passed to its ranks in their `WorkerContext`."""

    member: Member
    is_rejoining: bool  # it receives the state from other replicas and does not restore a checkpoint
    lane_groups: tuple[int, ...]  # the lane count of each group
    timeout_s: float
    once_timeout_s: float
    faults: tuple[Fault, ...] = ()
    generation: int = 0  # the number of times that all replicas were restarted together
    sources: Sources | None = None
    saves_checkpoints: bool = False
    every_steps: tuple[int, ...] = ()  # a snapshot is due at each multiple of these intervals
    run_metadata: dict[str, str] = {}  # metadata of the dataset that only the launcher has
    finished_step: int | None = None  # set if an earlier launch completed the script
    secret_file: str = ""
    audits: AuditSettings = AuditSettings()
    skip_steps: tuple[int, ...] = ()
    reduce_in_bf16: bool = False
    deterministic: bool = True
    process_group: ProviderName | None = None
    lane_group: int = 0  # the index of the group whose lanes it prefers
    host_address: str = "127.0.0.1"  # at which other hosts reach this one
    node_index: int = 0  # the index of this host among the replica's hosts
    store_address: tuple[str, int] | None = None  # the replica's own store, on its first host
    rollback_steps: tuple[int, ...] = ()  # the last trusted step of each rollback in this launch

    @property
    def lane_count(self) -> int:
        return sum(self.lane_groups)
