"""Recording a function that is written in JAX's operations: JAX traces it, and its equations are translated here."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal, jaxpr_as_fun

from heedful._core.checks import Shape, type_name
from heedful._core.functions import rows
from heedful._core.functions.dtypes import LIMITS
from heedful._core.functions.operations import OPERATIONS, Arithmetic
from heedful._core.functions.recorder import ConcreteUse, Recorder, Slice, Value
from heedful._core.functions.symbols import Symbol
from heedful._frameworks.jax import arrays

_FOLDS = {"reduce_sum": "sum", "reduce_max": "amax", "reduce_min": "amin", "reduce_or": "any", "reduce_and": "all"}
_CALLS = "jit", "pjit", "closed_call", "checkpoint", "remat", "remat2", "custom_jvp_call"
_RESHAPES = "broadcast_in_dim", "reshape", "squeeze"
_RENAMED = {"logistic": "sigmoid", "is_finite": "isfinite", "stop_gradient": "detach", "rem": "fmod", "not": "invert"}
_RENAMED |= {"shift_left": "lshift", "shift_right_arithmetic": "rshift", "copy": "clone", "pvary": "clone"}
_RENAMED |= {"add_any": "add"}


class _Scalars(NamedTuple):
    """A small array that depends on the function's arguments."""

    entries: Sequence[Symbol]
    shape: Shape


class _Constant(NamedTuple):
    value: Any  # a NumPy scalar


