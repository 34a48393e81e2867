"""Each operation of a score function, in each dtype and at its edges, against the framework's own evaluation."""

import itertools
import math
import operator
import random

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import heedful

INTEGERS = torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64
FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64
EDGES = [0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 2.0, -2.5, 3.0, 1e-12, -1e-6, 1e-3, 0.9999, 5.5, -5.5, 9.3, -9.3, 19.0, 21.0]
EDGES += [-21.0, 60.0, -60.0, 88.0, 90.5, -90.5, -95.0, 1e4, -1e4, 1e10, 3e25, -3e25, math.inf, -math.inf, math.nan]
WHOLE = [0, 1, -1, 2, 3, -3, 7, 8, 31, 64, 100, 127, -128, 200, 255, 257, 2049, 2**15 - 1, -(2**15), 2**24 + 1]
WHOLE += [2**31 - 1, -(2**31) + 1, 2**53 + 1, 2**63 - 1, -(2**62)]
COUNT = 300

NAMES = "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt tanh sigmoid sin cos tan asin acos atan sinh cosh erf erfc"
SMOOTH = {name: getattr(torch, name) for name in (*NAMES.split(), "reciprocal")}
SMOOTH |= {name: getattr(F, name) for name in ("softplus", "logsigmoid", "silu", "elu", "leaky_relu")}
SMOOTH |= {f"x ** {n}": lambda x, n=n: x**n for n in (2, 5, 0.5, -0.5, -1.0, -2.0, 1.5, 0)}
SMOOTH |= {"2.5 ** x": lambda x: 2.5**x, "softplus with beta": lambda x: F.softplus(x, 0.25, 30)}
SMOOTH_OF_TWO = {name: getattr(torch, name) for name in ("pow", "atan2", "hypot", "logaddexp")}
CANCELLING = {"gelu": F.gelu, "gelu by tanh": lambda x: F.gelu(x, approximate="tanh")}

NAMES = "neg abs sign floor ceil round trunc frac square bitwise_not logical_not isnan isinf isfinite relu"
EXACT = {name: lambda x, y, name=name: getattr(torch, name)(x) for name in NAMES.split()}
NAMES = "add sub mul truediv floordiv mod and_ or_ xor lshift rshift lt le eq ne"
EXACT |= {name: getattr(operator, name) for name in NAMES.split()}
EXACT |= {name: getattr(torch, name) for name in ("minimum", "maximum", "fmod", "logical_and", "logical_xor")}
EXACT |= {
    "truncating division": lambda x, y: torch.div(x, y, rounding_mode="trunc"),
    "clamp": lambda x, y: x.clamp(min=y),
    "hardtanh": lambda x, y: F.hardtanh(x, 0, 2),
    "where": lambda x, y: torch.where(x > 1, x, y),
    "masked_fill": lambda x, y: x.masked_fill(y > 1, 2.5),
    "power of integers": lambda x, y: x**y if x.dtype in INTEGERS and y.dtype in INTEGERS else x,
    "cast": lambda x, y: x.clamp(-300, 300).masked_fill(x != x, 0).to(y.dtype) if x.dtype in FLOATS else x.to(y.dtype),
}
for number in 3, -7, 300, 0.1, 1e-9:
    for name in "add", "sub", "mul", "truediv", "floordiv", "mod", "lt", "eq":
        EXACT[f"x {name} {number}"] = lambda x, y, name=name, n=number: getattr(operator, name)(x, n)
        EXACT[f"{number} {name} y"] = lambda x, y, name=name, n=number: getattr(operator, name)(n, y)


def values_of(dtype, seed, without_zero=False):
    generator = random.Random(seed)
    if dtype in FLOATS:
        pool = EDGES + [generator.gauss(0, 10 ** generator.randint(-1, 2)) for _ in range(20)] + [1.7e9 + 1]
        return torch.tensor(generator.choices(pool, k=COUNT), dtype=torch.float64).to(dtype)
    values = torch.tensor(generator.choices(WHOLE, k=COUNT))
    values = values % 2 == 1 if dtype == torch.bool else values.to(dtype)
    return values.masked_fill(values == 0, 1) if without_zero else values


