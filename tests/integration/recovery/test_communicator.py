"""A communicator over real gloo, which is closed while a transfer is pending."""

import os
import signal
import socket
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import psutil
import pytest
import torch
from harness import forked, wait_until

from everstep.checkpoint.tensor_utils import CPU
from everstep.recovery.assignment import Member
from everstep.recovery.protocol import Quorum
from everstep.recovery.replica.communicator import Communicator
from everstep.recovery.replica.group_pool import GroupPool
from everstep.recovery.replica.rendezvous import RendezvousRequest, assign_replica_ranks
from everstep.recovery.replica.tree_reduce import tree_reduce
from everstep.recovery.store_server import LOOPBACK, create_listener, serve_store
from everstep.recovery.worker_context import WorkerContext

POST_DELAY_S = 0.3  # for the communicator's thread to post its transfers


MEMBERS = (Member(0, 0), Member(1, 0))


def create_communicator(replica_rank, port):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    client = SimpleNamespace(
        context=WorkerContext(),
        member=MEMBERS[replica_rank],
        assignment=SimpleNamespace(timeout_s=1800, process_group=None),
        quorum=Quorum(1, MEMBERS),
        secret=b"",
        notify_waiters=lambda: None,
        report=print,
    )
    requests = [
        RendezvousRequest(member, 1, "between steps", None, "", store_address=(LOOPBACK, port))
        for member in MEMBERS
    ]
    rendezvous = assign_replica_ranks(client.quorum, requests, [2])
    groups = GroupPool(client, 0, CPU).adopt_rendezvous(rendezvous)
    communicator = Communicator(client, rendezvous, groups, CPU)
    communicator.submit(lambda: None).result(60)
    communicator.transfer_timeout_s = 1
    return communicator


def submit_tree_reduction(communicator):
    communicator.submit(
        partial(tree_reduce, communicator, b"size", lambda values, _: values[0], bytes, bytes)
    )


def submit_all_to_all(communicator):
    outgoing, incoming = ({1 - communicator.replica_rank: torch.zeros(2)} for _ in range(2))
    communicator.submit(
        partial(communicator.row.host.all_to_all, outgoing, incoming, communicator.transfer_timeout_s)
    )


def request_and_die(port, submit_transfer):
    """Die while the sender is suspended, so that it reads the request and writes to a reset connection."""
    communicator, sender = create_communicator(1, port), psutil.Process().parent()
    time.sleep(POST_DELAY_S)
    sender.suspend()
    wait_until(lambda: sender.status() == psutil.STATUS_STOPPED, "the sender to stop")
    submit_transfer(communicator)
    time.sleep(POST_DELAY_S)
    for connection in psutil.Process().net_connections("tcp"):  # an exit with unread bytes resets them too
        with socket.fromfd(connection.fd, connection.family, connection.type) as duplicate:
            duplicate.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        os.close(connection.fd)
    sender.resume()
    os.kill(os.getpid(), signal.SIGKILL)


def send_and_close(port, submit_transfer):
    if not (receiver := os.fork()):
        request_and_die(port, submit_transfer)
    communicator = create_communicator(0, port)
    submit_transfer(communicator)
    assert os.waitpid(receiver, 0)[1] == signal.SIGKILL
    communicator.close()
    assert communicator._released.wait(20)


@pytest.mark.parametrize("submit_transfer", [submit_tree_reduction, submit_all_to_all])
def test_close_releases_a_send_to_a_dead_peer(submit_transfer):
    store = serve_store(create_listener(), 60)
    assert forked(send_and_close, store.port, submit_transfer) == 0


def release_buffers_before_a_dummy_arrives(port):
    with ThreadPoolExecutor() as pool:
        receiver, sender = pool.map(create_communicator, (0, 1), (port, port))
    mean = torch.ones(1000)
    receiver.submit(partial(receiver.row.device.all_to_all, {}, {1: mean}, 60))
    wait_until(lambda: receiver.row.device.is_waiting and not receiver.row.device._pending_receives, "a wait")
    may_drain = threading.Event()
    drain = sender.row.device.drain
    sender.row.device.drain = lambda *arguments: may_drain.wait(60) and drain(*arguments)
    receiver.close()
    sender.close()
    assert all(group.wait_until_idle(60) for group in receiver._groups)
    assert not receiver.wait_for_buffer_release() and mean.all()
    may_drain.set()
    wait_until(receiver.wait_for_buffer_release, "the dummy")
    assert not mean.any() and all(group.is_usable for group in receiver._groups)


def test_a_buffer_is_not_released_while_a_dummy_can_still_overwrite_it():
    store = serve_store(create_listener(), 60)
    assert forked(release_buffers_before_a_dummy_arrives, store.port) == 0
