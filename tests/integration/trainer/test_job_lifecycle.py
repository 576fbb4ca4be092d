"""Faults around the loop: rejoining, `once`, `stop`, the leader, and the code after the loop."""

import pytest
from harness import kills, mark_soak


def test_a_rejoined_replica_has_the_current_learning_rate(everstep, clean_run):
    # Replica 1 rejoins, and is then the only replica that holds the learning rate.
    faults = [(1, 2, "forward"), (0, 8, "forward"), (2, 8, "forward")]
    run = everstep.train(kills(*faults), min_replicas_after={3: 3}, features=[])
    run.assert_same_as(clean_run(features=[]))
    run.assert_fired(faults)
    rates = [event["metrics"]["lr"] for event in run.events("step")]
    assert rates == sorted(set(rates))


def test_after_a_failed_commit_each_step_is_applied_exactly_once(everstep, clean_run):
    faults = [(2, 3, "vote"), (0, 4, "exchange")]
    run = everstep.train("max_restarts=0", kills(*faults), features=["weights", "random"])
    run.assert_same_as(clean_run(features=["weights", "random"]))  # compares each step's loss too
    run.assert_fired(faults)
    assert [event["step"] for event in run.events("step")] == list(range(1, 15))
    assert [run.events("step")[index]["working"] for index in (0, -1)] == [3, 1]


def test_the_optimizer_does_not_mutate_state_during_its_transfer(everstep):
    case = "lifecycle_cases.transfer_state_slowly"
    clean = everstep.start_case(case).succeeded()
    run = everstep.start_case(case, kills((1, 2, "forward"))).succeeded()
    assert [event["cause"] for event in run.events("ejected")] == ["died"]
    assert len(run.events("rejoined")) == 1
    assert run.summary["digest"] == clean.summary["digest"]


@pytest.mark.soak
def test_a_warmup_longer_than_timeout_s_blocks_no_replica_and_rejoins(everstep):
    run = everstep.start_case("lifecycle_cases.warm_up_slowly", "timeout_s=10", kills((1, 2, "forward")))
    assert [event["step"] > 30 for event in run.succeeded().events("rejoined")] == [True]


def test_initial_weights_agree_without_a_seed(everstep):
    run = everstep.start_case(
        "lifecycle_cases.initialize_by_pid", "replicas=3", "ranks_per_replica=2"
    ).succeeded()
    weights = [path.read_text() for path in everstep.directory.glob("weights*")]
    assert (len(weights), len(set(weights))) == (6, 1)
    assert not run.events("ejected")


def test_the_run_starts_if_the_source_of_the_initial_weights_dies(everstep):
    run = everstep.start_case(
        "lifecycle_cases.initialize_by_pid", "replicas=3", kills((0, 1, "send_state"))
    ).succeeded()
    assert [(event["replica"], event["cause"]) for event in run.events("ejected")] == [(0, "died")]


@pytest.mark.parametrize("ranks", [mark_soak(1), 2])
def test_once_fails_over_and_every_rank_gets_the_result(everstep, ranks):
    run = everstep.start_case(
        "lifecycle_cases.die_inside_once", "replicas=3", f"ranks_per_replica={ranks}"
    ).succeeded()
    assert [event["cause"] for event in run.events("ejected")] == ["died"]
    assert (everstep.directory / "evaluations").read_text() == "evaluated\n"
    results = [path.read_text() for path in everstep.directory.glob("result*")]
    assert (len(results), len(set(results))) == (3 * ranks, 1)  # including those of the rejoined replica


@pytest.mark.parametrize("replica_count", [mark_soak(1), 2])
def test_once_has_its_own_timeout(everstep, replica_count):
    run = everstep.start_case(
        "lifecycle_cases.hang_inside_once", f"replicas={replica_count}", "once_timeout_s=2"
    )
    run.failed(2, "job.once() has run on replica", "once_timeout_s")


def test_once_on_one_rank_only_is_an_error(everstep):
    run = everstep.start_case("lifecycle_cases.call_once_on_leader_only", "ranks_per_replica=2")
    run.failed(2, "job.once()", "if job.is_leader")


