"""The examples: bitwise equal after kills and a restore, and equal to plain PyTorch within rounding."""

import difflib
import json
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from harness import DEVICE, ROOT, SCRIPTS, Fault, mark_soak
from safetensors.torch import load_file, save_file
from scripts.reference import assert_trained_alike, get_weights

# Each test makes four launches, and every process of some imports transformers.
pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900)]
EXAMPLES, DISTILGPT2 = ROOT / "examples", ROOT / "build" / "distilgpt2"


@pytest.fixture
def gpt2(tmp_path):
    """A narrow slice of distilgpt2, because the full model takes minutes on two cores."""
    if not (DISTILGPT2 / "downloaded").exists():
        pytest.skip("needs `make distilgpt2`")
    if DEVICE == "cuda":
        return DISTILGPT2
    directory = shutil.copytree(DISTILGPT2, tmp_path / "gpt2", ignore=shutil.ignore_patterns("model.*"))
    config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(config | {"n_embd": 768 // 48, "n_head": 2}))
    widths = {width: width // 48 for width in (768, 3 * 768, 4 * 768)}
    weights = {
        name: tensor[tuple(slice(widths.get(size)) for size in tensor.shape)].contiguous()
        for name, tensor in load_file(DISTILGPT2 / "model.safetensors").items()
    }
    save_file(weights, directory / "model.safetensors", {"format": "pt"})
    return directory


def train_with_and_without_faults(everstep, example, *arguments, ranks=1):
    settings = (f"script={SCRIPTS / 'example.py'}", "checkpoint.memory_every_steps=4", "checkpoint.deltas=0")
    command = (*settings, f"ranks_per_replica={ranks}", "--", EXAMPLES / example, *arguments)
    clean = everstep.start("checkpoint.every_steps=4", "checkpoint.keep=20", *command).succeeded()
    checkpoint = min((clean.dir / "checkpoints").glob("step-*"))
    resumed = everstep.start(f"resume_from={checkpoint}", "replicas=1", *command)
    resumed.assert_same_as(clean)
    assert resumed.events("step")[0]["step"] == 5
    run = everstep.start(*command, faults=[Fault(2, 0, "backward"), Fault(6, 0), Fault(6, 1, "exchange")])
    run.assert_same_as(clean)
    assert [event["replica"] for event in run.events("rejoined")] == [0]
    assert [event["step"] >= 4 for event in run.events("restored")] == [True]
    return run


def assert_like_plain_pytorch(everstep, run, example, *arguments):
    run_plain = partial(everstep.torchrun, 1) if example == "fsdp2.py" else everstep.alone
    run_plain(SCRIPTS / "example.py", EXAMPLES / example, *arguments)
    initial, plain = (torch.load(everstep.directory / name) for name in ("initial.pt", "final.pt"))
    assert_trained_alike(run.final_state(), plain, initial, 0.01)


@pytest.mark.parametrize(("example", "ranks"), [("classifier.py", 1), mark_soak("fsdp2.py", 2)])
def test_a_small_example(everstep, example, ranks):
    run = train_with_and_without_faults(everstep, example, "--steps=12", ranks=ranks)
    assert_like_plain_pytorch(everstep, run, example, "--steps=12")


def test_the_ported_ddp_loop_matches_the_original(everstep):
    arguments = ("--steps=60", "--in-order")
    run = train_with_and_without_faults(everstep, "ddp_after.py", *arguments, "--save=after.pt")
    assert_like_plain_pytorch(everstep, run, "ddp_after.py", *arguments, "--save=plain.pt")
    everstep.torchrun(2, EXAMPLES / "ddp_before.py", *arguments)
    after, before = (
        torch.load(everstep.directory / name, map_location="cpu") for name in ("after.pt", "weights.pt")
    )
    torch.testing.assert_close(after, before, rtol=1e-3, atol=1e-4)


def test_the_docs_show_the_diff_of_the_ddp_port():
    before, after = ((EXAMPLES / f"ddp_{name}.py").read_text().splitlines() for name in ("before", "after"))
    start = before.index("dist.init_process_group()"), after.index("device = bind_device()")
    diff = [
        line[0] + line[2:] for line in difflib.ndiff(before[start[0] :], after[start[1] :]) if line[0] != "?"
    ]
    assert "\n".join(line.rstrip() for line in diff) in (ROOT / "docs" / "models.md").read_text()


@pytest.mark.soak
def test_hugging_face(everstep, gpt2):
    arguments = ("hugging_face.py", f"--model={gpt2}", "--steps=6", "--length=24")
    run = train_with_and_without_faults(everstep, *arguments)
    saved = load_file(everstep.directory / "fine-tuned" / "model.safetensors")
    torch.testing.assert_close(saved, get_weights(run.final_state()), rtol=0, atol=0)
    steps = run.events("step")
    assert steps[-1]["metrics"]["held_out_loss"] < steps[0]["metrics"]["held_out_loss"]
    assert len({event["weight"] for event in steps}) > 1
    assert_like_plain_pytorch(everstep, run, *arguments)


@pytest.mark.soak
def test_lora(everstep, gpt2):
    arguments = ("lora.py", f"--model={gpt2}", "--steps=6", "--length=24")
    run = train_with_and_without_faults(everstep, *arguments)
    saved = load_file(everstep.directory / "fine-tuned" / "adapter_model.safetensors")
    adapters = {
        name.replace(".default", ""): value
        for name, value in get_weights(run.final_state()).items()
        if "lora_" in name
    }
    torch.testing.assert_close(saved, adapters, rtol=0, atol=0)
    assert_like_plain_pytorch(everstep, run, *arguments)


@pytest.mark.soak
def test_grpo(everstep):
    run = train_with_and_without_faults(everstep, "grpo.py", "--steps=40")
    assert_like_plain_pytorch(everstep, run, "grpo.py", "--steps=40")
    steps = run.events("step")
    assert steps[0]["metrics"]["reward"] < 0.3 and steps[-1]["metrics"]["reward"] > 0.7


@pytest.mark.soak
def test_token_shards(everstep):
    for shard_index in range(3):
        tokens = np.random.default_rng(shard_index).integers(1, 3, 50_000).cumsum() % 50
        np.save(everstep.directory / f"shard-{shard_index}.npy", tokens.astype(np.uint16))
    arguments = ("token_shards.py", *everstep.directory.glob("shard-*.npy"), "--vocab-size=50", "--steps=45")
    run = train_with_and_without_faults(everstep, *arguments)
    assert run.events("step")[-1]["loss"] < 1
    assert_like_plain_pytorch(everstep, run, *arguments)
