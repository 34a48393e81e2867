"""Moving rows between operands of any dtype and strides, and float32 scratch padded to whole vectors.

No byte outside an operand's row is touched: a ragged end is covered by a last vector that overlaps the one before.
"""

from heedful._cpu.compiler.language import helper, inline
from heedful._cpu.runtime.jobs import FLOAT32, Operand
from heedful._cpu.simd.dtypes import (
    HAS_MASKS,
    element_bytes,
    read_at_most,
    read_element,
    read_vector,
    write_at_most,
    write_element,
    write_vector,
)
from heedful._cpu.simd.memory import Floats
from heedful._cpu.simd.vectors import (
    Vec,
    first_lane,
    fma,
    lane_sum,
    load,
    splat,
    store,
    transpose_square,
    whole_vectors,
)
from heedful._cpu.target import LANES


@inline
def _fills_vectors(operand: Operand, count: int) -> bool:
    return count >= LANES and operand.column_stride == element_bytes(operand.dtype)


@inline
def _is_part_of_a_vector(operand: Operand, count: int) -> bool:
    return HAS_MASKS and count < LANES and operand.column_stride == element_bytes(operand.dtype)


@inline
def _read_vectors(target: Floats, address: int, dtype: int, count: int, factors: Vec) -> None:
    size, last = element_bytes(dtype), count - LANES
    for column in range(0, last, LANES):
        store(target, column, read_vector(address + column * size, dtype) * factors)
    store(target, last, read_vector(address + last * size, dtype) * factors)


@inline
def read_row(target: Floats, operand: Operand, address: int, count: int, factor: float) -> None:
    """Copy `count` elements, times `factor`, and pad with zeros to a whole number of vectors."""
    dtype, stride, factors = operand.dtype, operand.column_stride, splat(factor)
    if count % LANES:
        store(target, whole_vectors(count) - LANES, splat(0.0))
    if _is_part_of_a_vector(operand, count):
        store(target, 0, read_at_most(address, dtype, count) * factors)
    elif not _fills_vectors(operand, count):
        for column in range(count):
            target[column] = first_lane(read_element(address + column * stride, dtype) * factors)
    elif dtype == FLOAT32:  # as a constant, which gives the commonest case a loop with no branch in it
        _read_vectors(target, address, FLOAT32, count, factors)
    else:
        _read_vectors(target, address, dtype, count, factors)


@inline
def is_plain(operand: Operand, count: int) -> bool:
    """Its rows are float32 in whole pairs of vectors, as they mostly are, so that `copy_plain_row` can read them."""
    return operand.dtype == FLOAT32 and operand.column_stride == 4 and count % (2 * LANES) == 0


@inline
def copy_plain_row(target: Floats, address: int, count: int, factor: float) -> None:
    """`read_row` without its branches, which take longer than the copying of a short row."""
    source, factors = Floats(address), splat(factor)
    for column in range(0, count, 2 * LANES):
        store(target, column, load(source, column) * factors)
        store(target, column + LANES, load(source, column + LANES) * factors)


@inline
def _write_vectors(address: int, dtype: int, source: Floats, count: int, factors: Vec, add: bool) -> None:
    size, last = element_bytes(dtype), count - LANES
    ending = load(source, last) * factors
    if add:  # read before the loop changes the part that overlaps
        ending = ending + read_vector(address + last * size, dtype)
    for column in range(0, last, LANES):
        value, place = load(source, column) * factors, address + column * size
        write_vector(place, dtype, value + read_vector(place, dtype) if add else value)
    write_vector(address + last * size, dtype, ending)


@inline
def write_row(operand: Operand, address: int, source: Floats, count: int, factor: float, add: bool) -> None:
    """Write `count` elements, times `factor`, or with `add`, add them to what is there."""
    dtype, stride, factors = operand.dtype, operand.column_stride, splat(factor)
    if _is_part_of_a_vector(operand, count):
        value = load(source, 0) * factors
        write_at_most(address, dtype, value + read_at_most(address, dtype, count) if add else value, count)
    elif not _fills_vectors(operand, count):
        for column in range(count):
            value, place = splat(source[column]) * factors, address + column * stride
            write_element(place, dtype, value + read_element(place, dtype) if add else value)
    elif dtype == FLOAT32:
        _write_vectors(address, FLOAT32, source, count, factors, add)
    else:
        _write_vectors(address, dtype, source, count, factors, add)


@helper
def fill(target: Floats, count: int, value: float) -> None:
    """Set `count` floats, rounded up to whole vectors."""
    for index in range(0, count, LANES):
        store(target, index, splat(value))


@inline
def copy(target: Floats, source: Floats, count: int) -> None:
    """`count` floats, rounded up to whole vectors."""
    for index in range(0, count, LANES):
        store(target, index, load(source, index))


@helper
def dot(x: Floats, y: Floats, count: int) -> float:
    """Of two rows that are padded with zeros to whole vectors."""
    total = splat(0.0)
    for index in range(0, count, LANES):
        total = fma(load(x, index), load(y, index), total)
    return lane_sum(total)


@helper
def transpose(target: Floats, target_stride: int, source: Floats, source_stride: int, rows: int, columns: int) -> None:
    """Transpose a `rows` x `columns` source, both rounded up to whole vectors."""
    for row in range(0, rows, LANES):
        for column in range(0, columns, LANES):
            square = source + (row * source_stride + column)
            transpose_square(target + (column * target_stride + row), target_stride, square, source_stride)
