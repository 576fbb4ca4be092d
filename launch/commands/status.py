"""`everstep status`: shows a running job from the controller's journal, or the result of the last launch."""

import mmap
import time
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from everstep.goodput.events import Event, EventFollower, find_last_events, lacks_end_event
from everstep.launch.controller.journal import read_journal
from everstep.launch.run_state.run_dir import RunDir
from everstep.launch.run_state.summary import Summary, read_summary
from everstep.recovery.controller.coordinator import Coordinator
from everstep.recovery.controller.hosts import HostRegistry
from everstep.recovery.controller.membership import Membership, RunPhase
from everstep.recovery.controller.replicas import ReplicaLifecycle, ReplicaRecord
from everstep.recovery.protocol import ActivityPhase

FORMAT_VERSION = 1
_REFRESH_S = 0.5

# The public values of `ReplicaStatus.doing`.
DOING_BY_PHASE = {
    ActivityPhase.WAITING_FOR_RANKS: "following",
    ActivityPhase.WAITING_FOR_REPLICAS: "waiting",
    ActivityPhase.COMPUTING: "computing",
    ActivityPhase.LOADING: "loading",
    ActivityPhase.USER_CODE: "loop",
    ActivityPhase.LEADER_CODE: "leading",
    ActivityPhase.IN_ONCE: "aside",
}


class ReplicaStatus(Struct):
    replica: int
    incarnation: int
    role: str
    leader: bool
    lane: int | None
    host: str | None  # the first of `hosts`
    hosts: tuple[str, ...]
    doing: str | None
    still_s: float | None  # since its last progress
    reason: str = ""  # why it failed permanently


class HostStatus(Struct):
    name: str
    state: str
    replicas: list[int]
    rack: str
    building: str
    reason: str  # why its GPUs are suspect


class Status(Struct):
    """The output of `status --json`. Its field names and values, and those of its parts, are public."""

    version: int = FORMAT_VERSION
    state: str = "starting"
    message: str = ""
    step: int = 0
    total: int | None = None
    loss: float | None = None
    step_age_s: float | None = None
    working: int = 0
    spares_ready: int = 0
    checkpoint: str | None = None
    controller: str | None = None  # the controller host, if the job can fail over
    replicas: list[ReplicaStatus] = []
    hosts: list[HostStatus] = []


def show_status(directory: Path, console: Console, *, as_json: bool, watch: bool) -> int:
    run_dir = RunDir.open_existing(directory)

    def print_status() -> None:
        status = read_status(run_dir)
        if as_json:
            print(msgspec.json.encode(status).decode(), flush=True)
        else:
            console.print(_render_status(status), soft_wrap=True)

    if watch:
        with suppress(KeyboardInterrupt):
            polls = filter(None, run_dir.poll_while_in_use(_REFRESH_S))
            if console.is_terminal and not as_json:
                with Live(console=console, auto_refresh=False, transient=True) as live:
                    for _ in polls:
                        live.update(_render_status(read_status(run_dir)), refresh=True)
            else:
                for _ in polls:
                    print_status()
    print_status()
    return 0


def read_status(run_dir: RunDir) -> Status:
    if run_dir.is_in_use():
        entry = read_journal(run_dir)
        status = _get_running_status(entry.coordinator, entry.lease.host) if entry else Status()
        for replica in status.replicas:
            if replica.role == "given up":
                replica.reason = _read_give_up_reason(run_dir.events, replica.replica)
        return status
    summary = read_summary(run_dir)
    # A killed job writes no summary, and may leave that of an earlier launch.
    if summary is None or lacks_end_event(run_dir.events):
        summary = Summary(status="killed", message="The same command resumes the run.")
        for event in find_last_events(run_dir.events, "step", "saved", "restored", tier="storage"):
            summary.add(event)
    return Status(
        state=summary.status,
        message=summary.message,
        step=summary.steps,
        loss=summary.loss,
        checkpoint=summary.checkpoint,
    )


def _read_give_up_reason(log: Path, replica: int) -> str:
    """Search this launch's events from the end: a long run's log is too large to decode at each refresh."""
    with log.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        launch_offset = max(0, content.rfind(b'"kind":"launched"'))

        def find_last_event(kind: str) -> Event | None:
            offset = content.rfind(f'"kind":"{kind}","replica":{replica},'.encode(), launch_offset)
            if offset < 0:
                return None
            return next(EventFollower(log, offset=content.rfind(b"\n", 0, offset) + 1).read(), None)

        gave_up = find_last_event("gave_up")
        ejected = find_last_event("ejected")
    # The journal is written before the events, and an external replica that has left has none.
    if not (gave_up and ejected and gave_up["incarnation"] == ejected["incarnation"]):
        return ""
    return f"{ejected['summary']} (cause: {ejected['cause']}, step {ejected['step']})"


