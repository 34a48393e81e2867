"""Score and mask functions in PyTorch and NumPy."""

import io
import math
import pickle

import numpy as np
import pytest
import torch
from function_samples import TABLE, captured, formula_with, grids, mask_mods, score_mods
from oracles.attention import Expected, kept_weights, results
from processes import python
from torch.nn import functional as F
from torch.nn.attention import flex_attention as flex
from torch.utils.checkpoint import checkpoint

import heedful
from heedful._cpu.runtime import kernel
from heedful.compat import torch as compat

VALUES = captured()
SCORES, MASKS = list(score_mods(torch, None, None)), mask_mods(VALUES["documents"], VALUES["layout"])
TRAINED = "table", "bias", "scale", "sinks"


def inputs(queries=300, keys=300, kv_heads=2, dtype=torch.float32, dim=24):
    return [torch.randn(2, heads, n, dim).to(dtype) for heads, n in ((4, queries), (kv_heads, keys), (kv_heads, keys))]


def check(q, k, v, score=None, mask_mod=None, path="cpu", blocks=None, **options):
    def score_mod(table):
        return score and score_mods(torch, table, VALUES["buckets"])[score]

    if mask_mod and blocks is None:
        blocks = heedful.block_mask(mask_mod, 2, 4, q.shape[-2], k.shape[-2])

    def ours(q, k, v, table=None, **options):
        options |= {"mask": blocks} if mask_mod else {}
        return heedful.attention(q, k, v, score_mod=score_mod(table), return_lse=True, backend=path, **options)

    def dense(q, k, v, table=None, seed=None, **options):
        if seed is not None:
            options["kept"] = kept_weights((*q.shape[:-1], k.shape[-2]), options["dropout"], seed)
        return formula_with(score_mod(table), mask_mod, q, k, v, **options)

    options |= {"table": TABLE} if score else {}
    with torch.no_grad():
        untrained = dict(zip(("out", "lse"), ours(q, k, v, **options), strict=True))
    Expected(dense, q, k, v, options, TRAINED).assert_met_by(
        results(ours, q, k, v, options, trained=TRAINED), untrained
    )


def relative(table):
    return score_mods(torch, table, None)["relative"]


@pytest.mark.one_in(2)
@pytest.mark.parametrize("score", SCORES)
def test_score_functions(score):
    check(*inputs(130, 200), score)


@pytest.mark.parametrize("score", SCORES)
def test_score_functions_in_the_reference(score):
    check(*inputs(30, 50), score, path="reference")


@pytest.mark.parametrize("path", ["cpu", "reference"])
@pytest.mark.parametrize("mask", MASKS)
def test_block_masks(mask, path):
    check(*inputs(), mask_mod=MASKS[mask], path=path)


OPTIONS = {
    "window": {"causal": True, "window": (70, None), "q_offset": 20},
    "scores": {
        "softcap": 2.0,
        "alibi": torch.tensor([0.1, 0.05, 0.02, 0.0]),
        "scale": torch.tensor([0.1, 0.2, 0.3, 0.4]),
    },
    "bias": {"bias": torch.randn(1, 4, 1, 300).masked_fill(torch.arange(300) % 7 == 0, -math.inf)},
    "padding": {"key_mask": torch.arange(600).reshape(2, 300) % 130 > 40, "sinks": torch.linspace(-1, 1, 4)},
    "dropout": {"dropout": 0.3, "seed": 4},
}


@pytest.mark.parametrize("path", ["cpu", "reference"])
@pytest.mark.parametrize("options", OPTIONS)
def test_with_every_other_option(options, path):
    check(*inputs(), "relative", MASKS["documents"], path, **OPTIONS[options])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(dtype):
    check(*inputs(dtype=dtype, dim=32), "relative", MASKS["prefix"])


@pytest.mark.parametrize(("queries", "keys", "kv_heads"), [(1, 300, 4), (3, 299, 2), (65, 1, 1), (129, 97, 1)])
def test_lengths(queries, keys, kv_heads):
    check(*inputs(queries, keys, kv_heads), "relative", MASKS["dilated"])


