"""Runs the real `everstep` command, and reads the files that it writes."""

import contextlib
import ctypes
import gc
import json
import multiprocessing
import os
import runpy
import shutil
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import fake_nvml
import namespaces
import psutil
import pytest
import torch
import torch.distributed.run

from everstep.goodput.events import read_events
from everstep.launch.run_state.run_dir import RunDir
from everstep.launch.run_state.snapshot_dirs import get_directory_name
from everstep.launch.testing import Fault, Result, format_faults_setting

ROOT = Path(__file__).parents[2]
SCRIPTS = ROOT / "tests" / "scripts"
EVERSTEP = str(Path(sys.executable).with_name("everstep"))
DEADLINE_S = 200
DEVICE = "cuda" if os.environ.get("EVERSTEP_TEST_GPU") else "cpu"
_CLONE_NEWNS = 0x20000

# Forking from a server that has done the imports saves five seconds a run.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["warm"])

# test_event_kinds.py keeps this equal to the kinds that the source emits and the docs list.
EVENT_KINDS = frozenset(
    """
    audits_off controller_moved drained draining ejected ended fenced finished gave_up gpu_failure
    gpu_warning host_back host_cleared host_joined host_lost host_noticed injected launched paused placed
    power_limit power_not_held quarantined ready rejoined request_refused restarting restored rolled_back
    save_failed
    save_requested save_skipped saved service_restarted snapshot snapshot_failed spawned staging_moved
    started step stopped stopping straggler stuck took_over undrained unpaused unplaced
    """.split()  # noqa: SIM905
)

# FSDP2 needs all ranks to use the same parameters.
SHARDED = {
    "parallel": "fsdp",
    "features": ["random", "bf16", "batchnorm", "weights", "eval", "ema"],
}


def wait_until(condition, description):
    deadline = time.monotonic() + DEADLINE_S
    while True:
        started = time.thread_time()
        if result := condition():
            return result
        assert time.monotonic() < deadline, f"timed out waiting for {description}"
        time.sleep(max(0.02, 20 * (time.thread_time() - started)))  # reading a long log must not slow its job


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def mark_soak(*values, id=None):
    """A case of a parametrized test that `make soak` runs and `make test` deselects."""
    return pytest.param(*values, id=id, marks=pytest.mark.soak)


def parametrize_layouts(*, fsdp2_in_soak=False):
    """Run a test with `ranks` and `options` for one rank per replica, and for two ranks under FSDP2."""
    make_case = mark_soak if fsdp2_in_soak else pytest.param
    cases = [pytest.param(1, {}, id="unsharded"), make_case(2, SHARDED, id="fsdp2")]
    return pytest.mark.parametrize(("ranks", "options"), cases)


def kills(*faults):
    """Return the setting for `faults` given as (replica, step, phase) or (replica, step, phase, rank)."""
    names = ("replica", "step", "phase", "rank")  # replica=None targets the checkpoint writer
    return format_faults_setting([Fault(**dict(zip(names, fault, strict=False))) for fault in faults])


def forked(function, *arguments):
    """Call `function` in a new process, and return its exit code."""
    process = _context.Process(target=function, args=arguments)
    process.start()
    process.join(DEADLINE_S)
    process.kill()
    return process.exitcode


def own_mounts(directory, size):
    """Mount a tmpfs of `size` on `directory`, for this process and its children only."""
    if ctypes.CDLL(None).unshare(_CLONE_NEWNS):
        raise PermissionError("can't create a mount namespace")
    for arguments in (["--make-rprivate", "/"], ["-t", "tmpfs", "-o", f"size={size}", "tmpfs", directory]):
        subprocess.run(["mount", *arguments], check=True)


def _run_path(directory, script, *arguments):
    os.chdir(directory)
    sys.argv = [str(script), *map(str, arguments)]
    sys.path.insert(0, str(Path(script).absolute().parent))
    runpy.run_path(sys.argv[0], run_name="__main__")


def _torchrun(directory, ranks, *command):
    os.chdir(directory)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    sys.path.insert(0, str(Path(command[0]).absolute().parent))
    options = ["--standalone", "--local-addr=127.0.0.1", "--start-method=fork", "--run-path"]
    torch.distributed.run.main([*options, f"--nproc-per-node={ranks}", *map(str, command)])


