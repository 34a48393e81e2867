"""The delta rule, against its recurrence in float64."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from oracles.delta import check, inputs, ours, recurrence, results

import heedful
from heedful._ops.delta import api, native
from heedful.compat import fla

PATHS = "cpu", "reference"


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("decay", ["none", "token", "channel", "both"])
@pytest.mark.parametrize("normalize_qk", [False, True])
def test_decays(decay, normalize_qk, path):
    check(path, inputs(decay=decay), normalize_qk=normalize_qk, scale=0.7)


@pytest.mark.parametrize(("length", "dim", "value_dim"), [(1, 128, 128), (16, 1, 1), (17, 33, 64), (530, 8, 5)])
def test_sizes(length, dim, value_dim):
    check("cpu", inputs(length, dim, value_dim, batch=()))


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("decay", ["token", "channel"])
def test_harsh_decays(decay, path):
    given = inputs(decay=decay, harshness=30.0)
    given["log_decay" if decay == "token" else "channel_log_decay"][:, :, 20] = -math.inf
    check(path, given)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(dtype):
    given = inputs(with_state=False)
    check("cpu", given | {name: given[name].to(dtype) for name in ("q", "k", "v", "beta")}, normalize_qk=True)


@pytest.mark.parametrize("path", PATHS)
def test_gates_broadcast_and_the_layout_is_free(path):
    def flipped(path, q, k, v, **others):
        out, state = ours(
            path,
            **{name: x.swapaxes(-2, -3) for name, x in zip("qkv", (q, k, v), strict=True)},
            **others,
            layout="blhd",
        )
        return out.swapaxes(-2, -3), state

    given = inputs(batch=(2, 3))
    gates = {"beta": given["beta"][0, 0, :, :1], "log_decay": given["log_decay"][0, 0, 0]}
    check(path, given | gates | {"channel_log_decay": given["channel_log_decay"][0, :, :1, :1]}, run=flipped)


@pytest.mark.parametrize("path", PATHS)
def test_padding_leaves_the_state_alone_and_may_hold_nan(path):
    given, real = inputs(), torch.rand(2, 70) < 0.7
    check(path, given, key_mask=real, normalize_qk=True)
    spoiled = {
        name: x
        if name in ("q", "state")
        else x.masked_fill(~real[(slice(None), None, slice(None), None)[: x.ndim]], math.nan)
        for name, x in given.items()
    }
    found, clean = (results(lambda **arguments: ours(path, **arguments), x, key_mask=real) for x in (spoiled, given))
    torch.testing.assert_close(found, clean, rtol=0, atol=0)


def piece(given, tokens):
    return {name: x[:, :, tokens] for name, x in given.items() if name != "state"}


def test_pieces_equal_the_whole_to_the_bit_and_no_later_token_matters():
    def in_pieces(state, **given):
        outputs = []
        for tokens in slice(0, 0), slice(0, 1), slice(1, 40), slice(40, 70):
            out, state = ours("cpu", state=state, **piece(given, tokens))
            outputs.append(out)
        return torch.cat(outputs, -2), state

    given = inputs()
    whole = results(lambda **arguments: ours("cpu", **arguments), given)
    torch.testing.assert_close(results(in_pieces, given), whole, rtol=0, atol=0)
    for name in "k", "v", "beta":
        given[name][:, :, 33:] = math.nan
    assert torch.equal(ours("cpu", **given)[0][:, :, :33], whole["out"][:, :, :33])


BOUNDS = [0, 5, 5, 45, 66]


def each_sequence(state=None, cu_seqlens=None, **given):
    runs = [
        recurrence(**piece(given, slice(first, end)), state=None if state is None else state[index])
        for index, (first, end) in enumerate(itertools.pairwise(BOUNDS))
    ]
    return torch.cat([*(out for out, _ in runs), given["v"][:, :, 66:] * 0], -2), torch.cat(
        [state for _, state in runs]
    )


@pytest.mark.parametrize("path", PATHS)
def test_packed_sequences_never_meet(path):
    given, bounds = inputs(batch=(1,)) | {"state": torch.randn(4, 4, 20, 37)}, torch.tensor(BOUNDS)
    check(path, given, each_sequence, cu_seqlens=bounds)
    del given["state"]
    out = heedful.delta_attention(**given, cu_seqlens=bounds, backend=path)
    torch.testing.assert_close(out, each_sequence(**given)[0])


def test_threads_share_a_heads_columns():
    given = inputs(value_dim=100, batch=())
    heedful.set_num_threads(1)
    alone = ours("cpu", **given)
    heedful.set_num_threads(3)
    torch.testing.assert_close(ours("cpu", **given), alone, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("threads", [8, 64])
def test_threads_share_a_heads_columns_backward(threads, dtype):
    heedful.set_num_threads(threads)
    given = inputs(300, value_dim=100, batch=())
    check("cpu", given | {name: given[name].to(dtype) for name in "qkv"}, normalize_qk=True)


def assert_close(found, expected):
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        torch.testing.assert_close(
            *(z if torch.is_tensor(z) else torch.tensor(np.asarray(z)) for z in (x, y)), rtol=2e-4, atol=2e-4
        )


def loss_of(function, xp=torch, **options):
    return lambda given: sum(xp.sin(x).sum() for x in function(**given, **options))


def test_numpy():
    given = inputs()
    for path in PATHS:
        assert_close(ours(path, **{name: x.numpy() for name, x in given.items()}), recurrence(**given))


@pytest.mark.one_in(3)
@pytest.mark.parametrize("path", ["cpu", "xla"])
@pytest.mark.parametrize("packed", [False, True])
def test_jax_under_jit_vmap_and_grad(packed, path):
    given = inputs(batch=(1,)) | {"state": torch.randn(4 if packed else 1, 4, 20, 37)}
    in_jax, options = (
        {name: jnp.asarray(x.numpy()) for name, x in given.items()},
        {"cu_seqlens": jnp.array(BOUNDS)} if packed else {},
    )

    def gradient(v):
        return jax.grad(loss_of(lambda **arguments: ours(path, **arguments), jnp, **options))(in_jax | {"v": v})

    found = jax.jit(jax.vmap(gradient))(jnp.stack([in_jax["v"] * 0, in_jax["v"]]))
    assert_close(
        jax.tree.map(lambda x: x[1], found), torch.func.grad(loss_of(each_sequence if packed else recurrence))(given)
    )


@pytest.mark.parametrize("transform", ["compile", "vmap", "jvp", "twice", "checkpoint"])
def test_pytorchs_transforms(transform):
    given = inputs(20)

    def gradients(loss):
        leaves = {name: x.clone().requires_grad_() for name, x in given.items()}
        return torch.autograd.grad(loss(leaves), list(leaves.values()))

    def run(loss, is_ours):
        torch.compiler.reset()
        return {
            "compile": lambda: gradients(torch.compile(loss, fullgraph=True, backend="aot_eager") if is_ours else loss),
            "vmap": lambda: torch.vmap(lambda beta: torch.func.grad(loss)(given | {"beta": beta}))(
                torch.stack([given["beta"], given["beta"] / 2])
            ),
            "jvp": lambda: torch.func.jvp(loss, (given,), (given,))[1] / 100,
            "twice": lambda: gradients(lambda leaves: torch.func.grad(loss)(leaves)["k"].square().mean()),
            "checkpoint": lambda: gradients(
                lambda leaves: torch.utils.checkpoint.checkpoint(loss, leaves, use_reentrant=False)
            ),
        }[transform]()

    assert_close(run(loss_of(lambda **arguments: ours(None, **arguments)), True), run(loss_of(recurrence), False))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"log_decay": torch.full((1,), 0.1)}, ValueError, "log_decay must be <= 0"),
        ({"channel_log_decay": torch.eye(20)[0]}, ValueError, "channel_log_decay must be <= 0"),
        ({"beta": torch.ones(2, 70, 4)}, ValueError, r"beta must broadcast to .*heads-first"),
        ({"beta": None}, TypeError, "beta must be a PyTorch tensor"),
        ({"v": torch.ones(2, 3, 70, 8)}, ValueError, "divide that in v, got 2 and 3"),
        ({"k": torch.ones(2, 2, 71, 20)}, ValueError, "the same heads, length and head size"),
        ({"state": torch.ones(2, 4, 20, 37)}, TypeError, "state must be the dict"),
        ({"state": {"values": torch.ones(2, 4, 20, 37)}}, ValueError, "'delta_values' alone"),
        ({"state": {"delta_values": torch.ones(2, 4, 37, 20)}}, ValueError, r"\(2, 4, 20, 37\), got \(2, 4, 37, 20\)"),
        ({"state": {"delta_values": torch.ones(2, 4, 20, 37).half()}}, TypeError, "do not cast a state"),
        ({"cu_seqlens": torch.tensor([0, 70])}, ValueError, "one packed row"),
    ],
)
def test_bad_input(changes, error, message):
    with pytest.raises(error, match=message):
        heedful.delta_attention(**inputs(with_state=False) | changes)


@pytest.mark.parametrize("decay", ["none", "token", "channel"])
@pytest.mark.parametrize("value_dim", [16, 80])
def test_steps_give_the_wholes_bits_and_are_bound(decay, value_dim, monkeypatch):
    given, checked = inputs(length=6, value_dim=value_dim, decay=decay), []
    expected, state, outputs = ours("cpu", **given), given.pop("state"), []
    monkeypatch.setattr(api, "delta_call", lambda *x, real=api.delta_call, **y: checked.append(1) or real(*x, **y))
    for token in range(6):
        out, state = ours("cpu", state, **{name: x[:, :, token : token + 1] for name, x in given.items()})
        outputs.append(out)
    assert torch.equal(torch.cat(outputs, -2), expected[0])
    assert torch.equal(state, expected[1])
    assert len(checked) == 1


def test_a_bound_call_still_refuses_a_positive_decay():
    given = inputs(length=1)
    ours("cpu", **given)
    with pytest.raises(ValueError, match="log_decay must be <= 0"):
        ours("cpu", **given | {"log_decay": -given["log_decay"]})


@pytest.mark.parametrize("decay", ["none", "token", "channel", "both"])
def test_what_flash_linear_attention_is_given(decay, monkeypatch):
    """heedful's module of its signatures stands for it, and the CPU for a GPU."""
    monkeypatch.setattr(native, "_library", lambda: fla)
    monkeypatch.setattr(native, "_DEVICE", "cpu")
    given = {name: x.bfloat16() if name in "qkv" else x for name, x in inputs(decay=decay).items()}
    options = {"normalize_qk": True, "scale": 0.3}
    found, expected = (ours(path, **given, **options) for path in ("native", "cpu"))
    torch.testing.assert_close(found, expected, rtol=1e-2, atol=1e-3)
    with pytest.raises(ValueError, match="is not given key_mask"):
        ours("native", **given, key_mask=torch.ones(2, 70, dtype=torch.bool))
