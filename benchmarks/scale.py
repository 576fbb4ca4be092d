"""Other shapes of job, large inputs and long runs."""

import argparse
import resource
import shutil
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

import steps
import systems
from commit_log import CommitLog, follow_commits
from report import Target, format_duration_and_target, print_table, print_targets
from systems import BENCHMARK_DIRECTORY, COMMAND, time_command
from workload import REPLICA_COUNTS, SHAPES

from everstep.goodput.events import read_events

RESPONSE_TARGET_S = 0.5
START_RATIO = 1.2
CORPUS_BYTES = 3 * 10**9
TOKENIZED_BYTES = 10**8
BASELINE_STEP_COUNT = 5000
TOKENIZER = BENCHMARK_DIRECTORY.parent / "build" / "distilgpt2" / "tokenizer.json"
_TRIES = 3
_TIMED_STEPS = 3000


def time_first_step(system: systems.System, workload: str) -> float:
    """Until step 2 is applied, which is the first that the workload logs."""
    with tempfile.TemporaryDirectory() as directory:
        started, commit_log = time.monotonic(), CommitLog(system, Path(directory), workload)
        with system.run(workload, Path(directory)):
            commit_log.wait_until(lambda: 2 in commit_log.process_counts)
    return next(commit.time for commit in commit_log.steps if commit.step == 2) - started


def measure_start() -> None:
    targets = []
    for shape in ("1 replica", "2 replicas", "16 replicas", "10,000 tensors"):
        tries = [
            [time_first_step(system, shape) for system in (systems.EVERSTEP, systems.DDP)]
            for _ in range(_TRIES)
        ]
        name = f"Time to the first step versus torchrun and DDP: {shape}"
        targets.append(Target(name, *map(median, zip(*tries, strict=True)), START_RATIO))
    print_targets("The first step", targets)


def measure_replicas() -> None:
    compare_shapes("Replica counts", [f"{count} replicas" for count in REPLICA_COUNTS])


def measure_shapes() -> None:
    compare_shapes("Other shapes", list(SHAPES))


def compare_shapes(title: str, shapes: list[str]) -> None:
    targets = []
    for shape in shapes:
        result = steps.compare(shape, systems.DDP, seconds=6)
        targets.append(
            Target(f"A step versus DDP: {shape}", result.step_s, result.peer_s, steps.TARGET_RATIO)
        )
    print_targets(title, targets)


def measure_commands() -> None:
    def time_command_row(*arguments: object) -> list[str]:
        name = " ".join("RUN_DIR" if isinstance(argument, Path) else str(argument) for argument in arguments)
        return [
            f"`everstep {name}`",
            *format_duration_and_target(
                median(time_command(*arguments) for _ in range(_TRIES)), RESPONSE_TARGET_S
            ),
        ]

    rows = [time_command_row(*arguments, "--help") for arguments in ([], ["run"], ["plan"])]
    with follow_commits(systems.create_everstep_system(""), "16 idle replicas") as commit_log:
        run_dir = commit_log.directory / "run"
        rows += [time_command_row("status", run_dir), time_command_row("chaos", run_dir, "kill")]
    print_table("Commands", ["Command", "Result", "Target"], rows)


def time_built_in_trainer(run_dir: Path, *settings: object) -> float:
    """Of the built-in trainer. A second launch goes one step further."""
    done = sum(event["kind"] == "step" for event in read_events(run_dir / "events.jsonl"))
    started = time.time()
    time_command("run", "model=tiny", f"run_dir={run_dir}", f"train.steps={done + 1}", *settings)
    return [e["time"] for e in read_events(run_dir / "events.jsonl") if e["kind"] == "step"][-1] - started


