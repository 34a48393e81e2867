"""The kernels that round keys and values into segments, and read them back. An item is some of a problem's segments.

In a cache, `k` and `v` have a row for each query, and those are the last keys. Otherwise they have all the keys.
"""

from collections.abc import Callable

from heedful._cpu.compiler.language import helper, inline
from heedful._cpu.products.choice import LEVELS
from heedful._cpu.products.packing import ROUNDER, store_low_bytes
from heedful._cpu.runtime.jobs import Operand, Queue
from heedful._cpu.simd.arena import Arena
from heedful._cpu.simd.functions import INFINITY
from heedful._cpu.simd.memory import Bytes, Floats, Ints, address_of
from heedful._cpu.simd.rows import copy, fill, read_row, write_row
from heedful._cpu.simd.vectors import (
    Vec,
    absolute,
    bits_of,
    first_lane,
    fma,
    from_bits,
    lane_maximum,
    lane_sum,
    larger,
    load,
    maximum,
    smaller,
    splat,
    splat_word,
    store,
    store_sums,
)
from heedful._cpu.target import LANES
from heedful._ops.attention.cpu.int8.layout import ANCHORS
from heedful._ops.attention.cpu.int8.rotation import find_signs, rotate, rotate_back
from heedful._ops.attention.cpu.int8.segments import Coded, aligned, block_with, key_words, position_of, without_anchors
from heedful._ops.attention.cpu.job import ForwardJob
from heedful._ops.attention.cpu.workspace import Workspace, kernel_over, sample_address, select_problem

_LEAST_NORMAL = 1e-35
_NEAR = 0.25  # of a key's squared norm. A key that is farther from every anchor becomes one, while there is room


@inline
def _float_rows(job: ForwardJob, work: Workspace, operand: Operand) -> int:
    """Where the row of key 0 is, or would be."""
    problem = work.problem
    first = problem.q_start + problem.row_count // job.group - problem.k_length if job.is_cache else problem.k_start
    return sample_address(job, work, operand) + problem.kv_head * operand.head_stride + first * operand.row_stride


@inline
def _read_rotated(
    job: ForwardJob, work: Workspace, operand: Operand, count: int, signs: Floats, first: int, end: int
) -> None:
    """Into `block.spare`."""
    address, width = _float_rows(job, work, operand), work.widest
    for key in range(first, end):
        read_row(work.block.spare + (key - first) * width, operand, address + key * operand.row_stride, count, 1.0)
    rotate(work.block.spare, width, end - first, count, signs)


@inline
def rounding(row: Floats, count: int, levels: float) -> tuple[Vec, Vec]:
    """The row's scale, which is NaN unless the row is finite; and the factor that takes it to its levels."""
    largest = check = splat(0.0)
    for index in range(0, count, LANES):
        x = load(row, index)
        largest, check = maximum(absolute(x), largest), fma(x, splat(0.0), check)
    largest = splat(lane_maximum(largest) + lane_sum(check))
    return largest / splat(levels), splat(levels) / maximum(largest, splat(_LEAST_NORMAL))


@inline
def _nearest_anchor(job: ForwardJob, work: Workspace, row: Floats, anchors: Floats, count: int) -> tuple[int, bool]:
    """Its number, or 0; and whether the row would be worth keeping as another."""
    width, squares = aligned(job.dim), work.lanes.sums
    norm = first = second = third = splat(0.0)
    for index in range(0, job.dim, LANES):
        x = load(row, index)
        a, b, c = x - load(anchors, index), x - load(anchors, width + index), x - load(anchors, 2 * width + index)
        norm, first, second, third = fma(x, x, norm), fma(a, a, first), fma(b, b, second), fma(c, c, third)
    store_sums(squares, norm, first, second, third)
    nearest = 0
    for number in range(1, count + 1):
        nearest = number if squares[number] < squares[nearest] else nearest
    return nearest, _NEAR * squares[0] < squares[nearest] and squares[0] < INFINITY


@inline
def _is_padding(job: ForwardJob, work: Workspace, key: int) -> bool:
    if key < work.problem.first_key:
        return True
    return job.key_mask.given and Bytes(sample_address(job, work, job.key_mask))[key * job.key_mask.column_stride] == 0


@helper
def _code_keys(job: ForwardJob, work: Workspace, block: Coded, first: int, end: int, anchors: int) -> int:
    """From the number of the segment's anchors before these keys to the number after them."""
    _read_rotated(job, work, job.k, job.dim, work.key_signs, first, end)
    width, words = aligned(job.dim), Ints(address_of(work.rows))
    for key in range(first, end):
        row, place = work.block.spare + (key - first) * work.widest, key - block.first_key
        nearest, is_far = _nearest_anchor(job, work, row, block.anchors, anchors)
        if is_far and anchors < ANCHORS and not _is_padding(job, work, key):
            copy(block.anchors + anchors * width, row, job.dim)
            nearest = anchors = anchors + 1
        anchor = block.anchors + (nearest - 1) * width if nearest else work.zeros
        for index in range(0, job.dim, LANES):
            store(row, index, load(row, index) - load(anchor, index))
        scale, inverse = rounding(row, job.dim, LEVELS)
        for index in range(0, job.dim, LANES):
            store_low_bytes(address_of(work.rows) + index, fma(load(row, index), inverse, splat(ROUNDER)))
        target = Ints(address_of(block.keys + place))
        for word in range(key_words(job)):
            target[(1 + word) * block.size] = words[word]
        block.keys[place] = first_lane(from_bits(bits_of(without_anchors(scale)) ^ splat_word(4 * anchors + nearest)))
    return anchors


