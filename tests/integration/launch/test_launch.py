"""The output, exit code and remaining files of jobs that start, fail and end."""

import json
import os
import pty
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from harness import EVERSTEP, ROOT, SCRIPTS, Launcher, is_running, kills, mark_soak, wait_until

from everstep.launch.cli import _execute
from everstep.launch.run_state.run_dir import RunDir

EXAMPLE = ROOT / "examples" / "classifier.py"

SHORT_CASE = "launch_cases.train"
ENDLESS_CASE = "launch_cases.train_until_stopped"
CASES_SCRIPT = SCRIPTS / "launch_cases.py"


def read_files(directory):
    """Return the content of each file, except the files that every launch recreates."""
    run_dir = RunDir(directory)
    recreated = [
        run_dir.secret,
        run_dir.source_store,
        *run_dir.journals.glob("*"),
        *run_dir.controller_leases.glob("*"),
    ]
    return {
        path: path.read_bytes() for path in directory.rglob("*") if path.is_file() and path not in recreated
    }


@pytest.mark.timeout(900)  # it takes 200 s on a slow, loaded machine
def test_demo_recovers_from_each_kill_with_equal_digests(tmp_path):
    # The user's own files must not shadow everstep's modules.
    (tmp_path / "trainer.py").write_text("raise SystemExit('the wrong trainer')")
    (tmp_path / "configs").mkdir()
    demo = subprocess.run([EVERSTEP, "demo", "both"], cwd=tmp_path, capture_output=True, text=True)
    assert (demo.returncode, demo.stderr) == (0, ""), demo.stdout + demo.stderr
    assert demo.stdout.count("ejected: rank 0 died") == 5
    assert "rejoined" in demo.stdout
    digests = [line.split()[-1] for line in demo.stdout.splitlines() if "digest" in line]
    assert len(digests) == 2
    assert digests[0] == digests[1]
    losses = [float(line.split()[3]) for line in demo.stdout.splitlines() if "/240" in line]
    assert losses[-1] < losses[0] / 2


@pytest.mark.soak
def test_the_example_runs_alone_and_under_the_launcher(everstep):
    alone = subprocess.run(
        [sys.executable, EXAMPLE, "--save", "a.pt"], cwd=everstep.directory, capture_output=True, text=True
    )
    assert alone.returncode == 0, alone.stderr
    run = everstep.start(
        f"script={EXAMPLE}", "lanes=1", kills((0, 50, "backward")), "--", "--save", "b.pt"
    ).succeeded()
    assert len(run.events("ejected")) == 1
    assert alone.stdout.splitlines() == [line for line in run.stdout.splitlines() if "accuracy" in line]
    assert float(alone.stdout.split()[-1].rstrip("%")) > 90
    assert (everstep.directory / "b.pt").exists()


def test_a_run_creates_only_its_config_logs_summary_and_checkpoint(everstep):
    run = everstep.start_case(SHORT_CASE, "ranks_per_replica=2").succeeded()
    visible = {
        str(path.relative_to(run.dir)) for path in read_files(run.dir) if ".everstep" not in path.parts
    }
    saved = Path(run.summary["checkpoint"]).relative_to(run.dir)
    logs = {f"logs/replica-{r}/{name}.log" for r in (0, 1) for name in ("rank-0", "rank-1", "torchrun")}
    assert visible == {
        "config.yaml",
        "events.jsonl",
        "summary.json",
        "logs/agent.log",
        "logs/controller.log",
        "logs/writer.log",
        "checkpoints/.lock",
        *(f"{saved}/{name}" for name in ("manifest.json", "rank-0.data", "rank-1.data")),
        *logs,
    }
    # No Hydra output directory, for the launcher or for any rank.
    assert {path.name for path in everstep.directory.iterdir()} == {"run0", "run0.out", "run0.err"}
    assert run.summary.items() >= {"version": 1, "status": "finished", "steps": 3}.items()
    assert run.events()[0].items() >= {"kind": "launched", "version": 1}.items()
    rerun = everstep.start("--config", run.dir / "config.yaml").succeeded()
    assert rerun.summary["digest"] == run.summary["digest"]


