"""performer-pytorch's stack. Its modules nest as the original's do, since that decides the names of the weights."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from heedful.compat._performer_attention import RELU, CrossAttention, FastAttention, Memory, SelfAttention
from heedful.compat._performer_epsilon import HasEpsilon

State = list[Memory]  # one for each branch


class _FeedForward(nn.Module):
    def __init__(self, dim: int, hidden: int, dropout: float, glu: bool) -> None:
        super().__init__()
        self.glu, self.w1 = glu, nn.Linear(dim, hidden * (1 + glu))
        self.dropout, self.w2 = nn.Dropout(dropout), nn.Linear(hidden, dim)

    def forward(self, x: Tensor) -> Tensor:
        hidden, *gate = self.w1(x).chunk(1 + self.glu, -1)
        return self.w2(self.dropout(functional.gelu(hidden) * gate[0] if gate else functional.gelu(hidden)))


class _InChunks(nn.Module):
    def __init__(self, chunks: int, fn: nn.Module) -> None:
        super().__init__()
        self.chunks, self.fn = chunks, fn

    def forward(self, x: Tensor, memory: Memory | None = None) -> Tensor:
        return self.fn(x) if self.chunks == 1 else torch.cat([self.fn(part) for part in x.chunk(self.chunks, 1)], 1)


class _Shifted(nn.Module):
    """Some of each token's features come from the token before it, and without causality, some from the next."""

    def __init__(self, causal: bool, fn: nn.Module) -> None:
        super().__init__()
        self.causal, self.fn = causal, fn

    def forward(self, x: Tensor, memory: Memory | None = None, **inputs: Any) -> Tensor:
        mask, size = inputs.get("mask"), x.shape[-1] // (2 if self.causal else 3)
        real = x if mask is None else x.masked_fill(mask[..., None] == 0, 0.0)
        zeros = torch.zeros_like(x[:, :1])
        earlier = torch.cat([(memory or {}).get("last_input", zeros), real[:, :-1]], 1)
        if memory is not None:
            memory["last_input"] = real[:, -1:].clone()
        sources = (x, earlier) if self.causal else (torch.cat([real[:, 1:], zeros], 1), x, earlier)
        parts = [source[..., index * size : (index + 1) * size] for index, source in enumerate(sources)]
        return self.fn(torch.cat([*parts, x[..., len(sources) * size :]], -1), memory=memory, **inputs)


class _AfterLayerNorm(nn.Module):
    def __init__(self, dim: int, fn: nn.Module) -> None:
        super().__init__()
        self.norm, self.fn = nn.LayerNorm(dim), fn

    def forward(self, x: Tensor, **inputs: Any) -> Tensor:
        return self.fn(self.norm(x), **inputs)


class _AfterScaleNorm(nn.Module):
    def __init__(self, dim: int, fn: nn.Module) -> None:
        super().__init__()
        self.g, self.fn = nn.Parameter(torch.ones(1)), fn

    def forward(self, x: Tensor, **inputs: Any) -> Tensor:
        return self.fn(functional.normalize(x, dim=-1, eps=1e-5) * self.g, **inputs)


class _ReZero(nn.Module):
    def __init__(self, dim: int, fn: nn.Module) -> None:
        super().__init__()
        self.g, self.fn = nn.Parameter(torch.tensor(1e-3)), fn

    def forward(self, x: Tensor, **inputs: Any) -> Tensor:
        return self.fn(x, **inputs) * self.g


def _holding(**children: nn.Module) -> Any:
    return nn.ModuleDict(children)


