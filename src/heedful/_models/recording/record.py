"""Making a recording, on a thread of its own: the watch then disturbs no debugger and no profiler."""

import contextvars
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from heedful._cpu.products.choice import product_for
from heedful._frameworks.torch import arrays, private
from heedful._models.patches import has_hooks, patches_of
from heedful._models.recording import sides
from heedful._models.recording.arguments import Arguments, Typed, Untouchable, token_for
from heedful._models.recording.attention import Attended
from heedful._models.recording.guard import Guard
from heedful._models.recording.lengths import BATCH, THREAD, TOKENS, Unrecordable
from heedful._models.recording.pauses import MOST_PAUSES, Paused
from heedful._models.recording.recorder import Array, Recorder, SideRows
from heedful._models.recording.rows import new_row
from heedful._models.recording.sides import Misfit, Scope, Side
from heedful._models.recording.symbols import FLOATS, Symbol, symbol
from heedful._models.recording.walk import VALUES, Walk
from heedful._models.recording.watch import PLUMBING, followed, place_in
from heedful._models.running.padding import keeps_padding
from heedful._models.transformers.stock import other_attention_of
from heedful._ops.transformer.cpu.loops import Irregular
from heedful._ops.transformer.cpu.passes import Manner
from heedful._ops.transformer.cpu.stack import planned
from heedful._ops.transformer.spec import (
    ATTENTION,
    CONVOLUTION,
    DELTA_RULE,
    ENTRIES,
    EXPERTS,
    GIVEN_KEYS,
    PAUSE,
    PRODUCT,
    ROWS,
    Layer,
    finished,
)

_MINOR_SHARE = 0.1  # of the weights, which may be rounded to the others' dtype, as float32 adapters are


@dataclass
class Output:
    """A result that the kernels write."""

    shape: tuple[int, ...]  # with primes
    dims: tuple[int, int]  # of the batch and of the tokens
    dtype: torch.dtype

    def __post_init__(self) -> None:
        self.type = token_for(self.shape, self.dtype)


@dataclass(eq=False)
class Recording:
    """It serves the calls that have its signature and meet its conditions, for as long as its guard holds."""

    guard: Guard
    conditions: list[tuple[Callable[[Scope], Any], Any]]
    finders: dict[int, Callable[[Arguments], int]]
    refusal: str | None = None  # then it has nothing below
    layer: Any = None
    dtype: Any = None  # of its products
    product: str | None = None  # None if it has none, as a final norm
    asks_for_sizes: bool = False  # it has a branch on one
    lends_keys: bool = False  # to a later layer, which reads them as floats
    draws: bool = False  # it has dropout, so it only shows that tokens stay apart
    arrays: dict[str, Array] = field(default_factory=dict)
    owners: dict[int, tuple[int, str]] = field(default_factory=dict)  # of weights: a module's number, and their name
    rows: dict[str, SideRows] = field(default_factory=dict)
    attentions: list[Attended] = field(default_factory=list)
    states: dict[str, tuple[str, int, Callable[..., Any]]] = field(default_factory=dict)
    outputs: list[Output] = field(default_factory=list)
    results: Any = None  # what the module returns, with an `Output` or a `Side` for each tensor
    effects: list[Side] = field(default_factory=list)
    pauses: list[Paused] = field(default_factory=list)
    left_to_pytorch: str | None = None  # the first operation in a pause, if it has any
    deciding: Attended | None = None  # the attention whose mask tells the padding, if that may be skipped
    kind: Any = None  # layers with the same one, and the same arguments, bind alike
    is_length_first: bool = False
    binding: Any = None

    def with_outputs(self, results: Any, outputs: list[Tensor]) -> Any:
        tensors = dict(zip(map(id, self.outputs), outputs, strict=True))
        return sides.mapped(lambda x: tensors[id(x)] if type(x) is Output else x, results)


def _stand_ins(recorder: Recorder, arguments: Arguments) -> tuple[list[Any], dict[str, Any]]:
    def leaf(kind: Any, place: int) -> Any:
        if kind is not Typed:
            return kind.make(kind.kind, place)
        x = symbol(*arguments.types[place], is_given=True)
        if place == 0:
            x.known_row = new_row(ROWS, (1, 1, *x.shape[2:]), {x.shape[0]: (0, 1), x.shape[1]: (1, 1)}, detail="x")
        else:
            x.side = sides.given(lambda scope: scope.arguments[place], x)
            x.side.argument = place
        return x

    args, kwargs = arguments.rebuilt(leaf)
    recorder.watch.arguments += [x for x in (*args, *kwargs.values()) if type(x) is list]
    return args, kwargs


