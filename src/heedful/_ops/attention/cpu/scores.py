"""From q . k to the final score: softcap, bias, ALiBi, hiding and the score function. Plain tiles skip each pass.

A hidden score is replaced by -inf, never added to, so that a hidden key's size cannot matter. The score function
comes last, and its routine leaves -inf as it is.
"""

from heedful._cpu.compiler.language import helper
from heedful._cpu.runtime.jobs import Operand
from heedful._cpu.simd.functions import INFINITY, tanh
from heedful._cpu.simd.rows import copy, transpose
from heedful._cpu.simd.vectors import (
    absolute,
    all_lanes,
    lane_numbers,
    load,
    load_words,
    select,
    signed_to_floats,
    splat,
    splat_word,
    store,
    whole_vectors,
)
from heedful._cpu.target import LANES, PANEL
from heedful._ops.attention.cpu.blocks import seen_span
from heedful._ops.attention.cpu.calling import call_score_routine, note_fault
from heedful._ops.attention.cpu.job import FAULTY, AttentionJob
from heedful._ops.attention.cpu.tiles import read_rows
from heedful._ops.attention.cpu.workspace import Tile, Workspace


@helper
def _cap(job: AttentionJob, work: Workspace, tile: Tile) -> None:
    cap, inverse, backward = splat(job.softcap), splat(1.0) / splat(job.softcap), work.differentiates
    for lane in range(0, tile.width, LANES):
        for index in range(lane, work.seen.count * PANEL, PANEL):
            squashed = tanh(load(work.scores, index) * inverse)
            store(work.scores, index, squashed * cap)
            if backward:
                store(work.squashed, index, squashed)


@helper
def _apply_pairs(work: Workspace, tile: Tile, is_bias: bool) -> None:
    """Apply the mask or the bias in `work.pairs`."""
    keys, hides = work.block.slot_keys + work.seen.first, splat(-INFINITY if is_bias else 0.0)
    for slot in range(work.seen.count):
        scores, pairs = work.scores + slot * PANEL, work.pairs + (keys[slot] - keys[0]) * PANEL
        for lane in range(0, tile.width, LANES):
            score, pair = load(scores, lane), load(pairs, lane)
            store(scores, lane, select(pair == hides, splat(-INFINITY), score + pair if is_bias else score))


@helper
def _add_bias_to_unmasked(work: Workspace, tile: Tile) -> None:
    """A bias of +inf or NaN must not bring back what the mask has hidden."""
    keys, hidden = work.block.slot_keys + work.seen.first, splat(-INFINITY)
    for slot in range(work.seen.count):
        scores, pairs = work.scores + slot * PANEL, work.pairs + (keys[slot] - keys[0]) * PANEL
        for lane in range(0, tile.width, LANES):
            score, bias = load(scores, lane), load(pairs, lane)
            store(scores, lane, select(score == hidden, hidden, select(bias == hidden, hidden, score + bias)))


@helper
def _subtract_distances(work: Workspace, tile: Tile) -> None:
    keys, top = work.block.slot_keys + work.seen.first, tile.queries[0]
    position = top + work.problem.offset  # subtract as integers first: float32 cannot count past 2**24
    for lane in range(0, tile.width, LANES):
        below_top = signed_to_floats(load_words(tile.queries, lane) - splat_word(top))
        slopes = load(tile.slopes, lane)
        for slot in range(work.seen.count):
            distance, index = absolute(splat(position - keys[slot]) + below_top), slot * PANEL + lane
            store(work.scores, index, load(work.scores, index) - slopes * distance)


@helper
def _hide_outside_window(work: Workspace, tile: Tile) -> None:
    keys, width = work.block.slot_keys + work.seen.first, splat_word(work.problem.highest - work.problem.lowest + 1)
    first_for_all, last_for_all = (
        tile.queries[tile.count - 1] + work.problem.lowest,
        tile.queries[0] + work.problem.highest,
    )
    if first_for_all <= keys[0] and keys[work.seen.count - 1] <= last_for_all:
        return
    for slot in range(work.seen.count):
        if not first_for_all <= keys[slot] <= last_for_all:
            scores, key = work.scores + slot * PANEL, splat_word(keys[slot] - work.problem.lowest)
            for lane in range(0, tile.width, LANES):
                inside = key - load_words(tile.queries, lane) < width  # unsigned, so it checks both sides
                store(scores, lane, select(inside, load(scores, lane), splat(-INFINITY)))


@helper
def _apply_verdicts(work: Workspace, tile: Tile) -> None:
    scores, kept = work.scores, work.seen.kept
    for lane in range(0, tile.width, LANES):
        for index in range(lane, work.seen.count * PANEL, PANEL):
            store(scores, index, select(load(kept, index) == splat(0.0), splat(-INFINITY), load(scores, index)))


@helper
def _note_mask_faults(job: AttentionJob, work: Workspace, tile: Tile) -> None:
    keys, zero = work.block.slot_keys + work.seen.first, splat(0.0)
    for lane in range(0, tile.width, LANES):
        is_row = lane_numbers() + splat_word(lane) < splat_word(tile.count)
        for slot in range(work.seen.count):
            index = slot * PANEL + lane
            is_faulty = select(is_row & (load(work.seen.kept, index) == splat(FAULTY)), splat(1.0), zero)
            is_faulty = select(load(work.scores, index) == splat(-INFINITY), zero, is_faulty)
            if not all_lanes(is_faulty == zero):
                note_fault(job.faults.address + job.faults.column_stride, is_faulty, tile.queries + lane, keys[slot])


@helper
def read_pairs(job: AttentionJob, work: Workspace, tile: Tile, operand: Operand) -> None:
    """Fill `work.pairs` from a bias, or its tangent."""
    first, span = seen_span(work)
    read_rows(job, work, tile, work.rows, operand, first, span, work.ones)
    transpose(work.pairs, PANEL, work.rows, whole_vectors(span), tile.count, span)


@helper
def finish_scores(job: AttentionJob, work: Workspace, tile: Tile) -> None:
    if job.softcap:
        _cap(job, work, tile)
    if job.alibi.given:
        _subtract_distances(work, tile)
    if work.seen.partly_masked:
        _apply_pairs(work, tile, False)
    if job.bias.given:
        read_pairs(job, work, tile, job.bias)
        if work.seen.partly_masked:
            _add_bias_to_unmasked(work, tile)
        else:
            _apply_pairs(work, tile, True)
    _hide_outside_window(work, tile)
    if job.blocks.given and work.seen.has_verdicts:
        _apply_verdicts(work, tile)
        if job.faults.given:
            _note_mask_faults(job, work, tile)
    if job.score_floats.given:
        if work.differentiates:
            copy(work.unmodified, work.scores, work.seen.count * PANEL)
        work.routine.scores = work.routine.results = work.scores
        work.routine.fault = job.faults.address if job.faults.given else 0
        call_score_routine(job, work, tile, job.score_routine)
