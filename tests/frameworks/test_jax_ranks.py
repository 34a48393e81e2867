"""XLA's CPU backend can crash on sums and products of arrays with seven axes or more. Which ones depends on the CPU."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax_samples import exact, inputs, linear, normal

import heedful
from heedful._tools.diagnose.samples import samples

SAMPLES = {name: sample for name, sample in samples().items() if not sample.with_tangents}
del SAMPLES["attention, int8 cache"]  # it has only kernels


def highest_rank(function, *arguments, platform="cpu"):
    """Among the lowered program's matrix products, and its reductions of more than one element."""
    text, ranks = jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,)).as_text(), []
    for kind, types in re.findall(r"stablehlo\.(dot_general|reduce)\b.* : (\(.*)", text):
        first, *others = [[int(n) for n in shape.split("x")[:-1]] for shape in re.findall(r"<((?:\d+x)*)\w+>", types)]
        if kind == "dot_general" or math.prod(first) > math.prod(others[-1]):
            ranks.append(max(map(len, [first, *others])))
    return max(ranks)


def with_gradients(function):
    def both(*arguments):
        out, pull_back = jax.vjp(function, *arguments)
        return out, pull_back(out)

    return both


def rank_under_vmaps(function, shapes, **options):
    """Of three, which map the queries, everything else, and both."""
    for of_q, of_others in (0, None), (None, 0), (0, 0):
        function = jax.vmap(function, ({name: of_q if name == "q" else of_others for name in shapes},))
    given = {name: jax.ShapeDtypeStruct((2, 3, *shape), jnp.float32) for name, shape in shapes.items()}
    return highest_rank(function, given, **options)


@pytest.mark.one_in(6)
@pytest.mark.parametrize("name", SAMPLES)
def test_no_vmap_adds_to_the_rank_of_what_an_xla_path_sums(name):
    sample = SAMPLES[name]

    def attend(given):
        return sample.function(**given, **sample.options, backend="xla")

    assert rank_under_vmaps(with_gradients(attend) if sample.has_gradients else attend, sample.shapes) <= 5


PACKED_SHAPES = {"q": (1, 2, 70, 8), "k": (1, 2, 70, 8), "v": (1, 4, 70, 5), "channel_log_decay": (1, 4, 70, 8)}


def packed_delta(backend):
    options = {"cu_seqlens": np.array([0, 5, 5, 70]), "return_state": True, "normalize_qk": True, "backend": backend}
    return lambda given: heedful.delta_attention(**given, beta=given["v"][..., 0], **options)


@pytest.mark.parametrize("way", ["xla", "cpu"])
def test_nor_to_that_of_the_packed_delta_rule_whose_sequences_are_one_more_axis(way):
    """The kernels leave its second derivatives to that path."""
    gradients = with_gradients(packed_delta(way))
    function = gradients if way == "xla" else lambda given: jax.jvp(gradients, (given,), (given,))
    assert rank_under_vmaps(function, PACKED_SHAPES) <= 5


def test_the_reference_of_the_delta_rule_has_room_for_a_vmap():
    given = {name: jnp.zeros((2, *shape)) for name, shape in PACKED_SHAPES.items()}
    assert highest_rank(jax.vmap(with_gradients(packed_delta("reference"))), given) <= 6


def test_other_devices_take_the_whole_batch_at_once():
    assert rank_under_vmaps(packed_delta("xla"), PACKED_SHAPES, platform="tpu") > 7


@pytest.mark.parametrize("outer", [(2, 1, 3), (2, 0, 3)])
def test_many_batch_axes_give_what_one_does_and_shared_inputs_sum_their_gradients(outer):
    q, bias = normal(*outer, 2, 1, 2, 9, 8), normal(outer[0], 1, 1, 1, 1, 2, 9, 9)

    def by_axes(q, bias):
        return heedful.attention(q, q, q, bias=bias, backend="xla")

    def flattened(q, bias):
        rows, biases = (jnp.broadcast_to(x, (*q.shape[:-1], x.shape[-1])) for x in (q, bias))
        rows, biases = (x.reshape(math.prod(q.shape[:-3]), *x.shape[-3:]) for x in (rows, biases))
        return heedful.attention(rows, rows, rows, bias=biases, backend="reference").reshape(q.shape)

    found, expected = (jax.tree.leaves(jax.jit(with_gradients(each))(q, bias)) for each in (by_axes, flattened))
    for pair in zip(found, expected, strict=True):
        np.testing.assert_allclose(*pair, atol=1e-4, strict=True)


@pytest.mark.one_in(2)
@pytest.mark.parametrize("attend", [exact, linear])
def test_the_loop_runs_inside_shard_map(attend):
    mesh, by_sample = jax.make_mesh((2,), ("samples",)), jax.P("samples")
    mapped, arguments = jax.vmap(with_gradients(lambda *given: attend(*given, backend="xla"))), inputs(4)
    placed = jax.device_put(arguments, jax.NamedSharding(mesh, by_sample))
    found = jax.jit(jax.shard_map(mapped, mesh=mesh, in_specs=by_sample, out_specs=by_sample))(*placed)
    expected = jax.jit(jax.vmap(with_gradients(lambda *given: attend(*given, backend="reference"))))(*arguments)
    for pair in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-3, atol=1e-3)
