"""The backward kernel: scores are recomputed tile by tile, and five products give all the gradients.

A tile and a block add to the gradients of their queries, their keys and their piece of the bias. To do that without
locks or partial copies, and in a fixed order:

- Problems that share a piece of the bias, or of a large captured table, form a *bias group*, which one item works
  through in turn.
- With too few groups for the threads, the chunks of queries and the blocks of keys are each divided into `parts`, and
  the key parts rotate as in ring attention. In rotation r, item p takes query part p and key part p + r, so no two
  items add to the same gradient. Each rotation is a stage.
"""

from collections.abc import Callable
from typing import TypeVar

from heedful._cpu.compiler.language import helper, typed_like
from heedful._cpu.runtime.jobs import Queue
from heedful._cpu.simd.arena import Arena
from heedful._cpu.simd.rows import fill, transpose
from heedful._cpu.simd.vectors import larger, load, select, smaller, splat, store, whole_vectors
from heedful._cpu.target import LANES, PANEL
from heedful._ops.attention.cpu.blocks import (
    prefetch_keys,
    seen_span,
    select_block,
)
from heedful._ops.attention.cpu.calling import call_backward_routine
from heedful._ops.attention.cpu.gradients import (
    add_slot_gradients,
    clear_key_gradients,
    differentiate_weights,
    finish_tile,
    stage_with_gradients,
    start_tile,
)
from heedful._ops.attention.cpu.job import BLOCK_KEYS, BackwardJob
from heedful._ops.attention.cpu.products import differentiate_product, multiply_scores
from heedful._ops.attention.cpu.scores import finish_scores
from heedful._ops.attention.cpu.seeing import select_slots
from heedful._ops.attention.cpu.tiles import (
    deal_tiles,
    prefetch_chunk,
    prefetch_pairs,
    select_chunk,
    write_rows,
)
from heedful._ops.attention.cpu.workspace import Tile, Workspace, kernel_over, select_problem, tile_at

AnyBackwardJob = TypeVar("AnyBackwardJob", bound=BackwardJob)
TileStep = Callable[[AnyBackwardJob, Workspace, Tile], None]


@helper
def _differentiate_cap(work: Workspace, tile: Tile) -> None:
    for lane in range(0, tile.width, LANES):
        for index in range(lane, work.seen.count * PANEL, PANEL):
            gradient = load(work.d_scores, index)
            squashed = load(work.squashed, index)
            through_cap = gradient * (splat(1.0) - squashed * squashed)
            store(work.d_scores, index, select(gradient == splat(0.0), gradient, through_cap))


@helper
def add_bias_gradient(job: BackwardJob, work: Workspace, tile: Tile) -> None:
    (first, span), gradients = seen_span(work), work.d_scores
    if span > work.seen.count:  # put back the holes that padding left
        gradients = work.pairs
        fill(gradients, span * PANEL, 0.0)
        for slot in range(work.seen.count):
            place = (work.block.slot_keys[work.seen.first + slot] - first) * PANEL
            for lane in range(0, tile.width, LANES):
                store(gradients, place + lane, load(work.d_scores, slot * PANEL + lane))
    transpose(work.rows, whole_vectors(span), gradients, PANEL, span, tile.count)
    write_rows(job, work, tile, job.d_bias, first, span, work.rows, work.ones, True)


@helper
def _differentiate_tile(job: BackwardJob, work: Workspace, tile: Tile) -> None:
    stage_with_gradients(job, work, job.k, job.v)
    multiply_scores(job, work, tile)
    finish_scores(job, work, tile)
    differentiate_weights(job, work, tile)
    if job.score_floats.given:
        work.routine.d_scores = work.d_scores
        call_backward_routine(job, work, tile)
    if job.d_bias.given:
        add_bias_gradient(job, work, tile)
    if job.softcap:
        _differentiate_cap(work, tile)
    differentiate_product(job, work, tile)


