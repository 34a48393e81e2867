"""JAX's transforms on every operation. Their values are tested by the shared suite, through `jax_bridge.py`."""

import functools
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax_bridge import to_torch
from processes import python

import heedful
from heedful._frameworks.jax import arrays, native
from heedful._frameworks.jax.lowering import BLOCKWISE
from heedful._kernels.xla import engine
from heedful._spec.options import dense_call

PROJECTION = heedful.random_projection(12, 8)
ALL = 0, 1, 2, 3


def exact(q, k, v, extra, backend=None):
    bias, options = extra[None, :, :1, None] * jnp.arange(k.shape[1]) / 9, {"scale": extra[:, 1], "sinks": extra[:, 2]}
    out, lse = heedful.attention(
        q, k, v, bias=bias, causal=True, layout="blhd", return_lse=True, backend=backend, **options
    )
    return out + lse.mT[..., None]


def linear(q, k, v, extra, backend=None):
    """Two pieces, so that the state and its gradient take part."""
    shared = {"feature_map": "favor", "projection": PROJECTION, "causal": True, "return_lse": True, "backend": backend}
    shared |= {"log_decay": -jnp.square(extra[:, :1]), "layout": "blhd"}
    first, _, state = heedful.linear_attention(q[:, :3], k[:, :3], v[:, :3], return_state=True, **shared)
    second, lse = heedful.linear_attention(q[:, 3:], k[:, 3:], v[:, 3:], state=state, **shared)
    return jnp.concat([first, second + lse.mT[..., None]], axis=1)


def neighborhood(q, k, v, extra, backend=None):
    options = {"rpb": extra, "extra_keys": k[:, :3], "extra_values": v[:, :3], "backend": backend}
    out, lse = heedful.neighborhood_attention(q, k, v, 5, return_lse=True, **options)
    return out + lse[..., None]


each_operation = pytest.mark.parametrize("attend", [exact, linear, neighborhood])
each_backend = pytest.mark.parametrize("way", ["cpu", "xla"])


def normal(*shape, seed=0):
    return jnp.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32))


def inputs(*mapped):
    shapes = (2, 20, 4, 8), (2, 20, 2, 8), (2, 20, 2, 8), (4, 9)
    return [normal(*mapped, *shape, seed=seed) / 2 for seed, shape in enumerate(shapes)]


def loss_of(attend, backend=None):
    return lambda *arguments: jnp.sin(attend(*arguments, backend=backend)).sum()


@functools.cache
def gradient_of(attend):
    return jax.jit(jax.grad(loss_of(attend, "reference"), ALL))


def assert_close(found, expected, tolerance=2e-4):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for one, other in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(one, other, tolerance, tolerance, equal_nan=False, strict=True)


def kernel_calls(function, *arguments):
    return jax.jit(function).lower(*arguments).as_text().count("custom_call @heedful_")


@each_operation
def test_without_jit(attend):
    assert_close(jax.grad(loss_of(attend), ALL)(*inputs()), gradient_of(attend)(*inputs()))
    with jax.disable_jit():
        assert_close(attend(*inputs()), jax.jit(attend)(*inputs()))


@each_operation
@pytest.mark.parametrize(
    ("way", "outer", "inner"),
    [
        ("cpu", (0, 0, 0, 0), (0, 0, 0, 0)),
        ("cpu", (0, None, None, None), (None, None, None, 0)),
        ("cpu", (None, 0, None, None), (None, None, 0, None)),
        ("xla", (None, 0, None, None), (None, None, None, 0)),
    ],
)
def test_nested_vmap_of_grad_equals_a_loop(attend, way, outer, inner):
    def arguments(i, j):
        pairs = zip(inputs(3, 2), outer, inner, strict=True)
        return [x[0 if a is None else i, 0 if b is None else j] for x, a, b in pairs]

    mapped = jax.vmap(jax.vmap(jax.grad(jax.checkpoint(loss_of(attend, way)), ALL), inner), outer)
    found = jax.jit(mapped)(*arguments(slice(None), slice(None)))
    for i, j in (0, 0), (2, 1):
        assert_close(tuple(x[i, j] for x in found), gradient_of(attend)(*arguments(i, j)))