def by_head(functions, h, *arguments):
    result = functions[0](*arguments)
    for head, function in enumerate(functions[1:], 1):
        result = torch.where(h == head, function(*arguments), result)
    return result


def results_of(functions, scores, path):
    """Those of `function(s, i)` for each of them and each score, since the `lse` of one key is its score."""
    ones = torch.ones(1, 1, 1)

    def run(group, q):
        def score_mod(s, b, h, i, j):
            return by_head(group, h, s, i)

        return heedful.attention(q, ones, ones, score_mod=score_mod, return_lse=True, backend=path)[1]

    if path == "cpu":  # in one function, which is compiled once
        return run(functions, scores[..., None])
    return torch.cat([run([function], row[None, :, None]) for function, row in zip(functions, scores, strict=True)])


def agreement(function, x, y, tolerance=0.0):
    """A function that gives 1 where heedful's result is PyTorch's; or None if PyTorch has none."""
    try:
        expected = function(x, y)
    except (RuntimeError, TypeError):
        return None
    is_rounded = tolerance and expected.dtype in FLOATS
    if is_rounded:  # from PyTorch's result to the true one, where they differ by more than rounding
        info, true = torch.finfo(expected.dtype), function(x.double(), y.double()).to(expected.dtype)
        low, high = torch.fmin(expected, true).double(), torch.fmax(expected, true).double()
        room = (tolerance * info.eps * (true.double().abs() + info.tiny)).nan_to_num(0, 0)
        low, high = low - room, high + room

    def agrees(s, i):
        found = function(x[i], y[i])
        assert found.dtype == expected.dtype
        if is_rounded:
            return (((low[i] <= found) & (found <= high[i])) | (found.isnan() & (expected + true).isnan()[i])).float()
        return ((found == expected[i]) | (found.isnan() & expected[i].isnan())).float()

    return agrees


def disagreements(cases, path):
    """`cases` are (name, function, x, y, tolerance)."""
    checks = [(case, agrees) for case in cases if (agrees := agreement(*case[1:]))]
    assert len(checks) > len(cases) / 3
    found = results_of([agrees for _, agrees in checks], torch.zeros(len(checks), COUNT), path)
    return [
        f"{name}: {x.dtype} {x[row != 1][:3].tolist()}, {y.dtype} {y[row != 1][:3].tolist()}"
        for ((name, _, x, y, _), _), row in zip(checks, found, strict=True)
        if (row != 1).any()
    ]


def exact_cases():
    for seed, (first, second) in enumerate(itertools.product(INTEGERS + FLOATS, repeat=2)):
        x, y = values_of(first, seed), values_of(second, seed + 100, without_zero=True)
        for name, function in EXACT.items():
            if first == second or not (name.startswith("x ") or name.endswith(" y")):
                yield name, function, x, y, 0.0


def smooth_cases():
    for seed, dtype in enumerate((*FLOATS, torch.uint8, torch.int64)):
        x, y = values_of(dtype, seed), values_of(dtype if dtype in FLOATS else torch.float32, seed + 100)
        yield from ((name, lambda x, y, f=f: f(x), x, y, 4.0) for name, f in SMOOTH.items())
        yield from ((name, f, x, y, 4.0) for name, f in SMOOTH_OF_TWO.items())


@pytest.mark.parametrize("part", [pytest.param(part, marks=pytest.mark.one_in(12)) for part in range(24)])
def test_every_operation_in_the_reference(part):
    assert not disagreements([*exact_cases(), *smooth_cases()][part::24], "reference")


@pytest.mark.parametrize("part", [pytest.param(part, marks=pytest.mark.exhaustive) for part in range(8)])
def test_a_sample_of_them_in_the_kernels(part):
    assert not disagreements(random.Random(part).sample([*exact_cases(), *smooth_cases()], 30), "cpu")


