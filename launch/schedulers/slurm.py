"""Builds a job's Slurm batch script, and requeues or cancels the Slurm job when the launch ends."""

import shlex
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

from tenacity import RetryCallState, retry, stop_after_attempt, wait_exponential

from everstep.configs.loader import to_yaml
from everstep.configs.schema import Settings
from everstep.launch.run_state.job_spec import RunResult
from everstep.launch.run_state.run_dir import RunDir
from everstep.recovery.errors import EXIT_STOPPED, CommandFailed, InputError

_LAUNCH_PREFIX = "slurm-"
_TIMEOUT_S = 60.0
_MAX_ATTEMPTS = 6


def create_batch_script(settings: Settings, run_dir: RunDir) -> str:
    platform = settings.platform
    if any(character in str(run_dir.root) for character in "\n\r\\"):
        raise InputError("Slurm can't write its logs in a run_dir with a backslash or a line break")
    logs = str(run_dir.logs).replace("%", "%%")
    has_full_racks = platform.hosts_per_rack > 1 and not settings.hosts % platform.hosts_per_rack
    options = [
        "--job-name=everstep",
        f"--nodes={settings.hosts}",
        "--ntasks-per-node=1",
        "--exclusive",
        "--mem=0",
        *([f"--gpus-per-node={platform.gpus_per_host}"] if platform.gpus_per_host else []),
        *([f"--segment={platform.hosts_per_rack}"] if has_full_racks else []),
        "--no-kill",
        "--requeue",
        "--signal=USR1@300",
        "--open-mode=append",
        f"--output={logs}/slurm-%j.log",
    ]
    for option in settings.slurm.options:
        if not option.startswith("-") or not option.isprintable():
            raise InputError(f"slurm.options holds {option!r}, which is not an option such as --time=4:00:00")
        name, equals, value = option.partition("=")
        options = [existing for existing in options if existing.partition("=")[0] != name]
        if value or not equals:  # an empty value, as in `--segment=`, only removes the default
            options.append(option)
    # Each node writes its own log, so the tasks continue if the node with this script and srun is lost.
    srun = [
        "srun",
        "--no-kill",
        "--kill-on-bad-exit=0",
        "--wait=0",
        "--cpu-bind=none",
        "--open-mode=append",
        f"--output={logs}/%N.log",
    ]
    agent = [sys.executable, "-P", "-m", "everstep.launch", "agent", str(run_dir.root)]
    return "\n".join(
        [
            "#!/bin/bash",
            *(f"#SBATCH {_quote_option(option)}" for option in options),
            f"cd {shlex.quote(str(Path.cwd()))} || exit 2",
            f'launch="{_LAUNCH_PREFIX}$SLURM_JOB_ID.${{SLURM_RESTART_COUNT:-0}}"',
            f"work={shlex.quote(str(run_dir.internal_directory))}",
            f'printf %s {shlex.quote(to_yaml(settings))} > "$work/$launch.yaml" || exit 2',
            f'{shlex.join([*srun, *agent])} --config "$work/$launch.yaml" --launch "$launch"',
            "code=$?",
            "# A lost node makes srun fail, so the job's own exit code counts.",
            'exit "$(cat "$work/$launch.code" 2>/dev/null || echo $code)"',
            "",
        ]
    )


def _quote_option(option: str) -> str:
    """Quote `option` for an `#SBATCH` directive, whose rules differ from the shell's."""
    if not any(character in option for character in " \t#'\"\\") or (
        "=" not in option and option.count(" ") == 1
    ):
        return option
    return '"' + option.replace("\\", "\\\\").replace('"', '\\"') + '"'


def report_result(run_dir: RunDir, result: RunResult, exit_code: int) -> None:
    """Record `exit_code` for the batch script, and requeue or cancel the Slurm job if necessary.

    The controller's host does this, because the batch script may have been lost with its node.
    """
    launch_id = result.launch
    if not launch_id.startswith(_LAUNCH_PREFIX):
        return
    (run_dir.internal_directory / f"{launch_id}.code").write_text(str(exit_code))
    job_id = launch_id.removeprefix(_LAUNCH_PREFIX).partition(".")[0]
    state, batch_host, nodes = (
        _run_slurm_command("squeue", "--noheader", f"--jobs={job_id}", "--format=%T|%B|%N").strip().split("|")
    )
    if state != "RUNNING":
        return  # it was cancelled, or Slurm is requeueing it
    # Do not requeue a job that was signaled before its first step: its time limit would expire again.
    if exit_code == EXIT_STOPPED and (result.has_trained or not result.stopped_by):
        _run_slurm_command("scontrol", "requeue", job_id)
    elif batch_host not in _run_slurm_command("scontrol", "show", "hostnames", nodes).split():
        _run_slurm_command("scancel", job_id)  # nothing else would end it before its time limit


def _raise_command_failed(state: RetryCallState) -> NoReturn:
    raise CommandFailed(f"the job has ended, but `{shlex.join(state.args)}` keeps failing")


@retry(
    stop=stop_after_attempt(_MAX_ATTEMPTS),
    wait=wait_exponential(max=30),
    retry_error_callback=_raise_command_failed,
)
def _run_slurm_command(*command: str) -> str:
    """Run a Slurm command and return its stdout. It is retried, because a busy slurmctld can time out."""
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=_TIMEOUT_S, check=True).stdout
