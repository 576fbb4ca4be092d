"""Loads micro-batches, with the same result in a DataLoader worker as in the rank's own process."""

import signal
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from tenacity import Retrying, retry_if_exception, stop_after_delay, wait_exponential
from torch.utils.data import DataLoader, Dataset

from everstep.checkpoint.tensor_utils import digest_tensors
from everstep.checkpoint.torch_internals import tree_leaves
from everstep.recovery.errors import InputError, LoopError
from everstep.recovery.protocol import ActivityPhase
from everstep.recovery.rank_status import RankStatus
from everstep.trainer.sampling import SampleOrder, reseed
from everstep.trainer.state_checks.generator_monitor import (
    GeneratorMonitor,
    describe_micro_batch_draw,
    select_generators,
)
from everstep.trainer.state_checks.object_graph import walk_objects

_DIGESTED_SAMPLE_COUNT = 64
_REPEATED_LOAD_COUNT = 2
RETRY_TIMEOUT_S = 60.0  # for which a load that raises is repeated
INITIAL_RETRY_TIMEOUT_S = 3.0  # the same in a loader's first INITIAL_STEP_COUNT steps, where a bug is likely
INITIAL_STEP_COUNT = 10
_RETRY_BACKOFF = wait_exponential(multiplier=0.1, max=2.0)

MicroBatchKey = tuple[int, int]  # a step, and the index of a micro-batch in it


@contextmanager
def use_one_thread() -> Iterator[None]:
    """Use one intra-op thread, as a DataLoader worker does: the count changes a reduction's bits."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


@dataclass
class MicroBatches(Dataset[Any]):
    """One data rank's micro-batches. If `order` is None, `source` is a function that creates them."""

    source: Any
    order: SampleOrder | None
    collate: Callable[[list[Any]], Any]
    seed: int
    data_rank: int

    def get_samples(self, key: MicroBatchKey) -> list[int]:
        return self.order.get_samples(*key, self.data_rank) if self.order else []

    def __getitem__(self, key: MicroBatchKey) -> Any:
        reseed(self.seed, "load", *key, self.data_rank)
        if self.order is None:
            return self.source(*key, self.data_rank)
        samples = self.get_samples(key)
        fetch_all = getattr(self.source, "__getitems__", None)  # the batched read that a DataLoader uses
        return self.collate(fetch_all(samples) if fetch_all else [self.source[index] for index in samples])

    @use_one_thread()
    def digest_first_samples(self) -> str | None:
        """Return a digest of step 1's first samples, or None if loading fails.

        The digest does not depend on how the global batch is divided.
        """
        try:
            if self.order is None:
                return digest_batch(replace(self, data_rank=0)[1, 0])
            size = min(self.order.global_batch_size, _DIGESTED_SAMPLE_COUNT)
            order = replace(self.order, micro_batch_size=size, data_ranks=1)
            return digest_batch(
                replace(self, order=order, collate=_convert_mappings_to_dicts, data_rank=0)[1, 0]
            )
        except Exception:  # the loop may create its data later; a real error recurs in the step
            return None


def _convert_mappings_to_dicts(samples: Any) -> Any:
    if type(samples) is not list:
        return samples
    return [dict(sample) if isinstance(sample, Mapping) else sample for sample in samples]


@dataclass
class _PrefetchSampler:
    """Yields the keys that a replica will request if it keeps the micro-batches `indices`."""

    steps: range = range(0)
    indices: Sequence[int] = ()

    def __iter__(self) -> Iterator[MicroBatchKey]:
        indices = self.indices  # bound now, because the DataLoader draws keys lazily
        return ((step, index) for step in self.steps for index in indices)


def _collate_unchanged(batch: Any) -> Any:
    return batch


def _restore_sigterm_handler(_: int) -> None:
    """Reinstall the handler that PyTorch replaces in C, or a scheduler's SIGTERM would kill the worker."""
    if callable(handler := signal.getsignal(signal.SIGTERM)):
        signal.signal(signal.SIGTERM, handler)