@pytest.mark.parametrize("path", ["cpu", "reference"])
def test_one_of_each_sort(path):
    def case(name, function, first, second=None, tolerance=0.0):
        return name, function, values_of(first, 1), values_of(second or first, 2, without_zero=True), tolerance

    cases = [
        case("uint8", lambda x, y: ~x + y, torch.uint8),
        case("int8", operator.mul, torch.int8),
        case("int64", operator.floordiv, torch.int64),
        case("integer powers", operator.pow, torch.int64, torch.int16),
        case("float16", operator.truediv, torch.int32, torch.float16),
        case("bfloat16", lambda x, y: x * 0.1 + y, torch.bfloat16),
        case("float64", lambda x, y: (x - y + 0.1).floor(), torch.float64),
        case("exp in float64", lambda x, y: x.exp(), torch.float64, tolerance=4),
        case("denormals", lambda x, y: x.exp(), torch.float32, tolerance=4),
        case("erfc", lambda x, y: x.erfc(), torch.float32, tolerance=4),
        case("hypot", torch.hypot, torch.float32, tolerance=4),
        case("pow", torch.pow, torch.float32, tolerance=4),
    ]
    assert not disagreements(cases, path)


def test_the_comparison_can_fail():
    x = values_of(torch.float32, 0)
    for tolerance in 0, 4:
        off = "off", lambda x, y: x * (1 if torch.is_tensor(x) else 1 + 2**-20), x, x, tolerance
        assert disagreements([off], "reference")


def slopes_agree(functions, path):
    """First and second derivatives, wherever PyTorch's are finite and the score is not huge."""
    points = torch.tensor([x for x in EDGES if abs(x) < 1e5])
    scores = points.repeat(len(functions), 1).requires_grad_()

    def derivatives(results):
        is_usable = results.detach().abs() < 1e30
        first = torch.autograd.grad(results.where(is_usable, 0).sum(), scores, create_graph=True)[0]
        second = torch.autograd.grad((first.where(first.abs() < 1e30, 0) + 0 * scores).sum(), scores)[0]
        return [x.detach().where(is_usable, math.nan) for x in (first, second)]

    expected = derivatives(torch.stack([f(row) for f, row in zip(functions.values(), scores, strict=True)]))
    found = derivatives(results_of([lambda s, i, f=f: f(s) for f in functions.values()], scores, path))
    for order, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        for name, x, y, first in zip(functions, ours, theirs, expected[0], strict=True):
            at = (y.abs() < 1e30) & (first.abs() < 1e15) & ((points != 0) | (order == 0))  # at 0 is a kink
            # Through the softmax, a second derivative is a difference of two squares of the first.
            room = 1e-5 * y.abs() + 2e-6 + order * 1e-6 * first**2
            wrong = at & ~((x - y).abs() <= room)
            assert not wrong.any(), (name, order + 1, points[wrong], x[wrong], y[wrong])


DIFFERENTIATED = SMOOTH | CANCELLING | {name: getattr(F, name) for name in ("relu", "hardtanh")}
DIFFERENTIATED |= {
    f"{name} of the {side}": lambda x, f=f, side=side: f(x, x * 0 + 0.5) if side == "first" else f(x * 0 + 0.5, x)
    for name, f in (SMOOTH_OF_TWO | {"maximum": torch.maximum, "remainder": torch.remainder}).items()
    for side in ("first", "second")
}
# At a bound, the whole gradient goes to the input. PyTorch's releases differ there, so that is written out.
DIFFERENTIATED["clamp"] = lambda x: x.where(x.abs() <= 1, x.sign()) if torch.is_tensor(x) else x.clamp(-1, 1)
DIFFERENTIATED |= {"abs": torch.abs, "float64": lambda x: x.double().sin().float()}


