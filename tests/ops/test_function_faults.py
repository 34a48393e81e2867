"""What a function or a bias does at hidden pairs never matters; a fault at a visible pair, or a stale mask, raises."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch
from torch.nn.attention import flex_attention as flex
from torch.overrides import TorchFunctionMode

import heedful

KEYS, SHORT = 150, torch.linspace(-1, 1, 100)
PLACES = torch.arange(KEYS)
REAL = PLACES < 100
# For 100 queries, each hides the keys from 100 on.
HIDING = {
    "causal": lambda: {"causal": True, "q_offset": 0},
    "window": lambda: {"window": (30, 0), "q_offset": torch.tensor([0])},
    "key_mask": lambda: {"key_mask": REAL[None]},
    "mask": lambda: {"mask": REAL.expand(100, KEYS)},
    "bias": lambda: {"bias": REAL.float().log()[None]},
    "block mask": lambda: {"mask": heedful.block_mask(lambda b, h, i, j: j < 100, None, None, 100, KEYS)},
}
PATHS = ["cpu", "reference"]


def inputs(queries=100, keys=KEYS, heads=2):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(1, heads, length, 16, generator=generator) for length in (queries, keys, keys)]


def look_up(table):
    return lambda s, b, h, i, j: s + table[j]


def look_up_mask(table, queries=100):
    return heedful.block_mask(lambda b, h, i, j: table[j] > -0.5, None, None, queries, KEYS)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("queries", [1, 100])
def test_an_index_out_of_range_raises(queries, path):
    only_the_last = {"key_mask": (REAL | (PLACES == 149))[None], "backend": path}
    with pytest.raises(IndexError, match=r"score_mod indexes an array out of range at query \d+ and key 149,"):
        heedful.attention(*inputs(queries), score_mod=look_up(SHORT), **only_the_last)
    with pytest.raises(IndexError, match=r"mask_mod indexes an array out of range at query \d+ and key 149,"):
        heedful.attention(*inputs(queries), mask=look_up_mask(SHORT, queries), **only_the_last)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("hiding", HIDING)
def test_it_does_not_at_hidden_pairs(hiding, path):
    options, padded = HIDING[hiding]() | {"backend": path}, torch.cat([SHORT, torch.zeros(50)])
    ways = [lambda table: {"score_mod": look_up(table)}]
    ways += [] if "mask" in options else [lambda table: {"mask": look_up_mask(table)}]
    for way in ways:
        found, expected = (heedful.attention(*inputs(), **way(table), **options) for table in (SHORT, padded))
        assert torch.equal(found, expected)


@pytest.mark.parametrize(
    ("score_mod", "error"),
    [
        (lambda s, b, h, i, j: s + SHORT[-101 + j * 0], IndexError),
        (lambda s, b, h, i, j: s + SHORT[(j == 9) * 2**32], IndexError),
        (lambda s, b, h, i, j: s + SHORT.view(2, 50)[0, j.clamp(max=50)], IndexError),
        (lambda s, b, h, i, j: s + SHORT[PLACES[j]], IndexError),
        (lambda s, b, h, i, j: s + SHORT[:1][h], IndexError),
        (lambda s, b, h, i, j: s + torch.nn.functional.embedding(i - 1, SHORT[:, None])[0], IndexError),
        (lambda s, b, h, i, j: torch.where(j <= 100, SHORT[j], s), IndexError),
        (lambda s, b, h, i, j: s + 7 // (i - j), ZeroDivisionError),
        (lambda s, b, h, i, j: s + i % 0, RuntimeError),
    ],
)
def test_each_fault(score_mod, error):
    with pytest.raises(error, match="score_mod"):
        heedful.attention_weights(*inputs()[:2], score_mod=score_mod)


@pytest.mark.parametrize("path", PATHS)
def test_a_value_that_changes_nothing_is_no_fault(path):
    def score_mod(s, b, h, i, j):
        s = torch.where((j < 100) & (SHORT[j] > 0), s + SHORT[j], s) + torch.where(i == j, 0, 7 // (i - j))
        return s + SHORT[j - 20] + torch.where(j < 120, 0, -math.inf)

    (q, k, v), i, j = inputs(), PLACES[:100, None], PLACES
    bias = torch.cat([SHORT.relu(), torch.zeros(50)]) + (i != j) * (7 // torch.where(i == j, 1, i - j))
    bias = (bias + SHORT[(j - 20).clamp(max=99)]).masked_fill(j >= 120, -math.inf)
    found = heedful.attention(q, k, v, score_mod=score_mod, backend=path)
    torch.testing.assert_close(found, torch.nn.functional.scaled_dot_product_attention(q, k, v, bias))


def test_a_long_mask_and_one_of_pytorchs_raise_too():
    q = torch.randn(1, 1, 1500, 8)
    table = torch.ones(1499)
    mask = heedful.block_mask(lambda b, h, i, j: table[j] > -0.5, None, None, 1500, 1500)
    with pytest.raises(IndexError, match="key 1499"):
        heedful.attention(q, q, q, mask=mask)
    mask = flex.create_block_mask(lambda b, h, i, j: j < 140, None, None, 100, KEYS, "cpu")
    mask.mask_mod = lambda b, h, i, j: SHORT[j] > -0.5
    with pytest.raises(IndexError, match=r"key 1[234]\d"):
        heedful.attention(*inputs(), mask=mask)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("how", ["compile", "vmap", "grad"])
def test_faults_raise_in_traced_programs(how, path):
    def attend(q, key_mask):
        return heedful.attention(q, k, v, score_mod=look_up(SHORT), key_mask=key_mask, backend=path).sum()

    torch.compiler.reset()
    q, k, v = inputs()
    run = {
        "compile": torch.compile(attend, fullgraph=True, backend="aot_eager"),
        "vmap": lambda q, key_mask: torch.vmap(attend, (None, 0))(q, key_mask[None]),
        "grad": torch.func.grad(attend),
    }[how]
    assert run(q, REAL[None]).isfinite().all()
    with pytest.raises(IndexError, match="score_mod indexes"):
        run(q, ~REAL[None])


def every_result(attend, *arguments):
    """The outputs, their gradients, their tangents and the Hessian's product."""

    def loss(*given):
        out, lse = attend(*given)
        return out.sin().sum() + lse.cos().sum()

    tangents = tuple(x * 0.5 + 1 for x in arguments)  # so they are as bad as the values
    gradient = torch.func.grad(loss, tuple(range(len(arguments))))
    with torch.no_grad():
        untrained = attend(*arguments)
    return untrained, torch.func.jvp(attend, arguments, tangents), torch.func.jvp(gradient, arguments, tangents)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("queries", [1, 3, 100])
