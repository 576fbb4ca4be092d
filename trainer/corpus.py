"""Token files as datasets of fixed-length windows, read through memory maps."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset, Subset

from everstep.recovery.errors import InputError

_MAX_OPEN_FILE_COUNT = 256  # each memory map holds a file descriptor


def open_tokens(path: Path, dtype: str | None) -> NDArray[Any]:
    """Memory-map a token file as a flat array. `dtype` is required unless it is a `.npy` file."""
    has_header = path.suffix.lower() == ".npy"
    if not has_header and dtype is None:
        raise InputError(f"{path} has no header. Give its token type, such as data.token_dtype=uint16.")
    try:
        tokens = np.load(path, mmap_mode="r") if has_header else np.memmap(path, str(dtype), mode="r")
    except (ValueError, TypeError, EOFError, OSError) as error:
        raise InputError(f"{path} can't be read as tokens: {error}") from None
    if tokens.dtype.kind not in "iu":
        raise InputError(f"{path} holds {tokens.dtype}, but tokens must be integers")
    return tokens.reshape(-1)


class TokenWindows(Dataset[Tensor]):
    """A dataset whose samples are `seq_len` + 1 consecutive tokens of one file."""

    def __init__(self, paths: Sequence[Path], dtype: str | None, seq_len: int, vocab_size: int) -> None:
        self._paths = paths
        self._dtype = dtype
        self._seq_len = seq_len
        self._vocab_size = vocab_size
        window_counts = (max(0, (len(open_tokens(path, dtype)) - 1) // seq_len) for path in paths)
        self._starts = [0, *accumulate(window_counts)]
        self._open_tokens = lru_cache(maxsize=_MAX_OPEN_FILE_COUNT)(open_tokens)

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Tensor:
        file_index = bisect_right(self._starts, index) - 1
        offset = (index - self._starts[file_index]) * self._seq_len
        tokens = self._open_tokens(self._paths[file_index], self._dtype)
        window = tokens[offset : offset + self._seq_len + 1].astype(np.int64)
        if window.min() < 0 or window.max() >= self._vocab_size:
            raise InputError(
                f"{self._paths[file_index]} has a token outside the vocabulary of {self._vocab_size}, near "
                f"position {offset}. Check data.vocab_size and data.token_dtype."
            )
        return torch.from_numpy(np.asarray(window))


class Corpus:
    """The built-in trainer's data: a `train` dataset, a `held_out` dataset and `vocab_size`.

    Args:
        files: The token files, in order.
        token_dtype: The NumPy dtype of the files that have no `.npy` header.
        vocab_size: The exclusive upper bound of the token ids.
        seq_len: The number of input tokens in a sample.
        held_out: The fraction of the samples, taken from the end, that is reserved for evaluation.

    Raises:
        InputError: If a file cannot be read as integer tokens, or no sample is left for training.
    """

    def __init__(
        self, files: Sequence[str], token_dtype: str | None, vocab_size: int, seq_len: int, held_out: float
    ) -> None:
        windows = TokenWindows([Path(file) for file in files], token_dtype, seq_len, vocab_size)
        train_count = len(windows) - math.ceil(len(windows) * held_out)
        if train_count < 1:
            raise InputError(
                f"the corpus is too short: it has {len(windows)} samples of data.seq_len={seq_len} tokens, "
                "which leaves none to train on"
            )
        self.vocab_size = vocab_size
        self.train = Subset(windows, range(train_count))
        self.held_out = Subset(windows, range(train_count, len(windows)))