def test_script_path_and_arguments_are_passed_verbatim(everstep):
    arguments = ["--n", "a b", "$$", "${local_rank}", "\\${x", "007", "", "--", "é'\"", "replicas=9"]
    (everstep.directory / "expected_arguments.json").write_text(json.dumps(arguments))
    script_directory = everstep.directory / "my data, 2 (ünï)"
    script_directory.mkdir()
    for module in (
        "common.py",
        "quorums.py",
        "launch_cases.py",
    ):  # The script imports them from its own directory.
        shutil.copy(SCRIPTS / module, script_directory)
    script = shutil.copy(SCRIPTS / "check_arguments.py", script_directory / "it's.py")
    run = everstep.start(f"script={script}", "--", *arguments, run_dir="007 [a], é").succeeded()
    rerun = everstep.start("--config", run.dir / "config.yaml").succeeded()
    assert rerun.summary["steps"] == run.summary["steps"] == 3


def test_a_terminal_gets_one_live_line(tmp_path):
    controller_fd, terminal_fd = pty.openpty()
    command = [EVERSTEP, "run", "model=tiny", "data.seq_len=32", "train.steps=40", kills((1, 5, "forward"))]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen(command, cwd=tmp_path, stdout=terminal_fd, env=environment) as process:
        os.close(terminal_fd)
        output = b""
        with pytest.raises(OSError):  # how a terminal reports that its other end has closed
            while True:
                output += os.read(controller_fd, 65536)
    os.close(controller_fd)
    assert process.returncode == 0
    assert output.count(b"step 5: replica 1 ejected: rank 0 died\r\n") == 1
    for part in (b"\x1b[2K", b"step 40/40", b"loss ", b"tokens/s", b" left", b"replicas "):
        assert part in output


def assert_failed_with_traceback(run, script_name, last_line):
    run.failed(1, script_name)
    assert run.stderr.splitlines()[-1].startswith(last_line)
    assert "ChildFailedError" not in run.stderr
    assert run.summary["status"] == "failed"


@pytest.mark.parametrize(
    ("case", "last_line"),
    [
        ("import_missing_module", "ModuleNotFoundError: No module named 'no_such_module'"),
        ("raise_in_loop", "ZeroDivisionError"),
        ("raise_after_loop", "OSError: no space for the export"),
    ],
)
def test_a_failure_ends_with_the_workers_traceback(everstep, case, last_line):
    assert_failed_with_traceback(everstep.start_case(f"launch_cases.{case}"), "launch_cases.py", last_line)


def test_a_syntax_error_ends_with_the_workers_traceback(everstep):
    (everstep.directory / "broken.py").write_text("def broken(:")
    assert_failed_with_traceback(everstep.start("script=broken.py"), "broken.py", "SyntaxError")


@pytest.mark.parametrize(
    ("case", "arguments", "expected"),
    [
        ("create_job", {"global_batch_size": 10, "micro_batch_size": 4}, "does not divide"),
        ("create_job", {"global_batch_size": 4, "micro_batch_size": 4}, "each of the 2 replicas"),
        ("create_job_with_iterable_dataset", {}, "IterableDataset"),
        ("skip_job", {}, "must make a Job"),
    ],
)
def test_bad_input_in_a_script_prints_one_line(everstep, case, arguments, expected):
    run = everstep.start_case(f"launch_cases.{case}", **arguments).failed(2, expected)
    assert len(run.stderr.splitlines()) == 1


def test_a_scripts_own_argument_error_is_shown(everstep):
    everstep.start(f"script={EXAMPLE}", "--", "--stepz", "3").failed(2, "unrecognized arguments: --stepz")


@pytest.fixture(scope="module")
def failed_run(tmp_path_factory):
    """A run that failed after its loop and has no checkpoint, so a later launch may reuse its directory."""
    everstep = Launcher(tmp_path_factory.mktemp("failed"))
    yield everstep.start_case("launch_cases.raise_after_loop", "checkpoint.enabled=false").failed(1)
    everstep.kill_all()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["replica=3"], "Did you mean replicas?"),
        (["script=missing.py"], "missing.py"),
        (["data.path=missing.txt"], "missing.txt"),
        (["data.path=empty.txt"], "empty"),
        (["train.global_batch_size=25"], "does not divide"),
        (["--config", "missing.yaml"], "missing.yaml"),
        (["data.path=short.txt"], "too short"),
        (["resume_from=7"], "no checkpoint"),
        (["checkpoint.dir=empty.txt/x"], "can't write"),
        (["checkpoint.dir=nosuch://x"], "nosuch"),
        (["--", "--steps", "3"], "no script="),
    ],
)
def test_bad_input_prints_one_line_and_overwrites_nothing(everstep, failed_run, arguments, expected):
    (everstep.directory / "empty.txt").write_text("\n")
    (everstep.directory / "short.txt").write_text("a few words")
    before = read_files(shutil.copytree(failed_run.dir, everstep.directory / "shared"))
    run = everstep.start(*arguments, run_dir="shared").failed(2, expected)
    assert len(run.stderr.splitlines()) == 1
    after = read_files(run.dir)
    assert all(after[path].startswith(content) for path, content in before.items())


