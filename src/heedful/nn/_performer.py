"""The Performer layer."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from heedful._frameworks.torch import arrays
from heedful._layers.performer import PerformerLayer
from heedful._ops.attention import Window
from heedful._ops.linear import FeatureMap
from heedful.nn._projections import MultiHead
from heedful.nn._redraw import RedrawSchedule, draw, successor
from heedful.nn._rotary import cos_and_sin


class PerformerAttention(PerformerLayer, MultiHead):
    """Multi-head linear attention on batch-first inputs, optionally with some heads of exact local attention.

    Args:
        dim, heads, kv_heads, head_dim, context_dim, bias: as in `Attention`.
        feature_map, causal, normalize, backend: as in `heedful.linear_attention`.
        num_features: the rows of the buffer `projection`, for "favor" and "relu". The default is 256.
        redraw_interval: draw a new projection after this many calls in training mode; None for never.
        seed: of the first projection. By default one comes from PyTorch's generator.
        local_heads: how many of the heads, the last ones, use softmax attention within `window`.
        window: theirs, as in `heedful.attention`. The default is (128, 128).
        rotary: give q and k rotary positions, with the base `rotary_base`. Padding takes no position.
    """

    _SHOWN = "feature_map", "num_features", "causal", "local_heads", "window", "rotary", "backend"
    projection: Tensor | None

    def __init__(
        self,
        dim: int,
        heads: int,
        *,
        kv_heads: int | None = None,
        head_dim: int | None = None,
        context_dim: int | None = None,
        bias: bool = True,
        feature_map: FeatureMap = "favor",
        num_features: int | None = None,
        causal: bool = False,
        normalize: bool = True,
        redraw_interval: int | None = 1000,
        seed: int | None = None,
        local_heads: int = 0,
        window: Window | None = None,
        rotary: bool = False,
        rotary_base: float = 10000.0,
        backend: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(dim, heads, kv_heads, head_dim, context_dim, bias=bias, device=device, dtype=dtype)
        features = feature_map, num_features, causal, normalize, redraw_interval, seed
        self._set_options(arrays, *features, local_heads, window, rotary, rotary_base, backend)
        room = self.num_features and torch.empty(self.num_features, self.head_dim, device=device, dtype=dtype)
        self.register_buffer("projection", room)  # type: ignore[arg-type]
        self.schedule = RedrawSchedule(redraw_interval, persistent=True, device=device) if room is not None else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the first projection; each submodule has its own such method."""
        if self.projection is not None:
            self.projection.copy_(draw(len(self.projection), self.head_dim, self.seed))

    def redraw(self) -> None:
        """Draw a new projection now. States made with the old one no longer fit."""
        if self.projection is not None:
            self.projection = successor(self.projection)

    def _projection_for_call(self, counts: bool) -> Tensor:
        assert self.schedule is not None
        return self.schedule(self.projection, counts)

    def _cos_and_sin(self, positions: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
        return cos_and_sin(positions, self.head_dim, self.rotary_base, like)

    def forward(
        self,
        x: Tensor,
        context: Tensor | None = None,
        *,
        key_mask: Tensor | None = None,
        log_decay: Tensor | None = None,
        state: Mapping[str, Tensor] | None = None,
        return_state: bool = False,
    ) -> Any:
        """Attend from x, (*batch, Lq, dim), to `context`, or else to x itself. `key_mask` is True at real tokens.

        To generate, call a causal layer in eval mode with `return_state=True`, then pass each new token with the last
        `state`. All of its tensors have the batch axes first. `log_decay` is for the heads that are not local.
        """
        return self._compute(x, context, key_mask, log_decay, state, return_state)
