"""Attention's products in float32. `pairs.py` and `int8/products.py` have the same functions; a kernel gets one set."""

from heedful._cpu.compiler.language import for_each_product, helper, inline
from heedful._cpu.products.matmul import matmul
from heedful._cpu.products.views import Rows, Sizes, panel_rows, row_major, transposed
from heedful._cpu.runtime.jobs import FLOAT32, Operand
from heedful._cpu.simd.memory import Floats
from heedful._cpu.simd.rows import transpose
from heedful._cpu.simd.vectors import smaller, whole_vectors
from heedful._cpu.target import PANEL
from heedful._ops.attention.cpu import pairs
from heedful._ops.attention.cpu.blocks import (
    copy_slots,
    is_scattered,
    keys_address,
    prefetch_keys,
    seen_keys,
    seen_values,
)
from heedful._ops.attention.cpu.int8 import products as int8
from heedful._ops.attention.cpu.job import BLOCK_KEYS, AttentionJob, BackwardJob, ForwardJob
from heedful._ops.attention.cpu.softmax import softmax_step
from heedful._ops.attention.cpu.tiles import lane_dots, read_live_rows, read_rows
from heedful._ops.attention.cpu.workspace import Tile, Workspace


@helper
def dense_rows(job: AttentionJob, work: Workspace, operand: Operand, count: int, spare: Floats) -> tuple[Floats, int]:
    # Tiles read these rows many times over, and rows that lie far apart would evict each other from the cache.
    dense = operand.dtype == FLOAT32 and operand.column_stride == 4 and operand.row_stride == 4 * count
    if dense and not is_scattered(job, work):
        return Floats(keys_address(job, work, operand)) + work.block.slot_keys[0] * count, count
    copy_slots(job, work, spare, operand, count)
    return spare, whole_vectors(count)


def _end_of_block(job: AttentionJob, work: Workspace, start: int) -> int:
    return smaller(start + BLOCK_KEYS, work.chunk.end_key)


def _prefetch_block(job: AttentionJob, work: Workspace, start: int) -> None:
    prefetch_keys(job, work, job.k, job.v, start, smaller(start + BLOCK_KEYS, work.chunk.end_key))


def _stage_rows(job: AttentionJob, work: Workspace, keys: Operand, values: Operand) -> None:
    block = work.block
    block.keys, block.key_stride = dense_rows(job, work, keys, job.dim, block.spare)
    block.values, block.value_stride = dense_rows(job, work, values, job.value_dim, block.spare + BLOCK_KEYS * work.dim)


def _load_queries(job: AttentionJob, work: Workspace, tile: Tile) -> None:
    read_rows(job, work, tile, work.rows, job.q, 0, job.dim, tile.scales)
    transpose(tile.q, PANEL, work.rows, work.dim, tile.count, job.dim)


def _multiply_scores(job: AttentionJob, work: Workspace, tile: Tile) -> None:
    """Fill `work.scores` with q . k. The backward pass calls it too, and so gets the same bits."""
    sizes = Sizes(work.seen.count, tile.width, job.dim)
    matmul(panel_rows(work.scores), Floats(0), seen_keys(work), panel_rows(tile.q), sizes, work.ahead)


def _weigh_values(job: AttentionJob, work: Workspace, tile: Tile) -> None:
    """Rescale the tile's sums, and add the seen values times the weights in `work.scores`."""
    values, sizes = transposed(seen_values(work)), Sizes(job.value_dim, tile.width, work.seen.count)
    matmul(panel_rows(tile.sums), work.lanes.rescale, values, panel_rows(work.scores), sizes, work.ahead)


def _add_values(job: ForwardJob, work: Workspace, tile: Tile) -> None:
    """Weigh the seen values by the softmax of the final scores."""
    softmax_step(job, work, tile)
    weigh_values(job, work, tile)


def _finish_sums(job: ForwardJob, work: Workspace, tile: Tile, sums: Floats) -> None:
    """Bring the rows of weighted values to the values' own basis."""


