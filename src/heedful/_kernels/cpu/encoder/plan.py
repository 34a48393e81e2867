"""What the encoder kernels are told, and the host's side of them. All arrays are float32, with one or two axes."""

import functools
from typing import Any, NamedTuple

from heedful._kernels.cpu.jobs import ABSENT, Operand, operands, pack
from heedful._kernels.cpu.kernel import Kernel
from heedful._kernels.cpu.launch import PLANS_KEPT, Plan, run
from heedful._kernels.cpu.layouts import Memory, ceil_div, layout_key, layouts_of
from heedful._kernels.cpu.target import PANEL
from heedful._spec.arrays import Array

HEAD = Kernel("heedful._kernels.cpu.encoder.layer", "encoder_head")
TAIL = Kernel("heedful._kernels.cpu.encoder.layer", "encoder_tail")
ACTIVATIONS = "relu", "gelu", "gelu_tanh", "quick_gelu", "silu"
RELU, GELU, GELU_TANH, QUICK_GELU, SILU = range(len(ACTIVATIONS))
_BLOCK_TOKENS = 192  # each block reads all the weights once, and should itself stay in the second-level cache


class LayerJob(NamedTuple):
    tokens: int
    dim: int
    inner: int  # heads x head size
    hidden: int
    activation: int
    pre_norm: bool
    centered: bool  # a norm subtracts the mean; if not, it is an RMS norm
    first_epsilon: float
    second_epsilon: float
    blocks: int = 0
    panels: int = 0  # in the largest block

    x: Operand = ABSENT
    places: Operand = ABSENT  # each token's row in x and in the tail's `out`; without it, all rows are tokens
    attended: Operand = ABSENT
    out: Operand = ABSENT  # of the head: q, k and v side by side
    first_norm: Operand = ABSENT
    first_norm_bias: Operand = ABSENT
    second_norm: Operand = ABSENT
    second_norm_bias: Operand = ABSENT
    q: Operand = ABSENT
    q_bias: Operand = ABSENT
    k: Operand = ABSENT
    k_bias: Operand = ABSENT
    v: Operand = ABSENT
    v_bias: Operand = ABSENT
    o: Operand = ABSENT
    o_bias: Operand = ABSENT
    up: Operand = ABSENT
    up_bias: Operand = ABSENT
    gate: Operand = ABSENT  # multiplies the activation
    gate_bias: Operand = ABSENT
    down: Operand = ABSENT
    down_bias: Operand = ABSENT
    first_gain: Operand = ABSENT  # scales a branch before it joins the residual
    second_gain: Operand = ABSENT


_ARRAYS = LayerJob._fields[LayerJob._fields.index("x") :]


@functools.lru_cache(PLANS_KEPT)
def _plan(kernel: Kernel, job: LayerJob, raw_layouts: tuple[Any, ...], threads: int) -> Plan:
    panels = ceil_div(job.tokens, PANEL)
    blocks = min(ceil_div(panels, threads * ceil_div(_BLOCK_TOKENS, PANEL)) * threads, panels)
    job = job._replace(blocks=blocks, panels=ceil_div(panels, blocks))
    job = job._replace(**operands(dict(zip(_ARRAYS, layouts_of(raw_layouts), strict=True))))
    columns = 3 * job.inner if kernel is HEAD else job.inner + 2 * job.hidden
    return Plan(kernel, [], [pack(job)], blocks, 2 * job.dim * columns * job.panels * PANEL, threads)


def run_half(kernel: Kernel, job: LayerJob, arrays: dict[str, Array], memory: Memory) -> None:
    """Fill `arrays["out"]`. The job has the sizes and no operands; the caller has checked the arrays against them."""
    ordered = [arrays.get(name) for name in _ARRAYS]
    run(_plan(kernel, job, layout_key(ordered, memory), memory.threads()), ordered, memory)
