"""The adapter that lets a script pass a plain dict in `state`."""

from dataclasses import dataclass
from typing import Any


@dataclass
class PlainValues:
    """Gives a dict, such as one of counters, a `state_dict` and a `load_state_dict` that works in place."""

    values: dict[Any, Any]

    def state_dict(self) -> dict[Any, Any]:
        return self.values

    def load_state_dict(self, state: dict[Any, Any]) -> None:
        self.values.clear()
        self.values.update(state)
