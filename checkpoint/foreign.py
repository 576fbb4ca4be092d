"""Recognizing checkpoints that other tools wrote, so that training does not silently restart from step 0."""

import re

from everstep.checkpoint.format import CheckpointError
from everstep.checkpoint.storage import Storage

_MAX_SUBDIRECTORIES = 64  # the limit on entries that are searched, because each costs one listing
_DCP_FILE = re.compile(r"\.metadata|.*\.distcp")
# A directory may also hold data in .pt and .bin files, so those count only under the usual names.
_WEIGHTS_FILE = re.compile(
    r".*\.(safetensors|ckpt)|.*(ckpt|checkpoint|model|weights|step|epoch|last|best).*\.(pt|pth|bin)"
)
_INSTRUCTION = (
    "which everstep does not resume from. Load it in the script with {call}, before the loop starts, "
    "and give everstep a directory of its own for checkpoints."
)


def reject_foreign_checkpoint(storage: Storage) -> None:
    """Raise if `storage` is, or contains, a stock DCP directory or a weights file."""
    if storage.is_file():
        raise _create_weights_error(storage.url)
    contents = sorted(storage.list(), key=_get_natural_key, reverse=True)
    for directory in ("", *contents[:_MAX_SUBDIRECTORIES]):
        url = f"{storage.url}/{directory}".rstrip("/")
        names = storage.list(directory) if directory else contents
        for name in names:
            if _DCP_FILE.fullmatch(name):
                call = f'dcp.load({{"model": model.state_dict()}}, checkpoint_id="{url}")'
                raise CheckpointError(f"{url} is a stock DCP directory, {_INSTRUCTION.format(call=call)}")
            if _WEIGHTS_FILE.fullmatch(name):
                raise _create_weights_error(f"{url}/{name}")


def _create_weights_error(url: str) -> CheckpointError:
    loader = "safetensors.torch.load_file" if url.endswith(".safetensors") else "torch.load"
    call = f'model.load_state_dict({loader}("{url}"))'
    return CheckpointError(f"{url} is a weights file, {_INSTRUCTION.format(call=call)}")


def _get_natural_key(name: str) -> tuple[int, str]:
    """Return a sort key under which `step-1000` comes after `step-900`."""
    return len(name), name
