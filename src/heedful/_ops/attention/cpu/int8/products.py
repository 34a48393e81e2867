"""The tiled kernel's steps in int8. `../products.py` says what each function does.

Queries and weights lie along the lanes, each lane with its own scale. A value's scale moves into its weights, which are
then scaled anew for each block.
"""

from heedful._cpu.compiler.language import helper, inline
from heedful._cpu.products.choice import lane_levels
from heedful._cpu.products.matmul import multiply
from heedful._cpu.products.packing import ROUNDER
from heedful._cpu.products.product import LANES_HEADER, ROW_TERMS, multiply_add
from heedful._cpu.products.views import Factors, Matrix, Sizes, panel_rows
from heedful._cpu.runtime.jobs import Operand
from heedful._cpu.simd.functions import INFINITY, coarse_exp, exp
from heedful._cpu.simd.lookahead import PIECE_BYTES, prefetch_rows
from heedful._cpu.simd.memory import Bytes, Floats, Ints, address_of
from heedful._cpu.simd.rows import fill, transpose
from heedful._cpu.simd.vectors import (
    Vec,
    absolute,
    bits_of,
    fma,
    from_bits,
    load,
    maximum,
    select,
    signed_to_floats,
    smaller,
    splat,
    splat_word,
    store,
)
from heedful._cpu.target import LANES, PANEL
from heedful._ops.attention.cpu.dropout import drop
from heedful._ops.attention.cpu.int8.rotation import find_signs, rotate, rotate_back
from heedful._ops.attention.cpu.int8.segments import Coded, aligned, block_with, key_words, without_anchors
from heedful._ops.attention.cpu.job import BLOCK_KEYS, AttentionJob, ForwardJob
from heedful._ops.attention.cpu.softmax import largest_scores
from heedful._ops.attention.cpu.tiles import read_rows
from heedful._ops.attention.cpu.workspace import Tile, Workspace

_MOST = lane_levels()
_QUERY_LEVELS, _QUERY_OFFSET = _MOST.signed, _MOST.offset
WEIGHT_LEVELS = _MOST.unsigned
_LEAST_NORMAL = 1e-35
_ROUNDERS = 0x4B400000 ^ 0x40000000  # what is left of ROUNDER's own bits, after four bytes have been shifted together


@inline
def _quad(a: Vec, b: Vec, c: Vec, d: Vec) -> Vec:
    """Of four numbers from 0 to 255, to which ROUNDER has been added."""
    return from_bits(bits_of(a) ^ (bits_of(b) << 8) ^ (bits_of(c) << 16) ^ (bits_of(d) << 24) ^ splat_word(_ROUNDERS))


@inline
def _signed_quad(a: Vec, b: Vec, c: Vec, d: Vec) -> Vec:
    byte = splat_word(0xFF)
    return from_bits(
        (bits_of(a) & byte) ^ ((bits_of(b) & byte) << 8) ^ ((bits_of(c) & byte) << 16) ^ (bits_of(d) << 24)
    )


def end_of_block(job: AttentionJob, work: Workspace, start: int) -> int:
    block = block_with(job, work, start)
    return smaller(block.first_key + block.size, work.chunk.end_key)


