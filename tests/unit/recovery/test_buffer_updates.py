"""Buffers and attributes that a forward changes, in a `Job` in the test process."""

from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scripts import stateful_modules
from scripts.reference import ReferenceJob, assert_state_close, collect_state
from torch import nn

from everstep.recovery.replica.buffers.module_snapshot import Change
from everstep.recovery.replica.buffers.reductions import create_partial, finalize, fold
from everstep.trainer import InputError, Job, LoopError


def compute_state(job_type, **options):
    _, model, optimizer = stateful_modules.train(job_type, **options)
    return collect_state(model, [optimizer])


combinations = st.fixed_dictionaries(
    {
        "modules": st.lists(st.sampled_from(list(stateful_modules.MODULES)), min_size=1, max_size=5),
        "optimizer": st.sampled_from(list(stateful_modules.OPTIMIZERS)),
        "scheduler": st.sampled_from(list(stateful_modules.SCHEDULERS)),
        "perturbation": st.sampled_from([None, None, "in place", "data"]),
    }
)


@pytest.mark.parametrize("name", stateful_modules.MODULES)
def test_a_module_matches_plain_pytorch(name):
    assert_state_close(*(compute_state(job_type, modules=[name]) for job_type in (Job, ReferenceJob)))


@settings(max_examples=12)
@given(combinations)
def test_random_combinations_match_plain_pytorch(options):
    assert_state_close(*(compute_state(job_type, **options) for job_type in (Job, ReferenceJob)))


@given(
    st.sampled_from(["sum", "max", "min", "mean"]),
    st.lists(st.lists(st.none() | st.integers(-99, 99), min_size=1, max_size=3), min_size=1, max_size=4),
    st.integers(-99, 99),
)
def test_declared_reductions_count_every_micro_batch(reduction, lanes, start):
    """`None` is a micro-batch that leaves the value as it is."""

    def create_partials(value):
        change = Change("in place", torch.tensor(float(value or 0)))
        return {} if value is None else {"": create_partial(reduction, change, torch.tensor(float(start)))}

    values = [start if value is None else value for lane in lanes for value in lane]
    expected = {
        "sum": start + sum(value - start for value in values),
        "max": max(values),
        "min": min(values),
        "mean": sum(values) / len(values),
    }[reduction]
    total = fold(fold(map(create_partials, lane)) for lane in lanes)
    actual = finalize(total[""], torch.tensor(float(start)), len(values)).value if total else start
    assert float(actual) == pytest.approx(expected, abs=1e-4)


def train_with(change, total=2, job_type=Job, buffer=0.0, **options):
    """Call `change(model, x)` in each of a step's four micro-batches, in which `x` counts from 1."""
    model = nn.Linear(1, 1)
    model.register_buffer("statistic", torch.tensor(buffer))
    model.attribute = 0.0
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    samples = torch.arange(1.0, 101.0).view(-1, 1)
    job = job_type(
        model, optimizer, samples, global_batch_size=4, micro_batch_size=1, shuffle=False, **options
    )
    for step in job.steps(total=total):
        for batch in step.batches():
            change(model, batch.sum())
            step.backward(model(batch).sum())
        optimizer.step()
    return model


@pytest.mark.parametrize(
    ("change", "buffer", "name"),
    [
        (lambda model, x: model.statistic.copy_(torch.maximum(model.statistic, x)), 0.0, "statistic"),
        (lambda model, x: model.statistic.copy_(x), 0.0, "statistic"),
        (lambda model, x: model.statistic.lerp_(x, 0.1), 0.0, "statistic"),
        (lambda model, x: model.statistic.lerp_(x, 1e-3), 2.5, "statistic"),
        (lambda model, _: model.statistic.lerp_(torch.ones(()), 0.05), 0.9999, "statistic"),
        (lambda model, _: model.statistic.add_(0.015).clamp_(max=1), 0.0, "statistic"),
        (lambda model, _: setattr(model, "attribute", np.exp(model.attribute - 3)), 0.0, "attribute"),
        (lambda model, x: model.statistic.mul_(0.9) if x == 2 else None, 1.0, "statistic"),
        (lambda model, x: setattr(model, "attribute", max(model.attribute, float(x))), 0.0, "attribute"),
    ],
    ids=[
        "maximum",
        "overwrite",
        "average",
        "slow average",
        "convergence",
        "limit",
        "numpy",
        "one micro-batch",
        "attribute",
    ],
)
def test_an_undeclared_change_is_an_error_in_step_one(change, buffer, name):
    with pytest.raises(LoopError, match=rf"change {name} in different ways.*buffer_reductions"):
        train_with(change, total=1, buffer=buffer)


@pytest.mark.parametrize(
    ("glob", "reduction", "expected"),
    [("statistic", "first", 5), ("*.statistic", "mean", 6.5), ("stat*", "max", 8), ("*", "min", 5)],
)
def test_a_declared_reduction_applies(glob, reduction, expected):
    model = train_with(lambda model, x: model.statistic.copy_(x), buffer_reductions={glob: reduction})
    assert model.statistic == expected


