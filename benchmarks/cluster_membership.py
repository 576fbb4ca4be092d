"""The quorums and rendezvous of a large job, from the real placement, grid and rendezvous code."""

import math
from collections import Counter
from dataclasses import dataclass, replace

from msgspec import structs

from everstep.recovery.assignment import Member
from everstep.recovery.controller.placement import PlacementSpec, Racks
from everstep.recovery.grid import GridMember, arrange_grid
from everstep.recovery.protocol import Quorum
from everstep.recovery.replica.rendezvous import (
    HeldGroup,
    RendezvousRequest,
    RendezvousResult,
    Stage,
    assign_replica_ranks,
)

RESERVE_SHARE = 0.02  # 11 replicas for 512 lanes
MICRO_BATCHES_PER_LANE = 4


@dataclass(frozen=True)
class SimulatedJob:
    """A job in one building, just after a rendezvous. Each method returns the job after the next one."""

    group_sizes: tuple[int, ...]
    replicas: dict[int, GridMember]  # the latest incarnation of each replica, by its index
    quorum: Quorum
    requests: tuple[RendezvousRequest, ...] = ()
    rendezvous: RendezvousResult | None = None

    @classmethod
    def launch(cls, lane_count: int) -> "SimulatedJob":
        replica_count = lane_count + math.ceil(RESERVE_SHARE * lane_count)
        racks = Racks(PlacementSpec(1, 1, 1))
        for index in range(replica_count):
            racks.set_host(str(index), str(index), "", usable=True)
        racks.assign_lane_groups(lane_count)
        replica_counts = Counter[int]()
        replicas = {}
        for index in range(replica_count):
            lane_group = racks.choose_lane_group(str(index), index, replica_counts)
            replica_counts[lane_group] += 1
            replicas[index] = GridMember(Member(index, 0), lane_group, ("192.0.2.1", 30000 + index))
        members = tuple(replica.member for replica in replicas.values())
        return cls(racks.lane_groups, replicas, Quorum(0, ()))._change_members(members, "between steps")

    def lose_replica(self, member: Member) -> "SimulatedJob":
        members = tuple(other for other in self.quorum.members if other != member)
        return self._change_members(members, "in a step")

    def rejoin_replica(self, member: Member) -> "SimulatedJob":
        successor = Member(member.replica, member.incarnation + 1)
        replica = structs.replace(self.replicas[member.replica], member=successor)
        job = replace(self, replicas=self.replicas | {member.replica: replica})
        return job._change_members((*self.quorum.members, successor), "between steps")

    def _change_members(self, members: tuple[Member, ...], stage: Stage) -> "SimulatedJob":
        quorum_id = self.quorum.quorum_id + 1
        replicas = [self.replicas[member.replica] for member in members]
        grid = arrange_grid(replicas, self.group_sizes, self.quorum.grid, quorum_id)
        quorum = Quorum(quorum_id, members, grid=grid)
        lanes = {}
        groups = set(grid.groups)  # a `GroupPool` opens these as soon as it receives the quorum
        if self.rendezvous:
            committed = self.rendezvous.advance_after_commit(self.group_sizes)
            lanes = dict(zip(committed.members, committed.lanes, strict=True))
            groups.update(group for group in committed.grid.groups if set(group.members) <= set(members))
        held_groups = {member: list[HeldGroup]() for member in members}
        for group in groups:
            for group_rank, member in enumerate(group.members):
                held_groups[member].append(HeldGroup(group.id, group_rank, len(group.members)))
        requests = tuple(
            RendezvousRequest(
                replica.member,
                step=quorum_id if replica.member in lanes or not lanes else 0,
                stage=stage,
                lane=lanes.get(replica.member),
                origin=32 * "a",
                lane_group=replica.lane_group,
                store_address=replica.store_address,
                held_groups=tuple(held_groups[replica.member]),
                last_quorum_id=self.quorum.quorum_id if replica.member in lanes else 0,
            )
            for replica in replicas
        )
        rendezvous = assign_replica_ranks(quorum, requests, self.group_sizes)
        return replace(self, quorum=quorum, requests=requests, rendezvous=rendezvous)
