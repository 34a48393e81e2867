"""Evaluating a function in a framework's array operations."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from heedful._core.arrays import Array, Arrays, index_dtype
from heedful._core.functions.language import Node, needed_for, table_of

_ARRAY_API_NAMES = {
    "neg": "negative",
    "sub": "subtract",
    "mul": "multiply",
    "min": "minimum",
    "max": "maximum",
    "lt": "less",
    "le": "less_equal",
    "eq": "equal",
    "not": "logical_not",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "shift_left": "bitwise_left_shift",
    "shift_right": "bitwise_right_shift",
    "rem": "fmod",
}


def _step(arrays: Arrays, node: Node, given: Sequence[Array], float_dtype: Any) -> Array:
    xp, op = arrays.xp, node.op
    if op == "convert":
        dtypes = {"bool": xp.bool, "int32": xp.int32, "int64": index_dtype(arrays), "float": float_dtype}
        return xp.astype(given[0], dtypes[node.kind])
    if op in ("div", "rem") and node.kind != "float":
        # A hidden pair may divide by zero. As in the kernels, that counts as dividing by one.
        divisor = xp.where(given[1] == 0, xp.ones_like(given[1]), given[1])
        rest = xp.fmod(given[0], divisor)
        return rest if op == "rem" else (given[0] - rest) // divisor
    if op == "div":
        return given[0] / given[1]
    if op == "detach":
        return arrays.stop_gradient(given[0])
    if op == "sigmoid":
        decay = xp.exp(xp.where(given[0] < 0, given[0], -given[0]))
        return xp.where(given[0] < 0, decay, 1.0) / (1 + decay)
    return arrays.erf(given[0]) if op == "erf" else getattr(xp, _ARRAY_API_NAMES.get(op, op))(*given)


def evaluate(
    arrays: Arrays,
    nodes: Sequence[Node],
    arguments: Mapping[str, Array],
    fetch: Callable[[int, Array], Array],
    float_dtype: Any,
) -> Array:
    """`fetch(node, offsets)` gives what a `read` finds, or with None for offsets, a `number`."""
    xp, order = arrays.xp, needed_for(nodes, [len(nodes) - 1])
    values: dict[int, Array] = {}
    last_uses = {operand: index for index in order for operand in nodes[index].operands}
    for index in order:
        node = nodes[index]
        given = [values[operand] for operand in node.operands]
        if node.op in arguments or node.op in ("number", "read"):
            value = arguments[node.op] if node.op in arguments else fetch(index, given[0] if given else None)
            values[index] = xp.astype(value, xp.int32, copy=False) if node.kind == "int32" else value
        else:
            values[index] = _step(arrays, node, given, float_dtype)
        for operand in node.operands:
            if last_uses[operand] == index:
                values[operand] = None  # it may be large
    return values[order[-1]]


def entries_at(arrays: Arrays, table: Array, offsets: Array) -> Array:
    """Of a table (*batch, 1, 1, n), for offsets (*batch, heads, queries, keys). Batch axes broadcast."""
    xp, offsets = arrays.xp, offsets.clip(0, table.shape[-1] - 1)
    if math.prod(table.shape[:-1]) == 1:
        return table.reshape((-1,))[offsets]
    offsets = offsets + xp.zeros_like(table[..., :1], dtype=index_dtype(arrays))
    return xp.take_along_axis(table, offsets.reshape((*offsets.shape[:-3], 1, 1, -1)), axis=-1).reshape(offsets.shape)


def evaluate_on_tables(
    arrays: Arrays,
    nodes: Sequence[Node],
    arguments: Mapping[str, Array],
    tables: Mapping[str, Array],
    visible: Array = None,
) -> Array:
    """No gradient reaches a table from a pair that is not `visible`, where it might be NaN."""

    def fetch(index: int, offsets: Array) -> Array:
        node = nodes[index]
        table = tables[table_of(node.kind)]
        if offsets is None:
            place = table.shape[-1] - 1 - int(node.detail)
            return arrays.stop_gradient(table[..., place : place + 1])
        entries = entries_at(arrays, table, offsets)
        is_guarded = visible is not None and node.kind == "float"
        return arrays.xp.where(visible, entries, arrays.stop_gradient(entries)) if is_guarded else entries

    return evaluate(arrays, nodes, arguments, fetch, tables["floats"].dtype)
