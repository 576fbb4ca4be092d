"""`everstep plan`: runs the simulation in `launch/planner/` and prints its results."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import mean

import numpy as np
from msgspec import structs
from rich.console import Console
from rich.table import Table

from everstep.configs.loader import load_plan
from everstep.configs.plan import MAX_GPUS, PlanSettings
from everstep.configs.schema import MAX_HOSTS
from everstep.goodput.report import create_axes, format_duration, get_figure
from everstep.launch.commands.metrics import require_output_directory
from everstep.launch.planner.model import (
    Model,
    build_model,
    compute_commit_s,
    compute_connect_s,
    compute_rendezvous_s,
)
from everstep.launch.planner.simulation import Simulation, Trial, compute_baseline_goodput, compute_goodput
from everstep.recovery.errors import InputError

MAX_FAILURES = 5_000_000  # in all trials
_SWEPT_RESERVES = (0.0, 0.005, 0.01, 0.02, 0.04)


def simulate_plan(plan: PlanSettings) -> tuple[Model, list[Trial]]:
    model = build_model(plan)
    if model.gpus > 2 * MAX_GPUS:
        raise InputError(f"that is {model.gpus:,} GPUs, and the planner takes at most {MAX_GPUS:,} that work")
    failure_count = plan.trials * plan.days * 86400 / model.mean_failure_interval_s
    if failure_count > MAX_FAILURES:
        raise InputError(
            f"that is {failure_count:,.0f} failures, and over {MAX_FAILURES:,}. Give fewer days or trials."
        )
    return model, Simulation(model).run()


def show_plan(overrides: Sequence[str], console: Console) -> int:
    plan = load_plan(overrides)
    if plan.sweep and Path(plan.sweep).suffix not in (".png", ".svg", ".pdf"):
        raise InputError(f"sweep={plan.sweep} must name an image file: .png, .svg or .pdf")
    if plan.sweep:
        require_output_directory(Path(plan.sweep).expanduser())
    model, trials = simulate_plan(plan)
    console.out(f"SIMULATED, not measured: {plan.trials} trial(s) of {plan.days:g} day(s)\n")
    sections = {
        "Hardware": _describe_hardware(model),
        "Gradient exchange": _describe_exchange(model),
        "Best intervals": _describe_intervals(model),
        "Goodput": _describe_goodput(model, trials),
        "Assumptions": _describe_assumptions(model),
    }
    for title, rows in sections.items():
        console.out("\n".join([title, *(f"  {name:<34}{value}" for name, value in rows.items()), ""]))
    if plan.sweep:
        _run_sweep(plan, Path(plan.sweep).expanduser(), console)
    return 0


def _describe_hardware(model: Model) -> dict[str, str]:
    job = model.job
    rack_count = job.hosts // job.platform.hosts_per_rack
    spare_count = model.gpus - model.working_gpus
    spare_share = spare_count / model.gpus
    overhead = spare_count / model.working_gpus
    rows = {
        "racks": f"{rack_count:,}, with {job.hosts:,} hosts and {model.gpus:,} GPUs",
        "working": f"{job.replicas:,} replicas of {job.ranks_per_replica}, on {model.working_gpus:,} GPUs",
        "reserve": f"{job.spare_replicas:,} replicas",
        "in-rack spares": f"{job.platform.spare_hosts} hosts a rack",
        "all spares": f"{spare_count:,} GPUs: {spare_share:.0%} of all, and {overhead:.0%} on top",
    }
    if job.hosts > MAX_HOSTS:
        rows["note"] = f"one job takes at most {MAX_HOSTS:,} hosts today"
    return rows


def _describe_exchange(model: Model) -> dict[str, str]:
    exchange = model.exchange
    rows = {
        "grid": f"{exchange.row_count:,} row(s) and {exchange.column_count:,} column(s)",
        "a rank": f"at most {exchange.peer_count:,} peers, and {exchange.message_count:,} messages a step",
        "all-reduce": f"{exchange.duration_s:.3g} s: {exchange.row_s:.3g} in rows, "
        f"{exchange.column_s:.3g} in columns, {exchange.python_s:.3g} in Python",
        "commit": f"{compute_commit_s(model.job):.3g} s",
        "membership change": f"{compute_rendezvous_s(model.job):.3g} s for the rendezvous, "
        f"{compute_connect_s(model.job, exchange):.3g} s to connect in the background",
    }
    if exchange.building_bytes:
        rows["leaving a building"] = f"{exchange.building_bytes / 1e9:,.1f} GB a step"
    return rows


def _describe_intervals(model: Model) -> dict[str, str]:
    intervals = {
        "checkpoint.memory_every_steps": model.snapshot_every_s,
        "checkpoint.every_steps": model.checkpoint_every_s,
        "for restart-from-checkpoint": model.baseline_every_s,
    }
    return {
        name: f"{round(seconds / model.step_s):,} ({format_duration(seconds)})"
        for name, seconds in intervals.items()
    }


def _describe_goodput(model: Model, trials: list[Trial]) -> dict[str, str]:
    def format_distribution(measure: Callable[[Model, Trial], float], scale: float = 1.0) -> str:
        values = [scale * measure(model, trial) for trial in trials]
        low, high = np.percentile(values, (10, 90))
        return f"{mean(values):.1%} (8 in 10 trials: {low:.1%} to {high:.1%})"

    losses = {name: mean(trial.lost[name] / trial.seconds for trial in trials) for name in trials[0].lost}
    return {
        "everstep, by time": format_distribution(compute_goodput),
        "everstep, by GPU-hours": format_distribution(compute_goodput, model.working_gpus / model.gpus),
        "restart-from-checkpoint": format_distribution(compute_baseline_goodput),
        "everstep loses": ", ".join(f"{min(share, 1):.2%} to {name}" for name, share in losses.items()),
    }


def _describe_assumptions(model: Model) -> dict[str, str]:
    plan = model.plan
    failure_interval = format_duration(model.mean_failure_interval_s)
    times = {"step_s": model.step_s} | model.costs
    return {
        "failures": f"one every {failure_interval}, at random, each paid for in full",
        "failures.mix": ", ".join(f"{kind} {share:.1%}" for kind, share in model.shares.items()),
        "failures.repair_s": format_duration(plan.failures.repair_s),
        "parameters": f"{plan.parameters:.3g}, with {plan.micro_batches} micro-batches a lane",
        "network": ", ".join(f"{name}={value:g}" for name, value in structs.asdict(plan.network).items()),
        **{
            name if name == "step_s" else f"costs.{name}": f"{seconds:.3g} ({model.sources[name]})"
            for name, seconds in times.items()
        },
        "restart-from-checkpoint": "it loses costs.stall_s to each failure, and never waits for a host",
    }


def _run_sweep(plan: PlanSettings, image_path: Path, console: Console) -> None:
    """Simulate several amounts of in-rack spares and reserve replicas, then print and plot the goodput.

    The number of working hosts in a rack is fixed, so the rack size varies with the number of spare hosts.
    """
    platform = plan.platform
    axes = create_axes(4.5)
    working_host_count = platform.hosts_per_rack - platform.spare_hosts
    table = Table("Spare hosts", "Reserve", "GPUs", "By time", "By GPU-hours", box=None, pad_edge=False)
    replica_count = build_model(plan).job.replicas
    reserves = sorted({math.ceil(share * replica_count) for share in _SWEPT_RESERVES} | {1})
    for spare_hosts in sorted({0, platform.spare_hosts // 2, platform.spare_hosts, 2 * platform.spare_hosts}):
        variant = structs.replace(
            platform, hosts_per_rack=working_host_count + spare_hosts, spare_hosts=spare_hosts
        )
        by_time = []
        by_gpu_hours = []
        for reserve in reserves:
            model, trials = simulate_plan(structs.replace(plan, platform=variant, spare_replicas=reserve))
            percent = 100 * mean(compute_goodput(model, trial) for trial in trials)
            by_time.append(percent)
            by_gpu_hours.append(percent * model.working_gpus / model.gpus)
            table.add_row(
                str(spare_hosts), str(reserve), str(model.gpus), f"{percent:.1f}%", f"{by_gpu_hours[-1]:.1f}%"
            )
        for values, style, measure in ((by_time, "-", "time"), (by_gpu_hours, "--", "GPU-hours")):
            label = f"{spare_hosts} spare host(s), by {measure}"
            axes.plot(reserves, values, style, marker="o", color=f"C{spare_hosts % 10}", label=label)
    axes.set(title="Simulated goodput", xlabel="reserve replicas", ylabel="%")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    get_figure(axes).savefig(image_path, dpi=120)
    console.print(table)
    console.out(f"wrote {image_path}")
