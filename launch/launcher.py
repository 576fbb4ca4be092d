"""Starts a job: validates its settings, locks its run directory and runs its first host."""

import os
import platform
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace
from rich.console import Console

from everstep.checkpoint.format import CheckpointError, StorageError
from everstep.checkpoint.origins import write_origin
from everstep.checkpoint.storage import get_absolute_url
from everstep.checkpoint.suspects import remove_suspect_markers, write_suspect_markers
from everstep.configs import schema
from everstep.configs.derived import check_local_process_count, count_reserved_gpus
from everstep.configs.loader import check_batch, check_script, convert_settings
from everstep.configs.schema import DataSettings, Settings, TrainerSettings
from everstep.goodput import events
from everstep.goodput.event_types import Launched
from everstep.launch.inventory import get_emulated_hosts, read_inventory, require_capacity
from everstep.launch.output.display import Display
from everstep.launch.run_state.job_spec import JobSpec, RunResult
from everstep.launch.run_state.resume_plan import ResumePlan, open_checkpoint_storage, resolve_resume_source
from everstep.launch.run_state.run_dir import InUseError, RunDir
from everstep.launch.run_state.snapshot_dirs import claim_snapshot_directories
from everstep.launch.run_state.source_store import create_store
from everstep.launch.run_state.summary import Summary
from everstep.launch.system.environment import preload_modules, set_environment
from everstep.launch.system.network import get_local_address
from everstep.launch.system.processes import STOP_SIGNALS, TGKILL
from everstep.launch.tokenization import prepare_corpus
from everstep.recovery.assignment import resolve_provider
from everstep.recovery.errors import EXIT_USAGE, CommandFailed, HostError, InputError
from everstep.recovery.store_server import LOOPBACK

if TYPE_CHECKING:
    from everstep.launch.node.node_supervisor import NodeSupervisor

_BUILT_IN_TRAINER = Path(schema.__file__).parents[1] / "trainer" / "pretrain.py"


def launch_job(settings: Settings, console: Console) -> Summary:
    """Run a job until it ends, and return its summary.

    Raises `InputError` or `CheckpointError` if the job cannot start, and `CommandFailed` if another launch
    takes over the run directory.
    """
    run_dir = RunDir(Path(settings.run_dir).expanduser().absolute())
    with (
        start_first_node(settings, run_dir, socket.gethostname(), Display(console)) as node,
        _handle_stop_signals(run_dir, node) as is_aborted,
    ):
        if not node.serve(is_launcher=True, is_aborted=is_aborted) or not node.recorder:
            raise CommandFailed(f"another launch has taken {run_dir.root} over")
        return node.recorder.summary


@contextmanager
def start_first_node(
    settings: Settings, run_dir: RunDir, host_name: str, display: Display, launch_id: str = ""
) -> Iterator["NodeSupervisor"]:
    """Prepare a launch, and yield this host's supervisor while holding the run directory's lock.

    `launch_id` identifies a scheduler's submission. It is empty for `everstep run`.
    """
    if sys.platform != "linux":
        raise InputError("a job needs Linux. On macOS or Windows, use a Linux container or virtual machine.")
    if platform.machine() not in TGKILL:
        raise InputError(f"a job needs {' or '.join(TGKILL)}, and this machine is {platform.machine()}")
    check_script(settings)
    resolve_provider(settings.process_group)
    check_local_process_count(settings)
    read_inventory(settings.inventory)
    address = get_local_address(settings.address or LOOPBACK)
    if not settings.address and not settings.inventory:
        require_capacity(settings, get_emulated_hosts(settings))
    with (
        run_dir.claim(settings.control_group),
        _record_usage_errors(run_dir, launch_id),
        ExitStack() as stack,
    ):
        events.truncate_partial_line(run_dir.events)
        storage = open_checkpoint_storage(settings.checkpoint.dir, run_dir)
        if settings.checkpoint.enabled:
            stack.enter_context(storage.claim())
        memory_dir = Path(settings.checkpoint.memory_dir).expanduser().absolute()
        if settings.address and settings.checkpoint.memory_dir == schema.CheckpointSettings().memory_dir:
            memory_dir = run_dir.internal_directory  # must be shared, because every host writes a stripe
        snapshot_directories = stack.enter_context(
            claim_snapshot_directories(memory_dir, run_dir, storage, display.print_line)
        )
        resume_plan = resolve_resume_source(settings.resume_from, run_dir, storage, snapshot_directories)
        # Other commands read these paths from `config.yaml`, in any working directory, so make them absolute.
        checkpoint = replace(
            settings.checkpoint,
            dir=settings.checkpoint.dir and storage.url,
            memory_dir=get_absolute_url(settings.checkpoint.memory_dir),
        )
        settings = _resolve_lanes(replace(settings, checkpoint=checkpoint), resume_plan)
        set_environment(settings.threads, address)
        script, arguments, run_metadata = _prepare_script(settings, run_dir, display)
        create_store(run_dir, script, script.parent if settings.script else Path.cwd())
        preload_modules(settings.process_group)
        # These import PyTorch, which must wait until the input is checked and the environment is set.
        from everstep.launch.health.fabric import require_rdma
        from everstep.launch.node.node_supervisor import NodeSupervisor

        require_rdma(settings, display.print_line)
        if settings.checkpoint.enabled:
            with suppress(StorageError):  # a full disk must not prevent the launch, and each save reports it
                write_origin(storage, resume_plan.sources)
                remove_suspect_markers(storage, resume_plan.sources.unused_branch)
                write_suspect_markers(storage, resume_plan.sources.trusted_steps)
        run_metadata["wire_dtype"] = settings.wire_dtype
        log_offset = run_dir.events.stat().st_size if run_dir.events.exists() else 0
        job_spec = JobSpec(
            settings,
            str(script),
            arguments,
            str(Path.cwd()),
            resume_plan,
            run_metadata,
            log_offset,
            launch_id,
        )
        working_gpu_count = min(settings.replicas, settings.lanes or 1) * settings.ranks_per_replica
        launched = Launched(
            version=events.FORMAT_VERSION,
            pid=os.getpid(),
            gpus=count_reserved_gpus(settings),
            working_gpus=working_gpu_count,
        )
        events.log_event(run_dir.events, launched)
        for line in _describe_launch(job_spec, run_dir):
            display.print_line(line)
        yield NodeSupervisor(job_spec, run_dir.secret.read_bytes(), run_dir, host_name, address, display)


