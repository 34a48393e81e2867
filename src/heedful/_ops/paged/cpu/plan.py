"""The host's side of paged attention. Many rows go to exact attention's tiled kernel, and few to `decode.py`."""

import numpy as np

from heedful._core.operation import Wanted
from heedful._core.signature import Takes
from heedful._cpu.runtime.kernel import Kernel
from heedful._cpu.runtime.launch import Launcher
from heedful._cpu.runtime.layouts import ELEMENT_BYTES
from heedful._cpu.runtime.plans import Plans, length_class
from heedful._cpu.runtime.programs import Program, Stage
from heedful._cpu.target import TARGET, padded
from heedful._ops.attention.cpu import plan as exact
from heedful._ops.attention.cpu.job import BLOCK_KEYS, STEP_KEYS, ForwardJob
from heedful._ops.attention.cpu.plan import Packing, Work
from heedful._ops.paged.cpu.job import MOST_BLOCK_ROWS, DecodeJob
from heedful._ops.paged.spec import SIGNATURE, PagedCall

DECODE = Kernel("heedful._ops.paged.cpu.decode", "paged_decode")
SINGLE = Kernel("heedful._ops.paged.cpu.decode", "paged_single")

_SINGLE_TAKES = Takes(SIGNATURE, "q_bounds left right scale heads_last")
_BLOCK_BYTES = TARGET.shape.cache_bytes // 4  # one block is read while the next arrives
_LEAST_BLOCK_KEYS = 32  # a multiple of every LANES. With fewer, starting each block costs more than longer runs save


def _lengths(call: PagedCall, launcher: Launcher) -> Packing:
    queries, is_packed = call.q.shape[-2], call.q_bounds is not None
    if not launcher.runs_now:
        return Packing(queries, call.capacity, has_gaps=is_packed, is_known=not is_packed)
    keys = min(int(np.asarray(call.key_lengths).max(initial=0)), call.capacity)
    queries, has_gaps = exact.longest_and_gaps(call.q_bounds, queries) if is_packed else (queries, False)
    return Packing(queries, length_class(keys), has_gaps)


def _heads_per_item(kv_heads: int, key_bytes: int, work: Work, threads: int) -> int:
    """The most whose block fits the cache, and that leave each thread some items."""
    wanted_items = exact.ITEMS_PER_THREAD * threads if threads > 1 else 1
    most = min(_BLOCK_BYTES // key_bytes, MOST_BLOCK_ROWS) // _LEAST_BLOCK_KEYS
    for heads in range(min(most, kv_heads), 1, -1):
        groups = work.problems // heads
        if kv_heads % heads == 0 and groups * exact.count_splits(work, groups, threads) >= wanted_items:
            return heads
    return 1


def _plan_decoding(call: PagedCall, wanted: Wanted, threads: int, work: Work) -> Program:
    dense, is_single = call.with_contiguous_types(), work.rows == 1 and not _SINGLE_TAKES.untaken(call)
    kv_heads, value_dim = call.v_pages.shape[-2:]
    key_bytes = (call.q.shape[-1] + value_dim) * ELEMENT_BYTES[call.q.dtype]  # with its value
    heads = _heads_per_item(kv_heads, key_bytes, work, threads)
    fitting = min(min(_BLOCK_BYTES // key_bytes, MOST_BLOCK_ROWS) // heads, BLOCK_KEYS if is_single else STEP_KEYS)
    schedule = DecodeJob(heads=heads, block_keys=max(fitting - fitting % _LEAST_BLOCK_KEYS, _LEAST_BLOCK_KEYS))

    groups = work.problems // heads if work.rows else 0
    splits = exact.count_splits(work, groups, threads)
    job = exact.job_for(ForwardJob, dense, chunk_tiles=heads, splits=splits, extension=schedule)
    item_flops = heads * padded(work.rows) * work.row_flops / splits
    stage = Stage(SINGLE if is_single else DECODE, job, groups * splits, item_flops)
    return Program([stage], exact.forward_results(dense, wanted, work, work.problems, splits), threads)


def _plan(call: PagedCall, wanted: Wanted, threads: int, lengths: Packing) -> Program:
    dense = call.with_contiguous_types()
    work = exact.measure(dense, lengths)
    if work.rows <= exact.DECODE_ROWS:
        program = _plan_decoding(call, wanted, threads, work)
    else:
        program = exact.plan_forward(dense, wanted, threads, lengths)
    (stage,), (pages, page_size) = program.stages, call.k_pages.shape[-4:-2]
    job = stage.job.replace(k="k_pages", v="v_pages", k_length=call.capacity, page_size=page_size, page_count=pages)
    return program._replace(stages=[stage._replace(job=job)])


PLANS = Plans(SIGNATURE, _plan, backward=None, facts=_lengths)