def test_batch_axes_are_flattened_and_the_layout_is_free():
    q, k, v = torch.randn(3, 2, 2, 50, 4, 8)
    mask = heedful.block_mask(MASKS["dilated"], 4, 4, 50, 50)
    score_mod = score_mods(torch, TABLE, VALUES["buckets"])["nested"]
    out = heedful.attention(q, k, v, score_mod=score_mod, mask=mask, layout="blhd")
    expected = formula_with(score_mod, MASKS["dilated"], *(x.swapaxes(-2, -3) for x in (q, k, v)))[0]
    torch.testing.assert_close(out.swapaxes(-2, -3), expected)


@pytest.mark.filterwarnings("ignore::heedful.FallbackWarning")
def test_meta_tensors():
    q, k, v, table = (x.to("meta") for x in (*inputs(9, 9), TABLE))
    assert heedful.attention(q, k, v, score_mod=relative(table)).shape == q.shape


def test_empty_inputs():
    for queries, keys in (0, 5), (5, 0):
        mask = heedful.block_mask(MASKS["prefix"], None, None, queries, keys)
        out = heedful.attention(*inputs(queries, keys), score_mod=relative(TABLE), mask=mask)
        assert torch.equal(out, torch.zeros(2, 4, queries, 24))


def test_pytorchs_other_spellings():
    gain, flags = torch.tensor(0.5), torch.arange(300) % 3 == 0

    def score_mod(s, b, h, i, j):
        s = F.softplus(s) + F.gelu(s) - F.logsigmoid(s) + F.silu(s) * torch.sigmoid(s) + s.relu().rsqrt().clamp(max=2)
        s = gain * s.masked_fill(flags[j], 0.5) + torch.div(j - i, 4, rounding_mode="trunc").to(s.dtype) / 30
        s = s.where(i != j, torch.full_like(s, 2.0)) + 2 ** (h + 1) * (i > j).float() / 16 + torch.fmod(j - i, 3) / 4
        return (
            torch.minimum(s, 9 - gain) + (gain - s).sinh().atan() + (j - i).sign() + (gain.where(i < 7, s) / 9).floor()
        )

    q, k, v = inputs(40, 60)
    expected = formula_with(score_mod, None, q, k, v)[0]
    for path in "cpu", "reference":
        torch.testing.assert_close(
            heedful.attention(q, k, v, score_mod=score_mod, backend=path), expected, atol=1e-4, rtol=0
        )


def test_indexing_one_axis_at_a_time():
    (q, k, v), embedding = inputs(40, 41), torch.nn.Embedding.from_pretrained(TABLE.T)
    out = heedful.attention(q, k, v, score_mod=lambda s, b, h, i, j: s + embedding(j)[h] * TABLE[..., i][:][-1])
    expected = formula_with(lambda s, b, h, i, j: s + TABLE[h, j] * TABLE[3, i], None, q, k, v)[0]
    torch.testing.assert_close(out, expected)


def test_t5s_buckets_fall_where_pytorchs_do():
    table = torch.randn(32, 4)

    def score_mod(s, b, h, i, j):
        distance = (i - j).abs()
        far = 8 + (torch.log(distance.float() / 8) / math.log(128 / 8) * 8).long()
        return s + table[(j > i).long() * 16 + torch.where(distance < 8, distance, far.clamp(max=15)), h]

    q, k, v = inputs()
    torch.testing.assert_close(
        heedful.attention(q, k, v, score_mod=score_mod), formula_with(score_mod, None, q, k, v)[0]
    )


def test_numpy():
    q, k, v = inputs(50, 70)
    mask = heedful.block_mask(lambda b, h, i, j: np.abs(i - j) < np.int64(9), None, None, 50, 70)

    def score_mod(s, b, h, i, j):
        return np.tanh(s) * np.array(2.0) + np.minimum(np.abs(i - j), 4).astype(np.float32)

    expected = formula_with(
        lambda s, b, h, i, j: s.tanh() * 2 + (i - j).abs().clamp(max=4), lambda b, h, i, j: abs(i - j) < 9, q, k, v
    )[0]
    for path in "cpu", "reference":
        out = heedful.attention(q.numpy(), k.numpy(), v.numpy(), score_mod=score_mod, mask=mask, backend=path)
        torch.testing.assert_close(torch.from_numpy(out), expected)


