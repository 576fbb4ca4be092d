"""State that the loop changes is in `state` or is rejected by name, and harmless changes are accepted.

The checks analyze the source text and the variables of the loop, so `run_loop` generates its scripts.
"""

import re
import runpy
import textwrap

import pytest
import torch

from everstep.trainer import LoopError

HEADER = """
import copy, logging, os, random, tempfile, time, types
import numpy as np
import torch
from torch import nn
from torch.utils.data import default_collate
from everstep.trainer import Job

torch.default_generator.manual_seed(0)
model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
data = torch.randn(60, 4)
sizes = dict(global_batch_size=12, micro_batch_size=2)
options = {}

def update_average(average):
    for target, source in zip(average.parameters(), model.parameters()):
        target.data.lerp_(source.data, 0.1)
"""
LOOP = """
job = Job(model, optimizer, data, **sizes, **options)
for step in job.steps(total={total}):
    {before}
    for batch in step.batches():
        loss = model(batch).square().mean()
        {inside}
        step.backward(loss)
    optimizer.step()
    {after}
"""
# An expression that creates it, one that draws a number from `rng`, and a statement that seeds it.
GENERATORS = {
    "torch": (
        "torch.Generator().manual_seed(0)",
        "torch.rand((), generator=rng).item()",
        "rng.manual_seed({})",
    ),
    "numpy": (
        "np.random.default_rng(0)",
        "rng.random()",
        "rng.bit_generator.state = np.random.PCG64({}).state",
    ),
    "RandomState": ("np.random.RandomState(0)", "rng.normal()", "rng.seed({})"),
    "random": ("random.Random(0)", "rng.random()", "rng.seed({})"),
}
parametrize_generators = pytest.mark.parametrize(
    ("create", "draw", "seed"), GENERATORS.values(), ids=GENERATORS
)


@pytest.fixture
def run_loop(tmp_path):
    """Runs a script in this process, as `python train.py` would, and returns its variables."""

    def run(setup="", *, before="pass", inside="pass", after="pass", total=5, loop=LOOP):
        parts = {"before": before, "inside": inside.replace("\n", "\n    "), "after": after}
        body = loop.format(total=total, **{key: text.replace("\n", "\n    ") for key, text in parts.items()})
        path = tmp_path / f"train{len(list(tmp_path.glob('*.py')))}.py"
        path.write_text(HEADER + textwrap.dedent(setup) + body)
        return runpy.run_path(str(path), run_name="__main__")

    return run


def expect_loop_error(*phrases):
    return pytest.raises(LoopError, match=".*".join(map(re.escape, phrases)))


@pytest.mark.parametrize("worker_count", [0, 2])
def test_a_batch_function_that_ignores_its_arguments_is_rejected(run_loop, worker_count):
    setup = f"""
        stream = iter(data.split(2))
        data = lambda *_: next(stream)
        options["num_workers"] = {worker_count}
    """
    with expect_loop_error("(1, 0, 0)", "ignores its arguments"):
        run_loop(setup, inside="raise AssertionError('a batch was trained on')")


def test_a_stream_of_custom_batch_objects_is_rejected(run_loop):
    setup = "stream = iter(data.split(2)); data = lambda *_: types.SimpleNamespace(inputs=next(stream))"
    with expect_loop_error("ignores its arguments"):
        run_loop(setup)


NOISY_DATASET = """
class Dataset(list):
    def __getitem__(self, index):
        rng = self.rng
        {seed}
        return super().__getitem__(index) + ({draw} if index >= {first_index} else 0)

data = Dataset(data)
data.rng = {create}
options.update(shuffle=False, num_workers={worker_count})
"""


@parametrize_generators
@pytest.mark.parametrize(("worker_count", "first_index"), [(0, 0), (0, 40), (1, 40)])
def test_a_datasets_generator_is_rejected(run_loop, create, draw, seed, worker_count, first_index):
    setup = NOISY_DATASET.format(
        create=create, draw=draw, seed="", worker_count=worker_count, first_index=first_index
    )
    with expect_loop_error("`dataset.rng`", "global generators"):
        run_loop(setup)


