"""Blocks of keys: leaving out the padding, finding what a tile can see, and staging keys and values.

Causality, windows, padding and packing all end here as one range of slots per tile. Keys outside the range are
never multiplied, so they cost nothing and may hold NaN.
"""

from heedful._cpu.compiler.language import helper, inline, shared
from heedful._cpu.products.views import Matrix, row_major
from heedful._cpu.runtime.jobs import Operand
from heedful._cpu.simd.lookahead import prefetch_operand
from heedful._cpu.simd.memory import Bytes, Floats
from heedful._cpu.simd.rows import copy_plain_row, is_plain, read_row
from heedful._cpu.simd.vectors import (
    lane_numbers,
    larger,
    smaller,
    splat_word,
    store_words,
    whole_vectors,
)
from heedful._cpu.target import LANES
from heedful._ops.attention.cpu.dropout import hash_keys
from heedful._ops.attention.cpu.job import AttentionJob
from heedful._ops.attention.cpu.pages import head_address, locate_keys, prefetch_pages, row_in_pages
from heedful._ops.attention.cpu.workspace import Workspace, sample_address


@inline
def finish_block(job: AttentionJob, work: Workspace, start: int, end: int, count: int) -> None:
    work.block.slots_before[end - start] = count
    work.block.start, work.block.span, work.block.slots, work.block.staged = start, end - start, count, False
    if job.seeds.given:
        hash_keys(job, work, 0)


@helper
def select_block(job: AttentionJob, work: Workspace, start: int, end: int) -> None:
    """Give a slot to each key from `start` to `end` that is not padding."""
    has_padding, stride = job.key_mask.given, job.key_mask.column_stride
    key_mask = Bytes(sample_address(job, work, job.key_mask) if has_padding else 0)
    slot_keys, slots_before, count = work.block.slot_keys, work.block.slots_before, 0
    if has_padding:
        for key in range(start, end):
            slots_before[key - start], slot_keys[count] = count, key
            count += 1 if key_mask[key * stride] else 0
    else:
        count = end - start
        for slot in range(0, count, LANES):
            store_words(slots_before, slot, lane_numbers() + splat_word(slot))
            store_words(slot_keys, slot, lane_numbers() + splat_word(start + slot))
    if job.page_table.given:
        locate_keys(job, work, start, end)
    finish_block(job, work, start, end, count)


@inline
def keys_address(job: AttentionJob, work: Workspace, operand: Operand) -> int:
    """Where the current problem starts in an operand that has a row for each key; or its head, in the first page."""
    if job.page_table.given:
        return head_address(job, work, operand)
    return (
        sample_address(job, work, operand)
        + work.problem.kv_head * operand.head_stride
        + work.problem.k_start * operand.row_stride
    )


@inline
def slot_offset(job: AttentionJob, work: Workspace, operand: Operand, slot: int) -> int:
    """Of the slot's row, from `keys_address`."""
    if job.page_table.given:
        return row_in_pages(operand, work.block.slot_pages[slot], work.block.slot_places[slot])
    return work.block.slot_keys[slot] * operand.row_stride


@inline
def is_scattered(job: AttentionJob, work: Workspace) -> bool:
    """The slots' rows do not follow each other at one stride."""
    keys, slots = work.block.slot_keys, work.block.slots
    return job.page_table.given or keys[slots - 1] - keys[0] >= slots


@shared
def copy_slots(job: AttentionJob, work: Workspace, target: Floats, operand: Operand, count: int) -> None:
    """Copy the block's keys or values to float32 rows of whole vectors, one per slot."""
    address = keys_address(job, work, operand)
    if is_plain(operand, count):
        for slot in range(work.block.slots):
            copy_plain_row(target + slot * count, address + slot_offset(job, work, operand, slot), count, 1.0)
        return
    for slot in range(work.block.slots):
        row = address + slot_offset(job, work, operand, slot)
        read_row(target + slot * whole_vectors(count), operand, row, count, 1.0)


@inline
def seen_keys(work: Workspace) -> Matrix:
    return row_major(work.block.keys + work.seen.first * work.block.key_stride, work.block.key_stride)


@inline
def seen_values(work: Workspace) -> Matrix:
    return row_major(work.block.values + work.seen.first * work.block.value_stride, work.block.value_stride)


@helper
def prefetch_keys(job: AttentionJob, work: Workspace, keys: Operand, values: Operand, first: int, end: int) -> None:
    """Prefetch these rows of k and v, or of their gradients."""
    if job.page_table.given:
        prefetch_pages(job, work, values, first, end, job.value_dim)
        prefetch_pages(job, work, keys, first, end, job.dim)
        return
    prefetch_operand(
        work.ahead, values, keys_address(job, work, values) + first * values.row_stride, end - first, job.value_dim
    )
    prefetch_operand(work.ahead, keys, keys_address(job, work, keys) + first * keys.row_stride, end - first, job.dim)


@inline
def seen_span(work: Workspace) -> tuple[int, int]:
    """The first key that the tile can see in this block, and the length of the range up to its last."""
    first = work.block.slot_keys[work.seen.first]
    return first, work.block.slot_keys[work.seen.first + work.seen.count - 1] + 1 - first


@inline
def select_range(work: Workspace, first: int, end: int) -> bool:
    """Find the block's slots among the keys from `first` to `end`, and tell whether there are any."""
    work.seen.first = work.block.slots_before[smaller(larger(first - work.block.start, 0), work.block.span)]
    work.seen.count = (
        work.block.slots_before[smaller(larger(end - work.block.start, 0), work.block.span)] - work.seen.first
    )
    return work.seen.count > 0
