"""The entry point of the `everstep` command: parses the arguments, calls a handler and sets the exit code."""

import os
import sys
from collections.abc import Sequence

from everstep.checkpoint.format import CheckpointError
from everstep.launch.commands.options import create_parser
from everstep.launch.output.terminal import Terminal
from everstep.recovery.errors import EXIT_FAILED, EXIT_USAGE, CommandFailed, InputError


def _execute(arguments: Sequence[str]) -> int:
    """Run the command that `arguments` names, and return its exit code."""
    separator_index = arguments.index("--") if "--" in arguments else len(arguments)
    parser = create_parser()
    options, unparsed = parser.parse_known_args(arguments[:separator_index])
    if options.command in ("run", "submit") and not any(argument.startswith("-") for argument in unparsed):
        options.overrides = [*options.overrides, *unparsed]  # argparse leaves those after --config unparsed
        options.script_args = arguments[separator_index + 1 :]
    elif unparsed:
        parser.error(
            f"unrecognized arguments: {' '.join(unparsed)}. "
            "Settings are written name=value, and a script's own arguments go after `--`."
        )
    exit_code: int = options.handler(options, Terminal())
    return exit_code


def main() -> None:
    try:
        exit_code = _execute(sys.argv[1:])
        print(end="", flush=True)
    except (InputError, CheckpointError, CommandFailed, OSError) as error:
        print(f"everstep: {error}", file=sys.stderr)
        exit_code = EXIT_FAILED if isinstance(error, CommandFailed | OSError) else EXIT_USAGE
    except KeyboardInterrupt:
        print("everstep: interrupted by SIGINT", file=sys.stderr)
        exit_code = EXIT_FAILED
    # All resources are closed by now, so skip interpreter shutdown. Finalizing PyTorch would add a second,
    # and Triton would report the objects that `preload_modules` froze as leaks.
    os._exit(exit_code)