@pytest.mark.parametrize("hiding", ["causal", "window", "key_mask", "mask", "block mask"])
def test_a_hidden_bias_reaches_nothing(hiding, queries, path):
    options = HIDING[hiding]()
    if hiding == "mask":  # with holes, so that no range of keys can be skipped
        options["mask"] = (REAL & (PLACES % 3 != 1)).expand(queries, KEYS)
    if hiding == "block mask":
        options["mask"] = heedful.block_mask(lambda b, h, i, j: (j < 100) & (j % 3 != 1), None, None, queries, KEYS)
    q, k, v = inputs(queries)
    is_hidden = heedful.attention_weights(q, k, **options) == 0
    bias = torch.randn(is_hidden.shape)
    junk = torch.where(is_hidden, torch.tensor([math.inf, math.nan]).repeat(KEYS // 2), bias)

    def attend(q, k, v, bias):
        return heedful.attention(q, k, v, bias=bias, softcap=softcap, return_lse=True, backend=path, **options)

    softcap = 3.0 if queries == 3 else None
    torch.testing.assert_close(every_result(attend, q, k, v, junk), every_result(attend, q, k, v, bias), rtol=0, atol=0)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("hiding", ["key_mask", "mask", "bias", "the function"])
def test_a_hidden_capture_reaches_nothing(hiding, path):
    limit, options = (100, {}) if hiding == "the function" else (KEYS, HIDING[hiding]())

    def attend(q, k, v, table, gain):
        def score_mod(s, b, h, i, j):
            return torch.where(j < limit, gain[h] * s * table[j], -math.inf)

        return heedful.attention(q, k, v, score_mod=score_mod, return_lse=True, backend=path, **options)

    table, gain = torch.rand(KEYS), torch.rand(2)
    junk = torch.where(REAL, table, torch.tensor([math.inf, math.nan]).repeat(KEYS // 2))
    found, expected = (every_result(attend, *inputs(), x, gain) for x in (junk, table))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def document_mask(documents, **keywords):
    return heedful.block_mask(lambda b, h, i, j: documents[i] == documents[j], None, None, KEYS, KEYS, **keywords)


EDITS = {
    "in place": lambda x: x.copy_(PLACES // 8),
    "through data": lambda x: x.data.mul_(0),
    "through NumPy": lambda x: np.put(x.numpy(), 149, 7),
    "a new storage": lambda x: x.set_(torch.zeros(200, dtype=torch.int64)),
}


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("edit", EDITS)
def test_a_mask_refuses_an_edited_capture(edit, inference):
    with torch.inference_mode(inference):
        documents = PLACES // 50
        mask, given = document_mask(documents), inputs(KEYS)
        expected, copies = heedful.attention(*given, mask=mask), (pickle.loads(pickle.dumps(mask)), copy.deepcopy(mask))
        documents.copy_(documents.clone())  # no change
        assert torch.equal(heedful.attention(*given, mask=mask), expected)
        EDITS[edit](documents)
        with pytest.raises(ValueError, match=r"before a change.*call block_mask again"):
            heedful.attention(*given, mask=mask)
        assert all(torch.equal(heedful.attention(*given, mask=each), expected) for each in copies)


@pytest.mark.parametrize("change", [{"width": 9}, {"causal": True}, {"shift": torch.tensor(1)}, {"scale": 0.25}])
def test_a_mask_refuses_a_rebound_variable(change):
    now = {"width": 8, "causal": False, "shift": 0, "scale": np.float64(0.5)}

    def mask_mod(b, h, i, j):
        return j <= i if now["causal"] else (i - j + now["shift"]).abs() * now["scale"] < now["width"]

    mask, (q, k, _) = heedful.block_mask(mask_mod, None, None, 100, KEYS), inputs()
    assert torch.equal(heedful.attention_weights(q, k, mask=mask)[0, 0] > 0, mask_mod(0, 0, PLACES[:100, None], PLACES))
    now |= change
    with pytest.raises(ValueError, match="before a change"):
        heedful.attention_weights(q, k, mask=mask)


def test_a_plain_function_is_not_run_again_until_something_changes(monkeypatch):
    width, documents, (q, k, _) = 8, PLACES // 50, inputs(KEYS)
    mask = heedful.block_mask(lambda b, h, i, j: (i - j < width) & (documents[j] < 2), None, None, KEYS, KEYS)
    with monkeypatch.context() as patch:
        patch.setattr("heedful._ops.attention.mask_functions.record", None)
        expected = heedful.attention_weights(q, k, mask=mask)
    documents = documents.clone()
    assert torch.equal(heedful.attention_weights(q, k, mask=mask), expected)
    width = 9
    with pytest.raises(ValueError, match="before a change"):
        heedful.attention_weights(q, k, mask=mask)


@pytest.mark.one_in(3)
@pytest.mark.parametrize("change", ["an array", "a number"])
def test_a_compiled_call_refuses_a_stale_mask(change):
    torch.compiler.reset()
    documents, width, (q, k, _) = PLACES // 50, 9, inputs(KEYS)
    compiled = torch.compile(heedful.attention_weights, fullgraph=True, backend="aot_eager")
    mask_mod = {  # Dynamo can trace neither
        "an array": lambda b, h, i, j: ~(documents[i] < documents[j]),
        "a number": lambda b, h, i, j: np.abs(i - j) / 3 < width,
    }[change]
    mask = heedful.block_mask(mask_mod, None, None, KEYS, KEYS)
    torch.testing.assert_close(compiled(q, k, mask=mask), heedful.attention_weights(q, k, mask=mask))
    documents[3], width = 1, 5
    with pytest.raises(ValueError, match="before a change"):
        compiled(q, k, mask=mask)
    mask = heedful.block_mask(mask_mod, None, None, KEYS, KEYS)
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(compiled(q, k, mask=mask), heedful.attention_weights(q, k, mask=mask))


def test_where_values_cannot_be_read_a_mask_follows_its_captures(monkeypatch):
    """As on a GPU."""
    monkeypatch.setattr("heedful._frameworks.torch.has_values", lambda array: False)
    monkeypatch.setattr("heedful._frameworks.torch.holds_its_values", lambda array: False)
    monkeypatch.setattr("heedful._frameworks.torch.raise_where", lambda flags, *report: flags)
    documents, (q, k, _) = PLACES // 128, inputs(KEYS)
    mask = document_mask(documents)
    for _ in range(2):
        assert torch.equal(heedful.attention_weights(q, k, mask=mask)[0, 0] > 0, documents[:, None] == documents)
        documents.copy_(PLACES % 5)
    assert heedful.attention_weights(q, k, score_mod=look_up(SHORT)).isnan().all()


@pytest.mark.filterwarnings("ignore::heedful.FallbackWarning")
def test_a_warm_call_copies_nothing_to_the_device():
    class Watching(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            result = function(*arguments, **keywords or {})
            moves = function in (torch.tensor, torch.as_tensor, torch.asarray, torch.Tensor.to)
            assert not (moves and result.is_meta and not getattr(arguments[0], "is_meta", False)), function
            return result

    q, gain = torch.empty(1, 2, KEYS, 16, device="meta"), torch.tensor(2.0)
    times = PLACES.double().to("meta")

    def score_mod(s, b, h, i, j):
        return s * gain - (times[i] - times[j]) * 0.1 + np.array(0.5) - 1e300 * (i < j)

    for mask in document_mask(times), heedful.block_mask(lambda b, h, i, j: j <= i + 3, None, None, KEYS, KEYS):
        heedful.attention(q, q, q, score_mod=score_mod, mask=mask)
        with Watching():  # and reading a meta tensor's values would raise
            assert heedful.attention(q, q, q, score_mod=score_mod, mask=mask).is_meta
