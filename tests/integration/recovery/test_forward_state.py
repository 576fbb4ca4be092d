"""Buffers, attributes and weights that a forward changes, against plain PyTorch and fault-free runs."""

import json
import tempfile
from pathlib import Path

import pytest
import torch
from harness import DEVICE, SCRIPTS, Fault, Launcher
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from scripts import stateful_modules
from scripts.reference import ReferenceJob, assert_state_close, collect_state

from everstep.trainer import Job

combinations = st.fixed_dictionaries(
    {
        "modules": st.lists(st.sampled_from(list(stateful_modules.MODULES)), min_size=1, max_size=5),
        "optimizer": st.sampled_from(list(stateful_modules.OPTIMIZERS)),
        "scheduler": st.sampled_from(list(stateful_modules.SCHEDULERS)),
        "perturbation": st.sampled_from([None, None, "in place", "data"]),
    }
)


def compute_state(job_type, **options):
    _, model, optimizer = stateful_modules.train(job_type, **options)
    return collect_state(model, [optimizer])


def check_under_faults(launcher, options, *extra_settings):
    """Three replicas lose one and then all, and a second launch resumes. One replica has no fault."""

    def start(total, replica_count, *more, **keywords):
        script = f"script={SCRIPTS / 'stateful_modules.py'}"
        arguments = ("--", json.dumps(options | {"total": total}), replica_count)
        common = (script, f"replicas={replica_count}", "checkpoint.memory_every_steps=4", *extra_settings)
        return launcher.start(*common, *more, *arguments, **keywords).succeeded()

    clean = start(9, 1, "lanes=3")
    faults = [Fault(2, 0, "backward"), *(Fault(6, replica) for replica in range(3))]
    start(7, 3, run_dir="faulty", faults=faults)
    run = start(9, 2, run_dir="faulty")
    run.assert_same_as(clean)
    assert [event["replica"] for event in run.events("rejoined")] == [0]
    assert [event["step"] >= 4 for event in run.events("restored")] == [True, True]
    assert not clean.events("ejected") and not run.events("audits_off")
    if DEVICE == "cpu":  # a GPU draws other random numbers
        assert_state_close(run.final_state(), compute_state(ReferenceJob, **options, total=9))


@pytest.mark.gpu
def test_all_modules_survive_a_kill_a_restore_and_a_resume(everstep):
    options = {"modules": list(stateful_modules.MODULES), "optimizer": "adamw", "perturbation": "in place"}
    check_under_faults(everstep, options, "audit.peer_every=1")


@pytest.mark.soak
@pytest.mark.timeout(3600)
def test_random_combinations_survive_a_kill_a_restore_and_a_resume():
    @settings(max_examples=20, phases=[Phase.generate])
    @given(combinations.filter(lambda options: len(options["modules"]) > 2))
    def check(options):
        with tempfile.TemporaryDirectory() as directory:
            launcher = Launcher(Path(directory))
            try:
                check_under_faults(launcher, options)
            finally:
                launcher.kill_all()

    check()


@pytest.mark.parametrize(
    "lengths", [[32], [32, 12, 20, 40, 16]], ids=["one length", "a length for each step"]
)
def test_a_llama_with_dynamic_rope_matches_plain_pytorch(lengths):
    transformers = pytest.importorskip("transformers")

    def train(job_type):
        torch.manual_seed(0)
        config = transformers.LlamaConfig(
            vocab_size=32,
            hidden_size=16,
            intermediate_size=16,
            num_hidden_layers=1,
            num_attention_heads=2,
            max_position_embeddings=14,
            rope_parameters={"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0},
            initializer_range=0.3,
        )
        model = transformers.LlamaForCausalLM(config)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
        job = job_type(model, optimizer, torch.randint(32, (40, 64)), global_batch_size=6, micro_batch_size=2)
        for step in job.steps(total=5):
            for tokens in step.batches():
                tokens = tokens[:, : lengths[(step.number - 1) % len(lengths)]]
                output = model(tokens, labels=tokens, output_hidden_states=True)  # which installs hooks
                step.backward(output.loss + sum(hidden.mean() for hidden in output.hidden_states))
            optimizer.step()
            if job_type is Job:  # an evaluation on longer inputs must not change the state
                job.once(lambda: model(torch.zeros(1, 64, dtype=torch.int64)) and None)
        return collect_state(model, [optimizer])

    assert_state_close(train(Job), train(ReferenceJob), tolerance=1e-5)


def test_a_late_perturbation_corrupts_no_snapshot_or_vote(everstep):
    case = "forward_state_cases.perturb_weights"
    clean = everstep.start_case(case).succeeded()
    faults = [Fault(7, 0), Fault(7, 1)]
    run = everstep.start_case(
        case, "checkpoint.memory_every_steps=2", faults=faults, first_step=3
    ).succeeded()
    assert run.summary["digest"] == clean.summary["digest"]
    assert [event["cause"] for event in run.events("ejected")] == ["died", "died"]
    assert run.events("restored") and not run.events("snapshot_failed")


def test_a_late_attribute_change_on_one_replica_reaches_all(everstep):
    run = everstep.start_case("forward_state_cases.count_in_last_lane", "replicas=3").succeeded()
    assert [event["metrics"]["count"] for event in run.events("step")] == [0, 0, 2, 4, 6]
    assert not run.events("ejected") and not run.events("stuck")


def test_a_schedule_free_optimizer_evaluates_inside_once(everstep):
    pytest.importorskip("schedulefree")
    case = "forward_state_cases.train_schedule_free"
    faults = [Fault(2, 1), Fault(7, 0), Fault(7, 1)]
    run = everstep.start_case(case, "checkpoint.memory_every_steps=4", faults=faults)
    run.assert_same_as(everstep.start_case(case).succeeded())
    assert {event["cause"] for event in run.events("ejected")} == {"died"}
    everstep.run_case_alone(case)
    assert_state_close(run.final_state(), torch.load(everstep.directory / "final.pt"), tolerance=1e-5)
