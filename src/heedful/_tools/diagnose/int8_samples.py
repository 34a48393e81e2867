"""The sample of a cache in int8, which no public function reaches without a model."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from heedful._core.operands import ArrayType
from heedful._cpu.runtime.layouts import result
from heedful._cpu.runtime.programs import Program, Stage
from heedful._frameworks.numpy import MEMORY
from heedful._ops.attention import attention
from heedful._ops.attention.cpu.int8 import plan as int8
from heedful._ops.attention.cpu.int8.layout import SEGMENT_KEYS
from heedful._ops.attention.cpu.job import ForwardJob
from heedful._ops.attention.cpu.plan import job_for
from heedful._ops.attention.int8_cache import Int8Cache
from heedful._ops.attention.spec import AttentionCall


def _plan_step(types: Mapping[str, ArrayType], threads: int, call: AttentionCall) -> Program:
    job = job_for(ForwardJob, call, chunk_tiles=1, segment_keys=SEGMENT_KEYS, is_cache=True)
    return Program([Stage(int8.DECODE, job, call.k.shape[1], 0)], {"out": result(call.q.shape)}, threads)


def through_int8_cache(q: Any, k: Any, v: Any, backend: str) -> Any:
    """For one sample in NumPy: the last tokens' attention, and the keys and values as they are read back."""
    if backend == "reference":
        return np.concatenate([attention(q, k, v, causal=True, backend=backend).ravel() * 8, k.ravel(), v.ravel()])
    call, keys = AttentionCall(MEMORY.type_of(q), MEMORY.type_of(k), MEMORY.type_of(v), right=0), k.shape[2]
    segments = {name: MEMORY.allocate(layout)[0] for name, layout in int8.segments_for(call).items()}
    cache, floats = Int8Cache(MEMORY, list(segments.values()), SEGMENT_KEYS), [np.empty_like(x) for x in (k, v)]
    for start, end in (0, keys - 3), (keys - 3, keys):
        cache.write([x[:, :, start:end] for x in (k, v)], k_bounds=np.array([[[[start, end]]]]))
    cache.read(floats, k_bounds=np.array([[[[0, keys]]]]))
    out = MEMORY.launch(_plan_step, {"q": q, **segments}, call)["out"]
    return np.concatenate([out.ravel() * 8, *(x.ravel() for x in floats)])  # at one size, so that each can fail