def measure_corpus() -> None:
    from pydoc_data.topics import topics

    from tokenizers import Tokenizer

    text = "\n\n".join(topics.values()).encode()
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        large, small = directory / "large.txt", directory / "small.txt"
        for path, size in ((large, CORPUS_BYTES), (small, TOKENIZED_BYTES)):
            with path.open("wb") as file:
                file.writelines([text] * (size // len(text)))
        baseline_s = time_built_in_trainer(directory / "usual")
        bytes_s, resume_s = (
            time_built_in_trainer(directory / "bytes", f"data.path={large}") for _ in range(2)
        )
        settings = (f"data.path={small}", f"data.tokenizer={TOKENIZER}")
        first_s, again_s = (time_built_in_trainer(directory / "tokens", *settings) for _ in range(2))
        peak_mb = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e6
        started = time.perf_counter()
        subprocess.run(["iconv", "-f", "UTF-8", "-t", "UTF-8", large], stdout=subprocess.DEVNULL, check=True)
        checking_s = time.perf_counter() - started
        tokenizer, started = Tokenizer.from_file(str(TOKENIZER)), time.perf_counter()
        for _ in range(TOKENIZED_BYTES // len(text)):
            tokenizer.encode_batch_fast(list(topics.values()))
        encoding_s = time.perf_counter() - started
        targets = [
            Target(
                "3 GB of text: what it adds to a launch versus `iconv`",
                bytes_s - baseline_s,
                checking_s,
                None,
            ),
            Target("The same run's resume versus a launch with no corpus", resume_s, baseline_s, None),
            Target(
                "100 MB with GPT-2's tokenizer versus the tokenizer alone",
                first_s - baseline_s,
                encoding_s,
                None,
            ),
            Target("That run's resume versus a launch with no corpus", again_s, baseline_s, None),
            Target(
                "The largest process of these runs versus the 3 GB", peak_mb, CORPUS_BYTES / 1e6, None, "MB"
            ),
        ]
    print_targets("A large corpus", targets)


def measure_samples() -> None:
    def step_s(system: str, size: int) -> float:
        return float(
            subprocess.check_output([COMMAND[0], BENCHMARK_DIRECTORY / "sampling.py", system, str(size)])
        )

    billion_s = step_s("everstep", 10**9)
    targets = [
        Target(
            "A step on a billion samples versus one on 10,000", billion_s, step_s("everstep", 10**4), None
        ),
        Target("The same versus a `DataLoader` on a million", billion_s, step_s("plain", 10**6), None),
    ]
    print_targets("A large dataset", targets)


def measure_length() -> None:
    with follow_commits(systems.create_everstep_system(""), "no work") as commit_log:
        run_dir, measurements = commit_log.directory / "run", []
        for total in (BASELINE_STEP_COUNT, 10 * BASELINE_STEP_COUNT):
            while len(commit_log.steps) < total:
                commit_log.wait_for_steps(1000)
            step_s = (commit_log.steps[-1].time - commit_log.steps[-1 - _TIMED_STEPS].time) / _TIMED_STEPS
            measurements.append(
                (step_s, systems.measure_job_resources(run_dir)[0], time_command("status", run_dir))
            )
            shutil.copytree(
                run_dir, killed := commit_log.directory / str(total), ignore=shutil.ignore_patterns(".*")
            )
            measurements[-1] += (time_command("status", killed),)
    names = ("A step", "Memory of all processes", "`status` of the live job", "`status` after a SIGKILL")
    targets = [
        Target(
            f"{name}: after {10 * BASELINE_STEP_COUNT:,} steps versus {BASELINE_STEP_COUNT:,}",
            long,
            baseline,
            None,
            unit,
        )
        for name, unit, baseline, long in zip(names, ("s", "MB", "s", "s"), *measurements, strict=True)
    ]
    print_targets("A long run", targets)


if __name__ == "__main__":
    # The corpus goes first, because the peak memory that it reads is of all processes so far.
    parts = {
        part.__name__.removeprefix("measure_"): part
        for part in (
            measure_corpus,
            measure_start,
            measure_replicas,
            measure_shapes,
            measure_commands,
            measure_samples,
            measure_length,
        )
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)} (default: all)")
    for part in parser.parse_args().parts or parts:
        parts[part]()
