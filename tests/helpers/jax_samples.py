"""One call of each operation in JAX, with four inputs that all have a gradient."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import heedful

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
