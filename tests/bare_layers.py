"""The kernels of whole layers against a float64 formula, on each product."""

import functools
import math

import ml_dtypes  # noqa: F401  # it teaches NumPy the name "bfloat16"
import numpy as np
from bare_products import MIXING, InElements

from heedful._cpu.products.choice import PRODUCTS, ROTATED, int8_format, product_for
from heedful._ops.transformer import spec
from heedful._ops.transformer.cpu.attending import Cached
from heedful._ops.transformer.cpu.plan import FEW_TOKENS, Division, rounded_up
from heedful._ops.transformer.cpu.scratch import Batch
from heedful._ops.transformer.cpu.stack import Attending, layer_kind, stack_image
from heedful._ops.transformer.spec import Half, LayerSpec, Norm, RecurrentSpec, Weights, Widths

SIZES = DIM, HEADS, KV_HEADS, HEAD_DIM, HIDDEN = Widths(128, 4, 2, 32, 192)
SAMPLES, CACHED, TAPS, EPSILON = 2, 9, 4, 1e-6
# Of the output's norm. int8 also rounds its activations, which the formula does not.
TOLERANCES = {"float32": 1e-5, "bfloat16": 2e-2, "int8": 3e-2}


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def silu(x):
    return x * sigmoid(x)


def gelu(x):
    return x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2


def by_heads(x):
    return x.reshape(*x.shape[:2], -1, HEAD_DIM).swapaxes(1, 2)


def joined_heads(x):
    return x.swapaxes(1, 2).reshape(SAMPLES, x.shape[2], -1)


