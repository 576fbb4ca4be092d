"""Exit codes, and the errors that end a run or a command because a retry would fail again."""

EXIT_FINISHED = 0
EXIT_FAILED = 1
EXIT_USAGE = 2  # invalid input or an incorrect training loop
EXIT_HOST_FAILED = 69  # from `everstep agent --config`: this host failed, and the job continues
EXIT_STOPPED = 75  # the run can be resumed


class InputError(ValueError):
    """A setting, argument or file is invalid. The message is shown without a traceback."""


class HostError(InputError):
    """This host is misconfigured. The job's other hosts may be unaffected."""


class LoopError(RuntimeError):
    """The training loop would produce a different model after a recovery."""


class CommandFailed(RuntimeError):
    """A command failed although its input was valid."""


class Stopped(SystemExit):
    """Raised after a stop request, to exit the script without running the code after the loop."""


class StallError(TimeoutError):
    """A wait for other replicas timed out. The replica that raises this is not at fault."""
