"""Products of one query's heads with listed rows of float32. Each head has a row of BLOCK_KEYS factors, or results."""

from typing import NamedTuple

from heedful._cpu.compiler.language import helper, inline
from heedful._cpu.simd.memory import Floats, Longs
from heedful._cpu.simd.vectors import Vec, fma, load, splat, store, store_sums
from heedful._cpu.target import LANES
from heedful._ops.sparse.cpu.job import BLOCK_KEYS


class Listed(NamedTuple):
    addresses: Longs  # the last is repeated three more times
    slots: int
    width: int  # in whole vectors, as are the heads' own rows


class Four(NamedTuple):
    a: Vec
    b: Vec
    c: Vec
    d: Vec


@inline
def _zeros() -> Four:
    return Four(splat(0.0), splat(0.0), splat(0.0), splat(0.0))


@inline
def _add_multiples(sums: Four, x: Four, factor: Vec) -> Four:
    return Four(fma(x.a, factor, sums.a), fma(x.b, factor, sums.b), fma(x.c, factor, sums.c), fma(x.d, factor, sums.d))


@inline
def _load_four(row: Floats) -> Four:
    return Four(load(row, 0), load(row, LANES), load(row, 2 * LANES), load(row, 3 * LANES))


@inline
def _add_four(row: Floats, x: Four) -> None:
    earlier = _load_four(row)
    store(row, 0, earlier.a + x.a)
    store(row, LANES, earlier.b + x.b)
    store(row, 2 * LANES, earlier.c + x.c)
    store(row, 3 * LANES, earlier.d + x.d)


@inline
def _four_dots(out: Floats, rows: Listed, slot: int, own: Floats, is_pair: bool) -> None:
    w, x = Floats(rows.addresses[slot]), Floats(rows.addresses[slot + 1])
    y, z = Floats(rows.addresses[slot + 2]), Floats(rows.addresses[slot + 3])
    first = second = _zeros()
    for at in range(0, rows.width, LANES):
        four = Four(load(w, at), load(x, at), load(y, at), load(z, at))
        first = _add_multiples(first, four, load(own, at))
        second = _add_multiples(second, four, load(own, rows.width + at)) if is_pair else second
    store_sums(out + slot, first.a, first.b, first.c, first.d)
    if is_pair:
        store_sums(out + (BLOCK_KEYS + slot), second.a, second.b, second.c, second.d)


@helper
def find_dots(out: Floats, rows: Listed, own: Floats, heads: int) -> None:
    """out[head, slot] = own[head] . rows[slot]."""
    for slot in range(0, rows.slots, 4):
        for head in range(0, heads - 1, 2):
            _four_dots(out + head * BLOCK_KEYS, rows, slot, own + head * rows.width, True)
        if heads % 2:
            _four_dots(out + (heads - 1) * BLOCK_KEYS, rows, slot, own + (heads - 1) * rows.width, False)


@inline
def _sum_four_vectors(sums: Floats, rows: Listed, at: int, factors: Floats, is_pair: bool) -> None:
    first = second = _zeros()
    for slot in range(rows.slots):
        four = _load_four(Floats(rows.addresses[slot]) + at)
        first = _add_multiples(first, four, splat(factors[slot]))
        second = _add_multiples(second, four, splat(factors[BLOCK_KEYS + slot])) if is_pair else second
    _add_four(sums + at, first)
    if is_pair:
        _add_four(sums + (rows.width + at), second)


@helper
def add_weighted_rows(sums: Floats, rows: Listed, factors: Floats, heads: int) -> None:
    """sums[head] += the sum over the slots of factors[head, slot] * rows[slot]."""
    width, fours = rows.width, rows.width - rows.width % (4 * LANES)
    for at in range(0, fours, 4 * LANES):
        for head in range(0, heads - 1, 2):
            _sum_four_vectors(sums + head * width, rows, at, factors + head * BLOCK_KEYS, True)
        if heads % 2:
            _sum_four_vectors(sums + (heads - 1) * width, rows, at, factors + (heads - 1) * BLOCK_KEYS, False)
    for head in range(heads):
        for at in range(fours, width, LANES):
            total, own = splat(0.0), factors + head * BLOCK_KEYS
            for slot in range(rows.slots):
                total = fma(load(Floats(rows.addresses[slot]), at), splat(own[slot]), total)
            store(sums, head * width + at, load(sums, head * width + at) + total)


@helper
def add_to_rows(rows: Listed, own: Floats, factors: Floats, heads: int) -> None:
    """rows[slot] += the sum over the heads of factors[head, slot] * own[head]. A row may be listed twice."""
    width, fours = rows.width, rows.width - rows.width % (4 * LANES)
    for slot in range(0, rows.slots, 2):
        x, y, has_second = Floats(rows.addresses[slot]), Floats(rows.addresses[slot + 1]), slot + 1 < rows.slots
        for at in range(0, fours, 4 * LANES):
            first = second = _zeros()
            for head in range(heads):
                four, two = _load_four(own + (head * width + at)), factors + (head * BLOCK_KEYS + slot)
                first, second = _add_multiples(first, four, splat(two[0])), _add_multiples(second, four, splat(two[1]))
            _add_four(x + at, first)
            if has_second:
                _add_four(y + at, second)
        for at in range(fours, width, LANES):
            a = b = splat(0.0)
            for head in range(heads):
                vector, two = load(own, head * width + at), factors + (head * BLOCK_KEYS + slot)
                a, b = fma(vector, splat(two[0]), a), fma(vector, splat(two[1]), b)
            store(x, at, load(x, at) + a)
            if has_second:
                store(y, at, load(y, at) + b)