@pytest.mark.parametrize("path", ["cpu", "reference"])
def test_what_a_function_makes_of_a_hidden_score_reaches_nothing(path):
    q, k, v = (x.requires_grad_() for x in inputs(100, 100))
    gain = torch.ones(4, requires_grad=True)

    def run(distance):
        def score_mod(s, b, h, i, j):
            return gain[h] * s * torch.log(distance(i - j + 1.0)) + 7 // distance(i - j + 1)

        out = heedful.attention(q, k, v, score_mod=score_mod, causal=True, backend=path)
        return out, *torch.autograd.grad(out.sin().sum(), (q, k, v, gain))

    torch.testing.assert_close(run(lambda x: x), run(lambda x: x.clamp(min=1)), rtol=0, atol=0)


@pytest.mark.parametrize("large", [False, True])
def test_captured_gradients_repeat_to_the_bit(large, monkeypatch):
    from heedful._ops.attention.cpu import plan

    monkeypatch.setattr(plan, "_TABLE_COPY_BYTES", 1 if large else plan._TABLE_COPY_BYTES)
    heedful.set_num_threads(3)
    q, k, v = inputs(299, 300)
    table = TABLE.clone().requires_grad_()
    found = [
        torch.autograd.grad(heedful.attention(q, k, v, score_mod=relative(table)).sin().sum(), table) for _ in range(6)
    ]
    assert all(torch.equal(found[0][0], other) for (other,) in found)
    check(q, k, v, "relative")


def test_other_values_are_read_at_each_call_and_compile_nothing(monkeypatch):
    def window(width, slope, table):
        return lambda s, b, h, i, j: torch.where(i - j < width, s * slope + table[j], s)

    heedful.attention(*inputs(20, 20), score_mod=window(3, 0.5, torch.randn(20)))
    monkeypatch.setattr(kernel, "_compiled", None)
    monkeypatch.setattr(kernel.cache, "read", None)
    table, (q, k, v) = torch.randn(90), inputs(70, 90)
    score_mod = window(-11, 2, table)
    for _ in range(2):
        torch.testing.assert_close(
            heedful.attention(q, k, v, score_mod=score_mod), formula_with(score_mod, None, q, k, v)[0]
        )
        table.normal_()


def test_a_function_is_cached_across_processes():
    code = """
import numpy as np, heedful
x = np.ones((1, 20, 8), np.float32)
heedful.attention(x, x, x, score_mod=lambda s, b, h, i, j: s * {} - np.exp(s) * (i - j) ** 3)
"""
    python(code.format(2.0))
    python("from heedful._cpu.runtime import kernel; kernel._compiled = None" + code.format(0.3))


def test_a_pickled_block_mask_keeps_its_values():
    documents, (q, k, v) = VALUES["documents"].clone(), inputs()
    mask = heedful.block_mask(mask_mods(documents, None)["documents"], 2, None, 300, 300)
    documents.zero_()
    assert mask.shape == (2, 1, 300, 300)
    out = heedful.attention(q, k, v, mask=pickle.loads(pickle.dumps(mask)))
    torch.testing.assert_close(out, formula_with(None, MASKS["documents"], q, k, v)[0])


@pytest.mark.parametrize("size", [128, (16, 200), 7])
@pytest.mark.parametrize("way", ["kernel", "pieces"])
def test_each_way_of_summarising_finds_pytorchs_blocks(way, size, monkeypatch):
    monkeypatch.setattr("heedful._ops.attention.summaries._PAIRS_AT_ONCE", 50_000)
    if way == "pieces":
        monkeypatch.setattr("heedful._frameworks.torch.has_values", lambda array: False)
    for name in "documents", "sparse":
        ours, theirs = (
            make(MASKS[name], 2, 4, 290, 300, "cpu", size)
            for make in (compat.create_block_mask, flex.create_block_mask)
        )
        for part in "kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices":
            assert torch.equal(getattr(ours, part), getattr(theirs, part)), part


def test_empty_blocks_are_never_read_and_a_long_mask_is_small():
    length, documents = 8192, torch.arange(8192) // 1024
    mask = heedful.block_mask(
        lambda b, h, i, j: (documents[i] == documents[j]) & (j < 4096), None, None, length, length
    )
    assert len(pickle.dumps(mask)) < 100_000
    q, k, v = torch.randn(3, 1, length, 8)
    k[:, 4096:] = v[:, 4096:] = math.nan
    out = heedful.attention(q, k, v, mask=mask)
    torch.testing.assert_close(
        out[0, :4096].view(4, -1, 8), heedful.attention(*(x[0, :4096].view(4, -1, 8) for x in (q, k, v)))
    )
    assert not out[:, 4096:].any()