@helper
def _prefetch_inputs(job: BackwardJob, work: Workspace, chunk: int) -> None:
    select_chunk(job, work, chunk)
    prefetch_keys(
        job, work, job.k, job.v, work.chunk.first_key, smaller(work.chunk.first_key + BLOCK_KEYS, work.chunk.end_key)
    )
    prefetch_chunk(job, work, job.out, job.value_dim)
    prefetch_chunk(job, work, job.d_out, job.value_dim)
    prefetch_chunk(job, work, job.q, job.dim)


def backward_kernel(
    start_tile: TileStep[AnyBackwardJob],
    differentiate_tile: TileStep[AnyBackwardJob],
    finish_tile: TileStep[AnyBackwardJob],
) -> Callable[[Queue, AnyBackwardJob, Arena], None]:
    """This schedule, which the second derivatives share."""

    @helper
    @typed_like(differentiate_tile)
    def differentiate_block(job: AnyBackwardJob, work: Workspace, next_start: int) -> None:
        prefetch_keys(job, work, job.k, job.v, next_start, smaller(next_start + BLOCK_KEYS, work.chunk.end_key))
        prefetch_keys(job, work, job.d_k, job.d_v, work.block.start, work.block.start + work.block.span)
        for index in range(work.chunk.tiles):
            tile = tile_at(work, index)
            if select_slots(job, work, tile):
                if job.bias.given:
                    prefetch_pairs(job, work, job.bias, index, next_start)
                if job.d_bias.given:
                    prefetch_pairs(job, work, job.d_bias, index, next_start)
                differentiate_tile(job, work, tile)
        add_slot_gradients(job, work, job.d_k, job.d_v, 0)

    @helper
    @typed_like(differentiate_tile)
    def differentiate_problem(job: AnyBackwardJob, work: Workspace, part: int) -> None:
        work.part, key_part = part, (part + job.rotation) % job.parts
        if job.rotation == 0 and job.first_chunk == 0:
            clear_key_gradients(job, work, key_part)
        end_chunk = smaller(
            job.end_chunk, (work.problem.row_count + job.chunk_tiles * PANEL - 1) // (job.chunk_tiles * PANEL)
        )
        for chunk in range(job.first_chunk + part, end_chunk, job.parts):
            if chunk + job.parts < end_chunk:
                _prefetch_inputs(job, work, chunk + job.parts)
            select_chunk(job, work, chunk)
            prefetch_chunk(job, work, job.d_q, job.dim)
            deal_tiles(job, work)
            for index in range(work.chunk.tiles):
                start_tile(job, work, tile_at(work, index))
            first_block = work.chunk.first_key // BLOCK_KEYS
            first_block += (key_part - first_block) % job.parts
            for start in range(first_block * BLOCK_KEYS, work.chunk.end_key, job.parts * BLOCK_KEYS):
                first, end = larger(start, work.chunk.first_key), smaller(start + BLOCK_KEYS, work.chunk.end_key)
                if first < end:
                    select_block(job, work, first, end)
                    differentiate_block(job, work, start + job.parts * BLOCK_KEYS)
            for index in range(work.chunk.tiles):
                finish_tile(job, work, tile_at(work, index))

    @helper
    @typed_like(differentiate_tile)
    def differentiate_item(job: AnyBackwardJob, work: Workspace, item: int) -> None:
        if work.next_item >= 0 and job.chunks == 1 and job.bias_group_size == 1:  # short items, where the start matters
            select_problem(job, work, work.next_item)
            prefetch_keys(job, work, job.d_k, job.d_v, 0, smaller(work.problem.k_length, 4 * BLOCK_KEYS))
            _prefetch_inputs(job, work, 0)
        first = item // job.parts * job.bias_group_size
        for member in range(first, first + job.bias_group_size):
            select_problem(job, work, job.problem_order[member] if job.bias_group_size > 1 else member)
            differentiate_problem(job, work, item % job.parts)

    return kernel_over(differentiate_item)


attention_backward = backward_kernel(start_tile, _differentiate_tile, finish_tile)
