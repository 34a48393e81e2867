"""What the NNX layers share."""

import functools
from typing import Any

import numpy as np
from flax import nnx

from heedful._core.arrays import Array
from heedful._frameworks.jax.arrays import as_jax
from heedful._layers.heads import Heads


class MultiHead(Heads, nnx.Module):
    """`layer.train()` and `layer.eval()` set `deterministic`."""

    def __init__(self, sizes: tuple[Any, ...], bias: bool, is_random: bool, rngs: nnx.Rngs, **dtypes: Any) -> None:
        self._add_projections(functools.partial(nnx.Linear, use_bias=bias, rngs=rngs, **dtypes), *sizes)
        self.deterministic = False
        self.rngs = rngs.dropout.fork() if is_random else None

    def set_view(self, deterministic: bool | None = None) -> None:
        """For `nnx.view`.

        Args:
            deterministic: turn off dropout and redrawing.
        """
        if deterministic is not None:
            self.deterministic = deterministic

    def _heads_of(self, name: str, x: Any, projection: Any) -> Array:
        return super()._heads_of(name, as_jax(x) if isinstance(x, np.ndarray) else x, projection)

    def _with_dropout(self, rate: float, options: dict[str, Any]) -> dict[str, Any]:
        options = {"dropout": 0.0 if self.deterministic else rate, **options}
        if options["dropout"] and options.get("seed") is None and self.rngs is not None:
            options["seed"] = self.rngs()
        return options
