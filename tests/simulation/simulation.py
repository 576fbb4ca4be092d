"""Runs the real controller and replica protocols through seeded schedules of faults, in simulated time.

`python tests/simulation/simulation.py 4000` runs that many schedules. `simulate_schedule(seed)` repeats one.
"""

import random
import sys
from collections import Counter
from multiprocessing import Pool

from cluster_layout import GRID, MULTI_HOST, SINGLE_ROW
from fault_schedule import FAULT_KINDS, schedule_faults
from simulated_cluster import Cluster

_TOPOLOGIES = (SINGLE_ROW, GRID, SINGLE_ROW, MULTI_HOST, GRID)


def simulate_schedule(seed, topology=None, fault_kinds=FAULT_KINDS):
    """Return the number of each fault, ejection and event. Raise `AssertionError` if the run is incorrect."""
    topology = topology or _TOPOLOGIES[seed % len(_TOPOLOGIES)]
    cluster = Cluster(random.Random(seed), topology)
    schedule_faults(cluster, fault_kinds)
    try:
        return cluster.run_job()
    except Exception as error:
        raise AssertionError(
            f"seed {seed} ({topology}), at {cluster.scheduler.now:.3f} s: {error!r}"
        ) from error


def main():
    schedule_count = int(sys.argv[1])
    with Pool() as pool:
        results = pool.imap_unordered(simulate_schedule, range(schedule_count), chunksize=50)
        counts_by_outcome = sum(results, Counter())
    print(f"{schedule_count} schedules passed.")
    for outcome, total in sorted(counts_by_outcome.items()):
        print(f"{total:8} {outcome}")


if __name__ == "__main__":
    main()
