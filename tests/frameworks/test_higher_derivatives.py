"""Forward mode and second derivatives, against those of the tests' float64 formulas."""

import math
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from function_samples import TABLE, captured, formula_with, mask_mods, score_mods
from oracles.attention import assert_accurate, formula, kept_weights
from torch.autograd import forward_ad

import heedful

pytestmark = pytest.mark.filterwarnings("error::heedful.FallbackWarning")
VALUES, KEY_MASK = captured(), torch.arange(260).reshape(2, 130) % 97 > 20
DOCUMENTS, BOUNDS = mask_mods(VALUES["documents"], None)["documents"], torch.tensor([0, 5, 5, 120, 128])
PROJECTION = torch.from_numpy(heedful.random_projection(20, 12))
QKV = {"q": (2, 4, 110, 12), "k": (2, 2, 130, 12), "v": (2, 2, 130, 20)}
SAME_LENGTH = QKV | {"q": (2, 4, 130, 12)}
MAP = {"q": (2, 9, 11, 4, 12), "k": (2, 9, 11, 2, 12), "v": (2, 9, 11, 2, 20)}


def like(constant, array):
    """A constant in the array's framework."""
    return torch.as_tensor(constant) if torch.is_tensor(array) else jnp.asarray(np.asarray(constant))


def exact(**options):
    def ours(path, **inputs):
        own = {name: like(x, inputs["q"]) if torch.is_tensor(x) else x for name, x in options.items()}
        return heedful.attention(**inputs, **own, return_lse=True, backend=path)

    def dense(**inputs):
        own = {name: x for name, x in options.items() if name != "seed"}
        if "seed" in options:
            own["kept"] = kept_weights((2, 4, 110, 130), options["dropout"], options["seed"])
        return formula(**inputs, **own)

    return ours, dense


def with_function(name):
    def ours(path, table, **inputs):
        xp, documents = torch if torch.is_tensor(table) else jnp, like(VALUES["documents"], table)
        mask = heedful.block_mask(mask_mods(documents, None)["documents"], 2, None, 110, 130)
        score_mod = score_mods(xp, table, like(VALUES["buckets"], table))[name]
        return heedful.attention(**inputs, score_mod=score_mod, mask=mask, softcap=3.0, return_lse=True, backend=path)

    def dense(table, **inputs):
        return formula_with(score_mods(torch, table, VALUES["buckets"])[name], DOCUMENTS, **inputs, softcap=3.0)

    return ours, dense


def by_reference(ours):
    """For the operations whose reference other tests hold to a formula of their own."""
    return ours, lambda **inputs: ours("reference", **inputs)


def packed(path, q, k, v):
    return heedful.varlen_attention(q, k, v, like(BOUNDS, q), causal=True, return_lse=True, backend=path)


def cosine(path, **inputs):
    return (heedful.cosine_attention(**inputs, backend=path),)


def neighborhood(path, **inputs):
    return heedful.neighborhood_attention(**inputs, kernel_size=(5, 3), dilation=(1, 2), return_lse=True, backend=path)


def linear(feature_map, harshness=0.1, **options):
    def ours(path, q, k, v, rates=None):
        shared = {"feature_map": feature_map, "backend": path, "return_lse": feature_map != "identity", **options}
        shared["projection"] = like(PROJECTION, q) if feature_map in ("favor", "relu") else None
        real = like(KEY_MASK, q)
        if rates is None:
            found = heedful.linear_attention(q, k, v, key_mask=real, **shared)
            return found if shared["return_lse"] else (found,)
        state, results = None, []
        for rows in slice(0, 75), slice(75, 130):
            own = {"key_mask": real[:, rows], "log_decay": -harshness * rates[..., rows] ** 2, "state": state}
            *found, state = heedful.linear_attention(
                *(x[:, :, rows] for x in (q, k, v)), causal=True, return_state=True, **shared, **own
            )
            results += [x / 8 for x in found]  # unnormalised sums are large, and the loss's sine would magnify errors
        return tuple(results)

    return by_reference(ours)


DECAYED = SAME_LENGTH | {"rates": (2, 4, 130)}
EXTRAS = {"rpb": (4, 9, 5), "scale": (4,), "extra_keys": (2, 3, 2, 12), "extra_values": (2, 3, 2, 20)}
CASES = {
    "plain": (*exact(), QKV),
    "window": (*exact(causal=True, window=(30, None), key_mask=KEY_MASK, alibi=torch.linspace(0, 0.1, 4)), QKV),
    "learned": (*exact(softcap=2.0, key_mask=KEY_MASK), QKV | {"bias": (1, 4, 110, 130), "scale": (4,), "sinks": (4,)}),
    "dropout": (*exact(dropout=0.3, seed=3), QKV | {"sinks": (4,)}),
    "relative": (*with_function("relative"), QKV | {"table": TABLE.shape}),
    "nonlinear": (*with_function("powers"), QKV | {"table": TABLE.shape, "bias": (2, 1, 1, 130)}),
    "packed": (*by_reference(packed), {"q": (130, 4, 12), "k": (130, 2, 12), "v": (130, 2, 20)}),
    "cosine": (*by_reference(cosine), QKV | {"scale": (4,)}),
    "neighborhood": (*by_reference(neighborhood), MAP),
    "rpb": (*by_reference(neighborhood), MAP | EXTRAS),
    "elu": (*linear("elu"), DECAYED),
    "favor": (*linear("favor"), DECAYED),
    "favor-harsh": (*linear("favor", 20.0, normalize=False), DECAYED),
    "favor-full": (*linear("favor"), QKV),
    "relu-full": (*linear("relu"), QKV),
    "identity": (*linear("identity", 3.0, normalize=False), DECAYED),
}


