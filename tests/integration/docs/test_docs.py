"""Tests that the commands and code in the docs run, that links resolve, and that names match the source."""

import importlib
import os
import re
import shlex
import shutil
import subprocess
import sys

import msgspec
import pytest
import yaml
from harness import DEADLINE_S, ROOT, RunDirectory, forked, wait_until

from everstep.configs.loader import load_settings
from everstep.configs.schema import AdamWSettings, DataSettings, LlamaSettings, Settings
from everstep.launch.commands.options import create_parser
from everstep.launch.inventory import read_inventory

PAGES = {page.stem: page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
parametrize_pages = pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)
# Other test modules cover the demos and external replicas. Tests can't install packages or build images.
SKIPPED_COMMANDS = ("everstep demo", "-m everstep.launch.guest", "pip ", "docker ")
# A command that contains one of these needs other machines, so it runs with `dry_run=true`.
DRY_RUN_MARKERS = ("platform=", "s3://")

# The names that the code blocks expect the user to define. The model is that of examples/classifier.py.
USER_CODE = """
import torch
from torch import nn

def Model(vocab_size=None, width=64):
    if vocab_size:
        return nn.Sequential(nn.Embedding(vocab_size, width), nn.Linear(width, vocab_size))
    return nn.Sequential(nn.Linear(2, width), nn.GELU(), nn.Dropout(0.05), nn.Linear(width, 3))

def loss_fn(model, batch):
    return model(batch).square().mean()

def train_one_step(step):
    loss_fn(model, dataset).backward()
    optimizer.step()

model, dataset = Model(), torch.randn(96, 2)
optimizer = torch.optim.AdamW(model.parameters())
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer)
"""


def find_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def list_commands(page):
    lines = "".join(find_code_blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [line for line in lines if not any(marker in line for marker in SKIPPED_COMMANDS)]


def is_independent_run(line):
    """True if `line` trains without a `run_dir`, so that no other command can refer to its run."""
    return line.startswith(("everstep run ", "torchrun ")) and "run_dir=" not in line


def run_command(everstep, line):
    program, *arguments = shlex.split(line, comments=True)
    if program == "make":
        subprocess.run(["make", "--dry-run", *arguments], cwd=ROOT, check=True)
    elif program == "torchrun":
        command = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1", *arguments]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
        subprocess.run(command, cwd=everstep.directory, env=environment, check=True, timeout=DEADLINE_S)
    elif program != "everstep":
        pytest.fail(f"run_command does not support the program {program!r} in `{line}`")
    elif arguments[0] == "agent":
        create_parser().parse_args(arguments)
    elif arguments[0] != "plan" and any(marker in line for marker in DRY_RUN_MARKERS):
        everstep.command(*arguments, "dry_run=true").succeeded()
    elif "# leave it running" in line:
        run_dir = re.search(r"run_dir=(\S+)", line)[1]
        earlier_step_count = len(RunDirectory(everstep.directory / run_dir).events("step"))
        everstep.start(*arguments[1:], run_dir=run_dir).wait_for_event("step", earlier_step_count + 1)
    elif "# until Ctrl-C" in line:
        command = everstep.begin(*arguments)
        wait_until(lambda: command.stdout.count("\n") > 1 or command.exit_code is not None, line)
        assert command.exit_code is None, command.stderr
    else:
        assert "never fired" not in everstep.command(*arguments).succeeded().stdout


def run_code(directory, code):
    os.chdir(directory)
    namespace = {}
    exec(USER_CODE + code, namespace)
    for name in list(namespace):
        if name.startswith("test_"):
            namespace[name](directory)


@pytest.fixture
def example_files(everstep):
    directory = everstep.directory
    (directory / "examples").symlink_to(ROOT / "examples")
    (directory / "mine.py").write_text(USER_CODE)
    shutil.copy(ROOT / "examples/classifier.py", directory / "train.py")


@pytest.mark.usefixtures("example_files")
@pytest.mark.parametrize(
    "line",
    [
        pytest.param(line, id=f"{name}-{index}")
        for name, page in PAGES.items()
        for index, line in enumerate(filter(is_independent_run, list_commands(page)))
    ],
)
def test_an_independent_run_succeeds(everstep, line):
    run_command(everstep, line)


@pytest.mark.usefixtures("example_files")
@parametrize_pages
def test_commands_and_code_blocks_run(everstep, page):
    directory = everstep.directory
    for line in list_commands(page):
        if not is_independent_run(line):
            run_command(everstep, line)
    for code in find_code_blocks(page, "python"):
        if "wandb" not in code:  # test_goodput.py runs that block with a fake `wandb`.
            assert forked(run_code, directory, code) == 0, code
    parsers = {"yaml": lambda path: load_settings([], path), "csv": read_inventory}
    for language, parse_file in parsers.items():
        for text in find_code_blocks(page, language):
            (directory / "sample").write_text(text)
            assert parse_file(directory / "sample")


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text().lower(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


@parametrize_pages
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            assert anchor in list_anchors(target), target


def test_the_readme_links_to_every_page():
    readme = PAGES["README"].read_text()
    assert [name for name in PAGES if f"docs/{name}.md" not in readme] == ["README"]


def test_the_benchmark_rows_of_the_readme_equal_the_recorded_ones():
    # A row that starts with a link belongs to the table of pages.
    readme_rows = re.findall(r"^\| (?!\[).* versus .*$", PAGES["README"].read_text(), re.MULTILINE)
    assert readme_rows
    assert set(readme_rows) <= set(PAGES["benchmarks"].read_text().splitlines())


def test_the_architecture_page_names_only_code_that_exists():
    """A reference is `path.py`, `path.py:name` or `path.py:Class.method`, from the repository root."""
    references = re.findall(r"`([\w/]+\.py)(?::([\w.]+))?`", PAGES["architecture"].read_text())
    assert len(references) > 30
    for path, qualified_name in references:
        assert (ROOT / path).is_file(), f"{path} is not a path from the repository root"
        source = (ROOT / path).read_text()
        for name in re.findall(r"\w+", qualified_name):
            assert re.search(rf"\b(def|class) {name}\b", source), f"{path} does not define {name}"


def list_setting_names(values, prefix=""):
    """Return the dotted name of each leaf in the nested dict `values`."""
    names = []
    for key, value in values.items():
        if isinstance(value, dict) and value:
            names += list_setting_names(value, f"{prefix}{key}.")
        else:
            names.append(prefix + key)
    return names


def test_every_setting_is_documented():
    text = "\n".join(page.read_text() for page in PAGES.values())
    documented_names = set(re.findall(r"`([\w.]+)`", text))
    settings = Settings(model=LlamaSettings(1, 1, 1, 1, 1), optimizer=AdamWSettings(), data=DataSettings())
    setting_names = list_setting_names(msgspec.to_builtins(settings))
    assert [name for name in setting_names if name not in documented_names] == []


def test_every_alert_is_in_the_runbook():
    for rule in yaml.safe_load((ROOT / "examples/alerts.yaml").read_text())["groups"][0]["rules"]:
        assert f"`{rule['alert']}`" in PAGES["runbook"].read_text()


def test_the_public_names_equal_the_module_exports():
    rows = re.findall(r"^\| `(everstep\.[\w.]+)` \| (.*?) \|", PAGES["api"].read_text(), re.MULTILINE)
    assert len(rows) == 4
    for module_name, names_cell in rows:
        module = importlib.import_module(module_name)
        assert sorted(re.findall(r"`(\w+)`", names_cell)) == sorted(module.__all__)
        assert all(getattr(module, name) for name in module.__all__)
