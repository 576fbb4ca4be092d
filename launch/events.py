"""The public API for reading a run's events from another program."""

from collections.abc import Iterator
from os import PathLike

from everstep.goodput.events import Event, EventFollower
from everstep.launch.run_state.run_dir import RunDir

__all__ = ["follow"]

POLL_S = 0.2


def follow(folder: str | PathLike[str]) -> Iterator[Event]:
    """Yield a run's events from the first one on, and wait for new ones while a job is running.

    The iterator ends once no job is running in the run directory and all events have been yielded. For a
    run that has ended, it yields the events of all launches and does not wait.

    Args:
        folder: The run directory, as in the `run_dir` setting.

    Yields:
        Each line of `events.jsonl` as a dict. All events have the keys `kind` and `time`.

    Raises:
        InputError: If `folder` is not a run directory. It is raised when iteration starts.
    """
    run_dir = RunDir.open_existing(folder)
    follower = EventFollower(run_dir.events)
    for _ in run_dir.poll_while_in_use(POLL_S):
        yield from follower.read()
