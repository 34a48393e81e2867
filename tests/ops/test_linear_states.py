"""A state continues with the projection that made it, and with no other."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx

import heedful
import heedful.flax
from heedful import linear_attention, random_projection
from heedful.compat import performer as compat
from heedful.nn import PerformerAttention

W = random_projection(24, 8)
ROWS = np.random.default_rng(0).standard_normal((3, 2, 2, 9, 8), np.float32)
FRAMEWORKS = {"numpy": np.asarray, "torch": lambda x: torch.tensor(np.asarray(x)), "jax": jnp.asarray}
OTHERS = {
    "redrawn": random_projection(24, 8, seed=1),
    "rows exchanged": W[[1, 0, *range(2, 24)]],
    "columns exchanged": W[:, [1, 0, *range(2, 8)]],
    "negated": -W,
    "slightly scaled": W * np.float32(1.0001),
    "one entry moved": W + np.float32(1e-3) * (np.arange(24 * 8).reshape(24, 8) == 77),
}
REFUSAL = "made with another projection"


def attend(rows, projection, feature_map="favor", **options):
    return linear_attention(*rows, feature_map=feature_map, projection=projection, causal=True, **options)


def first_state(convert, projection=W, **options):
    return attend(convert(ROWS[..., :8, :]), projection, return_state=True, **options)[1]


def assert_continues(out, tolerance=1e-5, **options):
    expected = attend(ROWS, W, **options)[..., 8:, :]
    np.testing.assert_allclose(np.asarray(out), expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("feature_map", ["favor", "relu"])
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_any_other_projection_is_refused(framework, feature_map):
    convert = FRAMEWORKS[framework]
    state, new = first_state(convert, feature_map=feature_map), convert(ROWS[..., 8:, :])
    for return_state in False, True:
        attend(new, convert(W), feature_map, state=state, return_state=return_state)
        for other in OTHERS.values():
            with pytest.raises(ValueError, match=REFUSAL):
                attend(new, convert(other), feature_map, state=state, return_state=return_state)


@pytest.mark.parametrize("options", [{"cu_seqlens": torch.tensor([0, 3, 9])}, {"channel_log_decay": -torch.ones(1)}])
def test_packed_and_gated_calls_refuse_it_too(options):
    rows = torch.tensor(ROWS[:, :1])
    state = attend(rows, W, return_state=True, **options)[1]
    assert len({x.shape[:2] for x in state.values()}) == 1
    attend(rows, W, state=state, **options)
    with pytest.raises(ValueError, match=REFUSAL):
        attend(rows, OTHERS["redrawn"], state=state, **options)


def test_an_edit_in_place_and_one_sample_from_elsewhere_are_refused():
    projection, new = torch.tensor(W), torch.tensor(ROWS[..., 8:, :])
    state = attend(new, projection, state=first_state(torch.tensor), return_state=True)[1]
    foreign = first_state(torch.tensor, OTHERS["redrawn"])
    mixed = {key: torch.cat([x[:1], foreign[key][1:]]) for key, x in state.items()}
    with pytest.raises(ValueError, match=REFUSAL):
        attend(new, projection, state=mixed, return_state=True)
    projection.data[5, 3] += 1
    with pytest.raises(ValueError, match=REFUSAL):
        attend(new, projection, state=state, return_state=True)


@pytest.mark.parametrize("first", FRAMEWORKS)
@pytest.mark.parametrize("second", FRAMEWORKS)
def test_a_state_moves_between_frameworks(first, second):
    state = {key: FRAMEWORKS[second](x) for key, x in first_state(FRAMEWORKS[first]).items()}
    assert_continues(attend(FRAMEWORKS[second](ROWS[..., 8:, :]), W.astype(np.float64), state=state))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_the_projection_may_change_its_dtype(dtype):
    for before, after in (W, torch.tensor(W).to(dtype)), (torch.tensor(W).to(dtype), torch.tensor(W)):
        state = first_state(torch.tensor, before)
        assert_continues(attend(torch.tensor(ROWS[..., 8:, :]), after, state=state, return_state=True)[0], 0.03)


@pytest.mark.parametrize("feature_map", ["favor", "relu", "elu"])
def test_a_step_through_the_bind_cache_equals_the_ordinary_one(feature_map, monkeypatch):
    rows, projection = torch.tensor(ROWS).transpose(-2, -3), None if feature_map == "elu" else torch.tensor(W)
    options = {"layout": "blhd", "log_decay": -torch.rand(2, 1), "key_mask": torch.rand(2, 9) < 0.7, "return_lse": True}
    options |= {"return_state": True, "state": attend(rows, projection, feature_map, **options, return_state=True)[2]}
    with torch.profiler.profile():  # under which nothing is bound
        expected = attend(rows, projection, feature_map, **options)
    monkeypatch.setattr("heedful._ops.linear.api.compute", None)
    torch.testing.assert_close(attend(rows, projection, feature_map, **options), expected, rtol=0, atol=0)


def test_a_state_that_names_no_projection_continues_and_then_names_one():
    state, new = first_state(torch.tensor), torch.tensor(ROWS[..., 8:, :])
    fingerprint = state.pop("favor_fingerprint")
    for given in state, state | {"favor_fingerprint": torch.zeros_like(fingerprint)}:
        out, after = attend(new, torch.tensor(W), state=given, return_state=True)
        assert_continues(out)
        torch.testing.assert_close(after["favor_fingerprint"], fingerprint)


def test_under_jit_a_state_that_does_not_fit_gives_nan_from_then_on():
    step = jax.jit(lambda w, state: attend(jnp.asarray(ROWS[..., 8:, :]), w, state=state, return_state=True))
    state = first_state(jnp.asarray)
    assert_continues(step(W, state)[0])
    out, spoiled = step(OTHERS["one entry moved"], state)
    assert jnp.isnan(out).all()
    assert jnp.isnan(step(W, spoiled)[0]).all()
    del state["favor_fingerprint"]
    out, after = step(W, state)
    assert_continues(out)
    assert after.keys() == state.keys(), "as a scan's carry must"


def test_a_compiled_layer_refuses_a_state_from_before_a_redraw():
    layer = PerformerAttention(16, 2, causal=True, local_heads=1, window=(3, 0), rotary=True).eval()
    x, compiled = torch.randn(2, 9, 16), torch.compile(layer, fullgraph=True, backend="aot_eager")
    state = layer(x[:, :8], return_state=True)[1]
    torch.testing.assert_close(compiled(x[:, 8:], state=state), layer(x)[:, 8:])
    layer.redraw()
    for call in layer, compiled:
        with pytest.raises(ValueError, match=REFUSAL):
            call(x[:, 8:], state=state)


def test_a_flax_layer_refuses_it():
    layer, x = heedful.flax.PerformerAttention(8, 1, causal=True, rngs=nnx.Rngs(0)), jnp.asarray(ROWS[0, 0])
    state = layer(x, return_state=True)[1]
    layer.redraw()
    with pytest.raises(ValueError, match=REFUSAL):
        layer(x, state=state)


@pytest.mark.parametrize("options", [{}, {"generalized_attention": True, "kernel_fn": torch.nn.Softplus()}])
def test_the_stand_in_refuses_it(options):
    model, x = compat.Performer(16, 1, 2, 8, causal=True, **options).eval(), torch.randn(1, 5, 16)
    state = model(x, return_state=True)[1]
    model(x, state=state)
    model.net.layers[0][0].fn.fast_attention.redraw_projection_matrix()
    with pytest.raises(ValueError, match=REFUSAL):
        model(x, state=state)
