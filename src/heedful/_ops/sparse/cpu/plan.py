"""The host's side of attention over chosen keys."""

import math
from collections.abc import Collection

from heedful._core.arrays import Array, Arrays
from heedful._core.operation import Wanted
from heedful._core.signature import gradients_in
from heedful._core.strides import ceil_div
from heedful._cpu.runtime.jobs import Numbers
from heedful._cpu.runtime.kernel import Kernel
from heedful._cpu.runtime.layouts import ELEMENT_BYTES, result
from heedful._cpu.runtime.plans import Plans, output_results, sum_copies
from heedful._cpu.runtime.programs import FLOPS_PER_LAUNCH, Program, Stage
from heedful._cpu.target import TARGET
from heedful._ops.attention.cpu.plan import ITEMS_PER_THREAD
from heedful._ops.sparse.cpu.job import SparseJob
from heedful._ops.sparse.spec import SIGNATURE, SparseCall

FORWARD, BACKWARD = (Kernel("heedful._ops.sparse.cpu.passes", f"sparse_{name}") for name in ("forward", "backward"))
_MOST_COPIES = 8
_LEAST_HEADS = 4  # with fewer, reading a row takes as long


def _problems(call: SparseCall) -> int:
    return math.prod(call.k.shape[:-2])


def _stages(kernel: Kernel, call: SparseCall, products: int, parts: int) -> list[Stage]:
    (*batch, heads, queries, dim), (kv_heads, keys, value_dim) = call.q.shape, call.v.shape[-3:]
    group, chosen = heads // kv_heads, call.indices.shape[-1]
    sizes = {"q_length": queries, "k_length": keys, "chosen": chosen, "dim": dim, "value_dim": value_dim}
    job = SparseJob(
        batch_shape=Numbers(batch[::-1]),
        batch_axes=len(batch),
        kv_heads=kv_heads,
        group=group,
        scale=call.scalar_scale,
        softcap=call.softcap or 0.0,
        prefetches=keys * (dim + value_dim) * ELEMENT_BYTES[call.q.dtype] > TARGET.shape.cache_bytes,
        parts=parts,
        first_query=0,
        end_query=queries,
        **sizes,
    )
    query_flops = products * max(group, _LEAST_HEADS) * (chosen + 1) * (dim + value_dim)
    step = parts * (1 + int(FLOPS_PER_LAUNCH / query_flops))
    ranges = [(first, min(first + step, queries)) for first in range(0, queries, step)]
    return [
        Stage(
            kernel,
            job.replace(first_query=first, end_query=end),
            _problems(call) * parts,
            (end - first) * query_flops / parts,
        )
        for first, end in ranges
    ]


def _plan_forward(call: SparseCall, wanted: Wanted, threads: int, facts: None) -> Program:
    parts = max(min(ceil_div(ITEMS_PER_THREAD * threads, max(_problems(call), 1)), call.q.shape[-2]), 1)
    results = output_results(SIGNATURE, call, wanted)
    return Program(
        _stages(FORWARD, call, 2, parts), results, threads, upcoming=lambda: [BACKWARD] * ("stats" in wanted)
    )


def _plan_backward(call: SparseCall, saved: Collection[str], wanted: Wanted, threads: int, facts: None) -> Program:
    problems = max(_problems(call), 1)
    parts = 1 if problems >= ITEMS_PER_THREAD * threads else threads // math.gcd(problems, threads)
    parts = max(min(parts, _MOST_COPIES, call.q.shape[-2]), 1)
    results = {"d_q": result(call.q.shape, call.q.dtype, call.heads_last)}
    for name in "kv":
        *leading, keys, size = getattr(call, name).shape
        results[f"d_{name}"] = result((*leading, parts * keys, size), "float32", call.heads_last, zeroed=True)
    results |= {f"d_{name}": result((*call.q.shape[:-1], 1)) for name in wanted}
    return Program(_stages(BACKWARD, call, 5, parts), results, threads)


def _finish_gradients(arrays: Arrays, call: SparseCall, results: dict[str, Array], wanted: Wanted) -> dict[str, Array]:
    found = gradients_in(results)
    return found | {name: sum_copies(arrays, found[name], call.k.shape[-2], call.heads_last) for name in "kv"}


PLANS = Plans(SIGNATURE, _plan_forward, _plan_backward, finish_gradients=_finish_gradients)
