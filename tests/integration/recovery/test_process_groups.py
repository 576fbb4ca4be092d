"""The providers of process groups, the device of each NCCL group, and the network that the groups use."""

import json
import os
import resource
from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from harness import DEVICE, SCRIPTS, forked, kills
from torch.distributed import distributed_c10d

from everstep.configs.loader import load_settings, to_yaml
from everstep.launch.health import fabric, self_test
from everstep.launch.run_state.job_spec import read_run_result
from everstep.launch.run_state.run_dir import RunDir
from everstep.recovery.errors import InputError
from everstep.recovery.replica.process_groups import create_nccl_backend

HAS_TORCHFT = find_spec("torchft") is not None
needs_torchft = pytest.mark.skipif(not HAS_TORCHFT, reason="`make test-torchft` runs it")
GPU_CLUSTER = ["platform=gb200", "replicas=2", "address=lo", "script=train.py"]


@pytest.mark.parametrize("provider", ["c10d", pytest.param("torchft", marks=needs_torchft)])
def test_nccl_groups_bind_the_device_of_the_model_among_four(everstep, provider):
    arguments = ["--", json.dumps({"kinds": ["fake gpu"], "min_replicas_after": None})]
    run = everstep.start(
        f"script={SCRIPTS / 'models.py'}", "replicas=3", f"process_group={provider}", *arguments
    ).succeeded()
    assert not run.events("ejected")
    assert (run.dir / "device").read_text() == "fake"


def check_host_on_four_devices():
    """Runs torch's own choice of a group's device, with gloo in place of the NCCL backend."""
    bound_devices = []

    def create_backend(store, rank, size, options, device_id):
        assert options._timeout == timedelta(seconds=100)
        bound_devices.append(device_id)
        return dist.ProcessGroupGloo(store, rank, size, options._timeout)

    def check_collective(device):
        assert bound_devices == [device], f"the group is bound to {bound_devices}, not to {device}"

    for module in (torch.cuda, torch.accelerator):
        module.is_available, module.device_count = lambda: True, lambda: 4
    mock.patch("torch.cuda.set_device").start()
    mock.patch.object(distributed_c10d, "ProcessGroupNCCL2", create_backend).start()
    for name in ("check_compute", "check_memory"):
        mock.patch.object(self_test, name, return_value=None).start()
    mock.patch.object(self_test, "check_collective", check_collective).start()
    assert (problem := self_test.check_host([2, 3], 100)) is None, problem


@pytest.mark.skipif(not hasattr(distributed_c10d, "ProcessGroupNCCL2"), reason="needs torch's newer backend")
def test_the_host_check_binds_the_devices_that_it_checks():
    assert forked(check_host_on_four_devices) == 0


@pytest.mark.skipif(not dist.is_nccl_available(), reason="needs a CUDA build of PyTorch")
def test_the_older_nccl_backend_connects_on_the_given_device(monkeypatch):
    legacy_type = mock.Mock(__name__="ProcessGroupNCCL", Options=dist.ProcessGroupNCCL.Options)
    monkeypatch.setattr(dist, "ProcessGroupNCCL", legacy_type)
    device, timeout = torch.device("cuda", 3), timedelta(seconds=7)
    backend = create_nccl_backend("store", 1, 2, device, timeout)
    backend.eager_connect_single_device.assert_called_once_with(device)
    *arguments, options = legacy_type.call_args.args
    assert (arguments, options._timeout, options.config.blocking) == (["store", 1, 2], timeout, 0)


@needs_torchft
def test_both_providers_give_the_same_bits_under_kills(everstep, clean_run):
    faults = [(1, 3, "exchange"), (0, 7, "vote")]
    run = everstep.train("process_group=c10d", kills(*faults), min_replicas_after={4: 3, 8: 3})
    run.assert_same_as(clean_run("process_group=torchft"))
    run.assert_fired(faults)


