"""What the layers share: the projections into heads and out of them."""

from typing import Any

from torch import Tensor, nn

from heedful._spec.checks import check_sizes


def check_dropout(dropout: float) -> float:
    if not 0 <= dropout <= 1:
        raise ValueError(f"dropout must be a probability in [0, 1], got {dropout}")
    return dropout


class MultiHead(nn.Module):
    """`load_state_dict` also takes the weights of a `torch.nn.MultiheadAttention`."""

    _SHOWN: tuple[str, ...] = ()  # the options that `repr` lists when they are set

    def __init__(
        self, dim: int, heads: int, kv_heads: int | None, head_dim: int | None, context_dim: int | None, **linear: Any
    ) -> None:
        super().__init__()
        check_sizes(dim=dim, heads=heads, kv_heads=kv_heads, head_dim=head_dim, context_dim=context_dim)
        if head_dim is None and dim % heads:
            raise ValueError(f"heads must divide dim, got {heads} and {dim}; or pass head_dim")
        if heads % (kv_heads or heads):
            raise ValueError(f"kv_heads must divide heads, got {kv_heads} and {heads}")
        self.heads, self.kv_heads, self.head_dim = heads, kv_heads or heads, head_dim or dim // heads
        self.q_proj = nn.Linear(dim, heads * self.head_dim, **linear)
        self.k_proj = nn.Linear(context_dim or dim, self.kv_heads * self.head_dim, **linear)
        self.v_proj = nn.Linear(context_dim or dim, self.kv_heads * self.head_dim, **linear)
        self.out_proj = nn.Linear(heads * self.head_dim, dim, **linear)

    def _heads_of(self, name: str, x: Any, projection: nn.Linear) -> Tensor:
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
        if x.ndim < 2 or x.shape[-1] != projection.in_features:
            raise ValueError(f"{name} must be (*batch, length, {projection.in_features}), got {tuple(x.shape)}")
        return projection(x).unflatten(-1, (projection.out_features // self.head_dim, self.head_dim))

    def _project(self, x: Tensor, context: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """q, k and v as (*batch, length, heads, dim)."""
        source = ("x", x) if context is None else ("context", context)
        q = self._heads_of("x", x, self.q_proj)
        return q, self._heads_of(*source, self.k_proj), self._heads_of(*source, self.v_proj)

    def _join_heads(self, result: Any) -> Any:
        """Project an output; what comes with it in a tuple passes through."""
        if isinstance(result, tuple):
            return self.out_proj(result[0].flatten(-2)), *result[1:]
        return self.out_proj(result.flatten(-2))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        # PyTorch passes a copy of the caller's dict, and loads the projections from it afterwards.
        for kind in "weight", "bias":
            if f"{prefix}in_proj_{kind}" in state_dict:
                for name, part in zip("qkv", state_dict.pop(f"{prefix}in_proj_{kind}").chunk(3), strict=True):
                    state_dict[f"{prefix}{name}_proj.{kind}"] = part.clone()
        for name in "qkv":
            if f"{prefix}{name}_proj_weight" in state_dict:
                state_dict[f"{prefix}{name}_proj.weight"] = state_dict.pop(f"{prefix}{name}_proj_weight")
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def extra_repr(self) -> str:
        names = "heads", "kv_heads", "head_dim", *self._SHOWN
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names if getattr(self, name))
