"""The host's side of attention: from a call's types to its results, work items and jobs."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from heedful._core import dropout
from heedful._core.arrays import Array
from heedful._core.functions.faults import ERRORS, report_of
from heedful._core.functions.language import has_checks
from heedful._core.operands import ArrayType
from heedful._core.operation import Wanted
from heedful._core.signature import Takes
from heedful._core.strides import ceil_div
from heedful._cpu.products.choice import product_for
from heedful._cpu.runtime.jobs import RUN_TIME_LENGTH, Callee, Numbers
from heedful._cpu.runtime.kernel import Kernel, kernel_from, variants_of
from heedful._cpu.runtime.launch import Launcher
from heedful._cpu.runtime.layouts import Result, result
from heedful._cpu.runtime.plans import LENGTH_STEP, Plans, output_results, tangent_results
from heedful._cpu.runtime.programs import FLOPS_PER_LAUNCH, Program, Stage
from heedful._cpu.target import PANEL, TARGET, padded
from heedful._ops.attention.cpu.job import (
    BLOCK_KEYS,
    DECODE_ROWS,
    AttentionJob,
    BackwardJob,
    ForwardJob,
    SummaryJob,
    TangentJob,
)
from heedful._ops.attention.spec import FARTHEST, SIGNATURE, AttentionCall

_TILED_PRODUCTS = "float32", "bfloat16"
FORWARD = variants_of("heedful._ops.attention.cpu.forward", "attention_forward", _TILED_PRODUCTS)
DECODE = Kernel("heedful._ops.attention.cpu.decode", "attention_decode")
BACKWARD = variants_of("heedful._ops.attention.cpu.backward", "attention_backward", _TILED_PRODUCTS)
SINGLE_BACKWARD = Kernel("heedful._ops.attention.cpu.single", "single_backward")
TANGENTS = Kernel("heedful._ops.attention.cpu.forward_mode", "attention_tangents")
HESSIAN = Kernel("heedful._ops.attention.cpu.forward_mode", "attention_hessian")
SUMMARY = Kernel("heedful._ops.attention.cpu.summary", "summarize_mask")

_LEAST_SPLIT_KEYS = LENGTH_STEP
ITEMS_PER_THREAD = 4  # enough that the threads finish close together
_ITEM_BYTES = 32 << 10
_WINDOW_TILES = 4  # in a chunk whose tiles see different keys
_MASK_FLOPS = 20  # about what could be done while a mask function decides one pair
_TABLE_COPY_BYTES = 32 << 20  # for all the copies of a captured table's gradient, unless it is so large itself
UNBOUNDED = 2 * FARTHEST
_SINGLE_TAKES = Takes(
    SIGNATURE, "bias key_mask offsets seeds q_offset left right scale dropout first_query first_key heads_last"
)
AnyJob = TypeVar("AnyJob", bound=AttentionJob)


class Packing(NamedTuple):
    """What planning needs to know about the values of `cu_seqlens`."""

    queries: int  # in the longest sequence
    keys: int
    has_gaps: bool  # some rows may belong to no sequence, so that no kernel writes their results
    is_known: bool = True  # if not, `queries` is a bound and `keys` a guess


class Work(NamedTuple):
    problems: int
    rows: int  # of the largest problem, as are the keys
    keys: int
    row_flops: int  # for one row's two forward products
    has_gaps: bool


def longest_and_gaps(bounds: Array, total: int) -> tuple[int, bool]:
    values = np.clip(np.asarray(bounds), 0, total)  # unchecked when traced; the kernel clamps them as well
    lengths = np.diff(values)
    has_gaps = values[..., 0].any() or (lengths < 0).any() or (values[..., -1] < total).any()
    return int(lengths.max(initial=0)), bool(has_gaps)


def _packing(call: AttentionCall, launcher: Launcher) -> Packing | None:
    if call.q_bounds is None:
        return None
    if not launcher.runs_now:
        return Packing(call.q.shape[-2], ceil_div(call.k.shape[-2], max(call.sequences, 1)), True, is_known=False)
    queries, q_has_gaps = longest_and_gaps(call.q_bounds, call.q.shape[-2])
    keys, k_has_gaps = longest_and_gaps(call.k_bounds, call.k.shape[-2])
    return Packing(queries, keys, q_has_gaps or k_has_gaps)


def measure(call: AttentionCall, packing: Packing | None) -> Work:
    *batch, heads, queries, dim = call.q.shape
    kv_heads, keys, value_dim = call.v.shape[-3:]
    queries, keys, has_gaps = packing[:3] if packing else (queries, keys, False)
    seen = keys if call.left is None or call.right is None else min(keys, call.left + call.right + PANEL)
    problems = math.prod(batch) * call.sequences * kv_heads
    return Work(problems, queries * (heads // kv_heads), keys, 2 * (seen + 1) * (dim + value_dim), has_gaps)


def _is_single(call: AttentionCall, work: Work) -> bool:
    return work.rows == 1 and not _SINGLE_TAKES.untaken(call)


def _routine(purpose: str, text: str) -> Kernel | Callee:
    return kernel_from("heedful._ops.attention.cpu.lowering", f"{purpose}_routine", text) if text else Callee()


def _function_fields(call: AttentionCall) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for role, purpose, text in ("score", "scores", call.score_mod), ("mask", "mask", call.mask_mod):
        if text:
            fields[f"{role}_routine"] = _routine(purpose, text)
            fields[f"last_{role}_float"] = getattr(call, f"{role}_floats").shape[-1] - 1
            fields[f"last_{role}_integer"] = getattr(call, f"{role}_integers").shape[-1] - 1
    return fields | dict(zip(("cell_queries", "cell_keys"), call.block_shape, strict=False))


def job_for(kind: type[AnyJob], call: AttentionCall, **schedule: Any) -> AnyJob:
    *batch, heads, q_length, dim = call.q.shape
    kv_heads, k_length, value_dim = call.v.shape[-3:]
    return kind(
        batch_shape=Numbers(batch[::-1]),
        batch_axes=len(batch),
        sequences=call.sequences,
        kv_heads=kv_heads,
        group=heads // kv_heads,
        q_length=q_length,
        k_length=k_length,
        dim=dim,
        value_dim=value_dim,
        align_ends=call.q_offset is None,
        q_offset=call.q_offset or 0,
        left=UNBOUNDED if call.left is None else call.left,
        right=UNBOUNDED if call.right is None else call.right,
        scale=call.scalar_scale,
        softcap=call.softcap or 0.0,
        drop_below=dropout.threshold(call.dropout),
        keep_scale=dropout.keep_scale(call.dropout),
        first_query=call.first_query or 0,
        first_key=call.first_key or 0,
        **_function_fields(call),
        **schedule,
    )


def _cut_rows(rows: int, row_floats: int, row_flops: float, least_chunks: int) -> tuple[int, int]:
    """The tiles per chunk and the number of chunks: even in size, and as large as fits the cache and one launch."""
    tiles = ceil_div(rows, PANEL)
    if tiles <= 1:
        return 1, 1
    most_rows = min(TARGET.shape.cache_bytes // (4 * row_floats), int(FLOPS_PER_LAUNCH / row_flops))
    chunks = max(ceil_div(tiles, max(most_rows // PANEL, 1)), least_chunks)
    chunk_tiles = ceil_div(tiles, chunks)
    return chunk_tiles, ceil_div(tiles, chunk_tiles)


def count_splits(work: Work, items: int, threads: int) -> int:
    """Into how many shares to cut the keys of each of these items, so that the threads stay busy."""
    if threads == 1 or items == 0:
        return 1
    return max(min(work.keys // _LEAST_SPLIT_KEYS, ceil_div(ITEMS_PER_THREAD**2 * threads, items)), 1)


def most_heads(call: AttentionCall, rows: int, limit: int = FARTHEST) -> int:
    """For one item of the decoding kernel: so many that their queries and sums stay in the first-level cache."""
    kv_heads, fitting = call.k.shape[-3], _ITEM_BYTES // (4 * max(rows, 1) * (call.k.shape[-1] + call.v.shape[-1]))
    return next(heads for heads in range(max(min(fitting, kv_heads, limit), 1), 0, -1) if kv_heads % heads == 0)


def forward_results(call: AttentionCall, wanted: Wanted, work: Work, chunks: int, splits: int) -> dict[str, Result]:
    """The outputs, and the scratch in which the splits of each chunk meet. `chunks` counts those of all problems."""
    results = output_results(SIGNATURE, call, wanted, zeroed=work.has_gaps)
    if work.has_gaps and "lse" in results:
        results["lse"] = results["lse"]._replace(fill=-math.inf)
    if splits > 1:
        results["partials"] = result((chunks * splits, min(work.rows, PANEL), padded(call.v.shape[-1]) + 2))
        results["arrivals"] = result((chunks,), "int64", zeroed=True)
    return results


def plan_forward(call: AttentionCall, wanted: Wanted, threads: int, packing: Packing | None) -> Program:
    work, value_dim = measure(call, packing), call.v.shape[-1]
    wanted_items = ITEMS_PER_THREAD * threads if threads > 1 else 1
    least_chunks = ceil_div(wanted_items, max(work.problems, 1))
    if call.mask_mod:
        least_chunks = max(least_chunks, ceil_div(work.rows, _WINDOW_TILES * PANEL))
    chunk_tiles, chunks = _cut_rows(work.rows, call.q.shape[-1] + value_dim, work.row_flops, least_chunks)
    items = work.problems * chunks if work.rows else 0
    splits = count_splits(work, items, threads) if chunk_tiles == 1 else 1
    if packing and not packing.is_known and splits == 1 and items:
        # Items for the longest possible sequence would nearly all be empty. With fewer, each item repeats until
        # its sequence ends.
        chunks = min(chunks, ceil_div(wanted_items, work.problems // call.sequences))
        items = work.problems * chunks
    results = forward_results(call, wanted, work, items, splits)
    if has_checks(call.score_mod) or has_checks(call.mask_mod):
        results["faults"] = result((2,), "int64", zeroed=True)
    job = job_for(ForwardJob, call, chunk_tiles=chunk_tiles, chunks=chunks, splits=splits)
    # The backward pass must recompute the very same scores, and the decoding kernel adds in another order.
    is_few = _is_single(call, work) or (work.rows <= DECODE_ROWS and "stats" not in wanted)
    kernel = DECODE if is_few else FORWARD[product_for(call.q.dtype)]
    item_flops = padded(min(work.rows, chunk_tiles * PANEL)) * work.row_flops / splits
    stage = Stage(kernel, job.replace(k_length=RUN_TIME_LENGTH), items * splits, item_flops)
    backward = SINGLE_BACKWARD if is_few else BACKWARD[product_for(call.q.dtype)]
    return Program([stage], results, threads, upcoming=lambda: [backward] if "stats" in wanted else [])


def _raise_faults(call: AttentionCall, faults: Array) -> None:
    for name, pair in zip(("score_mod", "mask_mod"), faults.tolist(), strict=True):
        if pair:
            error, message = report_of(name, getattr(call, name))
            raise ERRORS[error](message.format(*divmod(pair - 1, 2**32)))


def tiled_stage(call: AttentionCall, threads: int) -> Stage:
    """The forward pass for a program of someone else's. A sample's bits depend on neither the batch nor the threads."""
    work, row_floats = measure(call, None), call.q.shape[-1] + call.v.shape[-1]
    least_chunks = ceil_div(ITEMS_PER_THREAD * threads, work.problems) if threads > 1 else 1
    chunk_tiles, chunks = _cut_rows(work.rows, row_floats, work.row_flops, least_chunks)
    if call.left is not None:  # a chunk's first row then decides where its blocks of keys start
        chunk_tiles, chunks = _WINDOW_TILES, ceil_div(work.rows, _WINDOW_TILES * PANEL)
    job = job_for(ForwardJob, call, chunk_tiles=chunk_tiles, chunks=chunks)
    item_flops = padded(min(work.rows, chunk_tiles * PANEL)) * work.row_flops
    return Stage(FORWARD[product_for(call.q.dtype)], job, work.problems * chunks, item_flops)


def _bias_groups(call: AttentionCall, gradient_shapes: Sequence[Sequence[int]]) -> tuple[Numbers, int]:
    """The problems, ordered so that those that add to the same gradients are neighbours; and how many do."""
    shape = call.k.shape[:-2]
    if not gradient_shapes:
        return Numbers(), 1
    shared = [axis for axis, size in enumerate(shape) if size > 1 and any(x[axis] == 1 for x in gradient_shapes)]
    separate = [axis for axis in range(len(shape)) if axis not in shared]
    order = np.arange(math.prod(shape)).reshape(shape).transpose(separate + shared)
    return Numbers(order.ravel().tolist()), math.prod(shape[axis] for axis in shared)


def _count_parts(bias_groups: int, work: Work, threads: int) -> int:
    """The fewest parts that keep the threads nearly as busy as any number would."""
    most = max(min(ceil_div(work.rows, PANEL), ceil_div(work.keys, BLOCK_KEYS), threads), 1)
    busy = [bias_groups * parts / ceil_div(bias_groups * parts, threads) for parts in range(1, most + 1)]
    return next(parts for parts, value in enumerate(busy, 1) if value >= 0.85 * max(busy))


def _bias_gradient(call: AttentionCall) -> Result:
    rows = call.q.shape[:-1]
    # Items that differ in their keys would meet in a bias that is constant along the keys, unless its rows differ.
    shape = (*rows, 1) if call.bias.shape[-1] == 1 else call.bias.shape
    written_once = shape == (*rows, call.k.shape[-2])
    return result(shape, call.bias.dtype if written_once else "float32", zeroed=True)


def _table_copies(call: AttentionCall, threads: int) -> tuple[Sequence[int], int]:
    """The problems that have a copy of the table's gradient, as a shape; and in how many parts at most."""
    table_bytes, problems = 4 * call.score_floats.shape[-1], call.k.shape[:-2]
    if table_bytes * max(math.prod(problems), 2 * threads) <= _TABLE_COPY_BYTES:
        return problems, threads
    return call.score_floats.shape[:-2], max(_TABLE_COPY_BYTES // table_bytes, 2)


def _plan_backward(
    call: AttentionCall, saved: Collection[str], wanted: Wanted, threads: int, packing: Packing | None
) -> Program:
    """Or with tangents among the `saved`, the gradients' tangents. What is added to more than once is float32."""
    is_second = "t_out" in saved
    work, rows, dtype = measure(call, packing), call.q.shape[:-1], call.q.dtype
    d_bias = _bias_gradient(call) if "bias" in wanted else None
    copies, most_parts = _table_copies(call, threads) if "score_floats" in wanted else (None, threads)
    order, bias_group_size = _bias_groups(call, [shape for shape in (d_bias and d_bias.shape, copies) if shape])
    bias_groups = work.problems // bias_group_size
    parts = min(_count_parts(bias_groups, work, threads), most_parts) if bias_groups else 1
    row_floats = (5 if is_second else 3) * call.q.shape[-1] + 2 * call.v.shape[-1]
    row_flops = (5 if is_second else 2.5) * max(bias_group_size, 1) * work.row_flops / parts
    chunk_tiles, chunks = _cut_rows(work.rows, row_floats, row_flops, 1 if parts == 1 else ITEMS_PER_THREAD * parts)
    results = {
        "d_q": result(call.q.shape, dtype if parts == 1 else "float32", call.heads_last, work.has_gaps),
        "d_k": result(call.k.shape, dtype if chunks == 1 else "float32", call.heads_last, work.has_gaps),
        "d_v": result(call.v.shape, dtype if chunks == 1 else "float32", call.heads_last, work.has_gaps),
    }
    optional = {"bias": d_bias, "scales": result((*rows, parts), zeroed=True), "sinks": result((*rows, 1), zeroed=True)}
    optional["score_floats"] = result((*copies, parts, call.score_floats.shape[-1]), zeroed=True) if copies else None
    results |= {f"d_{name}": gradient for name, gradient in optional.items() if gradient and name in wanted}
    job = job_for(TangentJob if is_second else BackwardJob, call, chunk_tiles=chunk_tiles, chunks=chunks, parts=parts)
    routine = _routine("hessian" if is_second else "gradients", call.score_mod)
    job = job.replace(problem_order=order, bias_group_size=bias_group_size, backward_routine=routine)
    if is_second:
        job = job.replace(tangent_routine=_routine("tangents", call.score_mod))

    chunk_flops = padded(min(work.rows, chunk_tiles * PANEL)) * row_flops + 1
    item_chunks = min(1 + int(FLOPS_PER_LAUNCH / chunk_flops), ceil_div(chunks, parts))
    jobs = [
        job.replace(rotation=rotation, first_chunk=first, end_chunk=min(first + item_chunks * parts, chunks))
        for rotation in range(parts)
        for first in range(0, chunks, item_chunks * parts)
    ]
    kernel = HESSIAN if is_second else SINGLE_BACKWARD if _is_single(call, work) else BACKWARD[product_for(dtype)]
    return Program(
        [Stage(kernel, job, bias_groups * parts, item_chunks * chunk_flops) for job in jobs], results, threads
    )


def _plan_tangents(call: AttentionCall, threads: int, packing: Packing | None) -> Program:
    work = measure(call, packing)
    least_chunks = ceil_div(ITEMS_PER_THREAD * threads, max(work.problems, 1)) if threads > 1 else 1
    row_floats, row_flops = 2 * call.q.shape[-1] + call.v.shape[-1], 2.5 * work.row_flops
    chunk_tiles, chunks = _cut_rows(work.rows, row_floats, row_flops, least_chunks)
    routine = _routine("tangents", call.score_mod)
    job = job_for(TangentJob, call, chunk_tiles=chunk_tiles, chunks=chunks, tangent_routine=routine)
    stage = Stage(TANGENTS, job, work.problems * chunks if work.rows else 0, chunk_tiles * PANEL * row_flops)
    return Program([stage], tangent_results(SIGNATURE, call, zeroed=work.has_gaps), threads)


def plan_summary(
    tables: Mapping[str, ArrayType], threads: int, text: str, sizes: Sequence[int], block_shape: Sequence[int]
) -> Program:
    (batch, heads, queries, keys), (height, width) = sizes, block_shape
    rows, columns = ceil_div(queries, height), ceil_div(keys, width)
    job = SummaryJob(
        routine=_routine("mask", text),
        last_float=tables["floats"].shape[-1] - 1,
        last_integer=tables["integers"].shape[-1] - 1,
        heads=heads,
        q_length=queries,
        k_length=keys,
        cell_queries=height,
        cell_keys=width,
        rows=rows,
        columns=columns,
    )
    stage = Stage(SUMMARY, job, batch * heads * rows, _MASK_FLOPS * height * keys)
    return Program([stage], {"blocks": result((batch, heads, rows, 2 * columns), "bool")}, threads)


PLANS = Plans(
    SIGNATURE,
    plan_forward,
    _plan_backward,
    _packing,
    growing_axis="keys",
    tangents=_plan_tangents,
    raise_faults=_raise_faults,
)
