"""The kernels of whole layers against a float64 formula, on each product."""

import functools
import math

import ml_dtypes  # noqa: F401  # it teaches NumPy the name "bfloat16"
import numpy as np
from bare_products import InElements, packed, unpacked

from heedful._cpu.products.choice import product_for
from heedful._cpu.products.formats import FORMATS
from heedful._ops.transformer import spec
from heedful._ops.transformer.cpu.attending import Attending
from heedful._ops.transformer.cpu.plan import FEW_TOKENS, Division, rounded_up
from heedful._ops.transformer.cpu.stack import Batch, layer_call, stack_image

DIM, HEADS, KV_HEADS, HEAD_DIM, HIDDEN = 128, 4, 2, 32, 416
SAMPLES, CACHED, TAPS, EXPERTS, EPSILON = 2, 9, 4, 3, 1e-6
# Of the output's norm. The packed formats also round their activations, which the formula does not.
TOLERANCES = {"float32": 1e-5, "bfloat16": 2e-2, "int8": 3e-2, "int4": 3e-2}


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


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


class Value:
    """Some cells of a graph, with what they hold for each token in float64."""

    def __init__(self, cells, exact):
        self.cells, self.exact = cells, exact

    def __getitem__(self, indices):
        return Value(self.cells[indices], self.exact[..., indices])


EXACT = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "sqrt": np.sqrt,
    "gelu": gelu,
    "times_sigmoid": lambda x, z: x * sigmoid(z),
}


