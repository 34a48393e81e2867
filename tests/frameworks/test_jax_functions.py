"""Score and mask functions in JAX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from function_samples import TABLE, captured, formula_with, mask_mods, score_mods
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import heedful

VALUES = captured()
IN_JAX = {name: jnp.asarray(x.numpy()) for name, x in VALUES.items()}
MASKS = mask_mods(IN_JAX["documents"], IN_JAX["layout"])
TORCH_MASKS = mask_mods(VALUES["documents"], VALUES["layout"])
SCORES = [name for name in score_mods(torch, None, None) if name != "wide"]  # which overflows JAX's int32


def inputs(queries=140, keys=200):
    return [torch.randn(2, heads, length, 8) for heads, length in ((4, queries), (2, keys), (2, keys))] + [TABLE]


def in_jax(tensors):
    return [jnp.asarray(x.numpy()) for x in tensors]


def assert_close(found, expected):
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(x, y, rtol=2e-4, atol=2e-4)


def loss_of(q, k, v, table, mask=None, score="relative", path=None):
    score_mod = score_mods(jnp, table, IN_JAX["buckets"])[score]
    return jnp.sin(heedful.attention(q, k, v, score_mod=score_mod, mask=mask, backend=path)).sum()


def expected_gradients(tensors, score, mask):
    q, k, v, table = wide = [x.double().requires_grad_() for x in tensors]
    out = formula_with(score_mods(torch, table, VALUES["buckets"])[score], TORCH_MASKS.get(mask), q, k, v)[0]
    return [x.numpy() for x in torch.autograd.grad(out.sin().sum(), wide, materialize_grads=True)]


def check(score, mask, path, *lengths):
    tensors = inputs(*lengths)
    blocks = mask and heedful.block_mask(MASKS[mask], 2, 4, tensors[0].shape[-2], tensors[1].shape[-2])
    gradient = jax.jit(jax.grad(functools.partial(loss_of, score=score, path=path), (0, 1, 2, 3)))
    assert_close(gradient(*in_jax(tensors), blocks), expected_gradients(tensors, score, mask))


@pytest.mark.one_in(3)
@pytest.mark.parametrize("score", SCORES)
def test_score_functions_are_translated(score):
    check(score, None, "reference", 20, 30)


@pytest.mark.one_in(10)
@pytest.mark.parametrize("path", ["cpu", "xla"])
@pytest.mark.parametrize("score", SCORES)
def test_score_functions(score, path):
    check(score, None, path)


@pytest.mark.one_in(4)
@pytest.mark.parametrize("path", ["cpu", "xla"])
@pytest.mark.parametrize("mask", MASKS)
def test_block_masks(mask, path):
    check("relative", mask, path, 290, 300)


def test_jaxs_other_spellings():
    table, rows = IN_JAX["table"], jnp.arange(24.0).reshape(2, 3, 4) / 20

    def score_mod(s, b, h, i, j):
        s = (
            jax.nn.relu(s)
            + jax.nn.softplus(s)
            + jax.nn.gelu(s)
            + jax.nn.sigmoid(s)
            + jax.lax.erf(s)
            + (s * s + 1) ** -2
        )
        s = s + (table * 2)[h][j] + jnp.take(table[0], i) + rows[b, :, h][i % 3] + rows[b][2][h] + table.at[h, 7].get()
        s = s + jnp.select([i < 3, j < 5], [1.0, s / 2], 0.5) + jnp.asarray([0.1, 0.2, 0.3, 0.4])[h]
        return s + jax.lax.div(j - i, 3) / 9 + jax.lax.round(i / 2) / 30 + jax.lax.stop_gradient(s) * (i == j)

    def dense(q, k, v):
        scores, function = q @ jnp.repeat(k, 2, 1).mT / 8**0.5, score_mod
        for axis in 4, 3, 2, 1:
            function = jax.vmap(function, [0 if place in (0, axis) else None for place in range(5)])
        return jax.nn.softmax(function(scores, *map(jnp.arange, scores.shape))) @ jnp.repeat(v, 2, 1)

    q, k, v, _ = in_jax(inputs(20, 30))
    q = q.at[:, :, 0].set(0)  # relu's kink
    found, expected = (
        jax.jit(jax.value_and_grad(lambda q, attend=attend: jnp.sin(attend(q, k, v)).sum()))(q)
        for attend in (functools.partial(heedful.attention, score_mod=score_mod), dense)
    )
    assert_close(found, expected)


def test_integers_wrap_as_jaxs_do():
    def mask_mod(b, h, i, j):
        return jnp.abs(i * 1103515245 + j * 12345) % 11 < 5

    q, k, v, _ = in_jax(inputs())
    dense = mask_mod(0, 0, jnp.arange(140)[:, None], jnp.arange(200))
    found = heedful.attention(q, k, v, mask=heedful.block_mask(mask_mod, None, None, 140, 200))
    assert_close(found, heedful.attention(q, k, v, mask=dense))


def test_values_are_read_at_each_call():
    (q, k, v, _), settings = in_jax(inputs(20, 30)), {"gain": 1.0}

    def score_mod(s, b, h, i, j):
        return s * settings["gain"]

    for settings["gain"] in 1.0, 3.0:
        assert_close(heedful.attention(q, k, v, score_mod=score_mod), heedful.attention(q * settings["gain"], k, v))


@pytest.mark.one_in(3)
@pytest.mark.parametrize("path", ["cpu", "xla"])
def test_vmap_over_what_is_captured_with_a_mask_made_under_jit(path):
    q, k, v, table = in_jax(inputs())

    def gradient(table, documents):
        mask = heedful.block_mask(mask_mods(documents, None)["documents"], 2, None, 140, 200)
        return jax.grad(loss_of, (0, 3))(q, k, v, table, mask, path=path)

    tables, documents = jnp.stack([table, table[::-1]]), jnp.stack([IN_JAX["documents"], IN_JAX["documents"][::-1]])
    found = jax.jit(jax.vmap(gradient))(tables, documents)
    for index in range(2):
        assert_close([x[index] for x in found], gradient(tables[index], documents[index]))


def test_a_mask_that_captures_nothing_serves_every_framework():
    mask, tensors = heedful.block_mask(lambda b, h, i, j: j <= i + 60, None, None, 140, 200), inputs()[:3]
    expected = heedful.attention(*tensors, causal=True).numpy()
    assert_close(heedful.attention(*tensors, mask=mask).numpy(), expected)
    assert_close(heedful.attention(*(x.numpy() for x in tensors), mask=mask), expected)
    assert_close(jax.jit(lambda mask, *qkv: heedful.attention(*qkv, mask=mask))(mask, *in_jax(tensors)), expected)


def test_shards_keep_their_samples_and_heads_indices():
    q, k, v, table = in_jax(inputs(20, 30))
    score_mod = score_mods(jnp, table, IN_JAX["buckets"])["nested"]
    expected = heedful.attention(q, k, v, score_mod=score_mod)
    mesh = jax.make_mesh((2, 2), ("samples", "heads"), axis_types=(AxisType.Explicit,) * 2)
    with jax.set_mesh(mesh):
        placed = jax.device_put([q, k, v], NamedSharding(mesh, P("samples", "heads")))
        assert_close(jax.jit(functools.partial(heedful.attention, score_mod=score_mod))(*placed), expected)


@jax.custom_jvp
def straight_through(x):
    return jnp.round(x)


straight_through.defjvps(lambda tangent, out, x: tangent)


@pytest.mark.parametrize(
    ("score_mod", "message"),
    [
        (lambda s, b, h, i, j: s if i > j else -s, "branches in Python"),
        (lambda s, b, h, i, j: s + np.arange(4.0)[h], "jnp.asarray"),
        (lambda s, b, h, i, j: s + float(i), "Python number"),
        (lambda s, b, h, i, j: jax.lax.lgamma(s), "uses lgamma"),
        (lambda s, b, h, i, j: jax.lax.cond(i > j, lambda: s, lambda: -s), "uses cond.*where"),
        (lambda s, b, h, i, j: s + IN_JAX["table"][h].prod(), "uses reduce_prod"),
        (lambda s, b, h, i, j: s + IN_JAX["table"][h], r"returns an array of shape \(41,\)"),
        (lambda s, b, h, i, j: straight_through(s), "straight_through, a custom_jvp"),
        (lambda s, b, h, i, j: i > j, "returns a bool"),
    ],
)
def test_bad_score_functions(score_mod, message):
    with pytest.raises(TypeError, match=f"score_mod.*{message}"):
        heedful.attention(*in_jax(inputs(5, 5))[:3], score_mod=score_mod)


def test_a_bad_mask_function_gets_jaxs_message():
    with pytest.raises(TypeError, match=r"mask_mod.*uses lgamma"):
        heedful.block_mask(lambda b, h, i, j: jax.lax.lgamma(IN_JAX["table"][h, i]) > 0, None, None, 5, 5)


BYTES, ROW = jnp.arange(0, 250, 10, dtype=jnp.uint8), jnp.linspace(-1, 1, 9)
OWN_RULES = {
    "an index is clamped": lambda i, j: ROW[j - 12] + ROW[j],
    "or filled in": lambda i, j: ROW.at[j].get(mode="fill", fill_value=3) + jnp.isnan(jnp.take(ROW, j - i)),
    "a row is filled in": lambda i, j: IN_JAX["table"].at[j].get(mode="fill", fill_value=2)[i],
    "uint8": lambda i, j: (~BYTES[j] + BYTES[i]) / 99,
    "division by zero": lambda i, j: (i // (j - 3) + i % (j - 4) + jax.lax.rem(i, j) + jax.lax.div(i, j)) / 9,
    "casts saturate": lambda i, j: (j * 20.5).astype(jnp.int8) / 50 + (jnp.log(j - 2.0) * 1e9).astype(int) / 1e9,
    "bfloat16": lambda i, j: (j + 1000).astype(jnp.bfloat16).astype(jnp.float32) - 1000,
    "tails": lambda i, j: jnp.log(jax.lax.erfc(j / 3)) / 9 + jnp.isnan(jnp.sign(jnp.sqrt(j - 5.0))),
    "NumPy's float64": lambda i, j: jnp.asarray(np.linspace(0, 1, 25))[j] + np.array(0.5) * i,
}


@pytest.mark.one_in(3)
@pytest.mark.parametrize("name", OWN_RULES)
def test_jaxs_own_rules(name):
    q, k, _, _ = in_jax(inputs(20, 25))
    rule = jax.vmap(jax.vmap(OWN_RULES[name], (None, 0)), (0, None))
    found = heedful.attention_weights(q, k, score_mod=lambda s, b, h, i, j: s + OWN_RULES[name](i, j))
    bias = jnp.asarray(rule(jnp.arange(20), jnp.arange(25)), jnp.float32)
    assert_close(found, heedful.attention_weights(q, k, bias=bias))


def test_float64_where_jax_has_it():
    q, k, v, _ = in_jax(inputs(20, 25))
    mask = heedful.block_mask(lambda b, h, i, j: np.abs(i - j) / 2 < 4, None, None, 20, 25)  # in NumPy's float64
    distances = jnp.abs(jnp.arange(20)[:, None] - jnp.arange(25))
    expected = heedful.attention(q, k, v, bias=-distances.astype(q.dtype), mask=distances < 8, backend="reference")
    assert_close(heedful.attention(q, k, v, bias=-distances.astype(q.dtype), mask=mask), expected)
    with jax.enable_x64():
        times = 1.7e9 + jnp.arange(25.0)
        options = {"score_mod": lambda s, b, h, i, j: s - jnp.abs(times[i] - times[j]), "mask": mask}
        assert_close(heedful.attention(q, k, v, **options, backend="xla"), expected)


def test_a_mask_refuses_a_rebound_array():
    (q, k, _, _), documents = in_jax(inputs(20, 20)), jnp.arange(20) // 5
    mask = heedful.block_mask(lambda b, h, i, j: documents[i] == documents[j], None, None, 20, 20)
    assert heedful.attention_weights(q, k, mask=mask)[0, 0, 0, 5] == 0
    documents = documents // 2
    with pytest.raises(ValueError, match="before a change"):
        heedful.attention_weights(q, k, mask=mask)
    assert jax.jit(lambda: heedful.attention_weights(q, k, mask=mask))()[0, 0, 0, 5] > 0


def test_what_a_function_hides_itself_reaches_no_gradient():
    q, k, v, _ = in_jax(inputs(20, 25))

    def loss(q, table):
        def score_mod(s, b, h, i, j):
            return jnp.where(j < 9, s * table[j], -jnp.inf)

        return jnp.sin(heedful.attention(q, k, v, score_mod=score_mod, backend="xla")).sum()

    gradient, table = jax.jit(jax.grad(loss, (0, 1))), jnp.ones(25)
    found = gradient(q, table.at[9:].set(jnp.nan))
    assert jnp.isfinite(found[0]).all()
    assert_close(found, gradient(q, table))


def test_a_function_may_reduce_captured_rows():
    q, k, v, rows = (jax.random.normal(jax.random.key(seed), (1, 2, 40, 24)) for seed in range(4))

    def score_mod(s, b, h, i, j):
        return s + jnp.dot(rows[b, h, i], rows[b, 0, j]) / 8 + (rows[b, h, j] ** 2).sum() / 8

    bias = (rows @ rows[:, :1].mT + (rows**2).sum(-1)[:, :, None]) / 8
    assert jnp.allclose(
        heedful.attention(q, k, v, score_mod=score_mod), heedful.attention(q, k, v, bias=bias), atol=1e-4
    )
