"""flash-linear-attention's functions, with its signatures and its layout, (batch, length, heads, dim).

Each chunked form and its recurrent one run the same kernel.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from heedful._ops.delta.api import delta_outputs

__all__ = [
    "chunk_delta_rule",
    "chunk_gated_delta_rule",
    "chunk_gla",
    "chunk_kda",
    "chunk_linear_attn",
    "chunk_simple_gla",
    "fused_recurrent_delta_rule",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_gla",
    "fused_recurrent_kda",
    "fused_recurrent_linear_attn",
    "fused_recurrent_simple_gla",
]
Results = tuple[Tensor, Any]
# They tune its GPU kernels, or repeat `cu_seqlens`.
_WITHOUT_EFFECT = [
    "chunk_size",
    "cu_seqlens_cpu",
    "chunk_indices",
    "disable_recompute",
    "safe_gate",
    "use_graph",
    "max_num_seqs",
]


def _heads_first(gate: Tensor | None) -> Tensor | None:
    return None if gate is None else gate.transpose(1, 2)


def _run(
    qkv: tuple[Tensor, Tensor, Tensor],
    gates: tuple[Tensor | None, Tensor | None, Tensor | None],
    scale: float | None,
    state: Tensor | None,
    with_state: bool,
    cu_seqlens: Tensor | None,
    *,
    erases: bool,
    normalize_qk: bool = False,
    state_v_first: bool = False,
    **others: Any,
) -> Results:
    """`gates` are beta, the log decay and the channels'."""
    for name, value in others.items():
        if name not in _WITHOUT_EFFECT and value is not None and value is not False:
            raise ValueError(f"heedful.compat.fla does not take {name}; leave it out")
    if state is not None:
        state = state.mT if state_v_first else state
        state = state.float() if state.itemsize < 4 else state
    beta, log_decay, channel_log_decay = map(_heads_first, gates)
    found = delta_outputs(
        *qkv,
        beta=qkv[0].new_ones(()) if beta is None and erases else beta,
        log_decay=log_decay,
        channel_log_decay=channel_log_decay,
        scale=scale,
        normalize_qk=normalize_qk,
        cu_seqlens=cu_seqlens,
        state=state,
        return_state=with_state,
        layout="blhd",
        erases=erases,
        backend=None,
    )
    if not with_state:
        return found, None
    return found[0], found[1].mT.contiguous() if state_v_first else found[1]


def _gated(g: Tensor, A_log: Tensor | None, dt_bias: Tensor | None, lower_bound: float | None = None) -> Tensor:
    """The log decay from its raw input, for `use_gate_in_kernel`."""
    if A_log is None and lower_bound is None:
        raise ValueError("use_gate_in_kernel needs A_log, got None")
    raw = g.float() if dt_bias is None else g.float() + dt_bias.float().reshape(g.shape[2:])
    rates = 1.0 if A_log is None else A_log.float().exp().reshape(-1, *[1] * (g.ndim - 3))
    return -rates * softplus(raw) if lower_bound is None else lower_bound * torch.sigmoid(rates * raw)


def _beta(beta: Tensor | None, is_raw: bool, allow_neg_eigval: bool) -> Tensor | None:
    if allow_neg_eigval and not is_raw:
        raise ValueError("allow_neg_eigval needs use_beta_sigmoid_in_kernel=True")
    return beta.float().sigmoid() * (1 + allow_neg_eigval) if is_raw and beta is not None else beta


def fused_recurrent_gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor | None = None, gk: Tensor | None = None, gv: Tensor | None = None,
    beta: Tensor | None = None, scale: float | None = None, initial_state: Tensor | None = None,
    output_final_state: bool = False, use_qk_l2norm_in_kernel: bool = False, use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None, dt_bias: Tensor | None = None, use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False, state_v_first: bool = False, cu_seqlens: Tensor | None = None, **kwargs: Any,
) -> Results:  # fmt: skip
    g = _gated(g, A_log, dt_bias) if use_gate_in_kernel and g is not None else g
    gates, states = (
        (_beta(beta, use_beta_sigmoid_in_kernel, allow_neg_eigval), g, gk),
        (initial_state, output_final_state),
    )
    options = {"normalize_qk": use_qk_l2norm_in_kernel, "state_v_first": state_v_first, "gv": gv, **kwargs}
    return _run((q, k, v), gates, scale, *states, cu_seqlens, erases=True, **options)


def chunk_gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, scale: float | None = None,
    initial_state: Tensor | None = None, output_final_state: bool = False, use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False, allow_neg_eigval: bool = False, state_v_first: bool = False,
    cu_seqlens: Tensor | None = None, **kwargs: Any,
) -> Results:  # fmt: skip
    return fused_recurrent_gated_delta_rule(
        q, k, v, g, None, None, beta, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel,
        use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel, allow_neg_eigval=allow_neg_eigval,
        state_v_first=state_v_first, cu_seqlens=cu_seqlens, **kwargs,
    )  # fmt: skip


def fused_recurrent_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, beta: Tensor | None = None, scale: float | None = None,
    initial_state: Tensor | None = None, output_final_state: bool = False, use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None, **kwargs: Any,
) -> Results:  # fmt: skip
    states, options = (initial_state, output_final_state), {"normalize_qk": use_qk_l2norm_in_kernel, **kwargs}
    return _run((q, k, v), (beta, None, None), scale, *states, cu_seqlens, erases=True, **options)


