"""Stands for `flash_attn.flash_attn_interface`, with the separate passes that ring attention and diffusers call."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from heedful._ops.attention import attention, varlen_attention
from heedful.compat import flash_attn as _public
from heedful.compat._autocast import without_autocast
from heedful.compat._gradients import gradients_of_part
from heedful.compat.flash_attn import *  # noqa: F403
from heedful.compat.flash_attn._functions import flash_attn_varlen_func, translated, with_flash_lse

__all__ = [
    "_flash_attn_backward",
    "_flash_attn_forward",
    "_flash_attn_varlen_backward",
    "_flash_attn_varlen_forward",
    "_wrapped_flash_attn_backward",
    "_wrapped_flash_attn_forward",
    "_wrapped_flash_attn_varlen_backward",
    "_wrapped_flash_attn_varlen_forward",
    *_public.__all__,
]
Attend = Callable[..., tuple[Tensor, Tensor]]
Forward = tuple[Tensor, Tensor, None, Tensor]  # the output, lse, no weights, and the dropout's seed


def _attend(bounds: tuple[Tensor, Tensor] | None, dropout_p: float, *scores: Any) -> Attend:
    options: dict[str, Any] = translated(*scores) | {"dropout": dropout_p, "return_lse": True}
    if bounds is None:
        return functools.partial(attention, layout="blhd", **options)
    return functools.partial(varlen_attention, cu_seqlens_q=bounds[0], cu_seqlens_k=bounds[1], **options)


def _forward(attend: Attend, qkv: tuple[Tensor, ...], dropout_p: float) -> Forward:
    device = qkv[0].device
    rng_state = torch.randint(2**62, (2,), device=device) if dropout_p else qkv[0].new_zeros(2, dtype=torch.int64)
    return *with_flash_lse(attend(*qkv, seed=rng_state[0] if dropout_p else None)), None, rng_state


def _backward(
    attend: Attend, tensors: tuple[Tensor, ...], targets: tuple[Any, ...], dropout_p: float, rng_state: Any
) -> Tensor:
    d_out, q, k, v, out, lse = tensors
    if dropout_p and rng_state is None:
        raise ValueError("with dropout, rng_state must be the one that the forward pass returned, got None")
    seeded = functools.partial(attend, seed=rng_state[0] if dropout_p else None)
    gradients = gradients_of_part(seeded, (q, k, v), out, lse, d_out)
    with torch.no_grad():
        for target, gradient in zip(targets, gradients, strict=True):
            if target is not None:
                target.copy_(gradient)
        return (d_out.float() * out.float()).sum(-1).mT


@without_autocast
def _flash_attn_forward(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float, softmax_scale: float | None, causal: bool, window_size_left: int,
    window_size_right: int, softcap: float, alibi_slopes: Tensor | None, return_softmax: bool,
) -> Forward:  # fmt: skip
    scores = softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes
    return _forward(_attend(None, dropout_p, *scores), (q, k, v), dropout_p)


@without_autocast
def _flash_attn_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, softmax_lse: Tensor, dq: Tensor | None,
    dk: Tensor | None, dv: Tensor | None, dropout_p: float, softmax_scale: float | None, causal: bool,
    window_size_left: int, window_size_right: int, softcap: float, alibi_slopes: Tensor | None, deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """It fills dq, dk and dv, and returns each row's dout . out."""
    scores = softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes
    tensors = dout, q, k, v, out, softmax_lse
    return _backward(_attend(None, dropout_p, *scores), tensors, (dq, dk, dv), dropout_p, rng_state)


@without_autocast
def _flash_attn_varlen_forward(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int,
    dropout_p: float, softmax_scale: float | None, causal: bool, window_size_left: int = -1,
    window_size_right: int = -1, softcap: float = 0.0, alibi_slopes: Tensor | None = None, return_softmax: bool = False,
    block_table: Tensor | None = None, leftpad_k: None = None, seqused_k: None = None, zero_tensors: bool = False,
) -> Forward:  # fmt: skip
    if leftpad_k is not None or seqused_k is not None:
        raise ValueError("heedful does not take leftpad_k or seqused_k; put the lengths in cu_seqlens_k")
    scores: Any = softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes
    bounds = cu_seqlens_q, cu_seqlens_k
    if block_table is None:
        return _forward(_attend(bounds, dropout_p, *scores), (q, k, v), dropout_p)
    paged: Any = {"return_attn_probs": True, "block_table": block_table}
    found = flash_attn_varlen_func(q, k, v, *bounds, 0, 0, dropout_p, *scores, **paged)
    return found[0], found[1], None, q.new_zeros(2, dtype=torch.int64)


@without_autocast
def _flash_attn_varlen_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, softmax_lse: Tensor, dq: Tensor | None,
    dk: Tensor | None, dv: Tensor | None, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int,
    max_seqlen_k: int, dropout_p: float, softmax_scale: float | None, causal: bool, window_size_left: int,
    window_size_right: int, softcap: float, alibi_slopes: Tensor | None, deterministic: bool,
    rng_state: Tensor | None = None, zero_tensors: bool = False,
) -> Tensor:  # fmt: skip
    scores = softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes
    attend = _attend((cu_seqlens_q, cu_seqlens_k), dropout_p, *scores)
    return _backward(attend, (dout, q, k, v, out, softmax_lse), (dq, dk, dv), dropout_p, rng_state)


_wrapped_flash_attn_forward, _wrapped_flash_attn_backward = _flash_attn_forward, _flash_attn_backward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward
