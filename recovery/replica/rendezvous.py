"""Decides the replica ranks, lanes, process groups and state sources of a quorum from its members' reports.

At the start of each quorum, every member writes a `RendezvousRequest` to the store. The last one to arrive
calls `assign_replica_ranks` and publishes the `RendezvousResult`. This module does no I/O.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from everstep.recovery.assignment import Member
from everstep.recovery.grid import Grid, GridMember, GroupId, GroupSpec, arrange_grid
from everstep.recovery.protocol import Divergence, Quorum
from everstep.recovery.replica.divergence import StateDigests, find_divergence
from everstep.recovery.replica.plan import GridLayout, get_lane_groups
from everstep.recovery.store_address import Address

Stage = Literal["between steps", "in a step", "stopping", "finishing"]


class HeldGroup(Struct, frozen=True, array_like=True):
    """A process group that has had no error on any rank of the replica that reports it."""

    id: GroupId
    group_rank: int  # of that replica
    size: int


class RendezvousRequest(Struct, frozen=True):
    """A member's progress at the time that it enters a rendezvous."""

    member: Member
    step: int  # the first step that the member has not applied, or 0 if it has no state
    stage: Stage
    lane: int | None
    origin: str  # the digest of the initial state from which the member's state derives
    final_digests: StateDigests | None = None  # set when the member's loop has ended
    lane_group: int = 0  # the group whose lanes it prefers
    store_address: Address = ("", 0)  # of the store that its rank 0 serves
    held_groups: tuple[HeldGroup, ...] = ()
    last_quorum_id: int = 0  # of its last completed rendezvous
    connected_joiners: frozenset[Member] | None = (
        None  # if set, others must keep connecting in the background
    )


class RendezvousResult(Struct, frozen=True):
    """The members that train together in a quorum. A replica rank is an index into `members`."""

    quorum_id: int
    step: int
    origin: str
    members: tuple[Member, ...]
    lanes: tuple[int | None, ...]  # by replica rank, `None` for a replica that owns no lane
    grid: Grid
    layout: GridLayout
    source_count: int  # the first `source_count` replicas have the state, and send it to the others
    is_finishing: bool = False
    is_stopped: bool = False  # the run is finishing before its last step, because of a stop request
    divergence: Divergence | None = None
    demoted_ranks: frozenset[int] = (
        frozenset()
    )  # the ranks of stragglers, which get work only as a last resort
    audits: bool = True

    @property
    def source_ranks(self) -> range:
        return range(self.source_count)

    @property
    def recovering_ranks(self) -> range:
        return range(self.source_count, len(self.members))

    @property
    def available_ranks(self) -> list[int]:
        """The replica ranks that can take reassigned micro-batches and audits."""
        preferred = [rank for rank in self.source_ranks if rank not in self.demoted_ranks]
        return preferred or list(self.source_ranks)

    def advance_after_commit(self, group_sizes: Sequence[int]) -> "RendezvousResult":
        """Return the result after a commit, when every replica has the state and spares take free lanes."""
        return replace(
            self, source_count=len(self.members), lanes=self.assign_lanes(len(self.members), group_sizes)
        )

    def assign_lanes(self, worker_count: int, group_sizes: Sequence[int]) -> tuple[int | None, ...]:
        """Return the lane of each replica, after distributing lanes among the first `worker_count` ranks."""
        lanes = list(self.lanes[:worker_count])
        if len(self.layout.rows) <= 1:
            lanes = _assign_free_lanes(lanes, sum(group_sizes), self.demoted_ranks)
        else:
            preferred_rows = [self.layout.summed_by[group] for group in get_lane_groups(group_sizes)]
            row_indices = self.layout.get_row_indices()
            _assign_free_lanes_within_rows(lanes, preferred_rows, row_indices, self.demoted_ranks)
            lanes = _assign_free_lanes(lanes, sum(group_sizes), self.demoted_ranks)
            _move_lanes_to_preferred_rows(lanes, preferred_rows, row_indices, self.demoted_ranks)
        return (*lanes, *self.lanes[worker_count:])


def _assign_free_lanes_within_rows(
    lanes: list[int | None],
    preferred_rows: Sequence[int],
    row_indices: Mapping[int, int],
    demoted: Collection[int],
) -> None:
    """Give each spare in `lanes` a free lane of its own row, if there is one."""
    free_lanes_by_row = defaultdict(list)
    for lane in sorted(set(range(len(preferred_rows))).difference(lanes), reverse=True):
        free_lanes_by_row[preferred_rows[lane]].append(lane)
    for rank, owned_lane in enumerate(lanes):
        if owned_lane is None and rank not in demoted and free_lanes_by_row[row_indices[rank]]:
            lanes[rank] = free_lanes_by_row[row_indices[rank]].pop()


def _assign_free_lanes(
    owned_lanes: Sequence[int | None], lane_count: int, demoted: Collection[int]
) -> list[int | None]:
    """Give spares the lanes that have no owner, and then the lanes of demoted replicas.

    A demoted replica takes a free lane only if no other spare is left.
    """
    lanes = list(owned_lanes)
    free_lanes = sorted(set(range(lane_count)).difference(owned_lanes))
    spares = [rank for rank, lane in enumerate(owned_lanes) if lane is None and rank not in demoted]
    demoted_owners = [rank for rank, lane in enumerate(owned_lanes) if lane is not None and rank in demoted]
    for rank, spare in zip(demoted_owners, spares[len(free_lanes) :], strict=False):
        lanes[rank], lanes[spare] = None, owned_lanes[rank]
    demoted_spares = [rank for rank, lane in enumerate(owned_lanes) if lane is None and rank in demoted]
    for rank, lane in zip([*spares, *demoted_spares], free_lanes, strict=False):
        lanes[rank] = lane
    return lanes