chunk_delta_rule = fused_recurrent_delta_rule


def fused_recurrent_kda(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, A_log: Tensor | None = None,
    dt_bias: Tensor | None = None, scale: float | None = None, initial_state: Tensor | None = None,
    output_final_state: bool = False, use_qk_l2norm_in_kernel: bool = False, use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False, allow_neg_eigval: bool = False, lower_bound: float | None = None,
    state_v_first: bool = False, cu_seqlens: Tensor | None = None, **kwargs: Any,
) -> Results:  # fmt: skip
    g = _gated(g, A_log, dt_bias, lower_bound) if use_gate_in_kernel else g
    gates, states = (
        (_beta(beta, use_beta_sigmoid_in_kernel, allow_neg_eigval), None, g),
        (initial_state, output_final_state),
    )
    options = {"normalize_qk": use_qk_l2norm_in_kernel, "state_v_first": state_v_first, **kwargs}
    return _run((q, k, v), gates, scale, *states, cu_seqlens, erases=True, **options)


def chunk_kda(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, scale: float | None = None,
    initial_state: Tensor | None = None, output_final_state: bool = False, use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False, use_beta_sigmoid_in_kernel: bool = False, allow_neg_eigval: bool = False,
    safe_gate: bool = False, lower_bound: float | None = None, *, A_log: Tensor | None = None,
    dt_bias: Tensor | None = None, **kwargs: Any,
) -> Results:  # fmt: skip
    return fused_recurrent_kda(
        q, k, v, g, beta, A_log, dt_bias, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel,
        use_gate_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval, lower_bound, **kwargs,
    )  # fmt: skip


def fused_recurrent_gla(
    q: Tensor, k: Tensor, v: Tensor, gk: Tensor | None = None, gv: Tensor | None = None, scale: float | None = None,
    initial_state: Tensor | None = None, output_final_state: bool = False, reverse: bool = False,
    state_v_first: bool = False, cu_seqlens: Tensor | None = None, **kwargs: Any,
) -> Results:  # fmt: skip
    options = {"state_v_first": state_v_first, "gv": gv, "reverse": reverse, **kwargs}
    return _run(
        (q, k, v), (None, None, gk), scale, initial_state, output_final_state, cu_seqlens, erases=False, **options
    )


def chunk_gla(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, scale: float | None = None, initial_state: Tensor | None = None,
    output_final_state: bool = False, state_v_first: bool = False, cu_seqlens: Tensor | None = None, **kwargs: Any,
) -> Results:  # fmt: skip
    states = initial_state, output_final_state
    return fused_recurrent_gla(q, k, v, g, None, scale, *states, False, state_v_first, cu_seqlens, **kwargs)


def fused_recurrent_simple_gla(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor | None = None, g_gamma: Tensor | None = None, scale: float | None = None,
    initial_state: Tensor | None = None, output_final_state: bool = False, reverse: bool = False,
    state_v_first: bool = False, cu_seqlens: Tensor | None = None, **kwargs: Any,
) -> Results:  # fmt: skip
    if g_gamma is not None:
        g = g_gamma.reshape(1, 1, -1) + (0 if g is None else g)
    options = {"state_v_first": state_v_first, "reverse": reverse, **kwargs}
    return _run(
        (q, k, v), (None, g, None), scale, initial_state, output_final_state, cu_seqlens, erases=False, **options
    )


def chunk_simple_gla(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor | None = None, g_gamma: Tensor | None = None, scale: float | None = None,
    initial_state: Tensor | None = None, output_final_state: bool = False, state_v_first: bool = False,
    cu_seqlens: Tensor | None = None, **kwargs: Any,
) -> Results:  # fmt: skip
    states = initial_state, output_final_state
    return fused_recurrent_simple_gla(q, k, v, g, g_gamma, scale, *states, False, state_v_first, cu_seqlens, **kwargs)


def fused_recurrent_linear_attn(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None = None, initial_state: Any = None,
    output_final_state: bool = False, reverse: bool = False, normalize: bool = False, cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> Results:  # fmt: skip
    """With `normalize`, a state is a pair: the values' sums, and the keys', (samples, 1, heads, dim)."""
    state, key_sums = initial_state if isinstance(initial_state, tuple) else (initial_state, None)
    options = {"erases": False, "reverse": reverse, **kwargs}
    if not normalize:
        return _run((q, k, v), (None, None, None), scale, state, output_final_state, cu_seqlens, **options)
    if state is not None:
        column = torch.zeros_like(state[..., :1]) if key_sums is None else key_sums[:, 0, :, :, None].to(state.dtype)
        state = torch.cat([state, column], -1)
    rows = q.float(), k.float(), torch.cat([v, torch.ones_like(v[..., :1])], -1).float()
    sums, last = _run(rows, (None, None, None), scale, state, output_final_state, cu_seqlens, **options)
    out = (sums[..., :-1] / (sums[..., -1:] + 1e-10)).to(v.dtype)
    return out, (last[..., :-1], last[:, None, :, :, -1]) if output_final_state else None


def chunk_linear_attn(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None = None, initial_state: Any = None,
    output_final_state: bool = False, normalize: bool = True, cu_seqlens: Tensor | None = None,
) -> Results:  # fmt: skip
    return fused_recurrent_linear_attn(q, k, v, scale, initial_state, output_final_state, False, normalize, cu_seqlens)
