"""Writes values without the run's secret to the store of a job that the caller has launched."""

from datetime import timedelta

from msgspec import msgpack
from torch.distributed import TCPStore

from everstep.launch.controller.failover import read_controller_lease
from everstep.launch.run_state.run_dir import RunDir
from everstep.recovery import protocol, store_keys
from everstep.recovery.protocol import Placement


def connect_to_store(run_directory):
    address = read_controller_lease(RunDir(run_directory)).address
    return TCPStore(*address, is_master=False, timeout=timedelta(seconds=20))


def get_quorum_id(store):
    return max(int(key.removeprefix("quorum/")) for key in store.list_keys() if key.startswith("quorum/"))


def write_unsigned_controller_values(store, host="host-0"):
    """If they were accepted, the job would stop, end all replicas, and have no members."""
    quorum_id = get_quorum_id(store) + 1
    store.set(store_keys.SNAPSHOT_REQUEST_KEY, msgpack.encode(protocol.SnapshotRequest(stop=True)))
    store.set(store_keys.get_placement_key(host), msgpack.encode(Placement(host)))
    store.set(store_keys.QUORUM_KEY, msgpack.encode(protocol.Quorum(quorum_id, ())))
    store.set(store_keys.get_quorum_key(quorum_id), b"")


def write_unsigned_decision(store, step):
    """Every replica that reaches `step` in the current quorum is then ejected."""
    store.set(f"commit/{get_quorum_id(store)}/{step}", msgpack.encode(None))


def replay_vote(store, step):
    """Cast a vote of the preceding step, which is signed for another key, in `step`."""
    prefix = f"commit/{get_quorum_id(store)}"
    store.append(f"{prefix}/{step}/votes", store.get(f"{prefix}/{step - 1}/votes"))


def increment_vote_count(store, step):
    store.add(f"commit/{get_quorum_id(store)}/{step}/count", 1)
