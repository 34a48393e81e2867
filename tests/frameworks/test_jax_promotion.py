"""Under JAX's strict promotion of dtypes and ranks, everything gives what it gives by default."""

import contextlib
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax_samples import ALL, PROJECTION, inputs, normal

import heedful
import heedful.flax
from heedful.compat import jax as compat

HEADS, MASK, REAL = np.arange(1, 5) / 8, np.tri(20, k=3, dtype=bool), (np.arange(20) < [[20], [15]]).astype(np.uint8)
each_dtype = pytest.mark.parametrize(
    ("dtype", "x64"),
    [
        ("bfloat16", False),
        *(
            pytest.param(*case, marks=pytest.mark.exhaustive)
            for case in [("float32", False), ("float16", True), ("float32", True), ("float64", True)]
        ),
    ],
)


@contextlib.contextmanager
def strict():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


def assert_same_when_strict(function, x64=False):
    with jax.enable_x64(x64):
        expected = jax.tree.leaves(function())
        with strict():
            found = jax.tree.leaves(function())
    assert all(np.isfinite(x).all() and x.any() for x in expected)
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_array_equal(one, other, strict=True)


def assert_same_program_when_strict(function, x64=False):
    """Compiling would take five times as long, and promotion is over by then."""
    with jax.enable_x64(x64):
        expected = jax.jit(lambda: function()).lower().compiler_ir()
        with strict():
            found = jax.jit(lambda: function()).lower().compiler_ir()
    assert operations_of(found) == operations_of(expected)


def operations_of(program):
    """Which there are, and on what types. JAX shares equal inner functions only if it traced them in one mode."""
    return set(re.findall(r'= "?(stablehlo\.\w+).* : (.*)', str(program)))


def with_gradients(function):
    def both(*arguments):
        outputs, pull_back = jax.vjp(function, *arguments)
        return outputs, pull_back(jax.tree.map(jnp.cos, outputs))

    return both


def exact_options(extra):
    bias = jnp.broadcast_to(extra[0, :1], (20, 20)) * jnp.arange(20, dtype=extra.dtype)[None]
    options = {"mask": MASK, "key_mask": REAL, "bias": bias, "window": (9, 2), "q_offset": np.array([1, 0], np.uint8)}
    options |= {"scale": extra[:, 1], "softcap": 5.0, "alibi": HEADS, "sinks": extra[:, 2], "dropout": 0.2}
    return options | {"seed": jax.random.key(3), "layout": "blhd", "return_lse": True}


def exact(q, k, v, extra, backend):
    return heedful.attention(q, k, v, backend=backend, **exact_options(extra))


def cosine_and_merge(q, k, v, extra, backend):
    options = {"scale": extra[:, 1], "causal": True, "layout": "blhd", "return_lse": True, "backend": backend}
    first = heedful.cosine_attention(q, k, v, dropout=0.1, seed=-5, **options)
    out, lse = heedful.cosine_attention(
        k, k, v, dropout=0.1, seed=np.arange(2, dtype=np.int8), **options | {"scale": 3}
    )
    second = out.repeat(2, -2), lse.repeat(2, -2).astype(q.dtype)
    return heedful.merge_attention(*zip(first, second, strict=True), layout="blhd")


def packed(q, k, v, extra, backend):
    bounds = np.array([0, 7, 7, 20], np.uint16), jnp.array([0, 9, 10, 19], jnp.int8)
    options = {"causal": True, "window": (5, 0), "scale": extra[:, 1], "softcap": 5.0, "sinks": extra[:, 2]}
    options |= {"alibi": np.tile(HEADS, (3, 1)), "dropout": 0.2, "seed": 2**40, "return_lse": True}
    return heedful.varlen_attention(q[0], k[0], v[0], *bounds, backend=backend, **options)


def neighborhood(q, k, v, extra, backend):
    options = {"extra_keys": k[:, :3], "extra_values": v[:, :3], "key_mask": REAL.reshape(2, 5, 4), "stride": (2, 1)}
    options |= {"dilation": (1, 2), "causal": (False, True), "rpb": extra.reshape(4, 3, 3), "scale": extra[:, 1]}
    maps = (x.reshape(2, 5, 4, *x.shape[2:]) for x in (q, k, v))
    return heedful.neighborhood_attention(*maps, 2, dropout=0.2, seed=7, return_lse=True, backend=backend, **options)


def linear(q, k, v, extra, backend):
    options = {"causal": True, "key_mask": REAL, "log_decay": -jnp.square(extra[:, :1]), "return_lse": True}
    options |= {"feature_map": "favor", "projection": PROJECTION, "layout": "blhd", "backend": backend}
    *first, state = heedful.linear_attention(q, k, v, return_state=True, **options)
    return first, heedful.linear_attention(q, k, v, state=state, **options)


def other_feature_maps(q, k, v, extra, backend):
    attend = functools.partial(heedful.linear_attention, q, k, v, key_mask=REAL, layout="blhd", backend=backend)
    wider = attend(feature_map=lambda x: jnp.exp(x.astype(jnp.float32) * extra[0, 0].astype(jnp.float32)))
    projected = attend(feature_map="relu", projection=PROJECTION)
    return wider, projected, attend(causal=True), attend(feature_map="identity", normalize=False)


