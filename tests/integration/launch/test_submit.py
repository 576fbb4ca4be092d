"""The batch scripts and manifests of `everstep submit`. `tests/system` runs them on real schedulers."""

import os

import kubernetes_validate
import pytest
import yaml
from harness import ROOT

from everstep.configs.loader import load_settings

SPECIAL_ARGUMENTS = ["it's", "$(touch hacked)", "`touch hacked`", "${HOME}", "two\nlines", "größe"]
KUBERNETES = ["submit", "kubernetes", "kubernetes.image=example/train:1", "kubernetes.claim=shared"]


def parse_settings(text, tmp_path):
    (tmp_path / "parsed.yaml").write_text(text)
    return load_settings([], tmp_path / "parsed.yaml")


def install_fake_command(everstep, name, body):
    (everstep.directory / name).write_text(f"#!/bin/sh\n{body}\n")
    (everstep.directory / name).chmod(0o755)
    everstep.environment = {"PATH": f"{everstep.directory}:{os.environ['PATH']}"}


def get_job_spec(everstep, *settings):
    arguments = [*KUBERNETES, "script=/app/train.py", "run_dir=/shared/a", "dry_run=true", *settings]
    *_, job = yaml.safe_load_all(everstep.command(*arguments).succeeded().stdout)
    kubernetes_validate.validate(job, "1.34", strict=True)
    return job["spec"]


def get_pod_arguments(everstep, *settings):
    """Submits a job. Returns the arguments of its pods' `everstep`, with paths in the current directory."""
    install_fake_command(everstep, "kubectl", "cat > objects.yaml")
    paths = [f"kubernetes.mount={everstep.directory}", f"run_dir={everstep.directory}/a"]
    everstep.command(*KUBERNETES, *paths, "address=lo", *settings).succeeded()
    config, job = yaml.safe_load_all((everstep.directory / "objects.yaml").read_text())
    (everstep.directory / "settings.yaml").write_text(config["data"]["settings.yaml"])
    (container,) = job["spec"]["template"]["spec"]["containers"]
    return [
        argument.replace("$(NODE_NAME)", "n1").replace("/etc/everstep", ".").replace("=/dev/", "=./")
        for argument in container["command"][1:] + container["args"]
    ]


def test_a_batch_script_requests_racks_and_quotes_user_arguments(everstep):
    directory = everstep.directory
    (directory / "train.py").touch()
    arguments = [
        "submit",
        "slurm",
        "script=train.py",
        "platform=gb200",
        "replicas=4",
        "run_dir=$(touch hacked) a",
    ]
    arguments += ["slurm.options=['--time=4:00:00','--job-name=custom']"]
    script = everstep.command(*arguments, "dry_run=true", "--", *SPECIAL_ARGUMENTS).succeeded().stdout
    assert not (directory / "$(touch hacked) a").exists()
    options = {line.removeprefix("#SBATCH ") for line in script.splitlines()}
    assert options >= {
        "--nodes=90",
        "--segment=18",
        "--gpus-per-node=4",
        "--no-kill",
        "--requeue",
        "--job-name=custom",
    }
    assert "--job-name=everstep" not in options

    install_fake_command(everstep, "srun", 'printf "%s\\0" "$@" > srun.arguments; exit 137')
    install_fake_command(everstep, "sbatch", "SLURM_JOB_ID=7 bash; echo $? > batch.code")
    everstep.command(*arguments, "--", *SPECIAL_ARGUMENTS).succeeded()
    srun = (directory / "srun.arguments").read_text().split("\0")
    assert (
        srun[:2] == ["--no-kill", "--kill-on-bad-exit=0"]
        and (directory / "batch.code").read_text() == "137\n"
    )
    assert srun[srun.index("agent") + 1] == str(directory / "$(touch hacked) a")
    settings = load_settings([], directory / srun[srun.index("--config") + 1])
    assert (list(settings.script_args), settings.address, settings.dry_run) == (
        SPECIAL_ARGUMENTS,
        "auto",
        False,
    )
    assert not (directory / "hacked").exists()
    install_fake_command(everstep, "sbatch", "exit 1")
    everstep.command(*arguments).failed(1, "sbatch did not take the job")
    everstep.command(*arguments, 'slurm.options=["--time=1\ntouch hacked"]').failed(2, "slurm.options")


