"""The argument parser of `everstep`. Each subcommand sets `handler` to a function in `handlers.py`."""

import argparse
import os
import socket
from collections.abc import Callable
from pathlib import Path
from typing import get_args

from everstep.launch.commands import handlers
from everstep.recovery.assignment import Fault, Kind, RankPhase

type _AddCommand = Callable[..., argparse.ArgumentParser]

_RUN_EXAMPLES = """\
examples:
  everstep run script=train.py replicas=3 spare_replicas=1 run_dir=runs/a -- --the-script's --own-args
  everstep run data.path=corpus.txt model=tiny train.steps=500
  everstep run platform=gb200 replicas=8 inventory=hosts.csv dry_run=true
  everstep submit slurm script=train.py platform=gb200 replicas=8 run_dir=/shared/a

settings and their defaults. train, model, optimizer and data are the built-in trainer's. The presets
model=small and platform=laptop give the model's sizes, spare_replicas, ranks_per_replica and hosts.
"""


class _RunHelpAction(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from msgspec import yaml

        from everstep.configs.schema import get_defaults

        print(f"{parser.format_help()}\n{_RUN_EXAMPLES}\n{yaml.encode(get_defaults()).decode()}")
        parser.exit()


class _PlanHelpAction(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from msgspec import to_builtins, yaml

        from everstep.configs.plan import DEFAULT_PLATFORM, PlanSettings
        from everstep.configs.schema import PlatformSettings

        defaults = to_builtins(PlanSettings(PlatformSettings())) | {"platform": DEFAULT_PLATFORM}
        print(f"{parser.format_help()}\nsettings and their defaults:\n\n{yaml.encode(defaults).decode()}")
        parser.exit()


class _VersionAction(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version
        from importlib.util import find_spec

        names = ["everstep", "torch", *(["torchft"] if find_spec("torchft") else [])]
        print(", ".join(f"{name} {version(name)}" for name in names))
        parser.exit()


def _parse_seconds(text: str) -> float:
    seconds = float(text)
    if not 0 < seconds <= 1e7:
        raise argparse.ArgumentTypeError(f"{text} is not a number of seconds above 0")
    return seconds


def _parse_non_negative_int(text: str) -> int:
    value = int(text)
    if not 0 <= value < 1 << 62:
        raise argparse.ArgumentTypeError(f"{text} is not an integer of 0 or more")
    return value


def _add_timeout_option(command: argparse.ArgumentParser, default_s: int) -> None:
    command.add_argument(
        "--timeout", type=_parse_seconds, default=default_s, metavar="SECONDS", help="how long to wait"
    )


def _add_training_commands(add_command: _AddCommand) -> None:
    run = add_command("run", add_help=False, help="train with a script, or with the built-in trainer")
    run.set_defaults(handler=handlers.handle_run)
    submit = add_command("submit", add_help=False, help="submit a job to Slurm or Kubernetes")
    submit.set_defaults(handler=handlers.handle_submit)
    submit.add_argument("scheduler", choices=("slurm", "kubernetes"))
    for command in (run, submit):
        command.add_argument(
            "-h", "--help", action=_RunHelpAction, nargs=0, help="show this help, and every setting"
        )
        command.add_argument("--config", type=Path, metavar="FILE", help="a YAML file of settings")
        command.add_argument(
            "overrides", nargs="*", metavar="name=value", help="Hydra overrides, applied after the file"
        )

    demo = add_command("demo", help="train twice, once with replicas killed, and compare the weights")
    demo.set_defaults(handler=handlers.handle_demo)
    demo.add_argument(
        "directory", nargs="?", type=Path, help="where to put the two runs (default: under runs/)"
    )
    demo.add_argument(
        "--cluster", action="store_true", help="lose a GPU, a host, a rack and the controller's host"
    )


def _add_status_command(add_command: _AddCommand) -> None:
    status = add_command("status", help="show a job's replicas, step, spares and last checkpoint")
    status.set_defaults(handler=handlers.handle_status)
    status.add_argument("run_dir", type=Path)
    status.add_argument("--json", action="store_true", help="print one line of JSON")
    status.add_argument("--watch", action="store_true", help="refresh the output until the job ends")


def _add_chaos_command(add_command: _AddCommand) -> None:
    chaos = add_command("chaos", help="inject faults into a running job")
    chaos.set_defaults(handler=handlers.handle_chaos)
    chaos.add_argument("run_dir", type=Path)
    _add_timeout_option(chaos, 600)
    kinds = [*get_args(Kind), "random"]
    chaos.add_argument(
        "kinds", nargs="+", choices=kinds, metavar="KIND", help=f"one or more of {', '.join(kinds)}"
    )
    target = chaos.add_mutually_exclusive_group()
    target.add_argument(
        "--replica", type=_parse_non_negative_int, metavar="N", help="the target replica (default: random)"
    )
    target.add_argument(
        "--all", action="store_true", help="every replica or host, or every replica on --host"
    )
    chaos.add_argument("--host", help="the target host, or the host of the target replica")
    chaos.add_argument(
        "--rank", type=_parse_non_negative_int, metavar="K", help="only this rank of the replica"
    )
    phases = get_args(RankPhase)
    chaos.add_argument("--phase", choices=phases, default="any", metavar="PHASE", help=", ".join(phases))
    defaults = Fault(step=0)
    chaos.add_argument(
        "--seconds", type=_parse_seconds, default=defaults.seconds, help="the duration of slow or outage"
    )
    chaos.add_argument(
        "--delay",
        type=_parse_seconds,
        default=defaults.delay_s,
        metavar="SECONDS",
        help="the delay that slow adds",
    )
    chaos.add_argument("--every", type=_parse_seconds, metavar="SECONDS", help="repeat at this mean interval")
    chaos.add_argument("--count", type=_parse_non_negative_int, metavar="N", help="stop after N faults")
    chaos.add_argument("--seed", type=_parse_non_negative_int, help="seeds the kinds, targets and times")
    chaos.add_argument("--dry-run", action="store_true", help="only print what would happen")
    chaos.add_argument("--force", action="store_true", help="inject even if no replica would keep the state")


def _add_drain_command(add_command: _AddCommand) -> None:
    drain = add_command(
        "drain", help="move the work of a replica or a host to the others, before maintenance"
    )
    drain.set_defaults(handler=handlers.handle_drain)
    drain.add_argument("run_dir", type=Path)
    _add_timeout_option(drain, 3600)
    target = drain.add_mutually_exclusive_group(required=True)
    target.add_argument("--replica", type=_parse_non_negative_int, metavar="N")
    target.add_argument("--host")
    drain.add_argument("--undo", action="store_true", help="return the replica or host to service")


def _add_agent_command(add_command: _AddCommand) -> None:
    agent = add_command("agent", help="add this host to a job whose run directory it shares")
    agent.set_defaults(handler=handlers.handle_agent)
    agent.add_argument("run_dir", type=Path)
    _add_timeout_option(agent, 600)
    agent.add_argument(
        "--address", help="an IPv4 address, subnet or interface (default: the route to the controller)"
    )
    host_name = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
    agent.add_argument("--name", default=host_name, help="default: the host's name")
    agent.add_argument(
        "--config", type=Path, metavar="FILE", help="start the job with these settings, if no host has"
    )
    agent.add_argument(
        "--launch", default="", metavar="ID", help="an ID shared by all hosts of one submission"
    )
    agent.add_argument(
        "--termination-log",
        type=Path,
        metavar="FILE",
        help="if the job fails or is rejected, write the reason to FILE and exit with 0",
    )


def _add_goodput_commands(add_command: _AddCommand) -> None:
    report = add_command("report", help="show where a run's time went, and write that as one HTML file")
    report.set_defaults(handler=handlers.handle_report)
    report.add_argument("run_dir", type=Path)
    report.add_argument(
        "--output", type=Path, metavar="FILE", help="default: report.html in the run directory"
    )

    metrics = add_command("metrics", help="export a run's metrics to Prometheus or TensorBoard")
    metrics.set_defaults(handler=handlers.handle_metrics)
    metrics.add_argument("run_dir", type=Path)
    metrics.add_argument(
        "--port", type=int, choices=range(1 << 16), metavar="N", help="serve Prometheus metrics"
    )
    metrics.add_argument("--listen", default="127.0.0.1", metavar="ADDRESS", help="default: 127.0.0.1")
    metrics.add_argument("--tensorboard", type=Path, metavar="DIRECTORY", help="write scalars there")

    plan = add_command("plan", add_help=False, help="simulate a job's goodput, and size its spares")
    plan.set_defaults(handler=handlers.handle_plan)
    plan.add_argument(
        "-h", "--help", action=_PlanHelpAction, nargs=0, help="show this help, and every setting"
    )
    plan.add_argument("overrides", nargs="*", metavar="name=value", help="such as platform=gb200 gpus=32768")


def _add_stop_command(add_command: _AddCommand) -> None:
    stop = add_command("stop", help="have a running job finish its step, save and exit")
    stop.set_defaults(handler=handlers.handle_stop)
    stop.add_argument("run_dir", type=Path)
    _add_timeout_option(stop, 3600)


def _add_checkpoint_commands(add_command: _AddCommand) -> None:
    checkpoint = add_command("checkpoint", help="save, list, verify or export checkpoints, or free snapshots")
    add_action = checkpoint.add_subparsers(dest="action", required=True).add_parser
    location_help = "a run directory, a directory or URL of checkpoints, or one checkpoint"

    save = add_action("save", help="have a running job save now, and wait until that is durable")
    save.set_defaults(handler=handlers.handle_checkpoint_save)
    save.add_argument("run_dir", type=Path)
    _add_timeout_option(save, 3600)

    free = add_action("free", help="delete an ended run's snapshots, even if they were not saved")
    free.set_defaults(handler=handlers.handle_checkpoint_free)
    free.add_argument("run_dir", type=Path)

    listing = add_action("list", help="show the checkpoints, from their manifests")
    listing.set_defaults(handler=handlers.handle_checkpoint_list)
    listing.add_argument("location", help=location_help)
    listing.add_argument("--json", action="store_true", help="print JSON")

    verify = add_action("verify", help="read every byte, and exit with 1 if a checkpoint is corrupt")
    verify.set_defaults(handler=handlers.handle_checkpoint_verify)
    verify.add_argument("location", help=location_help)
    verify.add_argument("--step", type=int, help="verify only this step")

    export = add_action("export", help="write a standard DCP directory, or safetensors weights")
    export.set_defaults(handler=handlers.handle_checkpoint_export)
    export.add_argument("location", help=location_help)
    export.add_argument(
        "output", type=Path, help="a new directory, or a file whose name ends in .safetensors"
    )
    export.add_argument("--step", type=int, help="the step to export (default: the newest valid checkpoint)")


def create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="everstep", description="Fault-tolerant PyTorch training.")
    parser.add_argument("--version", action=_VersionAction, nargs=0, help="show the version")
    add_command = parser.add_subparsers(dest="command", required=True).add_parser
    _add_training_commands(add_command)
    _add_status_command(add_command)
    _add_chaos_command(add_command)
    _add_drain_command(add_command)
    _add_agent_command(add_command)
    _add_goodput_commands(add_command)
    _add_stop_command(add_command)
    _add_checkpoint_commands(add_command)
    return parser
