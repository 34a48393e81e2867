"""The kernel for a few queries against a cache in int8. Keys lie along the lanes, and for the values, features do."""

from typing import NamedTuple

from heedful._cpu.compiler.language import helper, inline
from heedful._cpu.products.choice import lane_levels
from heedful._cpu.products.packing import ROUNDER, store_low_bytes
from heedful._cpu.products.product import multiply_add
from heedful._cpu.simd.functions import INFINITY, exp, tanh
from heedful._cpu.simd.integers import are_equal
from heedful._cpu.simd.memory import CACHE_LINE, Bytes, Floats, address_of, prefetch
from heedful._cpu.simd.vectors import (
    Vec,
    bits_of,
    first_lane,
    fma,
    from_bits,
    lane_maximum,
    lane_numbers,
    lane_sum,
    load,
    maximum,
    select,
    signed_to_floats,
    smaller,
    splat,
    splat_word,
    store,
    store_sums,
)
from heedful._cpu.target import LANES
from heedful._ops.attention.cpu.int8.coding import rounding
from heedful._ops.attention.cpu.int8.products import WEIGHT_LEVELS
from heedful._ops.attention.cpu.int8.rotation import find_signs, rotate
from heedful._ops.attention.cpu.int8.segments import (
    Coded,
    aligned,
    anchor_numbers,
    block_with,
    key_words,
    without_anchors,
)
from heedful._ops.attention.cpu.job import BLOCK_KEYS, ForwardJob
from heedful._ops.attention.cpu.products import finish_sums
from heedful._ops.attention.cpu.softmax import finish_tile, start_item
from heedful._ops.attention.cpu.tiles import read_rows
from heedful._ops.attention.cpu.workspace import Tile, Workspace, kernel_over, sample_address, tile_at

# Here the keys take the unsigned side, so that its offset is made up for once for each query.
_QUERY_LEVELS, _KEY_OFFSET = lane_levels().signed, 128 if lane_levels().offset else 0
_HEADER = (
    16  # words before a query's own: its products with zero and with the anchors, its scale, and that offset's sum
)
_SCALE, _EXCESS = 4, 5


class Stream(NamedTuple):
    """The words that a product reads once, and the next block's, which it prefetches at an even pace."""

    words: Floats
    stride: int
    steps: int
    width: int
    upcoming: int
    upcoming_bytes: int