def test_a_collators_lazily_created_generator_is_rejected(run_loop):
    setup = """
        class Collator:
            generator = None
            def __call__(self, samples):
                self.generator = self.generator or torch.Generator()
                return default_collate(samples) + torch.rand((), generator=self.generator)
        options["collate_fn"] = Collator()
    """
    with expect_loop_error("`collate_fn.generator`"):
        run_loop(setup)


@parametrize_generators
def test_a_modules_generator_is_rejected(run_loop, create, draw, seed):
    with expect_loop_error("`model.rng`", "`state` can't carry it"):
        run_loop(f"model.rng = {create}", inside=f"loss = loss * {draw.replace('rng', 'model.rng')}", total=1)


@parametrize_generators
def test_a_generator_seeded_once_for_all_micro_batches_is_rejected(run_loop, create, draw, seed):
    with expect_loop_error("`rng`", "which micro-batches"):
        run_loop(f"rng = {create}", before=seed.format("step.number"), inside=f"loss = loss * {draw}")


@parametrize_generators
def test_a_generator_of_the_update_must_be_registered(run_loop, create, draw, seed):
    after = f"if job.is_leader: print(step.loss)\nmodel.bias.data += {draw}"
    with expect_loop_error("`rng`, a random number generator", 'state={"rng": rng}'):
        run_loop(f"rng = {create}", after=after)
    run_loop(f"rng = {create}; options['state'] = dict(rng=rng)", after=after)


@parametrize_generators
def test_generators_seeded_for_each_use_draw_their_own_numbers(run_loop, create, draw, seed):
    # With a constant seed and more draws each time, each state continues the one before.
    draw_more = f"{seed.format(0)}; draws.append([{draw} for _ in range(len(draws) + 1)])"
    for location in ("inside", "after"):
        draws = run_loop(f"rng = {create}; draws = []", **{location: draw_more})["draws"]
        expected = run_loop(f"rng = {create}; draws = [{draw} for _ in range({len(draws)})]", loop="")[
            "draws"
        ]
        assert draws == [expected[: count + 1] for count in range(len(draws))]
    run_loop(f"rng = {create}", before=seed.format("step.number"), after=f"model.bias.data += {draw}")
    # A single draw, after which the generator is idle, leaves it as plain Python would.
    rng = run_loop(f"rng = {create}", after=f"if step.number == 1: {draw}")["rng"]
    assert eval(draw, {"torch": torch, "rng": rng}) == expected[1]
    run_loop(before=f"rng = {create}", after=f"model.bias.data += {draw}")
    run_loop(
        NOISY_DATASET.format(
            create=create, draw=draw, seed=seed.format("index"), worker_count=0, first_index=0
        )
    )


