"""The kernel for a few queries against a long cache, where reading the cache is the cost.

A handful of rows would leave most lanes of a panel idle, so both products put the head dimension in the lanes and
read the cache where it lies. Scores still land in a panel, and share all that follows with the forward kernel.
"""

from heedful._kernels.cpu.attention.blocks import keys_address, select_block, select_slots, stage
from heedful._kernels.cpu.attention.job import BLOCK_KEYS, AttentionJob
from heedful._kernels.cpu.attention.scores import finish_scores
from heedful._kernels.cpu.attention.softmax import finish_tile, softmax_step, start_item
from heedful._kernels.cpu.attention.tiles import read_rows
from heedful._kernels.cpu.attention.workspace import Tile, Workspace, kernel_over, tile_at
from heedful._kernels.cpu.jobs import FLOAT32, Operand
from heedful._kernels.cpu.simd.dtypes import element_bytes
from heedful._kernels.cpu.simd.language import helper, inline
from heedful._kernels.cpu.simd.matmul import matmul
from heedful._kernels.cpu.simd.memory import CACHE_LINE, Floats, prefetch
from heedful._kernels.cpu.simd.vectors import fma, load, smaller, splat, store, store_sums
from heedful._kernels.cpu.target import LANES, PANEL

_STEP_KEYS = 32


@helper
def _float_rows(job: AttentionJob, work: Workspace, spare: Floats, operand: Operand, count: int) -> tuple[Floats, int]:
    """The seen keys or values as float32 rows, with their stride: in place if possible, or else in `spare`."""
    dense = operand.dtype == FLOAT32 and operand.column_stride == 4 and operand.row_stride % 4 == 0
    if dense and count % LANES == 0 and work.slot_keys[work.slot_count - 1] - work.slot_keys[0] < work.slot_count:
        address = keys_address(job, work, operand) + work.slot_keys[work.first_slot] * operand.row_stride
        return Floats(address), operand.row_stride // 4
    stage(job, work, spare, operand, count)
    stride = count + -count % LANES
    return spare + work.first_slot * stride, stride


@inline
def _prefetch_row(operand: Operand, address: int, count: int) -> None:
    for offset in range(0, count * element_bytes(operand.dtype), CACHE_LINE):
        prefetch(address + offset)


@helper
def _dot_products(job: AttentionJob, work: Workspace, tile: Tile) -> None:
    keys, stride = _float_rows(job, work, work.keys, job.k, job.dim)
    dim, last = work.dim, work.seen - 1
    next_keys = keys_address(job, work, job.k) + (work.block_start + _STEP_KEYS) * job.k.row_stride
    next_values = keys_address(job, work, job.v) + (work.block_start + _STEP_KEYS) * job.v.row_stride
    for slot in range(0, work.seen, 4):
        for ahead in range(slot, slot + 4):
            _prefetch_row(job.k, next_keys + ahead * job.k.row_stride, job.dim)
            _prefetch_row(job.v, next_values + ahead * job.v.row_stride, job.value_dim)
        # Past the end, repeat the last key; those scores are never read.
        key_a, key_b = keys + slot * stride, keys + smaller(slot + 1, last) * stride
        key_c, key_d = keys + smaller(slot + 2, last) * stride, keys + smaller(slot + 3, last) * stride
        for lane in range(tile.count):
            query = tile.q + lane * dim
            a = b = c = d = splat(0.0)
            for column in range(0, dim, LANES):
                x = load(query, column)
                a, b = fma(x, load(key_a, column), a), fma(x, load(key_b, column), b)
                c, d = fma(x, load(key_c, column), c), fma(x, load(key_d, column), d)
            store_sums(work.scores + (slot * PANEL + lane), PANEL, a, b, c, d)


@helper
def _add_values(job: AttentionJob, work: Workspace, tile: Tile) -> None:
    width = work.value_dim
    for lane in range(tile.count):
        if work.keep[lane] != 1:
            for index in range(lane * width, (lane + 1) * width, LANES):
                store(tile.sums, index, load(tile.sums, index) * splat(work.keep[lane]))
    values, stride = _float_rows(job, work, work.values, job.v, job.value_dim)
    matmul(tile.sums, width, work.ones, work.scores, 1, PANEL, values, stride, tile.count, width, work.seen)


@helper
def _decode(job: AttentionJob, work: Workspace, item: int) -> None:
    start_item(job, work, item)
    if work.tile_count == 0:
        return
    tile = tile_at(work, 0)
    read_rows(job, work, tile, tile.q, job.q, 0, job.dim, tile.scales)
    for start in range(work.first_key, work.end_key, _STEP_KEYS):
        select_block(job, work, start, smaller(start + _STEP_KEYS, work.end_key))
        if select_slots(job, work, tile):
            _dot_products(job, work, tile)
            finish_scores(job, work, tile)
            softmax_step(job, work, tile)
            _add_values(job, work, tile)
    finish_tile(job, work, tile, tile.sums, item)


attention_decode = kernel_over(_decode)
