"""Activations, residuals and norms on panels. With tokens along the lanes, none needs a horizontal operation."""

import math

from heedful._cpu.compiler.language import helper, inline
from heedful._cpu.simd.functions import exp
from heedful._cpu.simd.memory import Floats
from heedful._cpu.simd.vectors import Vec, absolute, fma, load, maximum, minimum, splat, square_root, store
from heedful._cpu.target import LANES, PANEL
from heedful._ops.transformer.cpu.job import BlocksJob, JoinJob, NormJob
from heedful._ops.transformer.cpu.panels import Block, Features, row_of, width_of
from heedful._ops.transformer.cpu.tokens import read_entries
from heedful._ops.transformer.cpu.weights import project
from heedful._ops.transformer.spec import GELU, GELU_TANH, IDENTITY, LAYER_NORM, NO_NORM, QUICK_GELU, RELU

_TANH_SLOPE = 2 * math.sqrt(2 / math.pi)


@inline
def _gelu(x: Vec) -> Vec:
    """max(x, 0) - |x| Phi(-|x|), where log Phi(-t) is a minimax polynomial on [0, 6]. It is within 2e-7."""
    t = minimum(splat(6.0), absolute(x))
    p = fma(fma(splat(1.96410908e-05), t, splat(-0.000503942957)), t, splat(0.00550359991))
    p = fma(fma(fma(p, t, splat(-0.0368689882)), t, splat(-0.318112442)), t, splat(-0.7979135))
    return maximum(splat(0.0), x) - t * exp(fma(p, t, splat(-0.693146388)))


@inline
def activation(kind: int, x: Vec) -> Vec:
    if kind == RELU:
        return maximum(splat(0.0), x)
    if kind == GELU:
        return _gelu(x)
    # The others are all x * sigmoid(a x + b x^3).
    a = splat(-_TANH_SLOPE if kind == GELU_TANH else -1.702 if kind == QUICK_GELU else -1.0)
    b = splat(-0.044715 * _TANH_SLOPE if kind == GELU_TANH else 0.0)
    return x / (splat(1.0) + exp(minimum(splat(88.0), x * fma(x * b, x, a))))


@inline
def _activate(block: Block, hidden: Features, kind: int) -> None:
    for panel in range(block.panels):
        rows, width = row_of(hidden, panel, 0), width_of(block, panel)
        if width == PANEL:
            for index in range(0, hidden.size * PANEL, LANES):
                store(rows, index, activation(kind, load(rows, index)))
        else:
            for lane in range(0, width, LANES):
                for index in range(lane, hidden.size * PANEL, PANEL):
                    store(rows, index, activation(kind, load(rows, index)))


@helper
def activate(job: BlocksJob, block: Block, hidden: Features, first_row: int, packed: Features) -> None:
    """Apply the activation, and then the gate, which is a product of `packed`."""
    if job.activation == GELU:  # as a constant, which gives the commonest a loop with no branch in it
        _activate(block, hidden, GELU)
    elif job.activation != IDENTITY:
        _activate(block, hidden, job.activation)
    if job.gate.rows:
        gate = Features(block.gate, hidden.size)
        project(block, gate, job.gate, first_row, packed)
        for panel in range(block.panels):
            rows, factors, width = row_of(hidden, panel, 0), row_of(gate, panel, 0), width_of(block, panel)
            for start in range(0, hidden.size * PANEL, PANEL):
                for index in range(start, start + width, LANES):
                    store(rows, index, load(rows, index) * load(factors, index))


@inline
def _normalize_lanes(norm: NormJob, block: Block, target: Floats, x: Floats, count: int) -> None:
    """The variance is of the centred values, so a large mean cannot cancel it."""
    share, end, factors, terms = splat(1.0) / splat(count), count * PANEL, block.factors, block.terms
    mean = squares = splat(0.0)
    if norm.kind == LAYER_NORM:
        for index in range(0, end, PANEL):
            mean = mean + load(x, index)
        mean = mean * share
    for index in range(0, end, PANEL):
        centred = load(x, index) - mean
        squares = fma(centred, centred, squares)
    inverse, offset = splat(1.0) / square_root(fma(squares, share, splat(norm.epsilon))), norm.weight_offset
    for feature in range(count):
        unit = (load(x, feature * PANEL) - mean) * inverse
        store(target, feature * PANEL, fma(unit, splat(factors[feature] + offset), splat(terms[feature])))


@helper
def normalized(norm: NormJob, block: Block, room: Floats, x: Features, span: int) -> Features:
    """Each run of `span` features apart. The result is in `room`, which may be x's own, or without a norm, is x."""
    if norm.kind == NO_NORM:
        return x
    target = Features(room, x.size)
    read_entries(block.factors, norm.weight, 0, span, 1.0)
    read_entries(block.terms, norm.bias, 0, span, 0.0)
    for panel in range(block.panels):
        for first in range(0, x.size, span):
            for lane in range(0, width_of(block, panel), LANES):
                _normalize_lanes(norm, block, row_of(target, panel, first) + lane, row_of(x, panel, first) + lane, span)
    return target


@helper
def join_branch(join: JoinJob, block: Block, x: Features) -> None:
    branch = normalized(join.of_branch, block, block.branch, Features(block.branch, x.size), x.size)
    read_entries(block.factors, join.gain, 0, x.size, 1.0)
    for panel in range(block.panels):
        rows, changes, width = row_of(x, panel, 0), row_of(branch, panel, 0), width_of(block, panel)
        for feature in range(x.size):
            gain = splat(block.factors[feature])
            for index in range(feature * PANEL, feature * PANEL + width, LANES):
                store(rows, index, fma(load(changes, index), gain, load(rows, index)))
    normalized(join.after, block, x.start, x, x.size)


@helper
def rotate_heads(block: Block, heads: Features, head_dim: int, rotary_dim: int) -> None:
    """Of a head's first `rotary_dim` features, each in the first half turns with its like in the second."""
    half = rotary_dim // 2 * PANEL
    for panel in range(block.panels):
        cos, sin = row_of(Features(block.cos, rotary_dim), panel, 0), row_of(Features(block.sin, rotary_dim), panel, 0)
        for first in range(0, heads.size, head_dim):
            head, width = row_of(heads, panel, first), width_of(block, panel)
            for start in range(0, half, PANEL):
                for index in range(start, start + width, LANES):
                    a, b = load(head, index), load(head, half + index)
                    store(head, index, a * load(cos, index) - b * load(sin, index))
                    store(head, half + index, fma(b, load(cos, half + index), a * load(sin, half + index)))