@each_operation
def test_grad_of_vmap_sums_over_shared_inputs(attend):
    def loss(backend):
        mapped = jax.vmap(loss_of(attend, backend), (1, None, None, None))
        return jax.jit(jax.grad(lambda *arguments: mapped(*arguments).sum(), ALL))

    arguments = normal(2, 3, 20, 4, 8), *inputs()[1:]
    assert_close(loss(None)(*arguments), loss("reference")(*arguments))


@each_operation
def test_vmap_is_one_call_and_copies_no_shared_input(attend):
    mapped, (_, *shared) = jax.vmap(attend, (0, None, None, None)), inputs()
    assert kernel_calls(mapped, normal(7, 2, 20, 4, 8), *shared) == kernel_calls(attend, *inputs()) > 0
    assert "[7,2,20,2,8]" not in jax.jit(mapped).lower(normal(7, 2, 20, 4, 8), *shared).compile().as_text()


@pytest.mark.parametrize("layout", ["bhld", "blhd"])
def test_nothing_is_copied_and_memory_is_linear(layout):
    def step(q, k, v, d_out):
        out, pull_back = jax.vjp(functools.partial(heedful.attention, causal=True, layout=layout), q, k, v)
        return out, pull_back(d_out)

    rows = jax.ShapeDtypeStruct((2, 4, 8192, 64) if layout == "bhld" else (2, 8192, 4, 64), jnp.float32)
    assert jax.jit(step).lower(*[rows] * 4).compile().memory_analysis().temp_size_in_bytes < rows.size


@each_operation
def test_the_blockwise_memory_is_linear(attend):
    def temporary_bytes(length):
        shapes = [jax.ShapeDtypeStruct((2, length, heads, 8), jnp.float32) for heads in (4, 2, 2)]
        compiled = jax.jit(jax.grad(loss_of(attend, "xla"), ALL)).lower(*shapes, inputs()[3]).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(16384) < 4.2 * temporary_bytes(4096)


@pytest.mark.parametrize(
    ("attend", "tiles"),
    [
        (lambda x, **kw: heedful.attention(x, x, x, **kw), 64),
        (lambda x, **kw: heedful.attention(x, x, x, causal=True, **kw), 36),
        (lambda x, **kw: heedful.attention(x, x, x, window=(64, 0), **kw), 15),
        (lambda x, **kw: heedful.attention(x, x, x, key_mask=jnp.arange(512) < 100, **kw), 16),
        (lambda x, **kw: heedful.attention(x, x, x, mask=jnp.eye(512, dtype=bool), **kw), 8),
        (lambda x, **kw: heedful.varlen_attention(*[x.swapaxes(0, 1)] * 3, jnp.arange(5) * 128, **kw), 16),
        (lambda x, **kw: heedful.neighborhood_attention(*[x.reshape(1, 2, 256, 1, 8)] * 3, (2, 3), **kw), 40),
    ],
)
def test_the_blockwise_implementation_skips_hidden_tiles(attend, tiles, monkeypatch):
    seen, scores = [], engine._scores_and_values

    def counted(*arguments):
        jax.debug.callback(lambda: seen.append(1))
        return scores(*arguments)

    def directly(backend, operation, call, with_lse):  # a primitive may not have a callback's effect
        return BLOCKWISE[operation.name].forward(arrays, call)

    monkeypatch.setattr(engine, "_scores_and_values", counted)
    monkeypatch.setattr("heedful._frameworks.jax.run_kernels", directly)
    jax.jit(functools.partial(attend, backend="xla"))(normal(1, 512, 8)).block_until_ready()
    jax.effects_barrier()
    assert len(seen) == tiles


