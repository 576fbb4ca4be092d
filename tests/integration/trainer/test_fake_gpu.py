"""The code for a GPU, on the fake device and the fake NCCL of `scripts/fake_gpu.py`."""

import json

import pytest
import torch
from harness import Fault, mark_soak
from model_runs import EXACT, assert_matches_plain_pytorch, start_model_run, train_with_and_without_faults
from safetensors.torch import load_file


def test_kills_and_a_restore_keep_the_result_bit_identical(everstep):
    kinds = ["fake gpu", "ema"]
    run = train_with_and_without_faults(everstep, kinds, 1, "audit.peer_every=1")
    assert_matches_plain_pytorch(run, kinds, EXACT)
    assert (run.dir / "device").read_text() == "fake"
    everstep.command("checkpoint", "export", run.dir, "weights.safetensors").succeeded()
    exported = load_file(everstep.directory / "weights.safetensors")
    assert torch.equal(exported["head.weight"], run.final_state()["head.weight"])
    assert (everstep.directory / "weights.safetensors").stat().st_mode == (run.dir / "device").stat().st_mode


def test_a_flipped_bit_and_a_nan_are_detected_on_the_device(everstep):
    settings = (["fake gpu"], 1, 3, "wire_dtype=bfloat16", "spare_replicas=1")
    faults = [Fault(2, 1, kind="corrupt"), Fault(9, 2, kind="nan")]
    run = start_model_run(everstep, *settings, faults=faults, min_replicas_after={8: 4})
    run.assert_same_as(start_model_run(everstep, *settings).succeeded())
    assert [(e["replica"], e["cause"]) for e in run.events("ejected")] == [(1, "corrupt"), (2, "non-finite")]


@pytest.mark.parametrize("order", [1, mark_soak(-1)], ids=["to the device", "from it"])
def test_a_checkpoint_moves_between_the_cpu_and_the_device(everstep, order):
    first, second = [["ema"], ["ema", "fake gpu"]][::order]
    saved = start_model_run(everstep, first, 1, 2, "checkpoint.every_steps=8").succeeded()
    (checkpoint,) = (saved.dir / "checkpoints").glob("step-00000008*")
    resumed = start_model_run(everstep, second, 1, 2, f"resume_from={checkpoint}").succeeded()
    assert "device type" in " ".join(resumed.events("restored")[0]["differences"])
    torch.testing.assert_close(resumed.final_state(), saved.final_state())


def test_the_host_synchronizes_only_after_the_last_micro_batch(everstep):
    case = "fake_gpu_cases.count_synchronizations"
    steps = everstep.start_case(case, use_device=True).succeeded().events("step")
    # The last step is audited, which adds a micro-batch and a synchronization.
    assert [event["metrics"]["synchronizations"] for event in steps[:-1]] == [0, 0, 0]
    assert steps[2]["metrics"]["nccl_calls"] - steps[1]["metrics"]["nccl_calls"] == 2
    cpu_steps = everstep.start_case(case, use_device=False).succeeded().events("step")
    assert [event["loss"] for event in steps] == pytest.approx([event["loss"] for event in cpu_steps])


def test_a_rejoin_and_a_restore_do_not_duplicate_state_on_the_device(everstep):
    faults = [Fault(2, 1), Fault(8, 0), Fault(8, 1)]
    # Hundreds of small chunks pass through the fake NCCL, which must not count as a slow rejoin.
    settings = ("checkpoint.memory_every_steps=6", "patience_s=100")
    run = everstep.start_case("fake_gpu_cases.record_allocations", *settings, faults=faults).succeeded()
    assert [event["replica"] for event in run.events("rejoined")][:1] == [1]
    max_bytes = {}
    for line in (everstep.directory / "allocated").read_text().splitlines():
        name, is_rejoining, byte_count = json.loads(line)
        max_bytes[name, is_rejoining] = max(byte_count, max_bytes.get((name, is_rejoining), 0))
    weight_bytes = 500 * 500 * 4
    assert max_bytes["capture", False] == 0
    assert max_bytes["load", False] < 0.1 * weight_bytes  # which includes the round trip after the first step
    assert max_bytes["restore", True] < 0.1 * weight_bytes
    # A restore allocates AdamW's state, which did not exist yet.
    assert 2 * weight_bytes < max_bytes["restore", False] < 2.1 * weight_bytes


def test_a_checkpointer_saves_and_restores_device_tensors(everstep):
    everstep.run_case_alone("fake_gpu_cases.check_checkpointer")


def test_any_flipped_bit_changes_a_digest_on_the_device(everstep):
    everstep.run_case_alone("fake_gpu_cases.check_digests")
