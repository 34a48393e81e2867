"""The host's side of attention in int8."""

import math
from collections.abc import Collection
from typing import Any, NoReturn

from heedful._core.operation import Wanted
from heedful._core.strides import ceil_div
from heedful._cpu.products.choice import PORTABLE, UNSIGNED, instruction_for, product_for
from heedful._cpu.runtime.jobs import Job
from heedful._cpu.runtime.kernel import variants_of
from heedful._cpu.runtime.layouts import Result, result
from heedful._cpu.runtime.plans import Plans, length_class
from heedful._cpu.runtime.programs import Program, Stage
from heedful._cpu.target import PANEL
from heedful._ops.attention.cpu import plan as exact
from heedful._ops.attention.cpu.int8.layout import ALIGNMENT, SEGMENT_KEYS, segment_bytes
from heedful._ops.attention.cpu.plan import ITEMS_PER_THREAD, Packing
from heedful._ops.attention.spec import SIGNATURE, AttentionCall

FORWARD, DECODE, CODE_ROWS, EXPAND_ROWS = (
    variants_of(f"heedful._ops.attention.cpu.{module}", name, [UNSIGNED])[UNSIGNED]
    for module, name in (
        ("forward", "attention_forward"),
        ("int8.decode", "attention_decode"),
        ("int8.coding", "code_rows"),
        ("int8.coding", "expand_rows"),
    )
)
NO_GRADIENTS = 'precision="int8" has no gradients, but {} requires one; detach it, or leave the precision None'
_FLOPS_PER_FEATURE = 100  # that is rounded
_SPEEDUP = 2  # about, over float32
# Measured, in the time of one pair in float32: what int8 saves for each pair, with a dot product and without; and what
# rounding costs.
_SAVED, _SAVED_OVER_BFLOAT16, _QUERY_COST, _KEY_COST = (0.6, 0.38), 0.16, 40, 75


def _pairs(call: AttentionCall, queries: float, keys: float) -> float:
    """About how many of one head's are multiplied."""
    overlap = min(queries, keys)
    pairs = queries * keys if call.right is None else overlap * min(keys - overlap / 2 + call.right, keys)
    return pairs if call.left is None or call.right is None else min(pairs, queries * (call.left + call.right + PANEL))


def why_no_gain(call: AttentionCall, dtype: str) -> str | None:
    """From int8, for a call on the CPU kernels; None if there is one. Packed sequences count by their mean length."""
    (heads, queries, dim), (kv_heads, keys, value_dim) = call.q.shape[-3:], call.v.shape[-3:]
    if instruction_for(UNSIGNED) == PORTABLE:
        return "this processor has no instruction that multiplies int8"
    if dim < ALIGNMENT or value_dim < ALIGNMENT:
        return f"its heads are smaller than {ALIGNMENT}, so the products are little of its time"
    queries, keys = queries / max(call.sequences, 1), length_class(keys) / max(call.sequences, 1)
    saved = (
        _SAVED[instruction_for(UNSIGNED) == "vpmaddubsw"] if product_for(dtype) == "float32" else _SAVED_OVER_BFLOAT16
    )
    saved *= heads // kv_heads * _pairs(call, queries, keys) * (1 if dim >= 2 * ALIGNMENT else 0.6)
    if saved <= _QUERY_COST * queries * (heads // kv_heads) + _KEY_COST * keys:
        return "its queries see so few keys, or are so few, that rounding would cost more than int8 saves"
    return None


def segments_for(call: AttentionCall) -> dict[str, Result]:
    """Scratch for all of its keys and values."""
    *problems, keys, value_dim = call.v.shape
    sizes = segment_bytes(SEGMENT_KEYS, call.k.shape[-1], value_dim)
    shapes = ((*problems, keys // SEGMENT_KEYS + call.sequences, size) for size in sizes)
    return {name: result(shape, "uint8") for name, shape in zip(("coded_keys", "coded_values"), shapes, strict=True)}


def coding_stage(job: Job, keys: int, threads: int) -> Stage:
    """For the attention that has this job, if each of its problems has about so many keys to round."""
    given: dict[str, Any] = job.contents
    problems = math.prod(given["batch_shape"]) * given["sequences"] * given["kv_heads"]
    splits = max(min(ceil_div(keys, given["segment_keys"]), ceil_div(ITEMS_PER_THREAD * threads, max(problems, 1))), 1)
    flops = _FLOPS_PER_FEATURE * keys * (given["dim"] + given["value_dim"]) / splits
    return Stage(CODE_ROWS, job.replace(chunk_tiles=0, splits=splits), problems * splits, flops)


def in_int8(tiled: Stage, **fields: Any) -> Stage:
    """From the stage of the same attention at full precision."""
    job = tiled.job.replace(**{"segment_keys": SEGMENT_KEYS} | fields)
    return Stage(FORWARD, job, tiled.items, tiled.item_flops / _SPEEDUP)


def _plan_forward(call: AttentionCall, wanted: Wanted, threads: int, packing: Packing | None) -> Program:
    program = exact.plan_forward(call, wanted, threads, packing)
    stage = in_int8(program.stages[0], k_length=call.k.shape[-2])
    coding = coding_stage(stage.job, exact.measure(call, packing).keys, threads)
    return Program([coding, stage], {**program.results, **segments_for(call)}, threads)


def _refuse_backward(call: Any, saved: Collection[str], wanted: Wanted, threads: int, packing: Any) -> NoReturn:
    raise ValueError(NO_GRADIENTS.format("an input"))


PLANS = Plans(SIGNATURE, _plan_forward, _refuse_backward, exact.PLANS.facts, raise_faults=exact.PLANS.raise_faults)
