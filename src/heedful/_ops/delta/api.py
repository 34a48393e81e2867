"""The delta rule."""

from collections.abc import Mapping
from typing import Any

from heedful._core.arrays import Array
from heedful._frameworks import Framework, framework_of
from heedful._ops.delta.operation import DELTA
from heedful._ops.delta.options import STATE_KEY, delta_call, users_state
from heedful._ops.delta.spec import DeltaCall
from heedful._ops.dispatch import compute


def run_delta(framework: Framework, call: DeltaCall, backend: Any) -> tuple[Array, Array]:
    """The output, and the state in the user's form, or None."""
    outputs = compute(framework, DELTA, call, (), backend)
    return outputs.out, users_state(call, outputs.new_state) if call.with_state else None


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
        backend: "cpu", "xla" or "reference" to force one.
    """
    framework, gates = framework_of(q), (beta, log_decay, channel_log_decay)
    call = delta_call(
        framework, q, k, v, *gates, scale, normalize_qk, key_mask, cu_seqlens, state, return_state, layout
    )
    out, new_state = run_delta(framework, call, backend)
    return (out, {STATE_KEY: new_state}) if call.with_state else out
