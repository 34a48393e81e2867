"""PyTorch's transforms on the operations beyond exact attention, which `test_torch.py` covers."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import heedful

PROJECTION = torch.from_numpy(heedful.random_projection(12, 8))


def linear(feature_map):
    def attend(q, k, v, extra, backend=None):
        """Two pieces, so that the state and its gradient take part."""
        shared = {"feature_map": feature_map, "causal": True, "return_lse": True, "backend": backend}
        shared |= {"log_decay": -extra[:, :1].square(), "layout": "blhd"}
        shared["projection"] = PROJECTION.to(q.device) if feature_map == "favor" else None
        first, _, state = heedful.linear_attention(q[:, :3], k[:, :3], v[:, :3], return_state=True, **shared)
        second, lse = heedful.linear_attention(q[:, 3:], k[:, 3:], v[:, 3:], state=state, **shared)
        return torch.cat([first, second + lse.mT[..., None].to(second.dtype)], 1)

    return attend


def neighborhood(q, k, v, extra, backend=None):
    options = {"rpb": extra.reshape(4, 9, 1), "extra_keys": k[:, :3], "extra_values": v[:, :3], "backend": backend}
    grids = (x[:, :, None] for x in (q, k, v))
    out, lse = heedful.neighborhood_attention(*grids, (5, 1), dropout=0.1, seed=2, return_lse=True, **options)
    return (out + lse[..., None].to(out.dtype))[:, :, 0]


OPERATIONS = {"favor": linear("favor"), "elu": linear("elu"), "neighborhood": neighborhood}
pytestmark = pytest.mark.parametrize("attend", OPERATIONS.values(), ids=OPERATIONS)
ALL = 0, 1, 2, 3


def inputs(length=40, mapped=()):
    shapes = (2, length, 4, 8), (2, length, 2, 8), (2, length, 2, 8), (4, 9)
    return [(torch.randn(*mapped, *shape) / 2).requires_grad_() for shape in shapes]


def loss_of(attend, backend=None):
    return lambda *arguments: attend(*arguments, backend=backend).sin().sum()


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=2e-4, atol=2e-4)


@pytest.mark.one_in(4)
def test_compile_with_dynamic_lengths(attend):
    torch.compiler.reset()
    compiled = torch.compile(loss_of(attend), fullgraph=True, dynamic=True)
    for length in 67, 90:
        arguments = inputs(length)
        with torch.compiler.set_stance("default" if length == 67 else "fail_on_recompile"):
            loss = compiled(*arguments)
        assert_close(torch.autograd.grad(loss, arguments), torch.func.grad(loss_of(attend), ALL)(*arguments))


@pytest.mark.parametrize("axes", [(0, 0, 0, 0), (0, None, None, None), (None, None, None, 0)])
def test_vmap_of_grad_equals_a_loop(attend, axes):
    stacked, gradient = inputs(mapped=(3,)), torch.func.grad(loss_of(attend), ALL)
    arguments = [x[0] if axis is None else x for x, axis in zip(stacked, axes, strict=True)]
    looped = [
        gradient(*(x if axis is None else x[i] for x, axis in zip(arguments, axes, strict=True))) for i in range(3)
    ]
    assert_close(torch.vmap(gradient, axes)(*arguments), tuple(map(torch.stack, zip(*looped, strict=True))))


@pytest.mark.one_in(2)
def test_compile_around_vmap_of_grad(attend):
    torch.compiler.reset()
    function, arguments = torch.vmap(torch.func.grad(loss_of(attend), ALL)), [x.detach() for x in inputs(mapped=(3,))]
    assert_close(torch.compile(function, fullgraph=True, backend="aot_eager")(*arguments), function(*arguments))


def test_forward_mode_and_second_derivatives(attend):
    arguments, tangents = tuple(inputs()), tuple(x.detach() for x in inputs())

    def derivatives(backend):
        loss = loss_of(attend, backend)
        first = torch.autograd.grad(loss(*arguments), arguments, create_graph=True)
        second = torch.autograd.grad(first, arguments, tangents)
        return torch.func.jvp(loss, arguments, tangents)[1], second

    found = derivatives(None)
    assert_close(found, derivatives("reference"))
    assert all(x.any() for x in (found[0], *found[1]))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(attend, reentrant):
    arguments = inputs()
    checkpoint(loss_of(attend), *arguments, use_reentrant=reentrant).backward()
    assert_close(tuple(x.grad for x in arguments), torch.func.grad(loss_of(attend), ALL)(*arguments))


def test_autocast_and_other_devices(attend):
    q, k, v, extra = inputs()
    with torch.autocast("cpu", torch.bfloat16):
        found = attend(q, k, v, extra)
    assert torch.equal(found, attend(q.bfloat16(), k.bfloat16(), v.bfloat16(), extra))
    assert attend(*(x.to("meta") for x in (q, k, v, extra))).shape == q.shape


@pytest.mark.one_in(3)
def test_opcheck(attend):
    from torch.utils._python_dispatch import TorchDispatchMode

    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
            if operator.namespace == "heedful":
                calls.append((operator, arguments))
            return operator(*arguments, **keywords or {})

    with Recorder():
        loss_of(attend)(*inputs()).backward()
    assert len({operator for operator, _ in calls} - {torch.ops.heedful.check_values.default}) == 2
    for operator, arguments in calls:
        names, forward = [x.name for x in operator._schema.arguments], "backward" not in operator.name()
        trained = ("q", "k", "v", "log_decay", "values", "totals", "rpb", "extra_keys") if forward else ()
        pairs = zip(names, arguments, strict=True)
        fresh = [x.detach().requires_grad_(name in trained) if torch.is_tensor(x) else x for name, x in pairs]
        torch.library.opcheck(operator, fresh)
