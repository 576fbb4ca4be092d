"""The output of the `everstep plan` command."""


def test_the_plan_matches_metas_rack_count_and_is_labeled_simulated(everstep):
    output = everstep.command("plan", "platform=gb200", "gpus=32768", "trials=2").succeeded().stdout
    for phrase in (
        "SIMULATED",
        "523, with 9,414 hosts and 37,656 GPUs",
        "13% of all, and 15% on top",
        "23 row(s) and 22 column(s)",
        "(assumed)",
    ):
        assert phrase in output
    assert "failures" in everstep.command("plan", "--help").succeeded().stdout


def test_a_sweep_prints_a_table_and_draws_it(everstep):
    output = (
        everstep.command("plan", "gpus=4096", "days=5", "trials=2", "sweep=my sweep.svg").succeeded().stdout
    )
    assert (
        "By GPU-hours" in output and "Simulated goodput" in (everstep.directory / "my sweep.svg").read_text()
    )
