"""The dropout hash of `_core/dropout.py`."""

import triton
import triton.language as tl

from heedful._core import dropout
from heedful._gpu.operands import Lanes
from heedful._ops.attention.triton.job import AttentionJob, Problem
from heedful._ops.attention.triton.scores import by_key, by_query, per_head

_FIRST, _SECOND, _STEP = map(tl.constexpr, (dropout.FIRST_FACTOR, dropout.SECOND_FACTOR, dropout.QUERY_STEP))


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * _FIRST
    x = (x ^ (x >> 13)) * _SECOND
    return x ^ (x >> 16)


@triton.jit
def is_kept(job: AttentionJob, problem: Problem, rows: Lanes, keys: Lanes, owns_keys: tl.constexpr) -> tl.tensor:
    seed, query, key = per_head(job.seeds, problem, rows).to(tl.uint32), rows.place, keys.place + 1
    if job.first_query is not None:
        query += job.first_query
    if job.first_key is not None:
        key += job.first_key
    query = _mix(_mix(seed) + query.to(tl.uint32) * _STEP)
    x = (by_query(query, owns_keys) ^ by_key(_mix(key.to(tl.uint32)), owns_keys)) * _FIRST
    return (x ^ (x >> 15)) * _SECOND >= (tl.cast(job.drop_below, tl.int64) + 2**31).to(tl.uint32)
