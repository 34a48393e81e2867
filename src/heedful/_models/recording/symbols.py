"""The tensors that a layer's code gets while it is recorded, and what PyTorch's dispatcher does with them."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from heedful._frameworks.torch import arrays, private
from heedful._models.recording import operators
from heedful._models.recording.lengths import BATCH, THREAD, TOKENS, UNKNOWN, Unrecordable, primes_in
from heedful._models.recording.pauses import Late, taken_back
from heedful._models.recording.rows import NotRows, Row, apply, new_row
from heedful._models.recording.sides import Side, leaves, mapped
from heedful._ops.transformer.spec import ENTRIES, PRODUCT, ROWS

FLOATS = torch.float32, torch.bfloat16, torch.float16
_MOST_FEATURES = 1 << 18
_FILLS = {"zeros_like": 0, "new_zeros": 0, "empty_like": 0, "new_empty": 0, "ones_like": 1, "new_ones": 1}


class View(NamedTuple):
    """Of the recording's weight with this number."""

    number: int
    tensor: Tensor  # on the meta device, if the weight is packed
    expert_stride: int | None = None  # then it is the first expert's part, and stands for the chosen one's


class Memory(NamedTuple):
    """What tensors share if they may be views of each other."""

    is_given: bool
    holders: list["weakref.ref[Symbol]"]


class Symbol(Tensor):
    """It has a shape and a dtype, and is known in one or more of these ways."""

    known_row: Row | None = None
    side: Side | None = None
    late: Late | None = None
    view_of_weight: View | None = None
    scores: Any = None  # of an attention that is written out
    continues_cache: Any = None  # for a convolution's input
    in_cache: Side | None = None  # for all of a cache's keys or values
    memory: Memory

    __torch_function__: Any = private.NO_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _dispatch(function, *mapped(THREAD.recorder.symbol_for, (args, kwargs or {})))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Symbol({list(self.shape)}, {self.dtype})"

    @staticmethod
    def attend_for_transformers(*arguments: Any) -> Any:
        from heedful._models.transformers.stand_ins import attend

        return attend(*arguments)

    def shares(self, memory: Memory) -> "Symbol":
        self.memory = memory
        memory.holders.append(weakref.ref(self))
        return self

    @property
    def row(self) -> Row:
        if self.known_row is None:
            self.known_row = _row_of_input(self)
        return self.known_row

    def become(self, other: "Symbol") -> None:
        """As by an operation in place. Whether another tensor sees that depends on strides, so none may be read."""
        if self.memory.is_given:
            raise Unrecordable("changes its input or a weight in place")
        for holder in (holder() for holder in self.memory.holders):
            if holder is not None and holder is not self:
                rows = holder.known_row, self.known_row
                is_apart = rows[0] and rows[1] and not np.isin(rows[0].cells, rows[1].cells).any()
                holder.known_row = holder.known_row if is_apart else None
                holder.side = holder.late = holder.scores = None
        self.known_row, self.side, self.late, self.scores = other.known_row, other.side, other.late, other.scores


def symbol(shape: Sequence[int], dtype: torch.dtype, is_given: bool = False, **known: Any) -> Symbol:
    made = private.without_memory(Symbol, shape, dtype=dtype, device=THREAD.recorder.device)
    vars(made).update(known)
    return made.shares(Memory(is_given, []))


def of_row(row: Row, dtype: torch.dtype) -> Symbol:
    return symbol(row.shape, dtype, known_row=row)


def is_readable(view: View) -> bool:
    return view.tensor.dtype in FLOATS and not view.tensor.is_meta


