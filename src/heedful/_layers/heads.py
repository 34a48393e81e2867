"""What the layers share: the projections into heads and out of them."""

from collections.abc import Callable
from typing import Any

from heedful._core.arrays import Array
from heedful._core.checks import check_sizes, type_name


def check_dropout(dropout: float) -> float:
    if not 0 <= dropout <= 1:
        raise ValueError(f"dropout must be a probability in [0, 1], got {dropout}")
    return dropout


class Heads:
    def _add_projections(
        self,
        linear: Callable[[int, int], Any],
        dim: int,
        heads: int,
        kv_heads: int | None,
        head_dim: int | None,
        context_dim: int | None,
    ) -> None:
        check_sizes(dim=dim, heads=heads, kv_heads=kv_heads, head_dim=head_dim, context_dim=context_dim)
        # NumPy's narrow integers would overflow in the products below.
        dim, heads, kv_heads, context_dim = int(dim), int(heads), int(kv_heads or heads), int(context_dim or dim)
        if head_dim is None and dim % heads:
            raise ValueError(f"heads must divide dim, got {heads} and {dim}; or pass head_dim")
        if heads % kv_heads:
            raise ValueError(f"kv_heads must divide heads, got {kv_heads} and {heads}")
        self.heads, self.kv_heads, self.head_dim = heads, kv_heads, int(head_dim or dim // heads)
        self.q_proj = linear(dim, heads * self.head_dim)
        self.k_proj = linear(context_dim, self.kv_heads * self.head_dim)
        self.v_proj = linear(context_dim, self.kv_heads * self.head_dim)
        self.out_proj = linear(heads * self.head_dim, dim)

    def _check_input(self, name: str, x: Any) -> None:
        if not hasattr(x, "ndim"):
            raise TypeError(f"{name} must be an array, got {type_name(x)}")

    def _heads_of(self, name: str, x: Any, projection: Any) -> Array:
        self._check_input(name, x)
        if x.ndim < 2 or x.shape[-1] != projection.in_features:
            raise ValueError(f"{name} must be (*batch, length, {projection.in_features}), got {tuple(x.shape)}")
        return projection(x).reshape((*x.shape[:-1], projection.out_features // self.head_dim, self.head_dim))

    def _project(self, x: Array, context: Array | None) -> tuple[Array, Array, Array]:
        """q, k and v as (*batch, length, heads, dim)."""
        source = ("x", x) if context is None else ("context", context)
        q = self._heads_of("x", x, self.q_proj)
        return q, self._heads_of(*source, self.k_proj), self._heads_of(*source, self.v_proj)

    def _join_heads(self, result: Any) -> Any:
        """Project an output; what comes with it in a tuple passes through."""
        if isinstance(result, tuple):
            return self._join_heads(result[0]), *result[1:]
        return self.out_proj(result.reshape((*result.shape[:-2], self.heads * self.head_dim)))