@each_operation
@pytest.mark.parametrize("policy", ["nothing_saveable", "everything_saveable", "dots_saveable"])
def test_checkpoint_inside_a_scan(attend, policy):
    def loss(backend, q, *others):
        layer = jax.checkpoint(
            lambda x: attend(x, *others, backend=backend), policy=getattr(jax.checkpoint_policies, policy)
        )
        return jnp.sin(jax.lax.scan(lambda x, _: (jnp.tanh(layer(x)), None), q, length=2)[0]).sum()

    def unrolled(q, *others):
        for _ in range(2):
            q = jnp.tanh(attend(q, *others))
        return jnp.sin(q).sum()

    assert_close(
        jax.jit(jax.grad(functools.partial(loss, None), ALL))(*inputs()), jax.jit(jax.grad(unrolled, ALL))(*inputs())
    )


@each_backend
def test_the_linear_state_is_a_scans_carry(way):
    options = {"feature_map": "favor", "projection": PROJECTION, "causal": True, "backend": way}

    def in_steps(*qkv):
        def step(state, token):
            return heedful.linear_attention(*token, state=state, return_state=True, **options)[::-1]

        empty = heedful.linear_attention(*(x[..., :0, :] for x in qkv), return_state=True, **options)[1]
        outs = jax.lax.scan(step, empty, [jnp.moveaxis(x, -2, 0)[..., None, :] for x in qkv])[1]
        return jnp.moveaxis(outs[..., 0, :], 0, -2)

    def results(attend):
        return jax.jit(jax.value_and_grad(lambda qkv: jnp.sin(attend(*qkv)).sum()))(normal(3, 2, 2, 30, 8))

    assert_close(results(in_steps), results(functools.partial(heedful.linear_attention, **options)))


@pytest.mark.parametrize("way", ["xla", "reference"])
def test_one_chunk_after_an_empty_state(way):
    options = {"feature_map": "favor", "projection": heedful.random_projection(40, 32), "causal": True}
    qkv = normal(3, 2, 4, 32, 32)
    found = jax.jit(functools.partial(heedful.linear_attention, backend=way, **options))(*qkv)
    assert_close(found, heedful.linear_attention(*qkv, **options))


@each_operation
@pytest.mark.parametrize(("way", "check_vma"), [("cpu", True), ("cpu", False), ("xla", True)])
def test_shard_map_over_batch_and_heads(attend, way, check_vma):
    mesh, rows = Mesh(np.reshape(jax.devices(), (2, 2)), ("batch", "heads")), P("batch", None, "heads")
    specs = {"in_specs": (rows, rows, rows, P("heads")), "out_specs": rows, "check_vma": check_vma}
    sharded = jax.shard_map(functools.partial(attend, backend=way), mesh=mesh, **specs)
    found = jax.jit(jax.grad(lambda *arguments: jnp.sin(sharded(*arguments)).sum(), ALL))(*inputs())
    assert_close(found, gradient_of(attend)(*inputs()))


@pytest.mark.parametrize(
    ("kind", "attend"), [("Auto", exact), *(("Explicit", x) for x in (exact, linear, neighborhood))]
)
def test_sharded_inputs_without_shard_map(kind, attend):
    mesh = jax.make_mesh((2, 2), ("batch", "heads"), axis_types=(getattr(jax.sharding.AxisType, kind),) * 2)
    *rows, extra = inputs()
    with jax.set_mesh(mesh):
        placed = jax.device_put(rows, NamedSharding(mesh, P("batch", None, "heads")))
        found = jax.jit(jax.grad(loss_of(attend), ALL))(*placed, extra)
    assert_close(found, gradient_of(attend)(*inputs()))


