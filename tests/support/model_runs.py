"""Runs `scripts/models.py` with and without faults, and compares it with plain PyTorch."""

import json

import pytest
import torch
from harness import SCRIPTS, Fault
from scripts import models
from scripts.reference import ReferenceJob, assert_trained_alike, collect_state

EXACT, BF16 = 1e-3, 0.05


def train_plain_pytorch(kinds, ranks=1):
    """Train in one process, in float32. Each micro-batch has the samples of all data-parallel ranks."""
    model, history = models.Model(kinds), []
    optimizers, average = models.make_optimizers(model, kinds), models.make_average(model)
    data_ranks = ranks // 2 if "tensor" in kinds else ranks
    micro_batch_size = data_ranks * models.get_micro_batch_size(kinds, ranks)
    job = ReferenceJob(model, optimizers, models.TOKENS, models.GLOBAL_BATCH, micro_batch_size, shuffle=False)
    for step in job.steps(total=models.STEPS):
        for tokens in step.batches():
            step.backward(*models.compute_loss_and_weight(model, tokens))
        gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
        history.append((step.loss, torch.nn.utils.get_total_norm(gradients).item()))
        for optimizer in optimizers:
            optimizer.step()
        average.update_parameters(model)
    averaged = {f"average.{name}": value for name, value in average.named_parameters() if "ema" in kinds}
    return model.state_dict() | averaged, history, collect_state(model, optimizers)


def start_model_run(
    everstep,
    kinds,
    ranks,
    replicas,
    *settings,
    faults=(),
    min_replicas_after=None,
    run_dir=None,
    total=models.STEPS,
):
    layout = (f"replicas={replicas}", f"ranks_per_replica={ranks}", "checkpoint.memory_every_steps=4")
    arguments = ("--", json.dumps({"kinds": kinds, "min_replicas_after": min_replicas_after, "total": total}))
    return everstep.start(
        f"script={SCRIPTS / 'models.py'}", *layout, *settings, *arguments, faults=faults, run_dir=run_dir
    )


def train_with_and_without_faults(everstep, kinds, ranks, *settings):
    replicas = 3 if ranks == 1 and "compile" not in kinds else 2
    clean = start_model_run(everstep, kinds, ranks, 1, f"lanes={replicas}", *settings).succeeded()
    faults = [Fault(2, 1, "backward", ranks - 1), Fault(5, 0, "exchange")]
    faults += [Fault(10, replica) for replica in range(replicas)]
    options = {"faults": faults, "min_replicas_after": {3: replicas, 6: replicas}, "total": models.STEPS - 1}
    start_model_run(everstep, kinds, ranks, replicas, *settings, run_dir="faulty", **options).succeeded()
    run = start_model_run(everstep, kinds, ranks, 1, *settings, run_dir="faulty")
    run.assert_same_as(clean)
    assert [event["replica"] for event in run.events("rejoined")] == [1, 0]
    assert [event["step"] >= 8 for event in run.events("restored")] == [True, True]
    assert not clean.events("ejected") and not run.events("audits_off")
    return run


def assert_matches_plain_pytorch(run, kinds, tolerance, ranks=1):
    weights, history, state = train_plain_pytorch(kinds, ranks)
    initial, final = models.Model(kinds).state_dict(), run.final_state()
    initial_state = collect_state(models.Model(kinds), [])
    assert_trained_alike(
        {name: value for name, value in final.items() if " " in name}, state, initial_state, 3 * tolerance
    )
    for name, expected in weights.items():
        expected_change = expected - initial[name.removeprefix("average.module.")]
        assert (final[name] - expected).norm() <= 3 * tolerance * expected_change.norm(), name
    for event in run.events("step"):
        measured = (event["loss"], event["metrics"]["norm"])
        assert measured == pytest.approx(history[event["step"] - 1], rel=tolerance)