def inputs_in(dtype, *mapped):
    return [x.astype(dtype) for x in inputs(*mapped)]


@pytest.mark.one_in(3)
@each_dtype
@pytest.mark.parametrize("way", [None, "xla", "reference"])
@pytest.mark.parametrize("attend", [exact, cosine_and_merge, packed, neighborhood, linear, other_feature_maps])
def test_an_operation_and_its_gradients_under_vmap(attend, way, dtype, x64):
    function = with_gradients(functools.partial(attend, backend=way))
    assert_same_program_when_strict(lambda: jax.vmap(function)(*inputs_in(dtype, 2)), x64)


@pytest.mark.one_in(3)
@pytest.mark.parametrize("x64", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("attend", [exact, cosine_and_merge, packed, neighborhood, linear, other_feature_maps])
def test_an_eager_call_which_checks_its_values(attend, x64):
    assert_same_when_strict(lambda: attend(*inputs_in("float16"), backend=None), x64)


@each_dtype
def test_the_weights(dtype, x64):
    function = with_gradients(lambda q, k, extra: heedful.attention_weights(q, k, **exact_options(extra)))
    assert_same_program_when_strict(lambda: function(*[inputs_in(dtype)[index] for index in (0, 1, 3)]), x64)


@pytest.mark.parametrize("attend", [exact, linear, neighborhood])
def test_forward_mode_and_second_derivatives(attend):
    def loss(*arguments):
        return sum(x.astype(jnp.float32).sum() for x in jax.tree.leaves(attend(*arguments, backend=None)))

    def curvature(*arguments):
        return jax.jvp(jax.value_and_grad(loss, ALL), arguments, arguments)[1]

    assert_same_program_when_strict(lambda: curvature(*inputs_in("bfloat16")))


def test_the_callers_own_feature_map_stays_strict():
    q = inputs()[0]
    with strict(), pytest.raises(ValueError, match="rank_promotion"):
        heedful.linear_attention(q, q, q, feature_map=lambda x: x * jnp.ones(8))


LAYERS = {
    "Attention": {"learn_scale": True, "dropout": 0.1, "causal": True},
    "CosineAttention": {},
    "NeighborhoodAttention": {"kernel_size": (3,), "rpb": True, "dropout": 0.1},
    "PerformerAttention": {"num_features": 6, "causal": True, "rotary": True, "local_heads": 1, "redraw_interval": 1},
}


@each_dtype
@pytest.mark.parametrize("name", LAYERS)
def test_a_flax_layer_is_built_and_trains(name, dtype, x64):
    def loss(layer, x):
        if name != "PerformerAttention":
            return jnp.sin(layer(x, key_mask=REAL)).sum()
        layer(x)
        y, state = layer(x, key_mask=REAL, return_state=True)  # this call redraws
        return jnp.sin(y + layer(x, state=state)).sum()

    def step():
        layer = getattr(heedful.flax, name)(8, 2, **LAYERS[name], bias=False, dtype=dtype, rngs=nnx.Rngs(0))
        return nnx.value_and_grad(loss)(layer, normal(2, 20, 8))

    assert_same_program_when_strict(step, x64)


@each_dtype
def test_attention_fn_in_flaxs_own_layers(dtype, x64):
    attention_fn = functools.partial(heedful.flax.attention_fn, window=(5, 0), alibi=HEADS)

    def run(x):
        options = {"attention_fn": attention_fn, "dtype": dtype, "dropout_rate": 0.1, "deterministic": False}
        layer = nnx.MultiHeadAttention(4, 8, decode=False, rngs=nnx.Rngs(0), **options)
        masks = nnx.make_causal_mask(x[..., 0]), REAL[:, None, None]
        sown, _ = linen.MultiHeadDotProductAttention(4, **options).init_with_output(
            {"params": jax.random.key(0), "dropout": jax.random.key(1)}, x, mask=masks[0], sow_weights=True
        )
        return sown, layer(x, mask=masks[0]), layer(x[:, :1], x, mask=masks[1])

    assert_same_program_when_strict(lambda: with_gradients(run)(normal(2, 20, 8)), x64)


@each_dtype
def test_the_compat_functions(dtype, x64):
    def run(q, k, v, extra):
        lengths = {"query_seq_lengths": np.array([20, 11], np.uint8), "key_value_seq_lengths": jnp.int32([17, 20])}
        options = {"mask": MASK, "bias": exact_options(extra)["bias"], "is_causal": True, "local_window_size": 6}
        found = compat.dot_product_attention(q, k, v, return_residual=True, **lengths, **options)
        q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
        cosine = compat.cosine_sim_flash_attention(q[0, 0], k[0, 0], v[0, 0], REAL[1])
        return found, compat.flash_attention(q, k, v, REAL), compat.causal_flash_attention(q, k, v), cosine

    assert_same_program_when_strict(lambda: with_gradients(run)(*inputs_in(dtype)), x64)
