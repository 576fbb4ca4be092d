"""The stored and public names of commit 206a182, and a run directory that it wrote.

Every expected value comes from that commit. A name may be added, but not removed or changed.
"""

import json
import shutil
from typing import get_args

import msgspec
import pytest
import yaml
from harness import ROOT, Fault
from saving import Training

from everstep.checkpoint.format import Part, decode_parts
from everstep.checkpoint.memory import SlotManifest
from everstep.checkpoint.reader import Index, find_checkpoints_at, open_snapshot
from everstep.goodput.event_types import AnyEvent
from everstep.launch.commands.status import DOING_BY_PHASE
from everstep.launch.health.monitor import QuarantineRecord
from everstep.recovery.protocol import ActivityPhase, FirstStep
from everstep.trainer.resume import compare_metadata

FIXTURE = ROOT / "tests" / "data" / "release-0.1.0"
# From an uninterrupted run of the fixture's script: each step's loss, and its micro-batches in sorted order.
UNINTERRUPTED_STEPS = {
    3: (2.6314728260040283, [[4, 12, 15], [6, 17, 5]]),
    4: (1.8848297595977783, [[13, 14, 17], [19, 21, 1]]),
    5: (1.431542158126831, [[19, 8, 3], [21, 0, 9]]),
    6: (1.4869227409362793, [[11, 16, 5], [15, 4, 7]]),
    7: (1.309151291847229, [[2, 20, 12], [13, 1, 6]]),
    8: (0.919293075799942, [[8, 1, 21], [18, 10, 18]]),
    9: (0.734885573387146, [[5, 0, 12], [9, 19, 13]]),
}

# The fields of each kind, checked against its struct. `RUNTIME_EVENT_FIELDS` has the rest.
EVENT_FIELDS = {
    "audits_off": "step",
    "controller_moved": "host old_host",
    "drained": "host incarnation replica step",
    "draining": "host replica",
    "ejected": "cause hosts incarnation replica step summary",
    "ended": "exit_code message",
    "fenced": "host incarnation replica",
    "finished": "digest step",
    "gave_up": "incarnation replica restarts step",
    "gpu_failure": "host reason",
    "gpu_warning": "host reason",
    "host_back": "host",
    "host_cleared": "host",
    "host_joined": "building host pid rack",
    "host_lost": "host step summary",
    "host_noticed": "host",
    "injected": "host incarnation replica step",
    "launched": "gpus pid version working_gpus",
    "paused": "needed replicas step",
    "placed": "hosts incarnation rack replica tier",
    "power_limit": "gpus watts",
    "power_not_held": "reason",
    "quarantined": "host reason",
    "ready": "incarnation replica",
    "rejoined": "away_s incarnation lane replica step",
    "request_refused": "reason",
    "restarting": "step",
    "restored": "differences location seconds skipped step tier",
    "save_failed": "error step",
    "save_requested": "step",
    "save_skipped": "step",
    "saved": "",
    "service_restarted": "service",
    "snapshot": "blocked_s busy_s step",
    "snapshot_failed": "error step",
    "spawned": "host incarnation pid rank replica torchrun_pid",
    "staging_moved": "error step",
    "started": "fingerprint lane_groups",
    "step": "spares working",
    "stopped": "digest step",
    "stopping": "by_signal",
    "straggler": "incarnation ratio replica step",
    "stuck": "step",
    "took_over": "incarnation lane rack replica step tier",
    "undrained": "host replica",
    "unpaused": "needed replicas step",
    "unplaced": "incarnation rack replica",
}
# All fields of these kinds, checked against the log of a run.
RUNTIME_EVENT_FIELDS = {
    "step": "time kind step total epoch loss samples weight metrics audit once_s working spares",
    "saved": "time kind step location bytes state_bytes base seconds",
    "injected": "time kind replica incarnation step host id fault rank phase",
}
# Their values depend on the versions and the machine.
ENVIRONMENT_FACTS = {"torch version", "NumPy version", "Python version", "CPU capability"}
FACTS = {
    "global_batch_size": "6",
    "micro_batch_size": "3",
    "seed": "7",
    "shuffle": "True",
    "dataset size": "22",
    "ranks": "1",
    "data-parallel ranks": "1",
    "device type": "cpu",
    "threads": "1",
    "deterministic algorithms": "True",
    "parameter shapes": "efdf415f7934ddda",
    "optimizers": "['AdamW']",
    "names in state": "['scheduler']",
    "the source of train.py": "00b00cfee806e7e5",
    "wire_dtype": "float32",
    "lanes": "2",
    "the optimizer's betas": "(0.9, 0.999)",
    "the optimizer's lr": "0.01",
    "the optimizer's weight_decay": "0.01",
    "the data": "d8ae7fdab89150bf02ae2ec901351021",
}


