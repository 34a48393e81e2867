"""The dropout mask: a hash of (seed, query index, key index), so that every backend drops the same weights.

The functions take Python integers or int64 arrays of any framework, and work modulo 2**32.
"""

from typing import Any

WORD = 0xFFFFFFFF
FIRST_FACTOR, SECOND_FACTOR = 0x85EBCA6B, 0xC2B2AE35  # those of MurmurHash3's finaliser
QUERY_STEP = 0x9E3779B9  # 2**32 over the golden ratio


def mix(x: Any) -> Any:
    x = (x ^ (x >> 16)) * FIRST_FACTOR & WORD
    x = (x ^ (x >> 13)) * SECOND_FACTOR & WORD
    return x ^ (x >> 16)


def fold(seed: Any) -> Any:
    """A 64-bit seed as 32 bits. One that fits already is unchanged."""
    return (seed & WORD) ^ mix((seed >> 32) & WORD)


def spread(seed: Any, index: Any) -> Any:
    """A scalar seed's value for the sample and head with this flat index."""
    return (mix(fold(seed)) + index) & WORD


def threshold(dropout: float) -> int:
    return min(round(dropout * 2**32), WORD)


def keep_scale(dropout: float) -> float:
    return 0.0 if dropout == 1 else 1 / (1 - dropout)


def is_kept(seed: Any, query: Any, key: Any, dropout: float) -> Any:
    # Each index is mixed on its own, so that a kernel pays only for the last two lines per weight.
    x = mix((mix(seed) + query * QUERY_STEP) & WORD) ^ mix((key + 1) & WORD)
    x = x * FIRST_FACTOR & WORD
    return (x ^ (x >> 15)) * SECOND_FACTOR & WORD >= threshold(dropout)