@pytest.mark.parametrize("reductions", [{"statistic": "last"}, ["statistic"], {1: "sum"}])
def test_invalid_reductions_are_rejected(reductions):
    with pytest.raises(InputError, match="buffer_reductions"):
        train_with(print, buffer_reductions=reductions)


def test_a_counter_that_wraps_around_is_an_error():
    with pytest.raises(LoopError, match="statistic so far, and now it wraps around"):
        train_with(lambda model, _: model.statistic.add_(1).remainder_(9), total=3, buffer=0)


def test_a_table_that_is_created_with_its_guard_is_state():
    def read_table(model, _):
        if model.attribute != 3:
            model.attribute, model.table = 3, torch.arange(3)
        assert len(model.table) == 3

    assert train_with(read_table).table.tolist() == [0, 1, 2]


def test_a_hidden_state_with_a_graph_is_rejected():
    def update_hidden_state(model, x):
        model.hidden = model(getattr(model, "hidden", torch.zeros(1)).detach() + x)

    with pytest.raises(LoopError, match="carries state in the attribute hidden"):
        train_with(update_hidden_state)


def test_the_loop_reads_the_scratch_value_of_its_last_micro_batch():
    def count(model, x):
        model.statistic += 1
        model.last_input = float(x)

    assert train_with(count, total=1).last_input == 4


def test_a_sum_that_depends_on_other_state_is_detected():
    def accumulate(model, x):
        model.attribute += 1
        model.statistic += x * model.attribute

    model = train_with(accumulate, total=1)
    assert (model.attribute, model.statistic) == (4, 10)  # each forward reads the step's initial counter


def test_a_lazily_installed_hook_is_installed_once():
    def install(model, _):
        if not getattr(model, "has_hook", False):
            model.register_forward_hook(lambda *_: None)
            model.has_hook = True

    assert len(train_with(install)._forward_hooks) == 1


@pytest.mark.parametrize("normalize", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_spectral_norm_makes_one_power_iteration_per_step(normalize):
    def train(job_type, micro_batch_size):
        torch.manual_seed(0)
        model, samples = normalize(nn.Linear(5, 4)), torch.randn(16, 5)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        job = job_type(model, optimizer, samples, global_batch_size=8, micro_batch_size=micro_batch_size)
        for step in job.steps(total=3):
            for batch in step.batches():
                step.backward(model(batch).square().mean())
            optimizer.step()
        return collect_state(model, [optimizer])

    assert_state_close(train(Job, 2), train(ReferenceJob, 8), tolerance=1e-5)


def test_a_periodic_copy_of_a_state_dict_is_not_a_moving_average():
    model = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    job = Job(model, optimizer, torch.randn(8, 2), global_batch_size=8, micro_batch_size=4)
    for step in job.steps(total=3):
        for batch in step.batches():
            step.backward(model(batch).sin().mean())
        optimizer.step()
        saved = {name: value.clone() for name, value in model.state_dict().items()}
    assert saved["1.num_batches_tracked"] == 6


def test_replacing_a_buffer_does_not_change_its_aliases():
    model = nn.Linear(1, 1)
    model.register_buffer("statistic", initial := torch.zeros(()))
    job = Job(
        model, torch.optim.SGD(model.parameters()), torch.ones(4, 1), global_batch_size=4, micro_batch_size=1
    )
    for step in job.steps(total=2):
        for batch in step.batches():
            model.statistic = model.statistic + 1
            step.backward(model(batch).sum())
    assert (model.statistic, initial) == (8, 0)


def test_a_cached_view_of_a_weight_keeps_following_it():
    def cache_view(model, _):
        if not hasattr(model, "view"):
            model.view = model.weight.detach().T

    model = train_with(cache_view)
    assert torch.equal(model.view, model.weight.T)


def test_a_lazy_object_is_rejected_only_if_a_buffer_changes_with_it():
    def create_lazily(model, _):
        if not hasattr(model, "activation"):
            model.activation = torch.tanh

    assert train_with(create_lazily).activation is torch.tanh

    def change_both(model, x):
        if not hasattr(model, "activation"):
            model.activation = torch.tanh
            model.statistic.fill_(1)

    with pytest.raises(LoopError, match="carries state in the attribute activation"):
        train_with(change_both)


def test_a_persistent_change_of_the_weights_inside_once_is_an_error():
    model = nn.Linear(1, 1)
    job = Job(model, torch.optim.SGD(model.parameters()), [0], global_batch_size=1, micro_batch_size=1)
    with pytest.raises(LoopError, match=r"the weights changed inside job\.once"):
        for _ in job.steps(total=1):
            job.once(partial(nn.init.constant_, model.weight, 3))