@each_operation
def test_forward_mode_and_second_derivatives(attend):
    @functools.partial(jax.jit, static_argnums=0)
    def derivatives(backend, arguments, tangents):
        loss = loss_of(attend, backend)
        gradient = jax.grad(loss, ALL)
        reverse_twice = jax.vjp(gradient, *arguments)[1](tangents)
        columns = jax.jacfwd(loss, 3)(*arguments)
        return jax.jvp(loss, arguments, tangents)[1], columns, jax.jvp(gradient, arguments, tangents)[1], reverse_twice

    given = tuple(inputs()), tuple(x[0] for x in inputs(1))
    found = derivatives(None, *given)
    assert_close(found, derivatives("reference", *given), 1e-3)
    assert all(x.any() for x in jax.tree.leaves(found))


def test_forward_mode_warns_of_its_memory():
    with pytest.warns(heedful.FallbackWarning, match='backend="reference"'):
        jax.jvp(lambda x: heedful.attention(x, x, x), [normal(1, 11, 3)], [normal(1, 11, 3)])


@pytest.mark.parametrize(
    ("q_shape", "keys", "options"),
    [
        ((1, 1, 1025, 16), 1025, {"causal": True}),
        ((2, 2, 30, 8), 50, {"mask": np.random.default_rng(0).random((30, 50)) < 0.5}),
        ((3, 5, 16, 19), 17, {}),
        ((5, 16, 19), 17, {}),
        ((2, 1, 3, 5, 16, 19), 17, {"causal": True}),
    ],
)
def test_jit_of_grad_of_checkpoint(q_shape, keys, options):
    def results(backend):
        attend = jax.checkpoint(lambda *qkv: heedful.attention(*qkv, backend=backend, **options))
        k, v = normal(2, *q_shape[:-2], keys, q_shape[-1])
        return jax.jit(jax.grad(lambda *qkv: jnp.sin(attend(*qkv)).sum(), (0, 1, 2)))(normal(*q_shape), k, v)

    assert_close(results(None), results("reference"))


def test_derived_operations_equal_pytorchs():
    def loss(q, k, v, scale):
        halves = [
            heedful.cosine_attention(q, k[:, s], v[:, s], scale=scale, return_lse=True)
            for s in (slice(9), slice(9, 30))
        ]
        out, lse = heedful.merge_attention(*zip(*halves, strict=True))
        return (out**2).sum() + lse.mean() + (heedful.attention_weights(q, k, causal=True) ** 2).sum()

    arguments = *normal(3, 4, 30, 8), jnp.array([1.0, 5.0, 10.0, 20.0])
    expected = torch.func.grad(loss, ALL)(*map(to_torch, arguments))
    assert_close(jax.jit(jax.grad(loss, ALL))(*arguments), tuple(x.numpy() for x in expected), 1e-3)


def kept(seed, backend=None):
    x = jnp.zeros((2, 3, 40, 1))
    return heedful.attention(x, x, x + jnp.eye(40), dropout=0.5, seed=seed, backend=backend) > 0


@pytest.mark.parametrize("way", ["cpu", "xla", "reference"])
def test_seeds_and_keys_give_pytorchs_mask(way):
    def in_pytorch(seed):
        x = torch.zeros(2, 3, 40, 1)
        return (heedful.attention(x, x, x + torch.eye(40), dropout=0.5, seed=seed) > 0).numpy()

    traced = jax.jit(functools.partial(kept, backend=way))
    for seed in jax.random.key(7), jax.random.PRNGKey(7), 7:
        np.testing.assert_array_equal(traced(seed), in_pytorch(7))
    np.testing.assert_array_equal(traced(jnp.array([5, -3, 5])), in_pytorch(torch.tensor([5, -3, 5])))
    np.testing.assert_array_equal(jax.jit(lambda: kept(2**63 + 5, way))(), in_pytorch(2**63 + 5))


def test_vmap_over_keys_equals_a_loop():
    keys = jax.random.split(jax.random.key(0), 3)
    found = jax.vmap(kept)(keys)
    np.testing.assert_array_equal(found, jnp.stack([kept(key) for key in keys]))
    assert (found[0] != found[1]).any()