class _Equations(Arithmetic):
    """A variable is `_Scalars`, a `Slice`, a `_Constant` or a captured array."""

    nan_has_sign_zero = False

    def arrays_of(self, value: Any) -> Any:
        return arrays if arrays.is_array(value) else None

    def _slice(self, variable: Any) -> Slice:
        if isinstance(variable, _Scalars | _Constant):
            raise self.recorder.refusal("indexes an array that it has computed", "capture the array, or use jnp.where")
        if isinstance(variable, Slice):
            return variable
        dtype = jax.dtypes.canonicalize_dtype(variable.dtype)
        return self.recorder.capture(arrays, variable if variable.dtype == dtype else variable.astype(dtype))

    def entries(self, variable: Any, count: int = 1) -> Sequence[Symbol]:
        """Broadcast to this many, if there is only one."""
        if isinstance(variable, _Constant):
            return [self.cast(variable.value.item(), self.recorder.supported(variable.value.dtype.name))] * count
        if math.prod(variable.shape) > min(max(variable.shape, default=1), rows.LONGEST_ROW):
            raise self.recorder.refusal_of_array(variable.shape)
        if not isinstance(variable, _Scalars):
            whole, places = self.symbol(self._slice(variable)), np.ndindex(variable.shape)
            variable = _Scalars([self.index(whole, place) for place in places], variable.shape)
        return [*variable.entries] * (count if len(variable.entries) == 1 else 1)

    def _saturated(self, x: Symbol, dtype: str) -> Symbol:
        """A float as an integer."""
        (low, high), x = LIMITS[dtype], self.cast(x, self.promote(x.dtype_name, "float32"))
        inside = self.cast(self.where(x == x, x, 0.0), dtype)
        return self.where(x <= float(low), low, self.where(x >= float(high), high, inside))

    def _elementwise(self, name: str, settings: Mapping[str, Any], dtype: str, *given: Symbol) -> Symbol:
        first = given[0]
        if name == "convert_element_type":
            saturates = first.is_float and dtype in LIMITS and dtype != "bool"
            return self._saturated(first, dtype) if saturates else self.cast(first, dtype)
        if name == "select_n":
            result = given[1]
            for case, choice in enumerate(given[2:], 1):
                result = self.where(first if first.dtype_name == "bool" else first == case, choice, result)
            return result
        if name == "integer_pow":
            return first ** settings["y"] if settings["y"] >= 0 else 1.0 / first ** -settings["y"]
        if name == "clamp":
            return given[1].maximum(first).minimum(given[2])
        if name == "div" and not first.is_float:
            return self.where(given[1] == 0, -1, first.div(given[1], rounding_mode="trunc"))
        if name == "rem" and not first.is_float:
            return self.where(given[1] == 0, first, first.fmod(given[1]))
        if name == "abs" and first.is_float:  # JAX's slope at zero is one
            return self.where(first >= 0, first, -first)
        if name == "round" and settings["rounding_method"] == jax.lax.RoundingMethod.AWAY_FROM_ZERO:
            return first.trunc() + first.sign() * (abs(first.frac()) >= 0.5)
        return self.call(_RENAMED.get(name, name), given, {})

    def _reshaped(self, variable: Any, shape: Shape) -> Any:
        if isinstance(variable, _Scalars) or math.prod(shape) == 1:
            if math.prod(variable.shape) not in (1, math.prod(shape)):
                raise self.unknown("broadcasting")
            return _Scalars(self.entries(variable, math.prod(shape)), shape)
        source = self._slice(variable)
        if [size for size in source.shape if size > 1] != [size for size in shape if size > 1]:
            raise self.unknown("reshape on part of an array")
        strides = iter([stride for size, stride in zip(source.shape, source.strides, strict=True) if size > 1])
        return source._replace(shape=shape, strides=tuple(next(strides) if size > 1 else 0 for size in shape))

    def _window(self, variable: Any, starts: Mapping[int, Any], sizes: Shape, shape: Shape, filler: Any = None) -> Any:
        """A start that is out of range is clamped; or with a `filler`, gives that."""
        source = self._slice(variable)
        for axis, size in enumerate(sizes):
            if size == source.shape[axis] and (filler is None or axis not in starts):
                continue
            start = starts.get(axis, 0)
            start = self.cast(start, self.promote(start.dtype_name, "int32") if isinstance(start, Symbol) else "int32")
            place = start.clamp(0, source.shape[axis] - size)
            if filler is not None:
                gap = (place != start).value, self.cast(np.asarray(filler).item(), source.dtype).value
                source = source._replace(gaps=(*source.gaps, gap))
            source = self.recorder.moved(source, axis, self.cast(place, "int32").value, size)
        return self._reshaped(source, shape)

    def _inlined(self, equation: Any, given: Sequence[Any]) -> list[Any]:
        body = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
        body = body if isinstance(body, ClosedJaxpr) else ClosedJaxpr(body, ())
        if equation.primitive.name == "custom_jvp_call":  # JAX's own rules are their functions' true derivatives
            source = body.jaxpr.debug_info
            if not (source.func_filename or "").startswith(jax.__path__[0]):
                raise self.recorder.refusal(f"uses {source.func_name}, a custom_jvp", "write it with stop_gradient")
            # The code of these has other slopes than their rules, at a kink.
            if source.func_name.strip("_") in ("relu", "logaddexp") and not equation.outvars[0].aval.shape:
                return [_Scalars([self.call(source.func_name.strip("_"), [self.entries(x)[0] for x in given], {})], ())]
        return self.run(body, given)

    def _translated(self, equation: Any, given: Sequence[Any]) -> Any:
        name, settings, result = equation.primitive.name, equation.params, equation.outvars[0].aval
        if name in _RESHAPES and settings.get("dimensions" if name == "reshape" else "") is None:
            return self._reshaped(given[0], result.shape)
        if name in ("concatenate", "stack") and sum(size > 1 for size in result.shape) <= 1:
            return _Scalars([entry for part in given for entry in self.entries(part)], result.shape)
        if name == "argmax" and not result.shape:  # as in jnp.select
            (most, *others), place = self.entries(given[0]), self.cast(0, "int32")
            for index, entry in enumerate(others, 1):
                most, place = most.maximum(entry), self.where(entry > most, index, place)
            return _Scalars([place], ())
        if name in _FOLDS and not result.shape:
            return _Scalars([self.cast(rows.folded(self, _FOLDS[name], self.entries(given[0])), result.dtype.name)], ())
        if name == "dot_general" and not result.shape:
            return _Scalars([self.cast(rows.dot(self, *map(self.entries, given)), result.dtype.name)], ())
        if name == "dynamic_slice":
            starts = {axis: self.entries(start)[0] for axis, start in enumerate(given[1:])}
            return self._window(given[0], starts, result.shape, result.shape)
        if name == "slice" and isinstance(given[0], Slice) and set(settings["strides"] or [1]) == {1}:
            return self._window(given[0], dict(enumerate(settings["start_indices"])), result.shape, result.shape)
        if name == "gather" and len(axes := settings["dimension_numbers"].start_index_map) == math.prod(given[1].shape):
            starts = dict(zip(axes, self.entries(given[1]), strict=True))
            filler = settings["fill_value"] if settings["mode"] == jax.lax.GatherScatterMode.FILL_OR_DROP else None
            return self._window(given[0], starts, settings["slice_sizes"], result.shape, filler)
        if _RENAMED.get(name, name) not in (*OPERATIONS, "convert_element_type", "select_n", "integer_pow"):
            raise self.unknown(name)
        count, dtype = math.prod(result.shape), self.recorder.supported(result.dtype.name)
        columns = zip(*[self.entries(variable, count) for variable in given], strict=True)
        return _Scalars([self._elementwise(name, settings, dtype, *column) for column in columns], result.shape)

    def run(self, closed: ClosedJaxpr, arguments: Sequence[Any]) -> list[Any]:
        jaxpr = closed.jaxpr
        known = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*closed.consts, *arguments), strict=True))

        def read(atom: Any) -> Any:
            if isinstance(atom, Literal):
                value = np.asarray(atom.val, cast(Any, atom.aval).dtype)
                return value if value.ndim else _Constant(value[()])
            return known[atom]

        for equation in jaxpr.eqns:
            name, given = equation.primitive.name, list(map(read, equation.invars))
            if any(isinstance(variable, _Scalars | Slice) for variable in given):
                found = self._inlined(equation, given) if name in _CALLS else [self._translated(equation, given)]
            elif name == "convert_element_type" and isinstance(given[0], _Constant):
                found = [_Constant(given[0].value.astype(equation.outvars[0].aval.dtype))]
            else:
                found = _computed(jaxpr, equation, [x.value if isinstance(x, _Constant) else x for x in given])
            known.update(zip(equation.outvars, found, strict=True))
        return list(map(read, jaxpr.outvars))


