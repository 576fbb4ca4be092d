"""The environment of a rank, the `deterministic` setting, bf16, and unsupported parallelism."""

import json

import pytest
from harness import DEVICE, Fault, mark_soak


def test_nccl_error_handling_is_disabled_despite_the_environment(everstep):
    everstep.environment = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
    everstep.start_case("environment_cases.record_environment", "replicas=1").succeeded()
    variables = json.loads((everstep.directory / "environment").read_text())
    assert (variables["TORCH_NCCL_ASYNC_ERROR_HANDLING"], variables["NCCL_SOCKET_IFNAME"]) == ("0", "=lo")
    assert variables["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"] == "0"


def test_a_nondeterministic_kernel_needs_deterministic_false(everstep):
    case = "environment_cases.use_nondeterministic_kernel"
    everstep.start_case(case).failed(2, "deterministic=false", "put_")
    faults = [Fault(2, 1), *(Fault(8, replica) for replica in range(3))]
    settings = ("deterministic=false", "spare_replicas=1", "checkpoint.memory_every_steps=5")
    run = everstep.start_case(case, *settings, faults=faults).succeeded()
    assert [event["cause"] for event in run.events("ejected")] == ["died"] * 4
    assert run.events("restored") and not run.events("audits_off")


@pytest.mark.parametrize("widths", [[4, 4], [4, 5]], ids=["equal", "different"])
def test_pipeline_stages_are_rejected(everstep, widths):
    layout = ("replicas=1", "ranks_per_replica=2")
    run = everstep.start_case("environment_cases.create_pipeline_stage", *layout, widths=widths)
    run.failed(2, "ipeline stages are not supported")


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [1, mark_soak(2)])
def test_the_built_in_trainer_in_bf16_survives_a_kill(everstep, ranks):
    settings = (
        "model=tiny",
        "model.layers=1",
        "data.seq_len=32",
        "train.steps=6",
        f"ranks_per_replica={ranks}",
    )
    clean, full = (everstep.start(*settings, f"train.bf16={bf16}").succeeded() for bf16 in (True, False))
    run = everstep.start(*settings, "train.bf16=true", faults=[Fault(3, 1, "exchange")]).succeeded()
    assert run.summary["digest"] == clean.summary["digest"] != full.summary["digest"]
    assert run.events("step")[-1]["loss"] == pytest.approx(full.events("step")[-1]["loss"], rel=0.01)
    assert run.events("started")[0]["fingerprint"]["device type"] == DEVICE


def test_a_native_abort_reports_its_stderr_and_the_crashing_line(everstep):
    run = everstep.start_case("environment_cases.abort_in_native_code", "replicas=1", "max_restarts=0")
    run.failed(1, "collectives do not match", "Fatal Python error: Aborted", " in crash\n")
