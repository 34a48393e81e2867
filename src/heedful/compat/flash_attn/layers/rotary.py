"""Stands for `flash_attn.layers.rotary` and `flash_attn.ops.triton.rotary`.

The tables are (positions, pairs). Features beyond twice that many pairs do not turn.
"""

from typing import Any

import torch
from torch import Tensor, nn

from heedful._frameworks.torch import arrays
from heedful._layers.rotary import rotate
from heedful.compat._autocast import without_autocast

__all__ = [
    "RotaryEmbedding",
    "apply_rotary",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
    "rotate_half",
]


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Each pair, turned by a right angle."""
    first, second = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    return torch.stack([-second, first], -1 if interleaved else -2).flatten(-2)


@without_autocast
def apply_rotary_emb_torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """x is (..., length, heads, dim), and the tables have a row for each of its tokens. The dtypes promote."""
    width = 2 * cos.shape[-1]
    if width > x.shape[-1] or cos.shape != sin.shape:
        raise ValueError(
            f"cos and sin must have one shape, at most half as wide as x's {x.shape[-1]}, "
            f"got {tuple(cos.shape)} and {tuple(sin.shape)}"
        )
    x = x.to(torch.promote_types(x.dtype, cos.dtype))
    dtype = torch.promote_types(x.dtype, torch.float32)
    turned = rotate(x[..., :width], cos[..., None, :].to(dtype), sin[..., None, :].to(dtype), interleaved)
    return turned if width == x.shape[-1] else torch.cat([turned, x[..., width:]], -1)


def _positions(x: Tensor, offsets: int | Tensor, cu_seqlens: Tensor | None) -> Tensor:
    if x.ndim != (4 if cu_seqlens is None else 3):
        raise ValueError(
            f"x must be (batch, length, heads, dim), or with cu_seqlens (total, heads, dim), got {x.ndim} axes"
        )
    tokens = torch.arange(x.shape[-3], device=x.device)
    if cu_seqlens is None:
        return tokens + (offsets[:, None] if isinstance(offsets, Tensor) and offsets.ndim else offsets)
    sequences = torch.bucketize(tokens, cu_seqlens[1:].long(), right=True).clamp(max=len(cu_seqlens) - 2)
    positions = tokens - cu_seqlens[sequences] + (offsets[sequences] if isinstance(offsets, Tensor) else offsets)
    return positions.where(tokens < cu_seqlens[-1], 0)


class _Overwrite(torch.autograd.Function):
    """Writes the values where autograd does not see it. The result is that memory, with the values' gradient."""

    @staticmethod
    def forward(ctx: Any, target: Tensor, values: Tensor) -> Tensor:
        return target.data.copy_(values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, gradient


def _written_to(x: Tensor, turned: Tensor) -> Tensor:
    if not arrays.requires_gradient(x):
        return x.copy_(turned)
    try:
        return x.copy_(turned)
    except RuntimeError:  # autograd refuses that for a leaf, or a view from `unbind`. The original takes those too
        return _Overwrite.apply(x.detach(), turned)


@without_autocast
def apply_rotary(
    x: Tensor, cos: Tensor, sin: Tensor, seqlen_offsets: int | Tensor = 0, cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None, interleaved: bool = False, inplace: bool = False, conjugate: bool = False,
) -> Tensor:  # fmt: skip
    """Unlike the original's kernel, it is differentiable."""
    positions = _positions(x, seqlen_offsets, cu_seqlens)
    if arrays.has_values(positions) and ((positions < 0) | (positions >= len(cos))).any():
        reach = f"{int(positions.min())} to {int(positions.max())}"
        raise ValueError(f"cos and sin must have a row for each of the positions {reach}, got {len(cos)} rows")
    cos, sin = cos.detach()[positions], sin.detach()[positions]
    turned = apply_rotary_emb_torch(x, cos, -sin if conjugate else sin, interleaved).to(x.dtype)
    if cu_seqlens is not None:  # rows after the last sequence stay as they are
        turned = turned.where(torch.arange(len(x), device=x.device)[:, None, None] < cu_seqlens[-1], x)
    return _written_to(x, turned) if inplace else turned


def apply_rotary_emb(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, inplace: bool = False,
    seqlen_offsets: int | Tensor = 0, cu_seqlens: Tensor | None = None, max_seqlen: int | None = None,
) -> Tensor:  # fmt: skip
    return apply_rotary(x, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen, interleaved, inplace)


apply_rotary_emb_func = apply_rotary_emb


def _in_place_of(packed: Tensor, parts: list[Tensor]) -> Tensor:
    return _written_to(packed, torch.stack(parts, 2) if packed.ndim == 5 else torch.cat(parts, 2))


@without_autocast
def apply_rotary_emb_qkv_(
    qkv: Tensor, cos: Tensor, sin: Tensor, cos_k: Tensor | None = None, sin_k: Tensor | None = None,
    interleaved: bool = False, seqlen_offsets: int | Tensor = 0, num_heads_q: int | None = None,
) -> Tensor:  # fmt: skip
    """qkv is (batch, length, 3, heads, dim); or with `num_heads_q`, (batch, length, the heads of all three, dim)."""
    if qkv.ndim == 5:
        q, k, v = qkv.unbind(2)
    elif num_heads_q is not None and qkv.ndim == 4 and (qkv.shape[2] - num_heads_q) % 2 == 0:
        q, k, v = qkv.split([num_heads_q, *[(qkv.shape[2] - num_heads_q) // 2] * 2], 2)
    else:
        raise ValueError(f"qkv must be (batch, length, 3, heads, dim), or fit num_heads_q, got {tuple(qkv.shape)}")
    q = apply_rotary(q, cos, sin, seqlen_offsets, interleaved=interleaved)
    tables = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    return _in_place_of(qkv, [q, apply_rotary(k, *tables, seqlen_offsets, interleaved=interleaved), v])


@without_autocast
def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Tensor:
    k, v = kv.unbind(2)
    return _in_place_of(kv, [apply_rotary(k, cos, sin, seqlen_offsets, interleaved=interleaved), v])


class RotaryEmbedding(nn.Module):
    """With `scale_base` it is xPos. Subclasses in the wild use the original's private names, so those are kept."""

    inv_freq: Tensor
    scale: Tensor | None
    _cos_cached: Any
    _sin_cached: Any
    _cos_k_cached: Any
    _sin_k_cached: Any

    def __init__(
        self, dim: int, base: float = 10000.0, interleaved: bool = False, scale_base: float | None = None,
        device: Any = None, *, pos_idx_in_fp32: bool = True,
    ) -> None:  # fmt: skip
        super().__init__()
        if not pos_idx_in_fp32:
            raise ValueError("heedful counts positions in float32 only, got pos_idx_in_fp32=False")
        self.dim, self.base, self.interleaved, self.scale_base = dim, float(base), interleaved, scale_base
        scale = None if scale_base is None else (torch.arange(0, dim, 2, device=device).float() / dim + 0.4) / 1.4
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self.register_buffer("scale", scale, persistent=False)
        self._seq_len_cached = 0
        self._cos_cached = self._sin_cached = self._cos_k_cached = self._sin_k_cached = None

    def _compute_inv_freq(self, device: Any = None) -> Tensor:
        return self.base ** -(torch.arange(0, self.dim, 2, device=device).float() / self.dim)

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: Any = None) -> None:
        old = self._cos_cached
        if old is not None and seqlen <= self._seq_len_cached and (old.device, old.dtype) == (device, dtype):
            return
        with torch.inference_mode(False):  # so that training may use the tables too
            rates = self.inv_freq if self.inv_freq.dtype == torch.float32 else self._compute_inv_freq(device)
            positions = torch.arange(seqlen, device=device).float()[:, None]
            angles, growth = positions * rates.to(positions.device), torch.ones((), device=device)
            if self.scale is not None and self.scale_base is not None:
                growth = self.scale.to(positions.device) ** ((positions - seqlen // 2) / self.scale_base)
                self._cos_k_cached, self._sin_k_cached = ((x / growth).to(dtype) for x in (angles.cos(), angles.sin()))
            self._cos_cached, self._sin_cached = ((x * growth).to(dtype) for x in (angles.cos(), angles.sin()))
        self._seq_len_cached = seqlen

    def _reach(self, length: int, offsets: int | Tensor) -> int:
        """Once there are tables, offsets on a device are not read: as in the original, the tables must hold them."""
        if not isinstance(offsets, Tensor):
            return length + offsets
        is_read = offsets.is_cpu or self._cos_cached is None
        return length + int(offsets.max()) if is_read else self._seq_len_cached

    def forward(
        self, qkv: Tensor, kv: Tensor | None = None, seqlen_offset: int | Tensor = 0, max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Any:  # fmt: skip
        """With `kv`, the first argument is q alone, and both are returned."""
        if max_seqlen is None:
            max_seqlen = self._reach(qkv.shape[1], seqlen_offset)
        self._update_cos_sin_cache(max_seqlen, qkv.device, qkv.dtype)
        of_q = self._cos_cached, self._sin_cached
        of_k = of_q if self.scale is None else (self._cos_k_cached, self._sin_k_cached)
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, *of_q, *of_k, self.interleaved, seqlen_offset, num_heads_q)
        q = apply_rotary_emb(qkv, *of_q, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, *of_k, self.interleaved, seqlen_offset)
