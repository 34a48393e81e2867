"""Choosing a backend: each gives its reason for refusing a call, and the first without one serves it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from heedful._frameworks import Framework
from heedful._kernels.operations import EXACT, Operation
from heedful._spec.arrays import Array
from heedful._spec.call import AttentionCall
from heedful._spec.checks import check_flag
from heedful._spec.fallback import CompileFailure, warn_once
from heedful._spec.options import seeds_for

BACKENDS = {  # in order of preference
    "cpu": "heedful's fused CPU kernels",
    "triton": "heedful's fused GPU kernels",
    "native": "the framework's own fused kernel",
    "xla": "blockwise attention in JAX",
    "reference": "the dense formula, whose memory grows with Lq x Lk",
}


def _refusal(backend: str, framework: Framework, call: Any, with_lse: bool) -> str | None:
    if backend == "cpu":
        if framework.device_type(call.q) != "cpu":
            return f"the inputs are on {framework.device_type(call.q)}, not the CPU"
        return "the CPU kernels do not compute in float64" if framework.dtype_name(call.q) == "float64" else None
    if backend == "native":
        exact = isinstance(call, AttentionCall)
        return framework.native_refusal(call, with_lse) if exact else "frameworks fuse exact attention only"
    return None if backend == "reference" else framework.own_backend_refusal(backend, call)


def _yields_to_native(backend: str, framework: Framework, call: Any, with_lse: bool) -> bool:
    is_ours = backend in ("cpu", "triton") and isinstance(call, AttentionCall)
    return is_ours and framework.native_is_faster(call) and framework.native_refusal(call, with_lse) is None


def choose(framework: Framework, call: Any, with_lse: bool, forced: Any) -> str:
    if forced is None:
        for backend in BACKENDS:
            if _refusal(backend, framework, call, with_lse) is None:
                return "native" if _yields_to_native(backend, framework, call, with_lse) else backend
    if not isinstance(forced, str) or forced not in BACKENDS:
        raise ValueError(f"backend must be None or one of {', '.join(map(repr, BACKENDS))}, got {forced!r}")
    reason = _refusal(forced, framework, call, with_lse)
    if reason is not None:
        raise ValueError(f"backend={forced!r} cannot serve this call: {reason}; pass backend=None to have one picked")
    return forced


def with_seeds(framework: Framework, call: AttentionCall) -> AttentionCall:
    """Draw a seed if dropout needs one and the caller gave none."""
    if call.dropout and call.seeds is None:
        return call._replace(seeds=seeds_for(framework, framework.random_seed(call.q), call))
    return call


def _by_reference(
    framework: Framework, operation: Operation, call: Any, with_lse: bool, forced: bool
) -> Sequence[Array]:
    if framework.is_compiling():
        return operation.reference(framework, call)
    reason = "it was asked for"
    if not forced:
        ours = "cpu" if framework.device_type(call.q) == "cpu" else "triton"
        reason = ", and ".join(str(_refusal(name, framework, call, with_lse)) for name in (ours, "native"))
        if operation.quadratic_reference:
            warn_once("the reference", reason)
    facts = call.q.shape, call.k.shape[-2], framework.dtype_name(call.q), reason
    with framework.labelled(f"{operation.name}_reference", lambda: facts):
        return operation.reference(framework, call)


def compute(framework: Framework, operation: Operation, call: Any, with_lse: bool, forced: Any) -> Sequence[Array]:
    """The operation's outputs, with the first in the caller's layout."""
    backend = choose(framework, call, with_lse, forced)
    if backend == "native":
        outputs: Sequence[Array] = [framework.attend_natively(call, forced is None and not framework.is_compiling())]
    else:
        seeded = with_seeds(framework, call) if isinstance(call, AttentionCall) else call
        if backend == "reference":
            outputs = _by_reference(framework, operation, seeded, with_lse, forced is not None)
        else:
            try:
                outputs = framework.run_kernels(backend, operation, seeded, with_lse)
            except CompileFailure:  # from now on, the backend refuses such calls
                return compute(framework, operation, call, with_lse, forced)
    return [framework.contiguous(outputs[0].swapaxes(-2, -3)), *outputs[1:]] if call.heads_last else outputs


def run(framework: Framework, call: AttentionCall, return_lse: Any, forced: Any) -> Array | tuple[Array, Array]:
    """Exact attention, with the results that its caller asked for."""
    with_lse = check_flag("return_lse", return_lse)
    outputs = compute(framework, EXACT, call, with_lse, forced)
    return (outputs[0], outputs[1][..., 0]) if with_lse else outputs[0]


@dataclass(frozen=True)
class Explanation:
    """Which backend serves a call. `reasons` tells why it won, and why each of the others lost."""

    backend: str
    reasons: dict[str, str]

    def __str__(self) -> str:
        lines = [f"backend {self.backend!r} ({BACKENDS[self.backend]}): {self.reasons[self.backend]}"]
        lines += [f"  not {name!r}: {reason}" for name, reason in self.reasons.items() if name != self.backend]
        return "\n".join(lines)


def explain_call(framework: Framework, call: AttentionCall, return_lse: Any, forced: Any) -> Explanation:
    with_lse = check_flag("return_lse", return_lse)
    winner = choose(framework, call, with_lse, forced)
    passed_over = f"it could serve, but {winner!r} {'is preferred' if forced is None else 'was asked for'}"
    reasons = {name: _refusal(name, framework, call, with_lse) or passed_over for name in BACKENDS}
    inputs = f"{framework.dtype_name(call.q)} on {framework.device_type(call.q)}"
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
