"""The Performer layer."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from heedful._frameworks.torch import arrays
from heedful._ops.attention import Window, attention
from heedful._ops.linear import FeatureMap, linear_attention
from heedful._spec.checks import check_sizes
from heedful._spec.inputs import check_key_mask
from heedful._spec.linear import check_feature_map, state_keys
from heedful._spec.options import check_window
from heedful.nn._projections import MultiHead
from heedful.nn._redraw import RedrawSchedule, draw, successor
from heedful.nn._rotary import cos_and_sin, rotate

State = dict[str, Tensor]
_DEFAULT_FEATURES, _DEFAULT_WINDOW = 256, (128, 128)


class PerformerAttention(MultiHead):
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
        check_feature_map(feature_map)
        check_sizes(num_features=num_features, redraw_interval=redraw_interval)
        projected, group = feature_map in ("favor", "relu"), heads // self.kv_heads
        if num_features is not None and not projected:
            raise ValueError(f"num_features is for the feature maps 'favor' and 'relu', got {feature_map!r}")
        if not isinstance(local_heads, int) or local_heads not in range(0, heads + 1, group):
            raise ValueError(f"local_heads must be a multiple of {group} from 0 to {heads}, got {local_heads!r}")
        if seed is not None and not projected:
            raise ValueError(f"seed is for the projection of 'favor' and 'relu', got {feature_map!r}")
        if window is not None and not local_heads:
            raise ValueError("window is for the local heads, got local_heads=0; make some of the heads local")
        if rotary and (self.head_dim % 2 or not rotary_base > 0):
            raise ValueError(
                f"rotary needs an even head size and a base above 0, got {self.head_dim} and {rotary_base}"
            )
        self.feature_map, self.causal, self.normalize, self.backend = feature_map, causal, normalize, backend
        self.local_heads = local_heads
        self.window = check_window(arrays, _DEFAULT_WINDOW if window is None else window) if local_heads else None
        self.rotary, self.rotary_base, self.seed = rotary, rotary_base, seed
        self.num_features = (num_features or _DEFAULT_FEATURES) if projected else None
        room = self.num_features and torch.empty(self.num_features, self.head_dim, device=device, dtype=dtype)
        self.register_buffer("projection", room)  # type: ignore[arg-type]
        self.schedule = RedrawSchedule(redraw_interval, persistent=True, device=device) if projected else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the first projection; each submodule has its own such method."""
        if self.projection is not None:
            self.projection.copy_(draw(len(self.projection), self.head_dim, self.seed))

    def redraw(self) -> None:
        """Draw a new projection now. States made with the old one no longer fit."""
        if self.projection is not None:
            self.projection = successor(self.projection)

    def _empty_cache(self, k: Tensor) -> State:
        """The parts of a state that `linear_attention` knows nothing of."""
        batch, cache = k.shape[:-3], {}
        if self.rotary:
            cache["positions"] = k.new_zeros(batch, dtype=torch.int64)
        if self.window is not None:
            if self.window[0] is None:
                raise ValueError(f"a state of fixed size needs a window with a left bound, got {self.window}")
            shape = (*batch, self.window[0], self.local_heads * self.kv_heads // self.heads, self.head_dim)
            cache["local_keys"], cache["local_values"] = k.new_zeros(shape), k.new_zeros(shape)
            cache["local_mask"] = k.new_zeros(shape[:-2], dtype=torch.bool)
        return cache

    def _split_state(self, state: Any, k: Tensor) -> tuple[State | None, State]:
        cache = self._empty_cache(k)
        if state is None:
            return None, cache
        linear = state_keys(self.feature_map, self.projection) if self.local_heads < self.heads else []
        if not isinstance(state, Mapping) or set(state) != {*linear, *cache}:
            found = list(state) if isinstance(state, Mapping) else type(state).__name__
            raise ValueError(f"state must be this layer's, a dict with the keys {[*linear, *cache]}, got {found}")
        for key, empty in cache.items():
            if state[key].shape != empty.shape:
                raise ValueError(f"state[{key!r}] must have shape {tuple(empty.shape)}, got {tuple(state[key].shape)}")
        return {key: state[key] for key in linear}, {key: state[key].to(empty.dtype) for key, empty in cache.items()}

    def _with_positions(self, q: Tensor, k: Tensor, real: Tensor, cache: State) -> tuple[Tensor, Tensor]:
        positions = real.cumsum(-1) - 1
        if cache:
            positions = positions + cache["positions"][..., None]
            cache["positions"] = cache["positions"] + real.sum(-1)
        angles = cos_and_sin(positions[..., None], self.head_dim, self.rotary_base, q)
        return rotate(q, *angles, interleaved=False), rotate(k, *angles, interleaved=False)

    def _attend_locally(self, q: Tensor, k: Tensor, v: Tensor, real: Tensor, cache: State) -> Tensor:
        if cache:
            new = q.shape[-3]
            k, v = torch.cat([cache["local_keys"], k], -3), torch.cat([cache["local_values"], v], -3)
            real = torch.cat([cache["local_mask"], real], -1)
            # Copies, so that the state does not keep a whole prompt's keys alive.
            cache["local_keys"], cache["local_values"] = k[..., new:, :, :].clone(), v[..., new:, :, :].clone()
            cache["local_mask"] = real[..., new:].clone()
        options: dict[str, Any] = {"causal": self.causal, "window": self.window, "backend": self.backend}
        return attention(q, k, v, key_mask=real, layout="blhd", **options)

    def _attend_linearly(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> tuple[Tensor, State]:
        own = {name: getattr(self, name) for name in ("feature_map", "causal", "normalize", "backend")}
        # A state fits only the projection that made it.
        projection = None if self.schedule is None else self.schedule(self.projection, options["state"] is None)
        result = linear_attention(q, k, v, projection=projection, layout="blhd", **own, **options)
        return result if options["return_state"] else (result, {})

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
        stateful = state is not None or return_state
        if context is not None and (self.local_heads or self.rotary):
            raise ValueError("context has no positions in common with x, so it cannot go with local_heads or rotary")
        if stateful and not self.causal:
            raise ValueError("state and return_state need a layer built with causal=True")
        if log_decay is not None and self.local_heads == self.heads:
            raise ValueError("log_decay is for the heads that are not local, and this layer has none")
        q, k, v = self._project(x, context)
        linear_state, cache = self._split_state(state, k) if stateful else (None, {})
        if self.rotary or self.local_heads:
            real = k.new_ones(k.shape[:-2], dtype=torch.bool)
            if key_mask is not None:
                real = real & check_key_mask(arrays, key_mask, q.swapaxes(-2, -3), k.swapaxes(-2, -3))[..., 0, 0, :]
        if self.rotary:
            q, k = self._with_positions(q, k, real, cache)

        outputs, linear_heads = [], [(self.heads - self.local_heads) * t.shape[-2] // self.heads for t in (q, k, v)]
        if self.local_heads < self.heads:
            parts = [t[..., :count, :] for t, count in zip((q, k, v), linear_heads, strict=True)]
            out, linear_state = self._attend_linearly(
                *parts, key_mask=key_mask, log_decay=log_decay, state=linear_state, return_state=return_state
            )
            outputs.append(out)
        if self.local_heads:
            q, k, v = (t[..., count:, :] for t, count in zip((q, k, v), linear_heads, strict=True))
            outputs.append(self._attend_locally(q, k, v, real, cache))
        y = self._join_heads(torch.cat(outputs, -2) if len(outputs) > 1 else outputs[0])
        return (y, {**(linear_state or {}), **cache}) if return_state else y