class _Results:
    def __init__(self) -> None:
        self.outputs: dict[int, Output] = {}
        self.cells: list[Any] = []

    def of(self, value: Any) -> Any:
        if type(value) is Symbol:
            return value.side or self.outputs.get(id(value)) or self._output(value)
        if issubclass(type(value), Untouchable):
            place = value._stands_for[1]
            return Side(lambda scope: scope.arguments[place])
        if type(value) in (tuple, list):
            return type(value)(map(self.of, value))
        if not isinstance(value, VALUES):
            raise Unrecordable(f"returns a {type(value).__name__}")
        return value

    def _output(self, x: Symbol) -> Output:
        if x.scores is not None:
            raise Unrecordable("returns its attention's weights")
        dims: Any = tuple(x.row.axes.get(prime, (None,))[0] for prime in (BATCH, TOKENS))
        if set(dims) != {0, 1} or (x.shape[dims[0]], x.shape[dims[1]]) != (BATCH, TOKENS) or x.dtype not in FLOATS:
            raise Unrecordable("returns something other than a row of floats for each token")
        self.cells.append(x.row.cells)
        return self.outputs.setdefault(id(x), Output(tuple(x.shape), dims, x.dtype))


def _arrays_in(layer: Layer) -> set[Any]:
    details = [node.detail for node in layer.nodes if node.detail]
    names = {name for detail in details for name in ((detail,) if isinstance(detail, str) else detail)}
    names.update(name for spec in layer.details(ATTENTION) if spec.far for name in spec.far.maps)
    return names.union(*(_arrays_in(experts.layer) for experts in layer.details(EXPERTS)))


def _check_pauses(recorder: Recorder, layer: Layer) -> None:
    """Each call checks every operation's shape, and can go back to the layer's own code if one has another."""
    pauses = [recorder.pauses[each.number] for each in layer.details(PAUSE)]
    checked = frozenset[int]().union(*(pause.value.operations for pause in pauses))
    is_lasting = recorder.states or any(attended.in_python for attended in recorder.attentions)
    if recorder.left_to_pytorch and (
        len(checked) < len(recorder.left_to_pytorch) or len(pauses) > MOST_PAUSES or is_lasting
    ):
        raise Misfit(recorder.left_to_pytorch[0])


def _finished(recorder: Recorder, returned: Any) -> dict[str, Any]:
    """A recording's fields."""
    results = _Results()
    fields: dict[str, Any] = {"results": results.of(returned), "outputs": list(results.outputs.values())}
    if recorder.updates:
        raise Unrecordable("puts keys into its cache that no attention reads")
    layer = finished(recorder.graph, results.cells) if results.cells else Layer([], [])
    if not (layer.details(PRODUCT) or (layer.outputs and "tail" in patches_of(recorder.parts[0]))):
        raise Unrecordable("has no product that its result depends on")
    if any(layer.nodes[index].op in (ROWS, ENTRIES) for index in layer.outputs):
        raise Unrecordable("returns its input")
    counts, used = recorder.weights_by_dtype, _arrays_in(layer)
    major = [dtype for dtype, count in counts.items() if count > _MINOR_SHARE * sum(counts.values())]
    dtype = major[0] if len(major) == 1 else torch.float32
    product = (
        "int8"
        if any(array.part and name in used for array, name in recorder.arrays.items())
        else product_for(arrays.DTYPE_NAMES[dtype])
    )
    if any(spec.state and spec.state not in recorder.states for spec in layer.details(DELTA_RULE)):
        raise Unrecordable("asks for a state that it does not keep")
    own = [each for each in recorder.attentions if each.spec.keys != GIVEN_KEYS]
    mixes_tokens = layer.details(CONVOLUTION) or layer.details(DELTA_RULE) or layer.details(PAUSE)
    _check_pauses(recorder, layer)
    try:
        for each in layer, *(experts.layer for experts in layer.details(EXPERTS)):
            planned(each, Manner(product, is_few=False, is_shared=False))
    except Irregular:
        raise Unrecordable("reorders its features in no regular way") from None
    rows = {name: rows for name, rows in recorder.rows.items() if name in used}
    places = [(each.side.argument, each.dims) for each in rows.values()]
    shared = [(each.shared_as, (each.spec, each.in_int8), not each.in_python) for each in recorder.attentions]
    own_arrays = [
        *((len(array.strides), array.dtype) for array in recorder.arrays),
        *(output.type for output in results.outputs.values()),
    ]
    keeps = keeps_padding(recorder.parts[0])
    is_shareable = all(place for place, _ in places) and all(map(all, shared))
    return fields | {
        "kind": token_for(layer, product, *places, *shared, *own_arrays, keeps, recorder.arguments.signature)
        if is_shareable and not (mixes_tokens or recorder.effects)
        else None,
        "layer": layer,
        "deciding": own[0] if len(own) == 1 and not mixes_tokens else None,
        "left_to_pytorch": next(iter(recorder.left_to_pytorch), None),
        "dtype": dtype,
        "product": product if counts else None,
        "is_length_first": recorder.arguments.is_length_first,
        "arrays": {name: array for array, name in recorder.arrays.items() if name in used},
        "rows": rows,
        **{
            name: getattr(recorder, name)
            for name in ("asks_for_sizes", "draws", "lends_keys", "attentions", "states", "effects", "pauses")
        },
    }


