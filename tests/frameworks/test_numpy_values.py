"""NumPy's values work in every argument: unsigned, byte-swapped, unaligned or read-only arrays, and scalars.

Each call is compared with the same call on plain values, whose results the other tests check.
"""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from torch.utils._pytree import tree_leaves, tree_map

import heedful
import heedful.flax
import heedful.nn
from heedful.compat import jax as compat

UNSIGNED = np.uint8, np.uint16, np.uint32, np.uint64
_RANDOM = np.random.default_rng(0)


def normal(*shape):
    return _RANDOM.standard_normal(shape, np.float32)


Q, K, V, REAL = normal(3, 4, 20, 8), normal(3, 2, 20, 8), normal(3, 2, 20, 8), 1 * (np.arange(20) < [[20], [9], [15]])
QKV = {"q": Q, "k": K, "v": V}
PROJECTION = heedful.random_projection(12, 8)
SCORES = {"softcap": 4.0, "alibi": np.abs(normal(4)) / 8, "sinks": normal(4), "dropout": 0.25, "return_lse": True}
EXACT = SCORES | {"mask": normal(20, 20) > -1, "key_mask": REAL, "bias": normal(20, 20), "window": (7, 3)}
ARRAYS = {"q_offset": np.array([0, 2, 5]), "scale": normal(4), "seed": np.arange(12).reshape(3, 4)}
NUMBERS = {"q_offset": 2, "scale": 0.5, "seed": 200, "causal": True}
LINEAR = QKV | {"feature_map": "favor", "projection": PROJECTION, "causal": True, "key_mask": REAL}
STATE = heedful.linear_attention(**LINEAR, return_state=True, backend="reference")[1]
PACKED = {name: x[0].swapaxes(0, 1) for name, x in QKV.items()} | SCORES | {"window": (7, 3), "seed": np.arange(4)}
MAPS = {name: x.swapaxes(1, 2).reshape(3, 5, 4, -1, 8) for name, x in QKV.items()}
MAPS |= {"extra_keys": normal(3, 2, 2, 8), "extra_values": normal(3, 2, 2, 8), "key_mask": REAL.reshape(3, 5, 4)}
MAPS |= {"kernel_size": (3, 2), "dilation": (1, 2), "stride": (2, 1), "causal": (False, True), "rpb": normal(4, 5, 3)}
CALLS = {
    "attention": (heedful.attention, QKV | EXACT | ARRAYS),
    "attention with numbers": (heedful.attention, QKV | EXACT | NUMBERS),
    "decoding": (heedful.attention, QKV | SCORES | ARRAYS | {"q": Q[..., :1, :], "key_mask": REAL, "causal": True}),
    "cosine": (heedful.cosine_attention, QKV | EXACT | ARRAYS),
    "weights": (heedful.attention_weights, {"q": Q, "k": K} | EXACT | ARRAYS),
    "varlen": (
        heedful.varlen_attention,
        PACKED | {"cu_seqlens_q": np.array([0, 12, 20]), "cu_seqlens_k": np.array([0, 5, 18])},
    ),
    "merge": (heedful.merge_attention, {"outputs": [Q, Q + 1], "lses": [normal(3, 4, 20), normal(3, 4, 20)]}),
    "linear": (
        heedful.linear_attention,
        LINEAR | {"log_decay": -np.abs(normal(4, 20)), "state": STATE, "return_state": True, "normalize": True},
    ),
    "neighborhood": (heedful.neighborhood_attention, MAPS | {"scale": normal(4), "dropout": 0.25, "seed": 200}),
    "projection": (heedful.random_projection, {"num_features": 200, "dim": 48, "seed": 3, "orthogonal": True}),
}


def swapped(x):
    return x.astype(x.dtype.newbyteorder()) if isinstance(x, np.ndarray) else x


def unaligned_and_read_only(x):
    if not isinstance(x, np.ndarray):
        return x
    records = np.zeros(x.shape, [("pad", np.uint8), ("value", x.dtype)])  # so that the strides are odd too
    records["value"] = x
    records.flags.writeable = False
    return records["value"]


def unsigned(dtype, order="="):
    def convert(x):
        if isinstance(x, np.ndarray):
            return x.astype(np.dtype(dtype).newbyteorder(order)) if x.dtype.kind == "i" else x
        return {bool: np.bool_, int: dtype, float: np.float16, str: np.str_}.get(type(x), lambda x: x)(x)

    return convert


