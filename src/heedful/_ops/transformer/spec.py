"""A layer as the kernels' plans know it. Arrays appear by name, and None stands for one that is absent."""

from typing import NamedTuple

ACTIVATIONS = "identity", "relu", "gelu", "gelu_tanh", "quick_gelu", "silu"
IDENTITY, RELU, GELU, GELU_TANH, QUICK_GELU, SILU = range(len(ACTIVATIONS))
NO_NORM, LAYER_NORM, RMS_NORM = range(3)


class Norm(NamedTuple):
    kind: int = NO_NORM
    epsilon: float = 0.0
    weight_offset: float = 0.0  # added to each weight, as in Gemma
    weight: str | None = None
    bias: str | None = None


class Weights(NamedTuple):
    """Some rows of a linear layer."""

    rows: int = 0
    first_row: int = 0
    weight: str | None = None
    scales: str | None = None  # of each row, if the weights are int8
    bias: str | None = None
    is_transposed: bool = False  # the array is (inputs, outputs)
    is_dense: bool = True  # along its last axis
    spacing: int = 1  # they are one head in this many


class Half(NamedTuple):
    """x = after(x + gain * of_branch(branch(before(x)))), where the branch is the attention or the MLP."""

    before: Norm
    of_branch: Norm
    gain: str | None
    after: Norm


class Widths(NamedTuple):
    dim: int
    heads: int
    kv_heads: int
    head_dim: int
    hidden: int


class CrossSpec(NamedTuple):
    """An attention between the two halves, to keys and values that have already been projected."""

    half: Half
    q: Weights
    o: Weights
    scale: float


class RecurrentSpec(NamedTuple):
    """The gated delta rule, in place of attention. The layer's `heads` are v's, and its `kv_heads` those of q and k."""

    key_dim: int
    taps: str  # (channels of q, k and v, 1, width): a causal convolution, which the activation follows
    width: int
    beta: Weights  # before a sigmoid
    decay: Weights  # the log decay is -exp(log_rates) * softplus(this + decay_bias)
    log_rates: str
    decay_bias: str
    norm: Norm  # of each head's output


class LayerSpec(NamedTuple):
    sizes: Widths
    halves: tuple[Half, Half]
    qkvo: tuple[Weights, ...]
    head_norms: tuple[Norm, Norm]  # of each head's queries and keys
    scale: float
    up: Weights
    gate: Weights  # multiplies the activation
    down: Weights
    activation: int
    softcap: float | None = None
    cross: CrossSpec | None = None
    output_gate: Weights = Weights()  # its sigmoid multiplies attention's output; its SiLU, the delta rule's
    recurrent: RecurrentSpec | None = None

    def stacks_with(self, other: "LayerSpec") -> bool:
        """Whether the two can share their scratch arrays."""
        if self.recurrent and other.recurrent:
            return self.sizes == other.sizes and self.recurrent.key_dim == other.recurrent.key_dim
        if self.recurrent or other.recurrent:
            return (self.sizes.dim, self.sizes.hidden) == (other.sizes.dim, other.sizes.hidden)
        return self.sizes == other.sizes
