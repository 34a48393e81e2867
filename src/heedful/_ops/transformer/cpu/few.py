"""The kernel for a few tokens, as in generation. Each token has a frame, and reading the weights is the cost."""

from heedful._cpu.compiler.language import for_each_product, helper, inline
from heedful._cpu.products.choice import GROUP, ROTATED
from heedful._cpu.products.matvec import PIECE_ROWS, Extent, Stored, add_dots, add_weighted_rows
from heedful._cpu.products.packing import pack_quads_along, pair_along
from heedful._cpu.products.product import elements_per_word
from heedful._cpu.products.views import Rows
from heedful._cpu.runtime.jobs import Queue
from heedful._cpu.simd.arena import Arena, kernel_in_arena, take_bytes, take_floats
from heedful._cpu.simd.memory import Floats, Longs
from heedful._cpu.simd.records import Record, record
from heedful._cpu.simd.rows import dot, fill, read_row
from heedful._cpu.simd.sharing import take_item
from heedful._cpu.simd.vectors import fma, larger, load, splat, store, whole_vectors
from heedful._cpu.target import LANES
from heedful._ops.transformer.cpu.job import PACK, PROJECT, READ, READ_ENTRIES, ROUTINE, WRITE, RowsJob, StepJob
from heedful._ops.transformer.cpu.tokens import (
    POINTERS,
    UNITS,
    call_routine,
    read_entries,
    row_address,
    taking_passes,
    write_token,
)


@record
class Frames(Record):
    frames: Floats
    entries: Floats
    row: Floats  # of the weights, or of their scales
    spare: Floats
    argument: int  # a routine's


@inline
def _lay_out(job: RowsJob, work: Frames, arena: Arena) -> None:
    work.frames, work.entries = take_floats(arena, job.tokens * job.frame), take_floats(arena, job.entries + LANES)
    work.row = take_floats(arena, whole_vectors(job.widest))
    work.spare = take_floats(arena, larger(GROUP, (job.widest // GROUP + 1) * job.tokens * PIECE_ROWS))
    work.argument = take_bytes(arena, 8 * (POINTERS + job.widest))


def _as_it_is(target: Floats, source: Floats, count: int, spare: Floats) -> None:
    """Put one token in the product's words."""


def _in_pairs(target: Floats, source: Floats, count: int, spare: Floats) -> None:
    for index in range(0, count, 2 * LANES):
        store(target, index // 2, pair_along(load(source, index), load(source, index + LANES)))


def _in_quads(target: Floats, source: Floats, count: int, spare: Floats) -> None:
    padding = -count % ROTATED
    fill(source + count, padding, 0.0)
    pack_quads_along(target, source, count + padding, spare)


_pack = for_each_product(float32=_as_it_is, bfloat16=_in_pairs, int8=_in_quads)


@inline
def _stream(work: Frames, step: StepJob, out: Rows, x: Rows, row: int, extent: Extent) -> None:
    weight, per_word = step.weight, elements_per_word()
    if per_word < 4 and step.is_transposed:
        add_weighted_rows(
            out, Stored(weight.address + row * weight.column_stride, weight.row_stride, weight.dtype), x, extent
        )
        return
    words = step.depth // per_word
    if per_word == 4:
        read_entries(work.row, step.scales, row, extent.rows, 1.0)
        words = (step.depth + -step.depth % ROTATED) // 4
    rows = Stored(weight.address + row * weight.row_stride, weight.row_stride, weight.dtype)
    add_dots(out, rows, work.row, x, Extent(extent.rows, extent.tokens, words), work.spare)


@helper
def _row_by_row(work: Frames, step: StepJob, out: Rows, x: Rows, row: int, extent: Extent) -> None:
    """For weights of any dtype, size and strides."""
    weight, (rows, tokens, depth) = step.weight, extent
    if step.is_transposed:
        for down in range(depth):
            read_row(
                work.row, weight, weight.address + down * weight.row_stride + row * weight.column_stride, rows, 1.0
            )
            for token in range(tokens):
                sums, factor = out.start + token * out.stride, splat(x.start[token * x.stride + down])
                for index in range(0, rows, LANES):
                    store(sums, index, fma(load(work.row, index), factor, load(sums, index)))
        return
    for token in range(tokens):
        store(x.start, token * x.stride + depth, splat(0.0))
    for index in range(rows):
        read_row(work.row, weight, weight.address + (row + index) * weight.row_stride, depth, 1.0)
        for token in range(tokens):
            out.start[token * out.stride + index] += dot(work.row, x.start + token * x.stride, depth)


@helper
def _take_step(job: RowsJob, work: Frames, step: StepJob, first: int, units: int) -> None:
    kind, size, column = step.kind, units * step.size, first * step.size
    if kind == READ_ENTRIES:
        read_entries(work.entries + step.target, step.operand, 0, size, 0.0)
        return
    Longs(work.argument)[UNITS] = units
    for token in range(job.tokens):
        frame = work.frames + token * job.frame
        if kind == READ:
            read_row(frame + step.target, step.operand, row_address(job, step.operand, token), size, 1.0)
        elif kind == ROUTINE:
            call_routine(step, work.argument, frame, work.entries, first, 1)
        elif kind == PACK:
            _pack(frame + step.target, frame + step.source, size, work.spare)
        elif kind == WRITE:
            write_token(job, step, token, column, frame + step.source, size)
        else:
            read_entries(frame + step.target, step.bias, step.first_row + column, size, 0.0)
    if step.weight.given:
        out, x = Rows(work.frames + step.target, job.frame), Rows(work.frames + step.source, job.frame)
        if kind == PROJECT:
            _stream(work, step, out, x, step.first_row + column, Extent(size, job.tokens, step.depth))
        else:
            _row_by_row(work, step, out, x, step.first_row + column, Extent(size, job.tokens, step.depth))


_take_passes = taking_passes(_take_step)


@inline
def _run(queue: Queue, job: RowsJob, work: Frames) -> None:
    item, is_first = take_item(queue), True
    while item >= 0:
        _take_passes(job, work, item, is_first)
        item, is_first = take_item(queue), False


few_tokens = kernel_in_arena(_lay_out, _run)
