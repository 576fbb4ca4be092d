"""Each kind of model: the same bits after kills and a restore, and plain PyTorch's result within rounding."""

import pytest
from harness import DEVICE, Fault, mark_soak
from model_runs import (
    BF16,
    EXACT,
    assert_matches_plain_pytorch,
    start_model_run,
    train_plain_pytorch,
    train_with_and_without_faults,
)
from torch.distributed.fsdp import FSDPModule

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("kinds", "ranks", "tolerance"),
    [
        ("fsdp checkpointing", 2, EXACT),
        mark_soak("fsdp tensor", 4, EXACT),
        mark_soak("fsdp mixed", 2, BF16),
        ("ddp experts", 2, EXACT),
        mark_soak("ddp static fused", 2, EXACT),
        mark_soak("autocast checkpointing", 1, BF16),
        mark_soak("compile", 1, EXACT),
        ("optimizers ema experts", 1, EXACT),
    ],
)
def test_a_model_survives_faults_and_matches_plain_pytorch(everstep, kinds, ranks, tolerance):
    run = train_with_and_without_faults(everstep, kinds.split(), ranks)
    assert_matches_plain_pytorch(run, kinds.split(), tolerance, ranks)
    assert (run.dir / "device").read_text() == DEVICE


@pytest.mark.skipif(not hasattr(FSDPModule, "set_reduce_scatter_unused_params"), reason="needs a newer torch")
@pytest.mark.soak
def test_experts_under_fsdp2_survive_faults(everstep):
    """FSDP2 gives unused experts a zero gradient, so the optimizer differs from plain PyTorch's on those."""
    run = train_with_and_without_faults(everstep, ["fsdp", "experts"], 2)
    first = run.events("step")[0]
    assert (first["loss"], first["metrics"]["norm"]) == pytest.approx(
        train_plain_pytorch(["experts"], 2)[1][0], rel=EXACT
    )


def test_a_freeze_a_hang_and_a_kill_during_a_rejoin_are_recovered(everstep):
    """NCCL reports no error for a silent peer, so the survivors' kernels wait until they are aborted."""
    faults = [Fault(2, 1, "exchange", kind="freeze"), Fault(5, 0, "backward", kind="hang")]
    faults += [Fault(8, 2), Fault(8, 2, "receive_state")]
    clean = start_model_run(everstep, [], 1, 3).succeeded()
    run = start_model_run(everstep, [], 1, 3, faults=faults, min_replicas_after={3: 3, 6: 3, 9: 3})
    run.assert_same_as(clean)
    ejected = [(event["replica"], event["cause"]) for event in run.events("ejected")]
    assert ejected == [(1, "frozen"), (0, "hung"), (2, "died"), (2, "died")]
    assert not run.events("restored")


def test_a_bf16_reduction_changes_the_digest_and_faults_do_not(everstep):
    run = train_with_and_without_faults(everstep, [], 1, "wire_dtype=bfloat16", "audit.peer_every=1")
    assert_matches_plain_pytorch(run, [], BF16)
    assert run.summary["digest"] != start_model_run(everstep, [], 1, 3).succeeded().summary["digest"]
