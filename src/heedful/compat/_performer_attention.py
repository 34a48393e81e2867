"""performer-pytorch's attention layers."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from heedful._core.qkv import LARGEST_HEAD
from heedful._frameworks.torch import arrays
from heedful._layers.rotary import rotate
from heedful._ops.attention import attention
from heedful._ops.linear import linear_attention
from heedful._ops.linear.fingerprints import compared, fingerprint_of, for_each_head
from heedful._ops.linear.spec import RELU_FLOOR
from heedful.compat._autocast import without_autocast
from heedful.compat._performer_epsilon import HasEpsilon, HoldsEpsilon
from heedful.nn._redraw import RedrawSchedule, draw
from heedful.nn._repeats import kept_for_repeats

Memory = dict[str, Any]  # what a layer keeps of the tokens so far. A call replaces its entries
RELU = nn.ReLU()
_CAUSAL_FLOOR = 1e-6  # the original adds it to the running sum of the keys' features


@without_autocast
def causal_dot_product(Q: Tensor, K: Tensor, V: Tensor) -> Tensor:
    """The sum over j <= i of (Q_i . K_j) V_j, on (batch, heads, length, dim); fast-transformers' kernel."""
    return linear_attention(Q, K, V, feature_map="identity", causal=True, normalize=False)


def _favor_features(x: Tensor, projection: Tensor, peak_axes: tuple[int, ...], epsilon: float) -> Tensor:
    """With the largest projection over `peak_axes` subtracted first, which decides how much the epsilon weighs."""
    x = x * x.shape[-1] ** -0.25
    projected = x @ projection.mT
    shift = x.square().sum(-1, keepdim=True) / 2 + projected.detach().amax(peak_axes, keepdim=True)
    return ((projected - shift).exp() + epsilon) * len(projection) ** -0.5


class FastAttention(HoldsEpsilon):
    """Linear attention on (batch, heads, length, dim_heads)."""

    projection_matrix: Tensor

    def __init__(
        self,
        dim_heads: int,
        nb_features: int | None = None,
        ortho_scaling: int = 0,
        causal: bool = False,
        generalized_attention: bool = False,
        kernel_fn: Callable[[Tensor], Tensor] = RELU,
        no_projection: bool = False,
        *,
        feature_epsilon: float | None = None,
    ) -> None:
        super().__init__()
        self.feature_epsilon = feature_epsilon
        if ortho_scaling not in (0, 1):
            raise ValueError(f"ortho_scaling must be 0, or 1 for rows of equal length, got {ortho_scaling!r}")
        self.dim_heads, self.ortho_scaling, self.causal = dim_heads, ortho_scaling, causal
        self.nb_features = int(dim_heads * math.log(dim_heads)) if nb_features is None else nb_features
        self.generalized_attention, self.kernel_fn, self.no_projection = generalized_attention, kernel_fn, no_projection
        self.register_buffer("projection_matrix", self.create_projection(torch.get_default_device()))

    def create_projection(self, device: torch.device | str | None = None) -> Tensor:
        rows = draw(self.nb_features, self.dim_heads)
        if self.ortho_scaling:
            rows = rows * (math.sqrt(self.dim_heads) / rows.norm(dim=1, keepdim=True))
        return rows.to(device=device, dtype=torch.get_default_dtype())

    def redraw_projection_matrix(self, device: torch.device | str | None = None) -> None:
        self.projection_matrix = self.create_projection(device).to(self.projection_matrix)

    def _original_features(self, q: Tensor, k: Tensor, matrix: Tensor) -> tuple[Tensor, Tensor]:
        if self.no_projection:
            return q.softmax(-1), k.exp() if self.causal else k.softmax(-2)
        if self.generalized_attention:
            scaled = matrix.mT * q.shape[-1] ** -0.25
            return self.kernel_fn(q @ scaled) + RELU_FLOOR, self.kernel_fn(k @ scaled) + RELU_FLOOR
        return _favor_features(q, matrix, (-1,), self._epsilon), _favor_features(k, matrix, (-2, -1), self._epsilon)

    def _as_the_original(self, q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None, matrix: Tensor) -> Tensor:
        """Padding hides only the values: padded keys stay in the denominator, and in the keys' peak."""
        dtype = arrays.autocast(v, v, v)[0].dtype
        with arrays.exact_arithmetic(q):
            q, k, v, matrix = (x.to(torch.promote_types(dtype, torch.float32)) for x in (q, k, v, matrix))
            q, k = self._original_features(q, k, matrix)
            v = v if key_mask is None else v.masked_fill(key_mask[:, None, :, None] == 0, 0.0)
            options: dict[str, Any] = {"feature_map": "identity", "causal": self.causal, "normalize": False}
            v, parts = pad(v, (0, 1), value=1.0), zip(q.split(LARGEST_HEAD, -1), k.split(LARGEST_HEAD, -1), strict=True)
            sums = functools.reduce(torch.add, (linear_attention(*part, v, **options) for part in parts))
            weights = sums[..., -1:] + _CAUSAL_FLOOR * q.sum(-1, keepdim=True) if self.causal else sums[..., -1:]
            return (sums[..., :-1] / weights).to(dtype)

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        key_mask: Tensor | None = None,
        projection: Tensor | None = None,
        memory: Memory | None = None,
    ) -> Tensor:
        """The keywords are heedful's additions. A `projection` takes the place of the buffer."""
        matrix = kept_for_repeats(self, self.projection_matrix) if projection is None else projection
        if self._epsilon:
            self.check_continues(memory is not None)
            return self._as_the_original(q, k, v, key_mask, matrix)
        features: dict[str, Any] = {
            "feature_map": "relu" if self.generalized_attention else "favor",
            "projection": matrix,
        }
        if self.no_projection:
            if key_mask is not None:
                k = k.masked_fill(key_mask[:, None, :, None] == 0, torch.finfo(k.dtype).min)
            q, k, features = q.softmax(-1), k.exp() if self.causal else k.softmax(-2), {"feature_map": "identity"}
        elif self.generalized_attention and type(self.kernel_fn) is not nn.ReLU:
            scaled = matrix.mT * self.dim_heads**-0.25
            features = {"feature_map": lambda x: self.kernel_fn(x @ scaled.to(x.dtype)) + RELU_FLOOR}
        if memory is None:
            return linear_attention(q, k, v, causal=self.causal, key_mask=key_mask, **features)
        features |= {"state": memory.get("sums"), "return_state": True}
        if callable(features["feature_map"]):  # which hides the matrix from the state
            own = fingerprint_of(arrays, matrix.detach().float(), matrix.itemsize == 2)
            q, kept = compared(arrays, q, own, "fingerprint", memory if "sums" in memory else None)
            memory |= {} if kept is None else {"fingerprint": for_each_head(arrays, kept, q)}
        out, memory["sums"] = linear_attention(q, k, v, causal=self.causal, key_mask=key_mask, **features)
        return out


