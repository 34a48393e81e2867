"""The formats of packed weights. Their bytes are the same on every processor, in memory and in a file.

Each row is mixed by a Hadamard transform and rounded to int8, with one scale. The kernels mix the activations alike,
which leaves the products as they were, and spreads an outlier so thin that nothing needs calibrating. A format says
how a *run* of 64 such values is stored. Every format unpacks to int8, so all share one product.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from heedful._cpu.products.choice import RUN

VALUE_OFFSET = 128  # is added to each value, for the instructions that take one unsigned operand
TABLES, TABLE_ENTRIES = 256, 16
_HEADER_ALIGNMENT = 64


class Layout(NamedTuple):
    """Of a matrix's bytes: a float32 scale for each row; perhaps a bfloat16 factor for each column; and its runs."""

    columns: int  # offsets
    values: int
    row_bytes: int
    size: int


class Format(NamedTuple):
    name: str
    run_bytes: int  # by which the kernels know it
    has_columns: bool  # each column is first divided by a factor, which evens out their sizes

    def layout(self, rows: int, depth: int) -> Layout:
        runs = -(-depth // RUN)
        header = 4 * rows + 2 * RUN * runs * self.has_columns
        values, row_bytes = header + -header % _HEADER_ALIGNMENT, runs * self.run_bytes
        return Layout(4 * rows, values, row_bytes, values + rows * row_bytes + -(rows * row_bytes) % 4)


INT8 = Format("int8", RUN, has_columns=False)
# Byte i holds the codes of values i and i + 32, in its low and its high half. Bytes 32 and 33 name the tables in which
# the codes of bytes 0 to 15, and of 16 to 31, are looked up.
INT4 = Format("int4", RUN // 2 + 2, has_columns=True)
FORMATS = {each.name: each for each in (INT8, INT4)}
INT8_RUN, INT4_RUN = INT8.run_bytes, INT4.run_bytes

# In thousandths of a deviation: the best levels for a normal distribution, and some that lie more evenly
_SHAPES = (128, 388, 657, 942, 1256, 1618, 2069, 2733), (138, 416, 698, 986, 1285, 1604, 1959, 2398)
_SHIFTS = -128, -43, 43, 128


@functools.cache
def tables() -> Any:
    """int4's, as signed values: each of 32 deviations, in each shape and with each shift. They never change."""
    deviations = [56_000]  # in thousandths of a step
    while len(deviations) < 32:
        deviations.append(deviations[-1] * 939 // 1000)
    levels = np.array([[*(-x for x in reversed(shape)), *shape] for shape in _SHAPES])[:, None] + np.c_[list(_SHIFTS)]
    millionths = np.multiply.outer(deviations, levels).reshape(TABLES, TABLE_ENTRIES)
    return np.clip((millionths + 500_000) // 1_000_000, -127, 127)


@functools.cache
def nearest_entries() -> tuple[Any, Any]:
    """For each stored value and each table: the nearest entry's code; and its squared error, times TABLES."""
    errors = ((np.arange(256) - VALUE_OFFSET)[:, None, None] - tables()) ** 2
    return errors.argmin(2).astype(np.uint8), (errors.min(2) * TABLES).astype(np.int32)