def is_usage_error(error: Exception) -> bool:
    """Return True if `error` would also occur on another host or in another attempt."""
    return isinstance(error, InputError | CheckpointError) and not isinstance(
        error, HostError | InUseError | StorageError
    )


@contextmanager
def _record_usage_errors(run_dir: RunDir, launch_id: str) -> Iterator[None]:
    """Write a usage error as the run's result, so that a scheduler's other hosts do not each retry."""
    try:
        yield
    except Exception as error:
        if launch_id and is_usage_error(error) and not run_dir.job_spec.exists():
            RunResult(launch_id, EXIT_USAGE, str(error)).write(run_dir)
        raise


def _resolve_lanes(settings: Settings, resume_plan: ResumePlan) -> Settings:
    """Return `settings` with `lanes` and `lane_groups` filled in.

    They fix the order of the gradient sum, so a resumed run inherits them unless it sets other values.
    For a new run, `lane_groups` stays empty, and the controller derives it from the buildings.
    """
    lane_groups = settings.lane_groups
    if not lane_groups and settings.lanes in (None, sum(resume_plan.lane_groups)):
        lane_groups = resume_plan.lane_groups
    lane_count = sum(lane_groups) or settings.lanes or settings.replicas
    return replace(settings, lanes=lane_count, lane_groups=lane_groups)


def _describe_launch(job_spec: JobSpec, run_dir: RunDir) -> Iterator[str]:
    settings = job_spec.settings
    resume_plan = job_spec.resume_plan
    yield f"run_dir: {run_dir.root}"
    if settings.address and settings.hosts > 1 and not job_spec.launch_id:
        yield f"Waiting for {settings.hosts - 1} more to run `everstep agent {run_dir.root}`"
    if resume_plan.note:
        yield resume_plan.note
    if settings.lanes == sum(resume_plan.lane_groups) and settings.replicas > (settings.lanes or 0):
        yield f"The run has lanes={settings.lanes}, so further replicas are spares."


def _prepare_script(
    settings: Settings, run_dir: RunDir, display: Display
) -> tuple[Path, list[str], dict[str, str]]:
    """Return the script to run, its arguments, and the run metadata that a resume is compared with.

    Without `settings.script`, the script is the built-in trainer. The metadata keys are stored in checkpoints
    and must not change.
    """
    if settings.script:
        return Path(settings.script).expanduser().absolute(), list(settings.script_args), {}
    check_batch(settings, settings.lanes or settings.replicas)
    data = settings.data
    run_metadata = {f"model.{key}": str(value) for key, value in settings.model.items()}
    for key in ("steps", "warmup_steps", "final_lr_factor", "clip_norm", "bf16"):
        run_metadata[f"train.{key}"] = str(getattr(settings.train, key))
    if data["_target_"] == schema.CORPUS:
        token_file = run_dir.internal_directory / "tokens.bin"
        corpus_arguments, run_metadata["the corpus"] = prepare_corpus(
            convert_settings(data, DataSettings), token_file, display.print_line
        )
        data = {"_target_": schema.CORPUS, **corpus_arguments}
    trainer_settings = TrainerSettings(
        settings.ranks_per_replica,
        settings.train,
        settings.model,
        settings.optimizer,
        data,
        settings.timeout_s,
    )
    settings_file = run_dir.internal_directory / "trainer.json"
    settings_file.write_bytes(msgspec.json.encode(trainer_settings))
    return _BUILT_IN_TRAINER, [str(settings_file)], run_metadata


@contextmanager
def _handle_stop_signals(run_dir: RunDir, node: "NodeSupervisor") -> Iterator[Callable[[], bool]]:
    """Request a graceful stop on SIGINT, SIGHUP or a scheduler's signal.

    Yields a function that returns True once the user has pressed Ctrl-C while a stop was in progress.
    """
    # One entry for each signal received. It is True if that signal aborts the graceful stop.
    abort_flags: list[bool] = []

    def handle_signal(signal_number: int, _: object) -> None:
        abort_flags.append(
            signal_number == signal.SIGINT and (bool(abort_flags) or run_dir.stopping.exists())
        )
        node.request_stop()

    signal_numbers = [signal.SIGINT, *STOP_SIGNALS]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # under nohup, SIGHUP must stay ignored
        signal_numbers.append(signal.SIGHUP)
    previous_handlers = {number: signal.signal(number, handle_signal) for number in signal_numbers}
    try:
        yield lambda: any(abort_flags)
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