def _load_for_gradients(job: BackwardJob, work: Workspace, tile: Tile) -> None:
    """Fill the tile's q and d_out, in both their forms."""
    read_live_rows(job, work, tile, tile.scales)
    transpose(tile.q, PANEL, tile.q_rows, work.dim, tile.count, job.dim)
    transpose(tile.d_out, PANEL, tile.d_out_rows, work.value_dim, tile.count, job.value_dim)


def _find_out_dots(job: BackwardJob, work: Workspace, tile: Tile) -> None:
    """Put each row's d_out . out in `work.lanes.dots`.

    It adds in the product's order, so that a row that attends to one key gets a score gradient of exactly zero.
    """
    lane_dots(job, work, tile, job.out, job.value_dim, tile.d_out)


@helper
def add_to_slots(work: Workspace, tile: Tile, slots: Floats, panel: Floats, rows: Floats, width: int) -> None:
    """slots[key] += the sum over the tile's lanes of panel[key, lane] * rows[lane]."""
    target, sizes = Rows(slots + work.seen.first * width, width), Sizes(work.seen.count, width, tile.count)
    matmul(target, work.ones, row_major(panel, PANEL), Rows(rows, width), sizes, work.ahead)


def _differentiate_values(job: BackwardJob, work: Workspace, tile: Tile, weights: Floats) -> None:
    """Add to the values' gradients, and put the weights' in `work.d_scores`."""
    add_to_slots(work, tile, work.block.d_values, weights, tile.d_out_rows, work.value_dim)
    sizes = Sizes(work.seen.count, tile.width, job.value_dim)
    matmul(panel_rows(work.d_scores), Floats(0), seen_values(work), panel_rows(tile.d_out), sizes, work.ahead)


def _differentiate_product(job: BackwardJob, work: Workspace, tile: Tile) -> None:
    """From the gradients of q . k in `work.d_scores`, add to those of the keys and the queries."""
    add_to_slots(work, tile, work.block.d_keys, work.d_scores, tile.q_rows, work.dim)
    keys, sizes = transposed(seen_keys(work)), Sizes(job.dim, tile.width, work.seen.count)
    matmul(panel_rows(tile.d_q), work.ones, keys, panel_rows(work.d_scores), sizes, work.ahead)


end_of_block = for_each_product(float32=_end_of_block, bfloat16=_end_of_block, uint8=int8.end_of_block)
prefetch_block = for_each_product(float32=_prefetch_block, bfloat16=_prefetch_block, uint8=int8.prefetch_block)
stage_rows = for_each_product(float32=_stage_rows, bfloat16=pairs.stage_rows, uint8=int8.stage_rows)
load_queries = for_each_product(float32=_load_queries, bfloat16=pairs.load_queries, uint8=int8.load_queries)
multiply_scores = for_each_product(float32=_multiply_scores, bfloat16=pairs.multiply_scores, uint8=int8.multiply_scores)
weigh_values = for_each_product(float32=_weigh_values, bfloat16=pairs.weigh_values)
add_values = for_each_product(float32=_add_values, bfloat16=_add_values, uint8=int8.add_values)
finish_sums = for_each_product(float32=_finish_sums, bfloat16=_finish_sums, uint8=int8.finish_sums)
load_for_gradients = for_each_product(float32=_load_for_gradients, bfloat16=pairs.load_for_gradients)
find_out_dots = for_each_product(float32=_find_out_dots, bfloat16=pairs.find_out_dots)
differentiate_values = for_each_product(float32=_differentiate_values, bfloat16=pairs.differentiate_values)
differentiate_product = for_each_product(float32=_differentiate_product, bfloat16=pairs.differentiate_product)


@inline
def stage_block(job: AttentionJob, work: Workspace, keys: Operand, values: Operand) -> None:
    """Have the keys and values as the products read them, once some tile needs them."""
    if not work.block.staged:
        stage_rows(job, work, keys, values)
        work.block.staged = True