@pytest.mark.parametrize(
    ("platform", "pods", "gpus"),
    [("gb200", [18] * 3, 4), ("catalina", [36] * 3, 2), ("h100", [3], 8), ("laptop", [1], None)],
)
def test_kubernetes_objects_pass_the_api_schemas(everstep, platform, pods, gpus):
    arguments = [
        f"platform={platform}",
        "script=/app/train.py",
        "run_dir=/shared/$(A)",
        "kubernetes.namespace=ml",
    ]
    arguments += [
        "+kubernetes.pod.tolerations=[{key:gpu,operator:Exists}]",
        "+kubernetes.container.env=[{name:A,value:b}]",
    ]
    output = (
        everstep.command(*KUBERNETES, *arguments, "dry_run=true", "--", *SPECIAL_ARGUMENTS).succeeded().stdout
    )
    config, *objects = yaml.safe_load_all(output)
    jobs = [resource for resource in objects if resource["kind"] == "Job"]
    for resource in (config, *jobs):
        for version in ("1.34", "1.37"):
            kubernetes_validate.validate(resource, version, strict=True)
    assert (
        list(parse_settings(config["data"]["settings.yaml"], everstep.directory).script_args)
        == SPECIAL_ARGUMENTS
    )
    assert [job["spec"]["parallelism"] for job in jobs] == pods
    templates = [
        resource["spec"]["channel"]["resourceClaimTemplate"]["name"]
        for resource in objects
        if resource not in jobs
    ]
    specs = [job["spec"]["template"]["spec"] for job in jobs]
    assert [
        claim["resourceClaimTemplateName"] for spec in specs for claim in spec["resourceClaims"]
    ] == templates
    assert len(templates) == (3 if pods[0] >= 18 else 0)
    (container,) = specs[0]["containers"]
    assert container["resources"]["limits"].get("nvidia.com/gpu") == gpus
    assert [variable["name"] for variable in container["env"]] == [
        "NODE_NAME",
        "A",
    ] and "/shared/$$(A)" in container["command"]
    specs[0]["restartPolicies"] = "Never"
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(jobs[0], "1.34", strict=True)


def test_a_job_replaces_a_pod_that_is_still_terminating(everstep):
    spec = get_job_spec(everstep)
    # The API server rejects TerminatingOrFailed together with any podFailurePolicy.
    assert spec.get("podReplacementPolicy") == "TerminatingOrFailed" and "podFailurePolicy" not in spec
    assert spec["backoffLimitPerIndex"] == 100


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (["platform=gb200"], {"rdma/rdma_shared_device_a": 1}),
        (
            ["platform=h100", "kubernetes.rdma_resource=vpc.amazonaws.com/efa", "kubernetes.rdma_count=32"],
            {"vpc.amazonaws.com/efa": 32},
        ),
        (["platform=gb200", "kubernetes.rdma_resource=null"], {}),
        (["platform=laptop"], {}),
    ],
)
def test_a_gpu_pod_requests_an_rdma_device_and_may_lock_memory(everstep, settings, expected):
    (container,) = get_job_spec(everstep, *settings)["template"]["spec"]["containers"]
    limits = container["resources"]["limits"]
    assert {name: count for name, count in limits.items() if name != "nvidia.com/gpu"} == expected
    assert container.get("securityContext") == ({"capabilities": {"add": ["IPC_LOCK"]}} if expected else None)


