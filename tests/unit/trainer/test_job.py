"""The `Job` API in one process, as under `python train.py`."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from small_job import DATA, make_job
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import ChainDataset, DataLoader

from everstep.trainer import InputError, Job, LoopError


def collect_batches(steps, **options):
    model, _, job = make_job(**options)
    batches = []
    for step in job.steps(total=steps):
        for batch in step.batches():
            batches.append(batch)
            step.backward(model(DATA).mean())
    return batches


def test_unshuffled_samples_are_in_order_and_wrap_around():
    assert torch.cat(collect_batches(3, shuffle=False)).flatten().tolist() == [*range(10), 0, 1]


def test_each_epoch_is_a_new_permutation_that_depends_on_the_seed():
    first, second = torch.cat(collect_batches(5)).view(2, 10).tolist()
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second
    assert torch.cat(collect_batches(5, seed=1)).view(2, 10).tolist()[0] != first


def test_a_function_gets_the_step_the_index_and_the_data_rank():
    assert collect_batches(2, dataset=lambda *key: key) == [(1, 0, 0), (1, 1, 0), (2, 0, 0), (2, 1, 0)]


@pytest.mark.parametrize("worker_count", [0, 2])
def test_collate_fn_makes_the_batch(worker_count):
    options = {"dataset": list("abcd"), "collate_fn": "".join, "shuffle": False, "num_workers": worker_count}
    assert collect_batches(2, **options) == ["ab", "cd", "ab", "cd"]


def test_loss_gradient_and_metrics_are_weighted_means():
    model, _, job = make_job(global_batch_size=3, micro_batch_size=1, shuffle=False)
    for step in job.steps(total=1):
        for batch, weight in zip(step.batches(), [0, 1, torch.tensor(3)], strict=True):
            step.record("input", batch)
            step.backward(model(batch).sum() * (math.nan if weight == 0 else 1), weight=weight)
        step.record("afterwards", 7)
    assert model.weight.grad.item() == (1 * 1 + 3 * 2) / 4
    assert step.loss == pytest.approx(model(torch.tensor([1.75])).item())
    assert step.metrics == {"input": 1.75, "afterwards": 7}


def test_a_step_of_weight_zero_has_no_gradient():
    model, _, job = make_job()
    for step in job.steps(total=1):
        for batch in step.batches():
            step.backward(model(batch).sum(), weight=0)
    assert model.weight.grad is None
    assert math.isnan(step.loss)


def test_several_optimizers_and_parameters_outside_the_model():
    model, scale = nn.Linear(1, 1).double(), nn.Parameter(torch.ones(()))
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.1), torch.optim.Adam([scale])]
    _, _, job = make_job(model, optimizers, DATA.double() + 1e-12, shuffle=False)
    for step in job.steps(total=1):
        for batch in step.batches():
            step.backward((scale * model(batch)).mean())
    assert model.weight.grad.item() == pytest.approx(1.5 + 1e-12, abs=1e-14)
    assert scale.grad.item() == pytest.approx(step.loss)


def test_gradients_have_the_strides_of_their_parameters():
    model = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
    images = torch.randn(4, 3, 5, 5)
    (expected,) = torch.autograd.grad(model(images).square().mean(), model.weight)
    _, _, job = make_job(model, dataset=images)
    for step in job.steps(total=1):
        for batch in step.batches():
            step.backward(model(batch).square().mean())
    assert model.weight.grad.stride() == model.weight.stride()
    torch.testing.assert_close(model.weight.grad, expected)


def test_once_returns_its_result_and_undoes_side_effects():
    model, _, job = make_job(nn.Sequential(nn.Linear(1, 1), nn.BatchNorm1d(1)))

    def evaluate():
        model(DATA)
        model.eval()
        return {"accuracy": 0.5, "sizes": (1, 2)}

    assert job.once(evaluate) == {"accuracy": 0.5, "sizes": (1, 2)}
    assert model.training
    assert model[1].num_batches_tracked == 0
    assert [job.once(lambda number=number: number) for number in range(3)] == [0, 1, 2]
    with pytest.raises(LoopError, match="limit is 7 MiB"):
        job.once(lambda: torch.zeros(2 << 20))


def test_stop_ends_the_loop_after_the_current_step():
    model, _, job = make_job()
    for step in job.steps(total=10):
        for batch in step.batches():
            step.backward(model(batch).mean())
        if step.number == 2:
            job.stop()
    assert step.number == 2
    assert job.is_leader


class Counter:
    def __init__(self, count=0):
        self.count = count

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


@pytest.mark.parametrize(
    ("in_batch", "after", "message"),
    [
        ("model(batch).sum().backward()", "", "without step.backward"),
        ("continue", "", "weight=0"),
        ("backward(); break", "", "must run to its end"),
        ("backward(); backward()", "", "called twice"),
        ("backward(); optimizer.step()", "", r"optimizer.step\(\) was called before"),
        ("backward(); step.loss", "", "known only after"),
        ("backward(); job.once(print)", "", "can't be called inside"),
        ("backward(); counter.count += 1", "", r"state\['counter'\] changed inside"),
        ("backward(); model.weight.data.mul_(0.5)", "", "the weights changed inside"),
        ("step.backward(model(batch))", "", "the loss must be a single number"),
        ("step.backward(model(batch).sum(), weight=-1)", "", "not negative"),
        ("backward()", "break", r"job\.stop\(\)"),
        ("backward()", "backward()", "belongs inside"),
        ("backward()", "list(step.batches())", "only once"),
        ("backward()", "job.steps(total=2)", "only once"),
    ],
)
def test_misuse_of_the_loop_is_an_error(in_batch, after, message):
    counter = Counter()
    model, optimizer, job = make_job(state={"counter": counter})
    source = f"""
