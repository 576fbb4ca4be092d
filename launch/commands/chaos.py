"""`everstep chaos`: injects faults into a running job."""

import random
import time
from argparse import Namespace
from collections.abc import Iterator
from itertools import count
from typing import get_args

from rich.console import Console

from everstep.goodput.events import EventFollower
from everstep.launch.controller.journal import read_journal
from everstep.launch.output.event_messages import describe_incident
from everstep.launch.run_state import requests
from everstep.launch.run_state.run_dir import RunDir
from everstep.recovery.assignment import Fault, Kind
from everstep.recovery.controller.actions import Reply
from everstep.recovery.errors import CommandFailed, InputError
from everstep.recovery.protocol import Chaos


def inject_faults(options: Namespace, console: Console) -> int:
    run_dir = requests.require_running_job(options.run_dir)
    seed = random.randrange(1 << 32) if options.seed is None else options.seed
    if options.every:
        console.out(f"seed {seed}")
    for delay_s, request in _generate_requests(options, random.Random(seed)):
        if options.dry_run:
            reply = _simulate_request(run_dir, request)
        elif _sleep_while_running(run_dir, delay_s):
            follower = EventFollower(run_dir.events, from_end=True)
            reply = requests.send_request(run_dir, request)
        else:
            console.out("The job has ended.")
            break
        description = f"{request.fault.kind} on {', '.join(reply.targets)}"
        if reply.error and not options.every:
            raise InputError(reply.error)
        if reply.error:
            console.out(f"no {request.fault.kind} this time: {reply.error}")
        elif options.dry_run:
            suffix = f" after {delay_s:.1f} s" if delay_s else ""
            console.out(f"would cause {description}{suffix}")
        elif options.every:
            console.out(f"causing {description}")
        else:
            _wait_for_injection(run_dir, follower, reply, options.timeout, console)
    if options.dry_run and options.every and options.count is None:
        console.out("Without --dry-run it would go on until Ctrl-C.")
    return 0


def _generate_requests(options: Namespace, rng: random.Random) -> Iterator[tuple[float, Chaos]]:
    """Yield each request with the delay before it. The delays of `--every` are exponentially distributed."""
    if options.count is not None and not options.every:
        raise InputError("--count needs --every")
    limit = options.count if options.every else 1
    if limit is None and options.dry_run:
        limit = 10
    kinds: list[Kind] = []
    for kind in options.kinds:
        kinds += get_args(Kind) if kind == "random" else [kind]
    indices = count() if limit is None else range(limit)
    for index in indices:
        kind = rng.choice(kinds)
        fault = Fault(
            0, options.replica, options.phase, options.rank or 0, kind, options.seconds, options.delay
        )
        request = Chaos(
            fault, options.rank is None, options.all, options.host, rng.getrandbits(32), options.force
        )
        delay_s = rng.expovariate(1 / options.every) if index else 0.0
        yield delay_s, request


def _simulate_request(run_dir: RunDir, request: Chaos) -> Reply:
    """Return the controller's reply to `request`, computed on a copy of its state."""
    if not (entry := read_journal(run_dir)):
        raise InputError("the job is still starting")
    return next(action for action in entry.coordinator.handle(request) if isinstance(action, Reply))


def _sleep_while_running(run_dir: RunDir, seconds: float) -> bool:
    """Sleep for `seconds` and return True, or return False as soon as the job ends."""
    deadline = time.monotonic() + seconds
    polls = run_dir.poll_while_in_use(requests.POLL_S)
    return next(is_running for is_running in polls if not is_running or time.monotonic() >= deadline)


def _wait_for_injection(
    run_dir: RunDir, follower: EventFollower, reply: Reply, timeout_s: float, console: Console
) -> None:
    pending_ids = set(reply.fault_ids)
    for _ in requests.poll_while_running(run_dir, timeout_s):
        for event in follower.read():
            if event["kind"] == "injected" and event["id"] in pending_ids:
                pending_ids.remove(event["id"])
                console.out(describe_incident(event))
        if not pending_ids:
            return
    raise CommandFailed("the job ended before the fault had fired")