@inline
def _query(job: ForwardJob, tile: Tile, row: int) -> Floats:
    return tile.q_words + row * (_HEADER + aligned(job.dim) // 4)


@inline
def _step(stored: Vec, own: Vec, sums: Vec, are_keys: bool) -> Vec:
    return multiply_add(own, stored, sums) if are_keys else multiply_add(stored, own, sums)


@inline
def _multiply(
    out: Floats, out_stride: int, stream: Stream, own: Floats, own_stride: int, rows: int, are_keys: bool
) -> None:
    """The sums of each row with each column, two by two. It may write a row and a vector too many."""
    flip = splat_word(_KEY_OFFSET * 0x01010101 if are_keys else 0)
    turns = (rows + 1) // 2 * ((stream.width + 2 * LANES - 1) // (2 * LANES)) * stream.steps
    ahead, pace = stream.upcoming, (stream.upcoming_bytes + turns - 1) // turns
    for column in range(0, stream.width, 2 * LANES):
        second = LANES if column + LANES < stream.width else 0
        for row in range(0, rows, 2):
            words, first_row, second_row = stream.words + column, own + row * own_stride, own + (row + 1) * own_stride
            a = b = c = d = splat(0.0)
            for step in range(stream.steps):
                prefetch(ahead)
                if LANES == 16:
                    prefetch(ahead + smaller(pace, 2 * CACHE_LINE) // 2)
                x, y = from_bits(bits_of(load(words, 0)) ^ flip), from_bits(bits_of(load(words, second)) ^ flip)
                p, q = splat(first_row[step]), splat(second_row[step])
                a, b = _step(x, p, a, are_keys), _step(y, p, b, are_keys)
                c, d = _step(x, q, c, are_keys), _step(y, q, d, are_keys)
                words, ahead = words + stream.stride, ahead + pace
            target = out + (row * out_stride + column)
            store(target, second, signed_to_floats(bits_of(b)))
            store(target, 0, signed_to_floats(bits_of(a)))
            store(target, out_stride + second, signed_to_floats(bits_of(d)))
            store(target, out_stride, signed_to_floats(bits_of(c)))


@helper
def _load_queries(job: ForwardJob, work: Workspace, tile: Tile) -> None:
    find_signs(work.key_signs, job.dim)
    read_rows(job, work, tile, tile.q, job.q, 0, job.dim, tile.scales)
    rotate(tile.q, work.dim, tile.count, job.dim, work.key_signs)
    tile.anchors = 0
    for row in range(tile.count):
        q, own, total = tile.q + row * work.dim, _query(job, tile, row), splat(0.0)
        scale, inverse = rounding(q, job.dim, _QUERY_LEVELS)
        for index in range(0, job.dim, LANES):
            rounded = fma(load(q, index), inverse, splat(ROUNDER))
            store_low_bytes(address_of(own + _HEADER) + index, rounded)
            total = total + (rounded - splat(ROUNDER))
        own[_SCALE], own[_EXCESS] = first_lane(scale), _KEY_OFFSET * lane_sum(total)


@helper
def _multiply_anchors(job: ForwardJob, work: Workspace, tile: Tile, anchors: Floats) -> None:
    width, tile.anchors = aligned(job.dim), address_of(anchors)
    for row in range(tile.count):
        a = b = c = splat(0.0)
        for index in range(0, job.dim, LANES):
            x = load(tile.q, row * work.dim + index)
            a, b = fma(x, load(anchors, index), a), fma(x, load(anchors, width + index), b)
            c = fma(x, load(anchors, 2 * width + index), c)
        store_sums(_query(job, tile, row), splat(0.0), a, b, c)


@inline
def _find_real_keys(job: ForwardJob, work: Workspace, block: Coded, first: int, end: int) -> None:
    """1 in `work.pairs` for the places from `first` to `end` that are not padding, and 0 for the others."""
    for place in range(0, block.size, LANES):
        is_inside = lane_numbers() + splat_word(place - first) < splat_word(end - first)
        store(work.pairs, place, select(is_inside, splat(1.0), splat(0.0)))
    if job.key_mask.given:
        key_mask, stride = Bytes(sample_address(job, work, job.key_mask)), job.key_mask.column_stride
        for place in range(first, end):
            work.pairs[place] = 1.0 if key_mask[(block.first_key + place) * stride] else 0.0


@inline
def _finish_scores(job: ForwardJob, work: Workspace, tile: Tile, block: Coded, row: int) -> Vec:
    """From the row's sums in `work.scores`. Returns its new maximum."""
    own, scores, row_max = _query(job, tile, row), work.scores + row * BLOCK_KEYS, splat(tile.row_max[row])
    lowest, span = (
        tile.queries[row] + work.problem.lowest - block.first_key,
        work.problem.highest - work.problem.lowest + 1,
    )
    for place in range(0, block.size, LANES):
        scales = load(block.keys, place)
        numbers, anchor = anchor_numbers(scales), splat(0.0)
        for number in range(1, 4):
            anchor = select(are_equal(numbers, splat_word(number)), splat(own[number]), anchor)
        score = fma((load(scores, place) - splat(own[_EXCESS])) * without_anchors(scales), splat(own[_SCALE]), anchor)
        if job.softcap:
            score = tanh(score / splat(job.softcap)) * splat(job.softcap)
        is_seen = (lane_numbers() + splat_word(place - lowest) < splat_word(span)) & (
            splat(0.0) < load(work.pairs, place)
        )
        score = select(is_seen, score, splat(-INFINITY))
        store(scores, place, score)
        row_max = maximum(score, row_max)
    return splat(lane_maximum(row_max))


@helper
def _weigh_row(job: ForwardJob, work: Workspace, tile: Tile, block: Coded, row: int) -> None:
    """Round its weights into `work.words`, and leave their scale in `lanes.outgoing`."""
    scores, row_max, total = work.scores + row * BLOCK_KEYS, _finish_scores(job, work, tile, block, row), splat(0.0)
    for place in range(0, block.size, LANES):
        score = load(scores, place)
        weight = exp(score - row_max)
        total = total + weight
        store(scores, place, select(score == splat(-INFINITY), splat(0.0), weight * load(block.values, place)))
    scale, inverse = rounding(scores, block.size, WEIGHT_LEVELS)
    for place in range(0, block.size, LANES):
        store_low_bytes(
            address_of(work.words) + row * BLOCK_KEYS + place, fma(load(scores, place), inverse, splat(ROUNDER))
        )
    rescale = first_lane(exp(splat(tile.row_max[row]) - row_max))
    work.lanes.rescale[row], work.lanes.outgoing[row] = rescale, first_lane(scale)
    tile.row_max[row], tile.row_sum[row] = first_lane(row_max), tile.row_sum[row] * rescale + lane_sum(total)


@helper
def _attend_block(job: ForwardJob, work: Workspace, tile: Tile, block: Coded, start: int, upcoming: Coded) -> None:
    end, width = smaller(work.chunk.end_key - block.first_key, block.size), aligned(job.value_dim)
    if tile.anchors != address_of(block.anchors):
        _multiply_anchors(job, work, tile, block.anchors)
    _find_real_keys(job, work, block, start - block.first_key, end)
    next_keys = address_of(upcoming.keys if tile.anchors == address_of(upcoming.anchors) else upcoming.anchors)
    key_bytes = address_of(upcoming.keys + upcoming.size * (1 + key_words(job))) - next_keys
    keys = Stream(block.keys + block.size, block.size, key_words(job), end, next_keys, key_bytes)
    _multiply(
        work.scores, BLOCK_KEYS, keys, _query(job, tile, 0) + _HEADER, _HEADER + aligned(job.dim) // 4, tile.count, True
    )
    for row in range(tile.count):
        _weigh_row(job, work, tile, block, row)
    value_bytes = upcoming.size * (4 + width)
    values = Stream(
        block.values + block.size, width, (end + 3) // 4, job.value_dim, address_of(upcoming.values), value_bytes
    )
    _multiply(work.rows, work.value_dim, values, work.words, BLOCK_KEYS // 4, tile.count, False)
    for row in range(tile.count):
        rescale, scale = splat(work.lanes.rescale[row]), splat(work.lanes.outgoing[row])
        for index in range(row * work.value_dim, (row + 1) * work.value_dim, LANES):
            store(tile.sums, index, fma(load(work.rows, index), scale, load(tile.sums, index) * rescale))


@helper
def _decode(job: ForwardJob, work: Workspace, item: int) -> None:
    start_item(job, work, item, 0)
    if work.chunk.tiles == 0:
        return
    tile, start = tile_at(work, 0), work.chunk.first_key
    _load_queries(job, work, tile)
    while start < work.chunk.end_key:
        block = block_with(job, work, start)
        following = block.first_key + block.size
        _attend_block(job, work, tile, block, start, block_with(job, work, smaller(following, work.chunk.end_key - 1)))
        start = following
    finish_sums(job, work, tile, tile.sums)
    finish_tile(job, work, tile, tile.sums, item)


attention_decode = kernel_over(_decode)