def _is_retryable(error: BaseException) -> bool:
    """Return False for a rejected input, and for the DataLoader's own errors: a dead worker or a timeout."""
    if type(error) is RuntimeError and str(error).startswith(("DataLoader ", "Pin memory thread")):
        return False
    return isinstance(error, Exception) and not isinstance(error, InputError | LoopError)


def digest_batch(batch: Any) -> str:
    leaves = tree_leaves(dict(batch) if isinstance(batch, Mapping) else batch)
    dense_tensors = [
        leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.layout is torch.strided
    ]
    arrays = [
        leaf for leaf in leaves if isinstance(leaf, np.ndarray | np.generic) and not leaf.dtype.hasobject
    ]
    scalars = [leaf for leaf in leaves if isinstance(leaf, str | bytes | int | float)]
    return digest_tensors(
        dense_tensors, b"".join([repr(scalars).encode(), *(array.tobytes() for array in arrays)])
    )


def _compute_deep_digest(batch: Any) -> str:
    """Like `digest_batch`, but also cover the attributes of batches that are the user's own objects."""
    objects = tree_leaves(dict(batch) if isinstance(batch, Mapping) else batch)
    attributes = [value for leaf in objects for value in getattr(leaf, "__dict__", {}).values()]
    return digest_batch(
        [*objects, *(value for value in attributes if isinstance(value, torch.Tensor | np.ndarray))]
    )


class _CheckedMicroBatches(Dataset[Any]):
    """Checks, in the process that loads it, that a micro-batch depends only on its key.

    It returns an error and does not raise it, because a DataLoader would rewrite the message.
    """

    def __init__(self, micro_batches: MicroBatches, *, repeat_first_loads: bool) -> None:
        self._micro_batches = micro_batches
        self._repeated_load_count = _REPEATED_LOAD_COUNT if repeat_first_loads else 0
        self._generators = GeneratorMonitor()
        self._load_count = 0
        self._error_message: str | None = None  # persists, because a prefetched batch may be discarded

    def __getitem__(self, key: MicroBatchKey) -> Any:
        if self._load_count == 0:
            self._search_generators()
        batch = self._load_batch(key)
        self._load_count += 1
        if self._load_count.bit_count() == 1:  # a load may have created a generator
            self._search_generators()
        if self._load_count <= self._repeated_load_count:
            digest = _compute_deep_digest(batch)
            batch = self._load_batch(key)
            if digest != _compute_deep_digest(batch):
                self._error_message = self._error_message or self._describe_mismatch(key)
        return LoopError(self._error_message) if self._error_message else batch

    def _load_batch(self, key: MicroBatchKey) -> Any:
        self._generators.begin_interval()
        try:
            return self._micro_batches[key]
        finally:
            if name := self._generators.end_interval():
                self._error_message = describe_micro_batch_draw(name)

    def _search_generators(self) -> None:
        roots = [("dataset", self._micro_batches.source), ("collate_fn", self._micro_batches.collate)]
        self._generators.set_generators(select_generators(walk_objects(roots)))

    def _describe_mismatch(self, key: MicroBatchKey) -> str:
        self._load_batch(key)  # a generator that the first load created is confirmed only now
        if self._error_message:
            return self._error_message
        if self._micro_batches.order:
            return (
                f"the dataset and collate_fn gave two different batches for samples "
                f"{self._micro_batches.get_samples(key)}, so a restart would train on other data. They must "
                "depend only on the index and on the global random number generators, and change no sample."
            )
        return (
            "the batch function gave two different batches for (step, index, data_rank) = "
            f"{(*key, self._micro_batches.data_rank)}. A function that ignores its arguments, as one that "
            "calls next() on an iterator does, gives all replicas the same samples. Compute the batch from "
            "the arguments and the global random number generators, or pass a map-style dataset."
        )


