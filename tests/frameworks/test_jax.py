"""What is particular to JAX: keys, traced options, 64 bits, errors at trace time, devices and threads."""

import functools
import re
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax_bridge import to_torch
from jax_samples import (
    ALL,
    assert_close,
    each_backend,
    each_operation,
    exact,
    gradient_of,
    inputs,
    linear,
    loss_of,
    neighborhood,
    normal,
)
from processes import python

import heedful
from heedful._frameworks.jax import arrays
from heedful._ops.attention.native import in_jax as native
from heedful._ops.attention.options import dense_call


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


@pytest.mark.one_in(3)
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


@pytest.mark.one_in(2)
@each_operation
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_a_call_traced_for_the_cpu_lowers_for_other_devices(attend, platform):
    exported = jax.export.export(jax.jit(jax.grad(loss_of(attend), ALL)), platforms=[platform])(*inputs())
    assert "while" in exported.mlir_module()
    assert "custom_call" not in exported.mlir_module()


@pytest.mark.one_in(3)
def test_exported_programs_in_a_fresh_process(tmp_path):
    """The blockwise ones need no heedful. One with the CPU kernels needs a call to have registered them."""
    q, *_ = given = inputs()
    for attend in exact, linear, neighborhood:
        exported = jax.export.export(jax.jit(loss_of(attend, "xla")))(*given)
        (tmp_path / attend.__name__).write_bytes(exported.serialize(vjp_order=1))
        np.save(tmp_path / f"{attend.__name__}.npy", gradient_of(attend)(*given)[0])
    fused = jax.jit(lambda q: heedful.attention(q, q, q))
    with pytest.raises(ValueError, match="custom calls") as refusal:
        jax.export.export(fused)(q)
    allowed = jax.export.DisabledSafetyCheck.custom_call(re.findall(r"@(heedful_\w+)", str(refusal.value))[0])
    (tmp_path / "fused").write_bytes(jax.export.export(fused, disabled_checks=[allowed])(q).serialize())
    np.savez(tmp_path / "inputs.npz", *given)
    python(
        f"""
        import os, pathlib, sys
        import jax, numpy as np, pytest
        os.chdir({str(tmp_path)!r})
        load = lambda name: jax.export.deserialize(bytearray(pathlib.Path(name).read_bytes())).call
        given = list(map(jax.numpy.asarray, np.load("inputs.npz").values()))
        for name in "exact", "linear", "neighborhood":
            np.testing.assert_allclose(jax.grad(load(name))(*given), np.load(name + ".npy"), 2e-4, 2e-4)
        assert "heedful" not in sys.modules
        import heedful
        with pytest.raises(Exception, match="No FFI handler registered"):
            load("fused")(given[0])
        expected = heedful.attention(*[given[0]] * 3)
        np.testing.assert_allclose(load("fused")(given[0]), expected, 1e-5, 1e-6)
    """,
        JAX_DISABLE_MOST_OPTIMIZATIONS=1,
    )


@pytest.mark.one_in(2)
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


@pytest.mark.one_in(2)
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


@pytest.mark.one_in(3)
def test_the_blockwise_backend_takes_over_if_xla_refuses_the_handlers_version():
    code = """
        import ctypes, warnings, jax, numpy as np, heedful
        from heedful._frameworks.jax import ffi

        words = ctypes.POINTER(ctypes.c_int64)

        @ctypes.CFUNCTYPE(ctypes.c_void_p, words)
        def handler_of_version_99(frame):
            metadata = ctypes.cast(ctypes.cast(frame[1], words)[3], words)
            metadata[1], metadata[2], metadata[3] = 24, 0, 99

        ffi.load_target = lambda kernels: ctypes.cast(handler_of_version_99, ctypes.c_void_p).value
        x = jax.random.normal(jax.random.key(0), (2, 70, 16))
        gradient = jax.grad(lambda x, backend: heedful.attention(x, x, x, causal=True, backend=backend).sum())
        with warnings.catch_warnings(record=True) as given:
            warnings.simplefilter("always")
            eager, jitted = gradient(x, None), jax.jit(lambda x: gradient(x, None))(x)
        np.testing.assert_allclose([eager, jitted], [jax.jit(lambda x: gradient(x, "reference"))(x)] * 2, atol=1e-4)
        print(*(each.message for each in given if each.category is heedful.FallbackWarning))
    """
    warned = python(code).stdout
    assert warned.count('backend="xla"') == 1
    assert "99.0" in warned
