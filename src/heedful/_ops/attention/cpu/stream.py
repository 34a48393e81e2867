"""Products of a few rows with keys or values that are read once, in place, with the head dimension in the lanes."""

from collections.abc import Callable
from typing import NamedTuple

from heedful._cpu.compiler.language import helper, inline
from heedful._cpu.runtime.jobs import BFLOAT16, FLOAT16, FLOAT32, Operand
from heedful._cpu.simd.dtypes import HAS_MASKS, element_bytes, read_at_most, read_vector
from heedful._cpu.simd.memory import Floats, address_of, prefetch
from heedful._cpu.simd.rows import fill
from heedful._cpu.simd.vectors import Vec, fma, larger, load, smaller, splat, store, store_sums, whole_vectors
from heedful._cpu.target import LANES, PANEL
from heedful._ops.attention.cpu.blocks import copy_slots, is_scattered, keys_address
from heedful._ops.attention.cpu.job import AttentionJob
from heedful._ops.attention.cpu.workspace import Workspace

_BYTES_AHEAD = 16384


class Kind(NamedTuple):
    """Of the rows that are streamed."""

    dtype: int
    is_ragged: bool  # they end inside a vector


# (work, the rows' address, stride, length and dtype, the few rows or their sums, their number, scores or weights)
Loop = Callable[[Workspace, int, int, int, int, Floats, int, Floats], None]
LoopOfKind = Callable[[Workspace, int, int, int, Kind, Floats, int, Floats], None]
Product = Callable[[AttentionJob, Workspace, Operand, int, Floats, int, Floats], None]
# From (work, the rows' address and stride, the usual distance to prefetch at, a slot) to its row's address and distance
RowAt = Callable[[Workspace, int, int, int, int], tuple[int, int]]


class Loops(NamedTuple):
    """The first two have their pairs in a panel; the others, for one row, side by side."""

    panel_dots: Loop
    panel_sums: Loop
    row_dots: Loop
    row_sums: Loop


@inline
def _stream(address: int, kind: Kind, left: int, ahead: int) -> Vec:
    """Read a vector and ask for one some rows below. Spread so evenly, the requests keep memory always busy."""
    prefetch(address + ahead)
    return read_at_most(address, kind.dtype, left) if kind.is_ragged else read_vector(address, kind.dtype)