class Layer:
    """It builds a graph on random arrays, and computes it as it goes. A subclass describes one family."""

    def __init__(self, product, length):
        self.product, self.length, self.random = product, length, np.random.default_rng(0)
        self.dtype = "bfloat16" if product == "bfloat16" else "float32"
        self.graph, self.arrays, self.attending, self.attention_arrays = spec.Graph(), {}, (), []

    def draw(self, *shape, scale=1.0):
        return (scale * self.random.standard_normal(shape)).astype(self.dtype)

    def keep(self, array):
        self.arrays[name := f"w{len(self.arrays)}"] = array
        return name

    def given(self, array):
        op = spec.ENTRIES if array.ndim == 1 else spec.ROWS
        return Value(self.graph.add(op, array.shape[-1], detail=self.keep(array)), array.astype(float))

    def apply(self, op, *operands):
        exact = EXACT[op](*(getattr(x, "exact", x) for x in operands))
        return Value(self.graph.add(op, exact.shape[-1], [getattr(x, "cells", x) for x in operands]), exact)

    def block(self, op, operands, detail, exact):
        return Value(self.graph.add(op, exact.shape[-1], [x.cells for x in operands], detail), exact)

    def matrices(self, count, rows, columns, stays_floats):
        """Their arrays, as `Weights` names them, and their exact values."""
        floats = self.draw(count, rows, columns, scale=columns**-0.5)
        if stays_floats or self.product not in FORMATS:
            return {"weight": floats}, floats.astype(float)
        parts = packed(floats, FORMATS[self.product])
        exact = np.stack([unpacked(*each)[:, :columns] for each in zip(*parts, strict=True)])
        return dict(zip(("weight", "scales", "columns"), parts, strict=False)), exact

    def weights(self, arrays, rows, columns):
        names, run_bytes = {field: self.keep(x) for field, x in arrays.items()}, 0
        if "scales" in names:
            run_bytes = FORMATS[self.product].run_bytes
        return spec.Weights(rows, columns, **names, dtype=self.dtype, run_bytes=run_bytes)

    def linear(self, x, rows, has_bias=False, stays_floats=False):
        (arrays, exact), bias = self.matrices(1, rows, len(x.cells), stays_floats), self.draw(rows) * has_bias
        arrays = {field: array[0] for field, array in arrays.items()} | ({"bias": bias} if has_bias else {})
        weights = self.weights(arrays, rows, len(x.cells))
        return self.block(spec.PRODUCT, [x], weights, x.exact @ exact[0].T + bias.astype(float))

    def mean(self, x, size):
        """Of each run of features, in every place of that run."""
        sums = self.block("sum", [x], None, x.exact.reshape(*x.exact.shape[:-1], -1, size).sum(-1))
        return self.apply("div", sums, float(size))[np.arange(len(x.cells)) // size]

    def normed(self, x, size=DIM, centres=False):
        x = self.apply("sub", x, self.mean(x, size)) if centres else x
        unit = self.apply(
            "div", x, self.apply("sqrt", self.apply("add", self.mean(self.apply("mul", x, x), size), EPSILON))
        )
        weight = self.given(self.random.uniform(0.5, 1.5, size).astype(self.dtype))
        return self.apply("mul", unit, weight[np.arange(len(x.cells)) % size])

    def qkv(self, x, heads=(HEADS, KV_HEADS, KV_HEADS), has_bias=False):
        whole = self.linear(x, sum(heads) * HEAD_DIM, has_bias)
        return [whole[part] for part in np.split(np.arange(len(whole.cells)), np.cumsum(heads[:2]) * HEAD_DIM)]

    def attention(self, keys, operands, exact, far=None):
        detail = spec.Attention("attention", HEADS, KV_HEADS, HEAD_DIM, HEAD_DIM, HEAD_DIM**-0.5, None, keys, far)
        return self.block(spec.ATTENTION, operands, detail, joined_heads(exact))

    def output(self, x):
        """As Llama's, with a low-rank adapter."""
        x = self.apply("add", x, self.linear(self.mixed(self.normed(x)), DIM))
        given = self.normed(x)
        gate = self.linear(given, HIDDEN)
        wide = self.apply("mul", self.apply("times_sigmoid", gate, gate), self.linear(given, HIDDEN))
        return self.apply(
            "add",
            x,
            self.apply("add", self.linear(wide, DIM), self.linear(self.linear(wide, 8, False, True), DIM, False, True)),
        )

    def on_kernels(self, result):
        tokens, out = SAMPLES * self.length, np.full((SAMPLES, self.length, DIM), np.nan, self.dtype)
        is_few, arrays = tokens <= FEW_TOKENS, self.arrays | {"out0": out}
        rounded, product = int if is_few else rounded_up, "int8" if self.product in FORMATS else product_for(self.dtype)
        kinds = tuple((name, each.dtype.name, each.ndim) for name, each in arrays.items())
        call = layer_call(spec.finished(self.graph, [result.cells]), kinds, self.attending)
        batch = Batch(self.dtype, SAMPLES, rounded(self.length))
        image = stack_image((call,), batch, Division(rounded(tokens), 2, product, is_few))
        places = np.argwhere(np.ones(out.shape[:2])).astype(np.int64, order="C")
        bounds = np.tile(np.array([0, self.length], np.int64), (SAMPLES, 1, 1, 1))
        InElements().run(image, [places, bounds, *arrays.values(), *self.attention_arrays], tokens)
        return out


class Encoder(Layer):
    """As BERT's."""

    def output(self, x):
        self.attending, qkv = (Attending(),), self.qkv(x, has_bias=True)
        mixed = self.attention(spec.OWN_KEYS, qkv, attention(*(by_heads(each.exact) for each in qkv), causal=False))
        x = self.normed(self.apply("add", x, self.linear(mixed, DIM, True)), centres=True)
        wide = self.apply("gelu", self.linear(x, HIDDEN, True))
        return self.normed(self.apply("add", x, self.linear(wide, DIM, True)), centres=True)


class Decoder(Layer):
    """With a cache, rotary positions that pair neighbours, and a gate on attention's output."""

    def turned(self, x, cos, sin):
        features = np.arange(len(x.cells))
        straight, crossed = (
            self.apply("mul", x[features ^ flip], y[features % HEAD_DIM]) for flip, y in enumerate((cos, sin))
        )
        return self.apply("add", straight, crossed)

    def mixed(self, x):
        end, angles = CACHED + self.length, self.random.uniform(0, 6, (SAMPLES, self.length, HEAD_DIM))
        tables, (q, k, v) = [self.given(turn(angles).astype(np.float32)) for turn in (np.cos, np.sin)], self.qkv(x)
        q, k = (self.turned(self.normed(each, HEAD_DIM), *tables) for each in (q, k))
        cache = [self.draw(SAMPLES, KV_HEADS, end, HEAD_DIM) for _ in "kv"]
        self.attending = (Attending((None, 0), keys=end, keys_dtype=self.dtype),)
        self.attention_arrays = [*cache, np.broadcast_to(np.int64(CACHED), (1, 1, 1)), np.array([0, end], np.int64)]
        seen = (
            np.concatenate([old[:, :, :CACHED].astype(float), by_heads(new.exact)], 2)
            for old, new in zip(cache, (k, v), strict=True)
        )
        out = self.attention(spec.CACHED_KEYS, (q, k, v), attention(by_heads(q.exact), *seen, causal=True))
        return self.apply("times_sigmoid", out, self.linear(x, HEADS * HEAD_DIM))


class Linearized(Layer):
    """A fitted decoder's, without a cache."""

    def mixed(self, x):
        window, features, qkv, self.attending = 5, 20, self.qkv(x), (Attending((None, 0)),)
        shapes = spec.FeatureMaps.shapes(HEADS, KV_HEADS, HEAD_DIM, features)
        arrays = spec.FeatureMaps(*(self.draw(*shape, scale=0.2) for shape in shapes))
        arrays.log_rate[:] = -3
        maps = spec.FeatureMaps(*(each.astype(float).repeat(HEADS // len(each), 0) for each in arrays))
        q, k, v = (each.repeat(HEADS // each.shape[1], 1) for each in (by_heads(y.exact) for y in qkv))
        back = np.arange(self.length)[:, None] - np.arange(self.length)
        is_far = (back > window) & (np.arange(self.length) >= spec.FIRST_KEYS)
        near = np.exp(q @ k.mT / math.sqrt(HEAD_DIM)) * ((back >= 0) & ~is_far)
        total, k = near.sum(-1, keepdims=True), k - maps.key_centre
        queries = np.exp(
            (np.concatenate([q, np.log(total)], -1) - maps.query_centre) @ maps.query_weight + maps.query_bias
        )
        keys = np.exp(k @ maps.key_weight + maps.key_bias)
        keys *= np.exp(k @ maps.key_gate) / keys.sum(-1, keepdims=True)
        weights = near / total + queries @ keys.mT * is_far * np.exp(-math.exp(-3) * (back - window - 1))
        far = spec.Far(spec.FeatureMaps(*map(self.keep, arrays)), features, window, False)
        return self.attention(spec.OWN_KEYS, qkv, weights @ v / weights.sum(-1, keepdims=True), far)


class Recurrent(Layer):
    """As Qwen3.5's gated delta rule."""

    def mixed(self, x):
        new = self.linear(x, channels := (2 * KV_HEADS + HEADS) * HEAD_DIM)
        taps, past = self.draw(channels, TAPS, scale=0.5), self.draw(SAMPLES, channels, TAPS)
        tokens = np.concatenate([past.astype(float).mT[:, 1:], new.exact], 1)
        exact = (np.lib.stride_tricks.sliding_window_view(tokens, TAPS, 1) * taps.astype(float)).sum(-1)
        mixed = self.block(spec.CONVOLUTION, [new], spec.Convolution(self.keep(taps), TAPS, self.keep(past)), exact)
        mixed = self.apply("times_sigmoid", mixed, mixed)
        qkv = [mixed[part] for part in np.split(np.arange(channels), [KV_HEADS * HEAD_DIM, 2 * KV_HEADS * HEAD_DIM])]
        beta, rate = (self.apply("times_sigmoid", 1.0, self.linear(x, HEADS)) for _ in range(2))
        state = self.draw(SAMPLES, HEADS, HEAD_DIM, HEAD_DIM).astype(np.float32)
        exact = delta_rule(
            *(by_heads(each.exact) for each in qkv), beta.exact, np.exp(-rate.exact), state.astype(float)
        )
        detail = spec.DeltaRule(KV_HEADS, HEADS, HEAD_DIM, HEAD_DIM, True, self.keep(state))
        return self.normed(
            self.block(spec.DELTA_RULE, (*qkv, beta, self.apply("neg", rate)), detail, joined_heads(exact)), HEAD_DIM
        )


class Mixture(Layer):
    """Some experts, which each token chooses at random. One choice names none."""

    def output(self, x):
        choices = self.random.integers(0, EXPERTS + 1, (SAMPLES, self.length, 2))
        shares, expert, exact = self.given(self.draw(*choices.shape)), spec.Graph(), x.exact
        cells = expert.add(spec.ROWS, DIM, detail="x")
        for rows, columns in (HIDDEN, DIM), (DIM, HIDDEN):
            (arrays, stack), bias = self.matrices(EXPERTS, rows, columns, False), self.draw(EXPERTS, rows)
            cells = expert.add(spec.PRODUCT, rows, [cells], self.weights(arrays | {"bias": bias}, rows, columns))
            exact = exact @ stack[:, None].mT + bias.astype(float)[:, None, None]
            cells, exact = expert.add("gelu", rows, [cells]), gelu(exact)
        chosen = choices == np.arange(EXPERTS)[:, None, None, None]
        exact = ((chosen * shares.exact).sum(-1, keepdims=True) * exact).sum(0)
        operands = x, self.given(choices.astype(np.float32)), shares
        mixture = self.block(spec.EXPERTS, operands, spec.Experts(EXPERTS, 2, spec.finished(expert, [cells])), exact)
        return self.apply("add", x, mixture)


def check_layer(family, product):
    for length in 1, 3, 11, 75:  # the weights stream; threads share each product's rows; each thread has its tokens
        layer = family(product, length)
        result = layer.output(layer.given(layer.draw(SAMPLES, length, DIM)))
        error = np.linalg.norm(layer.on_kernels(result).astype(float) - result.exact) / np.linalg.norm(result.exact)
        assert error <= TOLERANCES[product], f"at length {length}, the output is off by {error:.2g} of its norm"


CHECKS = {
    f"{family.__name__.lower()} layer, {product}": functools.partial(check_layer, family, product)
    for family in (Encoder, Decoder, Recurrent, Mixture)
    for product in TOLERANCES
    if product != "int4" or family is Mixture
} | {"linearized layer": functools.partial(check_layer, Linearized, "float32")}
