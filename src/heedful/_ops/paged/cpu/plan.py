"""The host's side of paged attention. The kernels are exact attention's."""

from typing import Any

import numpy as np

from heedful._core.operation import Wanted
from heedful._core.strides import ceil_div
from heedful._cpu.products.choice import product_for
from heedful._cpu.runtime.launch import Launcher
from heedful._cpu.runtime.layouts import Result
from heedful._cpu.runtime.plans import Plans, length_class
from heedful._cpu.runtime.programs import Program, Stage
from heedful._cpu.target import padded
from heedful._ops.attention.cpu import plan as exact
from heedful._ops.attention.cpu.job import DECODE_ROWS, ForwardJob
from heedful._ops.attention.cpu.plan import Packing, Work
from heedful._ops.attention.spec import AttentionCall
from heedful._ops.paged.cpu.sharing import with_shared_pages
from heedful._ops.paged.spec import SIGNATURE, PagedCall

_LEAST_SHARED_KEYS = 256  # by two samples, for two more stages to pay


def shares_pages(table: Any, lengths: Any, page_size: int) -> bool:
    """For NumPy arrays: whether two neighbouring samples have so many earlier keys in common."""
    pages = ceil_div(_LEAST_SHARED_KEYS, page_size)
    if len(table) < 2 or table.shape[1] < pages or not (table[1:, 0] == table[:-1, 0]).any():
        return False
    is_long = lengths > pages * page_size
    return bool(((table[1:, :pages] == table[:-1, :pages]).all(1) & is_long[1:] & is_long[:-1]).any())


def _lengths(call: PagedCall, launcher: Launcher) -> Packing:
    queries, is_packed = call.q.shape[-2], call.q_bounds is not None
    if not launcher.runs_now:
        return Packing(queries, call.capacity, has_gaps=is_packed, is_known=not is_packed)
    keys = min(int(np.asarray(call.key_lengths).max(initial=0)), call.capacity)
    queries, has_gaps = exact.longest_and_gaps(call.q_bounds, queries) if is_packed else (queries, False)
    return Packing(queries, length_class(keys), has_gaps)


def _facts(call: PagedCall, launcher: Launcher) -> tuple[Packing, bool]:
    """And whether shared pages are read once."""
    lengths, is_plain = (
        _lengths(call, launcher),
        call.q_bounds is not None and len(call.q.shape) == 4 and call.alibi is None,
    )
    if not (launcher.runs_now and is_plain and call.left is None and lengths.queries == 1 and not lengths.has_gaps):
        return lengths, False
    return lengths, shares_pages(
        np.asarray(call.page_table)[:, 0, 0], np.asarray(call.key_lengths).ravel(), call.k_pages.shape[-3]
    )


def _heads_per_item(call: AttentionCall, work: Work, threads: int) -> int:
    """The most that leave each thread some items."""
    heads, wanted_items = exact.most_heads(call, work.rows), exact.ITEMS_PER_THREAD * threads if threads > 1 else 1
    while (
        heads > 1 and work.problems // heads * exact.count_splits(work, work.problems // heads, threads) < wanted_items
    ):
        heads = exact.most_heads(call, work.rows, heads - 1)
    return heads


def _plan_decoding(call: AttentionCall, wanted: Wanted, threads: int, work: Work) -> Program:
    heads = _heads_per_item(call, work, threads)
    groups = work.problems // heads if work.rows else 0
    splits = exact.count_splits(work, groups, threads)
    job = exact.job_for(ForwardJob, call, chunk_tiles=heads, splits=splits)
    stage = Stage(exact.DECODE, job, groups * splits, heads * padded(work.rows) * work.row_flops / splits)
    return Program([stage], exact.forward_results(call, wanted, work, work.problems, splits), threads)


def _plan(call: PagedCall, wanted: Wanted, threads: int, facts: tuple[Packing, bool]) -> Program:
    dense, (lengths, shares) = call.with_contiguous_types(), facts
    work = exact.measure(dense, lengths)
    if work.rows <= DECODE_ROWS:
        program = _plan_decoding(dense, wanted, threads, work)
    else:
        program = exact.plan_forward(dense, wanted, threads, lengths)
    (stage,), (pages, page_size) = program.stages, call.k_pages.shape[-4:-2]
    job = stage.job.replace(k="k_pages", v="v_pages", k_length=call.capacity, page_size=page_size, page_count=pages)
    stages, scratch = [stage._replace(job=job)], dict[str, Result]()
    if shares and work.rows <= DECODE_ROWS:
        stages, scratch = with_shared_pages(stages[0], exact.FORWARD[product_for(call.q.dtype)], threads)
    return program._replace(stages=stages, results={**program.results, **scratch})


PLANS = Plans(SIGNATURE, _plan, backward=None, facts=_facts)
