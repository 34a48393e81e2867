"""The host's side of the delta rule: from a call's types to its results and jobs."""

import math
from collections.abc import Collection

from heedful._core.arrays import Array, Arrays
from heedful._core.operation import Wanted
from heedful._core.signature import gradients_in
from heedful._core.strides import ceil_div
from heedful._cpu.runtime.jobs import Numbers
from heedful._cpu.runtime.kernel import Kernel
from heedful._cpu.runtime.layouts import result
from heedful._cpu.runtime.plans import Plans, output_results, sum_copies
from heedful._cpu.runtime.programs import Program, Stage
from heedful._ops.delta.cpu.job import SEGMENT, STRIP, DeltaJob
from heedful._ops.delta.spec import SIGNATURE, DeltaCall

FORWARD = Kernel("heedful._ops.delta.cpu.forward", "delta_forward")
BACKWARD = Kernel("heedful._ops.delta.cpu.backward", "delta_backward")
_BACKWARD_COST = 6  # in forward passes
# Of one span's checkpoints. A sequence that is all one span is recomputed once less.
_SPAN_BYTES, _LEAST_SPAN_SEGMENTS = 8 << 20, 16


def _job(call: DeltaCall) -> DeltaJob:
    *batch, heads, length, value_dim = call.v.shape
    return DeltaJob(
        batch_shape=Numbers(batch[::-1]),
        batch_axes=len(batch),
        sequences=call.sequences,
        heads=heads,
        group=heads // call.q.shape[-3],
        length=length,
        dim=call.q.shape[-1],
        value_dim=value_dim,
        scale=call.scalar_scale,
        normalize_qk=call.normalize_qk,
        erases=call.erases,
    )


def _head_flops(call: DeltaCall) -> float:
    """Moving the state through memory takes as long as several tokens do."""
    return 8 * (call.q.shape[-2] / max(call.sequences, 1) + 4) * call.q.shape[-1] * call.v.shape[-1]


def forward_stage(call: DeltaCall, threads: int, **operands: str | None) -> Stage:
    heads = math.prod(call.v.shape[:-2]) * call.sequences
    parts = min(ceil_div(call.v.shape[-1], STRIP), threads // math.gcd(heads, threads) if heads < 2 * threads else 1)
    return Stage(FORWARD, _job(call).replace(parts=parts, **operands), heads * parts, _head_flops(call) / parts)


def _plan_forward(call: DeltaCall, wanted: Wanted, threads: int, facts: None) -> Program:
    results = output_results(SIGNATURE, call, wanted, zeroed=call.bounds is not None)
    return Program([forward_stage(call, threads)], results, threads)


def _plan_backward(call: DeltaCall, saved: Collection[str], wanted: Wanted, threads: int, facts: None) -> Program:
    """A gradient that is added to more than once is float32."""
    (*heads, length, value_dim), dim, has_gaps = call.v.shape, call.q.shape[-1], call.bounds is not None
    group, items = heads[-1] // call.q.shape[-3], math.prod(call.q.shape[:-2]) * call.sequences
    parts = max(min(ceil_div(value_dim, STRIP), threads // max(items, 1)), 1) if length >= SEGMENT else 1
    rows, key_dtype = parts * length, call.q.dtype if group == parts == 1 else "float32"
    of_keys = result((*call.q.shape[:-2], rows, dim), key_dtype, call.heads_last, has_gaps)
    results = {"d_q": of_keys, "d_k": of_keys, "d_v": result(call.v.shape, call.v.dtype, call.heads_last, has_gaps)}
    shapes = {
        "beta": (rows, 1),
        "log_decay": (rows, 1),
        "channel_log_decay": (rows, dim),
        "state": (call.sequences * dim, value_dim),
    }
    results |= {f"d_{name}": result((*heads, *shapes[name]), zeroed=has_gaps) for name in wanted}
    span = SEGMENT * max(_SPAN_BYTES // (4 * dim * (value_dim + -value_dim % STRIP)), _LEAST_SPAN_SEGMENTS)
    stage = Stage(
        BACKWARD,
        _job(call).replace(parts=parts, span=span),
        items * parts,
        _BACKWARD_COST * group * _head_flops(call) / parts,
    )
    return Program([stage], results, threads)


def _sum_parts(arrays: Arrays, call: DeltaCall, results: dict[str, Array], wanted: Wanted) -> dict[str, Array]:
    gradients = gradients_in(results)
    for name in gradients.keys() - {"v", "state"}:
        gradients[name] = sum_copies(arrays, gradients[name], call.q.shape[-2], call.heads_last and name in ("q", "k"))
    return gradients


PLANS = Plans(SIGNATURE, _plan_forward, _plan_backward, finish_gradients=_sum_parts)
