"""Keeps the kernel that `torch.compile` picks for an input independent of the inputs before it."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch._dynamo import config
from torch._dynamo.exc import FailOnRecompileLimitHit

_MIN_RECOMPILE_LIMIT = 64

RECOMPILE_LIMIT_MESSAGE = (
    "torch.compile has reached its limit of recompilations for one function. Beyond it, each replica would "
    "run different inputs uncompiled, and diverge. If shapes or numbers vary, pass dynamic=True to "
    "torch.compile, or set torch._dynamo.config.assume_static_by_default = False. Otherwise raise "
    "torch._dynamo.config.recompile_limit, or run with deterministic=false."
)


def is_recompile_limit_error(error: BaseException) -> bool:
    return isinstance(error, FailOnRecompileLimitHit)


@contextmanager
def pin_compiled_kernels() -> Iterator[None]:
    """Disable automatic dynamic shapes, and make reaching the recompile limit an error.

    By default, Dynamo switches to a dynamic kernel on the second shape, and to eager mode at the recompile
    limit. Replicas see different inputs, so they would switch at different times and compute different bits.
    Static kernels need more recompilations, so the limit is raised.
    """
    with config.patch(
        automatic_dynamic_shapes=False,
        recompile_limit=max(config.recompile_limit, _MIN_RECOMPILE_LIMIT),
        fail_on_recompile_limit_hit=not config.suppress_errors,  # Dynamo forbids both at once
    ):
        yield
