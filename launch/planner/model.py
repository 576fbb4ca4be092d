"""Derives a planned job's size, the cost of each part of a recovery, and the best save intervals."""

import math
from dataclasses import dataclass
from functools import cached_property
from statistics import mean

from msgspec import structs

from everstep.configs.derived import count_reserved_gpus, fit_to_platform, get_controller_config
from everstep.configs.plan import Costs, PlanSettings
from everstep.configs.schema import Settings
from everstep.goodput.accounting import GoodputTracker
from everstep.goodput.events import EventFollower
from everstep.launch.planner import measured_costs
from everstep.launch.planner.exchange import Exchange, compute_transfer_s
from everstep.launch.run_state.run_dir import RunDir
from everstep.recovery.controller.config import HEARTBEAT_TIMEOUT_FACTOR
from everstep.recovery.errors import InputError
from everstep.recovery.replica.plan import count_reassigned_per_replica

_DEFAULT_STEP_S = 10.0
_MAX_INTERVAL_S = 6 * 3600.0
_STATE_BYTES = 12  # per parameter, with AdamW in float32
_GRADIENT_BYTES = 4  # per parameter
_MIN_PROBING_RACKS = 3  # a host is lost once two other racks report it
# These costs are assumptions. They have not been measured on a GPU cluster.
_DETECTION_S = 0.5
_NCCL_CONNECT_S = 5.0
_RESTART_S = 180.0
_SNAPSHOT_S = 0.1


@dataclass(frozen=True)
class Model:
    """A job's size and recovery costs, and the save intervals that follow from them."""

    plan: PlanSettings
    job: Settings
    exchange: Exchange
    step_s: float
    costs: dict[str, float]
    sources: dict[str, str]  # "assumed", "measured" or "stated", for each cost and for `step_s`

    @property
    def working_gpus(self) -> int:
        return self.job.replicas * self.job.ranks_per_replica

    @property
    def gpus(self) -> int:
        return count_reserved_gpus(self.job)

    @property
    def mean_failure_interval_s(self) -> float:
        failures = self.plan.failures
        return failures.every_s or 3600 * failures.gpu_hours / self.working_gpus

    @property
    def shares(self) -> dict[str, float]:
        """The probability of each kind of failure."""
        weights = structs.asdict(self.plan.failures.mix)
        return {kind: weight / sum(weights.values()) for kind, weight in weights.items()}

    @cached_property
    def snapshot_every_s(self) -> float:
        """The best interval between snapshots.

        A snapshot is restored only if all replicas are lost: either together, or one by one while the others
        restart. Erlang's loss formula gives the probability of the second case.
        """
        offered_load = self.costs["restart_s"] / self.mean_failure_interval_s
        loss_probability = 1.0
        for replica_count in range(1, self.job.replicas + self.job.spare_replicas):
            loss_probability = (
                offered_load * loss_probability / (replica_count + offered_load * loss_probability)
            )
        share = min(1.0, self.shares["job"] + loss_probability)
        return self.compute_best_interval_s(self.costs["snapshot_s"], share, self.step_s)

    @property
    def checkpoint_every_s(self) -> float:
        """The best interval between checkpoints.

        An asynchronous save stalls training no longer than a snapshot does, but the writer must keep up.
        """
        return max(self.snapshot_every_s, self.costs["write_s"])

    @property
    def baseline_every_s(self) -> float:
        """The best interval for the baseline: a job that restarts from its checkpoint after every failure."""
        return self.compute_best_interval_s(
            self.costs["snapshot_s"], 1.0, max(self.costs["write_s"], self.step_s)
        )

    def compute_best_interval_s(self, cost_s: float, share: float, min_interval_s: float) -> float:
        """Apply Young's formula to a save that costs `cost_s` and is needed after `share` of the failures."""
        best_s = math.sqrt(2 * cost_s * self.mean_failure_interval_s / share) if share else math.inf
        return max(min_interval_s, min(best_s, _MAX_INTERVAL_S))

    def compute_step_delay_s(self, available_count: int) -> float:
        """Return the extra step time while only `available_count` replicas, including spares, are up."""
        missing_count = max(0, self.job.replicas - available_count)
        down_count = self.job.replicas + self.job.spare_replicas - available_count
        # Failures that are spread evenly over the rows cost one column for each `row_count` of them.
        degraded_s = self.costs["degraded_s"] * math.ceil(down_count / self.exchange.row_count)
        return degraded_s + _compute_reassigned_s(self.plan, self.step_s, missing_count, available_count)


