"""`everstep submit`: submits a job to Slurm or Kubernetes, or prints it if `dry_run=true`."""

import re
import subprocess
from pathlib import Path

from msgspec.structs import replace

from everstep.configs.loader import check_batch, check_script
from everstep.configs.schema import Settings
from everstep.launch.inventory import get_emulated_hosts, get_expected_hosts, require_capacity
from everstep.launch.run_state.run_dir import RunDir
from everstep.launch.schedulers import kubernetes, slurm
from everstep.recovery.errors import CommandFailed, InputError

_TIMEOUT_S = 600.0


def submit_job(scheduler: str, settings: Settings) -> int:
    job = replace(settings, dry_run=False, address=settings.address or "auto")
    require_capacity(job, get_emulated_hosts(job))
    if job.hosts > 1 and re.fullmatch(r"[\d.]+", str(job.address)):
        raise InputError(
            f"address={job.address} is one host's. Give a subnet or an interface that all hosts have."
        )
    if job.script is None:
        check_batch(job, job.lanes or job.replicas)
    if scheduler == "kubernetes":  # paths refer to the pods' file system, so they are not checked here
        text = kubernetes.create_manifest(job)
        command = ["kubectl", "create", "--filename=-"]
    else:
        check_script(job)
        require_capacity(job, get_expected_hosts(job)[0])
        run_dir = RunDir(Path(job.run_dir).expanduser().absolute())
        text = slurm.create_batch_script(job, run_dir)
        command = ["sbatch"]
        if not settings.dry_run:
            run_dir.require_no_foreign_files()
            for directory in (run_dir.internal_directory, run_dir.logs):
                directory.mkdir(parents=True, exist_ok=True)
    if settings.dry_run:
        print(text, end="")
        return 0
    try:
        subprocess.run(command, input=text, text=True, timeout=_TIMEOUT_S, check=True)
    except FileNotFoundError:
        raise InputError(f"{command[0]} is not installed here. dry_run=true prints the job.") from None
    except subprocess.SubprocessError:
        raise CommandFailed(f"{command[0]} did not take the job") from None
    print(f"run_dir: {job.run_dir}")
    return 0
