"""Goodput accounting, the report and the exporters, on the event logs of real runs."""

import os
import re
import shutil
import signal
import subprocess
import sys
import types
from urllib.request import ProxyHandler, build_opener

import pytest
from harness import ROOT, Fault, Launcher, wait_until
from prometheus_client.parser import text_string_to_metric_families
from selenium import webdriver
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from everstep.goodput.report import read_run

MARKUP = "<img src=x onerror=\"document.title='run'\">"


@pytest.fixture(scope="module")
def run_with_faults(tmp_path_factory):
    """A run with a kill, an error, a restore, an evaluation, a second launch and a truncated log."""
    everstep = Launcher(tmp_path_factory.mktemp("faults"))
    faults = [Fault(15, 1), Fault(38, 0), Fault(38, 1)]
    for steps, planned in ((45, faults), (50, [])):
        run = everstep.start_case(
            "launch_cases.train_with_evaluation_and_error",
            "checkpoint.memory_every_steps=7",
            run_dir="a <b> run",
            faults=planned,
            total=steps,
            error_message=MARKUP,
        ).succeeded()
    log = run.dir / "events.jsonl"
    log.write_bytes(log.read_bytes()[:-20])
    return run


def test_a_real_runs_time_classes_add_up_to_its_wall_time(run_with_faults):
    tracker, history = read_run(run_with_faults.dir / "events.jsonl")
    events = run_with_faults.events()
    assert sum(tracker.seconds.values()) == pytest.approx(max(e["time"] for e in events) - events[0]["time"])
    assert [incident.causes for incident in tracker.incidents] == [
        ["died"],
        ["raised"],
        ["died", "died"],
        ["resume"],
        ["killed"],
    ]
    assert tracker.seconds["evaluation"] >= 1 and tracker.seconds["useful"] >= 45 * 0.03
    assert tracker.incidents[2].seconds.keys() >= {"restore", "redone steps"} and tracker.seconds["down"] > 0
    assert list(history.steps) == list(range(1, 51))


@pytest.mark.skipif(not shutil.which("chromedriver"), reason="needs chromium and chromedriver")
def test_the_report_renders_offline_and_escapes_error_messages(everstep, run_with_faults):
    output = everstep.command("report", run_with_faults.dir).succeeded().stdout
    assert all(phrase in output for phrase in ("Goodput by time", "GPU-hours between", "redone steps"))
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium") or ""
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    for flag in (
        *flags.split(),
        "disable-sync",
        "disable-component-update",
        "host-resolver-rules=MAP * ~NOTFOUND",
        *(["no-sandbox"] if os.geteuid() == 0 else []),
    ):
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as browser:
        browser.set_window_size(1100, 1800)
        browser.get((run_with_faults.dir / "report.html").as_uri())
        browser.save_screenshot(str(everstep.directory / "report.png"))
        assert browser.title == "a <b> run: everstep report" and not browser.get_log("browser")
        assert [chart.size["width"] > 900 for chart in browser.find_elements("tag name", "svg")] == [True] * 3
        rows = [row.text for row in browser.find_elements("css selector", "tbody tr")]
        assert len(rows) == 5 and MARKUP in rows[1] and not browser.find_elements("tag name", "img")
        assert not browser.execute_script("return performance.getEntriesByType('resource')")
    everstep.command("report", everstep.directory).failed(2, "not a run directory")


def scrape_metrics(url):
    text = build_opener(ProxyHandler({})).open(url, timeout=30).read().decode()
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return text, {
        (sample.name.removeprefix("everstep_"), *sample.labels.values()): sample.value for sample in samples
    }


def test_the_metrics_endpoint_tracks_an_ejection_and_a_job_kill(everstep):
    run = everstep.start_case(
        "launch_cases.train_until_stopped",
        "spare_replicas=1",
        "checkpoint.every_steps=5",
        faults=[Fault(8, 1)],
    )
    run.wait_for_event("launched")
    server = everstep.begin("metrics", run.dir, "--port", 0)
    url = wait_until(lambda: re.search(r"http://127.0.0.1\S+", server.stdout), "the endpoint")[0]
    rejoined = run.wait_for_event("rejoined")
    wait_until(
        lambda: (
            scrape_metrics(url)[1]["step",] > rejoined["step"]
            and scrape_metrics(url)[1]["last_checkpoint_step",]
        ),
        "the metrics to advance",
    )
    text, values = scrape_metrics(url)
    assert (
        values.items()
        >= {
            ("running",): 1,
            ("failed",): 0,
            ("spares_ready",): 1,
            ("ejections_total", "died"): 1,
            ("ejections_total", "gpu"): 0,
        }.items()
    )
    assert 0 < values["gpu_goodput_ratio",] < 2 / 3 and 0 < values["goodput_ratio",] < 1
    assert values["last_commit_timestamp_seconds",] in [entry["time"] for entry in run.events("step")]
    run.kill_everything()
    assert scrape_metrics(url)[1].items() >= {("running",): 0, ("failed",): 1, ("spares_ready",): 0}.items()
    os.kill(server.process.pid, signal.SIGINT)
    server.succeeded()
    rules = ROOT / "examples/alerts.yaml"
    assert set(re.findall(r"everstep_(\w+)", rules.read_text())) <= {key[0] for key in values}
    if not shutil.which("promtool"):
        pytest.skip("the rest needs promtool")
    subprocess.run(["promtool", "check", "rules", rules], check=True)
    subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)


def test_tensorboard_gets_each_step_once_after_restores(everstep, run_with_faults):
    for _ in range(2):
        everstep.command("metrics", run_with_faults.dir, "--tensorboard", "tensorboard").succeeded()
    accumulator = EventAccumulator(str(everstep.directory / "tensorboard")).Reload()
    assert [(scalar.step, scalar.value) for scalar in accumulator.Scalars("twice")] == [
        (n, 2 * n) for n in range(1, 51)
    ]
    assert (
        len(accumulator.Scalars("loss")) == 50 and 0 < accumulator.Scalars("everstep/goodput")[-1].value < 1
    )
    everstep.command("metrics", run_with_faults.dir).failed(2, "--port")


def test_the_wandb_script_in_the_docs_logs_each_step_once(run_with_faults, monkeypatch):
    logged = []
    run = types.SimpleNamespace(step=0, finish=lambda: None)

    def log(values, step, commit):
        logged.append((step, values["twice"]))
        run.step = step + commit

    run.log = log
    monkeypatch.setitem(sys.modules, "wandb", types.SimpleNamespace(init=lambda **_: run))
    monkeypatch.setattr(sys, "argv", ["", str(run_with_faults.dir)])
    exec((ROOT / "docs/goodput.md").read_text().split("```python")[1].partition("```")[0], {})
    assert logged == [(n, 2 * n) for n in range(1, 51)]