@pytest.mark.parametrize("size", [128, (16, 48), 7])
def test_pytorchs_block_masks(size):
    blocks = flex.create_block_mask(MASKS["dilated"], 2, 4, 300, 300, "cpu", size)
    check(*inputs(), mask_mod=MASKS["dilated"], blocks=blocks)


@pytest.mark.parametrize("path", ["cpu", "reference"])
def test_pytorchs_lists_of_blocks_overrule_the_function(path):
    states = torch.randint(3, (2, 4, 8, 15))
    lists = [x for n in (1, 2) for x in ((states == n).sum(-1).int(), (states != n).argsort(dim=-1, stable=True).int())]
    blocks = flex.BlockMask.from_kv_blocks(*lists, (40, 20), MASKS["dilated"], (300, 300))

    def mask_mod(b, h, i, j):
        return (states[b, h, i // 40, j // 20] == 2) | (states[b, h, i // 40, j // 20] == 1) & MASKS["dilated"](
            b, h, i, j
        )

    check(*inputs(), mask_mod=mask_mod, blocks=blocks, path=path)


def loss_of(q, k, v, table, path=None, make=heedful.block_mask):
    mask = make(MASKS["documents"], 2, None, q.shape[-2], k.shape[-2])
    return heedful.attention(q, k, v, score_mod=relative(table), mask=mask, backend=path).sin().sum()


def gradients_of(function, *arguments):
    arguments = [x.detach().requires_grad_() for x in arguments]
    return torch.autograd.grad(function(*arguments), arguments)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=2e-4, atol=2e-4)


@pytest.mark.one_in(3)
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_compile(compiler):
    torch.compiler.reset()
    compiled = torch.compile(loss_of, fullgraph=True, backend=compiler)
    for length in (150, 200) if compiler == "aot_eager" else (150,):
        arguments = *inputs(length, length), TABLE
        assert_close(gradients_of(compiled, *arguments), gradients_of(loss_of, *arguments))


@pytest.mark.one_in(3)
@pytest.mark.parametrize("make", [heedful.block_mask, compat.create_block_mask])
def test_compile_with_dynamic_lengths_and_a_mask_from_outside(make):
    torch.compiler.reset()

    def attend(q, k, v, mask, slope):
        return heedful.attention(q, k, v, mask=mask, score_mod=lambda s, b, h, i, j: s + slope * (j - i) / q.shape[-2])

    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    for length, slope in (290, 0.5), (270, 2.5):
        arguments = *inputs(length, length), make(lambda b, h, i, j: i >= j, None, None, length, length), slope
        assert_close(compiled(*arguments), attend(*arguments))


def test_export():
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Parameter(TABLE.clone())

        def forward(self, q, k, v):
            return heedful.attention(q, k, v, score_mod=relative(self.table))

    arguments, file = tuple(inputs(30, 30)), io.BytesIO()
    torch.export.save(torch.export.export(Layer(), arguments), file)
    assert torch.equal(torch.export.load(file).module()(*arguments), Layer()(*arguments))


@pytest.mark.parametrize("axes", [(0, 0, 0, 0), (0, None, None, None), (None, None, None, 0)])
def test_vmap_of_grad(axes):
    stacked = [torch.stack([x, x.flip(-1), x * 0.5]) for x in (*inputs(70, 70), TABLE)]
    gradient = torch.func.grad(loss_of, (0, 1, 2, 3))
    found = torch.vmap(gradient, axes)(*(x[0] if axis is None else x for x, axis in zip(stacked, axes, strict=True)))
    for index in range(3):
        own = [x[0 if axis is None else index] for x, axis in zip(stacked, axes, strict=True)]
        assert_close([x[index] for x in found], gradients_of(lambda *given: loss_of(*given, "reference"), *own))


