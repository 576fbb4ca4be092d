"""`torchrun ... -m everstep.launch.guest RUN_DIR`: one more replica for a running job, with no agent.

Its first rank sends heartbeats as a host of its own. A rank that fails exits, and torchrun kills the rest.
"""

import argparse
import os
import sys
from pathlib import Path

from everstep.launch.controller.failover import read_controller_lease
from everstep.launch.run_state.job_spec import read_job_spec
from everstep.launch.run_state.run_dir import RunDir
from everstep.launch.system.environment import set_environment
from everstep.launch.system.network import get_local_address, get_source_address
from everstep.recovery.errors import EXIT_USAGE, InputError


def main() -> None:
    parser = argparse.ArgumentParser(prog="torchrun ... -m everstep.launch.guest", description=__doc__)
    parser.add_argument("run_dir", type=Path)
    parser.add_argument(
        "--address", help="an IPv4 address, subnet or interface (default: the one that routes to the job)"
    )
    options = parser.parse_args()
    run_dir = RunDir(options.run_dir.expanduser().absolute())
    published_job = read_job_spec(run_dir) if run_dir.is_in_use() else None
    lease = read_controller_lease(run_dir) if published_job else None
    if not published_job or not lease:
        raise InputError(f"no job with an address= is running in {run_dir.root}")
    job_spec = published_job[0]
    rank_count = job_spec.settings.ranks_per_replica
    world_size = os.environ.get("WORLD_SIZE")
    if world_size != str(rank_count):
        raise InputError(
            f"torchrun must start {rank_count} rank(s), as each replica has, but WORLD_SIZE is {world_size}"
        )
    os.chdir(job_spec.working_directory)
    address = get_local_address(options.address) if options.address else get_source_address(lease.address)
    set_environment(job_spec.settings.threads, address)
    # These import PyTorch, which must wait until the environment is set.
    from everstep.launch.agent.external_worker import ExternalRank
    from everstep.launch.health.fabric import require_rdma

    if os.environ["LOCAL_RANK"] == "0":
        require_rdma(job_spec.settings, print)
    ExternalRank(job_spec, run_dir, lease).run()


if __name__ == "__main__":
    try:
        main()
    except InputError as error:
        print(f"everstep: {error}", file=sys.stderr)
        sys.exit(EXIT_USAGE)
