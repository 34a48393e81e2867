"""flash-linear-attention's functions, with its signatures and its layout, (batch, length, heads, dim).

Each chunked form and its recurrent one run the same kernel.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, softplus

from heedful.compat._autocast import without_autocast
from heedful.compat.fla._recurrence import Results, run

__all__ = [
    "chunk_delta_rule",
    "chunk_gated_delta_rule",
    "chunk_gdn",
    "chunk_gla",
    "chunk_kda",
    "chunk_linear_attn",
    "chunk_simple_gla",
    "fused_chunk_gla",
    "fused_recurrent_delta_rule",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_gdn",
    "fused_recurrent_gla",
    "fused_recurrent_kda",
    "fused_recurrent_linear_attn",
    "fused_recurrent_simple_gla",
]
_MANY_HEADS = 32


def _known(keywords: dict[str, Any], *names: str) -> dict[str, Any]:
    """Several of fla's functions take any keyword, and read only a few."""
    return {name: value for name, value in keywords.items() if name in (*names, "head_first")}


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
    gates = _beta(beta, use_beta_sigmoid_in_kernel, allow_neg_eigval), g, gk, gv
    kwargs |= {"normalize_qk": use_qk_l2norm_in_kernel, "state_v_first": state_v_first, "dtype": v.dtype}
    return run(q, k, v, gates, scale, initial_state, output_final_state, cu_seqlens, erases=True, **kwargs)


def chunk_gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, scale: float | None = None,
    initial_state: Tensor | None = None, output_final_state: bool = False, use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False, allow_neg_eigval: bool = False, state_v_first: bool = False,
    cu_seqlens: Tensor | None = None, cu_seqlens_cpu: Tensor | None = None, chunk_indices: Tensor | None = None,
    cp_context: Any = None, return_intermediate_states: bool = False, disable_recompute: bool = False,
    use_graph: bool = False, max_num_seqs: int | None = None, **kwargs: Any,
) -> Results:  # fmt: skip
    g = _gated(g, kwargs.get("A_log"), kwargs.get("dt_bias")) if kwargs.get("use_gate_in_kernel") else g
    gates = _beta(beta, use_beta_sigmoid_in_kernel, allow_neg_eigval), g, None, None
    options = _known(kwargs, "transpose_state_layout")
    options |= {"cp_context": cp_context, "return_intermediate_states": return_intermediate_states}
    options |= {"normalize_qk": use_qk_l2norm_in_kernel, "state_v_first": state_v_first, "dtype": q.dtype}
    return run(q, k, v, gates, scale, initial_state, output_final_state, cu_seqlens, erases=True, **options)


chunk_gdn, fused_recurrent_gdn = chunk_gated_delta_rule, fused_recurrent_gated_delta_rule


def fused_recurrent_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, beta: Tensor | None = None, scale: float | None = None,
    initial_state: Tensor | None = None, output_final_state: bool = False, use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None, **kwargs: Any,
) -> Results:  # fmt: skip
    gates, states = (beta, None, None, None), (initial_state, output_final_state)
    kwargs |= {"normalize_qk": use_qk_l2norm_in_kernel, "dtype": q.dtype}
    return run(q, k, v, gates, scale, *states, cu_seqlens, erases=True, **kwargs)


def chunk_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, beta: Tensor | None = None, scale: float | None = None,
    initial_state: Tensor | None = None, output_final_state: bool = False, use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None, cu_seqlens_cpu: Tensor | None = None, **kwargs: Any,
) -> Results:  # fmt: skip
    others = initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens
    return fused_recurrent_delta_rule(q, k, v, beta, scale, *others, **_known(kwargs))


def fused_recurrent_kda(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, A_log: Tensor | None = None,
    dt_bias: Tensor | None = None, scale: float | None = None, initial_state: Tensor | None = None,
    output_final_state: bool = False, use_qk_l2norm_in_kernel: bool = False, use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False, allow_neg_eigval: bool = False, lower_bound: float | None = None,
    state_v_first: bool = False, cu_seqlens: Tensor | None = None, **kwargs: Any,
) -> Results:  # fmt: skip
    g = _gated(g, A_log, dt_bias, lower_bound) if use_gate_in_kernel else g
    gates = _beta(beta, use_beta_sigmoid_in_kernel, allow_neg_eigval), None, g, None
    options = _known(kwargs, "transpose_state_layout")
    options |= {"normalize_qk": use_qk_l2norm_in_kernel, "state_v_first": state_v_first, "dtype": v.dtype}
    return run(q, k, v, gates, scale, initial_state, output_final_state, cu_seqlens, erases=True, **options)


def chunk_kda(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, scale: float | None = None,
    initial_state: Tensor | None = None, output_final_state: bool = False, use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False, use_beta_sigmoid_in_kernel: bool = False, allow_neg_eigval: bool = False,
    safe_gate: bool = False, lower_bound: float | None = None, disable_recompute: bool = False,
    return_intermediate_states: bool = False, state_v_first: bool = False, cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None, cp_context: Any = None, use_graph: bool = False,
    max_num_seqs: int | None = None, **kwargs: Any,
) -> Results:  # fmt: skip
    g = _gated(g, kwargs.get("A_log"), kwargs.get("dt_bias"), lower_bound) if use_gate_in_kernel else g
    gates = _beta(beta, use_beta_sigmoid_in_kernel, allow_neg_eigval), None, g, None
    options = _known(kwargs, "transpose_state_layout")
    options |= {"cp_context": cp_context, "return_intermediate_states": return_intermediate_states}
    options |= {"normalize_qk": use_qk_l2norm_in_kernel, "state_v_first": state_v_first, "dtype": q.dtype}
    return run(q, k, v, gates, scale, initial_state, output_final_state, cu_seqlens, erases=True, **options)