@pytest.mark.parametrize(("caller", "ranks"), [("all", 1), mark_soak("leader", 1), ("leader", 2)])
def test_stop_ends_the_run_after_this_step(everstep, caller, ranks):
    arguments = ("lifecycle_cases.stop_in_step_4", "replicas=3", f"ranks_per_replica={ranks}")
    completed = everstep.start_case(*arguments, total=4).succeeded()
    stopped = everstep.start_case(*arguments, total=100, caller=caller).succeeded()
    assert (stopped.summary["steps"], stopped.summary["digest"]) == (4, completed.summary["digest"])
    assert not stopped.events("ejected")


def test_each_step_has_one_leader_whose_output_reaches_the_terminal(everstep):
    layout = ("replicas=3", "ranks_per_replica=2")
    run = everstep.start_case("lifecycle_cases.print_role", *layout, kills((0, 3, "backward"))).succeeded()
    expected = [f"[bold]{number}[/bold] led" for number in range(1, 9)]
    assert [line for line in run.stdout.splitlines() if line.endswith(("led", "followed"))] == expected
    logs = "".join(path.read_text() for path in run.dir.glob("logs/replica-*/rank-*.log"))
    assert sorted(line for line in logs.splitlines() if line.endswith("led")) == expected


def test_another_replica_takes_over_the_code_after_the_loop(everstep):
    run = everstep.start_case("lifecycle_cases.die_after_loop", "replicas=3").succeeded()
    assert len(run.events("ejected")) == 1
    assert (everstep.directory / "export").read_text() == "the weights"
    assert (everstep.directory / "at exit").exists()


def test_a_replica_without_the_final_state_never_leaves_the_loop(everstep):
    run = everstep.start_case("lifecycle_cases.rejoin_after_last_step", kills((1, 2, "forward"))).succeeded()
    assert len(run.events("ready")) == 3
    assert [path.name for path in everstep.directory.glob("after*")] == ["after0"]


@pytest.mark.parametrize(
    ("mistake", "phrase"),
    [("break", "job.stop()"), ("exit", "job.stop()"), ("once result", "job.once()['result'] is a object")],
)
def test_a_loop_that_cannot_be_recovered_stops_the_run(everstep, mistake, phrase):
    everstep.start_case("lifecycle_cases.misuse_loop", mistake=mistake).failed(2, phrase)
    assert not (everstep.directory / "after").exists()


def test_faults_leak_no_threads_descriptors_or_store_keys(everstep):
    settings = ("replicas=3", "max_restarts=10", "once_timeout_s=30")
    faults = kills(*((1 + index % 2, 4 + 5 * index, "exchange") for index in range(6)))
    run = everstep.start_case("lifecycle_cases.check_for_leaks", *settings, faults).succeeded()
    assert [event["cause"] for event in run.events("ejected")] == 6 * ["died"]


def test_an_error_that_each_new_leader_repeats_fails_the_run(everstep):
    run = everstep.start_case(
        "lifecycle_cases.open_log_on_first_leader_only", "replicas=4", kills((0, 2, "forward"))
    )
    run.failed(1, "two replicas raised at the same location", "This process leads now", "NameError")


def test_the_loop_may_catch_an_error_from_once(everstep):
    run = everstep.start_case("lifecycle_cases.catch_error_from_once", "replicas=3").succeeded()
    assert (run.summary["ejections"], run.summary["metrics"]) == (0, {"failed": 1})


def test_metrics_of_a_slow_leader_and_of_once_are_logged(everstep):
    run = everstep.start_case("lifecycle_cases.record_on_slow_leader").succeeded()
    logged = [event["metrics"] for event in run.events("step")]
    assert logged == [{"once": number, "leader": number} for number in (1, 2, 3)]


def test_a_kill_during_a_background_save_is_retried(everstep):
    run = everstep.start_case("lifecycle_cases.die_in_background_save").succeeded()
    assert run.summary["ejections"] == 1
    assert (everstep.directory / "saved").exists()