def draw(shapes):
    """Exact in half precision."""
    return {name: (torch.randn(shape) * 24).round() / 32 for name, shape in shapes.items()}


def finite(xp, outputs):
    return tuple(xp.where(x > -math.inf, x, 0) for x in outputs)


def loss_of(xp, outputs):
    return sum(xp.sin(x).sum() for x in finite(xp, outputs))


def derivatives(function, inputs, direction, dtype):
    """The outputs' tangents, and a product with the loss's Hessian."""
    inputs, direction = (
        {name: x.to(dtype if name in "qkv" else torch.promote_types(dtype, torch.float32)) for name, x in group.items()}
        for group in (inputs, direction)
    )
    tangents = torch.func.jvp(lambda given: finite(torch, function(**given)), (inputs,), (direction,))[1]
    leaves = [x.detach().requires_grad_() for x in inputs.values()]
    loss = loss_of(torch, function(**dict(zip(inputs, leaves, strict=True))))
    first = torch.autograd.grad(loss, leaves, create_graph=True)
    return *tangents, *torch.autograd.grad(first, leaves, list(direction.values()))


def assert_all_accurate(found, exact, naive, dtype):
    for index, results in enumerate(zip(found, exact, naive, strict=True)):
        assert_accurate(f"d_{index}", *results, dtype)


@pytest.mark.parametrize(
    ("case", "dtype"),
    [*((case, torch.float32) for case in CASES), ("window", torch.bfloat16), ("neighborhood", torch.float16)],
)
def test_pytorch(case, dtype):
    ours, dense, shapes = CASES[case]
    inputs, direction = draw(shapes), draw(shapes)
    found = derivatives(lambda **given: ours("cpu", **given), inputs, direction, dtype)
    assert_all_accurate(found, *(derivatives(dense, inputs, direction, x) for x in (torch.float64, dtype)), dtype)


@pytest.mark.one_in(8)
@pytest.mark.parametrize("path", ["cpu", "xla"])
@pytest.mark.parametrize("case", CASES)
def test_jax(case, path):
    ours, dense, shapes = CASES[case]
    inputs, direction = draw(shapes), draw(shapes)

    @jax.jit
    def find(inputs, direction):
        def slope(given):
            return jax.tree.reduce(jnp.add, jax.tree.map(jnp.vdot, jax.grad(loss)(given), direction))

        def loss(given):
            return loss_of(jnp, ours(path, **given))

        return jax.jvp(lambda given: finite(jnp, ours(path, **given)), (inputs,), (direction,))[1], jax.grad(slope)(
            inputs
        )

    tangents, second = find(
        *({name: jnp.asarray(x.numpy()) for name, x in group.items()} for group in (inputs, direction))
    )
    found = [torch.tensor(np.asarray(x)) for x in (*tangents, *map(second.get, inputs))]
    for got, expected in zip(found, derivatives(dense, inputs, direction, torch.float64), strict=True):
        assert (got - expected).abs().max() <= 1e-4 * expected.abs().max()


@pytest.mark.parametrize("moved", ["q", "k", "v", "bias", "scale", "sinks"])
def test_one_input_at_a_time(moved):
    ours, dense, shapes = CASES["learned"]
    inputs, direction = draw(shapes), draw({moved: shapes[moved]})

    def run(function, dtype):
        fixed = {name: x.to(dtype) for name, x in inputs.items()}
        return derivatives(lambda **given: function(**(fixed | given)), {moved: inputs[moved]}, direction, dtype)

    found = run(lambda **given: ours("cpu", **given), torch.float32)
    assert_all_accurate(found, run(dense, torch.float64), run(dense, torch.float32), torch.float32)


def small(attend, xp):
    return lambda x: xp.sin(attend(x[:, :5], x[:, 3:] * 2, xp.cos(x[:, 3:]), causal=True)).sum()


def _orders(d):
    """Ways to take two or three derivatives, in torch.func's or JAX's words."""
    return {
        "hessian": lambda f: d.jacfwd(d.jacrev(f)),
        "reverse of forward": lambda f: d.jacrev(d.jacfwd(f)),
        "reverse twice": lambda f: d.jacrev(d.jacrev(f)),
        "forward twice": lambda f: d.jacfwd(d.jacfwd(f)),
        "reverse thrice": lambda f: d.grad(lambda x: (d.grad(lambda y: (d.grad(f)(y) ** 2).sum())(x) ** 2).sum()),
        "forward of two": lambda f: d.jacfwd(d.grad(lambda y: (d.grad(f)(y) ** 2).sum())),
        "reverse of hessian": lambda f: d.grad(lambda x: (d.jacfwd(d.jacrev(f))(x) ** 2).sum()),
    }