FORMS = {"swapped": swapped, "unaligned": unaligned_and_read_only, "swapped-uint64": unsigned(np.uint64, "S")}
FORMS |= {dtype.__name__: unsigned(dtype) for dtype in UNSIGNED}
each_form = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)


@pytest.fixture(autouse=True)
def no_overflow():
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        yield


def assert_same(found, expected):
    for one, other in zip(tree_leaves(found), tree_leaves(expected), strict=True):
        assert (type(one), one.dtype) == (type(other), other.dtype)
        np.testing.assert_allclose(one, other, rtol=1e-5, atol=1e-6, equal_nan=False)


def converted(convert, arguments, names):
    def one(x):
        return convert(x) if isinstance(x, np.ndarray) else x

    return {name: tree_map(one, value) if name in names else value for name, value in arguments.items()}


@each_form
@pytest.mark.parametrize("name", CALLS)
def test_each_argument_alone_and_all_at_once(name, form):
    function, arguments = CALLS[name]
    for way in [{}] if name in ("merge", "projection") else [{}, {"backend": "reference"}]:
        expected = function(**arguments, **way)
        for changed in *([key] for key in arguments), arguments:
            assert_same(
                function(**arguments | {key: tree_map(form, arguments[key]) for key in changed}, **way), expected
            )


@pytest.mark.one_in(3)
@each_form
@pytest.mark.parametrize("name", [name for name in CALLS if name not in ("merge", "projection")])
def test_numpy_options_with_jax_inputs(name, form):
    function, arguments = CALLS[name]
    arguments = converted(jnp.asarray, arguments, QKV)
    assert_same(function(**tree_map(form, arguments)), function(**converted(jnp.asarray, arguments, arguments)))


@each_form
@pytest.mark.parametrize("name", ["attention with numbers", "linear", "neighborhood"])
def test_numpy_scalars_and_a_numpy_projection_with_tensors(name, form):
    function, arguments = CALLS[name]
    arguments = converted(torch.tensor, arguments, set(arguments) - {"projection"})
    assert_same(function(**tree_map(form, arguments)), function(**arguments))


FRAMEWORKS = {"numpy": np.asarray, "torch": torch.tensor, "jax": jnp.asarray, "jax-x64": jnp.asarray}


@pytest.fixture(params=FRAMEWORKS)
def convert(request):
    with jax.enable_x64(request.param == "jax-x64"):
        yield FRAMEWORKS[request.param]


def integers(convert, values, dtype):
    """NumPy's for JAX, which may have no dtype that holds them."""
    return (torch.tensor if convert is torch.tensor else np.asarray)(np.array(values, dtype))


@pytest.mark.parametrize("way", [None, "reference"])
def test_offsets_and_windows_of_any_size(convert, way):
    qkv = [convert(x) for x in (Q, K, V)]
    everything = heedful.attention(*qkv, backend=way)
    for offset in 2**32, 2**63, 2**64 - 1:
        for given in np.uint64(offset), integers(convert, offset, np.uint64), integers(convert, [offset], np.uint64):
            assert_same(heedful.attention(*qkv, causal=True, q_offset=given, backend=way), everything)
        assert_same(heedful.attention(*qkv, window=(np.uint64(offset),) * 2, backend=way), everything)
    before_all = integers(convert, [-(2**32)], np.int64)
    assert not heedful.attention(*qkv, causal=True, q_offset=before_all, backend=way).any()


@pytest.mark.one_in(2)
@pytest.mark.parametrize("seed", [2**32 - 1, 2**40 + 3, 2**63, 2**64 - 1])
def test_a_seed_of_any_size_gives_the_mask_of_that_integer(convert, seed):
    def dropped(convert, seed):
        return np.asarray(heedful.attention_weights(convert(Q), convert(K), dropout=0.5, seed=seed)) == 0

    for given in np.uint64(seed), integers(convert, seed, np.uint64):
        np.testing.assert_array_equal(dropped(convert, given), dropped(np.asarray, seed))
    each_head = np.full(4, seed, np.uint64)
    expected = dropped(np.asarray, each_head.view(np.int64))
    np.testing.assert_array_equal(dropped(convert, integers(convert, each_head, np.uint64)), expected)


