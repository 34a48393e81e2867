"""The stages in which a stack's queries attend to a cache, which each launch may find elsewhere and longer."""

import math
from typing import NamedTuple

from heedful._core.operands import ArrayType
from heedful._cpu.runtime.layouts import Result, result
from heedful._cpu.runtime.programs import Source, Stage
from heedful._cpu.target import padded
from heedful._ops.attention.cpu.job import ForwardJob
from heedful._ops.attention.cpu.plan import DECODE, DECODE_ROWS, ITEMS_PER_THREAD, SINGLE_FORWARD, job_for, tiled_stage
from heedful._ops.attention.spec import FARTHEST, AttentionCall
from heedful._ops.transformer.cpu.plan import any_strides

_LEAST_SPLIT_KEYS = 64


class Cached(NamedTuple):
    """Keys and values of shape (batch, heads, rows, head size)."""

    length: int  # of the rows that are seen; only roughly
    has_mask: bool
    bias: str | None  # the dtype of the scores' bias

    def sources(self, prefix: str, dtype: str) -> dict[str, Source]:
        """`rows` holds the first row that is seen, the end, and the first new row."""
        sources = {"keys": any_strides(dtype, 4), "values": any_strides(dtype, 4), "rows": Source("int64", 4, (3,), 8)}
        sources |= {"mask": any_strides("bool", 4)} if self.has_mask else {}
        sources |= {"bias": any_strides(self.bias, 4)} if self.bias else {}
        return {prefix + name: source for name, source in sources.items()}


def cache_stage(call: AttentionCall, cached: Cached, prefix: str, threads: int, results: dict[str, Result]) -> Stage:
    """`call` has the queries, the keys' heads and the options. The scratch that this needs goes into `results`."""
    (samples, heads, length, dim), kv_heads = call.q.shape, call.k.shape[1]
    keys = ArrayType(call.k.dtype, (samples, kv_heads, cached.length, dim))
    call, rows, problems = call._replace(k=keys, v=keys), length * heads // kv_heads, samples * kv_heads
    names = {"k": "keys", "v": "values", "k_bounds": "rows", "key_mask": "mask", "bias": "bias"}
    operands = {field: prefix + name for field, name in names.items()} | {"out": "q", "q_bounds": "bounds"}
    if rows > DECODE_ROWS:
        stage = tiled_stage(call, threads, **operands)
    else:
        splits = threads // math.gcd(problems, threads) if problems < ITEMS_PER_THREAD * threads else 1
        splits = max(min(splits, cached.length // _LEAST_SPLIT_KEYS), 1)
        if splits > 1:
            operands["partials"] = partials = f"partials in {splits}"
            results[partials] = result((problems * splits, rows, padded(dim) + 2))
            results["arrivals"] = result((problems,), "int64", zeroed=True)
        job = job_for(ForwardJob, call, chunk_tiles=1, splits=splits, **operands)
        kernel = SINGLE_FORWARD if rows == 1 and not call.softcap else DECODE
        stage = Stage(kernel, job, problems * splits, 4 * padded(rows) * dim * cached.length / splits)
    return stage._replace(job=stage.job.replace(k_length=FARTHEST))  # the caller has checked `rows`
