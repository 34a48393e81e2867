"""The one recurrence behind flash-linear-attention's functions, on (batch, length, heads, dim)."""

from typing import Any

import torch
from torch import Tensor

from heedful._ops.delta.api import delta_outputs
from heedful.compat._autocast import without_autocast

Results = tuple[Tensor, Any]
Gates = tuple[Any, Any, Any, Any]  # beta, and the log decays of each token, each key channel and each value channel
# They tune its GPU kernels, or repeat `cu_seqlens`.
_WITHOUT_EFFECT = "chunk_size", "cu_seqlens_cpu", "chunk_indices", "disable_recompute", "use_graph", "max_num_seqs"


def _heads_first(gate: Tensor | None) -> Tensor | None:
    return None if gate is None else gate.transpose(1, 2)


def _recur(q: Tensor, k: Tensor, v: Tensor, gates: Gates, state: Any, **options: Any) -> Results:
    beta, g, gk, gv = gates
    if gv is not None or (beta is not None and beta.ndim == 4):
        return _recur_by_value_channel(q, k, v, gates, state, **options)
    if beta is None and options["erases"]:
        beta = q.new_ones((1, 1, 1))
    named = {"beta": _heads_first(beta), "log_decay": _heads_first(g), "channel_log_decay": _heads_first(gk)}
    found = delta_outputs(q, k, v, **named, state=state, layout="blhd", backend=None, **options)
    return found if options["return_state"] else (found, None)


def _recur_by_value_channel(q: Tensor, k: Tensor, v: Tensor, gates: Gates, state: Any, **options: Any) -> Results:
    """A state's columns never mix, so each channel of v can be a head, with a beta and a decay of its own."""
    beta, g, gk, gv = gates
    beta, g = (x[..., None] if x is not None and x.ndim == 3 else x for x in (beta, g))
    g = gv if g is None else g if gv is None else g.float() + gv.float()
    if any(x is not None and x.shape[-1] not in (1, v.shape[-1]) for x in (beta, g)):
        raise ValueError(
            f"beta and gv must have one value for each of v's {v.shape[-1]} channels, or beta for each head"
        )
    beta, g = (None if x is None else x.expand(v.shape).flatten(2) for x in (beta, g))
    gk = None if gk is None else gk.repeat_interleave(v.shape[-1], 2)
    state = None if state is None else state.mT.flatten(1, 2)[..., None]
    out, state = _recur(q, k, v.flatten(2)[..., None], (beta, g, gk, None), state, **options)
    return out.reshape(v.shape), None if state is None else state[..., 0].unflatten(1, v.shape[2:]).mT.contiguous()


@without_autocast
def run(
    q: Tensor, k: Tensor, v: Tensor, gates: Gates, scale: float | None, state: Tensor | None, with_state: bool,
    cu_seqlens: Tensor | None, *, erases: bool, dtype: torch.dtype, normalize_qk: bool = False,
    state_v_first: bool = False, transpose_state_layout: bool = False, out: Tensor | None = None, **others: Any,
) -> Results:  # fmt: skip
    """`dtype` is the output's, since q, k and v may differ in theirs."""
    for name, value in others.items():
        if name not in _WITHOUT_EFFECT and value is not None and value is not False:
            raise ValueError(f"heedful.compat.fla does not take {name}; leave it out")
    if out is not None and out.shape != v.shape:
        raise ValueError(f"out must have v's shape, {tuple(v.shape)}, got {tuple(out.shape)}")
    is_transposed = state_v_first or transpose_state_layout  # the second is the older name
    if state is not None:
        state = state.mT if is_transposed else state
        state = state.float() if state.itemsize < 4 else state
    if not q.dtype == k.dtype == v.dtype:
        widest = torch.promote_types(torch.promote_types(q.dtype, k.dtype), v.dtype)
        q, k, v = q.to(widest), k.to(widest), v.to(widest)
    options = {"scale": scale, "normalize_qk": bool(normalize_qk), "cu_seqlens": cu_seqlens, "erases": erases}
    found, state = _recur(q, k, v, gates, state, return_state=bool(with_state), **options)
    found = found.to(dtype) if out is None else out.copy_(found)
    return found, state.mT.contiguous() if with_state and is_transposed else state