AVERAGE = "ema = copy.deepcopy(model)"
REJECTED_LOOPS = {
    "EMA": (AVERAGE, {"after": "update_average(ema)", "total": 1}, "`ema`, a module"),
    "EMA before the batches": (AVERAGE, {"before": "update_average(ema)"}, "`ema`, a module"),
    "EMA every 7 steps after a warm-up": (
        "holder = types.SimpleNamespace(ema=torch.optim.swa_utils.AveragedModel(model))",
        {
            "after": "if step.number in range(21, 99, 7): holder.ema.update_parameters(model)",
            "total": 40,
        },
        "`holder.ema`, a module",
    ),
    "EMA that is created after a warm-up": (
        "ema = None",
        {"after": "if step.number > 12: ema = ema or copy.deepcopy(model); update_average(ema)", "total": 40},
        "`ema`, a module",
    ),
    "EMA in a dict": (
        "shadow = {name: value.clone() for name, value in model.state_dict().items()}",
        {"after": "for key, value in model.state_dict().items(): shadow[key] = shadow[key].lerp(value, 0.1)"},
        "`shadow`, a moving average",
    ),
    "target network": (
        "target = copy.deepcopy(model)",
        {"before": "if step.number % 2 == 0: target.load_state_dict(model.state_dict())"},
        "`target`, a module",
    ),
    "optimizer": (
        "second = torch.optim.Adam([model.bias])",
        {"after": "second.step()", "total": 1},
        "`second`, an optimizer",
    ),
    "counter in the learning rate": (
        "count = 0; get_rate = lambda count: 1 / (9 + count)",
        {"after": "count += 1\nfor group in optimizer.param_groups: group['lr'] = get_rate(count)"},
        "`count` from step to step, and the optimizer's settings",
    ),
    "counter in the loss": (
        "beta = 0.0",
        {"inside": "loss = loss * min(1, beta)", "after": "beta = beta + 0.1"},
        "`beta` from step to step, and the loss",
    ),
    "enumerate": (
        "",
        {
            "loop": LOOP.replace(
                "step in job.steps(total={total})", "index, step in enumerate(job.steps(5))"
            ),
            "inside": "loss = loss / (1 + index)",
        },
        "`index` from step to step",
    ),
    "counter in a function, behind a progress bar": (
        "from tqdm import tqdm\n",
        {
            "loop": "def main():\n    count = 0"
            + textwrap.indent(LOOP.replace("job.steps(total={total})", "tqdm(job.steps(5))"), "    ")
            + "main()",
            "inside": "count += 1; loss = loss / count",
        },
        "`count` from step to step",
    ),
    "best so far": (
        "best = float('inf')",
        {"after": "if step.loss < best:\n    best = step.loss\n    torch.save(model, os.devnull)"},
        "`best` from step to step, and torch.save()",
    ),
    "early stopping": (
        "bad_count = 0",
        {"after": "bad_count = 0 if step.loss < 0 else bad_count + 1\nif bad_count > 9: job.stop()"},
        "`bad_count` from step to step, and job.stop()",
    ),
}


@pytest.mark.parametrize(("setup", "parts", "phrase"), REJECTED_LOOPS.values(), ids=REJECTED_LOOPS)
def test_unregistered_state_is_rejected_by_name(run_loop, setup, parts, phrase):
    with expect_loop_error(phrase, "state={"):
        run_loop(setup, **parts)


