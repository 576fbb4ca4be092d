"""On a resume, a setting that the script changed is applied or rejected, and the loop's changes are kept."""

import pytest
import torch
from harness import ROOT
from saving import Training
from torch import nn
from torch.optim import lr_scheduler

from everstep.checkpoint import Checkpointer, CheckpointError

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of")

SAVED_STEP = 6


class Average:
    def __init__(self, decay, seed):
        self.decay = decay
        self.seed = seed
        self.count = seed

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


class Script:
    def __init__(
        self, create_scheduler=None, optimizer_class=torch.optim.AdamW, layers=slice(None), **options
    ):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.0), nn.Linear(4, 1))
        self.optimizer = optimizer_class(self.model[layers].parameters(), **{"lr": 0.1, **options})
        self.group = self.optimizer.param_groups[0]
        self.scheduler = create_scheduler and create_scheduler(self.optimizer)
        self.state = {"scheduler": self.scheduler} if self.scheduler else {}

    def run_step(self):
        self.model.zero_grad()
        self.model(torch.ones(4)).sin().sum().backward()
        self.optimizer.step()
        if isinstance(self.scheduler, lr_scheduler.ReduceLROnPlateau):
            self.scheduler.step(1.0)
        elif self.scheduler:
            self.scheduler.step()

    def train_and_save(self, directory, change_in_loop=lambda script: None):
        with Checkpointer(directory, self.model, self.optimizer, state=self.state) as checkpointer:
            assert checkpointer.restore() == 0
            for step in range(1, SAVED_STEP + 1):
                self.run_step()
                if step == 3:
                    change_in_loop(self)
            checkpointer.save(SAVED_STEP)
        return self

    def resume(self, directory):
        with Checkpointer(directory, self.model, self.optimizer, state=self.state) as checkpointer:
            assert checkpointer.restore() == SAVED_STEP
        return self


SCHEDULES = {
    "cosine": lambda optimizer, total: lr_scheduler.CosineAnnealingLR(optimizer, total, eta_min=0.01),
    "one cycle": lambda optimizer, total: lr_scheduler.OneCycleLR(optimizer, 0.5, total_steps=total),
    "restarts": lambda optimizer, total: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, total // 2),
    "milestones": lambda optimizer, total: lr_scheduler.MultiStepLR(optimizer, [total // 2, total - 1]),
    "sequential": lambda optimizer, total: lr_scheduler.SequentialLR(
        optimizer,
        [lr_scheduler.LinearLR(optimizer, total_iters=2), lr_scheduler.CosineAnnealingLR(optimizer, total)],
        [2],
    ),
    "chained": lambda optimizer, total: lr_scheduler.ChainedScheduler(
        [lr_scheduler.ExponentialLR(optimizer, 0.9), lr_scheduler.PolynomialLR(optimizer, total)]
    ),
    "lambda": lambda optimizer, total: lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / total),
}


@pytest.mark.parametrize("create_lr", [float, torch.tensor])
@pytest.mark.parametrize(("lr", "total"), [(0.1, 6), (0.1, 12), (0.3, 12)])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_resume_follows_the_new_schedule(tmp_path, schedule, lr, total, create_lr):
    def create_script(lr, total):
        return Script(
            lambda optimizer: SCHEDULES[schedule](optimizer, total), lr=create_lr(lr), foreach=False
        )

    saved = create_script(0.1, 6).train_and_save(tmp_path)
    resumed, expected = create_script(lr, total), create_script(lr, total)
    launch_lr = resumed.group["lr"]
    resumed.resume(tmp_path)
    assert create_lr is float or resumed.group["lr"] is launch_lr
    states = [
        (script.model.state_dict(), script.optimizer.state_dict()["state"]) for script in (resumed, saved)
    ]
    torch.testing.assert_close(*states, rtol=0, atol=0)
    for _ in range(SAVED_STEP):
        expected.run_step()
    for _ in range(total - SAVED_STEP + 1):
        assert (resumed.group["lr"], resumed.group["betas"]) == (
            expected.group["lr"],
            expected.group["betas"],
        )
        if expected.optimizer.state[expected.model[0].weight]["step"] < total:
            resumed.run_step()
            expected.run_step()


def test_new_settings_apply_and_a_decayed_lr_keeps_its_ratio(tmp_path):
    def change_in_loop(script):
        script.group.update(lr=script.group["lr"] / 4, eps=1e-3)

    Script().train_and_save(tmp_path, change_in_loop)
    group = Script(lr=0.2, weight_decay=0.5).resume(tmp_path).group
    assert (group["lr"], group["weight_decay"], group["eps"]) == (pytest.approx(0.05), 0.5, 1e-3)


def test_plateau_scheduler_takes_new_settings_and_keeps_progress(tmp_path):
    def create_plateau(patience):
        return lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=patience)

    saved = Script(create_plateau(2)).train_and_save(tmp_path)
    resumed = Script(create_plateau(9), lr=0.4).resume(tmp_path)
    assert (saved.group["lr"], resumed.group["lr"]) == pytest.approx((0.05, 0.2))
    assert (resumed.scheduler.patience, resumed.scheduler.best, resumed.scheduler.last_epoch) == (9, 1.0, 6)


