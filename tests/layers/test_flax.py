"""`heedful.flax` beside Flax's own attention and the PyTorch layers, and `heedful.compat.jax` beside its originals."""

import functools

import flash_attention_jax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import linen, nnx
from jax_bridge import to_jax, to_torch
from jax_samples import assert_close, kernel_calls, normal

import heedful.compat.jax as compat
import heedful.flax
import heedful.nn
from heedful.flax import attention_fn
from heedful.flax._performer import draw

X = normal(2, 12, 16)
REAL = jnp.arange(12) < jnp.array([[12], [7]])
MASKS = {
    "none": None,
    "causal": linen.make_causal_mask(X[..., 0]),
    "padding": REAL[:, None, None].astype(jnp.float32),
    "per head": (normal(4, 12, 12) > -0.5) | jnp.eye(12, dtype=bool),
}


def linen_layers(**options):
    ours = linen.MultiHeadDotProductAttention(4, attention_fn=attention_fn, **options)
    return ours, linen.MultiHeadDotProductAttention(4, **options)


def nnx_layers(**options):
    ours = nnx.MultiHeadAttention(4, 16, attention_fn=attention_fn, rngs=nnx.Rngs(0), **options)
    return ours, nnx.MultiHeadAttention(4, 16, rngs=nnx.Rngs(0), **options)


@pytest.mark.one_in(3)
@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
def test_linen_outputs_gradients_and_sown_weights(mask):
    def results(layer):
        def loss(variables):
            y, sown = layer.apply(variables, X, mask=mask, sow_weights=True, mutable="intermediates")
            return jnp.sin(y).sum(), (y, sown)

        return jax.jit(jax.grad(loss, has_aux=True))(variables)

    ours, theirs = linen_layers()
    variables = theirs.init(jax.random.key(0), X)
    assert_close(results(ours), results(theirs))
    assert kernel_calls(functools.partial(ours.apply, mask=mask), variables, X) == 1


@pytest.mark.one_in(3)
@pytest.mark.parametrize("options", [{"is_causal": True}, {"mask": MASKS["padding"]}], ids=["causal", "padding"])
def test_nnx_outputs_gradients_and_sown_weights(options):
    def results(layer):
        gradients = nnx.jit(nnx.grad(lambda layer: jnp.sin(layer(X, **options)).sum()))(layer)
        return jax.tree.leaves([gradients, nnx.capture(layer, nnx.Intermediate)(X, sow_weights=True, **options)])

    assert_close(*map(results, nnx_layers(num_kv_heads=2, decode=False)))


@pytest.mark.one_in(2)
@pytest.mark.parametrize("is_forced", [False, True])
def test_sown_weights_have_flaxs_dtype(is_forced):
    layers = linen_layers(dtype=jnp.bfloat16, force_fp32_for_softmax=is_forced)
    variables = layers[1].init(jax.random.key(0), X)
    sown = [jax.tree.leaves(x.apply(variables, X, sow_weights=True, mutable="intermediates")[1])[0] for x in layers]
    assert sown[0].dtype == sown[1].dtype == (jnp.float32 if is_forced else jnp.bfloat16)
    assert abs(sown[0] - sown[1]).max() < 0.02


def test_bias_and_dtypes():
    q, k, v = normal(3, 2, 3, 12, 4, 8)
    bias = normal(4, 12, 12)
    assert_close(
        attention_fn(q, k, v, bias, precision=jax.lax.Precision.HIGHEST), linen.dot_product_attention(q, k, v, bias)
    )
    assert attention_fn(q, k, v, dtype=jnp.bfloat16).dtype == jnp.bfloat16
    assert attention_fn(q.astype(jnp.float16), k, v).dtype == jnp.float32
    with pytest.raises(ValueError, match="cannot be fused"):
        attention_fn(q, k, v, qk_attn_weights_einsum=jnp.einsum)


@pytest.mark.parametrize("options", [{}, {"window": (3, 0)}], ids=str)
def test_decoding_with_linens_cache(options):
    bound = functools.partial(attention_fn, **options)
    decoder = linen.MultiHeadDotProductAttention(4, attention_fn=bound, decode=True)
    variables = decoder.init(jax.random.key(0), X)

    def step(cache, token):
        y, changed = decoder.apply({**variables, "cache": cache}, token[:, None], mutable="cache")
        return changed["cache"], y[:, 0]

    mask = MASKS["causal"] * (jnp.tri(12, k=-4) == 0 if options else 1)
    expected = linen_layers()[1].apply({"params": variables["params"]}, X, mask=mask)
    assert_close(jax.lax.scan(step, variables["cache"], X.swapaxes(0, 1))[1].swapaxes(0, 1), expected)


