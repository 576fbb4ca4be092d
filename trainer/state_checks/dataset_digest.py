"""Hashes an in-memory dataset, to detect processes whose data differs in only a few samples."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from everstep.trainer.loader import digest_batch

_MAX_BYTES = 32 << 20  # above this size, only evenly spaced rows are hashed
_MAX_INDEX_COUNT = 100_000


class DatasetDigest:
    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._initial_digest = self._compute_digest()
        self._digests: dict[str, str] | None = None

    def get_digests(self) -> dict[str, str]:
        """Return the entries for a vote. A dataset that the loop has filled by the first call has none."""
        if self._digests is None:
            digest = self._initial_digest
            is_constant = digest and digest == self._compute_digest()
            self._digests = {"the dataset's contents": digest} if is_constant else {}
        return self._digests

    def _compute_digest(self) -> str:
        arrays = list(_get_arrays(self._dataset))
        stride = 1 + sum(array.nbytes for array in arrays) // _MAX_BYTES
        return digest_batch([array[::stride] for array in arrays]) if arrays else ""


def _get_arrays(dataset: Any) -> Iterator[Any]:
    """Yield the arrays that back `dataset`. Subclasses are skipped: they may hold per-process caches."""
    dataset_type = type(dataset)
    if dataset_type is np.ndarray or (dataset_type is Tensor and dataset.layout is torch.strided):
        yield dataset
    elif dataset_type is Subset:
        yield from _get_arrays(dataset.dataset)
        if type(dataset.indices) is list:
            yield np.array(dataset.indices[:: 1 + len(dataset.indices) // _MAX_INDEX_COUNT])
        yield from _get_arrays(dataset.indices)
    elif dataset_type in (TensorDataset, ConcatDataset):
        for part in dataset.tensors if dataset_type is TensorDataset else dataset.datasets:
            yield from _get_arrays(part)
