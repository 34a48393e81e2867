"""The recorder, which gets every call of PyTorch that a layer's code makes."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import FrameType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from heedful._cpu.products.formats import Format
from heedful._frameworks.torch import arrays, private
from heedful._frameworks.transformers import is_idle_hook
from heedful._models.recording import attention, experts, pauses, sides
from heedful._models.recording.arguments import Arguments, Untouchable
from heedful._models.recording.lengths import BATCH, TOKENS, UNKNOWN, Length, Unrecordable, length_for, shape_for
from heedful._models.recording.rows import Axes, NotRows, Row, new_row
from heedful._models.recording.sides import EXAMPLES, Misfit, Repeatable, Scope, Side, leaves, mapped
from heedful._models.recording.symbols import FLOATS, Symbol, View, of_row, symbol
from heedful._models.recording.watch import Watch, place_in
from heedful._models.weights import linears
from heedful._models.weights.copies import copy_of
from heedful._models.weights.kinds import is_transposed
from heedful._models.weights.matrices import PART_DTYPES
from heedful._models.weights.tensors import PackedWeight
from heedful._ops.transformer.spec import Graph, Weights, cells_of

_FACTS = "dtype device ndim dim layout is_cpu is_cuda is_meta is_nested is_sparse is_quantized is_floating_point"
_FACTS += " is_complex element_size itemsize requires_grad"
_READS = "__bool__", "__int__", "__float__", "__index__", "item", "tolist", "numpy"
_MATRIX_PRODUCTS = "matmul", "__matmul__", "bmm"


class Array(NamedTuple):
    """Where the kernels find a view of a weight, or a part of the weight in its packed form."""

    weight: int
    offset: int  # from the weight's start: in elements, or for a part in rows
    strides: tuple[int, ...]  # of a part, only their number counts
    dtype: str
    part: str | None = None


class SideRows(NamedTuple):
    side: Side
    dims: tuple[int | None, int | None]  # of the batch and of the tokens
    dtype: torch.dtype  # that the kernels get


def name_of(function: Any) -> str:
    name = getattr(function, "__name__", str(function))
    return function.__self__.__name__ if name == "__get__" else name


def _side_of(x: Any) -> Side:
    return x.side or x.late.side


def _is_all_of(weight: Tensor, view: Tensor) -> bool:
    return (view.shape, view.stride(), view.dtype) == (weight.shape, weight.stride(), weight.dtype)


class Sizes(dict[int, int]):
    """A size that the arguments do not show is asked of the cache."""

    def __init__(self, arguments: Arguments, finders: dict[int, Callable[[Arguments], int]]) -> None:
        super().__init__(arguments.sizes)
        self._arguments, self._finders = arguments, finders

    def __missing__(self, prime: int) -> int:
        return self.setdefault(prime, self._finders[prime](self._arguments))


class Recorder(TorchFunctionMode):
    def __init__(
        self, module: nn.Module, arguments: Arguments, autocast: torch.dtype | None, may_use_copies: bool
    ) -> None:
        super().__init__()
        self.arguments, self.device, self.autocast = arguments, arguments.device, autocast
        self._may_use_copies = may_use_copies
        self.expert_counts: set[int] = set()
        self.dtypes = arguments.types[0].dtype, autocast
        self.watch, self.graph, self.parts = Watch(module), Graph(), list(module.modules())
        self.weights: list[Tensor] = []
        self.constants: dict[int, Tensor] = {}  # that the code has made from nothing, by their ids
        self.arrays: dict[Array, str] = {}
        self.rows: dict[str, SideRows] = {}
        self.weights_by_dtype: dict[torch.dtype, int] = {}
        self.attentions: list[attention.Attended] = []
        self.updates: list[attention.CacheUpdate] = []  # that no attention has read yet
        self.states: dict[str, tuple[str, int, Callable[..., Any]]] = {}  # each one's dtype and rank, and its `reserve`
        self.conditions: list[tuple[Callable[[Scope], Any], Any]] = []
        self.effects: list[Side] = []
        self.pauses: list[pauses.Paused] = []
        self.left_to_pytorch: list[str] = []  # for each operation in a pause: where it is, and why
        self.finders: dict[int, Callable[[Arguments], int]] = {}
        self.asks_for_sizes = self.draws = self.lends_keys = self.has_lengths = self.attends_along_batch = False
        held = SimpleNamespace(weights=self.weights, parts=self.parts)
        self.scope = Scope(Sizes(arguments, self.finders), arguments.leaves, held)
        self._examples = [Scope(sizes, None, held) for sizes in EXAMPLES]
        self._symbols: dict[int, Symbol] = {}
        self._layers_graph = self.graph
        self.owners = {
            id(weight): (index, name)
            for index, part in enumerate(self.parts)
            for name, weight in private.own_parameters(part).items()
        }

    def let_go(self) -> None:
        """Of the model and the call's arguments, which must not wait for the garbage collector."""
        for part in self.watch, self.scope, self:
            vars(part).clear()

    # For the watch

    def may_ignore(self, frame: FrameType) -> bool:
        return is_idle_hook(frame)

    def is_its_own(self, value: Any) -> bool:
        return type(value) is Symbol or issubclass(type(value), Untouchable)

    def answer(self, question: Callable[[Scope], Any]) -> Any:
        """For this call. The recording serves another only if that has the same answer."""
        self.conditions.append((question, None))  # which stays, if the question raises
        with self.paused():
            self.conditions[-1] = question, (found := question(self.scope))
        return found

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For heedful's own work, which sees the primes, and may compute with real tensors."""
        with self.watch.switched(False), private.without_function_modes():
            yield

    # For the operators

    on_scores = staticmethod(attention.on_scores)
    CHOOSING = experts.CHOOSING

    def symbol_for(self, value: Any) -> Any:
        """A real tensor is a weight."""
        if type(value) is Symbol or not issubclass(type(value), Tensor):
            return value
        if id(value) in self.constants:  # the code may yet change it
            value = value.clone()
            self.constants[id(value)] = value
        if id(value) not in self._symbols:
            is_packed = type(value) is PackedWeight and not value.views
            if not is_packed and not arrays.holds_its_values(value):
                raise Unrecordable("has weights that are not plain dense memory")
            if value.device != self.device and value.ndim:
                raise Unrecordable(f"has weights on {value.device}")
            number = len(self.weights)
            self.weights.append(value)
            view = torch.empty(value.shape, dtype=value.dtype, device="meta") if is_packed else value.detach()
            known: Any = {"side": Side(lambda scope: scope.weights[number]), "view_of_weight": View(number, view)}
            known["side"].primes = frozenset() if id(value) in self.constants else None
            self._symbols[id(value)] = symbol(value.shape, value.dtype, is_given=True, **known)
        return self._symbols[id(value)]

    def constant_in(self, x: Symbol) -> float | None:
        view = x.view_of_weight
        is_constant = view and id(self.weights[view.number]) in self.constants and x.numel() == 1
        return view.tensor.item() if view and is_constant else None

    def _named(self, array: Array) -> str:
        return self.arrays.setdefault(array, f"w{len(self.arrays)}")

    def array_for(self, view: View) -> str:
        number, tensor, expert_stride = view
        offset = int(tensor.storage_offset() - self.weights[number].storage_offset())
        strides = tensor.stride() if expert_stride is None else (expert_stride, *tensor.stride())
        return self._named(Array(number, offset, strides, arrays.dtype_name(tensor)))

    def rows_for(self, x: Symbol, axes: Axes) -> str:
        assert x.side is not None
        dims: Any = tuple(axes[prime][0] if prime in axes else None for prime in (BATCH, TOKENS))
        self.rows[name := f"rows{len(self.rows)}"] = SideRows(
            x.side, dims, x.dtype if x.dtype in FLOATS else torch.float32
        )
        return name

    def _packing_of(self, weight: Tensor) -> tuple[Format | None, bool]:
        """Its format, or its copy's; and whether its last axes are (inputs, outputs)."""
        if type(weight) is PackedWeight:
            return weight.packed.form, weight.is_transposed
        if not self._may_use_copies or id(weight) not in self.owners:
            return None, False
        owner, name = self.parts[self.owners[id(weight)][0]], self.owners[id(weight)][1]
        return copy.packed.form if (copy := copy_of(owner, name)) else None, is_transposed(owner)

    def _packed(self, view: View, bias: str | None) -> Weights | None:
        """If the view is some rows of a weight that is packed, or has a packed copy."""
        weight, matrix, is_stacked = self.weights[view.number], view.tensor.T, view.expert_stride is not None
        form, turns = self._packing_of(weight)
        if form is None or weight.ndim != 2 + is_stacked:
            return None
        depth, strides = weight.shape[-2 if turns else -1], weight.stride()[:-3:-1] if turns else weight.stride()[-2:]
        first, rest = divmod(int(matrix.storage_offset() - weight.storage_offset()), strides[0])
        if (strides, depth, rest) != (matrix.stride(), matrix.shape[1], 0):
            return None
        names = {
            part: self._named(Array(view.number, first, (0,) * (1 + is_stacked + (part == "values")), dtype, part))
            for part, dtype in PART_DTYPES.items()
            if part != "columns" or form.has_columns
        }
        return Weights(len(matrix), depth, names.pop("values"), bias=bias, run_bytes=form.run_bytes, **names)  # type: ignore[arg-type]

    def weights_for(self, weight: View, dtype: torch.dtype, bias: View | None) -> Weights:
        """For a product in this dtype. The view is (inputs, outputs)."""
        matrix, bias_name = weight.tensor.T, bias and self.array_for(bias)
        self.weights_by_dtype[dtype] = self.weights_by_dtype.get(dtype, 0) + matrix.numel()
        if packed := self._packed(weight, bias_name):
            return packed
        if matrix.is_meta:
            raise NotRows("multiplies by some columns of a packed weight")
        turns = matrix.stride(0) == 1 != matrix.stride(1)
        stored = weight._replace(tensor=weight.tensor if turns else matrix)
        layout = turns, stored.tensor.stride(1) == 1, arrays.dtype_name(matrix)
        return Weights(len(matrix), matrix.shape[1], self.array_for(stored), None, bias_name, 0, *layout)

    @contextlib.contextmanager
    def in_a_graph_of_its_own(self) -> Iterator[Graph]:
        outer, self.graph, self._symbols = (self.graph, self._symbols), Graph(), {}
        yield self.graph
        self.graph, self._symbols = outer

    # Calls

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self.watch.switched(False):
            self.watch.reads.names.add(name_of(function))  # the code may have found it by a computed name
            try:
                return self.call(private.as_called(function), args, kwargs)
            except Unrecordable as reason:
                raise Unrecordable(f"calls `{name_of(function).strip('_')}`, which {reason}") from None

    def call(self, function: Any, args: Any, kwargs: Any = None) -> Any:
        name, kwargs = name_of(function), kwargs or {}
        given = [x for x in leaves((args, kwargs)) if type(x) is Length or issubclass(type(x), Tensor)]
        if all(id(x) in self.constants for x in given):
            with Repeatable(may_read_values=True):
                found = function(*args, **kwargs)
            self.constants |= {id(x): x for x in leaves(found) if isinstance(x, Tensor)}
            return found
        args, kwargs = mapped(self.symbol_for, (args, kwargs))
        if name in _FACTS.split():
            return function(*args, **kwargs)
        if name in ("shape", "size", "numel", "__len__"):
            if UNKNOWN in args[0].shape:
                raise Unrecordable("asks for a size that is no multiple of its input's")
            found = args[0].shape[0] if name == "__len__" else function(*args, **kwargs)
            return length_for(found) if isinstance(found, int) else shape_for(found)
        if name in _READS:
            raise Unrecordable("reads a value")
        if function is private.SDPA:
            return attention.sdpa(*args, **kwargs)
        if name in _MATRIX_PRODUCTS and not kwargs and (found := attention.multiply(*args)) is not None:
            return found
        if name == "max" and args[0].scores:
            return attention.largest_score(*args, **kwargs)
        if name == "baddbmm" and args[0].side:
            return self._scaled_product(*args, **kwargs)
        if function is functional.dropout and kwargs["training"] and kwargs["p"] > 0:
            self.draws = True
            return self.call(torch.clone, args)
        if name in ("contiguous", "data"):  # whether that copies depends on strides
            return self.call(torch.detach, args[:1])
        if name in ("to", "type_as") and type(args[-1]) is Symbol and len(args) == 2:
            return self.call(Tensor.to, (args[0], args[1].dtype))
        return self._computed(function, name, args, kwargs)

    def _scaled_product(
        self, bias: Symbol, batch1: Symbol, batch2: Symbol, beta: float = 1, alpha: float = 1
    ) -> Symbol:
        scores = self.call(torch.mul, (self.call(torch.bmm, (batch1, batch2)), alpha))
        return self.call(torch.add, (scores, self.call(torch.mul, (bias, beta)))) if beta else scores

    def _as_side(self, function: Any, args: Any, kwargs: Any, is_in_place: bool) -> Side | None:
        if any(type(x) is Symbol and x.side is None for x in leaves((args, kwargs))):
            return None
        view = args[1].view_of_weight if function is private.LINEAR and len(args) > 1 else None
        args, kwargs = mapped(lambda x: x.side if type(x) is Symbol else x, (args, kwargs))
        if view and id(weight := self.weights[view.number]) in self.owners and _is_all_of(weight, view.tensor):
            index, name = self.owners[id(weight)]  # it then runs as the linear layer would on its own
            function, args = linears.project, (Side(lambda scope: scope.parts[index]), name, args[0], *args[2:])
        return sides.repeating(function, args, kwargs, is_in_place)

    def _by_example(self, side: Side, inputs: list[Any]) -> Any:
        with Repeatable():
            examples = [scope.value(side) for scope in self._examples]
        if isinstance(examples[0], tuple | list):
            if (count := len(examples[0])) != len(examples[1]):
                raise Unrecordable("makes more tensors of a larger input")
            parts = [self._by_example(sides.part_of(side, index, count), inputs) for index in range(count)]
            return type(examples[0])(parts)
        if not isinstance(examples[0], Tensor):
            raise Unrecordable("reads a value")
        side.shape = tuple(sides.shape_from(examples))
        found = symbol(side.shape, examples[0].dtype, side=side)
        for x in (x for x in inputs if type(x) is Symbol):
            if (example := self._examples[0].value(_side_of(x))).untyped_storage() is examples[0].untyped_storage():
                is_same = x.side and example.is_set_to(examples[0]) and (x.shape, x.dtype) == (found.shape, found.dtype)
                found.side = x.side if is_same else side  # so that a mask stays the argument that it was
                return found.shares(x.memory)
        return found

    def _in_a_pause(self, function: Any, name: str, args: Any, kwargs: Any, is_in_place: bool, why: NotRows) -> Any:
        """The result, as PyTorch will compute it; or else it raises `why`."""
        inputs = [x for x in leaves((args, kwargs)) if type(x) is Symbol]
        if self.graph is not self._layers_graph or not pauses.may_take(name, inputs, kwargs, len(self.left_to_pytorch)):
            raise why
        if function is Tensor.view and not isinstance(args[-1], torch.dtype):
            function = Tensor.reshape
        try:
            for x in inputs:
                x.late = None if x.side else x.late or pauses.spilled(x.row, x.dtype, self.device)
            args, kwargs = mapped(lambda x: _side_of(x) if type(x) is Symbol else x, (args, kwargs))
            found = self._by_example(sides.repeating(function, args, kwargs, is_in_place), inputs)
        except (Misfit, NotRows):
            raise why from None
        for x in leaves(found):
            x.side, x.late = None, pauses.after(x.side, [y.late for y in inputs if y.late], len(self.left_to_pytorch))
            if name in pauses.MAY_SHARE:
                x.shares(inputs[0].memory)
        self.left_to_pytorch.append(f"{place_in(sys._getframe())} calls `{name.strip('_')}`, which {why}")
        return found

    def _assigned(self, x: Symbol, index: Any, value: Any) -> None:
        """x[index] = value."""
        row = x.row
        numbered: Any = of_row(row.with_cells(cells_of(0, row.cells.size).reshape(row.cells.shape)), x.dtype)
        places = numbered[index].row
        new = value.row if type(value) is Symbol else new_row("copy", (), {}, [value])
        if (new := new.expanded(places.shape)).axes != places.axes:
            raise NotRows("works across tokens")
        cells = row.cells.copy()
        cells.put(places.cells, new.cells)
        x.become(of_row(Row(cells, row.axes), x.dtype))

    def _computed(self, function: Any, name: str, args: Any, kwargs: Any) -> Any:
        inputs, is_in_place = leaves((args, kwargs)), name == "__setitem__" or name[-1] == "_" != name[-2]
        side, outer = self._as_side(function, args, kwargs, is_in_place), self.has_lengths
        self.has_lengths = any(type(x) is Length for x in inputs)
        try:
            if side is not None and (is_in_place or not any(type(x) is Symbol for x in inputs)):
                raise NotRows
            if any(type(x) is Symbol and UNKNOWN in x.shape for x in inputs):
                raise NotRows("works across tokens")
            encoded = mapped(lambda x: x.encoded if type(x) is Length else x, (args, kwargs))
            if name == "__setitem__":
                return self._assigned(*encoded[0])
            found = function(*encoded[0], **encoded[1])
        except (NotRows, RuntimeError) as error:
            if side is not None:
                found = self._by_example(side, inputs)
            elif isinstance(error, NotRows):
                found = self._in_a_pause(function, name, args, kwargs, is_in_place, error)
            else:
                raise
            return (args[0].become(found), args[0])[1] if is_in_place else found
        finally:
            self.has_lengths = outer
        results = leaves(found)
        if not all(type(x) is Symbol for x in results):
            raise Unrecordable("reads a value")
        for index, x in enumerate(results):
            if side is not None and not any(x is each for each in inputs):
                x.side = side if x is found else sides.part_of(side, index, len(results))
        return found
