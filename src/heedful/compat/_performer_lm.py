"""performer-pytorch's language model, and generation from it with a state of fixed size."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from heedful.compat._performer_epsilon import HasEpsilon
from heedful.compat._performer_stack import Performer


class _Sinusoids(nn.Module):
    emb: Tensor

    def __init__(self, dim: int, length: int) -> None:
        super().__init__()
        angles = torch.arange(length).float()[:, None] * (1 / 10000 ** (torch.arange(0, dim, 2) / dim))
        self.register_buffer("emb", torch.cat([angles.sin(), angles.cos()], -1))

    def forward(self, positions: Tensor) -> Tensor:
        return self.emb[positions]


class _Axial(nn.Module):
    """A position is a place in a grid, and the sum of a vector for each axis."""

    def __init__(self, dim: int, shape: Sequence[int]) -> None:
        super().__init__()
        self.shape = tuple(shape)
        sizes = [[length if other == axis else 1 for other in range(len(shape))] for axis, length in enumerate(shape)]
        self.weights = nn.ParameterList(torch.randn(1, *size, dim) for size in sizes)

    def forward(self, positions: Tensor) -> Tensor:
        places = [positions // math.prod(self.shape[axis + 1 :]) % size for axis, size in enumerate(self.shape)]
        return torch.stack([x.flatten(0, -2)[place] for x, place in zip(self.weights, places, strict=True)]).sum(0)


class _Learned(nn.Module):
    def __init__(self, dim: int, length: int) -> None:
        super().__init__()
        self.emb = nn.Embedding(length, dim)

    def forward(self, positions: Tensor) -> Tensor:
        return self.emb(positions)


def top_k(logits: Tensor, thres: float = 0.9) -> Tensor:
    """Hide the least likely `thres` of the vocabulary."""
    best = logits.topk(max(int((1 - thres) * logits.shape[-1]), 1))
    return torch.full_like(logits, -math.inf).scatter(-1, best.indices, best.values)


def _penalized(logits: Tensor, tokens: Tensor, penalty: float, recent: int, as_the_original: bool) -> Tensor:
    if as_the_original:  # it takes the last samples for the last tokens, and divides logits of either sign
        is_seen = logits.new_zeros(logits.shape[-1], dtype=torch.bool).index_fill(0, tokens[-recent:].flatten(), True)
        return torch.where(is_seen, logits / max(penalty, 1.0), logits)
    seen = logits.gather(1, tokens[:, -recent:])
    return logits.scatter(1, tokens[:, -recent:], torch.where(seen > 0, seen / penalty, seen * penalty))


class PerformerLM(HasEpsilon):
    def __init__(
        self, *, num_tokens: int, max_seq_len: int, dim: int, depth: int, heads: int, dim_head: int = 64,
        emb_dropout: float = 0.0, tie_embed: bool = False, rotary_position_emb: bool = True,
        axial_position_emb: bool = False, axial_position_shape: Sequence[int] | None = None, qkv_bias: bool = False,
        attn_out_bias: bool = False, **options: Any,
    ) -> None:  # fmt: skip
        """The other `options` are `Performer`'s, `feature_epsilon` among them."""
        super().__init__()
        self.max_seq_len, self.token_emb = max_seq_len, nn.Embedding(num_tokens, dim)
        if rotary_position_emb:
            self.pos_emb: nn.Module = _Sinusoids(dim, max_seq_len)
        elif axial_position_emb:
            self.pos_emb = _Axial(dim, axial_position_shape or (math.ceil(max_seq_len / 64), 64))
        else:
            self.pos_emb = _Learned(dim, max_seq_len)
        self.layer_pos_emb = _Sinusoids(dim_head, max_seq_len) if rotary_position_emb else None
        self.dropout = nn.Dropout(emb_dropout)
        self.performer = Performer(
            dim, depth, heads, dim_head, qkv_bias=qkv_bias, attn_out_bias=attn_out_bias, **options
        )
        self.norm, self.to_out = nn.LayerNorm(dim), None if tie_embed else nn.Linear(dim, num_tokens)

    def check_redraw_projections(self) -> None:
        self.performer.check_redraw_projections()

    def fix_projection_matrices_(self) -> None:
        self.performer.fix_projection_matrices_()

    def forward(
        self, x: Tensor, return_encodings: bool = False, *, state: dict[str, Any] | None = None,
        return_state: bool = False, **inputs: Any,
    ) -> Any:  # fmt: skip
        """With `return_state` it also returns a state, from which a later call goes on. A state is never changed."""
        start = 0 if state is None else state["length"]
        if (end := start + x.shape[1]) > self.max_seq_len:
            raise ValueError(f"the sequence must have at most max_seq_len = {self.max_seq_len} tokens, got {end}")
        positions, x = torch.arange(start, end, device=x.device), self.token_emb(x)
        x = self.dropout(x + self.pos_emb(positions).to(x.dtype))
        rotary = None if self.layer_pos_emb is None else self.layer_pos_emb(positions)[None].to(x.dtype)
        found = self.performer(x, pos_emb=rotary, state=state and state["layers"], return_state=return_state, **inputs)
        x = self.norm(found[0] if return_state else found)
        x = x if return_encodings else self._logits(x)
        return (x, {"length": end, "layers": found[1]}) if return_state else x

    def _logits(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.token_emb.weight) if self.to_out is None else self.to_out(x)

    def _next_logits(
        self, tokens: Tensor, mask: Tensor, state: Any, continues: bool, inputs: dict[str, Any]
    ) -> tuple[Tensor, Any]:
        if tokens.shape[1] > self.max_seq_len or not continues:  # all the positions change
            return self(tokens[:, -self.max_seq_len :], mask=mask[:, -self.max_seq_len :], **inputs)[:, -1], None
        start = 0 if state is None else state["length"]
        x, state = self(tokens[:, start:], True, mask=mask[:, start:], state=state, return_state=True, **inputs)
        return self._logits(x[:, -1]), state

    @torch.no_grad()
    def generate(
        self, start_tokens: Tensor, seq_len: int, eos_token: int | None = None, temperature: float = 1.0,
        filter_logits_fn: Callable[..., Tensor] = top_k, filter_thres: float = 0.9, repetition_penalty: float = 1.0,
        repetition_penalty_ctx: int = 32, mask: Tensor | None = None, **inputs: Any,
    ) -> Tensor:  # fmt: skip
        """Up to `seq_len` new tokens. Each costs the same, until `max_seq_len`.

        Later ones read the whole window, as all do with a `feature_epsilon`.
        """
        tokens, state, modes = torch.atleast_2d(start_tokens), None, {part: part.training for part in self.modules()}
        mask = torch.ones_like(tokens, dtype=torch.bool) if mask is None else torch.atleast_2d(mask) != 0
        is_original = bool(self.feature_epsilon)
        continues = self.performer.causal and not is_original
        self.eval()
        try:
            for _ in range(seq_len):
                logits, state = self._next_logits(tokens, mask, state, continues, inputs)
                if repetition_penalty != 1.0:
                    logits = _penalized(logits, tokens, repetition_penalty, repetition_penalty_ctx, is_original)
                new = (filter_logits_fn(logits, thres=filter_thres) / temperature).softmax(-1).multinomial(1)
                tokens, mask = torch.cat([tokens, new], 1), functional.pad(mask, (0, 1), value=True)
                if eos_token is not None and (new == eos_token).all():
                    break
        finally:
            for part, mode in modes.items():
                part.training = mode
        new = tokens[:, start_tokens.shape[-1] :]
        return new if start_tokens.ndim > 1 else new[0]


class AutoregressiveWrapper(HasEpsilon):
    """Called on tokens, it gives the loss of predicting each from those before it."""

    def __init__(
        self, net: PerformerLM, ignore_index: int = 0, pad_value: int = 0, *, feature_epsilon: float | None = None
    ) -> None:
        super().__init__()
        self.net, self.ignore_index, self.pad_value, self.max_seq_len = net, ignore_index, pad_value, net.max_seq_len
        if feature_epsilon is not None:
            self.feature_epsilon = feature_epsilon

    def generate(self, *arguments: Any, **options: Any) -> Tensor:
        return self.net.generate(*arguments, **options)

    def forward(self, x: Tensor, mask: Tensor | None = None, **inputs: Any) -> Tensor:
        logits = self.net(x[:, :-1], mask=None if mask is None else mask[:, : x.shape[1] - 1], **inputs)
        return functional.cross_entropy(logits.mT, x[:, 1:], ignore_index=self.ignore_index)
