"""Blocks of a box's halo and of the extra keys, and which of their keys each query sees."""

from heedful._cpu.compiler.language import helper, inline
from heedful._cpu.simd.functions import INFINITY
from heedful._cpu.simd.memory import Bytes, Floats
from heedful._cpu.simd.vectors import (
    bits_of,
    from_bits,
    gather,
    lane_numbers,
    load,
    load_words,
    select,
    smaller,
    splat,
    splat_word,
    store,
    store_words,
)
from heedful._cpu.target import LANES, PANEL
from heedful._ops.attention.cpu.blocks import finish_block
from heedful._ops.attention.cpu.dropout import hash_keys
from heedful._ops.attention.cpu.job import BLOCK_KEYS, AttentionJob
from heedful._ops.attention.cpu.workspace import Tile, Workspace, sample_address
from heedful._ops.neighborhood.cpu.boxes import Box, Reach, axis_at, box_of, map_of, section_size, token_offset


@inline
def halo_size(box: Box) -> int:
    return box.keys[0] * section_size(box)


@inline
def halo_run(job: AttentionJob, box: Box, index: int, end: int) -> tuple[int, int, int, int]:
    """The places of the halo's key at `index`, and how many keys before `end` run on from it along the last axis."""
    row, c = index // box.keys[2], index % box.keys[2]
    a, b = row // box.keys[1], row % box.keys[1]
    rest = box.keys[2] - c if map_of(job).axis_count == 3 else box.keys[1] - b if map_of(job).axis_count == 2 else end
    return box.first_key[0] + a, box.first_key[1] + b, box.first_key[2] + c, smaller(rest, end - index)


@inline
def entry_of_key(job: AttentionJob, index: int, place: int) -> int:
    """What its place on one axis adds to a pair's entry in `rpb`."""
    axis = axis_at(job, index)
    return (place + axis.kernel - 1) * axis.entry_step


@helper
def select_halo_block(job: AttentionJob, work: Workspace, start: int) -> None:
    """Give a slot to each key of the halo's block at `start` that is not padding."""
    box, has_padding, stride = box_of(work), job.key_mask.given, job.key_mask.column_stride
    key_mask = Bytes(sample_address(job, work, job.key_mask) if has_padding else 0)
    end, index, count = smaller(start + BLOCK_KEYS, halo_size(box)), start, 0
    places, last, step = box.slot_places, map_of(job).axis_count - 1, axis_at(job, map_of(job).axis_count - 1).dilation
    slot_keys, slots_before, entries, run_places = (
        work.block.slot_keys,
        work.block.slots_before,
        box.slot_entries,
        places + last * BLOCK_KEYS,
    )
    while index < end:
        x, y, z, run = halo_run(job, box, index, end)
        token = token_offset(job, box, 0, x) + token_offset(job, box, 1, y) + token_offset(job, box, 2, z)
        entry, place = (
            entry_of_key(job, 0, x) + entry_of_key(job, 1, y) + entry_of_key(job, 2, z),
            x if last == 0 else y if last == 1 else z,
        )
        for along in range(run):
            slots_before[index - start + along], slot_keys[count] = count, token
            places[count], places[BLOCK_KEYS + count] = x, y
            run_places[count], entries[count] = place + along, entry + along
            if not has_padding or key_mask[token * stride]:
                count += 1
            token += step
        index += run
    finish_block(job, work, start, end, count)


@helper
def select_extra_block(job: AttentionJob, work: Workspace, start: int) -> None:
    """Give a slot to each extra key of the block at `start`. Every tile sees them all."""
    count = smaller(map_of(job).extra_count - start, BLOCK_KEYS)
    for slot in range(count):
        work.block.slot_keys[slot] = start + slot
    work.block.slots, work.seen.first, work.seen.count, work.block.staged = count, 0, count, False
    if job.seeds.given:
        hash_keys(job, work, job.k_length)


@inline
def _hide(work: Workspace, tile: Tile, reach: Reach, start: int, end: int, axes: int, with_rpb: bool) -> None:
    box, scores = box_of(work), work.scores
    places, slot_entries = box.slot_places + work.seen.first, box.slot_entries + work.seen.first
    for lane in range(0, tile.width, LANES):
        firsts, widths = reach.firsts + lane, reach.widths + lane
        x, y, z = load_words(firsts, 0), load_words(firsts, PANEL), load_words(firsts, 2 * PANEL)
        x_width, y_width, z_width = load_words(widths, 0), load_words(widths, PANEL), load_words(widths, 2 * PANEL)
        entries, spare = load_words(reach.entries, lane), from_bits(lane_numbers() + splat_word(box.spare_entry + lane))
        for slot in range(start, end):
            index = slot * PANEL + lane
            inside = splat_word(places[slot]) - x < x_width  # unsigned, so it checks both sides
            if axes > 1:
                inside = inside & (splat_word(places[BLOCK_KEYS + slot]) - y < y_width)
            if axes > 2:
                inside = inside & (splat_word(places[2 * BLOCK_KEYS + slot]) - z < z_width)
            store(scores, index, select(inside, load(scores, index), splat(-INFINITY)))
            if with_rpb:
                entry = select(inside, from_bits(entries + splat_word(slot_entries[slot])), spare)
                store_words(box.pair_entries, index, bits_of(entry))


@helper
def add_entries(work: Workspace, tile: Tile, panel: Floats, table: Floats) -> None:
    entries = box_of(work).pair_entries
    for lane in range(0, tile.width, LANES):
        for index in range(lane, work.seen.count * PANEL, PANEL):
            store(panel, index, load(panel, index) + gather(table, entries + index))


@helper
def hide_others(job: AttentionJob, work: Workspace, tile: Tile, reach: Reach) -> None:
    """Hide the scores of the keys outside each query's window, and add `rpb` to the rest."""
    box, seen = box_of(work), work.seen.count
    if map_of(job).rpb.given:
        _hide(work, tile, reach, 0, seen, map_of(job).axis_count, True)
        add_entries(work, tile, work.scores, box.rpb)
    elif map_of(job).axis_count == 3:  # as constants, so that each gets a loop with no branch in it
        _hide(work, tile, reach, 0, seen, 3, False)
    elif map_of(job).axis_count == 2:
        _hide(work, tile, reach, 0, seen, 2, False)
    else:  # on a line, every query sees the middle of the tile's reach
        places, start, end = box.slot_places + work.seen.first, 0, seen
        while start < end and places[start] < reach.firsts[tile.count - 1]:
            start += 1
        while start < end and places[end - 1] >= reach.firsts[0] + reach.widths[0]:
            end -= 1
        _hide(work, tile, reach, 0, start, 1, False)
        _hide(work, tile, reach, end, seen, 1, False)
