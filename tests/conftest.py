import os

# As `everstep run` sets them. The tests fork their launchers from a process that has imported torch already.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = os.environ["THP_MEM_ALLOC_ENABLE"] = "1"
os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

os.environ["HF_HUB_OFFLINE"] = "1"
# Only `make test-gpu` uses a GPU.
if not os.environ.get("EVERSTEP_TEST_GPU"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

import pytest
import torch
import xxhash
from filelock import FileLock
from harness import DEADLINE_S, DEVICE, Launcher, RunDirectory, forked, own_mounts
from hypothesis import settings

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=150, database=None)
settings.load_profile("quick")


def pytest_runtest_setup(item):
    if DEVICE == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")


@pytest.fixture
def everstep(tmp_path):
    launcher = Launcher(tmp_path)
    yield launcher
    launcher.kill_all()


@pytest.fixture(scope="session")
def may_mount(tmp_path_factory):
    if forked(own_mounts, tmp_path_factory.mktemp("mount"), "1m"):
        pytest.skip("this user may not make a mount namespace")


@pytest.fixture(scope="session")
def clean_run(tmp_path_factory, pytestconfig):
    """The fault-free run of `scripts/train.py` with the given settings and options.

    The first xdist worker that needs one runs it, and the others read its directory.
    """
    base_directory = tmp_path_factory.getbasetemp()
    shared_directory = base_directory.parent if hasattr(pytestconfig, "workerinput") else base_directory

    def get_baseline(*settings, **options):
        key = xxhash.xxh3_64_hexdigest(repr((settings, sorted(options.items()))).encode())
        link = shared_directory / f"baseline-{key}"  # exists only after the run has succeeded
        with FileLock(link.with_suffix(".lock"), timeout=DEADLINE_S + 10):
            if not link.exists():
                launcher = Launcher(tmp_path_factory.mktemp("clean"))
                try:
                    run = launcher.train(*settings, **options).succeeded()
                finally:
                    launcher.kill_all()
                assert not run.events("ejected")
                link.symlink_to(run.dir)
        return RunDirectory(link.readlink())

    return get_baseline
