"""The kernels under PyTorch's transforms."""

import warnings

import pytest
import torch
from oracles.attention import formula, qkv
from processes import python
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacrev, jvp, vjp, vmap
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import heedful
from heedful._frameworks import framework_of
from heedful._ops.attention.options import dense_call


def ours(q, k, v, bias, scale, sinks):
    return heedful.attention(q, k, v, bias=bias, scale=scale, sinks=sinks, causal=True, softcap=5.0, return_lse=True)


def dense(q, k, v, bias, scale, sinks):
    return formula(q, k, v, bias=bias, scale=scale, sinks=sinks, causal=True, softcap=5.0)


def loss_of(function):
    return lambda *inputs: sum(x.sin().sum() for x in function(*inputs))


def small_inputs(queries=6):
    inputs = *qkv((2,), 2, 1, queries, queries + 1, dim=4), torch.randn(queries, queries + 1), *torch.rand(2, 2)
    return tuple(x.clone() for x in inputs)


def assert_same_under(transform, *inputs):
    assert_close(transform(ours)(*inputs), transform(dense)(*inputs), rtol=2e-4, atol=2e-4)


ALL = tuple(range(6))


def test_grad_and_jacobian():
    assert_same_under(lambda f: grad(loss_of(f), ALL), *small_inputs())
    assert_same_under(lambda f: jacrev(f, ALL), *small_inputs())


@pytest.mark.parametrize("mapped", [*([index] for index in ALL), ALL], ids=str)
def test_vmap_and_per_sample_gradients(mapped):
    axes = tuple(-1 if index in mapped else None for index in ALL)
    inputs = [
        x if axis is None else torch.stack([x, x + 1, -x], -1) for x, axis in zip(small_inputs(), axes, strict=True)
    ]
    assert_same_under(lambda f: vmap(f, axes), *inputs)
    assert_same_under(lambda f: vmap(grad(loss_of(f), ALL), axes), *inputs)
    assert_same_under(lambda f: grad(loss_of(vmap(f, axes)), ALL), *inputs)


def test_nested_vmap_over_masks_offsets_and_seeds_equals_a_loop():
    q, k, v = qkv(queries=9)

    def attend(key_mask, offset, seed):
        return heedful.attention(q, k, v, key_mask=key_mask, causal=True, q_offset=offset, dropout=0.5, seed=seed)

    masks, offsets, seeds = torch.randint(2, (3, 2, 9)), torch.tensor([0, 2, -1]), torch.tensor([5, 6])
    found = vmap(vmap(attend, (0, 0, None)), (None, None, 0))(masks, offsets, seeds)
    looped = [torch.stack([attend(m, int(o), int(s)) for m, o in zip(masks, offsets, strict=True)]) for s in seeds]
    assert_close(found, torch.stack(looped))


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_vmap_randomness(randomness):
    q = torch.randn(2, 9, 8).expand(2, 2, 9, 8)
    out = vmap(lambda x: heedful.attention(x, x, x, dropout=0.5), randomness=randomness)(q)
    assert torch.equal(out[0], out[1]) == (randomness == "same")


def test_forward_mode():
    inputs, tangents = small_inputs(), small_inputs()
    with warnings.catch_warnings(action="error", category=heedful.FallbackWarning):
        assert_same_under(lambda f: lambda *x: jvp(f, x, tangents), *inputs)
    with forward_ad.dual_level():
        duals = [forward_ad.make_dual(x, t) for x, t in zip(inputs, tangents, strict=True)]
        assert_same_under(lambda f: lambda *x: forward_ad.unpack_dual(f(*x)[0]).tangent, *duals)