@helper
def _code_values(job: ForwardJob, work: Workspace, block: Coded, first: int, end: int) -> None:
    _read_rotated(job, work, job.v, job.value_dim, work.value_signs, first, end)
    for key in range(first, end):
        row, place = work.block.spare + (key - first) * work.widest, key - block.first_key
        scale, inverse = rounding(row, job.value_dim, LEVELS)
        block.values[place] = first_lane(scale)
        quad, shift = block.values + (block.size + place // 4 * aligned(job.value_dim)), 8 * (place % 4)
        for index in range(0, job.value_dim, LANES):
            byte = bits_of(fma(load(row, index), inverse, splat(ROUNDER))) & splat_word(0xFF)
            earlier = bits_of(load(quad, index)) & splat_word((1 << shift) - 1)
            store(quad, index, from_bits(earlier ^ (byte << shift)))


@helper
def _code_segment(job: ForwardJob, work: Workspace, first: int, end: int) -> None:
    anchors, block = 0, block_with(job, work, first)
    if position_of(job, work, first) % job.segment_keys:
        before = block_with(job, work, first - 1)
        anchors = Ints(address_of(before.keys))[first - 1 - before.first_key] >> 2 & 3
    elif job.is_cache:  # it may be saved, and must then not show what its memory held before
        fill(block.keys, job.segment_keys * (1 + key_words(job)), 0.0)
        fill(block.values, job.segment_keys * (1 + aligned(job.value_dim) // 4), 0.0)
    fill(block.anchors + anchors * aligned(job.dim), (ANCHORS - anchors) * aligned(job.dim), 0.0)
    while first < end:
        block = block_with(job, work, first)
        last = smaller(block.first_key + block.size, end)
        anchors = _code_keys(job, work, block, first, last, anchors)
        _code_values(job, work, block, first, last)
        first = last


@helper
def _expand_key(job: ForwardJob, work: Workspace, block: Coded, key: int) -> None:
    row, place = work.rows, key - block.first_key
    number = Ints(address_of(block.keys))[place] & 3
    anchor = block.anchors + (number - 1) * aligned(job.dim) if number else work.zeros
    scale, levels = first_lane(without_anchors(splat(block.keys[place]))), Bytes(address_of(block.keys + place))
    for index in range(job.dim):
        row[index] = anchor[index] + scale * levels[4 * (1 + index // 4) * block.size + index % 4]
    rotate_back(row, 0, 1, job.dim, work.key_signs)
    write_row(job.k, _float_rows(job, work, job.k) + key * job.k.row_stride, row, job.dim, 1.0, False)


@helper
def _expand_value(job: ForwardJob, work: Workspace, block: Coded, key: int) -> None:
    row, place = work.rows, key - block.first_key
    levels = Bytes(address_of(block.values + (block.size + place // 4 * aligned(job.value_dim))) + place % 4)
    for index in range(job.value_dim):
        row[index] = levels[4 * index]
    rotate_back(row, 0, 1, job.value_dim, work.value_signs)
    address = _float_rows(job, work, job.v) + key * job.v.row_stride
    write_row(job.v, address, row, job.value_dim, block.values[place], False)


@helper
def _expand_segment(job: ForwardJob, work: Workspace, first: int, end: int) -> None:
    for key in range(first, end):
        block = block_with(job, work, key)
        _expand_key(job, work, block, key)
        _expand_value(job, work, block, key)


def _kernel(
    take_segment: Callable[[ForwardJob, Workspace, int, int], None],
) -> Callable[[Queue, ForwardJob, Arena], None]:
    @helper
    def run_item(job: ForwardJob, work: Workspace, item: int) -> None:
        select_problem(job, work, item // job.splits)
        find_signs(work.key_signs, job.dim)
        find_signs(work.value_signs, job.value_dim)
        size, end = job.segment_keys, work.problem.k_length
        first = larger(end - work.problem.row_count // job.group, 0) if job.is_cache else 0
        for start in range(
            first - position_of(job, work, first) % size + item % job.splits * size, end, job.splits * size
        ):
            if larger(start, first) < end:
                take_segment(job, work, larger(start, first), smaller(start + size, end))

    return kernel_over(run_item)


code_rows, expand_rows = _kernel(_code_segment), _kernel(_expand_segment)
