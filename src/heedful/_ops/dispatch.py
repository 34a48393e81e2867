"""Choosing a backend: each gives its reason for refusing a call, and the first without one serves it."""

from dataclasses import dataclass
from typing import Any

from heedful._core.fallback import CompileFailure, warn_once
from heedful._core.operation import Operation, Wanted
from heedful._core.signature import lies_heads_last
from heedful._frameworks import Framework

BACKENDS = {  # in order of preference
    "cpu": "heedful's fused CPU kernels",
    "triton": "heedful's fused GPU kernels",
    "native": "the framework's own fused kernel",
    "xla": "blockwise attention in JAX",
    "reference": "the dense formula, whose memory grows with Lq x Lk",
}


def _refusal(backend: str, framework: Framework, operation: Operation, call: Any, wanted: Wanted) -> str | None:
    if backend == "reference":
        return None
    if backend == "native":
        native = operation.native(framework)
        if native is None:
            return f"this framework has no fused {operation.name}"
        return native.refusal(call, wanted)
    if backend not in operation.paths:
        return f"it has no {operation.name}"
    if untaken := operation.paths[backend].takes.untaken(call):
        return f"it does not take {' or '.join(untaken)}"
    if backend != "cpu":
        return framework.own_backend_refusal(backend, operation, call)
    if framework.device_type(call[0]) != "cpu":
        return f"the inputs are on {framework.device_type(call[0])}, not the CPU"
    return "the CPU kernels do not compute in float64" if framework.dtype_name(call[0]) == "float64" else None


def _native_is_faster(framework: Framework, operation: Operation, call: Any, wanted: Wanted) -> bool:
    native = operation.native(framework)
    return native is not None and native.is_faster(call) and native.refusal(call, wanted) is None


def choose(framework: Framework, operation: Operation, call: Any, wanted: Wanted, forced: Any) -> str:
    if forced is None:
        for backend in BACKENDS:
            if _refusal(backend, framework, operation, call, wanted) is None:
                yields = backend in ("cpu", "triton") and _native_is_faster(framework, operation, call, wanted)
                return "native" if yields else backend
    if not isinstance(forced, str) or forced not in BACKENDS:
        raise ValueError(f"backend must be None or one of {', '.join(map(repr, BACKENDS))}, got {forced!r}")
    reason = _refusal(forced, framework, operation, call, wanted)
    if reason is not None:
        raise ValueError(f"backend={forced!r} cannot serve this call: {reason}; pass backend=None to have one picked")
    return forced


def always_runs_on_cpu(framework: Framework, operation: Operation, call: Any, forced: Any) -> bool:
    """The CPU kernels serve this call, and would with other strides and another number of keys."""
    native = operation.native(framework)
    has_rival = forced is None and native is not None and native.may_be_faster(call)
    return not has_rival and choose(framework, operation, call, (), forced) == "cpu"


def _by_reference(framework: Framework, operation: Operation, call: Any, wanted: Wanted, forced: bool) -> Any:
    if framework.is_compiling():
        return operation.reference(framework, call)
    if not operation.quadratic_reference:  # it loops over chunks of the tokens
        call = call._replace(**{call._fields[0]: framework.with_fixed_lengths(call[0], [-2])[0]})
    reason = "it was asked for"
    if not forced:
        ours = "cpu" if framework.device_type(call[0]) == "cpu" else "triton"
        reason = ", and ".join(str(_refusal(name, framework, operation, call, wanted)) for name in (ours, "native"))
        if operation.quadratic_reference:
            warn_once("the reference", reason)
    with framework.labelled(f"{operation.name}_reference", lambda: _facts(framework, operation, call, reason)):
        return operation.reference(framework, call)


def _facts(framework: Framework, operation: Operation, call: Any, reason: str) -> tuple[Any, ...]:
    """What the profiler reads from a label: the first main operand's shape, and the last one's rows."""
    last = getattr(call, operation.signature.main[-1])
    return call[0].shape, last.shape[-2], framework.dtype_name(call[0]), reason


def compute(framework: Framework, operation: Operation, call: Any, wanted: Wanted, forced: Any) -> Any:
    """The operation's outputs, with the first in the caller's layout. Those not `wanted` may hold anything."""
    backend = choose(framework, operation, call, wanted, forced)
    if backend == "native":
        native = operation.native(framework)
        assert native is not None
        may_warn = forced is None and not framework.is_compiling()
        outputs = operation.signature.outputs_type(*native.run(call, wanted, may_warn))
    elif backend == "reference":
        outputs = _by_reference(framework, operation, operation.with_draws(framework, call), wanted, forced is not None)
    else:
        try:
            outputs = framework.run_kernels(backend, operation, operation.with_draws(framework, call), wanted)
        except CompileFailure:  # from now on, the backend refuses such calls
            return compute(framework, operation, call, wanted, forced)
    if lies_heads_last(call):
        return operation.signature.outputs_type(framework.contiguous(outputs[0].swapaxes(-2, -3)), *outputs[1:])
    return outputs


@dataclass(frozen=True)
class Explanation:
    """Which backend serves a call. `reasons` tells why it won, and why each of the others lost."""

    backend: str
    reasons: dict[str, str]
    precision: str | None = None  # "int8", if the products run in it
    why_not_int8: str | None = None  # if that was asked for

    def __str__(self) -> str:
        lines = [f"backend {self.backend!r} ({BACKENDS[self.backend]}): {self.reasons[self.backend]}"]
        lines += ["  both products run in int8"] if self.precision else []
        lines += [f"  at full precision, not in int8: {self.why_not_int8}"] if self.why_not_int8 else []
        lines += [f"  not {name!r}: {reason}" for name, reason in self.reasons.items() if name != self.backend]
        return "\n".join(lines)


def explain_call(framework: Framework, operation: Operation, call: Any, wanted: Wanted, forced: Any) -> Explanation:
    winner = choose(framework, operation, call, wanted, forced)
    passed_over = f"it could serve, but {winner!r} {'is preferred' if forced is None else 'was asked for'}"
    reasons = {name: _refusal(name, framework, operation, call, wanted) or passed_over for name in BACKENDS}
    inputs = f"{framework.dtype_name(call[0])} on {framework.device_type(call[0])}"
    reasons[winner] = (
        f"the first choice that serves these options in {inputs}" if forced is None else "it was asked for"
    )
    if forced is None and winner == "native":
        for name in "cpu", "triton":
            if reasons[name] == passed_over:
                reasons[name] = "it could serve, but the framework's kernel is made for plain calls like this one here"
    elif forced is None and winner == "triton" and reasons["native"] == passed_over:
        reasons["native"] = "it would need a dense mask or copies of the inputs, or has no fused kernel for these heads"
    return Explanation(winner, reasons)
