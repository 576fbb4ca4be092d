"""Derives seeds and the sample order from a position in the run, with no state to save or restore.

Any replica can therefore compute any micro-batch of any step, and get the same samples and random numbers.
The results must never change between releases, or a resumed run would not continue as it began.
"""

import random
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
import xxhash


def derive_seed(*seed_key: object) -> int:
    """Return a 64-bit seed for a key such as `(run_seed, "load", step, index)`, by hashing its `repr`."""
    return xxhash.xxh3_64_intdigest(repr(seed_key).encode())


def reseed(*seed_key: object) -> None:
    """Seed the global generators of torch, NumPy and `random` from `seed_key`."""
    seed = derive_seed(*seed_key)
    # Not `torch.manual_seed`, which records a stack trace on each call until CUDA has started.
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():  # never in a loader's worker
        torch.cuda.manual_seed(seed)
    np.random.seed(seed >> 32)
    random.seed(seed)


_FEISTEL_ROUND_COUNT = 6
_MIN_HALF_BITS = 3  # narrower halves give few distinct permutations
_MAX_SCALAR_COUNT = 16  # up to this many values, Python integers are faster than a NumPy array
_HASH_MULTIPLIER = 0x9E3779B97F4A7C15
_UINT64_MASK = (1 << 64) - 1


@lru_cache(maxsize=8)
def _derive_round_keys(seed: int, epoch: int) -> list[int]:
    return [derive_seed(seed, "order", epoch, round_index) for round_index in range(_FEISTEL_ROUND_COUNT)]


def _apply_feistel_network(value: Any, half_bits: int, keys: list[int]) -> Any:
    """Apply a keyed bijection to an integer of `2 * half_bits` bits, or to an array of them."""
    left, right = value >> half_bits, value & ((1 << half_bits) - 1)
    for key in keys:
        mixed = ((right ^ key) * _HASH_MULTIPLIER) & _UINT64_MASK
        mixed = ((mixed ^ (mixed >> 32)) * _HASH_MULTIPLIER) & _UINT64_MASK
        left, right = right, left ^ (mixed >> (64 - half_bits))
    return (left << half_bits) | right


def permute(indices: range, size: int, seed: int, epoch: int) -> list[int]:
    """Map `indices` through the permutation of `range(size)` that `seed` and `epoch` select.

    The Feistel network permutes a larger range, so it is repeated until a value is below `size` (cycle
    walking).
    """
    half_bits = max(_MIN_HALF_BITS, ((size - 1).bit_length() + 1) // 2)
    encrypt = partial(_apply_feistel_network, half_bits=half_bits, keys=_derive_round_keys(seed, epoch))

    def walk_cycle(value: int) -> int:
        while (value := encrypt(value)) >= size:
            pass
        return value

    if len(indices) <= _MAX_SCALAR_COUNT:
        return list(map(walk_cycle, indices))
    values = np.arange(indices.start, indices.stop, dtype=np.uint64)
    pending_indices = np.arange(len(indices))
    while len(pending_indices) > _MAX_SCALAR_COUNT:
        values[pending_indices] = encrypt(values[pending_indices])
        pending_indices = pending_indices[values[pending_indices] >= np.uint64(size)]
    values[pending_indices] = list(map(walk_cycle, values[pending_indices].tolist()))
    return values.tolist()


@dataclass(frozen=True)
class SampleOrder:
    """The order of the samples: consecutive passes over the dataset, each with its own permutation."""

    dataset_size: int
    global_batch_size: int
    micro_batch_size: int
    data_ranks: int
    seed: int
    shuffle: bool

    def get_samples(self, step: int, index: int, data_rank: int) -> list[int]:
        """Return the dataset indices of micro-batch `index` of `step`, for one data-parallel rank."""
        start = (step - 1) * self.global_batch_size
        start += (index * self.data_ranks + data_rank) * self.micro_batch_size
        samples: list[int] = []
        while missing_count := self.micro_batch_size - len(samples):
            epoch, offset = divmod(start + len(samples), self.dataset_size)
            indices = range(offset, min(offset + missing_count, self.dataset_size))
            samples += permute(indices, self.dataset_size, self.seed, epoch) if self.shuffle else indices
        return samples