class Performer(HasEpsilon):
    def __init__(
        self, dim: int, depth: int, heads: int, dim_head: int, local_attn_heads: int | Sequence[int] = 0,
        local_window_size: int = 256, causal: bool = False, ff_mult: int = 4, nb_features: int | None = None,
        feature_redraw_interval: int | None = 1000, reversible: bool = False, ff_chunks: int = 1,
        generalized_attention: bool = False, kernel_fn: Callable[[Tensor], Tensor] = RELU, use_scalenorm: bool = False,
        use_rezero: bool = False, ff_glu: bool = False, ff_dropout: float = 0.0, attn_dropout: float = 0.0,
        cross_attend: bool = False, no_projection: bool = False, auto_check_redraw: bool = True, qkv_bias: bool = True,
        attn_out_bias: bool = True, shift_tokens: bool = False, *, feature_epsilon: float | None = None,
    ) -> None:  # fmt: skip
        super().__init__()
        local_heads = [local_attn_heads] if isinstance(local_attn_heads, int) else list(local_attn_heads)
        if len(local_heads) not in (1, depth):
            raise ValueError(
                f"local_attn_heads must be one number, or one for each of {depth} layers, got {local_heads}"
            )
        shared: dict[str, Any] = {
            "heads": heads,
            "dim_head": dim_head,
            "nb_features": nb_features,
            "kernel_fn": kernel_fn,
        }
        shared |= {
            "generalized_attention": generalized_attention,
            "no_projection": no_projection,
            "dropout": attn_dropout,
            "feature_epsilon": feature_epsilon,
        }
        shared |= {"qkv_bias": qkv_bias, "attn_out_bias": attn_out_bias, "feature_redraw_interval": None}
        wrapped = functools.partial(
            _AfterScaleNorm if use_scalenorm else _ReZero if use_rezero else _AfterLayerNorm, dim
        )

        def feed_forward() -> nn.Module:
            return _InChunks(ff_chunks, _FeedForward(dim, dim * ff_mult, ff_dropout, ff_glu))

        layers = []
        for count in local_heads * (depth // len(local_heads)):
            own = SelfAttention(dim, causal, local_heads=count, local_window_size=local_window_size, **shared)
            layers.append([wrapped(_Shifted(causal, x) if shift_tokens else x) for x in (own, feed_forward())])
            if cross_attend:
                layers.append([wrapped(CrossAttention(dim, **shared)), wrapped(feed_forward())])
        if reversible:
            self.net: Any = _holding(
                blocks=nn.ModuleList(_holding(f=_holding(net=f), g=_holding(net=g)) for f, g in layers)
            )
        else:
            self.net = _holding(layers=nn.ModuleList(map(nn.ModuleList, layers)))
        self.causal, self.reversible, self.cross_attend = causal, reversible, cross_attend
        self.auto_check_redraw = auto_check_redraw
        self.proj_updater: Any = _holding(instance=self.net)
        self.proj_updater.register_buffer("calls_since_last_redraw", torch.tensor(0))
        self.proj_updater.feature_redraw_interval = feature_redraw_interval

    def fix_projection_matrices_(self) -> None:
        self.proj_updater.feature_redraw_interval = None

    def check_redraw_projections(self) -> None:
        """Count a training call, and redraw all the projections if that is due."""
        calls, interval = self.proj_updater.calls_since_last_redraw, self.proj_updater.feature_redraw_interval
        if self.training and interval is not None and calls >= interval:
            for module in self.modules():
                if isinstance(module, FastAttention):
                    module.redraw_projection_matrix()
            calls.zero_()
        elif self.training:
            calls.add_(1)

    def _branches(self) -> list[nn.Module]:
        if self.reversible:
            return [block[half].net for block in self.net.blocks for half in "fg"]
        return [branch for layer in self.net.layers for branch in layer]

    def forward(
        self, x: Tensor, *, mask: Tensor | None = None, pos_emb: Tensor | None = None, context: Tensor | None = None,
        context_mask: Tensor | None = None, state: State | None = None, return_state: bool = False,
    ) -> Any:  # fmt: skip
        """`state` and `return_state` continue a causal sequence. `mask` and `pos_emb` are for the new tokens."""
        branches, is_stateful = self._branches(), state is not None or return_state
        if is_stateful and not self.causal:
            raise ValueError("state and return_state need a model built with causal=True")
        if state is not None and len(state) != len(branches):
            raise ValueError(f"state must be this model's, with {len(branches)} parts, got {len(state)}")
        if context is not None and not self.cross_attend:
            raise ValueError("context needs a model built with cross_attend=True")
        if self.auto_check_redraw and state is None:  # a state fits only the projections that made it
            self.check_redraw_projections()
        memories = [dict(memory) for memory in state or [{}] * len(branches)]
        own, across = {"mask": mask, "pos_emb": pos_emb}, {"context": context, "context_mask": context_mask}
        other = x
        for index, (branch, memory) in enumerate(zip(branches, memories, strict=True)):
            is_across = self.cross_attend and index % 4 == 2
            inputs: dict[str, Any] = {} if index % 2 else {**across} if is_across else {**own}
            inputs |= {"memory": memory} if is_stateful and not is_across else {}
            if not self.reversible:
                x = x + branch(x, **inputs)
            elif is_stateful or not torch.is_grad_enabled():
                x, other = other + branch(x, **inputs), x
            else:
                x, other = other + checkpoint(branch, x, use_reentrant=False, **inputs), x
        x = x + other if self.reversible else x
        return (x, memories) if return_state else x
