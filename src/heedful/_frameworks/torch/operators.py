"""An operation's kernels as the operators `heedful::<name>` and `heedful::<name>_backward`, with their shape and
vmap rules.

The first takes a call's fields and `with_stats`. The second takes the fields, the saved outputs, the outputs'
gradients, and a flag for each optional gradient. An operator cannot return None, so an empty tensor stands for it.
Traced and exported programs call the operators directly, so they check all that they are given.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from heedful._frameworks.torch import arrays, memory
from heedful._frameworks.torch.admission import admit
from heedful._kernels.cpu.layouts import dense_strides
from heedful._kernels.operations import Operation

LIBRARY = torch.library.Library("heedful", "DEF")
_SCHEMA_TYPES: dict[Any, str] = {
    bool: "bool",
    str: "str",
    float: "float",
    float | None: "float?",
    int | None: "SymInt?",
    tuple[int, ...]: "SymInt[]",
}


def _schemas(operation: Operation) -> tuple[str, str]:
    kinds, outputs = operation.call_type.__annotations__, operation.outputs
    names = list(kinds)
    call = [f"Tensor{'?' if index >= 3 else ''} {name}" for index, name in enumerate(names[: operation.array_inputs])]
    call += [f"{_SCHEMA_TYPES[kinds[name]]} {name}" for name in names[operation.array_inputs :]]
    backward = [*call, *(f"Tensor {outputs[index]}" for index in operation.saved_outputs), "Tensor d_out"]
    backward += [f"Tensor? d_{name}" for name in outputs[1 : operation.differentiable_outputs]]
    backward += [f"bool for_{name}" for name in names[3 : operation.differentiable_inputs]]
    return (
        f"({', '.join(call)}, bool with_stats) -> ({', '.join(f'Tensor {name}' for name in outputs)})",
        f"({', '.join(backward)}) -> ({', '.join(['Tensor'] * operation.differentiable_inputs)})",
    )


def _laid_out(like: Tensor, shape: Sequence[int], heads_last: bool) -> Tensor:
    return like.new_empty_strided(shape, dense_strides(shape, heads_last))


def float_output(q: Tensor, shape: Sequence[int] | None) -> Tensor:
    """Without a shape, it is empty, but keeps the batch axes for vmap."""
    return q.new_empty((*q.shape[:-1], 0) if shape is None else shape, dtype=torch.float32)


def hashable(fields: Sequence[Any]) -> list[Any]:
    """The dispatcher turns tuples into lists, which plans cannot be keyed by."""
    return [x if x is None or not isinstance(x, list) else tuple(x) for x in fields]


def _batch_first(size: int, axes: Sequence[int | None], arguments: Sequence[Any], expanded: int) -> list[Any]:
    """Make the mapped axis the first batch axis. The first `expanded` arguments get its whole length."""
    result = []
    for index, (value, axis) in enumerate(zip(arguments, axes, strict=True)):
        if isinstance(value, Tensor):
            value = value.unsqueeze(0) if axis is None else value.movedim(axis, 0)
            if index < expanded:
                value = value.expand(size, *value.shape[1:])
        result.append(value)
    return result


class Operators:
    def __init__(self, operation: Operation) -> None:
        self.operation = operation
        self.fields = len(operation.call_type._fields)
        self.first_upstream = self.fields + len(operation.saved_outputs)
        self.first_flag = self.first_upstream + operation.differentiable_outputs
        self._result_names = [operation.outputs[index] for index in operation.saved_outputs]
        self._result_names += [f"d_{name}" for name in operation.outputs[: operation.differentiable_outputs]]
        forward_schema, backward_schema = _schemas(operation)
        self.forward = self._define("", forward_schema, self.run_forward, self._forward_shapes, self._forward_vmap)
        self.backward = self._define(
            "_backward", backward_schema, self.run_backward, self._backward_shapes, self._backward_vmap
        )

    def _define(self, suffix: str, schema: str, run: Any, shapes: Any, vmap: Any) -> Any:
        name = self.operation.name + suffix
        LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
        for device in "CPU", "CUDA":
            LIBRARY.impl(name, run, device)
        torch.library.register_fake(f"heedful::{name}", shapes, lib=LIBRARY)
        torch.library.register_vmap(f"heedful::{name}", vmap, lib=LIBRARY)
        return getattr(torch.ops.heedful, name).default

    def call_of(self, arguments: Sequence[Any]) -> Any:
        return self.operation.call_type._make(hashable(arguments[: self.fields]))

    def outputs_of(self, call: Any, with_lse: bool, with_stats: bool) -> Sequence[Any]:
        """Those that are not wanted are None."""
        call, _ = admit(self.operation, call, {})
        return self.operation.forward(call, memory.PAST_THE_GATE, with_lse, with_stats)

    def run_forward(self, *arguments: Any) -> tuple[Tensor, ...]:
        outputs = self.outputs_of(self.call_of(arguments), True, arguments[-1])
        return tuple([float_output(arguments[0], None) if output is None else output for output in outputs])

    def _admit_backward(self, call: Any, given: Sequence[Any], wanted: Sequence[bool]) -> tuple[Any, list[Any]]:
        """Even after a checked forward pass: since then, a saved tensor may have been offloaded or given other data."""
        operation, results = self.operation, dict(zip(self._result_names, given, strict=True))
        absent = operation.absent_outputs(call)
        for name in absent:
            results[name] = results[f"d_{name}"] = None
        if results["stats"] is not None and results["stats"].shape[-1:] == (0,):  # traced without gradients
            results["stats"] = None
        call, results = admit(operation, call, results)
        flags = zip(call._fields[3:], wanted, strict=False)
        missing = [name for name, needed in flags if needed and getattr(call, name) is None]
        read = *self._result_names[: self._result_names.index("stats")], "d_out"
        if missing := missing + [name for name in read if name not in results and name not in absent]:
            raise TypeError(f"heedful::{operation.name}_backward needs {' and '.join(missing)}, got None")
        if "stats" not in results:
            results["stats"] = operation.forward(call, memory.PAST_THE_GATE, False, True)[-1]
        return call, [results.get(name) for name in self._result_names]

    def gradients_of(self, call: Any, given: Sequence[Any], wanted: Sequence[bool]) -> list[Any]:
        """`given` are the saved outputs, then the outputs' gradients. Those that are not wanted are None."""
        call, given = self._admit_backward(call, given, wanted)
        gradients = self.operation.backward(arrays, call, memory.PAST_THE_GATE, given, wanted)
        for index in range(len(gradients)):  # in place, to free each float32 copy at once
            gradient, source = gradients[index], call[index]
            if gradient is not None and (gradient.shape != source.shape or gradient.dtype != source.dtype):
                gradients[index] = gradient.sum_to_size(source.shape).to(source.dtype)
        return gradients

    def run_backward(self, *arguments: Any) -> tuple[Tensor, ...]:
        given, wanted = list(arguments[self.fields : self.first_flag]), arguments[self.first_flag :]
        gradients = self.gradients_of(self.call_of(arguments), given, wanted)
        return tuple([arguments[0].new_empty(0) if gradient is None else gradient for gradient in gradients])

    def _forward_shapes(self, *arguments: Any) -> tuple[Tensor, ...]:
        call = self.call_of(arguments)
        rows, (*others, stats) = call.q.shape[:-1], self.operation.later_shapes(call)
        later = [float_output(call.q, shape) for shape in ((*rows, 1), *others, stats if arguments[-1] else None)]
        return _laid_out(call.q, (*rows, call.v.shape[-1]), call.heads_last), *later

    def _backward_shapes(self, *arguments: Any) -> tuple[Tensor, ...]:
        call = self.call_of(arguments)
        options = zip(call[3 : self.operation.differentiable_inputs], arguments[self.first_flag :], strict=True)
        return (
            *(_laid_out(source, source.shape, call.heads_last) for source in call[:3]),
            *(source.new_empty(source.shape) if needed else call.q.new_empty(0) for source, needed in options),
        )

    def _forward_vmap(self, info: Any, axes: Sequence[Any], *arguments: Any) -> Any:
        outputs = self.forward(*_batch_first(info.batch_size, axes, arguments, expanded=3))
        return outputs, (0,) * len(outputs)

    def _backward_vmap(self, info: Any, axes: Sequence[Any], *arguments: Any) -> Any:
        # Each mapped sample needs its own gradient, even for an input that all of them share.
        batched = _batch_first(info.batch_size, axes, arguments, self.operation.differentiable_inputs)
        wanted = (True, True, True, *arguments[self.first_flag :])
        return self.backward(*batched), tuple(0 if needed else None for needed in wanted)