def _row_of_input(x: Symbol) -> Row:
    """For a weight, a side or a late value, which the kernels read from memory."""
    recorder, shape = THREAD.recorder, list(x.shape)
    if x.side is None and x.late is None:
        raise NotRows("reads what it has changed through a view" if x.scores is None else "uses attention's weights")
    axes = {size: (dim, 1) for dim, size in enumerate(shape) if size in (BATCH, TOKENS)}
    own = [1 if size in axes else size for size in shape]
    if (
        len(axes) != sum(bool(primes_in(size)) for size in shape)
        or UNKNOWN in shape
        or not 0 < np.prod(own) <= _MOST_FEATURES
    ):
        raise NotRows("works across tokens")
    if (view := x.view_of_weight) and is_readable(view) and view.tensor.is_contiguous():
        return new_row(ENTRIES, own, {}, detail=recorder.array_for(View(view.number, view.tensor.view(-1))))
    if x.dtype.is_complex or x.dtype == torch.float64 or (x.late and x.dtype not in (*FLOATS, torch.bool)):
        raise NotRows(f"computes in {arrays.dtype_name(x)}")
    if x.late is not None:
        return taken_back(x.late, own, axes, recorder.pauses)
    return new_row(ROWS, own, axes, detail=recorder.rows_for(x, axes))


def _cast(x: Symbol, dtype: torch.dtype | None = None, device: Any = None, **options: Any) -> Symbol:
    """The kernels compute in float32, and skip the roundings to the model's own dtype."""
    dtype, is_usual = dtype or x.dtype, dtype in (None, x.dtype, torch.float32, *THREAD.recorder.dtypes)
    if dtype == torch.bool and device in (None, x.device) and x.side is None:
        return of_row(operators.POINTWISE["ne"](x.row, 0.0), dtype)
    if device not in (None, x.device) or dtype not in FLOATS:
        raise NotRows(f"moves a tensor to {device}" if dtype in FLOATS else f"computes in {dtype}")
    if is_usual and (x.view_of_weight or x.scores):
        return symbol(x.shape, dtype, view_of_weight=x.view_of_weight, scores=x.scores, side=x.side)
    return of_row(x.row if is_usual else apply(arrays.DTYPE_NAMES[dtype], x.row), dtype)


def product_with(x: Symbol, weight: View, dtype: torch.dtype, bias: View | None) -> Symbol:
    """The weight is (inputs, outputs), and has been cast to this dtype."""
    row, (inputs, outputs) = x.row, weight.tensor.shape
    if row.own_dims(1) and (row.axes.keys() != {BATCH, TOKENS} or row.cells.shape[0] > 1):
        raise NotRows("multiplies something other than one row for each token")
    if (x.dtype, x.shape[1]) != (dtype, inputs) or inputs * outputs == 0 or weight.tensor.dtype not in FLOATS:
        raise NotRows("multiplies matrices that do not fit together")
    if bias is not None and not (is_readable(bias) and bias.tensor.shape == (outputs,)):
        raise NotRows("has a bias that does not fit its product")
    detail = THREAD.recorder.weights_for(weight, dtype, bias)
    return of_row(new_row(PRODUCT, (1, outputs), row.axes, [row.cells], detail), dtype)


def _product(x: Symbol, weight: Symbol, bias: Symbol | None = None) -> Symbol:
    if weight.view_of_weight is None:
        raise NotRows("multiplies by a matrix that is not a plain weight")
    view = None if bias is None else bias.view_of_weight
    is_plain = view is not None and view.tensor.shape == weight.shape[1:] and is_readable(view)
    out = product_with(x, weight.view_of_weight, weight.dtype, view if is_plain else None)
    return out if bias is None or is_plain else of_row(out.row + bias.row, x.dtype)


def _dtype_of(function: Any, args: Any, kwargs: Any) -> torch.dtype:
    """PyTorch's rules of promotion decide it."""
    examples = mapped(lambda x: torch.ones((1,) * bool(x.ndim), dtype=x.dtype) if type(x) is Symbol else x, args)
    return function(*examples, **kwargs).dtype