@pytest.mark.parametrize("name", DIFFERENTIATED)
def test_derivatives_in_the_reference(name):
    slopes_agree({name: DIFFERENTIATED[name]}, "reference")


@pytest.mark.parametrize("part", [pytest.param(part, marks=pytest.mark.exhaustive) for part in range(4)])
def test_derivatives_in_the_kernels(part):
    slopes_agree(dict([*DIFFERENTIATED.items()][part::4]), "cpu")


@pytest.mark.parametrize("path", ["cpu", "reference"])
def test_float64_captures_are_exact_and_train(path):
    q, k, v = torch.randn(3, 2, 40, 8)
    times = (1.7e9 + torch.rand(40, dtype=torch.float64).cumsum(0)).requires_grad_()
    rate = torch.tensor(0.3, requires_grad=True)

    def score_mod(s, b, h, i, j):
        return s - rate * (times[i] - times[j] + 0.1).abs()

    places, wide = torch.arange(40), [x.double() for x in (q, k, v)]
    expected = F.scaled_dot_product_attention(*wide, score_mod(0, 0, 0, places[:, None], places)).float()
    found = heedful.attention(q, k, v, score_mod=score_mod, backend=path)
    torch.testing.assert_close(
        *[(out, *torch.autograd.grad(out.sin().sum(), (times, rate))) for out in (found, expected)],
        atol=2e-5,
        rtol=1e-4,
    )


@pytest.mark.filterwarnings("ignore::heedful.FallbackWarning")
def test_float64_inputs_keep_their_precision():
    q, table = torch.randn(1, 5, 4, dtype=torch.float64), torch.randn(5, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(
        lambda x: heedful.attention(q, q, q, score_mod=lambda s, b, h, i, j: s * 0.1 * x[j]), table, atol=1e-9, rtol=0
    )


@pytest.mark.parametrize("length", [40, 1500])  # summarised in NumPy, and by a kernel
def test_masks_compute_in_their_dtypes(length):
    times = 1.7e9 + torch.arange(length, dtype=torch.float64)

    def mask_mod(b, h, i, j):
        return ((times[i] - times[j]).abs() < 9.5) | ((i * 37).bfloat16() == (j * 37).bfloat16()) | (j.byte() == 3)

    (q, k, v), places = torch.randn(3, 1, length, 8), torch.arange(length)
    found = heedful.attention(q, k, v, mask=heedful.block_mask(mask_mod, None, None, length, length))
    torch.testing.assert_close(found, F.scaled_dot_product_attention(q, k, v, mask_mod(0, 0, places[:, None], places)))


IN_NUMPY = {
    "float64 by default": lambda i, j: (i * 0.5 + 1.7e9) - (j / 2 + 1.7e9),
    "promotion": lambda i, j: ((i + 2**40) + np.float32(0.5)) - 2**40,
    "a scalar's dtype": lambda i, j: (i.astype(np.uint8) - np.uint8(3)) / 64 + (j.astype(np.uint8) + np.int8(-3)),
    "division by zero": lambda i, j: (i // (j - 3) + i % (j - 4)) / 4,
    "a large number": lambda i, j: (j.astype(np.uint8) < 260) * 2.0 * j,
    "float16": lambda i, j: np.sqrt(j.astype(np.int8)) * 100 % 1,
}


@pytest.mark.parametrize("name", IN_NUMPY)
def test_numpys_own_rules(name):
    (q, k), places = np.random.default_rng(0).standard_normal((2, 1, 9, 4), np.float32), np.arange(9)
    with np.errstate(divide="ignore"):
        bias = np.broadcast_to(IN_NUMPY[name](places[:, None], places), (9, 9))
    found = heedful.attention_weights(q, k, score_mod=lambda s, b, h, i, j: s * IN_NUMPY[name](i, j))
    expected = torch.from_numpy(q @ k.mT / 2 * bias).softmax(-1)
    np.testing.assert_allclose(found, expected, atol=1e-5)
