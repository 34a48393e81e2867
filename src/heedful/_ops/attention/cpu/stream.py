"""Products of a few rows with keys or values that are read once, in place, with the head dimension in the lanes.

Several heads take turns at each four keys. So in a page, where a key's heads lie side by side, memory is read in order.
"""

from collections.abc import Callable
from typing import NamedTuple

from heedful._cpu.compiler.language import helper, inline
from heedful._cpu.runtime.jobs import BFLOAT16, FLOAT16, FLOAT32, Operand
from heedful._cpu.simd.dtypes import HAS_MASKS, element_bytes, read_at_most, read_vector
from heedful._cpu.simd.memory import CACHE_LINE, Floats, Longs, address_of, prefetch
from heedful._cpu.simd.vectors import Vec, fma, larger, load, smaller, splat, store, store_sums, whole_vectors
from heedful._cpu.target import LANES
from heedful._ops.attention.cpu.blocks import copy_slots, keys_address
from heedful._ops.attention.cpu.job import BLOCK_KEYS, PAIRS_STRIDE, AttentionJob
from heedful._ops.attention.cpu.pages import head_step, list_rows
from heedful._ops.attention.cpu.workspace import Workspace

_BYTES_AHEAD = 8192
_HAS_32_REGISTERS = LANES != 8


class Kind(NamedTuple):
    """Of the rows that are streamed."""

    dtype: int
    is_ragged: bool  # they end inside a vector


class Streamed(NamedTuple):
    """The seen slots' rows, for the first head. `ahead` has the rows to prefetch in their place."""

    addresses: Longs
    ahead: Longs
    size: int  # elements in a row
    head_step: int


class Few(NamedTuple):
    """Queries or sums, and their pairs with the slots, PAIRS_STRIDE apart. Each head's rows lie in its own tile."""

    rows: Floats
    pairs: Floats
    number: int  # of the rows
    heads: int


class Four(NamedTuple):
    """Four slots' rows. With each vector of them, the next `pace` bytes from `upcoming` on are prefetched."""

    addresses: tuple[int, int, int, int]
    upcoming: int
    pace: int


Vectors = tuple[Vec, Vec, Vec, Vec]
Step = Callable[[Four, Kind, int, Floats, Floats, int], None]  # its last argument is the number of rows: 1, 2 or 4


@inline
def _read(address: int, kind: Kind, column: int, size: int) -> Vec:
    address += column * element_bytes(kind.dtype)
    return read_at_most(address, kind.dtype, size - column) if kind.is_ragged else read_vector(address, kind.dtype)