def _move_lanes_to_preferred_rows(
    lanes: list[int | None],
    preferred_rows: Sequence[int],
    row_indices: Mapping[int, int],
    demoted: Collection[int],
) -> None:
    """Swap entries of `lanes` in place, so that as many lanes as possible are in the row that adds them.

    The owner of a lane in any other row has its entire gradient forwarded, perhaps to another building.
    """
    ranks = [rank for rank in range(len(lanes)) if rank not in demoted]
    misplaced_owners: dict[int, int] = {}  # by lane
    for rank in ranks:
        lane = lanes[rank]
        if lane is not None and preferred_rows[lane] != row_indices[rank]:
            misplaced_owners[lane] = rank
    spares = [rank for rank in ranks if lanes[rank] is None]
    candidates_by_row = defaultdict(list)
    for rank in (*misplaced_owners.values(), *spares):
        candidates_by_row[row_indices[rank]].append(rank)
    for lane in sorted(misplaced_owners):
        candidates = candidates_by_row[preferred_rows[lane]]
        if not candidates:
            continue
        old_owner = misplaced_owners[lane]
        new_owner = candidates.pop(0)
        swapped_lane = lanes[new_owner]
        if swapped_lane is not None:
            misplaced_owners[swapped_lane] = old_owner
        lanes[old_owner] = swapped_lane
        lanes[new_owner] = lane


def _choose_grid(quorum: Quorum, requests: Sequence[RendezvousRequest], group_sizes: Sequence[int]) -> Grid:
    """Return the grid of the participants, in which as few groups as possible have yet to connect."""
    holders: dict[GroupId, list[Member | None]] = {}
    for request in requests:
        for held in request.held_groups:
            if held.id.quorum_id >= quorum.reset_quorum_id:
                holders.setdefault(held.id, [None] * held.size)[held.group_rank] = request.member
    held_ids = {tuple(members): group_id for group_id, members in sorted(holders.items(), reverse=True)}
    # The members began to connect these when they received the quorum, perhaps after their requests.
    last_quorum_id = max((request.last_quorum_id for request in requests), default=0)
    new_ids = {group.members: group.id for group in quorum.grid.groups if group.id.quorum_id > last_quorum_id}

    replicas = (GridMember(request.member, request.lane_group, request.store_address) for request in requests)
    grid = arrange_grid(replicas, group_sizes, quorum.grid, quorum.quorum_id)

    def choose_id(index: int, group: GroupSpec) -> GroupSpec:
        known_id = held_ids.get(group.members) or new_ids.get(group.members)
        return replace(group, id=known_id or GroupId(quorum.quorum_id, -1 - index))

    groups = tuple(choose_id(index, group) for index, group in enumerate(grid.groups))
    return replace(grid, rows=groups[: len(grid.rows)], columns=groups[len(grid.rows) :])


def assign_replica_ranks(
    quorum: Quorum, requests: Sequence[RendezvousRequest], group_sizes: Sequence[int]
) -> RendezvousResult:
    """Choose the members of `quorum` that take part, and give each a replica rank and possibly a lane.

    Members that have the newest state come first, in join order. The result has no members if none has state.
    """
    by_member = {request.member: request for request in requests}
    in_join_order = [by_member[member] for member in quorum.members]
    newest = max(in_join_order, key=lambda request: (request.step, request.stage != "between steps"))
    sources = [
        request
        for request in in_join_order
        if request.step and (request.step, request.origin) == (newest.step, newest.origin)
    ]

    def create_result(
        participants: Sequence[RendezvousRequest], lanes: Sequence[int | None], source_count: int
    ) -> RendezvousResult:
        members = tuple(request.member for request in participants)
        grid = _choose_grid(quorum, participants, group_sizes)
        return RendezvousResult(
            quorum_id=quorum.quorum_id,
            step=newest.step,
            origin=newest.origin,
            members=members,
            lanes=tuple(lanes),
            grid=grid,
            layout=GridLayout.from_grid(grid, members),
            source_count=source_count,
            demoted_ranks=frozenset(rank for rank, member in enumerate(members) if member in quorum.demoted),
            audits=quorum.are_audits_enabled,
        )

    # Only finishing members take part. One that has begun another step no longer has the final state.
    finishing = [request for request in sources if request.stage in ("stopping", "finishing")]
    if finishing:
        return replace(
            create_result(finishing, [None] * len(finishing), len(finishing)),
            grid=Grid(),
            is_finishing=True,
            is_stopped=all(request.stage == "stopping" for request in finishing),
            divergence=find_divergence(
                [request.final_digests for request in finishing if request.final_digests], newest.step
            ),
        )

    # Inside a step, no replica joins, because the state may have changed since the step boundary. No lane
    # changes owner either: reassigning its micro-batches to all replicas is faster than one computing it.
    if not sources or any(request.stage == "in a step" for request in sources):
        return create_result(sources, [request.lane for request in sources], len(sources))

    staying = [request for request in in_join_order if request.member not in quorum.draining]
    source_members = {request.member for request in sources}
    recovering = [request for request in staying if request.member not in source_members]
    for joiners in {request.connected_joiners for request in sources}:
        recovering = [request for request in recovering if joiners is None or request.member in joiners]
    sources = [request for request in staying if request.member in source_members] or sources
    lanes = [request.lane for request in sources] + [None] * len(recovering)
    result = create_result([*sources, *recovering], lanes, len(sources))
    # In step 1, all members get lanes, even those that must first receive the initial weights. In later
    # steps, a recovering replica gets none, so that the others do not wait for it.
    worker_count = len(result.members) if newest.step == 1 else len(sources)
    return replace(result, lanes=result.assign_lanes(worker_count, group_sizes))
