"""The dropout mask: a hash of (seed, query index, key index), so that every backend drops the same weights.

The functions work modulo 2**32, on Python integers or int64 arrays of any framework. With `word=np.uint32`, which
types their constants, they take uint32 arrays.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from heedful._core.arrays import Arrays

Word = Callable[[int], Any]
WORD = 0xFFFFFFFF
FIRST_FACTOR, SECOND_FACTOR = 0x85EBCA6B, 0xC2B2AE35  # those of MurmurHash3's finaliser
QUERY_STEP = 0x9E3779B9  # 2**32 over the golden ratio


def words_of(arrays: Arrays) -> tuple[Any, Word]:
    """The dtype that this framework hashes in, and the `word` that goes with it."""
    return (arrays.xp.int64, int) if arrays.has_int64() else (arrays.xp.uint32, np.uint32)


def mix(x: Any, word: Word = int) -> Any:
    x = (x ^ (x >> 16)) * word(FIRST_FACTOR) & word(WORD)
    x = (x ^ (x >> 13)) * word(SECOND_FACTOR) & word(WORD)
    return x ^ (x >> 16)


def fold(seed: Any) -> Any:
    """A 64-bit seed as 32 bits. One that fits already is unchanged."""
    return (seed & WORD) ^ mix((seed >> 32) & WORD)


def fold_array(arrays: Arrays, seeds: Any) -> Any:
    """`fold` for integers of any dtype."""
    xp, (dtype, word) = arrays.xp, words_of(arrays)
    words = xp.astype(seeds, dtype, copy=False)
    return fold(words) if arrays.has_int64() else xp.where(seeds < 0, words ^ word(mix(WORD)), words)


def spread(seed: Any, index: Any, word: Word) -> Any:
    """A folded scalar seed's value for the sample and head with this flat index."""
    return (mix(seed, word) + index) & word(WORD)


def threshold(dropout: float) -> int:
    return min(round(dropout * 2**32), WORD)


def keep_scale(dropout: float) -> float:
    return 0.0 if dropout == 1 else 1 / (1 - dropout)


def is_kept(seed: Any, query: Any, key: Any, dropout: float, word: Word) -> Any:
    # Each index is mixed on its own, so that a kernel pays only for the last two lines per weight.
    x = mix((mix(seed, word) + query * word(QUERY_STEP)) & word(WORD), word) ^ mix((key + 1) & word(WORD), word)
    x = x * word(FIRST_FACTOR) & word(WORD)
    return (x ^ (x >> 15)) * word(SECOND_FACTOR) & word(WORD) >= word(threshold(dropout))
