"""causal-conv1d's functions, in PyTorch's own operations. Inputs are (batch, features, length)."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

__all__ = ["causal_conv1d_fn", "causal_conv1d_update"]


def convolved(inputs: Tensor, weight: Tensor, bias: Tensor | None, activation: Any, sequences: Any = None) -> Tensor:
    """Of inputs that start with the width - 1 before the first output. `sequences` numbers them, (batch, length)."""
    if activation not in (None, "silu", "swish"):
        raise ValueError(f"activation must be None, 'silu' or 'swish', got {activation!r}")
    wide, width = inputs.to(torch.promote_types(inputs.dtype, torch.float32)), weight.shape[-1]
    length, out = inputs.shape[-1] - width + 1, wide.new_zeros(()) if bias is None else bias[:, None]
    for tap in range(width):
        earlier = wide[..., tap : tap + length]
        if sequences is not None:
            earlier = earlier.where((sequences[:, tap : tap + length] == sequences[:, width - 1 :])[:, None], 0)
        out = out + earlier * weight[:, tap, None]
    return (out if activation is None else silu(out)).to(inputs.dtype)


def causal_conv1d_fn(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None, return_final_states: bool = False, final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Any:  # fmt: skip
    if seq_idx is not None and (initial_states is not None or return_final_states):
        raise ValueError("as in causal-conv1d, seq_idx excludes initial_states and return_final_states")
    earlier = weight.shape[-1] - 1
    if initial_states is not None and initial_states.shape != (expected := (*x.shape[:2], earlier)):
        raise ValueError(f"initial_states must have shape {expected}, got {tuple(initial_states.shape)}")
    inputs = pad(x, (earlier, 0)) if initial_states is None else torch.cat([initial_states.to(x.dtype), x], -1)
    out = convolved(inputs, weight, bias, activation, None if seq_idx is None else pad(seq_idx, (earlier, 0)))
    if not return_final_states:
        return out
    last = inputs[..., x.shape[-1] :]
    return out, last.clone() if final_states_out is None else final_states_out.copy_(last)


def causal_conv1d_update(
    x: Tensor, conv_state: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None,
    cache_seqlens: Tensor | None = None, conv_state_indices: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """It updates `conv_state`, which with `cache_seqlens` is a ring. A negative index leaves its sample out."""
    new, size, earlier = x if x.ndim == 3 else x[..., None], conv_state.shape[-1], weight.shape[-1] - 1
    if size < earlier:
        raise ValueError(f"conv_state must hold at least {earlier} tokens, got {size}")
    samples = torch.arange(len(x), device=x.device) if conv_state_indices is None else conv_state_indices.long()
    steps, state = torch.arange(size, device=x.device), conv_state[samples.clamp(min=0)]
    if cache_seqlens is not None:
        state = state.take_along_dim(((cache_seqlens[:, None] + steps) % size)[:, None], -1)
    inputs = torch.cat([state.to(x.dtype), new], -1)
    state = inputs[..., new.shape[-1] :].to(conv_state.dtype)
    if cache_seqlens is not None:
        state = state.take_along_dim(((steps - cache_seqlens[:, None] - new.shape[-1]) % size)[:, None], -1)
    out = convolved(inputs[..., size - earlier :], weight, bias, activation)
    if conv_state_indices is None:
        conv_state.copy_(state)
    else:
        conv_state[samples[samples >= 0]], out = state[samples >= 0], out.where((samples >= 0)[:, None, None], 0)
    return out if x.ndim == 3 else out[..., 0]