class _BlockAttention(nn.Module):
    """The local heads: each block of tokens sees itself and its neighbours, with rotary positions."""

    def __init__(self, size: int, causal: bool, dropout: float, dim: int) -> None:
        super().__init__()
        self.size, self.causal, self.dropout = size, causal, dropout
        self.rel_pos = nn.Module()
        self.rel_pos.register_buffer("inv_freq", 10000 ** -(torch.arange(0, dim, 2) / dim))

    def _cos_and_sin(self, length: int, device: torch.device) -> tuple[Tensor, Tensor]:
        angles = torch.arange(length, device=device)[:, None] * self.rel_pos.get_buffer("inv_freq").float()
        return angles.cos(), angles.sin()

    def continued(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, memory: Memory) -> Tensor:
        """The memory starts with the block before the next token's, so positions may count from there."""
        new = q.shape[-2]
        real = q.new_ones(len(q), new, dtype=torch.bool) if mask is None else mask != 0
        if "local" in memory:
            k, v, real = (
                torch.cat(pair, axis) for *pair, axis in zip(memory["local"], (k, v, real), (2, 2, 1), strict=True)
            )
        length = k.shape[-2]
        start = max(length // self.size - 1, 0) * self.size
        memory["local"] = k[:, :, start:].clone(), v[:, :, start:].clone(), real[:, start:].clone()
        if length > 2 * self.size:
            return self(pad(q, (0, 0, length - new, 0)), k, v, real)[:, :, length - new :]
        cos, sin = self._cos_and_sin(length, q.device)
        q, k = rotate(q, cos[length - new :], sin[length - new :], False), rotate(k, cos, sin, False)
        return attention(q, k, v, key_mask=real, causal=True, dropout=self.dropout if self.training else 0.0)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, as_the_original: bool = False) -> Tensor:
        size, length = self.size, q.shape[-2]
        spare, after = -length % size, 0 if self.causal else size
        cos, sin = self._cos_and_sin(length + after, q.device)
        # Without causality the original puts queries one block too late, and its weights have learned that.
        q, k = rotate(q, cos[after:], sin[after:], False), rotate(k, cos[:length], sin[:length], False)
        around, span = (size, spare + after), 2 * size + after
        real = q.new_ones(len(q), length, dtype=torch.bool) if mask is None else mask != 0
        # Blocks become a batch axis, whose overlapping keys are views.
        q = pad(q, (0, 0, 0, spare)).unflatten(2, (-1, size)).transpose(1, 2)
        k, values = (pad(x, (0, 0, *around)).unfold(2, span, size).mT.transpose(1, 2) for x in (k, v))
        if as_the_original and mask is None:  # it sees the zeros that fill its last block
            real, around = pad(real, (0, spare), value=True), (size, after)
        key_mask, dropout = pad(real, around).unfold(1, span, size), self.dropout if self.training else 0.0
        options: dict[str, Any] = {"key_mask": key_mask, "causal": self.causal, "dropout": dropout}
        if as_the_original and mask is not None:
            # There a query that sees no key takes the mean of its span, whose values are -1 beyond the blocks.
            out, lse = attention(q, k, values, return_lse=True, **options)
            spans = pad(pad(v, (0, 0, 0, spare)), (0, 0, size, after), value=-1.0).unfold(2, span, size)
            out = torch.where(lse[..., None].isneginf(), spans.mean(-1).transpose(1, 2)[..., None, :], out)
        else:
            out = attention(q, k, values, **options)
        return out.transpose(1, 2).flatten(2, 3)[:, :, :length]


class _Attention(HasEpsilon):
    def __init__(
        self,
        dim: int,
        causal: bool = False,
        heads: int = 8,
        dim_head: int | None = 64,
        local_heads: int = 0,
        local_window_size: int = 256,
        nb_features: int | None = None,
        feature_redraw_interval: int | None = 1000,
        generalized_attention: bool = False,
        kernel_fn: Callable[[Tensor], Tensor] = RELU,
        dropout: float = 0.0,
        no_projection: bool = False,
        qkv_bias: bool = False,
        attn_out_bias: bool = True,
        *,
        feature_epsilon: float | None = None,
    ) -> None:
        super().__init__()
        if dim_head is None and dim % heads:
            raise ValueError(f"heads must divide dim, got {heads} and {dim}; or pass dim_head")
        if not 0 <= local_heads <= heads:
            raise ValueError(f"local_heads must be from 0 to {heads}, got {local_heads}")
        size = dim_head or dim // heads
        self.heads, self.global_heads = heads, heads - local_heads
        self.fast_attention = FastAttention(
            size,
            nb_features,
            0,
            causal,
            generalized_attention,
            kernel_fn,
            no_projection,
            feature_epsilon=feature_epsilon,
        )
        self.schedule = RedrawSchedule(feature_redraw_interval, persistent=False)
        self.local_attn = _BlockAttention(local_window_size, causal, dropout, size) if local_heads else None
        self.to_q, self.to_k, self.to_v = (nn.Linear(dim, size * heads, qkv_bias) for _ in range(3))
        self.to_out, self.dropout = nn.Linear(size * heads, dim, attn_out_bias), nn.Dropout(dropout)

    def _attend(
        self, x: Tensor, source: Tensor, pos_emb: Tensor | None, key_mask: Tensor | None,
        local_mask: Tensor | None = None, memory: Memory | None = None,
    ) -> Tensor:  # fmt: skip
        is_original = bool(self.fast_attention._epsilon)
        projected = self.to_q(x), self.to_k(source), self.to_v(source)
        heads, outputs = [t.unflatten(-1, (self.heads, -1)).transpose(1, 2) for t in projected], []
        if self.global_heads:
            q, k, v = (t[:, : self.global_heads] for t in heads)
            if pos_emb is not None:
                sin, cos = pos_emb.chunk(2, -1)
                q, k = rotate(q, cos, sin, interleaved=True), rotate(k, cos, sin, interleaved=True)
            # The original's layers never redraw by themselves.
            projection = (
                None
                if is_original
                else self.schedule(self.fast_attention.projection_matrix, counts="sums" not in (memory or ()))
            )
            outputs.append(self.fast_attention(q, k, v, key_mask=key_mask, projection=projection, memory=memory))
        if self.local_attn is not None:
            q, k, v = (t[:, self.global_heads :] for t in heads)
            if memory is None:
                outputs.append(self.local_attn(q, k, v, local_mask, is_original))
            else:
                outputs.append(self.local_attn.continued(q, k, v, local_mask, memory))
        return self.dropout(self.to_out(torch.cat([out.transpose(1, 2) for out in outputs], 2).flatten(2)))


class SelfAttention(_Attention):
    def forward(
        self,
        x: Tensor,
        pos_emb: Tensor | None = None,
        context: None = None,
        mask: Tensor | None = None,
        context_mask: Tensor | None = None,
        memory: Memory | None = None,
    ) -> Tensor:
        if context is not None:
            raise ValueError("SelfAttention takes no context; use CrossAttention")
        self.fast_attention.check_continues(memory is not None)
        key_mask = mask if context_mask is None else context_mask
        return self._attend(x, x, pos_emb, key_mask, mask if self.fast_attention._epsilon else key_mask, memory)


class CrossAttention(_Attention):
    def forward(
        self,
        x: Tensor,
        pos_emb: Tensor | None = None,
        context: Tensor | None = None,
        mask: Tensor | None = None,
        context_mask: Tensor | None = None,
    ) -> Tensor:
        """`pos_emb` and `mask` describe x. As in the original, they do not affect cross attention."""
        if context is None or self.local_attn is not None:
            raise ValueError("CrossAttention needs a context, and cannot have local heads; use SelfAttention")
        return self._attend(x, context, None, context_mask)