def test_decoding_with_nnxs_cache():
    ours, theirs = nnx_layers()
    ours.init_cache(X.shape)
    step = nnx.jit(lambda layer, token: layer(token, decode=True))
    found = jnp.concat([step(ours, X[:, i : i + 1]) for i in range(12)], axis=1)
    assert_close(found, theirs(X, decode=False, is_causal=True))


@pytest.mark.parametrize("broadcast", [False, True])
def test_dropout(broadcast):
    zeros, options = jnp.zeros((2, 60, 3, 60)), {"dropout_rate": 0.25, "broadcast_dropout": broadcast}
    attend = functools.partial(attention_fn, zeros, zeros, zeros + jnp.eye(60)[:, None], **options)
    weights = attend(dropout_rng=jax.random.PRNGKey(1)) * 60
    assert_close(jnp.unique(weights.round(4)), jnp.array([0, 1 / 0.75]))
    assert abs((weights == 0).mean() - 0.25) < 0.03
    assert (weights[0] == weights[1]).all() == (weights[:, :, 0] == weights[:, :, 1]).all() == broadcast
    assert (weights != attend(dropout_rng=jax.random.PRNGKey(2)) * 60).any()
    assert attend(deterministic=True).all()


def test_both_layers_pass_their_dropout():
    layer = linen_layers(dropout_rate=0.5)[0]
    apply = functools.partial(layer.apply, layer.init(jax.random.key(0), X, deterministic=True), X)
    assert (apply(deterministic=False, rngs={"dropout": jax.random.key(1)}) != apply(deterministic=True)).any()
    layer = nnx_layers(dropout_rate=0.5, deterministic=False, decode=False)[0]
    assert (layer(X) != layer(X)).any()


LAYERS = {
    "Attention": {"kv_heads": 2, "causal": True, "window": (5, 0), "softcap": 3.0},
    "CosineAttention": {"bias": False},
    "NeighborhoodAttention": {"kernel_size": [3], "dilation": 2, "rpb": True},
    "PerformerAttention": {"num_features": 20, "causal": True, "local_heads": 2, "window": (3, 0), "rotary": True},
}


def in_pytorchs_names(state):
    renamed = {".".join(path).replace("kernel", "weight"): x[...] for path, x in nnx.to_flat_state(state)}
    return {name: to_torch(x.T if name.endswith("weight") else x) for name, x in renamed.items()}


@pytest.mark.one_in(2)
@pytest.mark.parametrize("name", LAYERS)
def test_layers_equal_pytorchs(name):
    layer, twin = getattr(heedful.flax, name)(16, 4, rngs=nnx.Rngs(0), **LAYERS[name]), getattr(heedful.nn, name)
    twin, weights = twin(16, 4, **LAYERS[name]), in_pytorchs_names(nnx.state(layer))
    twin.load_state_dict({key.replace("calls", "schedule.calls"): x for key, x in weights.items()})
    gradients = nnx.jit(nnx.grad(lambda layer: jnp.sin(layer(X, key_mask=REAL)).sum()))(layer)
    twin(to_torch(X), key_mask=to_torch(REAL)).sin().sum().backward()
    expected = {key: parameter.grad for key, parameter in twin.named_parameters()}
    torch.testing.assert_close(in_pytorchs_names(gradients), expected, rtol=2e-4, atol=2e-4)


@pytest.mark.parametrize("name", ["Attention", "NeighborhoodAttention"])
def test_layers_drop_weights_in_training_only(name):
    layer = getattr(heedful.flax, name)(16, 4, dropout=0.5, rngs=nnx.Rngs(0), **LAYERS[name])
    apply = nnx.jit(lambda layer: layer(X))
    assert (apply(layer) != apply(layer)).any()
    viewed = apply(nnx.view(layer, deterministic=True))
    layer.eval()
    np.testing.assert_array_equal(apply(layer), viewed)


