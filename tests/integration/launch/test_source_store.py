"""Every start of a replica in a launch runs the source as it was at the launch."""

import fcntl
import os
import py_compile
import runpy
import shutil
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from harness import DEADLINE_S, SCRIPTS, Fault, forked, wait_until

from everstep.launch.agent.source_hooks import SourceHooks
from everstep.launch.run_state import source_store
from everstep.launch.run_state.run_dir import RunDir
from everstep.launch.run_state.source_store import SourceStore, create_store
from everstep.recovery.errors import InputError
from everstep.recovery.rank_status import RankStatus


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(textwrap.dedent(text))


@pytest.fixture
def run_dir(tmp_path, monkeypatch):
    monkeypatch.setattr(source_store, "_loaded_store", None)
    monkeypatch.setattr(source_store, "get_import_roots", list)
    run_dir = RunDir(tmp_path / "run")
    with run_dir.claim():
        yield run_dir


def store_project(run_dir, files):
    project = run_dir.root.parent / "project"
    write_files(project, files)
    create_store(run_dir, project / "train.py", project)
    return project


def run_as_rank(run_dir, script, is_restart):
    sys.path[0] = str(script.parent)
    sys.dont_write_bytecode = False
    hooks = SourceHooks(SourceStore(run_dir), str(script), RankStatus(), is_restart=is_restart)
    hooks._started_at += 0.05  # the test's own writes were only milliseconds earlier
    hooks.install()
    runpy.run_path(str(script), run_name="__main__")


def test_edited_deleted_and_added_files_do_not_change_a_restart(run_dir):
    script = """\
        import importlib.util, inspect, linecache, traceback
        from pathlib import Path
        import edited, deleted.module, namespace.module

        assert (edited.VALUE, deleted.module.VALUE, namespace.module.VALUE) == (1, 2, 3)
        assert importlib.util.find_spec("added") is None
        assert edited.__file__ == str(Path(__file__).with_name("edited.py"))
        assert Path(__file__).with_name("data.txt").read_text() == "new data"
        spec = importlib.util.spec_from_file_location("by_path", edited.__file__)
        spec.loader.exec_module(by_path := importlib.util.module_from_spec(spec))
        assert by_path.VALUE == 1

        def get_value(): return edited.divide()

        assert inspect.getsource(get_value) == "def get_value(): return edited.divide()\\n"
        assert inspect.getsource(deleted.module) == "VALUE = 2\\n"
        linecache.clearcache()
        try:
            get_value()
        except ZeroDivisionError:
            text = traceback.format_exc()
        assert "return edited.divide()" in text and "return VALUE / 0" in text
    """
    files = {
        "train.py": script,
        "edited.py": "VALUE = 1\ndef divide():\n    return VALUE / 0\n",
        "deleted/__init__.py": "",
        "deleted/module.py": "VALUE = 2",
        "namespace/module.py": "VALUE = 3",
    }
    project = store_project(run_dir, files)
    write_files(project, {"edited.py": "\n\nVALUE = 100", "added.py": "", "data.txt": "new data"})
    py_compile.compile(project / "edited.py")
    (project / "train.py").unlink()
    for name in ("deleted", "namespace"):
        shutil.rmtree(project / name)
    assert forked(run_as_rank, run_dir, project / "train.py", True) == 0


def test_a_directory_that_the_script_adds_to_the_path_is_stored_at_its_first_import(run_dir, tmp_path):
    script = f"""\
        import os, sys, tempfile, time
        sys.path.append({str(tmp_path / "library")!r})
        import first
        if os.path.exists({str(tmp_path / "edited")!r}):
            import second
            assert (first.VALUE, second.VALUE) == (1, 2)
        time.sleep(0.05)
        with tempfile.TemporaryDirectory() as directory:
            with open(f"{{directory}}/generated.py", "w") as file:
                file.write("VALUE = 3")
            sys.path.append(directory)
            import generated
    """
    write_files(tmp_path / "library", {"first.py": "VALUE = 1", "second.py": "VALUE = 2"})
    project = store_project(run_dir, {"train.py": script})
    assert forked(run_as_rank, run_dir, project / "train.py", False) == 0
    store_size = run_dir.source_store.stat().st_size
    write_files(tmp_path, {"library/first.py": "VALUE = 10", "library/second.py": "VALUE = 20", "edited": ""})
    assert forked(run_as_rank, run_dir, project / "train.py", True) == 0
    assert run_dir.source_store.stat().st_size == store_size


