"""Real runs whose state is more than plain tensors, or whose script changes between launches."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from harness import SCRIPTS, Fault
from saving import directory_of

from everstep.checkpoint import CheckpointError, CheckpointReader
from everstep.checkpoint.export import export_checkpoint
from everstep.checkpoint.format import CheckpointRef, verify_snapshot
from everstep.checkpoint.reader import open_snapshot
from everstep.launch.system import environment

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

SETTINGS_CASE = "restored_state_cases.train_with_settings"
FACTORED_CASE = "restored_state_cases.train_with_factored_state"


def test_quantized_state_survives_a_rejoin_restore_and_resume(everstep):
    script = SCRIPTS / "optimizer_kinds.py"
    everstep.alone(script, "reference", 9)
    plain, fault_free = (torch.load(everstep.directory / name) for name in ("plain.pt", "final.pt"))
    # The Job sums bf16 gradients in fp32, which for two terms rounds as PyTorch's own sum does.
    torch.testing.assert_close(fault_free, plain, rtol=0, atol=0)

    # Imported once by each launcher, and not by each process that it forks.
    everstep.constants = {f"{environment.__name__}._PRELOADED": (*environment._PRELOADED, "bitsandbytes")}
    settings = [f"script={script}", "checkpoint.memory_every_steps=5"]
    faults = [Fault(2, 1), Fault(7, 0), Fault(7, 1)]
    run = everstep.start(*settings, "replicas=2", "--", 8, 3, run_dir="run", faults=faults).succeeded()
    assert len(run.events("injected")) == 3
    assert run.summary["rejoins"] == 1
    assert [event["step"] for event in run.events("restored")] == [5]
    resumed = everstep.start(*settings, "replicas=1", "--", 9, run_dir="run").succeeded()
    assert resumed.events("restored")[-1]["step"] == 8
    torch.testing.assert_close(resumed.final_state(), fault_free, rtol=0, atol=0)

    weights = CheckpointReader(resumed.dir).read_unsharded("model.")
    assert torch.equal(weights["model.0.2.weight.int_data"], plain["model"]["0.2.weight"]["int_data"])
    assert torch.equal(weights["model.1.fp32_weight"], plain["model"]["1.fp32_weight"])


def test_changed_settings_apply_and_survive_later_faults(everstep):
    first = everstep.start_case(SETTINGS_CASE, run_dir="run", is_changed=False).succeeded()
    fault_free = everstep.start_case(SETTINGS_CASE, f"resume_from={first.dir}", is_changed=True).succeeded()
    assert "state['scheduler'].T_max (the new value applies)" in fault_free.stdout
    # One restore from the earlier launch's checkpoint, a rejoin, and one from this launch's snapshot.
    faults = [Fault(6, 0), Fault(6, 1), Fault(7, 1), Fault(12, 0), Fault(12, 1)]
    run = everstep.start_case(
        SETTINGS_CASE, "checkpoint.memory_every_steps=10", run_dir="run", faults=faults, is_changed=True
    ).succeeded()
    assert len(run.events("injected")) == 5
    assert [event["step"] for event in run.events("restored")][-2:] == [4, 10]
    assert [event["step"] for event in run.events("step")].count(5) == 2
    assert run.summary["digest"] == fault_free.summary["digest"]


def test_factored_fsdp2_state_survives_rejoin_restore_and_resume(everstep):
    settings = ["ranks_per_replica=2", "checkpoint.memory_every_steps=5"]
    fault_free = everstep.start_case(FACTORED_CASE, *settings, total=9).succeeded()
    faults = [Fault(2, 1), Fault(7, 0), Fault(7, 1)]
    run = everstep.start_case(FACTORED_CASE, *settings, run_dir="run", faults=faults, total=8).succeeded()
    assert (len(run.events("injected")), run.summary["rejoins"]) == (3, 1)
    resumed = everstep.start_case(FACTORED_CASE, *settings, "replicas=1", run_dir="run", total=9).succeeded()
    assert [event["step"] for event in resumed.events("restored")] == [5, 8]
    assert resumed.summary["digest"] == fault_free.summary["digest"]


def test_the_checkpointer_keeps_what_differs_by_rank(everstep, tmp_path):
    everstep.torchrun(2, SCRIPTS / "rank_local_state.py", "save")
    everstep.torchrun(3, SCRIPTS / "rank_local_state.py", "restore")
    assert len(list(tmp_path.glob("*.done"))) == 5

    def get_file_sizes(kind, step):
        return [path.stat().st_size for path in sorted(directory_of(tmp_path / kind, step).glob("*.data"))]

    assert len(get_file_sizes("equal", 2)) == len(get_file_sizes("parameter", 1)) == 1
    first_size, second_size = get_file_sizes("buffer", 2)
    assert first_size - second_size > 64 * 66 * 4  # the weights are stored once
    verify_snapshot(open_snapshot(CheckpointRef(str(directory_of(tmp_path / "buffer", 2)))))

    for kind in ("buffer", "optimizer", "factored"):
        export_checkpoint(CheckpointReader(tmp_path / kind), tmp_path / f"{kind}.safetensors")
    with pytest.raises(CheckpointError, match=r"state\['1.weight'\]\['variance'\] differs between ranks"):
        export_checkpoint(CheckpointReader(tmp_path / "optimizer"), tmp_path / "exported")
    with pytest.raises(CheckpointError, match=r"the parameter 1\.weight differs between ranks"):
        export_checkpoint(CheckpointReader(tmp_path / "parameter"), tmp_path / "parameter.safetensors")


def test_a_stock_checkpoint_is_rejected_with_instructions(everstep, tmp_path):
    dcp.save({"w": torch.ones(1)}, checkpoint_id=tmp_path / "stock" / "step-500")
    torch.save({}, tmp_path / "weights.pt")
    for setting, instruction in [
        ("checkpoint.dir=stock", "dcp.load("),
        ("checkpoint.dir=weights.pt", "torch.load("),
        ("resume_from=stock/step-500", "dcp.load("),
        ("resume_from=weights.pt", "torch.load("),
    ]:
        everstep.start_case("checkpoint_cases.exit_at_start", setting).failed(2, instruction)
    assert [path.name for path in (tmp_path / "stock").iterdir()] == ["step-500"]
