"""Turns a `break` out of `job.steps()` or `step.batches()` into a `LoopError` at that line."""

import dis
import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from types import FrameType
from typing import Any, NoReturn

from everstep.recovery.errors import LoopError

# What `break` and `return` compile to, to drop a loop's iterator. Neither instruction can raise.
_DROPS_ITERATOR = ("POP_TOP", "POP_ITER")


class GuardedIterator[T]:
    """Detects a `break` even if the script holds this iterator, so that the `break` does not close it."""

    def __init__(self, iterator: Iterator[T], message: str) -> None:
        self._iterator = iterator
        self._message = message

    def __next__(self) -> T:
        return next(self._iterator)

    def __iter__(self) -> Iterator[T]:
        """Return a generator that only the `for` statement refers to. `chain` does not forward `close`."""
        with forbid_break(self._message, allow_exhausted_loop=True):
            yield from chain(self._iterator)


@contextmanager
def forbid_break(message: str, *, allow_exhausted_loop: bool = False) -> Iterator[None]:
    """Inside a generator, raise `LoopError(message)` in the consumer if it leaves its loop early.

    A `break` and an exception in the loop body both only close the generator, and Python ignores what a
    generator raises while it is finalized. The error therefore comes from a trace function on the consumer's
    frame, before the code after the loop can run on unfinished state. `allow_exhausted_loop` accepts the
    normal end of a loop over a wrapper, such as `zip`.
    """
    try:
        yield
    except GeneratorExit:

        def raise_loop_error(*_: Any) -> NoReturn:
            raise LoopError(message)

        frame = _find_frame_dropping_iterator()
        previous_opname = _get_previous_opname(frame) if frame else ""
        # A debugger raises from its trace function before the POP_TOP of the result of `breakpoint()`.
        is_exception = previous_opname.startswith("CALL")
        if frame and not is_exception and not (allow_exhausted_loop and previous_opname == "END_FOR"):
            frame.f_trace = raise_loop_error
            sys.settrace(lambda *_: None)
        raise


def _get_previous_opname(frame: FrameType) -> str:
    return [
        instruction.opname
        for instruction in dis.get_instructions(frame.f_code)
        if instruction.offset < frame.f_lasti
    ][-1]


def _find_frame_dropping_iterator() -> FrameType | None:
    frame = inspect.currentframe()
    while frame and dis.opname[frame.f_code.co_code[frame.f_lasti]] not in _DROPS_ITERATOR:
        frame = frame.f_back
    return frame
