"""Which network interfaces gloo is told to use."""

import os
from unittest import mock

import pytest

from everstep.launch.system import environment, network
from everstep.recovery.errors import InputError


@pytest.mark.parametrize(
    ("address", "exported", "expected"),
    [("10.0.0.1", "ib0,ib1", "ib0,ib1"), ("10.0.0.1", "", "eth0"), ("127.0.0.1", "ib0", "lo")],
)
def test_gloo_uses_the_exported_interfaces_on_a_cluster(monkeypatch, address, exported, expected):
    monkeypatch.setattr(network, "_interfaces", lambda: {"127.0.0.1": "lo", "10.0.0.1": "eth0"})
    monkeypatch.setattr(network.psutil, "net_if_addrs", lambda: dict.fromkeys(["lo", "eth0", "ib0", "ib1"]))
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME=exported):
        environment.set_environment(1, address)
        assert os.environ["GLOO_SOCKET_IFNAME"] == expected
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="ib7"), pytest.raises(InputError, match="'ib7'"):
        environment.set_environment(1, "10.0.0.1")
