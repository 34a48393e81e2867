"""Reading a table at one offset for each lane, and adding to it. Offsets are clamped to the table.

Lanes that want one entry, or a run of neighbours, are the usual case, and cost one access.
"""

from typing import Any, NamedTuple

from heedful._cpu.compiler import ir
from heedful._cpu.compiler.language import I32, I64, Builder, inline, primitive
from heedful._cpu.simd.integers import WIDE, Wide, are_equal, at_most, first_word
from heedful._cpu.simd.memory import Floats
from heedful._cpu.simd.vectors import (
    FLOATS,
    WORDS,
    Vec,
    Words,
    all_lanes,
    lane_numbers,
    lane_sum,
    load,
    splat,
    splat_word,
    store,
)
from heedful._cpu.target import LANES


class Table(NamedTuple):
    address: int
    stride: int  # in bytes
    last: int  # the offset of its last entry


def _entries(b: Builder, address: Any, stride: Any, offsets: Any, element: ir.Type) -> list[Any]:
    each = [b.sext(b.extract_element(offsets, I32(lane)), I64) for lane in range(LANES)]
    return [b.inttoptr(b.add(address, b.mul(offset, stride)), element.as_pointer()) for offset in each]


def _emit_gather(b: Builder, address: Any, stride: Any, offsets: Any, vector: ir.Type) -> Any:
    result = vector(ir.Undefined)
    for lane, entry in enumerate(_entries(b, address, stride, offsets, vector.element)):
        result = b.insert_element(result, b.load(entry, align=1), I32(lane))
    return result


@primitive
def _gather_floats(b: Builder, address: int, stride: int, offsets: Words) -> Vec:
    return _emit_gather(b, address, stride, offsets, FLOATS)


@primitive
def _gather_integers(b: Builder, address: int, stride: int, offsets: Words) -> Wide:
    return _emit_gather(b, address, stride, offsets, WIDE)


@primitive
def _scatter(b: Builder, address: int, offsets: Words, values: Vec) -> None:
    for lane, entry in enumerate(_entries(b, address, I64(4), offsets, FLOATS.element)):
        b.store(b.fadd(b.load(entry), b.extract_element(values, I32(lane))), entry)


@primitive
def _reversed(b: Builder, x: Vec) -> Vec:
    return b.shuffle_vector(x, x, WORDS(list(reversed(range(LANES)))))


@inline
def read_integers(table: Table, offsets: Words) -> Wide:
    return _gather_integers(table.address, table.stride, at_most(offsets, splat_word(table.last)))


@inline
def read_floats(table: Table, offsets: Words) -> Vec:
    places = at_most(offsets, splat_word(table.last))
    first = first_word(places)
    entry, steps = Floats(table.address + first * table.stride), places - splat_word(first)
    if all_lanes(are_equal(steps, splat_word(0))):
        return splat(entry[0])
    if table.stride == 4:
        if all_lanes(are_equal(steps, lane_numbers())):
            return load(entry, 0)
        if all_lanes(are_equal(steps + lane_numbers(), splat_word(0))):
            return _reversed(load(entry, 1 - LANES))
    return _gather_floats(table.address, table.stride, places)


@inline
def add_to_floats(table: Table, offsets: Words, values: Vec) -> None:
    """Of a dense table."""
    places = at_most(offsets, splat_word(table.last))
    first = first_word(places)
    entry, steps = Floats(table.address) + first, places - splat_word(first)
    if all_lanes(are_equal(steps, splat_word(0))):
        entry[0] += lane_sum(values)
    elif all_lanes(are_equal(steps, lane_numbers())):
        store(entry, 0, load(entry, 0) + values)
    elif all_lanes(are_equal(steps + lane_numbers(), splat_word(0))):
        store(entry, 1 - LANES, load(entry, 1 - LANES) + _reversed(values))
    else:
        _scatter(table.address, places, values)
