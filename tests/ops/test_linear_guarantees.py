"""What linear attention promises: causality to the bit, harmless padding, an unbiased estimate, and a usable state."""

import copy
import io
import math

import numpy as np
import pytest
import torch
from oracles.attention import BACKENDS, qkv, results
from oracles.linear import formula, in_pieces, map_options

import heedful
from heedful import linear_attention, random_projection

pytestmark = pytest.mark.usefixtures("poisoned_memory")
FAVOR = map_options("favor", 32)


def assert_identical(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["favor", "elu", "relu"])
@pytest.mark.parametrize("deviation", [1, 20])
@pytest.mark.parametrize("cut", [1, 31, 45, 64])
@pytest.mark.parametrize("padded", [0, 40])
def test_no_output_depends_on_a_later_token(padded, cut, deviation, name):
    inputs, log_decay = [x * deviation for x in qkv(queries=140)], -torch.rand(140) / 4
    later = (torch.arange(140) >= cut + padded)[:, None]
    options = map_options(name, 32) | {"causal": True, "key_mask": torch.arange(140) >= padded}
    before = linear_attention(*inputs, log_decay=log_decay, **options)
    for factor in 0, 30:
        changed = [torch.where(later, x * factor, x) for x in inputs]
        after = linear_attention(*changed, log_decay=torch.where(later[:, 0], log_decay * factor, log_decay), **options)
        assert_identical(after[..., : cut + padded, :], before[..., : cut + padded, :])


@pytest.mark.parametrize("causal", [False, True])
def test_a_sample_alone_equals_the_sample_beside_nan_on_any_number_of_threads(causal):
    inputs = [x * 8 for x in qkv()]
    alone = linear_attention(*(x[:1] for x in inputs), causal=causal, **FAVOR)
    for x in inputs:
        x[1] = math.nan
    for threads in 1, 3:
        heedful.set_num_threads(threads)
        assert_identical(linear_attention(*inputs, causal=causal, **FAVOR)[:1], alone)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ["favor", "elu", "projected", "identity", lambda x: x * x + 1])
@pytest.mark.parametrize("junk", [math.nan, math.inf])
@pytest.mark.parametrize("causal", [False, True])
def test_padding_may_hold_anything(causal, junk, name, backend):
    (q, k, v), real = qkv(kv_heads=2), (torch.arange(70) % 3 != 1) & (torch.arange(70) > torch.tensor([[4], [70]]))
    hidden, attend = ~real[:, None, :, None], in_pieces((7, 8) if causal else (), backend=backend)
    options = map_options(name, 32) | {"causal": causal, "key_mask": real}
    decay = {"log_decay": -torch.rand(2, 4, 70)} if causal else {}
    clean = results(attend, q, k, v, options | decay)
    decay = {key: x.masked_fill(hidden[..., 0], junk) for key, x in decay.items()}
    found = results(attend, q, k.masked_fill(hidden, junk), v.masked_fill(hidden, junk), options | decay)
    assert_identical(found, clean)
    assert not any(found[key].masked_select(hidden).any() for key in ("d_k", "d_v"))
    assert not any(found[key][1].any() for key in ("out", "d_q"))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ["favor", "elu", "relu"])
@pytest.mark.parametrize("where", ["q", "k", "v", "log_decay"])
def test_a_real_nan_reaches_its_outputs(where, name, backend):
    inputs = dict(zip("qkv", qkv(), strict=True)) | {"log_decay": -torch.rand(2, 4, 70)}
    inputs[where][0, 0, 40] = math.nan
    out, _ = in_pieces((40, 41), backend=backend)(**inputs, causal=True, **map_options(name, 32))
    assert out[0, 0, 40 : 41 if where == "q" else None].isnan().all()
    assert out[1].isfinite().all()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("deviation", [1e3, 1e5, 1e15])
def test_huge_norms_neither_overflow_nor_vanish(deviation, backend):
    q, k, _ = qkv(queries=200)
    options = FAVOR | {"causal": True, "log_decay": -torch.rand(200)}
    out, _ = in_pieces((50, 51), backend=backend)(q * deviation, k * deviation, torch.ones_like(q), **options)
    torch.testing.assert_close(out, torch.ones_like(out))


def test_a_long_sequence_keeps_its_accuracy():
    q, k, v = qkv((), 1, queries=100_000, dim=8)
    options = map_options("favor", 8, 16)
    last = linear_attention(q, k, v, causal=True, **options)[:, -3:]
    exact = [
        formula(*(x.double() for x in (q[:, [i]], k[:, : i + 1], v[:, : i + 1])), **options)[0]
        for i in range(99_997, 100_000)
    ]
    torch.testing.assert_close(last.double(), torch.cat(exact, 1), rtol=0, atol=2e-6)


