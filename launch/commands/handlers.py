"""One handler for each command. A handler takes the parsed options and returns the exit code.

`options.py` registers them with `set_defaults(handler=...)`. Each handler imports its command when it is
called, so that `--help` and `status` do not pay for importing PyTorch or Hydra.
"""

import signal
import sys
import time
from argparse import Namespace
from pathlib import Path

from rich.console import Console

from everstep.checkpoint.format import CheckpointError
from everstep.recovery.errors import EXIT_FAILED, EXIT_STOPPED, EXIT_USAGE, InputError
from everstep.recovery.protocol import Drain


def handle_run(options: Namespace, console: Console) -> int:
    try:
        # Until the launcher installs its own handlers, a scheduler's stop signal acts like Ctrl-C.
        for signal_number in (signal.SIGTERM, signal.SIGUSR1):
            signal.signal(signal_number, signal.default_int_handler)
        from everstep.configs.loader import load_settings
        from everstep.launch.inventory import print_placement
        from everstep.launch.launcher import launch_job

        settings = load_settings(options.overrides, options.config, options.script_args)
        if settings.dry_run:
            print_placement(settings, console)
            return 0
        summary = launch_job(settings, console)
    except KeyboardInterrupt:
        console.out("stopped before training began")
        return EXIT_STOPPED
    if summary.exit_code == EXIT_STOPPED:
        reason = f": {summary.message}" if summary.message else ""
        console.out(f"stopped{reason}. The same command resumes the run.")
    elif summary.exit_code:
        print(f"everstep: {summary.message.rstrip()}", file=sys.stderr)
    else:
        duration = "in an earlier launch" if summary.message else f"in {summary.wall_s:.1f} s"
        console.out(f"finished {summary.steps} steps {duration}, digest {summary.digest}")
    return summary.exit_code or 0


def handle_submit(options: Namespace, console: Console) -> int:
    from everstep.configs.loader import load_settings
    from everstep.launch.commands.submit import submit_job

    settings = load_settings(options.overrides, options.config, options.script_args)
    return submit_job(options.scheduler, settings)


def handle_demo(options: Namespace, console: Console) -> int:
    from everstep.launch.commands.demo import run_demo, run_rack_demo

    directory = options.directory or Path("runs") / time.strftime("demo-%Y-%m-%d_%H-%M-%S")
    if options.cluster:
        return run_rack_demo(directory, console)
    return run_demo(directory, console)


def handle_status(options: Namespace, console: Console) -> int:
    from everstep.launch.commands.status import show_status

    return show_status(options.run_dir, console, as_json=options.json, watch=options.watch)


def handle_chaos(options: Namespace, console: Console) -> int:
    from everstep.launch.commands.chaos import inject_faults

    return inject_faults(options, console)


def handle_drain(options: Namespace, console: Console) -> int:
    from everstep.launch.commands.control import request_drain

    request = Drain(options.replica, options.host, options.undo)
    return request_drain(options.run_dir, request, options.timeout, console)


def handle_stop(options: Namespace, console: Console) -> int:
    from everstep.launch.commands.control import request_stop

    return request_stop(options.run_dir, options.timeout, console)


def handle_report(options: Namespace, console: Console) -> int:
    from everstep.launch.commands.metrics import write_report

    return write_report(options.run_dir, options.output, console)


def handle_metrics(options: Namespace, console: Console) -> int:
    from everstep.launch.commands.metrics import export_metrics

    return export_metrics(options.run_dir, options.port, options.listen, options.tensorboard, console)


def handle_plan(options: Namespace, console: Console) -> int:
    from everstep.launch.commands.plan import show_plan

    return show_plan(options.overrides, console)


def handle_checkpoint_save(options: Namespace, console: Console) -> int:
    from everstep.launch.commands.control import request_save

    return request_save(options.run_dir, options.timeout, console)


def handle_checkpoint_list(options: Namespace, console: Console) -> int:
    from everstep.launch.commands.checkpoints import show_checkpoints

    return show_checkpoints(options.location, options.json, console)


def handle_checkpoint_verify(options: Namespace, console: Console) -> int:
    from everstep.launch.commands.checkpoints import verify_checkpoints

    return verify_checkpoints(options.location, options.step, console)


def handle_checkpoint_export(options: Namespace, console: Console) -> int:
    from everstep.launch.commands.checkpoints import run_export

    return run_export(options.location, options.step, options.output, console)


def handle_checkpoint_free(options: Namespace, console: Console) -> int:
    from everstep.launch.commands.checkpoints import free_memory

    return free_memory(options.run_dir, console)


def handle_agent(options: Namespace, console: Console) -> int:
    if options.termination_log:
        return _run_pod_agent(options, console)
    return _run_agent(options, console)


def _run_agent(options: Namespace, console: Console) -> int:
    from everstep.configs.loader import load_settings
    from everstep.launch.commands.agent import AgentCommand

    command = AgentCommand(options.run_dir, options.address, options.name, options.timeout, console)
    if options.config:
        return command.join_or_launch(load_settings([], options.config), options.launch)
    return command.join()


def _run_pod_agent(options: Namespace, console: Console) -> int:
    """Run the agent in a pod, which Kubernetes must not restart after `EXIT_FAILED` or `EXIT_USAGE`."""
    from everstep.launch.run_state.job_spec import read_run_result
    from everstep.launch.run_state.run_dir import RunDir
    from everstep.launch.schedulers.kubernetes import record_job_failure

    run_dir = RunDir(options.run_dir.expanduser().absolute())  # the agent changes the current directory
    termination_log = options.termination_log.absolute()
    try:
        exit_code = _run_agent(options, console)
    except (InputError, CheckpointError) as error:
        print(f"everstep: {error}", file=sys.stderr)
        return record_job_failure(termination_log, EXIT_USAGE, str(error))
    if exit_code not in (EXIT_FAILED, EXIT_USAGE):
        return exit_code
    result = read_run_result(run_dir)
    return record_job_failure(termination_log, exit_code, result.message if result else "see the pod's log")