backward = lambda: step.backward(model(batch).sum())
for step in job.steps(total=2):
    for batch in step.batches():
        {in_batch}
    {after}
raise AssertionError("the code after the loop ran")
"""
    with pytest.raises(LoopError, match=message):
        exec(source, {"job": job, "model": model, "optimizer": optimizer, "counter": counter})


def test_an_exception_in_the_loop_is_not_reported_as_a_break():
    _, _, job = make_job()
    with pytest.raises(ZeroDivisionError):
        for step in job.steps(total=2):
            for _ in step.batches():
                raise ZeroDivisionError


def test_a_step_must_use_its_batches():
    _, _, job = make_job()
    with pytest.raises(LoopError, match="step 1 ended before"):
        list(job.steps(total=2))


@pytest.mark.parametrize(
    "create_scheduler", [partial(lr_scheduler.StepLR, step_size=1), lr_scheduler.ReduceLROnPlateau]
)
def test_every_scheduler_must_be_registered(create_scheduler):
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    warm_up = lr_scheduler.SequentialLR(optimizer, [lr_scheduler.LinearLR(optimizer) for _ in range(2)], [2])
    other = create_scheduler(optimizer)
    with pytest.raises(InputError, match="scheduler"):
        make_job(model, optimizer, state={"warm_up": warm_up})[2].steps(total=1)
    make_job(model, optimizer, state={"warm_up": warm_up, "other": other})[2].steps(total=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dataset": ChainDataset([])}, "IterableDataset"),
        ({"dataset": iter([1])}, "list_iterator"),
        ({"dataset": DataLoader(DATA)}, "not a DataLoader"),
        ({"dataset": []}, "empty"),
        ({"global_batch_size": 5}, "does not divide"),
        ({"global_batch_size": 4.0}, "an integer"),
        ({"micro_batch_size": 0}, "1 or more"),
        ({"state": {"best": 0.5}}, "state_dict"),
        ({"state": {"counter": Counter(object())}}, r"state\['counter'\]\['count'\] is a object"),
        ({"optimizer": torch.optim.SGD(nn.Linear(1, 1).parameters())}, "none of the model's"),
        ({"model": nn.Linear(1, 1, device="meta")}, "on meta"),
    ],
)
def test_invalid_arguments_raise_input_error(options, message):
    with pytest.raises(InputError, match=message):
        make_job(**options)


def test_scheduler_search_is_safe_while_a_thread_builds_a_tuple():
    has_begun, may_end = threading.Event(), threading.Event()

    def generate_items():
        has_begun.set()
        may_end.wait(10)
        yield 1

    class SearchHook:
        """Lets the other thread finish its tuple during the search, which calls `state_dict`."""

        tuple_future = load_state_dict = None

        def state_dict(self):
            if self.tuple_future:
                may_end.set()
                assert self.tuple_future.result() == (1,)
            return {}

    model = nn.Linear(1, 1)
    hook = SearchHook()
    sizes = {"global_batch_size": 1, "micro_batch_size": 1}
    job = Job(model, torch.optim.SGD(model.parameters()), [0], **sizes, state={"hook": hook})
    with ThreadPoolExecutor(1) as pool:
        hook.tuple_future = pool.submit(tuple, generate_items())
        has_begun.wait(10)
        job.steps(total=1)
    assert hook.tuple_future.done() and may_end.is_set()
