"""The layout of the state tree, the nested dict that `TrainingState.get_tree` returns and a snapshot stores.

The top-level keys are part of the checkpoint format and of every digest, so they must not be renamed:

    "parameters"        Each parameter, by name.
    "optimizer state"   For each optimizer, the per-parameter part of its `state_dict()`.
    "optimizers"        For each optimizer, the remainder of its `state_dict()`.
    "optimized"         For each optimizer, the names of its parameters.
    "buffers"           Each buffer, persistent or not, by "<module name>.<buffer name>".
    "modes"             One byte for each module: its `training` flag.
    "trainable"         One byte for each parameter: its `requires_grad` flag.
    "state"             The `state_dict()` of each object in the script's `state` argument.
    "modules"           The `get_extra_state()` of each module that defines it.
    "attributes"        Optional: the plain module attributes that a forward pass changes.
    "replaced"          Optional: the buffers and attributes to which a forward pass assigns a new object.

A tensor's path is the Python subscript that reaches it in the tree, such as `['parameters']['0.weight']`.
"""

# Only `optimizer.step()` changes these entries, and they hold most of the bytes. So a capture reads them
# in place, and a restore writes them in place.
LARGE_KEYS = ("parameters", "optimizer state")

# `TrainingState.capture` adds these two entries to the tree. No digest includes them.
MODEL_STATE_DICT = "model state_dict"  # the result of `ModelHooks.describe_state_dict`
REBOUND_PATHS = "rebound"  # the result of `References.find_rebound_paths`

_LARGE_PATH_PREFIXES = tuple(f"[{key!r}]" for key in LARGE_KEYS)


def is_large_path(path: str) -> bool:
    return path.startswith(_LARGE_PATH_PREFIXES)