@pytest.mark.one_in(3)
@pytest.mark.parametrize("framework", ["torch", "jax"])
@pytest.mark.parametrize("order", _orders(None))
def test_every_order_of_modes(order, framework):
    x = torch.randn(2, 9, 3)
    expected = _orders(torch.func)[order](small(lambda *qkv, **options: formula(*qkv, **options)[0], torch))(x.double())
    with warnings.catch_warnings():
        if order in list(_orders(None))[3 if framework == "torch" else 4 :]:
            warnings.simplefilter("ignore", heedful.FallbackWarning)
        if framework == "torch":
            found = _orders(torch.func)[order](small(heedful.attention, torch))(x)
        else:
            found = jax.jit(_orders(jax)[order](small(heedful.attention, jnp)))(x.numpy())
    assert (torch.tensor(np.asarray(found)) - expected).abs().max() <= 1e-4 * expected.abs().max()


@pytest.mark.one_in(2)
@pytest.mark.parametrize("case", ["plain", "neighborhood", "favor"])
@pytest.mark.parametrize("form", ["func", "dual", "compiled"])
def test_meanflows_step(case, form):
    """The loss has the output and its tangent, and gradients pass through one or both."""
    ours, dense, shapes = CASES[case]
    inputs, direction = draw(shapes), draw(shapes)

    def loss(function, weight, dual):
        def model(q):
            return function(**(inputs | {"q": q * weight, "v": inputs["v"] * weight}))[0]

        if dual:
            with forward_ad.dual_level():
                out, tangent = forward_ad.unpack_dual(model(forward_ad.make_dual(inputs["q"], direction["q"])))
        else:
            out, tangent = torch.func.jvp(model, (inputs["q"],), (direction["q"],))
        return (out - tangent.detach()).square().sum() + (0 if form == "compiled" else tangent.sin().sum())

    torch.compiler.reset()
    run = torch.compile(loss, fullgraph=True, backend="aot_eager") if form == "compiled" else loss
    weight = torch.tensor(0.8, requires_grad=True)
    found = torch.autograd.grad(run(lambda **given: ours(None, **given), weight, form == "dual"), weight)
    torch.testing.assert_close(found, torch.autograd.grad(loss(dense, weight, False), weight), rtol=1e-4, atol=0)


def test_tangents_through_a_backward_pass_with_dual_tensors():
    q, k, v, direction = torch.randn(4, 2, 2, 40, 8)

    def run(attend, moves_inputs):
        with forward_ad.dual_level():
            leaf = q.clone().requires_grad_()
            out = attend(forward_ad.make_dual(leaf, direction) if moves_inputs else leaf, k, v)
            gradient = torch.autograd.grad(out, leaf, forward_ad.make_dual(v, k))[0]
            return forward_ad.unpack_dual(gradient).tangent

    for moves_inputs in True, False:
        expected = run(lambda q, k, v: (weights := (q @ k.mT / 8**0.5).exp()) / weights.sum(-1, True) @ v, moves_inputs)
        torch.testing.assert_close(run(heedful.attention, moves_inputs), expected, rtol=1e-4, atol=1e-4)


def test_padding_may_hold_nan():
    inputs, direction = draw(QKV), draw(QKV)
    ours = exact(key_mask=KEY_MASK)[0]
    clean = derivatives(lambda **given: ours("cpu", **given), inputs, direction, torch.float32)
    for x in inputs["k"], inputs["v"], direction["k"], direction["v"]:
        x.masked_fill_(~KEY_MASK[:, None, :, None], math.nan)
    found = derivatives(lambda **given: ours("cpu", **given), inputs, direction, torch.float32)
    torch.testing.assert_close(found, clean, rtol=0, atol=0)


def test_a_dual_level_leaves_calls_without_tangents_on_the_bound_path(monkeypatch):
    q = torch.randn(1, 2, 40, 8)
    expected = heedful.attention(q, q, q)
    monkeypatch.setattr("heedful._ops.attention.api.dense_call", None)
    with forward_ad.dual_level():
        assert torch.equal(heedful.attention(q, q, q), expected)


def test_the_second_derivatives_schedule_with_parts():
    heedful.set_num_threads(3)
    shapes = {"q": (1, 400, 8), "k": (1, 400, 8), "v": (1, 400, 8), "scale": (1,), "sinks": (1,)}
    inputs, direction, (ours, dense) = draw(shapes), draw(shapes), exact(causal=True)
    found = derivatives(lambda **given: ours("cpu", **given), inputs, direction, torch.float32)
    expected = (derivatives(dense, inputs, direction, dtype) for dtype in (torch.float64, torch.float32))
    assert_all_accurate(found, *expected, torch.float32)
