"""Encoding a chunk for storage: raw, compressed, or as its difference from a chunk of the base."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import zstandard
from numpy.typing import NDArray

Encoding = Literal["raw", "compressed", "difference", "same"]
Buffer = bytes | memoryview

_SAMPLE_STRIDE = 61  # a prime, so that the sample does not follow one column of a matrix
_MAX_COMPRESSED_RATIO = 0.97  # a chunk that compresses less well than this is stored raw
# Floats have a skewed byte distribution but few repeats, so these parameters use only entropy coding and long
# matches. Searching for short matches doubles the time and increases the size.
_COMPRESSION_PARAMETERS = zstandard.ZstdCompressionParameters.from_level(1, min_match=7, hash_log=6)


def encode(chunk: Buffer, item_size: int, base: Buffer | None) -> tuple[Encoding, Buffer]:
    """Return the encoding that is smallest on a sample of `chunk`, and the encoded bytes."""
    candidates: dict[Encoding, NDArray[Any]] = {"compressed": _view_words(chunk, item_size)}
    if base is not None:
        # Close floats are close as integers. Zigzag encoding moves the sign of the difference to the lowest
        # bit, so that the high bytes are mostly zero.
        difference = (candidates["compressed"] - _view_words(base, item_size)).view(f"<i{min(item_size, 8)}")
        signs = difference >> (8 * difference.itemsize - 1)
        difference <<= 1
        difference ^= signs
        candidates["difference"] = difference
    best = min(candidates, key=lambda name: len(_compress(candidates[name][::_SAMPLE_STRIDE].copy())))
    stored = _compress(candidates[best])
    return (best, stored) if len(stored) < _MAX_COMPRESSED_RATIO * len(chunk) else ("raw", chunk)


def decode(encoding: Encoding, stored: Buffer, item_size: int, read_base: Callable[[], Buffer]) -> Buffer:
    """Invert `encode`. The caller must have verified the checksum of `stored`."""
    if encoding in ("raw", "same"):
        return stored if encoding == "raw" else read_base()
    planes = np.frombuffer(zstandard.decompress(stored), np.uint8).reshape(min(item_size, 8), -1)
    words = _view_words(np.stack(list(planes), axis=1).data, item_size)
    if encoding == "difference":
        words = _view_words(read_base(), item_size) + ((words >> 1) ^ -(words & 1))
    return words.view(np.uint8).data


def _view_words(data: Buffer, item_size: int) -> NDArray[Any]:
    return np.frombuffer(data, f"<u{min(item_size, 8)}")


def _compress(words: NDArray[Any]) -> bytes:
    """Compress `words` as one zstd frame of byte planes: byte 0 of every word, then byte 1, and so on."""
    frame = zstandard.ZstdCompressor(compression_params=_COMPRESSION_PARAMETERS).compressobj(
        size=words.nbytes
    )
    blocks, plane = [], np.empty(len(words), np.uint8)
    for shift in range(0, 8 * words.itemsize, 8):
        np.right_shift(words, shift, out=plane, casting="unsafe")  # faster than a strided copy
        # Flushing gives each plane its own blocks, and therefore its own entropy tables.
        blocks += [frame.compress(plane.data), frame.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)]
    return b"".join([*blocks, frame.flush()])
