"""Detects random number generators that carry their position into an interval of the loop.

A generator that is seeded again inside each interval is harmless, so a change of state is not enough. The
new state must continue the old one's stream. Even that can be a coincidence, as when the script seeds with
a constant. So such a generator starts the next interval on a marker stream. A script that seeds it again
overwrites the marker and computes what it would have computed. One that continues the marker is rejected.
"""

import random
from collections.abc import Container, Iterable
from typing import Any

import numpy as np
import torch

from everstep.checkpoint.generators import GeneratorState, RandomGenerator, is_generator
from everstep.trainer.state_checks.object_graph import NamedObject

_MARKER_SEED = 0x5EED_0F_3A2C
_RESEEDS_UNTIL_TRUSTED = 3
_MAX_GENERATOR_COUNT = 64
_MAX_SEARCHED_WORDS = 1 << 21
_CHUNK_WORDS = 1 << 16


def select_generators(objects: Iterable[NamedObject]) -> list[NamedObject]:
    """Return the generators among `objects`, except the global ones, which the Job seeds."""
    global_generators = (
        torch.default_generator,
        *torch.cuda.default_generators,
        np.random.mtrand._rand,
        random.seed.__self__,  # type: ignore[attr-defined]
    )
    excluded = set(map(id, global_generators))
    return [(name, value) for name, value in objects if is_generator(value) and id(value) not in excluded]


def describe_micro_batch_draw(name: str) -> str:
    return (
        f"the random number generator `{name}` keeps its position from one micro-batch to the next, so its "
        "draws depend on which micro-batches a process has computed, and `state` can't carry it. Use the "
        "global generators of torch, NumPy or `random`, which the Job seeds for each micro-batch, or seed "
        "this one for each micro-batch from them."
    )


def _create_bit_generator(state: Any) -> Any:
    """Return a NumPy bit generator in the `state` of a generator of NumPy or `random`."""
    if isinstance(state, tuple):
        state = {"bit_generator": "MT19937", "state": {"key": state[1][:-1], "pos": int(state[1][-1])}}
    bit_generator = getattr(np.random, state["bit_generator"])(0)
    bit_generator.state = state
    return bit_generator


def _get_comparison_key(state: Any) -> Any:
    if isinstance(state, dict):
        return [_get_comparison_key(part) for part in state.values()]
    return state.tobytes() if isinstance(state, np.ndarray) else state


class GeneratorSnapshot:
    """A copy of the state of one random number generator."""

    def __init__(self, generator: RandomGenerator) -> None:
        self._generator = generator
        self._seed = generator.initial_seed() if isinstance(generator, torch.Generator) else None
        if isinstance(generator, random.Random):  # its `state_dict` takes ten times as long
            self.state: Any = generator.getstate()
            self._key = self.state
        else:
            self.state = GeneratorState(generator).state_dict()
            self._key = _get_comparison_key(self.state)

    def restore_generator(self) -> None:
        if isinstance(self._generator, random.Random):
            self._generator.setstate(self.state)
        else:
            GeneratorState(self._generator).load_state_dict(self.state)

    def is_equal_to(self, other: "GeneratorSnapshot") -> bool:
        return bool(self._key == other._key)

    def is_continuation_of(self, earlier: "GeneratorSnapshot") -> bool:
        """Return whether this state lies on the same random stream as `earlier`."""
        if self._seed is not None:
            return self._seed == earlier._seed
        if isinstance(self.state, dict) and "inc" in self.state["state"]:  # PCG's stream identifier
            return bool(self.state["state"]["inc"] == earlier.state["state"]["inc"])
        if isinstance(self.state, dict) and not hasattr(np.random, self.state["bit_generator"]):
            return False
        next_words = _create_bit_generator(self.state).random_raw(4).tobytes()
        stream = _create_bit_generator(earlier.state)
        words = b""
        for _ in range(_MAX_SEARCHED_WORDS // _CHUNK_WORDS):
            words = words[-len(next_words) :] + stream.random_raw(_CHUNK_WORDS).tobytes()
            if next_words in words:
                return True
        return False


class _MonitoredGenerator:
    def __init__(self, name: str, generator: RandomGenerator) -> None:
        self.name = name
        self.generator = generator
        self.reseed_count = 0
        self._is_suspect = False
        self._original = self._start = GeneratorSnapshot(generator)
        self._end: GeneratorSnapshot | None = None

    def begin_interval(self) -> None:
        self._original = self._start = GeneratorSnapshot(self.generator)
        self._end = None
        if self._is_suspect:
            self._set_marker()
            self._start = GeneratorSnapshot(self.generator)

    def truncate_interval(self, end: GeneratorSnapshot) -> None:
        if not (self._is_suspect or self._end):
            self._end = end

    def end_interval(self) -> bool:
        """Return True if the generator carries its position."""
        end = self._end or GeneratorSnapshot(self.generator)
        if end.is_equal_to(self._start):
            if self._is_suspect:
                self._original.restore_generator()
            return False
        was_suspect = self._is_suspect
        self._is_suspect = end.is_continuation_of(self._start)
        if not self._is_suspect:
            self.reseed_count += 1
        return was_suspect and self._is_suspect

    def _set_marker(self) -> None:
        match self.generator:
            case torch.Generator():
                self.generator.manual_seed(_MARKER_SEED)
            case np.random.Generator():
                bit_generator = self.generator.bit_generator
                bit_generator.state = type(bit_generator)(_MARKER_SEED).state
            case _:
                self.generator.seed(_MARKER_SEED & 0xFFFF_FFFF)


class GeneratorMonitor:
    """Monitors generators over one type of interval: a batch load, a micro-batch or a step."""

    def __init__(self) -> None:
        self._monitored: dict[int, _MonitoredGenerator] = {}
        self._active: list[_MonitoredGenerator] = []

    def set_generators(self, generators: Iterable[NamedObject]) -> None:
        """Replace the monitored generators. Call it only between intervals."""
        self._monitored = {
            id(generator): self._monitored.get(id(generator)) or _MonitoredGenerator(name, generator)
            for name, generator in list(generators)[:_MAX_GENERATOR_COUNT]
        }

    def begin_interval(self) -> None:
        self._active = [
            monitored
            for monitored in self._monitored.values()
            if monitored.reseed_count < _RESEEDS_UNTIL_TRUSTED
        ]
        for monitored in self._active:
            monitored.begin_interval()

    def take_snapshots(self) -> list[GeneratorSnapshot]:
        return [GeneratorSnapshot(monitored.generator) for monitored in self._active]

    def ignore_draws_since(
        self, snapshots: list[GeneratorSnapshot], except_names: Container[str] = ()
    ) -> None:
        """End the interval at `snapshots` for the generators that have changed since."""
        for monitored, snapshot, current in zip(self._active, snapshots, self.take_snapshots(), strict=True):
            if monitored.name not in except_names and not current.is_equal_to(snapshot):
                monitored.truncate_interval(snapshot)

    def end_interval(self) -> str | None:
        """Return the name of a generator that carries its position, if there is one."""
        active = self._active
        self._active = []
        return next((monitored.name for monitored in active if monitored.end_interval()), None)