def _place_of(error: BaseException) -> str:
    """In the model's own code."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if not frame.f_globals.get("__name__", "").startswith(PLUMBING):
            return place_in(frame, line)
    return "it"


def _run(recorder: Recorder, function: Callable[..., Any], module: nn.Module, arguments: Arguments) -> dict[str, Any]:
    try:
        if any(map(has_hooks, recorder.parts[1:])) or private.has_global_hooks():
            raise Unrecordable("has a module with hooks")
        if name := next(filter(None, map(other_attention_of, recorder.parts)), None):
            raise Unrecordable(f"has its attention set to {name!r}")
        args, kwargs = _stand_ins(recorder, arguments)
        context = contextvars.copy_context()
        with recorder:
            returned = followed(function, module, *args, **kwargs)
        if any(value is not context.get(variable) for variable, value in contextvars.copy_context().items()):
            raise Unrecordable("has a side effect")
        return _finished(recorder, returned)
    except Unrecordable as reason:
        return {"refusal": f"{_place_of(reason)} {reason}"}
    except Misfit as reason:
        return {"refusal": str(reason)}
    except Exception as error:  # the real call may raise it too
        return {"refusal": f"{_place_of(error)} raised {error!r} while it was recorded"}


def _recorded(recorder: Recorder, function: Callable[..., Any], module: nn.Module, arguments: Arguments) -> Recording:
    fields, reads = _run(recorder, function, module, arguments), recorder.watch.reads
    walk, weights = Walk(module, reads), recorder.weights
    if "refusal" not in fields and walk.unwatchable:
        fields = {"refusal": f"it reads a {walk.unwatchable}, which can change unseen"}
    if any(id(x) not in walk.seen and id(x) not in recorder.constants for x in weights):
        fields, weights = {"refusal": "it keeps a tensor where heedful cannot watch it"}, []
    owners = {number: recorder.owners[id(x)] for number, x in enumerate(weights) if id(x) in recorder.owners}
    guard = Guard(walk, reads, weights, recorder.parts)
    return Recording(guard, recorder.conditions, recorder.finders, owners=owners, **fields)


def record(
    function: Callable[..., Any], module: nn.Module, arguments: Arguments, may_use_copies: bool
) -> Recording | None:
    """Of `function(module, ...)`. None if the tokens lie along the input's other axis."""
    device, has_gradients, found = arguments.device.type, torch.is_grad_enabled(), list[Any]()
    autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None

    def work() -> None:
        recorder = THREAD.recorder = Recorder(module, arguments, autocast, may_use_copies)
        try:
            with torch.set_grad_enabled(has_gradients), torch.autocast(device, autocast, autocast is not None):
                recording = _recorded(recorder, function, module, arguments)
            found.append(None if recorder.attends_along_batch else recording)
        except BaseException as error:
            found.append(error)
        finally:
            THREAD.recorder = None
            recorder.let_go()

    thread = threading.Thread(target=contextvars.copy_context().run, args=(work,), name="heedful-recorder", daemon=True)
    thread.start()
    thread.join()
    if isinstance(found[0], BaseException):
        raise found.pop()
    return found[0]