@pytest.mark.one_in(2)
@pytest.mark.parametrize("name", ["elu", "favor"])
def test_the_decays_gradient_keeps_its_accuracy_over_a_long_sequence(name):
    inputs, options = qkv((), 2, queries=8200, dim=16), map_options(name, 16, 19)
    options |= {"causal": True, "log_decay": torch.tensor([[-3.0], [-0.1]])}
    found, exact = (results(in_pieces(), *inputs, options, dtype)["d_log_decay"] for dtype in (None, torch.float64))
    assert (found - exact).abs().max() < 2e-4 * exact.abs().max()


@pytest.mark.parametrize("normalize", [False, True])
def test_a_harsh_decays_gradient_is_as_accurate_as_the_docs_say(normalize):
    """Each token's pair with itself then outweighs the rest, and cancels in the running sum."""
    inputs = qkv((), 16, queries=152, dim=80, value_dim=129)
    options = {"feature_map": "relu", "causal": True, "normalize": normalize, "log_decay": torch.full((16, 1), -1.85)}
    found, exact = (results(in_pieces(), *inputs, options, dtype)["d_log_decay"] for dtype in (None, torch.float64))
    assert (found - exact).abs().max() < 4e-5 * exact.abs().max()


def test_a_callables_wider_features_are_not_cast_down():
    q, k, v = qkv(dtype=torch.float16)
    found = linear_attention(4 * q, 4 * k, v, feature_map=lambda x: x.float().exp())
    torch.testing.assert_close(found, formula(4 * q.float(), 4 * k.float(), v.float(), feature_map=torch.exp)[0].half())


def test_projections_are_orthogonal_in_blocks_with_the_rows_of_a_gaussian():
    projection = random_projection(8 * 4000 + 3, 8, seed=5)
    assert (projection.shape, projection.dtype) == ((32003, 8), np.float32)
    blocks = projection[:-3].reshape(-1, 8, 8).astype(np.float64)
    assert np.abs((blocks @ blocks.mT) * (1 - np.eye(8))).max() < 1e-5
    assert np.abs(blocks.mean(0)).max() < 4 / math.sqrt(4000)  # without the sign fix, the diagonal's mean is -0.8
    squares = np.square(projection).sum(1)
    assert (squares.mean(), squares.var()) == pytest.approx((8, 16), rel=0.04)
    assert np.array_equal(projection, random_projection(32003, 8, seed=5))
    assert not np.array_equal(random_projection(4, 8, seed=1), random_projection(4, 8, seed=2))


def test_the_estimate_is_unbiased_and_orthogonality_lowers_its_variance():
    q, k, v = (x / 2 for x in qkv((), 20, queries=1, dim=16))
    exact, variances = (q @ k.mT / 4).exp()[..., 0], []
    for orthogonal in True, False:
        projections = (random_projection(16, 16, seed=seed, orthogonal=orthogonal) for seed in range(4000))
        found = [linear_attention(q, k, v, feature_map="favor", projection=w, return_lse=True)[1] for w in projections]
        ratios = torch.stack(found).exp() / exact
        assert ((ratios.mean(0) - 1).abs() < 4 * ratios.std(0) / math.sqrt(4000)).all()
        variances.append(ratios.var(0).median())
    assert variances[0] < variances[1]


def test_the_error_against_softmax_falls_as_features_grow():
    q, k, v = qkv(queries=256, dim=16)
    exact = heedful.attention(q / 2, k / 2, v)
    estimates = (linear_attention(q / 2, k / 2, v, **map_options("favor", 16, count)) for count in (16, 256, 4096))
    errors = [(estimate - exact).norm() for estimate in estimates]
    assert errors[0] > 2 * errors[1] > 4 * errors[2]


@pytest.mark.parametrize("name", ["favor", "elu"])
def test_a_state_is_saved_reordered_and_continued_on_any_backend(name):
    options, inputs = map_options(name, 32) | {"causal": True}, qkv((3,), kv_heads=2, dtype=torch.bfloat16)
    empty = linear_attention(*(x[..., :0, :] for x in inputs), return_state=True, **options)[1]
    state = linear_attention(*(x[..., :69, :] for x in inputs), state=empty, return_state=True, **options)[1]
    assert type(state) is dict
    assert {key: (x.shape, x.dtype) for key, x in state.items()} == {
        k: (x.shape, torch.float32) for k, x in empty.items()
    }
    file, beams = io.BytesIO(), torch.tensor([2, 0, 0, 1])
    torch.save(state, file)
    loaded = {key: x[beams] for key, x in torch.load(io.BytesIO(file.getvalue())).items()}
    kept, whole = copy.deepcopy(loaded), linear_attention(*inputs, **options)[beams, :, 69:]
    for backend in "cpu", "reference":
        step = linear_attention(*(x[beams, :, 69:] for x in inputs), state=loaded, backend=backend, **options)
        torch.testing.assert_close(step, whole)
    assert_identical(loaded, kept)


