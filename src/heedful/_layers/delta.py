"""What the delta rule's layers compute, in any framework."""

from collections.abc import Callable
from typing import Any

from heedful._core.arrays import Array
from heedful._core.checks import check_flag
from heedful._frameworks import framework_of
from heedful._layers.heads import Heads
from heedful._ops.attention.reference import widen
from heedful._ops.delta import delta_attention

_DECAYS = None, "token", "channel"


class DeltaLayer(Heads):
    def _set_options(
        self, linear: Callable[[int, int], Any], decay: Any, negative_eigenvalues: Any, backend: Any
    ) -> None:
        if decay not in _DECAYS:
            raise ValueError(f"decay must be None, 'token' or 'channel', got {decay!r}")
        self.decay, self.backend = decay, backend
        self.negative_eigenvalues = check_flag("negative_eigenvalues", negative_eigenvalues)
        self.beta_proj = linear(self.q_proj.in_features, self.heads)
        if decay:
            self.decay_proj = linear(self.q_proj.in_features, self.heads * (self.head_dim if decay == "channel" else 1))

    def _compute(self, x: Array, key_mask: Any, cu_seqlens: Any, state: Any, return_state: bool) -> Any:
        q, k, v = self._project(x, None)
        arrays = framework_of(q)
        xp, options = arrays.xp, {"key_mask": key_mask, "cu_seqlens": cu_seqlens, "state": state}
        beta = (1 + xp.tanh(widen(arrays, self.beta_proj(x)) / 2)).mT * (1.0 if self.negative_eigenvalues else 0.5)
        if self.decay:
            gates = widen(arrays, self.decay_proj(x))
            gates = gates.reshape((*x.shape[:-1], self.heads, gates.shape[-1] // self.heads)).swapaxes(-2, -3)
            # At first the heads remember from about ten tokens to about a thousand.
            shifts = xp.linspace(-2.3, -6.9, self.heads, dtype=gates.dtype, device=arrays.device_of(q))
            decays = -xp.logaddexp(gates + shifts.reshape((*[1] * (q.ndim - 3), -1, 1, 1)), xp.zeros_like(gates))
            options |= {"channel_log_decay": decays} if self.decay == "channel" else {"log_decay": decays[..., 0]}
        return self._join_heads(
            delta_attention(
                q,
                k,
                v,
                beta,
                **options,
                normalize_qk=True,
                return_state=return_state,
                layout="blhd",
                backend=self.backend,
            )
        )
