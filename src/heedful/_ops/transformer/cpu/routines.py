"""Writing the IR of a routine: nests of loops over one frame.

In a panel, every element is a vector of tokens, so nothing needs a horizontal operation or a ragged end. In a row, a
vector is some elements of one loop.
"""

import ast
import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from heedful._cpu.compiler.emitting import emit_call, emit_range
from heedful._cpu.compiler.language import F32, I32, I64, Builder, inline, primitive
from heedful._cpu.simd import functions
from heedful._cpu.simd.memory import Longs
from heedful._cpu.simd.steps import emit_step
from heedful._cpu.simd.vectors import (
    FLOATS,
    Mask,
    Vec,
    absolute,
    copy_sign,
    emit_load,
    emit_splat,
    emit_store,
    fma,
    lane_maximum,
    lane_numbers,
    lane_sum,
    maximum,
    minimum,
    select,
    splat,
    splat_word,
    store,
)
from heedful._cpu.target import LANES, PANEL
from heedful._ops.transformer.cpu.tokens import POINTERS, UNITS, WIDTH


@inline
def _normal_tail(t: Vec) -> Vec:
    """Phi(-t), whose logarithm is a minimax polynomial on [0, 6]. Times t, it is within 2e-7."""
    p = fma(fma(splat(1.96410908e-05), t, splat(-0.000503942957)), t, splat(0.00550359991))
    p = fma(fma(fma(p, t, splat(-0.0368689882)), t, splat(-0.318112442)), t, splat(-0.7979135))
    return functions.exp(fma(p, t, splat(-0.693146388)))


@inline
def _gelu(x: Vec) -> Vec:
    t = minimum(splat(6.0), absolute(x))
    return maximum(splat(0.0), x) - t * _normal_tail(t)


@inline
def _erf(x: Vec) -> Vec:
    square, t = x * x, minimum(splat(6.0), absolute(x) * splat(1.41421356))
    p = fma(fma(splat(0.00522397763), square, splat(-0.0268661706)), square, splat(0.112837917))
    near = x * fma(fma(p, square, splat(-0.376126389)), square, splat(1.12837917))  # Taylor's series
    return select(square < splat(0.25), near, copy_sign(fma(splat(-2.0), _normal_tail(t), splat(1.0)), x))


@inline
def _exp(x: Vec) -> Vec:
    root = functions.exp(minimum(splat(88.0), x * splat(0.5)))
    return root * root


@inline
def _times_sigmoid(x: Vec, z: Vec) -> Vec:
    return x / (splat(1.0) + functions.exp(minimum(splat(88.0), splat(0.0) - z)))


@inline
def _largest_lane(x: Vec) -> float:
    """NaN, if any is."""
    return lane_maximum(x) + lane_sum(select(x == x, splat(0.0), x))


@inline
def _first_lanes(count: int) -> Mask:
    return lane_numbers() < splat_word(count)


_OWN: dict[str, Any] = {"gelu": _gelu, "erf": _erf, "exp": _exp, "times_sigmoid": _times_sigmoid}
_STARTS = {"sum": 0.0, "largest": -math.inf}


def _number(value: float) -> Any:
    return FLOATS([value] * LANES)


def _emit(b: Builder, op: str, *operands: Any) -> Any:
    """Beside its own, any operation on floats that score functions have. A truth is 1 or 0."""
    if op in _OWN:
        return emit_call(b, _OWN[op], *operands)
    if op == "copy":
        return operands[0]
    if op == "where":
        return b.select(b.fcmp_unordered("!=", operands[0], _number(0.0)), *operands[1:])
    found = emit_step(b, op, FLOATS, *operands)
    return found if found.type is FLOATS else b.select(found, _number(1.0), _number(0.0))