def test_vmap_over_a_mask():
    q, k, v = inputs()

    def attend(documents):
        return heedful.attention(
            q, k, v, mask=heedful.block_mask(mask_mods(documents, None)["documents"], 2, None, 300, 300)
        )

    stacked = torch.stack([VALUES["documents"], VALUES["documents"].flip(0)])
    assert_close(torch.vmap(attend)(stacked), torch.stack(list(map(attend, stacked))))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    arguments = [x.requires_grad_() for x in (*inputs(70, 70), TABLE.clone())]
    checkpoint(loss_of, *arguments, use_reentrant=reentrant).backward()
    assert_close([x.grad for x in arguments], gradients_of(loss_of, *arguments))


@pytest.mark.parametrize(
    ("score_mod", "message"),
    [
        (lambda s, b, h, i, j: s if i > j else -s, "branches in Python.*use where"),
        (lambda s, b, h, i, j: s + min(i, 3), "branches in Python"),
        (lambda s, b, h, i, j: s + math.log(i + 1), "Python number.*framework's functions"),
        (lambda s, b, h, i, j: s + [1, 2, 3, 4][h], "Python number"),
        (lambda s, b, h, i, j: torch.lgamma(s), "uses lgamma.*precompute a table"),
        (lambda s, b, h, i, j: s + TABLE[h].prod(), "uses prod"),
        (lambda s, b, h, i, j: s + TABLE[h], r"whole array, of shape \(41,\)"),
        (lambda s, b, h, i, j: s + TABLE[h] @ TABLE[:, i], "rows of different lengths"),
        (lambda s, b, h, i, j: s.add_(1), "uses add_"),
        (lambda s, b, h, i, j: s + TABLE, r"whole array, of shape \(4, 41\).*index each axis"),
        (lambda s, b, h, i, j: s + TABLE[h, i / 2], "with a float; cast"),
        (lambda s, b, h, i, j: s + TABLE[h, i, j], "more axes"),
        (lambda s, b, h, i, j: s + ((i > 0) - (j > 0)), "sub to bools; cast them"),
        (lambda s, b, h, i, j: s + TABLE.to(torch.complex64)[h, i], "computes in complex64"),
        (lambda s, b, h, i, j: s + i.type(torch.HalfTensor), "type without a torch.dtype"),
        (lambda s, b, h, i, j: s + (i + 1) ** -1, "integer to a negative power"),
        (lambda s, b, h, i, j: s > 0, "returns a bool.*block_mask"),
        (lambda s, b, h, i, j: i - j, "returns an integer"),
        (lambda s, b, h, i, j: None, "returns NoneType"),
        (TABLE, "must be a function"),
    ],
)
def test_bad_score_functions(score_mod, message):
    with pytest.raises(TypeError, match=f"score_mod.*{message}"):
        heedful.attention(*inputs(5, 5), score_mod=score_mod)


def test_bad_masks():
    q, k, v = inputs(5, 7)
    with pytest.raises(TypeError, match=r"mask_mod.*returns an integer; return a comparison"):
        heedful.block_mask(lambda b, h, i, j: i - j, None, None, 5, 7)
    with pytest.raises(TypeError, match=r"mask_mod.*branches in Python"):
        heedful.block_mask(lambda b, h, i, j: i > j and j > 0, None, None, 5, 7)
    with pytest.raises(TypeError, match=r"mask_mod.*uses lgamma"):
        heedful.block_mask(lambda b, h, i, j: i.lgamma() > j, None, None, 5, 7)
    with pytest.raises(ValueError, match="q_length must be from 0"):
        heedful.block_mask(MASKS["prefix"], None, None, -5, 7)
    with pytest.raises(TypeError, match=r"give it to heedful\.block_mask"):
        heedful.attention(q, k, v, mask=MASKS["prefix"])
    for make in heedful.block_mask, compat.create_block_mask:
        with pytest.raises(ValueError, match=r"\(Lq, Lk\) = \(5, 7\), got one for \(5, 8\)"):
            heedful.attention(q, k, v, mask=make(MASKS["prefix"], None, None, 5, 8))
        with pytest.raises(ValueError, match="batch of 2 and 4 heads, got one for 3 and 1"):
            heedful.attention(q, k, v, mask=make(MASKS["prefix"], 3, None, 5, 7))


