"""Rows of captured arrays, as in `dot(q_rope[b, h, i], k_rope[b, h, j])`. They are computed entry by entry."""

from collections.abc import Mapping, Sequence
from typing import Any

from heedful._core.functions.dtypes import FLOATING, HALVES
from heedful._core.functions.recorder import Slice
from heedful._core.functions.symbols import Dialect, Symbol

LONGEST_ROW = 256
_FOLDS = {"sum": "add", "mean": "add", "amax": "maximum", "amin": "minimum", "any": "logical_or", "all": "logical_and"}
_DOTS = "dot", "inner", "matmul", "rmatmul", "vdot", "linalg_vecdot"


class Row(Symbol):
    """One that has been computed."""

    def __init__(self, dialect: Dialect, entries: list[Symbol]) -> None:
        super().__init__(dialect, Slice(entries[0].value, entries[0].dtype_name, (len(entries),), (1,)))
        self.entries = entries

    def __getitem__(self, key: Any) -> Symbol:
        if not isinstance(key, int):
            raise self.dialect.recorder.refusal("indexes a row that it has computed", "index the captured array first")
        return self.entries[key]


def is_row(x: Any) -> bool:
    return isinstance(x, Symbol) and isinstance(x.contents, Slice) and len(x.contents.shape) == 1


def _entries(dialect: Dialect, x: Any) -> list[Any]:
    """A scalar has one."""
    if isinstance(x, Row):
        return x.entries
    whole = x.contents if isinstance(x, Symbol) else dialect.contents(x) if dialect.arrays_of(x) else None
    if not isinstance(whole, Slice) or len(whole.shape) != 1:
        return [x]
    if whole.shape[0] > LONGEST_ROW:
        raise dialect.recorder.refusal(f"computes with a row of {whole.shape[0]} entries", f"keep to {LONGEST_ROW}")
    return [dialect.index(dialect.symbol(whole), index) for index in range(whole.shape[0])]


def folded(dialect: Dialect, name: str, entries: Sequence[Any]) -> Symbol:
    """Sums are in float32 or wider, or in the widest integers."""
    dtype = entries[0].dtype_name
    if name in ("any", "all"):
        wide = dtype = "bool"
    elif name in ("sum", "mean") and dtype not in FLOATING:
        wide = dtype = "int64"
    else:
        wide = "float32" if dtype in HALVES else dtype
    total = dialect.cast(entries[0], wide)
    for entry in entries[1:]:
        total = dialect.call(_FOLDS[name], [total, dialect.cast(entry, wide)], {})
    return dialect.cast(total / len(entries) if name == "mean" else total, dtype)


def dot(dialect: Dialect, left: Sequence[Any], right: Sequence[Any]) -> Symbol:
    dtype = dialect.promoted([left[0], right[0]])[0].dtype
    wide = "float32" if dtype in HALVES else dtype
    products = [dialect.cast(x, wide) * dialect.cast(y, wide) for x, y in zip(left, right)]  # noqa: B905
    return dialect.cast(folded(dialect, "sum", products), dtype)


def call_on_rows(dialect: Dialect, name: str, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Symbol:
    """At least one of the arguments is a row."""
    columns, bare = [_entries(dialect, x) for x in arguments], name.strip("_")
    length = max([len(entries) for entries in columns])
    if any([len(entries) != length and (len(entries) > 1 or bare in _DOTS) for entries in columns]):  # noqa: C419
        raise dialect.recorder.refusal("computes with rows of different lengths", "give them one length")
    if bare in _DOTS and len(arguments) == 2 and not keywords:
        return dot(dialect, columns[0], columns[1])
    if bare in _FOLDS and [*arguments[1:], *keywords.values()] in ([], [0], [-1]):
        return folded(dialect, bare, columns[0])
    each = [[entries[index % len(entries)] for entries in columns] for index in range(length)]
    return (
        Row(dialect, [dialect.call(name, given, keywords) for given in each])
        if length > 1
        else dialect.call(name, each[0], keywords)
    )
