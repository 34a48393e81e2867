"""`precision="int8"` against the formula in float64. The bounds are a few times the error of right scales."""

import math
from unittest import mock

import jax
import pytest
import torch
from jax_bridge import to_jax, to_torch
from options import OPTIONS
from oracles.attention import formula, kept_weights, qkv

import heedful
from heedful._ops.attention.cpu.int8 import plan

pytestmark = pytest.mark.usefixtures("poisoned_memory")
KERNEL = plan.FORWARD.name


def at_any_size():
    """In int8, even where that is slower."""
    return mock.patch.object(plan, "why_no_gain", return_value=None)


@pytest.fixture
def forced():
    with at_any_size():
        yield


def error_of(found, exact):
    return float((found.double() - exact).norm() / exact.norm().clamp(min=1e-30))


def exact(q, k, v, seed=None, **options):
    if options.get("dropout"):
        options["kept"] = kept_weights((*q.shape[:-1], k.shape[-2]), options["dropout"], seed)
    return formula(q.double(), k.double(), v.double(), **options)


def check(q, k, v, tolerance=0.035, **options):
    out, lse = heedful.attention(q, k, v, precision="int8", return_lse=True, **options)
    expected, expected_lse = exact(q, k, v, **options)
    assert out.dtype == q.dtype
    assert error_of(out, expected) < tolerance
    sees = expected_lse.isfinite()
    assert torch.equal(lse.isfinite(), sees)
    assert ((lse - expected_lse)[sees] ** 2).sum() <= tolerance**2 * sees.sum()
    return out


@pytest.mark.parametrize("option", OPTIONS)
def test_every_option(option, forced, kernels):
    check(*qkv((2,), 4, 2, 150, 333, 40, 24), **OPTIONS[option](2, 4, 150, 333))
    assert KERNEL in kernels


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("queries", "keys", "dim"), [(1, 700, 64), (257, 257, 128), (70, 1, 16), (5, 193, 3)])
def test_shapes_and_dtypes(queries, keys, dim, dtype, forced):
    check(*qkv((2,), 6, 2, queries, keys, dim, dtype=dtype), causal=True)


def test_functions(forced, kernels):
    q, k, v = qkv((1,), 2, 2, 300, 300, 32)
    mask = heedful.block_mask(lambda b, h, i, j: (i + j) % 5 != 0, None, None, 300, 300)
    options = {"score_mod": lambda s, b, h, i, j: s + (j - i) * 0.01, "mask": mask}
    expected = heedful.attention(q, k, v, **options).double()
    assert 0 < error_of(heedful.attention(q, k, v, precision="int8", **options), expected) < 0.035
    assert KERNEL in kernels


def test_packed_sequences(forced, kernels):
    q, k, v = torch.randn(3, 700, 2, 32)
    bounds = torch.tensor([0, 1, 1, 300, 700])
    expected = heedful.varlen_attention(q, k, v, bounds, causal=True).double()
    found = heedful.varlen_attention(q, k, v, bounds, causal=True, precision="int8")
    assert all(error_of(found[rows], expected[rows]) < 0.035 for rows in (slice(1), slice(1, 300), slice(300, None)))
    assert KERNEL in kernels


def with_an_outlying_feature(q, k, v):
    k[..., 3] *= 8
    q[..., 3] /= 8


def with_an_offset(q, k, v):
    k += 30 * torch.randn(k.shape[-1])


def with_a_sink(q, k, v):
    """No query is drawn to it, so that the other keys decide the result."""
    k[:, :, 0], q[..., 0] = 0, -q[..., 0].abs() - 0.5
    k[:, :, 0, 0] = 300


def with_a_huge_query(q, k, v):
    q[:, :, 0] *= 1000


def with_a_huge_value(q, k, v):
    v[:, :, -1] *= 1000


@pytest.mark.parametrize(
    "spoil", [with_an_outlying_feature, with_an_offset, with_a_sink, with_a_huge_query, with_a_huge_value]
)
def test_an_outlier_does_not_spoil_the_others(spoil, forced):
    q, k, v = qkv((1,), 2, 2, 600, 600, 64)
    spoil(q, k, v)
    found, expected = heedful.attention(q, k, v, causal=True, precision="int8"), exact(q, k, v, causal=True)[0]
    assert error_of(found[:, :, 1:-1], expected[:, :, 1:-1]) < 0.045


def test_nothing_saturates(forced):
    signs = torch.randint(2, (64,)) * 2.0 - 1
    check(*(signs.expand(1, 2, 300, 64) * x for x in (0.1, torch.rand(300, 1), 1)), tolerance=0.01)


@pytest.mark.parametrize("later", [1000.0, math.nan])
@pytest.mark.parametrize("first", [1, 15, 64, 200, 399])
def test_a_later_token_never_changes_an_earlier_output(first, later, forced):
    inputs = qkv((1,), 2, 1, 400, 400, 32)
    before = heedful.attention(*inputs, causal=True, precision="int8")
    for x in inputs:
        x[:, :, first:] *= later
    after = heedful.attention(*inputs, causal=True, precision="int8")
    assert torch.equal(after[:, :, :first], before[:, :, :first])
    assert after[:, :, first:].isnan().all() == math.isnan(later)


@pytest.mark.parametrize("junk", [1e6, math.nan])
def test_padding_reaches_nothing(junk, forced):
    (q, k, v), real = qkv((1,), 2, 2, 300, 300, 32), torch.arange(300)[None] >= 37
    before = check(q, k, v, key_mask=real)
    k[:, :, :37] = v[:, :, :37] = junk
    assert torch.equal(heedful.attention(q, k, v, key_mask=real, precision="int8"), before)


def test_it_runs_where_it_gains_and_explain_says_so(kernels):
    long, short = qkv((1,), 2, 2, 1024, 1024, 64), qkv((1,), 2, 2, 16, 16, 64)
    assert heedful.explain(*long, precision="int8").precision == "int8"
    check(*long)
    assert KERNEL in kernels
    for inputs, backend in (short, None), (long, "reference"):
        explanation = heedful.explain(*inputs, precision="int8", backend=backend)
        assert explanation.precision is None
        assert "at full precision" in str(explanation)
        found, expected = (heedful.attention(*inputs, precision=x, backend=backend) for x in ("int8", None))
        assert torch.equal(found, expected)


@pytest.mark.parametrize("length", [8, 1024])
def test_gradients_are_refused_at_any_size(length):
    q, k, v = qkv((1,), 2, 2, length, length, 64)
    with pytest.raises(ValueError, match="no gradients"):
        heedful.attention(q, k.requires_grad_(), v, precision="int8")
    with torch.no_grad():
        check(q, k, v)
    with pytest.raises(ValueError, match="no gradients"):
        jax.grad(lambda x: heedful.attention(x, x, x, precision="int8").sum())(to_jax(q))


def test_another_precision_is_refused():
    with pytest.raises(ValueError, match="precision"):
        heedful.attention(*qkv(), precision="int4")


def test_every_framework_and_compiler_gives_the_same_bits():
    def attend(*inputs):
        return heedful.attention(*inputs, causal=True, precision="int8")

    inputs = qkv((1,), 2, 1, 1024, 1024, 64)
    expected = attend(*inputs)
    assert not torch.equal(expected, heedful.attention(*inputs, causal=True))
    assert torch.equal(torch.from_numpy(attend(*(x.numpy() for x in inputs))), expected)
    assert torch.equal(to_torch(jax.jit(attend)(*map(to_jax, inputs))), expected)
    assert torch.equal(torch.compile(attend, backend="aot_eager", fullgraph=True)(*inputs), expected)
