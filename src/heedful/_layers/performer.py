"""The Performer layer: linear heads, local heads, rotary positions, and the state that carries all three."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from heedful._core.arrays import Array, Arrays, index_dtype
from heedful._core.checks import check_array, check_sizes
from heedful._core.inputs import check_key_mask
from heedful._frameworks import framework_of
from heedful._layers.heads import Heads
from heedful._layers.rotary import rotate
from heedful._ops.attention import Window, attention
from heedful._ops.attention.options import check_window
from heedful._ops.linear import FeatureMap, linear_attention
from heedful._ops.linear.fingerprints import fingerprint_key
from heedful._ops.linear.options import check_feature_map, state_keys

State = dict[str, Array]
_DEFAULT_FEATURES, _DEFAULT_WINDOW = 256, (128, 128)


class PerformerLayer(Heads):
    def _set_options(
        self,
        arrays: Arrays,
        feature_map: FeatureMap,
        num_features: int | None,
        causal: bool,
        normalize: bool,
        redraw_interval: int | None,
        seed: int | None,
        local_heads: int,
        window: Window | None,
        rotary: bool,
        rotary_base: float,
        backend: str | None,
    ) -> None:
        heads = self.heads
        check_feature_map(feature_map)
        check_sizes(num_features=num_features, redraw_interval=redraw_interval)
        projected, group = feature_map in ("favor", "relu"), heads // self.kv_heads
        if num_features is not None and not projected:
            raise ValueError(f"num_features is for the feature maps 'favor' and 'relu', got {feature_map!r}")
        if not isinstance(local_heads, int | np.integer) or local_heads not in range(0, heads + 1, group):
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
        self.local_heads = int(local_heads)
        self.window = check_window(arrays, _DEFAULT_WINDOW if window is None else window) if local_heads else None
        self.rotary, self.rotary_base, self.seed = rotary, float(rotary_base), seed
        self.num_features = int(num_features or _DEFAULT_FEATURES) if projected else None

    def _projection_for_call(self, counts: bool) -> Array:
        """`counts` tells whether this call is one of those after which the projection may be redrawn."""
        raise NotImplementedError

    def _cos_and_sin(self, positions: Array, like: Array) -> tuple[Array, Array]:
        raise NotImplementedError

    def _empty_cache(self, k: Array) -> State:
        """The parts of a state that `linear_attention` knows nothing of."""
        arrays, batch, cache = framework_of(k), k.shape[:-3], {}

        def zeros(shape: Any, dtype: Any) -> Array:
            return arrays.xp.zeros(shape, dtype=dtype, device=arrays.device_of(k))

        if self.rotary:
            cache["positions"] = zeros(batch, index_dtype(arrays))
        if self.window is not None:
            if self.window[0] is None:
                raise ValueError(f"a state of fixed size needs a window with a left bound, got {self.window}")
            shape = (*batch, self.window[0], self.local_heads * self.kv_heads // self.heads, self.head_dim)
            cache["local_keys"], cache["local_values"] = zeros(shape, k.dtype), zeros(shape, k.dtype)
            cache["local_mask"] = zeros(shape[:-2], arrays.xp.bool)
        return cache

    def _split_state(self, state: Any, k: Array) -> tuple[State | None, State]:
        cache = self._empty_cache(k)
        if state is None:
            return None, cache
        linear = state_keys(self.feature_map, self.num_features) if self.local_heads < self.heads else []
        if linear and isinstance(state, Mapping):  # a state may lack its fingerprint
            linear += [key for key in state if key == fingerprint_key(self.feature_map, self.num_features)]
        if not isinstance(state, Mapping) or set(state) != {*linear, *cache}:
            found = list(state) if isinstance(state, Mapping) else type(state).__name__
            raise ValueError(f"state must be this layer's, a dict with the keys {[*linear, *cache]}, got {found}")
        for key, empty in cache.items():
            if state[key].shape != empty.shape:
                raise ValueError(f"state[{key!r}] must have shape {tuple(empty.shape)}, got {tuple(state[key].shape)}")
        arrays = framework_of(k)
        for key, empty in cache.items():
            part = check_array(arrays, f"state[{key!r}]", state[key], k, "x")
            cache[key] = arrays.xp.astype(part, empty.dtype, copy=False)
        return {key: state[key] for key in linear}, cache

    def _with_positions(self, q: Array, k: Array, real: Array, cache: State) -> tuple[Array, Array]:
        positions = real.cumsum(-1) - 1
        if cache:
            positions = positions + cache["positions"][..., None]
            cache["positions"] = cache["positions"] + real.sum(-1)
        angles = self._cos_and_sin(positions[..., None], q)
        return rotate(q, *angles, interleaved=False), rotate(k, *angles, interleaved=False)

    def _attend_locally(self, q: Array, k: Array, v: Array, real: Array, cache: State) -> Array:
        if cache:
            new, join = q.shape[-3], framework_of(q).xp.concat
            k, v = join([cache["local_keys"], k], axis=-3), join([cache["local_values"], v], axis=-3)
            real = join([cache["local_mask"], real], axis=-1)
            # Copies, so that the state does not keep a whole prompt's keys alive.
            cache["local_keys"], cache["local_values"] = join([k[..., new:, :, :]]), join([v[..., new:, :, :]])
            cache["local_mask"] = join([real[..., new:]])
        options: dict[str, Any] = {"causal": self.causal, "window": self.window, "backend": self.backend}
        return attention(q, k, v, key_mask=real, layout="blhd", **options)

    def _attend_linearly(self, q: Array, k: Array, v: Array, **options: Any) -> tuple[Array, State]:
        own = {name: getattr(self, name) for name in ("feature_map", "causal", "normalize", "backend")}
        # A state fits only the projection that made it.
        projection = self._projection_for_call(options["state"] is None) if self.num_features else None
        result = linear_attention(q, k, v, projection=projection, layout="blhd", **own, **options)
        return result if options["return_state"] else (result, {})

    def _compute(
        self, x: Array, context: Array, key_mask: Array, log_decay: Array, state: Any, return_state: bool
    ) -> Any:
        stateful = state is not None or return_state
        if context is not None and (self.local_heads or self.rotary):
            raise ValueError("context has no positions in common with x, so it cannot go with local_heads or rotary")
        if stateful and not self.causal:
            raise ValueError("state and return_state need a layer built with causal=True")
        if log_decay is not None and self.local_heads == self.heads:
            raise ValueError("log_decay is for the heads that are not local, and this layer has none")
        q, k, v = self._project(x, context)
        arrays = framework_of(q)
        linear_state, cache = self._split_state(state, k) if stateful else (None, {})
        if self.rotary or self.local_heads:
            real = arrays.xp.ones(k.shape[:-2], dtype=arrays.xp.bool, device=arrays.device_of(k))
            if key_mask is not None:
                real = real & check_key_mask(arrays, key_mask, q.swapaxes(-2, -3), k.swapaxes(-2, -3))[..., 0, 0, :]
        if self.rotary:
            with arrays.exact_arithmetic(q):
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
        y = self._join_heads(arrays.xp.concat(outputs, axis=-2) if len(outputs) > 1 else outputs[0])
        return (y, {**(linear_state or {}), **cache}) if return_state else y
