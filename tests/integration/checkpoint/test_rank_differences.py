"""Replicas whose ranks hold different weights and buffers, and the ranks that gradients are averaged over."""

import pytest
import torch
from harness import SCRIPTS, Fault, mark_soak
from scripts.reference import assert_state_close

SCRIPT = SCRIPTS / "rank_layouts.py"


@pytest.mark.parametrize("layout", ["ddp experts", mark_soak("fsdp experts"), mark_soak("ddp context")])
def test_each_rank_matches_pytorch_after_kill_restore_and_resume(everstep, layout):
    def run_job(total, **options):
        settings = (f"script={SCRIPT}", "ranks_per_replica=2", "checkpoint.memory_every_steps=4")
        return everstep.start(*settings, "--", layout, total, **options).succeeded()

    run_job(7, run_dir="faulty", faults=[Fault(2, 1, "backward", 1), Fault(6, 0), Fault(6, 1)])
    run = run_job(9, run_dir="faulty")
    assert (len(run.events("rejoined")), len(run.events("restored"))) == (1, 2)
    assert run.summary["digest"] == run_job(9).summary["digest"]
    everstep.torchrun(2, SCRIPT, layout, 9)
    states = [torch.load(run.dir / f"rank-{rank}.pt") for rank in range(2)]
    for rank, state in enumerate(states):
        assert_state_close(state, torch.load(everstep.directory / f"rank-{rank}.pt"), tolerance=1e-4)
    assert torch.equal(*(state["weight trunk.weight"] for state in states))
    assert not torch.equal(*(state["buffer load"] for state in states))


def start_two_ranks(everstep, case, **arguments):
    return everstep.start_case(
        f"rank_difference_cases.{case}", "replicas=1", "ranks_per_replica=2", **arguments
    )


@pytest.mark.parametrize(
    ("case", "arguments", "phrases"),
    [
        ("seed_one_layer_by_rank", {}, ["1.weight differs", "seed"]),
        ("seed_buffer_by_rank", {}, ["mask differs between the ranks"]),
        ("use_one_ddp_group_per_rank", {}, ["get different samples", "data_mesh"]),
        ("set_divide_factor", {"factor": 1.0}, ["Remove set_gradient_divide_factor"]),
    ],
    ids=["weights", "buffers", "group", "divide factor"],
)
def test_an_ambiguous_layout_is_rejected_by_name(everstep, case, arguments, phrases):
    run = start_two_ranks(everstep, case, **arguments).failed(2, *phrases)
    assert not run.events("step")


def test_a_divide_factor_that_gives_the_mean_is_accepted(everstep):
    start_two_ranks(everstep, "set_divide_factor", factor=2.0).succeeded()


def test_unseeded_ranks_start_from_the_weights_of_rank_0(everstep):
    start_two_ranks(everstep, "seed_all_layers_by_rank").succeeded()
    states = [torch.load(everstep.directory / f"rank-{rank}.pt") for rank in range(2)]
    torch.testing.assert_close(*states, rtol=0, atol=0)
