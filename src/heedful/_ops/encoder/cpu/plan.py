"""What the encoder kernels are told, and the host's side of them. All arrays are float32, with one or two axes."""

from collections.abc import Mapping
from typing import NamedTuple

from heedful._core.operands import ArrayType
from heedful._core.strides import ceil_div
from heedful._cpu.runtime.jobs import Job, Operand
from heedful._cpu.runtime.kernel import Kernel
from heedful._cpu.runtime.layouts import result
from heedful._cpu.runtime.programs import Program, Stage
from heedful._cpu.target import PANEL

HEAD = Kernel("heedful._ops.encoder.cpu.layer", "encoder_head")
TAIL = Kernel("heedful._ops.encoder.cpu.layer", "encoder_tail")
ACTIVATIONS = "relu", "gelu", "gelu_tanh", "quick_gelu", "silu"
RELU, GELU, GELU_TANH, QUICK_GELU, SILU = range(len(ACTIVATIONS))
_BLOCK_TOKENS = 192  # each block reads all the weights once, and should itself stay in the second-level cache


class LayerSizes(NamedTuple):
    tokens: int
    dim: int
    inner: int  # heads x head size
    hidden: int
    activation: int
    pre_norm: bool
    centered: bool  # a norm subtracts the mean; if not, it is an RMS norm
    first_epsilon: float
    second_epsilon: float


class LayerJob(Job):
    tokens: int
    dim: int
    inner: int
    hidden: int
    activation: int
    pre_norm: bool
    centered: bool
    first_epsilon: float
    second_epsilon: float
    blocks: int
    panels: int  # in the largest block

    x: Operand
    places: Operand  # each token's row in x and in the tail's `out`; without it, all rows are tokens
    attended: Operand
    out: Operand  # of the head: q, k and v side by side
    first_norm: Operand
    first_norm_bias: Operand
    second_norm: Operand
    second_norm_bias: Operand
    q: Operand
    q_bias: Operand
    k: Operand
    k_bias: Operand
    v: Operand
    v_bias: Operand
    o: Operand
    o_bias: Operand
    up: Operand
    up_bias: Operand
    gate: Operand  # multiplies the activation
    gate_bias: Operand
    down: Operand
    down_bias: Operand
    first_gain: Operand  # scales a branch before it joins the residual
    second_gain: Operand


def plan_half(types: Mapping[str, ArrayType], threads: int, kernel: Kernel, sizes: LayerSizes) -> Program:
    """Its result is "out". The caller has checked the arrays against the sizes."""
    panels = ceil_div(sizes.tokens, PANEL)
    blocks = min(ceil_div(panels, threads * ceil_div(_BLOCK_TOKENS, PANEL)) * threads, panels)
    job = LayerJob(**sizes._asdict(), blocks=blocks, panels=ceil_div(panels, blocks))
    columns = 3 * sizes.inner if kernel is HEAD else sizes.inner + 2 * sizes.hidden
    out = result((sizes.tokens, columns)) if kernel is HEAD else result(types["x"].shape, zeroed="places" in types)
    return Program(
        [Stage(kernel, job, blocks, 2 * sizes.dim * columns * ceil_div(panels, blocks) * PANEL)], {"out": out}, threads
    )