def attention(q, k, v, causal):
    k, v = (x.repeat(HEADS // KV_HEADS, 1) for x in (k, v))
    weights = np.exp(q @ k.mT / math.sqrt(HEAD_DIM))
    weights = np.tril(weights, k.shape[2] - q.shape[2]) if causal else weights
    return weights @ v / weights.sum(-1, keepdims=True)


def delta_rule(q, k, v, beta, decay, state):
    q, k = ((x / np.sqrt((x * x).sum(-1, keepdims=True) + EPSILON)).repeat(HEADS // KV_HEADS, 1) for x in (q, k))
    outputs = []
    for token in range(q.shape[2]):
        query, key, value = (x[:, :, token, None] for x in (q, k, v))
        state = state * decay[:, token, :, None, None]
        state = state + key.mT * beta[:, token, :, None, None] * (value - key @ state)
        outputs.append(query @ state / math.sqrt(HEAD_DIM))
    return np.concatenate(outputs, 2)


class Layer:
    """Random arrays, both as the kernels take them and in float64. A subclass describes and computes one family."""

    def __init__(self, product, length):
        self.product, self.length, self.random = product, length, np.random.default_rng(0)
        self.dtype = "bfloat16" if product == "bfloat16" else "float32"
        self.stored, self.exact, self.call_arrays = {}, {None: 0.0}, []

    def draw(self, *shape, scale=1.0):
        return (scale * self.random.standard_normal(shape)).astype(self.dtype)

    def keep(self, array):
        name = f"w{len(self.stored)}"
        self.stored[name], self.exact[name] = array, array.astype(float)
        return name

    def weights(self, rows, columns=DIM, has_bias=False):
        bias = self.keep(self.draw(rows)) if has_bias else None
        if self.product != "int8":
            return Weights(rows, 0, self.keep(self.draw(rows, columns, scale=columns**-0.5)), None, bias)
        levels, offset = int8_format()
        mixed = self.random.integers(-levels, levels + 1, (rows, columns))
        scales = (self.random.uniform(1, 2, rows) / (levels * math.sqrt(MIXING[0].sum() * columns))).astype(np.float32)
        name = self.keep((mixed + offset).astype(np.uint8))
        self.exact[name] = (mixed.reshape(-1, ROTATED) @ MIXING).reshape(mixed.shape) * scales[:, None]
        return Weights(rows, 0, name, self.keep(scales), bias)

    def norm(self, kind, size=DIM):
        bias = self.keep(self.draw(size, scale=0.2)) if kind == spec.LAYER_NORM else None
        return Norm(kind, EPSILON, 0.0, self.keep(self.random.uniform(0.5, 1.5, size).astype(self.dtype)), bias)

    def qkvo(self, heads, has_bias=False):
        qkv = (self.weights(count * HEAD_DIM, DIM, has_bias) for count in heads)
        return *qkv, self.weights(DIM, HEADS * HEAD_DIM, has_bias)

    def llama(self, heads, **fields):
        halves = tuple(Half(self.norm(spec.RMS_NORM), Norm(), None, Norm()) for _ in range(2))
        mlp = self.weights(HIDDEN), self.weights(HIDDEN), self.weights(DIM, HIDDEN), spec.SILU
        return LayerSpec(SIZES, halves, self.qkvo(heads), (Norm(), Norm()), HEAD_DIM**-0.5, *mlp, **fields)

    def linear(self, weights, x):
        return x @ self.exact[weights.weight].T + self.exact[weights.bias]

    def normed(self, norm, x):
        if norm.kind == spec.NO_NORM:
            return x
        x = x - x.mean(-1, keepdims=True) if norm.kind == spec.LAYER_NORM else x
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + EPSILON) * self.exact[norm.weight] + self.exact[norm.bias]

    def formula(self, x):
        layer, (first, second) = self.spec, self.spec.halves
        x = self.normed(first.after, x + self.linear(layer.qkvo[3], self.mixed(self.normed(first.before, x))))
        given = self.normed(second.before, x)
        wide = {spec.GELU: gelu, spec.SILU: silu}[layer.activation](self.linear(layer.up, given))
        wide = wide * self.linear(layer.gate, given) if layer.gate.rows else wide
        return self.normed(second.after, x + self.linear(layer.down, wide))

    def on_kernels(self, x):
        tokens, out = SAMPLES * self.length, np.full_like(x, np.nan)
        is_few = tokens <= FEW_TOKENS
        rounded, product = int if is_few else rounded_up, "int8" if self.product == "int8" else product_for(self.dtype)
        kind = layer_kind(self.spec, tuple((name, each.dtype.name, each.ndim) for name, each in self.stored.items()))
        batch = Batch(self.dtype, SAMPLES, rounded(self.length), False)
        image = stack_image((kind,), (self.attending,), batch, Division(rounded(tokens), 2, product, is_few))
        places = np.argwhere(np.ones(x.shape[:2])).astype(np.int64, order="C")
        bounds = np.tile(np.array([0, self.length], np.int64), (SAMPLES, 1, 1, 1))
        InElements().run(image, [x, out, places, bounds, *self.stored.values(), *self.call_arrays], tokens)
        return out


class Encoder(Layer):
    """As BERT's."""

    def describe(self):
        halves = tuple(Half(Norm(), Norm(), None, self.norm(spec.LAYER_NORM)) for _ in range(2))
        mlp = self.weights(HIDDEN, DIM, True), Weights(), self.weights(DIM, HIDDEN, True), spec.GELU
        qkvo = self.qkvo((HEADS, KV_HEADS, KV_HEADS), has_bias=True)
        self.spec = LayerSpec(SIZES, halves, qkvo, (Norm(), Norm()), HEAD_DIM**-0.5, *mlp)
        self.attending = Attending((None, None), None, 0, None, None, None)

    def mixed(self, x):
        return joined_heads(attention(*(by_heads(self.linear(each, x)) for each in self.spec.qkvo[:3]), causal=False))


class Decoder(Layer):
    """As Llama's, with a cache, and a gate on attention's output."""

    def describe(self):
        self.spec = self.llama((HEADS, KV_HEADS, KV_HEADS), output_gate=self.weights(HEADS * HEAD_DIM))
        end, angles = CACHED + self.length, np.tile(self.random.uniform(0, 6, (SAMPLES, self.length, HEAD_DIM // 2)), 2)
        self.attending = Attending((None, 0), "float32", HEAD_DIM, None, Cached(end, False, None), None)
        self.call_arrays = [
            *(turn(angles).astype(np.float32) for turn in (np.cos, np.sin)),
            *(self.draw(SAMPLES, KV_HEADS, end, HEAD_DIM) for _ in "kv"),
            np.array([0, end, CACHED], np.int64),
        ]

    def mixed(self, x):
        cos, sin, keys, values, _ = (each.astype(float) for each in self.call_arrays)
        q, k, v = (by_heads(self.linear(each, x)) for each in self.spec.qkvo[:3])
        signs = np.repeat([-1, 1], HEAD_DIM // 2)
        q, k = (each * cos[:, None] + np.roll(each, HEAD_DIM // 2, -1) * signs * sin[:, None] for each in (q, k))
        keys[:, :, CACHED:], values[:, :, CACHED:] = k, v
        return joined_heads(attention(q, keys, values, causal=True)) * sigmoid(self.linear(self.spec.output_gate, x))


class Recurrent(Layer):
    """As Qwen3.5's gated delta rule."""

    def describe(self):
        channels = (2 * KV_HEADS + HEADS) * HEAD_DIM
        gates = self.weights(HEADS), self.weights(HEADS), self.keep(self.draw(HEADS)), self.keep(self.draw(HEADS))
        taps, norm = self.keep(self.draw(channels, 1, TAPS, scale=0.5)), self.norm(spec.RMS_NORM, HEAD_DIM)
        own = RecurrentSpec(HEAD_DIM, taps, TAPS, *gates, norm)
        self.spec = self.llama((KV_HEADS, KV_HEADS, HEADS), output_gate=self.weights(HEADS * HEAD_DIM), recurrent=own)
        self.attending = Attending((None, 0), None, 0, None, None, None, has_states=True)
        state = self.draw(SAMPLES, HEADS, HEAD_DIM, HEAD_DIM).astype(np.float32)
        self.call_arrays = [self.draw(SAMPLES, channels, TAPS), state]

    def mixed(self, x):
        own, (past, state) = self.spec.recurrent, (each.astype(float) for each in self.call_arrays)
        new = np.concatenate([self.linear(each, x) for each in self.spec.qkvo[:3]], -1)
        windows = np.lib.stride_tricks.sliding_window_view(np.concatenate([past.mT[:, 1:], new], 1), TAPS, 1)
        q, k, v = np.split(by_heads(silu((windows * self.exact[own.taps][:, 0]).sum(-1))), [KV_HEADS, 2 * KV_HEADS], 1)
        rates = np.exp(self.exact[own.log_rates]) * np.logaddexp(
            0, self.linear(own.decay, x) + self.exact[own.decay_bias]
        )
        out = delta_rule(q, k, v, sigmoid(self.linear(own.beta, x)), np.exp(-rates), state)
        return joined_heads(self.normed(own.norm, out)) * silu(self.linear(self.spec.output_gate, x))


def check_layer(family, product):
    for length in 1, 3, 11, 75:  # the weights stream; threads share each product's rows; each thread has its tokens
        layer = family(product, length)
        layer.describe()
        x = layer.draw(SAMPLES, length, DIM)
        exact = layer.formula(x.astype(float))  # first, since the kernels change the caches
        error = np.linalg.norm(layer.on_kernels(x).astype(float) - exact) / np.linalg.norm(exact)
        assert error <= TOLERANCES[product], f"at length {length}, the output is off by {error:.2g} of its norm"


CHECKS = {
    f"{family.__name__.lower()} layer, {product}": functools.partial(check_layer, family, product)
    for family in (Encoder, Decoder, Recurrent)
    for product in PRODUCTS
}
