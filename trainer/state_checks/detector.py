"""Rejects state that the loop changes but that is not in `Job(state=...)`, since a restart would reset it."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType, FunctionType
from typing import Any

from torch import nn

from everstep.checkpoint.generators import GeneratorState
from everstep.checkpoint.state import TrainingState
from everstep.checkpoint.torch_internals import tree_leaves
from everstep.recovery.errors import LoopError
from everstep.trainer.state_checks.generator_monitor import (
    GeneratorMonitor,
    GeneratorSnapshot,
    describe_micro_batch_draw,
    select_generators,
)
from everstep.trainer.state_checks.loop_variables import (
    find_carried_variables,
    find_current_loop,
    find_names_outside_leader_branches,
)
from everstep.trainer.state_checks.object_graph import (
    NamedObject,
    get_user_frames,
    get_variable_names,
    get_variables,
    walk_objects,
)
from everstep.trainer.state_checks.tensor_monitor import TensorMonitor

_INITIAL_SEARCH_COUNT = 3
_MAX_SEARCH_PERIOD = 1000


def _is_periodic_search_step(step: int) -> bool:
    """Select round step numbers, where periodic updates occur, and their successors, where they do not."""
    period = _MAX_SEARCH_PERIOD if step > _MAX_SEARCH_PERIOD else 100
    return step % period < 2 or step == 10 or step.bit_count() == 1


def _describe_reset(name: str, description: str, advice: str) -> str:
    key = name if name.isidentifier() else "name"
    return (
        f"the loop changes `{name}`, {description} that is not in `state`, so a restart would reset it. "
        f'Pass it as Job(..., state={{"{key}": {name}}}), and change it on every replica, outside '
        f"step.batches(). {advice}"
    )


class UnregisteredStateDetector:
    """Searches the user's variables in a few steps, and monitors the generators it finds in every step."""

    def __init__(self, state: TrainingState) -> None:
        self._state = state
        self._tensors = TensorMonitor(state)
        self._step_generators = GeneratorMonitor()
        self._micro_batch_generators = GeneratorMonitor()
        self._initial_steps = range(0)
        self._last_step = 0
        self._is_search_step = False
        self._leader_snapshots: list[GeneratorSnapshot] | None = None
        self._names_on_all_replicas: set[str] = set()
        self._loop_variables: list[tuple[FrameType, str, str, object]] = []

    def start(self, first_step: int, last_step: int) -> None:
        """Run the first search. Call it after any restore or warm-up step, before other replicas wait."""
        self._initial_steps = range(first_step, first_step + _INITIAL_SEARCH_COUNT)
        self._last_step = last_step
        self._search_objects()
        functions = (
            value
            for name, value in self._walk_registered_objects()
            if type(value) is FunctionType and name.endswith("state_dict")
        )
        registered_names = {name for function in functions for name in get_variable_names(function)}
        for frame in get_user_frames():
            if loop := find_current_loop(frame):
                variables = get_variables(frame)
                self._names_on_all_replicas |= find_names_outside_leader_branches(loop)
                self._loop_variables += [
                    (frame, name, use, variables.get(name))
                    for name, use in find_carried_variables(loop, variables).items()
                    if name not in registered_names
                ]

    def begin_step(self, step: int) -> None:
        self._is_search_step = (
            _is_periodic_search_step(step) or step in self._initial_steps or step == self._last_step
        )
        self._leader_snapshots = None
        self._step_generators.begin_interval()

    def begin_batches(self) -> None:
        self._end_leader_branch()
        if self._is_search_step:
            self._require_unchanged_tensors(allow_copies=True)
            if self._tensors.has_collections:
                self._tensors.record_collections(self._find_unregistered_objects())

    @contextmanager
    def monitor_micro_batch(self) -> Iterator[None]:
        self._micro_batch_generators.begin_interval()
        yield
        if name := self._micro_batch_generators.end_interval():
            raise LoopError(describe_micro_batch_draw(name))

    @contextmanager
    def ignore_changes(self) -> Iterator[None]:
        """Ignore changes made inside `job.once`, which runs on one replica and cannot affect training."""
        snapshots = self._step_generators.take_snapshots()
        with self._tensors.ignore_changes():
            yield
        self._step_generators.ignore_draws_since(snapshots)

    def begin_leader_branch(self) -> None:
        """Record that the loop has read `is_leader`, so later random draws may be only for logging.

        The other replicas still check the draws outside that branch.
        """
        if self._leader_snapshots is None:
            self._leader_snapshots = self._step_generators.take_snapshots()

    def end_step(self) -> None:
        self._end_leader_branch()
        if name := self._step_generators.end_interval():
            advice = "Or use the global generators, which the Job seeds in each step."
            raise LoopError(_describe_reset(name, "a random number generator", advice))
        self._require_unchanged_variables()
        if self._is_search_step:
            self._require_unchanged_tensors(allow_copies=False)
            self._search_objects()

    def _end_leader_branch(self) -> None:
        snapshots = self._leader_snapshots
        self._leader_snapshots = None
        if snapshots:
            self._step_generators.ignore_draws_since(snapshots, self._names_on_all_replicas)

    def _search_objects(self) -> None:
        objects = self._find_unregistered_objects()
        generators = select_generators(objects)
        self._step_generators.set_generators(generators)
        self._micro_batch_generators.set_generators(generators)
        self._tensors.set_owners(objects)
        if name := self._tensors.find_moving_average(objects):
            advice = "If it is a list, put it in a dict first."
            raise LoopError(_describe_reset(name, "a moving average of the weights", advice))

    def _walk_registered_objects(self) -> Iterator[NamedObject]:
        """Yield the objects that a registered `state_dict` is assumed to cover: all that it can reach."""

        def should_enter(name: str, value: Any) -> bool:
            return type(value) is not FunctionType or name.isidentifier() or name.endswith("state_dict")

        state = self._state
        with_extra_state = (
            module
            for module in state.modules.values()
            if type(module).get_extra_state is not nn.Module.get_extra_state
        )
        extras = (
            extra.generator if isinstance(extra, GeneratorState) else extra for extra in state.extras.values()
        )
        roots = (*extras, *state.optimizers, *with_extra_state)
        return walk_objects((("state", root) for root in roots), should_enter)

    def _find_unregistered_objects(self) -> list[NamedObject]:
        state = self._state
        registered = [value for _, value in self._walk_registered_objects()]
        registered += [*state.modules.values(), *state.parameters.values(), *state.get_buffers().values()]
        registered += tree_leaves([extra.state_dict() for extra in state.extras.values()])
        self._tensors.set_registered(registered)
        registered_ids = set(map(id, registered))
        roots = [item for frame in get_user_frames() for item in get_variables(frame).items()]
        objects = walk_objects([*roots, ("model", state.modules.get(""))])
        return [(name, value) for name, value in objects if id(value) not in registered_ids]

    def _require_unchanged_tensors(self, *, allow_copies: bool) -> None:
        if changed := self._tensors.find_changed_owner(allow_copies=allow_copies):
            name, owner = changed
            if isinstance(owner, nn.Module):
                advice = (
                    "If it holds nothing from one use to the next, create it at each use, or in job.once()."
                )
                raise LoopError(_describe_reset(name, "a module", advice))
            advice = (
                "If it trains on the gradient of step.backward(), add it to the Job's list of optimizers."
            )
            raise LoopError(_describe_reset(name, "an optimizer", advice))

    def _require_unchanged_variables(self) -> None:
        for frame, name, use, initial in self._loop_variables:
            value = get_variables(frame).get(name)
            if isinstance(value, int | float) and value != initial:
                raise LoopError(
                    f"the loop carries the variable `{name}` from step to step, and {use} depends on it, "
                    "but a restart would reset it. Compute it from step.number, or keep it in a dict that "
                    f'every replica updates, as in Job(..., state={{"values": {{"{name}": ...}}}}).'
                )