@pytest.mark.parametrize("large", [2**32, 2**64 - 1])
def test_large_values_do_not_wrap_into_valid_ones(convert, large):
    q, k, v = (convert(x) for x in (Q, K, V))
    with pytest.raises(ValueError, match="key_mask must hold only 0 and 1"):
        heedful.attention(q, k, v, key_mask=integers(convert, [large] + [1] * 19, np.uint64))
    with pytest.raises(ValueError, match="cu_seqlens_q must end within"):
        heedful.varlen_attention(q[0], q[0], q[0], integers(convert, [0, large], np.uint64))


def test_a_scalar_stands_for_an_array_with_no_axes(convert):
    qkv = [convert(x) for x in (Q, K, V)]
    found = heedful.linear_attention(*qkv, causal=True, log_decay=np.float32(-0.5))
    assert_same(found, heedful.linear_attention(*qkv, causal=True, log_decay=convert(np.full((4, 20), -0.5, "f"))))


def test_a_numpy_projection_still_compiles_whole():
    def attend(q):
        return heedful.linear_attention(q, q, q, feature_map="favor", projection=PROJECTION)

    assert_same(torch.compile(attend, backend="eager", fullgraph=True)(torch.tensor(Q)), attend(torch.tensor(Q)))


def test_the_thread_count():
    heedful.set_num_threads(np.uint8(3))
    assert (type(heedful.get_num_threads()), heedful.get_num_threads()) == (int, 3)


# heads x head_dim does not fit in eight bits.
SIZES = {"dim": 8, "heads": 4, "kv_heads": 2, "head_dim": 70, "context_dim": 8}
LAYERS = {
    "Attention": {"causal": True, "window": (5, 0), "softcap": 4.0, "learn_scale": True},
    "CosineAttention": {"scale": 3.0},
    "NeighborhoodAttention": {"kernel_size": (3,), "dilation": 2, "stride": 1, "rpb": True, "scale": 0.5},
    "PerformerAttention": {"num_features": 200, "redraw_interval": 1, "seed": 3, "local_heads": 2, "window": (5, 0)}
    | {"causal": True, "rotary": True, "rotary_base": 100.0},
}


@pytest.mark.one_in(3)
@pytest.mark.parametrize("name", LAYERS)
def test_layers(name):
    x = normal(3, 20, 8)

    def in_torch(form):
        torch.manual_seed(0)
        return getattr(heedful.nn, name)(**tree_map(form, SIZES | LAYERS[name]))(torch.tensor(x)).detach()

    def in_flax(form):
        layer = getattr(heedful.flax, name)(**tree_map(form, SIZES | LAYERS[name]), rngs=nnx.Rngs(0))
        if name != "PerformerAttention":
            return layer(form(x), key_mask=form(REAL))
        _, state = layer(form(x), key_mask=form(REAL), return_state=True)
        return layer(x, state={key: form(np.asarray(part)) for key, part in state.items()})

    for run in in_torch, in_flax:
        assert_same(run(lambda x: swapped(FORMS["uint8"](x))), run(lambda x: x))


@each_form
def test_the_jax_compat_functions_and_attention_fn(form):
    rows = [x.swapaxes(1, 2) for x in (Q, K, V)]
    options = {"bias": EXACT["bias"], "mask": EXACT["mask"], "scale": 0.5, "is_causal": True}
    lengths = {"query_seq_lengths": np.array([20, 3, 250]), "key_value_seq_lengths": np.array([200, 20, 7])}
    calls = [
        (compat.dot_product_attention, rows, options | lengths | {"local_window_size": 4}),
        (heedful.flax.attention_fn, rows, options | {"mask": REAL[:, None, None]}),
        (compat.flash_attention, (Q, K, V, REAL), {}),
        (compat.causal_flash_attention, (Q, K, V), {}),
        (compat.cosine_sim_flash_attention, (Q, K, V, REAL), {}),
    ]
    for function, arguments, keywords in calls:
        assert_same(function(*tree_map(form, arguments), **tree_map(form, keywords)), function(*arguments, **keywords))


def test_compat_lengths_of_any_size():
    rows, lengths = [x.swapaxes(1, 2) for x in (Q, K, V)], np.array([2**31, 2**32, 2**64 - 1], np.uint64)
    found = compat.dot_product_attention(*rows, query_seq_lengths=lengths, key_value_seq_lengths=lengths)
    assert_same(found, compat.dot_product_attention(*rows))
