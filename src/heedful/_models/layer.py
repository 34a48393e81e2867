"""One description of an encoder's or a decoder's layer, whatever its modules are called."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from heedful._models.patches import original_class

NOT_PLAIN = "its weights are not plain dense memory"


class Undescribed(Exception):
    """The layer has a feature that a `Layer` cannot express. The message is a reason for the report."""


def is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is (inputs, outputs)."""
    kind = original_class(module)
    return kind.__name__ == "Conv1D" and kind.__module__ == "transformers.pytorch_utils"


class Projection(NamedTuple):
    """A linear layer; or with its rows in equal parts, `span` of those. With `heads`, each head has all the parts."""

    module: Any
    part: int = 0
    parts: int = 1
    weight_name: str = "weight"
    bias_name: str = "bias"
    span: int = 1
    heads: int = 1

    @property
    def weight(self) -> Tensor:
        return getattr(self.module, self.weight_name)

    @property
    def bias(self) -> Tensor | None:
        return getattr(self.module, self.bias_name)

    @property
    def is_transposed(self) -> bool:
        return is_conv1d(self.module)

    @property
    def matrix(self) -> Tensor:
        """(outputs, inputs)."""
        return self.weight.T if self.is_transposed else self.weight

    @property
    def first_row(self) -> int:
        return self.matrix.shape[0] // self.heads // self.parts * self.part

    @property
    def rows(self) -> int:
        return self.matrix.shape[0] // self.parts * self.span


class Cross(NamedTuple):
    """A decoder's attention to its encoder. It comes between the layer's halves, and its norm stands as theirs do."""

    attention: Any
    qkvo: tuple[Projection, ...]
    scale: float
    norm: Any


class Recurrent(NamedTuple):
    """The gated delta rule, in place of attention. The layer's `head_dim` is v's."""

    key_dim: int
    convolution: Any  # over q, k and v, before the MLP's activation
    beta: Projection  # before a sigmoid
    decay: Projection  # the log decay is -exp(log_rates) * softplus(this + decay_bias)
    log_rates: Tensor
    decay_bias: Tensor
    norm: Any  # of each head's output; it also applies the output gate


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
    may_turn_part: bool = False  # of each head, as wide as the rotary tables are
    clamps_float16: bool = False
    beside: tuple[nn.Module, ...] = ()  # modules with weights that its caller applies
    is_decoder: bool = False
    softcap: float | None = None  # of the scores; a trial decides whether it is applied
    cross: Cross | None = None
    output_gate: Projection | None = None  # its sigmoid multiplies attention's output
    recurrent: Recurrent | None = None

    @property
    def projections(self) -> list[Projection]:
        return [
            *self.qkvo,
            self.mlp[0],
            self.mlp[2],
            *(each for each in (self.gate, self.output_gate) if each is not None),
            *((self.recurrent.beta, self.recurrent.decay) if self.recurrent else ()),
            *(self.cross.qkvo if self.cross else ()),
        ]

    def weights(self) -> Iterator[Tensor]:
        """All that the description accounts for."""
        modules = *(each.module for each in self.projections), *self.norms, *self.head_norms, *self.branch_norms
        for module in (*modules, *self.beside, self.cross and self.cross.norm):
            yield from () if module is None else module.parameters()
        yield from (gain for gain in self.gains if gain is not None)
        if own := self.recurrent:
            yield from (*own.convolution.parameters(), own.log_rates, own.decay_bias, *own.norm.parameters())