def fused_recurrent_gla(
    q: Tensor, k: Tensor, v: Tensor, gk: Tensor | None = None, gv: Tensor | None = None, scale: float | None = None,
    initial_state: Tensor | None = None, output_final_state: bool = False, reverse: bool = False,
    state_v_first: bool = False, cu_seqlens: Tensor | None = None, out: Tensor | None = None, **kwargs: Any,
) -> Results:  # fmt: skip
    gates, states = (None, None, gk, gv), (initial_state, output_final_state)
    kwargs |= {"state_v_first": state_v_first, "reverse": reverse, "out": out, "dtype": q.dtype}
    return run(q, k, v, gates, scale, *states, cu_seqlens, erases=False, **kwargs)


def chunk_gla(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, scale: float | None = None, initial_state: Tensor | None = None,
    output_final_state: bool = False, state_v_first: bool = False, cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None, return_intermediate_states: bool = False, **kwargs: Any,
) -> Results:  # fmt: skip
    gates, states = (None, None, g, None), (initial_state, output_final_state)
    kwargs |= {"state_v_first": state_v_first, "return_intermediate_states": return_intermediate_states}
    return run(q, k, v, gates, scale, *states, cu_seqlens, erases=False, dtype=v.dtype, **kwargs)


def fused_chunk_gla(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, scale: float | None = -1, initial_state: Tensor | None = None,
    output_final_state: bool = False, head_first: bool | None = None,
) -> Results:  # fmt: skip
    """fla has withdrawn it, and its releases differ in the default layout. So the longer axis counts as the length."""
    if head_first is None:
        head_first = q.shape[2] >= q.shape[1]
        if head_first and (q.shape[2] <= _MANY_HEADS or q.shape[1] == q.shape[2]):
            raise ValueError(f"either axis of {tuple(q.shape)} may be the heads; pass head_first=True or False")
    rows = [x.transpose(1, 2) if head_first else x for x in (q, k, v, g)]
    out, state = chunk_gla(
        rows[0], rows[1], rows[2], rows[3], None if scale == -1 else scale, initial_state, output_final_state
    )
    return out.transpose(1, 2) if head_first else out, state


def fused_recurrent_simple_gla(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor | None = None, g_gamma: Tensor | None = None, scale: float | None = None,
    initial_state: Tensor | None = None, output_final_state: bool = False, reverse: bool = False,
    state_v_first: bool = False, cu_seqlens: Tensor | None = None, out: Tensor | None = None, **kwargs: Any,
) -> Results:  # fmt: skip
    if g_gamma is not None:
        g = g_gamma.reshape(1, 1, -1) + (0 if g is None else g)
    gates, states = (None, g, None, None), (initial_state, output_final_state)
    kwargs |= {"state_v_first": state_v_first, "reverse": reverse, "out": out, "dtype": q.dtype}
    return run(q, k, v, gates, scale, *states, cu_seqlens, erases=False, **kwargs)


def chunk_simple_gla(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor | None = None, g_gamma: Tensor | None = None, scale: float | None = None,
    initial_state: Tensor | None = None, output_final_state: bool = False, state_v_first: bool = False,
    cu_seqlens: Tensor | None = None, cu_seqlens_cpu: Tensor | None = None, **kwargs: Any,
) -> Results:  # fmt: skip
    others = initial_state, output_final_state, False, state_v_first, cu_seqlens
    return fused_recurrent_simple_gla(q, k, v, g, g_gamma, scale, *others, **_known(kwargs))


@without_autocast
def fused_recurrent_linear_attn(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None = None, initial_state: Any = None,
    output_final_state: bool = False, reverse: bool = False, normalize: bool = False, cu_seqlens: Tensor | None = None,
    out: Tensor | None = None, **kwargs: Any,
) -> Results:  # fmt: skip
    """With `normalize`, a state is a pair: the values' sums, and the keys', (samples, 1, heads, dim).

    The second is returned even without `output_final_state`.
    """
    state, key_sums = initial_state if isinstance(initial_state, tuple) else (initial_state, None)
    if not normalize:
        others = output_final_state, reverse, False, cu_seqlens, out
        return fused_recurrent_simple_gla(q, k, v, None, None, scale, state, *others, **kwargs)
    if out is not None:
        raise ValueError("as in fla, out needs normalize=False")
    if key_sums is not None:
        column = key_sums[:, 0, :, :, None].float()
        state = torch.cat([column.new_zeros(*column.shape[:-1], v.shape[-1]) if state is None else state, column], -1)
    elif state is not None:
        state = pad(state, (0, 1))
    rows = q.float(), k.float(), pad(v.float(), (0, 1), value=1.0)
    sums, last = fused_recurrent_simple_gla(*rows, None, None, scale, state, True, reverse, False, cu_seqlens, **kwargs)
    found = (sums[..., :-1] / (sums[..., -1:] + 1e-10)).to(q.dtype)
    return found, (last[..., :-1] if output_final_state else None, last[:, None, :, :, -1])


def chunk_linear_attn(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None = None, initial_state: Any = None,
    output_final_state: bool = False, normalize: bool = True, cu_seqlens: Tensor | None = None,
) -> Results:  # fmt: skip
    return fused_recurrent_linear_attn(q, k, v, scale, initial_state, output_final_state, False, normalize, cu_seqlens)
