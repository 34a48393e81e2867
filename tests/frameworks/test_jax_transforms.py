"""JAX's transforms on every operation. Their values are tested by the shared suite, through `jax_bridge.py`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax_samples import (
    ALL,
    PROJECTION,
    assert_close,
    each_backend,
    each_operation,
    exact,
    gradient_of,
    inputs,
    kernel_calls,
    linear,
    loss_of,
    neighborhood,
    normal,
)

import heedful
from heedful._ops.attention.xla import engine


@each_operation
@pytest.mark.one_in(6)
def test_without_jit(attend):
    assert_close(jax.grad(loss_of(attend), ALL)(*inputs()), gradient_of(attend)(*inputs()))
    with jax.disable_jit():
        assert_close(attend(*inputs()), jax.jit(attend)(*inputs()))


@pytest.mark.one_in(3)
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


@pytest.mark.one_in(3)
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
@pytest.mark.one_in(4)
def test_the_blockwise_memory_is_linear(attend):
    def temporary_bytes(length):
        shapes = [jax.ShapeDtypeStruct((2, length, heads, 8), jnp.float32) for heads in (4, 2, 2)]
        compiled = jax.jit(jax.grad(loss_of(attend, "xla"), ALL)).lower(*shapes, inputs()[3]).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(16384) < 4.2 * temporary_bytes(4096)


@pytest.mark.one_in(3)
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

    def directly(backend, operation, call, wanted):  # a primitive may not have a callback's effect
        return operation.signature.outputs_type(**operation.paths["xla"].load().forward(call, wanted))

    monkeypatch.setattr(engine, "_scores_and_values", counted)
    monkeypatch.setattr("heedful._frameworks.jax.run_kernels", directly)
    jax.jit(functools.partial(attend, backend="xla"))(normal(1, 512, 8)).block_until_ready()
    jax.effects_barrier()
    assert len(seen) == tiles


@each_operation
@pytest.mark.parametrize("policy", ["nothing_saveable", "everything_saveable", "dots_saveable"])
@pytest.mark.one_in(4)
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


@pytest.mark.one_in(2)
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
@pytest.mark.one_in(2)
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
@pytest.mark.one_in(3)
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


def test_a_third_derivative_warns_of_its_memory():
    def loss(gain):
        return heedful.attention(gain * rows, rows, rows).sum()

    rows = normal(1, 11, 3)
    with pytest.warns(heedful.FallbackWarning, match='backend="reference".*third derivative'):
        jax.make_jaxpr(jax.grad(jax.grad(jax.grad(loss))))(1.0)


@pytest.mark.one_in(2)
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
