"""A rank's process groups with other replicas: those in use, and those that connect for the next quorum."""

import threading
from collections.abc import Iterable
from itertools import count

import torch

from everstep.recovery.grid import GroupId, GroupSpec
from everstep.recovery.protocol import Quorum
from everstep.recovery.replica.client import ControllerClient
from everstep.recovery.replica.peer_group import PeerGroup
from everstep.recovery.replica.rendezvous import HeldGroup, RendezvousResult

_MAX_SUPERSEDED_GROUPS = 2  # a row and a column, which a rendezvous that omits the latest joiner can use


class GroupPool:
    """Opens the groups of each quorum as soon as it is published. It is thread-safe."""

    def __init__(self, client: ControllerClient, rank: int, device: torch.device) -> None:
        self._client = client
        self._rank = rank
        self._device = device
        self._lock = threading.RLock()
        # A closed group stays until the next rendezvous, so that its id is not connected a second time.
        self._groups: dict[GroupId, PeerGroup] = {}
        self._quorum = Quorum(0, ())
        self._rendezvous_quorum_id = 0
        self._adopted_ids: set[GroupId] = set()

    def follow_quorum(self, quorum: Quorum) -> None:
        """Close the groups that `quorum` has ended, and start to connect those that it has formed."""
        with self._lock:
            if quorum.quorum_id <= self._quorum.quorum_id:
                return
            self._quorum = quorum
            self._close_ended_groups()
            # Even if an older group has the same members: they may not hold it, and would wait for this rank.
            for spec in quorum.grid.get_groups_of(self._client.member):
                if spec.id.quorum_id > self._rendezvous_quorum_id:
                    self._open_group(spec)
            self._close_superseded_groups()

    def is_ready_for(self, quorum: Quorum) -> bool:
        """Return True unless a step in `quorum` would first have to wait for a group to connect."""
        with self._lock:
            self.follow_quorum(quorum)
            groups = (self._groups.get(spec.id) for spec in quorum.grid.get_groups_of(self._client.member))
            return not any(group and group.is_connecting for group in groups)

    def get_held_groups(self) -> list[HeldGroup]:
        with self._lock:
            return [
                HeldGroup(group_id, group.group_rank, len(group.spec.members))
                for group_id, group in self._groups.items()
                if group.is_usable
            ]

    def adopt_rendezvous(self, rendezvous: RendezvousResult) -> list[PeerGroup]:
        """Return this replica's groups in `rendezvous`, and close those that no later quorum can use."""
        member = self._client.member
        specs = rendezvous.grid.get_groups_of(member)
        with self._lock:
            self._adopted_ids = {spec.id for spec in specs}
            # The watcher may not have passed on the quorum yet, and the other members connect to its groups.
            self.follow_quorum(self._client.quorum)
            self._rendezvous_quorum_id = rendezvous.quorum_id
            kept_ids = {spec.id for spec in (*specs, *self._quorum.grid.get_groups_of(member))}
            self._discard_groups(
                group_id
                for group_id in self._groups
                if group_id.quorum_id <= rendezvous.quorum_id and group_id not in kept_ids
            )
            groups = [self._open_group(spec) for spec in specs]
            self._close_ended_groups()  # the newest quorum may have ended one already
            return groups

    def _open_group(self, spec: GroupSpec) -> PeerGroup:
        if spec.id not in self._groups:
            used_indices = {group.stream_index for group in self._groups.values() if not group.error}
            stream_index = next(index for index in count() if index not in used_indices)
            self._groups[spec.id] = PeerGroup(spec, self._client, self._rank, self._device, stream_index)
        return self._groups[spec.id]

    def _close_ended_groups(self) -> None:
        members = set(self._quorum.members)
        for group_id, group in self._groups.items():
            if group_id.quorum_id < self._quorum.reset_quorum_id or not members.issuperset(
                group.spec.members
            ):
                group.close()

    def _close_superseded_groups(self) -> None:
        """Bound the number of open groups while replicas keep joining, since each holds device memory."""
        needed_ids = self._adopted_ids.union(spec.id for spec in self._quorum.grid.groups)
        open_ids = {group_id for group_id, group in self._groups.items() if not group.error}
        for group_id in sorted(open_ids - needed_ids)[:-_MAX_SUPERSEDED_GROUPS]:
            self._groups[group_id].close()

    def _discard_groups(self, group_ids: Iterable[GroupId]) -> None:
        for group_id in list(group_ids):
            self._groups.pop(group_id).close()
