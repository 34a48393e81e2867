"""Evaluating a function in a framework's array operations."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from heedful._core.arrays import Array, Arrays, index_dtype
from heedful._core.functions.dtypes import HALVES, OF_KINDS
from heedful._core.functions.language import FLOAT_KINDS, Node, needed_for, table_of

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
Fetch = Callable[[int, Array], Array]  # (node, offsets) gives what a `read` finds; or with None, a `number`


def _dtype_of(arrays: Arrays, kind: str) -> Any:
    return index_dtype(arrays) if kind == "int64" else getattr(arrays.xp, OF_KINDS[kind])


def _rounded(arrays: Arrays, x: Array, dtype: str) -> Array:
    xp = arrays.xp
    if hasattr(xp, dtype):
        return xp.astype(xp.astype(x, getattr(xp, dtype)), x.dtype)
    bits = x.view(xp.uint32)  # NumPy has no bfloat16
    return xp.where(x == x, ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(x.dtype), x)


def _exact(arrays: Arrays, rounded: Array, bits: Array) -> Array:
    xp = arrays.xp
    finite = xp.where(xp.isfinite(rounded), rounded, 0.0)
    return bits.view(xp.float64) - (arrays.stop_gradient(finite) - finite)  # which keeps the sign of a zero


def _step(arrays: Arrays, node: Node, given: Sequence[Array]) -> Array:
    xp, op, x = arrays.xp, node.op, given[0]
    if op in ("convert", "divisor"):
        return xp.astype(x, _dtype_of(arrays, node.kind), copy=False)
    if op in ("index", "place"):
        return xp.astype(xp.minimum(xp.where(x < 0, x + given[1], x).clip(0, None), given[1] - 1), xp.int32)
    if op in ("div", "rem") and node.kind not in FLOAT_KINDS:
        # A hidden pair may divide by zero. As in the kernels, that counts as dividing by one. And -1 could overflow.
        is_minus_one = given[1] == -1
        divisor = xp.where((given[1] == 0) | is_minus_one, xp.ones_like(given[1]), given[1])
        rest = xp.fmod(x, divisor)
        return rest if op == "rem" else xp.where(is_minus_one, -x, (x - rest) // divisor)
    if op == "div":
        return x / given[1]
    if op == "detach":
        return arrays.stop_gradient(x)
    if op == "hides":
        return x == -math.inf
    if op == "exact":
        return _exact(arrays, x, given[1]) if node.kind == "double" else x
    if op in HALVES:
        return _rounded(arrays, x, op)
    if op == "sigmoid":
        decay = xp.exp(xp.where(x < 0, x, -x))
        return xp.where(x < 0, decay, 1.0) / (1 + decay)
    return getattr(arrays if op in ("erf", "erfc") else xp, _ARRAY_API_NAMES.get(op, op))(*given)


def evaluate(arrays: Arrays, nodes: Sequence[Node], arguments: Mapping[str, Array], fetch: Fetch) -> Array:
    xp, order = arrays.xp, needed_for(nodes, [len(nodes) - 1])
    values: dict[int, Array] = {}
    last_uses = {operand: index for index in order for operand in nodes[index].operands}
    for index in order:
        node = nodes[index]
        given = [values[operand] for operand in node.operands]
        if node.op in arguments or node.op in ("number", "read"):
            value = arguments[node.op] if node.op in arguments else fetch(index, given[0] if given else None)
            values[index] = xp.astype(value, _dtype_of(arrays, node.kind), copy=False)
        else:
            values[index] = _step(arrays, node, given)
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
        is_guarded = visible is not None and node.kind in FLOAT_KINDS
        return arrays.xp.where(visible, entries, arrays.stop_gradient(entries)) if is_guarded else entries

    return evaluate(arrays, nodes, arguments, fetch)