def _main(directory, name, arguments, environment, mounts, namespace_paths, constants):
    from everstep.launch.cli import main

    gc.freeze()  # or the first full collection would copy all of the server's pages
    os.environ.update(environment)
    fake_nvml.install()
    for constant in constants.items():
        mock.patch(*constant).start()
    for mount in mounts.items():
        own_mounts(*mount)
    for path in filter(None, namespace_paths):
        namespaces.enter(path)
    os.chdir(directory)
    for descriptor, suffix in ((1, "out"), (2, "err")):
        os.dup2(os.open(f"{name}.{suffix}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), descriptor)
    sys.argv = ["everstep", *arguments]
    main()


class RunDirectory:
    """Reads the files of a run, which another process may have started."""

    def __init__(self, path):
        self.dir = path

    @property
    def summary(self):
        return json.loads((self.dir / "summary.json").read_text())

    def events(self, kind=None):
        """Raises `ValueError` if `kind` is unknown, because an assertion of its absence could not fail."""
        if kind is not None and kind not in EVENT_KINDS:
            raise ValueError(f"unknown event kind {kind!r}: it is not in harness.EVENT_KINDS")
        return [event for event in read_events(self.dir / "events.jsonl") if kind in (None, event["kind"])]

    def final_state(self):
        """Return the state that `scripts/train.py` saved after its loop."""
        return torch.load(self.dir / "final.pt")


class Run(RunDirectory):
    def __init__(self, launcher, name, run_dir, arguments, faults=()):
        directory = launcher.directory
        super().__init__(directory / run_dir)
        self._output = directory / name
        self._faults = faults
        self.arguments = arguments
        namespace_paths = launcher.namespace, launcher.mount_namespace
        conditions = launcher.environment, launcher.mounts, namespace_paths, launcher.constants
        self.process = _context.Process(target=_main, args=(directory, name, arguments, *conditions))
        for suffix in (".out", ".err"):
            self._output.with_suffix(suffix).touch()
        self.process.start()

    def wait(self):
        self.process.join(DEADLINE_S)
        assert self.process.exitcode is not None, f"the run hangs\n{self.stdout}\n{self.events()[-10:]}"
        self.result = Result(self.exit_code, self.stdout + self.stderr, self.events(), self._faults)
        return self

    def succeeded(self):
        assert self.wait().exit_code == 0, self.stdout + self.stderr
        return self

    def stopped(self):
        assert self.wait().exit_code == 75, self.stdout + self.stderr
        return self

    def wait_for_event(self, kind, count=1):
        wait_until(
            lambda: self.exit_code is not None or len(self.events(kind)) >= count, f"{kind} event {count}"
        )
        assert len(self.events(kind)) >= count, self.stdout + self.stderr
        return self.events(kind)[count - 1]

    def processes(self):
        launcher = psutil.Process(self.process.pid)
        return [launcher, *launcher.children(recursive=True)]

    def service(self, name):
        (process,) = [
            process
            for process in self.processes()
            if " ".join(process.cmdline()).strip() == f"everstep {name}"
        ]
        return process

    def kill_everything(self):
        """Kill all processes of the run at once, like a power failure that preserves shared memory."""
        processes = self.processes()
        for send_signal in (psutil.Process.suspend, psutil.Process.kill):
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    send_signal(process)
        wait_until(lambda: not any(map(is_running, processes)), "every process to end")
        self.wait()

    def failed(self, exit_code, *phrases):
        assert self.wait().exit_code == exit_code, self.stdout + self.stderr
        for phrase in phrases:
            assert phrase in self.stderr
        return self

    @property
    def exit_code(self):
        return self.process.exitcode

    @property
    def stdout(self):
        return self._output.with_suffix(".out").read_text()

    @property
    def stderr(self):
        return self._output.with_suffix(".err").read_text()

    @property
    def memory(self):
        """The run's snapshot directory in shared memory."""
        return Path("/dev/shm") / str(get_directory_name(RunDir(self.dir)))

    def wait_for_step(self, number):
        wait_until(lambda: self.exit_code is not None or len(self.events("step")) >= number, f"step {number}")
        assert self.exit_code is None, self.stderr

    def assert_same_digest_as(self, clean):
        """Assert bitwise equality with `clean`, by the script's own saved state and by everstep's digest."""
        self.succeeded()
        actual, expected = self.final_state(), clean.final_state()
        assert actual.keys() == expected.keys()
        for name in actual:
            assert torch.equal(
                *(s[name].contiguous().view(-1).view(torch.uint8) for s in (actual, expected))
            ), name
        assert self.summary["digest"] == clean.summary["digest"]

    def assert_same_as(self, clean):
        """Assert that the final state, and the loss and metrics of every step, equal those of `clean`."""
        self.assert_same_digest_as(clean)
        actual, expected = (
            [(e["step"], e["loss"], e["metrics"]) for e in run.events("step")] for run in (self, clean)
        )
        if self.events("restored") or self.events("restarting"):
            assert all(step in expected for step in actual)  # a restore repeats some steps
        else:
            assert actual == expected

    def assert_only_targets_restarted(self, targets, causes=("died",)):
        """`targets` names a replica once for each time that it was killed."""
        ejected = self.events("ejected")
        assert sorted(event["replica"] for event in ejected) == sorted(targets)
        assert causes is None or {event["cause"] for event in ejected} == set(causes)
        finishers = {int(path.suffix[1:]) for path in self.dir.glob("finished.*")}
        unaffected = [event for event in self.events("spawned") if event["replica"] not in targets]
        assert {event["incarnation"] for event in unaffected} <= {0}
        assert {event["pid"] for event in unaffected} <= finishers

    def assert_fired(self, faults):
        fired = sorted((event["replica"], event["phase"]) for event in self.events("injected"))
        assert fired == sorted((fault[0], fault[2]) for fault in faults)
        self.assert_only_targets_restarted([fault[0] for fault in faults])


class Launcher:
    def __init__(self, directory):
        self.directory = directory
        # These five apply to the commands that start after a test sets them.
        self.environment = {}
        self.mounts = {}  # tmpfs sizes by directory
        self.constants = {}  # `mock.patch` values by target
        self.namespace = None
        self.mount_namespace = None
        self._runs = []
        self._commands = []

    def start(self, *arguments, run_dir=None, faults=()):
        """Waiting for the run fails unless all `faults` have fired."""
        name = f"run{len(self._runs)}"
        run_dir = run_dir or name
        command = [
            "run",
            f"run_dir={run_dir}",
            *(
                ["patience_s=15", "health.enabled=false"] if DEVICE == "cuda" else []
            ),  # many processes share one GPU
            *([format_faults_setting(faults)] if faults else []),
            *map(str, arguments),
        ]
        self._runs.append(Run(self, name, run_dir, command, faults))
        return self._runs[-1]

    def command(self, *arguments):
        return self.begin(*arguments).wait()

    def begin(self, *arguments):
        """Start a command other than `run`."""
        name = f"command{len(self._commands)}"
        self._commands.append(Run(self, name, name, list(map(str, arguments))))
        return self._commands[-1]

    def train(self, *settings, run_dir=None, faults=(), **options):
        """Start `scripts/train.py`, on three replicas unless the settings say otherwise."""
        return self.start(
            f"script={SCRIPTS / 'train.py'}",
            "replicas=3",
            *settings,
            "--",
            json.dumps(options),
            run_dir=run_dir,
            faults=faults,
        )

    def start_case(self, case, *settings, run_dir=None, faults=(), **arguments):
        """Start the function that `case` names as "module.function", from a file in `scripts/`.

        `arguments` are passed to it through JSON.
        """
        module, function = case.split(".")
        script_arguments = ("--", function, json.dumps(arguments))
        return self.start(
            f"script={SCRIPTS / module}.py", *settings, *script_arguments, run_dir=run_dir, faults=faults
        )

    def run_case_alone(self, case, **arguments):
        """Like `start_case`, but with no launcher. Return when the function has succeeded."""
        module, function = case.split(".")
        self.alone(SCRIPTS / f"{module}.py", function, json.dumps(arguments))

    def alone(self, script, *arguments):
        assert forked(_run_path, self.directory, script, *arguments) == 0

    def torchrun(self, ranks, script, *arguments):
        """Run `script` under plain torchrun on the CPU, with no launcher."""
        assert forked(_torchrun, self.directory, ranks, script, *arguments) == 0

    def kill_all(self):
        for run in (*self._runs, *self._commands):
            run.process.kill()
            run.process.join()
            shutil.rmtree(run.memory, ignore_errors=True)