def test_second_derivatives():
    def penalty_gradients(f):
        def run(*inputs):
            first = torch.autograd.grad(loss_of(f)(*inputs), inputs, create_graph=True)
            return torch.autograd.grad(sum(x.square().sum() for x in first), inputs)

        return run

    with warnings.catch_warnings(action="error", category=heedful.FallbackWarning):
        assert_same_under(penalty_gradients, *(x.requires_grad_() for x in small_inputs()))
    assert_same_under(lambda f: hessian(loss_of(f), (0, 4)), *small_inputs())
    assert_same_under(lambda f: jacrev(grad(loss_of(f), 1), (0, 3)), *small_inputs())
    cotangents = ours(*small_inputs())
    assert_same_under(lambda f: lambda *x: jvp(vjp(f, *x)[1], (cotangents,), (cotangents,)), *small_inputs())


def test_a_gradient_through_lse_alone():
    assert_same_under(lambda f: grad(lambda *x: f(*x)[1].sum(), ALL), *small_inputs())


def test_batched_gradients():
    inputs = small_inputs()
    assert_same_under(lambda f: lambda *x: torch.autograd.functional.jacobian(f, x, vectorize=True), *inputs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_autocast_casts_as_sdpa_does(backend, dtype):
    q, k, v = qkv()
    with torch.autocast("cpu", dtype):
        out = heedful.attention(q.requires_grad_(), k, v.to(dtype), backend=backend)
        assert heedful.attention(q.double(), k.double(), v.double()).dtype == torch.float64
    assert torch.equal(out, heedful.attention(q.to(dtype), k.to(dtype), v.to(dtype), backend=backend))
    assert torch.autograd.grad(out.sum(), q)[0].dtype == torch.float32


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_dropout_mask(reentrant):
    def gradients(wrap):
        torch.manual_seed(1)
        inputs = [x.requires_grad_() for x in qkv()]
        wrap(lambda *x: heedful.attention(*x, dropout=0.4), *inputs).square().sum().backward()
        return [x.grad for x in inputs]

    assert_close(gradients(lambda f, *x: checkpoint(f, *x, use_reentrant=reentrant)), gradients(lambda f, *x: f(*x)))


@pytest.mark.one_in(3)
@pytest.mark.parametrize("layout", ["bhld", "blhd"])
@pytest.mark.parametrize("rich", [False, True])
def test_opcheck(rich, layout):
    q, k, v, bias, scale, sinks = small_inputs()
    options = (
        {"bias": bias, "scale": scale, "sinks": sinks, "window": (3, 1), "dropout": 0.2, "seed": 1} if rich else {}
    )
    inputs = [x.swapaxes(1, 2) if layout == "blhd" else x for x in (q, k, v)]
    call = dense_call(framework_of(q), *inputs, **options, layout=layout)
    call = call[: call._fields.index("heads_last") + 1]  # the later fields follow `with_stats`
    out, lse, stats = torch.ops.heedful.attention(*call, True)
    torch.library.opcheck(torch.ops.heedful.attention_backward, (*call, out, stats, out, lse, rich, rich, rich))
    trainable = [x.requires_grad_() if torch.is_tensor(x) and x.is_floating_point() else x for x in call]
    for with_stats in False, True:
        torch.library.opcheck(torch.ops.heedful.attention, (*trainable, with_stats))


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.usefixtures("fresh_compiler")
class TestCompile:
    @pytest.mark.one_in(2)
    def test_one_graph_serves_all_lengths(self):
        def attend(q, k, v, bias, scale, sinks):
            options = {"key_mask": (k[:, 0, :, 0] > -1).long(), "window": (20, None), "dropout": 0.2, "seed": 3}
            out, lse = heedful.attention(q, k, v, bias=bias, scale=scale, sinks=sinks, return_lse=True, **options)
            return out * 2, lse + 1

        compiled = torch.compile(attend, fullgraph=True, dynamic=True)
        for index, queries in enumerate((9, 70, 131)):
            inputs = [x.requires_grad_() for x in small_inputs(queries)]
            with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
                found = torch.autograd.grad(loss_of(compiled)(*inputs), inputs)
            assert_close(found, torch.autograd.grad(loss_of(attend)(*inputs), inputs), rtol=1e-4, atol=1e-4)

    @pytest.mark.one_in(3)
    @pytest.mark.parametrize(
        "function",
        [
            lambda x: heedful.attention(x, x, x, causal=True, q_offset=x.shape[0] // 2, scale=0.3, layout="blhd"),
            lambda x: heedful.attention(x, x, x, softcap=4.0, backend="reference"),
            lambda x: heedful.attention(x, x, x, causal=True, backend="native"),
            lambda x: heedful.attention(x[None], x, x, mask=x[0] @ x[0].T > 0),
            lambda x: heedful.varlen_attention(x, x, x, torch.tensor([0, 3, 8]), causal=True),
            lambda x: heedful.cosine_attention(x, x, x),
            lambda x: heedful.merge_attention(*zip(*[heedful.attention(x, x, x, return_lse=True)] * 2, strict=True))[0],
            lambda x: vmap(lambda y: heedful.attention(y, y, y))(x[None]),
            lambda x: jvp(lambda y: heedful.attention(y, y, y), (x.detach(),), (x.detach() + 1,))[1] + x,
            lambda x: grad(lambda y: heedful.attention(y, y, y).sin().sum())(x.detach()) + x,
        ],
        ids=["offset", "reference", "native", "mask", "varlen", "cosine", "merge", "vmap", "jvp", "grad"],
    )
    def test_every_operation_traces_whole(self, function):
        compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
        x = torch.randn(9, 4, 8, requires_grad=True)
        found, expected = compiled(x), function(x)
        assert_close(found, expected)
        assert_close(*(torch.autograd.grad(y.sin().sum(), x) for y in (found, expected)))

    def test_dropout_draws_a_new_mask_and_checkpointing_repeats_it(self):
        def attend(v):
            return heedful.attention(v.detach(), v.detach(), v, dropout=0.5)

        compiled = torch.compile(lambda v: checkpoint(attend, v, use_reentrant=False), fullgraph=True)
        v = torch.eye(32)[None].requires_grad_()
        first = compiled(v)
        assert_close(torch.autograd.grad(first, v, v.detach())[0], first.mT)
        assert not torch.equal(first, compiled(v))

    @pytest.mark.one_in(3)
    def test_the_very_first_call_may_be_compiled(self):
        python("""
            import heedful, torch
            x = torch.randn(2, 9, 8)
            found = torch.compile(lambda x: heedful.attention(x, x, x), fullgraph=True, backend="aot_eager")(x)
            assert torch.equal(found, heedful.attention(x, x, x))
        """)


def test_export():
    class Model(torch.nn.Module):
        def forward(self, x):
            return heedful.attention(x, x, x, causal=True)

    program = torch.export.export(Model(), (torch.randn(2, 9, 8),), dynamic_shapes=({1: torch.export.Dim.AUTO},))
    x = torch.randn(2, 40, 8)
    assert_close(program.module()(x), Model()(x))


@pytest.mark.parametrize(
    "options", [{}, {"causal": True, "dropout": 0.1}, {"window": (4, 0), "softcap": 3.0, "dropout": 0.1}]
)
def test_tensors_on_another_device(options):
    q, k, v = (x.to("meta").requires_grad_() for x in qkv(kv_heads=2, value_dim=16))
    out = heedful.attention(q, k, v, key_mask=torch.ones(2, 70, dtype=torch.long, device="meta"), **options)
    assert (out.device.type, out.shape) == ("meta", (2, 4, 70, 16))
    assert torch.autograd.grad(out.sum(), k)[0].shape == k.shape


def test_parameters_negated_views_and_modes():
    q, k, v = qkv()
    expected = heedful.attention(q, k, v)
    assert torch.equal(heedful.attention(torch.nn.Parameter(q), k, v), expected)
    assert torch.equal(heedful.attention(torch.complex(q, -q).conj().imag, k, v), expected)
    for mode in torch.inference_mode(), torch.device("meta"):
        with mode:
            assert torch.equal(heedful.attention(q, k, v), expected)


def test_the_profiler_sees_the_kernel():
    with torch.profiler.profile() as profile:
        heedful.attention(*qkv())
    assert "heedful::attention" in {event.name for event in profile.events()}
