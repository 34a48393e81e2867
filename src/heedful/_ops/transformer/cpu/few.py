"""The kernel for a few tokens, as in generation. Each token has a frame, and reading the weights is the cost."""

from heedful._cpu.compiler.language import for_each_product, helper, inline
from heedful._cpu.products.choice import GROUP, RUN
from heedful._cpu.products.matvec import PIECE_ROWS, Extent, add_dots, add_weighted_rows
from heedful._cpu.products.packing import pack_quads_along, pair_along
from heedful._cpu.products.product import elements_per_word
from heedful._cpu.products.views import Rows, Stored
from heedful._cpu.runtime.jobs import Queue
from heedful._cpu.simd.arena import Arena, kernel_in_arena, take_bytes, take_floats
from heedful._cpu.simd.memory import Floats, Longs
from heedful._cpu.simd.records import Record, record
from heedful._cpu.simd.rows import fill, read_row
from heedful._cpu.simd.sharing import take_item
from heedful._cpu.simd.vectors import fma, larger, load, smaller, splat, store, store_sums, whole_vectors
from heedful._cpu.target import LANES
from heedful._ops.transformer.cpu.job import PACK, PROJECT, READ, READ_ENTRIES, ROUTINE, WRITE, RowsJob, StepJob
from heedful._ops.transformer.cpu.tokens import (
    POINTERS,
    UNITS,
    call_routine,
    group_at,
    read_entries,
    row_address,
    tables_of,
    taking_passes,
    write_token,
)


@record
class Frames(Record):
    expert: int
    first: int
    tokens: int
    frames: Floats
    entries: Floats
    row: Floats  # four of the weights; or their scales, or the factors of their columns
    spare: Floats
    argument: int  # a routine's


@inline
def _lay_out(job: RowsJob, work: Frames, arena: Arena) -> None:
    tokens = job.most_pairs if job.groups.given else job.tokens
    work.frames, work.entries = take_floats(arena, tokens * job.frame), take_floats(arena, job.entries + LANES)
    work.row = take_floats(arena, 4 * whole_vectors(job.widest) + RUN)
    work.spare = take_floats(arena, larger(GROUP, (job.widest // GROUP + 1) * tokens * PIECE_ROWS))
    work.argument = take_bytes(arena, 8 * (POINTERS + job.widest))


def _as_it_is(work: Frames, step: StepJob, frame: Floats) -> None:
    """Put one token in the product's words."""


def _in_pairs(work: Frames, step: StepJob, frame: Floats) -> None:
    target, source = frame + step.target, frame + step.source
    for index in range(0, step.size, 2 * LANES):
        store(target, index // 2, pair_along(load(source, index), load(source, index + LANES)))


def _in_quads(work: Frames, step: StepJob, frame: Floats) -> None:
    source, padding, factors = frame + step.source, -step.size % RUN, Floats(0)
    store(source, step.size, splat(0.0))  # a value has one vector to spare, and room for whole runs
    fill(source + whole_vectors(step.size), step.size + padding - whole_vectors(step.size), 0.0)
    if step.columns.given:
        factors = work.row
        read_entries(factors, step.columns, work.expert, 0, step.size + padding, 0.0)
    pack_quads_along(frame + step.target, source, step.size + padding, factors, work.spare)


_pack = for_each_product(float32=_as_it_is, bfloat16=_in_pairs, int8=_in_quads)


@inline
def _corner(work: Frames, step: StepJob, row: int) -> int:
    weight = step.weight
    return (
        weight.address
        + work.expert * weight.head_stride
        + row * (weight.column_stride if step.is_transposed else weight.row_stride)
    )


@inline
def _stream(work: Frames, step: StepJob, out: Rows, x: Rows, row: int, extent: Extent) -> None:
    weight, per_word = step.weight, elements_per_word()
    kind = step.run_bytes if per_word == 4 else weight.dtype
    rows = Stored(_corner(work, step, row), weight.row_stride, kind, tables_of(step.codebook))
    if per_word < 4 and step.is_transposed:
        add_weighted_rows(out, rows, x, extent)
        return
    words = step.depth // per_word
    if per_word == 4:
        read_entries(work.row, step.scales, work.expert, row, extent.rows, 1.0)
        words = (step.depth + -step.depth % RUN) // 4
    add_dots(out, rows, work.row, x, Extent(extent.rows, extent.tokens, words), work.spare)


@helper
def _row_by_row(work: Frames, step: StepJob, out: Rows, x: Rows, row: int, extent: Extent) -> None:
    """For weights of any dtype, size and strides."""
    weight, corner, (rows, tokens, depth) = step.weight, _corner(work, step, row), extent
    if step.is_transposed:
        for down in range(depth):
            read_row(work.row, weight, corner + down * weight.row_stride, rows, 1.0)
            for token in range(tokens):
                sums, factor = out.start + token * out.stride, splat(x.start[token * x.stride + down])
                for index in range(0, rows, LANES):
                    store(sums, index, fma(load(work.row, index), factor, load(sums, index)))
        return
    for token in range(tokens):
        store(x.start, token * x.stride + depth, splat(0.0))
    width, four = whole_vectors(depth), work.row
    for first in range(0, rows, 4):
        count = smaller(rows - first, 4)
        for index in range(count):
            read_row(four + index * width, weight, corner + (first + index) * weight.row_stride, depth, 1.0)
        for token in range(tokens):
            a = b = c = d = splat(0.0)
            for at in range(0, depth, LANES):
                given = load(x.start, token * x.stride + at)
                a, b = fma(load(four, at), given, a), fma(load(four, width + at), given, b)
                c, d = fma(load(four, 2 * width + at), given, c), fma(load(four, 3 * width + at), given, d)
            store_sums(work.spare, a, b, c, d)
            for index in range(count):
                out.start[token * out.stride + first + index] += work.spare[index]


@helper
def _take_step(job: RowsJob, work: Frames, step: StepJob, first: int, units: int) -> None:
    kind, size, column = step.kind, units * step.size, first * step.size
    if kind == READ_ENTRIES:
        read_entries(work.entries + step.target, step.operand, 0, 0, size, 0.0)
        return
    Longs(work.argument)[UNITS] = units
    for token in range(work.tokens):
        frame = work.frames + token * job.frame
        if kind == READ:
            read_row(frame + step.target, step.operand, row_address(job, step.operand, work.first + token), size, 1.0)
        elif kind == ROUTINE:
            call_routine(step, work.argument, frame, work.entries, first, 1)
        elif kind == PACK:
            _pack(work, step, frame)
        elif kind == WRITE:
            write_token(job, step, work.first + token, column, frame + step.source, size)
        else:
            read_entries(frame + step.target, step.bias, work.expert, step.first_row + column, size, 0.0)
    if step.weight.given:
        out, x = Rows(work.frames + step.target, job.frame), Rows(work.frames + step.source, job.frame)
        if kind == PROJECT:
            _stream(work, step, out, x, step.first_row + column, Extent(size, work.tokens, step.depth))
        else:
            _row_by_row(work, step, out, x, step.first_row + column, Extent(size, work.tokens, step.depth))


_take_passes = taking_passes(_take_step)


@inline
def _run(queue: Queue, job: RowsJob, work: Frames) -> None:
    item, current = take_item(queue), -1
    while item >= 0:
        block = item // job.parts
        work.expert, work.first, work.tokens = group_at(job, block) if job.groups.given else (0, 0, job.tokens)
        if work.tokens:
            _take_passes(job, work, item % job.parts, block != current)
        item, current = take_item(queue), block


few_tokens = kernel_in_arena(_lay_out, _run)
