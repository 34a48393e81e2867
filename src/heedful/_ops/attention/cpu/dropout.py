"""The mask of `_core/dropout.py`, on vectors."""

from heedful._core.dropout import FIRST_FACTOR, QUERY_STEP, SECOND_FACTOR
from heedful._cpu.compiler.language import helper, inline
from heedful._cpu.simd.memory import Floats
from heedful._cpu.simd.vectors import (
    Mask,
    Words,
    load,
    load_words,
    select,
    splat,
    splat_word,
    store,
    store_words,
)
from heedful._cpu.target import LANES, PANEL
from heedful._ops.attention.cpu.job import AttentionJob
from heedful._ops.attention.cpu.workspace import Tile, Workspace


@inline
def _mix(x: Words) -> Words:
    x = (x ^ (x >> 16)) * splat_word(FIRST_FACTOR)
    x = (x ^ (x >> 13)) * splat_word(SECOND_FACTOR)
    return x ^ (x >> 16)


@helper
def hash_queries(job: AttentionJob, tile: Tile) -> None:
    """Turn the seeds in `tile.hashes` into each row's hash."""
    for lane in range(0, tile.width, LANES):
        steps = (load_words(tile.queries, lane) + splat_word(job.first_query)) * splat_word(QUERY_STEP)
        store_words(tile.hashes, lane, _mix(_mix(load_words(tile.hashes, lane)) + steps))


@helper
def hash_keys(job: AttentionJob, work: Workspace, first: int) -> None:
    """`first` is the index of key 0 among all the keys."""
    for slot in range(0, work.block.slots, LANES):
        store_words(
            work.block.slot_hashes,
            slot,
            _mix(load_words(work.block.slot_keys, slot) + splat_word(job.first_key + first + 1)),
        )


@inline
def _is_dropped(query_hashes: Words, key_hashes: Words, threshold: Words) -> Mask:
    x = (query_hashes ^ key_hashes) * splat_word(FIRST_FACTOR)
    return (x ^ (x >> 15)) * splat_word(SECOND_FACTOR) < threshold


@helper
def drop(job: AttentionJob, work: Workspace, tile: Tile, target: Floats, weights: Floats) -> None:
    """Copy a panel of weights, with zeros for the dropped ones. Callers apply `keep_scale` where it is cheapest."""
    threshold, key_hashes = splat_word(job.drop_below), work.block.slot_hashes + work.seen.first
    for lane in range(0, tile.width, LANES):
        query_hashes = load_words(tile.hashes, lane)
        for slot in range(work.seen.count):
            dropped, index = _is_dropped(query_hashes, splat_word(key_hashes[slot]), threshold), slot * PANEL + lane
            store(target, index, select(dropped, splat(0.0), load(weights, index)))


@helper
def drop_along_keys(job: AttentionJob, work: Workspace, row_hash: int, weights: Floats) -> None:
    """For one row, whose weights lie side by side."""
    key_hashes = work.block.slot_hashes + work.seen.first
    for slot in range(0, work.seen.count, LANES):
        dropped = _is_dropped(splat_word(row_hash), load_words(key_hashes, slot), splat_word(job.drop_below))
        store(weights, slot, select(dropped, splat(0.0), load(weights, slot)))