def test_an_unguarded_script_may_use_its_own_loader_workers(everstep):
    assert everstep.start_case("launch_cases.use_own_data_loader").succeeded().events("step")[-1][
        "metrics"
    ] == {"sample_count": 60}


def test_a_run_dir_in_use_is_rejected(everstep):
    first = everstep.start_case(ENDLESS_CASE, run_dir="shared", num_workers=1)
    first.wait_for_step(1)
    everstep.start_case(SHORT_CASE, run_dir="shared").failed(2, "in use by another job")
    first.wait_for_step(len(first.events("step")) + 3)
    assert len(first.events("launched")) == 1


def test_a_finished_or_foreign_run_directory_is_not_modified(everstep):
    finished = everstep.start_case(SHORT_CASE, "checkpoint.enabled=false", run_dir="finished").succeeded()
    (everstep.directory / "foreign").mkdir()
    (everstep.directory / "foreign" / "config.yaml").write_text("my: settings")
    for directory, expected in (
        (finished.dir, "holds a finished run"),
        (everstep.directory / "foreign", "not everstep's"),
    ):
        before = read_files(directory)
        everstep.start_case(SHORT_CASE, run_dir=directory.name).failed(2, expected)
        assert read_files(directory).items() - {(directory / "checkpoints" / ".lock", b"")} == before.items()


@pytest.mark.parametrize("termination", ["ctrl-c", mark_soak("sigkill"), "sigkill after an agent restart"])
def test_no_process_lock_or_shared_memory_outlives_the_job(everstep, termination):
    run = everstep.start_case(
        "launch_cases.block_in_last_step",
        "ranks_per_replica=2",
        "checkpoint.memory_every_steps=9",
        run_dir="shared",
    )
    wait_until(lambda: len(list(everstep.directory.glob("waiting*"))) == 4, "the last step")
    launcher = psutil.Process(run.process.pid)
    processes = launcher.children(recursive=True)
    assert len(processes) == 3 + 2 * (1 + 2 * 2)  # services; each replica's torchrun, ranks and loaders
    if "agent" in termination:
        run.service("agent").kill()
        run.wait_for_event("service_restarted")
        processes += launcher.children()
    launcher.send_signal(signal.SIGINT if termination == "ctrl-c" else signal.SIGKILL)
    if termination == "ctrl-c":
        wait_until(lambda: run.events("stopping"), "the first Ctrl-C to be handled")
        launcher.send_signal(signal.SIGINT)
        run.failed(1, "a second Ctrl-C")
    wait_until(lambda: not any(map(is_running, processes)), "every process to end")
    assert not [path for process in processes for path in Path("/dev/shm").glob(f"*_{process.pid}_*")]
    assert "starts from step 1" in everstep.start_case(SHORT_CASE, run_dir="shared").succeeded().stdout
    assert not run.memory.exists()