@inline
def _read_four(four: Four, upcoming: int, kind: Kind, at: int, size: int) -> Vectors:
    """Spread so evenly, the prefetches keep memory always busy."""
    (w, x, y, z), lines = four.addresses, larger(4 * LANES * element_bytes(kind.dtype) // CACHE_LINE, 1)
    for line in range(lines):
        prefetch(upcoming + line * (four.pace // lines))
    return _read(w, kind, at, size), _read(x, kind, at, size), _read(y, kind, at, size), _read(z, kind, at, size)


@inline
def _add_products(sums: Vectors, x: Vectors, y: Vec) -> Vectors:
    return fma(x[0], y, sums[0]), fma(x[1], y, sums[1]), fma(x[2], y, sums[2]), fma(x[3], y, sums[3])


@inline
def _store_dots(scores: Floats, row: int, sums: Vectors) -> None:
    store_sums(scores + row * PAIRS_STRIDE, sums[0], sums[1], sums[2], sums[3])


@inline
def _dots(keys: Four, kind: Kind, size: int, rows: Floats, scores: Floats, number: int) -> None:
    a = b = c = d = splat(0.0), splat(0.0), splat(0.0), splat(0.0)
    upcoming, width = keys.upcoming, whole_vectors(size)
    for at in range(0, size, LANES):
        x, upcoming = _read_four(keys, upcoming, kind, at, size), upcoming + keys.pace
        a = _add_products(a, x, load(rows, at))
        if number > 1:
            b = _add_products(b, x, load(rows, width + at))
        if number > 2:
            c, d = _add_products(c, x, load(rows, 2 * width + at)), _add_products(d, x, load(rows, 3 * width + at))
    _store_dots(scores, 0, a)
    if number > 1:
        _store_dots(scores, 1, b)
    if number > 2:
        _store_dots(scores, 2, c)
        _store_dots(scores, 3, d)


@inline
def _weights_of(pairs: Floats, row: int) -> Vectors:
    own = pairs + row * PAIRS_STRIDE
    return splat(own[0]), splat(own[1]), splat(own[2]), splat(own[3])


@inline
def _add_weighted(sums: Floats, x: Vectors, weights: Vectors) -> None:
    total = fma(x[3], weights[3], fma(x[2], weights[2], fma(x[1], weights[1], x[0] * weights[0])))
    store(sums, 0, total + load(sums, 0))


@inline
def _sums(values: Four, kind: Kind, size: int, sums: Floats, pairs: Floats, number: int) -> None:
    a, b, c, d = _weights_of(pairs, 0), _weights_of(pairs, 1), _weights_of(pairs, 2), _weights_of(pairs, 3)
    upcoming, width = values.upcoming, whole_vectors(size)
    for at in range(0, size, LANES):
        x, upcoming = _read_four(values, upcoming, kind, at, size), upcoming + values.pace
        _add_weighted(sums + at, x, a)
        if number > 1:
            _add_weighted(sums + (width + at), x, b)
        if number > 2:
            _add_weighted(sums + (2 * width + at), x, c)
            _add_weighted(sums + (3 * width + at), x, d)


@inline
def _upcoming(streamed: Streamed, row_bytes: int, heads: int, slot: int, head: int) -> int:
    """Where the head's share of the next four slots' rows starts, if they are one run. If not, they get a burst."""
    ahead, step = streamed.ahead + slot, streamed.head_step
    if ahead[3] - ahead[0] == 3 * heads * row_bytes and (heads == 1 or step == row_bytes):
        return ahead[0] + 4 * head * row_bytes
    for index in range(4):
        for offset in range(0, row_bytes, CACHE_LINE):
            prefetch(ahead[index] + head * step + offset)
    return streamed.addresses[slot]


@inline
def _list_seen(job: AttentionJob, work: Workspace, operand: Operand, count: int, heads: int) -> Streamed:
    addresses, seen, keys = work.block.row_addresses, work.seen.count, work.block.slot_keys + work.seen.first
    ahead, distance = (
        addresses + PAIRS_STRIDE,
        larger(_BYTES_AHEAD // (heads * count * element_bytes(operand.dtype)) & -4, 4),
    )
    if job.page_table.given:
        distance = smaller(distance, BLOCK_KEYS)
        listed = smaller(seen + distance, work.chunk.end_key - keys[0])
        list_rows(job, work, operand, keys[0], keys[0] + listed, ahead)
        for slot in range(seen):
            addresses[slot] = ahead[slot]
        for slot in range(listed, seen + distance + 3):
            ahead[slot] = ahead[listed - 1]
        ahead = ahead + distance
    else:
        first, stride = keys_address(job, work, operand), operand.row_stride
        for slot in range(seen):
            addresses[slot] = first + keys[slot] * stride
        for slot in range(seen + 3):
            ahead[slot] = addresses[0] + (distance + slot) * stride
    return Streamed(addresses, ahead, count, head_step(operand) if job.page_table.given else operand.head_stride)


@inline
def _list_copies(job: AttentionJob, work: Workspace, operand: Operand, count: int, head: int) -> Streamed:
    """For rows that cannot be read as vectors where they lie."""
    work.problem.kv_head += head
    copy_slots(job, work, work.block.spare, operand, count)
    work.problem.kv_head -= head
    addresses, width = work.block.row_addresses, whole_vectors(count)
    for slot in range(work.seen.count + 3):
        addresses[slot] = address_of(work.block.spare + (work.seen.first + slot) * width)
    return Streamed(addresses, addresses, width, 0)


def _product(step: Step) -> Callable[[AttentionJob, Workspace, Operand, int, Few], None]:
    @inline
    def in_passes(work: Workspace, streamed: Streamed, kind: Kind, few: Few, together: int) -> None:
        """The last pass may take rows that hold junk, and give junk."""
        (addresses, _, size, head_step), tile_floats = streamed, work.tile_bytes // 4
        row_bytes, passes = size * element_bytes(kind.dtype), (few.number + together - 1) // together
        pace = 4 * LANES * element_bytes(kind.dtype) // passes
        for slot in range(0, work.seen.count, 4):
            for head in range(few.heads):
                rows, pairs = few.rows + head * tile_floats, few.pairs + (head * few.number * PAIRS_STRIDE + slot)
                own, offset, upcoming = (
                    addresses + slot,
                    head * head_step,
                    _upcoming(streamed, row_bytes, few.heads, slot, head),
                )
                four = own[0] + offset, own[1] + offset, own[2] + offset, own[3] + offset
                if slot + 4 > work.seen.count:  # a weight of zero would not hide an infinity
                    zeros, left = address_of(work.zeros), work.seen.count - slot
                    four = four[0], four[1] if left > 1 else zeros, four[2] if left > 2 else zeros, zeros
                for _turn in range(passes):
                    step(Four(four, upcoming, pace), kind, size, rows, pairs, together)
                    rows, pairs = rows + together * whole_vectors(size), pairs + together * PAIRS_STRIDE
                    upcoming += pace * (whole_vectors(size) // LANES)

    @inline
    def loop(work: Workspace, streamed: Streamed, kind: Kind, few: Few) -> None:
        if few.number == 1:
            in_passes(work, streamed, kind, few, 1)
        elif few.number == 2 or not _HAS_32_REGISTERS:
            in_passes(work, streamed, kind, few, 2)
        else:
            in_passes(work, streamed, kind, few, 4)

    @helper
    def for_its_dtype(work: Workspace, streamed: Streamed, dtype: int, few: Few) -> None:
        if HAS_MASKS and streamed.size % LANES:
            in_passes(work, streamed, Kind(dtype, True), few, 2)
        elif dtype == FLOAT32:  # as constants, so that each dtype gets loops with no branch and no mask in them
            loop(work, streamed, Kind(FLOAT32, False), few)
        elif dtype == BFLOAT16:
            loop(work, streamed, Kind(BFLOAT16, False), few)
        else:
            in_passes(work, streamed, Kind(FLOAT16, False), few, 2)

    @helper
    def product(job: AttentionJob, work: Workspace, operand: Operand, count: int, few: Few) -> None:
        if (HAS_MASKS or count % LANES == 0) and operand.column_stride == element_bytes(operand.dtype):
            for_its_dtype(work, _list_seen(job, work, operand, count, few.heads), operand.dtype, few)
            return
        for head in range(few.heads):
            rows, pairs = few.rows + head * (work.tile_bytes // 4), few.pairs + head * few.number * PAIRS_STRIDE
            for_its_dtype(work, _list_copies(job, work, operand, count, head), FLOAT32, Few(rows, pairs, few.number, 1))

    return product


# The first fills the pairs with dot products. The second adds to the rows, and needs three zeros after each's weights.
find_dots, add_weighted_rows = _product(_dots), _product(_sums)
