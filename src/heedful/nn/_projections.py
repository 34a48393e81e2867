"""What the PyTorch layers share."""

import functools
from typing import Any

from torch import Tensor, nn

from heedful._layers.heads import Heads


class MultiHead(Heads, nn.Module):
    """`load_state_dict` also takes the weights of a `torch.nn.MultiheadAttention`."""

    _SHOWN: tuple[str, ...] = ()  # the options that `repr` lists when they are set

    def __init__(
        self, dim: int, heads: int, kv_heads: int | None, head_dim: int | None, context_dim: int | None, **linear: Any
    ) -> None:
        super().__init__()
        self._add_projections(functools.partial(nn.Linear, **linear), dim, heads, kv_heads, head_dim, context_dim)

    def _check_input(self, name: str, x: Any) -> None:
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")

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