def test_sockets_listen_on_loopback_and_replicas_use_torchrun(everstep):
    run = everstep.start_case(ENDLESS_CASE, "ranks_per_replica=2", "hosts=2", num_workers=1)
    run.wait_for_step(2)
    sockets = [connection for process in run.processes() for connection in process.net_connections()]
    assert {c.laddr.ip for c in sockets if c.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    for event in run.events("spawned"):
        assert psutil.Process(event["pid"]).ppid() == event["torchrun_pid"]
        assert "torchrun" in psutil.Process(event["torchrun_pid"]).cmdline()[0]


@pytest.mark.soak
def test_a_job_runs_on_a_host_whose_name_does_not_resolve(tmp_path):
    unshare = ["unshare", "--map-root-user", "--uts", "--net"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("this user may not make namespaces")
    # The namespace has no network, so no name server is reachable.
    setup_code = (
        "import fcntl, os, socket, struct, sys\n"
        "fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH22x', b'lo', 0x41))  # bring loopback up\n"
        "socket.sethostname('no-such-host.invalid')\n"
        "os.execv(sys.argv[1], sys.argv[1:])"
    )
    command = [
        *unshare,
        sys.executable,
        "-c",
        setup_code,
        EVERSTEP,
        "run",
        "model=tiny",
        "train.steps=3",
        "ranks_per_replica=2",
    ]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


def test_a_replica_whose_torchrun_dies_restarts_with_a_new_store(everstep):
    run = everstep.start_case("launch_cases.kill_own_torchrun", "ranks_per_replica=2").succeeded()
    assert [(event["replica"], event["cause"]) for event in run.events("ejected")] == [(0, "died")]
    assert [event["replica"] for event in run.events("rejoined")] == [0]


def test_restarts_stop_at_max_restarts_and_training_continues(everstep):
    run = everstep.start_case("launch_cases.fail_every_restart", "max_restarts=2").succeeded()
    assert [event["cause"] for event in run.events("ejected")] == ["died", "raised", "raised"]
    assert "replica 0 will not be restarted" in run.stdout


def test_a_replica_that_dies_before_the_first_step_is_restarted(everstep):
    clean = everstep.start_case(SHORT_CASE).succeeded()
    run = everstep.start_case("launch_cases.die_before_loop").succeeded()
    assert (run.summary["ejections"], run.summary["digest"]) == (1, clean.summary["digest"])


def execute_and_kill_first_rank(arguments):
    """Replace `cli._execute`. The first rank is killed right after its fork."""

    def kill_first_rank():
        if "EVERSTEP_ARGV" in os.environ:  # Of all forked processes, only a rank inherits this variable.
            with suppress(FileExistsError):
                Path("killed").touch(exist_ok=False)
                os.kill(os.getpid(), signal.SIGKILL)

    os.register_at_fork(after_in_child=kill_first_rank)
    return _execute(arguments)


def test_a_rank_that_dies_before_it_registers_is_restarted(everstep):
    everstep.constants = {"everstep.launch.cli._execute": execute_and_kill_first_rank}
    assert "ejected: a rank died as it started" in everstep.start_case(SHORT_CASE).succeeded().stdout


def test_a_script_that_never_reaches_its_loop_times_out(everstep):
    everstep.start_case("launch_cases.sleep_before_loop", "timeout_s=2", "max_restarts=0").failed(
        1, "did not reach job.steps()"
    )


def test_leader_logging_and_unfired_faults_are_printed(everstep):
    run = everstep.start_case(
        "launch_cases.log_warning", kills((0, 9, "vote")), message="a warning of the script"
    )
    assert run.succeeded().stdout.count("a warning of the script") == 1
    assert "1 of the scripted faults never fired" in run.stdout


def execute_with_closed_stdout(arguments):
    """Replace `cli._execute`. Standard output is a pipe whose reader has exited."""
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    os.dup2(write_fd, 1)
    return _execute(arguments)


def test_a_closed_pipe_does_not_end_the_run(everstep):
    everstep.constants = {"everstep.launch.cli._execute": execute_with_closed_stdout}
    run = everstep.start_case("launch_cases.log_warning", message="output of the leader").succeeded()
    assert run.summary["steps"] == 3


def test_rejected_input_leaves_no_new_directory(everstep):
    assert not everstep.start("data.path=missing.txt").failed(2).dir.exists()


@pytest.mark.skipif(
    os.uname().machine != "x86_64" or not Path("/sys/kernel/mm/transparent_hugepage").exists(),
    reason="needs transparent huge pages, and PyTorch's own allocator",
)
def test_a_ranks_large_tensors_ask_for_huge_pages(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "THP_MEM_ALLOC_ENABLE"}
    command = [EVERSTEP, "run", f"script={CASES_SCRIPT}", "replicas=1", "--", "check_huge_pages", "{}"]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)


@pytest.mark.parametrize(
    "variable", [None, "TORCH_FR_BUFFER_SIZE", mark_soak("TORCH_NCCL_TRACE_BUFFER_SIZE")]
)
def test_the_flight_recorder_is_off_unless_requested(everstep, variable):
    everstep.environment = {variable: "3"} if variable else {}
    everstep.start_case("launch_cases.count_flight_recorder_entries", "replicas=2").succeeded()
    assert [path.name for path in everstep.directory.glob("records-*")] == [f"records-{3 if variable else 0}"]
