"""Replaces the clock, threads, sockets and model in the modules of the replica protocol."""

from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import fake_training
import group_monitor
from fake_network import StoreAddress
from fake_transport import Transport
from scheduler import SimpleQueue

from everstep.recovery import rank_status, store_client
from everstep.recovery.replica import (
    channel,
    client,
    communicator,
    gradients,
    group_pool,
    manager,
    peer_group,
    relay,
    routes,
    state_transfer,
    transaction,
)

_GRADIENT_BYTES = 4 * fake_training.ELEMENT_COUNT


class _FaultInjector:
    """Announces the phases of a state transfer, and extends them so that a fault can interrupt them."""

    def __init__(self, cluster, *_):
        self._cluster = cluster

    def __bool__(self):
        return False

    def maybe_inject(self, phase, _step):
        if phase in ("send_state", "receive_state"):
            self._cluster.monitor.record_outcome(phase)
            self._cluster.scheduler.sleep(self._cluster.rng.uniform(0, 0.3))


@contextmanager
def install_fakes(cluster):
    network = cluster.network
    scheduler = cluster.scheduler
    monitor = cluster.monitor
    threading = scheduler.create_threading_module()
    time = scheduler.create_time_module()
    queue = SimpleNamespace(SimpleQueue=partial(SimpleQueue, scheduler))
    fakes_by_module = {
        client: {
            "threading": threading,
            "time": time,
            "create_listener": network.create_listener,
            "serve_store": network.serve_replica_store,
        },
        relay: {
            "threading": threading,
            "time": time,
            "connect_to_store": network.connect_to_store,
            "StoreAddress": StoreAddress,
        },
        store_client: {"threading": threading, "time": time, "connect_to_store": network.connect_to_store},
        rank_status: {"threading": threading},
        channel: {"threading": threading},
        peer_group: {
            "threading": threading,
            "time": time,
            "queue": queue,
            "Channel": partial(group_monitor.MonitoredChannel, monitor),
            "GlooTransport": partial(Transport, cluster.connections),
            "load_provider": lambda _name: None,
            "_require_free_descriptors": lambda _descriptor_count: None,
            "_require_listener": network.require_listener,
        },
        group_pool: {"threading": threading, "PeerGroup": partial(group_monitor.create_peer_group, monitor)},
        communicator: {
            "threading": threading,
            "queue": queue,
            "print": lambda *_, **__: None,  # it prints each failed transfer
        },
        gradients: {"queue": queue, "BUCKET_BYTES": _GRADIENT_BYTES // 2},
        routes: {"MIN_MESSAGE_BYTES": cluster.layout.min_message_bytes},
        state_transfer: {"CHUNK_BYTES": _GRADIENT_BYTES // 3},
        manager: {
            "time": time,
            "assign_replica_ranks": partial(group_monitor.decide_rendezvous, monitor),
            "Communicator": partial(group_monitor.create_communicator, monitor),
            "FaultInjector": partial(_FaultInjector, cluster),
            "GroupPool": group_monitor.MonitoredGroupPool,
            "SnapshotStager": fake_training.SnapshotStager,
            "send_state": partial(group_monitor.send_and_count_state, monitor),
        },
        transaction: {
            "time": time,
            "AllReduce": partial(group_monitor.MonitoredAllReduce, monitor),
            "BufferUpdate": fake_training.BufferUpdate,
            "_get_side_thread": fake_training.SideThread,
        },
    }
    with ExitStack() as patches:
        for module, fakes in fakes_by_module.items():
            patches.enter_context(mock.patch.multiple(module, **fakes))
        yield
