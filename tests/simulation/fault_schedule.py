"""Injects randomly chosen faults into a simulated cluster, each from its own thread."""

from functools import partial

from scheduler import Process
from simulated_cluster import TICK_INTERVAL_S
from simulated_replica import STEP_COUNT

from everstep.recovery.protocol import Drain, Failure

_LAST_FAULT_S = 6.0
FAULT_KINDS = (
    "kill",
    "hang",
    "freeze",
    "partition",
    "controller",
    "controller",
    "agent",
    "nan",
    "corrupt",
    "drain",
    "lane group",
    "connection reset",
    "connection reset",
)
# A fault may wait for one of these outcomes, so that it interrupts a recovery.
_TRIGGERS = ("connect attempts", "drains", "send_state", "receive_state")


def schedule_faults(cluster, fault_kinds):
    if cluster.layout.has_single_failure:
        cluster.scheduler.spawn_thread(Process("cluster"), partial(_inject_single_failure, cluster))
        return
    for _ in range(cluster.rng.randint(1, 6)):
        inject_fault = partial(_inject_fault, cluster, cluster.rng.choice(fault_kinds))
        cluster.scheduler.spawn_thread(Process("cluster"), inject_fault)


def _inject_single_failure(cluster):
    """Kill one rank, once all groups have connected."""
    cluster.monitor.wait_for_outcome("committed steps", None)
    cluster.scheduler.sleep(cluster.rng.uniform(0, 0.5))
    _kill_rank(cluster, cluster.rng.choice(cluster.get_live_ranks()), "kill")
    cluster.counts_by_outcome["single failure"] += 1


def _inject_fault(cluster, kind):
    rng = cluster.rng
    counts = cluster.counts_by_outcome
    cluster.scheduler.sleep(rng.uniform(0, _LAST_FAULT_S))
    if rng.random() < 0.4:
        cluster.monitor.wait_for_outcome(rng.choice(_TRIGGERS), 3.0)
        cluster.scheduler.sleep(rng.expovariate(200))
    target = rng.choice(cluster.get_live_ranks() or [None])
    agent = rng.choice(cluster.agents)
    match kind:
        case "controller":
            _restart_controller(cluster)
        case "agent":
            _restart_agent(cluster, agent)
        case "partition" if agent.host not in cluster.network.partitioned_hosts:
            _partition_host(cluster, agent)
        case "connection reset" if transports := cluster.connections.get_open_transports():
            rng.choice(transports).inject_reset()
        case "drain" if target:
            _drain_replica(cluster, target)
        # Two of these at once can look like bad data, or like nondeterministic kernels.
        case "nan" | "corrupt" if target and not (counts["nan"] or counts["corrupt"]):
            target.gradient_fault = kind
            cluster.faulted_members.add(target.member)
        # The code after the loop has only `once_timeout_s`.
        case "hang" if target and STEP_COUNT not in target.quorum_ids_by_step:
            target.hang_process()
            cluster.faulted_members.add(target.member)
        case "kill" | "freeze" if target:
            _kill_rank(cluster, target, kind)
        case "lane group" if target and len(target.start.lane_groups) > 1:
            for rank in cluster.get_live_ranks():
                if rank.start.lane_group == target.start.lane_group:
                    _kill_rank(cluster, rank, kind)
        case _:
            return
    counts[kind] += 1
    if cluster.layout.config.rank_count > 1 and kind in ("kill", "freeze", "hang", "nan", "corrupt"):
        counts[f"fault on host {target.index} of a replica"] += 1


def _kill_rank(cluster, rank, summary):
    rank.fail_process(Failure("died", summary, node_index=rank.index))
    cluster.faulted_members.add(rank.member)


def _restart_controller(cluster):
    rng = cluster.rng
    store = cluster.network.store
    if store and rng.random() < 0.7:  # the worst case: a decision is written, and not all have read it
        previous_count = store.decision_count
        store.changed.wait_for(lambda: store.decision_count > previous_count, 1.0)
        cluster.scheduler.sleep(rng.expovariate(200))
    if cluster.network.store:
        cluster.kill_controller()
        cluster.scheduler.sleep(rng.uniform(0.05, 0.5))
        cluster.restart_controller()


def _restart_agent(cluster, agent):
    now = cluster.scheduler.now
    if now < agent.down_until + TICK_INTERVAL_S:  # killed twice, with no heartbeat between
        cluster.hosts_without_heartbeat.add(agent.host)
    agent.restart_process(now + 0.3)


def _partition_host(cluster, agent):
    network = cluster.network
    network.partitioned_hosts.add(agent.host)
    cluster.faulted_members.update(agent.ranks)
    cluster.scheduler.sleep(cluster.rng.choice([0.3, 1.5, 5.0]))
    network.partitioned_hosts.remove(agent.host)
    network.changed.notify_all()
    cluster.hosts_without_heartbeat.add(agent.host)


def _drain_replica(cluster, rank):
    for undo in (False, True):
        cluster.network.changed.wait_for(lambda: cluster.network.store)
        cluster.handle_request(Drain(rank.member.replica, undo=undo))
        cluster.scheduler.sleep(cluster.rng.uniform(0, 2))