def test_the_first_version_is_final_and_a_partial_record_is_overwritten(run_dir, tmp_path):
    store_project(run_dir, {"train.py": ""})
    path = tmp_path / "late.py"
    first, second = SourceStore(run_dir), SourceStore(run_dir)
    with run_dir.source_store.open("ab") as file:
        file.write(b"\xff" * 1000)
    for store, content in ((first, b"first"), (second, b"second")):
        path.write_bytes(content)
        store.add_file(str(path), RankStatus(), scan_directory=False)
    for store in (first, second, SourceStore(run_dir)):
        assert store.sources.files[str(path)].content == b"first"


def test_a_waiting_rank_needs_only_the_record_and_not_the_lock(run_dir, tmp_path):
    store_project(run_dir, {"train.py": ""})
    path = str(tmp_path / "late.py")
    waiter = SourceStore(run_dir)
    status = RankStatus()
    with ThreadPoolExecutor(1) as pool, run_dir.source_store.open("ab", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        waiting = pool.submit(waiter.add_file, path, status, scan_directory=False)
        wait_until(lambda: status.progress_count > 0, "the first poll")
        source = source_store.SourceFile(b"text", "digest", 4, 0)
        file.write(source_store._encode_record(source_store.SourceSet({path: source})))
        waiting.result(DEADLINE_S)
    assert waiter.sources.files[path] == source


def test_the_store_is_private_and_belongs_to_one_launch(run_dir, monkeypatch):
    store_project(run_dir, {"train.py": ""})
    assert run_dir.source_store.stat().st_mode & 0o777 == 0o600
    run_dir.secret.write_bytes(b"the secret of a new launch")
    with pytest.raises(InputError, match="another launch"):
        SourceStore(run_dir)
    monkeypatch.setattr(os, "getuid", lambda: run_dir.source_store.stat().st_uid + 1)
    with pytest.raises(InputError, match="another user"):
        SourceStore(run_dir)


def test_a_file_beyond_the_size_limit_runs_until_it_changes(run_dir, monkeypatch):
    monkeypatch.setattr(source_store, "MAX_CONTENT_BYTES", 10_000)
    files = {"train.py": "", "large.py": "#" * 20_000, "venv/pyvenv.cfg": "", "venv/module.py": ""}
    project = store_project(run_dir, files)
    store = SourceStore(run_dir)
    large = project / "large.py"
    assert list(store.sources.files) == [str(project / "train.py")]
    store.add_file(str(large), RankStatus(), scan_directory=True)
    assert run_dir.source_store.stat().st_size < 10_000
    hooks = SourceHooks(store, str(project / "train.py"), RankStatus(), is_restart=True)
    assert hooks._open_source(str(large)).read() == large.read_bytes()
    large.write_text("# an edit")
    with pytest.raises(InputError, match=r"large\.py has changed since the launch"):
        hooks._open_source(str(large))


def test_edits_under_a_job_reach_only_the_next_launch(everstep, tmp_path_factory):
    python_path = tmp_path_factory.mktemp("python_path")
    modules = {"constants": "RATE = 0.5", "imported_late": "FACTOR = 0.5", "loaded_late": "SCALE = 0.5"}
    write_files(python_path / "library", {f"{name}.py": text for name, text in modules.items()})
    everstep.constants["sys.path"] = [*sys.path, str(python_path)]
    faults = [Fault(2, 1), Fault(6, 0), Fault(6, 1, "exchange")]
    settings = ("checkpoint.memory_every_steps=4", "--")
    for name in ("self_editing.py", "common.py", "quorums.py"):
        shutil.copy(SCRIPTS / name, everstep.directory)
    run = everstep.start("script=self_editing.py", *settings, 7, faults=faults).succeeded()
    assert "0.125" in (python_path / "library/constants.py").read_text()
    assert len(run.events("rejoined")) == len(run.events("restored")) == 1

    torch.manual_seed(0)
    model, data = torch.nn.Linear(4, 1), torch.randn(60, 4)

    def assert_matches_plain_pytorch(step_numbers, constant):
        for number in step_numbers:
            late_constant = constant if number > 2 else 1
            optimizer = torch.optim.SGD(model.parameters(), lr=constant * late_constant)
            optimizer.zero_grad()
            batch = torch.cat([data[number + index : number + index + 2] for index in range(6)])
            model(batch * late_constant).square().mean().backward()
            optimizer.step()
        torch.testing.assert_close(torch.load(everstep.directory / "weights.pt"), model.state_dict())

    assert_matches_plain_pytorch(range(1, 8), 0.5)
    resumed = everstep.start("script=self_editing.py", *settings, 9, run_dir="run0").succeeded()
    differences = resumed.events("restored")[-1]["differences"]
    assert {"the source of self_editing.py", "the source of library/constants.py"} <= set(differences)
    assert_matches_plain_pytorch(range(8, 10), 0.125)