def _on_rows(function: Any, name: str, args: Any, kwargs: Any) -> Any:
    tensors = [x for x in leaves(args) if type(x) is Symbol]
    if name in operators.MOVES:
        run, dtype = operators.MOVES[name], max((x.dtype for x in tensors), key=lambda dtype: dtype.itemsize)
    elif THREAD.recorder.has_lengths:
        raise NotRows("uses the size of its input as a number")
    elif name in operators.POINTWISE:
        run, dtype = operators.POINTWISE[name], _dtype_of(function, args, kwargs)
    elif name in operators.OVER_FEATURES:
        run, dtype = operators.OVER_FEATURES[name], kwargs.get("dtype") or tensors[0].dtype
    else:
        raise NotRows("is not an operation that the kernels have")
    is_exact = dtype == torch.bool and all(
        x.dtype in (*FLOATS, torch.bool) for x in tensors
    )  # large integers would be rounded
    if not (dtype in FLOATS or is_exact or name in operators.MOVES):
        raise NotRows(f"computes in {dtype}")
    arguments, keywords = mapped(lambda x: x.row if type(x) is Symbol else x, (args, kwargs))
    return mapped(lambda row: of_row(row, dtype), run(*arguments, **keywords))


def _of_weight(function: Any, x: Symbol, arguments: Any, kwargs: Any) -> Any:
    number, tensor, _ = x.view_of_weight  # type: ignore[misc]
    views = function(tensor, *arguments, **kwargs)
    return mapped(lambda view: symbol(view.shape, x.dtype, view_of_weight=View(number, view), side=x.side), views)


def _filled(name: str, x: Symbol, shape: Sequence[int] | None = None, dtype: Any = None, **options: Any) -> Symbol:
    shape, dtype, device = tuple(x.shape if shape is None else shape), dtype or x.dtype, x.device
    side = Side(lambda scope: torch.full(scope.true_shape(shape), _FILLS[name], dtype=dtype, device=device))
    if x.known_row is not None and x.side is None and shape == x.shape and dtype in (*FLOATS, torch.bool):
        filler = new_row("copy", x.row.cells.shape, x.row.axes, [float(_FILLS[name])])
        return symbol(shape, dtype, side=side, known_row=filler)
    return symbol(shape, dtype, side=side)


def _result(function: Any, name: str, args: Any, kwargs: Any) -> Any:
    if name == "_to_copy":
        return _cast(*args, **kwargs)
    if name in _FILLS and (args[0].late is None or args[0].known_row is not None):
        return _filled(name, *args, **kwargs)
    if any(type(x) is Symbol and x.scores for x in leaves(args)):
        return THREAD.recorder.on_scores(name, *args, **kwargs)
    if name in THREAD.recorder.CHOOSING and any(type(x) is Symbol and x.side is None for x in leaves(args)):
        return THREAD.recorder.CHOOSING[name](*args, **kwargs)
    if name in ("mm", "addmm") and not kwargs:
        return _product(*args[-2:], *args[:-2])
    is_sized = any(isinstance(x, int) and primes_in(x) for x in leaves(args[1:]))
    if function.is_view and args[0].view_of_weight and name in operators.MOVES and name != "expand" and not is_sized:
        return _of_weight(function, args[0], args[1:], kwargs)
    return _on_rows(function, name, args, kwargs)


def _dispatch(function: Any, args: Any, kwargs: Any) -> Any:
    name = function.overloadpacket.__name__
    if function.namespace != "aten" or "out" in kwargs:
        raise NotRows("is not an operation that the kernels have")
    if name.endswith("_") and name[:-1] in (*operators.POINTWISE, "scatter"):
        if (found := _result(function, name[:-1], args, kwargs)).shape != args[0].shape:
            raise Unrecordable("broadcasts in place")
        args[0].become(found)
        return args[0]
    found = _result(function, name, args, kwargs)
    return mapped(lambda x: x.shares(args[0].memory), found) if function.is_view or name == "_unsafe_view" else found