WRAPPER = """
ema, rng, count = copy.deepcopy(model), random.Random(0), 0
class Wrapper:
    def state_dict(self):
        return copy.deepcopy(ema.state_dict()), rng.getstate(), count
    def load_state_dict(self, state):
        global count
        weights, generator_state, count = state
        ema.load_state_dict(weights)
        rng.setstate(generator_state)
options["state"] = dict(wrapper=Wrapper())
"""
ACCEPTED_LOOPS = {
    "global generators": (
        "from random import random as draw\ndata = lambda *_: torch.randn(2, 4) + np.random.rand() + draw()",
        {},
    ),
    "registered EMA": (f"{AVERAGE}; options['state'] = dict(ema=ema)", {"after": "update_average(ema)"}),
    "state behind a wrapper": (
        WRAPPER,
        {
            "after": "update_average(ema); count += 1\n"
            "optimizer.param_groups[0]['lr'] = rng.random() / 9 / count"
        },
    ),
    "teacher with batch normalization": (
        "teacher = nn.Sequential(nn.Linear(4, 1), nn.BatchNorm1d(1)).requires_grad_(False)",
        {"inside": "loss = loss + (model(batch) * teacher(batch)).mean()"},
    ),
    "wrapper of a model that replaces a buffer": (
        "model.register_buffer('seen', torch.zeros(())); wrapper = nn.Sequential(model, nn.Linear(1, 1))",
        {"after": "model.seen = model.seen + 1; model.bias.data = model.bias.data + 1"},
    ),
    "copy that each step refreshes": (
        "old = copy.deepcopy(model).bfloat16()",
        {
            "before": "old.load_state_dict(model.state_dict())",
            "inside": "loss = loss + old(batch.bfloat16()).mean()",
        },
    ),
    "copy that each step creates": (
        "",
        {"before": "old = copy.deepcopy(model)", "after": "update_average(old)"},
    ),
    "scratch objects of job.once": (
        """
        probe, rng = copy.deepcopy(model), random.Random(0)
        probe_optimizer = torch.optim.Adam(probe.parameters())
        def evaluate():
            probe(data * rng.random()).mean().backward()
            probe_optimizer.step()
        """,
        {"after": "job.once(evaluate)"},
    ),
    "copies of weights and gradients for the log": (
        "",
        {
            "before": "weights = [parameter.detach().clone() for parameter in model.parameters()]",
            "after": "gradients = [parameter.grad.clone() for parameter in model.parameters()]",
        },
    ),
    "leader's generator for the log": (
        "rng = random.Random(0)",
        {"after": "if job.is_leader: print(rng.random())"},
    ),
    "tqdm, logging and tempfile": (
        "from tqdm import tqdm\n"
        "bar, logger = tqdm(), logging.getLogger('train'); secure = random.SystemRandom()",
        {"inside": "bar.update(); logger.info('%s', secure.random()); tempfile.NamedTemporaryFile().close()"},
    ),
    "timers and running values for the log": (
        "total = elapsed = count = 0; best = 9.0; log = lambda loss, count: loss",
        {
            "before": "started = time.monotonic(); scale = 1",
            "inside": "total += loss.item(); count += 1; loss = log(loss, count)",
            "after": "elapsed += time.monotonic() - started; best = min(best, step.loss); scale *= 2\n"
            "optimizer.param_groups[0]['lr'] = 0.01 * scale\n"
            "if job.is_leader: print(total / count, best)\n"
            "if elapsed > 9999: job.stop()",
        },
    ),
    "counter that is read back from state": (
        "values = dict(count=0); count = 0; options['state'] = dict(values=values)",
        {"after": "count = values['count']; count += 1; values['count'] = count\nif count > 9: job.stop()"},
    ),
}


@pytest.mark.parametrize(("setup", "parts"), ACCEPTED_LOOPS.values(), ids=ACCEPTED_LOOPS)
def test_harmless_changes_are_accepted(run_loop, setup, parts):
    assert run_loop(setup, **parts)["step"].number == 5


def test_a_peft_model_is_accepted_until_its_average_changes(run_loop):
    setup = """
        import peft, transformers
        config = transformers.LlamaConfig(
            vocab_size=32, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2
        )
        base = transformers.LlamaForCausalLM(config)
        reference = copy.deepcopy(base).eval()
        adapted = peft.get_peft_model(base, peft.LoraConfig(lora_dropout=0.1, r=2))
        adapted.forward = lambda tokens: base(tokens).logits - reference(tokens).logits.detach() + 1
        model, data = adapted, torch.randint(32, (60, 5))
        optimizer = torch.optim.AdamW(model.parameters())
        ema = copy.deepcopy(base)
    """
    assert run_loop(setup)["step"].number == 5
    with expect_loop_error("`ema`, a module"):
        run_loop(setup, after="update_average(ema)")


def test_compiled_kernels_do_not_depend_on_the_order_of_shapes(run_loop):
    setup = """
        kernel_shapes = []
        def record_shapes(graph, inputs):
            *_, tensor_input = graph.graph.find_nodes(op="placeholder")
            kernel_shapes.append(tensor_input.meta["example_value"].shape)
            return graph
        compiled = torch.compile(lambda values: values + 1, backend=record_shapes)
    """
    shapes = run_loop(setup, after="compiled(torch.ones(step.number + 1))", total=10)["kernel_shapes"]
    assert all(type(size) is int for (size,) in shapes)
    assert shapes == [(size,) for size in range(2, 12)]
    assert torch._dynamo.config.automatic_dynamic_shapes
