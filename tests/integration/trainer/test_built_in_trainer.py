"""The built-in training script, in real processes."""

import shutil

import pytest
from harness import SCRIPTS, kills

SHORT_RUN = ["model=tiny", "data.seq_len=32", "train.steps=12", "train.warmup_steps=2", "train.eval_every=5"]
SHORT_RUN += ["train.global_batch_size=16", "train.eval_samples=16"]


def test_sharded_training_matches_unsharded_and_survives_a_kill(everstep):
    unsharded = everstep.start(*SHORT_RUN).succeeded()
    clean = everstep.start(*SHORT_RUN, "ranks_per_replica=2").succeeded()
    killed = everstep.start(*SHORT_RUN, "ranks_per_replica=2", kills((0, 4, "backward", 1))).succeeded()
    assert (killed.summary["ejections"], killed.summary["digest"]) == (1, clean.summary["digest"])
    assert clean.summary["metrics"] == pytest.approx(unsharded.summary["metrics"], rel=1e-3)
    held_out = {
        event["step"]: event["metrics"]["held_out_loss"]
        for event in clean.events("step")
        if "held_out_loss" in event["metrics"]
    }
    assert list(held_out) == [5, 10, 12]
    assert held_out[12] < held_out[5]
    assert {event["weight"] for event in clean.events("step")} == {16 * 32}


def test_target_replaces_the_model_the_optimizer_and_the_data(everstep):
    shutil.copy(SCRIPTS / "bigram.py", everstep.directory)
    settings = ["model._target_=bigram.create_model", "model.vocab_size=null"]
    settings += ["optimizer._target_=torch.optim.SGD", "optimizer.lr=20"]
    settings += ["data._target_=bigram.CountingCorpus", "+data.length=9"]
    assert everstep.start(*settings, "train.steps=30").succeeded().summary["loss"] < 0.1
    everstep.start("model._target_=bigram.missing").failed(2, "bigram.missing")