def assert_has_fields(record, names):
    assert not set(names.split()) - set(record), f"released fields are missing from {record}"


def read_newest_manifest(run):
    return json.loads(max(run.dir.glob("checkpoints/step-*/manifest.json")).read_text())


def read_state_entries(location):
    """The top-level entries of the state in the newest checkpoint of `location`, without tensor data."""
    with open_snapshot(find_checkpoints_at(str(location))[0]).open_shard(0) as shard:
        return {
            key: value for part in decode_parts(shard.layout) for key, value in json.loads(part.skeleton)[1]
        }


def start_fixture_script(everstep, *arguments, settings=(), faults=()):
    shutil.copy(FIXTURE / "train.py", everstep.directory)
    return everstep.start(
        "script=train.py", "replicas=2", *settings, "--", *arguments, run_dir="run", faults=faults
    )


@pytest.fixture
def stored_run(everstep):
    return shutil.copytree(FIXTURE / "run", everstep.directory / "run")


@pytest.mark.parametrize(
    ("settings", "restored_step"),
    [([], 4), (["resume_from=2"], 2), (["--config", "run/config.yaml"], 4)],
    ids=["delta", "base", "stored-config"],
)
def test_the_stored_run_resumes_with_the_same_samples(everstep, stored_run, settings, restored_step):
    run = start_fixture_script(everstep, "--steps=9", settings=settings).succeeded()
    (restored,) = run.events("restored")
    assert (restored["step"], restored["tier"], restored["skipped"]) == (restored_step, "storage", [])
    assert {text.partition(" (")[0] for text in restored["differences"]} <= ENVIRONMENT_FACTS

    expected = {step: values for step, values in UNINTERRUPTED_STEPS.items() if step > restored_step}
    # The audit of the last step loads its micro-batches again, so repeated lines are ignored.
    samples = sorted(map(json.loads, set((everstep.directory / "samples.jsonl").read_text().splitlines())))
    assert samples == [[step, batch] for step, (_, batches) in expected.items() for batch in batches]
    # The losses also depend on the restored weights, optimizer state and scheduler, and on the seeds.
    losses = {event["step"]: event["loss"] for event in run.events("step")[4:]}
    assert losses == pytest.approx({step: loss for step, (loss, _) in expected.items()}, rel=1e-4)


def test_the_stored_run_resumes_in_a_script_that_registers_more_state(everstep, stored_run):
    script = (FIXTURE / "train.py").read_text()
    script = script.replace(
        '{"scheduler": scheduler}', '{"scheduler": scheduler, "seen": (seen := {"steps": 0})}'
    )
    script += '    seen["steps"] += 1\n    step.record("seen", seen["steps"])\n'
    (everstep.directory / "train.py").write_text(script)
    run = everstep.start("script=train.py", "--", "--steps=6", run_dir="run").succeeded()
    assert "names in state" in " ".join(run.events("restored")[0]["differences"])
    last = run.events("step")[-1]
    assert (last["loss"], last["metrics"]["seen"]) == (pytest.approx(UNINTERRUPTED_STEPS[6][0], rel=1e-4), 2)


@pytest.mark.parametrize(
    ("argument", "difference"),
    [
        ("--seed=8", "seed (8, and was 7)"),
        ("--dataset-size=23", "dataset size (23, and was 22)"),
        ("--first-index=1", "the data"),
    ],
)
def test_the_stored_run_is_rejected_if_its_samples_would_differ(everstep, stored_run, argument, difference):
    run = start_fixture_script(everstep, "--steps=9", argument)
    run.failed(2, f"can't resume from step 4: this run differs in {difference}.")
    assert not (everstep.directory / "samples.jsonl").exists()


def test_the_commands_read_the_stored_run(everstep, stored_run):
    status = json.loads(everstep.command("status", stored_run, "--json").succeeded().stdout)
    assert (status["state"], status["step"], status["loss"]) == ("finished", 4, 1.8848297595977783)
    everstep.command("checkpoint", "verify", stored_run).succeeded()


@pytest.mark.parametrize(
    "name",
    [
        *["global_batch_size", "micro_batch_size", "seed", "shuffle", "dataset size"],
        *["the data", "the corpus", "model.heads", "model.kv_heads"],
    ],
)
def test_a_change_of_a_released_binding_fact_forbids_a_resume(name):
    forbidden, allowed = compare_metadata({name: "1"}, {name: "2"})
    assert [text.partition(" (")[0] for text in forbidden] == [name] and not allowed


