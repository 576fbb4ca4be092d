"""Testing that the live state can be saved and restored, before a fault depends on it."""

from typing import Any

from torch import Tensor

from everstep.checkpoint import tensor_utils
from everstep.checkpoint.allocation import TensorFactory
from everstep.checkpoint.format import CheckpointError
from everstep.checkpoint.serialization import TensorSpec, UnsupportedValue, digest_value, flatten, unflatten
from everstep.checkpoint.staging import get_shard_metadata
from everstep.checkpoint.state import TrainingState
from everstep.checkpoint.state_loading import load_tree


def verify_round_trip(state: TrainingState) -> None:
    """Serialize `state` and load it back. Raise an error that names each part that fails or changes.

    Each tensor is its own destination, so none is copied.
    """
    tree = state.get_tree()
    flat = flatten(tree | state.describe_model(tree, for_export=False))
    factory = TensorFactory(flat)
    # Like a newly started process, this factory has no optimizer state to use as a template.
    restart_factory = TensorFactory(flatten({**tree, "optimizer state": []}))

    def provide_tensor(path: str, spec: TensorSpec) -> Tensor:
        tensor = flat.tensors[path]
        shard = tensor_utils.get_local_shard(tensor)
        if shard.nbytes and not tensor_utils.has_plain_bytes(shard):
            raise UnsupportedValue(
                f"{path} is a {type(shard).__name__} on {shard.device} that has neither plain bytes nor "
                "__tensor_flatten__, so it can't be saved"
            )
        if spec.sharding is not None:  # these two calls raise if a save or a restore would
            get_shard_metadata(path, tensor)
            restart_factory.distribute_shard(path, spec, shard.detach())
        return tensor

    loaded = unflatten(flat.tree_spec, provide_tensor, factory.assemble_subclass)
    expected = _compute_digests(tree, state)
    load_tree(state, loaded, is_round_trip=True)
    reloaded = state.get_tree()
    _drop_added_settings(reloaded["optimizers"], tree["optimizers"])
    actual = _compute_digests(reloaded, state)
    changed = [name for name in expected if actual.get(name) != expected[name]]
    if changed:
        raise CheckpointError(
            f"{', '.join(changed)} changed when the state was saved and loaded back, so a restore would "
            "change the result. load_state_dict() must reproduce exactly what state_dict() returned."
        )


def _drop_added_settings(reloaded: list[Any], saved: list[Any]) -> None:
    """Remove the defaults that an optimizer's `__setstate__` added to the groups in `reloaded`."""
    for optimizer, original in zip(reloaded, saved, strict=True):
        groups = optimizer.get("param_groups")
        if isinstance(groups, list) and "param_groups" in original:
            optimizer["param_groups"] = [
                {key: value for key, value in group.items() if key in original_group}
                for group, original_group in zip(groups, original["param_groups"], strict=False)
            ]


def _compute_digests(tree: dict[str, Any], state: TrainingState) -> dict[str, str]:
    """Return a digest of each part of `tree`, keyed by the name that the error message uses."""
    parts = {f"the model's {key}": value for key, value in tree.items() if not key.startswith("optimize")}
    del parts["the model's state"]
    parts |= {f"state[{name!r}]": value for name, value in tree["state"].items()}
    for index, optimizer in enumerate(state.optimizers):
        name = f"optimizer {index} ({type(optimizer).__name__})"
        parts[name] = tree["optimizer state"][index], tree["optimizers"][index]
    return {name: digest_value(value, name) for name, value in parts.items()}