class Loader:
    """Loads micro-batches by key, retries failed loads, and prefetches if `worker_count` is positive.

    The workers also load a micro-batch that was not prefetched, because the dataset in this process may have
    changed since they were forked.
    """

    def __init__(
        self,
        micro_batches: MicroBatches,
        worker_count: int,
        last_step: int,
        timeout_s: float,
        *,
        pin_memory: bool,
        repeat_first_loads: bool,
        status: RankStatus | None = None,
    ) -> None:
        self._status = status or RankStatus()
        self._micro_batches = _CheckedMicroBatches(micro_batches, repeat_first_loads=repeat_first_loads)
        self._sampler = _PrefetchSampler()
        self._last_step = last_step
        self._first_step: int | None = None
        self._timeout_s = timeout_s
        self._next_key: MicroBatchKey | None = None
        self._data_loader: DataLoader[Any] | None = None
        if worker_count:
            self._data_loader = DataLoader(
                self._micro_batches,
                batch_size=None,
                sampler=self._sampler,
                collate_fn=_collate_unchanged,
                num_workers=worker_count,
                persistent_workers=True,
                # The default since Python 3.14 would run the script again, from its current file.
                multiprocessing_context="fork" if sys.platform == "linux" else None,
                worker_init_fn=_restore_sigterm_handler,
                timeout=timeout_s,
                pin_memory=pin_memory,
                generator=torch.Generator(),
            )
            # Fork now, before there are sockets to other replicas for the workers to keep open.
            self._restart_prefetch(range(0), ())

    def prefetch(self, step: int, indices: Sequence[int]) -> None:
        """Prefetch the micro-batches `indices` of `step` and of all later steps."""
        if indices and (indices != self._sampler.indices or self._next_key != (step, indices[0])):
            self._restart_prefetch(range(step, self._last_step + 1), indices)

    def load(self, key: MicroBatchKey) -> Any:
        self._first_step = self._first_step or key[0]
        try:
            batch = self._fetch_batch(key)
        except Exception as error:
            if not _is_retryable(error):
                raise
            batch = self._retry_fetch(key, error, is_initial=key[0] < self._first_step + INITIAL_STEP_COUNT)
        if isinstance(batch, LoopError):
            raise batch
        return batch

    def _retry_fetch(self, key: MicroBatchKey, first_error: Exception, *, is_initial: bool) -> Any:
        """Repeat a failed load until a timeout. Each attempt seeds the generators from `key`.

        Workers never retry on their own, so a failing prefetch does not block them.
        """
        # The other replicas wait for at most `timeout_s`, and a second one may have to retry too.
        timeout_s = min(INITIAL_RETRY_TIMEOUT_S if is_initial else RETRY_TIMEOUT_S, self._timeout_s / 4)
        print(
            f"everstep: loading micro-batch {key[1]} of step {key[0]} raised {type(first_error).__name__}; "
            f"retrying for {timeout_s:g} s: {str(first_error).strip().rpartition(chr(10))[2]}",
            file=sys.stderr,
        )
        retrying = Retrying(
            retry=retry_if_exception(_is_retryable),
            stop=stop_after_delay(timeout_s),
            wait=_RETRY_BACKOFF,
            sleep=self._sleep_with_progress,
            reraise=True,
        )
        try:
            return retrying(self._fetch_batch, key)
        except Exception as error:
            error.add_note(f"everstep retried this load for up to {timeout_s:g} s.")
            raise error from error.__cause__  # without `first_error` as its context

    def _sleep_with_progress(self, seconds: float) -> None:
        with self._status.report_progress_during():
            time.sleep(seconds)

    def _fetch_batch(self, key: MicroBatchKey) -> Any:
        if self._data_loader is None:
            with use_one_thread():
                return self._micro_batches[key]
        if key != self._next_key:
            self._restart_prefetch(range(key[0], key[0] + 1), [key[1]])
        self._next_key = next(self._keys, None)
        return next(self._batches)

    def _restart_prefetch(self, steps: range, indices: Sequence[int]) -> None:
        if self._data_loader is not None:
            self._sampler.steps = steps
            self._sampler.indices = indices
            # Resetting the DataLoader waits for the loads that its workers have begun.
            with self._status.enter_phase(ActivityPhase.LOADING):
                self._batches = iter(self._data_loader)
                self._keys = iter(self._sampler)
            self._next_key = next(self._keys, None)