@each_backend
@pytest.mark.parametrize("wild", [[0, 5, 10**9], [-7, 30, 4], [2**31 - 1, -(2**31), 3]], ids=str)
def test_traced_boundaries_and_offsets_are_clamped(wild, way):
    @jax.jit
    def results(x, bounds):
        packed = jax.value_and_grad(
            lambda x: heedful.varlen_attention(x, x, x, bounds, causal=True, backend=way).sum()
        )(x)
        batch = jnp.stack([x] * 3)
        return packed, heedful.attention(batch, batch, batch, q_offset=bounds, window=(2**70, 1), backend=way)

    assert all(jnp.isfinite(x).all() for x in jax.tree.leaves(results(normal(20, 2, 8), jnp.array(wild))))


def test_traced_boundaries_with_one_long_sequence_among_many():
    x, bounds = normal(9000, 1, 64), jnp.array([*range(40), 8990])
    found = jax.jit(functools.partial(heedful.varlen_attention, causal=True))(x, x, x, bounds)
    expected = heedful.varlen_attention(*[np.asarray(x)] * 3, np.asarray(bounds), causal=True)
    assert_close(found, expected)


def test_float64_takes_the_blockwise_implementation_and_64_bit_integers_work():
    x, offsets = np.asarray(normal(2, 3, 70, 8), np.float64), np.array([2**40, -5])
    options = {"causal": True, "dropout": 0.2, "seed": 2**40 + 1}
    expected = heedful.attention(x, x, x, q_offset=offsets, **options)
    with jax.enable_x64():
        wide, narrow = jnp.asarray(x), jnp.asarray(x, jnp.float32)
        assert heedful.explain(wide, wide, wide).backend == "xla"
        assert_close(heedful.attention(wide, wide, wide, q_offset=offsets, **options), expected, 1e-12)
        assert_close(heedful.attention(narrow, narrow, narrow, q_offset=offsets, **options), np.float32(expected))


@pytest.mark.parametrize(
    "changes",
    [
        {"v": np.zeros((2, 2, 6, 8), np.float32)},
        {"k": np.zeros((2, 2, 7, 8), np.float16)},
        {"q": np.zeros((2, 4, 5, 8), np.int32)},
        {"mask": np.ones((2, 5, 7), bool)},
        {"mask": np.ones((5, 7), np.float32)},
        {"bias": np.ones((5, 7), bool)},
        {"key_mask": np.ones((2, 5), bool)},
        {"q_offset": np.ones(3, np.int32)},
        {"sinks": np.ones(3, np.float32)},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_bad_input_raises_at_trace_time_with_pytorchs_message(changes):
    given = {
        "q": np.zeros((2, 4, 5, 8), np.float32),
        **dict.fromkeys("kv", np.zeros((2, 2, 7, 8), np.float32)),
    } | changes
    with pytest.raises((ValueError, TypeError)) as in_pytorch:
        heedful.attention(**jax.tree.map(torch.tensor, given))
    with pytest.raises(in_pytorch.type) as in_jax:
        jax.eval_shape(heedful.attention, **given)
    assert str(in_jax.value) == str(in_pytorch.value)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: heedful.attention(x, x, x, dropout=0.1), "needs a seed"),
        (lambda x: heedful.attention(x, np.asarray(x), x), "k must be a JAX array"),
        (lambda x: heedful.attention(x, x, x, mask=torch.ones(4, 4).bool()), "mask must be a JAX array"),
        (lambda x: heedful.attention(x, x, x, q_offset=jax.random.key(0)), "q_offset must be an integer"),
        (lambda x: heedful.attention(x, x, x, key_mask=jnp.arange(4)), "only 0 and 1"),
        (lambda x: heedful.varlen_attention(x, x, x, jnp.array([0, 9])), "within the 2 packed rows"),
        (lambda x: heedful.attention(x, x, x, backend="native"), "only with cuDNN"),
        (lambda x: heedful.attention(*[np.asarray(x)] * 3, backend="xla"), "does not serve a NumPy array"),
        (lambda x: jax.grad(jax.jit(lambda a: heedful.attention(x, x, x, alibi=a).sum()))(jnp.ones(2)), "no gradient"),
    ],
)
def test_bad_input(call, words):
    with pytest.raises((ValueError, TypeError), match=words):
        call(normal(2, 4, 8))