def test_the_stored_form_of_a_state():
    """Users keep states on disk, so these keys, axes and meanings are fixed."""
    q, k, v = qkv((1,), 1, queries=5, dim=4, value_dim=3)
    projection = torch.from_numpy(random_projection(6, 4))
    _, state = linear_attention(q, k, v, feature_map="favor", projection=projection, causal=True, return_state=True)
    logarithms = k / 4**0.25 @ projection.mT - k.square().sum(-1, keepdim=True) / 4
    features = (logarithms - logarithms.amax(-2, keepdim=True)).exp()
    expected = {"favor_values": v.mT @ features, "favor_totals": features.sum(-2), "favor_peaks": logarithms.amax(-2)}
    terms = (projection * torch.linspace(1, 2, 4)).expand(1, 1, 6, 4)
    expected["favor_fingerprint"] = torch.stack([terms.sum(-1), terms.abs().sum(-1) / 2**20], -2)
    torch.testing.assert_close(state, expected)
    _, state = linear_attention(q, k, v, feature_map="identity", causal=True, return_state=True)
    torch.testing.assert_close(state, {"identity_values": v.mT @ k, "identity_totals": k.sum(-2)})


def test_a_numpy_projection_compiles_and_a_tensor_gets_no_gradient():
    inputs, projection = qkv(), torch.tensor(FAVOR["projection"], requires_grad=True)
    found = torch.compile(linear_attention, fullgraph=True, backend="aot_eager")(*inputs, **FAVOR)
    assert_identical(found, linear_attention(*inputs, **FAVOR))
    assert not linear_attention(*inputs, feature_map="favor", projection=projection).requires_grad


def test_parts_merge_by_their_lse():
    q, k, v = qkv()
    parts = [
        linear_attention(q, *kv, return_lse=True, **FAVOR) for kv in zip(k.chunk(2, -2), v.chunk(2, -2), strict=True)
    ]
    whole = linear_attention(q, k, v, return_lse=True, **FAVOR)
    torch.testing.assert_close(heedful.merge_attention(*zip(*parts, strict=True)), whole)


def state_of(*inputs, **options):
    return linear_attention(*(inputs or qkv()), causal=True, return_state=True, **options)[1]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (lambda: {"feature_map": "favor"}, "needs a projection"),
        (lambda: {"feature_map": "softmax"}, "feature_map must be one of"),
        (lambda: {"feature_map": lambda x: x[..., 0]}, "only the last axis"),
        (lambda: {"projection": random_projection(8, 32)}, "projection is for"),
        (lambda: {"feature_map": "favor", "projection": random_projection(32, 8)}, r"shape \(features, 32\)"),
        (lambda: {"feature_map": "favor", "projection": [[1.0] * 32]}, "projection must be a PyTorch tensor"),
        (lambda: {"causal": True, "q": torch.randn(2, 4, 1, 32)}, "one length, got 1 and 70"),
        (lambda: {"log_decay": torch.zeros(70)}, "log_decay needs causal"),
        (lambda: {"causal": True, "log_decay": -torch.ones(4)}, r"per head is \(H, 1\)"),
        (lambda: {"causal": True, "log_decay": torch.rand(70)}, "log_decay must be <= 0"),
        (lambda: {"return_state": True}, "return_state needs causal"),
        (lambda: {"state": state_of()}, "state needs causal"),
        (lambda: {"causal": True, "state": state_of(feature_map="relu")}, "state must have the keys"),
        (
            lambda: {"causal": True, "state": state_of(**map_options("projected", 32, 32)), "feature_map": "relu"},
            "keys",
        ),
        (lambda: {"causal": True, "state": state_of(*qkv((1,)))}, "state.*must have shape"),
        (lambda: {"causal": True, "state": state_of(**map_options("favor", 32, 8)), **FAVOR}, "state.*must have shape"),
        (lambda: {"causal": True, "state": {k: x.half() for k, x in state_of().items()}}, "do not cast"),
        (lambda: {"causal": True, "state": (1, 2)}, "state must be the dict"),
        (lambda: {"feature_map": "identity", "return_lse": True}, "positive weights"),
        (lambda: {"normalize": None}, "normalize must be True or False"),
        (lambda: {"backend": "native"}, "no fused linear_attention"),
    ],
)
def test_bad_input_is_refused_and_leaves_the_state_alone(options, words):
    arguments = dict(zip("qkv", qkv(), strict=True)) | options()
    kept = copy.deepcopy(arguments.get("state"))
    with pytest.raises((ValueError, TypeError), match=words):
        linear_attention(**arguments)
    assert_identical(arguments.get("state"), kept)


@pytest.mark.parametrize(
    "arguments", [{"num_features": 0}, {"dim": 2.5}, {"dim": None}, {"seed": None}, {"orthogonal": 1}]
)
def test_bad_projection_arguments(arguments):
    with pytest.raises((ValueError, TypeError), match=next(iter(arguments))):
        random_projection(**{"num_features": 4, "dim": 4} | arguments)