def prefetch_block(job: AttentionJob, work: Workspace, start: int) -> None:
    if start < work.chunk.end_key:
        block = block_with(job, work, start)
        values, keys = block.size * (4 + aligned(job.value_dim)), 4 * block.size * (1 + key_words(job))
        prefetch_rows(work.ahead, address_of(block.values), values // PIECE_BYTES + 1, PIECE_BYTES, PIECE_BYTES)
        prefetch_rows(work.ahead, address_of(block.keys), keys // PIECE_BYTES + 1, PIECE_BYTES, PIECE_BYTES)


def load_queries(job: AttentionJob, work: Workspace, tile: Tile) -> None:
    find_signs(work.key_signs, job.dim)
    read_rows(job, work, tile, work.rows, job.q, 0, job.dim, tile.scales)
    rotate(work.rows, work.dim, tile.count, job.dim, work.key_signs)
    transpose(tile.q, PANEL, work.rows, work.dim, tile.count, job.dim)
    rounder, tile.anchors = splat(ROUNDER + _QUERY_OFFSET), 0
    for lane in range(0, tile.width, LANES):
        q, largest, check = tile.q + lane, splat(0.0), splat(0.0)
        for index in range(0, job.dim * PANEL, PANEL):
            largest, check = maximum(absolute(load(q, index)), largest), fma(load(q, index), splat(0.0), check)
        inverse = splat(_QUERY_LEVELS) / maximum(largest, splat(_LEAST_NORMAL))
        store(tile.q_words, lane, fma(largest, splat(1 / _QUERY_LEVELS), check))
        store(tile.q_words, PANEL + lane, splat(0.0))
        for word in range(key_words(job)):
            four = q + 4 * word * PANEL
            a, b = fma(load(four, 0), inverse, rounder), fma(load(four, PANEL), inverse, rounder)
            c, d = fma(load(four, 2 * PANEL), inverse, rounder), fma(load(four, 3 * PANEL), inverse, rounder)
            store(tile.q_words, (LANES_HEADER + word) * PANEL + lane, _signed_quad(a, b, c, d))


@helper
def _close_gaps(job: AttentionJob, work: Workspace, coded: Coded) -> Coded:
    """A copy of the block without its padding."""
    block, width = work.block, aligned(job.value_dim)
    keys, values = block.spare, block.spare + BLOCK_KEYS * (1 + key_words(job))
    for slot in range(block.slots):
        place = block.slot_keys[slot] - coded.first_key
        for word in range(1 + key_words(job)):
            Ints(address_of(keys))[word * BLOCK_KEYS + slot] = Ints(address_of(coded.keys))[word * coded.size + place]
        values[slot] = coded.values[place]
        target = Bytes(address_of(values + (BLOCK_KEYS + slot // 4 * width)) + slot % 4)
        source = Bytes(address_of(coded.values + (coded.size + place // 4 * width)) + place % 4)
        for index in range(0, 4 * job.value_dim, 4):
            target[index] = source[index]
    return Coded(coded.anchors, keys, values, BLOCK_KEYS, block.slot_keys[0])


@helper
def _find_terms(job: AttentionJob, work: Workspace, coded: Coded) -> None:
    """For each key, what the product adds to its sums, and multiplies them by."""
    scales, excesses = work.scores, work.scores + BLOCK_KEYS  # free until the product; `pairs` may hold the mask
    terms, offsets = work.block.terms, splat_word(_QUERY_OFFSET * 0x01010101)
    for place in range(0, coded.size, LANES):
        excess, scale = splat(0.0), without_anchors(load(coded.keys, place))
        for word in range(1, 1 + key_words(job) if _QUERY_OFFSET else 0):
            excess = multiply_add(load(coded.keys, word * coded.size + place), from_bits(offsets), excess)
        store(scales, place, scale)
        store(excesses, place, splat(0.0) - signed_to_floats(bits_of(excess)) * scale)
    for slot in range(work.block.slots):
        place, own = work.block.first_place + slot, terms + ROW_TERMS * slot
        own[0], own[1] = scales[place], excesses[place]
        Ints(address_of(own))[2] = 1 + (Ints(address_of(coded.keys))[place] & 3)


def stage_rows(job: AttentionJob, work: Workspace, keys: Operand, values: Operand) -> None:
    block = work.block
    coded, first, last = block_with(job, work, block.slot_keys[0]), block.slot_keys[0], block.slot_keys[block.slots - 1]
    if last - first >= block.slots:
        coded = _close_gaps(job, work, coded)
    block.anchors, block.first_place, block.key_stride = coded.anchors, first - coded.first_key, coded.size
    block.keys, block.values = coded.keys + (coded.size + block.first_place), coded.values + coded.size
    _find_terms(job, work, coded)
    block.has_nan = False
    for slot in range(block.slots):
        scale = coded.values[block.first_place + slot]
        block.value_scales[slot] = scale if scale == scale else -0.0
        block.has_nan |= scale != scale


@helper
def _multiply_anchors(job: AttentionJob, work: Workspace, tile: Tile) -> None:
    anchors, width, tile.anchors = work.block.anchors, aligned(job.dim), address_of(work.block.anchors)
    for lane in range(0, tile.width, LANES):
        a = b = c = d = e = f = splat(0.0)
        for index in range(0, job.dim, 2):  # both are padded with zeros
            x, y = load(tile.q, index * PANEL + lane), load(tile.q, (index + 1) * PANEL + lane)
            a, b = fma(x, splat(anchors[index]), a), fma(y, splat(anchors[index + 1]), b)
            c, d = fma(x, splat(anchors[width + index]), c), fma(y, splat(anchors[width + index + 1]), d)
            e, f = fma(x, splat(anchors[2 * width + index]), e), fma(y, splat(anchors[2 * width + index + 1]), f)
        store(tile.q_words, 2 * PANEL + lane, a + b)
        store(tile.q_words, 3 * PANEL + lane, c + d)
        store(tile.q_words, 4 * PANEL + lane, e + f)


def multiply_scores(job: AttentionJob, work: Workspace, tile: Tile) -> None:
    block, first = work.block, work.seen.first
    if tile.anchors != address_of(block.anchors):
        _multiply_anchors(job, work, tile)
    factors, sizes = (
        Factors(Floats(0), block.terms + ROW_TERMS * first),
        Sizes(work.seen.count, tile.width, key_words(job)),
    )
    keys = Matrix(block.keys + first, 1, block.key_stride)
    multiply(panel_rows(work.scores), factors, keys, panel_rows(tile.q_words), sizes, work.ahead)


@helper
def _find_poison(work: Workspace, tile: Tile) -> None:
    """NaN in `lanes.dots` for the lanes that see a value which is not finite. Such a value's scale is -0."""
    for slot in range(work.seen.count):
        if Ints(address_of(work.block.value_scales))[work.seen.first + slot] < 0:
            for lane in range(0, tile.width, LANES):
                is_hidden = load(work.scores, slot * PANEL + lane) == splat(-INFINITY)
                store(work.lanes.dots, lane, select(is_hidden, load(work.lanes.dots, lane), splat(INFINITY * 0)))


@inline
def _weigh_scores(work: Workspace, tile: Tile) -> None:
    """As `softmax_step`, with each weight times its value's scale. The largest of those goes to `lanes.outgoing`."""
    value_scales = work.block.value_scales + work.seen.first
    for lane in range(0, tile.width, LANES):
        scores, old_max = work.scores + lane, load(tile.row_max, lane)
        row_max, total, largest = largest_scores(work, scores, old_max), splat(0.0), splat(0.0)
        for slot in range(work.seen.count):
            weight = coarse_exp(load(scores, slot * PANEL) - row_max)
            total, weight = total + weight, weight * splat(value_scales[slot])
            store(scores, slot * PANEL, weight)
            largest = maximum(weight, largest)
        rescale = exp(old_max - row_max)
        store(work.lanes.rescale, lane, rescale)
        store(work.lanes.outgoing, lane, largest)
        store(tile.row_max, lane, row_max)
        store(tile.row_sum, lane, fma(load(tile.row_sum, lane), rescale, total))


@inline
def _round_weights(work: Workspace, tile: Tile, skipped: int, quads: int) -> None:
    """Into `work.words`, after `skipped` zeros."""
    rounder, end = splat(ROUNDER), work.seen.count
    for lane in range(0, tile.width, LANES):
        weights, largest, words = work.scores + lane, load(work.lanes.outgoing, lane), work.words + lane
        inverse = splat(WEIGHT_LEVELS) / maximum(largest, splat(_LEAST_NORMAL))
        store(words, 0, fma(largest, splat(1 / WEIGHT_LEVELS), load(work.lanes.dots, lane)))
        for quad in range(quads):
            slot = 4 * quad - skipped
            a = b = c = d = rounder
            if slot >= 0 and slot + 4 <= end:
                four = weights + slot * PANEL
                a, b = fma(load(four, 0), inverse, rounder), fma(load(four, PANEL), inverse, rounder)
                c, d = fma(load(four, 2 * PANEL), inverse, rounder), fma(load(four, 3 * PANEL), inverse, rounder)
            else:
                a = fma(load(weights, slot * PANEL), inverse, rounder) if slot >= 0 else a
                b = fma(load(weights, (slot + 1) * PANEL), inverse, rounder) if 0 <= slot + 1 < end else b
                c = fma(load(weights, (slot + 2) * PANEL), inverse, rounder) if 0 <= slot + 2 < end else c
                d = fma(load(weights, (slot + 3) * PANEL), inverse, rounder) if slot + 3 < end else d
            store(words, (LANES_HEADER + quad) * PANEL, _quad(a, b, c, d))


def add_values(job: ForwardJob, work: Workspace, tile: Tile) -> None:
    fill(work.lanes.dots, tile.width, 0.0)
    if work.block.has_nan:
        _find_poison(work, tile)
    _weigh_scores(work, tile)
    if job.seeds.given:
        drop(job, work, tile, work.scores, work.scores)
    place, width = work.block.first_place + work.seen.first, aligned(job.value_dim)
    quads = (place % 4 + work.seen.count + 3) // 4
    _round_weights(work, tile, place % 4, quads)
    values, sizes = Matrix(work.block.values + place // 4 * width, 1, width), Sizes(job.value_dim, tile.width, quads)
    multiply(
        panel_rows(tile.sums), Factors(work.lanes.rescale, Floats(0)), values, panel_rows(work.words), sizes, work.ahead
    )


def finish_sums(job: ForwardJob, work: Workspace, tile: Tile, sums: Floats) -> None:
    find_signs(work.value_signs, job.value_dim)
    rotate_back(sums, work.value_dim, tile.count, job.value_dim, work.value_signs)