def test_constants_inside_jit():
    x, real, slopes = normal(2, 4, 8), jnp.array([1, 1, 0, 1]), np.array([0.5, 0.1])

    def loss(x):
        return heedful.attention(x, x, x, key_mask=real, alibi=slopes).sum()

    assert_close(jax.jit(jax.grad(loss))(x), jax.grad(loss)(x))


@each_operation
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_a_call_traced_for_the_cpu_lowers_for_other_devices(attend, platform):
    exported = jax.export.export(jax.jit(jax.grad(loss_of(attend), ALL)), platforms=[platform])(*inputs())
    assert "while" in exported.mlir_module()
    assert "custom_call" not in exported.mlir_module()


@pytest.mark.parametrize(
    ("dtype", "dim", "options", "backend"),
    [
        (jnp.float16, 64, {}, "native"),
        (jnp.bfloat16, 8, {"causal": True, "scale": 0.3}, "native"),
        (jnp.float16, 64, {"window": (5, 0)}, "native"),
        (jnp.float32, 64, {}, "xla"),
        (jnp.float16, 19, {}, "xla"),
        (jnp.float16, 64, {"window": (5, 5)}, "xla"),
        (jnp.float16, 64, {"causal": True, "q_offset": 3}, "xla"),
        (jnp.float16, 64, {"key_mask": np.ones(20, bool)}, "xla"),
    ],
)
def test_dispatch_on_a_gpu(dtype, dim, options, backend, monkeypatch):
    """There is none here, so JAX's plain implementation stands in for cuDNN."""
    q, k, v = normal(2, 3, 4, 20, dim).astype(dtype), *normal(2, 2, 3, 2, 20, dim).astype(dtype)
    expected = heedful.attention(q, k, v, **options).astype(jnp.float32)
    monkeypatch.setattr("heedful._frameworks.jax.device_type", lambda _: "gpu")
    monkeypatch.setattr(arrays, "device_type", lambda _: "gpu")
    monkeypatch.setattr(native, "has_cudnn_attention", lambda: True)
    assert heedful.explain(q, k, v, **options).backend == backend
    if backend == "native":
        call = dense_call(arrays, *(x.astype(jnp.float32) for x in (q, k, v)), **options)
        assert_close(native.attend_with("xla", call), expected, 2e-2)


def test_threads_calling_at_once_get_the_same_bits():
    heedful.set_num_threads(3)
    x, found = normal(1, 2, 600, 32), []
    gradient = jax.jit(jax.grad(lambda x: jnp.sin(heedful.attention(x, x, x, causal=True)).sum()))
    expected = gradient(x)
    threads = [threading.Thread(target=lambda: found.extend(gradient(x) for _ in range(20))) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    np.testing.assert_array_equal(jnp.stack(found), jnp.stack([expected] * 160))


def test_without_pytorch_and_without_xlas_threads():
    code = """
        import sys
        sys.modules["torch"] = None
        import jax, numpy as np, heedful, heedful.flax, heedful.compat.jax
        x = jax.random.normal(jax.random.key(0), (4, 300, 16))
        gradient = jax.grad(lambda x, backend: heedful.attention(x, x, x, backend=backend).sum())
        np.testing.assert_allclose(gradient(x, "cpu"), jax.jit(lambda x: gradient(x, "reference"))(x), atol=1e-4)
    """
    python(code, XLA_FLAGS="--xla_cpu_multi_thread_eigen=false")