def _get_running_status(coordinator: Coordinator, controller_host: str) -> Status:
    membership = coordinator.membership
    commit = membership.last_commit
    replicas = [_get_replica_status(record, coordinator) for record in membership.replicas]
    return Status(
        state=_get_run_state(membership),
        step=membership.step,
        total=commit.total if commit else None,
        loss=commit.loss if commit else None,
        step_age_s=round(time.time() - commit.time, 3) if commit else None,
        working=sum(replica.lane is not None for replica in replicas),
        spares_ready=sum(
            replica.role in ("spare", "straggler") and replica.lane is None for replica in replicas
        ),
        checkpoint=membership.checkpoint,
        controller=controller_host if membership.config.can_fail_over else None,
        replicas=replicas,
        hosts=[
            _get_host_status(name, membership.hosts) for name in sorted(membership.hosts.get_agent_hosts())
        ],
    )


def _get_run_state(membership: Membership) -> str:
    if membership.is_ending:
        return "ending"
    if membership.is_stop_requested:
        return "stopping"
    if membership.quorum.is_paused:
        return "paused"
    return "starting" if membership.phase is RunPhase.STARTING else "running"


def _get_replica_status(record: ReplicaRecord, coordinator: Coordinator) -> ReplicaStatus:
    membership = coordinator.membership
    latest = coordinator.failure_detector.progress_records.get(record.member.replica)
    if latest and (latest.progress.member != record.member or record.status is not ReplicaLifecycle.READY):
        latest = None
    return ReplicaStatus(
        record.member.replica,
        record.member.incarnation,
        _get_role(record, membership),
        leader=bool(membership.last_commit and membership.last_commit.members[:1] == (record.member,)),
        lane=record.lane,
        host=record.hosts[0] if record.is_running else None,
        hosts=record.hosts if record.is_running else (),
        doing=DOING_BY_PHASE[latest.progress.phase] if latest else None,
        still_s=round(latest.stalled_s, 1) if latest else None,
    )


def _get_role(record: ReplicaRecord, membership: Membership) -> str:
    match record.status:
        case ReplicaLifecycle.DOWN:
            has_drained_host = any(membership.hosts.by_name[name].is_drained for name in record.hosts)
            if record.is_drained or (has_drained_host and not membership.replicas.may_start(record)):
                return "drained"
            return "unplaced" if record.is_unplaced else "down"
        case ReplicaLifecycle.STARTING:
            return "starting"
        case ReplicaLifecycle.DONE:
            return "done"
        case ReplicaLifecycle.FAILED_PERMANENTLY:
            return "given up"
    if record.member in membership.quorum.draining:
        return "draining"
    if not record.step_count:
        return "joining"
    if record.member in membership.quorum.demoted:
        return "straggler"
    return "spare" if record.lane is None else "working"


def _get_host_status(name: str, hosts: HostRegistry) -> HostStatus:
    host = hosts.by_name[name]
    rack = hosts.racks.rack_by_host[name]
    conditions = {  # the first that is true is the state
        "silent": host.is_unresponsive,
        "cut off": host.is_partitioned,
        "checking": host.is_checking,
        "quarantined": host.is_quarantined,
        "drained": host.is_draining,
        "suspect": host.health is not None and host.health.state == "warning",
    }
    running = () if host.is_unresponsive else host.running
    return HostStatus(
        name,
        next((state for state, applies in conditions.items() if applies), "up"),
        sorted({member.replica for member in (*host.members, *running)}),
        rack,
        hosts.racks.by_name[rack].building,
        host.health.reason if host.health else "",
    )


def _render_status(status: Status) -> RenderableType:
    headline = f"{status.state}  step {status.step}"
    if status.total:
        headline += f"/{status.total}"
    if status.loss is not None:
        headline += f"  loss {status.loss:.4g}"
    if status.step_age_s is not None:
        headline += f"  last step {status.step_age_s:.1f} s ago"
    lines = [headline]
    if status.message:
        lines.append(status.message)
    if status.replicas:
        lines.append(f"working: {status.working}  spares ready: {status.spares_ready}")
    lines.append(f"last checkpoint: {status.checkpoint or 'none yet'}")
    if status.controller:
        lines.append(f"controller: {status.controller}")
    for host in status.hosts:
        if host.state != "up":
            suffix = f": {host.reason}" if host.reason else ""
            lines.append(f"host {host.name} is {host.state}{suffix}")
    for replica in status.replicas:
        if replica.reason:
            lines.append(f"gave up on replica {replica.replica}: {replica.reason}")
    text = Text("\n".join(lines))
    return Group(text, _render_replicas(status.replicas)) if status.replicas else Group(text)


def _render_replicas(replicas: list[ReplicaStatus]) -> Table:
    table = Table("Replica", "Restarts", "Role", "Lane", "Host", "Doing", box=None, pad_edge=False)
    for replica in replicas:
        activity = replica.doing
        if replica.still_s and replica.still_s >= 1:
            activity = f"{replica.doing} for {replica.still_s:.0f} s"
        role = f"{replica.role}, leader" if replica.leader else replica.role
        hosts = f"{replica.host} +{len(replica.hosts) - 1}" if len(replica.hosts) > 1 else replica.host
        cells = (replica.replica, replica.incarnation, role, replica.lane, hosts, activity)
        table.add_row(*(Text("" if cell is None else str(cell)) for cell in cells))
    return table
