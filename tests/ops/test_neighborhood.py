"""Neighborhood attention against its rule and its float64 formula."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles.attention import BACKENDS, results
from oracles.neighborhood import TRAINED, check, maps, rpb_for

import heedful
from heedful import neighborhood_attention
from heedful._ops.neighborhood.cpu import plan
from heedful._ops.neighborhood.spec import Window

pytestmark = pytest.mark.usefixtures("poisoned_memory")


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_window_shifts_at_the_borders(backend):
    zeros = torch.zeros(1, 15, 1, 4)
    weights = neighborhood_attention(zeros, zeros, torch.eye(15)[None, :, None], 5, backend=backend)[0, :, 0]
    firsts = [0, 0, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 10, 10]
    assert [row.nonzero()[:, 0].tolist() for row in weights] == [list(range(first, first + 5)) for first in firsts]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("lengths", "options"),
    [
        ((1,), {"kernel_size": 1}),
        ((300,), {"kernel_size": 129}),
        ((257,), {"kernel_size": 40, "dilation": 3, "stride": 7, "causal": True}),
        ((50,), {"kernel_size": 50}),
        ((23, 19), {"kernel_size": 7}),
        ((23, 19), {"kernel_size": (4, 6), "dilation": (5, 3)}),
        ((16, 24), {"kernel_size": 8, "stride": 8}),
        ((21, 22), {"kernel_size": (5, 19), "stride": (2, 3), "causal": (False, True)}),
        ((1, 70), {"kernel_size": (1, 9)}),
        ((6, 9, 11), {"kernel_size": (3, 5, 4), "causal": (True, False, False)}),
        ((7, 8, 9), {"kernel_size": 3, "dilation": (2, 1, 3), "stride": (1, 3, 2)}),
    ],
)
def test_windows(lengths, options, backend):
    check(*maps(*lengths), backend, **options)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("lengths", "kernels"), [((130,), (11,)), ((13, 12), (5, 4)), ((4, 6, 7), (2, 3, 3))])
def test_every_option_at_once(lengths, kernels, dtype, backend):
    _, extra_keys, extra_values = maps(100, dim=19, value_dim=40, dtype=dtype)
    options = {"rpb": rpb_for(6, kernels), "key_mask": torch.rand(2, *lengths) < 0.7, "scale": torch.rand(6) / 2}
    options |= {"extra_keys": extra_keys, "extra_values": extra_values, "dropout": 0.2, "seed": 3, "dilation": 2}
    check(
        *maps(*lengths, heads=6, kv_heads=2, dim=19, value_dim=40, dtype=dtype), backend, kernel_size=kernels, **options
    )


@pytest.mark.parametrize("threads", [1, 2, 7])
@pytest.mark.parametrize(("lengths", "kernels"), [((900,), (31,)), ((150, 7), (6, 3))])
def test_one_problem_shared_among_threads(lengths, kernels, threads):
    heedful.set_num_threads(threads)
    inputs, (_, keys, values) = maps(*lengths, batch=1, heads=1), maps(3, batch=1, heads=1)
    options = {
        "kernel_size": kernels,
        "stride": 3,
        "rpb": rpb_for(1, kernels),
        "extra_keys": keys,
        "extra_values": values,
    }
    check(*inputs, **options)
    first, second = (results(with_lse, *inputs, options, trained=TRAINED) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.one_in(3)
@pytest.mark.parametrize("options", [{}, {"causal": True, "stride": 4, "dilation": (2, 1)}], ids=str)
def test_bands_thinner_than_the_window_when_a_launch_is_short(options, monkeypatch):
    monkeypatch.setattr(plan, "FLOPS_PER_LAUNCH", 1)
    heedful.set_num_threads(7)
    check(*maps(61, 37, batch=1, heads=1, dim=4), kernel_size=(5, 9), rpb=rpb_for(1, (5, 9)), **options)


def with_lse(**arguments):
    return neighborhood_attention(**arguments, return_lse=True)


@pytest.mark.parametrize(("dim", "heads"), [(1, 1), (1024, 1), (8, 70)])
def test_extreme_heads(dim, heads):
    check(*maps(9, 8, batch=1, heads=heads, kv_heads=1, dim=dim), kernel_size=3, rpb=rpb_for(heads, (3, 3)))


def test_no_samples_and_no_extra_keys():
    check(*maps(5, 6, batch=0), kernel_size=3, rpb=rpb_for(2, (3, 3)))
    _, keys, values = maps(0)
    check(*maps(5, 6), kernel_size=3, extra_keys=keys, extra_values=values)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("junk", [math.nan, math.inf])
def test_padding_may_hold_anything_and_a_query_without_keys_gives_zeros(junk, backend):
    q, k, v = maps(14, 15)
    real = (torch.arange(15) < 9) & (torch.rand(2, 14, 15) < 0.9)
    hidden, options = (
        ~real[..., None, None],
        {"kernel_size": 3, "key_mask": real, "rpb": rpb_for(2, (3, 3)), "backend": backend},
    )
    found = results(with_lse, q, k.masked_fill(hidden, junk), v.masked_fill(hidden, junk), options, trained=TRAINED)
    torch.testing.assert_close(found, results(with_lse, q, k, v, options, trained=TRAINED), rtol=0, atol=0)
    assert not any(found[name].masked_select(hidden).any() for name in ("d_k", "d_v"))
    assert not any(found[name][:, :, 10:].any() for name in ("out", "d_q"))
    assert (found["lse"][:, :, 10:] == -math.inf).all()


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_finite_key_outside_the_window_has_no_effect_however_large(backend):
    q, k, v = maps(12, 12)
    before = neighborhood_attention(q, k, v, 3, backend=backend)
    k[:, 5, 5] = v[:, 5, 5] = 3e38
    after = neighborhood_attention(q, k, v, 3, backend=backend)
    after[:, 4:7, 4:7] = before[:, 4:7, 4:7]
    assert torch.equal(after, before)


def test_dropout_follows_pytorchs_generator():
    inputs, outputs = maps(9, 9), []
    for seed in 1, 1, 2:
        torch.manual_seed(seed)
        outputs.append(neighborhood_attention(*inputs, 3, dropout=0.5))
    assert torch.equal(outputs[0], outputs[1])
    assert not torch.equal(outputs[0], outputs[2])


@pytest.mark.one_in(3)
@settings(max_examples=150)
@given(st.data())
def test_random_shapes_strides_and_options(data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    def up_to(most):
        return data.draw(st.integers(1, most))

    torch.manual_seed(up_to(1000))
    heedful.set_num_threads(pick(1, 2, 5))
    axes, kv_heads, dtype = pick(1, 2, 3), pick(1, 2), pick(torch.float32, torch.float32, torch.bfloat16)
    lengths, heads = [up_to((300, 24, 8)[axes - 1]) for _ in range(axes)], kv_heads * pick(1, 1, 3)
    kernels = [up_to(length) for length in lengths]
    options = {
        "kernel_size": kernels,
        "dilation": [up_to(length // kernel) for length, kernel in zip(lengths, kernels, strict=True)],
        "stride": [up_to(kernel) for kernel in kernels],
        "causal": [pick(False, True) for _ in lengths],
    }
    sizes = {"heads": heads, "kv_heads": kv_heads, "dim": up_to(40), "value_dim": up_to(40), "dtype": dtype}
    extras = dict(zip(("extra_keys", "extra_values"), maps(up_to(5), batch=pick(1, 2), **sizes)[1:], strict=True))
    for option in (
        {"rpb": rpb_for(heads, kernels)},
        {"key_mask": torch.rand(2, *lengths) < 0.6},
        extras,
        {"dropout": 0.3, "seed": 1},
    ):
        options |= pick({}, option)
    restride = pick(
        lambda x: x,
        lambda x: x.movedim(-1, 1).contiguous().movedim(1, -1),
        lambda x: torch.cat([x, x], -3)[..., : x.shape[-3], :, :],
    )
    check(*map(restride, maps(*lengths, **sizes)), **options)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"kernel_size": (3, 7), "dilation": 2}, "spatial axis 1, got 7 x 2 = 14 on 9; pad that axis by 5"),
        ({"stride": (1, 4)}, "stride must be at most kernel_size on spatial axis 1"),
        ({"kernel_size": (0, 3)}, "kernel_size must be at least 1 on spatial axis 0"),
        ({"dilation": (1, -1)}, "dilation must be at least 1 on spatial axis 1"),
        ({"stride": 1.0}, "stride must be an integer"),
        ({"causal": (True, 2)}, "causal on spatial axis 1"),
        ({"kernel_size": (3, 3, 3)}, "each of the 2 spatial axes"),
        ({"q": torch.zeros(8, 2, 16)}, "one to three spatial axes"),
        ({"k": torch.zeros(2, 8, 10, 2, 16)}, "differs on spatial axis 1"),
        ({"v": torch.zeros(2, 9, 8, 2, 16)}, "differs on spatial axis 0"),
        ({"key_mask": torch.ones(2, 72, dtype=torch.bool)}, r"key_mask must be \(batch, \*spatial\)"),
        ({"rpb": torch.zeros(2, 5, 3)}, r"\(2, 5, 5\), got \(2, 5, 3\): it differs on spatial axis 1"),
        ({"rpb": torch.zeros(2, 25)}, "needs 3 axes"),
        ({"rpb": torch.zeros(1, 5, 5)}, "each query head"),
        ({"extra_keys": torch.zeros(2, 1, 2, 16)}, "no extra_values"),
        ({"extra_keys": torch.zeros(2, 1, 2, 16), "extra_values": torch.zeros(2, 3, 2, 16)}, "one n"),
        ({"extra_keys": torch.zeros(2, 1, 2, 16).half(), "extra_values": torch.zeros(2, 1, 2, 16)}, "q's dtype"),
        ({"backend": "native"}, "no fused neighborhood"),
    ],
)
def test_bad_input(options, words):
    with pytest.raises((ValueError, TypeError), match=words):
        neighborhood_attention(**dict(zip("qkv", maps(8, 9), strict=True)) | {"kernel_size": 3} | options)


@pytest.mark.parametrize(("lengths", "dilation"), [((9, 30), 1), ((13, 14), (3, 4)), ((6, 11, 12), (1, 2, 1))])
def test_many_threads_share_out_lattices_and_boxes(lengths, dilation):
    heedful.set_num_threads(7)
    extras = dict(zip(("extra_keys", "extra_values"), maps(2, batch=1, heads=1), strict=False))
    check(
        *maps(*lengths, batch=1, heads=1),
        kernel_size=3,
        dilation=dilation,
        rpb=rpb_for(1, [3] * len(lengths)),
        **extras,
    )


@pytest.mark.one_in(2)
@pytest.mark.parametrize("threads", [5, 64])
@pytest.mark.parametrize(
    ("lengths", "options"),
    [
        ((700,), {"kernel_size": 91}),
        ((41, 9), {"kernel_size": 7, "stride": 3}),
        ((23, 50), {"kernel_size": 5, "dilation": (1, 2)}),
        ((6, 21, 12), {"kernel_size": 5, "causal": (True, True, False)}),
    ],
)
def test_bands_that_meet_add_to_copies_of_the_gradients(lengths, options, threads):
    heedful.set_num_threads(threads)
    check(*maps(*lengths, batch=1, heads=2, kv_heads=1), **options)


@pytest.mark.parametrize(("kernel", "stride", "in_quads"), [(3, 1, True), (3, 3, False), (56, 1, False)])
def test_small_sliding_windows_run_in_quads(kernel, stride, in_quads):
    windows = *[Window(56, kernel, 1, stride, 0)] * 2, Window(1, 1, 1, 1, 0)
    assert plan.choose_tiling(windows, 1, 64, True).in_quads == in_quads
