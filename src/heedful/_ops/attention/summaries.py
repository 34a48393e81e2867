"""Finding the blocks in which a mask function keeps any pair, and those in which it keeps all."""

import math
from typing import Any

import numpy as np

from heedful._core.arrays import Array, Arrays, indices
from heedful._core.checks import with_rank
from heedful._core.functions.evaluation import evaluate_on_tables
from heedful._core.functions.faults import fault_function
from heedful._core.functions.language import Function, parse
from heedful._core.strides import ceil_div
from heedful._frameworks import numpy as numpy_front
from heedful._ops.attention.cpu.plan import plan_summary

_PAIRS_AT_ONCE = 2**21
Sizes = tuple[int, int, int, int]  # batch, heads, queries, keys


def summarize(arrays: Arrays, function: Function, sizes: Sizes, block_shape: tuple[int, int]) -> Array:
    """A BlockMask's `_blocks`: by a kernel if the captured values are at hand, and worth compiling for."""
    if not (arrays.has_values(function.floats) and arrays.has_values(function.integers)):
        return _summarize_in_pieces(arrays, function, sizes, block_shape)
    tables = {"floats": arrays.to_numpy(function.floats), "integers": arrays.to_numpy(function.integers)}
    tables = {
        "floats": tables["floats"].astype(np.float32, copy=False),
        "integers": tables["integers"].astype(np.int64),
    }
    if math.prod(sizes) <= _PAIRS_AT_ONCE:
        blocks = _summarize_in_pieces(numpy_front, Function(function.text, **tables), sizes, block_shape)
    else:
        blocks = numpy_front.MEMORY.launch(plan_summary, tables, function.text, sizes, block_shape)["blocks"]
    return arrays.from_numpy(blocks, function.integers)


def _summarize_in_pieces(arrays: Arrays, function: Function, sizes: Sizes, block_shape: tuple[int, int]) -> Array:
    """In array operations, on a bounded number of pairs at a time."""
    xp, like, (batch, heads, queries, keys), (height, width) = arrays.xp, function.integers, sizes, block_shape
    rows, columns = ceil_div(queries, height), ceil_div(keys, width)
    if rows == 0 or columns == 0:
        return xp.zeros((batch, heads, rows, 2 * columns), dtype=xp.bool, device=arrays.device_of(like))
    # A compiler joins the evaluation to the reduction, and would unroll the loop.
    room = rows * columns if arrays.is_compiling() else max(_PAIRS_AT_ONCE // (batch * heads * height * width), 1)
    piece_columns = min(columns, room)
    piece_rows = min(rows, room // piece_columns)
    down, across = ceil_div(rows, piece_rows), ceil_div(columns, piece_columns)
    nodes, fault_nodes = parse(function.text), fault_function(function.text)
    tables = {"floats": with_rank(function.floats, 4), "integers": with_rank(like, 4)}

    def along(axis: int, count: int) -> Array:
        return with_rank(indices(arrays, count, like), 4, trailing=3 - axis)

    def in_blocks(test: Any, pairs: Array) -> Array:
        pairs = xp.broadcast_to(pairs, (*pairs.shape[:-2], piece_rows * height, piece_columns * width))
        pairs = pairs.reshape((*pairs.shape[:-2], piece_rows, height, piece_columns, width))
        return test(test(pairs, axis=-3), axis=-1)

    def summarize_piece(index: Any) -> Array:
        # Past its end, the last block repeats its last row or column.
        query = (along(2, piece_rows * height) + index // across * piece_rows * height).clip(None, queries - 1)
        key = (along(3, piece_columns * width) + index % across * piece_columns * width).clip(None, keys - 1)
        arguments = {"sample": along(0, batch), "head": along(1, heads), "query": query, "key": key}
        maybe = surely = evaluate_on_tables(arrays, nodes, arguments, tables)
        if fault_nodes is not None:  # a block with a fault is partial, so that a call looks at it
            faults = evaluate_on_tables(arrays, fault_nodes, arguments, tables)
            maybe, surely = maybe | faults, surely & ~faults
        flags = xp.stack([in_blocks(xp.any, maybe), in_blocks(xp.all, surely)], axis=-1)
        return xp.broadcast_to(flags, (batch, heads, piece_rows, piece_columns, 2))

    with arrays.exact_arithmetic(like):
        pieces = arrays.stack_over(summarize_piece, down * across)
    pieces = xp.permute_dims(pieces.reshape((down, across, batch, heads, piece_rows, -1)), (2, 3, 0, 4, 1, 5))
    return pieces.reshape((batch, heads, down * piece_rows, -1))[:, :, :rows, : 2 * columns]
