"""An operation's kernels as the operators `heedful::<name>` and `heedful::<name>_backward`, with their shape and
vmap rules.

The first takes a call's fields and `with_stats`. The second takes the fields, the saved outputs, the outputs'
gradients, and a flag for each optional gradient. Where the kernels exist, `<name>_tangents` takes the fields, the saved
outputs and the inputs' tangents; and `<name>_hessian` is `<name>_backward` with all the tangents before the flags.

Saved programs fix the released schemas. Later fields get defaults in the first operator; but they may add results to
the second, so a call that sets one uses `<name>_extended_backward`.

An operator cannot return None, so an empty tensor stands for it. Traced and exported programs call the operators
directly, so they check all that they are given.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from heedful._core.fallback import CompileFailure
from heedful._core.operation import Operation, Wanted
from heedful._core.signature import Signature, lies_heads_last, own_name
from heedful._core.strides import dense_strides
from heedful._cpu.runtime.plans import CpuPath, plans_of
from heedful._frameworks.torch import arrays, formulas, gpu
from heedful._frameworks.torch.admission import admit
from heedful._frameworks.torch.first_use import CheckedPath, in_fresh_thread
from heedful._frameworks.torch.memory import TENSORS

LIBRARY = torch.library.Library("heedful", "DEF")
_WITH_STATS = "with_stats"
_SCHEMA_TYPES: dict[Any, str] = {
    bool: "bool",
    str: "str",
    int: "SymInt",
    float: "float",
    float | None: "float?",
    int | None: "SymInt?",
    tuple[int, ...]: "SymInt[]",
}


def _parameter(signature: Signature, name: str) -> str:
    if name in signature.scalars:
        return f"{_SCHEMA_TYPES[signature.scalars[name]]} {name}"
    if name == _WITH_STATS:
        return f"bool {name}"
    if name.startswith("for_"):
        return f"bool for_{signature.schema_name(name.removeprefix('for_'))}"
    is_required = (signature.operand(name).main and not name.startswith("t_")) or name in signature.saved
    return f"Tensor{'' if is_required else '?'} {signature.schema_name(name)}"


def _schema(signature: Signature, names: Sequence[str], defaults: Mapping[str, Any], results: Sequence[str]) -> str:
    endings = {name: f"={list(value) if isinstance(value, tuple) else value!r}" for name, value in defaults.items()}
    parameters = [_parameter(signature, name) + endings.get(name, "") for name in names]
    return f"({', '.join(parameters)}) -> ({', '.join(results)})"


def _laid_out(like: Tensor, shape: Sequence[int], heads_last: bool) -> Tensor:
    return like.new_empty_strided(shape, dense_strides(shape, heads_last))


def absent_output(first: Tensor) -> Tensor:
    """It is empty, but keeps the batch axes for vmap."""
    return first.new_empty((*first.shape[:-1], 0), dtype=torch.float32)


def _batch_first(size: int, axes: Sequence[Any], arguments: Mapping[str, Any], whole: Sequence[str]) -> list[Any]:
    """Make the mapped axis the first batch axis. The arguments named in `whole` get its whole length."""
    result = []
    for (name, value), axis in zip(arguments.items(), axes, strict=True):
        if isinstance(value, Tensor):
            value = value.unsqueeze(0) if axis is None else value.movedim(axis, 0)
            if name in whole:
                value = value.expand(size, *value.shape[1:])
        result.append(value)
    return result


def as_tuple(results: Any) -> tuple[Any, ...]:
    """An operator that has one result returns it bare."""
    return (results,) if isinstance(results, Tensor) else tuple(results)


def _returning_bare(function: Callable[..., tuple[Tensor, ...]]) -> Callable[..., Any]:
    return lambda *arguments: results[0] if len(results := function(*arguments)) == 1 else results


class Operators:
    """Those of one operation on one backend."""

    def __init__(self, operation: Operation, backend: str) -> None:
        self.operation, self.backend, self.signature = operation, backend, operation.signature
        self.name = operation.name if backend == "cpu" else f"{backend}_{operation.name}"
        signature, fields = operation.signature, operation.signature.call_type._fields
        self._released = 1 + fields.index(operation.last_released_field or fields[-1])
        released, later = fields[: self._released], fields[self._released :]
        flags = [f"for_{name}" for name in signature.optional_gradients]
        self._defaults = {name: signature.call_type._field_defaults[name] for name in later}
        self.forward_names = *released, _WITH_STATS, *later
        self.extended_names = *fields, *signature.saved, *signature.upstream, *flags
        self.backward_names = tuple(name for name in self.extended_names if name.removeprefix("for_") not in later)
        self.tangent_names = *fields, *signature.saved, *signature.input_tangents
        tangents = *signature.input_tangents, *signature.output_tangents
        self.hessian_names = *fields, *signature.saved, *signature.upstream, *tangents, *flags
        self.has_tangents, self.has_hessian = (
            operation.paths[backend].has_tangents,
            operation.paths[backend].has_hessian,
        )

        outputs = [f"Tensor {signature.schema_name(name)}" for name in signature.outputs]
        schema = _schema(signature, self.forward_names, self._defaults, outputs)
        self.forward = self._define("", schema, self._run_forward, self._forward_shapes, self.forward_names)
        if signature.differentiable:
            self.backward = self._define_gradients("_backward", self.backward_names)
        self.extended_backward = self._define_gradients("_extended_backward", self.extended_names) if later else None
        if self.has_hessian:
            self.hessian = self._define_gradients("_hessian", self.hessian_names)
        if self.has_tangents:
            schema = _schema(signature, self.tangent_names, {}, ["Tensor"] * len(signature.output_tangents))
            self.tangents = self._define(
                "_tangents", schema, self._run_tangents, self._tangent_shapes, self.tangent_names
            )

    def _define(self, suffix: str, schema: str, run: Any, shapes: Any, names: Sequence[str]) -> Any:
        name = self.name + suffix
        LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
        for device in "CPU", "CUDA":
            LIBRARY.impl(name, _returning_bare(run), device)
        operator = getattr(torch.ops.heedful, name).default
        torch.library.register_fake(f"heedful::{name}", _returning_bare(shapes), lib=LIBRARY)
        torch.library.register_vmap(f"heedful::{name}", functools.partial(self.mapped, operator, names), lib=LIBRARY)
        return operator

    def _define_gradients(self, suffix: str, names: Sequence[str]) -> Any:
        schema = _schema(self.signature, names, {}, ["Tensor"] * len(self.differentiated(names)))
        run, shapes = functools.partial(self._run_backward, names), functools.partial(self._backward_shapes, names)
        return self._define(suffix, schema, run, shapes, names)

    @functools.cached_property
    def path(self) -> Any:
        """Its `forward` and `backward` launch the kernels, and check nothing."""
        if self.backend == "cpu":
            return CpuPath(plans_of(self.operation), TENSORS)
        return CheckedPath(self.operation)

    def differentiated(self, names: Sequence[str]) -> tuple[str, ...]:
        """The inputs whose gradients the operator with these arguments gives."""
        return tuple([name for name in self.signature.differentiable if name in names])

    def backward_for(self, call: Any) -> tuple[Any, Sequence[str]]:
        """The operator, and its arguments."""
        for name, default in self._defaults.items():
            if getattr(call, name) is not None if default is None else getattr(call, name) != default:
                return self.extended_backward, self.extended_names
        return self.backward, self.backward_names

    def forward_arguments(self, call: Any, with_stats: bool) -> tuple[Any, ...]:
        return *call[: self._released], with_stats, *call[self._released :]

    def by_operator(self, call: Any, with_stats: bool) -> Any:
        outputs = as_tuple(self.forward(*self.forward_arguments(call, with_stats)))
        if self.backend == "triton":
            gpu.raise_if_failed(self.operation, call)
        return self.signature.outputs_type(*outputs)

    def parse(self, names: Sequence[str], arguments: Sequence[Any]) -> tuple[Any, dict[str, Any]]:
        """The call, and the other arguments by name. The dispatcher drops defaults, and turns tuples into lists."""
        named = {name: tuple(x) if isinstance(x, list) else x for name, x in zip(names, arguments, strict=False)}
        fields = {name: named.pop(name) for name in self.signature.call_type._fields if name in named}
        return self.signature.call_type(**fields), named

    def parse_derivative(self, names: Sequence[str], arguments: Sequence[Any]) -> tuple[Any, dict[str, Tensor], Wanted]:
        call, others = self.parse(names, arguments)
        wanted = tuple([name for name in self.signature.optional_gradients if others.pop(f"for_{name}", False)])
        return call, {name: x for name, x in others.items() if x is not None}, wanted

    def _parse_forward(self, arguments: Sequence[Any]) -> tuple[Any, Wanted]:
        call, others = self.parse(self.forward_names, arguments)
        return call, self.signature.for_caller + (self.signature.for_backward if others[_WITH_STATS] else ())

    def _admit(self, call: Any, saved: Mapping[str, Tensor]) -> tuple[Any, dict[str, Tensor]]:
        return admit(f"heedful::{self.name}", self.operation, self.backend, call, saved)

    def _unless_failed(self, call: Any, run: Callable[[], dict[str, Any]]) -> dict[str, Any] | None:
        """A compiled graph cannot turn to another backend, so an operator whose kernels fail uses the reference."""
        if self.backend == "triton" and gpu.failure_of(self.operation, call):
            return None
        try:
            return run()
        except CompileFailure as failure:
            gpu.give_up(self.operation, call, failure)
            return None

    def _forward_by_reference(self, call: Any, wanted: Wanted) -> dict[str, Any]:
        """In the layouts that were promised. It has no `stats`, and the same variant's backward pass reads none."""
        found, names = self.operation.reference(arrays, call), self.signature.output_shapes(call, wanted)
        outputs = dict(zip(names, self._fake_outputs(call, wanted, names), strict=True))
        for name, output in outputs.items():
            output.fill_(torch.nan) if name in self.signature.for_backward else output.copy_(getattr(found, name))
        return outputs

    def _backward_by_reference(self, call: Any, saved: Mapping[str, Tensor], wanted: Wanted) -> dict[str, Any]:
        signature = self.signature
        call, upstream = self._admit(call, formulas.among(signature.upstream, saved))
        inputs = {name: getattr(call, name).detach() for name in (*signature.main, *wanted)}
        found = in_fresh_thread(call[0].device, lambda: formulas.gradients(self.operation, call, inputs, upstream))
        return {
            name: _laid_out(x, x.shape, lies_heads_last(call) and name in signature.main).copy_(x.detach())
            for name, x in found.items()
        }

    def _run_forward(self, *arguments: Any) -> tuple[Tensor, ...]:
        call, wanted = self._parse_forward(arguments)
        call = self._admit(call, {})[0]
        outputs = self._unless_failed(call, lambda: self.path.forward(call, wanted))
        outputs = outputs or self._forward_by_reference(call, wanted)
        return tuple(
            [absent_output(call[0]) if outputs.get(name) is None else outputs[name] for name in self.signature.outputs]
        )

    def _admit_saved(
        self, call: Any, saved: Mapping[str, Tensor], wanted: Wanted, required: Sequence[str]
    ) -> tuple[Any, dict[str, Tensor]]:
        """Even after a checked forward pass: since then, a saved tensor may have been offloaded or given other data."""
        signature = self.signature
        existing = [name for name, output in signature.outputs.items() if output.exists(call)]
        # A program that was traced without gradients has none of these.
        lacking = tuple(
            [name for name in signature.for_backward if name not in saved or saved[name].shape[-1:] == (0,)]
        )
        moved = [own_name(name) for name in saved if name in signature.input_tangents]
        call, saved = self._admit(
            call, {name: x for name, x in saved.items() if own_name(name) in existing + moved and name not in lacking}
        )
        read = [name for name in signature.saved if name in existing and name not in lacking]
        missing = [name for name in (*wanted, *moved) if getattr(call, name) is None]
        if missing := missing + [name for name in (*read, *required) if name not in saved]:
            names = " and ".join(map(signature.schema_name, missing))
            raise TypeError(f"heedful::{self.name}_{'backward' if required else 'tangents'} needs {names}, got None")
        recomputed = self.path.forward(call, lacking) if lacking else {}
        return call, saved | {name: recomputed[name] for name in lacking}

    def gradients_of(self, call: Any, saved: Mapping[str, Tensor], wanted: Wanted) -> dict[str, Tensor]:
        """Of the main inputs, and of those that are wanted. With tangents among the `saved`, their tangents."""
        tangents = self.signature.output_tangents if any([name[:2] == "t_" for name in saved]) else ()  # noqa: C419
        call, saved = self._admit_saved(call, saved, wanted, (self.signature.upstream[0], *tangents))
        found, gradients = self.path.backward(call, saved, wanted), {}
        for name in *self.signature.main, *wanted:
            gradient, source = found.pop(name), getattr(call, name)  # popped, to free each float32 copy at once
            fits = gradient.shape == source.shape and gradient.dtype == source.dtype
            gradients[name] = gradient if fits else gradient.sum_to_size(source.shape).to(source.dtype)
        return gradients

    def _in_order(self, names: Sequence[str], gradients: Mapping[str, Tensor], first: Tensor) -> tuple[Tensor, ...]:
        return tuple([gradients[x] if x in gradients else first.new_empty(0) for x in self.differentiated(names)])

    def _run_backward(self, names: Sequence[str], *arguments: Any) -> tuple[Tensor, ...]:
        call, saved, wanted = self.parse_derivative(names, arguments)
        gradients = self._unless_failed(call, lambda: self.gradients_of(call, saved, wanted))
        return self._in_order(names, gradients or self._backward_by_reference(call, saved, wanted), arguments[0])

    def _run_tangents(self, *arguments: Any) -> tuple[Tensor, ...]:
        found = self.path.tangents(*self._admit_saved(*self.parse_derivative(self.tangent_names, arguments), ()))
        return tuple([found[x] if x in found else absent_output(arguments[0]) for x in self.signature.output_tangents])

    def _fake_outputs(self, call: Any, wanted: Wanted, names: Iterable[str]) -> tuple[Tensor, ...]:
        shapes = self.signature.output_shapes(call, wanted)

        def fake(name: str) -> Tensor:
            if self.signature.outputs[name].main:
                return _laid_out(call[0], shapes[name], lies_heads_last(call))
            return call[0].new_empty(shapes[name], dtype=torch.float32) if name in shapes else absent_output(call[0])

        return tuple(map(fake, names))

    def _forward_shapes(self, *arguments: Any) -> tuple[Tensor, ...]:
        return self._fake_outputs(*self._parse_forward(arguments), self.signature.outputs)

    def _tangent_shapes(self, *arguments: Any) -> tuple[Tensor, ...]:
        call, signature = self.parse(self.tangent_names, arguments)[0], self.signature
        return self._fake_outputs(call, signature.for_caller, map(own_name, signature.output_tangents))

    def _backward_shapes(self, names: Sequence[str], *arguments: Any) -> tuple[Tensor, ...]:
        call, _, wanted = self.parse_derivative(names, arguments)
        sources, main = self.signature.arrays(call), self.signature.main
        gradients = {name: _laid_out(sources[name], sources[name].shape, lies_heads_last(call)) for name in main}
        return self._in_order(
            names, gradients | {name: sources[name].new_empty(sources[name].shape) for name in wanted}, call[0]
        )

    def mapped(self, run: Any, names: Sequence[str], info: Any, axes: Sequence[Any], *arguments: Any) -> Any:
        """The vmap rule of an operator, or of a Function with the same arguments."""
        named, signature = dict(zip(names, arguments, strict=False)), self.signature
        gives_gradients = bool(signature.upstream) and signature.upstream[0] in names
        # Each mapped sample needs its own derivatives, even for an input that all of them share.
        derived = *signature.differentiable, *signature.upstream, *signature.input_tangents
        whole = signature.main if names is self.forward_names else derived
        results = run(*_batch_first(info.batch_size, axes, named, whole))
        if not gives_gradients or len(signature.differentiable) == 1:
            return results, 0
        return results, tuple(
            0 if x in signature.main or named.get(f"for_{x}") else None for x in self.differentiated(names)
        )