def build_model(plan: PlanSettings) -> Model:
    """Build the cost model. Stated costs override measured ones, which override the assumptions."""
    if not any(structs.astuple(plan.failures.mix)):
        raise InputError("failures.mix needs a weight above 0")
    job = _size_job(plan)
    measured = _measure_costs(plan.from_run) if plan.from_run else {}
    stated = {
        name: value
        for name, value in (structs.asdict(plan.costs) | {"step_s": plan.step_s}).items()
        if value is not None
    }
    step_s = (measured | stated).get("step_s", _DEFAULT_STEP_S)
    sources = dict.fromkeys(("step_s", *Costs.__struct_fields__), "assumed")
    sources |= dict.fromkeys(measured, "measured") | dict.fromkeys(stated, "stated")
    gradient_bytes = _GRADIENT_BYTES * plan.parameters / job.ranks_per_replica
    exchange = Exchange.create(
        plan.network, job.replicas, job.spare_replicas, job.ranks_per_replica, gradient_bytes
    )
    costs = _derive_costs(plan, job, exchange, step_s) | measured | stated
    costs.setdefault("restore_s", costs["write_s"])
    if exchange.duration_s > step_s and sources["rerun_s"] == "assumed":
        raise InputError(
            f"on that network the all-reduce alone takes {exchange.duration_s:.3g} s, "
            f"which is over step_s={step_s:g}"
        )
    costs.pop("step_s", None)
    model = Model(plan, job, exchange, step_s, costs, sources)
    recomputed_s = model.baseline_every_s / 2 + costs["write_s"]
    costs.setdefault("stall_s", costs["silence_s"] + costs["restart_s"] + costs["restore_s"] + recomputed_s)
    return model


