"""`Checkpointer` and the DCP adapters under torchrun, with no `Job`."""

from harness import SCRIPTS


def test_three_ranks_restore_what_two_ranks_saved(everstep, tmp_path):
    everstep.torchrun(2, SCRIPTS / "plain_ranks.py", "save")
    everstep.torchrun(3, SCRIPTS / "plain_ranks.py", "restore")
    assert len(list(tmp_path.glob("restored-*"))) == 3 * 3
    file_counts = {mode: len(list((tmp_path / mode).glob("*/*.data"))) for mode in ("fsdp", "ddp", "dcp")}
    assert file_counts == {"fsdp": 2, "ddp": 1, "dcp": 2}