def test_a_new_run_writes_the_released_fields(everstep):
    faults = [Fault(2, 1, kind="slow", seconds=0.1, delay_s=0.01)]
    run = start_fixture_script(everstep, "--steps=4", faults=faults).succeeded()

    manifest = read_newest_manifest(run)
    assert_has_fields(manifest, "checksum content")
    assert_has_fields(manifest["content"], "version header time files base delta")
    assert_has_fields(manifest["content"]["files"][0], "size index_start index_checksum state_bytes is_raw")
    header = manifest["content"]["header"]
    assert_has_fields(header, "step ranks branch resumed_from lanes ended facts first_step lane_groups")
    assert {name: header["facts"].get(name) for name in FACTS} == FACTS
    assert header["facts"].keys() >= ENVIRONMENT_FACTS
    assert read_state_entries(run.dir).keys() >= {
        *["parameters", "optimizer state", "optimizers", "optimized", "buffers"],
        *["modes", "trainable", "state", "modules"],
    }

    assert_has_fields(
        run.summary,
        "version status exit_code message steps loss metrics digest checkpoint restores ejections rejoins "
        "started_at wall_s",
    )
    for kind, names in RUNTIME_EVENT_FIELDS.items():
        assert_has_fields(run.events(kind)[0], names)


def test_the_built_in_trainer_writes_the_released_facts_and_class_names(everstep):
    (everstep.directory / "corpus.txt").write_text("abcdefghij klmnop\n" * 200 + "\n")
    settings = ["model=tiny", "data.path=corpus.txt", "data.seq_len=8", "train.steps=1", "replicas=1"]
    run = everstep.start(*settings).succeeded()
    expected = {
        "the corpus": "30e1c43a5968d34b14b298e13d08eead",
        "the data": "ebe4248e08b1f7e23e3628681a5f75f3",
        "dataset size": "441",
        "parameter shapes": "d3a525facf66d2f8",
        "model._target_": "everstep.trainer.llama.Llama",
        "model.dim": "64",
        "model.layers": "2",
        "model.heads": "4",
        "model.kv_heads": "2",
        "model.ffn_dim": "192",
        "model.vocab_size": "None",
        "model.rope_theta": "500000.0",
        "model.dropout": "0.0",
        "train.steps": "1",
        "train.warmup_steps": "20",
        "train.final_lr_factor": "0.1",
        "train.clip_norm": "1.0",
        "train.bf16": "False",
    }
    facts = read_newest_manifest(run)["content"]["header"]["facts"]
    assert {name: facts.get(name) for name in expected} == expected
    config = yaml.safe_load((run.dir / "config.yaml").read_text())
    assert config["data"]["_target_"] == "everstep.trainer.corpus.Corpus"


def test_a_checkpointer_writes_the_released_key_for_per_rank_state(tmp_path):
    Training(width=4).train_and_save(tmp_path, [1])
    _, pairs = read_state_entries(tmp_path)["state"]
    assert "everstep.ranks" in dict(pairs)


@pytest.mark.parametrize(
    ("struct_type", "names"),
    [
        (Index, "layout stored"),
        (Part, "skeleton tensors chunks model_keys"),
        (FirstStep, "loss metrics once_results"),
        (SlotManifest, "header stripes seals"),
        (QuarantineRecord, "version state reason until times most_links"),
    ],
)
def test_a_stored_struct_has_the_released_fields(struct_type, names):
    assert_has_fields([field.encode_name for field in msgspec.structs.fields(struct_type)], names)


def test_every_event_has_the_released_fields():
    fields_by_kind = {
        event_type.__struct_config__.tag: event_type.__struct_encode_fields__
        for event_type in get_args(AnyEvent)
    }
    for kind, names in EVENT_FIELDS.items():
        assert_has_fields(fields_by_kind[kind], names)
    # The events of the writer's and an agent's restart have further fields.
    assert_has_fields(fields_by_kind["service_restarted"], "pid host")


def test_the_status_of_a_running_job_has_the_released_fields(everstep):
    (everstep.directory / "pause").touch()
    run = everstep.train("replicas=1", pause_after=3)
    run.wait_for_step(2)
    status = json.loads(everstep.command("status", run.dir, "--json").succeeded().stdout)
    assert_has_fields(
        status,
        "version state message step total loss step_age_s working spares_ready checkpoint controller "
        "replicas hosts",
    )
    (replica,), (host,) = status["replicas"], status["hosts"]
    assert_has_fields(replica, "replica incarnation role leader lane host hosts doing still_s")
    assert_has_fields(host, "name state replicas rack building reason")
    assert (status["state"], replica["role"], host["state"]) == ("running", "working", "up")
    # The values of `doing`.
    assert_has_fields(
        [DOING_BY_PHASE[phase] for phase in ActivityPhase],
        "following waiting computing loading loop leading aside",
    )