@inline
def _ahead(stride: int, count: int, dtype: int) -> int:
    return larger(_BYTES_AHEAD // (count * element_bytes(dtype)), 8) * stride


@inline
def _evenly_spaced(work: Workspace, first: int, stride: int, ahead: int, slot: int) -> tuple[int, int]:
    return first + slot * stride, ahead


@inline
def _listed(work: Workspace, first: int, stride: int, ahead: int, slot: int) -> tuple[int, int]:
    address = first + work.block.row_offsets[slot]
    return address, work.block.row_prefetches[slot] - address


def _one_row_dots(row_at: RowAt) -> LoopOfKind:
    @inline
    def loop(
        work: Workspace, keys: int, stride: int, count: int, kind: Kind, row: Floats, _: int, scores: Floats
    ) -> None:
        size, last, ahead = element_bytes(kind.dtype), work.seen.count - 1, _ahead(stride, count, kind.dtype)
        for slot in range(0, last + 1, 4):
            first, first_ahead = row_at(work, keys, stride, ahead, slot)
            second, second_ahead = row_at(work, keys, stride, ahead, smaller(slot + 1, last))
            third, third_ahead = row_at(work, keys, stride, ahead, smaller(slot + 2, last))
            fourth, fourth_ahead = row_at(work, keys, stride, ahead, smaller(slot + 3, last))
            a = b = c = d = splat(0.0)
            for column in range(0, count, LANES):
                x, offset, left = load(row, column), column * size, count - column
                a = fma(_stream(first + offset, kind, left, first_ahead), x, a)
                b = fma(_stream(second + offset, kind, left, second_ahead), x, b)
                c = fma(_stream(third + offset, kind, left, third_ahead), x, c)
                d = fma(_stream(fourth + offset, kind, left, fourth_ahead), x, d)
            store_sums(scores + slot, a, b, c, d)

    return loop


def _panel_dots(row_at: RowAt) -> LoopOfKind:
    @inline
    def loop(
        work: Workspace, keys: int, stride: int, count: int, kind: Kind, rows: Floats, lanes: int, scores: Floats
    ) -> None:
        width, size, ahead = whole_vectors(count), element_bytes(kind.dtype), _ahead(stride, count, kind.dtype)
        for slot in range(work.seen.count):
            address, own_ahead = row_at(work, keys, stride, ahead, slot)
            for lane in range(0, lanes, 4):  # rows past the last give scores that are never read
                q = rows + lane * width
                a = b = c = d = splat(0.0)
                for column in range(0, count, LANES):
                    key = _stream(address + column * size, kind, count - column, own_ahead)
                    a, b = fma(key, load(q, column), a), fma(key, load(q + width, column), b)
                    c, d = fma(key, load(q + 2 * width, column), c), fma(key, load(q + 3 * width, column), d)
                store_sums(scores + (slot * PANEL + lane), a, b, c, d)

    return loop


def _weighted_sums(row_at: RowAt, step: int) -> LoopOfKind:
    """For weights that lie `step` apart from key to key."""

    @inline
    def loop(
        work: Workspace, values: int, stride: int, count: int, kind: Kind, sums: Floats, lanes: int, weights: Floats
    ) -> None:
        width, size, last = whole_vectors(count), element_bytes(kind.dtype), work.seen.count - 1
        ahead, zeros = _ahead(stride, count, kind.dtype), address_of(work.zeros)
        if work.seen.count % 4:  # make up the last four with weights and values of zero
            fill(weights + work.seen.count * step, -work.seen.count % 4 * step, 0.0)
        for slot in range(0, last + 1, 4):
            own = weights + slot * step
            first, first_ahead = row_at(work, values, stride, ahead, slot)
            second, second_ahead = row_at(work, values, stride, ahead, slot + 1) if slot + 1 <= last else (zeros, ahead)
            third, third_ahead = row_at(work, values, stride, ahead, slot + 2) if slot + 2 <= last else (zeros, ahead)
            fourth, fourth_ahead = row_at(work, values, stride, ahead, slot + 3) if slot + 3 <= last else (zeros, ahead)
            for column in range(0, count, LANES):
                offset, left = column * size, count - column
                a = _stream(first + offset, kind, left, first_ahead)
                b = _stream(second + offset, kind, left, second_ahead)
                c = _stream(third + offset, kind, left, third_ahead)
                d = _stream(fourth + offset, kind, left, fourth_ahead)
                for lane in range(1 if step == 1 else lanes):
                    total = fma(c, splat(own[2 * step + lane]), fma(b, splat(own[step + lane]), a * splat(own[lane])))
                    total = fma(d, splat(own[3 * step + lane]), total)
                    store(sums, lane * width + column, total + load(sums, lane * width + column))

    return loop


def _for_any_dtype(loop: LoopOfKind) -> Loop:
    @inline
    def run(
        work: Workspace, address: int, stride: int, count: int, dtype: int, rows: Floats, lanes: int, pairs: Floats
    ) -> None:
        if HAS_MASKS and count % LANES:
            loop(work, address, stride, count, Kind(dtype, True), rows, lanes, pairs)
        elif dtype == FLOAT32:  # as constants, so that each dtype gets loops with no branch and no mask in them
            loop(work, address, stride, count, Kind(FLOAT32, False), rows, lanes, pairs)
        elif dtype == BFLOAT16:
            loop(work, address, stride, count, Kind(BFLOAT16, False), rows, lanes, pairs)
        else:
            loop(work, address, stride, count, Kind(FLOAT16, False), rows, lanes, pairs)

    return run


@inline
def can_stream(operand: Operand, count: int) -> bool:
    """Its rows can be read as vectors where they lie."""
    return (HAS_MASKS or count % LANES == 0) and operand.column_stride == element_bytes(operand.dtype)


def _over_seen(loop: Loop) -> Product:
    @helper
    def product(
        job: AttentionJob, work: Workspace, operand: Operand, count: int, rows: Floats, lanes: int, pairs: Floats
    ) -> None:
        dtype, stride = operand.dtype, operand.row_stride
        if can_stream(operand, count) and not is_scattered(job, work):
            address = keys_address(job, work, operand) + work.block.slot_keys[work.seen.first] * stride
        else:
            copy_slots(job, work, work.block.spare, operand, count)
            dtype, stride = FLOAT32, 4 * whole_vectors(count)
            address = address_of(work.block.spare) + work.seen.first * stride
        loop(work, address, stride, count, dtype, rows, lanes, pairs)

    return product


def _loops(row_at: RowAt) -> Loops:
    loops = _panel_dots(row_at), _weighted_sums(row_at, PANEL), _one_row_dots(row_at), _weighted_sums(row_at, 1)
    return Loops(*map(_for_any_dtype, loops))


panel_dots, add_panel_sums, row_dots, add_row_sums = map(_over_seen, _loops(_evenly_spaced))
LISTED = _loops(_listed)  # for rows that lie anywhere, such as in pages. They take no stride
