"""The settings of `everstep plan`. `docs/planner.md` describes them."""

from typing import Annotated

from msgspec import Meta

from everstep.configs.schema import Count, Location, PlatformSettings, Positive, Section

MAX_GPUS = 4_000_000
DEFAULT_PLATFORM = "gb200"

PositiveAmount = Annotated[float, Meta(ge=1e-6, le=1e15)]
NonNegative = Annotated[float, Meta(ge=0, le=1e9)]


class FailureMix(Section, frozen=True):
    """The relative frequency of each kind of failure.

    The first five are the counts of Llama 3's 419 interruptions. The last two are assumptions.
    """

    gpu: NonNegative = 220
    host: NonNegative = 104
    network: NonNegative = 35
    software: NonNegative = 54
    corruption: NonNegative = 6
    rack: NonNegative = 4
    job: NonNegative = 4


class Failures(Section, frozen=True):
    gpu_hours: PositiveAmount = 47_000.0
    every_s: PositiveAmount | None = None
    mix: FailureMix = FailureMix()
    repair_s: PositiveAmount = 4 * 3600.0


class Network(Section, frozen=True):
    gbps: PositiveAmount = 400.0
    buildings: Annotated[int, Meta(ge=1, le=1000)] = 1
    building_gbps: PositiveAmount = 100_000.0
    km: NonNegative = 1.0
    storage_gbps: PositiveAmount = 40.0


class Costs(Section, frozen=True):
    """Recovery costs in seconds. A cost that is `None` is measured from `from_run`, or else derived."""

    detection_s: NonNegative | None = None
    silence_s: NonNegative | None = None
    rerun_s: NonNegative | None = None
    degraded_s: NonNegative | None = None
    restart_s: NonNegative | None = None
    rejoin_s: NonNegative | None = None
    write_s: NonNegative | None = None
    restore_s: NonNegative | None = None
    snapshot_s: NonNegative | None = None
    stall_s: NonNegative | None = None


class PlanSettings(Section, frozen=True):
    platform: PlatformSettings
    gpus: Annotated[int, Meta(ge=1, le=MAX_GPUS)] | None = None
    replicas: Annotated[int, Meta(ge=1, le=MAX_GPUS)] | None = None
    ranks_per_replica: Positive | None = None
    spare_replicas: Annotated[int, Meta(ge=0, le=MAX_GPUS)] | None = None
    parameters: PositiveAmount = 70e9
    step_s: PositiveAmount | None = None
    micro_batches: Positive = 4
    failures: Failures = Failures()
    network: Network = Network()
    costs: Costs = Costs()
    from_run: Location | None = None
    days: Annotated[float, Meta(gt=0, le=3650)] = 30.0
    trials: Annotated[int, Meta(ge=1, le=1000)] = 10
    seed: Count = 0
    sweep: Location | None = None