def test_the_final_image_installs_the_rdma_libraries_on_python_3_15():
    dockerfile = ROOT / "Dockerfile"
    header, base_stage, *_, final_stage = dockerfile.read_text().split("\nFROM ")
    assert base_stage.startswith("${PYTHON} AS base\n") and final_stage.startswith("base\n")
    instructions = [line for line in base_stage.splitlines() if not line.startswith("#")]
    assert {"libibverbs1", "ibverbs-providers"} <= set(" ".join(instructions).split())
    assert "PYTHON=python:3.15-" in header


@pytest.mark.parametrize(
    ("setting", "exit_code", "reason"),
    [("data.path=missing.txt", 2, "missing.txt"), ("script=fail.py", 1, "ZeroDivisionError")],
)
def test_a_failed_jobs_pod_exits_with_0_and_a_termination_message(everstep, setting, exit_code, reason):
    (everstep.directory / "fail.py").write_text("1 / 0")
    arguments, log = get_pod_arguments(everstep, setting), everstep.directory / "termination-log"
    for _ in range(2):  # the second pod starts after the job has ended
        assert reason in everstep.command(*arguments).succeeded().stderr
        assert log.read_text().startswith(f"exit code {exit_code}: ") and reason in log.read_text()
        log.unlink()


def test_a_preempted_pod_exits_with_75_and_its_replacement_resumes(everstep):
    arguments = get_pod_arguments(everstep, "model=tiny", "train.steps=1000000000", "replicas=1")
    first = everstep.begin(*arguments)
    first.dir = everstep.directory / "a"
    first.wait_for_event("step")
    first.process.terminate()
    first.stopped()
    second = everstep.begin(*arguments)
    second.dir = first.dir
    assert second.wait_for_event("restored")["step"] == first.events("stopped")[0]["step"]
    everstep.command("stop", second.dir).succeeded()
    second.succeeded()
    assert not (everstep.directory / "termination-log").exists()


def test_a_pod_runs_the_job_and_a_late_pod_starts_nothing(everstep):
    command = get_pod_arguments(everstep, "model=tiny", "train.steps=3")
    for _ in range(2):
        everstep.command(*command).succeeded()
    log = (everstep.directory / "a/events.jsonl").read_text()
    assert (log.count('"launched"'), log.count('"kind":"step"')) == (1, 3)


def test_other_hosts_do_not_retry_a_rejected_launch(everstep):
    (everstep.directory / "a.yaml").write_text("data.path: corpus.txt")
    arguments = ["agent", "job", "--config=a.yaml", "--address=lo", "--launch=7"]
    everstep.command(*arguments).failed(2, "corpus.txt")
    (everstep.directory / "corpus.txt").write_text("It is here now. " * 1000)
    everstep.command(*arguments).failed(2, "corpus.txt")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["submit", "kubernetes"], "kubernetes.image"),
        (KUBERNETES, "must be inside kubernetes.mount"),
        ([*KUBERNETES, "run_dir=/shared/a", "kubernetes.name=My_Job"], "small letters"),
        ([*KUBERNETES, "run_dir=/shared/../tmp/a"], "must be inside"),
        ([*KUBERNETES, "run_dir=/shared/a", "checkpoint.dir=/saved"], "checkpoint.dir=/saved"),
        ([*KUBERNETES, "run_dir=/shared/a", "kubernetes.rdma_resource=ib"], "kubernetes.rdma_resource"),
        ([*KUBERNETES, "run_dir=/shared/a", "kubernetes.rdma_count=0"], "kubernetes.rdma_count"),
        (["submit", "slurm", "hosts=2", "address=10.0.0.1"], "one host's"),
        (["submit", "slurm", "script=missing.py"], "no file"),
        (["submit", "slurm", "script=a.py", "platform=gb200", "hosts=20"], "does not fit"),
    ],
)
def test_invalid_settings_are_not_submitted(everstep, arguments, expected):
    everstep.command(*arguments, "dry_run=true").failed(2, expected)
