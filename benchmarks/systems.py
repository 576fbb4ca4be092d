"""How each system is launched."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil
from workload import REPLICAS, WORKLOADS

from everstep.goodput.events import EventFollower
from everstep.launch.system.processes import get_descendants, kill_and_wait

BENCHMARK_DIRECTORY = Path(__file__).parent
COMMAND = [sys.executable, "-m", "everstep.launch"]
# everstep sets the like for itself, and it speeds the peers up too.
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "=lo",
    "THP_MEM_ALLOC_ENABLE": "1",
    "TORCH_FR_BUFFER_SIZE": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 40),
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
}

README_TIMING = {"join_timeout_ms": 10_000, "quorum_tick_ms": 100}

Commands = Iterator[list[list[str]]]


@dataclass(frozen=True)
class System:
    name: str
    commands: Callable[[str, Path], Commands]
    spare_count: int = 0
    is_peer: bool = True

    @contextmanager
    def run(self, workload: str, directory: Path) -> Iterator[None]:
        with (
            contextmanager(self.commands)(workload, directory) as commands,
            (directory / "out.log").open("ab") as log,
        ):
            environment = os.environ | (ENVIRONMENT if self.is_peer else {}) | {"TMPDIR": str(directory)}
            started = [
                subprocess.Popen(command, stdout=log, stderr=log, env=environment) for command in commands
            ]
            try:
                yield
            finally:
                for process in started:
                    process.send_signal(signal.SIGSTOP)  # so that it restarts nothing meanwhile
                    kill_and_wait(get_descendants(psutil.Process(process.pid)))
                    process.kill()
                    process.wait()


def time_command(*arguments: object) -> float:
    """How long an `everstep` command takes."""
    started = time.perf_counter()
    subprocess.run([*COMMAND, *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


def measure_job_resources(run_dir: Path) -> tuple[float, int]:
    """The anonymous megabytes and the descriptors of all of its processes."""
    launcher = psutil.Process(next(EventFollower(run_dir / "events.jsonl").read())["pid"])
    processes = [launcher, *launcher.children(recursive=True)]
    # Not the unique set size, which grows as forked processes touch the pages that they inherited.
    memory = sum(info.rss - info.shared for info in map(psutil.Process.memory_info, processes))
    return memory / 1e6, sum(process.num_fds() for process in processes)


def torchrun(
    ranks: int, script: str, *arguments: object, restarts: int = 100, address: str = "127.0.0.1"
) -> list[str]:
    options = [
        "--standalone",
        f"--local-addr={address}",
        f"--max-restarts={restarts}",
        "--monitor-interval=0.05",
    ]
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *options]
    return [*launcher, str(BENCHMARK_DIRECTORY / script), *map(str, arguments)]


def everstep(script: str, directory: Path, settings: list[str], arguments: list[object]) -> Commands:
    # The job is ended with SIGKILL, which leaves its shared memory behind.
    with tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
        (directory / "memory").symlink_to(memory)
        common = [
            f"script={BENCHMARK_DIRECTORY / script}",
            f"run_dir={directory / 'run'}",
            f"checkpoint.memory_dir={memory}",
        ]
        run = [*COMMAND, "run", *common, f"replicas={REPLICAS}", *settings]
        yield [[*run, "--", *map(str, arguments)]]


def _everstep(workload: str, directory: Path, settings: list[str]) -> Commands:
    layout = [f"replicas={WORKLOADS[workload].replicas}", f"ranks_per_replica={WORKLOADS[workload].ranks}"]
    return everstep("train_everstep.py", directory, [*layout, *settings], [workload, directory])


def _hsdp(workload: str, directory: Path, mode: str) -> Commands:
    yield [torchrun(WORKLOADS[workload].processes, "train_hsdp.py", workload, directory, mode, restarts=0)]


def _ddp(workload: str, directory: Path, save_every: int) -> Commands:
    yield [torchrun(WORKLOADS[workload].replicas, "train_ddp.py", workload, directory, save_every)]


def _torchft(workload: str, directory: Path, mode: str) -> Commands:
    os.environ["RUST_LOG"] = "error"  # the lighthouse reads it on import, and runs in this process
    from torchft.coordination import LighthouseServer

    timing = README_TIMING
    if mode != "readme":
        join_ms = int(1000 * WORKLOADS[workload].peer_timeout_s)
        timing = {
            "join_timeout_ms": join_ms,
            "quorum_tick_ms": 10,
            "heartbeat_timeout_ms": WORKLOADS[workload].peer_heartbeat_timeout_ms,
        }
    replica_count = WORKLOADS[workload].replicas
    lighthouse = LighthouseServer(
        bind="127.0.0.1:0", min_replicas=replica_count if mode == "spare" else 1, **timing
    )
    os.environ["TORCHFT_LIGHTHOUSE"] = f"http://127.0.0.1:{lighthouse.address().rpartition(':')[2]}"
    replicas = range(replica_count + (mode == "spare"))
    try:
        yield [torchrun(1, "train_torchft.py", workload, directory, replica, mode) for replica in replicas]
    finally:
        lighthouse.shutdown()


DDP = System("DDP", partial(_ddp, save_every=0))
DDP_RESTARTS = System("DDP, torchrun restarts, dcp.save every 8 steps", partial(_ddp, save_every=8))
TORCHFT_README = System("torchft, README settings", partial(_torchft, mode="readme"))
TORCHFT_TUNED = System("torchft, tuned", partial(_torchft, mode="tuned"))
TORCHFT_SPARE = System("torchft, tuned, one spare", partial(_torchft, mode="spare"), 1)
HSDP = System("HSDP", partial(_hsdp, mode="sharded"))
HSDP_DEFERRED = System("HSDP, deferred sync", partial(_hsdp, mode="deferred"))


def create_everstep_system(name: str, *settings: str, spare_count: int = 0) -> System:
    return System(name, partial(_everstep, settings=list(settings)), spare_count, is_peer=False)


EVERSTEP = create_everstep_system("everstep")
EVERSTEP_SPARE = create_everstep_system("everstep, one spare", "spare_replicas=1", spare_count=1)