@pytest.mark.parametrize(
    "text", ["score float;exp float 1", "score float;import os", "query int32", "score float;add float 0"]
)
def test_the_operator_refuses_what_is_no_function(text):
    from heedful._frameworks.torch.registry import OPERATORS
    from heedful._ops.attention.options import dense_call

    call = dense_call(heedful._frameworks.front_end("torch"), *inputs(5, 5), score_mod=relative(TABLE))
    with pytest.raises(ValueError, match=r"no step of a function|score_mod must take a score"):
        OPERATORS["cpu"]["attention"].by_operator(call._replace(score_mod=text), False)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_compat_agrees_with_flex_attention():
    q, k, v = inputs(200, 300)
    mask_mod = flex.and_masks(MASKS["prefix"], flex.or_masks(MASKS["sparse"], MASKS["documents"]))
    ours, theirs = (
        make(mask_mod, 2, 4, 200, 300, "cpu", 32) for make in (compat.create_block_mask, flex.create_block_mask)
    )
    for name in "kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices", "q_indices":
        assert torch.equal(getattr(ours, name), getattr(theirs, name)), name
    request = flex.AuxRequest(lse=True)
    found, expected = (
        attend(q, k, v, relative(TABLE), ours, 0.3, True, return_aux=request)
        for attend in (compat.flex_attention, flex.flex_attention)
    )
    torch.testing.assert_close(found, expected)
    largest = compat.flex_attention(q, q, q, return_aux=flex.AuxRequest(max_scores=True))[1].max_scores
    torch.testing.assert_close(largest, (q @ q.mT).amax(-1) / 24**0.5)
    with pytest.raises(ValueError, match="enable_gqa=True"):
        compat.flex_attention(q, k, v)


@pytest.mark.one_in(2)
@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("options", ["window", "scores", "bias"])
def test_the_native_backend_is_flex_attention(options, monkeypatch):
    from heedful._ops.attention.native import flex as native

    monkeypatch.setattr(native, "_compiled", lambda *texts: native._attend)  # on a CPU, compiling takes a minute
    (q, k, v), mask = inputs(dim=16), heedful.block_mask(MASKS["documents"], 2, None, 300, 300)
    given = {"score_mod": relative(TABLE), "mask": mask, "key_mask": OPTIONS["padding"]["key_mask"], **OPTIONS[options]}
    assert_close(heedful.attention(q, k, v, **given, backend="native"), heedful.attention(q, k, v, **given))


def test_weights_and_explain_take_functions():
    q, k, v = inputs(9, 9)
    weights = heedful.attention_weights(q, k, score_mod=lambda s, b, h, i, j: 0 * s + torch.log(j + 1.0))
    torch.testing.assert_close(weights, ((grids((2,), 4, 9, 9)[3] + 1) / 45).expand_as(weights))
    assert "does not take score_mod" in heedful.explain(q, k, v, score_mod=relative(TABLE)).reasons["triton"]


ROW_FUNCTIONS = {
    "dot": lambda q, k, h, i, j: torch.dot(q[h, i], k[h // 2, j]),
    "matmul": lambda q, k, h, i, j: q[h][i] @ k[0, j] + k[1, j] @ q[0, 0],
    "distance": lambda q, k, h, i, j: -((q[h, i] - k[0, j]) ** 2).mean(-1) + (2 * k[1, j]).sum(),
    "choices": lambda q, k, h, i, j: torch.where(
        (q[h, i] > k[0, j, 0].unsqueeze(-1) + 1).any(dim=-1), k[0, j].amax(), 0
    ),
}


@pytest.mark.parametrize("name", ROW_FUNCTIONS)
def test_a_function_may_reduce_captured_rows(name):
    q, k, v = inputs(40, 50)
    rows = [torch.randn(heads, length, 6, requires_grad=True) for heads, length in ((4, 40), (2, 50))]

    def term(h, i, j):
        return ROW_FUNCTIONS[name](*rows, h, i, j)

    dense = torch.vmap(term)(*torch.cartesian_prod(*map(torch.arange, (4, 40, 50))).T).view(1, 4, 40, 50)
    outputs = (
        heedful.attention(q, k, v, score_mod=lambda s, b, h, i, j: s + term(h, i, j)),
        heedful.attention(q, k, v, bias=dense),
    )
    results = [(out, *torch.autograd.grad(out.sin().sum(), rows, materialize_grads=True)) for out in outputs]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
