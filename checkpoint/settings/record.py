"""The settings that a script had when it started training, as a checkpoint records them."""

import base64
import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from torch import Tensor
from torch.distributed.tensor import DTensor

from everstep.checkpoint.collectives import ObjectCollectives
from everstep.checkpoint.serialization import UnsupportedValue, digest_value, flatten, unflatten
from everstep.checkpoint.torch_internals import tree_map

SETTINGS_KEY = "the script's settings"
_VARIES_BY_RANK = ""  # no encoded value is empty


def encode_setting(value: Any) -> str:
    """Return a string that is equal for equal settings, whether a number is a tensor or a Python scalar."""

    def convert_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            is_scalar = leaf.numel() == 1 and not isinstance(leaf, DTensor)
            return leaf.item() if is_scalar else digest_value(leaf, exact=True)
        return leaf.item() if isinstance(leaf, np.generic) else leaf

    try:
        return flatten(tree_map(convert_leaf, value), sort_keys=True).tree_spec.decode()
    except UnsupportedValue:  # the next save reports this error, with the value's path
        return "null"


def decode_setting(text: str) -> Any:
    return unflatten(text.encode(), lambda *_: None)


@dataclass(frozen=True)
class SettingsRecord:
    """The encoded settings of one launch. A checkpoint stores it under `SETTINGS_KEY` in `Header.facts`."""

    launch_id: str
    values: dict[str, str]  # encoded, by the name that messages use

    @classmethod
    def gather(cls, launch_id: str, settings: Mapping[str, Any], collectives: ObjectCollectives) -> Self:
        """Return the same record on all ranks. A setting that varies by rank never counts as changed."""
        values = {name: encode_setting(value) for name, value in settings.items()}
        if collectives.size > 1 and len(set(collectives.all_gather_object(digest_value(values), str))) > 1:
            by_rank = collectives.all_gather_object(values, dict[str, str])
            values = {
                name: value if all(other.get(name) == value for other in by_rank) else _VARIES_BY_RANK
                for rank_values in by_rank
                for name, value in rank_values.items()
            }
        return cls(launch_id, values)

    @classmethod
    def decode(cls, text: str) -> Self:
        return cls(*json.loads(zlib.decompress(base64.b64decode(text))))

    def encode(self) -> str:
        return base64.b64encode(zlib.compress(json.dumps([self.launch_id, self.values]).encode())).decode()

    def find_changes(self, earlier: "SettingsRecord") -> dict[str, str | None]:
        """Return the value in `earlier` of each setting that differs, or None if `earlier` lacks it."""
        changes = {}
        for name in self.values | earlier.values:
            value = self.values.get(name)
            earlier_value = earlier.values.get(name)
            if value != earlier_value and _VARIES_BY_RANK not in (value, earlier_value):
                changes[name] = earlier_value
        return changes
