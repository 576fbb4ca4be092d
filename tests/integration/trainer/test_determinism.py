"""Each way in which a fault could silently change the result."""

from functools import partial

import pytest
import torch
from harness import Fault, kills, mark_soak
from scripts import train

FAULTS = [(0, 3, "backward"), (2, 8, "exchange")]


def assert_same_under_kills(everstep, clean_run, *settings, **options):
    run = everstep.train(*settings, kills(*FAULTS), min_replicas_after={5: 3}, **options)
    run.assert_same_as(clean_run(*settings, **options))
    run.assert_fired(FAULTS)
    return run


def test_random_numbers_do_not_depend_on_the_process(everstep, clean_run):
    in_process = assert_same_under_kills(everstep, clean_run, features=["random"])
    in_workers = everstep.train(kills(*FAULTS), min_replicas_after={5: 3}, features=["random"], workers=2)
    in_workers.assert_same_as(in_process)
    in_workers.assert_fired(FAULTS)


def test_ranks_and_micro_batches_draw_different_numbers(everstep):
    everstep.start_case(
        "determinism_cases.record_random_numbers", "replicas=1", "ranks_per_replica=2"
    ).succeeded()
    draws = [value for path in everstep.directory.glob("draws*") for value in path.read_text().split()]
    assert len(set(draws)) == len(draws) == 2 * 2 * 3 * 6


@pytest.mark.parametrize("feature", [mark_soak("shared"), mark_soak("bf16")])
def test_splitting_a_lane_does_not_change_its_sum(everstep, clean_run, feature):
    assert_same_under_kills(everstep, clean_run, features=[feature])


def test_deferred_fsdp2_sync_is_rejected(everstep):
    run = everstep.start_case("determinism_cases.defer_gradient_sync", "ranks_per_replica=2")
    run.failed(2, "set_requires_gradient_sync")


def test_unused_parameters_keep_no_gradient(everstep, clean_run):
    final = assert_same_under_kills(everstep, clean_run, features=["unused"]).final_state()
    torch.manual_seed(0)
    assert torch.equal(final["never.weight"], train.Net(["unused"]).never.weight)  # not even decayed
    assert "never.weight/step" not in final
    assert 0 < final["rare.weight/step"] < final["last.weight/step"]


def test_batch_norm_counts_every_micro_batch(everstep, clean_run):
    final = assert_same_under_kills(everstep, clean_run, features=["batchnorm"]).final_state()
    assert final["norm.num_batches_tracked"] == 14 * train.GLOBAL_BATCH // train.MICRO_BATCH


@pytest.mark.parametrize("use_once", [True, mark_soak(False)])
def test_an_fsdp2_spare_trains_on_current_weights_after_evaluating(everstep, use_once):
    layout = ["replicas=1", "spare_replicas=1", "ranks_per_replica=2"]
    start = partial(
        everstep.start_case, "determinism_cases.evaluate_on_sharded_spare", *layout, use_once=use_once
    )
    clean = start().succeeded()
    run = start(kills((0, 5, "forward"))).succeeded()
    assert [(event["replica"], event["step"]) for event in run.events("took_over")] == [(1, 5)]
    assert run.summary["digest"] == clean.summary["digest"]


@pytest.mark.parametrize(("settings", "thread_count"), [([], 1), (["threads=2"], 2)])
def test_threads_are_pinned_and_recorded(everstep, settings, thread_count):
    run = everstep.start_case("determinism_cases.train", *settings, total=1)
    fingerprint = run.succeeded().events("started")[0]["fingerprint"]
    assert fingerprint["threads"] == str(thread_count)
    assert (fingerprint["torch version"], fingerprint["device type"]) == (torch.__version__, "cpu")


@pytest.mark.parametrize(
    ("difference", "phrase"),
    [("threads", "threads (3, where the run has 1)"), mark_soak("version", "torch version (9.9, where")],
)
def test_a_restarted_replica_with_another_fingerprint_is_rejected(everstep, difference, phrase):
    run = everstep.start_case(
        "determinism_cases.restart_with_other_environment", difference=difference
    ).succeeded()
    assert [event["cause"] for event in run.events("ejected")] == ["died", "refused"]
    assert phrase in run.stdout
    assert not run.events("rejoined")


@pytest.mark.parametrize(
    ("step_number", "target", "phrase"),
    [
        (3, "weight", "the weights"),
        mark_soak(3, "lr", "the optimizer's settings"),
        mark_soak(3, "requires_grad", "requires_grad"),
        (8, "weight", "the final state"),
    ],
)
def test_a_diverged_replica_is_ejected_before_it_affects_the_result(everstep, step_number, target, phrase):
    start = partial(everstep.start_case, "determinism_cases.diverge_on_replica_0", "replicas=3")
    clean = start().succeeded()
    run = start(step_number=step_number, target=target).succeeded()
    assert [(event["replica"], event["cause"]) for event in run.events("ejected")] == [(0, "diverged")]
    assert phrase in run.stdout
    assert run.summary["digest"] == clean.summary["digest"]


