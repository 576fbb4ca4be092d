"""State, datasets and compiled kernels stay equal on all replicas, or the run names the difference."""

import torch
from harness import Fault


def test_the_recompile_limit_is_an_error_that_dynamic_shapes_avoid(everstep):
    everstep.constants["everstep.trainer.compilation._MIN_RECOMPILE_LIMIT"] = 2
    run = everstep.start_case("unregistered_state_cases.exceed_recompile_limit", "replicas=1")
    run.failed(2, "dynamic=True")
    assert run.events("step")[-1]["step"] in (5, 6)  # the report of the last step may be in flight


def test_a_dataset_that_differs_in_one_sample_is_rejected_in_step_1(everstep):
    run = everstep.start_case("unregistered_state_cases.change_last_sample_by_pid")
    assert not run.failed(2, "the dataset's contents").events("step")


def test_registered_generators_survive_a_kill_a_restore_and_a_resume(everstep):
    arguments = ("unregistered_state_cases.train_with_registered_state", "checkpoint.memory_every_steps=5")
    clean = everstep.start_case(*arguments, total=9).succeeded()
    faults = [Fault(2, 1), Fault(7, 0), Fault(7, 1, "exchange")]
    run = everstep.start_case(*arguments, faults=faults, run_dir="faulty", total=7).succeeded()
    assert len(run.events("rejoined")) == len(run.events("restored")) == 1
    resumed = everstep.start_case(*arguments, run_dir="faulty", total=9).succeeded()
    assert resumed.events("restored")[-1]["step"] == 7
    assert resumed.summary["digest"] == clean.summary["digest"]
    everstep.run_case_alone("unregistered_state_cases.train_plain_pytorch", total=9)
    actual, expected = (torch.load(everstep.directory / name) for name in ("weights.pt", "expected.pt"))
    torch.testing.assert_close(actual, expected)


def test_a_late_weight_change_before_batches_ejects_at_most_once(everstep):
    case = "unregistered_state_cases.change_weights_before_later_batches"
    run = everstep.start_case(case, "checkpoint.enabled=false", faults=[Fault(2, 1)]).succeeded()
    assert [event["cause"] for event in run.events("ejected")] in (["died"], ["died", "diverged"])
    assert len(run.events("rejoined")) == 1
