"""The biases that are one rule for all the queries and keys."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from heedful._ops.attention import attention, attention_weights

TOP_LEFT: dict[str, Any] = {"causal": True, "q_offset": 0}
BOTTOM_RIGHT: dict[str, Any] = {"causal": True}


def last_keys(window_size: int) -> dict[str, Any]:
    """xformers' window size counts the query itself."""
    if window_size < 1:
        raise ValueError(f"window_size must be at least 1, got {window_size}")
    return {"window": (window_size - 1, 0)}


class AttentionBias:
    def _rule(self) -> dict[str, Any]:
        """The options of `heedful.attention` for one block."""
        raise TypeError(f"attn_bias must be a tensor or one of xformers' own biases, got {type(self).__name__}")

    def _blocks(self, queries: int, keys: int) -> list[tuple[slice, Any]]:
        return [(slice(0, queries), slice(0, keys))]

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        return attention(q, k, v, layout="blhd", **self._rule(), **options)

    def to(self, device: torch.device | str) -> Self:
        return self

    def materialize(
        self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: torch.device | str = "cpu"
    ) -> Tensor:
        """The additive mask, for looking at."""
        dense, rule = torch.full(shape[-2:], -math.inf, dtype=dtype, device=device), self._rule()
        bias = rule.pop("bias", 0)
        for rows, columns in self._blocks(*shape[-2:]):
            block = dense[rows, columns]
            q, k = (torch.zeros(1, count, 1, device=device) for count in block.shape)
            dense[rows, columns] = block.masked_fill(attention_weights(q, k, **rule)[0] > 0, 0)
        return (dense + bias).expand(shape)


class LowerTriangularMask(AttentionBias):
    def __init__(self, device: torch.device | str | None = None) -> None:
        """It holds no tensor, so it serves every device."""

    def _rule(self) -> dict[str, Any]:
        return {**TOP_LEFT}

    def add_bias(self, bias: Tensor) -> "LowerTriangularMaskWithTensorBias":
        return LowerTriangularMaskWithTensorBias(bias)


class LowerTriangularMaskWithTensorBias(LowerTriangularMask):
    def __init__(self, bias: Tensor) -> None:
        self._bias = bias

    def _rule(self) -> dict[str, Any]:
        return {**TOP_LEFT, "bias": self._bias}

    def to(self, device: torch.device | str) -> Self:
        return type(self)(self._bias.to(device))


class LowerTriangularFromBottomRightMask(AttentionBias):
    def _rule(self) -> dict[str, Any]:
        return {**BOTTOM_RIGHT}

    def make_local_attention(self, window_size: int) -> "LowerTriangularFromBottomRightLocalAttentionMask":
        return LowerTriangularFromBottomRightLocalAttentionMask(window_size)


@dataclass
class LowerTriangularFromBottomRightLocalAttentionMask(LowerTriangularFromBottomRightMask):
    _window_size: int

    def _rule(self) -> dict[str, Any]:
        return last_keys(self._window_size)


@dataclass
class LocalAttentionFromBottomRightMask(AttentionBias):
    window_left: int
    window_right: int

    def _rule(self) -> dict[str, Any]:
        return {"window": (self.window_left, self.window_right)}