def create_cosine(total):
    return lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, total)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eps": 1e-5}, r"optimizer.param_groups\[0\]\['eps'\], which the loop has changed too"),
        ({"amsgrad": True}, r"\['amsgrad'\], which decides what state"),
        ({"optimizer_class": torch.optim.Adam}, "the class of optimizer"),
        (
            {"create_scheduler": lambda optimizer: lr_scheduler.StepLR(optimizer, 2)},
            r"the class of state\['scheduler'\]",
        ),
        ({"create_scheduler": create_cosine(20)}, "T_max, but the saved lr does not follow"),
    ],
)
def test_ambiguous_change_is_rejected_with_the_setting_name(tmp_path, options, message):
    Script(create_cosine(10)).train_and_save(tmp_path, lambda script: script.group.update(lr=0.01, eps=1e-3))
    with pytest.raises(CheckpointError, match=message):
        Script(**{"create_scheduler": create_cosine(10), **options}).resume(tmp_path)


def test_changed_flags_apply_and_other_flags_are_restored(tmp_path):
    saved, resumed = Script(), Script()
    for script in (saved, resumed):
        script.model[2].bias.requires_grad_(False)
    saved.train_and_save(tmp_path, lambda script: script.model[2].requires_grad_(True).eval())
    resumed.model[0].requires_grad_(False)
    resumed.model[1].eval()
    model = resumed.resume(tmp_path).model
    assert [parameter.requires_grad for parameter in model.parameters()] == [False, False, True, True]
    assert [module.training for module in model] == [True, False, False]


@pytest.mark.parametrize(
    ("saved_layers", "layers"), [(slice(None), slice(2, None)), (slice(2, None), slice(None))]
)
def test_changed_optimizer_parameters_apply(tmp_path, saved_layers, layers):
    saved = Script(layers=saved_layers).train_and_save(tmp_path)
    resumed = Script(layers=layers).resume(tmp_path)
    assert list(map(id, resumed.group["params"])) == list(map(id, resumed.model[layers].parameters()))
    entries = [script.optimizer.state[script.model[2].weight] for script in (saved, resumed)]
    torch.testing.assert_close(*entries, rtol=0, atol=0)
    assert len(resumed.optimizer.state_dict()["state"]) == 2


def test_changed_buffers_apply_and_other_buffers_are_restored(tmp_path):
    def create_script(value, **persistent):
        script = Script()
        script.model.register_buffer("table", torch.full((value,), float(value)), persistent=False)
        for name in ("frequency", "counter"):
            script.model.register_buffer(name, torch.tensor(float(value)), persistent=False)
        for name, size in {"statistic": 1, "cleared": 1, **persistent}.items():
            script.model.register_buffer(name, torch.full((size,), float(value)))
        return script

    def change_in_loop(script):
        script.model.counter += 10
        script.model.cleared = None

    create_script(1, removed=1).train_and_save(tmp_path, change_in_loop)
    buffers = dict(create_script(2, added=1).resume(tmp_path).model.named_buffers())
    expected = {"table": [2, 2], "frequency": 2, "counter": 11, "statistic": [1], "added": [2]}
    assert {name: buffer.tolist() for name, buffer in buffers.items()} == expected
    with pytest.raises(CheckpointError, match=r"the buffer statistic, which is torch.float32 of shape \[1\]"):
        create_script(1, statistic=3).resume(tmp_path)


def test_changed_constants_and_new_keys_in_state_apply(tmp_path):
    saved, resumed = Script(), Script()
    saved.state = {"average": Average(0.9, seed=1), "values": {"run_id": "a", "popped": 1}}
    resumed.state = {"average": Average(0.99, seed=2), "values": {"run_id": "b", "popped": 1, "added": 2}}

    def change_in_loop(script):
        script.state["average"].count += 5
        del script.state["values"]["popped"]

    saved.train_and_save(tmp_path, change_in_loop)
    state = resumed.resume(tmp_path).state
    assert vars(state["average"]) == {"decay": 0.99, "seed": 1, "count": 6}
    assert state["values"] == {"run_id": "a", "added": 2}


def test_changes_apply_without_a_settings_record():
    training = Training(width=16)
    training.optimizer = torch.optim.AdamW(training.model.parameters(), lr=0.5)
    training.scheduler = lr_scheduler.LinearLR(training.optimizer, total_iters=4)
    training.model[3].requires_grad_(False)
    training.model.register_buffer("added", torch.ones(1))
    assert training.checkpointer(ROOT / "tests" / "data" / "format-1").restore() == 2
    assert training.optimizer.param_groups[0]["lr"] == pytest.approx(0.5 * (1 / 3 + 2 / 3 * 2 / 4))
    assert (training.scheduler.total_iters, training.model.added) == (4, 1)
    assert not training.model[3].weight.requires_grad