def test_the_performer_generates_in_a_scan():
    layer = heedful.flax.PerformerAttention(16, 4, rngs=nnx.Rngs(0), **LAYERS["PerformerAttention"])
    layer.eval()

    @jax.jit
    def in_steps(x):
        prompt, state = layer(x[:, :5], return_state=True)
        tokens = x[:, 5:, None].swapaxes(0, 1)
        later = jax.lax.scan(lambda state, x: layer(x, state=state, return_state=True)[::-1], state, tokens)[1]
        return jnp.concat([prompt, later[:, :, 0].swapaxes(0, 1)], axis=1)

    assert_close(in_steps(X), jax.jit(layer)(X))


def test_the_performer_redraws_on_schedule_in_training_only():
    layer = heedful.flax.PerformerAttention(16, 4, num_features=8, redraw_interval=2, rngs=nnx.Rngs(0))
    step, sums = nnx.jit(nnx.grad(nnx.remat(lambda layer: layer(X).sum()))), []
    for index in range(8):
        if index == 5:
            layer.eval()
        step(layer)
        sums.append(float(layer.projection[...].sum()))
    assert [sums.index(value) for value in sums] == [0, 0, 2, 2, 4, 4, 4, 4]


def test_drawn_projections_are_orthogonal_with_the_rows_of_a_gaussian():
    blocks = np.asarray(draw(jax.random.key(0), 8 * 4000, 8), np.float64).reshape(-1, 8, 8)
    assert np.abs((blocks @ blocks.mT) * (1 - np.eye(8))).max() < 1e-4
    assert np.abs(blocks.mean(0)).max() < 4 / 4000**0.5
    assert (np.square(blocks).sum(-1).mean(), np.square(blocks).sum(-1).var()) == pytest.approx((8, 16), rel=0.04)


def test_rotary_angles_stay_exact_far_along():
    positions = torch.tensor([0, 3, 100_000, 2**29])
    found = heedful.flax.PerformerAttention(64, 1, rotary=True, rngs=nnx.Rngs(0))._cos_and_sin(to_jax(positions), X)
    expected = heedful.nn.PerformerAttention(64, 1, rotary=True)._cos_and_sin(positions, torch.zeros(1))
    assert_close(found, tuple(x.numpy() for x in expected), 2e-6)


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True, "scale": 0.2, "return_residual": True},
        {"bias": normal(4, 12, 15), "mask": normal(2, 1, 12, 15) > -1},
        {"local_window_size": (3, 1)},
        {"local_window_size": 2, "implementation": "xla"},
        {"query_seq_lengths": jnp.array([5, 12]), "key_value_seq_lengths": jnp.array([15, 2])},
        {"mask": normal(2, 1, 12, 1) > 0, "key_value_seq_lengths": jnp.array([15, 0])},
    ],
    ids=lambda options: "+".join(options),
)
def test_compat_dot_product_attention(options):
    def results(attend):
        out, pull_back = jax.vjp(functools.partial(attend, **options), normal(2, 12, 4, 8), *normal(2, 2, 15, 2, 8))
        return out, pull_back(out)

    assert_close(*(jax.jit(results, static_argnums=0)(m.dot_product_attention) for m in (compat, jax.nn)))


def test_compat_without_a_batch_axis():
    attend = [functools.partial(m.dot_product_attention, return_residual=True) for m in (compat, jax.nn)]
    assert_close(*(function(*normal(3, 12, 4, 8)) for function in attend))


def test_compat_residual_of_queries_that_see_no_key():
    options = {"local_window_size": 1, "query_seq_lengths": jnp.array([2, 12]), "return_residual": True}
    rows = normal(2, 12, 4, 8), *normal(2, 2, 5, 2, 8)
    assert_close(*(jax.jit(functools.partial(m.dot_product_attention, **options))(*rows) for m in (compat, jax.nn)))


def test_compat_flash_attention_jax():
    q, (k, v) = normal(2, 3, 9, 8), normal(2, 2, 3, 12, 8)
    assert_close(compat.flash_attention(q, k, v, REAL.astype(int)), flash_attention_jax.flash_attention(q, k, v, REAL))
    assert_close(compat.causal_flash_attention(q, k, v), flash_attention_jax.causal_flash_attention(q, k, v))
    q, k, v = q[0, 0], k[0, 0], v[0, 0]
    cosines = q @ k.T / jnp.outer(jnp.linalg.norm(q, axis=1), jnp.linalg.norm(k, axis=1))
    assert_close(compat.cosine_sim_flash_attention(q, k, v, REAL[1]), jax.nn.softmax(10 * cosines, where=REAL[1]) @ v)