def test_a_divergence_without_a_majority_stops_the_run(everstep):
    run = everstep.start_case(
        "determinism_cases.diverge_on_replica_0", "replicas=2", step_number=3, target="bias"
    )
    run.failed(2, "differ in the weights in step 4", "no majority")
    assert run.summary["steps"] <= 3


@pytest.mark.parametrize("killed_replicas", [mark_soak([1]), [1, 2]], ids=["minority", "majority"])
def test_unregistered_state_stops_the_run_at_a_rejoin(everstep, killed_replicas):
    faults = kills(*((replica, 3, "forward") for replica in killed_replicas))
    run = everstep.start_case("determinism_cases.use_unregistered_schedule", "replicas=3", faults)
    run.failed(2, "the optimizer's settings", "Job(state=...)")


@pytest.mark.parametrize("ranks", [1, mark_soak(2)])
def test_a_bad_sample_stops_the_run_after_two_replicas(everstep, ranks):
    layout = ("replicas=3", "spare_replicas=1", f"ranks_per_replica={ranks}")
    run = everstep.start_case("determinism_cases.load_bad_sample", *layout)
    location = f"step 3, micro-batch {3 // ranks}, samples [30, 31]"
    run.failed(1, location, 'raise KeyError("the label is missing")', "Traceback")
    assert len(run.events("ejected")) == 1


def test_external_kills_are_not_attributed_to_the_sample(everstep):
    # Rank 1's death makes rank 0 raise inside the same micro-batch, on three replicas in a row.
    layout = ("replicas=3", "spare_replicas=1", "ranks_per_replica=2")
    run = everstep.start_case("determinism_cases.kill_rank_1_in_one_micro_batch", *layout).succeeded()
    assert [event["summary"] for event in run.events("ejected")] == 3 * ["rank 1 died"]


def test_a_counter_that_affects_only_the_loss_stops_the_run(everstep):
    run = everstep.start_case("determinism_cases.scale_loss_by_counter", kills((0, 3, "forward")))
    run.failed(2, "the loss of one micro-batch", "step.number")
    assert not run.events("rejoined")


def test_an_unseeded_split_of_the_dataset_stops_the_run(everstep):
    run = everstep.start_case("determinism_cases.shuffle_dataset_by_pid")
    assert not run.failed(2, "the dataset's first batch", "unseeded").events("step")


@pytest.mark.parametrize("target", ["weights", "groups", mark_soak("dict"), mark_soak("dataset")])
def test_a_loop_may_mutate_state_before_its_batches(everstep, target):
    start = partial(everstep.start_case, "determinism_cases.mutate_before_batches", target=target)
    clean = start().succeeded()
    run = start(kills((0, 4, "forward"), (1, 9, "forward"))).succeeded()
    assert [event["cause"] for event in run.events("ejected")] == ["died", "died"]
    assert run.summary["digest"] == clean.summary["digest"]


def test_a_nan_gradient_of_weight_zero_under_fsdp2_is_rejected(everstep):
    run = everstep.start_case("determinism_cases.divide_by_zero_weight", "ranks_per_replica=2")
    run.failed(2, "weight 0", "NaN")


def test_an_autocast_around_the_loop_keeps_no_stale_weights(everstep):
    case = "determinism_cases.train_sharded_blocks"
    cached = everstep.start_case(case, faults=[Fault(2, 1, "backward")], cache_enabled=True).succeeded()
    uncached = everstep.start_case(case, cache_enabled=False).succeeded()
    assert cached.summary["digest"] == uncached.summary["digest"]


@pytest.mark.parametrize(
    ("routing", "phrase"),
    [("reentrant twice", "use_reentrant=False"), ("by rank", "set_reduce_scatter_unused_params")],
)
def test_a_model_that_fsdp2_would_reduce_incorrectly_is_rejected(everstep, routing, phrase):
    layout = ("replicas=1", "ranks_per_replica=2")
    everstep.start_case("determinism_cases.train_sharded_blocks", *layout, routing=routing).failed(2, phrase)


def test_zero_grad_before_the_update_is_an_error_only_in_step_1(everstep):
    everstep.start_case("determinism_cases.zero_gradients", step_number=1).failed(2, "Remove zero_grad()")
    everstep.start_case("determinism_cases.zero_gradients", step_number=2).succeeded()


def test_a_dataset_that_is_sliced_by_rank_is_rejected(everstep):
    run = everstep.start_case("determinism_cases.slice_dataset_by_rank", "replicas=1", "ranks_per_replica=2")
    run.failed(2, "DistributedSampler")