def _computed(jaxpr: Any, equation: Any, given: Sequence[Any]) -> list[Any]:
    """An equation of captured arrays alone runs in JAX, which also differentiates it."""
    inputs = {atom: x for atom, x in zip(equation.invars, given, strict=True) if not isinstance(atom, Literal)}
    alone = jaxpr.replace(
        constvars=[],
        invars=list(inputs),
        outvars=equation.outvars,
        eqns=[equation],
        debug_info=jaxpr.debug_info.with_unknown_names(),
    )
    return jaxpr_as_fun(ClosedJaxpr(alone, ()))(*inputs.values())


def record(function: Callable[..., Any], recorder: Recorder, arguments: Sequence[Value], device: Any) -> Value:
    dialect = _Equations(recorder)
    types = [jax.ShapeDtypeStruct((), x.dtype) for x in arguments]
    try:  # JAX remembers a function's trace, and with it the values that it captured: so give it a new one
        closed, result = jax.make_jaxpr(lambda *given: function(*given), return_shape=True)(*types)
    except jax.errors.TracerBoolConversionError as error:
        raise recorder.refusal_of_branching() from error
    except (jax.errors.TracerArrayConversionError, jax.errors.TracerIntegerConversionError) as error:
        cure = "index JAX arrays, made with jnp.asarray, and use jax.numpy's functions"
        raise recorder.refusal("gives a score or an index to NumPy or to a list", cure, ConcreteUse) from error
    except jax.errors.ConcretizationTypeError as error:
        raise recorder.refusal_of_concrete_use() from error
    if not isinstance(result, jax.ShapeDtypeStruct) or result.size != 1:
        found = f"an array of shape {result.shape}" if hasattr(result, "shape") else type_name(result)
        raise recorder.refusal(f"returns {found}", "return one scalar")
    return dialect.entries(dialect.run(closed, [_Scalars([dialect.symbol(x)], ()) for x in arguments])[0])[0].value
