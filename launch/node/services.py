"""Starts a machine's long-lived processes: those of every host, and those of the controller host."""

import socket
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

from everstep.checkpoint.format import Header
from everstep.checkpoint.memory import list_slots
from everstep.configs.derived import count_local_ranks, get_controller_config
from everstep.launch.agent.agent import HostContext
from everstep.launch.agent.gpus import HostGpus
from everstep.launch.agent.shared_state import HostSharedState
from everstep.launch.agent.torchrun import Program
from everstep.launch.controller.checkpoint_writer import run_writer
from everstep.launch.controller.failover import ControllerLease
from everstep.launch.controller.server import run_controller
from everstep.launch.health import nvml, power
from everstep.launch.health.monitor import Monitor
from everstep.launch.inventory import Location, get_emulated_hosts, get_location, read_inventory
from everstep.launch.node.process_supervisor import Supervisor
from everstep.launch.run_state.job_spec import JobSpec
from everstep.launch.run_state.run_dir import RunDir
from everstep.launch.run_state.write_retries import WriteErrors
from everstep.launch.system.network import enable_keepalive
from everstep.launch.system.probes import reserve_probe_port
from everstep.recovery.assignment import Assignment, Member
from everstep.recovery.controller.checkpoint_scheduler import CheckpointPolicy
from everstep.recovery.controller.coordinator import Coordinator
from everstep.recovery.protocol import Health
from everstep.recovery.store_address import StoreAddress
from everstep.recovery.store_server import LOOPBACK


@contextmanager
def run_host_services(
    job_spec: JobSpec, run_dir: RunDir, name: str, address: str, store_address: StoreAddress
) -> Iterator[tuple[Supervisor, list[HostContext]]]:
    """Run an agent and a monitor for this host or, with no `address` setting, for each emulated host."""
    settings = job_spec.settings
    config = get_controller_config(settings)
    placement_spec = config.placement_spec
    inventory = read_inventory(settings.inventory)
    discovery = nvml.discover_gpus()
    ranks_per_host = config.rank_count // placement_spec.host_count
    rank_address = address if placement_spec.host_count > 1 else LOOPBACK
    program = Program(
        Path(job_spec.script),
        job_spec.arguments,
        ranks_per_host,
        placement_spec.host_count,
        rank_address,
        run_dir,
    )
    gpus = HostGpus.discover(ranks_per_host, count_local_ranks(settings))
    template = create_assignment_template(job_spec, run_dir, address)
    has_racks = settings.platform.hosts_per_rack > 1
    locations = {name: Location(discovery.rack)} if settings.address else get_emulated_hosts(settings)
    is_monitored = settings.health.enabled and bool(
        discovery.gpus or has_racks or discovery.get_missing_gpu_error(settings.platform.gpus_per_host)
    )
    hosts = []

    def restore_limits() -> None:
        if discovery.gpus:
            power.restore_limits(Path(settings.power.state_dir))

    with ExitStack() as stack:
        restore_limits()  # a killed job may have left its power limits in place
        stack.callback(restore_limits)
        supervisor = stack.enter_context(closing(Supervisor(run_dir.logs, store_address)))
        for host_index, (host_name, location) in enumerate(locations.items()):
            inventory_location = get_location(inventory, host_name)
            rack = (inventory_location.rack or location.rack) if has_racks else ""
            boot = stack.enter_context(run_dir.claim_host(host_name))
            probe_address = (
                stack.enter_context(reserve_probe_port(address)).getsockname()
                if settings.address or len(locations) > 1
                else None
            )
            gpu_groups = range(
                host_index * placement_spec.host_capacity, (host_index + 1) * placement_spec.host_capacity
            )
            host_state = HostSharedState(gpu_groups, ranks_per_host, boot)
            host = HostContext(
                host_name,
                host_state,
                program,
                template,
                probe_address,
                gpus,
                Location(rack, inventory_location.building),
                config,
                store_address,
            )
            suffix = f" {host_name}" if host_index or settings.address else ""
            if is_monitored or settings.power.budget_w:
                host_state.host_status.set_health(Health())
                monitor = Monitor(host, discovery, settings)
                supervisor.start(
                    f"monitor{suffix}",
                    monitor.run,
                    should_restart_on_error=True,
                    on_parent_exit=monitor.release_limits,
                )
            # The launcher may be killed while there is no monitor.
            supervisor.start_agent(f"agent{suffix}", host, on_parent_exit=restore_limits)
            hosts.append(host)
        yield supervisor, hosts


@contextmanager
def run_controller_services(
    job_spec: JobSpec,
    run_dir: RunDir,
    lease: ControllerLease,
    listener: socket.socket,
    write_errors: WriteErrors,
    store_address: StoreAddress,
) -> Iterator[Supervisor]:
    """Run the controller and the checkpoint writer.

    This process keeps `listener` open, so a client that connects while the controller restarts only waits.
    """
    settings = job_spec.settings
    coordinator = _create_coordinator(job_spec)
    enable_keepalive(listener, coordinator.membership.config.hang_timeout_s)
    with listener, closing(Supervisor(run_dir.logs, store_address)) as supervisor:
        supervisor.start(
            "controller", partial(run_controller, listener, coordinator, run_dir, lease, write_errors)
        )
        if settings.checkpoint.enabled:
            url = job_spec.resume_plan.sources.url
            template = create_assignment_template(job_spec, run_dir)
            write = partial(run_writer, url, settings.checkpoint, template, run_dir, lease, store_address)
            supervisor.start("writer", write, should_restart_on_error=True)
        yield supervisor


def create_assignment_template(
    job_spec: JobSpec, run_dir: RunDir, host_address: str = LOOPBACK
) -> Assignment:
    """Return an assignment whose per-replica fields are placeholders for those of a `StartRequest`."""
    settings = job_spec.settings
    checkpoint = settings.checkpoint
    return Assignment(
        member=Member(0, 0),
        is_rejoining=False,
        lane_groups=(),
        timeout_s=settings.timeout_s,
        once_timeout_s=settings.once_timeout_s,
        faults=settings.chaos.faults,
        sources=job_spec.resume_plan.sources,
        saves_checkpoints=checkpoint.enabled,
        every_steps=tuple(
            filter(None, (checkpoint.every_steps, checkpoint.memory_every_steps, checkpoint.keep_every_steps))
        ),
        run_metadata=job_spec.run_metadata,
        finished_step=job_spec.resume_plan.finished_step,
        secret_file=str(run_dir.secret),
        audits=settings.audit,
        reduce_in_bf16=settings.wire_dtype == "bfloat16",
        deterministic=settings.deterministic,
        process_group=settings.process_group,
        host_address=host_address,
        skip_steps=settings.skip_steps,
    )


def _create_coordinator(job_spec: JobSpec) -> Coordinator:
    settings = job_spec.settings
    resume_plan = job_spec.resume_plan
    checkpoint = settings.checkpoint
    sources = resume_plan.sources
    policy = CheckpointPolicy(
        Header(0, settings.ranks_per_replica, sources.branch, resume_plan.resumed_from, settings.lanes),
        tuple(tuple(map(str, list_slots(Path(directory)))) for directory in sources.memory),
        checkpoint.every_steps,
        checkpoint.memory_every_steps,
        settings.once_timeout_s,
        checkpoint.keep_every_steps,
        sources,
    )
    return Coordinator.create(get_controller_config(settings), policy if checkpoint.enabled else None)
