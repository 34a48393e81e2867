"""The host's side of paged attention. The kernels are exact attention's."""

import numpy as np

from heedful._core.operation import Wanted
from heedful._cpu.runtime.launch import Launcher
from heedful._cpu.runtime.plans import Plans, length_class
from heedful._cpu.runtime.programs import Program, Stage
from heedful._cpu.target import padded
from heedful._ops.attention.cpu import plan as exact
from heedful._ops.attention.cpu.job import DECODE_ROWS, ForwardJob
from heedful._ops.attention.cpu.plan import Packing, Work
from heedful._ops.attention.spec import AttentionCall
from heedful._ops.paged.spec import SIGNATURE, PagedCall

_ITEM_BYTES = 32 << 10  # of the queries and the sums of an item's heads, which should stay in the first-level cache


def _lengths(call: PagedCall, launcher: Launcher) -> Packing:
    queries, is_packed = call.q.shape[-2], call.q_bounds is not None
    if not launcher.runs_now:
        return Packing(queries, call.capacity, has_gaps=is_packed, is_known=not is_packed)
    keys = min(int(np.asarray(call.key_lengths).max(initial=0)), call.capacity)
    queries, has_gaps = exact.longest_and_gaps(call.q_bounds, queries) if is_packed else (queries, False)
    return Packing(queries, length_class(keys), has_gaps)


def heads_per_item(call: AttentionCall, work: Work, threads: int) -> int:
    """In decoding: the most that fit, and that leave each thread some items."""
    kv_heads, wanted_items = call.k.shape[-3], exact.ITEMS_PER_THREAD * threads if threads > 1 else 1
    most = _ITEM_BYTES // (4 * max(work.rows, 1) * (call.k.shape[-1] + call.v.shape[-1]))
    for heads in range(min(most, kv_heads), 1, -1):
        groups = work.problems // heads
        if kv_heads % heads == 0 and groups * exact.count_splits(work, groups, threads) >= wanted_items:
            return heads
    return 1


def _plan_decoding(call: AttentionCall, wanted: Wanted, threads: int, work: Work) -> Program:
    heads = heads_per_item(call, work, threads)
    groups = work.problems // heads if work.rows else 0
    splits = exact.count_splits(work, groups, threads)
    job = exact.job_for(ForwardJob, call, chunk_tiles=heads, splits=splits)
    stage = Stage(exact.DECODE, job, groups * splits, heads * padded(work.rows) * work.row_flops / splits)
    return Program([stage], exact.forward_results(call, wanted, work, work.problems, splits), threads)


def _plan(call: PagedCall, wanted: Wanted, threads: int, lengths: Packing) -> Program:
    dense = call.with_contiguous_types()
    work = exact.measure(dense, lengths)
    if work.rows <= DECODE_ROWS:
        program = _plan_decoding(dense, wanted, threads, work)
    else:
        program = exact.plan_forward(dense, wanted, threads, lengths)
    (stage,), (pages, page_size) = program.stages, call.k_pages.shape[-4:-2]
    job = stage.job.replace(k="k_pages", v="v_pages", k_length=call.capacity, page_size=page_size, page_count=pages)
    return program._replace(stages=[stage._replace(job=job)])


PLANS = Plans(SIGNATURE, _plan, backward=None, facts=_lengths)