def _size_job(plan: PlanSettings) -> Settings:
    """Return the settings of the planned job, with its replica, spare and host counts filled in."""
    if (plan.gpus is None) == (plan.replicas is None):
        raise InputError("give the job's size as either gpus= (those that work) or replicas=")
    sizes = {
        "ranks_per_replica": plan.ranks_per_replica,
        "spare_replicas": plan.spare_replicas,
        "hosts": None,
    }
    stated = {name: value for name, value in sizes.items() if value is not None}
    job = structs.replace(Settings(platform=plan.platform), **stated)
    unset = [name for name, value in sizes.items() if value is None]
    rank_count = fit_to_platform(job, unset).ranks_per_replica
    if plan.gpus and plan.gpus % rank_count:
        nearest = max(1, round(plan.gpus / rank_count)) * rank_count
        raise InputError(
            f"gpus={plan.gpus} is not a whole number of replicas of {rank_count}. The nearest is {nearest}."
        )
    job = structs.replace(job, replicas=plan.replicas or (plan.gpus or 0) // rank_count)
    if plan.platform.gpus_per_host is None:  # one host per replica
        job = structs.replace(job, hosts=job.replicas + job.spare_replicas)
    return fit_to_platform(job, unset)


def compute_commit_s(job: Settings) -> float:
    """Return the duration of the vote that ends each step."""
    return _scale_to_replicas(measured_costs.COMMIT_S.value, job)


def compute_rendezvous_s(job: Settings) -> float:
    """Return the time from a new quorum until all replicas know their lanes. Only the serial work counts."""
    serial_s = measured_costs.RENDEZVOUS_STORE_S.value + measured_costs.RENDEZVOUS_DECISION_S.value
    return _scale_to_replicas(serial_s, job)


def compute_connect_s(job: Settings, exchange: Exchange) -> float:
    """Return the time in which a failed replica's row and column connect again. The other groups remain."""
    # One store serves gloo's addresses, and each rank of each member opens a connection to it.
    client_count = job.ranks_per_replica * exchange.peer_count
    client_s = measured_costs.GROUP_STORE_S.value / (measured_costs.RANK_COUNT * measured_costs.PEER_COUNT)
    gloo_s = client_count * client_s
    return gloo_s + (_NCCL_CONNECT_S if job.platform.gpus_per_host else 0.0)


def compute_mean_wait_s(duration_s: float, step_s: float) -> float:
    """Return the mean time by which `duration_s` outlasts the step in which it starts at a random time."""
    if duration_s >= step_s:
        return duration_s - step_s / 2
    return max(0.0, duration_s) ** 2 / (2 * step_s)


def _scale_to_replicas(duration_s: float, job: Settings) -> float:
    return duration_s * (job.replicas + job.spare_replicas) / measured_costs.REPLICA_COUNT


def _compute_reassigned_s(plan: PlanSettings, step_s: float, lane_count: int, available_count: int) -> float:
    """Return the time in which `available_count` replicas compute `lane_count` lanes that have no owner."""
    reassigned_count = count_reassigned_per_replica(lane_count * plan.micro_batches, available_count)
    return step_s / plan.micro_batches * reassigned_count


def _compute_silence_s(job: Settings) -> float:
    """Return the time to detect a silent host: by its peers' probes, or else by its missed heartbeats."""
    config = get_controller_config(job)
    timeout_s = HEARTBEAT_TIMEOUT_FACTOR * config.hang_timeout_s
    if job.hosts < _MIN_PROBING_RACKS * job.platform.hosts_per_rack:
        return timeout_s
    # The controller first waits for a heartbeat from half of the hosts, to rule out its own partition.
    return min(timeout_s, max(measured_costs.SILENCE_S.value, config.heartbeat_s / 2))


def _compute_rerun_s(plan: PlanSettings, job: Settings, exchange: Exchange, step_s: float) -> float:
    """Return the time that a failure adds to its step, once it has been detected."""
    survivor_count = max(job.replicas + job.spare_replicas - 1, 1)
    prepare_s = compute_rendezvous_s(job) + _compute_reassigned_s(plan, step_s, 1, survivor_count)
    # The groups connect while the survivors finish their own lanes and compute the lost micro-batches.
    connect_wait_s = compute_mean_wait_s(compute_connect_s(job, exchange) - prepare_s, step_s)
    degraded = exchange.lose_replica()
    exchange_s = degraded.duration_s + degraded.scatter_s  # the lost micro-batches have their own scatter
    return prepare_s + connect_wait_s + exchange_s + compute_commit_s(job)


def _derive_costs(plan: PlanSettings, job: Settings, exchange: Exchange, step_s: float) -> dict[str, float]:
    network = plan.network
    state_bytes = _STATE_BYTES * plan.parameters
    # A joiner starts and connects while the others train. Its row then sends the state during a step.
    transfer_s = compute_transfer_s(state_bytes / job.ranks_per_replica, network.gbps)
    # An all-reduce that exceeds the step shows that `parameters` and `network` don't describe this job.
    degraded_s = exchange.lose_replica().duration_s - exchange.duration_s
    return {
        "detection_s": _DETECTION_S,
        "silence_s": _compute_silence_s(job),
        "rerun_s": _compute_rerun_s(plan, job, exchange, step_s),
        "degraded_s": max(0.0, degraded_s) if exchange.duration_s <= step_s else 0.0,
        "restart_s": _RESTART_S,
        "rejoin_s": compute_rendezvous_s(job) + max(0.0, transfer_s - step_s),
        "write_s": compute_transfer_s(state_bytes, network.storage_gbps),
        "snapshot_s": _SNAPSHOT_S,
    }


def _measure_costs(directory: str) -> dict[str, float]:
    """Return the mean of each cost that the run in `directory` has at least one sample of."""
    tracker = GoodputTracker()
    step_s = 0.0
    durations = {kind: list[float]() for kind in ("snapshot", "saved", "restored")}
    for event in EventFollower(RunDir.open_existing(directory).events).read():
        tracker.add(event)
        step_s = tracker.baseline_step_s or step_s
        if event["kind"] in durations:
            durations[event["kind"]].append(event["blocked_s" if event["kind"] == "snapshot" else "seconds"])
    if not step_s:
        raise InputError(f"the run in {directory} has no steps without a fault to measure")
    incidents = [
        incident
        for incident in tracker.incidents
        if set(incident.causes) <= tracker.ejections.keys() and "restore" not in incident.seconds
    ]
    samples = {
        "step_s": [step_s],
        "detection_s": [
            incident.seconds.get("detection", 0.0)
            for incident in incidents
            if "unreachable" not in incident.causes
        ],
        "silence_s": [
            incident.seconds.get("detection", 0.0)
            for incident in incidents
            if "unreachable" in incident.causes
        ],
        "rerun_s": [incident.seconds.get("rerun", 0.0) for incident in incidents],
        "restart_s": tracker.restarts_s,
        "rejoin_s": [tracker.seconds["rejoin"] / len(tracker.restarts_s)] if tracker.restarts_s else [],
        "write_s": durations["saved"],
        "restore_s": durations["restored"],
        "snapshot_s": durations["snapshot"],
    }
    return {name: mean(values) for name, values in samples.items() if values}
