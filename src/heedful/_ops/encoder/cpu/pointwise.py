"""Activations, residuals and norms on panels. With tokens along the lanes, none needs a horizontal operation."""

import math

from heedful._cpu.compiler.language import helper, inline
from heedful._cpu.runtime.jobs import Operand
from heedful._cpu.simd.functions import exp
from heedful._cpu.simd.memory import Floats
from heedful._cpu.simd.vectors import Vec, absolute, fma, load, maximum, minimum, splat, square_root, store
from heedful._cpu.target import LANES, PANEL
from heedful._ops.encoder.cpu.panels import Block, entry
from heedful._ops.encoder.cpu.plan import GELU, GELU_TANH, QUICK_GELU, RELU, LayerJob

_TANH_SLOPE = 2 * math.sqrt(2 / math.pi)


@inline
def _gelu(x: Vec) -> Vec:
    """max(x, 0) - |x| Phi(-|x|), where log Phi(-t) is a minimax polynomial on [0, 6]. It is within 2e-7."""
    t = minimum(splat(6.0), absolute(x))
    p = fma(fma(splat(1.96410908e-05), t, splat(-0.000503942957)), t, splat(0.00550359991))
    p = fma(fma(fma(p, t, splat(-0.0368689882)), t, splat(-0.318112442)), t, splat(-0.7979135))
    return maximum(splat(0.0), x) - t * exp(fma(p, t, splat(-0.693146388)))


@helper
def activate(job: LayerJob, block: Block, size: int) -> None:
    """Apply the activation to `block.hidden`, and then the gate."""
    hidden, end, kind = block.hidden, block.panels * size * PANEL, job.activation
    if kind == RELU:
        for index in range(0, end, LANES):
            store(hidden, index, maximum(splat(0.0), load(hidden, index)))
    elif kind == GELU:
        for index in range(0, end, LANES):
            store(hidden, index, _gelu(load(hidden, index)))
    else:  # the others are all x * sigmoid(a x + b x^3)
        a = splat(-_TANH_SLOPE if kind == GELU_TANH else -1.702 if kind == QUICK_GELU else -1.0)
        b = splat(-0.044715 * _TANH_SLOPE if kind == GELU_TANH else 0.0)
        for index in range(0, end, LANES):
            x = load(hidden, index)
            store(hidden, index, x / (splat(1.0) + exp(minimum(splat(88.0), x * fma(x * b, x, a)))))
    if job.gate.given:
        for index in range(0, end, LANES):
            store(hidden, index, load(hidden, index) * load(block.gate, index))


@helper
def add_branch(job: LayerJob, block: Block, gain: Operand) -> None:
    x, branch = block.x, block.branch
    for panel in range(block.panels):
        for feature in range(job.dim):
            factor, start = splat(entry(gain, feature, 1.0)), (panel * job.dim + feature) * PANEL
            for index in range(start, start + PANEL, LANES):
                store(x, index, fma(load(branch, index), factor, load(x, index)))


@helper
def normalize(job: LayerJob, block: Block, target: Floats, weight: Operand, bias: Operand, epsilon: float) -> None:
    """The norm of `block.x`. The variance is of the centred values, so a large mean cannot cancel it."""
    x, dim, share = block.x, job.dim, splat(1.0) / splat(job.dim)
    for panel in range(block.panels):
        for first in range(panel * dim * PANEL, (panel * dim + 1) * PANEL, LANES):
            mean = squares = splat(0.0)
            if job.centered:
                for feature in range(dim):
                    mean = mean + load(x, first + feature * PANEL)
                mean = mean * share
            for feature in range(dim):
                centred = load(x, first + feature * PANEL) - mean
                squares = fma(centred, centred, squares)
            inverse = splat(1.0) / square_root(fma(squares, share, splat(epsilon)))
            for feature in range(dim):
                index = first + feature * PANEL
                unit = (load(x, index) - mean) * inverse
                store(target, index, fma(unit, splat(entry(weight, feature, 1.0)), splat(entry(bias, feature, 0.0))))
