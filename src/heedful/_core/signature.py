"""What follows from an operation's declaration: its operands by role, their shapes, and one check of a call.

The public functions explain a user's mistakes in the user's terms. The check here is for calls that did not come
through them: a traced or exported program calls an operator with whatever it is given.
"""

import typing
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Annotated, Any

from heedful._core.arrays import Array
from heedful._core.checks import Shape
from heedful._core.operands import LIKE_FIRST, ArrayType, Input, Operand, Output, Within, outside


def _declared(record_type: Any, kind: type) -> dict[str, Any]:
    """The fields whose annotation has a note of this kind, with the note."""
    notes = {name: getattr(annotation, "__metadata__", ()) for name, annotation in record_type.__annotations__.items()}
    return {name: note for name in notes for note in notes[name] if isinstance(note, kind)}


def own_name(name: str) -> str:
    """Of the array whose gradient or tangent this may be."""
    return name[2:] if name[:2] in ("d_", "t_") else name


class Signature:
    """`call_type` and `outputs_type` are NamedTuples, in which an absent array is None.

    `implied_lengths` gives the axes that are not simply as long as in their first operand. `problems` gives what is
    wrong with a call whose arrays fit together. The gradient of `x` is called `d_x`, and its tangent `t_x`.
    """

    def __init__(
        self,
        call_type: Any,
        outputs_type: Any,
        implied_lengths: Callable[[Any], dict[str, int]] = lambda call: {},
        problems: Callable[[Any], Iterable[str]] = lambda call: (),
    ) -> None:
        self.call_type, self.outputs_type = call_type, outputs_type
        self._implied_lengths, self._problems = implied_lengths, problems
        self._ranges: dict[str, Within] = _declared(call_type, Within)
        self.inputs: dict[str, Input] = _declared(call_type, Input)
        self.outputs: dict[str, Output] = _declared(outputs_type, Output)
        self.scalars = {
            name: typing.get_args(kind)[0] if typing.get_origin(kind) is Annotated else kind
            for name, kind in call_type.__annotations__.items()
            if name not in self.inputs
        }
        self._input_places = tuple((name, call_type._fields.index(name)) for name in self.inputs)
        self._scalar_places = tuple(map(call_type._fields.index, self.scalars))
        self.main = tuple(name for name, operand in self.inputs.items() if operand.main)
        self.with_own_axis = tuple(name for name, operand in self.inputs.items() if operand.own_axis)
        self.differentiable = tuple(name for name, operand in self.inputs.items() if operand.differentiable)
        self.optional_gradients = tuple(name for name in self.differentiable if name not in self.main)
        self.saved = tuple(name for name, output in self.outputs.items() if output.saved)
        self.upstream = tuple(f"d_{name}" for name, output in self.outputs.items() if output.differentiable)
        self.gradients = *self.upstream, *(f"d_{name}" for name in self.differentiable)
        self.input_tangents = tuple(f"t_{name}" for name in self.differentiable)
        self.output_tangents = tuple(f"t_{own_name(name)}" for name in self.upstream)
        requestable = [name for name, output in self.outputs.items() if output.on_request]
        self.for_backward = tuple(name for name in requestable if name in self.saved)
        self.for_caller = tuple(name for name in requestable if name not in self.saved)

    def operand(self, name: str) -> Operand:
        name = own_name(name)
        return self.inputs[name] if name in self.inputs else self.outputs[name]

    def schema_name(self, name: str) -> str:
        own = own_name(name)
        is_array = own in self.inputs or own in self.outputs
        return name.replace(own, self.operand(own).schema_name or own) if is_array else name

    def arrays(self, call: Any) -> dict[str, Array]:
        """Those that are given."""
        return {name: call[index] for name, index in self._input_places if call[index] is not None}

    def scalar_values(self, call: Any) -> tuple[Any, ...]:
        return tuple([call[index] for index in self._scalar_places])

    def call_of(self, arrays: Mapping[str, Array], scalars: Iterable[Any]) -> Any:
        """The reverse of `arrays` and `scalar_values`."""
        own = {name: arrays.get(name) for name in self.inputs}
        return self.call_type(**own, **dict(zip(self.scalars, scalars, strict=True)))

    def _lengths(self, call: Any) -> dict[str, int]:
        lengths = self._implied_lengths(call)
        for name, array in self.arrays(call).items():
            for axis, length in zip(self.inputs[name].axes, array.shape[-3:], strict=True):
                if isinstance(axis, str):
                    lengths.setdefault(axis, length)
            if (own := self.inputs[name].own_axis) and len(array.shape) > 3:
                lengths.setdefault(own, array.shape[-4])
        return lengths

    def output_shapes(self, call: Any, wanted: Collection[str]) -> dict[str, Shape]:
        """Of the outputs that this call has."""
        batch, lengths = call[0].shape[:-3], self._lengths(call)
        return {
            name: (*batch, *_sizes(output, lengths))
            for name, output in self.outputs.items()
            if output.exists(call) and (name in wanted or not output.on_request)
        }

    def check(self, operator: str, call: Any, results: Mapping[str, ArrayType]) -> None:
        """`call` has ArrayTypes for arrays. `results` are the outputs and gradients that a backward pass is given."""
        given, first = self.arrays(call) | dict(results), call[0]
        rank = max(len(first.shape), 4 if self.with_own_axis else 3)
        for name, array in given.items():
            operand, label = self.operand(name), f"{operator}: {self.schema_name(name)}"
            dtypes = (first.dtype,) if operand.dtypes == LIKE_FIRST else operand.dtypes
            if array.dtype not in dtypes:
                raise TypeError(f"{label} must be {' or '.join(dtypes)}, got {array.dtype}")
            if len(array.shape) != rank:
                raise ValueError(f"{label} must have {rank} axes, got {array.shape}")
            if missing := [other for other in getattr(operand, "needs", ()) if other not in given]:
                raise ValueError(f"{label} needs {' and '.join(map(self.schema_name, missing))}, got None")
        lengths = self._lengths(call)
        for name, array in given.items():
            if problem := _shape_problem(self.operand(name), array.shape, first.shape[:-3], lengths):
                raise ValueError(f"{operator}: {self.schema_name(name)} {problem}")
        beyond = [
            problem for name, ends in self._ranges.items() for problem in outside(name, getattr(call, name), *ends)
        ]
        for problem in beyond or self._problems(call):
            raise ValueError(f"{operator}: {problem}")