def test_the_default_provider_is_torchft_where_it_is_installed(everstep):
    everstep.start_case("environment_cases.record_provider", "replicas=2").succeeded()
    assert (everstep.directory / "provider").read_text() == ("TorchftGroup" if HAS_TORCHFT else "C10dGroup")


def test_a_missing_provider_is_rejected_before_any_file_is_created(everstep):
    everstep.constants = {"everstep.recovery.assignment.find_spec": {}.get}
    run = everstep.train("process_group=torchft").failed(2, "torchft is not installed", "process_group=c10d")
    assert not run.dir.exists()
    with pytest.raises(InputError, match="It may be torchft, c10d"):
        load_settings(["process_group=mpi"])


@pytest.fixture
def set_nccl_network(monkeypatch):
    """Fakes a GPU, and an NCCL that logs its choice of network as the real one does."""

    def set_network(name):
        def create_backend(*_):
            line = f"node1:4242:4242 [0] NCCL INFO Using network {name}\n"
            Path(os.environ["NCCL_DEBUG_FILE"]).write_text(line if name else "")
            return mock.Mock()

        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(fabric, "create_nccl_backend", create_backend)

    return set_network


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(
    ("network_name", "overrides", "is_rejected"),
    [
        ("Socket", GPU_CLUSTER, True),
        ("Socket", [*GPU_CLUSTER, "platform=h100"], True),
        ("Socket", [*GPU_CLUSTER, "allow_nccl_sockets=true"], False),
        ("Socket", [*GPU_CLUSTER, "platform=h100", "replicas=1"], False),
        ("Socket", ["address=lo", "hosts=2"], False),
        ("IB", GPU_CLUSTER, False),
        ("AWS Libfabric", GPU_CLUSTER, False),
        (None, GPU_CLUSTER, False),
    ],
)
def test_a_job_across_gpu_hosts_rejects_sockets(set_nccl_network, network_name, overrides, is_rejected):
    set_nccl_network(network_name)
    settings, lines = load_settings(overrides), []
    if is_rejected:
        with pytest.raises(InputError, match=r"no RDMA device.*allow_nccl_sockets=true"):
            fabric.require_rdma(settings, lines.append)
    else:
        fabric.require_rdma(settings, lines.append)
    assert bool(lines) == (network_name is None)


def report_sockets():
    return "Socket"


def report_gpu_available():
    return True


def test_a_launch_over_sockets_ends_with_the_cause(everstep):
    everstep.constants = {
        "everstep.launch.health.fabric.detect_nccl_network": report_sockets,
        "torch.cuda.is_available": report_gpu_available,
    }
    everstep.train("platform=h100", "address=lo").failed(2, "would send gradients over TCP sockets")


def test_a_scheduled_host_without_rdma_exits_without_ending_the_run(everstep):
    settings = ["platform=h100", "platform.gpus_per_host=1", "hosts=2", f"script={SCRIPTS / 'train.py'}"]
    (everstep.directory / "job.yaml").write_text(to_yaml(load_settings(settings)))
    everstep.constants = {
        "everstep.launch.health.fabric.detect_nccl_network": report_sockets,
        "torch.cuda.is_available": report_gpu_available,
    }
    agent = everstep.command("agent", "job", "--address=lo", "--config=job.yaml", "--launch=test")
    agent.failed(69, "would send gradients over TCP sockets")
    assert read_run_result(RunDir(everstep.directory / "job")) is None


def detect_sockets():
    os.environ.update(NCCL_NET="Socket", NCCL_SOCKET_IFNAME="=lo")
    assert fabric.detect_nccl_network() == "Socket"


@pytest.mark.gpu
@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
def test_real_nccl_names_its_network():
    assert forked(detect_sockets) == 0


def test_ranks_get_the_hard_limit_of_open_files(everstep):
    everstep.constants = {"everstep.launch.launcher.check_script": lower_open_file_limit}
    everstep.start_case("environment_cases.record_open_file_limit", "replicas=1").succeeded()
    assert (everstep.directory / "limit").read_text() == "1000"


def lower_open_file_limit(_):
    """Runs in the launcher, before it sets the environment."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 1000))
