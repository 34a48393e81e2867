"""One description of an encoder layer, whatever its modules are called."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

NOT_PLAIN = "its weights are not plain dense memory"


class Undescribed(Exception):
    """The layer has a feature that a `Layer` cannot express. The message is a reason for the report."""


class Projection(NamedTuple):
    """A linear layer, or one of the equal parts of its rows."""

    module: Any
    part: int = 0
    parts: int = 1
    weight_name: str = "weight"
    bias_name: str = "bias"

    @property
    def weight(self) -> Tensor:
        return getattr(self.module, self.weight_name)

    @property
    def bias(self) -> Tensor | None:
        return getattr(self.module, self.bias_name)

    @property
    def rows(self) -> int:
        return self.weight.shape[0] // self.parts


class Layer(NamedTuple):
    """x += gain * attention(x), then x += gain * mlp(x), each with a norm before it or after it. None is no norm."""

    attention: Any  # the module, whose flags and config tell how it attends
    qkvo: tuple[Projection, ...]
    head_dim: int
    scale: float
    mlp: tuple[Projection, Callable[[Tensor], Tensor], Projection]  # up, the activation, down
    norms: tuple[Any, Any]
    dropouts: tuple[float, float, float, float]  # of the weights, the attention's output, the MLP's middle, its output
    pre_norm: bool = False  # a trial decides it, and the next
    returns_tuple: bool = False
    gate: Projection | None = None  # a second way up, which multiplies the activation
    gains: tuple[Tensor | None, Tensor | None] = (None, None)
    head_norms: tuple[Any, Any] = (None, None)  # of each head's queries and keys
    branch_norms: tuple[Any, Any] = (None, None)  # of each branch's output
    is_rotary: bool = False
    clamps_float16: bool = False
    beside: tuple[nn.Module, ...] = ()  # modules with weights that its caller applies

    @property
    def projections(self) -> list[Projection]:
        return [*self.qkvo, self.mlp[0], self.mlp[2], *([] if self.gate is None else [self.gate])]

    def weights(self) -> Iterator[Tensor]:
        """All that the description accounts for."""
        modules = *(each.module for each in self.projections), *self.norms, *self.head_norms, *self.branch_norms
        for module in (*modules, *self.beside):
            yield from () if module is None else module.parameters()
        yield from (gain for gain in self.gains if gain is not None)
