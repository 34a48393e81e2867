"""The neighborhood layer and NATTEN's interface, against the rule and against NATTEN itself."""

import itertools
import random
import re
from pathlib import Path

import natten
import pytest
import torch
from oracles.neighborhood import dense, keys_along, maps, rpb_for
from processes import run

from heedful.compat import natten as compat
from heedful.nn import NeighborhoodAttention

pytestmark = pytest.mark.filterwarnings("ignore")


def configurations(count):
    pick = random.Random(0)
    for axes in itertools.islice(itertools.cycle((1, 2, 3)), count):
        lengths = [pick.randint(4, (90, 14, 7)[axes - 1]) for _ in range(axes)]
        kernels = [pick.randint(2, length // pick.choice((1, 2))) for length in lengths]
        dilations = [pick.randint(1, length // kernel) for length, kernel in zip(lengths, kernels, strict=True)]
        strides = [pick.choice((1, pick.randint(1, kernel))) for kernel in kernels]
        yield lengths, tuple(kernels), tuple(strides), tuple(dilations), tuple(pick.random() < 0.3 for _ in kernels)


@pytest.mark.parametrize("configuration", list(configurations(60)), ids=str)
@pytest.mark.one_in(8)
def test_the_functions_agree_with_natten(configuration):
    lengths, *windows = configuration
    name, inputs = f"na{len(lengths)}d", maps(*lengths, dim=32)
    found = getattr(compat, name)(*inputs, *windows, 0.3, return_lse=True, backend="flex-fna")
    torch.testing.assert_close(found[0], getattr(natten, name)(*inputs, *windows, 0.3))
    kernels, strides, dilations, causal = windows
    torch.testing.assert_close(found[1], dense(*inputs, kernels, dilations, strides, causal, scale=0.3)[1])


def test_additional_keys_and_unknown_keywords():
    inputs, (_, keys, values) = maps(8, 9), maps(3)
    found = compat.functional.na2d(*inputs, 3, additional_keys=keys, additional_values=values)
    torch.testing.assert_close(found, dense(*inputs, 3, extra_keys=keys, extra_values=values)[0])
    with pytest.raises(TypeError, match="dialation"):
        compat.na2d(*inputs, 3, dialation=2)
    with pytest.raises(ValueError, match="3 spatial axes"):
        compat.na3d(*inputs, 3)


@pytest.mark.parametrize("lengths", [(20,), (9, 10), (6, 7, 6)])
def test_the_modules_load_new_weights_and_old(lengths):
    name, x = f"NeighborhoodAttention{len(lengths)}D", torch.randn(2, *lengths, 64)
    theirs, ours = (getattr(module, name)(64, 2, 3, 2, 2) for module in (natten, compat))
    ours.load_state_dict(theirs.state_dict())
    with torch.no_grad():
        torch.testing.assert_close(ours(x), theirs(x))

    old = theirs.state_dict() | {"rpb": rpb_for(2, [3] * len(lengths))}
    out, _ = dense(*theirs.qkv(x).unflatten(-1, (3, 2, 32)).unbind(-3), 3, dilation=2, rpb=old["rpb"])
    for keywords in {"rel_pos_bias": True, "attn_drop": 0.5}, {}:
        ours = getattr(compat, name)(dim=64, num_heads=2, kernel_size=3, dilation=2, **keywords).eval()
        ours.load_state_dict(old)
        torch.testing.assert_close(ours(x), theirs.proj(out.flatten(-2)))


def unfused(lengths):
    return (getattr(compat, f"natten{len(lengths)}d{name}") for name in ("qkrpb", "av"))


@pytest.mark.parametrize(("lengths", "kernel", "dilation"), [((150,), 13, 2), ((11, 40), 5, 1), ((9, 10), 3, 3)])
def test_the_unfused_functions_compose_to_the_formula(lengths, kernel, dilation):
    *rows, rpb = inputs = [x.double().requires_grad_() for x in (*maps(*lengths), rpb_for(2, [kernel] * len(lengths)))]
    (qkrpb, av), (q, k, v) = unfused(lengths), (x.movedim(-2, 1) for x in rows)
    found = av(qkrpb(q, k, rpb, kernel, dilation).softmax(-1), v, kernel, dilation).movedim(1, -2)
    expected, upstream = dense(*rows, kernel, dilation, rpb=rpb, scale=1.0)[0], torch.randn_like(found)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(out, inputs, upstream) for out in (found, expected)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("configuration", list(configurations(18)), ids=str)
@pytest.mark.usefixtures("poisoned_memory")
def test_the_newer_unfused_functions_on_the_kernel_and_off_it(configuration, dtype, kernels):
    lengths, sizes, _, dilations, causal = configuration
    extra = sum(lengths) % 2 * 3
    rows = maps(*lengths, dim=(7, 16, 48)[sum(sizes) % 3])
    inputs = [x.to(dtype).requires_grad_() for x in (*rows, rpb_for(2, sizes), *maps(extra, dim=rows[0].shape[-1])[:2])]
    q, k, v, keys, values = (x.movedim(-2, 1) for x in (*inputs[:3], *inputs[4:]))
    qk, av = (getattr(compat, f"na{len(lengths)}d_{name}") for name in ("qk", "av"))
    weights = qk(q * 0.2, k, sizes, dilations, keys if extra else None, causal, inputs[3]).softmax(-1)
    found = av(weights, v, sizes, dilations, values if extra else None, causal).movedim(1, -2)
    wide = [x.double() for x in inputs]
    expected = dense(*wide[:3], sizes, dilations, 1, causal, wide[3], None, *wide[4:], scale=0.2)[0].to(dtype)
    upstream, trained = torch.randn_like(found), inputs if extra else inputs[:4]
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(out, trained, upstream) for out in (found, expected)))
    assert kernels.count("window_products") == 6 * (dtype == torch.float32)


def test_exact_attention_and_merging_agree_with_natten():
    q, k, v = torch.randn(3, 2, 128, 2, 32)
    torch.testing.assert_close(compat.attention(q, k, v, scale=0.3), natten.attention(q, k, v, scale=0.3))
    parts = [compat.attention(q, k[:, keys], v[:, keys], return_lse=True) for keys in (slice(50), slice(50, None))]
    found = compat.merge_attentions(*zip(*parts, strict=True))
    torch.testing.assert_close(found, compat.attention(q, k, v, return_lse=True))
    torch.testing.assert_close(
        found, natten.merge_attentions(*map(list, zip(*parts, strict=True)), torch_compile=False)
    )
    rows, lengths = [x.flatten(0, 1)[None] for x in (q, k, v)], torch.tensor([128, 128]).int()
    packed = compat.attention(*rows, True, seqlens_Q=lengths, seqlens_KV=lengths)
    torch.testing.assert_close(packed.view_as(q), compat.attention(q, k, v, is_causal=True))


def test_a_heads_first_tensor_is_suspected():
    x = torch.randn(1, 2, 14, 14, 8)
    with pytest.raises(ValueError, match="If the tensor is heads-first"):
        compat.na2d(x, x, x, 7)


def test_unfused_scores_are_in_row_major_order_and_keep_only_their_inputs():
    q, k = torch.randn(2, 1, 1, 6, 7, 4, requires_grad=True)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x):
        found = compat.natten2dqkrpb(q, k, None, 3, 2)
    window = k[0, 0][keys_along(0, 6, 3, 2)][:, keys_along(4, 7, 3, 2)]
    torch.testing.assert_close(found[0, 0, 0, 4], (window @ q[0, 0, 0, 4]).flatten())
    assert sum(saved) == q.numel() + k.numel()


def test_the_unfused_functions_under_autocast_and_with_bad_input():
    q = torch.randn(1, 2, 9, 8, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        out = compat.natten1dav(compat.natten1dqkrpb(q, q, rpb_for(2, [3]), 3, 1).float().softmax(-1), q, 3, 1)
    assert (out.dtype, torch.autograd.grad(out.sum(), q)[0].isfinite().all()) == (torch.bfloat16, True)
    with pytest.raises(ValueError, match="pad that axis by 1"):
        compat.natten1dqkrpb(q, q, None, 5, 2)
    with pytest.raises(ValueError, match="one weight for each key"):
        compat.natten1dav(q, q, 3, 1)


def test_the_unfused_functions_compile_and_map():
    def attend(x):
        return compat.natten2dav(compat.natten2dqkrpb(x, x, None, 3, 1).softmax(-1), x, 3, 1)

    x = torch.randn(3, 1, 2, 6, 6, 8)
    torch.testing.assert_close(torch.compile(attend, fullgraph=True, backend="aot_eager")(x[1]), attend(x[1]))
    torch.testing.assert_close(torch.vmap(attend)(x)[1], attend(x[1]))


def test_the_layer_is_the_formula():
    layer = NeighborhoodAttention(24, 4, kernel_size=(3, 4), dilation=(2, 1), rpb=True, kv_heads=2, dropout=0.5).eval()
    x, extra, real = torch.randn(2, 7, 8, 24), torch.randn(2, 3, 24), torch.rand(2, 7, 8) < 0.7
    pairs = (layer.q_proj, x), (layer.k_proj, x), (layer.v_proj, x), (layer.k_proj, extra), (layer.v_proj, extra)
    q, k, v, keys, values = (projection(rows).unflatten(-1, (-1, 6)) for projection, rows in pairs)
    out, _ = dense(q, k, v, (3, 4), (2, 1), rpb=layer.rpb, key_mask=real, extra_keys=keys, extra_values=values)
    torch.testing.assert_close(layer(x, key_mask=real, extra_tokens=extra), layer.out_proj(out.flatten(-2)))
    assert not torch.equal(layer.train()(x), layer(x))
    torch.compile(layer, fullgraph=True, backend="aot_eager")(x).sum().backward()
    assert layer.rpb.grad.any()


@pytest.mark.parametrize(("options", "words"), [({"rpb": True}, "number of axes"), ({"stride": (1, 4)}, "axis 1")])
def test_the_layer_checks_its_window_when_it_is_built(options, words):
    with pytest.raises(ValueError, match=words):
        NeighborhoodAttention(24, 4, kernel_size=3, **options)


def test_the_picture_in_the_docs_is_the_rule():
    assert run("examples/neighborhood_picture.py").stdout == Path("docs/neighborhoods.svg").read_text()


@pytest.mark.one_in(3)
def test_the_example_runs():
    finished = run("examples/neighborhood_classifier.py", "--steps", "2")
    assert "accuracy" in finished.stdout, finished.stderr


@pytest.mark.exhaustive
def test_the_example_learns():
    finished = run("examples/neighborhood_classifier.py", "--steps", "150")
    assert int(re.findall(r"accuracy (\d+)%", finished.stdout)[-1]) > 50, finished.stderr
