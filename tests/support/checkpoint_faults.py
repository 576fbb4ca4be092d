"""Fault injection for checkpoint directories, shared by the tests and the soak."""

from saving import DAMAGES


def list_checkpoint_files(directory):
    return sorted(path for path in directory.rglob("*") if path.is_file() and path.name != ".lock")


def damage_random_file(directory, generator):
    """Damage one file in `directory`, drawn with the `random.Random` `generator`. Returns the path and kind.

    Call it while no job runs. With two or more published checkpoints, the next launch must still resume.
    """
    path, kind = generator.choice(list_checkpoint_files(directory)), generator.choice(sorted(DAMAGES))
    DAMAGES[kind](path)
    return path, kind


def fail_writes(launcher, error):
    """Make the writer of the following launches raise `error` in each write of a chunk.

    `launcher.constants = {}` ends the fault.
    """
    launcher.constants = {"everstep.checkpoint.writer._encode_chunks": _ErrorRaiser(error)}


class _ErrorRaiser:
    """A class, because the launcher's process receives it through pickle."""

    def __init__(self, error):
        self._error = error

    def __call__(self, *_):
        raise self._error
