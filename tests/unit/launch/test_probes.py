"""The prober's timeouts on a simulated clock, and real probes on loopback."""

import socket
from types import SimpleNamespace

from harness import wait_until

from everstep.launch.system.probes import (
    MIN_FAILED_PROBES,
    PROBES_PER_TIMEOUT,
    ConnectivityProber,
    TcpProbe,
    reserve_probe_port,
)
from everstep.recovery.store_server import LOOPBACK

INTERVAL_S = 1 / PROBES_PER_TIMEOUT


def run_rounds(replies, times=None):
    """Probe one host once for each of `replies`. Return the prober, and the rounds that reported a change."""
    outcomes = iter(replies)

    def send_probe(address):
        has_reply = next(outcomes)
        return SimpleNamespace(has_reply=lambda: has_reply, close=lambda: None)

    prober = ConnectivityProber(1.0, send_probe)
    prober.set_targets({"peer": (LOOPBACK, 1)})
    times = times or [index * INTERVAL_S for index in range(len(replies))]
    return prober, [index for index, now in enumerate(times) if prober.poll(now)]


def test_a_host_is_silent_from_the_timeout_until_its_next_reply():
    assert run_rounds([True, *[False] * 20, True, True])[1] == [1 + PROBES_PER_TIMEOUT, 22]


def test_one_reply_in_each_timeout_is_enough():
    assert run_rounds([True, *[False] * (PROBES_PER_TIMEOUT - 1)] * 5)[1] == []


def test_a_gap_between_polls_does_not_turn_one_lost_probe_into_a_timeout():
    times = [0, 1, *(60 + index * INTERVAL_S for index in range(6))]
    assert run_rounds([True, *[False] * 7], times)[1] == [1 + MIN_FAILED_PROBES]


def test_a_host_that_never_replied_is_unreachable_but_not_silent():
    assert run_rounds([False] * 3)[0].select_unreachable(["peer"]) is None
    prober, changes = run_rounds([False] * 20)
    assert prober.select_unreachable(["peer"]) == ("peer",) and not changes


def test_the_kernel_replies_to_more_probes_than_an_accept_backlog_holds():
    with reserve_probe_port(LOOPBACK) as reservation:
        for _ in range(socket.SOMAXCONN + 10):
            probe = TcpProbe(reservation.getsockname())
            wait_until(probe.has_reply, "the reply to a probe")
            probe.close()
