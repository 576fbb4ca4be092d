"""The files in which a launch publishes its job to the other hosts, and its result when it ends."""

import os
from contextlib import suppress
from typing import Literal

import msgspec
from msgspec import Struct

from everstep.checkpoint.nfs import read_shared_file, revalidate_path
from everstep.configs.schema import Settings
from everstep.launch.run_state.resume_plan import ResumePlan
from everstep.launch.run_state.run_dir import RunDir, write_atomically, write_private
from everstep.recovery.errors import InputError
from everstep.recovery.signing import sign_message, verify_message


class JobSpec(Struct, frozen=True):
    """Everything that a host needs to run replicas or to take over the controller."""

    settings: Settings
    script: str
    arguments: list[str]
    working_directory: str
    resume_plan: ResumePlan
    run_metadata: dict[str, str]  # compared with the checkpoint's on a resume
    log_offset: int  # the byte offset of this launch's first event in `events.jsonl`
    launch_id: str  # a scheduler's ID for this launch, or empty

    def write(self, run_dir: RunDir) -> None:
        write_private(run_dir.job_spec, sign_message(run_dir.secret.read_bytes(), self))


def read_job_spec(run_dir: RunDir) -> tuple[JobSpec, bytes] | None:
    """Return the job spec and the secret that signed it, or `None` if no job has published one.

    Raises `InputError` if another user owns the files, or if the signature is invalid.
    """
    with suppress(FileNotFoundError):
        # The spec names a program to run, so only this user's files are trusted.
        if any(
            path.stat().st_uid != os.getuid() for path in (revalidate_path(run_dir.secret), run_dir.job_spec)
        ):
            raise InputError(f"the job in {run_dir.root} is another user's")
        secret = read_shared_file(run_dir.secret)
        signed = read_shared_file(run_dir.job_spec)
        if job_spec := verify_message(secret, signed, JobSpec):
            return job_spec, secret
        if secret == read_shared_file(run_dir.secret):  # otherwise a new launch started between the reads
            raise InputError(f"{run_dir.job_spec} was not written by the job")
    return None


class RunResult(Struct, frozen=True):
    """How a launch ended. The controller's host writes it for the other hosts and for the next launch."""

    launch: str
    exit_code: int
    message: str
    stopped_by: Literal["a user", "a signal"] | None = None  # a scheduler must not undo `everstep stop`
    has_trained: bool = False

    def write(self, run_dir: RunDir) -> None:
        write_atomically(run_dir.result, msgspec.json.encode(self))


def read_run_result(run_dir: RunDir) -> RunResult | None:
    with suppress(FileNotFoundError):
        return msgspec.json.decode(read_shared_file(run_dir.result), type=RunResult)
    return None
