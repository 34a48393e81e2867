"""The kernel for a few queries against a long cache, where reading the cache is the cost.

A handful of rows would leave most lanes of a panel idle, so both products put the head dimension in the lanes and
read the cache where it lies. Scores still land in a panel, and share all that follows with the forward kernel.
"""

from heedful._kernels.cpu.attention.blocks import copy_slots, has_holes, keys_address, select_block, select_slots
from heedful._kernels.cpu.attention.job import AttentionJob
from heedful._kernels.cpu.attention.scores import finish_scores
from heedful._kernels.cpu.attention.softmax import finish_tile, softmax_step, start_item
from heedful._kernels.cpu.attention.tiles import read_rows
from heedful._kernels.cpu.attention.workspace import Tile, Workspace, kernel_over, tile_at
from heedful._kernels.cpu.jobs import BFLOAT16, FLOAT16, FLOAT32, Operand
from heedful._kernels.cpu.simd.dtypes import element_bytes, read_vector
from heedful._kernels.cpu.simd.language import helper, inline
from heedful._kernels.cpu.simd.memory import Floats, address_of, prefetch
from heedful._kernels.cpu.simd.rows import fill
from heedful._kernels.cpu.simd.vectors import Vec, fma, load, smaller, splat, store, store_sums, whole_vectors
from heedful._kernels.cpu.target import LANES, PANEL

_STEP_KEYS = 32
_ROWS_AHEAD = 8


@helper
def _seen_rows(job: AttentionJob, work: Workspace, operand: Operand, count: int, spare: Floats) -> tuple[int, int, int]:
    """The address, stride and dtype of the seen keys or values: where they lie, if that is in whole vectors."""
    if count % LANES == 0 and operand.column_stride == element_bytes(operand.dtype) and not has_holes(work):
        first = work.slot_keys[work.first_slot]
        return keys_address(job, work, operand) + first * operand.row_stride, operand.row_stride, operand.dtype
    copy_slots(job, work, spare, operand, count)
    return address_of(spare + work.first_slot * whole_vectors(count)), 4 * whole_vectors(count), FLOAT32


@inline
def _stream(address: int, stride: int, dtype: int) -> Vec:
    """Read a vector and ask for the one some rows below. Spread so evenly, the requests keep memory always busy."""
    prefetch(address + _ROWS_AHEAD * stride)
    return read_vector(address, dtype)


@inline
def _dot_products(work: Workspace, tile: Tile, keys: int, stride: int, dtype: int) -> None:
    dim, size = work.dim, element_bytes(dtype)
    for slot in range(work.seen):
        for lane in range(0, tile.count, 4):  # rows past the last give scores that are never read
            queries = tile.q + lane * dim
            a = b = c = d = splat(0.0)
            for column in range(0, dim, LANES):
                key = _stream(keys + slot * stride + column * size, stride, dtype)
                a, b = fma(key, load(queries, column), a), fma(key, load(queries + dim, column), b)
                c, d = fma(key, load(queries + 2 * dim, column), c), fma(key, load(queries + 3 * dim, column), d)
            store_sums(work.scores + (slot * PANEL + lane), a, b, c, d)


@inline
def _add_values(work: Workspace, tile: Tile, values: int, stride: int, dtype: int) -> None:
    width, size, last, rows, sums = work.value_dim, element_bytes(dtype), work.seen - 1, tile.count, tile.sums
    zeros = address_of(work.d_scores)
    for slot in range(0, last + 1, 4):
        weights, first = work.scores + slot * PANEL, values + slot * stride
        second = first + stride if slot + 1 <= last else zeros
        third = first + 2 * stride if slot + 2 <= last else zeros
        fourth = first + 3 * stride if slot + 3 <= last else zeros
        for column in range(0, width, LANES):
            a, b = _stream(first + column * size, stride, dtype), _stream(second + column * size, stride, dtype)
            c, d = _stream(third + column * size, stride, dtype), _stream(fourth + column * size, stride, dtype)
            for lane in range(rows):
                total = fma(a, splat(weights[lane]), load(sums, lane * width + column))
                total = fma(c, splat(weights[2 * PANEL + lane]), fma(b, splat(weights[PANEL + lane]), total))
                store(sums, lane * width + column, fma(d, splat(weights[3 * PANEL + lane]), total))


@helper
def _score_keys(job: AttentionJob, work: Workspace, tile: Tile) -> None:
    keys, stride, dtype = _seen_rows(job, work, job.k, job.dim, work.spare_keys)
    if dtype == FLOAT32:  # as constants, so that each dtype gets loops with no branch in them
        _dot_products(work, tile, keys, stride, FLOAT32)
    elif dtype == BFLOAT16:
        _dot_products(work, tile, keys, stride, BFLOAT16)
    else:
        _dot_products(work, tile, keys, stride, FLOAT16)
    finish_scores(job, work, tile)


@helper
def _weigh_values(job: AttentionJob, work: Workspace, tile: Tile) -> None:
    for lane in range(tile.count):
        if work.keep[lane] != 1:
            for index in range(lane * work.value_dim, (lane + 1) * work.value_dim, LANES):
                store(tile.sums, index, load(tile.sums, index) * splat(work.keep[lane]))
    if work.seen % 4:  # make up the last four with weights and values of zero
        fill(work.scores + work.seen * PANEL, -work.seen % 4 * PANEL, 0.0)
        fill(work.d_scores, work.value_dim, 0.0)
    values, stride, dtype = _seen_rows(job, work, job.v, job.value_dim, work.spare_values)
    if dtype == FLOAT32:
        _add_values(work, tile, values, stride, FLOAT32)
    elif dtype == BFLOAT16:
        _add_values(work, tile, values, stride, BFLOAT16)
    else:
        _add_values(work, tile, values, stride, FLOAT16)


@helper
def _decode(job: AttentionJob, work: Workspace, item: int) -> None:
    start_item(job, work, item, 0)
    if work.tile_count == 0:
        return
    tile = tile_at(work, 0)
    read_rows(job, work, tile, tile.q, job.q, 0, job.dim, tile.scales)
    for start in range(work.first_key, work.end_key, _STEP_KEYS):
        select_block(job, work, start, smaller(start + _STEP_KEYS, work.end_key))
        if select_slots(job, work, tile):
            _score_keys(job, work, tile)
            softmax_step(job, work, tile)
            _weigh_values(job, work, tile)
    finish_tile(job, work, tile, tile.sums, item)


attention_decode = kernel_over(_decode)
