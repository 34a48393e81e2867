"""The delta rule."""

from collections.abc import Mapping
from typing import Any

from heedful._core.arrays import Array
from heedful._frameworks import Framework, framework_of
from heedful._frameworks.entry import bound
from heedful._ops.delta.operation import DELTA
from heedful._ops.delta.options import STATE_KEY, delta_call, state_array, users_state
from heedful._ops.delta.spec import DeltaCall
from heedful._ops.dispatch import always_runs_on_cpu, compute


def run_delta(framework: Framework, call: DeltaCall, backend: Any) -> tuple[Array, Array]:
    """The output, and the state in the user's form, or None."""
    outputs = compute(framework, DELTA, call, (), backend)
    return outputs.out, users_state(call, outputs.new_state) if call.with_state else None


def _call_to_bind(framework: Framework, *arrays: Array, backend: Any, **options: Any) -> DeltaCall | None:
    call = delta_call(framework, *arrays, **options)
    return call if call.bounds is None and always_runs_on_cpu(framework, DELTA, call, backend) else None


def decays_are_checked(arrays: Any, tensors: dict[str, Array]) -> bool | None:
    decays = [tensors[name] for name in ("log_decay", "channel_log_decay") if name in tensors]
    return all(x.is_floating_point() and x.numel() and x.max().item() <= 0 for x in decays) or None


_KEYWORDS = (
    "beta log_decay channel_log_decay scale normalize_qk key_mask cu_seqlens state return_state layout erases backend"
)


@bound(DELTA, _call_to_bind, _KEYWORDS, decays_are_checked)
def delta_outputs(q: Array, k: Array, v: Array, *, backend: Any, **options: Any) -> Any:
    """Its states are bare arrays."""
    call = delta_call(framework_of(q), q, k, v, **options)
    out, state = run_delta(framework_of(q), call, backend)
    return (out, state) if call.with_state else out


def delta_attention(
    q: Array,
    k: Array,
    v: Array,
    beta: Array,
    *,
    log_decay: Array | None = None,
    channel_log_decay: Array | None = None,
    scale: float | None = None,
    normalize_qk: bool = False,
    key_mask: Array | None = None,
    cu_seqlens: Array | None = None,
    state: Mapping[str, Array] | None = None,
    return_state: bool = False,
    layout: str = "bhld",
    backend: str | None = None,
) -> Any:
    """Causal linear attention in which each token corrects what the state, (D, Dv), gives for its key::

        S      = diag(exp(log_decay[t] + channel_log_decay[t])) S
        S     += beta[t] k[t] (v[t] - S^T k[t])^T
        out[t] = scale S^T q[t]

    Args:
        q, k: (*batch, Hk, L, D). Head h of v uses their head h // (H / Hk).
        v: (*batch, H, L, Dv).
        beta: broadcasts to (*batch, H, L), heads-first whatever the layout. With keys of length one, up to 2 is stable.
        log_decay: values <= 0, shaped like `beta`; -inf forgets all that came before.
        channel_log_decay: the same for each channel, (*batch, H, L, D). All three are differentiable.
        scale: the default is D ** -0.5.
        normalize_qk: multiply each row of q and k by rsqrt(its sum of squares + 1e-6).
        key_mask: bool or 0/1, (*batch, L). A padded token leaves the state alone.
        cu_seqlens: the boundaries of sequences that are packed into one row. Each has a state of its own.
        state: what `return_state` gave for the tokens before these. It is never changed.
        return_state: also return {"delta_values": (*batch or sequences, H, D, Dv)}, in float32.
        layout: "bhld" or "blhd", as in `attention`.
        backend: "cpu", "xla", "native" or "reference" to force one.
    """
    gates = {"beta": beta, "log_decay": log_decay, "channel_log_decay": channel_log_decay}
    tokens = {"scale": scale, "normalize_qk": normalize_qk, "key_mask": key_mask, "cu_seqlens": cu_seqlens}
    states = {"state": state_array(state), "return_state": return_state}
    found = delta_outputs(q, k, v, **gates, **tokens, **states, layout=layout, backend=backend)
    return (found[0], {STATE_KEY: found[1]}) if return_state else found