class _Nest:
    def __init__(self, b: Builder, argument: Any, counts: Any, reduction: Any, body: Any, accesses: Any) -> None:
        self.b, self.counts, self.reduction, self.body, self.accesses = b, counts, reduction, body, accesses
        words = UNITS, WIDTH, *(POINTERS + slot for slot, *_ in accesses)
        self.units, self.width, *addresses = (b.load(b.gep(argument, [I64(word)])) for word in words)
        self.pointers = [b.inttoptr(address, F32.as_pointer()) for address in addresses]
        self.total = b.alloca(FLOATS)

    def moved(self, places: Sequence[Any], counter: Any, strides: Sequence[int]) -> list[Any]:
        pairs = zip(places, strides, strict=True)
        return [self.b.add_in_range(place, self.b.mul(counter, I64(stride))) for place, stride in pairs]

    def strides(self, loop: int) -> list[int]:
        return [strides[loop] for *_, strides in self.accesses]

    @contextlib.contextmanager
    def inside(self, loops: Sequence[int]) -> Iterator[list[Any]]:
        """The one over units, and these. It gives each access's place."""
        with contextlib.ExitStack() as stack:
            unit = stack.enter_context(emit_range(self.b, self.units))
            places = self.moved([I64(x[2]) for x in self.accesses], unit, [x[3] for x in self.accesses])
            for loop in loops:
                counter = stack.enter_context(emit_range(self.b, I64(self.counts[loop])))
                places = self.moved(places, counter, self.strides(loop))
            yield places

    def value(self, read: Callable[[int], Any]) -> Any:
        lines: list[Any] = []
        for op, *operands in self.body:
            if op == "number":
                lines.append(_number(float(operands[0])))
            else:
                lines.append(read(*operands) if op == "read" else _emit(self.b, op, *(lines[x] for x in operands)))
        return lines[-1]

    def accumulate(self, value: Any) -> None:
        b = self.b
        b.store(_emit(b, "add" if self.reduction == "sum" else "max", b.load(self.total), value), self.total)

    def one_element(self, access: int, place: Any) -> Any:
        return self.b.gep(self.pointers[access], [place])


class _OnPanels(_Nest):
    def _value(self, places: Sequence[Any], lane: Any) -> Any:
        def read(access: int) -> Any:
            if self.accesses[access][1]:  # one of the entries
                return emit_splat(self.b, self.b.load(self.one_element(access, places[access])))
            return emit_load(self.b, self.pointers[access], self._index(places[access], lane))

        return self.value(read)

    def _index(self, place: Any, lane: Any) -> Any:
        return self.b.add_in_range(self.b.mul(place, I64(PANEL)), lane)

    def write(self) -> None:
        b, loops = self.b, range(len(self.counts) - bool(self.reduction))
        with self.inside(loops) as places, emit_range(b, self.width, LANES) as lane:
            if self.reduction:
                b.store(_number(_STARTS[self.reduction]), self.total)
                with emit_range(b, I64(self.counts[-1])) as counter:
                    self.accumulate(self._value(self.moved(places, counter, self.strides(-1)), lane))
            result = b.load(self.total) if self.reduction else self._value(places, lane)
            emit_call(b, store, self.pointers[0], self._index(places[0], lane), result)


class _OnRows(_Nest):
    def _take_vector(self, places: Sequence[Any], strides: Sequence[int], lanes: int) -> None:
        """A read may go past the end of a value, since frames have room to spare."""
        b = self.b

        def element(access: int, lane: int) -> Any:
            return self.one_element(access, b.add_in_range(places[access], I64(lane * strides[access])))

        def read(access: int) -> Any:
            if strides[access] == 1:
                return emit_load(b, self.pointers[access], places[access])
            vector = emit_splat(b, b.load(element(access, 0)))
            for lane in range(1, lanes if strides[access] else 1):
                vector = b.insert_element(vector, b.load(element(access, lane)), I32(lane))
            return vector

        value, are_used = self.value(read), emit_call(b, _first_lanes, I64(lanes))
        if self.reduction:
            self.accumulate(b.select(are_used, value, _number(_STARTS[self.reduction])))
        elif strides[0] == 1:
            emit_store(b, self.pointers[0], places[0], b.select(are_used, value, read(0)))
        else:
            for lane in range(lanes):
                b.store(b.extract_element(value, I32(lane)), element(0, lane))

    def write(self) -> None:
        b, loops = self.b, list(range(len(self.counts)))
        count, strides = 1, [0] * len(self.accesses)
        if loops:
            is_long = self.reduction or self.counts[-1] >= LANES // 2
            along = loops.pop(-1 if is_long else self.counts.index(max(self.counts)))
            count, strides = self.counts[along], self.strides(along)
        whole = count - count % LANES
        with self.inside(loops) as places:
            b.store(_number(_STARTS.get(self.reduction, 0.0)), self.total)
            if whole:
                with emit_range(b, I64(whole), LANES) as counter:
                    self._take_vector(self.moved(places, counter, strides), strides, LANES)
            if count > whole:
                self._take_vector(self.moved(places, I64(whole), strides), strides, count - whole)
            if self.reduction:
                fold = lane_sum if self.reduction == "sum" else _largest_lane
                b.store(emit_call(b, fold, b.load(self.total)), self.one_element(0, places[0]))


def _kernel(layout: type[_OnPanels | _OnRows], text: str) -> Callable[..., None]:
    @primitive
    def body(b: Builder, argument: Longs) -> None:
        for nest in ast.literal_eval(text):
            layout(b, argument, *nest).write()

    def routine(argument: Longs) -> None:
        body(argument)

    return routine


on_panels, on_rows = functools.partial(_kernel, _OnPanels), functools.partial(_kernel, _OnRows)