def _named_axes(operand: Operand) -> tuple[str | int, ...]:
    own = getattr(operand, "own_axis", None)
    return (own, *operand.axes) if own else operand.axes


def _sizes(operand: Operand, lengths: Mapping[str, int]) -> list[int]:
    return [axis if isinstance(axis, int) else lengths[axis] for axis in _named_axes(operand)]


def _shape_problem(operand: Operand, shape: Shape, batch: Shape, lengths: Mapping[str, int]) -> str | None:
    named = _named_axes(operand)
    batch = batch[: len(batch) + 3 - len(named)]
    axes, wanted = (*["batch"] * len(batch), *named), (*batch, *_sizes(operand, lengths))
    for axis, length, expected in zip(axes, shape, wanted, strict=True):
        if length != expected and not (length == 1 and axis in operand.broadcasts):
            or_one = f", or length one in {', '.join(operand.broadcasts)}" if operand.broadcasts else ""
            return f"must have shape (*batch, {', '.join(map(str, named))}) = {wanted}{or_one}, got {shape}"
    return None


def lies_heads_last(call: Any) -> bool:
    """Whether the call's main operands lie in memory as (*batch, rows, heads, columns)."""
    return getattr(call, "heads_last", False)


class Takes:
    """The options that a fast path can take. Any other, one that is added later too, keeps a call from that path."""

    def __init__(self, signature: Signature, names: str) -> None:
        options, listed = signature.call_type._field_defaults, names.split()
        if unknown := [name for name in listed if name not in options]:
            raise ValueError(f"{signature.call_type.__name__} has no option {unknown[0]!r}")
        self._others = tuple(
            (name, default, getattr(signature.inputs.get(name), "label", None) or name)
            for name, default in options.items()
            if name not in listed
        )

    def untaken(self, call: Any) -> list[str]:
        """The call's options that are not listed, by the names that a user knows."""
        found = []
        for name, default, label in self._others:
            value = getattr(call, name)
            if (value is not None if default is None else value != default) and label not in found:
                found.append(label)
        return found


def gradients_in(results: Mapping[str, Array]) -> dict[str, Array]:
    """Those called `d_x`, as `x`."""
    return {name.removeprefix("d_"): array for name, array in results.items() if name.startswith("d_")}
