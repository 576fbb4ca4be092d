"""The adapter that lets a script pass a random generator of torch, NumPy or `random` in `state`."""

import random
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

type RandomGenerator = torch.Generator | np.random.Generator | np.random.RandomState | random.Random

_GENERATOR_TYPES = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


def is_generator(value: object) -> bool:
    """Return True for a random generator that has state, which `SystemRandom` does not.

    It tests `type(value)`, because `isinstance` reads `__class__`, which a proxy object may compute.
    """
    return issubclass(type(value), _GENERATOR_TYPES) and not issubclass(type(value), random.SystemRandom)


@dataclass
class GeneratorState:
    """Gives a generator `state_dict` and `load_state_dict`, so that it can be passed in `state`."""

    generator: RandomGenerator

    def state_dict(self) -> Any:
        match self.generator:
            case torch.Generator():
                return self.generator.get_state().numpy().tobytes()
            case np.random.Generator():
                return self.generator.bit_generator.state
            case np.random.RandomState():
                return self.generator.get_state(legacy=False)
            case random.Random():
                version, words, next_gaussian = self.generator.getstate()
                return version, np.array(words, np.uint32), next_gaussian

    def load_state_dict(self, state: Any) -> None:
        match self.generator:
            case torch.Generator():
                self.generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
            case np.random.Generator():
                self.generator.bit_generator.state = state
            case np.random.RandomState():
                self.generator.set_state(state)
            case random.Random():
                version, words, next_gaussian = state
                self.generator.setstate((version, tuple(words.tolist()), next_gaussian))
