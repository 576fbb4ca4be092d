"""GPU discovery, the classification of NVML readings and power limit steps, over a fake NVML library."""

import fake_nvml
import pytest
from fake_nvml import FakeHost
from hypothesis import given
from hypothesis import strategies as st

from everstep.launch.agent.shared_state import HostSharedState
from everstep.launch.health import nvml
from everstep.launch.health.power import get_next_limit_w
from everstep.recovery.protocol import Health


@pytest.fixture
def create_fake_host(tmp_path, monkeypatch):
    def create_host(**options):
        host = FakeHost(tmp_path / "nvml", **options)
        monkeypatch.setenv(fake_nvml.VARIABLE, str(host.directory))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        fake_nvml.install()
        return host

    yield create_host
    monkeypatch.undo()
    fake_nvml.install()


@pytest.mark.parametrize(
    ("clique", "fabric", "is_known"),
    [
        (32766, {"state": 3, "status": 0}, True),
        (None, {"state": 3, "status": 0}, False),
        (2, {"state": 3, "status": 999}, False),
        (2, {"state": 0}, False),
        (2, None, False),
    ],
)
def test_a_domain_needs_a_complete_fabric_and_a_uuid(create_fake_host, clique, fabric, is_known):
    host = create_fake_host(clique=clique)
    host.change(0, fabric=fabric)
    assert nvml.discover_gpus() == nvml.GpuDiscovery((0,), host.rack if is_known else "")


def test_only_visible_gpus_are_discovered_and_none_without_nvml(create_fake_host, monkeypatch):
    uuids = create_fake_host(gpus=4).environment["CUDA_VISIBLE_DEVICES"].split(",")
    for visible, expected in (("", ()), (f"3,{uuids[1][:16]}", (3, 1)), ("2,-1,0", (2,))):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        assert nvml.discover_gpus().gpus == expected
    monkeypatch.setattr(nvml.pynvml, "CDLL", lambda _: open("/no/such/library"))  # noqa: PTH123, SIM115
    monkeypatch.delenv(fake_nvml.VARIABLE)
    fake_nvml.install()
    assert nvml.discover_gpus() == nvml.GpuDiscovery()


@pytest.mark.parametrize(
    ("change", "severity", "reading_count"),
    [
        ({}, None, 0),
        ({"error": fake_nvml.GPU_IS_LOST}, "failure", 1),
        ({"error": 999}, "warning", nvml.MIN_CONSECUTIVE_READINGS),
        ({"fabric": {"state": 3, "status": 999}}, "warning", 1),
        ({"fields": {"230": 1}}, "failure", 1),
        ({"fields": {"230": 2}}, "failure", 1),
        ({"fields": {"230": 4}}, "warning", 1),
        ({"fields": {"230": None}}, None, 0),
        ({"remapped": [0, 1, 0, 1]}, "failure", 1),
        ({"remapped": [3, 1, 1, 0]}, None, 0),
        ({"uncorrected": 8}, "warning", 1),
        ({"sram_worn": 1}, "warning", 1),
        ({"fields": {"165/17": 0}}, "warning", 1),
        ({"fields": {"165": 2}}, None, 0),
        ({"fields": {"91": 36}}, None, 0),
        ({"fields": {"214/3": 1}}, "warning", 1),
        ({"fields": {"208/3": 900}}, None, 0),
        ({"throttles": 0x1 | 0x4}, None, 0),
        ({"throttles": 0x40}, "warning", nvml.MIN_CONSECUTIVE_READINGS),
        ({"throttles": 0x80}, "warning", nvml.MIN_CONSECUTIVE_READINGS),
        ({"fabric": {"state": 3, "healthMask": 0x1AA}}, None, 0),
        ({"fabric": {"state": 3, "healthMask": 0xA9}}, "warning", nvml.MIN_CONSECUTIVE_READINGS),
    ],
)
def test_each_change_in_a_reading_has_its_severity(create_fake_host, change, severity, reading_count):
    host, gpu = create_fake_host(), nvml.Gpu(0)
    host.change(0, uncorrected=7, fields={})  # from before the job
    history = nvml.ReadingHistory(gpu.read())
    assert history.last.links_up == 18
    host.change(0, **change)
    severities = [issue and issue.severity for issue in (history.add(gpu.read()) for _ in range(8))]
    if severity:
        assert severities[:reading_count] == [None] * (reading_count - 1) + [severity]
    else:
        assert not any(severities)


@pytest.mark.parametrize(
    ("xid", "expected"),
    [
        (46, "stopped processing"),
        (110, "security fault"),
        (136, "link training"),
        (155, "software-defined NVLink error"),
        (156, "resource retirement"),
        (158, "fatal timeout"),
    ],
)
def test_an_xid_that_calls_for_a_reset_is_a_failure(xid, expected):
    issue = nvml.classify_xid(xid)
    assert issue and issue.severity == "failure"
    assert issue.description.startswith(f"Xid {xid}, ") and expected in issue.description


def test_one_failed_reading_is_not_an_issue(create_fake_host):
    host, gpu = create_fake_host(), nvml.Gpu(0)
    host.change(0, uncorrected=7, error=fake_nvml.TIMEOUT)
    history = nvml.ReadingHistory(gpu.read())
    for error in (0, fake_nvml.TIMEOUT, 0):
        host.change(0, error=error)
        assert history.add(gpu.read()) is None


def test_link_errors_count_once_they_keep_rising(create_fake_host):
    host, gpu, issues = create_fake_host(), nvml.Gpu(0), []
    history = nvml.ReadingHistory(gpu.read())
    for errors in range(1, nvml.MIN_CONSECUTIVE_READINGS + 1):
        host.change(0, fields={"219/5": errors})
        issues.append(history.add(gpu.read()))
    assert not any(issues[:-1]) and "NVLink" in issues[-1].description


def test_a_monitor_that_hangs_in_nvml_is_a_warning():
    host_status = HostSharedState(range(1), 1, 0).host_status
    host_status.set_health(Health("fit"))
    assert [host_status.get_health(seconds).state for seconds in (5, 100)] == ["fit", "warning"]


@given(st.integers(200, 1200), st.integers(0, 2000), st.integers(1, 300))
def test_a_power_limit_converges_in_steps_within_the_gpus_range(watts, ceiling, step):
    for _ in range(1000):
        before, watts = watts, get_next_limit_w(watts, ceiling, 200, 1200, step, is_working=True)
        assert abs(watts - before) <= step and 200 <= watts <= max(before, ceiling, 200)
    assert watts == min(max(ceiling, 200), 1200)
